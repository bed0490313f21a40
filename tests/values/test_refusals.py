"""What a log refuses, and a graph without one shares."""

import dataclasses
import datetime as dt
import enum
import threading
from collections import OrderedDict, defaultdict

import numpy as np
import pydantic
import pytest

from eventpregel.codec import MAX_DEPTH, ValueCodec
from eventpregel.core.commands import Command, Overwrite, Send
from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.values.deltas import apply, diff, same
from eventpregel.core.values.digest import digest
from tests.values.strategies import Model, Note, Point, exact
from tests.values.support import round_trip, stored

volatile = ValueCodec(mode="volatile")


def refusal(value):
    with pytest.raises(UnstorableValueError) as caught:
        ValueCodec().encode(value)
    return caught.value


@dataclasses.dataclass
class Basket(list):
    owner: str = ""


@dataclasses.dataclass
class Scratch:
    def __del__(self):
        pass


class Connected(pydantic.BaseModel):
    _lock = pydantic.PrivateAttr(default_factory=threading.Lock)


def annotated():
    value = OrderedDict()
    value.note = 1
    return value


UNSTORABLE = [
    *(object(), len, int, threading.Lock(), iter([]), memoryview(b"")),
    *(type("Sub", (base,), {})() for base in (str, int, float, bytes, list, dict, set, tuple)),
    *(type("Day", (dt.date,), {})(2024, 1, 1), dt.datetime(2024, 1, 1, tzinfo=dt.tzinfo())),
    *(defaultdict(lambda: 0), annotated(), Basket(), Scratch(), Connected()),
    *(np.array([object()]), np.ma.array([1]), np.str_("a\0"), pydantic.SecretStr("key")),
    *(Note(object()), Model(payload=1, extra=object()), Point(object())),
]


@pytest.mark.parametrize("value", UNSTORABLE, ids=lambda value: type(value).__name__)
def test_refused_by_a_log_and_shared_without_one(value):
    outer = {"key": [0, (value,)]}
    assert refusal(outer).path[:3] == ("key", 1, 0)
    again = volatile.decode(volatile.encode(outer))
    assert again["key"][1][0] is value
    assert again["key"] is not outer["key"]
    assert same(volatile.encode(outer), volatile.encode(again))


def test_a_refusal_names_the_type_the_place_and_the_cure():
    error = refusal({"a": {7: Note([1, threading.Lock()])}})
    assert (error.type_name, error.path) == ("lock", ("a", 7, "body", 1))
    assert "register_type" in str(error)


def test_keys_keep_their_types():
    Word = enum.StrEnum("Word", "a")
    assert type(next(iter(round_trip({Word.a: 1})))) is Word
    assert refusal({type("Sub", (str,), {})("a"): 1}).type_name == "Sub"


def nested(wrap, depth, value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


WRAPPERS = [
    lambda inner: [inner],
    lambda inner: {"k": inner},
    lambda inner: {1: inner},
    lambda inner: (inner,),
    lambda inner: frozenset([inner]),
    lambda inner: Model(payload=inner),
    lambda inner: Send("n", inner),
    Point,
    Overwrite,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_nesting_limit_is_exact_and_fits_json(wrap):
    codec = ValueCodec()
    tree, other = (codec.encode(nested(wrap, MAX_DEPTH, leaf)) for leaf in (dt.UTC, 2))
    assert same(codec.encode(codec.decode(stored(tree))), tree)
    assert digest(apply(tree, stored(diff(tree, other)))) == digest(other)
    assert "nested more than 100 deep" in str(refusal(nested(wrap, MAX_DEPTH + 1)))
    assert "nested" in str(refusal(nested(wrap, MAX_DEPTH, ())))


def test_a_cycle_is_named_where_it_closes():
    note = Note([])
    note.body.append(note)
    error = refusal({"a": note})
    assert (error.type_name, error.path) == ("Note", ("a", "body", 0))
    assert "contains itself" in str(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(lambda inner: [inner, inner], 60),
        lambda: nested(lambda inner: Note(inner, inner), 60),
        lambda: nested(lambda inner: {"a": inner, "b": (inner,)}, 45),
        lambda: [[0] * 100_000] * 100_000,
        lambda: ["é" * 1_000_000] * 1_000_000,
        lambda: {"text": "x" * 2**27},
        lambda: np.broadcast_to(0, (10**6, 10**6)),
    ],
)
def test_a_huge_value_is_refused_without_being_unfolded(make):
    value = make()
    reason = refusal(value).reason
    assert "128 MiB" in reason
    shared = volatile.decode(volatile.encode(value)) is value
    assert shared


def test_a_large_value_with_repeated_parts_comes_back_as_separate_copies():
    again = round_trip([[{"n": [1]}]] * 12_000)
    assert again == [[{"n": [1]}]] * 12_000
    assert again[-1][0] is not again[-2][0]


def test_a_cycle_is_shared_but_a_command_around_it_stays_readable():
    cycle = []
    cycle.append(cycle)
    assert volatile.decode(volatile.encode(cycle)) is cycle
    assert volatile.encode(Overwrite(cycle))["$"] == "overwrite"
    assert volatile.decode(volatile.encode(Overwrite(cycle))).value is cycle
    command = volatile.decode(volatile.encode(Command(update=cycle, goto="next")))
    assert command.update is cycle
    assert exact(command.goto) == exact("next")


def test_without_a_log_classes_of_one_name_stay_apart():
    one, other = (dataclasses.make_dataclass("Twin", ["n"]) for _ in range(2))
    assert volatile.decode(volatile.encode([one(1), other(1)])) == [one(1), other(1)]
    assert not same(volatile.encode(one(1)), volatile.encode(other(1)))


def test_without_a_log_even_an_unhashable_class_is_shared():
    value = type("Meta", (type,), {"__hash__": None})("Odd", (), {})()
    assert volatile.decode(volatile.encode([value]))[0] is value

import dataclasses
import datetime as dt
import ipaddress
from collections import Counter, deque
from functools import cached_property
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import attrs
import numpy as np
import orjson
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventpregel.codec import ValueCodec
from eventpregel.core.commands import MISSING, Command, Interrupt, Overwrite, Send
from eventpregel.core.errors import CorruptLogError, LogError, StoredTypeError
from tests.values.strategies import Colour, Model, Note, Point, edited, exact, json_trees, values
from tests.values.support import in_new_process, round_trip, stored

T = TypeVar("T")


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Special(Model):
    level: int = 1


class Holder(pydantic.BaseModel):
    model: Model


def awkward():
    return [
        *((1, 2), {(1, 2)}, Counter("aa"), deque([1], maxlen=2), 2**70, -(7**9000), "a\udc80"),
        "\ud83d\ude00",  # Two lone surrogates, which must not be joined.
        {"deep": [Colour.PAIR], "$": "tuple", "v": []},
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        dt.time(1, tzinfo=dt.timezone(dt.timedelta(microseconds=5))),
        Holder(model=Special(payload=(1,), more={2})),
        ipaddress.ip_network("10.0.0.0/8"),
    ]


@settings(deadline=None, max_examples=200)
@given(values)
def test_any_value_comes_back_exactly(value):
    tree = ValueCodec().encode(value)
    assert repr(stored(tree)) == repr(tree)
    assert exact(ValueCodec().decode(stored(tree))) == exact(value)
    volatile = ValueCodec(mode="volatile")
    assert exact(volatile.decode(volatile.encode(value))) == exact(value)


def test_awkward_values_come_back_in_a_new_process():
    code = """
import sys, orjson
from eventpregel.codec import ValueCodec
from tests.values.test_round_trip import Box, awkward, exact
*found, box = ValueCodec().decode(orjson.loads(sys.stdin.read()))
assert exact(found) == exact(awkward())
print(type(box) is Box[list[Box[int] | None]], box.item[0].item)
"""
    box = Box[list[Box[int] | None]](item=[Box[int](item=7)])
    assert in_new_process(code, orjson.dumps(ValueCodec().encode([*awkward(), box]))) == "True 7"


@settings(deadline=None, max_examples=200)
@given(values, st.data())
def test_a_damaged_tree_gives_only_our_own_errors(value, data):
    tags = st.sampled_from(["object", "enum", "error", "numpy", "custom", "set", "datetime", "ref"])
    tree = data.draw(edited(ValueCodec().encode([value]), json_trees | tags))
    for mode, allowed in [("run", (CorruptLogError, StoredTypeError)), ("read", CorruptLogError)]:
        try:
            ValueCodec(mode=mode).decode(tree)
        except Exception as error:
            is_new_tag = type(error) is LogError and "tag" in str(error)
            if not (isinstance(error, allowed) or is_new_tag):
                raise


@pytest.mark.parametrize(
    "tree",
    [
        {"$": 1, "v": 1},
        {"$": ["tuple"], "v": []},
        {"$": "tuple"},
        {"$": "tuple", "v": "ab"},
        {"$": "dict", "v": [1]},
        {"$": "set", "v": [[]]},
        {"$": "bytes", "v": "!!"},
        {"$": "object", "type": 3, "v": {}},
        {"$": "object", "type": "absent:Class", "v": []},
        {"$": "defaultdict", "v": [], "factory": "eval"},
        {"$": "numpy", "v": "AAAAAAAAAAA=", "dtype": "O", "shape": [1]},
        {"$": "error", "type": "builtins:ValueError"},
    ],
)
def test_a_damaged_tree_is_reported(tree):
    with pytest.raises(CorruptLogError, match="damaged"):
        ValueCodec(mode="read").decode([tree])


def test_a_tag_from_a_later_version_asks_for_an_upgrade():
    with pytest.raises(LogError, match=r"'unheard of', which is new. Upgrade") as caught:
        ValueCodec(mode="read").decode([{"$": "unheard of", "v": 1}])
    assert not isinstance(caught.value, CorruptLogError)


@pytest.mark.parametrize("mode", ["run", "volatile"])
@pytest.mark.parametrize("length", [1, 40])
def test_value_tree_and_copy_share_nothing_mutable(mode, length):
    codec = ValueCodec(mode=mode)

    def make():
        return [{"n": 1} for _ in range(length)], Note({}), Model(payload=[]), {"k": [0] * length}

    def spoil(value):
        value[0][0]["n"] = value[1].body["n"] = value[2].extra = value[3]["k"][0] = 2
        value[1].tags.append(2)
        value[2].payload.append(2)

    original = make()
    tree = codec.encode(original)
    spoil(original)
    spoil(codec.decode(tree))
    assert exact(codec.decode(tree)) == exact(make())


def test_steering_values_have_tags_of_their_own():
    value = [Overwrite(1), Send("n", 2), Interrupt(3, "i"), Command(resume=None), Command()]
    assert ValueCodec().encode(value) == [
        {"$": "overwrite", "v": 1},
        {"$": "send", "v": {"node": "n", "arg": 2}},
        {"$": "interrupt", "v": {"value": 3, "id": "i"}},
        {"$": "command", "v": {"resume": None}},
        {"$": "command", "v": {}},
    ]


def test_a_subclass_of_command():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Handoff(Command):
        reason: str = ""

    value = Handoff(goto="next", reason="why")
    assert ValueCodec().encode(value)["$"] == "command"
    assert round_trip(value) == value
    assert round_trip(value).resume is MISSING


def test_no_initialiser_or_validator_runs_again():
    @dataclasses.dataclass
    class Doubled:
        n: int
        later: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.n *= 2
            self.note = ("made", self.n)

    @attrs.frozen(cache_hash=True)
    class Converted:
        n: int = attrs.field(converter=lambda n: n * 2)

    class Validated(pydantic.BaseModel, frozen=True):
        n: int = pydantic.Field(alias="N")
        unmentioned: int = 0
        _seen: list = pydantic.PrivateAttr(default_factory=list)
        _deleted: int = 1

        @pydantic.field_validator("n")
        @classmethod
        def double(cls, n):
            return n * 2

    model = Validated(N=1)
    model._seen.append(1)
    del model._deleted
    doubled, converted, validated = round_trip([Doubled(1), Converted(1), model])
    assert vars(doubled) == {"n": 2, "note": ("made", 2)}
    assert {converted} == {Converted(1)}
    assert exact(validated) == exact(model)
    assert validated.model_dump(exclude_unset=True) == {"n": 2}


def test_what_is_derived_is_left_out():
    @dataclasses.dataclass
    class Lazy(Generic[T]):
        n: int

        @cached_property
        def client(self):
            return object()

    used = Lazy[int](1)
    assert used.client
    assert vars(round_trip(used)) == {"n": 1}


def test_a_named_tuple_with_attributes():
    class Labelled(Point):
        pass

    point = Labelled(1, 2)
    point.label = "here"
    assert (type(again := round_trip(point)), again, again.label) == (Labelled, (1, 2), "here")


def test_what_pydantic_makes_of_plain_input():
    @pydantic.dataclasses.dataclass
    class Part:
        n: int

    class Parsed(pydantic.BaseModel):
        at: dt.datetime
        url: pydantic.HttpUrl
        root: pydantic.RootModel[list[int]]
        part: Part

    value = Parsed(at="2024-01-01T00:00+02:00", url="https://example.com", root=[1], part={"n": 1})
    assert exact(round_trip(value)) == exact(value)
    assert round_trip(value).model_dump_json() == value.model_dump_json()
    assert exact(round_trip(Parsed.model_construct())) == exact(Parsed.model_construct())


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.zeros((0, 3)),
        np.array(1.5),
        np.array(["a", "bc"]),
        np.array(["2024-01-01"], dtype="datetime64[D]"),
        np.ones(2, dtype=[("a", "i4"), ("b", "f8", (2,))]),
        *(np.float64(1.5), np.float32(2), np.bool_(True), np.longlong(3), np.str_("")),
    ],
    ids=repr,
)
def test_numpy(value):
    again = round_trip(value)
    assert (type(again), again.dtype, again.shape) == (type(value), value.dtype, value.shape)
    assert np.array_equal(again, value)
    assert not isinstance(again, np.ndarray) or again.flags.writeable


def test_langchain_messages():
    messages = pytest.importorskip("langchain_core.messages")
    chat = [
        messages.HumanMessage([{"type": "text", "text": "Hi"}], id="1", mood="calm"),
        messages.AIMessage("", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "c"}]),
        messages.ToolMessage("ok", tool_call_id="c", artifact={1, 2}),
        messages.AIMessageChunk("par"),
        messages.RemoveMessage(id="1"),
        messages.AIMessage("hello").text,
    ]
    assert exact(round_trip(chat)) == exact(chat)
    tree = ValueCodec().encode(chat)
    assert (tree[0]["$"], tree[0]["v"]["id"], tree[0]["v"]["type"]) == ("object", "1", "human")
    code = """
import sys, orjson
from eventpregel.codec import ValueCodec
tree = orjson.loads(sys.stdin.read())
print(type(ValueCodec(mode="read").decode(tree)[2]).__name__)
assert not {"langchain_core", "pydantic", "numpy"} & set(sys.modules)
print(type(ValueCodec().decode(tree)[2]).__name__)
"""
    assert in_new_process(code, orjson.dumps(tree)).split() == ["StoredObject", "ToolMessage"]

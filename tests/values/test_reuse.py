"""The list cache changes the speed of encoding and hashing, and nothing else."""

import dataclasses
import enum
from collections import OrderedDict
from copy import deepcopy
from operator import is_
from unittest import mock

import numpy
import orjson
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventpregel import UnstorableValueError, register_type
from eventpregel.codec import MAX_DEPTH, ValueCodec, copy_plans, encoder, exceptions
from eventpregel.core.values import list_cache
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import digest
from eventpregel.core.values.list_cache import ListCache
from tests.values.strategies import values


class Role(enum.StrEnum):
    USER = "user"


class Key(enum.StrEnum):
    A = "a"


class Said(pydantic.BaseModel, extra="allow"):
    role: str = "user"
    n: object = 0
    more: dict = {}


@dataclasses.dataclass
class Row:
    role: str
    n: object
    more: dict


class OtherRow(Row):
    pass


class Agreeable:
    def __eq__(self, other):
        return True


def items(make, count=20):
    more = {"a": 1, "b": 0.0, "c": [1], "d": {}, "e": (1,)}
    return [make(role="user", n=n, more=deepcopy(more)) for n in range(count)]


def fields(item):
    return item if type(item) is dict else vars(item)


def put(name, value):
    return lambda item: fields(item)["more"].__setitem__(name, value)


def tie(item):
    fields(item)["more"]["c"][:] = [fields(item)["more"]["c"]] * 2


CHANGES = {
    "a value": put("a", 2),
    "True for 1": put("a", True),
    "1.0 for 1": put("a", 1.0),
    "-0.0 for 0.0": put("b", -0.0),
    "a numpy number": put("b", numpy.float64(0)),
    "an array": put("c", numpy.ones(2)),
    "a tuple for a list": put("c", (1,)),
    "what equals anything": put("c", Agreeable()),
    "a cycle": tie,
    "a deep append": lambda item: fields(item)["more"]["c"].append(1),
    "the order of keys": lambda item: put("a", fields(item)["more"].pop("a"))(item),
    "an equal enum": lambda item: fields(item).update(role=Role.USER),
    "an equal dict": lambda item: fields(item).update(more=OrderedDict(fields(item)["more"])),
    "a key that is an equal enum": lambda item: fields(item).update(
        more={Key.A if key == "a" else key: v for key, v in fields(item)["more"].items()}
    ),
    "two values swapped": lambda item: fields(item).update(role=fields(item)["n"], n="user"),
    "an empty dict filled": lambda item: fields(item)["more"]["d"].update(x=1),
    "an empty list for an empty dict": put("d", []),
    "a deep tuple": put("e", (2,)),
    "another class": lambda item: type(item) is Row and setattr(item, "__class__", OtherRow),
    "a key more": lambda item: fields(item).update(other=1),
    "a key less": lambda item: fields(item).pop("n"),
    "the fields given": lambda item: getattr(item, "model_fields_set", set()).clear(),
    "an extra": lambda item: type(item) is Said and item.model_extra.update(x=1),
}


def outcome(codec, value):
    try:
        return orjson.dumps(codec.encode(value))
    except UnstorableValueError as error:
        return str(error)


def warmed(codec, value):
    """A caching codec that has met the value often enough to copy it by a plan."""
    caching = codec.caching_in(ListCache())
    tree = caching.encode(value)
    for _ in range(4):
        assert all(map(is_, caching.encode(caching.decode(tree)), tree))
    return caching, tree


@pytest.mark.parametrize("make", [dict, Said, Row])
@pytest.mark.parametrize("change", CHANGES)
def test_an_item_that_was_changed_in_place_gets_a_new_tree(make, change):
    codec = ValueCodec()
    caching, tree = warmed(codec, items(make))
    before, copy = deepcopy(tree), caching.decode(tree)
    CHANGES[change](copy[10])
    assert outcome(caching, copy) == outcome(codec, copy)
    assert same(tree, before)


@pytest.mark.parametrize("mode", ["run", "volatile"])
@settings(max_examples=settings().max_examples // 2)
@given(st.lists(values, max_size=3), st.data())
def test_a_list_encodes_and_hashes_the_same_however_it_has_changed(mode, others, data):
    codec, pool = ValueCodec(mode=mode), [*items(dict, 3), *items(Said, 3), *items(Row, 3)]
    caching, tree = warmed(codec, [*items(Said, 9), *items(dict, 9), *items(Row, 9)])
    for _ in range(4):
        copy = caching.decode(tree)
        spot = st.integers(0, len(copy))
        start, end = sorted(data.draw(st.tuples(spot, spot) | st.just((len(copy),) * 2)))
        copy[start:end] = deepcopy(data.draw(st.lists(st.sampled_from(pool + others), max_size=3)))
        tree = caching.encode(copy)
        assert same(tree, codec.encode(copy))
        for whole in (tree, {"z": 1.5, "é": tree, "a": data.draw(st.booleans()), "b": tree}):
            assert digest(whole, caching.lists) == digest(whole)


@pytest.mark.parametrize(
    "edit",
    [
        lambda chat: [{"role": "system"}, *chat],
        lambda chat: chat[5:],
        lambda chat: [chat[0], *chat[9:], {"role": "new"}],
        lambda chat: chat[::2],
    ],
    ids=["a system prompt", "a window", "a cut", "a filter"],
)
def test_the_items_that_remain_keep_their_trees(edit):
    caching, tree = warmed(ValueCodec(), items(Said, 60))
    kept = [item for item in edit(tree) if "type" in item]
    again = [item for item in caching.encode(edit(caching.decode(tree))) if "type" in item]
    assert list(map(id, again)) == list(map(id, kept))


def test_a_dict_that_only_looks_like_a_tagged_value_is_not_taken_for_one():
    caching, tree = warmed(codec := ValueCodec(), [*items(dict), {"n": (1,)}])
    assert outcome(caching, deepcopy(tree)) == outcome(codec, tree)


def test_a_class_that_is_registered_later_is_stored_in_the_new_way():
    cls = dataclasses.make_dataclass("Later", ["n"])
    caching, _ = warmed(ValueCodec(), rows := [*items(dict), *map(cls, range(20))])
    register_type(cls, name="reuse.Later", encode=lambda row: row.n, decode=cls)
    assert [item["v"] for item in caching.encode(rows)[20:]] == list(range(20))


def test_the_limits_hold_for_items_that_are_reused(monkeypatch):
    caching, _ = warmed(codec := ValueCodec(), rows := [*items(dict, 200), {"a": [[[[1]]]]}])
    nested = rows
    for _ in range(MAX_DEPTH - 5):
        nested = [nested]
    assert "deep" in outcome(caching, nested) == outcome(codec, nested)
    monkeypatch.setattr(encoder, "MAX_SIZE", 5000)
    with pytest.raises(UnstorableValueError):
        caching.encode(rows)


def test_a_window_that_moves_on_lets_go_of_the_items_behind_it():
    caching, tree = warmed(ValueCodec(), items(dict))
    for n in range(200):
        tree = caching.encode([*caching.decode(tree)[1:], {"new": n}])
    known = caching.lists.find(tree)
    assert 0 < len(known.memo("shape")) <= 3 * len(tree)


def test_of_many_lists_in_one_value_only_a_few_are_looked_up():
    caching = (codec := ValueCodec()).caching_in(ListCache())
    table = {f"{n}": items(dict) for n in range(100)}
    with mock.patch.object(ListCache, "find", autospec=True, side_effect=ListCache.find) as find:
        tree = caching.encode(table)
        assert caching.decode(tree) == table
        assert digest(tree, caching.lists) == digest(codec.encode(table))
    assert find.call_count <= 2 * list_cache.LISTS_PER_VALUE


@pytest.mark.parametrize(
    ("part", "kept"),
    [(Row("", 0, {}), 20), ("x" * 900, 5), ("x" * 9000, 4), (object(), 4)],
    ids=["light", "heavy", "huge", "shared"],
)
def test_heavy_lists_that_never_recur_are_let_go(monkeypatch, part, kept):
    monkeypatch.setattr(list_cache, "_MOST_BYTES", 100_000)
    caching = ValueCodec(mode="volatile").caching_in(ListCache())
    for batch in range(20):
        caching.encode([{"batch": batch, "part": part} for _ in range(20)])
    assert len(caching.lists.lists) == kept


def test_more_lists_than_the_cache_holds_do_not_push_each_other_out():
    cache, lists = ListCache(), [[{"of": key} for _ in range(20)] for key in range(40)]
    first = list(map(cache.find, lists))
    assert sum(map(is_, first, map(cache.find, lists))) >= 30
    newcomer = items(dict)
    assert len({id(each) for each in [cache.find(newcomer) for _ in range(40)][20:]}) == 1


@pytest.mark.parametrize("at", [0, 3, 4, 57, 98, 99])
def test_one_changed_item_costs_the_others_neither_their_trees_nor_an_encoding(at):
    caching, tree = warmed(ValueCodec(), items(Row, 100))
    copy = caching.decode(tree)
    copy[at].n = -1
    typed = encoder.Encoder.typed
    with mock.patch.object(encoder.Encoder, "typed", autospec=True, side_effect=typed) as write:
        again = caching.encode(copy)
    assert [n for n in range(100) if again[n] is not tree[n]] == [at]
    assert 0 < write.call_count < 20


@pytest.mark.parametrize("since", ["renamed", "converted", "another codec"])
def test_trees_that_would_now_be_written_otherwise_are_not_reused(since):
    cls = dataclasses.make_dataclass(f"Once_{since[0]}", ["n"])
    rows = [*items(dict), *map(cls, range(20))]
    old = ValueCodec(mode="volatile" if since == "another codec" else "run").encode(rows)
    if since == "renamed":
        register_type(cls, name="reuse.Renamed", aliases=[old[-1]["type"]])
    elif since == "converted":
        register_type(cls, name=old[-1]["type"], encode=lambda row: row.n, decode=cls)
    caching = (codec := ValueCodec()).caching_in(ListCache())
    caching.lists.find(old)
    assert same(caching.encode(rows), codec.encode(rows))


def test_an_object_with_a_few_items_of_a_huge_list_is_copied_and_not_shared(monkeypatch):
    caching, tree = warmed(ValueCodec(mode="volatile"), items(dict, 200))
    monkeypatch.setattr(encoder, "MAX_SIZE", 5000)
    row = Row("", caching.decode(tree)[:20], {})
    copy = caching.decode(caching.encode(row))
    assert copy == row
    assert copy is not row


def test_an_error_with_a_few_items_of_a_huge_list_keeps_them(monkeypatch):
    caching, tree = warmed(ValueCodec(), items(dict, 200))
    monkeypatch.setattr(exceptions, "_LARGEST_PART", 5000)
    error = ValueError(caching.decode(tree)[:20])
    assert caching.decode(caching.encode(error)).args == error.args


def test_a_refusal_is_not_chained_to_that_of_the_first_walk():
    cls = dataclasses.make_dataclass("Broken", [])
    register_type(cls, name="reuse.Broken", encode=lambda _: 1 / 0, decode=cls)
    caching, tree = warmed(ValueCodec(), items(dict))
    with pytest.raises(UnstorableValueError) as refused:
        caching.encode([*caching.decode(tree), cls()])
    assert refused.value.__cause__.__context__ is None


def test_a_list_of_many_shapes_is_not_checked_anew_for_every_few_new_items():
    caching, tree = warmed(ValueCodec(), [{f"{n}": [n]} for n in range(200)])
    value = caching.decode(tree)[:-1] + items(dict, 400)
    with mock.patch.object(copy_plans, "bisect_left", wraps=copy_plans.bisect_left) as look:
        assert same(caching.encode(value), ValueCodec().encode(value))
    assert look.call_count < 10 * len(value)


def test_a_codec_remembers_a_local_class_whose_trees_it_has_reused():
    cls, namesake = (dataclasses.make_dataclass("Namesake", ["n"]) for _ in range(2))
    first, tree = warmed(ValueCodec(), [*items(dict), *map(cls, range(20))])
    second = ValueCodec().caching_in(first.lists)
    again = second.encode(first.decode(tree))
    ValueCodec().encode(namesake(0))
    assert type(second.decode(again)[-1]) is cls


def test_a_plan_that_another_task_has_just_made_for_its_own_classes_is_not_used():
    mine, theirs = (dataclasses.make_dataclass("Raced", ["n"]) for _ in range(2))
    other, tree = warmed(ValueCodec([theirs]), list(map(theirs, range(20))))
    caching, forget = ValueCodec([mine]).caching_in(other.lists), list_cache.KnownList.forget

    def overtaken(known):
        forget(known)
        other.encode(other.decode(tree))

    with mock.patch.object(list_cache.KnownList, "forget", overtaken):
        assert type(caching.decode(tree)[0]) is mine

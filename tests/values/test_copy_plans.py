"""A copy plan changes the speed of a read, and nothing else."""

import dataclasses
import gc
from collections import deque

import attrs
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventpregel import StoredTypeError, register_type
from eventpregel.codec import ValueCodec, collector
from eventpregel.core.values.list_cache import ListCache
from tests.values.strategies import Key, Model, Note, Order, Point, exact, values
from tests.values.support import stored

PADDING = [{"n": n} for n in range(16)]


class Strict(pydantic.BaseModel):
    lines: list = []
    notes: dict = {}


class Secretive(pydantic.BaseModel):
    _seen: list = pydantic.PrivateAttr(default_factory=list)


@attrs.frozen(cache_hash=True)
class Hashed:
    part: tuple


SHAPES = [
    *([], {}, [[], {}], {"a": [1, {"b": []}]}, 1, None),
    *(Note([1]), Key([1]), Order([1], {}), Point([1]), Hashed((1,)), Secretive()),
    *(Strict(), Strict(lines=[]), Strict(lines=[Strict(notes={"a": []})])),
    *(Model(payload=[]), Model(payload={}, count=1), Model(payload=[1], other=[2])),
]


def mutable_parts(value):
    """All that could be changed in place within a value, by identity."""
    found, pending = {}, [value]
    while pending:
        part = pending.pop()
        is_model = isinstance(part, pydantic.BaseModel)
        is_record = is_model or dataclasses.is_dataclass(part) or attrs.has(type(part))
        if is_record or isinstance(part, list | dict | set | deque | bytearray):
            found[id(part)] = part
        if id(part) in found or isinstance(part, tuple):
            pending += [each for each in gc.get_referents(part) if not isinstance(each, type)]
    return found


def assert_reads(codec, lists):
    caching, earlier = codec.caching_in(ListCache()), {}
    for tree in lists:
        value = caching.decode(tree)
        assert exact(value) == exact(codec.decode(tree))
        parts = mutable_parts(value)
        assert len(parts) == len(mutable_parts(codec.decode(tree)))
        assert parts.keys().isdisjoint(earlier | mutable_parts(tree))
        earlier |= parts


@pytest.mark.parametrize("mode", ["run", "volatile"])
def test_each_shape_is_copied_whole(mode):
    codec = ValueCodec(mode=mode)
    tree = codec.encode(SHAPES * 2)
    assert_reads(codec, [tree] * 6)


@given(st.lists(values | st.sampled_from(SHAPES), min_size=1, max_size=4), st.data())
def test_a_list_reads_the_same_however_it_has_changed(items, data):
    codec = ValueCodec()
    lists = [stored(codec.encode(PADDING + items + PADDING[:1]))] * 3
    for _ in range(4):
        last, spot = lists[-1], st.integers(0, len(lists[-1]))
        start, end = sorted(data.draw(st.tuples(spot, spot) | st.just((len(last),) * 2)))
        new = stored(codec.encode(data.draw(st.lists(st.sampled_from(items), max_size=2))))
        lists += [last[:start] + new + last[end:]] * data.draw(st.integers(1, 2))
    assert_reads(codec, lists)


def test_an_item_that_is_only_equal_is_not_taken_for_the_old_one():
    tree = [*PADDING, {"n": 1}]
    assert_reads(ValueCodec(), [*[tree] * 4, [*PADDING, {"n": True}], [*PADDING, {"n": 1.0}]])


def named(name, *fields):
    return register_type(dataclasses.make_dataclass(name, fields), name=f"copy_plans.{name}")


def test_a_class_that_is_defined_again_is_used_at_once():
    caching = (codec := ValueCodec()).caching_in(ListCache())
    tree = codec.encode([named("Reloaded", "a")(1)] * 16)
    for _ in range(5):
        caching.decode(tree)
    newer = named("Reloaded", "a", ("b", list, dataclasses.field(default_factory=list)))
    for _ in range(5):
        assert caching.decode(tree) == [newer(1, [])] * 16


def test_a_class_that_has_drifted_fails_only_the_lists_that_hold_it():
    caching = (codec := ValueCodec()).caching_in(ListCache())
    tree = codec.encode([*PADDING, named("Drifted", "a")(1)])
    for _ in range(5):
        caching.decode(tree)
    named("Drifted", "b")
    assert caching.decode(tree[:-1]) == PADDING
    with pytest.raises(StoredTypeError, match="no longer has the field 'a'"):
        caching.decode(tree)


@pytest.fixture
def threshold():
    gc.collect()
    usual = gc.get_threshold()
    yield lambda: gc.get_threshold()[0]
    gc.set_threshold(*usual)


def test_the_collector_gives_a_copy_room_only_until_its_next_collection(threshold):
    gc.set_threshold(555)
    collector.make_room(300)
    assert 300 * 8 < threshold() < 300 * 40
    collector.make_room(10**9)
    assert threshold() < 300_000
    gc.collect(0)
    assert threshold() == 555


@pytest.mark.parametrize("own", [0, 100_000])
def test_a_programs_own_threshold_stays(threshold, own):
    collector.make_room(300)
    gc.set_threshold(own)
    collector.make_room(300)
    gc.collect(0)
    assert threshold() == own

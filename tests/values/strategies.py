"""Hypothesis strategies for values and trees, and an exact comparison that shares no code with
the codec."""

import dataclasses
import datetime as dt
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import attrs
import pydantic
from hypothesis import strategies as st

from eventpregel.core.commands import Command, Interrupt, Overwrite, Send


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass
class Note:
    body: Any
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    part: Any


@attrs.define
class Order:
    item: Any
    _secret: Any = None


class Model(pydantic.BaseModel, extra="allow"):
    payload: Any
    count: int = 0


def exact(value):
    """A description that is equal only for values of the same types, order and hidden state."""
    kind = type(value)
    if kind in (set, frozenset):
        return kind, sorted(repr(exact(member)) for member in value)
    if isinstance(value, dict):
        pairs = [(exact(key), exact(item)) for key, item in value.items()]
        return kind, getattr(value, "default_factory", None), pairs
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), [exact(item) for item in value]
    if isinstance(value, pydantic.BaseModel):
        hidden = (value.model_fields_set, value.model_extra, value.__pydantic_private__)
        return kind, exact(vars(value)), exact(hidden)
    if dataclasses.is_dataclass(value) or attrs.has(kind):
        fields = attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(kind)
        return kind, [exact(getattr(value, field.name)) for field in fields]
    return kind, hex(value) if kind is int else repr(value)


texts = st.text(st.characters() | st.sampled_from('$"\\\x00\ud800\udc80'), max_size=8)
_names = st.sampled_from(["a", "b", "v", "type", "é", ""])
_zones = st.one_of(
    st.none(),
    st.sampled_from([dt.UTC, ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(0), "Z")]),
    st.timedeltas(dt.timedelta(hours=-23), dt.timedelta(hours=23)).map(dt.timezone),
)

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, 2**70]),
    st.floats(),
    texts,
    st.binary(max_size=8),
    st.complex_numbers(),
    st.datetimes(timezones=_zones),
    st.times(timezones=_zones),
    st.dates(),
    st.timedeltas(),
    st.decimals().filter(lambda number: not Decimal.is_snan(number)),
    st.fractions(),
    st.uuids(),
    st.sampled_from([Path("a/b"), PurePosixPath("/\udc80"), PureWindowsPath("C:/x"), range(3)]),
    st.sampled_from([*Colour, Access.READ, Access(3), Access(0), Access(9)]),
)

hashables = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(inner, inner) | st.frozensets(inner, max_size=3) | st.builds(Key, inner)
    ),
    max_leaves=4,
)


def _container_of(inner):
    lists = st.lists(inner, max_size=4)
    mappings = st.dictionaries(hashables | _names | st.just("$"), inner, max_size=3)
    return st.one_of(
        lists,
        st.dictionaries(_names, inner, max_size=4),
        mappings,
        lists.map(tuple),
        st.sets(hashables, max_size=4),
        st.builds(deque, lists, st.none() | st.integers(0, 5)),
        mappings.map(OrderedDict),
        mappings.map(Counter),
        st.builds(defaultdict, st.sampled_from([None, list, int]), mappings),
        st.builds(Point, inner, inner),
        st.builds(Note, inner),
        st.builds(Order, inner, inner),
        st.builds(Model, payload=inner),
        st.builds(Model, payload=st.none(), count=st.just(0), other=inner),
        st.builds(Overwrite, inner),
        st.builds(Send, st.just("node"), inner),
        st.builds(Interrupt, inner, st.just("id")),
        st.builds(Command, update=inner, goto=st.just(["node"])),
        st.builds(Command, resume=inner),
    )


def _containers(inner):
    # Wrapped, or the strategy's repr would grow twentyfold with each level.
    choice = _container_of(inner)
    return st.composite(lambda draw: draw(choice))()


values = st.recursive(leaves | st.binary(max_size=4).map(bytearray), _containers, max_leaves=10)
"""Any storable value."""

_json_leaves = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 0.0, -0.0, 1.0, "", "a"]),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.lists(st.sampled_from(["ab" * 20, "c" * 50, "é😀", "\n"]), max_size=8).map("".join),
)

json_trees = st.recursive(
    _json_leaves,
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(_names, inner, max_size=5),
    max_leaves=20,
)
"""Trees without tags, rich in values that `==` confuses."""


@st.composite
def edited(draw, tree, parts=json_trees):
    """`tree` with a change somewhere in it. It shares what did not change."""
    if not tree or type(tree) not in (list, dict, str) or draw(st.integers(0, 9)) == 0:
        return draw(parts)
    start = draw(st.integers(0, len(tree) - 1))
    end = draw(st.integers(start, len(tree)))
    if type(tree) is str:
        return tree[:start] + draw(st.sampled_from(["", "x", "c" * 60])) + tree[end:]
    keys = list(tree) if type(tree) is dict else range(len(tree))
    if draw(st.booleans()):
        changed = tree.copy()
        changed[keys[start]] = draw(edited(tree[keys[start]], parts))
        return changed
    if type(tree) is list:
        return tree[:start] + draw(st.lists(parts, max_size=2)) + tree[end:]
    entries = list(tree.items())
    entries[start:end] = draw(st.lists(st.tuples(_names, parts), max_size=2))
    return dict(draw(st.permutations(entries)) if draw(st.booleans()) else entries)

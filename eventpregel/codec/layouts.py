"""Data classes of every make, stored as their instances' own state.

No `__init__`, validator or converter runs on the way back, since the state is already what they
made of it. Only the default of a field that was added since is computed.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from operator import attrgetter, countOf
from types import MemberDescriptorType
from typing import Any, Final, TypeAlias

import attrs

from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder
from eventpregel.codec.faults import Misfit, Refusal, expect
from eventpregel.codec.registry import name_of
from eventpregel.core.commands import MISSING, Command
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import TAG, Tree

State: TypeAlias = dict[str, Any]
Default: TypeAlias = Callable[[State], Any] | None
"""Makes a field's default from the other fields; None if it has none."""

_HASH_CACHE: Final = "_attrs_cached_hash"
_DICT: Final = attrgetter("__dict__")
_REGULAR_PARTS: Final = frozenset({TAG, "type", "class", "v", "given"})


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of the state that instances keep outside their `__dict__`."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }


def state_of(value: Any, slots: dict[str, Any]) -> State:
    state = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in slots.items():
        with suppress(AttributeError):
            state[name] = slot.__get__(value)
    return state


class Layout:
    """How instances of one dataclass or attrs class are taken apart and put together."""

    def __init__(self, cls: Any, defaults: dict[str, Default]) -> None:
        self.cls, self.carried, self.name = cls, SharedObject(cls), name_of(cls)
        self.tag = "command" if issubclass(cls, Command) else "object"
        self.defaults = defaults
        self.order = list(defaults)
        self.slots = slots_of(cls)
        self.has_dict = bool(cls.__dictoffset__)
        self.only_dict = self.has_dict and not self.slots and not issubclass(cls, tuple)
        self.caches_hash = _HASH_CACHE in getattr(
            getattr(cls.__hash__, "__code__", None), "co_names", ()
        )
        # These are worked out again on demand, or describe the instance and are no part of it.
        self.derived = {"__orig_class__", _HASH_CACHE} | {
            name
            for base in cls.__mro__
            for name, member in vars(base).items()
            if isinstance(member, cached_property)
        }

    def state(self, value: Any) -> State:
        return state_of(value, self.slots)

    def write(self, encoder: Encoder, value: Any, depth: int) -> Tree:
        state = value.__dict__ if self.only_dict else self.state(value)
        regular = list(state) == self.order
        fields = state if regular else {name: state[name] for name in self.order if name in state}
        try:
            tree = encoder.typed(self.tag, self.name, self.carried, encoder.fields(fields, depth))
        except Refusal as refusal:
            if refusal.trail:
                refusal.under(value, refusal.trail.pop()[1])
            raise
        if not regular:
            if unset := [name for name in self.order if name not in state]:
                tree["unset"] = unset
            others = state.keys() - fields.keys() - self.derived
            if attributes := {name: item for name, item in state.items() if name in others}:
                tree["attributes"] = encoder.inner(value, attributes, depth)
        return tree

    def read(self, decoder: Decoder, tree: Tree) -> Any:
        if "extra" in tree or "private" in tree:
            raise Misfit("it has pydantic extras or private attributes, and the class has none.")
        return self._instance(self.read_state(decoder, tree))

    def _instance(self, state: State) -> Any:
        value = self.build(state)
        if self.caches_hash:
            object.__setattr__(value, _HASH_CACHE, None)
        return value

    def is_regular(self, tree: Tree) -> bool:
        """Whether the tree holds today's fields and nothing else, as most do."""
        return _REGULAR_PARTS.issuperset(tree) and list(tree["v"]) == self.order

    def instances(self, states: list[State], given: tuple[str, ...]) -> list[Any]:
        """`read` for many regular trees, given fresh copies of their fields."""
        return list(map(self._instance, states))

    def states(self, values: list[Any], given: tuple[str, ...]) -> list[State]:
        """The inverse of `instances`. Empty unless all are such instances as that makes."""
        if countOf(map(type, values), self.cls) < len(values):
            return []
        return list(map(_DICT if self.only_dict else self.state, values))

    def read_state(self, decoder: Decoder, tree: Tree) -> State:
        state = decoder.fields(tree["v"])
        if list(state) != self.order:
            state = self._fit(state, expect(list, tree.get("unset", [])))
        if "attributes" in tree:
            state |= expect(dict, decoder.decode(tree["attributes"]))
        return state

    def build(self, state: State) -> Any:
        return self.fill(object.__new__(self.cls), state)

    def fill(self, value: Any, state: State) -> Any:
        for name, slot in self.slots.items():
            if name in state:
                slot.__set__(value, state.pop(name))
        if state:
            if not self.has_dict:
                raise Misfit(f"the class has no place for {_listed(state)}. Add it as a field.")
            value.__dict__.update(state)
        return value

    def _fit(self, stored: State, unset: list[str]) -> State:
        if gone := [name for name in stored if name not in self.defaults]:
            raise Misfit(f"the class no longer has the field {_listed(gone)}. Put it back.")
        added = [name for name in self.order if name not in stored and name not in unset]
        if required := [name for name in added if self.defaults[name] is None]:
            raise Misfit(f"the field {_listed(required)} was added. Give it a default.")
        for name in added:
            stored[name] = make_default(name, self.defaults[name], stored)
        return {name: stored[name] for name in self.order if name in stored}


class TupleLayout(Layout):
    def state(self, value: Any) -> State:
        if len(value) != len(self.order):
            raise Refusal(value, "it has not one item for each field. Write tuple(value).")
        return dict(zip(self.order, tuple.__iter__(value), strict=True)) | state_of(value, {})

    def build(self, state: State) -> Any:
        items = [state.pop(name) for name in self.order]
        return self.fill(tuple.__new__(self.cls, items), state)


def make_default(name: str, default: Any, others: State) -> Any:
    try:
        return default(others)
    except Exception as error:
        raise Misfit(f"the default of the added field {name!r} raised {error!r}.") from error


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))


def plain_layout(cls: Any) -> Layout | None:
    """The layout of a named tuple, a dataclass or an attrs class."""
    if issubclass(cls, tuple):
        if type(names := getattr(cls, "_fields", None)) is not tuple:
            return None
        given = getattr(cls, "_field_defaults", {})
        return TupleLayout(cls, {name: _constant(given.get(name, MISSING)) for name in names})
    defaults: dict[str, Default] = {}
    if attrs.has(cls):
        defaults |= {field.name: _attrs_default(cls, field) for field in cls.__attrs_attrs__}
    elif not dataclasses.is_dataclass(cls):
        return None
    if dataclasses.is_dataclass(cls):
        defaults |= {field.name: _dataclass_default(field) for field in dataclasses.fields(cls)}
    return Layout(cls, defaults) if TAG not in defaults and is_plain(cls) else None


def is_plain(cls: type) -> bool:
    """Whether an instance is nothing but its attributes.

    One with a built-in base has hidden state, and one with `__del__` owns something that a copy
    would release.
    """
    if hasattr(cls, "__del__"):
        return False
    try:
        object.__new__(cls)
    except TypeError:
        return False
    return True


def _constant(default: Any) -> Default:
    return None if default is MISSING else lambda others: deepcopy(default)


def _dataclass_default(field: "dataclasses.Field[Any]") -> Default:
    factory = field.default_factory
    if factory is not dataclasses.MISSING:
        return lambda others: factory()
    if type(field.default).__module__ == "pydantic.fields":
        return pydantic_default(field.default)
    return _constant(MISSING if field.default is dataclasses.MISSING else field.default)


def _attrs_default(cls: type, field: Any) -> Default:
    if field.default is attrs.NOTHING:
        return None
    return partial(_compute_attrs_default, cls, field)


def _compute_attrs_default(cls: type, field: Any, others: State) -> Any:
    so_far: Any = object.__new__(cls)
    for name, item in others.items():
        object.__setattr__(so_far, name, item)
    value, converter = field.default, field.converter
    if hasattr(value, "takes_self"):
        value = value.factory(so_far) if value.takes_self else value.factory()
    if isinstance(converter, attrs.Converter):
        given: Any = converter
        return given.converter(value, *[so_far] * given.takes_self, *[field] * given.takes_field)
    return converter(value) if converter else value


def pydantic_default(field: Any) -> Default:
    if field.is_required():
        return None
    if getattr(field, "default_factory_takes_validated_data", False):
        return lambda others: field.default_factory(others)
    return lambda others: field.get_default(call_default_factory=True)

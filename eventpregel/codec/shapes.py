"""Copying many trees at once, and telling whether such copies have been changed.

Trees have one *shape* if they hold their inner lists, dicts and objects in the same places. They
are handled a place at a time, so that the loop over them runs inside Python's own builtins.
"""

from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import countOf, is_, itemgetter, setitem
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder
from eventpregel.codec.faults import MAX_DEPTH
from eventpregel.core.values.deltas import same
from eventpregel.core.values.trees import SCALARS, TAG, Tree

if TYPE_CHECKING:
    from eventpregel.codec.layouts import Layout

Classes: TypeAlias = set[tuple[str, type | None]]
"""The names in some trees, each with the class to which it led."""

_FIELDS: Final = itemgetter("v")
_flat: Final = chain.from_iterable


class _Object(NamedTuple):
    """What the trees of some objects say besides their fields."""

    layout: "Layout"
    name: str
    carries_class: bool
    given: tuple[str, ...]  # a pydantic model's `model_fields_set`

    def is_written_so(self, encoder: Encoder) -> bool:
        """Whether `encoder` would say the same.

        The class may have been registered since, or the trees may be another codec's.
        """
        from eventpregel.codec.objects import converter_of, layout_of

        if (layout := layout_of(self.layout.cls)) is not self.layout:
            return False
        if self.name != layout.name or converter_of(layout.cls):
            return False
        if (classes := encoder.classes) and classes.encoded.get(self.name) is not layout.cls:
            classes.note(self.name, layout.cls)  # As in encoding, or a namesake might be decoded.
        return self.carries_class == (classes is None)


class Shape(NamedTuple):
    kind: Any  # list or dict; or None for a tagged value that is decoded and encoded as usual
    inner: "tuple[tuple[Any, Shape], ...]" = ()  # the places that a shallow copy would share
    of: _Object | None = None  # if the above describe an object's fields
    is_empty: bool = False

    def copies(self, trees: list[Tree], decoder: Decoder) -> list[Any]:
        copy: Callable[[Tree], Any] = self.kind.copy if self.kind else decoder.decode
        values = list(map(copy, map(_FIELDS, trees) if self.of else trees))
        for place, shape in self.inner:
            if shape is _EMPTY[dict]:
                for value in values:
                    value[place] = {}
            elif shape is _EMPTY[list]:
                for value in values:
                    value[place] = []
            else:
                parts = list(map(itemgetter(place), values))
                put(values, repeat(place), shape.copies(parts, decoder))
        return self.of.layout.instances(values, self.of.given) if self.of else values

    def are_copies(
        self, values: list[Any], trees: list[Tree], encoder: Encoder, depth: int
    ) -> bool:
        """Whether each value still holds the very scalars of its tree, in their places.

        Equal ones would not do, as `1 == True`, and an object of the user's may equal anything.
        """
        if self.kind is None:
            return same([encoder.encode(value, depth) for value in values], trees)
        if self.of is not None:
            values, trees = self.of.layout.states(values, self.of.given), list(map(_FIELDS, trees))
            if not (values and self.of.is_written_so(encoder)):
                return False
        if depth + 1 >= MAX_DEPTH or countOf(map(type, values), self.kind) < len(values):
            return False
        if not (self._have_fields(values, trees) if self.of else self._have_items(values, trees)):
            return False
        for place, shape in self.inner:
            parts = list(map(get := itemgetter(place), values))
            if shape.is_empty:
                if countOf(map(type, parts), shape.kind) < len(parts) or any(parts):
                    return False
            elif not shape.are_copies(parts, list(map(get, trees)), encoder, depth + 1):
                return False
        return True

    def _have_items(self, values: list[Any], trees: list[Tree]) -> bool:
        """Whether lists or dicts have their trees' lengths, keys and scalars."""
        lengths = list(map(len, trees))
        if list(map(len, values)) != lengths:
            return False
        mine: Iterable[Any] = values
        theirs: Iterable[Any] = trees
        if self.kind is dict:
            if not all(map(is_, _flat(values), _flat(trees))):
                return False
            mine, theirs = map(dict.values, values), map(dict.values, trees)
        # No value holds a container of a tree, so only the scalars can be the same objects.
        scalars = sum(lengths) - len(self.inner) * len(trees)
        return sum(map(is_, _flat(mine), _flat(theirs))) == scalars

    def _have_fields(self, states: list[dict[str, Any]], trees: list[Tree]) -> bool:
        """The same for objects, in half the time, since all have the same keys."""
        names = list(trees[0])
        if list(_flat(states)) != names * len(states):
            return False
        for name in names:
            if type(trees[0][name]) in SCALARS:
                for state, tree in zip(states, trees, strict=True):
                    if state[name] is not tree[name]:
                        return False
        return True


_EMPTY: Final = {kind: Shape(kind, is_empty=True) for kind in (dict, list)}


def put(containers: Iterable[Any], places: Iterable[Any], values: list[Any]) -> None:
    """`container[place] = value` for each three in turn, with no loop in Python."""
    any(map(setitem, containers, places, values))


def shape_of(tree: Tree, decoder: Decoder, classes: Classes) -> Shape:
    """Adds to `classes` those on which the answer depends."""
    kind = type(tree)
    if kind is list or (kind is dict and TAG not in tree):
        return Shape(kind, _inner(tree, decoder, classes)) if tree else _EMPTY[kind]
    if kind is dict and tree[TAG] == "object":
        from eventpregel.codec.objects import layout_of

        cls = decoder.class_of(tree)
        if "class" not in tree:
            classes.add((tree["type"], cls))
        if cls is not None and (layout := layout_of(cls)) and layout.is_regular(tree):
            of = _Object(layout, tree["type"], "class" in tree, tuple(tree.get("given", ())))
            return Shape(dict, _inner(tree["v"], decoder, classes), of)
    return Shape(None)


def _inner(tree: Tree, decoder: Decoder, classes: Classes) -> tuple[tuple[Any, Shape], ...]:
    places = tree.items() if type(tree) is dict else enumerate(tree)
    return tuple(
        [(at, shape_of(v, decoder, classes)) for at, v in places if type(v) not in SCALARS]
    )

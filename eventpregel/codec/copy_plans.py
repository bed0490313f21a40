"""Fresh copies of a long list that is read again and again, as a conversation is.

Decoding works out what each item is, every time. A *copy plan* keeps the answer: it sorts the items
into batches of one *shape*. A batch is copied a field at a time, with nothing left but to allocate.
A plan holds no decoder, so it serves every graph that finds the same classes.
"""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import itemgetter, setitem
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from eventpregel.codec.collector import make_room
from eventpregel.codec.decoder import SCALARS, Decoder
from eventpregel.core.values.list_cache import LISTS_PER_VALUE, KnownList, ListCache, is_long
from eventpregel.core.values.trees import TAG, Tree

if TYPE_CHECKING:
    from eventpregel.codec.layouts import Layout

_READINGS_TO_PAY: Final = 3
"""A plan costs about what so many readings would save, and most lists are read only once."""

_Classes: TypeAlias = set[tuple[str, type | None]]
"""The names in some items, each with the class to which it led."""


class _Shape(NamedTuple):
    copy: Callable[[Any], Any] | None  # a shallow copy of a list or a dict, or None to decode it
    inner: "tuple[tuple[Any, _Shape], ...]" = ()  # the places that such a copy would share
    layout: "Layout | None" = None  # if it is an object, whose fields the above describe
    given: tuple[str, ...] = ()  # if that is a pydantic model

    def copies(self, trees: list[Tree], decoder: Decoder) -> list[Any]:
        copy = self.copy or decoder.decode
        values = list(map(copy, map(_FIELDS, trees) if self.layout else trees))
        for place, shape in self.inner:
            if shape is _EMPTY[dict]:
                for value in values:
                    value[place] = {}
            elif shape is _EMPTY[list]:
                for value in values:
                    value[place] = []
            else:
                parts = list(map(itemgetter(place), values))
                _put(values, repeat(place), shape.copies(parts, decoder))
        return self.layout.instances(values, self.given) if self.layout else values


_FIELDS: Final = itemgetter("v")
_EMPTY: Final = {dict: _Shape(lambda tree: {}), list: _Shape(lambda tree: [])}


def _put(containers: Any, places: Any, values: list[Any]) -> None:
    any(map(setitem, containers, places, values))


class _CopyPlan(NamedTuple):
    batches: dict[_Shape, tuple[list[int], list[Tree]]]  # positions, and the items there
    classes: _Classes

    def copies(self, count: int, decoder: Decoder) -> list[Any]:
        values: list[Any] = [None] * count
        for shape, (positions, trees) in self.batches.items():
            if len(trees) == count:
                return shape.copies(trees, decoder)
            _put(repeat(values), positions, shape.copies(trees, decoder))
        return values


class PlanningDecoder(Decoder):
    """Decodes one value as `plain` does, but copies a long list by a plan once it is read often."""

    __slots__ = ("_lists", "_looked_up", "_plain")

    def __init__(self, plain: Decoder, lists: ListCache) -> None:
        super().__init__(plain.reader_for, plain.classes, plain.lenient)
        self._plain, self._lists, self._looked_up = plain, lists, 0

    def items(self, tree: Tree) -> list[Any]:
        if not is_long(tree):
            return super().items(tree)
        if self._looked_up == LISTS_PER_VALUE:
            return self._plain.items(tree)
        self._looked_up += 1
        known = self._lists.find(tree)
        known.readings += 1
        make_room(len(tree))
        if known.readings > _READINGS_TO_PAY:
            plan = known.accumulate("copy plan", _CopyPlan({}, set()), partial(self._extend, known))
            if all(self.classes.find(name) is cls for name, cls in plan.classes):
                return plan.copies(len(tree), self._plain)
            known.forget()  # A name leads to another class now, as after a reload.
        return self._plain.items(tree)

    def _extend(self, known: KnownList, last: _CopyPlan, start: int) -> _CopyPlan:
        def look_at(position: int) -> tuple[_Shape, _Classes]:
            found: _Classes = set()
            return self._shape(known.items[position], found), found

        batches = {shape: (at.copy(), trees.copy()) for shape, (at, trees) in last.batches.items()}
        classes = last.classes.copy()
        for position, (shape, found) in enumerate(known.each("shape", look_at, start), start):
            positions, trees = batches.get(shape) or batches.setdefault(shape, ([], []))
            positions.append(position)
            trees.append(known.items[position])
            classes |= found
        return _CopyPlan(batches, classes)

    def _shape(self, tree: Tree, classes: _Classes) -> _Shape:
        kind = type(tree)
        if kind is list or (kind is dict and TAG not in tree):
            return _Shape(kind.copy, self._inner(tree, classes)) if tree else _EMPTY[kind]
        if kind is dict and tree[TAG] == "object":
            from eventpregel.codec.objects import layout_of

            cls = self.class_of(tree)
            if "class" not in tree:
                classes.add((tree["type"], cls))
            if cls is not None and (layout := layout_of(cls)) and layout.is_regular(tree):
                inner = self._inner(tree["v"], classes)
                return _Shape(dict.copy, inner, layout, tuple(tree.get("given", ())))
        return _Shape(None)

    def _inner(self, tree: Tree, classes: _Classes) -> tuple[tuple[Any, _Shape], ...]:
        places = tree.items() if type(tree) is dict else enumerate(tree)
        return tuple([(at, self._shape(v, classes)) for at, v in places if type(v) not in SCALARS])

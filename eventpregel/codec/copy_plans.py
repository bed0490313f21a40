"""Fresh copies of a long list that is read again and again, as a conversation is.

Decoding works out what each item is, every time. A *copy plan* keeps the answer: it sorts the items
into batches of one shape. A plan holds no decoder, so it serves every graph that finds the same
classes.
"""

from bisect import bisect_left
from itertools import repeat
from typing import Any, Final, NamedTuple

from eventpregel.codec.collector import make_room
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder
from eventpregel.codec.shapes import Classes, Shape, put, shape_of
from eventpregel.core.values.list_cache import LISTS_PER_VALUE, KnownList, ListCache, is_long
from eventpregel.core.values.trees import Tree

_READINGS_TO_PAY: Final = 3
"""A plan costs about what so many readings would save, and most lists are read only once."""


class CopyPlan(NamedTuple):
    batches: dict[Shape, tuple[list[int], list[Tree]]]  # positions, and the items there
    classes: Classes

    def copies(self, count: int, decoder: Decoder) -> list[Any]:
        values: list[Any] = [None] * count
        for shape, (positions, trees) in self.batches.items():
            if len(trees) == count:
                return shape.copies(trees, decoder)
            put(repeat(values), positions, shape.copies(trees, decoder))
        return values

    def are_copies(self, values: list[Any], start: int, encoder: Encoder, depth: int) -> bool:
        """Whether `values` would encode as the items from `start` on."""
        for shape, (positions, trees) in self.batches.items():
            batch = slice(*(bisect_left(positions, at) for at in (start, start + len(values))))
            chosen = [values[at - start] for at in positions[batch]]
            if chosen and not shape.are_copies(chosen, trees[batch], encoder, depth):
                return False
        return True


def plan_of(known: KnownList, decoder: Decoder) -> CopyPlan:
    """The list's plan, for the classes that this decoder finds."""
    plan = _cached_plan(known, decoder)
    for name, cls in plan.classes:
        if decoder.classes.find(name) is not cls:  # It leads to another class, as after a reload.
            known.forget()
            # Not from `known`, where a task of another graph may have put its own plan by now.
            return _cached_plan(KnownList(known.items), decoder)
    return plan


def _cached_plan(known: KnownList, decoder: Decoder) -> CopyPlan:
    def look_at(position: int) -> tuple[Shape, Classes]:
        found: Classes = set()
        return shape_of(known.items[position], decoder, found), found

    def extend(last: CopyPlan, start: int) -> CopyPlan:
        batches, classes = last.batches.copy(), last.classes.copy()
        added: dict[Shape, list[int]] = {}
        for position, (shape, found) in enumerate(known.each("shape", look_at, start), start):
            added.setdefault(shape, []).append(position)
            classes |= found
        for shape, new in added.items():
            positions, trees = batches.get(shape, ([], []))
            batches[shape] = positions + new, trees + [known.items[at] for at in new]
        return CopyPlan(batches, classes)

    return known.accumulate("copy plan", _NO_PLAN, extend)


_NO_PLAN: Final = CopyPlan({}, set())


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
            return plan_of(known, self._plain).copies(len(tree), self._plain)
        return self._plain.items(tree)

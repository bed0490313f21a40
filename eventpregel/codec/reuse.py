"""Encoding a long list so that each unchanged item gets the tree that it had before.

User code is handed copies, and hands them back as a prompt, a write or a reducer's result. A new
tree for each would have to be compared and hashed all over again. So the encoder walks along a
known list beside the value, and takes that list's items wherever they are the same.

Nothing is assumed of an object for being the one that was handed out: it may have been changed in
place. The list's copy plan checks a whole stretch of items, in a fraction of the time that encoding
them takes. A stretch that fails is halved, and a short one is encoded and compared item by item.
"""

from collections.abc import Callable
from typing import Any, Final

from eventpregel.codec.classes import ClassFinder
from eventpregel.codec.copy_plans import plan_of
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder, Writer
from eventpregel.codec.faults import MAX_DEPTH
from eventpregel.core.values.deltas import spelled
from eventpregel.core.values.list_cache import (
    LISTS_PER_VALUE,
    LONG_LIST,
    KnownList,
    ListCache,
    is_long,
)
from eventpregel.core.values.trees import SCALARS, Tree

_PROBES: Final = 4
"""How many of a list's first items may say which known list it is. Some may be a system prompt."""
_REACH: Final = 32
"""How many items in a row may have been dropped from a known list, or put into it."""
_UNCHECKED: Final = 8
"""How many items after a changed stretch are simply encoded, as changes often come together."""


class ReusingEncoder(Encoder):
    """Once it `has_reused`, it overrates sizes and cannot say where in a value a fault lies.

    So if it then raises, the caller must encode the value again without the cache.
    """

    __slots__ = ("_decoder", "_lists", "_looked_up", "has_reused")

    def __init__(
        self,
        writer_for: Callable[[type], Writer],
        classes: ClassFinder | None,
        decoder: Decoder,
        lists: ListCache | None,
    ) -> None:
        super().__init__(writer_for, classes, classes is None)
        self._decoder, self._lists, self._looked_up, self.has_reused = decoder, lists, 0, False

    def items(self, value: Any, depth: int, indexed: bool = True) -> list[Tree]:
        lists = self._lists
        if lists is None or len(value) < LONG_LIST or type(value) is not list or depth >= MAX_DEPTH:
            return super().items(value, depth, indexed)
        if type(value[-1]) in SCALARS or not indexed or self._looked_up == LISTS_PER_VALUE:
            return super().items(value, depth, indexed)
        self._looked_up += 1
        self._lists = None  # The lists inside its items would crowd it out of the cache.
        try:
            trees = self._beside_known(value, depth, lists) or super().items(value, depth)
        finally:
            self._lists = lists
        if is_long(trees):
            lists.find(trees)
        return trees

    def _beside_known(self, values: list[Any], depth: int, lists: ListCache) -> list[Tree] | None:
        """The trees, or None if no known list has one of the first values near its start."""
        # The search must not cost more than the encoding that it may save.
        candidates, is_found = lists.lists[: len(values) // _PROBES], False
        first: list[Tree] = []
        while candidates and len(first) < _PROBES and not (is_found and len(candidates) == 1):
            self.has_reused = True
            first.append(probe := self.encode(values[len(first)], depth + 1))
            if holders := [known for known in candidates if probe in known.items[:_REACH]]:
                candidates, is_found = holders, True
        return self._walk(values, first, depth + 1, candidates[0]) if is_found else None

    def _walk(self, values: list[Any], first: list[Tree], depth: int, known: KnownList) -> Tree:
        """`first` has the trees of the first values. `position` is the next old item to match."""
        old, plan = known.items, plan_of(known, self._decoder)
        trees: list[Tree] = []
        position = misses = 0

        def add(new: list[Tree]) -> None:
            nonlocal position, misses
            for tree in new:
                match = _position_of(tree, old, position) if misses < _REACH else None
                trees.append(tree if match is None else old[match])
                position, misses = (position, misses + 1) if match is None else (match + 1, 0)

        add(first)
        # A check takes time for each batch, so it pays only for a stretch of as many items.
        batches = len(plan.batches)
        stretch, shortest = len(values), 2 * batches
        while left := len(values) - (at := len(trees)):
            stretch = min(stretch, left, len(old) - position)
            pays = stretch >= batches
            if pays and plan.are_copies(values[at : at + stretch], position, self, depth):
                trees += old[position : position + stretch]
                position, stretch, misses = position + stretch, 2 * stretch, 0
            elif stretch > shortest:
                stretch //= 2
            else:
                end = at + stretch + _UNCHECKED
                add([self.encode(value, depth) for value in values[at:end]])
                stretch = shortest
        self.charge(known.size() + 2 * len(values))
        return trees


def _position_of(tree: Tree, items: list[Tree], start: int) -> int | None:
    try:
        position = items.index(tree, start, start + _REACH)
    except ValueError:
        return None
    return position if spelled(items[position]) == spelled(tree) else None

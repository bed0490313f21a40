"""Encoding a long list so that each unchanged item gets the tree that it had before.

User code is handed copies, and hands them back as a prompt, a write or a reducer's result. A new
tree for each would have to be compared and hashed all over again. So the encoder walks along a
known list beside the value, and takes that list's item wherever it is the same.

Nothing is assumed of an object for being the one that was handed out: it may have been changed in
place. An item's *likeness* is compared with it in full, which is still quicker than encoding it.
"""

import marshal
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, NamedTuple

from eventpregel.codec.classes import ClassFinder
from eventpregel.codec.decoder import SCALARS
from eventpregel.codec.encoder import Encoder, Writer
from eventpregel.codec.faults import Refusal
from eventpregel.core.values.deltas import spelled
from eventpregel.core.values.list_cache import (
    LISTS_PER_VALUE,
    LONG_LIST,
    KnownList,
    ListCache,
    is_long,
)
from eventpregel.core.values.trees import TAG, Tree

_PROBES: Final = 4
"""How many of a list's first items say which known list it is. Some may be a new system prompt."""
_REACH: Final = 32
"""How many items in a row may have been dropped from a known list, or put into it."""
_NO_REFERENCES: Final = 2
"""The last version of `marshal` whose output depends on the value alone."""
_MARSHALLED_TAG: Final = marshal.dumps(TAG, _NO_REFERENCES)


class _Likeness(NamedTuple):
    """What a value must be to encode as a certain tree.

    Equal parts are not enough, as `1 == True` and dicts in any order are equal. `marshal` tells
    those apart and refuses subclasses. It comes second, as it would never end on some cycles.
    """

    cls: type
    parts_of: Callable[[Any], tuple[Any, ...]]  # The first part holds the data.
    parts: tuple[Any, ...]
    marshalled: bytes
    depth: int  # at which it is known to fit the limit
    size: int  # what encoding it was charged


def _alone(value: Any) -> tuple[Any]:
    return (value,)


def _likeness(value: Any, tree: Tree, depth: int, size: int) -> _Likeness | None:
    """None unless the value is plain JSON, or a regular object whose fields are."""
    cls = type(value)
    parts_of: Callable[[Any], tuple[Any, ...]] = _alone
    parts: tuple[Any, ...] | None = (tree,)
    if type(tree) is dict and tree.get(TAG) == "object":
        from eventpregel.codec.objects import layout_of

        if (layout := layout_of(cls)) is None or not layout.is_regular(tree):
            return None
        parts_of, parts = layout.parts_of, layout.parts(tree)
    if parts is not None:
        with suppress(ValueError):  # It holds a shared object.
            if _MARSHALLED_TAG not in (marshalled := marshal.dumps(parts[0], _NO_REFERENCES)):
                return _Likeness(cls, parts_of, parts, marshalled, depth, size)
    return None


class ReusingEncoder(Encoder):
    __slots__ = ("_lists", "_looked_up")

    def __init__(
        self,
        writer_for: Callable[[type], Writer],
        classes: ClassFinder | None,
        sharing: bool,
        lists: ListCache | None,
    ) -> None:
        super().__init__(writer_for, classes, sharing)
        self._lists, self._looked_up = lists, 0

    def items(self, value: Any, depth: int, indexed: bool = True) -> list[Tree]:
        lists = self._lists
        if lists is None or len(value) < LONG_LIST or type(value) is not list:
            return super().items(value, depth, indexed)
        if type(value[-1]) in SCALARS or not indexed or self._looked_up == LISTS_PER_VALUE:
            return super().items(value, depth, indexed)
        self._looked_up += 1
        self._lists = None  # The lists inside its items would crowd it out of the cache.
        try:
            trees = self._beside_known(value, depth, lists)
        finally:
            self._lists = lists
        if is_long(trees):
            lists.find(trees)
        return trees

    def _beside_known(self, values: list[Any], depth: int, lists: ListCache) -> list[Tree]:
        size = self.size
        probes = super().items(values[:_PROBES], depth) if lists.lists else []
        self.size = size

        def resemblance(known: KnownList) -> int:
            return sum(map(known.items[:_REACH].__contains__, probes))

        # The search must not cost more than the encoding that it may save.
        candidates = lists.lists[: len(values) // _PROBES]
        known = max(candidates, key=resemblance, default=None)
        if known is None or not resemblance(known):
            return super().items(values, depth)
        self.charge(2 * len(values))
        trees = self._walk(values, depth + 1, known)
        self.charge(0)
        return trees

    def _walk(self, values: list[Any], depth: int, known: KnownList) -> list[Tree]:
        old, likenesses = known.items, known.memo("likeness")
        # One item of each class is encoded in full, in case the class is now stored in another way.
        trusted: set[type] = set()
        trees: list[Tree] = []
        position, misses, end, dumps = 0, 0, len(old), marshal.dumps
        for value in values:
            if position < end and (found := likenesses.get(id(old[position]))) and found[1]:
                cls, parts_of, parts, marshalled, deepest, size = found[1]
                try:
                    if (
                        type(value) is cls
                        and cls in trusted
                        and depth <= deepest
                        and (now := parts_of(value)) == parts
                        and dumps(now[0], _NO_REFERENCES) == marshalled
                    ):
                        trees.append(found[0])
                        self.size += size
                        position, misses = position + 1, 0
                        continue
                except Exception:  # from the `==` of something that was put into it
                    pass
            tree, size = self._item(values, len(trees), depth)
            match = _position_of(tree, old, position) if misses < _REACH else None
            if match is None:
                misses += 1
            else:
                tree, position, misses = old[match], match + 1, 0
                trusted.add(type(value))
                # A process may take only one turn, so a likeness waits for the second meeting.
                likeness = id(tree) in likenesses and _likeness(value, tree, depth, size)
                likenesses[id(tree)] = tree, likeness
            trees.append(tree)
        return trees

    def _item(self, values: list[Any], at: int, depth: int) -> tuple[Tree, int]:
        before = self.size
        try:
            return self.encode(values[at], depth), self.size - before
        except Refusal as refusal:
            refusal.under(values, at)
            raise


def _position_of(tree: Tree, items: list[Tree], start: int) -> int | None:
    try:
        position = items.index(tree, start, start + _REACH)
    except ValueError:
        return None
    return position if spelled(items[position]) == spelled(tree) else None

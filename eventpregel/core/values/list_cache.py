"""What has been worked out about the long lists that a thread uses again and again.

A conversation is read, merged, hashed and sent to a model on every turn, and only its end is new.
Trees never change, so whatever was derived from an item holds for as long as a list has that very
object. This cache keeps such results, and each user of it has only to work on the new items.

It changes speed and nothing else. Tasks share it without a lock: an update that is lost to a race
is only done again.
"""

from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, compress, count
from operator import is_, is_not
from typing import Any, Final, TypeAlias, TypeVar

import orjson

from eventpregel.core.values.shared_objects import SharedObject

T = TypeVar("T")

Memo: TypeAlias = dict[int, tuple[Any, Any]]
"""By the id of an item: the item, which keeps that id its own, and what was derived from it."""

LONG_LIST: Final = 16
LISTS_PER_VALUE: Final = 8
"""A value may hold thousands of long lists. Only so many are looked up, as a miss takes time."""
_MOST_LISTS: Final = 32
_MOST_BYTES: Final = 32 * 2**20  # unless the `_FEW` last used weigh more
_ONE_IN: Final = 16  # A full cache admits one new list in so many.
_MOST_KINDS: Final = 32
_FEW: Final = 4


def is_long(tree: Any) -> bool:
    """Whether this is a list that the cache is for. One of scalars is quick to handle anyway."""
    return type(tree) is list and len(tree) >= LONG_LIST and type(tree[-1]) in (dict, list)


def starts_with(items: Sequence[Any], head: Sequence[Any]) -> bool:
    """Whether `items` begins with the very objects of `head`."""
    return items is head or (len(items) >= len(head) and all(map(is_, items, head)))


def in_common(one: list[Any], other: list[Any]) -> int:
    """How many of their first items are the very same objects."""
    if not (one and other and one[0] is other[0]):
        return 0
    if one is other or all(map(is_, one, other)):
        return min(len(one), len(other))
    return next(compress(count(), map(is_not, one, other)))


class KnownList:
    """A list of trees, and what has been derived from it. A `kind` names one such derivation."""

    __slots__ = ("_memos", "_totals", "items", "readings")

    def __init__(self, items: list[Any]) -> None:
        self.items = items
        self.readings = 0  # of it and of the lists that it comes from
        self._totals: dict[Hashable, tuple[int, Any]] = {}  # each for so many of the first items
        self._memos: dict[Hashable, Memo] = {}

    def accumulate(self, kind: Hashable, empty: T, add: Callable[[T, int], T]) -> T:
        """A result for the whole list. `add(so_far, start)` takes in the items from `start` on.

        It must leave `so_far` as it is, since a shorter list may still be using that.
        """
        total: T
        done, total = self._totals.get(kind, (0, empty))
        if done < len(self.items):
            total = add(total, done)
            self._totals = _with(self._totals, kind, (len(self.items), total))
        return total

    def covered(self, kind: Hashable) -> int:
        """How many of the first items `accumulate` has taken in."""
        return self._totals.get(kind, (0, None))[0]

    def memo(self, kind: Hashable) -> Memo:
        """Results for single items. Unlike totals, they outlast an edit or a cut of the list."""
        if (memo := self._memos.get(kind)) is None:
            self._memos = _with(self._memos, kind, memo := {})
        return memo

    def each(self, kind: Hashable, derive: Callable[[int], T], start: int) -> Iterator[T]:
        """`derive(position)` for the items from `start` on, called only for those that are new."""
        memo = self.memo(kind)
        for position, item in enumerate(self.items[start:], start):
            if (found := memo.get(id(item))) is None:
                found = memo[id(item)] = item, derive(position)
            yield found[1]

    def forget(self) -> None:
        self._totals, self._memos, self.readings = {}, {}, 0

    def followed_by(self, items: list[Any], common: int) -> "KnownList":
        """A list that is like this one, and begins with the same `common` items."""
        if common == len(items) == len(self.items):
            return self
        known = KnownList(items)
        known._totals, known._memos, known.readings = self._totals, self._memos, self.readings
        if common < len(self.items):
            known._totals = {kind: at for kind, at in self._totals.items() if at[0] <= common}
        if any(len(memo) > 2 * len(items) for memo in self._memos.values()):
            ids = set(map(id, items))
            known._memos = {
                kind: {key: memo[key] for key in ids.intersection(list(memo))}
                for kind, memo in self._memos.items()
            }
        return known

    def size(self) -> int:
        """About how many bytes of JSON it is."""
        return self.accumulate("size", (0, False), self._measure)[0]

    def weight(self) -> int:
        """About how many bytes it keeps alive. A shared object could be of any size."""
        size, has_shared = self.accumulate("size", (0, False), self._measure)
        return size + _MOST_BYTES if has_shared else size

    def _measure(self, so_far: tuple[int, bool], start: int) -> tuple[int, bool]:
        shared: list[SharedObject] = []
        size = so_far[0] + len(orjson.dumps(self.items[start:], default=shared.append))
        return size, so_far[1] or not all(isinstance(each.value, type) for each in shared)


def _with(known: dict[Hashable, T], kind: Hashable, result: T) -> dict[Hashable, T]:
    """A copy, so that other threads can go on reading. The oldest kind makes room."""
    known = known.copy()
    if known.pop(kind, None) is None and len(known) >= _MOST_KINDS:
        del known[next(iter(known))]
    known[kind] = result
    return known


class ListCache:
    """One run's known lists, the most recently used first."""

    __slots__ = ("_idle", "_turned_away", "lists")

    def __init__(self, lists: Sequence[KnownList] = ()) -> None:
        self.lists = lists
        self._idle = set(lists)  # An earlier run's, which this one has not met.
        self._turned_away = 0

    def find(self, items: list[Any]) -> KnownList:
        """A list that is not empty, with all that still holds of the list that it comes from."""
        lists, first, commons = self.lists, items[0], {}
        for at, old in enumerate(lists):
            if old.items is items:
                self._idle.discard(old)
                self.lists = [old, *lists[:at], *lists[at + 1 :]] if at else lists
                return old
            if old.items[0] is first:
                commons[old] = in_common(old.items, items)
        known, replaced = KnownList(items), None
        if commons and 2 * (common := max(commons.values())) >= LONG_LIST:
            old = max(commons, key=commons.__getitem__)
            known = old.followed_by(items, common)
            replaced = old if len(old.items) - common < _FEW else None
        elif akin := _akin(lists, items):
            known = akin.followed_by(items, 0)
        elif len(lists) == _MOST_LISTS:
            # If more lists take turns than it can hold, each would push out the next one needed.
            self._turned_away = (self._turned_away + 1) % _ONE_IN
            if self._turned_away:
                return known
        self._idle.discard(known)
        kept = [known, *[old for old in lists if old is not replaced]][:_MOST_LISTS]
        if replaced is None and len(kept) > _FEW:
            weights = list(accumulate(map(KnownList.weight, kept)))
            del kept[max(bisect(weights, _MOST_BYTES), _FEW) :]
        self.lists = kept
        return known

    def used(self) -> list[KnownList]:
        """The lists that this run has met. They are what the next one is likely to need."""
        return [known for known in self.lists if known not in self._idle]


def _akin(lists: Sequence[KnownList], items: list[Any]) -> KnownList | None:
    """One from which `items` comes as a window that has moved on, or with a new beginning."""
    ids = set(map(id, items)) if lists else ()
    for old in lists:
        if id(old.items[len(old.items) // 2]) in ids:
            return old
    return None

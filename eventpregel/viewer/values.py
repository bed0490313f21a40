"""The page's table of values. Each is JSON text: a whole tree, or a delta on an earlier value.

Text, because a browser's own parser would round big integers and reorder numeric keys.
"""

from functools import partial
from typing import Final, NamedTuple

import orjson

from eventpregel.core.packing import WORTH_A_DELTA
from eventpregel.core.values.deltas import Op, diff
from eventpregel.core.values.trees import Tree
from eventpregel.viewer.limits import check_size

_CLOSE: Final = 8
"""A delta that is this many times lighter than its base ends the search for a better one."""


class TableValue(NamedTuple):
    """A value in the table, kept at hand as the base of a later one."""

    number: int
    tree: Tree
    size: int  # no less than its length as JSON


class Prefix(NamedTuple):
    """A list in the table that is about to be extended. It is known only by its length."""

    number: int
    length: int
    size: int


class Values:
    def __init__(self) -> None:
        self.texts: list[str] = []
        self.bases: list[int] = []  # -1 for a whole tree
        self.size = 0
        self._numbers: dict[tuple[int, bytes], int] = {}

    def add(self, tree: Tree, *bases: TableValue | None) -> TableValue:
        """Store `tree`, as a delta on the first of `bases` that is close, or else the closest."""
        known = [base for base in bases if base is not None]
        for base in known:
            if base.tree is tree:
                return base
        best: tuple[TableValue, bytes] | None = None
        for base in filter(partial(_comparable, tree), known):
            text = orjson.dumps(diff(base.tree, tree))
            if len(text) < (len(best[1]) if best else base.size // 2):
                best = base, text
                if len(text) < base.size // _CLOSE:
                    break
        if best:
            return self._delta(tree, *best)
        text = orjson.dumps(tree)
        return TableValue(self._store(-1, text), tree, len(text))

    def extend(self, tree: list[Tree], base: Prefix, *others: TableValue | None) -> TableValue:
        """Store a list that is known to start with `base`, without comparing the two.

        If much of it is new, as when a subgraph's empty list takes in a whole chat, one of `others`
        may hold that already.
        """
        splice: Op = ["splice", [], base.length, 0, tree[base.length :]]
        text = orjson.dumps([splice])
        if len(text) > max(base.size // _CLOSE, WORTH_A_DELTA):
            return self.add(tree, TableValue(base.number, tree[: base.length], base.size), *others)
        return self._delta(tree, base, text)

    def _delta(self, tree: Tree, base: TableValue | Prefix, text: bytes) -> TableValue:
        number = base.number if text == b"[]" else self._store(base.number, text)
        return TableValue(number, tree, base.size + len(text))

    def _store(self, base: int, text: bytes) -> int:
        number = self._numbers.setdefault((base, text), len(self.texts))
        if number == len(self.texts):
            self.size += len(text)
            check_size(size=self.size)
            self.texts.append(text.decode())
            self.bases.append(base)
        return number


def _comparable(tree: Tree, base: TableValue) -> bool:
    kind = type(tree)
    if base.size <= WORTH_A_DELTA or kind is not type(base.tree) or kind not in (list, dict, str):
        return False
    return len(base.tree) <= 4 * len(tree)

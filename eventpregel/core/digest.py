"""Digests of trees. Logs hold them, so the canonical text defined here can never change."""

from hashlib import sha256
from struct import Struct
from typing import Final

import orjson

from eventpregel.core.foreign import identity
from eventpregel.core.trees import TAG, Tree

_AS_IS: Final = frozenset({str, int, bool, type(None)})
_SETS: Final = ("set", "frozenset")
_UNORDERED_PAIRS: Final = ("dict", "counter", "defaultdict")
_DOUBLE: Final = Struct(">d")


def digest(tree: Tree) -> str:
    """32 hex digits that ignore the order of dict keys and set members, and nothing else."""
    return sha256(canonical(tree)).hexdigest()[:32]


def canonical(tree: Tree) -> bytes:
    """The text that `digest` hashes."""
    return _text(_normal(tree))


def _text(normal: Tree) -> bytes:
    return orjson.dumps(normal, option=orjson.OPT_SORT_KEYS)


def _sort_key(normal: Tree) -> bytes:
    # Copied, because each result of orjson keeps a buffer of several kilobytes alive.
    return bytes(memoryview(_text(normal)))


def _normal(tree: Tree) -> Tree:
    kind = type(tree)
    if kind is dict:
        normal = tree.copy()
        for key, item in tree.items():
            if type(item) not in _AS_IS:
                normal[key] = _normal(item)
        if TAG in normal and type(normal.get("v")) is list:
            normal["v"] = _in_order(normal[TAG], normal["v"])
        return normal
    if kind is list:
        return [item if type(item) in _AS_IS else _normal(item) for item in tree]
    if kind is float:
        # JSON writers differ in how they spell a float, so its bits stand in for it.
        return {TAG: "bits", "v": _DOUBLE.pack(tree).hex()}
    return tree if kind in _AS_IS else identity(tree)


def _in_order(tag: str, items: list[Tree]) -> list[Tree]:
    if tag in _SETS:
        return sorted(items, key=_sort_key)
    if tag in _UNORDERED_PAIRS:
        pairs = sorted((items[at : at + 2] for at in range(0, len(items), 2)), key=_sort_key)
        return [part for pair in pairs for part in pair]
    return items

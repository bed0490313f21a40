"""Digests of trees. Logs hold them, so the canonical text defined here can never change."""

import re
from hashlib import sha256
from struct import Struct
from typing import TYPE_CHECKING, Final

import orjson

from eventpregel.core.values.list_cache import LISTS_PER_VALUE, ListCache, is_long
from eventpregel.core.values.shared_objects import identity
from eventpregel.core.values.trees import TAG, Tree

if TYPE_CHECKING:
    from hashlib import _Hash

_AS_IS: Final = frozenset({str, int, bool, type(None)})
_SETS: Final = ("set", "frozenset")
_UNORDERED_PAIRS: Final = ("dict", "counter", "defaultdict")
MADE_UP_ID: Final = re.compile(r"lc_[0-9a-f-]{36}")
_DOUBLE: Final = Struct(">d")


def digest(tree: Tree, lists: ListCache | None = None) -> str:
    """32 hex digits that tell types apart, but ignore the order of dict keys and set members.

    With `lists`, the hashing of a long list goes on from where it stopped the last time.
    """
    if lists is None:
        return sha256(canonical(tree)).hexdigest()[:32]
    return _hashed(sha256(), tree, lists).hexdigest()[:32]


def _hashed(hasher: "_Hash", tree: Tree, lists: ListCache) -> "_Hash":
    """A hasher that has also taken in `canonical(tree)`. The one given is used up."""
    if is_long(tree):

        def add(so_far: "_Hash", start: int) -> "_Hash":
            text, hasher = canonical(tree[start:]), so_far.copy()
            hasher.update((b"," if start else b"[") + text[1:-1])
            return hasher

        hasher = lists.find(tree).accumulate(hasher.digest(), hasher, add).copy()
        hasher.update(b"]")
    elif _holds_long_lists(tree):
        for number, key in enumerate(sorted(tree)):
            hasher.update((b"," if number else b"{") + _text(key) + b":")
            hasher = _hashed(hasher, tree[key], lists)
        hasher.update(b"}")
    else:
        hasher.update(canonical(tree))
    return hasher


def _holds_long_lists(tree: Tree) -> bool:
    is_plain = type(tree) is dict and TAG not in tree
    return is_plain and 0 < sum(map(is_long, tree.values())) <= LISTS_PER_VALUE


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
            kind = type(item)
            if kind not in _AS_IS and not ((kind is dict or kind is list) and not item):
                normal[key] = _normal(item)
        if TAG in normal:
            if type(normal.get("v")) is list:
                normal["v"] = _in_order(normal[TAG], normal["v"])
            elif _has_made_up_id(normal):
                normal["v"]["id"] = None
        return normal
    if kind is list:
        return [item if type(item) in _AS_IS else _normal(item) for item in tree]
    if kind is float:
        # JSON writers differ in how they spell a float, so its bits stand in for it.
        return {TAG: "bits", "v": _DOUBLE.pack(tree).hex()}
    return tree if kind in _AS_IS else identity(tree)


def _has_made_up_id(tree: Tree) -> bool:
    """LangChain draws a random id for a message made without one, and its `==` ignores that.

    If the digest did not, a node that builds its prompt would never repeat a call exactly. This
    test is narrower than `graph.messages.has_made_up_id`, and stored digests keep it so.
    """
    if "id" in tree.get("given", ("id",)):
        return False
    made = tree["v"].get("id")
    return type(made) is str and MADE_UP_ID.fullmatch(made) is not None


def _in_order(tag: str, items: list[Tree]) -> list[Tree]:
    if tag in _SETS:
        return sorted(items, key=_sort_key)
    if tag in _UNORDERED_PAIRS:
        pairs = sorted((items[at : at + 2] for at in range(0, len(items), 2)), key=_sort_key)
        return [part for pair in pairs for part in pair]
    return items

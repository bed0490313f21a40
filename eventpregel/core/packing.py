"""Storing a value as its difference from one that the projection already holds.

A write may refer to its channel, or to the same key of its task's input. Any value may refer to the
last one in its *slot*, such as an effect's arguments to those of its last call. Heavy values spread
over several *lanes* of their slot. This is what keeps a log linear when each step hands on a whole
conversation.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Final

from eventpregel.core.errors import LogError
from eventpregel.core.events import Route, Write
from eventpregel.core.projection import Frame, Task
from eventpregel.core.values.deltas import apply, diff, spelled, weight
from eventpregel.core.values.lanes import Held, choose, held_in, lane_of, resembles
from eventpregel.core.values.list_cache import is_long
from eventpregel.core.values.trees import TAG, Tree

WORTH_A_DELTA: Final = 160
"""A lighter value is stored as it is, which reads better and costs little."""

WORTH_A_LANE: Final = 2048
"""A lighter value shares lane 0 with all the others of its slot."""

_MAY_BE_HEAVY: Final = frozenset({list, dict, str})
_WITH_ARGUMENT: Final = 3  # the length of a Send's route
_ALWAYS_TRIED: Final = 512
_LIGHT_DELTA: Final = 16_384


@lru_cache(maxsize=1024)
def slot(kind: str, *names: str | None) -> str:
    return ":".join((kind, *map(str, names)))


def may_shrink(writes: Sequence[Write], routes: Sequence[Route]) -> bool:
    """False for the many tasks that write only numbers and flags, and make no Send."""
    for _, tree in writes:
        if type(tree) in _MAY_BE_HEAVY:
            return True
    return _WITH_ARGUMENT in map(len, routes)


class Packer:
    """Packs the values of one event. Each may refer to those before it, as the fold will find."""

    __slots__ = ("_given", "_recent")

    def __init__(self, recent: dict[str, Held]) -> None:
        self._recent = self._given = recent

    def value(self, tree: Tree, name: str) -> tuple[Tree, int]:
        """The packed value, and its lane in the slot."""
        if type(tree) not in _MAY_BE_HEAVY:
            return self._held(tree, tree, name, 0)
        has_long_list = _long_lists(tree)
        for lane, base in held_in(self._recent, name) if has_long_list else ():
            if packed := _extension(tree, base, {"of": "recent"}):
                return self._held(packed, tree, name, lane)
        return self._in_lane(tree, spelled(tree), name)

    def _in_lane(self, tree: Tree, text: bytes, name: str) -> tuple[Tree, int]:
        if len(text) > WORTH_A_LANE:
            lane, is_akin = choose(text, self._recent, name)
        else:  # One message is seldom like the last, and finding that out by a diff is slow.
            last = self._recent.get(name) if len(text) > _ALWAYS_TRIED else None
            lane, is_akin = 0, last is None or resembles(spelled(last[0]), text)
        packed = tree
        if is_akin and (held := self._recent.get(lane_of(name, lane))):
            packed = _refer(tree, len(text), held[0], {"of": "recent"})
        return self._held(packed, tree, name, lane)

    def _held(self, packed: Tree, tree: Tree, name: str, lane: int) -> tuple[Tree, int]:
        if self._recent is self._given:
            self._recent = dict(self._given)
        _hold(self._recent, lane_of(name, lane), tree, packed is not tree)
        return packed, lane

    def writes(self, writes: Sequence[Write], frame: Frame, arg: Tree = None) -> list[Write]:
        packed = []
        for write in writes:
            key, tree = write
            if type(tree) in _MAY_BE_HEAVY:
                write = self._write(key, tree, frame, arg)
            packed.append(write)
        return packed

    def _write(self, key: str, tree: Tree, frame: Frame, arg: Tree) -> Write:
        for base, which in _bases(key, frame, arg) if is_long(tree) else ():
            if packed := _extension(tree, base, which):
                return key, packed
        text, packed = spelled(tree), tree
        if (size := len(text)) <= WORTH_A_DELTA:
            return key, tree
        for base, which in _bases(key, frame, arg):
            # Comparing costs as much as the base weighs, so a far shorter value is not tried.
            if packed is tree and type(base) is type(tree) and len(base) <= 4 * len(tree):
                packed = _refer(tree, size, base, which)
        if size > WORTH_A_LANE and (packed is tree or 2 * weight(packed) > size):
            return key, *self._in_lane(tree, text, slot("write", key))
        return key, packed

    def routes(self, routes: Sequence[Route]) -> list[Route]:
        packed = []
        for route in routes:
            if len(route) == _WITH_ARGUMENT:
                via, node, arg = route
                arg, lane = self.value(arg, slot("send", node))
                route = (via, node, arg, lane) if lane else (via, node, arg)
            packed.append(route)
        return packed


def _refer(tree: Tree, size: int, base: Tree, which: Mapping[str, Tree]) -> Tree:
    """A reference to `base`, if that is lighter by enough than the tree itself."""
    if size > WORTH_A_DELTA and type(base) is type(tree):
        ops = diff(base, tree)
        if weight(ops) + WORTH_A_DELTA // 2 < size:
            return {TAG: "ref", **which, "ops": ops}
    return tree


def _long_lists(tree: Tree) -> dict[str | None, list[Tree]]:
    """The tree itself if it is one, under None, or else those among its values."""
    if type(tree) is dict:
        return {key: item for key, item in tree.items() if is_long(item)}
    return {None: tree} if is_long(tree) else {}


def _extension(tree: Tree, base: Tree, which: Mapping[str, Tree]) -> Tree:
    """A light reference to `base`, found without reading all of either. None if there is none.

    It is tried where a long list still has the very item with which it ended in `base`.
    """
    before = _long_lists(base)
    for key, items in _long_lists(tree).items():
        if (old := before.get(key)) and len(old) <= len(items) and items[len(old) - 1] is old[-1]:
            ops = diff(base, tree)
            return {TAG: "ref", **which, "ops": ops} if weight(ops) < _LIGHT_DELTA else None
    return None


def _bases(key: str, frame: Frame, arg: Tree) -> Iterator[tuple[Tree, Tree]]:
    """What a write may refer to, each with the fields of such a reference."""
    yield arg.get(key) if type(arg) is dict else None, {"of": "input"}
    if version := frame.versions.get(key):  # An initial value changes with the graph.
        yield frame.values.get(key), {"of": "channel", "version": version}


def _hold(recent: MutableMapping[str, Held], name: str, tree: Tree, is_delta: bool) -> None:
    recent.pop(name, None)  # so that the order is that of last use
    recent[name] = tree, is_delta


def unpack(packed: Tree, recent: MutableMapping[str, Held], name: str, lane: int = 0) -> Tree:
    """The value, which becomes the last in its lane."""
    name, tree = lane_of(name, lane), packed
    if type(packed) is dict and packed.get(TAG) == "ref":
        _check_base(packed, "recent")
        # Never the base itself: a run tells equal Sends apart by identity.
        base = recent[name][0]
        tree = apply(base, packed["ops"]) if packed["ops"] else copy(base)
    _hold(recent, name, tree, tree is not packed)
    return tree


def last_in(recent: Mapping[str, Held], name: str, lane: int) -> Tree:
    return recent[lane_of(name, lane)][0]


def _check_base(ref: Tree, *known: str) -> None:
    if ref["of"] not in known or not ref.keys() <= {TAG, "of", "version", "ops"}:
        raise LogError("The log holds a kind of reference that is new. Upgrade eventpregel.")


def unpack_writes(
    writes: Sequence[Write],
    frame: Frame,
    recent: MutableMapping[str, Held],
    task: Task | None = None,
) -> Sequence[Write]:
    for write in writes:
        if len(write) > 2 or (type(write[1]) is dict and write[1].get(TAG) == "ref"):
            return [(write[0], _unpack_write(write, frame, recent, task)) for write in writes]
    return writes


def _unpack_write(
    write: Write, frame: Frame, recent: MutableMapping[str, Held], task: Task | None
) -> Tree:
    key, packed, *lane = write
    if lane:
        return unpack(packed, recent, slot("write", key), *lane)
    if type(packed) is not dict or packed.get(TAG) != "ref":
        return packed
    _check_base(packed, "input", "channel")
    base = task.arg[key] if task and packed["of"] == "input" else frame.values[key]
    return apply(base, packed["ops"])


def unpack_routes(routes: Sequence[Route], recent: MutableMapping[str, Held]) -> Sequence[Route]:
    for route in routes:
        if len(route) > 2:
            return [
                r if len(r) == 2 else (r[0], r[1], unpack(r[2], recent, slot("send", r[1]), *r[3:]))
                for r in routes
            ]
    return routes

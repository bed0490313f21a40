"""Storing a value as its difference from one that the projection already holds.

A write may refer to its channel, or to the same key of its task's input. Anything else (an input,
a Send, a question, an effect's arguments or result) may refer to the last value in its *slot*.
This is what keeps a log linear when each step hands on a whole conversation.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from copy import copy
from typing import Final

from eventpregel.core.deltas import apply, diff, weight
from eventpregel.core.errors import LogError
from eventpregel.core.events import Route, Write
from eventpregel.core.projection import Frame, Task
from eventpregel.core.trees import TAG, Tree

WORTH_A_DELTA: Final = 160
"""A lighter value is stored as it is, which reads better and costs little."""

_LANES: Final = 8


def slot(kind: str, *names: str | None) -> str:
    return ":".join((kind, *map(str, names)))


def _pack(tree: Tree, size: int, bases: Sequence[tuple[Tree, Mapping[str, Tree]]]) -> Tree:
    if size > WORTH_A_DELTA:
        for base, name in bases:
            # Comparing costs as much as the base weighs, so a far shorter value is not tried.
            if type(base) is type(tree) and len(base) <= 4 * len(tree):
                ops = diff(base, tree)
                if weight(ops) + WORTH_A_DELTA // 2 < size:
                    return {TAG: "ref", **name, "ops": ops}
    return tree


def pack(tree: Tree, recent: Mapping[str, Tree], name: str) -> Tree:
    return _pack_after(tree, weight(tree), recent.get(name))


def _pack_after(tree: Tree, size: int, last: Tree) -> Tree:
    return _pack(tree, size, [(last, {"of": "recent"})])


def lane_of(name: str, lane: int) -> str:
    return f"{lane}:{name}" if lane else name


def pack_in_lane(tree: Tree, recent: Mapping[str, Tree], name: str) -> tuple[Tree, int]:
    """Like `pack`, for values that may take turns, as the prompts of several conversations do."""
    size = weight(tree)
    if size <= WORTH_A_DELTA:
        return tree, 0
    tried = []
    for lane in range(1, _LANES + 1):
        if (last := recent.get(lane_of(name, lane))) is None:
            return tree, lane
        packed, held = _pack_after(tree, size, last), weight(last)
        # It goes on from the lane's value if it keeps most of it, which a mere excerpt does not.
        if packed is not tree and 2 * (size - weight(packed)) > held:
            return packed, lane
        tried.append((held, lane, packed))
    _, lane, packed = min(tried)  # The lightest value gives way.
    return packed, lane


def unpack(packed: Tree, recent: MutableMapping[str, Tree], name: str) -> Tree:
    """The value, which becomes the last in its slot."""
    if type(packed) is dict and packed.get(TAG) == "ref":
        _check_base(packed, "recent")
        # Never the base itself: a run tells equal Sends apart by identity.
        packed = apply(recent[name], packed["ops"]) if packed["ops"] else copy(recent[name])
    recent[name] = packed
    return packed


def _check_base(ref: Tree, *known: str) -> None:
    if ref["of"] not in known or not ref.keys() <= {TAG, "of", "version", "ops"}:
        raise LogError("The log holds a kind of reference that is new. Upgrade eventpregel.")


def _given(arg: Tree, key: str) -> Tree:
    return arg.get(key) if type(arg) is dict else None


def pack_writes(writes: Sequence[Write], frame: Frame, arg: Tree = None) -> list[Write]:
    packed: list[Write] = []
    for write in writes:
        key, tree = write
        if type(tree) in (list, dict, str):
            bases: list[tuple[Tree, Tree]] = [(_given(arg, key), {"of": "input"})]
            if version := frame.versions.get(key):  # An initial value changes with the graph.
                bases.append((frame.values.get(key), {"of": "channel", "version": version}))
            write = (key, _pack(tree, weight(tree), bases))
        packed.append(write)
    return packed


def unpack_writes(
    writes: Sequence[Write], frame: Frame, task: Task | None = None
) -> Sequence[Write]:
    for write in writes:
        if type(write[1]) is dict and write[1].get(TAG) == "ref":
            return [(key, _unpack_write(key, packed, frame, task)) for key, packed in writes]
    return writes


def _unpack_write(key: str, packed: Tree, frame: Frame, task: Task | None) -> Tree:
    if type(packed) is not dict or packed.get(TAG) != "ref":
        return packed
    _check_base(packed, "input", "channel")
    base = task.arg[key] if task and packed["of"] == "input" else frame.values[key]
    return apply(base, packed["ops"])


def pack_routes(routes: Sequence[Route], recent: Mapping[str, Tree]) -> list[Route]:
    packed: list[Route] = []
    sent: dict[str, Tree] = {}  # each Send refers to the one before it
    for route in routes:
        if len(route) == 3:
            via, node, arg = route
            name = slot("send", node)
            route = (via, node, pack(arg, sent if name in sent else recent, name))
            sent[name] = arg
        packed.append(route)
    return packed


def unpack_routes(routes: Sequence[Route], recent: MutableMapping[str, Tree]) -> Sequence[Route]:
    for route in routes:
        if len(route) == 3:
            return [
                r if len(r) == 2 else (r[0], r[1], unpack(r[2], recent, slot("send", r[1])))
                for r in routes
            ]
    return routes

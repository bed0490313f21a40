"""Applying writes to one channel, and describing the change compactly."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from eventpregel.core.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.fold import extended
from eventpregel.core.ids import minter
from eventpregel.core.projection import Frame
from eventpregel.core.topology import MESSAGE_IDS, Topology
from eventpregel.core.values.deltas import diff, same, weight
from eventpregel.core.values.list_cache import ListCache, starts_with
from eventpregel.core.values.trees import TAG, Codec, Tree

_WORTH_A_REFERENCE = 60
_CONCATENATE = (operator.add, operator.iadd, operator.concat)


class Merged(NamedTuple):
    """A channel's new state. `saved` is `MISSING` where it is the same as `shown`."""

    shown: Tree
    saved: Tree = MISSING
    shortcut: str | None = None


def state_of(channel: BaseChannel[Any, Any, Any], key: str, codec: Codec) -> Merged:
    value = channel.get() if channel.is_available() else MISSING
    kept = channel.checkpoint()
    try:
        shown = value if value is MISSING else codec.encode(value)
        saved = MISSING if kept is value or kept is MISSING else codec.encode(kept)
    except UnstorableValueError as error:
        error.key = key
        raise
    duplicate = saved is not MISSING and shown is not MISSING and same(saved, shown)
    return Merged(shown, MISSING if duplicate else saved)


def merge(
    topology: Topology,
    frame: Frame,
    key: str,
    writes: Sequence[Tree],
    codec: Codec,
    *,
    consume: bool = False,
    finish: bool = False,
) -> Merged | None:
    """What `writes` make of the channel, or None if it does not change."""
    template = topology.channels[key]
    if writes and (quick := _merge_trees(topology, frame, key, writes, codec.lists)):
        return quick
    stored = frame.saved.get(key, frame.values.get(key, MISSING))
    channel = template.from_checkpoint(stored if stored is MISSING else codec.decode(stored))
    channel.key = key
    changed = consume and channel.consume()
    # Task ids carry the branch's seed. An edit may find none, and has only its checkpoint.
    where = next(iter(frame.tasks), None) or "/".join(map(str, (frame.checkpoint or ())[:3]))
    token = MESSAGE_IDS.set(minter(f"{where}/{frame.ns}/{key}/{frame.versions.get(key, 0)}"))
    try:
        changed = channel.update([codec.decode(write) for write in writes]) or changed
    finally:
        MESSAGE_IDS.reset(token)
    changed = (finish and channel.finish()) or changed
    return state_of(channel, key, codec) if changed else None


def _merge_trees(
    topology: Topology, frame: Frame, key: str, writes: Sequence[Tree], lists: ListCache | None
) -> Merged | None:
    """The result without decoding anything, for the channels whose rule is known to be pure."""
    channel = topology.channels[key]
    if type(channel) is LastValue:
        return Merged(writes[0], MISSING, "take") if len(writes) == 1 else None
    old = frame.values.get(key)
    if type(channel) is not BinaryOperatorAggregate or type(old) is not list:
        return None
    reducer = topology.tree_reducers.get(key)
    are_lists = set(map(type, writes)) == {list}
    if are_lists and channel.operator in _CONCATENATE:
        return Merged(extended(old, writes), MISSING, "extend")
    if reducer is None:
        return None
    if are_lists:
        # A subgraph writes back the whole list, and each old item would only replace itself.
        is_whole = len(writes) == 1 and bool(old) and starts_with(writes[0], old)
        new = writes[0] if is_whole else extended(old, writes)
        if reducer.only_appends(new, lists):
            return Merged(new, MISSING, "take" if is_whole else "extend")
    for write in writes:
        old = reducer.merge(old, write)
        if old is MISSING:
            return None
    return Merged(old)


def describe(old: Tree, new: Tree, writes: Sequence[Tree], *, compact: bool) -> Any:
    """The change from `old` to `new` in the terms of `versions_bumped`."""
    if new is MISSING:
        return "clear"
    if not compact:
        return [["set", [], new]]
    if writes and same(new, writes[-1]):
        return "take"
    ops = [["set", [], new]] if old is MISSING else diff(old, new)
    if len(ops) == 1 and ops[0][0] == "splice" and _appends_all(old, ops[0], writes):
        return "extend"
    return [_refer(op, writes) for op in ops]


def _appends_all(old: Tree, splice: Sequence[Any], writes: Sequence[Tree]) -> bool:
    _, path, start, _, items = splice
    return (
        type(old) is list
        and not path
        and start == len(old)
        and all(type(write) is list for write in writes)
        and same(items, [item for write in writes for item in write])
    )


def _refer(op: Sequence[Any], writes: Sequence[Tree]) -> Sequence[Any]:
    """The operation, pointing at a logged write where it would repeat one."""
    if op[0] == "remove" or weight(op[-1]) < _WORTH_A_REFERENCE:
        return op
    # A few writes only: matching every operation against a whole fan-out would be quadratic.
    for index, write in enumerate(writes[:8]):
        if same(write, op[-1]):
            return [*op[:-1], {TAG: "write", "index": index}]
        step = op[1][0] if len(op[1]) == 1 else None
        if type(write) is dict and step in write and same(write[step], op[-1]):
            return [*op[:-1], {TAG: "write", "index": index, "path": [step]}]
    return op

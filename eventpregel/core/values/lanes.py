"""Choosing a heavy value's lane, so that histories which take turns each keep their own base.

Any choice gives a valid log. This one bounds what a projection holds for values that never recur.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Final, TypeAlias

from eventpregel.core.values.deltas import spelled
from eventpregel.core.values.trees import Tree

Held: TypeAlias = tuple[Tree, bool]
"""The last value in a lane, and whether it was stored as a delta from the one before."""

_LANES: Final = 16
_ON_TRIAL: Final = 3
"""How many lanes of a slot may hold a value that nothing has yet gone on from."""
_SAMPLES: Final = 8
_SAMPLE_BYTES: Final = 96


def lane_of(name: str, lane: int) -> str:
    return f"{lane}:{name}" if lane else name


def held_in(recent: Mapping[str, Held], name: str) -> Iterator[tuple[int, Tree]]:
    """The lanes of a slot that are in use, each with its value."""
    if name in recent:
        yield 0, recent[name][0]
    for lane in count(1):
        if (held := recent.get(lane_of(name, lane))) is None:
            return
        yield lane, held[0]


def choose(text: bytes, recent: Mapping[str, Held], name: str) -> tuple[int, bool]:
    """The lane for a value that is spelled `text`, and whether a delta is worth trying there."""
    names: dict[str, int] = {}
    weights: dict[int, int] = {}
    found: dict[int, int] = {}
    while (key := lane_of(name, lane := len(names) + 1)) in recent:
        old = spelled(recent[key][0])
        names[key], weights[lane], found[lane] = lane, len(old), _samples_found(old, text)
        if _has_grown(old, text, found[lane]):
            return lane, True
    if name in recent:  # It may have begun as a light value. It stays until another displaces it.
        old = spelled(recent[name][0])
        if _has_grown(old, text, _samples_found(old, text)):
            return 0, True
    # It goes on from a lane's value if it keeps most of it, which a mere excerpt does not.
    if kept := [lane for lane in found if 2 * found[lane] > _SAMPLES]:
        return max(kept, key=lambda lane: found[lane] * weights[lane]), True
    on_trial = [lane for key, lane in names.items() if not recent[key][1]]
    if len(on_trial) >= _ON_TRIAL:
        # Not the oldest: of many that take turns, one must stay until its turn comes again.
        lane = min(on_trial, key=weights.__getitem__)
    elif len(names) >= _LANES:
        lane = next(names[key] for key in recent if key in names)  # the least recently used
    return lane, bool(found.get(lane))


def resembles(old: bytes, new: bytes) -> bool:
    """Whether a fair part of one spelled value is found in another."""
    return 4 * _samples_found(old, new) > _SAMPLES


def _has_grown(old: bytes, new: bytes, found: int) -> bool:
    return found >= _SAMPLES - 1 and 2 * len(old) > len(new)


def _samples_found(old: bytes, new: bytes) -> int:
    stride = len(old) // _SAMPLES
    starts = (stride * number + stride // 3 for number in range(_SAMPLES))
    return sum(old[start : start + _SAMPLE_BYTES] in new for start in starts)

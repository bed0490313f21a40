"""Putting off the next garbage collection while a long list is copied and used.

Python collects after every few hundred new objects, so each copy of a conversation would set off a
collection that can free none of it. Those bring on full collections, and together they cost more
than the copying. So the threshold is raised to fit the copy, until the next collection.
"""

import gc
from typing import Final

_OBJECTS_PER_ITEM: Final = 24  # A node and its router each hold a copy.
_RAISED: Final = tuple(2**power + 1 for power in range(10, 19))
"""Odd figures, by which our thresholds are told from a program's own without any lock."""

_usual = 0


def make_room(items: int) -> None:
    global _usual
    now, needed = gc.get_threshold()[0], min(items * _OBJECTS_PER_ITEM, _RAISED[-1])
    if 0 < now < needed:  # 0 turns the collector off.
        if now not in _RAISED:
            _usual = now
        if _restore not in gc.callbacks:
            gc.callbacks.append(_restore)
        gc.set_threshold(next(each for each in _RAISED if each >= needed))


def _restore(phase: str, info: object) -> None:
    if _usual and gc.get_threshold()[0] in _RAISED:
        gc.set_threshold(_usual)

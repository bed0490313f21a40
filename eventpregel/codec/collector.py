"""Holding off the garbage collector while a long list is copied.

Each few hundred new objects set off a collection that can free none of them. Those bring on full
collections, which in a long chat cost more than the copying.
"""

import gc
import os
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

T = TypeVar("T")

_pausing: set[int] = set()


def uncollected(function: Callable[[Any], T], argument: Any) -> T:
    # Only a call that finds the collector on touches it, and each of those ends by turning it on.
    if not gc.isenabled():
        return function(argument)
    try:
        _pausing.add(get_ident())
        gc.disable()
        return function(argument)
    finally:
        gc.enable()
        _pausing.discard(get_ident())


def _start_child() -> None:
    """The thread that would have ended the pause is not in the child."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)

"""A *strand* is a coroutine, a pool job or a thread: code whose calls come one after another."""

import threading
from typing import Final

import attrs

from eventpregel.runtime.drivers.flows import current_task


@attrs.frozen(eq=False)
class PoolJob:
    is_exempt: bool  # from an experiment's limits, since a tracer or the like handed it out


class _Running(threading.local):
    job: PoolJob | None = None


running: Final = _Running()


def current_strand() -> object:
    return current_task() or running.job or threading.current_thread()

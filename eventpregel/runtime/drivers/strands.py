"""A *strand* is a coroutine, a pool job or a thread: code whose calls come one after another."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Final
from weakref import WeakKeyDictionary

from eventpregel.core import structs
from eventpregel.core.ids import mark
from eventpregel.runtime.drivers.flows import current_task


@structs.frozen(eq=False)
class PoolJob:
    is_exempt: bool  # from an experiment's limits, since a tracer or the like handed it out


class _Running(threading.local):
    job: PoolJob | None = None


running: Final = _Running()


def current_strand() -> object:
    return current_task() or running.job or threading.current_thread()


class Jobs:
    """Names for the strands that one scope starts. No race decides them, so the log can keep them.

    A name stands for the strand that started the job, the job's function, and how many jobs of that
    function the strand had started before. The scope's own code has the name "".
    """

    def __init__(self) -> None:
        self.names: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self._counts: dict[str, count[int]] = {}
        self._starting: dict[int, str] = {}  # by thread

    def current(self) -> str:
        return self.names.get(current_strand()) or self._starting.get(threading.get_ident(), "")

    def start(self, coroutine: object, create_task: Callable[[], object]) -> object:
        """An eager task runs before it is returned, so its name has to be known before that."""
        name, thread = self.next_name(coroutine), threading.get_ident()
        outer, self._starting[thread] = self._starting.get(thread, ""), name
        try:
            task = create_task()
        finally:
            self._starting[thread] = outer
        self.names[task] = name
        return task

    def next_name(self, function: object) -> str:
        stem = f"{self.current()}/{getattr(function, '__qualname__', '')}"
        return mark((stem, next(self._counts.setdefault(stem, count()))))

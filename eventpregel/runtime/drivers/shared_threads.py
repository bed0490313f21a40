"""The threads on which async runs make brief blocking calls: a router, or taking a thread's lock.

Such a call may block, so it cannot run on the event loop. Most return within microseconds, though,
and for those a `ThreadPoolExecutor` costs a quarter of the step. This does only what it must:
it starts a thread whenever a job waits and none is idle, so a slow call holds up no other.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import Final

_IDLE_SECONDS: Final = 1.0


class _Threads:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock, self._idle = threading.Lock(), 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        self._count_idle(0)

    def _count_idle(self, change: int) -> None:
        with self._lock:
            self._idle += change
            if not self._idle and not self._jobs.empty():
                threading.Thread(target=self._work, name="eventpregel-shared", daemon=True).start()
                self._idle = 1

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                self._count_idle(-1)
                return
            self._count_idle(-1)
            job()
            del job  # An idle thread must not keep a run alive.
            self._count_idle(+1)


threads: Final = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.__init__)  # type: ignore[misc]

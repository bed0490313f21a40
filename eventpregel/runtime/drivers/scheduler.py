"""Schedulers run the tasks of a step side by side: one on threads, one on an event loop."""

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Final, TypeVar

import attrs

from eventpregel.core import structs
from eventpregel.runtime.drivers.flows import Execute, Flow, Request, drive

T = TypeVar("T")

DEFAULT_THREADS: Final = 64


class EnginePool(ThreadPoolExecutor):
    """A run's own pool. The engine sees how each job ends, and hands that to the node."""


def _enlist(workers: list[threading.Thread]) -> None:
    """Each worker lists itself: the pool forgets one if Ctrl-C lands while it is starting."""
    workers.append(threading.current_thread())


class Scheduler(ABC):
    """Starts flows and gathers how each ended: with `None`, or with an exception."""

    is_async: bool

    def __init__(self, max_concurrency: int | None) -> None:
        self.threads = max_concurrency or DEFAULT_THREADS
        self.running: dict[Any, str] = {}
        self._cancelled: set[Any] = set()
        self._done: deque[Any] = deque()
        self._pool: EnginePool | None = None
        self._workers: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call `function` on one of this run's threads, in a copy of the current context."""
        if self._pool is None:
            self._pool = EnginePool(self.threads, "eventpregel", _enlist, (self._workers,))
        return self._pool.submit(copy_context().run, function, *args)

    def ended(self) -> list[tuple[str, BaseException | None]]:
        """The label and outcome of each flow that has ended since the last call."""
        outcomes = []
        while self._done:
            job = self._done[0]
            outcome = None if job.cancelled() else job.exception() or job.result()
            outcomes.append((self.running.pop(job, ""), outcome))
            self._done.popleft()
        return outcomes

    def run_all(
        self, flows: Mapping[str, Flow[BaseException | None]]
    ) -> Flow[dict[str, BaseException | None]]:
        """Run flows side by side to their ends, a lone one on the caller's own thread."""
        if len(flows) == 1 and not self.is_async:
            [(label, flow)] = flows.items()
            return {label: (yield Execute(partial(copy_context().run, drive, flow)))}
        outcomes: dict[str, BaseException | None] = {}
        try:
            for label, flow in flows.items():
                self.start(flow, label)
            while self.running:
                yield self.pause(None)
                outcomes.update(self.ended())
        finally:
            self.cancel()
        return outcomes

    def followed_by(self, flow: Flow[T], clean_up: Callable[[], object]) -> Flow[T]:
        """However `flow` ends, make a blocking call; unless it was closed, and so cannot wait."""
        can_wait = True
        try:
            return (yield from flow)
        except GeneratorExit:
            can_wait = False
            raise
        finally:
            if can_wait:
                yield self.blocking(clean_up, brief=True)

    def _watch(self, job: Any, label: str) -> None:
        self.running[job] = label
        job.add_done_callback(self._finish)

    def _finish(self, job: Any) -> None:
        self._done.append(job)
        self.wake()

    def cancel(self, *, again: bool = False, spare_threads: bool = False) -> bool:
        """Stop what can be stopped: not a blocking call that has begun. True if any still runs."""
        # Whether a thread has picked its job up yet is a race, which a failure should not expose.
        spare_threads = spare_threads and len(self.running) <= self.threads
        for job in list(self.running):
            if spare_threads and isinstance(job, Future):
                continue
            if again or job not in self._cancelled:  # Once each, so that its clean-up can await.
                self._cancelled.add(job)
                job.cancel()
        return not all(job.done() for job in self.running)

    def drain(self) -> None:
        """Once all that it watches has ended: wait for a job that Ctrl-C made it lose sight of."""
        self.ended()
        self.running.clear()
        self.close()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=not self.running, cancel_futures=True)
            while self._workers and not self.running:
                if (worker := self._workers[-1]) is not threading.current_thread():
                    worker.join()
                self._workers.remove(worker)
            self._pool = None

    @abstractmethod
    def start(self, flow: Flow[BaseException | None], label: str, *, blocks: bool = False) -> None:
        """With `blocks`, the flow awaits no user code, and so can run on a thread."""

    @abstractmethod
    def wake(self) -> None:
        """End the current or next `pause`. Any thread may call this."""

    @abstractmethod
    def pause(self, timeout: float | None) -> Request: ...

    @abstractmethod
    def blocking(
        self, function: Callable[[], Any], *, outlast_cancel: bool = False, brief: bool = False
    ) -> Request:
        """A request for a blocking call. With `outlast_cancel`, a cancellation is then dropped.

        One that is usually `brief` takes no thread of the run's own.
        """


class ThreadScheduler(Scheduler):
    is_async = False

    def __init__(self, max_concurrency: int | None) -> None:
        super().__init__(max_concurrency)
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self, flow: Flow[BaseException | None], label: str, *, blocks: bool = False) -> None:
        self._watch(self.submit(drive, flow), label)

    def wake(self) -> None:
        self._wakes.put(None)

    def pause(self, timeout: float | None) -> Request:
        return Execute(partial(self._pause, timeout))

    def _pause(self, timeout: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=timeout)
        while not self._wakes.empty():
            self._wakes.get_nowait()

    def blocking(
        self, function: Callable[[], Any], *, outlast_cancel: bool = False, brief: bool = False
    ) -> Request:
        return Execute(function)


@structs.define
class Slots:
    """A counting semaphore that threads and event loops can both wait on."""

    free: int
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)
    _waiting: deque[Future[None]] = attrs.field(init=False, factory=deque)

    def take(self) -> Future[None]:
        """A future that is done once the caller holds a slot. Cancel it to stop waiting."""
        turn: Future[None] = Future()
        with self._lock:
            if self.free <= 0:
                self._waiting.append(turn)
                return turn
            self.free -= 1
        turn.set_result(None)
        return turn

    def give(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self.free += 1
                    return
                turn = self._waiting.popleft()
            if turn.set_running_or_notify_cancel():
                turn.set_result(None)
                return

"""What a run needs from asyncio. Imported only by async runs, since asyncio is slow to load."""

import asyncio
import gc
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sized
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Final, Literal
from weakref import WeakKeyDictionary

from eventpregel.core.errors import NodeTimeoutError
from eventpregel.runtime.drivers.flows import Execute, Flow, Request, adrive, call_on, drive
from eventpregel.runtime.drivers.scheduler import Scheduler
from eventpregel.runtime.drivers.shared_threads import threads
from eventpregel.runtime.policies import TimeoutPolicy

_PATIENCE: Final = 10.0
"""Seconds to wait for the rest of a node that has met a pause, which may run for ever."""


class _Wakes:
    """Sets events of one loop from other threads, many at a time.

    Waking a loop is a system call, in which a thread loses the GIL. With one for each router, the
    threads of many concurrent runs would spend more time in passing it round than in their work.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._is_asked = False

    def set(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_asked:
            self._is_asked = True
            call_on(loop, self._set_all)

    def _set_all(self) -> None:
        self._is_asked = False
        while self._due:
            self._due.popleft().set()


_wakes: Final[WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakes]] = WeakKeyDictionary()


class AsyncScheduler(Scheduler):
    is_async = True

    def __init__(self, max_concurrency: int | None) -> None:
        super().__init__(max_concurrency)
        self._loop = asyncio.get_running_loop()
        self._home = threading.get_ident()
        self._woken = asyncio.Event()
        self._wakes = _wakes.get(self._loop) or _wakes.setdefault(self._loop, _Wakes())

    def start(self, flow: Flow[BaseException | None], label: str, *, blocks: bool = False) -> None:
        job = self.submit(drive, flow) if blocks else self._loop.create_task(adrive(flow))
        self._watch(job, label)

    def wake(self) -> None:
        if threading.get_ident() == self._home:
            self._woken.set()
        else:
            call_on(self._loop, self._woken.set)

    def pause(self, timeout: float | None) -> Request:
        return Execute(partial(self._pause, timeout))

    async def _pause(self, timeout: float | None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            self._woken.clear()
            if timer is not None:
                timer.cancel()

    def blocking(
        self, function: Callable[[], Any], *, outlast_cancel: bool = False, brief: bool = False
    ) -> Request:
        return Execute(partial(self._offload, function, outlast_cancel, brief))

    async def _offload(self, function: Callable[[], Any], outlast_cancel: bool, brief: bool) -> Any:
        done, context, cancelled = asyncio.Event(), copy_context(), None
        results: list[Any] = []
        errors: list[BaseException] = []

        def call() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(error)
            self._wakes.set(self._loop, done)

        job = None if brief else self.submit(call)
        if job is None:
            threads.submit(partial(context.run, call))
        else:  # The run's end cancels a job that has not begun.
            job.add_done_callback(lambda _: call_on(self._loop, done.set))
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError as error:
                if job is not None and job.cancel():
                    raise
                cancelled = error  # A thread cannot be stopped, so see it through.
        if cancelled is not None and not outlast_cancel:
            raise cancelled
        if job is not None:
            job.result()
        if errors:
            raise errors.pop()
        return await results[0] if inspect.iscoroutine(results[0]) else results[0]


class Watchdog:
    """Cancels a node that is bound to pause, but waits for a coroutine that the pause has ended.

    So it is with `queue.join()`, once a worker has met a call that needs a person.
    """

    _pause: Exception | None = None  # set once it has cancelled the node
    _timer: asyncio.Handle | None = None

    def __init__(self, task: Any) -> None:
        self._task, self._is_over = task, False

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await call()
        finally:
            self._is_over = True
            if self._timer is not None:
                self._timer.cancel()
                # As in `asyncio.timeout`, a cancellation from elsewhere goes first.
                if self._pause is not None and not self._task.uncancel():
                    raise self._pause from None

    def start(self, pause: Exception, in_flight: Sized) -> None:
        """Have `run` raise `pause` in a while, but cut no call short. Any thread may call this."""
        call_on(self._task.get_loop(), partial(self._wait, pause, in_flight))

    def _wait(self, pause: Exception, in_flight: Sized) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self._is_over and self._pause is None:
            self._timer = self._task.get_loop().call_later(_PATIENCE, self._end, pause, in_flight)

    def _end(self, pause: Exception, in_flight: Sized) -> None:
        if in_flight:
            self._wait(pause, in_flight)
        else:
            self._pause = pause
            self._task.cancel()


async def outwait_coroutines(
    is_own: Callable[[Context], bool], is_needed: Callable[[], bool]
) -> None:
    """`gather` raises at its first pause, and leaves the node's other coroutines running."""
    deadline = time.monotonic() + _PATIENCE
    while is_needed() and time.monotonic() < deadline:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if not (own := [task for task in tasks if is_own(_context_of(task))]):
            return
        await asyncio.wait(own, timeout=0.05)


def _context_of(task: asyncio.Task[Any]) -> Context:
    # `Task.get_context` came with Python 3.12.
    return next((part for part in gc.get_referents(task) if type(part) is Context), Context())


async def within(
    policy: TimeoutPolicy,
    node: str,
    last_progress: Callable[[], float],
    call: Callable[[], Awaitable[Any]],
) -> Any:
    """Await `call()`, cancelling it when it runs too long or goes too long without progress."""
    loop, began = asyncio.get_running_loop(), time.monotonic()
    expired: Literal["run", "idle"] | None = None
    timer: asyncio.Handle

    def watch() -> None:
        nonlocal timer, expired
        deadlines: list[tuple[float, Literal["run", "idle"]]] = []
        if policy.run_timeout is not None:
            deadlines.append((began + policy.run_timeout, "run"))
        if policy.idle_timeout is not None:
            deadlines.append((max(began, last_progress()) + policy.idle_timeout, "idle"))
        deadline, kind = min(deadlines)
        if (left := deadline - time.monotonic()) > 0:
            timer = loop.call_later(left, watch)
        else:
            expired = kind
            limit.reschedule(loop.time())

    timer = loop.call_soon(watch)
    try:
        async with asyncio.timeout(None) as limit:
            return await call()
    except TimeoutError:
        if expired is None:
            raise
        raise NodeTimeoutError(node, time.monotonic() - began, expired) from None
    finally:
        timer.cancel()

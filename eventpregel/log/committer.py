"""Group commit: batches that are ready together share one transaction, and one fsync."""

import os
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING

import attrs

from eventpregel.core.errors import LogBusyError, LogError
from eventpregel.log.database import Batch, Database, UnreachableError
from eventpregel.log.patience import on_behalf_of
from eventpregel.log.sql import closed

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_IDLE = 0.05
"""Seconds that the background writer waits for more work before it ends."""

_RECHECK = 0.25
"""Seconds after which a waiter looks again, in case Ctrl-C cut short the call that wakes it."""

_NO_BATCH_AT_FAULT = (LogBusyError, UnreachableError)
_LEASE = attrgetter("batch.lease")


@attrs.define(eq=False, repr=False)
class Ticket:
    """A queued batch. Once it is `done`, `error` is None if the batch was committed."""

    batch: Batch
    done: bool = False
    tried: bool = False
    error: Exception | None = None


class Committer:
    """Writes batches in the order they were queued. Whoever waits first writes for everyone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._closed = False
        self._reset()
        _committers.add(self)

    def _reset(self) -> None:
        self.process = os.getpid()
        self._mutex = threading.RLock()
        self._written = threading.Condition(self._mutex)
        self._wanted = threading.Condition(self._mutex)
        # A ticket leaves the queue only when it is done, so an interrupted writer loses none.
        self._queue: deque[Ticket] = deque()
        self._errands: list[tuple[Ticket, Future[None] | None]] = []
        self._writer: int | None = None
        self._is_awaited = False
        self._background: threading.Thread | None = None

    def enqueue(self, batch: Batch) -> Ticket:
        """Queue a batch. It is written once anyone asks for it, or for any other."""
        ticket = Ticket(batch)
        with self._mutex:
            if self._closed:
                raise closed(self._database.name)
            self._queue.append(ticket)
        return ticket

    def wait(self, ticket: Ticket) -> None:
        """Return once the batch is committed, or raise its error."""
        self._settle(ticket)
        if ticket.error:
            raise ticket.error

    def start(self, ticket: Ticket) -> None:
        """Have the batch written in the background."""
        if not ticket.done:
            self._delegate(ticket, None)

    async def until(self, ticket: Ticket) -> None:
        """`wait`, without blocking the event loop. Cancelling it does not cancel the write."""
        if not ticket.done:
            import asyncio

            future = asyncio.get_running_loop().create_future()
            self._delegate(ticket, future)
            await future
        if ticket.error:
            raise ticket.error

    def close(self) -> None:
        """Write what is queued, and take no more. The database stays open."""
        with self._mutex:
            self._closed = True
            queued, background = list(self._queue), self._background
            self._wanted.notify()
        if queued:
            self._settle(queued[-1])
        if background and background is not threading.current_thread():
            background.join()

    def _settle(self, ticket: Ticket) -> None:
        me = threading.get_ident()
        if self._writer == me and not ticket.done:
            # A finalizer or a signal handler has interrupted this thread's own write.
            self.start(ticket)
            raise LogError("Cannot wait for the log from inside a write to it.")
        while not ticket.done:
            try:
                with self._mutex:
                    if self._writer is not None:
                        if not ticket.done:
                            self._is_awaited = True
                            self._written.wait(_RECHECK)
                        continue
                    self._writer = me
                queued = [*self._queue]
                on_behalf_of([*map(_LEASE, queued)], self._write_queue, queued)
            finally:
                if self._writer == me:
                    self._writer = None
                    with self._mutex:
                        if self._is_awaited:
                            self._is_awaited = False
                            self._written.notify_all()

    def _write_queue(self, queued: list[Ticket]) -> None:
        queue = self._queue
        tickets = []
        for ticket in queued:
            if not (ticket.done or (ticket.tried and self._landed(ticket))):
                tickets.append(ticket)
        if tickets:
            self._write(tickets)
        while queue and queue[0].done:
            queue.popleft()

    def _landed(self, ticket: Ticket) -> bool:
        """Whether a write that was interrupted had already committed this batch."""
        with suppress(LogError):  # If the log cannot be read, writing again will say why.
            for row in ticket.batch.rows[-1:]:
                ticket.done = row in self._database.read(row.thread, row.offset, row.offset)
        return ticket.done

    def _write(self, tickets: list[Ticket]) -> None:
        batches, failure = [], None
        for ticket in tickets:
            ticket.tried = True
            batches.append(ticket.batch)
        try:
            self._database.write(batches)
        except Exception as error:
            failure = error
        if failure and len(tickets) > 1 and not isinstance(failure, _NO_BATCH_AT_FAULT):
            half = len(tickets) // 2  # Find the batches that are at fault.
            self._write(tickets[:half])
            self._write(tickets[half:])
            return
        for ticket in tickets:
            ticket.error = failure
            ticket.done = True

    def _delegate(self, ticket: Ticket, future: "Future[None] | None") -> None:
        with self._mutex:
            self._errands.append((ticket, future))
            if self._background and self._background.is_alive():
                self._wanted.notify()
                return
            # Not a daemon: a write that was promised is finished before the process exits.
            thread = threading.Thread(target=self._serve, name="eventpregel-commit", daemon=False)
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                thread.start()
                self._background = thread
                return
        self._run_errands()

    def _serve(self) -> None:
        while True:
            with self._mutex:
                if not self._errands and not self._closed:
                    self._wanted.wait(_IDLE)
                if not self._errands:
                    self._background = None
                    return
            self._run_errands()

    def _run_errands(self) -> None:
        with self._mutex:
            errands, self._errands = self._errands, []
        for ticket, _ in errands:
            self._settle(ticket)
        with self._mutex:  # Batches that were queued meanwhile may be in the same commit.
            late, self._errands = self._errands, []
            for errand in late:
                (errands if errand[0].done else self._errands).append(errand)
        waiting: dict[AbstractEventLoop, list[Future[None]]] = {}
        for _, future in errands:
            if future is not None:
                waiting.setdefault(future.get_loop(), []).append(future)
        for loop, futures in waiting.items():
            with suppress(RuntimeError):  # The loop was closed.
                loop.call_soon_threadsafe(_wake, futures)

    def _start_child(self) -> None:
        for ticket in self._queue:
            if not ticket.done:
                ticket.error = LogError("This write belongs to the process that was forked.")
                ticket.done = True
        self._reset()


def _wake(futures: "list[Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


_committers: weakref.WeakSet[Committer] = weakref.WeakSet()


def _start_child() -> None:
    for committer in _committers:
        committer._start_child()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_child)

"""Taking runs from the queues, and seeing each through to its `run_settled`.

A process works on a thread while it holds the lock `$worker/NAME`, which dies with it. Whoever
holds it next reads from the log how far the first open run came, and so begins it, goes on with
it or only settles it. That one rule covers a first start, a restart and another server alike.
"""

import asyncio
import logging
import threading
from collections.abc import Mapping
from contextlib import aclosing, closing, suppress
from contextvars import Context
from typing import Any, Final, NamedTuple

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.core import events as ev
from eventpregel.core.commands import MISSING, Command
from eventpregel.core.errors import (
    CorruptLogError,
    DrainingError,
    EventPregelError,
    LogError,
    ThreadBusyError,
    UnknownOffsetError,
)
from eventpregel.core.queues import RUN_ID, Progress, QueuedRun
from eventpregel.core.values.secrets import Secrets, hide_credentials
from eventpregel.core.values.trees import Tree
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.database import Lease
from eventpregel.log.queues import Queues
from eventpregel.log.writer import LogWriter
from eventpregel.runs.accepting import Request, progress_of
from eventpregel.runs.live import Broker, LiveRun, Unlogged
from eventpregel.runtime.drivers.flows import Cancelled, aiterate
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.options import merge_configs
from eventpregel.runtime.state.streams import Listener
from eventpregel.runtime.views.messages import message_id

logger = logging.getLogger("eventpregel")

MOST_RESTARTS: Final = 10
"""A run that is taken up this often without finishing a step is what kills its process."""

_WORKER: Final = "$worker/"
_KEEPER: Final = "$keeper/"  # Locked, with a run's id, by the process that has its unlogged part.
_LIVE_MODES: Final = ("custom", "messages", "tools", "updates", "tasks", "debug")
"""Those with chunks that no event holds. In the last three, these are of `@task` calls."""
_CODEC: Final = ValueCodec()


class _Job(NamedTuple):
    run: QueuedRun
    progress: Progress
    head: str  # the hash that the thread must still end with


class Worker:
    """Executes the runs of up to `concurrency` threads at once, on one event loop."""

    def __init__(
        self, queues: Queues, broker: Broker, graphs: Mapping[str, CompiledGraph], concurrency: int
    ) -> None:
        self._queues, self._broker, self._graphs = queues, broker, graphs
        self._database, self._concurrency = queues.repository.database, concurrency
        self._kept: dict[str, tuple[Request, Lease]] = {}
        self._keeping = threading.Lock()  # So that nothing is kept once `drain` has let go.
        self._ready: dict[str, None] = {}  # The threads to look at next, in order.
        self._elsewhere: set[str] = set()  # Those with a run that could not be taken.
        self._working: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._executing: set[asyncio.Task[Exception | None]] = set()
        self.is_draining = False

    @property
    def backlog(self) -> int:
        return len(self._ready)

    def require_open(self) -> None:
        if self.is_draining:
            raise DrainingError("This process is shutting down. Send the run again.")

    def keep(self, request: Request) -> None:
        """Hold what the log lacks of a run. The lock tells other processes to leave it to us."""
        if not self._concurrency:
            raise ValueError(
                "Part of the run is not logged, so no other process can execute it: a credential,"
                " a value that cannot be stored, or, without log_context=True, its `context` or"
                " `configurable`. Start it where it is to be executed."
            )
        with self._keeping:
            self.require_open()
            self._kept[request.id] = request, self._database.lock(_KEEPER + request.id)

    def forget(self, run_id: str) -> None:
        """Undo `keep`, if it was called. It blocks."""
        if (kept := self._kept.pop(run_id, None)) is not None:
            kept[1].release()

    def _forget_all(self) -> None:
        with self._keeping:
            for run_id in list(self._kept):
                self.forget(run_id)

    def offer(self, thread: str) -> None:
        """The thread's queue may have changed."""
        if thread in self._working:
            self._working[thread][1].set()
        elif self._concurrency:
            self._ready[thread] = None
            self._fill()

    def retry(self) -> None:
        """Look again at the threads that others held, in case one of those has died."""
        threads, self._elsewhere = self._elsewhere, set()
        for thread in threads:
            self.offer(thread)

    def _fill(self) -> None:
        while self._ready and len(self._working) < self._concurrency and not self.is_draining:
            thread, changed = next(iter(self._ready)), asyncio.Event()
            del self._ready[thread]
            # In an empty context, so that a run inherits nothing from the request that woke it.
            task = asyncio.create_task(self._work(thread, changed), context=Context())
            self._working[thread] = task, changed

    async def drain(self, timeout: float) -> None:
        """Stop each run at its next barrier, or where it is once the seconds have passed."""
        self.is_draining = True
        if tasks := [task for task, _ in self._working.values()]:
            await asyncio.wait(tasks, timeout=timeout)
            for execution in self._executing:
                execution.cancel()
            await asyncio.wait(tasks)
        await self._broker.blocking(self._forget_all)

    async def _work(self, thread: str, changed: asyncio.Event) -> None:
        leases: list[Lease] = []
        try:
            error = None
            while job := await self._broker.blocking(self._next, thread, leases, error):
                self._broker.notify(thread)
                error = await self._supervise(thread, job, changed)
        except ThreadBusyError:
            self._elsewhere.add(thread)
        except Exception as failure:
            logger.warning("Cannot work on thread %r for now: %s", thread, failure)
            self._elsewhere.add(thread)
        finally:
            self._broker.notify(thread)
            if leases:
                await self._broker.blocking(leases[0].release)
            del self._working[thread]
        if changed.is_set():
            self._ready[thread] = None
        self._fill()

    def _next(self, thread: str, leases: list[Lease], error: Exception | None) -> _Job | None:
        """The run to execute, if any. `error` is what the last execution raised."""
        self._forget_settled(thread)
        if not leases:
            if not self._queues.read(thread).open:
                return None
            leases.append(self._database.lock(_WORKER + thread))
        job = self._settle_finished(thread, error)
        if job is None or self.is_draining:
            return None
        accepted = job.run.accepted
        if accepted.assistant not in self._graphs or (
            accepted.partial and accepted.id not in self._kept
        ):
            raise ThreadBusyError("It is for another process.")
        return job

    def _forget_settled(self, thread: str) -> None:
        for run_id, (request, _) in self._kept.copy().items():
            run = self._queues.read(thread).get(run_id) if request.thread == thread else None
            if run is not None and run.settled is not None:
                self.forget(run_id)

    def settle_if_idle(self, thread: str) -> None:
        """Carry out a cancellation at once, if no process is working on the thread. It blocks."""
        with suppress(ThreadBusyError):
            lease = self._database.lock(_WORKER + thread)
            try:
                self._settle_finished(thread, None)
            finally:
                lease.release()

    def _settle_finished(self, thread: str, error: Exception | None) -> _Job | None:
        """Settle the runs that need no more work, and return the first that does."""
        while (queue := self._queues.read(thread)).open:
            run = queue[queue.open[0]]
            progress, head = progress_of(self._queues.repository, thread, run)
            ended, last = progress.ended or self._verdict(run, progress, error), progress.last
            if ended is None:
                return _Job(run, progress, head)
            if progress.ended is None and last is not None:
                last = self._end(thread, head, ended)
            with self._queues.changing(thread) as (queue, writer):
                if run.accepted.id in queue.open:  # The thread may have been deleted.
                    writer.append(ev.RunSettled(run.accepted.id, ended.status, last, ended.error))
            self._forget_settled(thread)
            error = None
        return None

    def _verdict(
        self, run: QueuedRun, progress: Progress, error: Exception | None
    ) -> ev.RunEnded | None:
        """How a run ends whose thread has no ending for it, unless it is to go on."""
        accepted = run.accepted
        if run.is_cancelling:
            return ev.RunEnded("", "cancelled")
        if isinstance(error, _NothingToDo):
            return ev.RunEnded("", "done")
        if isinstance(error, LogError) and not isinstance(
            error, UnknownOffsetError | CorruptLogError
        ):
            raise error  # It passes, as a held lock or an outage does.
        if error is None and progress.restarts >= MOST_RESTARTS:
            error = EventPregelError(
                f"The run's process stopped {MOST_RESTARTS + 1} times in the same step, so the run"
                " was given up. Mend that step, and go on with a run that has no input."
            )
        if error is None and accepted.partial and not self._is_kept(accepted.id):
            error = EventPregelError(
                "Part of the run was not logged, such as a credential or its context, and the only"
                " process that had it has stopped. Send it again, with no input if it had begun."
            )
        return None if error is None else ev.RunEnded("", "failed", self._stored(run, error))

    def _is_kept(self, run_id: str) -> bool:
        return run_id in self._kept or self._database.is_locked(_KEEPER + run_id)

    def _stored(self, run: QueuedRun, error: Exception) -> Tree:
        secrets, kept = Secrets(), self._kept.get(run.accepted.id)
        for secret in hide_credentials(kept[0].options)[1] if kept else ():
            secrets.learn(secret)
        return secrets.scrub(_CODEC.encode_error(error))

    def _end(self, thread: str, head: str, ended: ev.RunEnded) -> int:
        """Log the end that a dead process could not, so that `recover` leaves the thread alone."""
        with closing(LogWriter(self._queues.repository, thread)) as writer:
            if writer.projection.hash != head:
                raise ThreadBusyError(f"Another process has moved thread {thread!r} on.")
            if writer.projection.root.status == "running":
                writer.append(ended)
                writer.commit()
            return writer.projection.offset

    async def _supervise(self, thread: str, job: _Job, changed: asyncio.Event) -> Exception | None:
        """Execute the run, and cancel it if its queue comes to say so."""
        execution = asyncio.create_task(self._execute(thread, job))
        self._executing.add(execution)
        execution.add_done_callback(self._executing.discard)
        execution.add_done_callback(lambda _: changed.set())
        while True:
            await changed.wait()
            changed.clear()
            if execution.done():
                return None if execution.cancelled() else execution.result()
            try:
                queue = await self._broker.blocking(self._queues.read, thread)
            except LogError:
                self._elsewhere.add(thread)  # That brings us back here shortly.
                continue
            run = queue.get(job.run.accepted.id)
            if (run is None or run.is_cancelling) and not execution.cancelling():
                execution.cancel()

    async def _execute(self, thread: str, job: _Job) -> Exception | None:
        accepted, graph = job.run.accepted, self._graphs[job.run.accepted.assistant]
        live = self._broker.run(accepted.id)
        live.offset = start = job.run.after if job.progress.last is None else job.progress.last
        try:
            given, arguments = self._arguments(thread, job, graph._program)
            options = attrs.evolve(
                graph._options(arguments.pop("config"), arguments),  # type: ignore[arg-type]
                only_at=job.head,
                # No other process could go on with a partial one, so it gets all the grace.
                should_stop=lambda: self.is_draining and not accepted.partial,
            )
            modes = [mode for mode in accepted.modes if mode in _LIVE_MODES]
            listener = Listener(["events", *modes], True, accepted.subgraphs, "v2", reads_log=True)
            flow = launch(graph._program, options, given, listener, is_async=True)
            async with aclosing(aiterate(flow)) as stream:
                await self._relay(thread, stream, live)
            return _NothingToDo() if live.offset == start else None
        except Cancelled:
            return None
        except Exception as error:
            return error
        finally:
            live.offset = None

    def _arguments(self, thread: str, job: _Job, program: Program) -> tuple[Any, dict[str, Any]]:
        accepted, decode = job.run.accepted, program.codec.decode
        if accepted.partial:
            request = self._kept[accepted.id][0]
            given, arguments = request.input, dict(request.options)
        else:
            given, arguments = decode(accepted.input), decode(accepted.options)
        own: dict[str, Any] = {"thread_id": thread, RUN_ID: accepted.id}
        has_begun = job.progress.last is not None
        # An answer's checkpoint was only a condition, and no place to go back to.
        if has_begun or (isinstance(given, Command) and given.resume is not MISSING):
            own |= {"checkpoint_id": None, "checkpoint_ns": ""}
        given = None if has_begun else given
        metadata = {key: decode(tree) for key, tree in accepted.metadata.items()}
        metadata |= {"recovered": True} if has_begun else {}  # as `recover` marks it
        config = {"configurable": own, "metadata": metadata}
        return given, arguments | {"config": merge_configs(arguments["config"], config)}

    async def _relay(self, thread: str, stream: Any, live: LiveRun) -> None:
        """Keep for the followers what they cannot read from the log."""
        async for chunk in stream:
            mode, ns, data = chunk["type"], chunk["ns"], chunk["data"]
            if mode == "events":
                live.offset = data.offset
            else:
                name = message_id(data[0]) if mode == "messages" else None
                live.add(Unlogged(live.offset or 0, mode, ns, data), name)
                if live.count % 256 == 0:
                    await asyncio.sleep(0)  # Let readers keep up with a burst.
            self._broker.notify(thread, logged=mode == "events")


class _NothingToDo(Exception):
    """The run had no input, and its thread was done, so that it logged no event."""

"""`Runs` and `RunHandle`: what a server calls."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextvars import Context
from typing import Any, Final, Literal, Self, TypeAlias, get_args

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import QueueFullError, did_you_mean
from eventpregel.core.events import Ending, ThreadDescribed
from eventpregel.core.queues import QueuedRun
from eventpregel.graph.arguments import as_names
from eventpregel.graph.calls import CallArguments
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.changes import changes
from eventpregel.log.database import QUEUES
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.queues import Queues
from eventpregel.log.records import thread_name
from eventpregel.runs.accepting import IfBusy, Request, accept, progress_of, request_cancel
from eventpregel.runs.following import Follower, Part, find, shutting_down
from eventpregel.runs.live import Broker
from eventpregel.runs.worker import Worker, logger
from eventpregel.runtime import bridge
from eventpregel.runtime.foreign import native
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.inputs import shape
from eventpregel.runtime.state.options import merge_configs
from eventpregel.runtime.state.streams import Listener, StreamMode
from eventpregel.runtime.views.snapshots import SnapshotBuilder

RunStatus: TypeAlias = Ending | Literal["pending", "running"]

DEFAULT_NAME: Final = "agent"
LONGEST_BACKLOG: Final = 10_000
"""The most threads that may wait for a free place in one process."""

_POLL: Final = 0.1
_RETRY: Final = 1.0
_CODEC: Final = ValueCodec(mode="read")


@attrs.frozen
class RunResult:
    """How a run ended, with the graph's output as of then."""

    status: Ending
    value: Any = None
    interrupts: tuple[Interrupt, ...] = ()
    error: BaseException | None = None


class Runs:
    """Runs graphs in the background. Any number of processes may do so on one log.

    Use it as `async with Runs(graph, log) as runs`, on one event loop. It takes up the runs that
    earlier processes left, and on leaving it drains.

    Args:
        graphs: A graph, which is then named "agent", or several by name. LangGraph's are adopted.
        log: Where all is kept. By default, the log that the first graph was compiled with.
        concurrency: How many runs this process executes at once. With 0, it leaves all to others.
        grace: How many seconds `drain` waits for the runs to reach a barrier.
        log_context: Whether a run's `context` and `configurable` are logged, less credentials.
            If not, a run that has any is executed by this process, and fails if that stops.
    """

    def __init__(
        self,
        graphs: Any,
        log: EventLog | None = None,
        *,
        concurrency: int = 256,
        grace: float = 25.0,
        log_context: bool = False,
    ) -> None:
        named = graphs if isinstance(graphs, Mapping) else {DEFAULT_NAME: graphs}
        compiled = {name: _compiled(name, graph) for name, graph in named.items()}
        own = next((graph.checkpointer for graph in compiled.values()), None)
        if not isinstance(chosen := log or own, EventLog):
            raise TypeError("Runs needs a log: Runs(graph, EventLog('agent.db')).")
        self.log = chosen
        self.graphs = {
            name: graph.copy({"checkpointer": chosen}) for name, graph in compiled.items()
        }
        self.queues, self._broker = Queues(repository_of(chosen)), Broker()
        self._worker = Worker(self.queues, self._broker, self.graphs, concurrency)
        self.grace, self.blocking = grace, self._broker.blocking
        self._log_context = log_context
        self._watcher: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.drain()

    async def drain(self) -> None:
        """Accept no more, and stop each run at its next barrier, for another process to go on."""
        await self._worker.drain(self.grace)
        self._broker.close()
        if self._watcher is not None:
            await self._watcher

    def open(self) -> None:
        """Begin to watch the log for work, unless that has begun. `async with` does this."""
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch(), context=Context())

    async def _watch(self) -> None:
        """Learn what other processes have logged."""
        cursor, retried = None, time.monotonic()
        while not self._broker.is_closed:
            try:
                names, is_complete, cursor = await self.blocking(self._news, cursor)
            except Exception as error:  # Nothing else would find work, so it must go on.
                logger.warning("Cannot read the log for now: %s", error)
                await asyncio.sleep(_RETRY)
                continue
            if not is_complete:
                self._broker.notify_all()
            for name in names:
                self._broker.notify(name.removeprefix(QUEUES))
                if name.startswith(QUEUES):
                    self._worker.offer(name.removeprefix(QUEUES))
            if time.monotonic() - retried > _RETRY:
                retried = time.monotonic()
                self._worker.retry()
            await asyncio.sleep(_POLL)

    def _news(self, cursor: str | None) -> tuple[list[str], bool, str]:
        """What has changed, or else the queues that have work; which of the two; and a cursor."""
        names, cursor = changes(self.queues.repository.database, cursor, queues=True)
        if names is None:
            return [QUEUES + thread for thread in self.queues.unsettled()], False, cursor
        return names, True, cursor

    async def start(
        self,
        input: Any,
        config: Config,
        *,
        graph: str | None = None,
        if_busy: IfBusy = "enqueue",
        idempotency_key: str | None = None,
        scope: Mapping[str, str] | None = None,
        stream_mode: StreamMode | Sequence[StreamMode] = "values",
        subgraphs: bool = False,
        context: Any = None,
        interrupt_before: Collection[str] | None = None,
        interrupt_after: Collection[str] | None = None,
    ) -> "RunHandle":
        """Accept a run, with the input and config that `invoke` takes. It is logged on return.

        `if_busy` says what to do if the thread has unfinished runs: wait for them, raise
        `RunRefusedError`, or cancel them. A second call with the same `idempotency_key`, thread
        and actor gives the first one's run. An answer to a question that is not open, or that has
        an accepted answer, raises `UnknownInterruptError`. `scope` is metadata that a new thread
        is given, and without which an old one raises `UnknownThreadError`.
        """
        self.open()
        self._worker.require_open()
        if self._worker.backlog >= LONGEST_BACKLOG:
            raise QueueFullError(f"{LONGEST_BACKLOG:,} threads are waiting. Try again later.")
        if if_busy not in get_args(IfBusy):
            raise ValueError(f"if_busy is one of {get_args(IfBusy)}, not {if_busy!r}.")
        name = next(iter(self.graphs), "") if graph is None and len(self.graphs) < 2 else graph
        if name is None or name not in self.graphs:
            raise ValueError(f"There is no graph {name!r}. {did_you_mean(name, self.graphs)}")
        chosen, modes, merged = self.graphs[name], _modes(stream_mode), merge_configs(config)
        arguments: CallArguments = {
            "context": context,
            "interrupt_before": interrupt_before,
            "interrupt_after": interrupt_after,
        }
        checked = chosen._options(merged, arguments)
        thread, _, _ = checked.thread, checked.limit, checked.max_concurrency  # Each may refuse.
        metadata = merged.pop("metadata", {})
        merged["configurable"].pop("thread_id", None)
        options = {"config": merged} | {k: v for k, v in arguments.items() if v is not None}
        request = Request(
            id=str(uuid.uuid4()),
            thread=thread,
            assistant=name,
            input=native(input),
            options=options,
            metadata=metadata,
            if_busy=if_busy,
            modes=modes,
            subgraphs=subgraphs,
            key=idempotency_key,
            scope=scope or {},
            log_context=self._log_context,
        )

        def log() -> QueuedRun:
            try:
                run_id = accept(self.queues, chosen._program, request, self._worker.keep)
            except BaseException:
                self._worker.forget(request.id)
                raise
            return find(self.queues, thread, run_id)

        handle = RunHandle(self, thread, await self.blocking(log))
        self._broker.notify(thread)
        self._worker.offer(thread)
        return handle

    async def get(self, thread: object, run_id: str) -> "RunHandle":
        """The handle of a run that any process accepted. Raises `UnknownRunError`."""
        name = thread_name(thread)
        return RunHandle(self, name, await self.blocking(find, self.queues, name, run_id))

    async def of(self, thread: object) -> list["RunHandle"]:
        """The handles of all the runs that were accepted for a thread, oldest first."""
        name = thread_name(thread)
        queue = await self.blocking(self.queues.read, name)
        return [RunHandle(self, name, run) for run in queue.newest_first()][::-1]

    async def describe(
        self, thread: object, metadata: Mapping[str, Any], *, actor: str | None = None
    ) -> None:
        """Add to the metadata of a thread itself, by which a server finds and guards it."""

        def log() -> None:
            with self.queues.changing(thread_name(thread)) as (_, writer):
                writer.append(described(metadata, actor))

        await self.blocking(log)


class RunHandle:
    """An accepted run, wherever it is executed. Dropping the handle does nothing to the run."""

    def __init__(self, runs: Runs, thread: str, run: QueuedRun) -> None:
        self.thread, self.id, self.graph = thread, run.accepted.id, run.accepted.assistant
        self._runs, self.record, self.queues = runs, run, runs.queues
        self._live = runs._broker.run(self.id)  # It keeps the run's tokens for `follow`.

    def __repr__(self) -> str:
        return f"<RunHandle {self.id} of thread {self.thread!r}>"

    @property
    def _program(self) -> Program | None:
        graph = self._runs.graphs.get(self.graph)
        return None if graph is None else graph._program

    async def status(self) -> RunStatus:
        """Where the run stands now: pending, running, or how it ended."""
        if self.record.settled is not None:
            return self.record.settled.status
        return await self._runs.blocking(self._status)

    def _status(self) -> RunStatus:
        run = self.record = find(self.queues, self.thread, self.id)
        if run.settled is not None:
            return run.settled.status
        progress, _ = progress_of(self.queues.repository, self.thread, run)
        return "pending" if progress.last is None else "running"

    def follow(
        self,
        stream_mode: StreamMode | Sequence[StreamMode] | None = None,
        *,
        after: int | str | None = None,
    ) -> AsyncGenerator[Part, None]:
        """The run's chunks until it ends, by default in the modes that it was started with.

        `after` is an offset of the thread, or the id of the last part that was seen. Closing the
        stream leaves the run alone. It raises no error of the run's: `join` gives that.
        """
        self._runs.open()
        modes = self.record.accepted.modes if stream_mode is None else _modes(stream_mode)
        where = self.queues, self._runs._broker, self.thread, self.record
        return Follower(*where, self._program, modes, after).parts()

    async def join(self) -> RunResult:
        """Wait until the run has ended, however it does. Cancelling the wait leaves it alone."""
        self._runs.open()
        broker = self._runs._broker
        topic = broker.topic(self.thread)
        while self.record.settled is None:
            news, is_closed = topic.event, broker.is_closed
            if self._live.offset is None:  # Otherwise it is under way here.
                self.record = await self._runs.blocking(find, self.queues, self.thread, self.id)
            if self.record.settled is None:
                if is_closed:
                    raise shutting_down(self.id)
                await news.wait()
        return await self._runs.blocking(self._result)

    def _result(self) -> RunResult:
        settled, program, repository = self.record.settled, self._program, self.queues.repository
        assert settled is not None
        codec = program.reading_codec if program else _CODEC
        error = None if settled.error is None else codec.decode_error(settled.error)
        if settled.last is None and settled.status != "done":
            return RunResult(settled.status, error=error)
        at = self.record.after if settled.last is None else settled.last
        projection = repository.project(self.thread, at)
        state = SnapshotBuilder(self.thread, program, codec).latest(
            projection, projection.root, preview=True
        )
        value = state.values
        if program is not None and not program.shown.bare:
            keys = program.output.keys
            kept = {key: each for key, each in value.items() if key in keys}
            value = shape(program.output, kept)
        return RunResult(settled.status, value, state.interrupts, error)

    async def cancel(self, *, actor: str | None = None) -> None:
        """Have the run stopped, keeping its finished work. `join` tells when it has."""

        def log() -> None:
            with self.queues.changing(self.thread) as (queue, writer):
                request_cancel(queue, writer, [self.id], _by(actor))
            self._runs._worker.settle_if_idle(self.thread)

        await self._runs.blocking(log)
        self._runs._broker.notify(self.thread)
        self._runs._worker.offer(self.thread)


def described(metadata: Mapping[str, Any], actor: str | None) -> ThreadDescribed:
    return ThreadDescribed(encode_metadata(metadata, _CODEC), _by(actor))


def _by(actor: str | None) -> dict[str, Any]:
    return {} if actor is None else encode_metadata({"actor": actor}, _CODEC)


def _modes(given: StreamMode | Sequence[StreamMode]) -> list[str]:
    return list(Listener(as_names(given)).modes)  # It refuses an unknown one.


def _compiled(name: str, graph: Any) -> CompiledGraph:
    graph = bridge.adopted(graph)
    if not isinstance(graph, CompiledGraph):
        raise TypeError(f"The graph {name!r} must be compiled, not a {type(graph).__name__}.")
    return graph

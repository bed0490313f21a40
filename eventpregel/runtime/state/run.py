"""A run: one call of one graph in one namespace, and all that its tasks share.

This is state alone. What a run does is in `execution`.
"""

import enum
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from eventpregel.core import structs
from eventpregel.core.barrier import Barrier, Rejected
from eventpregel.core.events import (
    GraphDeclared,
    WritesRejected,
)
from eventpregel.core.ids import new_seed
from eventpregel.core.projection import Frame, Task
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.chain import now
from eventpregel.log.checkpoints import checkpoint_id
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime.drivers.flows import Backoff, Commit, Flow
from eventpregel.runtime.drivers.scheduler import Scheduler, Slots
from eventpregel.runtime.hooks import Executor, Observer
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.forks import Fork
from eventpregel.runtime.recording.protocol import Position, Recorder
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.state.inputs import Reader
from eventpregel.runtime.state.options import Durability, Options
from eventpregel.runtime.state.streams import Listener, Streams
from eventpregel.runtime.state.untracked import UntrackedValues

PREVIOUS = "__previous__"


class Phase(enum.Enum):
    OPENING = enum.auto()
    DONE_ALREADY = enum.auto()  # The thread had nothing to do, so the run logs nothing.
    RUNNING = enum.auto()
    FAILING = enum.auto()  # A task has failed, so no other starts or tries again.
    CANCELLED = enum.auto()  # Likewise, and its subgraphs stop too.


class Caller(NamedTuple):
    """What a subgraph's run needs of the code that called it."""

    run: "Run"
    task: Task
    path: str  # of the calling scope
    position: Position
    own_recorder: Recorder  # of the calling attempt
    recorder: Recorder  # where the calling scope's effects go: the same, unless that is hosted
    progress: Callable[[], None]


class Host(NamedTuple):
    """Where a subgraph that keeps no log records its effects: with the task that called it."""

    recorder: Recorder
    path: str


@structs.frozen
class Session:
    """What a root run shares with the subgraphs that it calls."""

    writer: Writer
    durability: Durability = "sync"
    fork: Fork | None = None
    host: Host | None = None
    recorder: Callable[[Site], Recorder] = CallRecorder
    subgraphs: "Callable[[Run, Caller, Any], Flow[Any]] | None" = None  # in place of running them
    is_experiment: bool = False  # a replay, or a run of a fork that is not live


class Run:
    """A step reads dozens of its attributes. A `cached_property` here would slow each of them."""

    session: Session
    writer: Writer
    barrier: Barrier
    codec: Codec
    frame: Frame
    reader: Reader
    streams: Streams
    passes_output = False  # It is a node, whose result no user code will see.

    def __init__(
        self, program: Program, options: Options, scheduler: Scheduler, caller: Caller | None = None
    ) -> None:
        self.program, self.options = program, options
        self.scheduler, self.caller = scheduler, caller
        self.config, self.configurable = options.config, options.configurable
        self.context, self.store, self.cache = options.context, options.store, options.cache
        self.max_concurrency = options.max_concurrency
        self.executor: Executor | None = options.executor
        self.ns = ""
        self.untracked, self.slots = UntrackedValues(), Slots(scheduler.threads)
        self.streams = Streams(caller.run.streams if caller else None)
        self.observer: Observer | None = None
        self.phase = Phase.OPENING
        # For a run with a new input: the channels' versions as the turns before it left them.
        self.earlier_versions: Mapping[str, int] | None = None
        # A future for each wait before a retry, in this run and those around and inside it.
        self._sleepers: set[Future[None]] = caller.run._sleepers if caller else set()

    def attach(self, session: Session, ns: str = "") -> None:
        self.session, self.writer, self.ns = session, session.writer, ns
        program = self.program
        durable = self.writer.durable
        codec = program.codec if durable else program.volatile_codec
        self.codec = codec.caching_in(self.writer.lists)
        self.barrier = program.barrier(self.codec, durable=durable)

    def enter(self, frame: Frame) -> None:
        self.frame = frame
        self.reader = Reader(frame, self.codec, self.untracked.values, self.program.topology.plain)

    @property
    def declaration(self) -> GraphDeclared:
        program = self.program
        return program.declaration if self.writer.durable else program.volatile_declaration

    def declare(self) -> str:
        """Log the graph if this thread has not met it, and return its fingerprint."""
        declared, projection = self.declaration, self.writer.projection
        if declared.graph not in projection.graphs:
            self.writer.append(
                declared if projection.seed else attrs.evolve(declared, seed=new_seed())
            )
        return declared.graph

    @property
    def metadata(self) -> dict[str, Any]:
        """What every node's config says about the run."""
        thread_id = self.configurable.get("thread_id")
        given: dict[str, Any] = self.config.get("metadata", {})
        return given if thread_id is None else {**given, "thread_id": thread_id}

    def checkpoint_id(self) -> str:
        last = self.frame.checkpoint
        return (
            checkpoint_id(self.writer.projection.thread, last.thread, last.offset) if last else ""
        )

    def previous(self) -> Any:
        """What an entrypoint saved the last time."""
        return self.codec.decode(self.frame.values.get(PREVIOUS))

    def stop(self, phase: Phase) -> None:
        self.phase = phase
        for sleeper in list(self._sleepers):
            with suppress(InvalidStateError):  # Another run has woken it.
                sleeper.set_result(None)

    def is_stopping(self) -> bool:
        return self.phase is Phase.FAILING or self.is_cancelled()

    def is_cancelled(self) -> bool:
        caller = self.caller
        return self.phase is Phase.CANCELLED or (caller is not None and caller.run.is_cancelled())

    def sleep(self, seconds: float) -> Flow[bool]:
        """Wait before a retry. False, and at once, if the run is stopping."""
        if (fork := self.session.fork) is not None and not fork.waits_to_retry:
            seconds = 0
        deadline = time.monotonic() + seconds
        while True:
            self._sleepers.add(woken := Future[None]())
            try:
                if seconds > 0 and not self.is_stopping():
                    yield Backoff(seconds, woken)
            finally:
                self._sleepers.discard(woken)
            if self.is_stopping() or not woken.done():
                return not self.is_stopping()
            seconds = deadline - time.monotonic()  # It was a related run that stopped.

    def emit(self, mode: str, make: Callable[[Listener], Any], *, logged: bool = False) -> None:
        """Send each listener of `mode` a chunk of its own. `logged` says that an event holds it."""
        for listener in self.streams.listeners:
            if mode in listener.modes and not (logged and listener.reads_log):
                listener.push(self.ns, mode, make(listener))

    def emit_detail(
        self, mode: str, kind: str, step: int, make: Callable[[Listener], Any], *, logged: bool
    ) -> None:
        """Send a chunk that the mode `debug` also carries."""
        self.emit(mode, make, logged=logged)
        self.emit(
            "debug",
            lambda each: {"step": step, "timestamp": now(), "type": kind, "payload": make(each)},
            logged=logged,
        )

    def hurry(self) -> None:
        """Have the chunks so far delivered now, rather than when a task of the step ends."""
        if (own := self.streams.own) is not None and (own.chunks or own.lines):
            self.scheduler.wake()

    def flush(self) -> Commit | None:
        """Flush what has been appended, as far as the run's durability asks.

        Returns the request with which to wait for that, if the run must.
        """
        if self.writer.durable and self.session.durability == "sync":
            return Commit(self.writer)
        if self.session.durability == "async":
            self.flush_soon()
        return None

    def flush_soon(self) -> None:
        writer = self.writer
        if isinstance(writer, LogWriter) and (ticket := writer.flush()) is not None:
            writer.repository.committer.start(ticket)

    def encode_error(self, error: BaseException) -> Tree:
        return self.writer.scrub(self.codec.encode_error(error))

    def reject(self, rejected: Rejected) -> Exception:
        """Log that writes were refused, which reopens their tasks. Returns the reason."""
        tasks = {task.id: task.node for task in rejected.tasks if task.id in self.frame.tasks}
        error = self.encode_error(rejected.error)
        where = self.ns, self.frame.step + 1
        self.writer.append(
            WritesRejected(*where, list(tasks), list(tasks.values()), rejected.keys, error)
        )
        return rejected.error

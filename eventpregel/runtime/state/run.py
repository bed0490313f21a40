"""A run: one call of one graph in one namespace, and all that its tasks share."""

from collections.abc import Callable
from typing import Any

import attrs

from eventpregel.core.barrier import Barrier, Rejected
from eventpregel.core.events import (
    GraphDeclared,
    VersionsBumped,
    WritesRejected,
)
from eventpregel.core.ids import new_seed
from eventpregel.core.projection import Frame, Task
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.checkpoints import checkpoint_id
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime.drivers.flows import Commit, Flow
from eventpregel.runtime.drivers.scheduler import Scheduler, Slots
from eventpregel.runtime.program import Executor, Program
from eventpregel.runtime.recording.forks import Fork
from eventpregel.runtime.recording.protocol import Recorder
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.inputs import Reader
from eventpregel.runtime.state.options import Durability, Options
from eventpregel.runtime.state.scope import Observer, Scope
from eventpregel.runtime.state.streams import Streams
from eventpregel.runtime.state.untracked import UntrackedValues

PREVIOUS = "__previous__"


@attrs.frozen
class Session:
    """What a root run shares with the subgraphs that it calls."""

    writer: Writer
    durability: Durability = "sync"
    fork: Fork | None = None
    host: Scope | None = None  # of a subgraph that keeps no log: the task that called it
    recorder: "Callable[[Run, Task, int], Recorder]" = CallRecorder
    subgraphs: "Callable[[Run, Scope, Any], Flow[Any]] | None" = None  # in place of running them
    is_experiment: bool = False  # a replay, or a run of a fork that is not live


class Run:
    """A step reads dozens of its attributes. A `cached_property` here would slow each of them."""

    session: Session
    writer: Writer
    barrier: Barrier
    codec: Codec
    frame: Frame
    reader: Reader

    def __init__(
        self, program: Program, options: Options, scheduler: Scheduler, parent: Scope | None = None
    ) -> None:
        self.program, self.options, self.scheduler, self.parent = (
            program,
            options,
            scheduler,
            parent,
        )
        self.config, self.configurable = options.config, options.configurable
        self.context, self.store, self.cache = options.context, options.store, options.cache
        self.max_concurrency = options.max_concurrency
        self.executor: Executor | None = options.executor
        self.ns = ""
        self.untracked, self.slots = UntrackedValues(), Slots(scheduler.threads)
        self.streams = Streams(self)
        self.observer: Observer | None = None
        self.has_begun = self.is_new_turn = self.is_failing = self.was_cancelled = False
        self.is_needless = False  # its thread was done already, so it logs nothing

    def attach(self, session: Session, ns: str = "") -> None:
        self.session, self.writer, self.ns = session, session.writer, ns
        if session.is_experiment:
            from eventpregel.runtime.calls.isolation import (
                isolate_experiments,  # `ssl` is slow to load.
            )

            isolate_experiments()
        program = self.program
        self.barrier = program.barrier if self.writer.durable else program.volatile_barrier
        self.codec = self.barrier.codec

    def enter(self, frame: Frame) -> None:
        self.frame = frame
        self.reader = Reader(frame, self.codec, self.untracked.values, self.writer.copy_plans)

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

    def is_stopping(self) -> bool:
        return self.is_failing or self.is_cancelled()

    def is_cancelled(self) -> bool:
        parent = self.parent
        return self.was_cancelled or (parent is not None and parent.attempt.run.is_cancelled())

    def flush(self) -> Flow[None]:
        """Flush what has been appended, as far as the run's durability asks."""
        if self.writer.durable:
            if self.session.durability == "sync":
                yield Commit(self.writer)
            elif self.session.durability == "async":
                self.flush_soon()

    def flush_soon(self) -> None:
        writer = self.writer
        if isinstance(writer, LogWriter) and (ticket := writer.flush()) is not None:
            writer.repository.committer.start(ticket)

    def bump(self, event: VersionsBumped) -> None:
        """Log a barrier."""
        self.writer.append(event)
        if templates := self.reader.templates:
            if event.source == "loop":
                self.reader.refresh(event.channels)
            else:
                templates.clear()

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

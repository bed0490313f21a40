"""A run: the superstep loop of one graph in one namespace, from its opening to `run_ended`."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from typing import Any

import attrs

from eventpregel.core.barrier import Barrier, Rejected
from eventpregel.core.commands import START
from eventpregel.core.errors import GraphRecursionError, InvalidUpdateError, LogError
from eventpregel.core.events import (
    Ending,
    GraphDeclared,
    InterruptRaised,
    RunEnded,
    Source,
    StepPlanned,
    WritesRejected,
)
from eventpregel.core.ids import new_seed
from eventpregel.core.planner import plan
from eventpregel.core.projection import Frame, Task
from eventpregel.core.trees import Codec
from eventpregel.log.checkpoints import checkpoint_id
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime.crew import Crew, Slots
from eventpregel.runtime.flow import Cancelled, Commit, Flow, current_task, drive
from eventpregel.runtime.journal import Journal, Tap
from eventpregel.runtime.options import Durability, Options
from eventpregel.runtime.outputs import complain
from eventpregel.runtime.overlay import Overlay
from eventpregel.runtime.program import Executor, Program
from eventpregel.runtime.reading import Reader
from eventpregel.runtime.scope import Observer, Scope
from eventpregel.runtime.signals import GraphInterrupt
from eventpregel.runtime.streams import Streams
from eventpregel.runtime.task import run_task

PREVIOUS = "__previous__"


@attrs.frozen
class Session:
    """What a root run shares with the subgraphs that it calls."""

    writer: Writer
    durability: Durability = "sync"
    tap: Tap | None = None
    host: Scope | None = None  # of a subgraph that keeps no log: the task that called it
    journal: "Callable[[Run, Task, int], Journal]" = Journal
    subgraphs: "Callable[[Run, Scope, Any], Flow[Any]] | None" = None  # in place of running them


class Run:
    frame: Frame
    session: Session
    writer: Writer
    barrier: Barrier
    codec: Codec

    def __init__(
        self, program: Program, options: Options, crew: Crew, parent: Scope | None = None
    ) -> None:
        self.program, self.options, self.crew, self.parent = program, options, crew, parent
        self.config, self.configurable = options.config, options.configurable
        self.context, self.store, self.cache = options.context, options.store, options.cache
        self.max_concurrency = options.max_concurrency
        self.executor: Executor | None = options.executor
        self.ns = ""
        self.overlay = Overlay()
        self.streams = Streams(self)
        self.observer: Observer | None = None
        self.has_begun = self.is_new_turn = self._failing = self._cancelled = False

    def attach(self, session: Session, ns: str = "") -> None:
        self.session, self.writer, self.ns = session, session.writer, ns
        program = self.program
        self.barrier = program.barrier if self.writer.durable else program.volatile_barrier
        self.codec = self.barrier.codec

    def declare(self) -> str:
        """Log the graph if this thread has not met it, and return its fingerprint."""
        program, thread = self.program, self.writer.thread
        declared: GraphDeclared
        declared = program.declaration if self.writer.durable else program.volatile_declaration
        if declared.graph not in thread.graphs:
            self.writer.append(declared if thread.seed else attrs.evolve(declared, seed=new_seed()))
        return declared.graph

    @cached_property
    def slots(self) -> Slots:
        return Slots(self.crew.threads)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What every node's config says about the run."""
        thread_id = self.configurable.get("thread_id")
        given: dict[str, Any] = self.config.get("metadata", {})
        return given if thread_id is None else {**given, "thread_id": thread_id}

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.frame, self.codec, self.overlay.values)

    def checkpoint_id(self) -> str:
        last = self.frame.checkpoint
        return checkpoint_id(self.writer.thread.thread, last.thread, last.offset) if last else ""

    def previous(self) -> Any:
        """What an entrypoint saved the last time."""
        return self.codec.decode(self.frame.values.get(PREVIOUS))

    def is_stopping(self) -> bool:
        return self._failing or self.is_cancelled()

    def is_cancelled(self) -> bool:
        parent = self.parent
        return self._cancelled or (parent is not None and parent.attempt.run.is_cancelled())

    def checkpoint(self) -> Flow[None]:
        """Flush what has been appended, as far as the run's durability asks."""
        if self.writer.durable:
            if self.session.durability == "sync":
                yield Commit(self.writer)
            elif self.session.durability == "async":
                self.flush_soon()

    def flush_soon(self) -> None:
        writer = self.writer
        if isinstance(writer, LogWriter) and (ticket := writer.flush()) is not None:
            writer.ledger.committer.start(ticket)

    # The loop

    def execute(self) -> Flow[Ending]:
        """Run supersteps until the graph is done or pauses, and log how the run ended."""
        try:
            status = yield from self._supersteps()
        except GeneratorExit:
            # Collected with its stream. It cannot yield any more, so it ends by blocking.
            if not self.crew.is_async or not self.crew.running:
                with suppress(LogError):
                    drive(self._end_by(Cancelled()))
            raise
        except BaseException as error:
            yield from self._end_by(error)
            raise
        self.writer.append(RunEnded(self.ns, status))
        yield from self._commit_end()
        return status

    def _supersteps(self) -> Flow[Ending]:
        frame, writer, deferred = self.frame, self.writer, self.program.topology.deferred
        has_breakpoints = self.options.before or self.options.after
        while True:
            planned = plan(frame, deferred, writer.thread.seed)
            if has_breakpoints and not frame.cleared and (stop := self._breakpoint(planned)):
                writer.append(stop)
                return "paused"
            if frame.step >= frame.last_step:
                raise self._out_of_steps()
            if planned is not None:
                writer.append(planned)
            elif not frame.tasks:
                self._warn_of_waiting_joins()
                return "done"
            if (yield from self._step()):
                return "paused"
            if self.parent is not None:
                if frame.escape() is not None:
                    return "done"
                self.parent.attempt.progress()
            self.close_step()

    def _breakpoint(self, planned: StepPlanned | None) -> InterruptRaised | None:
        options, frame = self.options, self.frame
        if nodes := _among(frame.ran, options.after):
            return InterruptRaised(self.ns, frame.step, breakpoint="after", nodes=nodes)
        if planned and (nodes := _among([t["node"] for t in planned.tasks], options.before)):
            return InterruptRaised(self.ns, frame.step + 1, breakpoint="before", nodes=nodes)
        return None

    def _step(self) -> Flow[bool]:
        """Run the open step's unfinished tasks. True if any of them has paused."""
        if self.parent is not None and self.is_cancelled():
            raise Cancelled
        tasks = [task for task in self.frame.tasks.values() if task.writes is None]
        if not tasks:
            return False
        streams, lone = self.streams, len(tasks) == 1
        if not lone:
            tasks.sort(key=_is_pull)  # Sends start first. Writes still merge as planned.
        if streams.listeners:
            streams.tasks_started(tasks)
        if lone and tasks[0].node == START and not self.program.nodes[START].routers:
            # No user code runs, so this step can share the next one's commit.
            return self._has_paused([drive(run_task(self, tasks[0]))])
        if self.writer.durable:
            yield from self.checkpoint()
        if streams.own is not None:
            yield from streams.deliver()
        if lone and self._runs_inline:
            outcome = copy_context().run(drive, run_task(self, tasks[0]))
            return (outcome is not None or tasks[0].writes is None) and self._has_paused([outcome])
        outcomes = yield from self._side_by_side(tasks)
        return self._has_paused([outcomes.get(task.id) for task in tasks])

    @cached_property
    def _runs_inline(self) -> bool:
        """Not under the caller's event loop, which a node would take for one that it can use."""
        is_watched = self.streams.is_live or self.options.step_timeout
        return not (self.crew.is_async or is_watched or current_task())

    def _has_paused(self, outcomes: Sequence[BaseException | None]) -> bool:
        """Raises the first failure in task order, so that which one is raised is not a race."""
        for outcome in outcomes:
            if outcome is not None and not isinstance(outcome, GraphInterrupt):
                raise outcome
        if any(outcomes):
            return True
        self._check_all_finished()
        return False

    def _check_all_finished(self) -> None:
        for task in self.frame.tasks.values():
            if task.writes is None:
                if self.is_cancelled():
                    raise Cancelled
                raise RuntimeError(
                    f"Node {task.node!r} raised CancelledError although its run was not"
                    " cancelled. Catch the cancellation of what it awaits, inside the node."
                )

    def _side_by_side(self, tasks: Sequence[Task]) -> Flow[dict[str, BaseException | None]]:
        crew, timeout = self.crew, self.options.step_timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        width = self.max_concurrency or (len(tasks) if crew.is_async else crew.threads)
        queued, outcomes = list(reversed(tasks)), {}
        while crew.running or queued:
            while queued and len(crew.running) < width:
                task = queued.pop()
                crew.start(run_task(self, task), task.id, blocks=self._blocks(task))
            yield crew.pause(None if deadline is None else max(deadline - time.monotonic(), 0))
            for task_id, outcome in crew.ended():
                outcomes[task_id] = outcome
                if outcome is not None and not isinstance(outcome, GraphInterrupt):
                    self._failing, queued = True, []
                    crew.cancel()
            if crew.running or queued:  # The last to finish shares the barrier's commit.
                if deadline is not None and time.monotonic() >= deadline:
                    raise self._out_of_time()
                yield from self.checkpoint()
                yield from self.streams.deliver()
                if self.parent is not None and self.is_cancelled():
                    raise Cancelled
        return outcomes

    def _blocks(self, task: Task) -> bool:
        needs_loop = self.executor is not None or (self.observer and self.observer.awaits)
        return not needs_loop and self.program.nodes[task.node].blocks

    def close_step(self, source: Source = "loop") -> None:
        try:
            untracked: Collection[str] = ()
            if self.overlay.pending:
                untracked = self.overlay.merge(self.program.topology, self.frame.finished())
            event = self.barrier.close_step(self.frame, source, untracked)
        except Rejected as rejected:
            raise self.reject(rejected) from rejected.error.__cause__
        self.writer.append(event)
        if self.reader.templates:
            self.reader.refresh(event.channels)
        if self.streams.listeners:
            self.streams.barrier([*event.channels, *untracked])

    def reject(self, rejected: Rejected) -> Exception:
        """Log that writes were refused, which reopens their tasks. Returns the reason."""
        tasks = {task.id: task.node for task in rejected.tasks if task.id in self.frame.tasks}
        error = self.codec.encode_error(rejected.error)
        where = self.ns, self.frame.step + 1
        self.writer.append(
            WritesRejected(*where, list(tasks), list(tasks.values()), rejected.keys, error)
        )
        return rejected.error

    # Endings

    def _end_by(self, error: BaseException) -> Flow[None]:
        failed = isinstance(error, Exception)
        self._failing = True
        self._cancelled = not failed or bool(self.crew.running)
        try:
            yield from self._wait_for_crew()
        finally:
            ended = self._log_ending(error, failed)
        if ended:
            yield from self._commit_end()

    def _wait_for_crew(self) -> Flow[None]:
        """A blocking node cannot be stopped, so its result is kept. A second Ctrl-C gives up."""
        crew = self.crew
        while crew.cancel():
            try:
                yield crew.pause(0.05)  # Ctrl-C may have cut short the call that would wake it.
            except BaseException as again:
                if not is_cancellation(again):
                    raise
                crew.cancel(again=True)
        crew.drain()

    def _log_ending(self, error: BaseException, failed: bool) -> bool:
        writer = self.writer
        try:
            if isinstance(error, KeyboardInterrupt) and isinstance(writer, LogWriter):
                if self.parent is not None:
                    return False  # The root run first finds out what reached the log.
                writer.resync()
            stored = self.codec.encode_error(error) if failed else None
            writer.append(RunEnded(self.ns, "failed" if failed else "cancelled", stored))
        except LogError:
            return False  # The log itself has failed, and `error` is the one to report.
        return True

    def _commit_end(self) -> Flow[None]:
        if self.parent is not None and self.session.durability != "sync":
            return
        try:
            yield Commit(self.writer)
        except BaseException as error:
            if is_cancellation(error):
                Commit(self.writer).block()  # The lock must outlast the write.
            raise

    def _out_of_steps(self) -> GraphRecursionError:
        go_on = " The thread can go on: invoke it with None." if self.writer.durable else ""
        return GraphRecursionError(
            f"The run reached its limit of {self.options.limit} steps. If the graph needs more,"
            f" pass a higher one in the config: {{'recursion_limit': 100}}.{go_on}"
        )

    def _out_of_time(self) -> TimeoutError:
        nodes = sorted({task.node for task in self.frame.tasks.values() if task.writes is None})
        return TimeoutError(
            f"Step {self.frame.step + 1} took over {self.options.step_timeout} s, waiting for"
            f" {nodes}. Raise the graph's step_timeout."
        )

    def _warn_of_waiting_joins(self) -> None:
        for key, arrived in self.frame.saved.items():
            if key.startswith("join:") and key in self.program.topology.channels:
                _, sources, target = key.split(":")
                missing = [name for name in sources.split("|") if name not in arrived]
                problem = f"The run ended while {target!r} still waited for {missing}."
                cure = "Use separate edges, or defer=True, if those do not always run."
                complain(self.program, f"{problem} {cure}", InvalidUpdateError)


def is_cancellation(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


def _among(nodes: Sequence[str], chosen: Collection[str]) -> list[str]:
    wanted = (node for node in nodes if node in chosen or "*" in chosen)
    return [node for node in dict.fromkeys(wanted) if node and node != START]


def _is_pull(task: Task) -> bool:
    return not task.sent

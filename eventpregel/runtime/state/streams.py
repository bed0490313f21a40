"""Streams: what a run tells those who listen, in each mode."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias, get_args

import attrs

from eventpregel.core.commands import START, Interrupt
from eventpregel.core.errors import did_you_mean
from eventpregel.core.events import EMPTY, Body
from eventpregel.core.projection import Projection, Task
from eventpregel.core.values.trees import Tree
from eventpregel.log.chain import now
from eventpregel.log.event import view
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.drivers.flows import Commit, Deliver, Flow
from eventpregel.runtime.program import InputSpec
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import trigger_names
from eventpregel.runtime.state.inputs import shape
from eventpregel.runtime.views.messages import stream_written
from eventpregel.runtime.views.snapshots import SnapshotBuilder, task_result

if TYPE_CHECKING:
    from eventpregel.runtime.state.run import Run

StreamMode: TypeAlias = Literal[
    "values", "updates", "custom", "messages", "tasks", "checkpoints", "debug", "events"
]

INTERRUPT: Final = "__interrupt__"
_LIVE_MODES: Final = frozenset({"custom", "messages", "events"})


@attrs.define(eq=False)
class Listener:
    """The consumer of one `stream` call."""

    modes: Collection[str] = attrs.field()
    labelled: bool = False  # chunks come with their mode
    subgraphs: bool = False
    version: str = "v1"
    keys: InputSpec | None = None
    chunks: deque[Any] = attrs.Factory(deque)
    seen_messages: set[str] = attrs.Factory(set)
    owner: "Run | None" = None
    away: bool = False  # it holds a chunk, and the run's loop stands still

    @modes.validator
    def _check_modes(self, _: object, modes: Collection[str]) -> None:
        for mode in modes:
            if mode not in get_args(StreamMode):
                hint = did_you_mean(mode, get_args(StreamMode))
                raise ValueError(f"There is no stream mode {mode!r}. {hint}")

    def push(self, ns: str, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()) -> None:
        path = tuple(ns.split("|")) if ns else ()
        chunk: Any
        if self.version == "v2":
            chunk = {"type": mode, "ns": path, "data": data}
            if mode == "values":
                chunk["interrupts"] = tuple(interrupts)
        else:
            if interrupts:
                data = {**(data if isinstance(data, dict) else {}), INTERRUPT: tuple(interrupts)}
            chunk = (mode, data) if self.labelled else (data,)
            chunk = (path, *chunk) if self.subgraphs else chunk if self.labelled else data
        self.chunks.append(chunk)
        if self.owner is not None and self.owner.streams.is_live:
            self.owner.scheduler.wake()


class Streams:
    def __init__(self, run: "Run") -> None:
        self.run = run
        self.own: Listener | None = None
        self.listeners: list[Listener] = []
        self.modes: set[str] = set()
        self.is_live = False  # chunks are due while a task runs, so it cannot run inline
        if run.parent is not None:
            for listener in run.parent.attempt.run.streams.listeners:
                if listener.subgraphs:
                    self._add(listener)

    def _add(self, listener: Listener) -> None:
        self.listeners.append(listener)
        self.modes.update(listener.modes)

    def listen(self, listener: Listener) -> None:
        self.own, listener.owner = listener, self.run
        self.is_live = listener.subgraphs or not _LIVE_MODES.isdisjoint(listener.modes)
        self._add(listener)

    def watch(self) -> None:
        """Follow the writer's events, if they are wanted."""
        if self.own is not None and "events" in self.own.modes:
            self.run.writer.watchers.append(self._on_event)

    def unwatch(self) -> None:
        with self.run.writer.lock:
            if self._on_event in self.run.writer.watchers:
                self.run.writer.watchers.remove(self._on_event)

    def _on_event(self, body: Body, after: Projection) -> None:
        ns, mine = getattr(body, "ns", ""), self.run.ns
        if self.own is not None and (not mine or ns == mine or ns.startswith(f"{mine}|")):
            self.own.push(ns, "events", view(body, after, self.run.codec))

    def deliver(self, *, ended: bool = False) -> Flow[None]:
        """Hand over the chunks so far, once the events behind them are committed."""
        own, run = self.own, self.run
        if own is None or not own.chunks:
            return
        chunks = [own.chunks.popleft() for _ in range(len(own.chunks))]
        if not ended and (run.session.durability == "sync" or "events" in own.modes):
            yield Commit(run.writer)
        own.away = True
        try:
            yield Deliver(chunks)
        finally:
            own.away = False

    def emit(self, mode: str, make: Callable[[Listener], Any]) -> None:
        """Send each listener of `mode` a chunk of its own."""
        for listener in self.listeners:
            if mode in listener.modes:
                listener.push(self.run.ns, mode, make(listener))

    def _reads(self, listener: Listener) -> InputSpec:
        return listener.keys if listener is self.own and listener.keys else self.run.program.shown

    def _detail(self, mode: str, kind: str, step: int, make: Callable[[], Any]) -> None:
        """A chunk that `debug` also carries."""
        self.emit(mode, lambda _: make())
        self.emit(
            "debug",
            lambda _: {"step": step, "timestamp": now(), "type": kind, "payload": make()},
        )

    # What happens in a run

    def barrier(self, changed: Collection[str] | None) -> None:
        """A barrier has changed these keys; or (None) a run goes on from an earlier one."""
        run = self.run
        if changed is None:
            self._checkpoint()
        for listener in self.listeners:
            keys = self._reads(listener).keys
            held = (key for key in changed or () if key in run.frame.values or key in run.untracked)
            if "values" in listener.modes and (changed is None or any(k in keys for k in held)):
                self._values(listener)
        if changed is not None:
            self._checkpoint()

    def _values(
        self,
        listener: Listener,
        changed: Mapping[str, Tree] = EMPTY,
        interrupts: Sequence[Interrupt] = (),
    ) -> None:
        run, reads = self.run, self._reads(listener)
        state = run.reader.read(reads, changed)
        if state or interrupts:
            data = shape(reads, state)
            if listener.version == "v2" and reads.build is not None:
                data = typed(reads, state)
            listener.push(run.ns, "values", data, interrupts)

    def _checkpoint(self) -> None:
        run = self.run
        if run.writer.durable and not self.modes.isdisjoint(("checkpoints", "debug")):
            self._detail("checkpoints", "checkpoint", run.frame.step, self._checkpoint_payload)

    def _checkpoint_payload(self) -> dict[str, Any]:
        run, projection = self.run, self.run.writer.projection
        with run.writer.lock:
            viewer = SnapshotBuilder(projection.thread, run.program, run.codec)
            snapshot = viewer.latest(projection, run.frame, preview=False)
        tasks = [
            {"id": t.id, "name": t.name, "interrupts": _plain(t.interrupts), "state": t.state}
            for t in snapshot.tasks
        ]
        fields = {key: getattr(snapshot, key) for key in ("config", "parent_config", "values")}
        return fields | {"metadata": snapshot.metadata, "next": [*snapshot.next], "tasks": tasks}

    def resumed(self) -> None:
        """A run goes on: show where it stands, and the tasks that need not run again."""
        if self.listeners:
            self.barrier(None)
            for task in self.run.frame.finished():
                self._update(task, cached=True)

    def tasks_started(self, tasks: Sequence[Task]) -> None:
        if self.modes.isdisjoint(("tasks", "debug")):
            return
        for task in tasks:
            if task.node != START:
                self._task_started(Attempt(self.run, task))

    def _task_started(self, attempt: Attempt) -> None:
        def payload() -> dict[str, Any]:
            task = attempt.task
            about = {"id": task.id, "name": task.node}
            return about | {"input": attempt.input(), "triggers": trigger_names(task)}

        self._detail("tasks", "task", attempt.step, payload)

    def task_ended(self, attempt: Attempt, outcome: BaseException | None) -> None:
        run, task = self.run, attempt.task
        if task.node == START:
            return
        if task.writes is not None and not task.to_parent:
            if "messages" in self.modes:
                stream_written(attempt)
            self._update(task, cached=attempt.was_cached)

        def payload() -> dict[str, Any]:
            with run.writer.lock:
                asked = listed(run.writer.projection, run.frame, run.codec, task)
            return {
                "id": task.id,
                "name": task.node,
                "error": None if isinstance(outcome, GraphInterrupt) else outcome,
                "result": task_result(task, run.program.shown, run.codec),
                "interrupts": list(_plain(asked)),
            }

        at_breakpoint = isinstance(outcome, GraphInterrupt) and not outcome.args[0]
        if not (at_breakpoint or task.to_parent):
            self._detail("tasks", "task_result", attempt.step, payload)
        if run.session.durability != "exit" and any(each.away for each in self.listeners):
            run.flush_soon()

    def _update(self, task: Task, *, cached: bool) -> None:
        if task.node == START:
            return
        name = f"__error_handler__{task.node}" if task.handling else task.node
        extra = {"__metadata__": {"cached": True}} if cached else {}

        def update(listener: Listener) -> dict[str, Any]:
            reads = self._reads(listener)
            result = task_result(task, reads, self.run.codec)
            return {name: result if result or reads.bare else None, **extra}

        self.emit("updates", update)

    def paused(self, changed: Mapping[str, Tree]) -> None:
        """The run waits, at a breakpoint or for answers. `changed` previews its finished tasks."""
        run = self.run
        if not self.listeners:
            return
        with run.writer.lock:
            projection, tasks = run.writer.projection, run.frame.tasks.values()
            for listener in self.listeners:
                asked = [
                    each for t in tasks if (each := listed(projection, run.frame, run.codec, t))
                ]
                if "updates" in listener.modes:
                    for interrupts in asked or ([()] if listener is self.own else []):
                        listener.push(run.ns, "updates", {INTERRUPT: interrupts})
                if asked and "values" in listener.modes:
                    self._values(listener, changed, listed(projection, run.frame, run.codec))


def typed(reads: InputSpec, state: dict[str, Any]) -> Any:
    """The state as an instance of its schema, or as it is while it does not yet make one."""
    try:
        return shape(reads, state) if reads.build is None else reads.build(state)
    except (TypeError, ValueError):
        return state


def _plain(interrupts: Sequence[Interrupt]) -> tuple[dict[str, Any], ...]:
    return tuple(dataclasses.asdict(each) for each in interrupts)

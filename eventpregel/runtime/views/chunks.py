"""What a run tells its streams' listeners as it goes, in each mode."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from eventpregel.core.commands import START, Interrupt
from eventpregel.core.events import EMPTY, Body
from eventpregel.core.projection import Projection, Task
from eventpregel.core.values.trees import Tree
from eventpregel.log.event import view
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.drivers.flows import Commit, Deliver, Flow
from eventpregel.runtime.program import InputSpec
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.inputs import Reader, shape
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.streams import INTERRUPT, Listener
from eventpregel.runtime.views import payloads
from eventpregel.runtime.views.messages import mark_shown, stream_written
from eventpregel.runtime.views.snapshots import (
    SnapshotBuilder,
)


def watch(run: Run) -> None:
    """Follow the writer's events, if they are wanted."""
    if run.streams.own is not None and "events" in run.streams.own.modes:
        run.streams.watcher = partial(_on_event, run)
        run.writer.watchers.append(run.streams.watcher)


def unwatch(run: Run) -> None:
    with run.writer.lock:
        if run.streams.watcher in run.writer.watchers:
            run.writer.watchers.remove(run.streams.watcher)


def _on_event(run: Run, body: Body, after: Projection) -> None:
    ns, mine = getattr(body, "ns", ""), run.ns
    if run.streams.own is not None and (not mine or ns == mine or ns.startswith(f"{mine}|")):
        run.streams.own.push(ns, "events", view(body, after, run.codec))


def deliver(run: Run, *, ended: bool = False) -> Flow[None]:
    """Hand over the chunks so far, once the events behind them are committed."""
    own = run.streams.own
    if own is None or not (own.chunks or own.lines):
        return
    chunks = [own.chunks.popleft() for _ in range(len(own.chunks))]
    lines = [own.lines.popleft() for _ in range(len(own.lines))]
    if not ended and (run.session.durability == "sync" or "events" in own.modes):
        yield Commit(run.writer)
    for line in lines:
        print(line)
    own.away = True
    try:
        yield Deliver(chunks)
    finally:
        own.away = False


def _reads(run: Run, listener: Listener) -> InputSpec:
    return listener.keys if listener is run.streams.own and listener.keys else run.program.shown


def barrier(run: Run, changed: Collection[str] | None) -> None:
    """A barrier has changed these keys; or (None) a run goes on from an earlier one."""
    if changed is None:
        _checkpoint(run)
    for listener in run.streams.listeners:
        keys = _reads(run, listener).keys
        held = (key for key in changed or () if key in run.frame.values or key in run.untracked)
        if "values" in listener.modes and (changed is None or any(k in keys for k in held)):
            _values(run, listener)
    if changed is not None:
        _checkpoint(run)


def _values(
    run: Run,
    listener: Listener,
    changed: Mapping[str, Tree] = EMPTY,
    interrupts: Sequence[Interrupt] = (),
    reader: Reader | None = None,
) -> None:
    reads = _reads(run, listener)
    state = (reader or run.reader).read(reads, changed)
    if state or interrupts:
        data = shape(reads, state)
        if listener.version == "v2" and reads.build is not None:
            data = typed(reads, state)
        listener.push(run.ns, "values", data, interrupts)


def _checkpoint(run: Run) -> None:
    if run.writer.durable and not run.streams.modes.isdisjoint(("checkpoints", "debug")):
        payload = partial(_checkpoint_payload, run)
        run.emit_detail("checkpoints", "checkpoint", run.frame.step, payload, logged=True)


def _checkpoint_payload(run: Run, listener: Listener) -> dict[str, Any]:
    projection = run.writer.projection
    with run.writer.lock:
        viewer = SnapshotBuilder(projection.thread, run.program, run.codec)
        snapshot = viewer.latest(projection, run.frame, preview=False)
    if listener.version == "v2" and run.program.shown.build is not None:
        snapshot = snapshot._replace(values=typed(run.program.shown, snapshot.values))
    return payloads.checkpoint(snapshot)


def resumed(run: Run) -> None:
    """A run goes on: show where it stands, and the tasks that need not run again."""
    if run.streams.listeners:
        barrier(run, None)
        done = (tree for task in run.frame.finished() for _, tree in task.writes or ())
        mark_shown(run, [*run.frame.values.values(), *done])
        for task in run.frame.finished():
            _update(run, task, cached=True)


def served(run: Run, reader: Reader) -> None:
    """A subgraph that had finished is not run again. A node that streams it sees its last state."""
    if (listener := run.streams.own) is not None and "values" in listener.modes:
        _values(run, listener, reader=reader)


def tasks_started(run: Run, tasks: Sequence[Task]) -> None:
    if run.streams.modes.isdisjoint(("tasks", "debug")):
        return
    for task in tasks:
        if task.node != START:
            _task_started(run, Attempt(run, task))


def _task_started(run: Run, attempt: Attempt) -> None:
    def payload(_: Listener) -> dict[str, Any]:
        return payloads.task_started(attempt.task, attempt.input())

    run.emit_detail("tasks", "task", attempt.step, payload, logged=True)


def task_ended(run: Run, attempt: Attempt, outcome: BaseException | None) -> None:
    task = attempt.task
    if task.node == START:
        return
    if task.writes is not None and not task.to_parent:
        if "messages" in run.streams.modes:
            stream_written(attempt)
        _update(run, task, cached=attempt.was_cached)

    def payload(_: Listener) -> dict[str, Any]:
        with run.writer.lock:
            asked = listed(run.writer.projection, run.frame, run.codec, task)
        error = None if isinstance(outcome, GraphInterrupt) else outcome
        return payloads.task_ended(task, run.program.shown, run.codec, error, asked)

    at_breakpoint = isinstance(outcome, GraphInterrupt) and not outcome.args[0]
    if not (at_breakpoint or task.to_parent):
        run.emit_detail("tasks", "task_result", attempt.step, payload, logged=True)
    if run.session.durability != "exit" and any(each.away for each in run.streams.listeners):
        run.flush_soon()


def _update(run: Run, task: Task, *, cached: bool) -> None:
    if task.node == START:
        return
    run.emit(
        "updates",
        lambda each: payloads.update(task, _reads(run, each), run.codec, cached=cached),
        logged=True,
    )


def paused(run: Run, changed: Mapping[str, Tree]) -> None:
    """The run waits, at a breakpoint or for answers. `changed` previews its finished tasks."""
    if not run.streams.listeners:
        return
    with run.writer.lock:
        projection, tasks = run.writer.projection, run.frame.tasks.values()
        for listener in run.streams.listeners:
            asked = [each for t in tasks if (each := listed(projection, run.frame, run.codec, t))]
            is_changed = any(key in changed for key in _reads(run, listener).keys)
            if is_changed and not asked and "values" in listener.modes:
                _values(run, listener, changed)
            if "updates" in listener.modes and not listener.reads_log:
                for interrupts in asked or ([()] if listener is run.streams.own else []):
                    listener.push(run.ns, "updates", {INTERRUPT: interrupts})
            if asked and "values" in listener.modes:
                _values(run, listener, changed, listed(projection, run.frame, run.codec))


def typed(reads: InputSpec, state: dict[str, Any]) -> Any:
    """The state as an instance of its schema, or as it is while it does not yet make one."""
    try:
        return shape(reads, state) if reads.build is None else reads.build(state)
    except (TypeError, ValueError):
        return state

"""The superstep loop: plan, execute, barrier."""

import time
from collections.abc import Collection, Sequence
from contextvars import copy_context

from eventpregel.core.barrier import Rejected
from eventpregel.core.commands import START
from eventpregel.core.errors import GraphRecursionError, InvalidUpdateError
from eventpregel.core.events import (
    Ending,
    InterruptRaised,
    StepPlanned,
)
from eventpregel.core.joins import is_join, parse_join
from eventpregel.core.planner import plan
from eventpregel.core.projection import Task
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.drivers.flows import Cancelled, Flow, current_task, drive
from eventpregel.runtime.execution.task import run_task
from eventpregel.runtime.state.run import Phase, Run
from eventpregel.runtime.views import chunks


def supersteps(run: Run) -> Flow[Ending]:
    frame, writer, deferred = run.frame, run.writer, run.program.topology.deferred
    has_breakpoints = run.options.before or run.options.after
    inline, should_stop = _runs_inline(run), run.options.should_stop
    while True:
        planned = plan(frame, deferred, writer.projection.id_seed)
        if has_breakpoints and not frame.cleared and (stop := _breakpoint(run, planned)):
            writer.append(stop)
            return "paused"
        if frame.step >= frame.last_step:
            raise _out_of_steps(run)
        if planned is not None:
            if should_stop is not None and should_stop():
                raise Cancelled
            writer.append(planned)
        elif not frame.tasks:
            _warn_of_waiting_joins(run)
            return "done"
        if (yield from _step(run, inline)):
            return "paused"
        if run.caller is not None:
            if frame.escape() is not None:
                return "done"
            run.caller.progress()
        _close_step(run)


def _breakpoint(run: Run, planned: StepPlanned | None) -> InterruptRaised | None:
    options, frame = run.options, run.frame
    if nodes := _among(frame.ran, options.after):
        return InterruptRaised(run.ns, frame.step, breakpoint="after", nodes=nodes)
    if planned and (nodes := _among([t["node"] for t in planned.tasks], options.before)):
        return InterruptRaised(run.ns, frame.step + 1, breakpoint="before", nodes=nodes)
    return None


def _runs_inline(run: Run) -> bool:
    """Not under the caller's event loop, which a node would take for one that it can use."""
    is_watched = run.streams.is_live or run.options.step_timeout
    return not (run.scheduler.is_async or is_watched or current_task())


def _step(run: Run, inline: bool) -> Flow[bool]:
    """Run the open step's unfinished tasks. True if any of them has paused."""
    if run.caller is not None and run.is_cancelled():
        raise Cancelled
    tasks = run.frame.unfinished()
    if not tasks:
        return False
    streams, lone = run.streams, len(tasks) == 1
    if not lone:
        tasks.sort(key=_is_pull)  # Sends start first. Writes still merge as planned.
    if streams.listeners:
        chunks.tasks_started(run, tasks)
    if lone and tasks[0].node == START and not run.program.nodes[START].routers:
        # No user code runs, so this step can share the next one's commit.
        return _has_paused(run, [drive(run_task(run, tasks[0]))])
    if run.writer.durable and (commit := run.flush()):
        commit.block() if inline else (yield commit)  # A yield passes through every flow above.
    if streams.own is not None:
        yield from chunks.deliver(run)
        inline = _runs_inline(run)  # Whoever asks for the next chunk may be under a loop.
    if lone and inline:
        outcome = copy_context().run(drive, run_task(run, tasks[0]))
        return (outcome is not None or tasks[0].writes is None) and _has_paused(run, [outcome])
    outcomes = yield from _side_by_side(run, tasks)
    return _has_paused(run, [outcomes.get(task.id) for task in tasks])


def _has_paused(run: Run, outcomes: Sequence[BaseException | None]) -> bool:
    """Raises the first failure in task order, so that which one is raised is not a race."""
    for outcome in outcomes:
        if outcome is not None and not isinstance(outcome, GraphInterrupt):
            raise outcome
    if any(outcomes):
        return True
    _check_all_finished(run)
    return False


def _check_all_finished(run: Run) -> None:
    if left := run.frame.unfinished():
        if run.is_cancelled():
            raise Cancelled
        raise RuntimeError(
            f"Node {left[0].node!r} raised CancelledError although its run was not"
            " cancelled. Catch the cancellation of what it awaits, inside the node."
        )


def _side_by_side(run: Run, tasks: Sequence[Task]) -> Flow[dict[str, BaseException | None]]:
    scheduler, timeout = run.scheduler, run.options.step_timeout
    deadline = None if timeout is None else time.monotonic() + timeout
    width = run.max_concurrency or (len(tasks) if scheduler.is_async else scheduler.threads)
    queued, outcomes = list(reversed(tasks)), {}
    while scheduler.running or queued:
        while queued and len(scheduler.running) < width:
            task = queued.pop()
            scheduler.start(run_task(run, task), task.id, blocks=_blocks(run, task))
        yield scheduler.pause(None if deadline is None else max(deadline - time.monotonic(), 0))
        for task_id, outcome in scheduler.ended():
            outcomes[task_id] = outcome
            if outcome is not None and not isinstance(outcome, GraphInterrupt):
                run.stop(Phase.FAILING)
                queued = []
                scheduler.cancel(spare_threads=True)
        if scheduler.running or queued:  # The last to finish shares the barrier's commit.
            if deadline is not None and time.monotonic() >= deadline:
                raise _out_of_time(run)
            if commit := run.flush():
                yield commit
            yield from chunks.deliver(run)
            if run.caller is not None and run.is_cancelled():
                raise Cancelled
    return outcomes


def _blocks(run: Run, task: Task) -> bool:
    needs_loop = run.executor is not None or (run.observer and run.observer.awaits)
    return not needs_loop and run.program.nodes[task.node].blocks


def _close_step(run: Run) -> None:
    try:
        untracked: Collection[str] = ()
        if run.untracked.pending:
            untracked = run.untracked.merge(run.program.topology, run.frame.finished())
        event = run.barrier.close_step(run.frame, "loop", untracked)
    except Rejected as rejected:
        raise run.reject(rejected) from rejected.error.__cause__
    run.writer.append(event)
    if run.streams.listeners:
        chunks.barrier(run, [*event.channels, *untracked])


def _out_of_steps(run: Run) -> GraphRecursionError:
    go_on = " The thread can go on: invoke it with None." if run.writer.durable else ""
    return GraphRecursionError(
        f"The run reached its limit of {run.options.limit} steps. If the graph needs more,"
        f" pass a higher one in the config: {{'recursion_limit': 100}}.{go_on}"
    )


def _out_of_time(run: Run) -> TimeoutError:
    nodes = sorted({task.node for task in run.frame.unfinished()})
    return TimeoutError(
        f"Step {run.frame.step + 1} took over {run.options.step_timeout} s, waiting for"
        f" {nodes}. Raise the graph's step_timeout."
    )


def _warn_of_waiting_joins(run: Run) -> None:
    for key, arrived in run.frame.saved.items():
        if is_join(key) and key in run.program.topology.channels:
            sources, target = parse_join(key)
            missing = [name for name in sources if name not in arrived]
            problem = f"The run ended while {target!r} still waited for {missing}."
            cure = "Use separate edges, or defer=True, if those do not always run."
            run.program.warn_or_raise(f"{problem} {cure}", InvalidUpdateError)


def _among(nodes: Sequence[str], chosen: Collection[str]) -> list[str]:
    wanted = (node for node in nodes if node in chosen or "*" in chosen)
    return [node for node in dict.fromkeys(wanted) if node and node != START]


def _is_pull(task: Task) -> bool:
    return not task.sent

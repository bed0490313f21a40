"""`update_state`: writing to a thread from outside, as if a node had."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from eventpregel.core.barrier import Rejected, step_after
from eventpregel.core.commands import END, START, StateUpdate
from eventpregel.core.errors import InvalidUpdateError, did_you_mean
from eventpregel.core.events import EditMode, RunEnded, Source, StateEdited, VersionsBumped
from eventpregel.core.packing import Packer
from eventpregel.core.planner import plan, upcoming
from eventpregel.core.projection import Frame, Projection, Task
from eventpregel.log import checkpoints
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.control_flow import Abort
from eventpregel.runtime.drivers.flows import Commit, Flow
from eventpregel.runtime.execution.lifecycle import (
    holding,
    new_scheduler,
    take_thread,
    then_release,
    when_free,
)
from eventpregel.runtime.execution.node import conclude
from eventpregel.runtime.execution.start import (
    apply_pending_update,
    caller_metadata,
    meet_ancestors,
    prepare_input,
    start,
)
from eventpregel.runtime.execution.task import run_task
from eventpregel.runtime.execution.time_travel import older_checkpoint, rewind
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.scope import CURRENT, Scope
from eventpregel.runtime.state.writes import Output
from eventpregel.runtime.views.snapshots import config_of

COPY = "__copy__"
INPUT = "__input__"


def edit(
    program: Program,
    options: Options,
    supersteps: Sequence[Sequence[StateUpdate]],
    locate: Callable[[Projection, str], Program],
    *,
    is_async: bool,
) -> Flow[dict[str, Any]]:
    """Apply each list of updates as one superstep. All of them are committed, or none."""
    if not supersteps or not all(supersteps):
        raise ValueError("bulk_update_state needs at least one superstep, each with an update.")
    run = Run(program, options, new_scheduler(options, is_async=is_async))
    with holding(run):
        return (yield from then_release(run, _edit(run, supersteps, locate)))


def _edit(
    run: Run,
    supersteps: Sequence[Sequence[StateUpdate]],
    locate: Callable[[Projection, str], Program],
) -> Flow[dict[str, Any]]:
    went_back = yield from when_free(run, partial(_open, run, locate))
    may_have_input = not went_back
    for updates in _unfolded(supersteps):
        name = updates[0].as_node
        if may_have_input and name not in (INPUT, START):  # Those two replace it.
            yield from _take_input(run)
        yield from _superstep(run, updates)
        may_have_input = name == INPUT
    yield Commit(run.writer)
    return config_of(run.options.thread, run.ns, run.frame.checkpoint)


def _unfolded(supersteps: Sequence[Sequence[StateUpdate]]) -> Iterator[list[StateUpdate]]:
    """A copy that has updates as its values is a plain copy, and then a superstep of those."""
    for given in supersteps:
        updates = [StateUpdate(*update) for update in given]
        values, name, _ = updates[0]
        if name != COPY or values is None or len(updates) > 1:
            yield updates
            continue
        if not isinstance(values, list | tuple) or not all(
            isinstance(pair, list | tuple) and len(pair) in (2, 3) for pair in values
        ):
            raise InvalidUpdateError(
                f"An update as {COPY!r} takes None, or a list of (values, as_node) pairs,"
                f" not {values!r:.80}."
            )
        yield [StateUpdate(None, COPY)]
        if values:
            yield [StateUpdate(*pair) for pair in values]


def _open(run: Run, locate: Callable[[Projection, str], Program]) -> bool:
    take_thread(run)
    writer, ns = run.writer, run.options.ns
    assert isinstance(writer, LogWriter)
    head = writer.projection.offset
    if (place := older_checkpoint(run)) is not None:
        paused = next(checkpoints.pauses(writer.repository, ns, place), None)
        tasks = paused.frames[ns].tasks.values() if paused and ns in paused.frames else ()
        # Keep the step's question answerable, unless that would keep work which ignores the edit.
        if paused and tasks and all(t.writes is None and not t.children for t in tasks):
            rewind(writer, place.thread, paused.offset, "cut", caller_metadata(run))
        else:
            rewind(writer, place.thread, place.offset, "redo", caller_metadata(run))
    meet_ancestors(run, head)  # A router of an experiment must not reach the real store.
    run.program = locate(writer.projection, ns)
    run.attach(run.session, ns)
    run.enter(writer.projection.frames[ns])
    apply_pending_update(run, inherited=True)
    return place is not None


def _take_input(run: Run) -> Flow[None]:
    """A thread cut just after an input applies it first, so that the edit comes on top."""
    frame = run.frame
    if any(due.node == START for due in frame.agenda):
        _plan_for(run, ())
    for task in list(frame.tasks.values()):
        if task.node == START and task.writes is None and task.error is None:
            yield from run_task(run, task)


def _superstep(run: Run, updates: Sequence[StateUpdate]) -> Flow[None]:
    frame, writer = run.frame, run.writer
    _check(run, updates)
    graph = run.declare()
    if updates[0].as_node == INPUT:  # It is logged as a run that paused before its first step.
        start(run, *prepare_input(run, updates[0].values))
        writer.append(RunEnded(run.ns, "paused"))
        return
    if updates[0].as_node == COPY:
        writer.append(VersionsBumped(run.ns, step_after(frame, "fork"), source="fork"))
        return
    _apply_finished(run)
    if any(update.task_id for update in updates):
        _plan_for(run, updates)
    mode, names = _decide(run, updates)
    logged = []
    for update, name in zip(updates, names, strict=True):
        output = yield from edit_output(
            run, update.values, name, routed=bool(name) and mode != "keep"
        )
        task = {"task": update.task_id} if update.task_id else {}
        logged.append((name, output, task))
    writer.append(StateEdited(run.ns, graph, mode, _packed(run, logged), caller_metadata(run)))
    apply_pending_update(run)


def _packed(run: Run, logged: Sequence[tuple[str, Output, Any]]) -> list[dict[str, Any]]:
    packer, updates = Packer(run.writer.projection.recent), []
    for name, output, task in logged:
        writes, routes = packer.writes(output.writes, run.frame), packer.routes(output.routes)
        updates.append({"node": name, "writes": writes, "routes": routes, **task})
    return updates


def _check(run: Run, updates: Sequence[StateUpdate]) -> None:
    nodes = run.program.nodes
    for values, name, _ in updates:
        if name in (END, COPY) and (values is not None or len(updates) > 1):
            raise InvalidUpdateError(f"An update as {name!r} stands alone, with None as values.")
        if name == INPUT and (values is None or len(updates) > 1 or run.ns):
            raise InvalidUpdateError(
                f"An update as {INPUT!r} stands alone, with an input of the outermost graph as"
                " its values."
            )
        if name is None and len(updates) > 1:
            raise InvalidUpdateError("Several updates in one superstep each need an as_node.")
        if name not in (None, END, COPY, INPUT) and name not in nodes:
            raise InvalidUpdateError(f"There is no node {name!r}. {did_you_mean(name, nodes)}")


def _apply_finished(run: Run) -> None:
    """The edit goes on top of the finished tasks' writes, as `get_state` showed them."""
    while finished := run.frame.finished():
        source: Source = "loop" if len(finished) == len(run.frame.tasks) else "partial"
        try:
            run.writer.append(run.barrier.close_step(run.frame, source))
        except Rejected as rejected:
            error = run.reject(rejected)
            if not rejected.tasks:
                raise error from None


def _plan_for(run: Run, updates: Sequence[StateUpdate]) -> None:
    frame, writer = run.frame, run.writer
    if (
        planned := plan(frame, run.program.topology.deferred, writer.projection.id_seed)
    ) is not None:
        writer.append(planned)
    for update in updates:
        if update.task_id and update.task_id not in frame.tasks:
            raise InvalidUpdateError(
                f"No task {update.task_id!r} is pending. These are: {list(frame.tasks)}."
            )


def _decide(run: Run, updates: Sequence[StateUpdate]) -> tuple[EditMode, list[str]]:
    """How the edit treats the pending work, and as which nodes it writes ("" for none)."""
    frame = run.frame
    tasks = upcoming(frame, run.program.topology.deferred, run.writer.projection.id_seed)
    names = [u.as_node or (frame.tasks[u.task_id].node if u.task_id else "") for u in updates]
    if names == [END]:
        return "clear", [""]
    if names == [""]:
        return _infer(run, frame, tasks)
    if any(task.node in names for task in tasks):
        return "stand_in", names
    behind = {*frame.ran, *(due.source for task in tasks for due in task.triggers)}
    return ("keep" if frame.halfway and behind.issuperset(names) else "reroute"), names


def _infer(run: Run, frame: Frame, tasks: Sequence[Task]) -> tuple[EditMode, list[str]]:
    """Write as the node that wrote last, so that its routers see the edit."""
    nodes, ran = run.program.nodes, frame.ran
    if any(task.node == START for task in tasks):
        return "stand_in", [START]
    if len(nodes) == 1 and not frame.tasks:  # a Pregel or an entrypoint, which have no START
        return ("stand_in" if tasks else "reroute"), list(nodes)
    if frame.checkpoint is None:
        return ("reroute", [START]) if START in nodes else ("keep", [""])
    if len(ran) == 1 and ran[0] in nodes and not frame.halfway:
        return "reroute", [ran[0]]
    commanded = any(due.via == "command" for due in frame.agenda)
    if len(set(ran)) > 1 and frame.checkpoint.source == "loop" and not (frame.tasks or commanded):
        raise InvalidUpdateError(
            f"The last step ran {sorted(set(ran))}, so it is unclear whose edges the update should"
            " follow. Name one with as_node."
        )
    return "keep", [""]


def edit_output(run: Run, values: Any, name: str, *, routed: bool) -> Flow[Output]:
    """What node `name` would have logged, had it returned `values`."""
    projection, program = run.writer.projection, run.program
    task = Task(f"update/{projection.edits}/{name}", name)
    if not routed:
        output = Output(program, run.codec, name, projection.id_seed, task.id)
        output.take(program.nodes.get(name), values)
        return output
    attempt = Attempt(run, task, is_task=False)
    token = CURRENT.set(Scope.of(attempt))
    try:
        return (yield from conclude(attempt, values))
    except Rejected as rejected:
        raise rejected.error from rejected.error.__cause__
    except Abort as abort:
        raise abort.args[0] from None
    finally:
        attempt.is_over = True
        CURRENT.reset(token)

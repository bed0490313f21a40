"""A graph that is called inside a task. It runs in its caller's thread, under a namespace of its
own, and goes on from wherever an earlier attempt's call had got."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from eventpregel.core.commands import Command
from eventpregel.core.errors import (
    InvalidUpdateError,
    UnstorableValueError,
)
from eventpregel.core.events import EMPTY
from eventpregel.core.ids import long_id
from eventpregel.core.projection import Frame, Projection, SubgraphRecord
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree
from eventpregel.log.writer import Writer
from eventpregel.runtime.control_flow import Abort, GraphBubbleUp
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.execution.ending import Result, result_of, run_to_end
from eventpregel.runtime.execution.start import (
    nothing_to_continue,
    prepare_input,
    resume_nested,
    start,
)
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.subgraph_matcher import SubgraphCall
from eventpregel.runtime.state.inputs import Reader
from eventpregel.runtime.state.run import Caller, Host, Run, Session
from eventpregel.runtime.state.writes import Output
from eventpregel.runtime.views import chunks
from eventpregel.runtime.views.messages import mark_shown


@contextmanager
def _calling(run: Run, caller: Caller) -> Iterator[ExitStack]:
    activity = caller.own_recorder.activity
    with activity.running(is_async=run.scheduler.is_async), ExitStack() as cleanup:
        run.attach(caller.run.session)
        cleanup.callback(run.scheduler.close)
        cleanup.callback(chunks.unwatch, run)
        try:
            yield cleanup
        except Exception:
            if activity.aborted is not None:  # The caller must not take that for a failure.
                raise Abort(activity.aborted) from None
            raise


def call_unlogged_subgraph(run: Run, caller: Caller, given: Any) -> Flow[Result]:
    with _calling(run, caller):
        _open_unlogged(run, caller, given)
        return (yield from run_to_end(run))


def call_subgraph(
    run: Run, caller: Caller, given: Any, go_on: Callable[[Run], Flow[Result]] = run_to_end
) -> Flow[Result]:
    recorder = caller.own_recorder
    assert isinstance(recorder, CallRecorder)
    recorder.check_open(recorder.activity.is_over)
    if recorder.writer.durable and run.options.checkpointer is False:
        return (yield from call_unlogged_subgraph(run, caller, given))
    with _calling(run, caller) as cleanup:
        tree, output = child_input(run, given)
        # One that remembers has a state for each position.
        by_position = (
            caller.run.program.nodes[caller.task.node].is_subgraph
            or run.options.checkpointer is True
        )
        new = SubgraphCall(
            run.program,
            run.declaration.graph,
            caller.path,
            tree,
            caller.position.in_order,
            by_position,
            run.options.is_closure,
            recorder.turn_of(caller.path, caller.position.job, "subgraph"),
        )
        call, displaced = recorder.subgraphs.claim(new)
        cleanup.callback((yield from recorder.activity.hold(call)))
        child = recorder.task.children.get(call)
        if child is not None and child.values is not None:
            return finished_call(run, child)
        if (caught := recorder.subgraphs.caught_error(call)) is None:
            try:
                recorder.check_may_call_subgraph(caller.path, call)
                _open_child(run, caller, call, new, output, displaced)
                return (yield from go_on(run))
            except GraphBubbleUp:
                raise
            except Exception as error:
                recorder.activity.blame([call], error)
                raise
    recorder.activity.blame([call], caught)
    raise caught  # As it is, even in an attempt that is pausing: its caller has more to claim.


def finished_call(run: Run, child: SubgraphRecord) -> Result:
    ended = Frame(child.ns, child.graph, dict(child.values or EMPTY))
    mark_shown(run, ended.values.values())
    reader = Reader(ended, run.codec, run.untracked.values)
    chunks.served(run, reader)
    return result_of(run, reader, EMPTY, child.escape)


def child_input(run: Run, given: Any) -> tuple[Tree, Output]:
    if given is None and not run.options.output.bare:
        raise nothing_to_continue(run)
    if isinstance(given, Command) and given.update is None and not given.goto:
        raise InvalidUpdateError(
            "A subgraph is resumed through its parent. Give Command(resume=...) to the outermost"
            " graph, and call the subgraph with its usual input."
        )
    return prepare_input(run, given)


def _open_unlogged(run: Run, caller: Caller, given: Any) -> None:
    what, task = "subgraph", caller.task
    former = task.former or caller.run.frame.former
    if not caller.position.in_order:  # Calls side by side are told apart by graph and input.
        with suppress(UnstorableValueError):
            # Unlike a fingerprint, these outlast most changes to the graph.
            graph = run.program.name, *(former.get(n, n) for n in islice(run.program.nodes, 2))
            what = digest(run.codec.encode([graph, given]))
    path = f"{caller.path}/{what}/{caller.recorder.count(caller.path, what)}"
    writer = Writer(Projection("", seed=long_id(f"{task.id}/{path}")))
    writer.projection.root.former = former
    host = Host(caller.recorder, path)
    outer = caller.run.session
    session = Session(writer, fork=outer.fork, host=host, is_experiment=outer.is_experiment)
    run.attach(session, task.first_ns or caller.run.frame.child_ns(task))
    chunks.watch(run)
    start(run, *child_input(run, given))


def _open_child(
    run: Run, caller: Caller, call: str, new: SubgraphCall, output: Output, displaced: list[str]
) -> None:
    outer, task = caller.run, caller.task
    child, persistent = task.children.get(call), run.options.checkpointer is True
    ns = outer.frame.child_ns(task) + ("" if call == "0" else f"|{call}")
    if persistent:
        ns = _persistent_ns(caller, ns)
    run.ns = ns if child is None else child.ns
    nested = {"caller": (outer.ns, task.id, call, caller.path), "persistent": persistent}
    with run.writer.lock:
        chunks.watch(run)
        if child is None:
            strand, job = caller.position.strand, new.job
            start(run, new.given, output, displaces=displaced, strand=strand, job=job, **nested)
        else:
            run.untracked.values.update(output.untracked)
            resume_nested(run, job=new.job, **nested)


def _persistent_ns(caller: Caller, ns: str) -> str:
    """A subgraph that remembers has the same namespace in every step: one without task ids."""
    ns = "|".join(part.partition(":")[0] for part in ns.split("|"))
    outer: Caller | None = caller
    while outer is not None:
        run, node = outer.run, outer.task.node
        if sum(task.node == node for task in run.frame.tasks.values()) > 1:
            raise InvalidUpdateError(
                f"The subgraph in {ns!r} has checkpointer=True, and so one state, but this step has"
                f" several tasks of {node!r}. Send one at a time, or leave its checkpointer out."
            )
        outer = run.caller
    return ns

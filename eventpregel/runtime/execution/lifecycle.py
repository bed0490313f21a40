"""A call of a graph, as a flow: open the run, execute it, and let go of what it held."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

from eventpregel.core.barrier import Rejected
from eventpregel.core.commands import Command, Interrupt
from eventpregel.core.errors import (
    InvalidUpdateError,
    LogError,
    ThreadBusyError,
    UnstorableValueError,
)
from eventpregel.core.events import EMPTY, Ending
from eventpregel.core.ids import long_id
from eventpregel.core.projection import Frame, Projection, SubgraphRecord
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.control_flow import Abort, GraphBubbleUp, ParentCommand, Paused
from eventpregel.runtime.drivers.flows import Flow, Sleep
from eventpregel.runtime.drivers.scheduler import Scheduler, ThreadScheduler
from eventpregel.runtime.execution.ending import execute
from eventpregel.runtime.execution.start import (
    nothing_to_continue,
    open_root,
    prepare_input,
    resume_nested,
    start,
)
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.subgraph_matcher import ChildCall
from eventpregel.runtime.state.inputs import Reader, ResultReader
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.run import Run, Session
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.streams import Listener
from eventpregel.runtime.state.writes import Output

T = TypeVar("T")


class Result(NamedTuple):
    state: dict[str, Any] | None
    """None if no run has written any output key. A root run's is yet to be given to `finish`."""
    interrupts: Sequence[Interrupt] = ()
    paused: bool = False


def new_scheduler(options: Options, *, is_async: bool) -> Scheduler:
    if not is_async:
        return ThreadScheduler(options.max_concurrency)
    from eventpregel.runtime.drivers.aio import AsyncScheduler

    return AsyncScheduler(options.max_concurrency)


def launch(
    program: Program, options: Options, given: Any, listener: Listener | None, *, is_async: bool
) -> Flow[Result]:
    run = Run(program, options, new_scheduler(options, is_async=is_async), options.parent)
    if listener is not None:
        run.streams.listen(listener)
    if (langchain := bridge.langchain()) is not None:
        run.observer = langchain.observe(run, given)
    try:
        if run.observer is not None and (request := run.observer.open()):
            yield request
        if run.parent is None:
            result = yield from _root(run, given)
        else:
            result = yield from _nested(run, run.parent, given)
    except GeneratorExit:
        raise
    except BaseException as error:
        if run.observer is not None and (request := run.observer.close(None, error)):
            yield request
        if isinstance(error, Exception) and run.has_begun and not isinstance(error, LogError):
            yield from run.streams.deliver(ended=True)
        raise
    if run.observer is not None and (request := run.observer.close(result.state, None)):
        yield request
    # The thread is free by now, so a consumer can answer a question as soon as it sees one.
    yield from run.streams.deliver(ended=True)
    return result


def take_thread(run: Run) -> None:
    """Attach the run to its log, which blocks, or to a thread that has none."""
    options = run.options
    if isinstance(options.checkpointer, EventLog):
        run.writer = LogWriter(repository_of(options.checkpointer), options.thread)
    else:
        run.writer = Writer(Projection(""))
    is_experiment = run.writer.projection.is_experiment
    run.attach(Session(run.writer, options.durability, is_experiment=is_experiment))


@contextmanager
def holding(run: Run) -> Iterator[None]:
    """Whatever happens inside, leave no thread or lock behind."""
    try:
        yield
    finally:
        try:
            _let_go(run)
        except KeyboardInterrupt:
            _let_go(run)
            raise


def _let_go(run: Run) -> None:
    try:
        run.scheduler.close()
    finally:
        if hasattr(run, "writer"):
            run.writer.close()


def _open(run: Run, given: Any) -> None:
    take_thread(run)
    run.streams.watch()
    open_root(run, given)


def _root(run: Run, given: Any) -> Flow[Result]:
    log = run.options.checkpointer
    with holding(run):
        if not isinstance(log, EventLog):
            _open(run, given)
            return (yield from _finish(run))
        streaming, name = repository_of(log).streaming, run.options.thread
        yield from when_free(run, partial(_open, run, given))
        if run.scheduler.is_async and run.streams.own is not None:
            streaming.add(name)
        try:
            return (yield from _finish(run))
        finally:
            streaming.discard(name)


def when_free(run: Run, take: Callable[[], T]) -> Flow[T]:
    """Call `take`, which locks the run's thread, allowing for a stream that is being closed."""
    log = run.options.checkpointer
    # Python closes an async stream some time after the `break` that abandons it.
    closing = isinstance(log, EventLog) and run.options.thread in repository_of(log).streaming
    for _ in range(100 if closing and run.scheduler.is_async else 0):
        with suppress(ThreadBusyError):
            return cast(T, (yield run.scheduler.blocking(take)))
        yield Sleep(0.01)
    return cast(T, (yield run.scheduler.blocking(take)))


def _finish(run: Run) -> Flow[Result]:
    run.has_begun = True
    status: Ending = "done" if run.is_needless else (yield from execute(run))
    frame, changed, interrupts = run.frame, EMPTY, tuple[Interrupt, ...]()
    if status == "paused":
        with suppress(Rejected):
            changed = run.barrier.preview(frame, frame.finished())
        run.streams.paused(changed)
        with run.writer.lock:
            interrupts = listed(run.writer.projection, frame, run.codec)
        if run.parent is not None:
            raise Paused(interrupts)
    reader = run.reader
    if run.parent is None and not _is_traced(run):
        reader = ResultReader(frame, run.codec, run.untracked.values, run.writer.copy_plans)
    result = _result(run, reader, changed, frame.escape())
    written = (key in frame.versions or key in run.untracked for key in run.options.output.keys)
    if interrupts or not run.is_new_turn or run.parent is not None or any(written):
        return Result(result.state, interrupts, status == "paused")
    return Result(None, paused=status == "paused")


def _result(
    run: Run, reader: Reader, changed: Mapping[str, Tree], escape: Sequence[Any] | None
) -> Result:
    if escape is not None:
        raise ParentCommand(run.untracked.command(escape, run.codec))
    if run.streams.own is not None and not _is_traced(run):
        return Result(None)  # Nobody will look at it.
    return Result(reader.read(run.options.output, changed))


def _is_traced(run: Run) -> bool:
    return run.observer is not None and run.observer.reads_output


def _nested(run: Run, parent: Scope, given: Any) -> Flow[Result]:
    """Run a subgraph inside its caller's thread, going on from wherever an earlier call got."""
    call = parent.attempt.run.session.subgraphs or call_subgraph
    return (yield from call(run, parent, given))


@contextmanager
def _calling(run: Run, parent: Scope) -> Iterator[ExitStack]:
    activity = parent.attempt.recorder.activity
    with activity.running(is_async=run.scheduler.is_async), ExitStack() as cleanup:
        run.attach(parent.attempt.run.session)
        cleanup.callback(run.scheduler.close)
        cleanup.callback(run.streams.unwatch)
        try:
            yield cleanup
        except Exception:
            if activity.aborted is not None:  # The caller must not take that for a failure.
                raise Abort(activity.aborted) from None
            raise


def call_unlogged_subgraph(run: Run, parent: Scope, given: Any) -> Flow[Result]:
    with _calling(run, parent):
        _open_unlogged(run, parent, given)
        return (yield from _finish(run))


def call_subgraph(run: Run, parent: Scope, given: Any) -> Flow[Result]:
    recorder = parent.attempt.recorder
    assert isinstance(recorder, CallRecorder)
    recorder.check_open(recorder.activity.is_over)
    if recorder.writer.durable and run.options.checkpointer is False:
        return (yield from call_unlogged_subgraph(run, parent, given))
    with _calling(run, parent) as cleanup:
        tree, output = child_input(run, given)
        # One that remembers has a state for each position.
        by_position = parent.attempt.node.is_subgraph or run.options.checkpointer is True
        new = ChildCall(
            run, parent.path, tree, parent.is_in_order(), by_position, run.options.is_closure
        )
        call, displaced = recorder.subgraphs.claim(new)
        cleanup.callback((yield from recorder.activity.hold(call)))
        child = recorder.task.children.get(call)
        if child is not None and child.values is not None:
            return finished_call(run, child)
        try:
            if (caught := recorder.subgraphs.caught_error(call)) is not None:
                raise caught
            recorder.check_may_call_subgraph(parent.path, call)
            _open_child(run, parent, call, tree, output, displaced)
            return (yield from _finish(run))
        except GraphBubbleUp:
            raise
        except Exception as error:
            recorder.activity.blame([call], error)
            raise


def finished_call(run: Run, child: SubgraphRecord) -> Result:
    ended = Frame(child.ns, child.graph, dict(child.values or EMPTY))
    return _result(run, Reader(ended, run.codec, run.untracked.values), EMPTY, child.escape)


def child_input(run: Run, given: Any) -> tuple[Tree, Output]:
    if given is None and not run.options.output.bare:
        raise nothing_to_continue(run)
    if isinstance(given, Command) and given.update is None and not given.goto:
        raise InvalidUpdateError(
            "A subgraph is resumed through its parent. Give Command(resume=...) to the outermost"
            " graph, and call the subgraph with its usual input."
        )
    return prepare_input(run, given)


def _open_unlogged(run: Run, parent: Scope, given: Any) -> None:
    attempt, what = parent.attempt, "subgraph"
    if not parent.is_in_order():  # Calls side by side are told apart by graph and input.
        with suppress(UnstorableValueError):
            # Unlike a fingerprint, these outlast most changes to the graph.
            graph = run.program.name, *islice(run.program.nodes, 2)
            what = digest(run.codec.encode([graph, given]))
    path = f"{parent.path}/{what}/{parent.recorder.count(parent.path, what)}"
    writer = Writer(Projection("", seed=long_id(f"{attempt.task.id}/{path}")))
    host = Scope(attempt, parent.recorder, path)
    outer = attempt.run.session
    session = Session(writer, fork=outer.fork, host=host, is_experiment=outer.is_experiment)
    run.attach(session, attempt.run.frame.child_ns(attempt.task))
    run.streams.watch()
    start(run, *child_input(run, given))


def _open_child(
    run: Run, parent: Scope, call: str, tree: Tree, output: Output, displaced: list[str]
) -> None:
    outer, task = parent.attempt.run, parent.attempt.task
    child, persistent = task.children.get(call), run.options.checkpointer is True
    ns = outer.frame.child_ns(task) + ("" if call == "0" else f"|{call}")
    if persistent:
        ns = _persistent_ns(parent, ns)
    run.ns = ns if child is None else child.ns
    nested = {"caller": (outer.ns, task.id, call, parent.path), "persistent": persistent}
    with run.writer.lock:
        run.streams.watch()
        if child is None:
            start(run, tree, output, displaces=displaced, strand=parent.position().strand, **nested)
        else:
            run.untracked.values.update(output.untracked)
            resume_nested(run, **nested)


def _persistent_ns(parent: Scope, ns: str) -> str:
    """A subgraph that remembers has the same namespace in every step: one without task ids."""
    ns = "|".join(part.partition(":")[0] for part in ns.split("|"))
    scope: Scope | None = parent
    while scope is not None:
        run, node = scope.attempt.run, scope.attempt.node.name
        if sum(task.node == node for task in run.frame.tasks.values()) > 1:
            raise InvalidUpdateError(
                f"The subgraph in {ns!r} has checkpointer=True, and so one state, but this step has"
                f" several tasks of {node!r}. Send one at a time, or leave its checkpointer out."
            )
        scope = run.parent
    return ns

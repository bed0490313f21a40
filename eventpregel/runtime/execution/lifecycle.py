"""Where every run begins and ends.

`launch` takes the thread's lock, logs the input (`start`), runs the steps (`supersteps`), logs how
they ended (`ending`), and lets go of the lock.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

from eventpregel.core.commands import START
from eventpregel.core.errors import LogError
from eventpregel.core.projection import Projection
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.threads import follow_threads
from eventpregel.runtime.drivers.flows import Cancelled, Flow, Join
from eventpregel.runtime.drivers.scheduler import Scheduler, ThreadScheduler
from eventpregel.runtime.execution.ending import Result, run_to_end
from eventpregel.runtime.execution.start import open_root
from eventpregel.runtime.execution.subgraph import call_subgraph
from eventpregel.runtime.foreign import native
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.passing import as_values, is_passed
from eventpregel.runtime.state.run import Caller, Phase, Run, Session
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.streams import Listener
from eventpregel.runtime.views import chunks

T = TypeVar("T")


def new_scheduler(options: Options, *, is_async: bool) -> Scheduler:
    follow_threads()
    if not is_async:
        return ThreadScheduler(options.max_concurrency)
    from eventpregel.runtime.drivers.aio import AsyncScheduler

    return AsyncScheduler(options.max_concurrency)


def launch(
    program: Program,
    options: Options,
    given: Any,
    listener: Listener | None,
    parent: Scope | Caller | None = None,
    *,
    is_async: bool,
) -> Flow[Result]:
    """One call of a graph. With a `parent`, it is a subgraph of that task."""
    given = native(given)
    caller = parent.as_caller() if isinstance(parent, Scope) else parent
    run = Run(program, options, new_scheduler(options, is_async=is_async), caller)
    if listener is not None:
        run.streams.listen(listener, run.scheduler.wake, has_tasks=program.is_entrypoint)
    if (langchain := bridge.langchain()) is not None:
        run.observer = langchain.observe(run, given)
    if caller is not None and is_passed(given):
        has_keys = START in program.nodes and not program.shown.bare  # as a `StateGraph` has
        run.passes_output = has_keys and not (run.observer and run.observer.reads_output)
        given = given if run.passes_output else as_values(given)
    try:
        if run.observer is not None and (request := run.observer.open()):
            yield request
        if caller is None:
            result = yield from _root(run, given)
        else:
            result = yield from (caller.run.session.subgraphs or call_subgraph)(run, caller, given)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from _finish(run, None, error)
        raise
    yield from _finish(run, result.state, None)
    return result


def _finish(run: Run, output: Any, error: BaseException | None) -> Flow[None]:
    """Deliver the last chunks, and only then tell the observer, which drops any that follow."""
    is_orderly = isinstance(error, Exception | None) and not isinstance(error, LogError)
    closed = None
    if error is None or (is_orderly and run.phase is not Phase.OPENING):
        try:
            # The thread is free by now, so a consumer can answer a question as soon as it sees one.
            yield from chunks.deliver(run, ended=True)
        except Cancelled as cancelled:
            closed = cancelled
    if run.observer is not None and (request := run.observer.close(output, error)):
        yield request
    if closed is not None:
        raise closed


def take_thread(run: Run) -> None:
    """Attach the run to its log, which blocks, or to a thread that has none."""
    options = run.options
    if isinstance(options.checkpointer, EventLog):
        run.writer = LogWriter(repository_of(options.checkpointer), options.thread)
    else:
        run.writer = Writer(Projection(""))
    is_experiment = run.writer.projection.is_experiment
    run.attach(Session(run.writer, options.durability, is_experiment=is_experiment))
    if is_experiment:
        isolate_experiments()


def isolate_experiments() -> None:
    from eventpregel.runtime.calls import isolation  # It imports `ssl`, which is slow to load.

    isolation.install()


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


def then_release(run: Run, flow: Flow[T]) -> Flow[T]:
    """Within `holding`, which would wait for a server on the event loop: let go off the loop."""
    log = run.options.checkpointer
    is_remote = isinstance(log, EventLog) and repository_of(log).database.is_remote
    if is_remote and run.scheduler.is_async:
        return run.scheduler.followed_by(flow, partial(_let_go, run))
    return flow


def _open(run: Run, given: Any) -> None:
    take_thread(run)
    chunks.watch(run)
    open_root(run, given)


def _root(run: Run, given: Any) -> Flow[Result]:
    log = run.options.checkpointer
    with ExitStack() as released, holding(run):
        if not isinstance(log, EventLog):
            _open(run, given)
            return (yield from run_to_end(run))
        return (yield from then_release(run, _logged_root(run, given, log, released)))


def _logged_root(run: Run, given: Any, log: EventLog, released: ExitStack) -> Flow[Result]:
    yield from when_free(run, partial(_open, run, given))
    if run.scheduler.is_async and run.streams.own is not None:
        streaming, name = repository_of(log).streaming, run.options.thread
        streaming[name] = ended = Future[None]()
        released.callback(ended.set_result, None)
        released.callback(streaming.pop, name, None)
    return (yield from run_to_end(run))


def when_free(run: Run, take: Callable[[], T]) -> Flow[T]:
    """Call `take`, which locks the run's thread, allowing for a stream that is being closed."""
    log = run.options.checkpointer
    streaming = repository_of(log).streaming if isinstance(log, EventLog) else {}
    # Python closes an async stream some time after the `break` that abandons it.
    if run.scheduler.is_async and streaming and (ended := streaming.get(run.options.thread)):
        yield Join(ended, timeout=1)
    return cast(T, (yield run.scheduler.blocking(take, brief=True)))

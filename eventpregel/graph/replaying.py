"""The front of `CompiledGraph.replay`: open the recording and check the arguments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import attrs

from eventpregel.core.commands import START
from eventpregel.core.errors import LogError, did_you_mean
from eventpregel.graph.arguments import as_names, refuse
from eventpregel.graph.calls import Recording, ReplayArguments
from eventpregel.graph.subgraphs import family
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.files import is_export
from eventpregel.log.records import thread_name
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.writer import Watcher
from eventpregel.replay.replayer import Replayer
from eventpregel.replay.report import ReplayReport
from eventpregel.replay.tolerance import Tolerance
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.execution.lifecycle import new_scheduler
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.options import Options


@contextmanager
def open_recording(recording: Recording) -> Iterator[tuple[EventLog, list[str] | None]]:
    """The log, and for an export the thread that it is of."""
    if isinstance(recording, EventLog):
        yield recording, None
    elif is_export(recording):
        with EventLog() as log:
            yield log, log.load(recording)[-1:]
    else:
        with EventLog(recording, readonly=True) as log:
            yield log, None


def only_thread(log: EventLog, exported: list[str] | None, thread: object) -> str:
    """The thread that was named, or else the recording's only one."""
    names = [thread_name(thread)] if thread is not None else exported or log.threads()
    if not names:
        raise LogError("The log has no threads, so there is nothing to replay or show.")
    if len(names) > 1:
        raise LogError(f"The log has {len(names)} threads. Say which, after the log.")
    return repository_of(log).locate(names[0]).thread


def replay(
    program: Program,
    options: Options,
    recording: Recording,
    thread: object,
    given: ReplayArguments,
    *,
    is_async: bool,
    watch: Watcher | None = None,
    minds_settings: bool = False,
) -> Flow[ReplayReport]:
    refuse("replay", given, ReplayArguments.__annotations__)
    stub = frozenset(as_names(given.get("stub")))
    tolerance = Tolerance.of(given.get("ignore"), given.get("mask"))
    replayer = Replayer(stub, attrs.evolve(tolerance, minds_settings=minds_settings), watch)
    options = attrs.evolve(options, checkpointer=None)
    scheduler = new_scheduler(options, is_async=is_async)

    def find() -> tuple[ThreadRepository, str]:
        log, exported = opened.enter_context(open_recording(recording))
        repository, name = repository_of(log), only_thread(log, exported, thread)
        if stub:
            _check_stubs(stub, program, repository, name)
        return repository, name

    def flow() -> Flow[ReplayReport]:
        repository, name = yield scheduler.blocking(find, brief=True)
        return (yield from replayer.replay(program, options, repository, name, is_async=is_async))

    with ExitStack() as opened:
        return (yield from scheduler.followed_by(flow(), opened.close))


def _check_stubs(
    stub: frozenset[str], program: Program, repository: ThreadRepository, thread: str
) -> None:
    declared = repository.latest(thread).projection.graphs.values()
    nodes = {node for each in declared for node in each.outline["nodes"]}
    nodes.update(node for each in family(program) for node in each.nodes)
    for name in sorted(stub - nodes):
        raise ValueError(
            f"There is no node {name!r} to stub. {did_you_mean(name, nodes - {START})}"
        )

"""The front of `CompiledGraph.replay`: open the recording and check the arguments."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from eventpregel.core.errors import LogError, did_you_mean
from eventpregel.graph.arguments import refuse
from eventpregel.graph.calls import Recording, ReplayArguments
from eventpregel.log.eventlog import EventLog, is_export, ledger_of
from eventpregel.log.records import thread_name
from eventpregel.replay.replayer import Replayer
from eventpregel.replay.report import ReplayReport
from eventpregel.runtime.flow import Flow
from eventpregel.runtime.options import Options

if TYPE_CHECKING:
    from eventpregel.graph.compiled import CompiledGraph


@contextmanager
def _opened(recording: Recording) -> Iterator[tuple[EventLog, list[str] | None]]:
    """The log, and for an export the thread that it is of."""
    if isinstance(recording, EventLog):
        yield recording, None
    elif is_export(recording):
        with EventLog() as log:
            yield log, log.load(recording)[-1:]
    else:
        with EventLog(recording, readonly=True) as log:
            yield log, None


def _names(given: Collection[str] | None) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given or ())


def replay(
    graph: "CompiledGraph",
    options: Options,
    recording: Recording,
    thread: object,
    given: ReplayArguments,
    *,
    is_async: bool,
) -> Flow[ReplayReport]:
    known = ReplayArguments.__annotations__
    refuse("replay", {key: value for key, value in given.items() if key not in known}, known)
    stub, program = _names(given.get("stub")), graph._program
    with _opened(recording) as (log, exported):
        names = [thread_name(thread)] if thread is not None else exported or log.threads()
        if len(names) != 1:
            raise LogError(f"The log has {len(names)} threads. Say which: replay(log, thread).")
        ledger = ledger_of(log)
        ledger.locate(names[0])
        declared = ledger.latest(names[0]).thread.graphs.values() if stub else ()
        nodes = {*program.nodes, *(node for each in declared for node in each.outline["nodes"])}
        nodes.update(n for _, g in graph.get_subgraphs(recurse=True) for n in g._program.nodes)
        for name in sorted(stub - nodes):
            raise ValueError(f"There is no node {name!r} to stub. {did_you_mean(name, nodes)}")
        replayer = Replayer(stub, _names(given.get("ignore")))
        options = attrs.evolve(options, parent=None, checkpointer=None)
        return (yield from replayer.replay(program, options, ledger, names[0], is_async=is_async))

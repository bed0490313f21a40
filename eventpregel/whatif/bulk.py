"""`what_if`: a whole log's threads, tried under new code."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Final, TypedDict, Unpack, get_args

import attrs

from eventpregel.core.commands import MISSING
from eventpregel.core.errors import EncryptionKeyError, LogError, did_you_mean
from eventpregel.core.ids import new_seed
from eventpregel.graph.arguments import as_names, refuse
from eventpregel.graph.calls import Recording
from eventpregel.graph.replaying import open_recording
from eventpregel.graph.subgraphs import family, needs_loop
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.files import is_among, is_export
from eventpregel.log.records import thread_names
from eventpregel.recordings.suite import compiled
from eventpregel.whatif import parcels, pools
from eventpregel.whatif.report import Outcome, ThreadOutcome, WhatIfReport
from eventpregel.whatif.rerun import Settings
from eventpregel.whatif.worker import Done

MAX_LIVE_CALLS: Final = 1000


class ChangeArguments(TypedDict, total=False):
    """What to do where today's code does something that a recording does not hold."""

    fake: Mapping[str, Any]
    """By effect: the result of its changed calls, or a function of their arguments, by name."""
    answer: Any
    """The answer to new questions, or a function of the question."""
    max_live_calls: int
    """How many changed read-only calls may be made, over all threads. Default: 1,000."""


class WhatIfArguments(ChangeArguments, total=False):
    compare: str | Collection[str]
    """The keys that count. By default all do, and so do a thread's ending and its calls."""
    into: Recording | None
    """A log to keep the branches in, whose live results a later what-if reuses."""
    jobs: int
    """How many processes to use."""
    executor: pools.Cluster | None
    """A `RayExecutor`, to spread the threads over its cluster."""
    use_async: bool
    """Run the graph as `ainvoke` does, even if none of its nodes needs that."""
    stub: Collection[str]
    allow_hosts: Collection[str]
    context: Any
    config: Mapping[str, Any] | None


def what_if(
    graph: Any,
    log: Recording,
    threads: Iterable[object] | None = None,
    *,
    each: Callable[[ThreadOutcome], object] | None = None,
    **options: Unpack[WhatIfArguments],
) -> WhatIfReport:
    """Run new code over recorded threads, as experiments, and report what would have changed.

    Each thread is fed its recorded inputs, edits and answers. Unchanged calls are served, and
    changed read-only ones are made. Any other stops its thread, unless `fake` stands in for it.

    Args:
        graph: A builder or a compiled graph, ours or LangGraph's, or a function that returns one.
        log: An `EventLog`, the path or URL of one, or an export. It is never written to.
        threads: By default, all.
        each: Is handed each thread's outcome. The report then keeps only the totals, so that memory
            does not grow with the number of threads.
    """
    report = WhatIfReport()
    with open_recording(log) as (opened, exported):
        chosen = exported if threads is None else threads
        with closing(try_threads(graph, opened, chosen, options)) as results:
            for outcome, _ in results:
                report.count(outcome)
                (each or report.threads.append)(outcome)
    return report


def settings_for(graph: Any, options: Mapping[str, Any]) -> tuple[Settings, int]:
    """Checks the arguments, and gives the limit on live calls too. Others are for the replay."""
    given = dict(options)
    is_factory = callable(graph) and not hasattr(graph, "nodes")
    app = compiled(graph() if is_factory else graph)
    most, fake = given.pop("max_live_calls", MAX_LIVE_CALLS), given.pop("fake", None) or {}
    if type(most) is not int or most < 0:
        raise ValueError(f"max_live_calls must be a whole number from 0 up, not {most!r}.")
    if not isinstance(fake, Mapping) or not all(isinstance(name, str) for name in fake):
        raise TypeError(f"fake takes the names of effects, as in {{'pay': 'ok'}}, not {fake!r}.")
    keys, compare = app._program.shown.keys, as_names(given.pop("compare", None))
    for key in compare:
        if key not in keys:
            raise ValueError(f"There is no key {key!r} to compare. {did_you_mean(key, keys)}")
    is_async = given.pop("use_async", False) or needs_loop(app._program)
    answer, stub = given.pop("answer", MISSING), as_names(given.get("stub"))
    make = graph if is_factory else None
    nodes = {node for program in family(app._program) for node in program.nodes}
    return Settings(app, compare, fake, answer, stub, given, is_async, nodes, (), make), most


def try_threads(
    graph: Any,
    log: EventLog,
    threads: Iterable[object] | None,
    options: Mapping[str, Any],
    keep: Collection[Outcome] = (),
) -> Generator[Done, None, None]:
    """Each thread's outcome as it comes, with its branch if the outcome is one to `keep`."""
    refuse("what_if", options, WhatIfArguments.__annotations__)
    given = dict(options)
    target, cluster = given.pop("into", None), given.pop("executor", None)
    jobs = given.pop("jobs", 1)
    if type(jobs) is not int or jobs < 1:
        raise ValueError(f"jobs must be a whole number from 1 up, not {jobs!r}.")
    if cluster is not None and (jobs > 1 or not hasattr(cluster, "pool")):
        raise ValueError(f"Give either jobs or a RayExecutor, not {jobs} jobs and {cluster!r}.")
    settings, most = settings_for(graph, given)
    settings = attrs.evolve(settings, keep=keep if target is None else get_args(Outcome))
    names = _names(log, threads)
    with ExitStack() as stack:
        into = None if target is None else stack.enter_context(_opened_beside(log, target))
        cases = parcels.cases(log, names, into)
        if cluster is not None:
            results = pools.spread(cluster.pool(settings, most), cases)
        elif jobs > 1:
            results = pools.spread(pools.processes(settings, most, jobs), cases)
        else:
            results = pools.here(settings, most, cases)
        for done in stack.enter_context(closing(results)):
            if into is not None and done.export:
                parcels.add(into, done.export)
            yield done


def _names(log: EventLog, threads: Iterable[object] | None) -> Iterable[str]:
    repository = repository_of(log)
    if threads is None:
        if next(repository.database.threads(), None) is None:
            raise LogError(f"{repository.database.name} has no threads to try the graph on.")
        return repository.database.threads()
    return [repository.locate(name).thread for name in thread_names(threads)]


@contextmanager
def _opened_beside(log: EventLog, into: Recording) -> Iterator[EventLog]:
    """The log for the branches. It is another one, and no less encrypted."""
    source = database_of(log)
    with ExitStack() as stack:
        if not isinstance(into, EventLog):
            if is_export(into):
                raise LogError(
                    f"{into} is an export. Keep the branches in a log, such as whatif.db."
                )
            if is_among(into, source.files):
                raise _is_the_source(source.name)
            key = source.keys.services if source.keys else None
            into = stack.enter_context(EventLog(into, fsync=False, key=key))
        target = database_of(into)
        # Two URLs may name one database. Only then does a lock in one show in the other.
        with ExitStack() as held:
            held.callback(target.lock(probe := f"whatif-{new_seed()}").release)
            if source.is_locked(probe):
                raise _is_the_source(source.name)
        if source.keys and not target.keys:
            raise EncryptionKeyError(
                f"{source.name} is encrypted, and {target.name} is not. Keep the branches in a new"
                " log, which then gets the same key."
            )
        yield into


def _is_the_source(name: str) -> LogError:
    return LogError(
        f"A what-if never writes to {name}, which it reads. Keep the branches elsewhere."
    )

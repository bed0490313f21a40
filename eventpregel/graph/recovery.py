"""Finishing the runs whose process died."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import attrs

from eventpregel.core.errors import EventPregelError, GraphChangedError, ThreadBusyError
from eventpregel.core.events import GraphDeclared, GraphMigrated, RunStarted
from eventpregel.core.projection import Projection
from eventpregel.core.renaming import Renames
from eventpregel.graph.calls import as_recorded
from eventpregel.graph.subgraphs import drive_as_needed
from eventpregel.log.admin.deletions import fork_points
from eventpregel.log.derived import maybe_unended
from eventpregel.log.records import ends_root_run
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.sql import heads
from eventpregel.runtime.drivers.scheduler import DEFAULT_THREADS
from eventpregel.runtime.execution.changes import has_grown_from
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.options import Options


@attrs.frozen
class Recovery:
    """What became of a thread that `recover` took up. `skipped` ones were not its to finish."""

    thread: str
    status: Literal["done", "paused", "failed", "skipped"]
    error: Exception | None = None


def recover(
    program: Program, options: Options, repository: ThreadRepository, *, experiments: bool
) -> list[Recovery]:
    if named := options.configurable.keys() & {"thread_id", "checkpoint_id", "checkpoint_ns"}:
        raise ValueError(
            f"recover takes up every crashed thread, so its config cannot have a {min(named)}."
            " To finish one thread, call invoke(None, config)."
        )

    def finish(name: str) -> Recovery | None:
        projection = repository.latest(name).projection
        if projection.root.status != "running" or (projection.is_experiment and not experiments):
            return None
        start = last_start(repository, projection)
        fork = _fork_from_end(repository, projection, forked)
        if reason := reason_to_skip(program, projection, start, fork):
            return Recovery(name, "skipped", reason)
        metadata = {**start.metadata, "recovered": True}
        config = as_recorded(program, metadata, start.limit, options.config, {"thread_id": name})
        as_it_ran = attrs.evolve(
            options, config=config, before=start.before, after=start.after, only_at=projection.hash
        )
        result = drive_as_needed(program, partial(launch, program, as_it_ran, None, None))
        return Recovery(name, "paused" if result.paused else "done")

    def try_to_finish(name: str) -> Recovery | None:
        try:
            return finish(name)
        except ThreadBusyError:
            return None  # Another process got there first.
        except Exception as error:  # Even one that cannot be read must not hold up the others.
            return Recovery(name, "failed", error)

    # Listed first, so that a log which goes out of reach raises before any run is taken up.
    names = list(unended(repository))
    forked = fork_points(repository.database) if names else {}
    with ThreadPoolExecutor(DEFAULT_THREADS, "eventpregel-recover") as pool:
        return [outcome for outcome in pool.map(try_to_finish, names) if outcome is not None]


def unended(repository: ThreadRepository) -> Iterator[str]:
    """The threads that no process holds, and whose last event is not the end of a run."""
    database = repository.database
    names = maybe_unended(database)
    for head in heads(database) if names is None else filter(None, map(database.head, names)):
        if not ends_root_run(head) and not database.is_locked(head.thread):
            yield head.thread


def last_start(repository: ThreadRepository, projection: Projection) -> RunStarted:
    """With its graph and its breakpoints as any migration since has left them."""
    read, thread = repository.database.read, projection.thread
    offset, start = next(
        (row.offset, body)
        for row in read(thread, 0, projection.offset, kind=RunStarted.kind, reverse=True)
        if isinstance(body := repository.body(row), RunStarted) and not body.ns
    )
    for row in read(thread, offset, projection.offset, kind=GraphMigrated.kind):
        migration = repository.body(row)
        assert isinstance(migration, GraphMigrated)
        for entry in (entry for entry in migration.frames if not entry["ns"]):
            before, after = ([*map(Renames(entry).node, n)] for n in (start.before, start.after))
            start = attrs.evolve(start, graph=entry["graph"], before=before, after=after)
    return start


def _fork_from_end(
    repository: ThreadRepository, projection: Projection, forked: Mapping[str, str]
) -> str | None:
    """A fork that went on from the thread's last event, migrations aside."""
    for row in repository.database.read(projection.thread, 0, projection.offset, reverse=True):
        if row.hash in forked or row.kind not in (GraphMigrated.kind, GraphDeclared.kind):
            return forked.get(row.hash)
    return None


def reason_to_skip(
    program: Program, projection: Projection, start: RunStarted, fork: str | None
) -> Exception | None:
    left = f"Thread {projection.thread!r} was left."
    if fork is not None:  # as is the ancestry that comes with an imported fork
        return EventPregelError(
            f"{left} Fork {fork!r} went on from its last event, and may have"
            " acted. To finish it all the same, invoke it with None."
        )
    if start.what_if:
        return EventPregelError(f"{left} It was a what-if. Resume it yourself, with a WhatIf.")
    theirs = projection.graphs[start.graph].outline
    if start.graph == program.declaration.graph or has_grown_from(program.outline, theirs):
        return None
    return GraphChangedError(
        f"{left} It was run by another graph, named {theirs['name']!r}. Recover it with that graph,"
        " or invoke it with None. A graph that is compiled with a name also takes up the runs of"
        " its versions with fewer nodes or keys."
    )

"""Finishing the runs whose process died."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import attrs

from eventpregel.core.errors import EventPregelError, GraphChangedError, ThreadBusyError
from eventpregel.core.events import RunStarted
from eventpregel.core.projection import Projection
from eventpregel.log.admin.deletions import fork_points
from eventpregel.log.records import ends_root_run
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.sql import heads
from eventpregel.runtime.drivers.scheduler import DEFAULT_THREADS
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.program import UNNAMED, Program
from eventpregel.runtime.state.options import Options, merge_configs


@attrs.frozen
class Recovery:
    """What became of a thread that `recover` took up. `skipped` ones were not its to finish."""

    thread: str
    status: Literal["done", "paused", "failed", "skipped"]
    error: Exception | None = None


def recover(
    program: Program,
    options: Options,
    repository: ThreadRepository,
    drive: Callable[[Any], Result],
    *,
    experiments: bool,
) -> list[Recovery]:
    forked = fork_points(repository.database)

    def finish(name: str) -> Recovery | None:
        projection = repository.latest(name).projection
        if projection.root.status != "running" or (projection.is_experiment and not experiments):
            return None
        start = last_start(repository, projection)
        if reason := reason_to_skip(program, projection, start, forked):
            return Recovery(name, "skipped", reason)
        result = drive(
            partial(launch, program, as_it_ran(program, options, projection, start), None, None)
        )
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
    with ThreadPoolExecutor(DEFAULT_THREADS, "eventpregel-recover") as pool:
        return [outcome for outcome in pool.map(try_to_finish, names) if outcome is not None]


def unended(repository: ThreadRepository) -> Iterator[str]:
    """The threads that no process holds, and whose last event is not the end of a run."""
    database = repository.database
    for head in heads(database):
        if not ends_root_run(head) and not database.is_locked(head.thread):
            yield head.thread


def last_start(repository: ThreadRepository, projection: Projection) -> RunStarted:
    rows = repository.database.read(
        projection.thread, 0, projection.offset, kind=RunStarted.kind, reverse=True
    )
    return next(b for b in map(repository.body, rows) if isinstance(b, RunStarted) and not b.ns)


def reason_to_skip(
    program: Program, projection: Projection, start: RunStarted, forked: Mapping[str, str]
) -> Exception | None:
    left = f"Thread {projection.thread!r} was left."
    if projection.hash in forked:  # as is the ancestry that comes with an imported fork
        return EventPregelError(
            f"{left} Fork {forked[projection.hash]!r} went on from its last event, and may have"
            " acted. To finish it all the same, invoke it with None."
        )
    if start.what_if:
        return EventPregelError(f"{left} It was a what-if. Resume it yourself, with a WhatIf.")
    theirs = projection.graphs[start.graph].outline
    if start.graph == program.declaration.graph or _has_grown_from(program.outline, theirs):
        return None
    return GraphChangedError(
        f"{left} It was run by another graph, named {theirs['name']!r}. Recover it with that graph,"
        " or invoke it with None. A graph that is compiled with a name also takes up the runs of"
        " its versions with fewer nodes or keys."
    )


def _has_grown_from(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """A log may hold threads of several graphs, so only a name can vouch for a changed one."""
    return UNNAMED != theirs["name"] == ours["name"] and all(
        set(theirs[part]) <= set(ours[part]) for part in ("keys", "nodes")
    )


def as_it_ran(
    program: Program, options: Options, projection: Projection, start: RunStarted
) -> Options:
    """The options of the dead run, with whatever the caller supplies on top."""
    decode = program.reading_codec.decode
    metadata: dict[str, Any] = {key: decode(tree) for key, tree in start.metadata.items()}
    config = merge_configs(
        {"recursion_limit": start.limit, "metadata": metadata | {"recovered": True}},
        options.config,
        {"configurable": {"thread_id": projection.thread}},
    )
    return attrs.evolve(
        options, config=config, before=start.before, after=start.after, only_at=projection.hash
    )

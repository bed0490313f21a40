"""Finishing the runs whose process died."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import attrs

from eventpregel.core.errors import GraphChangedError, ThreadBusyError
from eventpregel.core.events import RunEnded, RunStarted
from eventpregel.core.projection import Projection
from eventpregel.log.ledger import Ledger
from eventpregel.log.sql import forks
from eventpregel.runtime.crew import DEFAULT_THREADS
from eventpregel.runtime.launch import Result, launch
from eventpregel.runtime.options import Options, merge_configs
from eventpregel.runtime.program import Program


@attrs.frozen
class Recovery:
    """What became of a thread that `recover` took up. `skipped` ones were not its to finish."""

    thread: str
    status: Literal["done", "paused", "failed", "skipped"]
    error: Exception | None = None


def recover(
    program: Program, options: Options, ledger: Ledger, drive: Callable[[Any], Result]
) -> list[Recovery]:
    forked = {source.hash: fork for fork, source in forks(ledger.database.query)}

    def finish(thread: Projection) -> Recovery | None:
        name, start = thread.thread, last_start(ledger, thread)
        reason = reason_to_skip(program, thread, start)
        if thread.hash in forked:  # as is the ancestry that comes with an imported fork
            reason = (
                f"Fork {forked[thread.hash]!r} went on from its last event, and may have acted."
            )
        if reason:
            return Recovery(
                name, "skipped", GraphChangedError(f"Thread {name!r} was left. {reason}")
            )
        try:
            result = drive(
                partial(launch, program, as_it_ran(program, options, thread, start), None, None)
            )
        except ThreadBusyError:
            return None  # Another process got there first.
        except Exception as error:
            return Recovery(name, "failed", error)
        return Recovery(name, "paused" if result.paused else "done")

    with ThreadPoolExecutor(DEFAULT_THREADS, "eventpregel-recover") as pool:
        return [outcome for outcome in pool.map(finish, orphans(ledger)) if outcome is not None]


def orphans(ledger: Ledger) -> Iterator[Projection]:
    """The threads whose last run has no ending and no process."""
    database = ledger.database
    for name in database.threads():
        head = database.head(name)
        if head is None or (head[2] == RunEnded.kind and '"ns":""' in head[4][:9]):
            continue
        if not database.is_locked(name):
            thread = ledger.latest(name).thread
            if thread.root.status == "running":
                yield thread


def last_start(ledger: Ledger, thread: Projection) -> RunStarted:
    rows = ledger.database.read(thread.thread, 0, thread.offset, kind=RunStarted.kind, reverse=True)
    return next(b for b in map(ledger.body, rows) if isinstance(b, RunStarted) and not b.ns)


def reason_to_skip(program: Program, thread: Projection, start: RunStarted) -> str | None:
    """A log may hold threads of several graphs, and a graph may have changed since the crash."""
    if start.what_if:
        return "It was a what-if. Resume it yourself, with a WhatIf."
    theirs, ours = thread.graphs[start.graph].outline, program.outline
    if theirs["name"] == ours["name"] and all(
        set(theirs[part]) <= set(ours[part]) for part in ("keys", "nodes")
    ):
        return None
    return (
        f"It was run by a graph {theirs['name']!r} whose name, nodes or keys this one lacks."
        " Recover it with that graph, or invoke it with None."
    )


def as_it_ran(program: Program, options: Options, thread: Projection, start: RunStarted) -> Options:
    """The options of the dead run, with whatever the caller supplies on top."""
    decode = program.reading_codec.decode
    metadata: dict[str, Any] = {key: decode(tree) for key, tree in start.metadata.items()}
    config = merge_configs(
        {"recursion_limit": start.limit, "metadata": metadata | {"recovered": True}},
        options.config,
        {"configurable": {"thread_id": thread.thread}},
    )
    return attrs.evolve(
        options, config=config, before=start.before, after=start.after, only_at=thread.hash
    )

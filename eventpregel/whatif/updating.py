"""Accepting an intended change: a recording's branch takes the recording's place.

The new file has the old one's events up to the cut, line for line, under the same thread's name.
From there on the thread is an experiment, as its results were served or pretended. A recording
that still replays is not touched at all.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

import attrs

from eventpregel.core.errors import EventPregelError, LiveCallError, LogError
from eventpregel.core.values.trees import Tree
from eventpregel.graph.calls import ReplayArguments
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.database import Row
from eventpregel.log.eventlog import EventLog, database_of
from eventpregel.log.files import Path, is_export
from eventpregel.whatif import parcels
from eventpregel.whatif.bulk import ChangeArguments, settings_for
from eventpregel.whatif.messages import meaning
from eventpregel.whatif.pools import local_worker
from eventpregel.whatif.report import Calls
from eventpregel.whatif.rerun import Rerun
from eventpregel.whatif.scratch import scratch_log
from eventpregel.whatif.script import Position, Script, Update


class UpdateArguments(ChangeArguments, ReplayArguments, total=False):
    pass


class UpdateError(EventPregelError):
    """A recording could not be brought up to date, and was left as it was."""


@attrs.frozen
class Updated:
    """Whether a recording was written anew, and the calls that this took."""

    has_changed: bool
    calls: Calls = attrs.Factory(Calls)


@attrs.frozen
class _Recording:
    path: Path
    log: EventLog  # a plain copy of it
    thread: str
    rows: list[Row]
    key: Any  # what it was encrypted with, if anything


class Updater:
    """Updates any number of recordings, under one limit on live calls."""

    def __init__(self, graph: Any, options: Mapping[str, Any]) -> None:
        self._worker = local_worker(*settings_for(graph, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._worker.close()

    def update(self, path: Path) -> Updated:
        """Run the recording's own inputs, edits and answers in today's code, if it diverges."""
        old = _read(path)
        if (found := self._worker.divergence(old.log, old.thread)) is None:
            return Updated(False)
        start = Position(found.thread, found.offset)
        script, results = self._worker.read(old.log, old.thread, start)
        log = _up_to_cut(old, script)
        outcome = self._worker.rerun(script, results, found, log, old.thread)
        if outcome.outcome in ("stopped", "failed"):
            raise UpdateError(f"Cannot update {os.fspath(path)}. {outcome.reason}")
        self._replace(old, log)
        return Updated(True, outcome.calls)

    def update_by(self, path: Path, scenario: Callable[[CompiledGraph, Any], Any]) -> Updated:
        """Like `update`, but the moves are a scenario's, which may itself have changed."""
        old = _read(path)
        first = Position(old.rows[0].thread, 0)
        replays = self._worker.divergence(old.log, old.thread) is None
        script, results = self._worker.read(old.log, old.thread, first)
        log = _up_to_cut(old, script)
        results.may_ask = False  # A scenario would not know what to answer.
        branch = Rerun(self._worker.settings, script, results, log, old.thread, self._worker.wait)
        refusal = None
        try:
            outcome = scenario(branch.app, {"configurable": {"thread_id": old.thread}})
            if hasattr(outcome, "__await__"):
                self._worker.wait(outcome)
        except LiveCallError as error:
            refusal = error
        was, now = _moves(script), _moves(self._worker.read(log, old.thread, first)[0])
        # A replay overlooks some calls that a branch may not make, such as a masked one.
        if replays and now == (was[: len(now)] if refusal else was):
            return Updated(False, results.calls)
        if refusal is not None:
            raise UpdateError(f"Cannot update {os.fspath(path)}. {refusal}") from refusal
        self._replace(old, log)
        return Updated(True, results.calls)

    def _replace(self, old: _Recording, log: EventLog) -> None:
        if (found := self._worker.divergence(log, old.thread)) is not None:
            raise UpdateError(
                f"Cannot update {os.fspath(old.path)}: the code does not do the same twice. Take"
                " the time and chance from now(), random() and uuid4(), or ignore or mask the"
                f" value. {found}"
            )
        with EventLog(key=old.key) as final:
            parcels.add(final, parcels.exported(log, old.thread))
            final.export(old.thread, old.path)


def update_recording(graph: Any, path: Path, **options: Unpack[UpdateArguments]) -> bool:
    """Accept what today's code does in place of an exported recording. True if the file changed.

    Unchanged calls are served and changed read-only ones are made, as in `what_if`. Any other
    changed call raises `UpdateError`, unless `fake` stands in for it. Other keywords are those of
    `replay`.
    """
    with Updater(graph, options) as updater:
        return updater.update(path).has_changed


def require_export(path: Path) -> None:
    if not is_export(path) and (os.path.exists(path) or "://" in os.fspath(path)):
        raise LogError(
            "Only an export can be updated, since a log's events never change. Make one with"
            " `eventpregel export`, or try the code on the log with `eventpregel whatif`."
        )


def _read(path: Path) -> _Recording:
    require_export(path)
    with EventLog() as stored:
        thread, database = stored.load(path)[-1], database_of(stored)
        rows, key = parcels.plain_rows(database, thread), database.keys and database.keys.services
        return _Recording(path, scratch_log(rows), thread, rows, key or False)


def _up_to_cut(old: _Recording, script: Script) -> EventLog:
    return scratch_log(old.rows[: [row[:2] for row in old.rows].index(script.cut) + 1])


def _moves(script: Script) -> list[bytes]:
    """What was done to the thread, whatever the code made of it."""
    return [
        meaning(
            [move.kind, move.input, [tree for _, tree in move.answers], *map(_edit, move.updates)]
        )
        for turn in script.turns
        for move in turn.moves
    ]


def _edit(update: Update) -> Tree:
    return [[list(part) for part in (*update.writes, *update.goto)], update.as_node]

"""Replaying many recordings, and summing up what they found."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

import attrs

from eventpregel.audit.text import path
from eventpregel.core.errors import LogError
from eventpregel.core.values.plain import counted, printable
from eventpregel.graph.builder import StateGraph
from eventpregel.graph.calls import Recording, ReplayArguments
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.graph.replaying import open_recording
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.recordings.coverage import Coverage, CoverageCounter
from eventpregel.replay.report import Divergence, ReplayReport
from eventpregel.runtime.bridge import adopted


@attrs.frozen
class SharedCause:
    """One cause: the `names` of the recordings that it breaks, and the first one's `divergence`."""

    divergence: Divergence
    names: list[str]

    def __str__(self) -> str:
        found, names = self.divergence, [printable(name) for name in self.names]
        if len(names) == 1:
            return f"{names[0]}: {found}"
        heading = f"{counted(len(names), 'recording')} diverge{cause_of(found)}."
        return "\n".join([heading, *(f"  {name}" for name in names), f"In the first: {found}"])


def cause_of(found: Divergence) -> str:
    """Words that are the same for all divergences of one cause: " at node 'a': its writes…".

    Recordings hold different data, so one edit to a prompt or a rule gives each another diff. Two
    divergences therefore count as one cause when the same node differs in the same way, in the same
    arguments or keys. The values themselves play no part.
    """
    old, new, keys = found.expected, found.actual, []
    if type(old) is type(new) is dict and found.what not in ("route", "error"):
        keys = sorted(key for key in old | new if old.get(key, ...) != new.get(key, ...))
    where = path(found.ns, found.node)
    words = f" at node {where!r}" if where else ""
    return printable(f"{words}: {found.summary}" + (f" ({', '.join(keys)})" if keys else ""))


@attrs.frozen
class ReplaySummary:
    """True if all the `replayed` threads passed. `coverage` is None unless it was asked for."""

    replayed: int
    causes: list[SharedCause]
    coverage: Coverage | None

    @property
    def ok(self) -> bool:
        """Whether no recording diverged."""
        return not self.causes

    @property
    def verdict(self) -> str:
        """The outcome in one line."""
        diverged = sum(len(cause.names) for cause in self.causes)
        found = f"{diverged:,} diverged" if diverged else "no divergence"
        causes = f", with {counted(len(self.causes), 'cause')}" if diverged > 1 else ""
        return f"Replayed {counted(self.replayed, 'thread')}: {found}{causes}."

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n\n".join(
            str(part) for part in (*self.causes, self.coverage, self.verdict) if part
        )


class Suite:
    """Replays threads one at a time. Of each it keeps only the name, and only if it diverged."""

    def __init__(
        self, graph: CompiledGraph, *, coverage: bool, **options: Unpack[ReplayArguments]
    ) -> None:
        self._graph, self._options = graph, options
        self._counter = CoverageCounter(graph._program) if coverage else None
        self._causes: dict[str, SharedCause] = {}
        self._replayed = 0

    def replay(self, log: EventLog, thread: str, name: str) -> ReplayReport:
        report = self._graph.replay(log, thread, **self._options)
        self._replayed += 1
        if (found := report.divergence) is not None:
            self._causes.setdefault(cause_of(found), SharedCause(found, [])).names.append(name)
        if self._counter is not None:
            self._counter.add(repository_of(log), thread)
        return report

    def summary(self) -> ReplaySummary:
        causes = sorted(self._causes.values(), key=lambda cause: -len(cause.names))
        coverage = None if self._counter is None else self._counter.result()
        return ReplaySummary(self._replayed, causes, coverage)


def replay_all(
    graph: Any,
    recordings: Recording | Iterable[Recording],
    *,
    coverage: bool = False,
    **options: Unpack[ReplayArguments],
) -> ReplaySummary:
    """Replay each export and every thread of each log, and report each cause of divergence once.

    `graph` is a builder or a compiled graph, ours or LangGraph's. With `coverage`, the summary also
    lists the nodes and routes that no recording takes. Other keywords are those of `replay`.
    """
    suite = Suite(compiled(graph), coverage=coverage, **options)
    if isinstance(recordings, EventLog | str | os.PathLike):
        recordings = [recordings]
    for recording in recordings:
        with open_recording(recording) as (log, exported):
            for thread in exported or threads_to_replay(log):
                suite.replay(log, thread, str(recording) if exported else name_in(log, thread))
    if not (summary := suite.summary()).replayed:
        raise LogError("No recording was given, so there is nothing to replay. Check the path.")
    return summary


def compiled(graph: Any) -> CompiledGraph:
    app = graph.compile() if isinstance(graph, StateGraph) else adopted(graph)
    if not isinstance(app, CompiledGraph):
        raise TypeError(f"A replay takes a StateGraph or a compiled graph, not {graph!r}.")
    return app


def threads_to_replay(log: EventLog) -> Iterable[str]:
    database = database_of(log)
    if next(database.threads(), None) is None:
        raise LogError(f"{database.name} has no threads, so there is nothing to replay.")
    return database.threads()


def name_in(log: EventLog, thread: str) -> str:
    return f"{thread} in {database_of(log).name}"

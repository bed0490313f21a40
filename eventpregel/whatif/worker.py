"""Trying today's code on one thread: replay it, run a branch from the first difference, compare."""

from collections.abc import Coroutine, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import attrs

from eventpregel.core.errors import LogError, StoredTypeError
from eventpregel.core.events import Body, RunStarted
from eventpregel.core.projection import IMPORTED, Projection
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.writer import Watcher
from eventpregel.replay.report import Divergence
from eventpregel.runtime.drivers.flows import adrive, drive, off_the_loop
from eventpregel.whatif import parcels
from eventpregel.whatif.calls import Budget, Results
from eventpregel.whatif.parcels import Case
from eventpregel.whatif.report import Flip, ThreadOutcome
from eventpregel.whatif.rerun import CutOff, Rerun, Settings, cut_branch
from eventpregel.whatif.scratch import scratch_log
from eventpregel.whatif.script import Position, Script, escapes_replay
from eventpregel.whatif.verdict import Verdict, first_flip

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Done(NamedTuple):
    outcome: ThreadOutcome
    export: str = ""  # of the branch, if it is wanted


@attrs.define
class _Repeated:
    """What a replay has passed. Most threads are the same, and are then read only this once."""

    results: Results
    graph: CompiledGraph
    is_whole: bool = True  # nothing has escaped the replay
    is_imported: bool = False  # up to its last run

    def see(self, body: Body, after: Projection) -> None:
        self.results.see(body, after, 0)
        self.is_whole &= not escapes_replay(body, after, self.graph)
        if type(body) is RunStarted and not body.ns:
            self.is_imported = IMPORTED in after.graphs[body.graph].outline


class Worker:
    """Its async runs share one event loop, as the clients that they use may require."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
        self.settings, self._budget = settings, budget
        self._runner: asyncio.Runner | None = None

    def close(self) -> None:
        if self._runner is not None:
            off_the_loop(self._runner.close)

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        import asyncio

        self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        return off_the_loop(partial(self._runner.run, coroutine))

    def work(self, cases: Iterable[Case]) -> Iterator[Done]:
        for case in cases:
            try:
                with scratch_log(case.rows) as log:
                    done = self._try(log, case)
            except (LogError, StoredTypeError) as error:
                cause = "the recording cannot be read"
                done = Done(ThreadOutcome(case.thread, "failed", str(error), cause=cause))
            yield done

    def _try(self, log: EventLog, case: Case) -> Done:
        if case.damage:
            raise LogError(case.damage)
        repeated = _Repeated(self._results(log), self.settings.graph)
        found = self.divergence(log, case.thread, repeated.see)
        if repeated.is_imported:
            reason = "Its steps were imported, and hold no calls or edits to feed the new code."
            return Done(ThreadOutcome(case.thread, "stopped", reason, cause="it was imported"))
        if is_same := found is None and repeated.is_whole:
            repeated.results.keep()
            outcome = ThreadOutcome(case.thread, "same", calls=repeated.results.calls)
        else:
            start = Position(found.thread, found.offset) if found else None
            script, results = self.read(log, case.thread, start)
            for name in case.earlier:
                results.add_paid_for(repository_of(log).scan(name))
            outcome = self.rerun(script, results, found, log, case.branch)
        if outcome.outcome not in self.settings.keep:
            return Done(outcome)
        if is_same:
            head = repository_of(log).locate(case.thread)
            cut_branch(log, case.branch, Position(case.thread, head.offset), case.thread)
        return Done(attrs.evolve(outcome, branch=case.branch), parcels.exported(log, case.branch))

    def divergence(
        self, log: EventLog, thread: str, watch: Watcher | None = None
    ) -> Divergence | None:
        """An update has no `watch`, and leaves alone whatever a plain replay accepts."""
        settings, is_async = self.settings, self.settings.is_async
        how = {"is_async": is_async, "watch": watch, "minds_settings": watch is not None}
        flow = settings.graph._replay(log, thread, settings.replay, **how)
        return (self.wait(adrive(flow)) if is_async else drive(flow)).divergence

    def _results(self, log: EventLog) -> Results:
        codec, nodes = self.settings.graph._program.codec, self.settings.nodes
        return Results(repository_of(log), codec, nodes, self._budget, self.settings.fake)

    def read(self, log: EventLog, thread: str, start: Position | None) -> tuple[Script, Results]:
        results, graph, stub = self._results(log), self.settings.graph, self.settings.stub
        return Script(repository_of(log), thread, start, results, graph, stub), results

    def rerun(
        self, script: Script, results: Results, found: Divergence | None, log: EventLog, name: str
    ) -> ThreadOutcome:
        """Run the script as the branch `name` of `log`, which has the events up to the cut."""
        branch = Rerun(self.settings, script, results, log, name, self.wait)
        assert script.start is not None
        start = Flip(*script.start, branch.projection.offset, found.node if found else None)
        verdict = Verdict(self.settings.compare)
        reason = f"In {found.node or 'the graph'}, {found.summary}." if found else ""
        outcome = ThreadOutcome(script.thread, "same", reason, calls=results.calls)
        for turn in script.turns:
            try:
                now = branch.play(turn)
            except CutOff as end:
                # Where no argument has changed, only the replay can say what has.
                hint = f" {reason}" if found and found.what == "effect" and not found.diff else ""
                why = end.reason if end.reason.removesuffix(".") in hint else end.reason + hint
                outcome = attrs.evolve(outcome, outcome=end.outcome, reason=why, cause=end.cause)
                now = branch.trace.standing(branch.projection)
                verdict.compare_so_far(turn, now, script.trace, branch.trace)
                break
            verdict.compare(turn, now, results.changed)
            results.changed.clear()
        changes = verdict.changes()
        if outcome.outcome == "same" and not changes:
            return attrs.evolve(outcome, skipped_edits=branch.skipped_edits)
        return attrs.evolve(
            outcome,
            outcome="changed" if outcome.outcome == "same" else outcome.outcome,
            changes=changes,
            flip=first_flip([each.key for each in changes], script.trace, branch.trace, start),
            skipped_edits=branch.skipped_edits,
        )

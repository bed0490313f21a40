"""The recorder of a replayed attempt: it serves every call from the recording, and makes none."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, NoReturn

from eventpregel.core.calls.decision import Call, Evidence, Serve, decide
from eventpregel.core.calls.identity import changed_settings, differences
from eventpregel.core.commands import MISSING
from eventpregel.core.events import Body
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.trees import Tree
from eventpregel.log.writer import Writer
from eventpregel.replay.comparison import Comparison
from eventpregel.replay.diffing import alike
from eventpregel.replay.plan import EventPosition
from eventpregel.runtime.control_flow import Paused, Unrecorded
from eventpregel.runtime.drivers.flows import Flow, Sleep, current_task
from eventpregel.runtime.recording.protocol import (
    Answer,
    Position,
    RecordedResult,
    StartedCall,
)
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.site import Site

_PATIENCE = 60.0
"""Seconds to wait for a node to cancel a call that it cancelled in the recording."""


class _Turn(NamedTuple):
    name: str
    began: int | None  # None if it was started more than once, and so has no one place
    moment: EventPosition


class NoWriter(Writer):
    durable = True  # so that values are encoded as they were in the recording

    def append(self, body: Body) -> None:
        pass


class ReplayRecorder(CallRecorder):
    """It matches calls and questions as a live recorder does, and then overlooks a little more."""

    is_replay = True

    def __init__(self, comparison: Comparison, site: Site) -> None:
        super().__init__(site)
        self.comparison, self.check = comparison, comparison.check
        self.tolerance = comparison.tolerance
        self.ran_out = False
        self.served = 0
        self.met: set[str] = set()  # of the recorded effects and subgraph calls
        self.suspended: set[str] = set()
        self._lent: set[str] = set()  # records served to a call that only resembles theirs
        self._latest: dict[tuple[int, int], _Turn] = {}  # by the strand now, and in the recording

    def missed_effects(self) -> list[tuple[str, EffectRecord, EventPosition]]:
        """The recorded attempt's calls not made so far. Those inside an effect never are."""
        effects = self.task.effects
        return [
            (call, effects[call], moment)
            for call, moment in self.check.effects.items()
            if call not in self.met and not self._is_nested(effects[call].scope)
        ]

    def missed_subgraphs(self) -> list[str]:
        children = self.task.children
        return [
            call
            for call in self.check.calls
            if call in children
            and call not in self.met
            and not self._is_nested(children[call].scope)
        ]

    def _is_nested(self, scope: str) -> bool:
        return scope.partition("/")[0] in self.task.effects

    def run_out(self) -> NoReturn:
        self.ran_out = True
        raise Unrecorded

    def stop_if_through(self) -> None:
        """An attempt that was cut short may have hung next, so it gets no further than it did."""
        if self.comparison.was_cut_short and not (self.missed_effects() or self.missed_subgraphs()):
            self.run_out()

    def begin(self, call: Call, position: Position) -> Flow[RecordedResult | StartedCall]:
        found = self._find(call, position)
        record = self.task.effects[found]
        if self.tolerance.minds_settings:
            for name in changed_settings(call, record, self.writer.projection.counters):
                summary = f"{name} of a call of {call.name}() changed"
                self.comparison.differ("effect", summary, moment=self.check.effects.get(found))
                raise Unrecorded
        if record.traits is not None and found in self.check.effects:  # Format 1 has no strands.
            began = record.began if record.starts == 1 else None
            turn = _Turn(f"{record.name}()", began, self.check.effects[found])
            self._check_order(found, turn, (position.strand, record.strand))
        self.met.add(found)
        is_served = isinstance(decide(call, Evidence(record)), Serve)
        self.served += is_served
        self.stop_if_through()
        if is_served:
            return self.serve(found)
        if record.status == "suspended":
            self.suspended.add(found)
            raise Paused
        was_cancelled = record.status in ("started", "abandoned") and found in self.check.effects
        if was_cancelled and not self.comparison.was_cut_short and current_task():
            yield Sleep(_PATIENCE)
        self.run_out()

    def meet_subgraph(self, call: str, name: str, strand: int) -> None:
        child, ran = self.task.children[call], self.check.calls.get(call)
        if child.strand is not None and ran is not None and ran.is_new:
            turn = _Turn(f"the subgraph {name!r}", child.began, ran.moment)
            self._check_order(call, turn, (strand, child.strand))
        self.met.add(call)

    def _check_order(self, call: str, turn: _Turn, strands: tuple[int, int]) -> None:
        """Calls that were made one after another, and still are, must keep their order."""
        if call in self.met or turn.began is None:
            return
        previous, self._latest[strands] = self._latest.get(strands), turn
        if previous is not None and (previous.began or 0) > turn.began:
            summary = f"it now calls {turn.name} after {previous.name}, not before"
            self.comparison.differ("effect", summary, moment=turn.moment)
            raise Unrecorded

    def _find(self, call: Call, position: Position) -> str:
        """The recorded call that this one repeats."""
        if self.tolerance.masks and position.in_order and (due := self._next_in_turn(call)):
            return due
        record, missed = self.task.effects.get(call.id), None
        if record is not None and record.status != "forgotten" and call.id not in self._lent:
            moment = self.check.effects.get(call.id)
            if moment is None or record.digest == call.digest or self._has_args(call, record):
                return call.id
            missed = [(call.id, record, moment)]
        free = (
            other
            for other, each in self.task.effects.items()
            if other not in self.met and each.status != "forgotten"
            if each.name == call.name and not self._is_nested(each.scope)
        )
        if lent := self._lend(call, free):
            return lent
        if missed is None and self.comparison.was_cut_short and not position.in_order:
            self.run_out()  # It may have overtaken the calls that the attempt got to.
        missed = missed or [e for e in self.missed_effects() if e[1].name == call.name]
        if missed:
            self.comparison.changed_call(call, missed)
        elif self.comparison.was_cut_short:
            self.run_out()
        else:
            self.comparison.differ("effect", f"it now calls {call.name}()", MISSING, call.args)
        raise Unrecorded

    def _next_in_turn(self, call: Call) -> str | None:
        """An earlier record than the call's own, if under the masks the call repeats that too.

        A day later, a call about "yesterday" is exactly the recorded call about "today".
        """
        own = self.task.effects.get(call.id)
        if own is None or call.id in self.met:
            return None
        due = (
            other
            for other, each, _ in self.missed_effects()
            if (each.name, each.strand) == (own.name, own.strand)
            if each.began < own.began and each.digest != own.digest
        )
        return self._lend(call, due)

    def _lend(self, call: Call, others: Iterable[str]) -> str | None:
        """The first record that differs from the call only in what a replay does not compare.

        That is ignored keys, masked text, the server and the hints.
        """
        for other in others:
            record = self.task.effects[other]
            if self._has_traits(call, record) and self._has_args(call, record):
                self._lent.add(other)
                return other
        return None

    def _has_args(self, call: Call, record: EffectRecord) -> bool:
        return alike(*self.comparison.compared(call, record))

    def _has_traits(self, call: Call, record: EffectRecord) -> bool:
        ignored, masked = self.tolerance.keys, self.tolerance.apply
        is_keyed_alike = masked(record.key) == masked(call.key) or bool(ignored)
        if record.traits is None:
            return call.key is None or is_keyed_alike
        changed = differences(record.traits, call.traits, self.writer.projection.counters)
        return is_keyed_alike and all(n.rpartition(".")[2] in ignored for n in changed)

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Answer:
        if self.tolerance:
            loosely, free = self.tolerance.apply, self.questions.unclaimed(scope)
            wanted = loosely(value)
            similar = [q.value for q in free if alike(loosely(q.value), wanted)]
            if similar and not any(alike(each, value) for each in similar):
                value = similar[0]
        return super().ask(scope, value, schema, bind=bind, aside=aside)

    # A replay starts no call, so it has none to retry, doubt or cache.

    def retry(self, scope: str, causes: Collection[str]) -> None:
        pass

    def stood_until(self, call: Call, undone: list[str]) -> bool:
        return False

    def awaits_claims(self) -> bool:
        return False

    def may_cache(self, *, is_first_attempt: bool) -> bool:
        return False

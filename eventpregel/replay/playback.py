"""The journal of a replayed attempt: it serves every call from the recording, and makes none."""

from typing import TYPE_CHECKING, NoReturn

from eventpregel.core.commands import MISSING
from eventpregel.core.events import Body
from eventpregel.core.projection import EffectRecord, Task
from eventpregel.core.trees import Tree
from eventpregel.log.writer import Writer
from eventpregel.replay.diffing import alike, without
from eventpregel.replay.script import Moment
from eventpregel.runtime.caching import LOOK_UP
from eventpregel.runtime.calls import EffectCall, Live, Served
from eventpregel.runtime.flow import Flow, Sleep, current_task
from eventpregel.runtime.journal import Journal
from eventpregel.runtime.signals import Paused

if TYPE_CHECKING:
    from eventpregel.replay.verdict import Verdict
    from eventpregel.runtime.run import Run

_PATIENCE = 60.0
"""Seconds to wait for a node to cancel a call that it cancelled in the recording."""


class Stop(BaseException):
    """Unwinds a replayed attempt that has diverged, or has run past the end of its recording."""


class NoWriter(Writer):
    durable = True  # so that values are encoded as they were in the recording

    def append(self, body: Body) -> None:
        pass


class Playback(Journal):
    is_replay = True

    def __init__(self, verdict: "Verdict", run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self.verdict, self.check = verdict, verdict.check
        self.ran_out = False
        self.served = 0
        self.met: set[str] = set()  # of the recorded effects and subgraph calls
        self.suspended: set[str] = set()

    @property
    def uses_cache(self) -> bool:
        return any(record.name == LOOK_UP.name for record in self.task.effects.values())

    def missed_effects(self) -> list[tuple[str, EffectRecord, Moment]]:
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
        raise Stop

    def call_unlogged(self) -> None:
        self.run_out()  # There is nothing to serve it from, so these routes go unchecked.

    def stop_if_through(self) -> None:
        """An attempt that was cut short may have hung next, so it gets no further than it did."""
        if self.verdict.was_cut_short and not (self.missed_effects() or self.missed_subgraphs()):
            self.run_out()

    def open(self, call: EffectCall) -> Flow[Served | Live]:
        found = self._find(call)
        record = self.task.effects[found]
        is_repeat = found in self.met or found not in self.check.effects
        self.met.add(found)
        if call.at_most_once and not record.settled and is_repeat:
            self._confirm(call, record)  # asks if an earlier attempt left it open
        if record.settled:
            self.served += 1
            self._served.add(found)
        self.stop_if_through()
        if record.settled:
            return Served(record.settled, record.value)
        if record.status == "suspended":
            self.suspended.add(found)
            raise Paused
        if not self.verdict.was_cut_short and current_task() is not None:
            yield Sleep(_PATIENCE)
        self.run_out()

    def _find(self, call: EffectCall) -> str:
        """The recorded call that this one repeats."""
        ignore, record = self.verdict.ignore, self.task.effects.get(call.id)
        args = self.verdict.compared(call, call.args)
        missed = None
        if record is not None and record.status != "forgotten":
            moment = self.check.effects.get(call.id)
            if moment is None or alike(self.verdict.compared(call, record.args), args):
                return call.id
            missed = [(call.id, record, moment)]
        # A store call's id follows the writes before it, and concurrent ones may have swapped.
        is_loose = ignore or call.incidental or call.name.startswith("store.")
        for other, earlier in self.task.effects.items() if is_loose else ():
            is_free = other not in self.met and earlier.status != "forgotten"
            is_akin = is_free and earlier.name == call.name and not self._is_nested(earlier.scope)
            if is_akin and alike(self.verdict.compared(call, earlier.args), args):
                return other
        missed = missed or [e for e in self.missed_effects() if e[1].name == call.name]
        if missed:
            self.verdict.changed_call(call, missed)
        else:
            if call.at_most_once:
                self._confirm(call, record)
            if self.verdict.was_cut_short:
                self.run_out()
            self.verdict.differ("effect", f"it now calls {call.name}()", MISSING, call.args)
        raise Stop

    def ask(self, scope: str, value: Tree, *, bind: bool, schema: Tree = None) -> Tree:
        if ignore := self.verdict.ignore:
            for question in self.task.questions.values():
                is_free = question.id not in self._claims(scope) and question.scope == scope
                if is_free and alike(without(question.value, ignore), without(value, ignore)):
                    return super().ask(scope, question.value, bind=bind, schema=schema)
        return super().ask(scope, value, bind=bind, schema=schema)

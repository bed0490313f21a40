"""Which of a turn's recorded results is that of a branch's call (I11).

A plain fork may differ from its parent in anything, so it doubts a call that may read more than its
arguments, or that comes with other credentials or private attributes. A branch can often tell that
a task has been given just what it was given in the recording. Such a call is then the same, as it
is after a restart with no edit.
"""

from collections.abc import Collection, Mapping

from eventpregel.core.calls.decision import CREDENTIALS, MODULE, Call
from eventpregel.core.calls.identity import (
    Counters,
    changed_settings,
    has_other_credentials,
    is_same,
)
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.projection import EffectRecord, Frame, Projection, Task
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.calls.builtins import CHANCE
from eventpregel.runtime.recording.ancestors import Ancestor, PastResult
from eventpregel.whatif.messages import is_alike

_Keyed = tuple[str, str, str | None]
"""A call's name, and the digests of its arguments and credentials."""


def given_to(projection: Projection, frame: Frame, task: Task) -> list[Tree]:
    """The state, Send and subgraphs' results that a task has had, and those of its callers."""
    own = [task.node, dict(frame.values), task.arg, [c.values for c in task.children.values()]]
    if not frame.caller:
        return own
    outer = projection.frames[frame.caller[0]]
    return own + given_to(projection, outer, outer.tasks[frame.caller[1]])


class Recorded(Ancestor):
    """Results that other code got. `nodes` are today's, and `given` is by a result's path."""

    def __init__(
        self,
        results: list[PastResult],
        nodes: Collection[str],
        given: Mapping[tuple[str, ...], Tree],
    ) -> None:
        super().__init__(results)
        self._nodes, self._given = nodes, given
        self.departed: set[str] = set()
        """The root graph's tasks that have got another result or answer than in the recording."""
        self._lent: set[int] = set()
        self._borrows = False  # the last call to be offered a result
        self._in_use: set[_Keyed] = set()
        self._rotated: set[_Keyed] = set()

    def depart(self, calls: CallMatcher) -> None:
        self.departed.add(calls.outermost.task.id)

    def has_guessed_wrong(self, call: Call) -> bool:
        """Whether the call has credentials that were thought to have been replaced by others."""
        return _keyed(call) in self._rotated

    def find(self, call: Call, calls: CallMatcher, counters: Counters) -> int | None:
        self._in_use.add(_keyed(call))
        number = super().find(call, calls, counters)
        self._borrows = number is not None and self._is_anothers(number, calls.task)
        if number is None or self._borrows:
            self.depart(calls)
        elif has_other_credentials(call, record := self.record(number)):
            self._rotated.add(_keyed(record))
        return number

    def take(self, number: int) -> None:
        """A read that another node made is only lent, once, since that node may yet come for it."""
        if self._borrows:
            self._lent.add(number)
        else:
            super().take(number)

    def _is_anothers(self, number: int, task: Task) -> bool:
        record, (node, *_), *_ = self._results[number]
        return record.read_only and node != task.node and node in self._nodes

    def _fits(self, call: Call, number: int, calls: CallMatcher, counters: Counters) -> bool:
        if self._is_anothers(number, calls.task) and (call.name in CHANCE or number in self._lent):
            return False
        record = self.record(number)
        if MODULE in record.hints and MODULE in call.hints:  # New code may live in another.
            record = record._replace(hints={**record.hints, MODULE: call.hints[MODULE]})
        if not has_other_credentials(call, record):
            if is_same(call, record, counters, edited=True):
                return True
        elif _keyed(record) in self._in_use:
            return False
        return (
            is_same(call, record, counters, edited=False)
            and not changed_settings(call, record, counters)
            and "/" not in call.scope  # The state of a subgraph that keeps no log is not known.
            and calls.outermost.task.id not in self.departed
            and is_alike(self._given.get(self._results[number].path), _given_now(calls))
        )


def _keyed(call: Call | EffectRecord) -> _Keyed:
    return call.name, call.digest, call.hints.get(CREDENTIALS)


def _given_now(calls: CallMatcher) -> list[Tree]:
    frame = next(each for each in calls.projection.frames.values() if calls.task.id in each.tasks)
    return given_to(calls.projection, frame, calls.task)

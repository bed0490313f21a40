"""Which logged call is this one?

A task may run many times, and its record holds the calls of all its attempts so far. Each attempt
*claims* those records as its code comes to them again, one call for each. A call that has no record
gets a new id.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, count
from typing import Self

from eventpregel.core.calls.decision import AFTER, CREDENTIALS, HANDLER, Call
from eventpregel.core.calls.doubts import Doubts
from eventpregel.core.calls.guesses import Guesses
from eventpregel.core.calls.identity import (
    Redigest,
    differences,
    differs_only_at,
    has_same_args,
    is_same,
    marks_of,
)
from eventpregel.core.calls.scopes import is_inside
from eventpregel.core.calls.unclaimed import Unclaimed
from eventpregel.core.ids import short_id
from eventpregel.core.projection import EffectRecord, Projection, Task


def keyed_id(scope: str, name: str, key: str | None) -> str:
    """A key means the same to a node and to its error handler."""
    return short_id(f"{'' if scope == HANDLER else scope}/{name}#{key}")


def _is_current(
    task: Task, claimed: Mapping[str, set[str]], served: set[str], call: str, scope: str
) -> bool:
    """Whether an attempt came to the call, or to a served one that had made it.

    As a method it would tie `Doubts` and its matcher in a cycle, which only the collector frees.
    """
    return call in claimed.get(scope, ()) or is_inside(task, scope, served)


class CallMatcher:
    """The claims of one attempt.

    `outer` is the matcher of the task that called its subgraph, and `called_in` the scope there.
    """

    def __init__(
        self,
        projection: Projection,
        task: Task,
        redigest: Redigest,
        outer: Self | None = None,
        called_in: str = "",
    ) -> None:
        self.projection, self.task, self.redigest = projection, task, redigest
        self.outer, self.called_in = outer, called_in
        self.unclaimed = Unclaimed(projection, task, redigest)
        self.served: set[str] = set()
        self.spoiled: set[str] = set()  # by a retry inside this attempt
        self._claimed: dict[str, set[str]] = {}  # by scope
        self._reached: set[str] = set()  # claimed, even if released since
        self.is_current = partial(_is_current, task, self._claimed, self.served)
        self.guesses, self.doubts = Guesses(projection, task), Doubts(task, self.is_current)
        self._occurrences: dict[str, int] = {}  # where `_new_id` may start to count
        self._failed: dict[tuple[str, str, str], list[str]] = {}  # and not yet tried again
        self._renamed: dict[str, str] = {}  # by `keyed_id` today, the id from before a migration
        for call, record in task.effects.items() if projection.migrations else ():
            if record.key is not None:
                self._renamed.setdefault(keyed_id(record.scope, record.name, record.key), call)

    @property
    def outermost(self) -> "CallMatcher":
        """That of the root graph's task, in which this one's lies."""
        return self if self.outer is None else self.outer.outermost

    @property
    def knows_better(self) -> bool:
        """Whether the node, run again at once, would get past what has paused this attempt."""
        return bool(self.guesses.wrong) or self.guesses.has_stopped or self.doubts.any_dispelled

    def follow(self, earlier: Self) -> None:
        """The node runs again because `earlier` knows better."""
        earlier.guesses.settle(earlier._has_come_to, is_over=True)
        unsure = self.guesses.follow(earlier.guesses)
        self.doubts.follow(earlier.doubts, chain(*earlier._claimed.values()), unsure)

    def stops_over_failure(self) -> bool:
        """Whether the attempt must stop short of a change, since that may rest on a wrong guess."""
        if self.guesses.borrowed:
            self.guesses.settle(self._has_come_to, is_over=False)
            self.guesses.has_stopped |= bool(self.guesses.borrowed)
        return bool(self.guesses.borrowed)

    def _has_come_to(self, other: str) -> bool:
        """In this very attempt, or to a call around it, even one that was then held back."""
        scope = self.task.record_of(other).scope
        return other in self._reached or is_inside(self.task, scope, self._reached)

    # Claims

    def is_claimed(self, scope: str, call: str) -> bool:
        return call in self._claimed.get(scope, ())

    def take(self, scope: str, call: str) -> None:
        self._claimed.setdefault(scope, set()).add(call)
        self._reached.add(call)
        self.unclaimed.discard(call)

    def release(self, scope: str, call: str) -> None:
        """Let the next equal call claim this one."""
        self._claimed.get(scope, set()).discard(call)
        self._set_free({call})

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""
        if claimed := self._claimed.pop(scope, None):
            self._set_free(claimed)
            self._failed = {what: ids for what, ids in self._failed.items() if what[0] != scope}

    def _set_free(self, calls: set[str]) -> None:
        self.unclaimed.add(calls)
        self._occurrences.clear()

    # Finding a call's id

    def claim(self, call: Call) -> str:
        """The id of the record that the call repeats, or else a new one."""
        if CREDENTIALS in call.hints:
            self.guesses.note_credentials(call.hints[CREDENTIALS])
        found = None
        if call.key is not None:
            found = self._keyed(call)
        elif call.name in self.unclaimed.names:
            found = self.guesses.choose(call, self._equal(call)) or self._varied(call)
        found = found or self._new_id(call)
        self.take(call.scope, found)
        return found

    def claim_in_flight(self, call: Call, reused: EffectRecord) -> str:
        """The id under which a fork logs an ancestor's result.

        If the cut left that call in flight, its record is this call's, whatever set the two apart.
        """
        for other in self.unclaimed.with_args(call) if call.id not in self.task.effects else ():
            record = self.task.effects.get(other)
            is_open = record and (record.scope, record.status) == (call.scope, "started")
            if record and is_open and record.idempotency_key == reused.idempotency_key:
                self.take(call.scope, other)
                return other
        return call.id

    def first_keyed(self, call: Call) -> str:
        """The id of the first try of a call that has a key."""
        found, effects = keyed_id(call.scope, call.name, call.key), self.task.effects
        found = self._renamed.get(found, found)
        while found in effects and effects[found].name != call.name:
            found = short_id(f"{found}/")  # A migration has left this id with another effect.
        return found

    def _keyed(self, call: Call) -> str:
        """A key stands for one call, until that fails. The next try's id is a hash of the last."""
        found = self.first_keyed(call)
        while found in self.task.effects and self._is_past(call, found):
            found = short_id(found)
        return found

    def _is_past(self, call: Call, tried: str) -> bool:
        """Whether the call's scope has seen this try fail. A handler is past all but the last."""
        has_failed = self.task.effects[tried].status == "raised" and tried not in self.spoiled
        if has_failed and self.is_claimed(call.scope, tried):
            return True
        if call.scope != HANDLER or (following := self.task.effects.get(short_id(tried))) is None:
            return False
        return following.scope != HANDLER or following.starts > 1  # The node made that try.

    def _equal(self, call: Call) -> Iterator[str]:
        """The unclaimed records that may be this call's, those with its very hints first."""
        exact = self.unclaimed.with_marks(call, own_job_first=call.name in self.guesses.failed_jobs)
        for other in chain(exact, self.unclaimed.with_args(call)):
            record = self.task.effects.get(other)
            if record is not None and record.scope == call.scope:
                is_alike = is_same(call, record, self.projection.counters, edited=False)
                if is_alike and has_same_args(call, record, self.redigest):
                    yield other

    def _varied(self, call: Call) -> str | None:
        """The job's record that differs only in what, as a person has accepted, always differs."""
        for other in self.unclaimed.varying(call.name):
            record = self.task.effects.get(other)
            if record and (record.scope, record.edits) == (call.scope, self.projection.edits):
                traits = differences(record.traits or {}, call.traits, self.projection.counters)
                was = {"args": record.args, "receiver": False}
                now = {"args": call.args, "receiver": bool(traits)}
                # `job` is hashed with the arguments. If those vary, any job's record will do.
                is_own = record.job == call.job or (
                    record.digest != call.digest and bool(record.job and call.job)
                )
                if is_own and differs_only_at(was, now, record.varies):
                    return other
        return None

    def _new_id(self, call: Call) -> str:
        """It comes from all that identifies the call, so that no race decides whose it is."""
        stem = f"{call.scope}/{call.name}{marks_of(call, self.projection.counters)}/{call.digest}"
        for occurrence in count(self._occurrences.get(stem, 0)):
            found = short_id(f"{stem}/{occurrence}")
            if found not in self.task.effects and not self.is_claimed(call.scope, found):
                break
        self._occurrences[stem] = occurrence + 1
        return found

    # A node's own next try of a call that has just failed

    def note_outcome(self, call: str) -> None:
        """The attempt has got this far with a call. A failure is open until the next try."""
        effects = self.task.effects
        record = effects[call]
        what = record.scope, record.name, record.key or record.digest
        if earlier := self._failed.get(what):
            key = record.idempotency_key
            self._failed[what] = [each for each in earlier if effects[each].idempotency_key != key]
        if record.status == "raised":
            self._failed.setdefault(what, []).append(call)

    def failed_try(self, call: Call) -> EffectRecord | None:
        """The open failure of which a new call is the next try."""
        for other in self._failed.get((call.scope, call.name, call.key or call.digest), ()):
            tried = self.task.effects[other]
            marks = {**call.traits, **call.hints}, {**(tried.traits or {}), **tried.hints}
            if not differences(*marks, (*self.projection.counters, AFTER)):
                return tried
        return None

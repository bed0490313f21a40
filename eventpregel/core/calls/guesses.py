"""Choosing among the records of equal calls, and taking back a wrong choice.

Hints only choose. So a call that has no record with its very hints takes the closest one, and that
is a *guess*: a key may have been rotated, but it may also be another tenant's. If the record's own
call comes later in the attempt, the guess was wrong. The attempt then makes no more calls, and the
node runs again with that guess ruled out.

Equal calls that race are taken as they come, since the workers of a queue share out its items anew
in each attempt. But a job that caught a failure may have paid in another way, and must meet that
failure again. So for it, and for the records that it made, the job is a hint too.

A failure that goes to another job is *borrowed*, and nothing may rest on it until the attempt has
claimed every change that was logged after it, as the workers of a queue do. Else the attempt stops,
to let its other jobs come. If a change is still unclaimed then, the guess is ruled out.

A "job" here is `Call.job`, so each of a job's equal calls has a name of its own.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Final, NamedTuple, Self

import attrs

from eventpregel.core.calls.decision import CREDENTIALS, Call
from eventpregel.core.calls.identity import differences, has_other_credentials, is_same, likeness
from eventpregel.core.projection import EffectRecord, Projection, SubgraphRecord, Task

SUBGRAPH: Final = ""
"""The name under which a subgraph call is chosen for. It has no hint but its job."""


class _Distance(NamedTuple):
    """How a record differs from an equal call. Each field outweighs those after it."""

    has_other_credentials: bool
    other_hints: int
    is_in_doubt: bool  # after an edit
    by_job: int  # 1 for a failure that some job has taken over, and 2 for another job's record


def is_unsafe_guess(call: Call, record: EffectRecord) -> bool:
    """Whether a call might repeat another tenant's unfinished one, under its idempotency key.

    A result that was served on a wrong guess can be taken back. A call that was made cannot.
    """
    would_be_made = call.kind != "read_only" and not record.settled
    is_alike = (record.digest, record.scope) == (call.digest, call.scope)
    return call.is_racing and would_be_made and is_alike and has_other_credentials(call, record)


def _is_failure(task: Task, call: str) -> bool:
    """One that would be served, and whose job is known, as in format 1 it is not."""
    if (record := task.effects.get(call)) is None:
        return task.children[call].error is not None and task.children[call].strand is not None
    return record.failed and record.settled is not None and record.traits is not None


def _jobs(task: Task) -> dict[str, str | None]:
    """Each record's job. None if that made the call again, since another had taken the record."""
    records: dict[str, EffectRecord | SubgraphRecord] = {**task.effects, **task.children}
    in_order = sorted(records.items(), key=lambda item: max(item[1].began, item[1].ended))
    latest = {(r.scope, getattr(r, "name", SUBGRAPH), r.job): call for call, r in in_order}
    kept = set(latest.values())
    return {call: r.job if call in kept or not r.job else None for call, r in in_order}


def _changes(task: Task) -> list[tuple[int, str]]:
    """The calls that are not read only, each with the time at which it began, oldest first."""
    changes = [(each.began, call) for call, each in task.effects.items() if not each.read_only]
    return sorted(changes + [(child.began, call) for call, child in task.children.items()])


class Guesses:
    """Those of one attempt."""

    has_stopped = False  # over a borrowed failure
    _has_moved = False  # a record has gone to another job, though no equal call had failed

    def __init__(self, projection: Projection, task: Task) -> None:
        self._projection, self._task = projection, task
        # By scope, name and arguments, and then by record: the call that guessed at it.
        self._made: dict[tuple[str, str, str], dict[str, Call]] = {}
        failures = [call for call in (*task.effects, *task.children) if _is_failure(task, call)]
        self._jobs = _jobs(task) if failures else {}
        self.failed_jobs: dict[str, set[str | None]] = {}
        """By the name of a call, the jobs that have a failure of it to be served."""
        for call in failures:
            name = task.effects[call].name if call in task.effects else SUBGRAPH
            self.failed_jobs.setdefault(name, set()).add(self._jobs[call])
        self._failed_calls = {(r.name, r.digest) for r in map(task.effects.get, failures) if r}
        self._credentials: set[str] = set()  # that calls have come with
        self.wrong: dict[str, _Distance] = {}
        """The records that were taken by a wrong guess, each with that call's distance."""
        self.ruled_out: dict[str, _Distance] = {}
        """The same, from the attempts just before. Only a closer call may have such a record."""
        self.borrowed: dict[str, _Distance] = {}  # likewise, the failures taken from other jobs
        self._shared: set[str] = set()  # failures that are now any job's
        self._unclaimed = _changes(task) if failures else []
        self._last_change = self._unclaimed[-1][0] if self._unclaimed else 0

    def follow(self, earlier: Self) -> list[str]:
        """Returns the records that are now kept for their own jobs, which may not come again."""
        wrong = earlier.wrong or (earlier.borrowed if earlier.has_stopped else {})
        self.ruled_out, self._shared = earlier.ruled_out | wrong, earlier._shared
        return [other for other in wrong if self.is_kept_for_its_job(other)]

    def is_kept_for_its_job(self, other: str) -> bool:
        return other in self.ruled_out and self.ruled_out[other].by_job > 0

    def settle(self, is_claimed: Callable[[str], bool], *, is_over: bool) -> None:
        """Share the borrowed failures after which every logged change has been claimed.

        Until the other jobs have had their chance, there must have been such a change, and a sign
        that the jobs have shared out their work anew.
        """
        while self._unclaimed and is_claimed(self._unclaimed[-1][1]):
            self._unclaimed.pop()
        missed = self._unclaimed[-1][0] if self._unclaimed else 0
        for other in [] if self.wrong else [*self.borrowed]:
            ended = self._task.record_of(other).ended
            if missed < ended and (is_over or (self._has_moved and ended < self._last_change)):
                self._shared.add(other)
                del self.borrowed[other]

    def choose(self, call: Call, equal: Iterable[str]) -> str | None:
        """The closest of these records that the call may have, and of those the first.

        If that one is in doubt, the call has none, since a farther one is even less likely its own.
        """
        distances: dict[str, _Distance] = {}
        for other in equal:
            if not any(distance := self._distance(call, other)):
                return self._take(call, other)
            is_ruled_out = other in self.ruled_out and distance >= self.ruled_out[other]
            if not (is_ruled_out or self._is_another_tenants(call, other)):
                distances[other] = distance
        best = min(distances, key=distances.__getitem__, default=None)
        made = self._made.setdefault((call.scope, call.name, call.digest), {})
        for other, guesser in made.items():  # The call's own record may have been taken.
            distance, guessed = self._distance(call, other), self._distance(guesser, other)
            if distance < guessed and (best is None or distance < distances[best]):
                self.wrong[other] = guessed
        if best is None or distances[best].is_in_doubt:
            return None
        made[best] = call
        if distances[best].by_job and _is_failure(self._task, best):
            self.borrowed[best] = distances[best]
        return self._take(call, best)

    def _take(self, call: Call, other: str) -> str:
        if self._jobs.get(other, call.job) != call.job and not _is_failure(self._task, other):
            self._has_moved |= (call.name, call.digest) not in self._failed_calls
        return other

    def _distance(self, call: Call, other: str) -> _Distance:
        if (record := self._task.effects.get(other)) is None:
            return _Distance(False, 0, False, self._by_job(call, other))
        hints = differences(record.hints, call.hints, self._projection.counters)
        is_in_doubt = self._is_in_doubt(call, record)
        return _Distance(CREDENTIALS in hints, len(hints), is_in_doubt, self._by_job(call, other))

    def _by_job(self, call: Call, other: str) -> int:
        """Jobs count only where a failure has to go back to one."""
        if not (failed := self.failed_jobs.get(call.name)) or other in self._shared:
            return 0
        if (job := self._jobs.get(other, call.job)) == call.job:
            return 0
        if job is None and _is_failure(self._task, other):
            return 1
        return 2 * (job in failed or call.job in failed or None in failed)

    def _is_in_doubt(self, call: Call, record: EffectRecord) -> bool:
        """An edit may be why the hints differ, unless a call since then still had the old ones."""
        counters = self._projection.counters
        if record.edits == self._projection.edits or is_same(call, record, counters, edited=True):
            return False
        if (since := self._since_edit.get(self._likeness(record))) is None:
            return True
        then = attrs.evolve(call, traits=since.traits or {}, hints=since.hints)
        return not is_same(then, record, counters, edited=True)

    @cached_property
    def _since_edit(self) -> dict[tuple[str, ...], EffectRecord]:
        records, edits = self._task.effects.values(), self._projection.edits
        return {self._likeness(record): record for record in records if record.edits == edits}

    def _likeness(self, record: EffectRecord) -> tuple[str, ...]:
        return record.scope, *likeness(record, self._projection.counters)

    def _is_another_tenants(self, call: Call, other: str) -> bool:
        """Other credentials count as rotated, unless they are still in use or a guess is unsafe."""
        record = self._task.effects.get(other)
        if record is None or not has_other_credentials(call, record):
            return False
        return record.hints[CREDENTIALS] in self._credentials or is_unsafe_guess(call, record)

    def note_credentials(self, credentials: str) -> None:
        """A call has come with these, so any guess that took them for rotated was wrong."""
        if credentials not in self._credentials:
            self._credentials.add(credentials)
            for made in self._made.values():
                for other, guesser in made.items():
                    if self._is_another_tenants(guesser, other):
                        self.wrong[other] = self._distance(guesser, other)

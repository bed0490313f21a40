"""Choosing among the records of equal calls, and taking back a wrong choice.

Hints only choose. So a call that has no record with its very hints takes the closest one, and that
is a *guess*: a key may have been rotated, but it may also be another tenant's. If the record's own
call comes later in the attempt, the guess was wrong. The attempt then makes no more calls, and the
node runs again with that guess ruled out.

Equal calls that race are taken as they come, since the workers of a queue share out its items anew
in each attempt. But a job that caught a failure may have paid in another way, and must meet that
failure again. So for it, and for the records that it made, the job is a hint too.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Final, NamedTuple, Self

import attrs

from eventpregel.core.calls.decision import CREDENTIALS, Call
from eventpregel.core.calls.identity import differences, has_other_credentials, is_same, likeness
from eventpregel.core.projection import EffectRecord, Projection, Task

SUBGRAPH: Final = ""
"""The name under which a subgraph call is chosen for. It has no hint but its job."""


class _Distance(NamedTuple):
    """How a record differs from an equal call. Each field outweighs those after it."""

    has_other_credentials: bool
    other_hints: int
    is_in_doubt: bool  # after an edit
    has_other_job: bool


def is_unsafe_guess(call: Call, record: EffectRecord) -> bool:
    """Whether a call might repeat another tenant's unfinished one, under its idempotency key.

    A result that was served on a wrong guess can be taken back. A call that was made cannot.
    """
    would_be_made = call.kind != "read_only" and not record.settled
    is_alike = (record.digest, record.scope) == (call.digest, call.scope)
    return call.is_racing and would_be_made and is_alike and has_other_credentials(call, record)


def _failed_jobs(task: Task) -> dict[str, set[str]]:
    jobs = {SUBGRAPH: {child.job for child in task.children.values() if child.error}}
    for record in task.effects.values():
        if record.failed and record.settled:
            jobs.setdefault(record.name, set()).add(record.job)
    return jobs


class Guesses:
    """Those of one attempt."""

    def __init__(self, projection: Projection, task: Task) -> None:
        self._projection, self._task = projection, task
        # By scope, name and arguments, and then by record: the call that guessed at it, and when.
        self._made: dict[tuple[str, str, str], dict[str, tuple[Call, int]]] = {}
        self.failed_jobs = _failed_jobs(task) if task.effects or task.children else {}
        """By the name of a call, the jobs that have a failure of it to be served."""
        self._credentials: set[str] = set()  # that calls have come with
        self.wrong: dict[str, _Distance] = {}
        """The records that were taken by a wrong guess, each with that call's distance."""
        self.ruled_out: dict[str, _Distance] = {}
        """The same, from the attempts just before. Only a closer call may have such a record."""

    def follow(self, earlier: Self) -> None:
        self.ruled_out = earlier.ruled_out | earlier.wrong

    def choose(self, call: Call, equal: Iterable[str]) -> str | None:
        """The closest of these records that the call may have, and of those the first.

        If that one is in doubt, the call has none, since a farther one is even less likely its own.
        """
        distances: dict[str, _Distance] = {}
        for other in equal:
            if not any(distance := self._distance(call, other)):
                return other
            is_ruled_out = other in self.ruled_out and distance >= self.ruled_out[other]
            if not (is_ruled_out or self._is_another_tenants(call, other)):
                distances[other] = distance
        best = min(distances, key=distances.__getitem__, default=None)
        made = self._made.setdefault((call.scope, call.name, call.digest), {})
        for other, (guesser, when) in made.items():  # The call's own record may have been taken.
            distance, guessed = self._distance(call, other), self._distance(guesser, other)
            if distance < guessed and (best is None or distance < distances[best]):
                is_by_job_alone = distance == guessed._replace(has_other_job=False)
                if not (is_by_job_alone and self._has_acted(guesser.job, when)):
                    self.wrong[other] = guessed
        if best is None or distances[best].is_in_doubt:
            return None
        made[best] = call, self._task.clock
        return best

    def _distance(self, call: Call, other: str) -> _Distance:
        if (record := self._task.effects.get(other)) is None:
            return _Distance(False, 0, False, self._minds(call, self._task.children[other].job))
        hints = differences(record.hints, call.hints, self._projection.counters)
        is_in_doubt = self._is_in_doubt(call, record)
        return _Distance(
            CREDENTIALS in hints, len(hints), is_in_doubt, self._minds(call, record.job)
        )

    def _minds(self, call: Call, job: str) -> bool:
        """Whether a record is another job's, and one of the two has a failure to be served."""
        failed = self.failed_jobs.get(call.name, ())
        return job != call.job and (job in failed or call.job in failed)

    def _has_acted(self, job: str, since: int) -> bool:
        """Whether a job has begun a change. Its guess then stands, or it would pay both ways."""
        began = [r.began for r in self._task.effects.values() if r.job == job and not r.read_only]
        began += (child.began for child in self._task.children.values() if child.job == job)
        return max(began, default=0) > since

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
                for other, (guesser, _) in made.items():
                    if self._is_another_tenants(guesser, other):
                        self.wrong[other] = self._distance(guesser, other)

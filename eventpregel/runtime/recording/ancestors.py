"""The results that one ancestor got after the cut, for an experiment to be served."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from eventpregel.core.calls.decision import Call
from eventpregel.core.calls.identity import (
    Counters,
    differences,
    digests_of,
    has_other_credentials,
    has_same_args,
    is_same,
)
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.calls.scopes import calls_around, is_inside
from eventpregel.core.events import Branched, EffectFinished, TaskFailed
from eventpregel.core.projection import EffectRecord, Projection, Task
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import digest

Events = Iterable[tuple[Any, Any, Projection]]
"""As `ThreadRepository.scan` gives them."""

_Place = tuple[str, str, str]
"""A branch's seed, a task, and one of its effects or subgraph calls; or "" for the whole task."""


class PastResult(NamedTuple):
    record: EffectRecord
    caller: tuple[str, ...]  # what its task and the calls around it were given
    path: tuple[str, ...]  # the ids of its task, of the calls around it, and its own
    answers: frozenset[tuple[str, str]]
    was_reused: bool
    stands: bool = True


def past_result(task: Task, call: str, *, was_reused: bool = False) -> PastResult:
    """A call of this task, as it stands."""
    record, path = task.effects[call], (task.id, *reversed([*calls_around(task, call)]))
    return PastResult(record, _caller(task, record.scope), path, _answers(task, call), was_reused)


def results_in(events: Events) -> list[PastResult]:
    """Every outcome, in order. One that a failed attempt threw away does not stand.

    But under a failure that a handler or a subgraph's caller went on from, all do: a branch must
    spend its attempts on the same errors to come the same way. Nor does one stand that a rewind
    among these events has reused: it is a copy of one that is found elsewhere.
    """
    found: list[tuple[PastResult, list[_Place]]] = []
    latest: dict[_Place, PastResult] = {}
    accepted: set[_Place] = set()
    has_rewound = False
    for _, body, after in events:
        has_rewound |= type(body) is Branched
        if type(body) is EffectFinished and body.outcome in ("returned", "raised"):
            task, is_reused = after.frames[body.ns].tasks[body.task], body.origin == "reused"
            result = past_result(task, body.call, was_reused=is_reused)
            result = result._replace(stands=not (is_reused and has_rewound))
            found.append((result, list(_outwards(after, body.ns, body.task, body.call))))
            latest[after.seed, body.task, body.call] = result
        elif type(body) is TaskFailed:
            for call in "", *body.forget:
                latest.pop((after.seed, body.task, call), None)
                accepted.discard((after.seed, body.task, call))
            caller = after.frames[body.ns].caller
            if body.then == "handler":
                accepted.add((after.seed, body.task, ""))
            elif body.then == "raise" and caller:  # until it fails the caller too
                accepted.add((after.seed, caller[1], caller[2]))
    return [
        result
        if latest.get(places[0]) is result or not accepted.isdisjoint(places)
        else result._replace(stands=False)
        for result, places in found
    ]


class Ancestor:
    """Each result is served once. To serve a call also uses up those inside it and around it."""

    def __init__(self, results: list[PastResult]) -> None:
        self._results = dict(enumerate(results))  # those that are left
        self._by_args: dict[tuple[str, str], dict[int, None]] = {}
        self._redigested: set[str] = set()
        self._served: set[tuple[str, ...]] = set()
        self._entered: set[tuple[str, ...]] = set()  # the paths around those
        for number, result in self._results.items():
            self._by_args.setdefault((result.record.name, result.record.digest), {})[number] = None

    def _with_args(self, name: str, args: str) -> Iterator[tuple[int, PastResult]]:
        for number in self._by_args.get((name, args), ()):
            if (result := self._results.get(number)) and result.path not in self._entered:
                around = (result.path[:length] for length in range(1, len(result.path)))
                if self._served.isdisjoint(around):
                    yield number, result

    def find(self, call: Call, calls: CallMatcher, counters: Counters) -> int | None:
        """The same caller's result if there is one, so that no race decides who gets it."""
        redigest = calls.redigest
        if (call.name, call.digest) not in self._by_args and call.name not in self._redigested:
            self._redigested.add(call.name)
            for number, (record, *_) in self._results.items():
                if record.name == call.name:
                    self._by_args.setdefault((call.name, redigest(record)), {})[number] = None
        caller, answers = _caller(calls.task, call.scope), _answers(calls.task, call.id)
        distances: dict[int, tuple[bool, int]] = {}
        for args in digests_of(call):
            for number, result in self._with_args(call.name, args):
                record = result.record
                is_alike = result.answers == answers and has_same_args(call, record, redigest)
                if is_alike and self._fits(call, number, calls, counters):
                    hints = differences(record.hints, call.hints, counters)
                    distances[number] = result.caller != caller, len(hints)
                    if not any(distances[number]):
                        return number
        return min(distances, key=distances.__getitem__, default=None)

    def _fits(self, call: Call, number: int, calls: CallMatcher, counters: Counters) -> bool:
        """Whether a result with the call's name and arguments is of this very call."""
        record = self.record(number)
        # Another key may be another tenant's, and a reused result cannot be taken back.
        if has_other_credentials(call, record):
            return False
        # A fork may differ from its parent in anything, as after an edit.
        return is_same(call, record, counters, edited=True)

    def record(self, number: int) -> EffectRecord:
        return self._results[number].record

    def take(self, number: int) -> None:
        record, _, path, *_ = self._results.pop(number)
        del self._by_args[record.name, record.digest][number]
        self._served.add(path)
        self._entered.update(path[:length] for length in range(1, len(path)))

    def take_source(self, used: PastResult) -> bool:
        """Take out the result that a later branch was served, if it came from here."""
        record = used.record
        distances = {
            number: (other.key != record.key, other.traits != record.traits, caller != used.caller)
            for number, (other, caller, *_) in self._with_args(record.name, record.digest)
            if same(other.value, record.value)
        }
        if distances:
            self.take(min(distances, key=distances.__getitem__))
        return bool(distances)


def _caller(task: Task, scope: str) -> tuple[str, ...]:
    around = (task.effects[call].digest for call in calls_around(task, scope))
    return task.node, digest(task.arg), *around


def _answers(task: Task, call: str) -> frozenset[tuple[str, str]]:
    """The digests of the questions that were asked inside a call, each with its answer's."""
    return frozenset(
        (question.digest, digest(question.answer))
        for question in task.questions.values()
        if question.status == "answered" and is_inside(task, question.scope, [call])
    )


def _outwards(projection: Projection, ns: str, task: str, call: str) -> Iterator[_Place]:
    """A call, its task, and the subgraph calls and tasks around them."""
    yield from ((projection.seed, task, call), (projection.seed, task, ""))
    if caller := projection.frames[ns].caller:
        yield from _outwards(projection, *caller[:3])

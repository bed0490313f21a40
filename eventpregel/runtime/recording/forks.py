"""What a fork or a rewind knows of the history that it left: the calls made there after the cut.

An experiment is served those calls' results. A real thread only asks before it repeats one that
may be made at most once.
"""

import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Final, NamedTuple

from eventpregel.core.calls.decision import Call, Evidence
from eventpregel.core.calls.matcher import (
    CallMatcher,
    Redigest,
    differences,
    has_same_args,
    is_inside,
    is_same,
)
from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, EffectStarted, RunStarted, TaskFailed
from eventpregel.core.projection import EffectRecord, Projection, Task
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Codec
from eventpregel.log.plain import brief
from eventpregel.log.repository import Segment, ThreadRepository
from eventpregel.log.stores.overlay import OverlayStore
from eventpregel.runtime.recording.protocol import CallOutcome

_FREE: Final = frozenset({"now", "random", "uuid4", "cache.get"})
"""Effects that reach nothing outside the process, and so are never refused."""


class WhatIf:
    """Pass one as `what_if=` to a run on a fork, and read its counts afterwards.

    Args:
        reuse: Serve a call that an ancestor made after the cut with the result that it got.
        allow_live: If false, any other call raises `LiveCallError`, even one that is read only.
    """

    def __init__(self, *, reuse: bool = True, allow_live: bool = True) -> None:
        self.reuse, self.allow_live = reuse, allow_live
        self.reused = 0
        self.live = 0
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<WhatIf: {self.reused} reused, {self.live} live>"


class _Made(NamedTuple):
    record: EffectRecord
    who: tuple[str, str]
    answers: frozenset[tuple[str, str]]
    was_reused: bool
    stands: bool = True


_Pool = dict[str, list[_Made]]
_Place = tuple[str, str, str]
"""A branch's seed, a task, and one of its effects or subgraph calls; or "" for the whole task."""


class Fork:
    """One run's view of its thread's ancestors. The caller holds the thread's lock."""

    def __init__(
        self,
        repository: ThreadRepository,
        lineage: Callable[[], list[Segment]],
        what_if: WhatIf | None,
    ) -> None:
        self._repository, self._lineage, self._what_if = repository, lineage, what_if
        self._pools: list[_Pool] = []  # the nearest ancestor's first
        self._counters: set[str] = set()
        self._graph_callers: set[str] = set()
        self.overlay: OverlayStore | None = None

    def _stretches(self) -> Iterator[tuple[Segment, Segment]]:
        """Each branch's own events, and those of its parent after the cut."""
        for branch, parent in pairwise(self._lineage()):
            # A rewind's parent is the stretch of the same thread that it left behind.
            is_rewind = branch.thread == parent.thread
            stop = branch.start - 1 if is_rewind else self._repository.locate(parent.thread).offset
            yield branch, Segment(parent.thread, parent.stop + 1, stop)

    def prepare(self, codec: Codec, *, is_experiment: bool) -> None:
        """Read what the ancestors can serve, and what an experiment has written to the store."""
        own: list[list[_Made]] = []
        for branch, rest in self._stretches():
            own.append(self._finished(branch))
            later = self._finished(rest)
            if self._what_if is None or self._what_if.reuse:
                pool: _Pool = {}
                for made in later:
                    if made.stands:
                        pool.setdefault(made.record.name, []).append(made)
                # Each result stands for one call, on all the way to this branch.
                for used in (made for each in own for made in each if made.was_reused):
                    _remove(pool, used)
                self._pools.append(pool)
        if is_experiment:
            self.overlay = OverlayStore(None)
            for record in reversed(list(self._store_writes())):
                self.overlay.apply(record.name, codec.decode(record.args))

    def _store_writes(self) -> Iterator[EffectRecord]:
        """Those of this experiment and of any that it was forked from, the newest first."""
        for branch, _ in self._stretches():
            yield from reversed(
                [
                    record
                    for _, body, after in self._scan(branch)
                    if after.is_experiment and type(body) is EffectFinished
                    if body.name.startswith("store.") and body.outcome == "returned"
                    if not (record := _task(after, body).effects[body.call]).read_only
                ]
            )

    def _scan(self, segment: Segment) -> Iterator[tuple[Any, Any, Projection]]:
        return self._repository.scan(*segment) if segment.start <= segment.stop else iter(())

    def _finished(self, segment: Segment) -> list[_Made]:
        """Every outcome, in order. One that a failed attempt threw away does not stand.

        But under a failure that a handler or a subgraph's caller went on from, all do: a branch
        must spend its attempts on the same errors to come the same way.
        """
        found: list[tuple[_Made, list[_Place]]] = []
        latest: dict[_Place, _Made] = {}
        accepted: set[_Place] = set()
        for _, body, after in self._scan(segment):
            if type(body) is EffectFinished and body.outcome in ("returned", "raised"):
                task, is_reused = _task(after, body), body.origin == "reused"
                made = _Made(
                    task.effects[body.call], _who(task), _answers(task, body.call), is_reused
                )
                found.append((made, list(_outwards(after, body.ns, body.task, body.call))))
                latest[after.seed, body.task, body.call] = made
                self._counters.update(after.counters)
            elif type(body) is RunStarted and body.caller:
                ns, task_id, _, scope = body.caller
                self._graph_callers.update(_names_around(after.frames[ns].tasks[task_id], scope))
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
            made._replace(stands=latest.get(places[0]) is made or not accepted.isdisjoint(places))
            for made, places in found
        ]

    @cached_property
    def _left(self) -> list[EffectRecord]:
        """The ancestors' at-most-once calls that nobody on the way here has been asked about."""
        left: dict[str, EffectRecord] = {}
        asked: set[str | None] = set()
        for branch, rest in self._stretches():
            asked.update(b.replaces for _, b, _ in self._scan(branch) if type(b) is EffectStarted)
            for _, body, after in self._scan(rest):
                if type(body) is EffectStarted and body.at_most_once:
                    left[body.idempotency_key] = _task(after, body).effects[body.call]
        return [record for key, record in left.items() if key not in asked]

    def add_evidence(
        self, call: Call, seen: Evidence, calls: CallMatcher, redigest: Redigest, codec: Codec
    ) -> Evidence:
        projection, task, record = calls.projection, calls.task, seen.record
        if not projection.is_experiment:
            if call.kind == "at_most_once":
                seen = seen._replace(left=seen.left or calls.among(call, self._left))
            return seen._replace(reusable=self._reusable(call, calls, redigest))
        if self.overlay is not None and call.name.startswith("store."):
            if call.kind != "read_only":
                return Evidence(record, seen.is_spoiled)  # It goes no further than the overlay.
            if self.overlay.touches(call.name, codec.decode(call.args)):
                return seen
        scopes = (child.scope for child in task.children.values())
        is_paused = record is not None and record.status == "suspended"
        return seen._replace(
            reusable=self._reusable(call, calls, redigest),
            is_experiment=True,
            is_allowed=is_paused and record is not None and record.last_seed == projection.seed,
            runs_graph=call.name in self._graph_callers
            or (record is not None and any(is_inside(task, each, [call.id]) for each in scopes)),
        )

    def _reusable(self, call: Call, calls: CallMatcher, redigest: Redigest) -> EffectRecord | None:
        """The nearest ancestor that made a call speaks for it."""
        counters = {*self._counters, *calls.projection.counters}
        who, answers = _who(calls.task), _answers(calls.task, call.id)
        for pool in self._pools:
            distances: dict[int, tuple[bool, int]] = {}
            for at, (record, maker, given, *_) in enumerate(entries := pool.get(call.name, ())):
                # A fork may differ from its parent in anything, as after an edit.
                is_alike = given == answers and is_same(call, record, counters, edited=True)
                if is_alike and has_same_args(call, record, redigest):
                    # The same task's result if there is one, so that no race decides who gets it.
                    distances[at] = (
                        maker != who,
                        len(differences(record.hints, call.hints, counters)),
                    )
                    if not any(distances[at]):
                        break
            if distances:
                return entries[min(distances, key=distances.__getitem__)].record
        return None

    def reuse(self, record: EffectRecord) -> CallOutcome:
        for entries in (pool.get(record.name, []) for pool in self._pools):
            if (
                at := next((i for i, m in enumerate(entries) if m.record is record), None)
            ) is not None:
                del entries[at]
        if self._what_if is not None:
            with self._what_if._lock:
                self._what_if.reused += 1
        assert record.settled
        return CallOutcome(record.settled, record.value, record.failed)

    def _is_free(self, call: Call) -> bool:
        return call.name in _FREE or (self.overlay is not None and call.name.startswith("store."))

    def admit(self, call: Call) -> None:
        if self._what_if is not None and not (self._what_if.allow_live or self._is_free(call)):
            raise LiveCallError(
                f"{call.name}({brief(call.args)}) has no result to reuse, and live calls are"
                " refused. Run again without that limit: an experiment then asks before any call"
                " that could change the world."
            )

    def count_live(self, call: Call) -> None:
        if self._what_if is not None and not self._is_free(call):
            with self._what_if._lock:
                self._what_if.live += 1


def _task(projection: Projection, body: EffectStarted | EffectFinished) -> Task:
    return projection.frames[body.ns].tasks[body.task]


def _who(task: Task) -> tuple[str, str]:
    return task.node, digest(task.arg)


def _answers(task: Task, call: str) -> frozenset[tuple[str, str]]:
    """The digests of the questions that were asked inside a call, each with its answer's."""
    return frozenset(
        (question.digest, digest(question.answer))
        for question in task.questions.values()
        if question.status == "answered" and is_inside(task, question.scope, [call])
    )


def _names_around(task: Task, scope: str) -> Iterator[str]:
    while (record := task.effects.get(scope.partition("/")[0])) is not None:
        yield record.name
        scope = record.scope


def _remove(pool: _Pool, used: _Made) -> None:
    entries, record = pool.get(used.record.name, []), used.record
    alike = [at for at, made in enumerate(entries) if made.record.digest == record.digest]

    def distance(at: int) -> tuple[bool, ...]:
        other = entries[at].record
        return other.key != record.key, other.traits != record.traits, entries[at].who != used.who

    if alike:
        del entries[min(alike, key=distance)]


def _outwards(projection: Projection, ns: str, task: str, call: str) -> Iterator[_Place]:
    """A call, its task, and the subgraph calls and tasks around them."""
    yield from ((projection.seed, task, call), (projection.seed, task, ""))
    if caller := projection.frames[ns].caller:
        yield from _outwards(projection, *caller[:3])

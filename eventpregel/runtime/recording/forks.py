"""What a fork or a rewind knows of the history that it left: the calls made there after the cut.

An experiment is served those calls' results. A real thread only asks before it repeats one that
may be made at most once.
"""

import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Final

from eventpregel.core.calls.decision import Call, Evidence
from eventpregel.core.calls.evidence import left_behind
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.calls.scopes import calls_around, is_inside
from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, EffectStarted, RunStarted
from eventpregel.core.projection import EffectRecord, Projection, Task
from eventpregel.core.renaming import renamed_record
from eventpregel.core.values.plain import brief
from eventpregel.core.values.trees import Codec
from eventpregel.log.checkpoints import ancestry, migrations
from eventpregel.log.repository import Segment, ThreadRepository
from eventpregel.runtime.drivers.flows import Flow, Offload
from eventpregel.runtime.recording.ancestors import (
    Ancestor,
    Events,
    PastResult,
    results_in,
)
from eventpregel.runtime.recording.protocol import CallOutcome

if TYPE_CHECKING:
    from eventpregel.log.stores.overlay import OverlayStore

FREE: Final = frozenset({"now", "random", "uuid4", "cache.get"})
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


class Fork:
    """One run's view of its thread's ancestors. The caller holds the thread's lock."""

    waits_to_retry = True

    def __init__(
        self,
        repository: ThreadRepository,
        lineage: Callable[[], list[Segment]],
        what_if: WhatIf | None,
    ) -> None:
        self._repository, self._lineage, self._what_if = repository, lineage, what_if
        self._ancestors: list[Ancestor] = []  # the nearest first
        self._offered: tuple[Ancestor, int] | None = None
        self._counters: dict[str, list[str]] = {}
        self._graph_callers: set[str] = set()  # the names of effects that ran a graph
        self._store_calls: dict[str, list[EffectRecord]] = {}  # by the name of one around them
        self._left: list[EffectRecord] | None = None
        self.overlay: OverlayStore | None = None
        self._unforeseen: OverlayStore | None = None  # the writes that outdate an ancestor's reads

    def _stretches(self) -> Iterator[tuple[Segment, Segment]]:
        """Each branch's own events, and those of its parent after the cut."""
        for branch, parent in pairwise(self._lineage()):
            # A rewind's parent is the stretch of the same thread that it left behind.
            is_rewind = branch.thread == parent.thread
            stop = branch.start - 1 if is_rewind else self._head(parent.thread)
            yield branch, Segment(parent.thread, parent.stop + 1, stop)

    def prepare(self, codec: Codec, *, is_experiment: bool) -> None:
        """Read what the ancestors can serve, and what an experiment has written to the store."""
        used: list[PastResult] = []  # served on the way here, by an ancestor yet to be found
        for branch, rest in self._stretches():
            used += (result for result in results_in(self._scan(branch)) if result.was_reused)
            later = [each for each in results_in(self._noting(self._scan(rest))) if each.stands]
            if self._what_if is None or self._what_if.reuse:
                self._ancestors.append(ancestor := Ancestor(later))
                used = [result for result in used if not ancestor.take_source(result)]
                used += (result for result in later if result.was_reused)
        if is_experiment:
            from eventpregel.log.stores.overlay import OverlayStore

            self.overlay = self._unforeseen = OverlayStore(None)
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

    def _scan(self, segment: Segment) -> Events:
        return self._repository.scan(*segment) if segment.start <= segment.stop else ()

    def _noting(self, events: Events) -> Events:
        """Learn, in passing, what the ancestors' effects did inside."""
        for row, body, after in events:
            if type(body) is RunStarted and body.caller:
                ns, task_id, _, scope = body.caller
                task = after.frames[ns].tasks[task_id]
                self._graph_callers.update(task.effects[c].name for c in calls_around(task, scope))
            elif type(body) is EffectFinished:
                task = _task(after, body)
                record = task.effects[body.call]
                for name in body.changed:
                    self._counters.setdefault(name, []).append(body.name)
                for call in calls_around(task, record.scope) if is_on_store(record) else ():
                    self._store_calls.setdefault(task.effects[call].name, []).append(record)
            yield row, body, after

    def look_back(self) -> Flow[None]:
        """Read what `add_evidence` needs for an at-most-once call. Most runs never do."""
        if self._left is None:
            self._left = yield Offload(self._read_left)

    def _read_left(self) -> list[EffectRecord]:
        """The at-most-once calls off the way here that nobody on it has been asked about.

        They are in this thread or its ancestors, even those that a rewind has gone back past.
        """
        newest, *older = self._lineage()
        left: dict[str, EffectRecord] = {}
        asked: set[str | None] = set()
        for thread, _, _ in ancestry(self._repository, newest.thread) if older else ():
            for row, body, after in self._scan(Segment(thread, 0, self._head(thread))):
                if type(body) is not EffectStarted:
                    continue
                is_on_the_way = (thread == newest.thread and row.offset >= newest.start) or any(
                    each.thread == thread and each.start <= row.offset <= each.stop
                    for each in older
                )
                if is_on_the_way:
                    asked.add(body.replaces)
                elif body.at_most_once:
                    left[body.idempotency_key] = _task(after, body).effects[body.call]
        records = [record for key, record in left.items() if key not in asked]
        for migration in migrations(self._repository, newest.thread) if records else ():
            records = [renamed_record(record, migration) for record in records]
        return records

    def _head(self, thread: str) -> int:
        return self._repository.locate(thread).offset

    def add_evidence(
        self, call: Call, seen: Evidence, calls: CallMatcher, codec: Codec
    ) -> Evidence:
        """Add what the ancestors hold about a call that its own task cannot serve."""
        if calls.projection.is_experiment:
            return self._in_experiment(call, seen, calls, codec)
        if call.kind == "at_most_once":
            assert self._left is not None
            seen = seen._replace(left=seen.left or left_behind(calls, call, self._left))
        return seen._replace(reusable=self._reusable(call, calls)) if self._ancestors else seen

    def _in_experiment(
        self, call: Call, seen: Evidence, calls: CallMatcher, codec: Codec
    ) -> Evidence:
        task, record, seed = calls.task, seen.record, calls.projection.seed
        if is_on_store(call) and call.kind != "read_only":
            return Evidence(record, seen.is_spoiled)  # It goes no further than the overlay.
        scopes = (child.scope for child in task.children.values())
        has_run_graph = record is not None and any(is_inside(task, s, [call.id]) for s in scopes)
        return seen._replace(
            reusable=None if self._is_outdated(call, codec) else self._reusable(call, calls),
            is_experiment=True,
            is_allowed=bool(record and (record.status, record.last_seed) == ("suspended", seed)),
            runs_graph=has_run_graph or call.name in self._graph_callers,
        )

    def _is_outdated(self, call: Call, codec: Codec) -> bool:
        """Whether the experiment has written to an item of the store that this call reads."""
        reads: list[Call | EffectRecord] = [call] if is_on_store(call) else []
        return self._unforeseen is not None and any(
            self._unforeseen.touches(read.name, codec.decode(read.args))
            for read in (*reads, *self._store_calls.get(call.name, ()))
        )

    def _reusable(self, call: Call, calls: CallMatcher) -> EffectRecord | None:
        """The nearest ancestor that made a call speaks for it."""
        own = calls.projection.counters
        counters = {
            n: [*own.get(n, ()), *self._counters.get(n, ())] for n in {*own, *self._counters}
        }
        for ancestor in self._ancestors:
            if (number := ancestor.find(call, calls, counters)) is not None:
                self._offered = ancestor, number
                return ancestor.record(number)
        return None

    def reuse(self, record: EffectRecord) -> CallOutcome:
        """Use up the result that `add_evidence` has just offered."""
        assert self._offered is not None
        ancestor, number = self._offered
        ancestor.take(number)
        if self._what_if is not None:
            with self._what_if._lock:
                self._what_if.reused += 1
        assert record.settled
        counted = [name for name, effects in self._counters.items() if record.name in effects]
        return CallOutcome(record.settled, record.value, failed=record.failed, changed=counted)

    def stand_in(self, call: Call, codec: Codec) -> CallOutcome | None:
        """A pretended outcome for a call that cannot be served, if one was provided for."""
        return None

    def _is_free(self, call: Call) -> bool:
        return call.name in FREE or (self.overlay is not None and is_on_store(call))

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


def is_on_store(call: Call | EffectRecord) -> bool:
    return call.name.startswith("store.")

"""From a recording to the checks that a replay makes.

Each check holds the state just before one recorded event, and what that event says happened. So
checks do not depend on one another, and crashes, cancellations, edits and the order in which tasks
finished need no re-enacting. A subgraph's checks are handed to the attempt that calls it, since
only that call reveals which graph it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import attrs

from eventpregel.core import events as ev
from eventpregel.core.calls.decision import MODULE
from eventpregel.core.projection import IMPORTED, Frame, Projection, Task, evolved
from eventpregel.log.checkpoints import ancestry
from eventpregel.log.database import Row
from eventpregel.log.event import resolve
from eventpregel.log.repository import Segment, ThreadRepository
from eventpregel.log.writer import Watcher

Caller: TypeAlias = tuple[str, ...]
"""The namespace, task and call that run a subgraph; empty for the root."""


class EventPosition(NamedTuple):
    """Where an event is. `order` sorts those of a fork after those of its ancestors."""

    order: int
    thread: str
    offset: int


@attrs.define
class SubgraphRun:
    """What one attempt's call of a subgraph did."""

    moment: EventPosition
    is_new: bool = False
    checks: "list[Check]" = attrs.Factory(list)
    ending: ev.RunEnded | None = None


@attrs.define
class Check:
    moment: EventPosition
    projection: Projection  # before the event, cut down to its frame
    body: ev.Body | None  # None for an attempt that was cut short
    fields: Mapping[str, Any] = ev.EMPTY
    # For an attempt of a task:
    task: Task | None = None
    attempt: int = 1
    effects: Mapping[str, EventPosition] = ev.EMPTY  # the calls that it started
    calls: Mapping[str, SubgraphRun] = ev.EMPTY
    questions: list[Mapping[str, Any]] = attrs.Factory(list)

    @property
    def frame(self) -> Frame:
        return next(iter(self.projection.frames.values()))


@attrs.define
class _Attempt:
    """What a task has done since its last check."""

    moment: EventPosition
    number: int = 1
    effects: dict[str, EventPosition] = attrs.Factory(dict)
    calls: dict[str, SubgraphRun] = attrs.Factory(dict)


def _cut_down(projection: Projection, frame: Frame, tasks: Sequence[Task]) -> Projection:
    frame = frame.copy(tasks)
    frame.agenda = []
    return evolved(projection, frames={frame.ns: frame}, recent={})


def checked_segments(repository: ThreadRepository, thread: str) -> Iterator[Segment]:
    """Newest first, back to the last migration: other code ran what came before that."""
    for segment in ancestry(repository, thread):
        rows = repository.database.read(*segment, kind=ev.GraphMigrated.kind, reverse=True)
        if (migration := next(rows, None)) is not None:
            yield segment._replace(start=migration.offset)
            return
        yield segment


class ReplayPlan:
    """Reads a thread, with its ancestry, into batches of the root graph's checks."""

    def __init__(self, repository: ThreadRepository, thread: str, watch: Watcher | None) -> None:
        self._repository, self._name, self._watch = repository, thread, watch
        self._ready: list[Check] = []
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._moment = EventPosition(0, thread, 0)
        self._made: Check | None = None

    @cached_property
    def _counters(self) -> Mapping[str, Sequence[str]]:
        """An attempt may have crashed before any call showed which attributes are mere counters."""
        return self._repository.latest(self._name).projection.counters

    def __iter__(self) -> Iterator[list[Check]]:
        for segment in reversed(list(checked_segments(self._repository, self._name))):
            projection = None
            for _, body, projection in self._repository.scan(*segment, before=self._before):
                if self._watch is not None:
                    self._watch(body, projection)
                if self._made is not None:
                    self._after(self._made, body, projection)
                if self._ready and type(body) in (ev.VersionsBumped, ev.RunEnded):
                    batch, self._ready = self._ready, []
                    yield batch
            if projection is not None:
                self._cut_short(projection, projection.root)
        yield self._ready

    def _before(self, row: Row, body: ev.Body, projection: Projection) -> None:
        self._moment = EventPosition(self._moment.order + 1, row.thread, row.offset)
        previous, self._made = self._made, None
        match body:
            case ev.EffectStarted():
                self._attempt(body.ns, body.task).effects[body.call] = self._moment
            case ev.InterruptRaised(task=str(task)):
                asking = previous and isinstance(previous.body, ev.InterruptRaised)
                if previous and asking and previous.task and previous.task.id == task:
                    self._made = previous  # another question of the same attempt
                else:
                    self._end_attempt(projection, body.ns, task, body, body.attempt)
            case ev.TaskWrote() | ev.TaskFailed():
                self._end_attempt(projection, body.ns, body.task, body, body.attempt)
            case ev.WritesRejected():
                self._rejected(projection, body)
            case ev.VersionsBumped() | ev.StepPlanned() | ev.StateEdited():
                self._frame_check(projection, body)
            case ev.RunStarted() | ev.RunEnded():
                self._run_edge(projection, body)
            case ev.Branched() | ev.EffectFinished(origin="replaced"):
                self._cut_short(projection, projection.root)

    def _after(self, check: Check, body: ev.Body, projection: Projection) -> None:
        if type(body) is ev.InterruptRaised:
            check.questions.append(resolve(body, projection))
        elif type(body) is not ev.StepPlanned:
            check.fields = resolve(body, projection)

    def _attempt(self, ns: str, task: str) -> _Attempt:
        attempt = self._attempts.setdefault((ns, task), _Attempt(self._moment))
        attempt.moment = self._moment
        return attempt

    def _call(self, caller: Sequence[str]) -> SubgraphRun:
        return self._attempt(caller[0], caller[1]).calls.setdefault(
            caller[2], SubgraphRun(self._moment)
        )

    def _add(self, frame: Frame, check: Check) -> None:
        self._made = check
        declared = check.projection.graphs.get(frame.graph)
        if declared and IMPORTED in declared.outline and type(check.body) is not ev.RunStarted:
            return  # Imported steps hold no effects, so running them would make live calls.
        if not frame.ns:
            self._ready.append(check)
        elif frame.caller:
            self._call(frame.caller).checks.append(check)

    def _end_attempt(
        self, projection: Projection, ns: str, task_id: str, body: ev.Body | None, number: int = 0
    ) -> None:
        frame = projection.frames[ns]
        task = frame.tasks[task_id]
        for child in projection.children(task):
            self._cut_short(projection, child)
        done = self._attempts.pop((ns, task_id), None) or _Attempt(self._moment)
        before = _cut_down(projection, frame, [task])
        if any(r.traits or r.hints.keys() - {MODULE} for r in task.effects.values()):  # a receiver
            before.counters = {**self._counters, **before.counters}
        check = Check(self._moment if body else done.moment, before, body)
        check.task, check.attempt = check.frame.tasks[task_id], number or done.number
        check.effects, check.calls = done.effects, done.calls
        if type(body) is ev.TaskFailed and body.then != "raise":
            self._attempt(ns, task_id).number = body.attempt + 1
        self._add(frame, check)

    def _cut_short(self, projection: Projection, frame: Frame) -> None:
        """The frame's running attempts end here without an event: paused below, or stopped."""
        for task in frame.tasks.values():
            for child in projection.children(task):
                self._cut_short(projection, child)
            attempt = self._attempts.get((frame.ns, task.id))
            if attempt is not None and (attempt.effects or attempt.calls):
                self._end_attempt(projection, frame.ns, task.id, None)
            self._attempts.pop((frame.ns, task.id), None)
        self._made = None

    def _rejected(self, projection: Projection, body: ev.WritesRejected) -> None:
        tasks = projection.frames[body.ns].tasks
        if len(body.tasks) == 1 and tasks[body.tasks[0]].writes is None:
            self._end_attempt(projection, body.ns, body.tasks[0], body)  # in a router's preview
        else:
            self._frame_check(projection, body)

    def _frame_check(
        self,
        projection: Projection,
        body: ev.VersionsBumped | ev.StepPlanned | ev.StateEdited | ev.WritesRejected,
    ) -> None:
        frame = projection.frames[body.ns]
        by_edit = type(body) is ev.VersionsBumped and (body.cancelled or body.source == "partial")
        if by_edit or type(body) is ev.StateEdited:
            self._cut_short(projection, frame)
        check = Check(self._moment, _cut_down(projection, frame, list(frame.tasks.values())), body)
        check.frame.agenda = list(frame.agenda)
        self._add(frame, check)

    def _run_edge(self, projection: Projection, body: ev.RunStarted | ev.RunEnded) -> None:
        frame = projection.frames.get(body.ns)
        if frame is not None:
            self._cut_short(projection, frame)
        if isinstance(body, ev.RunEnded):
            if frame is not None and frame.caller:
                self._call(frame.caller).ending = body
        elif body.caller:
            call = self._call(body.caller)
            call.is_new, call.ending = call.is_new or body.mode == "input", None
        else:
            self._add(
                projection.root,
                Check(self._moment, _cut_down(projection, projection.root, ()), body),
            )

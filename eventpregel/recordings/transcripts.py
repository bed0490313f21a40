"""What a recording means, as text that is the same whenever the same things happened.

Two recordings of one scenario share hardly a line, since times, ids and chained hashes all differ.
A *transcript* keeps the inputs, calls, results, questions, answers, writes, routes and failures.

The order in which parallel work finished is chance too. So the events of a step are gathered into
*lanes*, one for each task, and inside a task one for each coroutine or thread that made calls. When
the step ends, its lanes are written one after another, in an order that no race decides.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import attrs

from eventpregel.audit.summaries import actor_of, migration_parts
from eventpregel.audit.text import path
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.fold import writes_by_key
from eventpregel.core.joins import is_join
from eventpregel.core.projection import Projection, Task
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import canonical
from eventpregel.core.values.plain import printable
from eventpregel.core.values.trees import Tree
from eventpregel.graph.calls import Recording
from eventpregel.graph.replaying import only_thread, open_recording
from eventpregel.log.checkpoints import ancestry
from eventpregel.log.database import Progress, Row
from eventpregel.log.event import resolve
from eventpregel.log.eventlog import repository_of
from eventpregel.log.repository import ThreadRepository
from eventpregel.recordings.rendering import Essences, Renderer
from eventpregel.replay.tolerance import Masks, Names, Tolerance
from eventpregel.runtime.calls.builtins import CHANCE

_OF_A_REPLY: Final = ("id", "created", "created_at", "system_fingerprint", "usage")
_THEN: Final = {
    "retry": "fails, to be retried",
    "handler": "fails, to be handled",
    "raise": "fails",
}

_Kind: TypeAlias = Literal["tasks", "calls", "questions", "subgraph"]


class _Entry(NamedTuple):
    heading: str
    values: Sequence[Tree] = ()  # one, or none


class _Lanes(NamedTuple):
    """Work that may have run side by side."""

    kind: _Kind
    lanes: "dict[Any, _Parts]"


_Parts: TypeAlias = list[_Entry | _Lanes]


def _lane(parts: _Parts, kind: _Kind, key: Hashable) -> _Parts:
    last = parts[-1] if parts else None
    if not isinstance(last, _Lanes) or last.kind != kind:
        parts.append(last := _Lanes(kind, {}))
    return last.lanes.setdefault(key, [])


def _in_order(parts: _Parts) -> Iterator[_Entry]:
    for part in parts:
        if isinstance(part, _Entry):
            yield part
        elif part.kind == "tasks":  # by step, and then as the barrier applies their writes
            for key in sorted(part.lanes):
                yield from _in_order(part.lanes[key])
        else:
            lanes = [list(_in_order(lane)) for lane in part.lanes.values()]
            if len(lanes) > 1:
                lanes.sort(key=lambda lane: [(e.heading, canonical(list(e.values))) for e in lane])
            for lane in lanes:
                yield from lane


@attrs.define
class _Transcriber:
    tolerance: Tolerance
    _essences: Essences = attrs.Factory(Essences)
    _open: dict[str, _Parts] = attrs.Factory(dict)  # by namespace
    _ranks: dict[str, dict[str, int]] = attrs.Factory(dict)  # by namespace, of its step's tasks
    _merged: dict[str, tuple[Tree, list[Tree]]] = attrs.Factory(dict)  # see `before`

    def take(self) -> Iterator[_Entry]:
        parts, self._open, self._ranks = self._open.get("", []), {}, {}
        return _in_order(parts)

    def _frame(self, projection: Projection, ns: str) -> _Parts:
        """A subgraph's events go where its caller's calls do."""
        frame = projection.frames.get(ns)
        if frame is None or not frame.caller:
            return self._open.setdefault("", [])
        if ns not in self._open:
            outer, task, call, _ = frame.caller
            strand = projection.frames[outer].tasks[task].children[call].strand
            lane = _lane(self._task(projection, outer, task), "calls", strand)
            # In a lane of its own, so that its steps are never sorted among another call's.
            lane.append(own := _Lanes("subgraph", {ns: []}))
            self._open[ns] = own.lanes[ns]
        return self._open[ns]

    def _task(self, projection: Projection, ns: str, task: str) -> _Parts:
        frame = projection.frames[ns]
        if task not in self._ranks.get(ns, ()):
            self._ranks[ns] = {each: rank for rank, each in enumerate(frame.tasks)}
        return _lane(self._frame(projection, ns), "tasks", (frame.plans, self._ranks[ns][task]))

    def _entry(self, heading: str, *values: Tree) -> _Entry:
        return _Entry(
            printable(heading.removesuffix(",")),
            [self.tolerance.apply(self._essences.of(v)) for v in values],
        )

    def before(self, row: Row, body: ev.Body, projection: Projection) -> None:
        """Note the old value and the writes of each key that a barrier is about to merge."""
        if type(body) is ev.VersionsBumped:
            frame = projection.frames[body.ns]
            written = writes_by_key(frame.intent.authors if frame.intent else frame.finished())
            self._merged = {key: (frame.values.get(key, []), written[key]) for key in written}

    def add(self, body: ev.Body, projection: Projection) -> None:
        fields = resolve(body, projection)
        if fields.get("task") is None:
            if entries := list(self._of_a_frame(body, fields, projection)):
                self._frame(projection, fields.get("ns", "")).extend(entries)
            if type(body) is ev.RunEnded and body.ns:
                self._open.pop(body.ns, None)
            return
        task = projection.frames[fields["ns"]].tasks[fields["task"]]
        parts = self._task(projection, fields["ns"], task.id)
        if isinstance(body, ev.EffectStarted | ev.EffectFinished):
            parts = _lane(parts, "calls", task.effects[body.call].strand)
        elif isinstance(body, ev.InterruptRaised | ev.InterruptAnswered):
            parts = _lane(parts, "questions", body.id)
        parts.extend(self._of_a_task(body, fields, task, path(fields["ns"], task.node)))

    def _of_a_task(
        self, body: ev.Body, fields: Mapping[str, Any], task: Task, node: str
    ) -> Iterator[_Entry]:
        match body:
            case ev.EffectStarted():
                args = _arguments(fields["args"])
                yield self._entry(f"{node} calls {body.name}", *([args] if args else []))
            case ev.EffectFinished(outcome="returned") if body.name not in CHANCE:
                yield self._entry(f"{node} gets from {body.name}", _result(fields["result"]))
            case ev.EffectFinished(outcome="raised" | "unstorable"):
                yield self._entry(f"{node} gets an error from {body.name}", body.error)
            case ev.InterruptRaised():
                yield self._entry(f"{node} asks", fields["value"])
            case ev.InterruptAnswered():
                answer = fields["answer"]
                if len(task.questions) > 1:
                    answer = {"answer": answer, "question": task.questions[body.id].value}
                yield self._entry(f"{node} is answered{_by(body)}", answer)
            case ev.TaskFailed():
                yield self._entry(f"{node} {_THEN[body.then]}", body.error)
            case ev.TaskWrote():
                # What START writes is the input again.
                writes = () if task.node == START else fields["writes"]
                who = f"{node}, for the parent graph," if body.to_parent else node
                yield from self._output(who, writes, fields["routes"])

    def _of_a_frame(
        self, body: ev.Body, fields: Mapping[str, Any], projection: Projection
    ) -> Iterator[_Entry]:
        graph = path(fields.get("ns")) or "the graph"
        match body:
            case ev.RunStarted(mode="input"):
                yield self._entry(f"{graph} is given{_by(body)}", fields["input"])
            case ev.RunStarted(mode="command"):
                yield from self._output(f"a command{_by(body)}", fields["writes"], fields["routes"])
            case ev.StateEdited():
                for update in fields["updates"]:
                    author = f" as {path(body.ns, update['node'])}" if update["node"] else ""
                    who = f"an edit{author}{_by(body)}"
                    yield from self._output(who, update["writes"], update["routes"])
            case ev.VersionsBumped():
                for key, value in sorted(fields["values"].items()):
                    if self._is_shown(key) and not self._is_plain(key, value):
                        yield self._entry(f"{graph} merges {key} to", value)
            case ev.InterruptRaised():
                yield self._entry(f"{graph} stops {body.breakpoint} {', '.join(body.nodes)}")
            case ev.WritesRejected():
                yield self._entry(
                    f"{graph} refuses the writes to {', '.join(body.keys)}", body.error
                )
            case ev.GraphMigrated():
                yield self._entry(f"the thread is migrated{_by(body)}", migration_parts(fields, 80))
            case ev.Branched():
                yield self._entry(f"the thread branches after step {projection.root.step}")
            case ev.RunEnded(ns="", status="failed"):
                yield self._entry("the run fails", body.error)
            case ev.RunEnded(ns=""):
                yield self._entry(f"the run is {body.status}")

    def _output(
        self, who: str, writes: Sequence[ev.Write], routes: Sequence[ev.Route]
    ) -> Iterator[_Entry]:
        for key, value in sorted(writes, key=lambda write: write[0]):
            if self._is_shown(key):
                yield self._entry(f"{who} writes {key}", value)
        if targets := sorted({route[1] for route in routes if len(route) == 2}):
            yield self._entry(f"{who} goes to {', '.join(targets)}")
        for _, target, *sent in routes:
            if sent:
                yield self._entry(f"{who} sends to {target}", *sent)

    def _is_shown(self, key: str) -> bool:
        return not is_join(key) and key not in self.tolerance.keys

    def _is_plain(self, key: str, value: Tree) -> bool:
        """Whether a key's new value is clear from its writes: the last, or all of them appended."""
        if key not in self._merged:
            return True
        old, writes = self._merged[key]
        added = [item for write in writes for item in (write if type(write) is list else [write])]
        return same(value, writes[-1]) or (type(old) is list and same(value, old + added))


def _by(body: ev.Body) -> str:
    return f", by {actor}," if (actor := actor_of(body)) is not None else ""


def _arguments(tree: Tree) -> Tree:
    """A request without its server, which a replay does not compare either."""
    is_request = type(tree) is dict and {"method", "server", "path"} <= tree.keys()
    return {key: part for key, part in tree.items() if key != "server"} if is_request else tree


def _result(tree: Tree) -> Tree:
    """A response without its headers, and a model's reply without its chunks and accounting."""
    if type(tree) is not dict:
        return tree
    if {"reply", "chunks"} <= tree.keys():
        return tree["reply"]
    if not {"status", "headers"} <= tree.keys():
        return tree
    kept = {key: part for key, part in tree.items() if key not in ("headers", "events")}
    for key, body in kept.items():
        if type(body) is dict and {"model", "usage"} <= body.keys():
            kept[key] = {name: part for name, part in body.items() if name not in _OF_A_REPLY}
    return kept


def transcript_lines(
    repository: ThreadRepository,
    thread: str,
    tolerance: Tolerance,
    progress: Progress | None = None,
) -> Iterator[str]:
    """Headings start at the margin, and the parts of their values are indented."""
    transcriber, renderer = _Transcriber(tolerance), Renderer()

    def lines() -> Iterator[str]:
        for heading, values in transcriber.take():
            yield from renderer.lines(f"{heading}:", values[0], heading) if values else [heading]

    for segment in reversed(list(ancestry(repository, thread))):
        for _, body, projection in repository.scan(*segment, before=transcriber.before):
            if isinstance(body, ev.Branched | ev.StateEdited | ev.GraphMigrated):
                yield from lines()
            transcriber.add(body, projection)
            if isinstance(body, ev.VersionsBumped | ev.RunStarted | ev.RunEnded) and not body.ns:
                yield from lines()
            if progress:
                progress(1)
    yield from lines()


def transcript(
    recording: Recording, thread: object = None, *, ignore: Names = None, mask: Masks = None
) -> str:
    """What happened in a thread, as text with no times, hashes or made-up ids.

    `recording`, `thread`, `ignore` and `mask` are as for `replay`.
    """
    tolerance = Tolerance.of(ignore, mask)
    with open_recording(recording) as (log, exported):
        lines = transcript_lines(repository_of(log), only_thread(log, exported, thread), tolerance)
        return "".join(f"{line}\n" for line in lines)

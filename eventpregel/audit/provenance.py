"""Linking each write to what led to it, in one pass that follows the fold.

A `Link` points only at its causes, so whatever led nowhere is freed as the pass goes on. Links
that lie more than `depth` barriers back are cut short, which bounds what a long loop keeps.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.projection import Frame, Projection, Trigger
from eventpregel.core.renaming import Renames
from eventpregel.core.values.trees import TAG
from eventpregel.log.event import resolve


class Seen(NamedTuple):
    """An event, with its fields as whole trees."""

    order: int  # Offsets start again in a fork; this does not.
    thread: str
    offset: int
    at: str
    body: ev.Body
    fields: dict[str, Any]


@attrs.define(eq=False)
class Link:
    """A task's writes, an input, an edit, or someone's decision to go on."""

    event: Seen
    causes: Sequence["Link"] = ()
    triggers: Sequence[Trigger] = ()
    used: Sequence[Seen] = ()
    origin: "Link | None" = attrs.field(init=False)  # the latest input that it goes back to
    contributes: bool = False  # to the value being traced
    cut: bool = False

    @origin.default
    def _origin(self) -> "Link | None":
        inputs = [cause.origin or cause for cause in self.causes if cause.origin or cause.is_input]
        return max(inputs, key=lambda link: link.event.order, default=None)

    @property
    def is_input(self) -> bool:
        body = self.event.body
        return type(body) is ev.RunStarted and body.mode == "input" and not body.caller

    def shorten(self) -> None:
        if any(cause is not self.origin for cause in self.causes):
            self.causes, self.cut = [self.origin] if self.origin else [], True


@attrs.define
class _TaskLinks:
    causes: list[Link] = attrs.Factory(list)
    used: dict[object, Seen] = attrs.Factory(dict)
    result: Sequence[Link] = ()
    writes: Sequence[ev.Write] = ()


@attrs.define
class _FrameLinks:
    """The links behind each part of a `Frame`."""

    agenda: list[Sequence[Link]] = attrs.Factory(list)
    tasks: dict[str, _TaskLinks] = attrs.Factory(dict)
    intent: _TaskLinks | None = None
    writers: dict[str, Sequence[Link]] = attrs.Factory(dict)
    interventions: list[Link] = attrs.Factory(list)  # since the last step ended
    last_step: Sequence[Link] = ()
    barriers: deque[Sequence[Link]] = attrs.Factory(deque)
    caller: _TaskLinks | None = None


class Tracer:
    """Give it a thread's lineage, oldest event first, until it `has_found` the `writers` of `key`.

    `ns` and `key` are the names after `migrations`, which are all those in the lineage.
    """

    def __init__(
        self, ns: str, key: str, depth: int | None, migrations: Sequence[ev.GraphMigrated] = ()
    ) -> None:
        self._depth, self._count = depth, 0
        self._trails = {"": _FrameLinks()}
        self._later: list[tuple[str, str, bool]] = []  # after each migration, and if it had a part
        for migration in reversed(migrations):
            entry = next((e for e in migration.frames if e.get("to", e["ns"]) == ns), {})
            old = next((old for old, new in entry.get("keys", {}).items() if new == key), key)
            self._later.append((ns, key, old != key or key in entry.get("values", ())))
            ns, key = entry.get("ns", ns), old
        self._ns, self._key = ns, key

    def writers(self) -> Sequence[Link]:
        return self._trails[self._ns].writers.get(self._key, ())

    def has_found(self, version: int, after: Projection) -> bool:
        frame = after.frames.get(self._ns)
        is_there = frame is not None and frame.versions.get(self._key) == version
        return is_there and not any(has_part for _, _, has_part in self._later)

    def feed(self, body: ev.Body, after: Projection) -> None:
        match body:
            case ev.StepPlanned():
                self._planned(body)
            case ev.VersionsBumped():
                self._barrier(body, after)
            case ev.TaskWrote():
                self._wrote(body, after)
            case ev.RunStarted():
                self._started(body, after)
            case ev.StateEdited():
                self._intend(self._trails[body.ns], Link(self._see(body, after)), after, body.ns)
            case ev.GraphMigrated():
                self._migrated(body, after)
            case ev.Branched():
                link = Link(self._see(body, after))
                for trail in self._trails.values():
                    trail.interventions.append(link)
            case ev.RunEnded(status="done") if body.ns:
                self._returned(body.ns, after)
            case ev.EffectStarted() | ev.EffectFinished():
                self._use(body.task, (body.kind, body.call), body, after)
            case ev.InterruptRaised() | ev.InterruptAnswered() if body.task:
                self._use(body.task, (body.kind, body.id), body, after)
            case ev.TaskFailed():
                self._use(body.task, after.offset, body, after)

    def _see(self, body: ev.Body, after: Projection) -> Seen:
        self._count += 1
        return Seen(self._count, after.thread, after.offset, after.at, body, resolve(body, after))

    def _use(self, task: str, slot: object, body: Any, after: Projection) -> None:
        self._trails[body.ns].tasks[task].used[slot] = self._see(body, after)

    def _migrated(self, body: ev.GraphMigrated, after: Projection) -> None:
        self._ns, self._key, _ = self._later.pop()
        seen = self._see(body, after)
        for entry in (entry for entry in seen.fields["frames"] if entry["ns"] in self._trails):
            trail = self._trails[entry["to"]] = self._trails.pop(entry["ns"])
            new = Renames(entry)
            trail.writers = new.keyed(trail.writers)
            for task in filter(None, (*trail.tasks.values(), trail.intent)):
                task.writes = new.writes(task.writes)
            if self._key in (*entry["keys"].values(), *entry["values"]):
                link = Link(seen, trail.writers.get(self._key, ()))
                link.contributes = self._key in entry["values"]
                trail.writers[self._key] = [link]
            for key in entry["dropped"]:
                trail.writers.pop(key, None)

    def _started(self, body: ev.RunStarted, after: Projection) -> None:
        if body.ns and after.frames[body.ns].checkpoint is None:
            self._trails[body.ns] = _FrameLinks()
        trail = self._trails[body.ns]
        causes: list[Link] = []
        if body.caller:
            outer = self._trails[body.caller[0]]
            trail.caller = outer.tasks[body.caller[1]]
            causes = [*trail.caller.causes, *outer.interventions]
        link = Link(self._see(body, after), causes)
        if body.mode == "input":
            trail.interventions = []
        if body.mode == "input" or body.writes or body.routes:
            self._intend(trail, link, after, body.ns)
        elif body.mode == "continue" and not body.ns:  # A command's answers speak for themselves.
            trail.interventions.append(link)

    def _intend(self, trail: _FrameLinks, link: Link, after: Projection, ns: str) -> None:
        intent = after.frames[ns].intent
        assert intent is not None
        writes = [write for author in intent.authors for write in author.writes or ()]
        trail.intent = _TaskLinks(result=[link], writes=writes)

    def _planned(self, body: ev.StepPlanned) -> None:
        trail, tasks, taken = self._trails[body.ns], {}, set()
        for planned in body.tasks:
            task = tasks[planned["id"]] = trail.tasks.get(planned["id"]) or _TaskLinks()
            for _, _, index in planned["triggers"]:
                task.causes += trail.agenda[index]
                taken.add(index)
        trail.tasks = tasks
        trail.agenda = [links for index, links in enumerate(trail.agenda) if index not in taken]

    def _wrote(self, body: ev.TaskWrote, after: Projection) -> None:
        trail, record = self._trails[body.ns], after.frames[body.ns].tasks[body.task]
        task = trail.tasks[body.task]
        task.writes = record.writes or ()
        if body.node == START and not task.used:  # It only hands the input on.
            task.result = task.causes
        else:
            causes, used = [*task.causes, *trail.interventions], sorted(task.used.values())
            task.result = [Link(self._see(body, after), causes, record.triggers, used)]
        if body.to_parent:
            trail.last_step = task.result

    def _returned(self, ns: str, after: Projection) -> None:
        trail = self._trails[ns] if ns in after.frames else self._trails.pop(ns)
        if trail.caller is not None:
            trail.caller.causes += [*trail.last_step, *trail.writers.get(self._key, ())]

    def _barrier(self, body: ev.VersionsBumped, after: Projection) -> None:
        trail, frame = self._trails[body.ns], after.frames[body.ns]
        displaced = [link for task in body.cancelled for link in trail.tasks.pop(task).causes]
        for index in reversed(body.unscheduled):
            displaced += trail.agenda.pop(index)
        if body.source in ("loop", "partial"):
            authors = {id: trail.tasks.pop(id) for id in list(trail.tasks) if id not in frame.tasks}
            routed = {id: author.result for id, author in authors.items()}
            trail.last_step = [link for author in authors.values() for link in author.result]
            if body.source == "loop":
                trail.interventions = []
            self._age(trail, trail.last_step)
        else:
            authors = {"": trail.intent} if trail.intent and body.source != "fork" else {}
            given = [link for author in authors.values() for link in author.result]
            if body.source != "input":  # What an edit schedules again is still owed to the past.
                trail.interventions += given
                self._age(trail, given)
                given = given + displaced
            routed = {due.origin: given for due in frame.agenda}
        trail.intent = None
        kinds = after.graphs[frame.graph].outline["channels"]
        self._note_writers(trail, body, authors.values(), kinds)
        self._schedule(trail, frame, routed, kinds)

    def _note_writers(
        self, trail: _FrameLinks, body: ev.VersionsBumped, authors: Iterable[_TaskLinks], kinds: Any
    ) -> None:
        fresh: dict[str, list[Link]] = {}
        overwritten = False
        for author in authors:
            for key, tree in author.writes:
                fresh.setdefault(key, []).extend(author.result)
                if key == self._key and type(tree) is dict and tree.get(TAG) == "overwrite":
                    overwritten = True
        for key, links in fresh.items():
            earlier = trail.writers.get(key, ())
            if key == self._key:
                if key not in body.channels:
                    continue
                reduced = kinds.get(key) == "BinaryOperatorAggregate" and not overwritten
                _contribute(links, earlier if reduced or body.channels[key][1] == "extend" else ())
            is_join = kinds.get(key) == "NamedBarrierValue"
            trail.writers[key] = [*earlier, *links] if is_join else links

    def _schedule(
        self, trail: _FrameLinks, frame: Frame, routed: dict[str, Sequence[Link]], kinds: Any
    ) -> None:
        woken = []
        for due in frame.agenda[len(trail.agenda) :]:
            if due.via == "channel":
                woken.append(due.source)
                trail.agenda.append(trail.writers.get(due.source, ()))
            else:
                trail.agenda.append(routed.get(due.origin, ()))
        for key in woken:
            if kinds.get(key) == "NamedBarrierValue" and key != self._key:
                trail.writers.pop(key, None)

    def _age(self, trail: _FrameLinks, links: Sequence[Link]) -> None:
        if self._depth is not None:
            trail.barriers.append(links)
            if len(trail.barriers) >= self._depth:
                for link in trail.barriers.popleft():
                    link.shorten()


def _contribute(writers: Sequence[Link], earlier: Sequence[Link]) -> None:
    """Mark a value's writers. With a reducer, it also rests on those who wrote before them."""
    for link in writers:
        link.contributes = True
    if earlier:
        writers[0].causes = [*writers[0].causes, *earlier]

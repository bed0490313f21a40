"""The barrier ends a step: it merges the step's writes into one `versions_bumped` event.

An input, a command or an edit takes effect in the same way. The barrier runs reducers, but changes
nothing: the state moves only when its event is folded.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from eventpregel.core import structs
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import InvalidUpdateError, UnstorableValueError
from eventpregel.core.events import Source, VersionsBumped
from eventpregel.core.fold import writes_by_key
from eventpregel.core.merging import Merged, describe, merge
from eventpregel.core.planner import take_match
from eventpregel.core.projection import Frame, PendingUpdate, Task, Trigger
from eventpregel.core.topology import Topology
from eventpregel.core.values.trees import Codec, Tree

Check = Callable[[Mapping[str, Tree], Mapping[str, Tree], Codec], None]
"""Given the present values and the changed ones, raises `Rejected` if they are invalid."""


class Rejected(Exception):
    """Writes to `keys` cannot be applied. `tasks` made them, and `error` says why."""

    def __init__(self, error: Exception, keys: Sequence[str], tasks: Sequence[Task] = ()) -> None:
        self.error, self.keys, self.tasks = error, keys, tasks


@structs.frozen
class Barrier:
    topology: Topology
    codec: Codec
    check: Check | None = None
    compact: bool = True

    def close_step(
        self, frame: Frame, source: Source = "loop", untracked: Collection[str] = ()
    ) -> VersionsBumped:
        """Apply the finished tasks: all of a step, or (`partial`) those that an edit finds done."""
        authors = frame.finished()
        if len(authors) == 1 and source == "loop" and not (untracked or self.check):
            taken = self.taken(authors[0].writes or ())
            was_woken = self.topology.subscribers and _triggering(authors[0].triggers)
            if taken is not None and not was_woken:
                bumps = {}
                for key in taken:
                    bumps[key] = (frame.versions.get(key, 0) + 1, "take")
                return VersionsBumped(frame.ns, frame.step + 1, bumps)
        consumed = _triggering(due for task in authors for due in task.triggers)
        ends_step = source == "loop"
        merged = self._merge(frame, authors, consumed, age=ends_step)
        woke = self._woken(merged, untracked)
        may_finish = ends_step and self.topology.finishing and not (woke or frame.agenda)
        if may_finish and not any(task.routes for task in authors):
            merged = self._merge(frame, authors, consumed, age=True, finish=True)
            woke = self._woken(merged, untracked)
        return self._event(frame, source, authors, merged, woke)

    def apply_intent(
        self, frame: Frame, intent: PendingUpdate, untracked: Collection[str] = ()
    ) -> VersionsBumped:
        """Apply an input, a command or an edit, and drop the pending work that it replaces."""
        cancelled, unscheduled = displaced(frame, intent, self.topology.deferred)
        dropped = [frame.agenda[index] for index in unscheduled]
        dropped += [due for task in cancelled for due in task.triggers]
        age = intent.source == "input" or intent.mode in ("stand_in", "clear")
        age = age and len(cancelled) == len(frame.tasks)
        merged = self._merge(frame, intent.authors, _triggering(dropped), age=age)
        event = self._event(
            frame, intent.source, intent.authors, merged, self._woken(merged, untracked)
        )
        return attrs.evolve(event, cancelled=[t.id for t in cancelled], unscheduled=unscheduled)

    def preview(
        self, frame: Frame, authors: Sequence[Task], *, age: bool = False
    ) -> dict[str, Tree]:
        """The values that `authors` alone would change, unlogged. `MISSING` marks one emptied."""
        changed = {}
        for key, writes in self._written(frame, authors, age).items():
            if key in self.topology.channels:
                merged = self._merge_key(frame, key, writes, authors)
                if merged is not None:
                    changed[key] = merged.shown
        return changed

    def taken(self, writes: Sequence[Any]) -> dict[str, Tree] | None:
        """A quick `preview` for the usual step, whose keys have no reducer. None for any other."""
        taken, plain = {}, self.topology.plain
        for key, tree in writes:
            if key not in plain or key in taken:
                return None
            taken[key] = tree
        return None if self.topology.ageing else taken

    def _written(self, frame: Frame, authors: Sequence[Task], age: bool) -> dict[str, list[Tree]]:
        """The writes by key. With `age`, the channels that last one step are told it is over."""
        written = writes_by_key(authors)
        if age:
            for key in self.topology.ageing:
                if key in frame.values:
                    written.setdefault(key, [])
        return written

    def _merge(
        self,
        frame: Frame,
        authors: Sequence[Task],
        consumed: Collection[str],
        *,
        age: bool,
        finish: bool = False,
    ) -> dict[str, Merged]:
        topology = self.topology
        written = self._written(frame, authors, age)
        for key in consumed:
            written.setdefault(key, [])
        if finish:
            for key in topology.finishing:
                written.setdefault(key, [])
        changes = {}
        for key, writes in written.items():
            if key in topology.channels and key not in topology.untracked:
                merged = self._merge_key(frame, key, writes, authors, key in consumed, finish)
                if merged is not None:
                    changes[key] = merged
        if self.check is not None and changes:
            self.validate(frame, authors, {key: new.shown for key, new in changes.items()})
        return changes

    def _merge_key(
        self,
        frame: Frame,
        key: str,
        writes: Sequence[Tree],
        authors: Sequence[Task],
        consume: bool = False,
        finish: bool = False,
    ) -> Merged | None:
        try:
            return merge(
                self.topology, frame, key, writes, self.codec, consume=consume, finish=finish
            )
        except Exception as error:
            culprits = [task for task in authors for name, _ in task.writes or () if name == key]
            if len(writes) > 1 and not isinstance(error, InvalidUpdateError):
                culprits = [culprits[self._first_to_fail(frame, key, writes)]]
            raise Rejected(blame(error, key, culprits), [key], culprits) from None

    def _first_to_fail(self, frame: Frame, key: str, writes: Sequence[Tree]) -> int:
        """Which write the reducer raised on, so that the rest of a fan-out stays finished."""
        low, high = 0, len(writes) - 1
        while low < high:
            middle = (low + high) // 2
            try:
                merge(self.topology, frame, key, writes[: middle + 1], self.codec)
            except Exception:
                high = middle
            else:
                low = middle + 1
        return low

    def validate(self, frame: Frame, authors: Sequence[Task], changed: Mapping[str, Tree]) -> None:
        """Raise `Rejected` if the state's schema refuses the changed values."""
        if self.check is None:
            return
        try:
            self.check(frame.values, changed, self.codec)
        except Rejected as rejected:
            keys = rejected.keys
            rejected.tasks = [t for t in authors if any(k in keys for k, _ in t.writes or ())]
            blame(rejected.error, ", ".join(keys), rejected.tasks)
            raise

    def _woken(self, merged: Mapping[str, Merged], untracked: Collection[str]) -> list[Any]:
        subscribers = self.topology.subscribers
        if not subscribers:
            return []
        filled = [key for key, change in merged.items() if change.shown is not MISSING]
        return [(node, key) for key in (*filled, *untracked) for node in subscribers.get(key, ())]

    def _event(
        self,
        frame: Frame,
        source: Source,
        authors: Sequence[Task],
        merged: Mapping[str, Merged],
        woke: Sequence[Sequence[str]],
    ) -> VersionsBumped:
        channels, saved = {}, {}
        written: Mapping[str, Sequence[Tree]] | None = None
        for key, new in merged.items():
            change = new.shortcut
            if change is None:
                written = writes_by_key(authors) if written is None else written
                old, writes = frame.values.get(key, MISSING), written.get(key, ())
                change = describe(old, new.shown, writes, compact=self.compact)
            channels[key] = (frame.versions.get(key, 0) + 1, change)
            if new.saved is not MISSING or key in frame.saved:
                old = frame.saved.get(key, MISSING)
                saved[key] = describe(old, new.saved, (), compact=self.compact)
        return VersionsBumped(frame.ns, step_after(frame, source), channels, source, saved, woke)


def step_after(frame: Frame, source: Source) -> int:
    """The step number that a barrier of this source gives the frame."""
    if source == "command" or source == "partial":
        return frame.step
    return max(frame.step + 1, 0) if source == "update" else frame.step + 1


def _triggering(dues: Iterable[Trigger]) -> dict[str, None]:
    """The channels that these triggers name, as an ordered set."""
    return {due.source: None for due in dues if due.via == "channel"}


def blame(error: Exception, key: str, tasks: Sequence[Task]) -> Exception:
    """The error, now naming the nodes whose writes caused it."""
    nodes = list(dict.fromkeys(task.node for task in tasks if task.node))
    who = " and ".join(map(repr, nodes))
    if isinstance(error, UnstorableValueError):
        error.node = nodes[0] if nodes else None
    elif type(error) is InvalidUpdateError and nodes:
        error.args = (f"{error} The writes came from {who}.",)
    else:
        error.add_note(f"While applying the write to {key!r}" + (f" from {who}." if who else "."))
    return error


def displaced(
    frame: Frame, intent: PendingUpdate, deferred: Collection[str]
) -> tuple[list[Task], list[int]]:
    """The open tasks, and the positions on the agenda, that `intent` does away with."""
    tasks, agenda = list(frame.tasks.values()), list(enumerate(frame.agenda))
    if intent.mode == "keep":
        return [], []
    if intent.mode == "clear":
        return tasks, [index for index, _ in agenda]

    nodes = {author.node for author in intent.authors if not author.id}
    ids = {author.id for author in intent.authors}
    if intent.mode == "stand_in" and tasks:
        return [task for task in tasks if task.node in nodes or task.id in ids], []

    def survives(due: Trigger) -> bool:
        if intent.mode == "stand_in" and due.node in nodes:
            return False
        held = due.node in deferred and not due.sent and due.source not in nodes
        return held or due.via in ("command", "channel")

    doomed = [task for task in tasks if not any(map(survives, task.triggers))]
    for author in intent.authors:
        for via, node, *arg in author.routes:
            take_match(doomed, Trigger(node, via, author.node, "", bool(arg), *arg))
    # Halfway through a step, the agenda holds the routes of finished tasks, which must stay.
    return doomed, [] if frame.halfway else [index for index, due in agenda if not survives(due)]

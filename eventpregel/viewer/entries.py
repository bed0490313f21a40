"""Events as the page holds them, with every value replaced by its number in the table.

The engine's own fold says what each value and each state is. The page only has to apply deltas.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final, Self, TypeAlias

import attrs

from eventpregel.audit.summaries import migration_parts
from eventpregel.audit.usage import spent
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.projection import Frame, Projection
from eventpregel.core.renaming import Renames
from eventpregel.core.values.deltas import same
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.log.event import resolve
from eventpregel.log.repository import shown
from eventpregel.viewer.links import is_fresh, links
from eventpregel.viewer.values import Prefix, TableValue, Values

Entry: TypeAlias = dict[str, Any]
Shown: TypeAlias = tuple[str, str, int]
"""One value of an event: its role, its key or target if it has one, and its number."""

_SINGLE: Final = ("input", "args", "result", "value", "response_schema", "answer", "error")
"""The fields that hold one tree."""

_COPIED: Final = frozenset(
    {
        *("ns", "step", "task", "node", "graph", "ms", "attempt", "then", "to_parent", "status"),
        *("mode", "limit", "caller", "what_if", "source", "source_offset", "tasks", "nodes"),
        *("call", "name", "outcome", "origin", "idempotency_key", "at_most_once"),
        *("id", "breakpoint", "woke", "cancelled", "unscheduled"),
    }
)
"""The plain fields that the page reads."""

_DESCRIBED: Final = (
    *(ev.GraphDeclared, ev.RunStarted, ev.StepPlanned, ev.TaskWrote, ev.TaskFailed, ev.Branched),
    *(ev.EffectStarted, ev.EffectFinished, ev.InterruptRaised, ev.InterruptAnswered, ev.RunEnded),
    *(ev.VersionsBumped, ev.WritesRejected, ev.StateEdited, ev.GraphMigrated),
)
"""The kinds that describe.js has words for. Any other is shown as its fields."""

_PLACE: Final = ("ns", "step", "task", "node")


@attrs.define
class _Mirror:
    """Where the table of values has each part of one frame's state."""

    graph: str = ""
    channels: dict[str, TableValue] = attrs.Factory(dict)
    changed: dict[str, list[int | str]] = attrs.Factory(dict)
    """The number of each key's last barrier; or that of a migration, and the namespace after it."""
    written: dict[str, TableValue] = attrs.Factory(dict)
    state: TableValue | None = None
    due: int = 0  # the length of its agenda
    plan: int = -1  # the number of the event that planned its open step
    sent: Mapping[str, TableValue] = attrs.Factory(dict)
    """By task of that step, its Send's argument."""
    unsent: dict[int, TableValue] = attrs.Factory(dict)
    """The arguments of the Sends since then, by their tree's `id`."""

    def copy(self) -> "_Mirror":
        # The arguments that wait are left out: a branch is folded anew, into other objects.
        parts = dict(self.channels), dict(self.changed), dict(self.written)
        return _Mirror(self.graph, *parts, self.state, self.due, self.plan, self.sent)


@attrs.define
class Cursor:
    """Follows one line of events, remembering the values that the next are likely to resemble."""

    values: Values
    _mirrors: dict[str, _Mirror] = attrs.Factory(dict)
    _recent: dict[tuple[Any, ...], TableValue] = attrs.Factory(dict)
    _extending: dict[str, Prefix] = attrs.Factory(dict)  # by key, from `release` until `entry`

    def copy(self) -> Self:
        mirrors = {ns: mirror.copy() for ns, mirror in self._mirrors.items()}
        return attrs.evolve(self, mirrors=mirrors, recent=dict(self._recent), extending={})

    def release(self, body: ev.Body) -> None:
        """Before an event is folded, let go of the lists it extends, to spare the fold a copy."""
        if type(body) is ev.VersionsBumped and (mirror := self._mirrors.get(body.ns)):
            for key, (_, change) in body.channels.items():
                if change == "extend" and (old := mirror.channels.pop(key, None)):
                    self._extending[key] = Prefix(old.number, len(old.tree), old.size)
                    if self._recent.get(name := ("channel", mirror.graph, key)) is old:
                        del self._recent[name]

    def entry(self, number: int, body: ev.Body, after: Projection) -> Entry:
        """The entry of the event that `after` has just folded."""
        stored, ns = ev.payload_of(type(body))(body), getattr(body, "ns", "")
        frame = after.frames.get(ns)
        if type(body) in _DESCRIBED:
            entry = {name: item for name, item in stored.items() if name in _COPIED and item != ""}
        else:
            entry = self._undescribed(number, stored, after)
        if type(body) is ev.GraphMigrated:
            entry["summary"] = ", ".join(migration_parts(resolve(body, after), 80))
            self._migrate(number, body, after)
        if frame is not None:
            mirror = self._follow(frame, number, body, after)
            if type(body) in _DESCRIBED:
                entry |= self._content(number, body, stored, after, mirror)
            mirror.due = len(frame.agenda)
        elif type(body) is ev.RunEnded:
            mirror = self._mirrors.pop(ns)
        if ns and mirror.state:
            entry["inner"] = mirror.state.number
        if state := self._mirrors[""].state:
            entry["state"] = state.number
        return entry

    def _migrate(self, number: int, body: ev.GraphMigrated, after: Projection) -> None:
        for entry in resolve(body, after)["frames"]:
            if (mirror := self._mirrors.pop(entry["ns"], None)) is not None:
                self._mirrors[entry["to"]] = mirror
                mirror.graph = ""  # so that its state is listed anew
                mirror.channels = Renames(entry).keyed(mirror.channels)
                for key in *entry["keys"].values(), *entry["values"]:
                    mirror.changed[key] = [number, entry["to"]]
                for key in *entry["values"], *entry["dropped"]:
                    mirror.channels.pop(key, None)
                    if key in entry["dropped"]:
                        mirror.changed.pop(key, None)
                if entry["to"] in after.frames:
                    self._follow(after.frames[entry["to"]], number, body, after)

    def _content(
        self, number: int, body: ev.Body, stored: Entry, after: Projection, mirror: _Mirror
    ) -> Entry:
        frame = after.frames[stored.get("ns", "")]
        content = links(body, frame, mirror.due)
        if type(body) is ev.StepPlanned:
            self._plan(number, frame, mirror)
            for task in content["tasks"]:
                if task["id"] in mirror.sent:
                    task["sent"] = mirror.sent[task["id"]].number
        elif type(body) is not ev.VersionsBumped:  # It holds no values.
            whole = resolve(body, after)
            content["values"] = list(self._shown(stored, whole, mirror))
            if sent := mirror.sent.get(stored.get("task", "")):
                content["values"].append(("sent", "", sent.number))
                content["plan"] = mirror.plan
            if type(body) is ev.EffectFinished and (used := spent(body, after)):
                content["tokens"] = used.tokens
        return content

    def _plan(self, number: int, frame: Frame, mirror: _Mirror) -> None:
        sent = {}
        for task in frame.tasks.values():
            if task.sent and task.node != START:  # Its argument is the input, shown already.
                name = ("sent", frame.graph, task.node)
                held = mirror.unsent.get(id(task.arg))
                held = held or self.values.add(task.arg, self._recent.get(name))
                sent[task.id] = self._recent[name] = held
        mirror.plan, mirror.sent, mirror.unsent = number, sent, {}

    def _undescribed(self, number: int, stored: Entry, after: Projection) -> Entry:
        """The entry of an event that may have done anything, so every state is looked at again."""
        for ns, frame in after.frames.items():
            if mirror := self._mirrors.get(ns):
                for key in dict.fromkeys([*mirror.channels, *frame.values]):
                    old = mirror.channels.get(key)
                    if not (old and key in frame.values and same(old.tree, frame.values[key])):
                        self._change(mirror, key, frame, number)
                self._publish(mirror, frame, after)
        entry = {name: stored[name] for name in _PLACE if stored.get(name)}
        fields = {name: item for name, item in stored.items() if name not in _PLACE}
        parts = {"metadata": fields.pop("metadata", {}), "field": fields}
        entry["values"] = [
            (role, name, self.values.add(tree).number)
            for role, part in parts.items()
            for name, tree in part.items()
        ]
        return entry

    def _follow(self, frame: Frame, number: int, body: ev.Body, after: Projection) -> _Mirror:
        """Bring the frame's mirror up to date."""
        mirror = self._mirrors.get(frame.ns)
        if mirror is None or is_fresh(body, frame):
            mirror = self._mirrors[frame.ns] = _Mirror()
        changes = body.channels if type(body) is ev.VersionsBumped else {}
        for key in changes:
            self._change(mirror, key, frame, number)
        adopted = mirror.graph != frame.graph
        if adopted:
            for key in frame.values.keys() - frame.versions.keys():
                mirror.channels.pop(key, None)
        if changes or adopted:
            self._publish(mirror, frame, after)
        return mirror

    def _publish(self, mirror: _Mirror, frame: Frame, after: Projection) -> None:
        state = {}  # The dots keep a key named "$" from being read as a tag.
        for key, tree in shown(after, frame.ns).items():
            if key not in mirror.channels:
                mirror.channels[key] = self.values.add(tree)
            state[f".{key}"] = [mirror.channels[key].number, *mirror.changed.get(key, [-1])]
        mirror.graph, mirror.state = frame.graph, self.values.add(state, mirror.state)

    def _change(self, mirror: _Mirror, key: str, frame: Frame, number: int) -> None:
        mirror.changed[key] = [number]
        old = mirror.channels.pop(key, None)
        if key not in frame.values:
            return
        # Each call of a subgraph starts from nothing, but is likely to resemble the call before.
        tree, name = frame.values[key], ("channel", frame.graph, key)
        last = self._recent.get(name)
        others = mirror.written.get(key), None if last is old else last
        if (prefix := self._extending.pop(key, None)) and type(tree) is list:
            held = self.values.extend(tree, prefix, *others)
        else:
            held = self.values.add(tree, old, *others)
        mirror.channels[key] = self._recent[name] = held

    def _shown(self, stored: Entry, whole: Entry, mirror: _Mirror) -> Iterator[Shown]:
        who = stored.get("node") or stored.get("graph", "")
        place = who, stored.get("name", ""), stored.get("lane", 0)
        for role in _SINGLE:
            if role in stored or _is_none(role, whole):
                yield role, "", self._add((role, *place), stored.get(role), whole[role]).number
        authors = zip(stored.get("updates", [stored]), whole.get("updates", [whole]), strict=True)
        for packed, author in authors:
            yield from self._output(packed, author, mirror)
        for key, tree in stored.get("metadata", {}).items():
            yield "metadata", key, self.values.add(tree).number

    def _output(self, stored: Entry, whole: Entry, mirror: _Mirror) -> Iterator[Shown]:
        writes = zip(stored.get("writes", ()), whole.get("writes", ()), strict=True)
        for (key, packed, *lane), (_, tree) in writes:
            name = ("write", key, *(lane or (mirror.graph, stored.get("node", ""))))
            held = mirror.written[key] = self._add(name, packed, tree, mirror.channels.get(key))
            yield "write", key, held.number
        routes = zip(stored.get("routes", ()), whole.get("routes", ()), strict=True)
        for packed, route in routes:
            if len(route) == 3:
                name = ("send", route[1], *packed[3:])
                held = mirror.unsent[id(route[2])] = self._add(name, packed[2], route[2])
                yield "send", route[1], held.number

    def _add(
        self, name: tuple[Any, ...], packed: Tree, tree: Tree, *bases: TableValue | None
    ) -> TableValue:
        # What the log stores whole, the page can afford to store whole.
        is_delta = type(packed) is dict and packed.get(TAG) == "ref"
        similar = (*bases, self._recent.get(name)) if is_delta else ()
        held = self._recent[name] = self.values.add(tree, *similar)
        return held


def _is_none(role: str, whole: Entry) -> bool:
    """Whether a field that was left out of the payload stands for a value of None."""
    if role == "result":
        return whole.get("outcome") == "returned"
    return role == "value" and role in whole and whole["breakpoint"] is None

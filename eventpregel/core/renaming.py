"""The part of the fold that applies `graph_migrated`: new names for all that a thread still holds.

Names change and ids do not. Idempotency keys and question ids derive from the ids of tasks and
calls, so the outside world and the people who were asked notice nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from eventpregel.core.events import EMPTY, GraphMigrated
from eventpregel.core.ids import mark
from eventpregel.core.joins import is_join
from eventpregel.core.projection import (
    EffectRecord,
    Frame,
    Projection,
    Question,
    SubgraphRecord,
    Task,
    Trigger,
)
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import TAG, Tree

Names = Mapping[str, str]
"""From old names to new ones."""

_STATE: Final = "state"
"""A tool's traits for its injected state are named `state.KEY`."""


class Renames:
    """The new names in one graph."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.nodes: Names = entry.get("nodes", EMPTY)
        self.keys: Names = entry.get("keys", EMPTY)

    def node(self, name: str) -> str:
        return self.nodes.get(name, name)

    def key(self, name: str) -> str:
        return self.keys.get(name, name)

    def keyed(self, tree: Tree) -> Any:
        """A state, or a part of one such as a Send's argument. Any other value stays as it is."""
        if type(tree) is not dict or TAG in tree or self.keys.keys().isdisjoint(tree):
            return tree
        taken = {new for old, new in self.keys.items() if old in tree}
        return {self.key(key): value for key, value in tree.items() if key not in taken}

    def arrivals(self, key: str, tree: Tree) -> Tree:
        """A join is written the name of a node, and holds a list of those."""
        if not is_join(key) or tree is None:
            return tree
        return self.node(tree) if type(tree) is str else [self.node(name) for name in tree]

    def writes(self, writes: Sequence[Any]) -> list[Any]:
        return [(self.key(key), self.arrivals(key, tree)) for key, tree in writes]

    def routes(self, routes: Sequence[Any]) -> list[Any]:
        return [(via, self.node(node), *map(self.keyed, arg)) for via, node, *arg in routes]

    def trigger(self, due: Trigger) -> Trigger:
        source = self.key(due.source) if due.via == "channel" else self.node(due.source)
        return due._replace(node=self.node(due.node), source=source, arg=self.keyed(due.arg))


def _authors(frame: Frame) -> dict[str, Task]:
    """The frame's tasks by id, and the authors of its pending update by number, to be changed."""
    pending = [author.copy() for author in frame.intent.authors] if frame.intent else []
    if frame.intent:  # Copies of the frame share the originals.
        frame.intent = frame.intent._replace(authors=pending)
    return frame.tasks | {str(number): author for number, author in enumerate(pending)}


def rename(projection: Projection, event: GraphMigrated) -> None:
    entries = {entry["ns"]: entry for entry in event.frames}
    moved = {ns: entry.get("to", ns) for ns, entry in entries.items()}
    marks = _Marks(event)
    for ns, frame in projection.frames.items():
        own = Renames(entries.get(ns, EMPTY))
        outer = Renames(entries.get(frame.caller[0], EMPTY)) if frame.caller else own
        for task in _authors(frame).values():
            _keep_unlogged_ids(frame, task, event.nodes)
            _rename_task(task, own, outer if task.to_parent else own)
            task.effects = {call: marks.record(record) for call, record in task.effects.items()}
            task.questions = {key: marks.question(asked) for key, asked in task.questions.items()}
            task.children = {
                call: _child(child, entries.get(child.ns, EMPTY), own, marks)
                for call, child in task.children.items()
            }
        _rename_frame(frame, own)
        frame.ns = moved.get(ns, ns)
        if frame.caller:
            frame.caller = [moved.get(frame.caller[0], frame.caller[0]), *frame.caller[1:]]
    projection.frames = {frame.ns: frame for frame in projection.frames.values()}
    projection.once = [marks.record(record) for record in projection.once]
    projection.left = [marks.record(record) for record in projection.left]
    projection.counters = {
        each: [event.effects.get(effect, effect) for effect in effects]
        for name, effects in projection.counters.items()
        for each in (name, marks.name(name))
    }


def renamed_record(record: EffectRecord, event: GraphMigrated) -> EffectRecord:
    return _Marks(event).record(record)


def _rename_frame(frame: Frame, new: Renames) -> None:
    frame.values, frame.versions = new.keyed(frame.values), new.keyed(frame.versions)
    frame.saved = new.keyed({key: new.arrivals(key, tree) for key, tree in frame.saved.items()})
    frame.edited = new.keyed(frame.edited)
    frame.agenda = [new.trigger(due) for due in frame.agenda]
    frame.ran = [new.node(name) for name in frame.ran]


def _rename_task(task: Task, own: Renames, addressed: Renames) -> None:
    task.node = own.node(task.node)
    task.triggers = [own.trigger(due) for due in task.triggers]
    task.routes = addressed.routes(task.routes)
    if task.writes is not None:
        task.writes = addressed.writes(task.writes)


def has_unlogged_subgraph(task: Task) -> bool:
    """Whether a subgraph that keeps no log has made calls or asked questions in this task."""
    records: list[EffectRecord | Question] = [*task.effects.values(), *task.questions.values()]
    return any("/" in record.scope for record in records)


def _keep_unlogged_ids(frame: Frame, task: Task, nodes: Names) -> None:
    """Such a subgraph starts over in each attempt, and must come to the same ids as before."""
    if nodes and has_unlogged_subgraph(task):
        task.first_ns = task.first_ns or frame.child_ns(task)
        task.former = {new: task.former.get(old, old) for old, new in nodes.items()} | {
            name: first for name, first in task.former.items() if name not in nodes
        }


def _child(
    child: SubgraphRecord, entry: Mapping[str, Any], caller: Renames, marks: "_Marks"
) -> SubgraphRecord:
    own, escape = Renames(entry), child.escape
    return child._replace(
        ns=entry.get("to", child.ns),
        graph=entry.get("graph", child.graph),
        input=own.keyed(child.input),
        values=own.keyed(child.values),
        escape=escape and (escape[0], caller.writes(escape[1]), caller.routes(escape[2])),
        changes={key: marks.record(record) for key, record in child.changes.items()},
    )


class _Marks:
    """Renames a call, with those of its traits and hints whose names hold a name that changes."""

    def __init__(self, event: GraphMigrated) -> None:
        self._effects = event.effects
        self._keys = {
            f"{_STATE}.{old}": f"{_STATE}.{new}"
            for entry in event.frames
            for old, new in entry.get("keys", EMPTY).items()
        }
        # A method's name starts with its class, which is also a trait of the call.
        owners = (
            (old.rpartition(".")[0], new.rpartition(".")[0]) for old, new in self._effects.items()
        )
        self._classes = {old: new for old, new in owners if old and new}

    def name(self, trait: str) -> str:
        owner, _, attribute = trait.rpartition(".")
        new = self._effects.get(owner) or self._classes.get(owner)
        return f"{new}.{attribute}" if new else self._keys.get(trait, trait)

    def record(self, record: EffectRecord) -> EffectRecord:
        is_renamed = record.name in self._effects

        def renamed(marks: Mapping[str, str]) -> dict[str, str]:
            return {self.name(n) if is_renamed else self._keys.get(n, n): marks[n] for n in marks}

        traits = None if record.traits is None else renamed(record.traits)
        for old, new in self._classes.items():
            if is_renamed and traits and traits.get("self") == mark(old):
                traits["self"] = mark(new)
        name = self._effects.get(record.name, record.name)
        return record._replace(name=name, traits=traits, hints=renamed(record.hints))

    def question(self, asked: Question) -> Question:
        """The engine's own question names the call that it is about."""
        if not asked.is_confirmation or asked.value["effect"] not in self._effects:
            return asked
        value = asked.value | {"effect": self._effects[asked.value["effect"]]}
        return asked._replace(value=value, digest=digest(value))


def rewrite_pending(frame: Frame, change: Callable[[str, Tree], Tree]) -> None:
    """Pass each value that waits beside the state through `change`, with the name of its place."""

    def sent(place: str, dues: Sequence[Trigger]) -> list[Trigger]:
        return [
            due._replace(arg=change(f"{place}/{index}", due.arg)) if due.sent else due
            for index, due in enumerate(dues)
        ]

    frame.agenda = sent("agenda", frame.agenda)
    for key, task in _authors(frame).items():
        task.triggers = sent(f"arg/{key}", task.triggers)
        task.routes = [
            (via, node, *(change(f"route/{key}/{index}", each) for each in arg))
            for index, (via, node, *arg) in enumerate(task.routes)
        ]
        if task.writes:
            task.writes = change(f"writes/{key}", [list(write) for write in task.writes])
        for call, child in task.children.items():
            escape = child.escape
            if escape:
                writes = change(f"escape/{key}/{call}", [list(write) for write in escape[1]])
                escape = escape[0], writes, escape[2]
            task.children[call] = child._replace(
                input=change(f"input/{key}/{call}", child.input),
                values=child.values and change(f"result/{key}/{call}", child.values),
                escape=escape,
            )

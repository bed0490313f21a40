"""The plan for one thread: the events that migrate it, and what would still stop it afterwards.

It reads a projection and changes only a copy. It folds its own events to see what they leave, so a
dry run judges exactly the thread that a migration would write.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from eventpregel.audit.text import path
from eventpregel.core.commands import START
from eventpregel.core.events import GraphDeclared, GraphMigrated
from eventpregel.core.fold import fold
from eventpregel.core.joins import is_join
from eventpregel.core.projection import IMPORTED, EffectRecord, Projection
from eventpregel.core.renaming import Renames, has_unlogged_subgraph
from eventpregel.core.values.trees import TAG
from eventpregel.graph.subgraphs import closest
from eventpregel.migration.fit import misfits
from eventpregel.migration.spec import Migration
from eventpregel.migration.values import NewValues, Refused
from eventpregel.runtime.execution.changes import Problem, keys_to_come, obstacles
from eventpregel.runtime.program import Program, declared


class Place(NamedTuple):
    """A namespace of the thread, open or a call that has finished, and where it is going."""

    ns: str
    to: str
    old: GraphDeclared
    program: Program | None  # None if no node can be seen to call it
    renames: Renames


class Plan(NamedTuple):
    events: list[GraphDeclared | GraphMigrated]
    after: Projection  # under today's graph, even if that takes no event
    problems: list[Problem]


def plan(migration: Migration, before: Projection, *, is_new: bool = False) -> Plan:
    """A thread that `is_new` was begun by today's code, so its values need no change."""
    found, is_first = places(migration, before), migration.name not in before.migrations
    graphs = {place.ns: _next_graph(migration, place, before) for place in found}
    entries = {place.ns: _entry(place, graphs[place.ns]) for place in found}
    declarations = {each.graph: each for each in graphs.values() if each.graph not in before.graphs}

    def events() -> list[GraphDeclared | GraphMigrated]:
        names = dict(migration.nodes), dict(migration.effects)
        return [*declarations.values(), GraphMigrated(migration.name, [*entries.values()], *names)]

    problems = [problem for place in found for problem in _conflicts(place, before)]
    holds_old_names = any(_holds_old_names(place, before) for place in found)
    if holds_old_names and migration.changes_values and _was_undone(migration.name, before):
        summary = f"has had the migration {migration.name!r}, and has its old names again"
        cure = "To change its values once more, give the migration another name."
        return Plan([], before, [Problem("key", summary, cure)])
    after, converts = _folded(before, events()), is_first and not is_new
    if migration.changes_values or migration.drop:
        values = NewValues(migration, after, {p.to: p.program for p in found}, converts=converts)
        try:
            for place in (place for place in found if place.to in after.frames):
                entries[place.ns] |= values.changes(after.frames[place.to])
        except Refused as refused:
            return Plan([], before, [refused.problem])
        after = _folded(before, events())

    is_needed = (
        any(entry.keys() & {"values", "pending"} for entry in entries.values())
        or holds_old_names
        or any(record.name in migration.effects for record in _records(before))
        # These leave no trace by which a second run could tell that they were applied.
        or (converts and migration.changes_values)
        or (is_first and bool(migration.effects or (migration.nodes and _has_unlogged(before))))
    )
    for place in found if after.root.has_work() else ():
        problems += _problems(place, after)
    return Plan(events() if is_needed else [], after, problems)


def _was_undone(name: str, thread: Projection) -> bool:
    return name in thread.migrations and name != thread.migrations[-1]


def _folded(before: Projection, events: list[GraphDeclared | GraphMigrated]) -> Projection:
    after = before.copy()
    for event in events:
        fold(after, event)
    return after


def places(migration: Migration, projection: Projection) -> list[Place]:
    tasks = (task for frame in projection.frames.values() for task in frame.tasks.values())
    graphs = {child.ns: child.graph for task in tasks for child in task.children.values()}
    graphs = {ns: frame.graph for ns, frame in projection.frames.items()} | {
        ns: graph for ns, graph in graphs.items() if ns not in projection.frames
    }
    olds = {ns: GraphDeclared(graph, *projection.graphs[graph]) for ns, graph in graphs.items()}
    found = []
    for ns, old in olds.items():
        to, program = _follow(migration, ns, olds)
        renames = migration.renames(old.outline, program)
        # A run of today's graph hides a finished thread's old keys, but they are still there.
        versions = projection.frames[ns].versions if ns in projection.frames else {}
        renames.keys = {
            key: new
            for key, new in renames.keys.items()
            if key in old.outline["channels"] or (key in versions and new not in versions)
        }
        found.append(Place(ns, to, old, program, renames))
    return found


def _follow(
    migration: Migration, ns: str, olds: Mapping[str, GraphDeclared]
) -> tuple[str, Program | None]:
    """A namespace under its nodes' new names, and the program that runs there today."""
    program: Program | None = migration.program
    parts, moved = ns.split("|") if ns else [], []
    for depth, part in enumerate(parts, 1):
        name, colon, task = part.partition(":")
        name = migration.nodes_in(program).get(name, name)
        moved.append(f"{name}{colon}{task}")
        if program is None or (part.isdigit() and name not in program.nodes):
            continue  # A number is that of a task's later call.
        is_numbered = depth < len(parts) and parts[depth].isdigit()
        old = olds.get("|".join(parts[: depth + is_numbered]))
        program = _called(migration, program, name, old)
    return "|".join(moved), program


def _called(
    migration: Migration, caller: Program, node: str, old: GraphDeclared | None
) -> Program | None:
    candidates = migration.subgraphs.get((caller, node))
    if not candidates or old is None or caller.nodes[node].is_subgraph:
        return candidates[0] if candidates else None
    nodes = {*old.outline["nodes"], *(migration.nodes.get(n, n) for n in old.outline["nodes"])}
    program = closest(candidates, {**old.outline, "nodes": list(nodes)})
    is_named_alike = program.name == migration.name_of(old.outline) or IMPORTED in old.outline
    return program if is_named_alike and (nodes - {START}) & program.nodes.keys() else None


def _next_graph(migration: Migration, place: Place, before: Projection) -> GraphDeclared:
    """Today's graph, or else the old one under its new names.

    A call that has finished keeps its own shape, by which a resume tells if it is the same call.
    """
    old, new = place.old, place.renames
    if place.program is not None and (frame := before.frames.get(place.ns)):
        today = place.program.declaration
        kept = {IMPORTED: old.outline[IMPORTED]} if IMPORTED in old.outline else {}
        # A finished thread is not refused for a key that is gone, so it goes on showing that.
        held = (new.key(key) for key in old.outline["keys"] if key in frame.versions)
        if lost := [
            key for key in held if key not in {*today.outline["channels"], *migration.drop}
        ]:
            channels = new.keyed(old.outline["channels"])
            kept["keys"] = [*today.outline["keys"], *lost]
            kept["channels"] = today.outline["channels"] | {key: channels[key] for key in lost}
        return declared({**today.outline, **kept}, today.initial, today.saved) if kept else today
    if not (new.nodes or new.keys):
        return old
    outline = {
        **old.outline,
        "name": migration.name_of(old.outline),
        "nodes": [new.node(node) for node in old.outline["nodes"]],
        "edges": [[new.node(a), new.node(b), *rest] for a, b, *rest in old.outline["edges"]],
        "triggers": {new.node(n): [*map(new.key, k)] for n, k in old.outline["triggers"].items()},
        "deferred": sorted(map(new.node, old.outline["deferred"])),
        "keys": [new.key(key) for key in old.outline["keys"]],
        "channels": new.keyed(old.outline["channels"]),
    }
    return declared(outline, new.keyed(old.initial), new.keyed(old.saved))


def _entry(place: Place, graph: GraphDeclared) -> dict[str, Any]:
    to, renames = place.to if place.to != place.ns else None, place.renames
    optional = {"to": to, "nodes": renames.nodes, "keys": renames.keys}
    return {"ns": place.ns, "graph": graph.graph} | {k: v for k, v in optional.items() if v}


def _holds_old_names(place: Place, before: Projection) -> bool:
    """A finished thread has no use for a node's name, unless a subgraph remembers under it."""
    frame, renames = before.frames.get(place.ns), place.renames
    if frame is None or frame.has_work():
        return bool(renames.nodes or renames.keys or place.to != place.ns)
    held = (key for key in frame.versions if key in frame.saved or not is_join(key))
    return place.to != place.ns or not renames.keys.keys().isdisjoint(held)


def _records(projection: Projection) -> Iterator[EffectRecord]:
    yield from (*projection.once, *projection.left)
    for task in (task for frame in projection.frames.values() for task in frame.tasks.values()):
        yield from task.effects.values()
        yield from (each for child in task.children.values() for each in child.changes.values())


def _has_unlogged(projection: Projection) -> bool:
    frames = projection.frames.values()
    return any(has_unlogged_subgraph(task) for frame in frames for task in frame.tasks.values())


def _conflicts(place: Place, before: Projection) -> Iterator[Problem]:
    """What a rename would overwrite, or could not reach."""
    frame, keys = before.frames.get(place.ns), place.renames.keys
    if frame is None:
        return
    held = {*(key for key in frame.versions if key in frame.values), *keys_to_come(frame)}
    for old in (old for old in keys if {old, keys[old]} <= held):
        summary = f"holds values for both {old!r} and {keys[old]!r}"
        yield Problem("key", summary, "Merge them with a transform, and drop the old key.")
    if place.to != place.ns and place.to in before.frames:
        summary = f"has a subgraph's memory under both {place.ns!r} and {place.to!r}"
        yield Problem("node", summary, "Leave that rename out for this thread.")
    if TAG in held and (keys or place.renames.nodes):
        summary = "has yet to apply a Command that was its first input"
        yield Problem("error", summary, "Let the old code take it one step further.")


def _problems(place: Place, after: Projection) -> list[Problem]:
    frame = after.frames.get(place.to)
    if frame is None or place.program is None or not (frame.caller or frame is after.root):
        return []
    theirs = {
        "keys": [place.renames.key(key) for key in place.old.outline["keys"]],
        "channels": place.renames.keyed(place.old.outline["channels"]),
    }
    found = list(obstacles(frame, theirs, place.program))
    found += misfits(frame, theirs["channels"], place.program, is_whole=not found)
    inside = f", in the subgraph {path(place.to)}" if place.to else ""
    return [problem._replace(summary=problem.summary + inside) for problem in found]

"""Which of a graph's nodes and routes the recordings take. Only the log is read.

A *route* is a choice that a router or a Command declares. A plain edge needs no count of its own,
since a node that finishes always follows it.

A subgraph counts once, however many nodes run it. One that a node builds as it runs cannot be
found in the code, so it is known by the outline that a recording declares for it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final

import attrs

from eventpregel.audit.text import path
from eventpregel.core.commands import END, START
from eventpregel.core.events import TaskWrote
from eventpregel.core.projection import Frame, Projection, Task
from eventpregel.core.values.plain import printable
from eventpregel.graph.subgraphs import graphs_in, locate, program_of
from eventpregel.log.repository import ThreadRepository
from eventpregel.replay.plan import checked_segments
from eventpregel.runtime.program import Program

_CHOICES: Final = ("router", "command")
_ANYWHERE: Final = "*"


@attrs.frozen
class Coverage:
    """How many `nodes` and `routes` the graph has, and those that no recording takes.

    A subgraph's nodes are named `outer/inner`. `undeclared` lists the nodes whose router does not
    say where it can lead, so that its routes cannot be counted.
    """

    nodes: int
    routes: int
    missing_nodes: list[str]
    missing_routes: list[tuple[str, str]]
    undeclared: list[str]

    @property
    def percent(self) -> float:
        """The share of the nodes and routes together that is taken, from 0 to 100."""
        total = self.nodes + self.routes
        taken = total - len(self.missing_nodes) - len(self.missing_routes)
        return 100 * taken / total if total else 100.0

    def __str__(self) -> str:
        shown = int(self.percent * 10) / 10  # Rounded down, so that 100% means all.
        lines = [
            f"Coverage: {shown:g}%, {self.nodes - len(self.missing_nodes)} of {self.nodes} nodes"
            f" and {self.routes - len(self.missing_routes)} of {self.routes} routes.",
            *(f"  no recording finishes the node {node}" for node in self.missing_nodes),
            *(f"  no recording takes the route {a} → {b}" for a, b in self.missing_routes),
            *(
                f"  the routes of {node} are not counted: give its router a path map or a Literal"
                for node in self.undeclared
            ),
        ]
        return "\n".join(map(printable, lines))


class _Graph:
    """One graph's nodes and routes, each with whether it was taken."""

    def __init__(self, label: str, outline: Mapping[str, Any], program: Program | None) -> None:
        self._label, self._program = label, program
        self.nodes = {node: False for node in outline["nodes"] if node != START}
        self._choices: dict[tuple[str, str], list[str]] = {}  # by source and kind
        for source, target, kind, _ in outline["edges"]:
            if kind in _CHOICES:
                self._choices.setdefault((source, kind), []).append(target)
        routes = [(source, to) for (source, _), targets in self._choices.items() for to in targets]
        self.routes = {route: False for route in routes if route[1] != _ANYWHERE}
        self.undeclared = dict.fromkeys(source for source, to in routes if to == _ANYWHERE)

    def name(self, node: str) -> str:
        return f"{self._label}/{node}" if self._label else node

    def note(self, task: Task) -> None:
        if task.node in self.nodes:
            self.nodes[task.node] = True
        for kind in _CHOICES:
            chosen = {route[1] for route in task.routes if route[0] == kind}
            # The choice of END is not logged: it shows as a choice of nothing else.
            has_chosen = not (task.to_parent or task.handling)
            if has_chosen and any(map(chosen.isdisjoint, self._ways_to_end(task.node, kind))):
                chosen.add(END)
            for target in chosen:
                if (task.node, target) in self.routes:
                    self.routes[task.node, target] = True

    def _ways_to_end(self, node: str, kind: str) -> list[Collection[str]]:
        """The targets of each of a node's routers, or of its Commands, that can choose END."""
        each: list[Collection[str]] = [self._choices.get((node, kind), ())]
        if kind == "router" and self._program is not None and node in self._program.nodes:
            each = [(r.targets or {}).values() for r in self._program.nodes[node].routers]
        return [targets for targets in each if END in targets]


class CoverageCounter:
    def __init__(self, program: Program) -> None:
        self._root = program
        self._graphs: dict[Program | tuple[str, str], _Graph] = {
            each: _Graph(label, each.outline, each) for each, label in _logged_family(program)
        }
        self._located: dict[tuple[str, str], _Graph] = {}  # by path and recorded fingerprint

    def add(self, repository: ThreadRepository, thread: str) -> None:
        """Count as much of a thread and its ancestry as a replay checks."""
        for segment in checked_segments(repository, thread):
            for _, body, projection in repository.scan(*segment):
                if type(body) is TaskWrote:
                    frame = projection.frames[body.ns]
                    self._graph_of(projection, frame).note(frame.tasks[body.task])

    def _graph_of(self, projection: Projection, frame: Frame) -> _Graph:
        label = path(frame.ns)
        if (label, frame.graph) not in self._located:
            outline = projection.graphs[frame.graph].outline
            program = locate(self._root, projection, frame.ns)
            if program is not None and program in self._graphs:
                graph = self._graphs[program]
            else:
                graph = self._graphs.setdefault(
                    (label, outline["name"]), _Graph(label, outline, None)
                )
            self._located[label, frame.graph] = graph
        return self._located[label, frame.graph]

    def result(self) -> Coverage:
        graphs = self._graphs.values()
        return Coverage(
            sum(len(graph.nodes) for graph in graphs),
            sum(len(graph.routes) for graph in graphs),
            [g.name(node) for g in graphs for node, taken in g.nodes.items() if not taken],
            [(g.name(a), b) for g in graphs for (a, b), taken in g.routes.items() if not taken],
            [g.name(node) for g in graphs for node in g.undeclared],
        )


def _logged_family(root: Program) -> Iterator[tuple[Program, str]]:
    """The program and its subgraphs, each with the first path to it. Not those that keep no log."""
    found, seen = [(root, "")], {root}
    for program, label in found:  # It grows.
        yield program, label
        for node in program.nodes.values():
            for graph in graphs_in(node):
                inner = program_of(graph)
                if inner is not None and inner not in seen and graph.checkpointer is not False:
                    seen.add(inner)
                    found.append((inner, f"{label}/{node.name}" if label else node.name))

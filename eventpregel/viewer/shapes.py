"""The drawings of a log's graphs: what each declares, and the routes and subgraphs seen to run."""

from collections.abc import Mapping
from typing import Any, Final

from eventpregel.core.commands import END
from eventpregel.core.events import Body, RunStarted, StepPlanned
from eventpregel.core.projection import Projection
from eventpregel.graph.drawing import Drawing, brief_json, draw

_DEEPEST: Final = 3
"""Subgraphs are opened this far down. Their number can multiply at each level."""


class Shapes:
    def __init__(self) -> None:
        self._outlines: dict[str, Mapping[str, Any]] = {}
        self._numbers: dict[str, int] = {}
        self._calls: dict[str, dict[str, str]] = {}  # by graph and node, the graph called
        self._routes: dict[str, dict[tuple[str, str], str]] = {}  # by graph and ends, the kind

    def note(self, event: Body, after: Projection) -> int | None:
        """Learn from an event. Returns which of the drawings shows its thread's root graph."""
        if type(event) is RunStarted and event.caller:
            caller = after.frames[event.caller[0]]
            node = caller.tasks[event.caller[1]].node
            self._outlines[event.graph] = after.graphs[event.graph].outline
            self._calls.setdefault(caller.graph, {}).setdefault(node, event.graph)
        elif type(event) is StepPlanned:
            frame = after.frames[event.ns]
            self._routes.setdefault(frame.graph, {}).update(
                ((due.source, task.node), due.via)
                for task in frame.tasks.values()
                for due in task.triggers
                if due.via in ("router", "command")
            )
        root = after.root.graph
        if not root:  # The thread has not declared a graph yet.
            return None
        self._outlines[root] = after.graphs[root].outline
        return self._numbers.setdefault(root, len(self._numbers))

    def drawings(self) -> list[dict[str, Any]]:
        return [brief_json(self._draw((graph,))) for graph in self._numbers]

    def _draw(self, path: tuple[str, ...]) -> Drawing:
        calls = self._calls.get(path[-1], {}) if len(path) <= _DEEPEST else {}
        inner = {
            node: self._draw((*path, graph)) for node, graph in calls.items() if graph not in path
        }
        return draw(self._as_run(path[-1]), inner)

    def _as_run(self, graph: str) -> Mapping[str, Any]:
        """A router that could go anywhere is drawn to where it went, not to every node."""
        outline = self._outlines[graph]
        edges = [(a, END if b == "*" else b, *rest) for a, b, *rest in outline["edges"]]
        declared, nodes = {edge[:2] for edge in edges}, set(outline["nodes"])
        for ends, via in self._routes.get(graph, {}).items():
            if ends not in declared and nodes.issuperset(ends):
                edges.append((*ends, via, None))
        return {**outline, "edges": edges}

"""The drawings of the graphs that a log declares, with the subgraphs that were seen to run."""

from collections.abc import Mapping
from typing import Any, Final

from eventpregel.core.events import RunStarted
from eventpregel.core.projection import Projection
from eventpregel.graph.drawing import Drawing, draw

_DEEPEST: Final = 3
"""A graph can call itself, so opening subgraphs has to stop somewhere."""


class Shapes:
    def __init__(self) -> None:
        self._outlines: dict[str, Mapping[str, Any]] = {}
        self._numbers: dict[str, int] = {}
        self._calls: dict[str, dict[str, str]] = {}  # by graph and node, the graph called

    def number(self, thread: Projection) -> int:
        """Which of the drawings shows the thread's root graph."""
        graph = thread.root.graph
        if graph not in self._numbers:
            self._outlines[graph] = thread.graphs[graph].outline
            self._numbers[graph] = len(self._numbers)
        return self._numbers[graph]

    def note_call(self, event: RunStarted, thread: Projection) -> None:
        caller = thread.frames[event.caller[0]]
        node = caller.tasks[event.caller[1]].node
        self._outlines[event.graph] = thread.graphs[event.graph].outline
        self._calls.setdefault(caller.graph, {}).setdefault(node, event.graph)

    def drawings(self) -> list[dict[str, Any]]:
        return [self._draw((graph,)).to_json() for graph in self._numbers]

    def _draw(self, path: tuple[str, ...]) -> Drawing:
        calls = self._calls.get(path[-1], {}) if len(path) <= _DEEPEST else {}
        inner = {
            node: self._draw((*path, graph)) for node, graph in calls.items() if graph not in path
        }
        return draw(self._outlines[path[-1]], inner)

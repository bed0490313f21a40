"""A graph's shape, for looking at."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple

import attrs

from eventpregel.core.commands import END, START
from eventpregel.runtime.program import Program

_LANGCHAINS: Final = ("draw_mermaid_png", "draw_png", "draw_ascii", "print_ascii")


class Edge(NamedTuple):
    source: str
    target: str
    data: str | None = None
    conditional: bool = False


class DrawnNode(NamedTuple):
    id: str
    name: str
    data: Any = None  # what it was added as
    metadata: dict[str, Any] | None = None


@attrs.frozen
class Drawing:
    """Nodes and edges. The nodes of an opened subgraph are named `parent:child`."""

    nodes: dict[str, DrawnNode]
    edges: list[Edge]

    def draw_mermaid(self, **options: Any) -> str:
        """The graph as a Mermaid flowchart. With any options, LangChain draws it."""
        if options:
            return str(self._in_langchain().draw_mermaid(**options))
        ids = _mermaid_ids(self.nodes)
        lines = ["flowchart TD"]
        opened: list[str] = []
        for number, name in enumerate([*self.nodes, ""]):
            *groups, label = name.split(":")
            while opened != groups[: len(opened)]:
                opened.pop()
                lines.append("    " * (len(opened) + 1) + "end")
            for group in groups[len(opened) :]:
                opened.append(group)
                title = f'group{number}_{len(opened)}["{_escape(group)}"]'
                lines.append("    " * len(opened) + f"subgraph {title}")
            if name:
                shape = f'(["{label}"])' if label in (START, END) else f'("{_escape(label)}")'
                lines.append("    " * (len(opened) + 1) + ids[name] + shape.replace("__", ""))
        for source, target, text, conditional in self.edges:
            arrow = ("-.->" if conditional else "-->") + (f'|"{_escape(text)}"|' if text else "")
            lines.append(f"    {ids[source]} {arrow} {ids[target]}")
        return "\n".join(lines) + "\n"

    def to_json(self) -> dict[str, Any]:
        """The nodes and edges, each as a dict, in LangGraph's shapes."""
        edges = [{k: v for k, v in edge._asdict().items() if v} for edge in self._sorted_edges()]
        return {"nodes": [_node_json(node) for node in self.nodes.values()], "edges": edges}

    def _sorted_edges(self) -> list[Edge]:
        return sorted(self.edges, key=lambda edge: edge[:2])

    def _in_langchain(self) -> Any:
        try:
            from langchain_core.runnables import graph
        except ImportError as error:
            raise ImportError(
                "This way of drawing needs langchain-core. Install it, or use draw_mermaid()"
                " with no options."
            ) from error
        nodes = {key: graph.Node(*node) for key, node in self.nodes.items()}
        return graph.Graph(nodes, [graph.Edge(*edge) for edge in self._sorted_edges()])

    def __getattr__(self, name: str) -> Any:
        if name in _LANGCHAINS:
            return getattr(self._in_langchain(), name)
        raise AttributeError(f"eventpregel's drawings do not support {name}.")


def brief_json(drawing: Drawing) -> dict[str, Any]:
    """For the commands and the viewer: the names of the nodes, and each edge in full."""
    return {"nodes": list(drawing.nodes), "edges": [edge._asdict() for edge in drawing.edges]}


def _node_json(node: DrawnNode) -> dict[str, Any]:
    shown: dict[str, Any] = {"id": node.id}
    if node.name != END:
        kind = type(node.data)
        path = [] if node.data is None else [*kind.__module__.split("."), kind.__name__]
        shown |= {"type": "runnable", "data": {"id": path, "name": node.id}}
    return shown | ({"metadata": node.metadata} if node.metadata else {})


def describe(
    program: Program, before: Collection[str], after: Collection[str]
) -> dict[str, DrawnNode]:
    """A graph's nodes, with what only its code knows about them."""
    nodes = {}
    for name, node in program.nodes.items():
        metadata = dict(node.metadata)
        if name in program.topology.deferred:
            metadata["defer"] = True
        sides = ("before", before), ("after", after)
        if name != START and (stops := [side for side, at in sides if name in at or "*" in at]):
            metadata["__interrupt"] = ",".join(stops)
        nodes[name] = DrawnNode(name, name, node.source, metadata or None)
    return nodes


def _escape(text: str) -> str:
    return re.sub(r'["#<>`&\n]|_(?=_)', lambda found: f"#{ord(found[0])};", text)


def _mermaid_ids(nodes: Mapping[str, DrawnNode]) -> dict[str, str]:
    """A name is its own id unless Mermaid would misread it."""
    keywords = {"end", "graph", "subgraph", "flowchart", "style", "class", "click", "call", "href"}
    keywords |= {"default", "direction", "classDef", "linkStyle", "interpolate"}
    return {
        name: name if re.fullmatch(r"\w+", name, re.ASCII) and name not in keywords else f"n{i}_"
        for i, name in enumerate(nodes)
    }


class _Opened(NamedTuple):
    nodes: dict[str, DrawnNode]
    edges: list[Edge]
    ports: dict[str, str]  # the nodes that stand for its START and its END


def _trimmed(drawing: Drawing) -> _Opened:
    """A subgraph's own START and END are left out where each has a single plain edge."""
    nodes, edges = dict(drawing.nodes), list(drawing.edges)
    ports = {START: START, END: END if END in nodes else START}
    for end in START, END:
        touching = [edge for edge in edges if end in edge[:2]]
        if len(touching) == 1 and not touching[0].conditional and len(nodes) > 1:
            ports[end] = touching[0].target if end == START else touching[0].source
            edges.remove(touching[0])
            del nodes[end]
    ports[END] = ports[END] if ports[END] in nodes else ports[START]
    return _Opened(nodes, edges, ports)


def draw(
    outline: Mapping[str, Any],
    inner: Mapping[str, Drawing] | None = None,
    about: Mapping[str, DrawnNode] | None = None,
) -> Drawing:
    """The drawing of a declared graph, with the `inner` drawings in place of their nodes."""
    names = [name for name in outline["nodes"] if name != START]
    edges = []
    for source, target, kind, label in outline["edges"]:
        # A router that declares no targets could go anywhere.
        for each in [*(n for n in names if n != source), END] if target == "*" else [target]:
            edges.append(Edge(source, each, label, kind in ("router", "command")))
    sources = {edge.source for edge in edges}
    edges += [Edge(name, END) for name in names if name not in sources]
    ends = [END] if any(edge.target == END for edge in edges) else []
    opened = {name: _trimmed(drawing) for name, drawing in (inner or {}).items()}
    nodes: dict[str, DrawnNode] = {}
    for name in (START, *names, *ends):
        if name in opened:
            nodes |= {f"{name}:{key}": node for key, node in opened[name].nodes.items()}
        else:
            nodes[name] = (about or {}).get(name) or DrawnNode(name, name)

    def port(name: str, which: str) -> str:
        return f"{name}:{opened[name].ports[which]}" if name in opened else name

    edges = [e._replace(source=port(e.source, END), target=port(e.target, START)) for e in edges]
    for name, drawing in opened.items():
        edges += [
            e._replace(source=f"{name}:{e.source}", target=f"{name}:{e.target}")
            for e in drawing.edges
        ]
    return Drawing({k: n._replace(id=k) for k, n in nodes.items()}, list(dict.fromkeys(edges)))

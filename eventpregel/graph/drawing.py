"""A graph's shape, for looking at."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from eventpregel.core.commands import END, START


class Edge(NamedTuple):
    source: str
    target: str
    data: str | None = None
    conditional: bool = False


class DrawnNode(NamedTuple):
    id: str
    name: str


@attrs.frozen
class Drawing:
    """Nodes and edges. The nodes of an opened subgraph are named `parent:child`."""

    nodes: dict[str, DrawnNode]
    edges: list[Edge]

    def draw_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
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
        """The names of the nodes, and each edge as a dict."""
        return {"nodes": list(self.nodes), "edges": [edge._asdict() for edge in self.edges]}

    def __getattr__(self, name: str) -> Any:
        cure = " Use draw_mermaid(), and render its text." if name.startswith("draw_") else ""
        raise AttributeError(f"eventpregel's drawings do not support {name}.{cure}")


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


def draw(outline: Mapping[str, Any], inner: Mapping[str, Drawing] | None = None) -> Drawing:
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
    nodes: dict[str, str] = {}
    for name in (START, *names, *ends):
        if name in opened:
            nodes |= {f"{name}:{key}": node.name for key, node in opened[name].nodes.items()}
        else:
            nodes[name] = name

    def port(name: str, which: str) -> str:
        return f"{name}:{opened[name].ports[which]}" if name in opened else name

    edges = [e._replace(source=port(e.source, END), target=port(e.target, START)) for e in edges]
    for name, drawing in opened.items():
        edges += [
            e._replace(source=f"{name}:{e.source}", target=f"{name}:{e.target}")
            for e in drawing.edges
        ]
    return Drawing({k: DrawnNode(k, name) for k, name in nodes.items()}, list(dict.fromkeys(edges)))

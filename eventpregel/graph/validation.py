"""The checks of `compile()`: errors for a broken graph, and findings on a suspicious one."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from eventpregel.core.commands import END, START
from eventpregel.core.errors import did_you_mean
from eventpregel.graph.actions import blocks
from eventpregel.graph.arguments import as_names
from eventpregel.graph.spec import GraphSpec
from eventpregel.runtime.program import Node

_WHAT = {
    "edge": "An edge",
    "join": "A join",
    "router": "A conditional edge",
    "command": "A declared Command",
}


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A node's name is text that is not empty, not {name!r}.")
    if name in (START, END, "*", "__interrupt__", "__copy__", "__input__"):
        raise ValueError(f"{name!r} is reserved. Give the node another name.")
    if ":" in name or "|" in name:
        raise ValueError(f"Node name {name!r} has ':' or '|', which namespaces use. Rename it.")


def check_structure(spec: GraphSpec) -> None:
    arrows = list(spec.arrows())
    for source, target, kind, _ in arrows:
        for name, fine in (source, (START,)), (target, (END, "*")):
            if name not in spec.nodes and name not in fine:
                raise ValueError(
                    f"{_WHAT[kind]} from {source!r} to {target!r} names {name!r}, which is not a"
                    f" node. {did_you_mean(name, spec.nodes)}"
                )
    if not any(source == START for source, *_ in arrows):
        raise ValueError("The graph has no entry. Add one with add_edge(START, 'first_node').")


def check_timeouts(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if (
            node.timeout is not None
            and node.action
            and (node.action.coroutine is None or blocks(node.source))
        ):
            raise ValueError(
                f"Node {node.name!r} blocks, so a timeout cannot stop it. Make it async."
            )


def breakpoints(given: Collection[str] | str | None, nodes: Collection[str]) -> tuple[str, ...]:
    names = as_names(given)
    for name in names:
        if name != "*" and name not in nodes:
            hint = did_you_mean(name, set(nodes) - {START})
            raise ValueError(f"There is no node {name!r} to interrupt at. {hint}")
    return names


def findings(spec: GraphSpec) -> Iterator[str]:
    """What is legal but probably wrong."""
    possible: dict[str, set[str]] = {name: set() for name in (START, *spec.nodes)}
    certain: dict[str, set[str]] = {name: set() for name in possible}
    for source, target, kind, _ in spec.arrows():
        possible[source].add(target)
        if kind == "edge" and target != END:
            certain[source].add(target)
    reached = _reach(possible, START)
    commanding = any(node.may_command for name, node in spec.nodes.items() if name in reached)
    lost = [name for name in spec.nodes if name not in reached]
    if lost and "*" not in reached and not commanding:
        yield (
            f"Nothing leads to {lost}. Add an edge; or, if a Command or a Send goes there,"
            " say so with add_node(..., destinations=[...]) or a path map."
        )
    if endless := [name for name in _on_cycles(certain) if name in reached]:
        yield (
            f"Plain edges tie {endless} in a cycle with no way out, since they always fire."
            " Make one of them a conditional edge that can choose END."
        )


def _reach(successors: Mapping[str, set[str]], start: str) -> set[str]:
    reached, stack = {start}, [start]
    while stack:
        for name in successors.get(stack.pop(), set()) - reached:
            reached.add(name)
            stack.append(name)
    return reached


def _on_cycles(successors: Mapping[str, set[str]]) -> list[str]:
    from graphlib import CycleError, TopologicalSorter

    try:
        TopologicalSorter(successors).prepare()
    except CycleError as cycle:
        return sorted(set(cycle.args[1]))
    return []

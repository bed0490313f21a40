"""Finding the graphs that a graph's nodes run."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from eventpregel.core.projection import Projection
from eventpregel.runtime import bridge
from eventpregel.runtime.program import Node, Program


def program_of(thing: Any) -> Program | None:
    program = getattr(thing, "__dict__", {}).get("_program")
    return program if isinstance(program, Program) else None


def graphs_in(node: Node) -> list[Any]:
    """The node itself if it is a graph; else the graphs that its code refers to by name."""
    found = [thing for thing in referred_to(node.source) if program_of(thing) is not None]
    if not node.is_subgraph and (langgraph := bridge.langgraph("graphs")) is not None:
        found += langgraph.subgraphs_held_by(node.source)
    return list({id(graph): graph for graph in found}.values())


def referred_to(source: Any) -> Iterator[Any]:
    """The thing itself, and what it holds or names if it is a function."""
    yield source
    if isinstance(source, functools.partial):
        yield from (*source.args, *source.keywords.values(), *referred_to(source.func))
        return
    if program_of(source) is not None or not callable(source):
        return
    if not inspect.isfunction(source):
        yield from getattr(getattr(source, "__self__", source), "__dict__", {}).values()
    function = inspect.unwrap(getattr(source, "__func__", source))
    if inspect.isfunction(function):
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        yield from function.__defaults__ or ()
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names(constant)


def locate(program: Program, projection: Projection, ns: str) -> Program | None:
    """The program that runs in a namespace. Of a node's several, the one that the log names."""
    parts = ns.split("|") if ns else []
    for depth, part in enumerate(parts, 1):
        if part.isdigit() and part not in program.nodes:
            continue  # the number of a task's later call
        node = program.nodes.get(part.partition(":")[0])
        candidates = [p for graph in (graphs_in(node) if node else ()) if (p := program_of(graph))]
        if not candidates:
            return None
        is_numbered = depth < len(parts) and parts[depth].isdigit()
        frame = projection.frames.get("|".join(parts[: depth + is_numbered]))
        outline = projection.graphs[frame.graph].outline if frame else None
        program = next((p for p in candidates if p.outline == outline), candidates[0])
    return program


def family(program: Program) -> list[Program]:
    """The program and all that its nodes are known to run, at any depth."""
    found = [program]
    for member in found:
        for node in member.nodes.values():
            inner = (program_of(graph) for graph in graphs_in(node))
            found += [each for each in inner if each is not None and each not in found]
    return found

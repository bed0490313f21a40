"""Finding the graphs that a graph's nodes run, and whether any of them needs an event loop."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, TypeVar

from eventpregel.core.projection import Projection
from eventpregel.graph.actions import functions_of, is_runnable, parts_of
from eventpregel.runtime import bridge
from eventpregel.runtime.drivers.flows import Flow, adrive, drive, run_blocking
from eventpregel.runtime.program import Node, Program

T = TypeVar("T")


def program_of(thing: Any) -> Program | None:
    program = inspect.getattr_static(thing, "_program", None)
    return program if isinstance(program, Program) else None


def graphs_in(node: Node) -> list[Any]:
    """The node itself if it is a graph; else the graphs that its code refers to by name."""
    found = [thing for thing in referred_to(node.source) if program_of(thing) is not None]
    if not node.is_subgraph and (langgraph := bridge.langgraph("graphs")) is not None:
        found += langgraph.subgraphs_held_by(node.source)
    return list({id(graph): graph for graph in found}.values())


def referred_to(source: Any) -> Iterator[Any]:
    """The thing itself, the parts of a Runnable, and what their code holds or names."""
    for part in parts_of(source):
        for each in part, *functions_of(part):
            for thing in _held_by(each):
                yield from parts_of(thing)


def _held_by(source: Any) -> Iterator[Any]:
    yield source
    if isinstance(source, functools.partial):
        yield from (*source.args, *source.keywords.values(), *_held_by(source.func))
        return
    if program_of(source) is not None or not (callable(source) or is_runnable(source)):
        return
    held: list[Any] = []
    function = getattr(source, "__func__", source)
    if not inspect.isfunction(source):
        owner = getattr(source, "__self__", source)
        held += [*getattr(owner, "__dict__", {}).values(), owner]
        function = type(source).__call__ if owner is source else function
    function, names = inspect.unwrap(function), []
    if inspect.isfunction(function):
        names = list(dict.fromkeys(_names(function.__code__)))
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                held.append(cell.cell_contents)
        held += [*(function.__defaults__ or ()), *map(function.__globals__.get, names)]
    yield from _reached(held, names)


def _reached(held: list[Any], names: Sequence[str]) -> Iterator[Any]:
    """These objects, and all that the names lead to from them, as attributes or as keys."""
    seen = set()
    for thing in held:  # It grows.
        if id(thing) not in seen:
            seen.add(id(thing))
            yield thing
            if program_of(thing) is None:
                held += _members(thing, names)


def _members(thing: Any, names: Sequence[str]) -> list[Any]:
    """Only what is stored: reading a property would run the user's code."""
    if type(thing) is dict:
        return [thing[name] for name in names if name in thing]
    found = [inspect.getattr_static(thing, name, None) for name in names]
    for slot in [each for each in found if inspect.ismemberdescriptor(each)]:
        with suppress(AttributeError, TypeError):
            found.append(slot.__get__(thing))
    return found


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names(constant)
        elif type(constant) is str:
            yield constant


def locate(program: Program, projection: Projection, ns: str) -> Program | None:
    """The program that runs in a namespace. Of a node's several, the one that the log names."""
    parts = ns.split("|") if ns else []
    for depth, part in enumerate(parts, 1):
        if part.isdigit() and part not in program.nodes:
            continue  # the number of a task's later call
        node = program.nodes.get(part.partition(":")[0])
        candidates = programs_in(node) if node else []
        if not candidates:
            return None
        is_numbered = depth < len(parts) and parts[depth].isdigit()
        frame = projection.frames.get("|".join(parts[: depth + is_numbered]))
        outline = projection.graphs[frame.graph].outline if frame else None
        program = closest(candidates, outline)
    return program


def programs_in(node: Node) -> list[Program]:
    return [program for graph in graphs_in(node) if (program := program_of(graph))]


def closest(candidates: Sequence[Program], outline: Mapping[str, Any] | None) -> Program:
    """The one with this outline, or else the likeliest to be a later version of it."""
    if outline is None:
        return candidates[0]
    name, nodes = outline["name"], outline["nodes"]
    return max(
        candidates,
        key=lambda p: (p.outline == outline, p.name == name, len(p.nodes.keys() & nodes)),
    )


def family(program: Program) -> list[Program]:
    """The program and all that its nodes are known to run, at any depth."""
    found = [program]
    for member in found:
        for node in member.nodes.values():
            found += [each for each in programs_in(node) if each not in found]
    return found


def needs_loop(program: Program) -> bool:
    """Whether any code of the graph or of its subgraphs is async, which `invoke` cannot run."""
    return any(each.needs_loop for each in family(program))


ONLY_ASYNC: Final = NotImplementedError.__name__
"""What LangChain's tools and middleware raise if they are only async. Nothing shows that sooner."""


def drive_as_needed(program: Program, make: Callable[..., Flow[T]]) -> T:
    """Run a flow to its end from blocking code, on an event loop if the graph needs one."""
    if needs_loop(program):
        return run_blocking(adrive(make(is_async=True)))
    return drive(make(is_async=False))

"""The subagents and tools that a LangGraph node holds, found without running it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Final

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph

from eventpregel.graph.subgraphs import referred_to

_DEPTH: Final = 6
"""Enough for deepagents: a node, its tools, one of them, its function, and the graphs in that."""


def held_by(node: Any) -> Iterator[Any]:
    """The graphs and tools that a node refers to, the nearest first. It enters no graph."""
    level = list(referred_to(node))
    seen = {id(each): each for each in level}
    for _ in range(_DEPTH):
        yield from (each for each in level if isinstance(each, CompiledStateGraph | BaseTool))
        parts = {id(part): part for each in level for part in _parts(each)}
        level = [part for key, part in parts.items() if key not in seen]
        seen |= parts


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, CompiledStateGraph):
        return
    if isinstance(thing, BaseTool):  # Only a node's and a tool's own code may name a global.
        yield from referred_to(getattr(thing, "func", None) or getattr(thing, "coroutine", None))
    elif isinstance(thing, Runnable):
        yield from vars(thing).values()
    elif inspect.isfunction(thing):
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # It is not set yet.
                yield cell.cell_contents
    elif type(thing) in (dict, list, tuple):
        items = thing.values() if isinstance(thing, Mapping) else thing
        yield from (item for item in items if isinstance(item, Runnable))

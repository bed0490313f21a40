"""`adopt`, and the settings that it takes."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.checkpoint.memory import InMemorySaver

from eventpregel.core.errors import did_you_mean
from eventpregel.integrations.langchain.tool_records import named_tools
from eventpregel.integrations.langgraph.discovery import held_by
from eventpregel.integrations.langgraph.graphs import Graph, as_root, compiled_form
from eventpregel.integrations.langgraph.tools import KINDS
from eventpregel.log.eventlog import EventLog

Tools = Collection[Any]


def adopt(
    graph: Any, log: EventLog | None = None, *, read_only: Tools = (), at_most_once: Tools = ()
) -> Graph:
    """Run a LangGraph graph, such as an agent from `create_agent`, on an event log.

    It returns an ordinary eventpregel graph, in which each model call and each tool call is an
    effect. The original is not changed, and still runs on LangGraph.

    Args:
        graph: A compiled LangGraph graph, or its `StateGraph`.
        log: Takes the place of the graph's checkpointer.
        read_only: Tools, or their names, that change nothing. An experiment calls them unasked.
        at_most_once: Tools, or their names, that a crash or a retry must not repeat unasked.
    """
    if not isinstance(log, EventLog | None):
        raise TypeError(f"adopt takes an EventLog, such as EventLog('agent.db'), not {log!r}.")
    compiled = compiled_form(graph)
    app = as_root(compiled)
    if log is not None or not isinstance(compiled.checkpointer, bool | None):
        app.checkpointer = log or _log_in_place_of(compiled.checkpointer)
    if kinds := _tool_kinds(compiled, read_only=read_only, at_most_once=at_most_once):
        app = app.with_config(configurable={KINDS: kinds})
    return app


def _log_in_place_of(saver: Any) -> EventLog:
    if not isinstance(saver, InMemorySaver):
        raise TypeError(
            f"The graph keeps its threads in a {type(saver).__name__}. Give adopt an EventLog to"
            " keep them in instead. `eventpregel import-langgraph` copies those that exist."
        )
    return EventLog()


def _tool_kinds(graph: Any, **marked: Tools) -> dict[str, str]:
    kinds: dict[str, str] = {}
    known = cache(lambda: set(_tool_names(graph)))
    for kind, tools in marked.items():
        for name, tool in named_tools(tools):
            # A tool object needs no finding, and middleware may add one only as the agent runs.
            if not isinstance(tool, BaseTool) and name not in known():
                raise ValueError(f"{kind} names no tool {name!r}. {did_you_mean(name, known())}")
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} cannot be both read_only and at_most_once. Choose one.")
    return kinds


def _tool_names(graph: Any) -> Iterator[str]:
    graphs = [graph]
    for each in graphs:
        for found in (
            held for node in each.builder.nodes.values() for held in held_by(node.runnable)
        ):
            if isinstance(found, BaseTool):
                yield found.name
            elif found not in graphs:
                graphs.append(found)

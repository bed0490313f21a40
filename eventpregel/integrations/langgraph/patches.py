"""The changes to LangGraph's classes, made as each is loaded.

Inside one of our tasks, a LangGraph graph runs as our subgraph, and each call of its `ToolNode` is
an effect. Libraries call both from closures, where `adopt` cannot reach, and LangGraph has no hook
for either. Outside a task, every patched method calls the original.

LangGraph may be half loaded here, so the modules that import it are imported on first use.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from eventpregel.core import errors
from eventpregel.integrations.langgraph import private
from eventpregel.integrations.langgraph.closures import noting_task
from eventpregel.runtime import control_flow
from eventpregel.runtime.calls.effects import recording_scope
from eventpregel.runtime.state.scope import enclosing

Method = Callable[..., Any]


def patch(module: ModuleType) -> None:
    match module.__name__:
        case "langgraph.errors":
            _derive_from(module)
        case "langgraph.pregel.main":
            for name in ("invoke", "ainvoke", "stream", "astream"):
                _replace(module.Pregel, name, _graph_method)
            _replace(module.Pregel, "__init__", noting_task)
        case "langgraph.prebuilt.tool_node":
            for name in (private.EXECUTE_TOOL, private.AEXECUTE_TOOL, private.FIND_CALLS):
                _replace(module.ToolNode, name, _tool_node_method)
            _replace(module.ToolNode, "__init__", noting_task)


def _derive_from(theirs: ModuleType) -> None:
    """Make our errors and signals kinds of LangGraph's, so that code which catches those works.

    Above all, middleware that retries on any `Exception` lets only their `GraphBubbleUp` pass.
    """
    for ours in (
        control_flow.GraphBubbleUp,
        control_flow.GraphInterrupt,
        errors.EmptyInputError,
        errors.GraphRecursionError,
        errors.InvalidUpdateError,
        errors.NodeTimeoutError,
        errors.UnknownInterruptError,
    ):
        if (namesake := getattr(theirs, ours.__name__, None)) and not issubclass(ours, namesake):
            first, *others = ours.__bases__
            ours.__bases__ = (first, namesake, *others)


def _replace(cls: type, name: str, replacement: Callable[[str, Method], Method]) -> None:
    if (original := getattr(cls, name, None)) is not None:  # Else `adopt` will refuse this version.
        setattr(cls, name, functools.wraps(original)(replacement(name, original)))


def _graph_method(name: str, original: Method) -> Method:
    def method(graph: Any, input: Any, config: Any = None, **arguments: Any) -> Any:
        if (scope := enclosing(config)) is None:
            return original(graph, input, config, **arguments)
        from eventpregel.integrations.langgraph.nested import call_nested

        return call_nested(scope, graph, name, input, config, arguments)

    async def awaited(graph: Any, input: Any, config: Any = None, **arguments: Any) -> Any:
        return await method(graph, input, config, **arguments)

    return awaited if name == "ainvoke" else method


def _tool_node_method(name: str, original: Method) -> Method:
    def method(node: Any, *args: Any) -> Any:
        if (scope := recording_scope()) is None:
            return original(node, *args)
        from eventpregel.integrations.langgraph import tools

        if name == private.FIND_CALLS:
            return tools.as_they_stand(scope, node, *original(node, *args))
        run = functools.partial(original, node, *args)
        return tools.call_tool(scope, node, args[0], run, is_async=name == private.AEXECUTE_TOOL)

    return method

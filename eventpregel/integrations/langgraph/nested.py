"""A LangGraph graph that is called inside one of our tasks, such as a subagent in a tool."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from eventpregel.integrations.langgraph.graphs import as_subgraph
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT
from eventpregel.runtime.state.options import merge_configs
from eventpregel.runtime.state.scope import Scope


def call_nested(
    scope: Scope, graph: Any, method: str, given: Any, config: Any, arguments: Mapping[str, Any]
) -> Any:
    """Call the same method of the adopted graph."""
    _refuse_own_thread(scope, graph, config)
    run = getattr(as_subgraph(graph), method)

    def result() -> Any:
        with _past_middleware(scope):
            return run(given, config, **arguments)

    async def awaited() -> Any:
        with _past_middleware(scope):
            return await run(given, config, **arguments)

    def chunks() -> Iterator[Any]:
        with _past_middleware(scope):
            yield from run(given, config, **arguments)

    async def awaited_chunks() -> AsyncIterator[Any]:
        with _past_middleware(scope):
            async with aclosing(run(given, config, **arguments)) as stream:
                async for chunk in stream:
                    yield chunk

    forms = {"invoke": result, "ainvoke": awaited, "stream": chunks, "astream": awaited_chunks}
    return forms[method]()


@contextmanager
def _past_middleware(scope: Scope) -> Iterator[None]:
    """These errors are for the caller. LangGraph's tools and middleware would tell the model."""
    try:
        yield
    except NOT_THE_NODES_FAULT as error:
        scope.abort(error)


def _refuse_own_thread(scope: Scope, graph: Any, config: Any) -> None:
    thread = merge_configs(graph.config, config)["configurable"].get("thread_id")
    is_another = thread not in (None, scope.attempt.run.configurable.get("thread_id"))
    if is_another and not isinstance(graph.checkpointer, bool | None):
        raise TypeError(
            f"Node {scope.attempt.node.name!r} runs the LangGraph graph {graph.name!r} on a thread"
            " of its own saver, where a replay could not stop its calls. Use"
            " adopt(graph, EventLog(...)) in its place."
        )

"""A graph as a step of a LangChain chain."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from eventpregel.graph.compiled import CompiledGraph
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.state.options import DEFAULT_LIMIT


class GraphRunnable(Runnable[Any, Any]):
    def __init__(self, graph: CompiledGraph) -> None:
        self._graph, self.name = graph, graph.name

    def _config(self, config: RunnableConfig | None) -> Config:
        """LangChain fills in its default limit, less one for a callable. Ours outranks that."""
        given: dict[str, Any] = dict(config or {})
        if given.get("recursion_limit", DEFAULT_LIMIT) in (DEFAULT_LIMIT, DEFAULT_LIMIT - 1):
            own = self._graph.config or {}
            given["recursion_limit"] = own.get("recursion_limit", DEFAULT_LIMIT)
        return given

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._graph.invoke(input, self._config(config), **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._graph.ainvoke(input, self._config(config), **kwargs)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return self._graph.stream(input, self._config(config), **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async with aclosing(self._graph.astream(input, self._config(config), **kwargs)) as chunks:
            async for chunk in chunks:
                yield chunk

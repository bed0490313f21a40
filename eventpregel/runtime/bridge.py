"""The way up to LangChain. It is taken only if the program has loaded LangChain itself."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from eventpregel.runtime.scope import Config, Observer

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run

_MODULE = "eventpregel.integrations.langchain.bridge"


class Bridge(Protocol):
    def ambient_config(self) -> Config | None:
        """The config of the Runnable that is calling the graph, if one is."""

    def observe(self, run: "Run", given: Any) -> Observer | None: ...


def langchain() -> Bridge | None:
    if "langchain_core.runnables.config" not in sys.modules:
        return None
    return import_module(_MODULE)


def as_runnable(graph: Any) -> Any:
    from langchain_core.runnables import RunnableLambda

    return RunnableLambda(graph.invoke, graph.ainvoke, name=graph.name)

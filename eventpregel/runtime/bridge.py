"""The way up to LangChain. It is taken only if the program has loaded LangChain itself."""

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from eventpregel.runtime.scope import Config, Observer

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run

_PACKAGE = "eventpregel.integrations.langchain"


class Bridge(Protocol):
    def ambient_config(self) -> Config | None:
        """The config of the Runnable that is calling the graph, if one is."""

    def observe(self, run: "Run", given: Any) -> Observer | None: ...


@cache
def _load(module: str) -> Any:
    return import_module(f"{_PACKAGE}.{module}")


def langchain() -> Bridge | None:
    return _load("bridge") if "langchain_core.runnables.config" in sys.modules else None


def as_runnable(graph: Any) -> Any:
    return _load("runnable").GraphRunnable(graph)


def join_callbacks(first: Any, second: Any) -> Any:
    """The callbacks of two configs. Each is a list of handlers, or a place in a run tree."""
    if isinstance(first, list) and isinstance(second, list):
        return [*first, *(handler for handler in second if handler not in first)]
    manager, handlers = (first, second) if isinstance(second, list) else (second, first)
    if isinstance(handlers, list):
        manager = manager.copy()
        for handler in handlers:
            manager.add_handler(handler)
    return manager

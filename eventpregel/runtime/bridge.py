"""The way up to LangChain and LangGraph. It is taken only if the program has loaded them itself."""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

from eventpregel.runtime.hooks import Config, Observer

_CHAT_MODELS = "langchain_core.language_models.chat_models"
_GRAPHS = "langgraph.graph.state"
_PATCHED = {
    _CHAT_MODELS: "langchain.models",
    "langchain_core.decisions.base": "langchain.decisions",
    "langgraph.errors": "langgraph.patches",
    "langgraph.pregel.main": "langgraph.patches",
    "langgraph.prebuilt.tool_node": "langgraph.patches",
}
"""The modules whose calls a task must see, each with the integration that patches it."""


class Bridge(Protocol):
    def ambient_config(self) -> Config | None:
        """The config of the Runnable that is calling the graph, if one is."""

    def observe(self, run: Any, given: Any) -> Observer | None: ...


@cache
def _load(module: str) -> Any:
    return import_module(f"eventpregel.integrations.{module}")


def _patch(module: ModuleType) -> None:
    integration = _load(_PATCHED[module.__name__])
    if module.__name__ != _CHAT_MODELS:  # Importing that one is enough, and may be under way.
        integration.patch(module)


class _ImportWatcher:
    """Has a module patched as soon as it is loaded, even if it is a node that imports it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHED:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _ImportWatcher))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            spec.loader = _ThenPatch(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenPatch:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch(module)


@cache
def _install() -> None:
    sys.meta_path.insert(0, _ImportWatcher())
    for name in _PATCHED:
        if name in sys.modules:
            _patch(import_module(name))  # This waits, if another thread is still loading it.


def langchain() -> Bridge | None:
    """Every run asks for this before it calls a node, and from then on the patches are in place."""
    _install()
    return _load("langchain.bridge") if "langchain_core.runnables.config" in sys.modules else None


def langgraph(module: str) -> Any:
    """A module of that integration. None if LangGraph is not loaded, or of another version."""
    if "langgraph.types" not in sys.modules or _load("langgraph.private").mismatch():
        return None
    return _load(f"langgraph.{module}")


def is_langgraph(thing: object) -> bool:
    """Whether it is one of LangGraph's graphs or builders."""
    modules = (cls.__module__ for cls in type(thing).__mro__)
    return any(module in (_GRAPHS, "langgraph.pregel.main") for module in modules)


def adopted(thing: Any, *, is_root: bool = True) -> Any:
    """Our form of a LangGraph graph, with no log. Anything else is returned as it is."""
    if not is_langgraph(thing):
        return thing
    _load("langgraph.private").check_version()
    graphs = _load("langgraph.graphs")
    return graphs.as_root(thing) if is_root else graphs.as_subgraph(thing)


def is_in_model() -> bool:
    """Whether the caller is part of a chat model's call that is being recorded."""
    return _CHAT_MODELS in sys.modules and _load("langchain.replies").IN_MODEL.get()


def as_runnable(graph: Any) -> Any:
    return _load("langchain.runnable").GraphRunnable(graph)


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

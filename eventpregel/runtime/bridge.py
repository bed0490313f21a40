"""The way up to LangChain. It is taken only if the program has loaded LangChain itself."""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

from eventpregel.runtime.hooks import Config, Observer

_PACKAGE = "eventpregel.integrations.langchain"
_CHAT_MODELS = "langchain_core.language_models.chat_models"


class Bridge(Protocol):
    def ambient_config(self) -> Config | None:
        """The config of the Runnable that is calling the graph, if one is."""

    def observe(self, run: Any, given: Any) -> Observer | None: ...


@cache
def _load(module: str) -> Any:
    return import_module(f"{_PACKAGE}.{module}")


class _ImportWatcher:
    """Has chat models recorded as soon as LangChain defines them, even if a node imports it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _CHAT_MODELS:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _ImportWatcher))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            spec.loader = _ThenRecord(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenRecord:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _load("models")


@cache
def _watch_imports() -> None:
    sys.meta_path.insert(0, _ImportWatcher())


def langchain() -> Bridge | None:
    """Every run asks for this before it calls a node, and from then on chat models are recorded."""
    if _CHAT_MODELS in sys.modules:
        _load("models")
    else:
        _watch_imports()
    return _load("bridge") if "langchain_core.runnables.config" in sys.modules else None


def is_in_model() -> bool:
    """Whether the caller is part of a chat model's call that is being recorded."""
    return _CHAT_MODELS in sys.modules and _load("replies").IN_MODEL.get()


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

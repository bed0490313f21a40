"""Looking inside LangChain's Runnables, without importing LangChain for a graph that has none."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any


def is_runnable(thing: Any) -> bool:
    """A callable must have the methods in its class, since a `Mock` has every attribute."""
    holder = thing.__class__ if callable(thing) else thing
    return not isinstance(thing, type) and hasattr(holder, "invoke") and hasattr(holder, "ainvoke")


def coerced(thing: Any) -> Any:
    """A dict of functions or Runnables stands for the Runnable that calls them side by side."""
    if not _is_parallel(thing):
        return thing
    from langchain_core.runnables import RunnableParallel

    return RunnableParallel(thing)


def _is_parallel(thing: Any) -> bool:
    parts = thing.values() if isinstance(thing, Mapping) else ()
    return bool(parts) and all(callable(p) or is_runnable(p) or _is_parallel(p) for p in parts)


def _is_a(thing: Any, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get("langchain_core.runnables.base"), name, ()))


def parts_of(thing: Any) -> Iterator[Any]:
    """What a chain, a parallel or a wrapper always runs, at any depth. Anything else is itself."""
    if _is_a(thing, "RunnableBindingBase"):
        inner = [thing.bound]
    elif _is_a(thing, "RunnableSequence"):
        inner = thing.steps
    elif _is_a(thing, "RunnableParallel"):
        inner = list(thing.steps__.values())
    else:
        yield thing
        return
    for part in inner:
        yield from parts_of(part)


def functions_of(part: Any) -> list[Any]:
    """The functions that a `RunnableLambda` wraps."""
    names = ("func", "afunc") if _is_a(part, "RunnableLambda") else ()
    return [getattr(part, name) for name in names if hasattr(part, name)]


def blocks(thing: Any) -> bool:
    """Whether awaiting it runs blocking code on a thread, where nothing can cancel it."""
    return any(map(_has_no_async_form, parts_of(thing)))


def _has_no_async_form(part: Any) -> bool:
    if _is_a(part, "RunnableLambda"):
        return not hasattr(part, "afunc")
    if not _is_a(part, "Runnable"):
        return False
    return type(part).ainvoke is sys.modules["langchain_core.runnables.base"].Runnable.ainvoke

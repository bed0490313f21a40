"""From what a user gives as a node or a router to something that the runtime can call.

That may be one of LangChain's Runnables. LangChain is not imported for a graph that has none.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import Any, Final, Literal, get_args, get_origin

from eventpregel.core.commands import Command
from eventpregel.core.hints import function_hints, signature_of
from eventpregel.runtime.calls.effects import is_async_callable
from eventpregel.runtime.program import NodeCallable
from eventpregel.runtime.state.injection import NodeError

_INJECTED: Final = ("config", "runtime", "writer", "store")
_OUR_TYPES: Final = re.compile("Any|Config|dict|Mapping|Runtime|Callable|Writer|Store")
_BY_KEYWORD: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def name_of(thing: Any) -> str:
    if is_runnable(thing) and callable(getattr(thing, "get_name", None)):
        return str(thing.get_name())
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    return str(getattr(thing, "__name__", type(thing).__name__))


def to_action(thing: Any, name: str, also: Collection[str] = ()) -> NodeCallable:
    """Parameters after the first are filled in by name: config, runtime, writer, store, `also`."""
    if is_runnable(thing):
        return NodeCallable(name, thing.invoke, thing.ainvoke, [("config", "config")])
    if not callable(thing):
        raise TypeError(f"{name!r} must be a function, a Runnable or a graph, not {thing!r}.")
    if inspect.isgeneratorfunction(thing) or inspect.isasyncgenfunction(thing):
        raise TypeError(f"{name!r} is a generator. Return the result; stream with a writer.")
    bound = thing.keywords if isinstance(thing, functools.partial) else ()
    wants = []
    for parameter in _parameters(thing)[1:]:
        if parameter.kind in _BY_KEYWORD and parameter.name not in bound:
            if parameter.name in also or _is_ours(thing, parameter):
                wants.append((parameter.name, parameter.name))
            elif "error" in also and hints_of(thing).get(parameter.name) is NodeError:
                wants.append((parameter.name, "error"))
    if is_async_callable(thing):
        return NodeCallable(name, None, thing, wants)
    return NodeCallable(name, thing, None, wants)


def _is_ours(function: Any, parameter: inspect.Parameter) -> bool:
    """Not if its own default and a type such as `int` show that it only shares the name."""
    if parameter.name not in _INJECTED:
        return False
    if parameter.default is parameter.empty or parameter.annotation is parameter.empty:
        return True
    return bool(_OUR_TYPES.search(str(hints_of(function).get(parameter.name, "Any"))))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(signature_of(function).parameters.values())
    except (TypeError, ValueError):
        return []


def hints_of(function: Any) -> dict[str, Any]:
    return {} if is_runnable(function) or isinstance(function, type) else function_hints(function)


def state_hint(function: Any) -> Any:
    """The annotation of the first parameter, or None."""
    parameters = [] if is_runnable(function) else _parameters(function)
    return hints_of(function).get(parameters[0].name) if parameters else None


def literals(hint: Any) -> list[Any] | None:
    return list(get_args(hint)) if get_origin(hint) is Literal else None


def declared_gotos(function: Any) -> list[str]:
    """The nodes in a return annotation such as `Command[Literal["a", "b"]]`."""
    hint = hints_of(function).get("return")
    commands = [h for h in (hint, *get_args(hint)) if get_origin(h) is Command]
    return [name for h in commands for name in literals(get_args(h)[0]) or ()]


def may_command(function: Any) -> bool:
    """Whether a node might return a Command that it has not declared. Only warnings rely on it."""
    hint = hints_of(function).get("return")
    if any(h is Command or get_origin(h) is Command for h in (hint, *get_args(hint))):
        return True
    code = getattr(inspect.unwrap(function), "__code__", None)
    return type(code) is not CodeType or "Command" in (*code.co_names, *code.co_freevars)


# Inside a Runnable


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

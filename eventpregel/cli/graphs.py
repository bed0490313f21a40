"""From `module:graph` to a compiled graph."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from eventpregel.cli.failures import Failure, describe
from eventpregel.cli.terminal import output_aside
from eventpregel.core.errors import did_you_mean
from eventpregel.core.hints import signature_of
from eventpregel.graph.builder import StateGraph
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.eventlog import EventLog
from eventpregel.runtime.bridge import adopted, is_langgraph
from eventpregel.runtime.drivers.flows import run_blocking


def load_graph(reference: str) -> CompiledGraph:
    """`reference` names a builder, a compiled graph, or a function that returns either."""
    if "://" in reference or Path(reference).suffix in (".db", ".sqlite", ".jsonl"):
        raise Failure(f"{reference} is not a graph. MODULE:GRAPH comes first, as in agent:graph.")
    where, colon, name = reference.rpartition(":")
    if not colon:
        where, name = reference, ""
    with output_aside(), _loading(reference):
        found = _attribute(_module(where), where, name)
        if callable(found) and not isinstance(found, CompiledGraph | type):
            found = _call_factory(found, reference)
        found = found.compile() if isinstance(found, StateGraph) else adopted(found)
    if not isinstance(found, CompiledGraph):
        raise Failure(
            f"{reference} gives a {type(found).__module__}.{type(found).__name__}. Name an"
            " eventpregel or LangGraph graph, compiled or not, or a function that returns one."
        )
    return found


def load_function(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where:
        raise Failure(f"Name a function as MODULE:FUNCTION, not {reference!r}.")
    with _loading(reference):
        found = _attribute(_module(where), where, name)
    if not callable(found):
        raise Failure(f"{reference} is a {type(found).__name__}. Name a function.")
    return found


def on_log(graph: CompiledGraph, log: EventLog) -> CompiledGraph:
    """A copy of the graph that uses this log, in place of any that it was compiled with."""
    return graph.copy({"checkpointer": log})


def prints_aside(as_json: bool) -> AbstractContextManager[object]:
    """What nodes print must not end up in the middle of JSON."""
    return output_aside() if as_json else nullcontext()


@contextmanager
def _loading(reference: str) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        raise Failure(f"Cannot load {reference}: {describe(error)}") from error


def _module(where: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        return _module_at(Path(where))
    try:
        return import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
        raise Failure(
            f"There is no module {where!r} in this folder or among the installed packages. Run the"
            " command from your project's folder, or give a path: path/to/agent.py:graph."
        ) from None


def _module_at(given: Path) -> ModuleType:
    """Imported under its real name, since the log knows classes by their modules."""
    path = given.resolve()
    if not path.is_file():
        raise Failure(f"There is no file {given}. Check the path.")
    root, names = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, names = root.parent, [root.name, *names]
    sys.path.insert(0, str(root))
    module = import_module(".".join(names))
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise Failure(f"{given} has the name of a module that is already loaded. Rename the file.")
    return module


def _attribute(module: ModuleType, where: str, name: str) -> Any:
    graphs = [
        key
        for key, value in vars(module).items()
        if isinstance(value, StateGraph | CompiledGraph) or is_langgraph(value)
    ]
    if not name:
        options = " or ".join(f"{where}:{key}" for key in graphs or ["NAME"])
        raise Failure(f"Say which graph of {where} to use: {options}.")
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            known = graphs or [key for key in vars(module) if not key.startswith("_")]
            raise Failure(f"{where} has nothing named {name!r}. {did_you_mean(name, known)}")
        found = getattr(found, part)
    return found


def _call_factory(factory: Any, reference: str) -> Any:
    required = [
        parameter.name
        for parameter in signature_of(factory).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if unknown := [name for name in required if name not in ("checkpointer", "log")]:
        raise Failure(
            f"{reference} needs the argument {unknown[0]!r}. Name a graph, or a function that"
            " needs no argument other than `checkpointer` or `log`."
        )
    made = factory(**dict.fromkeys(required))  # `on_log` gives it the log.
    return run_blocking(made) if inspect.iscoroutine(made) else made

"""The arguments of a tool that the graph supplies, and that the model never sees."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, Final, Generic, Union, get_args, get_origin

import attrs
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from typing_extensions import TypeVar

from eventpregel.core.hints import function_hints, signature_of
from eventpregel.integrations.langchain.tool_stream import emit_delta
from eventpregel.runtime.state.injection import ContextT, ExecutionInfo, Injected, StreamWriter

_LANGGRAPHS: Final = "langgraph.prebuilt.tool_node"

StateT = TypeVar("StateT", default=Any)


class InjectedState(InjectedToolArg):
    """`Annotated[dict, InjectedState]` is the state; `InjectedState("key")` is one key of it."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[BaseStore, InjectedStore]` is the store that the graph was compiled with."""


@attrs.frozen(slots=False, repr=False)
class ToolRuntime(_DirectlyInjectedToolArg, Injected, Generic[ContextT, StateT]):
    """Given to a tool's parameter of this type. None of it is logged."""

    state: StateT
    context: ContextT
    config: Mapping[str, Any]
    stream_writer: StreamWriter
    tool_call_id: str | None
    store: Any
    tools: Sequence[BaseTool] = ()
    execution_info: ExecutionInfo | None = None
    server_info: None = None

    def emit_output_delta(self, delta: Any) -> None:
        """Send a piece of the tool's output to `stream_mode="tools"`."""
        emit_delta(self.config, self.tool_call_id, delta)


def langgraphs(ours: type) -> type:
    """LangGraph's class of the same name, which `langchain.tools` exports too; or else ours.

    A program that uses it has imported it, so we need not.
    """
    return getattr(sys.modules.get(_LANGGRAPHS), ours.__name__, ours)


def _is_a(mark: Any, ours: type) -> bool:
    return issubclass(mark if isinstance(mark, type) else type(mark), (ours, langgraphs(ours)))


Supplier = Callable[[ToolRuntime], Any]


@attrs.frozen
class Injections:
    """A tool's hidden parameters: those that we fill in, and the names of all."""

    suppliers: Mapping[str, Supplier]
    hidden: frozenset[str]
    state_keys: frozenset[str | None]  # those that it is given; None stands for them all

    def shown(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The model's arguments. It must not be able to pass one that is hidden from it."""
        return {name: value for name, value in args.items() if name not in self.hidden}

    def supply(self, runtime: ToolRuntime) -> dict[str, Any]:
        supplied = {name: supplier(runtime) for name, supplier in self.suppliers.items()}
        return {name: value for name, value in supplied.items() if value is not _DEFAULT}


_DEFAULT = object()
_UNTYPED: Final = (inspect.Parameter.empty, Any, "Any")


def injections_of(tool: BaseTool, messages_key: str) -> Injections:
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    parameters = signature_of(function).parameters
    hints = dict(get_all_basemodel_annotations(tool.get_input_schema()))
    declared = function_hints(function, extras=True)
    hints |= {k: v for k, v in declared.items() if k in parameters and any(_marks(v))}
    if "runtime" in parameters and parameters["runtime"].annotation in _UNTYPED:
        hints["runtime"] = ToolRuntime
    suppliers, hidden, keys = {}, set(), set[str | None]()
    for name, hint in hints.items():
        for mark in _marks(hint):
            hidden.add(name)
            if _is_a(mark, ToolRuntime) or _is_a(mark, InjectedState):
                keys.add(getattr(mark, "field", None))
            optional = (
                name in parameters and parameters[name].default is not inspect.Parameter.empty
            )
            if not isinstance(mark, InjectedToolCallId):  # LangChain itself fills that in.
                where = f"{tool.name}({name}=...)"
                suppliers[name] = _supplier(mark, hint, messages_key, where, optional=optional)
    return Injections(suppliers, frozenset(hidden), frozenset(keys))


def _marks(hint: Any) -> Iterator[Any]:
    origin = get_origin(hint) or hint
    if origin is Annotated:
        for mark in get_args(hint)[1:]:
            if isinstance(mark, InjectedToolArg):
                yield mark
            elif isinstance(mark, type) and issubclass(mark, InjectedToolArg):
                yield mark()
    elif origin in (Union, UnionType):
        for option in get_args(hint):
            yield from _marks(option)
    elif isinstance(origin, type) and issubclass(origin, _DirectlyInjectedToolArg):
        yield origin


def _supplier(mark: Any, hint: Any, key: str, where: str, *, optional: bool) -> Supplier:
    def lacking(problem: str) -> Any:
        if optional:
            return _DEFAULT
        raise ValueError(f"Cannot fill in {where}: {problem}")

    def state(runtime: ToolRuntime) -> Any:
        whole, field = runtime.state, mark.field
        if isinstance(whole, list) and (field is not None or list not in _classes_in(hint)):
            whole = {key: whole}  # The state is the conversation, and a tool is written for both.
        if field is None:
            return whole
        if field in whole if isinstance(whole, Mapping) else hasattr(whole, field):
            return whole[field] if isinstance(whole, Mapping) else getattr(whole, field)
        return lacking(f"the state has no {field!r}. Write it first, or give a default.")

    def store(runtime: ToolRuntime) -> Any:
        if runtime.store is None:
            return lacking("there is no store. Compile the graph with store=InMemoryStore().")
        # The parameter may name LangGraph's abstract class, and pydantic checks that.
        theirs = getattr(sys.modules.get("langgraph.store.base"), "BaseStore", None)
        if theirs is not None and theirs in _classes_in(hint):
            theirs.register(runtime.store.__class__)
        return runtime.store

    if _is_a(mark, ToolRuntime):
        return partial(_runtime_as, mark)
    if _is_a(mark, InjectedState):
        return state
    if _is_a(mark, InjectedStore):
        return store
    return lambda _: lacking("ToolNode has no value for it. Use InjectedState or ToolRuntime.")


def _classes_in(hint: Any) -> list[Any]:
    if (origin := get_origin(hint)) in (Annotated, Union, UnionType):
        return [each for option in get_args(hint) for each in _classes_in(option)]
    return [origin or hint]


def _runtime_as(cls: Any, runtime: ToolRuntime) -> Any:
    """An instance of the very class that the parameter names, since pydantic checks that."""
    if isinstance(runtime, cls):
        return runtime
    values = attrs.asdict(runtime, recurse=False)
    if issubclass(cls, ToolRuntime):
        return cls(**values)
    if runtime.execution_info is not None:
        info = attrs.asdict(runtime.execution_info)
        values["execution_info"] = _filled(langgraphs(ExecutionInfo), info)
    return _filled(_adopted(cls), values)


def _filled(cls: type, values: Mapping[str, Any]) -> Any:
    """LangGraph's classes have more fields in some versions than in others."""
    names = signature_of(cls).parameters
    return cls(**{name: value for name, value in values.items() if name in names})


@cache
def _adopted(cls: type) -> type:
    return type(cls.__name__, (cls, Injected), {"emit_output_delta": ToolRuntime.emit_output_delta})

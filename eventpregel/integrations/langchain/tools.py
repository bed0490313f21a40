"""`ToolNode`: runs the tool calls of the last model reply, each as an effect."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal

import attrs
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import get_executor_for_config
from langchain_core.runnables.utils import gather_with_concurrency
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools import tool as make_tool

from eventpregel.codec import ValueCodec
from eventpregel.core.calls.decision import Call
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import did_you_mean
from eventpregel.graph.arguments import refuse
from eventpregel.integrations.langchain.injection import (
    InjectedState,
    InjectedStore,
    ToolRuntime,
    injections_of,
)
from eventpregel.integrations.langchain.tool_inputs import messages_of, read_input
from eventpregel.integrations.langchain.tool_records import (
    ToolRecords,
    addressed_to,
    read_only_tools,
)
from eventpregel.integrations.langchain.tool_results import combine
from eventpregel.integrations.langchain.toolcall import (
    Invocation,
    ToolCallRequest,
    ToolInvocationError,
    error_message,
    error_policy,
)
from eventpregel.runtime.calls.effects import is_async_callable, record, recording_scope
from eventpregel.runtime.control_flow import Paused
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, drive
from eventpregel.runtime.foreign import natives
from eventpregel.runtime.state.injection import Runtime, node_runtime
from eventpregel.runtime.state.scope import CURRENT, Scope

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolCallRequest",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "tools_condition",
]

_COPIER = ValueCodec(mode="volatile")


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node "tools" if the last message calls any, or else to the end."""
    last = messages_of(state, messages_key)[-1]
    return "tools" if getattr(last, "tool_calls", None) else "__end__"


@attrs.frozen
class _Together:
    """A request to run flows side by side, each to its end even if another fails or pauses."""

    flows: Sequence[Flow[Any]]
    config: RunnableConfig

    def block(self) -> list[Any]:
        flows = [_outcome(flow) for flow in self.flows]
        if len(flows) < 2:
            return [drive(flow) for flow in flows]
        width = self.config.get("max_concurrency") or len(flows)
        with get_executor_for_config({"max_concurrency": min(width, 64)}) as pool:
            return list(pool.map(drive, flows))

    async def wait(self) -> list[Any]:
        jobs = (adrive(_outcome(flow)) for flow in self.flows)
        return await gather_with_concurrency(self.config.get("max_concurrency"), *jobs)


def _outcome(flow: Flow[Any]) -> Flow[Any]:
    try:
        return (yield from flow)
    except Exception as error:
        return error


def _raise_any(outcomes: Sequence[Any]) -> None:
    """The first failure in call order, or else all the questions."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    for error in errors:
        if not isinstance(error, Paused):
            raise error
    if errors:
        raise Paused([question for error in errors for question in error.args[0]])


class ToolNode(Runnable[Any, Any]):
    """A node that runs the tool calls of the last `AIMessage` side by side.

    Args:
        tools: LangChain tools, or functions to make them from.
        handle_tool_errors: Which errors go back to the model as a `ToolMessage`. By default, only
            arguments that do not fit. True, or a text to send: all. Exception classes: those.
            A function from the error to a text: those that its annotation names. False: none.
        messages_key: Where the state keeps the conversation.
        read_only: The tools that change nothing, or their names; True for all. A tool may also say
            so itself, with `readOnlyHint` in its metadata, as MCP tools do.
        wrap_tool_call: A function of a `ToolCallRequest` and `execute`, which stands around each
            call. Each `execute(request)` is one effect. The wrapper itself is the node's code.
        awrap_tool_call: The same with `await`, which async runs prefer.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: Sequence[str] | None = None,
        handle_tool_errors: Any = MISSING,
        messages_key: str = "messages",
        read_only: Collection[BaseTool | Callable[..., Any] | str] | bool = (),
        wrap_tool_call: Callable[[ToolCallRequest, Callable[..., Any]], Any] | None = None,
        awrap_tool_call: Callable[[ToolCallRequest, Callable[..., Any]], Awaitable[Any]]
        | None = None,
        **unsupported: Any,
    ) -> None:
        refuse("ToolNode", {key: value for key, value in unsupported.items() if value is not None})
        self.name, self._tags, self._key = name, list(tags or ()), messages_key
        self._policy = error_policy(handle_tool_errors)
        self.tools_by_name: dict[str, BaseTool] = {}
        for given in tools:
            tool = given if isinstance(given, BaseTool) else make_tool(given)
            if self.tools_by_name.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"Two tools are named {tool.name!r}. Rename one.")
        self._injections = {
            name: injections_of(tool, messages_key) for name, tool in self.tools_by_name.items()
        }
        marked = read_only_tools(read_only, self.tools_by_name)
        self._records = ToolRecords(self.tools_by_name, marked, messages_key)
        if is_async_callable(wrap_tool_call):
            raise TypeError("wrap_tool_call is an async function. Pass it as awrap_tool_call.")
        self._wrap, self._awrap = wrap_tool_call, awrap_tool_call

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls in a state or a list of messages, and return their answers."""
        refuse("ToolNode.invoke", kwargs)
        if self._awrap is not None and self._wrap is None:
            raise TypeError(
                "This ToolNode has only awrap_tool_call, which a blocking run would skip."
                " Use ainvoke or astream, or give wrap_tool_call too."
            )
        return drive(self._run(input, ensure_config(config), is_async=False))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """`invoke` for async code: run the tool calls, and return their answers."""
        refuse("ToolNode.ainvoke", kwargs)
        return await adrive(self._run(input, ensure_config(config), is_async=True))

    def _run(self, given: Any, config: RunnableConfig, *, is_async: bool) -> Flow[Any]:
        config["tags"] = [*config.get("tags", ()), *self._tags]
        config.pop("run_id", None)
        calls, state = read_input(given, self._key)
        states = [self._own_copy(call, state) if len(calls) > 1 else state for call in calls]
        requests = [self._request(*each, config) for each in zip(calls, states, strict=True)]
        returned: list[Call] = []
        answers = [self._answer(request, returned, is_async=is_async) for request in requests]
        outcomes = yield _Together(answers, config)
        if (scope := CURRENT.get()) and any(isinstance(each, Exception) for each in outcomes):
            for call in returned:
                scope.recorder.release(call)  # If the node tries again, these are served.
        _raise_any(outcomes)
        return combine(
            outcomes, lambda said: said if isinstance(state, list) else {self._key: said}
        )

    def _own_copy(self, call: ToolCall, state: Any) -> Any:
        """What one tool or its wrapper changes in place must not reach its siblings."""
        injections = self._injections.get(call["name"])
        if not (self._wrap or self._awrap or (injections and injections.suppliers)):
            return state
        copy = _COPIER.decode(_COPIER.encode(state))
        if (scope := CURRENT.get()) is not None and type(state) is dict:
            copy |= {key: state[key] for key in scope.attempt.run.untracked.values if key in state}
        return copy

    def _request(self, call: ToolCall, state: Any, config: RunnableConfig) -> ToolCallRequest:
        scope = CURRENT.get()
        node: Runtime[Any] = Runtime() if scope is None else node_runtime(scope.attempt)
        own = {**config, "metadata": {**config.get("metadata", {}), "lc_tool_call_id": call["id"]}}
        tools = list(self.tools_by_name.values())
        about = node.stream_writer, call["id"], node.store, tools, node.execution_info
        runtime = ToolRuntime(state, node.context, own, *about)
        return ToolCallRequest(call, self.tools_by_name.get(call["name"]), state, runtime)

    def _answer(
        self, request: ToolCallRequest, returned: list[Call], *, is_async: bool
    ) -> Flow[Any]:
        awaits = is_async and (self._awrap is not None or self._wrap is None)
        execute = partial(self._execute, returned=returned, is_async=awaits)
        if (wrapper := self._awrap if awaits else self._wrap) is None:
            return execute(request)
        driver = adrive if awaits else drive
        flow = self._wrapped(request, partial(wrapper, request, lambda its: driver(execute(its))))
        return _beside(CURRENT.get(), flow) if is_async and not awaits else flow

    def _wrapped(self, request: ToolCallRequest, wrapper: Callable[[], Any]) -> Flow[Any]:
        try:
            return natives((yield Execute(wrapper)))
        except Exception as error:
            if not self._policy.handles(error):
                raise
            return error_message(request.tool_call, self._policy.explain(error))

    def _execute(
        self, request: ToolCallRequest, returned: list[Call], *, is_async: bool
    ) -> Flow[Any]:
        """Not itself a generator: calls are claimed now, in the model's order."""
        call, tool, runtime = request.tool_call, request.tool, request.runtime
        if tool is None:
            hint = did_you_mean(call["name"], self.tools_by_name)
            return _ready(error_message(call, f"Error: there is no tool {call['name']!r}. {hint}"))
        if self.tools_by_name.get(tool.name) is tool:
            injections, records = self._injections[tool.name], self._records
        else:  # A wrapper has brought its own.
            injections = injections_of(tool, self._key)
            records = ToolRecords({tool.name: tool}, {}, self._key)
        call = {**call, "name": tool.name}
        invocation = Invocation(tool, injections, call, runtime)
        run = partial(invocation.run, self._policy, self._key)
        if (scope := recording_scope()) is None:
            return run(is_async=is_async)
        claimed = records.claim(scope, call, injections, runtime.state)
        awaits = is_async and not _blocks(tool)
        driver = adrive if awaits else drive
        flow = record(
            scope,
            claimed,
            lambda: driver(run(is_async=awaits)),
            is_async=awaits,
            watch=partial(records.watch, tool.name),
        )

        def answering() -> Flow[Any]:
            # Cancelling cannot stop a tool that blocks, so its own thread logs the result.
            result = yield from (_beside(scope, flow) if is_async and not awaits else flow)
            returned.append(claimed)
            return addressed_to(call, result)

        return answering()


def _blocks(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun


def _beside(scope: Scope | None, flow: Flow[Any]) -> Flow[Any]:
    scheduler = scope.attempt.run.scheduler if scope else None
    if scheduler is None or not scheduler.is_async:  # The caller runs an event loop of its own.
        return (yield Execute(partial(asyncio.to_thread, drive, flow)))
    return (yield scheduler.blocking(partial(drive, flow)))


def _ready(value: Any) -> Flow[Any]:
    yield from ()
    return value

"""`ToolNode`: runs the tool calls of the last model reply, each as an effect."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import attrs
from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import get_executor_for_config
from langchain_core.runnables.utils import gather_with_concurrency
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools import tool as make_tool

from eventpregel.codec import ValueCodec
from eventpregel.core.calls.decision import Call
from eventpregel.core.commands import Command
from eventpregel.core.errors import did_you_mean
from eventpregel.graph.arguments import refuse
from eventpregel.integrations.langchain.injection import (
    InjectedState,
    InjectedStore,
    ToolRuntime,
    injections_of,
)
from eventpregel.integrations.langchain.tool_records import (
    ToolRecords,
    addressed_to,
    as_last_edited,
    read_only_tools,
)
from eventpregel.integrations.langchain.toolcall import Invocation, error_message, error_policy
from eventpregel.runtime.calls.effects import record, recording_scope
from eventpregel.runtime.control_flow import Paused
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, drive
from eventpregel.runtime.state.injection import Runtime, node_runtime
from eventpregel.runtime.state.inputs import Reader
from eventpregel.runtime.state.scope import CURRENT, Scope

__all__ = ["InjectedState", "InjectedStore", "ToolNode", "ToolRuntime", "tools_condition"]

_COPIER = ValueCodec(mode="volatile")


def _messages(state: Any, key: str) -> Sequence[Any]:
    if not isinstance(state, list):
        state = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not state:
        raise ValueError(f"The state has no messages under {key!r}. Is messages_key right?")
    return state  # type: ignore[no-any-return]


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node "tools" if the last message calls any, or else to the end."""
    last = _messages(state, messages_key)[-1]
    return "tools" if getattr(last, "tool_calls", None) else "__end__"


def _is_call(thing: Any) -> bool:
    return isinstance(thing, dict) and thing.get("type") == "tool_call"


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
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: Sequence[str] | None = None,
        handle_tool_errors: Any = None,
        messages_key: str = "messages",
        read_only: Collection[BaseTool | Callable[..., Any] | str] | bool = (),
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
        self._injections = {name: injections_of(tool) for name, tool in self.tools_by_name.items()}
        self._records = ToolRecords(
            self.tools_by_name, read_only_tools(read_only, self.tools_by_name), messages_key
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run the tool calls in a state or a list of messages, and return their answers."""
        refuse("ToolNode.invoke", kwargs)
        return drive(self._run(input, ensure_config(config), is_async=False))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """`invoke` for async code: run the tool calls, and return their answers."""
        refuse("ToolNode.ainvoke", kwargs)
        return await adrive(self._run(input, ensure_config(config), is_async=True))

    def _run(self, given: Any, config: RunnableConfig, *, is_async: bool) -> Flow[Any]:
        config["tags"] = [*config.get("tags", ()), *self._tags]
        config.pop("run_id", None)
        calls, state = self._calls(given)
        states = [self._own_copy(call, state) if len(calls) > 1 else state for call in calls]
        claimed: list[Call | None] = []
        answer = partial(self._answer, claimed=claimed, config=config, is_async=is_async)
        outcomes = yield _Together(list(map(answer, calls, states)), config)
        if (scope := CURRENT.get()) and any(isinstance(each, Exception) for each in outcomes):
            for call, outcome in zip(claimed, outcomes, strict=True):
                if call is not None and not isinstance(outcome, Exception):
                    scope.recorder.release(call)  # If the node tries again, these are served.
        _raise_any(outcomes)
        results = [r for each in outcomes for r in (each if type(each) is list else [each])]
        is_bare = isinstance(given, list) and state is given

        def update(messages: list[Any]) -> Any:
            return messages if is_bare else {self._key: messages}

        if not any(isinstance(result, Command) for result in results):
            return update(results)
        return [result if isinstance(result, Command) else update([result]) for result in results]

    def _calls(self, given: Any) -> tuple[Sequence[ToolCall], Any]:
        """The calls to make, and the state that their tools may ask for."""
        sent = given if isinstance(given, list) else [given]
        if sent and all(map(_is_call, sent)):
            if (scope := CURRENT.get()) is None:
                return sent, {}
            run = scope.attempt.run
            # Not the run's own reader, which a call that outlives its step could leave stale.
            reader = Reader(run.frame, run.codec, run.untracked.values, run.writer.copy_plans)
            state = reader.read(run.program.shown)
            return as_last_edited(sent, state, self._key, scope), state
        for message in reversed(_messages(given, self._key)):
            if isinstance(message, AIMessage):
                return message.tool_calls, given
        raise ValueError(f"There is no AIMessage in {self._key!r}, so there are no tools to call.")

    def _own_copy(self, call: ToolCall, state: Any) -> Any:
        """What one tool changes in place must not reach its siblings."""
        injections = self._injections.get(call["name"])
        if injections is None or not injections.suppliers:
            return state
        copy = _COPIER.decode(_COPIER.encode(state))
        if (scope := CURRENT.get()) is not None and type(state) is dict:
            copy |= {key: state[key] for key in scope.attempt.run.untracked.values if key in state}
        return copy

    def _answer(
        self,
        call: ToolCall,
        state: Any,
        claimed: list[Call | None],
        config: RunnableConfig,
        *,
        is_async: bool,
    ) -> Flow[Any]:
        """Not itself a generator: calls are claimed now, in the model's order."""
        name = call["name"]
        claimed.append(None)
        if name not in self.tools_by_name:
            hint = did_you_mean(name, self.tools_by_name)
            return _ready(error_message(call, f"Error: there is no tool {name!r}. {hint}"))
        injections, runtime = self._injections[name], self._runtime(call, state, config)
        invocation = Invocation(self.tools_by_name[name], injections, call, runtime, config)
        run = partial(invocation.run, self._policy, self._key)
        if (scope := recording_scope()) is None:
            return run(is_async=is_async)
        mine = claimed[-1] = self._records.claim(scope, call, injections, state)
        awaits = is_async and not _blocks(invocation.tool)
        driver = adrive if awaits else drive
        flow = record(
            scope,
            mine,
            lambda: driver(run(is_async=awaits)),
            is_async=awaits,
            watch=partial(self._records.watch, name),
        )
        # Cancelling cannot stop a tool that blocks, so its own thread logs the result.
        return _answering(call, _beside(scope, flow) if is_async and not awaits else flow)

    def _runtime(self, call: ToolCall, state: Any, config: RunnableConfig) -> ToolRuntime:
        scope = CURRENT.get()
        node: Runtime[Any] = Runtime() if scope is None else node_runtime(scope.attempt)
        tools = list(self.tools_by_name.values())
        about = node.stream_writer, call["id"], node.store, tools, node.execution_info
        return ToolRuntime(state, node.context, config, *about)


def _answering(call: ToolCall, flow: Flow[Any]) -> Flow[Any]:
    return addressed_to(call, (yield from flow))


def _blocks(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun


def _beside(scope: Scope, flow: Flow[Any]) -> Flow[Any]:
    scheduler = scope.attempt.run.scheduler
    if not scheduler.is_async:  # The node runs an event loop of its own.
        return (yield Execute(partial(asyncio.to_thread, drive, flow)))
    return (yield scheduler.blocking(partial(drive, flow)))


def _ready(value: Any) -> Flow[Any]:
    yield from ()
    return value

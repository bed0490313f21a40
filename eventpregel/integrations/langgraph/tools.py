"""Each call that LangGraph's `ToolNode` makes, as one effect under the tool's name."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Final

from langchain_core.messages import ToolCall
from langgraph import types

from eventpregel.core.calls.decision import Kind
from eventpregel.core.commands import Command, Overwrite, Send
from eventpregel.integrations.langchain.injection import Injections
from eventpregel.integrations.langchain.tool_records import (
    ToolRecords,
    addressed_to,
    as_last_edited,
)
from eventpregel.integrations.langchain.tool_stream import emit_delta
from eventpregel.integrations.langgraph import private
from eventpregel.integrations.langgraph.closures import as_when_built
from eventpregel.integrations.langgraph.task_config import read_state
from eventpregel.runtime.calls.effects import record
from eventpregel.runtime.control_flow import ParentCommand
from eventpregel.runtime.drivers.flows import Execute, Flow, adrive, drive
from eventpregel.runtime.foreign import native, natives
from eventpregel.runtime.state.scope import Scope, require_scope

KINDS: Final = "__eventpregel_tool_kinds"
"""In a graph's `configurable`, and so in its subgraphs': the marks that `adopt` was given."""


def call_tool(
    scope: Scope, node: Any, request: Any, run: Callable[[], Any], *, is_async: bool
) -> Any:
    """`run` is LangGraph's own execution of the request. If `is_async`, both give an awaitable."""
    if request.tool is None:
        return run()  # It only tells the model that there is no such tool.
    private.check_version()
    driver = adrive if is_async else drive

    def body() -> Any:
        return driver(_outcome(run, request.runtime))

    return driver(_recorded(scope, node, request, body, is_async=is_async))


def _recorded(
    scope: Scope, node: Any, request: Any, body: Callable[[], Any], *, is_async: bool
) -> Flow[Any]:
    call, tool, run = request.tool_call, request.tool, scope.attempt.run
    name = call["name"]
    known: dict[str, Kind] = {name: "read_only"} if private.is_read_only(tool) else {}
    marked = known | run.configurable.get(KINDS, {})
    records = as_when_built(
        node, lambda: ToolRecords({name: tool}, marked, private.messages_key(node))
    )
    given = request.runtime.state
    state = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    # The steps that remain, and untracked counts, start afresh when a thread is resumed.
    logged = {key: value for key, value in state.items() if key in run.frame.values}
    claimed = records.claim(scope, call, Injections({}, *private.injected_arguments(tool)), logged)
    outcome = yield from record(
        scope, claimed, body, is_async=is_async, watch=lambda: records.watch(name)
    )
    if type(outcome) is dict and outcome.keys() == {"result", "writes"}:
        scope.attempt.queue(scope.path, outcome["writes"])
        outcome = outcome["result"]
    return _as_theirs(addressed_to(call, outcome))


def _outcome(run: Callable[[], Any], runtime: Any) -> Flow[Any]:
    """The result, with any writes sent through the config, since a served tool sends none."""
    scope = require_scope("A tool")
    try:
        with private.sending_output_to(partial(emit_delta, runtime.config, runtime.tool_call_id)):
            result = natives((yield Execute(run)))
    except ParentCommand as escaped:  # from a graph that the tool ran
        result = escaped.args[0]
    finally:
        writes = scope.attempt.take_queued(scope.path)
    if not writes:
        return result
    return {"result": result, "writes": [(key, native(value)) for key, value in writes]}


def _as_theirs(value: Any) -> Any:
    """Middleware and `ToolNode` know a command by its class."""
    if isinstance(value, Command):
        update = value.update
        if type(update) is dict:
            update = {k: _as_theirs(v) if type(v) is Overwrite else v for k, v in update.items()}
        graph = value.graph and types.Command.PARENT  # It is compared by identity.
        return types.Command(graph=graph, update=update, goto=_as_theirs(value.goto))
    if isinstance(value, Send):
        return types.Send(value.node, value.arg)
    if isinstance(value, Overwrite):
        return types.Overwrite(value.value)
    return type(value)(map(_as_theirs, value)) if type(value) in (list, tuple) else value


def as_they_stand(
    scope: Scope, node: Any, calls: list[ToolCall], shape: str
) -> tuple[Collection[ToolCall], str]:
    """The calls that a `ToolNode` has found in its input, brought up to date with any edit."""
    key = private.messages_key(node)
    if scope.attempt.task.sent and scope.attempt.run.frame.edited.get(key):
        return as_last_edited(calls, read_state(), key, scope), shape
    return calls, shape

"""Finds the tool calls, and the state that goes with them, in whatever a `ToolNode` is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall

from eventpregel.graph.schemas import ROOT
from eventpregel.integrations.langchain.tool_records import as_last_edited
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.inputs import present
from eventpregel.runtime.state.scope import CURRENT, Scope


class ToolInput(NamedTuple):
    calls: Sequence[ToolCall]
    state: Any


def messages_of(state: Any, key: str) -> Sequence[Any]:
    if not isinstance(state, list):
        state = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not state:
        raise ValueError(f"The state has no messages under {key!r}. Is messages_key right?")
    return state  # type: ignore[no-any-return]


def read_input(given: Any, key: str) -> ToolInput:
    scope, sent = CURRENT.get(), given if isinstance(given, list) else [given]
    if isinstance(given, dict) and given.get("__type") == "tool_call_with_context":
        return ToolInput(_standing([given["tool_call"]], key, scope), given["state"])
    if sent and all(isinstance(each, dict) and each.get("type") == "tool_call" for each in sent):
        return ToolInput(_standing(sent, key, scope), _state(scope.attempt) if scope else {})
    for message in reversed(messages_of(given, key)):
        if isinstance(message, AIMessage):
            return ToolInput(message.tool_calls, given)
    raise ValueError(f"There is no AIMessage in {key!r}, so there are no tools to call.")


def _state(attempt: Attempt) -> Any:
    """For a node that a `Send` has started, the state as an edge would have brought it."""
    run, reads = attempt.run, attempt.node.reads
    if not attempt.task.sent:
        return run.reader.read(run.program.shown)
    return present(reads, run.reader.read(reads), run.frame.last_step - attempt.step)


def _standing(sent: list[ToolCall], key: str, scope: Scope | None) -> list[ToolCall]:
    if scope is None:
        return sent
    run = scope.attempt.run
    key = ROOT if ROOT in run.program.shown.keys else key
    if key not in run.frame.edited:  # Then the state need not be read.
        return sent
    return as_last_edited(sent, run.reader.read(run.program.shown), key, scope)

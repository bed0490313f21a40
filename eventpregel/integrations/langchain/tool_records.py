"""A tool call as the log knows it: by its tool, its arguments and the state that it is given.

Its id is no part of that. A model makes ids up, and a person who edits a call keeps its id.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from eventpregel.core.calls.decision import TOOL_CALL, Call, Kind
from eventpregel.core.commands import Command
from eventpregel.core.errors import UnstorableValueError, did_you_mean
from eventpregel.core.ids import mark
from eventpregel.core.values.digest import digest
from eventpregel.integrations.langchain.injection import Injections
from eventpregel.runtime.calls.descriptions import Effect, Watch, describe, is_closure
from eventpregel.runtime.calls.traits import Traits
from eventpregel.runtime.state.scope import Scope


class ToolRecords:
    def __init__(
        self, tools: Mapping[str, BaseTool], marked: Mapping[str, Kind], messages_key: str
    ) -> None:
        self._key = messages_key
        self._effects: dict[str, Effect] = {}
        self._methods: dict[str, Effect | None] = {}  # for the receivers of tools that have one
        for name, tool in tools.items():
            function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
            kind = marked.get(name) or _declared_kind(tool.metadata or {})
            self._effects[name] = Effect(name, kind=kind, is_closure=is_closure(function))
            self._methods[name] = describe(function, name) if inspect.ismethod(function) else None

    def claim(self, scope: Scope, call: ToolCall, injections: Injections, state: Any) -> Call:
        effect, method = self._effects[call["name"]], self._methods[call["name"]]
        found = method.traits(()) if method else Traits({}, {}, [])
        return effect.call(
            scope,
            (),
            injections.shown(call["args"]),
            traits=found.traits | dict(self._traits(scope, effect, injections, state)),
            hints=found.hints | {TOOL_CALL: mark(call["id"])},
            credentials=found.credentials,
            receiver=found.shown,
            is_closure=effect.is_closure,
        )

    def watch(self, name: str) -> Watch:
        method = self._methods[name]
        return method.watch(()) if method else tuple

    def _traits(
        self, scope: Scope, effect: Effect, given: Injections, state: Any
    ) -> Iterator[tuple[str, str]]:
        """The injected state, less whatever the log does not hold.

        The conversation counts only for a read-only tool, such as a handoff that passes it on: to
        call that again is harmless, and to serve it another branch's conversation is not.
        """
        if not given.state_keys:
            return
        run, codec = scope.attempt.run, scope.codec  # The run's own may be one that stores nothing.
        values = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
        for key, value in values.items():
            is_logged = key in run.frame.values or scope.attempt.task.sent
            counts = is_logged and (key != self._key or effect.kind == "read_only")
            if counts and not given.state_keys.isdisjoint((key, None)):
                with suppress(UnstorableValueError):
                    yield f"state.{key}", digest(codec.encode(value), codec.lists)[:12]


def _declared_kind(metadata: Mapping[str, Any]) -> Kind:
    if metadata.get("at_most_once") is True:
        return "at_most_once"
    return "read_only" if metadata.get("readOnlyHint") is True else "ordinary"


def named_tools(given: Any) -> Iterator[tuple[str, Any]]:
    """Each with its name, from one or several tools, functions or names."""
    for each in [given] if isinstance(given, str | BaseTool) or callable(given) else given:
        yield each if isinstance(each, str) else getattr(each, "name", None) or each.__name__, each


def read_only_tools(given: Any, tools: Mapping[str, BaseTool]) -> dict[str, Kind]:
    if isinstance(given, bool):
        return dict.fromkeys(tools if given else (), "read_only")
    names = {name for name, _ in named_tools(given)}
    for name in names - tools.keys():
        raise ValueError(f"read_only names no tool {name!r}. {did_you_mean(name, tools)}")
    return dict.fromkeys(names, "read_only")


def addressed_to(call: ToolCall, result: Any) -> Any:
    """A logged result as the answer to this call, whose id may be new."""
    results = result if type(result) is list else [result]
    if not results or not all(isinstance(each, ToolMessage | Command) for each in results):
        content = result if isinstance(result, str) else repr(result)  # A person has supplied it.
        return ToolMessage(content, name=call["name"], tool_call_id=call["id"] or "")
    answers = [message for each in results for message in _tool_messages(each)]
    if all(message.tool_call_id != (call["id"] or "") for message in answers):
        for message in [each for each in answers if each.name == call["name"]][-1:]:
            message.tool_call_id = call["id"] or ""
    return result


def _tool_messages(value: Any) -> Iterator[ToolMessage]:
    if isinstance(value, ToolMessage):
        yield value
    elif isinstance(value, Command):
        yield from _tool_messages(value.update)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tool_messages(item)


def as_last_edited(sent: list[ToolCall], state: Any, key: str, scope: Scope) -> list[ToolCall]:
    """Calls that came by `Send` are copies, so bring them up to date with any edit since."""
    task, frame = scope.attempt.task, scope.attempt.run.frame
    if not task.sent or frame.edited.get(key, 0) <= task.triggers[0].edits:
        return sent
    standing: dict[str | None, ToolCall] = {}
    for message in state.get(key) or ():
        if isinstance(message, AIMessage):
            standing = {call["id"]: call for call in message.tool_calls}
        elif isinstance(message, ToolMessage):
            standing.pop(message.tool_call_id, None)
    return [standing[call["id"]] for call in sent if call["id"] in standing]

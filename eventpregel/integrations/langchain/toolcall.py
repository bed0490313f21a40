"""One call of one tool, from the model's arguments to a message or a `Command`."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import UnionType
from typing import Any, Final, Union, get_args, get_origin

import attrs
from langchain_core.messages import ToolCall, ToolMessage, convert_to_messages
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool

from eventpregel.core.commands import Command
from eventpregel.graph.actions import state_hint
from eventpregel.graph.messages import REMOVE_ALL_MESSAGES
from eventpregel.integrations.langchain.injection import Injections, ToolRuntime
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT, GraphBubbleUp, ParentCommand
from eventpregel.runtime.drivers.flows import Execute, Flow
from eventpregel.runtime.foreign import natives

_NEVER_FOR_THE_MODEL: Final = (GraphBubbleUp, *NOT_THE_NODES_FAULT)


class ToolArgumentsError(ValueError):
    """The model's arguments do not fit the tool's schema."""


def _explain(error: Exception) -> str:
    text = str(error) if isinstance(error, ToolArgumentsError) else repr(error)
    return f"Error: {text}\nCorrect the call and try again."


@attrs.frozen
class ErrorPolicy:
    """Which errors go back to the model, and in what words."""

    caught: tuple[type[Exception], ...]
    explain: Callable[[Any], Any] = _explain


def error_policy(given: Any) -> ErrorPolicy:
    if given is None or isinstance(given, bool):
        return ErrorPolicy({None: (ToolArgumentsError,), True: (Exception,), False: ()}[given])
    if isinstance(given, str):
        return ErrorPolicy((Exception,), lambda _: given)
    if callable(given) and not isinstance(given, type):
        hint = state_hint(given)
        hints = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        return ErrorPolicy(_classes((Exception,) if hint in (None, Any) else hints), given)
    return ErrorPolicy(_classes(given if isinstance(given, tuple) else (given,)))


def _classes(given: tuple[Any, ...]) -> tuple[type[Exception], ...]:
    for each in given:
        if not (isinstance(each, type) and issubclass(each, Exception)):
            raise TypeError(
                f"handle_tool_errors cannot catch {each!r}. Give True, False, a text, exception"
                " classes, or a function whose parameter is annotated with exception classes."
            )
    return given


def error_message(call: ToolCall, content: Any) -> ToolMessage:
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"] or "", status="error")


class _ToolCommand(Command[Any], ToolOutputMixin):
    """A command that LangChain hands back as it is, where it would turn any other into text."""


def _recast(result: Any, into: type[Command[Any]]) -> Any:
    if type(result) is list:
        return [_recast(each, into) if isinstance(each, Command) else each for each in result]
    if not isinstance(result, Command):
        return result
    return into(graph=result.graph, update=result.update, resume=result.resume, goto=result.goto)


async def _recast_later(result: Awaitable[Any]) -> Any:
    return _recast(await result, _ToolCommand)


@attrs.define
class Invocation:
    tool: BaseTool
    injections: Injections
    call: ToolCall
    runtime: ToolRuntime
    config: RunnableConfig
    _entered: bool = False  # the tool's own code, so its arguments were accepted

    def run(self, policy: ErrorPolicy, messages_key: str, *, is_async: bool) -> Flow[Any]:
        args = self.injections.shown(self.call["args"]) | self.injections.supply(self.runtime)
        call = {**self.call, "args": args, "id": self.call["id"] or "", "type": "tool_call"}
        tool = self._watched()
        invoke: Any = tool.ainvoke if is_async else tool.invoke
        try:
            result = _recast(natives((yield Execute(lambda: invoke(call, self.config)))), Command)
        except ParentCommand as escaped:  # from a graph that the tool ran
            return escaped.args[0]
        except _NEVER_FOR_THE_MODEL:
            raise
        except Exception as raised:
            error = self._blame(raised)
            if isinstance(error, policy.caught):
                return error_message(self.call, policy.explain(error))
            if error is raised:
                raise
            raise error from None  # Pydantic's own text quotes the injected values.
        self._check_answered(result if type(result) is list else [result], messages_key)
        return result

    def _watched(self) -> BaseTool:
        """A copy of the tool that runs the original's code, and lets its commands through."""

        def watch(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)  # LangChain reads the signature.
            def run(*args: Any, **kwargs: Any) -> Any:
                self._entered = True
                result = method(*args, **kwargs)
                if inspect.iscoroutine(result):
                    return _recast_later(result)
                return _recast(result, _ToolCommand)

            return run

        copy = self.tool.model_copy()
        vars(copy).update(_run=watch(self.tool._run), _arun=watch(self.tool._arun))
        return copy

    def _blame(self, error: Any) -> Exception:
        """Tell the model's bad arguments from the tool's own errors."""
        if self._entered or type(error).__name__ != "ValidationError":
            return error  # type: ignore[no-any-return]
        faults = [([*map(str, fault["loc"])] or ["*"], fault["msg"]) for fault in error.errors()]
        text = "; ".join(f"{'.'.join(path)}: {message}" for path, message in faults)
        if any(path[0] in self.injections.hidden for path, _ in faults):
            return TypeError(f"An injected argument does not fit {self.tool.name!r}. {text}")
        return ToolArgumentsError(f"The arguments do not fit {self.tool.name!r}. {text}")

    def _check_answered(self, results: list[Any], key: str) -> None:
        """Providers refuse a conversation in which a tool call has no answer."""
        messages = []
        for result in results:
            if not isinstance(result, Command):
                messages.append(result)
            elif result.graph is not None:
                return
            else:
                update = result.update
                said = (
                    update.get(key) if isinstance(update, Mapping) else getattr(update, key, None)
                )
                if isinstance(update, list | tuple):
                    said = [pair[1] for pair in update if type(pair) is tuple and pair[0] == key]
                    said = [each for value in said for each in _listed(value)] or list(update)
                messages += convert_to_messages(_listed(getattr(said, "value", said)))
        for message in messages:
            if getattr(message, "tool_call_id", None) == (self.call["id"] or ""):
                message.name = message.name or self.tool.name
                return
        if not any(message.id == REMOVE_ALL_MESSAGES for message in messages):
            raise ValueError(
                f"What {self.tool.name!r} returned does not answer its call. Put"
                f" ToolMessage(..., tool_call_id=runtime.tool_call_id) in its update of {key!r}."
            )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

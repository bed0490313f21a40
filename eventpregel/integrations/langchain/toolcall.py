"""One call of one tool, from the model's arguments to a message or a `Command`."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from types import UnionType
from typing import Any, Final, Union, get_args, get_origin

import attrs
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, ToolException

from eventpregel.core.commands import MISSING, Command
from eventpregel.graph.actions import state_hint
from eventpregel.integrations.langchain.injection import Injections, ToolRuntime, langgraphs
from eventpregel.integrations.langchain.tool_results import settle_answer
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT, GraphBubbleUp, ParentCommand
from eventpregel.runtime.drivers.flows import Execute, Flow
from eventpregel.runtime.foreign import natives

_NEVER_FOR_THE_MODEL: Final = (GraphBubbleUp, *NOT_THE_NODES_FAULT)


class ToolInvocationError(ToolException):
    """The model's arguments do not fit the tool's schema."""

    def __init__(
        self, message: str, tool_name: str = "", tool_kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.tool_name, self.tool_kwargs = message, tool_name, tool_kwargs or {}


def _explain(error: Exception) -> str:
    text = str(error) if isinstance(error, ToolInvocationError) else repr(error)
    return f"Error: {text}\nCorrect the call and try again."


@attrs.frozen
class ErrorPolicy:
    """Which errors go back to the model, and in what words."""

    caught: tuple[type[Exception], ...]
    explain: Callable[[Any], Any] = _explain

    def handles(self, error: Exception) -> bool:
        return isinstance(error, self.caught) and not isinstance(error, _NEVER_FOR_THE_MODEL)


def error_policy(given: Any) -> ErrorPolicy:
    if given is MISSING:
        return ErrorPolicy((ToolInvocationError,))
    if given is True or not given:
        return ErrorPolicy((Exception,) if given else ())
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
    theirs = langgraphs(ToolInvocationError)
    return tuple(ToolInvocationError if each is theirs else each for each in given)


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


@attrs.frozen
class ToolCallRequest:
    """What `wrap_tool_call` is given. `tool` is None if the model named one that is not there."""

    tool_call: ToolCall
    tool: BaseTool | None
    state: Any
    runtime: ToolRuntime

    def override(self, **changes: Any) -> "ToolCallRequest":
        """A copy with another `tool_call`, `tool` or `state`."""
        if "state" in changes:
            runtime = changes.get("runtime", self.runtime)
            changes["runtime"] = attrs.evolve(runtime, state=changes["state"])
        return attrs.evolve(self, **changes)


@attrs.define
class Invocation:
    tool: BaseTool
    injections: Injections
    call: ToolCall
    runtime: ToolRuntime
    _entered: bool = False  # the tool's own code, so its arguments were accepted

    def run(self, policy: ErrorPolicy, messages_key: str, *, is_async: bool) -> Flow[Any]:
        args = self.injections.shown(self.call["args"]) | self.injections.supply(self.runtime)
        call = {**self.call, "args": args, "id": self.call["id"] or "", "type": "tool_call"}
        tool, config = self._watched(), self.runtime.config
        invoke: Any = tool.ainvoke if is_async else tool.invoke
        try:
            result = _recast(natives((yield Execute(lambda: invoke(call, config)))), Command)
            settle_answer(result, self.tool.name, self.call["id"] or "", messages_key)
        except ParentCommand as escaped:  # from a graph that the tool ran
            return escaped.args[0]
        except Exception as raised:
            error = self._blame(raised)
            if policy.handles(error):
                return error_message(self.call, policy.explain(error))
            if error is raised:
                raise
            raise error from None  # Pydantic's own text quotes the injected values.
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
        message = f"The arguments do not fit {self.tool.name!r}. {text}"
        return ToolInvocationError(message, self.tool.name, self.call["args"])

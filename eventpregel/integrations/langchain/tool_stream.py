"""`stream_mode="tools"`: the start, the partial output and the end of each LangChain tool's run."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from eventpregel.core.commands import Command
from eventpregel.integrations.langchain.handlers import is_quiet
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.state.attempt import Attempt


class ToolEvents(BaseCallbackHandler):
    """Hears of the tools that one attempt runs, whether or not a `ToolNode` runs them."""

    run_inline = raise_error = True

    def __init__(self, attempt: Attempt) -> None:
        self._run = attempt.run
        self._calls: dict[UUID, str] = {}  # the ids of those that are running

    def _emit(self, event: str, call: str, **more: Any) -> None:
        codec = self._run.program.volatile_codec
        tree = codec.encode({"event": event, "tool_call_id": call, **more})
        # A copy, since the consumer could change a result before the tool's caller has it.
        self._run.emit("tools", lambda _: codec.decode(tree))

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if not is_quiet(kwargs.get("tags") or ()):
            call = self._calls[run_id] = kwargs.get("tool_call_id") or str(run_id)
            given = {} if kwargs.get("inputs") is None else {"input": kwargs["inputs"]}
            self._emit("tool-started", call, tool_name=serialized["name"], **given)

    def on_delta(self, call: str | None, delta: Any) -> None:
        if call in list(self._calls.values()):
            self._emit("tool-output-delta", call, delta=delta)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if call := self._calls.pop(run_id, None):
            self._emit("tool-finished", call, output=_as_returned(output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        # A tool that asks a question has not failed. It starts again with the answer.
        if (call := self._calls.pop(run_id, None)) and not isinstance(error, GraphInterrupt):
            self._emit("tool-error", call, message=str(error))


def _as_returned(output: Any) -> Any:
    """Without the subclass in which a `ToolNode` takes commands through LangChain."""
    if type(output) is list:
        return [_as_returned(each) for each in output]
    return Command(**vars(output)) if isinstance(output, Command) else output


def emit_delta(config: Mapping[str, Any], call: str | None, delta: Any) -> None:
    for handler in getattr(config.get("callbacks"), "handlers", ()):
        if isinstance(handler, ToolEvents):
            handler.on_delta(call, delta)

"""Every name of LangGraph's and its libraries' that is not public. No other module spells one out.

It imports nothing of LangGraph's at the top, since `patches` loads it while LangGraph is loading.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from typing import Any, Final

TESTED: Final = "langgraph>=1.3.6,<1.4"

# Keys of a task's `configurable`, by which LangGraph's functions reach their engine.
_KEYS: Final = {
    "CONFIG_KEY_CALL": (CALL := "__pregel_call"),
    "CONFIG_KEY_NODE_ERROR": (NODE_ERROR := "__pregel_node_error"),
    "CONFIG_KEY_READ": (READ := "__pregel_read"),
    "CONFIG_KEY_READ_STATE": (READ_STATE := "__pregel_read_state"),
    "CONFIG_KEY_RUNTIME": (RUNTIME := "__pregel_runtime"),
    "CONFIG_KEY_SCRATCHPAD": (SCRATCHPAD := "__pregel_scratchpad"),
    "CONFIG_KEY_SEND": (SEND := "__pregel_send"),
    "RESUME": (RESUME := "__resume__"),
}

# `ToolNode`'s methods that run one call, beneath any `wrap_tool_call`, and that find the calls.
EXECUTE_TOOL, AEXECUTE_TOOL, FIND_CALLS = (
    "_execute_tool_sync",
    "_execute_tool_async",
    "_parse_input",
)

_NAMES: Final = {
    "langgraph._internal._config": ["DEFAULT_RECURSION_LIMIT"],
    "langgraph._internal._constants": list(_KEYS),
    "langgraph._internal._retry": ["default_retry_on"],
    "langgraph._internal._runnable": ["RunnableCallable"],
    "langgraph._internal._typing": ["MISSING"],
    "langgraph.channels.transcript": ["TranscriptChannel"],
    "langgraph.pregel._tools": ["_tool_call_writer"],
    "langgraph.prebuilt.tool_node": [
        "_get_all_injected_args",
        *(f"ToolNode.{method}" for method in (EXECUTE_TOOL, AEXECUTE_TOOL, FIND_CALLS)),
    ],
}
_NODE_FIELDS: Final = {
    *("runnable", "metadata", "input_schema", "retry_policy", "cache_policy", "timeout"),
    *("is_error_handler", "error_handler_node", "ends", "defer", "trace_policy"),
}


def _get(module: str, path: str) -> Any:
    found: Any = import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


@cache
def mismatch() -> str | None:
    """What the installed LangGraph lacks of all this, if anything."""
    try:
        for module, paths in _NAMES.items():
            for path in paths:
                found = _get(module, path)
                if path in _KEYS and found != _KEYS[path]:
                    return f"its {path} has another value"
        fields = set(_get("langgraph.graph._node", "StateNodeSpec.__dataclass_fields__"))
    except (ImportError, AttributeError) as error:
        return str(error)
    if fields != _NODE_FIELDS:  # A setting that we do not know would be dropped.
        return f"its nodes differ in the setting {min(fields ^ _NODE_FIELDS)!r}"
    if not {"value", "response_schema"} <= set(_interrupt_code().co_varnames):
        return "its interrupt() has other parameters"
    return None


def check_version() -> None:
    if (problem := mismatch()) is not None:
        raise ImportError(
            f"eventpregel cannot run graphs of LangGraph {metadata.version('langgraph')}:"
            f' {problem}. Install a version that is tested: pip install "{TESTED}"'
        )


def _interrupt_code() -> Any:
    return _get("langgraph.types", "interrupt.__code__")


def _question_being_asked() -> tuple[Any, Any]:
    """The value and the schema given to LangGraph's `interrupt`, which is further up the stack.

    It asks its engine for the answer without passing the question, and offers no hook. It cannot be
    patched either, as programs import it by name.
    """
    frame, code = sys._getframe(), _interrupt_code()
    while frame.f_code is not code:
        assert frame.f_back is not None
        frame = frame.f_back
    return frame.f_locals["value"], frame.f_locals["response_schema"]


class Scratchpad(threading.local):
    """What LangGraph's `interrupt` consults: for its turn, and at once for that turn's answer."""

    resume: list[Any]

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def interrupt_counter(self) -> int:
        value, schema = _question_being_asked()
        self.resume = [self._ask(value, response_schema=schema)]
        return 0


def default_recursion_limit() -> int:
    return int(_get("langgraph._internal._config", "DEFAULT_RECURSION_LIMIT"))


@cache
def missing() -> Any:
    """How LangGraph's channels say that they hold nothing."""
    return _get("langgraph._internal._typing", "MISSING")


def is_default_retry_rule(rule: Any) -> bool:
    return rule is _get("langgraph._internal._retry", "default_retry_on")


def functions_of(runnable: Any) -> tuple[Any, Any] | None:
    """The blocking and the async function that LangGraph has wrapped as a node. One may be None."""
    if not isinstance(runnable, _get("langgraph._internal._runnable", "RunnableCallable")):
        return None
    only_hands_over = getattr(runnable.afunc, "__wrapped__", runnable) is runnable.func
    return runnable.func, None if only_hands_over else runnable.afunc


def injected_arguments(tool: Any) -> tuple[frozenset[str], frozenset[str | None]]:
    """The parameters that the model never sees, and the state keys given. None stands for all."""
    found = _get("langgraph.prebuilt.tool_node", "_get_all_injected_args")(tool)
    keys = [*found.state.values(), *([None] if found.runtime else [])]
    return frozenset(found.all_injected_keys), frozenset(keys)


@contextmanager
def sending_output_to(writer: Callable[[Any], None]) -> Iterator[None]:
    """Where a tool's `emit_output_delta` goes."""
    variable = _get("langgraph.pregel._tools", "_tool_call_writer")
    token = variable.set(writer)
    try:
        yield
    finally:
        variable.reset(token)


def messages_key(tool_node: Any) -> str:
    return str(tool_node._messages_key)


def is_messages_reducer(reducer: Any) -> bool:
    """Whether a `DeltaChannel`'s reducer is the one for messages, LangGraph's or deepagents'."""
    package = str(getattr(reducer, "__module__", "")).partition(".")[0]
    is_theirs = package in ("langgraph", "deepagents")
    return is_theirs and getattr(reducer, "__name__", "") == "_messages_delta_reducer"


def is_read_only(tool: Any) -> bool:
    """Whether it is a library's tool that only reads, or touches only the state."""
    module = getattr(getattr(tool, "func", None), "__module__", None)
    if module == "deepagents.middleware.filesystem":
        return tool.name in ("ls", "read_file", "glob", "grep")
    return module in (
        "langchain.agents.middleware.file_search",
        "langchain.agents.middleware.todo",
        "langgraph_supervisor.handoff",
        "langgraph_swarm.handoff",
    )


def manages_shell(function: Any) -> bool:
    """Whether it is a hook by which LangChain's middleware starts or stops its shell."""
    return getattr(function, "__module__", None) == "langchain.agents.middleware.shell_tool"

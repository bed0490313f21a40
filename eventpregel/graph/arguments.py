"""Refusing the arguments that eventpregel does not support, rather than ignoring them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final

from eventpregel.core.errors import did_you_mean

_INSTEAD: Final = {
    "control": "Close the stream, or cancel the call: the thread can go on afterwards.",
    "trace_policy": "Leave it out.",
    "transformers": "Transform the chunks of stream() yourself.",
    "checkpoint_during": "Use durability.",
    "config_schema": "Use context_schema.",
    "input": "Use input_schema.",
    "output": "Use output_schema.",
    "retry": "Use retry_policy.",
}
_OFF: Final = (None, False, ())


def as_names(given: Iterable[str] | None) -> tuple[str, ...]:
    """An argument that takes several names also takes just one, or None."""
    return (given,) if isinstance(given, str) else tuple(given or ())


def refuse(where: str, given: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """Raise for the first that is not `known`, unless it only switches off what we do not have."""
    for name, value in given.items():
        if name in known or (name in _INSTEAD and any(value is off for off in _OFF)):
            continue
        cure = _INSTEAD.get(name) or (did_you_mean(name, known) if known else "Leave it out.")
        raise TypeError(f"{where} does not support the argument {name!r}. {cure}")


_NOT_HERE: Final = {
    "stream_events": "Use stream(stream_mode=['messages', 'updates', 'custom']).",
    **{
        name: f"Wrap it first: RunnableLambda(graph.invoke).{name}(...)."
        for name in ("as_tool", "with_fallbacks", "with_retry")
    },
}


def missing_attribute(owner: object, name: str) -> AttributeError:
    kind = type(owner).__name__
    if name in _NOT_HERE:
        return AttributeError(f"{kind} does not support {name}. {_NOT_HERE[name]}")
    return AttributeError(f"{kind!r} object has no attribute {name!r}", name=name, obj=owner)


NOT_IMPORTABLE: Final = {
    **dict.fromkeys(("MemorySaver", "InMemorySaver"), "Use EventLog(), which is in memory."),
    **dict.fromkeys(("SqliteSaver", "AsyncSqliteSaver"), "Use EventLog('agent.db')."),
    **dict.fromkeys(("PostgresSaver", "AsyncPostgresSaver"), "Use EventLog('postgresql://...')."),
    "BaseCheckpointSaver": "The only checkpointer is EventLog.",
    "DeltaChannel": "Use a plain reducer: every channel is stored as deltas.",
    "MessageGraph": "Use StateGraph(MessagesState).",
    "NodeInterrupt": "Call interrupt(question).",
    "create_react_agent": "Build it from ToolNode and tools_condition, as examples/agent.py does.",
}

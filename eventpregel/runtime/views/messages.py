"""`stream_mode="messages"`, for the messages that a node writes. Tokens come from the bridge."""

import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Final

from eventpregel.core.commands import Overwrite
from eventpregel.core.projection import Task
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import node_config
from eventpregel.runtime.state.run import Run

TAG_NOSTREAM: Final = "nostream"
"""The tag of a model whose tokens are not to be streamed."""

HIDDEN: Final = "langsmith:hidden"


def field(message: Any, name: str) -> Any:
    """A field of a LangChain message or of a plain dict."""
    return message.get(name) if isinstance(message, dict) else getattr(message, name)


def is_removal(message: Any) -> bool:
    if isinstance(message, dict):
        return "remove" in (message.get("type"), message.get("role"))
    return bool(message.type == "remove")


def messages_in(value: Any, *, dicts: bool) -> Iterator[Any]:
    base = getattr(sys.modules.get("langchain_core.messages.base"), "BaseMessage", ())
    value = value.value if isinstance(value, Overwrite) else value
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, base) or (dicts and isinstance(item, dict)):
            yield item


def message_id(message: Any) -> str | None:
    name = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return name if isinstance(name, str) else None


def written_by(task: Task, codec: Codec, chats: Container[str]) -> list[Any]:
    """The messages in a task's writes. A plain dict is one only under the keys in `chats`."""
    return [
        message
        for key, tree in task.writes or ()
        for message in messages_in(codec.decode(tree), dicts=key in chats)
        if not is_removal(message)
    ]


def _given_ids(attempt: Attempt) -> set[Any]:
    """The ids of the messages that were there before the task ran."""
    run, task = attempt.run, attempt.task
    keys = {*attempt.node.reads.keys, *(key for key, _ in task.writes or ())}
    values = [run.codec.decode(run.frame.values.get(key)) for key in keys]
    if task.sent:
        arg = run.codec.decode(task.arg)
        values += arg.values() if isinstance(arg, dict) else [arg]
    return _ids_in(values)


def _ids_in(values: Iterable[Any]) -> set[str]:
    ids = (message_id(message) for value in values for message in messages_in(value, dicts=True))
    return {each for each in ids if each is not None}


def mark_shown(run: Run, trees: Iterable[Tree]) -> None:
    """Note the messages that a subgraph had before this call, and so streamed in an earlier one.

    Its caller is about to write them again, and outer listeners would take them for new.
    """
    streams = run.streams
    outer = [e for e in streams.listeners if e is not streams.own and "messages" in e.modes]
    ids = _ids_in(map(run.codec.decode, trees)) if outer else ()
    for listener in outer:
        listener.seen_messages.update(ids)


def show(
    attempt: Attempt, message: Any, metadata: Mapping[str, Any], *, once: bool, logged: bool = False
) -> None:
    """Send listeners a message or a piece of one. With `once`, not to those who have had any."""
    run, key = attempt.run, field(message, "id")
    codec = run.program.volatile_codec
    for listener in run.streams.listeners:
        if logged and listener.reads_log:
            continue
        if "messages" in listener.modes and not (once and key in listener.seen_messages):
            if key is not None:
                listener.seen_messages.add(key)
            copy = codec.decode(codec.encode(message))
            listener.push(run.ns, "messages", (copy, dict(metadata)))


def stream_written(attempt: Attempt) -> None:
    """Show the new messages of a finished task, read from its writes so that the ids are final."""
    run, task = attempt.run, attempt.task
    if HIDDEN in attempt.node.tags or all(each.reads_log for each in run.streams.listeners):
        return
    written = written_by(task, run.codec, run.program.topology.tree_reducers)
    given = _given_ids(attempt) if written else ()
    for message in written:
        if field(message, "id") not in given:
            show(attempt, message, node_config(attempt)["metadata"], once=True, logged=True)

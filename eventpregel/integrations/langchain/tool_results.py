"""What tools return, as messages that providers accept and as one result of a node."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES

from eventpregel.core.commands import Command, Send
from eventpregel.graph.messages import REMOVE_ALL_MESSAGES


def settle_answer(result: Any, tool: str, call: str, key: str) -> None:
    """Make a tool's messages fit to send. Providers want one answer to each call."""
    answers, messages = [], []
    for each in _listed(result):
        if isinstance(each, ToolMessage):
            each.content = _as_content(each.content)
        elif not isinstance(each, Command):
            raise TypeError(
                f"{tool!r} returned a {type(each).__name__}, which ToolNode cannot use."
                " Return a plain value, a ToolMessage, a Command, or a list of those two."
            )
        for message in _messages_in(each.update, key) if isinstance(each, Command) else [each]:
            messages.append(message)
            if isinstance(message, ToolMessage) and message.tool_call_id == call:
                answers.append(message)
                # By this name the answer is found again, if it is served to a call with a new id.
                message.name = tool if message is not each else message.name or tool
    if isinstance(result, Command):
        # It may carry a whole conversation, in which an earlier call had the same id.
        is_cleared = any(message.id == REMOVE_ALL_MESSAGES for message in messages)
        if answers or is_cleared or result.graph is not None or result.update is None:
            return
    if not answers:
        raise ValueError(
            f"What {tool!r} returned does not answer its call. Put"
            f" ToolMessage(..., tool_call_id=runtime.tool_call_id) in its update of {key!r}."
        )
    if len(answers) > 1:
        raise ValueError(
            f"What {tool!r} returned answers its call {len(answers)} times. Return one"
            " ToolMessage with the call's id."
        )


def _as_content(content: Any) -> Any:
    """LangChain takes a list of strings for content blocks, and providers do not."""
    if isinstance(content, str) or all(map(_is_block, content)):
        return content
    try:
        return json.dumps(content, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(content)


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in TOOL_MESSAGE_BLOCK_TYPES


def _messages_in(update: Any, key: str) -> list[BaseMessage]:
    said = update.get(key) if isinstance(update, Mapping) else getattr(update, key, None)
    if isinstance(update, list | tuple):
        pairs = [each for each in update if type(each) is tuple and len(each) == 2]
        said = [each for name, value in pairs if name == key for each in _listed(value)]
        said = said or [each for each in update if each not in pairs]
    return convert_to_messages(_listed(getattr(said, "value", said)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def combine(outcomes: Sequence[Any], update: Callable[[list[Any]], Any]) -> Any:
    """One update with all the answers; or, if there are commands, a list of both kinds."""
    results = [result for outcome in outcomes for result in _listed(outcome)]
    if not any(isinstance(result, Command) for result in results):
        return update(results)
    others = [result for result in results if not _only_sends_to_parent(result)]
    combined = [each if isinstance(each, Command) else update([each]) for each in others]
    if sends := [send for each in results if _only_sends_to_parent(each) for send in each.goto]:
        combined.append(Command(graph=Command.PARENT, goto=sends))
    return combined


def _only_sends_to_parent(result: Any) -> bool:
    if not isinstance(result, Command) or result.graph != Command.PARENT or result.update:
        return False
    goto = result.goto
    return isinstance(goto, list) and bool(goto) and all(isinstance(each, Send) for each in goto)

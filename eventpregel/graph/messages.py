"""`add_messages`: a list of chat messages that merges by id."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Annotated, Any, Final, TypedDict

from eventpregel.core.commands import MISSING
from eventpregel.core.ids import minter, new_seed
from eventpregel.core.topology import MESSAGE_IDS
from eventpregel.core.trees import TAG, Tree
from eventpregel.graph.arguments import refuse

REMOVE_ALL_MESSAGES: Final = "__remove_all__"

_ROLES: Final = {"human": "user", "ai": "assistant"}


@cache
def _has_langchain() -> bool:
    return importlib.util.find_spec("langchain_core") is not None


def _as_dict(message: Any) -> dict[str, Any]:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, tuple | list) and len(message) == 2:
        return {"role": _ROLES.get(message[0], message[0]), "content": message[1]}
    if isinstance(message, dict) and ("role" in message or "type" in message):
        return message
    raise ValueError(
        f"{message!r:.80} is not a message. Give text, a (role, content) pair, or a dict with"
        " 'role' and 'content'."
    )


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, dict) else getattr(message, name)


def _tree_field(tree: Tree, name: str) -> Any:
    return tree["v"].get(name) if TAG in tree else tree.get(name)


def _with_ids(given: Any, mint: Callable[[], str]) -> list[Any]:
    """Messages that all have ids. The caller's objects are not changed."""
    items = given if isinstance(given, list) else [given]
    if not _has_langchain():
        return [m if m.get("id") else {**m, "id": mint()} for m in map(_as_dict, items)]
    langchain = sys.modules.get("langchain_core.messages") or import_module(
        "langchain_core.messages"
    )
    messages = map(langchain.message_chunk_to_message, langchain.convert_to_messages(items))
    return [m if m.id else m.model_copy(update={"id": mint()}) for m in messages]


def _merge(old: list[Any], new: Sequence[Any], field: Callable[[Any, str], Any]) -> list[Any]:
    """The rule itself, for messages and for their trees alike."""
    merged = list(old)
    positions = {field(message, "id"): index for index, message in enumerate(old)}
    removed: set[int] = set()
    for message in new:
        key = field(message, "id")
        is_removal = "remove" in (
            field(message, "type"),
            isinstance(message, dict) and message.get("role"),
        )
        if is_removal and key == REMOVE_ALL_MESSAGES:
            merged, positions, removed = [], {}, set()
        elif is_removal:
            if key not in positions:
                raise ValueError(f"There is no message with id {key!r} to remove.")
            removed.add(positions[key])
        elif key in positions:
            merged[positions[key]] = message
            removed.discard(positions[key])
        else:
            positions[key] = len(merged)
            merged.append(message)
    return [m for i, m in enumerate(merged) if i not in removed] if removed else merged


def add_messages(left: Any = None, right: Any = None, **unsupported: Any) -> Any:
    """A reducer: append the new messages, except that one with a known id replaces the old.

    `RemoveMessage(id)` removes one, and with `REMOVE_ALL_MESSAGES` all before it. Text, pairs and
    dicts become LangChain messages if langchain-core is installed, and plain dicts if it is not.
    """
    refuse("add_messages", {k: v for k, v in unsupported.items() if v is not None})
    if left is None and right is None:
        return partial(add_messages)
    mint = MESSAGE_IDS.get() or minter(new_seed())
    old, new = (_with_ids([] if side is None else side, mint) for side in (left, right))
    return _merge(old, new, _field)


class MessagesState(TypedDict):
    """A state with one key, `messages`. Subclass it to add more."""

    messages: Annotated[list[Any], add_messages]


class MessageTrees:
    """`add_messages` for the barrier, which then need not copy the conversation to extend it."""

    def prepare(self, write: Any, mint: Callable[[], str]) -> Any:
        if write is None:
            return None
        messages = _with_ids(write, mint)
        return messages if isinstance(write, list) else messages[0]

    def merge(self, old: Tree, write: Tree) -> Tree:
        new = write if type(write) is list else [write]
        try:
            if all(_tree_field(tree, "id") for tree in (*new, *old[:1], *old[-1:])):
                return _merge(old, new, _tree_field)
        except (AttributeError, KeyError, TypeError):
            pass  # an Overwrite, or not messages at all: the reducer itself will say
        return MISSING


def is_add_messages(reducer: Any) -> bool:
    return (reducer.func if isinstance(reducer, partial) else reducer) is add_messages

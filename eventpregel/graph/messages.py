"""`add_messages`: a list of chat messages that merges by id."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from operator import attrgetter, itemgetter
from typing import Annotated, Any, Final, Literal, TypeAlias, TypedDict

from eventpregel.core.commands import MISSING, START
from eventpregel.core.ids import minter, new_seed
from eventpregel.core.topology import MESSAGE_IDS
from eventpregel.core.values.list_cache import KnownList, ListCache, is_long
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.graph.arguments import refuse
from eventpregel.runtime.calls.effects import recording_scope
from eventpregel.runtime.state.scope import CURRENT
from eventpregel.runtime.views.messages import field, is_removal

REMOVE_ALL_MESSAGES: Final = "__remove_all__"

MadeUp: TypeAlias = Literal["replace", "adopt", "leave"]
"""What to do with a random id: mint another, make it the message's own for good, or neither."""

_ROLES: Final = {"human": "user", "ai": "assistant"}
_ID: Final = itemgetter("id")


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


def has_made_up_id(message: Any) -> bool:
    """Whether LangChain drew this id at random, for a message that was made without one."""
    given = getattr(message, "model_fields_set", ("id",))
    return "id" not in given and str(message.id).startswith("lc_")


def _with_ids(given: Any, mint: Callable[[], str], made_up: MadeUp) -> list[Any]:
    """Messages that all have ids. The caller's objects are not changed."""
    items = given if isinstance(given, list) else [given]
    if not _has_langchain():
        return [m if m.get("id") else {**m, "id": mint()} for m in map(_as_dict, items)]
    from langchain_core.messages import BaseMessage, BaseMessageChunk

    # Most of a history has been through here before, and telling so takes little.
    whole = {
        cls
        for cls in set(map(type, items))
        if issubclass(cls, BaseMessage) and not issubclass(cls, BaseMessageChunk)
    }
    return [
        item
        if type(item) in whole and "id" in item.__pydantic_fields_set__ and item.id
        else _with_id(item, mint, made_up)
        for item in items
    ]


def _with_id(item: Any, mint: Callable[[], str], made_up: MadeUp) -> Any:
    from langchain_core.messages import convert_to_messages, message_chunk_to_message

    [message] = convert_to_messages([item])
    is_own = message is item and message.id
    if not message.id or (has_made_up_id(message) and not (is_own and made_up == "leave")):
        kept = message.id if is_own and made_up == "adopt" else None
        message = message.model_copy(update={"id": kept or mint()})
    return message_chunk_to_message(message)


def _is_from_caller() -> bool:
    """Whether a write is an input or an edit. Those are logged as given, so their ids can stay."""
    if (scope := recording_scope()) is None:
        return True
    return scope.attempt.node.name == START and scope.attempt.run.caller is None


def _fields(tree: Tree) -> Any:
    return tree["v"] if TAG in tree else tree


def _distinct_ids(trees: list[Tree], ids: set[Any] | None, start: int) -> set[Any] | None:
    """With those from `start` on. None if a message repeats an id, has none or is a removal."""
    try:
        added = list(map(_fields, trees[start:]))
        if ids is None or any(map(is_removal, added)) or not all(map(_ID, added)):
            return None
        ids = ids.union(map(_ID, added))
    except (AttributeError, KeyError, TypeError):
        return None
    return ids if len(ids) == len(trees) else None


def _merge(
    old: list[Any], new: Sequence[Any], ids: Iterable[Any], view: Callable[[Any], Any]
) -> list[Any]:
    """The rule itself, for messages and for their trees alike. `ids` are those of the old."""
    merged, positions = list(old), dict(zip(ids, count()))
    removed: set[int] = set()
    for message in new:
        key, removes = field(view(message), "id"), is_removal(view(message))
        if removes and key == REMOVE_ALL_MESSAGES:
            merged, positions, removed = [], {}, set()
        elif removes:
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
    left, right = ([] if side is None else side for side in (left, right))
    if (mint := MESSAGE_IDS.get()) is not None:  # at a barrier, perhaps inside another reducer
        old, new = _with_ids(left, mint, "adopt"), _with_ids(right, mint, "replace")
    else:
        mint = _local_minter()
        old, new = _with_ids(left, mint, "leave"), _with_ids(right, mint, "leave")
    ids = map(attrgetter("id") if _has_langchain() else _ID, old)
    return _merge(old, new, ids, lambda message: message)


def add_messages_leniently(left: Any, right: Any) -> Any:
    """The same, but removing a message that is not there is no error."""
    given = right if isinstance(right, list) else [right]
    known = {REMOVE_ALL_MESSAGES, *(m.id for m in left)}
    known.update(getattr(m, "id", None) for m in given if not is_removal(m))
    return add_messages(left, [m for m in given if not is_removal(m) or field(m, "id") in known])


def _local_minter() -> Callable[[], str]:
    """For a direct call. One from a node must come out the same in every attempt."""
    if (scope := CURRENT.get()) is None:
        return minter(new_seed())
    turn = scope.recorder.count(scope.path, "add_messages")
    return minter(f"{scope.attempt.task.id}/{scope.path}/{turn}")


class MessagesState(TypedDict):
    """A state with one key, `messages`. Subclass it to add more."""

    messages: Annotated[list[Any], add_messages]


class MessageTrees:
    """`add_messages` for the barrier, which then need not copy the conversation to extend it."""

    def prepare(self, write: Any, mint: Callable[[], str]) -> Any:
        if write is None:
            return None
        messages = _with_ids(write, mint, "adopt" if _is_from_caller() else "replace")
        return messages if isinstance(write, list) else messages[0]

    def only_appends(self, merged: list[Tree], lists: ListCache | None) -> bool:
        known = lists.find(merged) if lists and is_long(merged) else KnownList(merged)
        add: Callable[[Any, int], Any] = partial(_distinct_ids, merged)
        return known.accumulate("message ids", set(), add) is not None

    def merge(self, old: Tree, write: Tree) -> Tree:
        new = write if type(write) is list else [write]
        try:
            if all(_fields(tree).get("id") for tree in (*new, *old[:1], *old[-1:])):
                return _merge(old, new, (_fields(tree).get("id") for tree in old), _fields)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass  # an Overwrite, a bad removal, or not messages at all: the reducer itself will say
        return MISSING


def is_add_messages(reducer: Any) -> bool:
    function = reducer.func if isinstance(reducer, partial) else reducer
    return function is add_messages or function is add_messages_leniently

"""Message ids, which are minted from task ids, and so all shift when new code adds a step."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from eventpregel.core.commands import MISSING
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import canonical
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.recordings.rendering import Essences

_LANGCHAIN: Final = "langchain_core.messages"


def _fields(tree: Tree) -> dict[str, Any] | None:
    """Those of a message, whether it is LangChain's or a dict. Anything else has none."""
    fields = tree.get("v") if type(tree) is dict and TAG in tree else tree
    if type(fields) is not dict or "id" not in fields or "content" not in fields:
        return None
    kind = tree.get("type", "") if TAG in tree else None
    return fields if ("role" in fields if kind is None else _LANGCHAIN in kind) else None


def _with_id(message: Tree, new: str) -> Tree:
    return message | ({"v": message["v"] | {"id": new}} if TAG in message else {"id": new})


def renamed(tree: Tree, ids: Mapping[str, str]) -> Tree:
    """The tree with its messages' ids replaced by `ids`."""
    if type(tree) is list:
        return [renamed(item, ids) for item in tree]
    if type(tree) is not dict:
        return tree
    if (fields := _fields(tree)) is None:
        return {key: renamed(item, ids) for key, item in tree.items()}
    return _with_id(tree, ids.get(fields["id"], fields["id"]))


def meaning(tree: Tree) -> bytes:
    """Equal for trees that differ only in the ids and accounting of messages and tool calls."""
    return b"" if tree is MISSING else canonical(Essences().of(tree))


def is_alike(old: Tree, new: Tree) -> bool:
    """Whether two trees, of which either may be `MISSING`, have the same meaning."""
    return same(old, new) or meaning(old) == meaning(new)


def _messages(tree: Tree) -> Iterator[dict[str, Any]]:
    if (fields := _fields(tree)) is not None:
        yield fields
    elif type(tree) in (list, tuple, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from _messages(item)


def counterparts(edit: Tree, old: Mapping[str, Tree], new: Mapping[str, Tree]) -> dict[str, str]:
    """For each message of `old` that an edit replaces or removes, the id of its match in `new`.

    That is an equal message, or else the one in its place in a conversation of the same length.
    """
    wanted, found = {each["id"] for each in _messages(edit)} - {None}, {}
    for key in old.keys() & new.keys() if wanted else ():
        was, now = list(_messages(old[key])), list(_messages(new[key]))
        by_content: dict[bytes, list[str]] = {}
        for message in now:
            by_content.setdefault(canonical(message | {"id": None}), []).append(message["id"])
        for index, message in enumerate(was):
            equal = by_content.get(canonical(message | {"id": None}))
            match = equal.pop(0) if equal else now[index]["id"] if len(now) == len(was) else None
            if match and message["id"] in wanted:
                found[message["id"]] = match
    return found

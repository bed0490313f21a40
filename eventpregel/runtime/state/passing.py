"""Passing a long list on as its tree, where no user code comes between.

That is so from an input to the state, and to and from a subgraph that is a node. A conversation
would otherwise be copied and encoded three times on its way through each such graph.
"""

from collections.abc import Callable, Hashable
from typing import Any

from eventpregel.core.values.deltas import same
from eventpregel.core.values.list_cache import is_long
from eventpregel.core.values.trees import Codec, Encoded, Tree


def pass_on(codec: Codec, tree: Tree) -> Any:
    """In place of `codec.decode(tree)`, for a value that is only going to be written again."""
    return Encoded(tree, codec) if is_long(tree) else codec.decode(tree)


def is_passed(state: Any) -> bool:
    return type(state) is dict and Encoded in map(type, state.values())


def as_value(value: Any) -> Any:
    return value.codec.decode(value.tree) if type(value) is Encoded else value


def as_values(state: Any) -> Any:
    return {key: as_value(value) for key, value in state.items()} if is_passed(state) else state


def arrives_unchanged(
    passed: Encoded, codec: Codec, where: Hashable, prepare: Callable[[list[Any]], Any]
) -> bool:
    """Whether decoding, `prepare` and encoding would give the same tree. An item is tried once."""

    def are_unchanged(items: list[Tree]) -> bool:
        return same(codec.encode(prepare(passed.codec.decode(items))), items)

    def add(so_far: bool, start: int) -> bool:
        # The last item is the likeliest to change, as a new message is given its id.
        return so_far and are_unchanged(passed.tree[-1:]) and are_unchanged(passed.tree[start:])

    try:
        return bool(codec.lists and codec.lists.find(passed.tree).accumulate(where, True, add))
    except Exception:  # The long way will raise it again, and say which key is at fault.
        return False

"""Spelling out once the items that several long lists share.

A projection may hold one conversation as its state, a subgraph's input and a task's write. Pooled,
a snapshot stores the messages once, and the lists share them again when it is read.
"""

from collections.abc import Callable
from typing import Any, Final

from eventpregel.core.values.list_cache import is_long
from eventpregel.core.values.trees import SCALARS, TAG, Tree

_POOLED: Final = "pooled"


def pooled(value: Any, plain: Callable[[Any], Any]) -> tuple[list[Tree], Any]:
    """The items, and the value as JSON data with their numbers. `plain` opens any other object."""
    pool: list[Tree] = []
    numbers: dict[int, int] = {}

    def number(item: Tree) -> int:
        if id(item) not in numbers:
            numbers[id(item)] = len(pool)
            pool.append(item)
        return numbers[id(item)]

    def walk(part: Any) -> Any:
        if type(part) is dict:
            if SCALARS.issuperset(map(type, part.values())):
                return part
            return {key: v if type(v) in SCALARS else walk(v) for key, v in part.items()}
        if is_long(part):
            return {TAG: _POOLED, "v": list(map(number, part))}
        if isinstance(part, list | tuple):
            return [v if type(v) in SCALARS else walk(v) for v in part]
        return part if isinstance(part, str | int) else walk(plain(part))  # such as a `StrEnum`

    return pool, walk(value)


def unpooled(pool: list[Tree], part: Any) -> Any:
    if not pool or type(part) in SCALARS:
        return part
    if type(part) is list:
        return [unpooled(pool, item) for item in part]
    if part.get(TAG) == _POOLED:
        return [pool[number] for number in part["v"]]
    return {key: unpooled(pool, item) for key, item in part.items()}

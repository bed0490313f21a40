"""The one leaf of a tree that is not JSON. Only trees that are never stored hold any."""

from collections.abc import Callable
from typing import Any, final


@final
class SharedObject:
    """An object that a tree shares instead of copying. It equals only itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is SharedObject and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"SharedObject({self.value!r})"


def identity(leaf: object) -> dict[str, Any]:
    """JSON that stands for a shared object for as long as the leaf lives."""
    return {"$": "foreign", "v": id(leaf.value if type(leaf) is SharedObject else leaf)}


def replace_shared(tree: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of a tree, with `replacement(value)` in the place of each shared object."""
    if type(tree) is dict:
        return {key: replace_shared(item, replacement) for key, item in tree.items()}
    if type(tree) is list:
        return [replace_shared(item, replacement) for item in tree]
    return replacement(tree.value) if type(tree) is SharedObject else tree

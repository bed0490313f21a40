"""The one leaf of a tree that is not JSON. Only trees that are never stored hold any."""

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

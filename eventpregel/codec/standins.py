"""What a reader gets in place of a value whose class it does not have."""

import json
from functools import partial
from typing import Any

from eventpregel.core.errors import EventPregelError
from eventpregel.core.values.trees import TAG, Tree


class _Headers(dict[str, str]):
    """Stored in lower case, and found in any, as an HTTP client's are."""

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class StoredObject:
    """A stored value without its class. Its fields also read as attributes."""

    __slots__ = ("_tree", "fields", "type_name")

    def __init__(self, type_name: str, fields: dict[str, Any]) -> None:
        self.type_name = type_name
        self.fields = fields
        self._tree: Tree = None  # What it was decoded from, so that writing it back loses nothing.

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # Not set yet, as while being copied.
            raise AttributeError(name)
        if name == "headers" and self.type_name.endswith(":Response") and self._is_described():
            return _Headers(self.fields.get(name, {}))
        if name in self.fields:
            return self.fields[name]
        if name == "json" and self.type_name.endswith(":Response") and "text" in self.fields:
            return partial(json.loads, self.fields["text"])  # as an error handler asks of it
        raise AttributeError(
            f"This stand-in for a stored {self.type_name} has no field {name!r}."
            f" It has: {', '.join(self.fields) or 'none'}."
        )

    def _is_described(self) -> bool:
        """Whether it stands for a part of an error that could not be stored."""
        return self._tree is not None and self._tree[TAG] == "described"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StoredObject):
            return NotImplemented
        return self.type_name == other.type_name and self.fields == other.fields

    def __hash__(self) -> int:
        # It may stand for a set member or a dict key, whatever its fields hold.
        plain = (item for item in self.fields.values() if isinstance(item, str | int | float))
        return hash((self.type_name, frozenset(plain)))

    def __repr__(self) -> str:
        fields = "".join(f", {name}={item!r}" for name, item in self.fields.items())
        return f"StoredObject({self.type_name!r}{fields})"


class StoredError(EventPregelError):
    """A stored error whose class is not loaded, or cannot be rebuilt."""

    def __init__(self, type_name: str, message: str) -> None:
        self.args = (message,)
        self.type_name, self.message = type_name, message
        self._tree: Tree = None

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"StoredError({self.type_name!r}, {self.message!r})"

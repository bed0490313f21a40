"""The cross-thread store as nodes see it."""

from typing import Any


def recorded(store: Any) -> Any:
    return store

"""The limits on a value, and what the parts of the codec raise to each other."""

from typing import Any, Final, TypeVar

from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.values.trees import Tree

T = TypeVar("T")

MAX_DEPTH: Final = 100
MAX_SIZE: Final = 128 * 1024 * 1024

NO_STEP: Final = object()
"""In a trail: the part has no index or key by which to name it."""

REGISTER: Final = "call register_type(cls, encode=..., decode=...)"


class Refusal(Exception):
    """A value cannot be stored. Each container that this passes through adds itself."""

    def __init__(self, value: Any, reason: str) -> None:
        self.value, self.reason = value, reason
        self.trail: list[tuple[Any, Any]] = []

    def under(self, container: Any, step: Any) -> None:
        self.trail.append((container, step))

    def explain(self, root: Any) -> UnstorableValueError:
        return _unstorable(self.value, self.reason, self.trail[::-1])


class PastLimit(Refusal):
    """The value as a whole is too much, though each part may be fine."""

    def explain(self, root: Any) -> UnstorableValueError:
        trail = self.trail[::-1]
        seen = set()
        for at, (container, _) in enumerate(trail):
            if id(container) in seen:
                reason = "it contains itself. Replace the reference back with an id or an index."
                return _unstorable(container, reason, trail[:at])
            seen.add(id(container))
        return _unstorable(root, self.reason, [])


def too_deep() -> PastLimit:
    return PastLimit(None, f"it is nested more than {MAX_DEPTH} deep. Flatten it.")


def too_large() -> PastLimit:
    return PastLimit(
        None,
        f"it takes more than {MAX_SIZE >> 20} MiB, counting a shared part each time it appears."
        " Keep the data elsewhere, and write its path or key.",
    )


def _unstorable(value: Any, reason: str, trail: list[tuple[Any, Any]]) -> UnstorableValueError:
    path = tuple(step for _, step in trail if step is not NO_STEP)
    return UnstorableValueError(type(value).__name__, reason, path)


class Misfit(Exception):
    """A sound tree cannot become its class in this process. The argument says why."""


def expect(kind: type[T], tree: Tree) -> T:
    """`tree`, if it is of the JSON type that the format puts there."""
    if type(tree) is not kind:
        raise TypeError(f"expected a {kind.__name__}, found a {type(tree).__name__}")
    return tree

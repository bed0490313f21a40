"""From a frame's trees to the fresh values that user code is handed."""

from collections.abc import Mapping
from typing import Any, Final

from eventpregel.codec.copy_plans import CopyPlans
from eventpregel.codec.decoder import SCALARS
from eventpregel.core.commands import MISSING
from eventpregel.core.events import EMPTY
from eventpregel.core.projection import Frame
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.program import InputSpec

_MANY_KEYS: Final = 32
_SHORT: Final = 16


def shape(reads: InputSpec, state: dict[str, Any]) -> Any:
    """What a caller gets: the dict, or the bare value of a graph with one unnamed key."""
    return state.get(reads.keys[0]) if reads.bare else state


def present(reads: InputSpec, state: dict[str, Any], steps_left: int) -> Any:
    """What a node or a router gets: an instance of its schema."""
    if reads.managed:
        for key, compute in reads.managed.items():
            state[key] = compute(steps_left)
    if reads.build is not None:
        return reads.build(state)
    return shape(reads, state) if reads.bare else state


class Reader:
    """Reads one frame. Reading a state again costs less, if it holds a long list."""

    def __init__(
        self,
        frame: Frame,
        codec: Codec,
        overlay: Mapping[str, Any] = EMPTY,
        copy_plans: CopyPlans | None = None,
    ) -> None:
        self._frame, self._codec, self._overlay = frame, codec, overlay
        self._copy_plans = copy_plans or CopyPlans()

    def read(
        self,
        reads: InputSpec,
        changed: Mapping[str, Tree] = EMPTY,
        overlay: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The keys that have a value: the frame's with `changed` on top, and the untracked ones."""
        values, overlay = self._frame.values, overlay or self._overlay
        state, keys = {}, reads.keys
        if len(keys) > _MANY_KEYS and list(values) == keys:  # Copy all at once, then mend a few.
            state = dict(values)
            is_plain = SCALARS.issuperset(map(type, values.values()))
            keys = [key for key in changed if key in values] if is_plain else keys
        for key in keys:
            tree = changed[key] if changed and key in changed else values.get(key, MISSING)
            if type(tree) in SCALARS:
                state[key] = tree
            elif type(tree) is list and len(tree) < _SHORT and SCALARS.issuperset(map(type, tree)):
                state[key] = tree.copy()
            elif tree is not MISSING:
                state[key] = self.decode(key, tree)
            elif key in overlay:
                state[key] = overlay[key]
            else:
                state.pop(key, None)
        return state

    def decode(self, key: str, tree: Tree) -> Any:
        return self._copy_plans.decode(self._codec, self._frame.graph, key, tree)

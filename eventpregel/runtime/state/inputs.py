"""From a frame's trees to the fresh values that user code is handed."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, Final

from eventpregel.core.commands import MISSING
from eventpregel.core.events import EMPTY
from eventpregel.core.projection import Frame
from eventpregel.core.values.trees import SCALARS, Codec, Tree
from eventpregel.runtime.program import InputSpec
from eventpregel.runtime.state.passing import pass_on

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
    """Reads one frame."""

    def __init__(
        self,
        frame: Frame,
        codec: Codec,
        overlay: Mapping[str, Any] = EMPTY,
        lasting: frozenset[str] = frozenset(),
    ) -> None:
        """The `lasting` keys are never emptied once they have a value."""
        self._frame, self._codec, self._overlay, self._lasting = frame, codec, overlay, lasting
        # Lasting keys that were once all of the frame's. From then on, it can only gain others.
        self._first_keys: Sequence[str] | None = None

    def read(
        self,
        reads: InputSpec,
        changed: Mapping[str, Tree] = EMPTY,
        overlay: Mapping[str, Any] | None = None,
        passing: bool = False,
    ) -> dict[str, Any]:
        """The keys that have a value: the frame's with `changed` on top, and the untracked ones.

        With `passing`, the state is for another graph, and not for user code.
        """
        values, overlay = self._frame.values, overlay or self._overlay
        state, keys = {}, reads.keys
        if len(keys) > _MANY_KEYS and self._holds_just(keys):  # Copy all at once, then mend a few.
            state = dict(values)
            # A dict that the collector does not track holds no container.
            is_plain = not gc.is_tracked(values) or SCALARS.issuperset(map(type, values.values()))
            keys = [key for key in changed if key in values] if is_plain else keys
        for key in keys:
            tree = changed[key] if changed and key in changed else values.get(key, MISSING)
            if type(tree) in SCALARS:
                state[key] = tree
            elif type(tree) is list and len(tree) < _SHORT and SCALARS.issuperset(map(type, tree)):
                state[key] = tree.copy()
            elif tree is not MISSING:
                state[key] = pass_on(self._codec, tree) if passing else self._codec.decode(tree)
            elif key in overlay:
                state[key] = overlay[key]
            else:
                state.pop(key, None)
        return state

    def _holds_just(self, keys: Sequence[str]) -> bool:
        """Whether the frame has a value for these keys alone, and in their order."""
        if keys is self._first_keys:
            return len(keys) == len(self._frame.values)
        if list(self._frame.values) != keys:
            return False
        if self._lasting and self._lasting.issuperset(keys):
            self._first_keys = keys
        else:
            self._lasting = frozenset()  # Asking again would take longer than comparing.
        return True

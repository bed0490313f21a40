"""From a frame's trees to the fresh values that user code is handed."""

from collections.abc import Collection, Mapping
from typing import Any, Final

from eventpregel.core.commands import MISSING
from eventpregel.core.events import EMPTY
from eventpregel.core.projection import Frame
from eventpregel.core.trees import Codec, Tree
from eventpregel.log.codec.decoder import SCALARS
from eventpregel.runtime.program import Reads

_WIDE: Final = 16


def gather(
    reads: Reads,
    values: Mapping[str, Tree],
    codec: Codec,
    changed: Mapping[str, Tree] = EMPTY,
    overlay: Mapping[str, Any] = EMPTY,
) -> dict[str, Any]:
    """The keys that have a value: `values` with `changed` on top, and the untracked `overlay`."""
    state, decode = {}, codec.decode
    for key in reads.keys:
        tree = changed[key] if changed and key in changed else values.get(key, MISSING)
        if type(tree) in SCALARS:
            state[key] = tree
        elif tree is not MISSING:
            state[key] = decode(tree)
        elif key in overlay:
            state[key] = overlay[key]
    return state


def shape(reads: Reads, state: dict[str, Any]) -> Any:
    """What a caller gets: the dict, or the bare value of a graph with one unnamed key."""
    return state.get(reads.keys[0]) if reads.bare else state


def present(reads: Reads, state: dict[str, Any], steps_left: int) -> Any:
    """What a node or a router gets: an instance of its schema."""
    if reads.managed:
        for key, compute in reads.managed.items():
            state[key] = compute(steps_left)
    if reads.build is not None:
        return reads.build(state)
    return shape(reads, state) if reads.bare else state


class Reader:
    """`gather` for a run's own frame. On a wide state, a step pays only for what it changed."""

    def __init__(self, frame: Frame, codec: Codec, overlay: Mapping[str, Any]) -> None:
        self._frame, self._codec, self._overlay = frame, codec, overlay
        self.templates: dict[Reads, tuple[dict[str, Tree], list[str]]] = {}
        """By schema: its trees, and the keys of those that are not their own value."""

    def read(
        self,
        reads: Reads,
        changed: Mapping[str, Tree] = EMPTY,
        overlay: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        values, overlay = self._frame.values, overlay or self._overlay
        if len(reads.keys) < _WIDE or overlay or not self._keeps_shape(reads, changed):
            return gather(reads, values, self._codec, changed, overlay)
        trees, deep = self.templates[reads]
        state, decode = trees.copy(), self._codec.decode
        for key in deep:
            if key not in changed:
                state[key] = decode(trees[key])
        for key, tree in changed.items():
            if key in state:
                state[key] = decode(tree)
        return state

    def _keeps_shape(self, reads: Reads, changed: Mapping[str, Tree]) -> bool:
        """Whether `changed` neither adds nor removes a key. Makes the template, if need be."""
        values = self._frame.values
        if reads not in self.templates:
            trees = {key: values[key] for key in reads.keys if key in values}
            self.templates[reads] = trees, [k for k, v in trees.items() if type(v) not in SCALARS]
        return all(key in values and tree is not MISSING for key, tree in changed.items())

    def refresh(self, changed: Collection[str]) -> None:
        """A barrier has changed these keys."""
        values = self._frame.values
        for reads, (trees, _) in list(self.templates.items()):
            for key in changed:
                if key in trees and key in values and type(trees[key]) is type(values[key]):
                    trees[key] = values[key]
                elif key in trees or (key in values and key in reads.keys):
                    del self.templates[reads]
                    break

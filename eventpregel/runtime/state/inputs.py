"""From a frame's trees to the fresh values that user code is handed."""

from collections.abc import Collection, Mapping
from operator import call
from typing import Any, Final, NamedTuple

from eventpregel.codec.copy_plans import CopyPlans, finished
from eventpregel.codec.decoder import SCALARS, Maker
from eventpregel.core.commands import MISSING
from eventpregel.core.events import EMPTY
from eventpregel.core.projection import Frame
from eventpregel.core.values.trees import TAG, Codec, Tree
from eventpregel.runtime.program import InputSpec

_WIDE: Final = 16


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


class _Template(NamedTuple):
    """A wide state, sorted by how each value is copied. Those not named are their own copy."""

    trees: dict[str, Tree]
    shallow: dict[str, Maker]
    deep: dict[str, None]


class Reader:
    """Reads one frame. Reading a state again costs less, if it is wide or holds a long list."""

    def __init__(
        self,
        frame: Frame,
        codec: Codec,
        overlay: Mapping[str, Any] = EMPTY,
        copy_plans: CopyPlans | None = None,
    ) -> None:
        self._frame, self._codec, self._overlay = frame, codec, overlay
        self._copy_plans = copy_plans or CopyPlans()
        self.templates: dict[InputSpec, _Template] = {}

    def read(
        self,
        reads: InputSpec,
        changed: Mapping[str, Tree] = EMPTY,
        overlay: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The keys that have a value: the frame's with `changed` on top, and the untracked ones."""
        values, overlay = self._frame.values, overlay or self._overlay
        if len(reads.keys) >= _WIDE and not overlay and self._keeps_shape(changed):
            return self._read_wide(reads, changed)
        state = {}
        for key in reads.keys:
            tree = changed[key] if changed and key in changed else values.get(key, MISSING)
            if type(tree) in SCALARS:
                state[key] = tree
            elif tree is not MISSING:
                state[key] = self.decode(key, tree)
            elif key in overlay:
                state[key] = overlay[key]
        return state

    def decode(self, key: str, tree: Tree) -> Any:
        return self._copy_plans.decode(self._codec, self._frame.graph, key, tree)

    def _keeps_shape(self, changed: Mapping[str, Tree]) -> bool:
        """Whether `changed` neither adds nor removes a key."""
        values = self._frame.values
        return all(key in values and tree is not MISSING for key, tree in changed.items())

    def _read_wide(self, reads: InputSpec, changed: Mapping[str, Tree]) -> dict[str, Any]:
        trees, shallow, deep = self.templates.get(reads) or self._make_template(reads)
        state = trees.copy()
        state.update(zip(shallow, map(call, shallow.values()), strict=True))
        for key in deep:
            if key not in changed:
                state[key] = self.decode(key, trees[key])
        for key, tree in changed.items():
            if key in state:
                state[key] = self.decode(key, tree)
        return state

    def _make_template(self, reads: InputSpec) -> _Template:
        values = self._frame.values
        template = _Template({key: values[key] for key in reads.keys if key in values}, {}, {})
        for key, tree in template.trees.items():
            if _is_shallow(tree):
                template.shallow[key] = tree.copy
            elif type(tree) not in SCALARS:
                template.deep[key] = None
        self.templates[reads] = template
        return template

    def refresh(self, changed: Collection[str]) -> None:
        """A barrier has changed these keys."""
        values = self._frame.values
        for reads, (trees, shallow, deep) in list(self.templates.items()):
            for key in changed:
                if key in trees and key in values:
                    trees[key] = values[key]
                    shallow.pop(key, None)
                    if type(values[key]) not in SCALARS:
                        deep[key] = None
                elif key in trees or (key in values and key in reads.keys):
                    del self.templates[reads]
                    break


class ResultReader(Reader):
    """Leaves the copying of long lists to `finish`, which a call does last of all.

    Nothing then sets off the garbage collector before the caller drops its previous result, and
    that cancels the collection which the new one had made due. A chat has half as many.
    """

    def decode(self, key: str, tree: Tree) -> Any:
        return self._copy_plans.begin(self._codec, self._frame.graph, key, tree)


def finish(state: dict[str, Any]) -> None:
    for key, begun in state.items():
        state[key] = finished(begun)


def _is_shallow(tree: Tree) -> bool:
    if type(tree) is dict:
        return TAG not in tree and SCALARS.issuperset(map(type, tree.values()))
    return type(tree) is list and SCALARS.issuperset(map(type, tree))

"""From a frame's trees to the fresh values that user code is handed."""

from collections.abc import Mapping
from typing import Any

from eventpregel.core.commands import MISSING
from eventpregel.core.events import EMPTY
from eventpregel.core.trees import Codec, Tree
from eventpregel.runtime.program import Reads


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
        tree = changed[key] if key in changed else values.get(key, MISSING)
        if tree is not MISSING:
            state[key] = decode(tree)
        elif key in overlay:
            state[key] = overlay[key]
    return state


def shape(reads: Reads, state: dict[str, Any]) -> Any:
    """What a caller gets: the dict, or the bare value of a graph with one unnamed key."""
    return state.get(reads.keys[0]) if reads.bare else state


def present(reads: Reads, state: dict[str, Any], steps_left: int) -> Any:
    """What a node or a router gets: an instance of its schema."""
    for key, compute in reads.managed.items():
        state[key] = compute(steps_left)
    return shape(reads, state) if reads.build is None else reads.build(state)

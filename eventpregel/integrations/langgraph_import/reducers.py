"""The values of a `DeltaChannel`, worked out from its writes with the new graph's reducer."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any, Final

from eventpregel.core import channels
from eventpregel.core.commands import MISSING
from eventpregel.core.merging import Merged, state_of
from eventpregel.core.values.trees import Tree
from eventpregel.integrations.langgraph_import.source import Uncarried
from eventpregel.runtime.program import Program

_KEEP_ONE_WRITE: Final = (
    channels.LastValue,
    channels.AnyValue,
    channels.EphemeralValue,
    channels.UntrackedValue,
)
_CURE: Final = (
    "Give the key a reducer that takes (state, write), one write at a time, where the"
    " DeltaChannel's took (state, writes)"
)


class Reducer:
    def __init__(self, program: Program | None, key: str) -> None:
        if program is None or key not in program.topology.channels:
            raise Uncarried(f"the graph has no key {key!r}, whose reducer its values need")
        self._key, self._codec = key, program.codec
        self._template = program.topology.channels[key]
        if isinstance(self._template, _KEEP_ONE_WRITE):
            raise Uncarried(f"the graph has no reducer for the DeltaChannel {key!r}. {_CURE}")

    def apply(self, old: Tree, writes: Sequence[Tree]) -> Merged:
        if not writes:
            return Merged(old)
        new = self._reduce(old, writes)
        if self._wants_a_batch(old, writes[0]):
            raise self._fault("takes a list of writes")
        return new

    def check(self, rebuilt: Merged, snapshot: Merged) -> None:
        """By size alone, since a sound reducer may draw ids, and tuples were saved as lists."""
        ours, theirs = (_size(self._decode(each.shown)) for each in (rebuilt, snapshot))
        if ours != theirs:
            raise self._fault("does not arrive at the value that LangGraph saved")

    def _reduce(self, old: Tree, writes: Sequence[Tree]) -> Merged:
        start, values = self._decode(old), [self._decode(write) for write in writes]
        try:
            channel = self._template.from_checkpoint(start)
            channel.update(values)
        except Exception as error:
            raise self._fault(f"raised {error!r}") from error
        return state_of(channel, self._key, self._codec)

    def _wants_a_batch(self, old: Tree, write: Tree) -> bool:
        """Whether it appends a write's items only when the write comes wrapped in a list."""
        start = [] if old is MISSING else old
        if type(start) is list and type(write) is list:
            with suppress(Uncarried):
                appended = self._codec.encode(self._decode(start + write))
                if self._reduce(old, [write]).shown != appended:
                    return bool(self._reduce(old, [[write]]).shown == appended)
        return False

    def _decode(self, tree: Tree) -> Any:
        return tree if tree is MISSING else self._codec.decode(tree)

    def _fault(self, what: str) -> Uncarried:
        return Uncarried(f"the reducer of {self._key!r} {what}. {_CURE}")


def _size(value: Any) -> int | None:
    return len(value) if isinstance(value, Sized) else value if isinstance(value, int) else None

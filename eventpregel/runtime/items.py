"""Which of a task's logged store calls its own writes have overtaken.

A task that runs again and does the same is served throughout. One that takes another path must not
be told that a write stands which it has since replaced, nor read an item as it was before.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Final, NamedTuple

from eventpregel.core.projection import EffectRecord
from eventpregel.core.trees import TAG, Tree

_WRITES: Final = ("store.put", "store.delete", "PutOp")
_CALLS: Final = (*_WRITES, "store.get", "store.search", "store.list_namespaces", "store.batch")


class Address(NamedTuple):
    namespace: tuple[str, ...]
    key: str | None  # None for all the items at or below the namespace


class Items:
    def __init__(self, earlier: Sequence[EffectRecord], *, has_failed: bool) -> None:
        self._earlier, self._has_failed = earlier, has_failed
        self.written: dict[Address, str] = {}  # in the store itself: the scope that did so

    def note_made(self, name: str, args: Tree, scope: str) -> None:
        self.written.update((address, scope) for address, writes in _touched(name, args) if writes)

    def is_stale(self, record: EffectRecord) -> bool:
        return any(
            self._was_written(address) or (writes and self._was_replaced(address, record))
            for address, writes in _touched(record.name, record.args)
        )

    def _was_written(self, address: Address) -> bool:
        if address.key is not None:
            return address in self.written
        prefix = address.namespace
        return any(namespace[: len(prefix)] == prefix for namespace, _ in self.written.copy())

    def _was_replaced(self, address: Address, record: EffectRecord) -> bool:
        """By a write that, after a failure or an edit, this attempt may not come to."""
        return any(
            other.digest != record.digest and (self._has_failed or other.edits > record.edits)
            for other in self._writes.get(address, ())
        )

    @cached_property
    def _writes(self) -> dict[Address, list[EffectRecord]]:
        found: dict[Address, list[EffectRecord]] = {}
        for record in self._earlier:
            for address, writes in _touched(record.name, record.args):
                if writes:
                    found.setdefault(address, []).append(record)
        return found


def _touched(name: str, args: Tree) -> Iterator[tuple[Address, bool]]:
    """What a call addresses, and whether it writes there."""
    if name in _CALLS and type(args) is dict:
        for op in _listed(args.get("ops")) or [args]:
            if type(op) is dict:
                labels = _listed(op.get("namespace", op.get("namespace_prefix")))
                key = str(op["key"]) if "key" in op else None
                yield Address(tuple(map(str, labels)), key), op.get("op", name) in _WRITES


def _listed(tree: Tree) -> Sequence[Tree]:
    if type(tree) is dict and tree.get(TAG) == "tuple":
        tree = tree["v"]
    return tree if type(tree) is list else ()

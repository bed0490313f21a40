"""Keeping a task's store calls true when an attempt takes another path than the one before.

An attempt that does the same is served throughout. Otherwise three rules apply: a call that follows
another write to its item is another call; a write that a failing attempt undid is made afresh; and
a write that was served is made again at the end, if an attempt that went elsewhere has replaced it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from eventpregel.core.calls.decision import Call
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.deltas import same
from eventpregel.core.values.trees import TAG, Tree

_WRITES: Final = ("store.put", "store.delete", "PutOp")
_PLACES: Final = frozenset({"namespace", "namespace_prefix", "match_conditions"})


class Address(NamedTuple):
    namespace: tuple[str, ...]
    key: str | None  # None for all the items at or below the namespace


class Write(NamedTuple):
    call: str
    args: Tree  # without a value, for a deletion


class Writes:
    """One scope's writes so far, in one attempt."""

    def __init__(self) -> None:
        self._marks: dict[Address, int] = {}
        self._callers: dict[Address, set[object]] = {}  # coroutines and threads
        self._made: set[Address] = set()  # by calls that were not served
        self._last: dict[Address, tuple[str, BaseException | None]] = {}

    def before(self, call: Call) -> str:
        """Stands for the writes to what this call addresses, whatever their order."""
        marks = (self._marks.get(address, 0) for address, _ in _touched(call.name, call.args))
        return "".join(f"{mark:016x}" for mark in marks if mark)

    def must_precede(self, call: Call, caller: object) -> bool:
        """Whether any of those writes is the caller's own, or was made and not served."""
        return any(
            address in self._made or caller in self._callers.get(address, ())
            for address, _ in _touched(call.name, call.args)
        )

    def add(self, call: Call, caller: object, handled: BaseException | None) -> list[str]:
        """Returns the writes that it undoes: those it replaces, from before the handled error."""
        for place in _places(call):
            self._marks[place] = self._marks.get(place, 0) ^ int(call.id, 16)
            self._callers.setdefault(place, set()).add(caller)
        written = _written_by(call.name, call.args)
        earlier = [self._last[address] for address in written if address in self._last]
        undone = [each for each, then in earlier if handled is not None and then is not handled]
        # An undo counts as from before the error too, since an outer handler may undo more.
        self._last.update(dict.fromkeys(written, (call.id, None if undone else handled)))
        return undone

    def make(self, call: Call) -> None:
        self._made.update(_places(call))


def stood_until(call: Call, undone: list[str], effects: Mapping[str, EffectRecord]) -> bool:
    """Whether no other scope of the task replaced those writes before `call` did."""
    last = {
        address: other
        for other, record in effects.items()
        if record.status == "returned" and (other in undone or record.scope != call.scope)
        for address in _written_by(record.name, record.args)
    }
    return {last[each] for each in _written_by(call.name, call.args) if each in last} == {*undone}


def is_read(call: Call) -> bool:
    return not _written_by(call.name, call.args)


def _places(call: Call) -> set[Address]:
    """The items that a call writes, and their namespaces."""
    places = set(_written_by(call.name, call.args))
    for labels, _ in list(places):
        places.update(Address(labels[:depth], None) for depth in range(len(labels) + 1))
    return places


def replaced(
    effects: Mapping[str, EffectRecord], is_current: Callable[[str, str], bool]
) -> Iterator[tuple[Write, Write]]:
    """This attempt's last writes that do not stand, each with the task's write that came after."""
    wanted: dict[Address, Write] = {}
    standing: dict[Address, Write] = {}
    for call, record in effects.items():
        if record.status == "returned":
            for address, args in _written_by(record.name, record.args).items():
                standing[address] = Write(call, args)
                outer = effects.get(record.scope)
                is_repair = outer is not None and outer.name.startswith("store.")
                if not is_repair and is_current(call, record.scope):
                    wanted[address] = standing[address]
    for address, write in wanted.items():
        # A subgraph that keeps no log, whose scopes have a slash, may have another store.
        is_ours = "/" not in effects[write.call].scope
        if is_ours and not same(write.args.get("value"), standing[address].args.get("value")):
            yield write, standing[address]


def _written_by(name: str, args: Tree) -> dict[Address, Tree]:
    return {address: op for address, op in _touched(name, args) if op.get("op", name) in _WRITES}


def _touched(name: str, args: Tree) -> Iterator[tuple[Address, Tree]]:
    """What a call addresses, each with the arguments of that operation."""
    if name.startswith("store.") and type(args) is dict:
        for op in _listed(args.get("ops")) or [args]:
            if type(op) is dict and (name == "store.list_namespaces" or not _PLACES.isdisjoint(op)):
                labels = _listed(op.get("namespace", op.get("namespace_prefix")))
                yield Address(tuple(map(str, labels)), str(op["key"]) if "key" in op else None), op


def _listed(tree: Tree) -> Sequence[Tree]:
    if type(tree) is dict and tree.get(TAG) == "tuple":
        tree = tree["v"]
    return tree if type(tree) is list else ()

"""Keeping a task's store calls true when an attempt takes another path than the one before.

An attempt that does the same is served throughout. Otherwise two rules apply: a call that follows
another write to its item is another call; and a write that was served is made again at the end, if
an attempt that went elsewhere has replaced it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from eventpregel.core.deltas import same
from eventpregel.core.projection import EffectRecord
from eventpregel.core.trees import TAG, Tree

_WRITES: Final = ("store.put", "store.delete", "PutOp")
_PLACES: Final = frozenset({"namespace", "namespace_prefix", "match_conditions"})


class Address(NamedTuple):
    namespace: tuple[str, ...]
    key: str | None  # None for all the items at or below the namespace


class Write(NamedTuple):
    call: str
    args: Tree  # without a value, for a deletion


def writes_before(written: Mapping[Address, str], name: str, args: Tree) -> str:
    """The ids of the last writes to what this call addresses."""
    found = []
    for address, _ in _touched(name, args):
        if address.key is not None:
            found.append(written.get(address, ""))
        else:
            depth = len(address.namespace)
            found += [call for at, call in written.items() if at[0][:depth] == address.namespace]
    return "".join(found)


def written_by(name: str, args: Tree) -> dict[Address, Tree]:
    return {address: op for address, op in _touched(name, args) if op.get("op", name) in _WRITES}


def replaced(
    effects: Mapping[str, EffectRecord], is_current: Callable[[str, EffectRecord], bool]
) -> Iterator[tuple[Write, str]]:
    """This attempt's last writes that do not stand, each with the id of the call that does."""
    wanted: dict[Address, Write] = {}
    standing: dict[Address, Write] = {}
    for call, record in effects.items():
        if record.status == "returned":
            for address, args in written_by(record.name, record.args).items():
                standing[address] = Write(call, args)
                outer = effects.get(record.scope)
                is_repair = outer is not None and outer.name.startswith("store.")
                # A subgraph that keeps no log, whose scopes have a slash, may have another store.
                if not is_repair and "/" not in record.scope and is_current(call, record):
                    wanted[address] = standing[address]
    for address, write in wanted.items():
        if not same(write.args.get("value"), standing[address].args.get("value")):
            yield write, standing[address].call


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

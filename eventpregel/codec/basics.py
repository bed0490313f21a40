"""Tags for Python's built-in types and containers, and for the values that steer a graph."""

from binascii import a2b_base64, b2a_base64
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import groupby
from math import isfinite
from typing import Any, Final

from eventpregel.codec.decoder import Decoder, Reader, has_fields
from eventpregel.codec.encoder import INT_LIMIT, Encoder, Writer, is_text
from eventpregel.codec.faults import Refusal, expect
from eventpregel.codec.standins import StoredObject
from eventpregel.core.commands import MISSING, Command, Interrupt, Overwrite, Send
from eventpregel.core.values.digest import canonical
from eventpregel.core.values.trees import TAG, Encoded, Tree

_FACTORIES: Final[dict[str | None, Any]] = {None: None} | {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, complex, str, bytes, bytearray),
        *(list, tuple, dict, set, frozenset, deque, Counter, OrderedDict),
    )
}
_COMMAND_DEFAULTS: Final = {"graph": None, "update": None, "resume": MISSING, "goto": ()}


def _write_int(encoder: Encoder, value: int, depth: int) -> Tree:
    if -INT_LIMIT <= value < INT_LIMIT:
        return value
    encoder.charge(value.bit_length() // 4)
    return {TAG: "int", "v": hex(value)}  # Python limits the length of decimal digits.


def _write_float(encoder: Encoder, value: float, depth: int) -> Tree:
    return value if isfinite(value) else {TAG: "float", "v": repr(value)}


def _write_str(encoder: Encoder, value: str, depth: int) -> Tree:
    encoder.charge(len(value))
    if value.isascii() or is_text(value):
        return value
    parts: list[str | int] = []
    for lone, run in groupby(value, lambda char: "\ud800" <= char <= "\udfff"):
        text = "".join(run)
        parts += map(ord, text) if lone else [text]
    return {TAG: "str", "v": parts}


def _read_str(decoder: Decoder, tree: Tree) -> str:
    return "".join(chr(part) if type(part) is int else part for part in expect(list, tree["v"]))


def to_base64(data: bytes | bytearray) -> str:
    return b2a_base64(data, newline=False).decode("ascii")


def from_base64(tree: Tree) -> bytes:
    return a2b_base64(expect(str, tree), strict_mode=True)


def _write_bytes(encoder: Encoder, value: bytes | bytearray, depth: int) -> Tree:
    encoder.charge(len(value) * 4 // 3)
    return {TAG: type(value).__name__, "v": to_base64(value)}


def _write_set(encoder: Encoder, value: set[Any] | frozenset[Any], depth: int) -> Tree:
    members = encoder.items(value, depth, indexed=False)
    if set(map(type, members)) in ({str}, {int}):
        members.sort()
    else:
        members.sort(key=lambda member: canonical(member).decode())
    return {TAG: type(value).__name__, "v": members}


def _write_deque(encoder: Encoder, value: deque[Any], depth: int) -> Tree:
    return {TAG: "deque", "v": encoder.items(value, depth), "maxlen": value.maxlen}


def _write_mapping(
    encoder: Encoder, value: Counter[Any] | OrderedDict[Any, Any], depth: int
) -> Tree:
    if vars(value):
        raise Refusal(value, "it has attributes of its own. Keep them beside it.")
    return {TAG: type(value).__name__.lower(), "v": encoder.pairs(value, depth)}


def _write_defaultdict(encoder: Encoder, value: defaultdict[Any, Any], depth: int) -> Tree:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return {TAG: "defaultdict", "v": encoder.pairs(value, depth), "factory": name}
    raise Refusal(value, "its factory is not a built-in type such as list. Write dict(value).")


def _write_command(encoder: Encoder, value: Command[Any], depth: int) -> Tree:
    given = {
        name: item
        for name, default in _COMMAND_DEFAULTS.items()
        if (item := getattr(value, name)) is not default
    }
    return {TAG: "command", "v": encoder.fields(given, depth)}


def _write_interrupt(encoder: Encoder, value: Interrupt, depth: int) -> Tree:
    given = {"value": value.value, "id": value.id}
    if value.response_schema is not None:
        given["response_schema"] = value.response_schema
    return {TAG: "interrupt", "v": encoder.fields(given, depth)}


def _write_stand_in(encoder: Encoder, value: StoredObject, depth: int) -> Tree:
    tree = value._tree or {TAG: "object", "type": value.type_name}
    if not all(type(name) is str and name != TAG and is_text(name) for name in value.fields):
        raise Refusal(value, "the names of its fields must be plain strings.")
    if not has_fields(tree):
        return {**tree, "v": encoder.inner(value, value.fields.get("value"), depth)}
    if tree.get("extra") is None:
        return {**tree, "v": encoder.fields(value.fields, depth)}
    declared = {name: item for name, item in value.fields.items() if name in tree["v"]}
    extra = {name: item for name, item in value.fields.items() if name not in declared}
    return {
        **tree,
        "v": encoder.fields(declared, depth),
        "extra": encoder.inner(value, extra, depth),
    }


WRITERS: Final[dict[type, Writer]] = {
    type(None): lambda encoder, value, depth: value,
    bool: lambda encoder, value, depth: value,
    int: _write_int,
    float: _write_float,
    str: _write_str,
    list: Encoder.items,
    dict: Encoder.mapping,
    bytes: _write_bytes,
    bytearray: _write_bytes,
    complex: lambda encoder, value, depth: {
        TAG: "complex",
        "v": [_write_float(encoder, part, depth) for part in (value.real, value.imag)],
    },
    range: lambda encoder, value, depth: {
        TAG: "range",
        "v": [_write_int(encoder, part, depth) for part in (value.start, value.stop, value.step)],
    },
    tuple: lambda encoder, value, depth: {TAG: "tuple", "v": encoder.items(value, depth)},
    set: _write_set,
    frozenset: _write_set,
    deque: _write_deque,
    Counter: _write_mapping,
    OrderedDict: _write_mapping,
    defaultdict: _write_defaultdict,
    type(MISSING): lambda encoder, value, depth: {TAG: "missing", "v": None},
    Overwrite: lambda encoder, value, depth: {
        TAG: "overwrite",
        "v": encoder.inner(value, value.value, depth),
    },
    Send: lambda encoder, value, depth: {
        TAG: "send",
        "v": encoder.fields({"node": value.node, "arg": value.arg}, depth),
    },
    Interrupt: _write_interrupt,
    Command: _write_command,
    StoredObject: _write_stand_in,
    Encoded: lambda encoder, value, depth: value.tree,
}

READERS: Final[dict[str, Reader]] = {
    "int": lambda decoder, tree: int(tree["v"], 16),
    "float": lambda decoder, tree: float(expect(str, tree["v"])),
    "str": _read_str,
    "dict": lambda decoder, tree: decoder.pairs(tree["v"]),
    "bytes": lambda decoder, tree: from_base64(tree["v"]),
    "bytearray": lambda decoder, tree: bytearray(from_base64(tree["v"])),
    "complex": lambda decoder, tree: complex(*decoder.items(tree["v"])),
    "range": lambda decoder, tree: range(*decoder.items(tree["v"])),
    "tuple": lambda decoder, tree: tuple(decoder.items(tree["v"])),
    "set": lambda decoder, tree: set(decoder.items(tree["v"])),
    "frozenset": lambda decoder, tree: frozenset(decoder.items(tree["v"])),
    "deque": lambda decoder, tree: deque(decoder.items(tree["v"]), tree["maxlen"]),
    "counter": lambda decoder, tree: Counter(decoder.pairs(tree["v"])),
    "ordereddict": lambda decoder, tree: OrderedDict(decoder.pairs(tree["v"])),
    "defaultdict": lambda decoder, tree: defaultdict(
        _FACTORIES[tree["factory"]], decoder.pairs(tree["v"])
    ),
    "missing": lambda decoder, tree: MISSING,
    "overwrite": lambda decoder, tree: Overwrite(decoder.decode(tree["v"])),
    "send": lambda decoder, tree: Send(**decoder.fields(tree["v"])),
    "interrupt": lambda decoder, tree: Interrupt(**decoder.fields(tree["v"])),
    "described": Decoder.stand_in,
}

"""Tags for the standard library's value types. Imported when the first one is met."""

import os
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventpregel.codec.decoder import Decoder, Reader
from eventpregel.codec.encoder import Encoder, Writer
from eventpregel.codec.faults import Misfit, Refusal, expect
from eventpregel.codec.standins import StoredObject
from eventpregel.core.values.trees import TAG, Tree

_PATH_KINDS: Final = {
    PosixPath: "posix",
    WindowsPath: "windows",
    PurePosixPath: "pure-posix",
    PureWindowsPath: "pure-windows",
}
# A path of another operating system can only be a pure one here.
_PATH_CLASSES: Final[dict[str, type[PurePath]]] = {
    "posix": PurePosixPath if os.name == "nt" else Path,
    "windows": Path if os.name == "nt" else PureWindowsPath,
    "pure-posix": PurePosixPath,
    "pure-windows": PureWindowsPath,
}


def _zone_name(zone: Any) -> str | None:
    """The name given to a `timezone`, which `tzname` would make up if there were none."""
    _, *name = zone.__getinitargs__()
    return name[0] if name else None


def _write_moment(encoder: Encoder, value: datetime | time, depth: int) -> Tree:
    tree: dict[str, Tree] = {TAG: type(value).__name__, "v": None}
    zone = value.tzinfo
    in_text = zone is None or (
        type(zone) is timezone
        and _zone_name(zone) is None
        and not zone.utcoffset(None).microseconds
    )
    if not in_text:
        tree["zone"] = encoder.encode(zone, depth)
    tree["v"] = value.isoformat()  # Only now: this calls the zone, which may be refused.
    if value.fold:
        tree["fold"] = 1
    return tree


def _read_moment(decoder: Decoder, tree: Tree) -> datetime | time:
    value = (datetime if tree[TAG] == "datetime" else time).fromisoformat(tree["v"])
    if "zone" in tree:
        zone = decoder.decode(tree["zone"])
        if not isinstance(zone, StoredObject):  # A reader without the zone keeps its offset.
            value = value.replace(tzinfo=zone)
    return value.replace(fold=tree["fold"]) if "fold" in tree else value


def _span(value: timedelta) -> list[int]:
    return [value.days, value.seconds, value.microseconds]


def _read_span(decoder: Decoder, tree: Tree) -> timedelta:
    days, seconds, microseconds = expect(list, tree["v"])
    return timedelta(days, seconds, microseconds)


def _write_timezone(encoder: Encoder, value: timezone, depth: int) -> Tree:
    name = encoder.encode(_zone_name(value), depth)
    return {TAG: "timezone", "v": _span(value.utcoffset(None)), "name": name}


def _read_timezone(decoder: Decoder, tree: Tree) -> timezone:
    offset, name = _read_span(decoder, tree), decoder.decode(tree["name"])
    return timezone(offset) if name is None else timezone(offset, name)


def _write_zoneinfo(encoder: Encoder, value: ZoneInfo, depth: int) -> Tree:
    if value.key is None:
        raise Refusal(value, 'it was read from a file. Use a key, as in ZoneInfo("Asia/Tokyo").')
    return {TAG: "zoneinfo", "v": value.key}


def _read_zoneinfo(decoder: Decoder, tree: Tree) -> ZoneInfo:
    try:
        return ZoneInfo(expect(str, tree["v"]))
    except ZoneInfoNotFoundError:
        raise Misfit(f"this system has no time zone {tree['v']!r}. Install tzdata.") from None


def _write_decimal(encoder: Encoder, value: Decimal, depth: int) -> Tree:
    text = str(value).replace("e", "E")  # The thread's context chooses the case.
    return {TAG: "decimal", "v": encoder.encode(text, depth)}


def _write_path(encoder: Encoder, value: PurePath, depth: int) -> Tree:
    return {TAG: "path", "v": encoder.encode(str(value), depth), "kind": _PATH_KINDS[type(value)]}


WRITERS: Final[dict[type, Writer]] = {
    datetime: _write_moment,
    time: _write_moment,
    date: lambda encoder, value, depth: {TAG: "date", "v": value.isoformat()},
    timedelta: lambda encoder, value, depth: {TAG: "timedelta", "v": _span(value)},
    timezone: _write_timezone,
    ZoneInfo: _write_zoneinfo,
    Decimal: _write_decimal,
    Fraction: lambda encoder, value, depth: {
        TAG: "fraction",
        "v": [encoder.encode(part, depth) for part in value.as_integer_ratio()],
    },
    UUID: lambda encoder, value, depth: {TAG: "uuid", "v": str(value)},
    **dict.fromkeys(_PATH_KINDS, _write_path),
}

READERS: Final[dict[str, Reader]] = {
    "datetime": _read_moment,
    "time": _read_moment,
    "date": lambda decoder, tree: date.fromisoformat(tree["v"]),
    "timedelta": _read_span,
    "timezone": _read_timezone,
    "zoneinfo": _read_zoneinfo,
    "decimal": lambda decoder, tree: Decimal(expect(str, tree["v"])),
    "fraction": lambda decoder, tree: Fraction(
        *(expect(int, part) for part in decoder.items(tree["v"]))
    ),
    "uuid": lambda decoder, tree: UUID(expect(str, tree["v"])),
    "path": lambda decoder, tree: _PATH_CLASSES[tree["kind"]](decoder.decode(tree["v"])),
}

"""Whether a logged call and a new one are the same call."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Final

from eventpregel.core.calls.decision import AFTER, CREDENTIALS, HEADERS, TOOL_CALL, Call, Path
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.digest import digest
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.core.values.trees import Tree

Counters = Mapping[str, Sequence[str]]
"""See `Projection.counters`."""

Redigest = Callable[[EffectRecord], str]
"""The digest that a record's arguments would get today, if their classes have moved or grown."""

_TIME_OR_UUID: Final = re.compile(
    r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ][\d:.]+"
)


def differences(old: Mapping[str, str], new: Mapping[str, str], skip: Collection[str]) -> set[str]:
    """The names of the traits or hints that differ."""
    return {name for name in {*old, *new} if name not in skip and old.get(name) != new.get(name)}


def marks_of(call: Call | EffectRecord, counters: Counters) -> str:
    """All that tells a call from others with its name and arguments, as one text."""
    marks = {**(call.traits or {}), **call.hints}
    return "".join(sorted([marks[name] for name in marks.keys() - counters.keys() - {TOOL_CALL}]))


def likeness(call: Call | EffectRecord, counters: Counters) -> tuple[str, str, str]:
    """The same for calls that nothing tells apart."""
    return call.name, call.digest, marks_of(call, counters)


def logged_args(record: EffectRecord) -> Tree:
    """A record's arguments as they would be logged today: format 1 kept credentials."""
    is_format_1 = record.traits is None and type(record.args) is dict
    return hide_credentials(record.args)[0] if is_format_1 else record.args


def without_implied(call: Call) -> Tree:
    """The arguments that format 1 would have logged."""
    return {name: tree for name, tree in call.args.items() if name not in call.implied}


def digests_of(call: Call) -> list[str]:
    """Those under which a record of this call may be found."""
    return [call.digest, digest(without_implied(call))] if call.implied else [call.digest]


def has_same_args(call: Call, record: EffectRecord, redigest: Redigest) -> bool:
    if record.digest == call.digest:
        return True
    return redigest(record) == (digests_of(call)[-1] if record.traits is None else call.digest)


def has_other_credentials(call: Call, record: EffectRecord) -> bool:
    old, new = record.hints.get(CREDENTIALS), call.hints.get(CREDENTIALS)
    return old is not None and new is not None and old != new


def is_same(call: Call, record: EffectRecord, counters: Counters, *, edited: bool) -> bool:
    """Whether a record with the call's name and arguments is surely of this very call."""
    if record.traits is None:  # Format 1 knows no more, and a tool's key there was only its id.
        return call.key in (None, record.key)
    traits = differences(record.traits, call.traits, ())
    hints = differences(record.hints, call.hints, (CREDENTIALS, TOOL_CALL))
    if call.may_swap:
        hints.discard(AFTER)
    if call.key != record.key or traits.difference(counters) or hints & {AFTER, HEADERS}:
        return False
    # An edit may have changed whatever the call reads, so only its own counters may then differ.
    unexplained = any(call.name not in counters.get(name, ()) for name in traits | hints)
    return not (edited and (call.is_closure or unexplained))


def changed_settings(call: Call, record: EffectRecord, counters: Counters) -> list[str]:
    """The public variables and attributes among the hints that now have another value."""
    return [
        name
        for name in sorted(differences(record.hints, call.hints, counters))
        if name in record.hints and name in call.hints
        if "." in name and not name.rpartition(".")[2].startswith("_")
    ]


def varying(old: Tree, new: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree, Tree]]:
    """The innermost places at which two trees differ, each with its two values."""
    if type(old) is type(new) is dict and old.keys() == new.keys():
        for key in old:
            yield from varying(old[key], new[key], [*path, key])
    elif type(old) is type(new) is list and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from varying(*pair, [*path, index])
    elif digest(old) != digest(new):
        yield path, old, new


def differs_only_at(old: Tree, new: Tree, paths: Sequence[Path]) -> bool:
    return all(
        any(list(found[: len(path)]) == list(path) for path in paths)
        for found, _, _ in varying(old, new)
    )


def differs_only_by_chance(old: Tree, new: Tree) -> bool:
    """In times and UUIDs, which `now()` and `uuid4()` draw anew when a step is run again."""
    return all(
        _TIME_OR_UUID.sub("", str(was)) == _TIME_OR_UUID.sub("", str(now))
        for _, was, now in varying(old, new)
    )

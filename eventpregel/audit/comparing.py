"""How two states differ: one thread at two offsets, or two threads."""

from collections.abc import Iterator
from typing import Any, Literal

import attrs

from eventpregel.audit.text import Paint, Role, unpainted
from eventpregel.core.values.deltas import same
from eventpregel.core.values.plain import brief, plain
from eventpregel.core.values.trees import Tree
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import thread_name
from eventpregel.log.repository import project, shown
from eventpregel.replay.diffing import describe_changes
from eventpregel.replay.tolerance import Masks, Names, Tolerance

_WIDTH = 400


@attrs.frozen
class Change:
    """One key that differs. `old` and `new` are in their JSON form, and None if it is absent."""

    key: str
    kind: Literal["added", "removed", "changed"]
    old: Any
    new: Any
    details: list[str]


@attrs.frozen
class StateDiff:
    """The keys that differ between two states. True if there are any."""

    thread: str
    offset: int
    other_thread: str
    other_offset: int
    changes: list[Change]

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        return "\n".join(diff_lines(self, unpainted))


def diff(
    log: EventLog,
    thread: object,
    at: int | None = None,
    other_thread: object = None,
    other_at: int | None = None,
    *,
    ns: str = "",
    ignore: Names = None,
    mask: Masks = None,
) -> StateDiff:
    """Compare the state of `thread` at offset `at` with that of `other_thread` at `other_at`.

    The other thread defaults to the same one, and each offset to its thread's last event. Keys
    in `ignore` are left out at any depth, and so is text that a pattern in `mask` matches.
    """
    repository = repository_of(log)
    first = project(repository, thread_name(thread), at)
    other = first.thread if other_thread is None else thread_name(other_thread)
    second = project(repository, other, other_at)
    tolerance = Tolerance.of(ignore, mask)
    changes = list(_changes(*(tolerance.apply(shown(each, ns)) for each in (first, second))))
    return StateDiff(first.thread, first.offset, second.thread, second.offset, changes)


def _changes(old: dict[str, Tree], new: dict[str, Tree]) -> Iterator[Change]:
    for key in old | new:
        if key not in new:
            yield Change(key, "removed", plain(old[key]), None, [brief(old[key], _WIDTH)])
        elif key not in old:
            yield Change(key, "added", None, plain(new[key]), [brief(new[key], _WIDTH)])
        elif not same(old[key], new[key]):
            details = describe_changes(old[key], new[key]) or ["  only in order, or in a random id"]
            yield Change(key, "changed", plain(old[key]), plain(new[key]), details)


def diff_lines(found: StateDiff, paint: Paint) -> Iterator[str]:
    yield paint(f"--- {found.thread} at offset {found.offset}", "faint")
    yield paint(f"+++ {found.other_thread} at offset {found.other_offset}", "faint")
    for change in found.changes:
        if change.kind == "changed":
            yield paint(f"~ {change.key}", "strong")
            yield from (paint(f"  {line}", _role(line)) for line in change.details)
        else:
            line = f"{'+' if change.kind == 'added' else '-'} {change.key} = {change.details[0]}"
            yield paint(line, _role(line))
    if not found:
        yield "The two states are the same."


def _role(line: str) -> Role:
    sign = line.lstrip()[:1]
    return "good" if sign == "+" else "bad" if sign == "-" else "plain"

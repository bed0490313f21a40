"""Finds what two strings have in common, in near-linear time.

A few probes of the shorter string are sought in the longer, the longest match is kept, and each
side of it is searched in turn. `str.find` does the scanning. Lists are matched by spelling each
item as one character.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from typing import Final, NamedTuple

_PROBES: Final = 8
_PASSES: Final = 32
"""The search gives up after it has covered its input this many times."""
_CODE_POINTS: Final = 0x110000


class Gap(NamedTuple):
    """`old[old_start:old_end]` gave way to `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


class _Match(NamedTuple):
    size: int
    old_start: int
    new_start: int


def gaps(old: str, new: str, widths: Sequence[int]) -> Iterator[Gap]:
    """Where the strings differ, from left to right. Probes take each of `widths` in turn."""
    budget = _PASSES * (len(old) + len(new))
    pending = [Gap(0, len(old), 0, len(new))]
    while pending:
        gap = _trimmed(old, new, pending.pop())
        before, after = old[gap.old_start : gap.old_end], new[gap.new_start : gap.new_end]
        budget -= len(before) + len(after)
        if budget > 0 and (match := _longest_match(before, after, widths)):
            i, j = gap.old_start + match.old_start, gap.new_start + match.new_start
            pending.append(Gap(i + match.size, gap.old_end, j + match.size, gap.new_end))
            pending.append(Gap(gap.old_start, i, gap.new_start, j))
        elif before or after:
            yield gap


def spell(old: list[Hashable], new: list[Hashable]) -> tuple[str, str]:
    """Both lists as strings, with equal characters for equal keys.

    Past a million keys some unequal ones share a character, so callers check what matched.
    """
    codes = dict(zip(old + new, count()))
    if len(old) + len(new) > _CODE_POINTS:
        codes = {key: code % _CODE_POINTS for key, code in codes.items()}
    code_of = codes.__getitem__
    return "".join(map(chr, map(code_of, old))), "".join(map(chr, map(code_of, new)))


def _trimmed(old: str, new: str, gap: Gap) -> Gap:
    i, old_end, j, new_end = gap
    room = min(old_end - i, new_end - j)
    head = _run_after(old, i, new, j, room)
    tail = _run_before(old, old_end, new, new_end, room - head)
    return Gap(i + head, old_end - tail, j + head, new_end - tail)


def _longest_match(old: str, new: str, widths: Sequence[int]) -> _Match | None:
    if len(old) < len(new):
        match = _longest_match(new, old, widths)
        return match and _Match(match.size, match.new_start, match.old_start)
    for width in widths:
        if matches := list(_probe(old, new, width)):
            # Of equals, the most central halves the work that is left.
            return max(matches, key=lambda it: (it.size, -abs(2 * it.new_start - len(new))))
    return None


def _probe(long: str, short: str, width: int) -> Iterator[_Match]:
    last = len(short) - width
    if last < 0:
        return
    covered = 0
    for j in sorted({last * step // _PROBES for step in range(_PROBES + 1)}):
        if j < covered:
            continue
        # Text repeats itself, so try the nearest place on each side rather than the first.
        probe = short[j : j + width]
        for i in (long.find(probe, j), long.rfind(probe, 0, j + width - 1)):
            if i >= 0:
                back = _run_before(long, i, short, j, min(i, j))
                ahead = _run_after(long, i, short, j, min(len(long) - i, len(short) - j))
                covered = max(covered, j + ahead)
                yield _Match(back + ahead, i - back, j - back)


def _run_after(a: str, i: int, b: str, j: int, room: int) -> int:
    """How many characters, up to `room`, agree from `a[i]` and `b[j]` on."""
    run, stride = 0, room
    while stride := min(stride, room - run):
        if a[i + run] == b[j + run] and a.startswith(b[j + run : j + run + stride], i + run):
            run += stride
        else:
            stride //= 2
    return run


def _run_before(a: str, i: int, b: str, j: int, room: int) -> int:
    """How many characters, up to `room`, agree just before `a[i]` and `b[j]`."""
    run, stride = 0, room
    while stride := min(stride, room - run):
        end = j - run
        if a[i - run - 1] == b[end - 1] and a.endswith(b[end - stride : end], 0, i - run):
            run += stride
        else:
            stride //= 2
    return run

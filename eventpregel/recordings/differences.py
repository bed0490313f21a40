"""How two recordings differ in meaning: a line-by-line comparison of their transcripts."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from typing import Final

import attrs

from eventpregel.audit.text import Paint, Role, unpainted
from eventpregel.graph.calls import Recording
from eventpregel.recordings.transcripts import transcript
from eventpregel.replay.tolerance import Masks, Names, Tolerance

_CONTEXT: Final = 2
_ROLES: Final[dict[str, Role]] = {"+": "good", "-": "bad", " ": "plain"}


@attrs.frozen
class RecordingDiff:
    """True if two recordings differ in meaning.

    Each of the `changes` is a stretch of transcript, whose lines start with `-`, `+` or a space.
    """

    old: str
    new: str
    changes: list[list[str]]

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        return "\n".join(recording_diff_lines(self, unpainted))


def diff_recordings(
    old: Recording, new: Recording, *, ignore: Names = None, mask: Masks = None
) -> RecordingDiff:
    """Compare the transcripts of two exports, or of two logs that have one thread each."""
    tolerance = Tolerance.of(ignore, mask)  # once, as either may be an iterator
    before, after = (
        transcript(each, ignore=tolerance.keys, mask=tolerance.masks).split("\n")[:-1]
        for each in (old, new)
    )
    changes = []
    for group in _Matcher(before, after).get_grouped_opcodes(_CONTEXT):
        lines = _heading_above(before, group[0][1])
        for action, start, stop, new_start, new_stop in group:
            lines += (("  " if action == "equal" else "- ") + line for line in before[start:stop])
            if action != "equal":
                lines += (f"+ {line}" for line in after[new_start:new_stop])
        changes.append(lines)
    return RecordingDiff(str(old), str(new), changes)


class _Matcher(SequenceMatcher[str]):
    """A patience diff. `difflib` alone takes time in the square of the number of changes."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks, a, b = [Match(0, 0, 0)], 0, 0
        end = len(self._old), len(self._new)
        for next_a, next_b in *_anchors(self._old, self._new), end:
            between = SequenceMatcher(None, self._old[a:next_a], self._new[b:next_b])
            for i, j, size in between.get_matching_blocks()[:-1]:
                last = blocks[-1]
                if (last.a + last.size, last.b + last.size) == (a + i, b + j):
                    blocks[-1] = last._replace(size=last.size + size)
                else:
                    blocks.append(Match(a + i, b + j, size))
            a, b = next_a, next_b
        return [*blocks, Match(*end, 0)]


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Where the lines are that each side has once: as many of them as are in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: b for b, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    ends: list[tuple[int, int]] = []  # the best last pair for a sequence of each length
    previous = {}
    for pair in ((a, places[line]) for a, line in enumerate(old) if line in places):
        length = bisect(ends, pair[1], key=lambda end: end[1])
        previous[pair] = ends[length - 1 : length]
        ends[length : length + 1] = [pair]
    found = ends[-1:]
    for pair in found:  # It grows.
        found += previous[pair]
    return found[::-1]


def _heading_above(lines: list[str], start: int) -> list[str]:
    """Which value a stretch starts in the middle of, if any."""
    at = start
    while 0 < at < len(lines) and lines[at].startswith(" "):
        at -= 1
    return [] if at == start else [f"  {lines[at]}", "    …"][: start - at]


def recording_diff_lines(found: RecordingDiff, paint: Paint) -> Iterator[str]:
    yield paint(f"--- {found.old}", "faint")
    yield paint(f"+++ {found.new}", "faint")
    for number, lines in enumerate(found.changes):
        if number:
            yield ""
        yield from (paint(line, _ROLES[line[0]]) for line in lines)
    if not found:
        yield "The two recordings mean the same."

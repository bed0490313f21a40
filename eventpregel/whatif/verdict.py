"""Comparing a branch with its recording, at the end of each turn."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from eventpregel.audit.summaries import names
from eventpregel.core.commands import MISSING
from eventpregel.core.values.list_cache import starts_with
from eventpregel.core.values.plain import brief, plain
from eventpregel.core.values.trees import Tree
from eventpregel.whatif.messages import is_alike, meaning
from eventpregel.whatif.report import Difference, Flip
from eventpregel.whatif.script import Turn
from eventpregel.whatif.trace import Standing, Trace, Written, own_key

_WIDEST: Final = 40
"""A longer value is not spelled out in a summary."""


class Verdict:
    """For each key, how it differed at the last turn that ended with a difference in it.

    With no `keys` all count, and so do a turn's ending, questions and calls.
    """

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys
        self._values: dict[str, tuple[Tree, Tree]] = {}
        self._others: dict[str, Difference] = {}
        self._alike: dict[str, tuple[list[Tree], list[Tree]]] = {}  # the last such pair of lists

    def compare(self, turn: Turn, now: Standing, called: Collection[str]) -> None:
        """`called` names the branch's new or changed calls that could change the world."""
        self._values |= self._differing(turn.ending.values, now.values)
        if not self._keys:
            self._others |= {each.key: each for each in _other_changes(turn, now, called)}

    def compare_so_far(self, turn: Turn, now: Standing, recording: Trace, branch: Trace) -> None:
        """For a branch that was cut off. What it has not come to write is no change."""
        for key, pair in self._differing(turn.ending.values, now.values):
            if _first_unmatched([*branch.writes(key)], [*recording.writes(key)]):
                self._values[key] = pair

    def changes(self) -> list[Difference]:
        return [
            Difference(key, _plain(old), _plain(new), _summary(old, new))
            for key, (old, new) in self._values.items()
        ] + list(self._others.values())

    def _differing(
        self, old: Mapping[str, Tree], new: Mapping[str, Tree]
    ) -> Iterator[tuple[str, tuple[Tree, Tree]]]:
        for key in {**old, **new}:
            is_in_both = key == own_key(key) or (key in old and key in new)  # A subgraph may end.
            if is_in_both and (not self._keys or own_key(key) in self._keys):
                pair = old.get(key, MISSING), new.get(key, MISSING)
                if not self._is_alike(key, *pair):
                    yield key, pair

    def _is_alike(self, key: str, old: Tree, new: Tree) -> bool:
        """Of a conversation, only the messages that are new in this turn are compared."""
        if type(old) is not list or type(new) is not list:
            return is_alike(old, new)
        if len(old) != len(new):
            return False
        was, now = self._alike.get(key, ([], []))
        has_grown = starts_with(old, was) and starts_with(new, now)
        same = len(was) if has_grown else 0
        while same < len(old) and is_alike(old[same], new[same]):
            same += 1
        self._alike[key] = old[:same], new[:same]
        return same >= len(old)


def _plain(tree: Tree) -> Any:
    return None if tree is MISSING else plain(tree)


def _summary(old: Tree, new: Tree) -> str:
    was, now = ("(none)" if tree is MISSING else brief(tree, _WIDEST) for tree in (old, new))
    if was.endswith("…") or now.endswith("…"):
        return "added" if old is MISSING else "removed" if new is MISSING else "differs"
    if type(old) in (str, type(MISSING)) and type(new) in (str, type(MISSING)):
        was, now = (text[1:-1] or text if text[0] == '"' else text for text in (was, now))
    return f"{was} → {now}"


def _other_changes(turn: Turn, now: Standing, called: Collection[str]) -> Iterator[Difference]:
    was = turn.ending
    if not turn.is_cut_short:
        yield from _ending_change(was, now)
    # How far the tasks beside a failed or cancelled one got is a matter of chance.
    is_whole = not (turn.is_cut_short or was.failure)
    fewer, more = was.answers - now.answers if is_whole else (), now.answers - was.answers
    said = [f"{node} asks less" for node in sorted(fewer)]
    if said := said + [f"{node} asks more" for node in sorted(more)]:
        yield Difference("(questions)", dict(was.answers), dict(now.answers), ", ".join(said))
    dropped = was.calls - now.calls if is_whole else ()
    said = [f"no longer {name}()" for name in sorted(dropped) if name not in called]
    if said := said + [f"new or changed {name}()" for name in sorted(called)]:
        yield Difference("(calls)", dict(was.calls), dict(now.calls), ", ".join(said))


def _ending_change(was: Standing, now: Standing) -> Iterator[Difference]:
    old, new = _ending(was), _ending(now)
    if old == new and sorted(map(meaning, was.sends)) != sorted(map(meaning, now.sends)):
        new += ", with other Sends"
    if old != new:
        yield Difference("(ending)", old, new, f"{old} → {new}")


def _ending(standing: Standing) -> str:
    if standing.failure is not None:
        return "failed"
    if standing.questions:
        return f"waiting at {names(sorted(asked.node for asked, _ in standing.questions))}"
    return f"waiting before {names(sorted(standing.due))}" if standing.due else "done"


def first_flip(keys: Iterable[str], recording: Trace, branch: Trace, otherwise: Flip) -> Flip:
    """The first write to one of these keys, on each side, that the other side does not make."""
    old: list[Written] = []
    new: list[Written] = []
    for key in keys:
        was, now = list(recording.writes(key)), list(branch.writes(key))
        old += _first_unmatched(was, now)
        new += _first_unmatched(now, was)
    # An ancestor's events come before those of the thread itself.
    first = min(old, key=lambda each: (each.thread != otherwise.thread, each.offset), default=None)
    other = min(new, key=lambda each: each.offset, default=None)
    return Flip(
        *((first.thread, first.offset) if first else (otherwise.thread, otherwise.offset)),
        other.offset if other else otherwise.branch_offset,
        (first or other or otherwise).node,
    )


def _first_unmatched(writes: Sequence[Written], others: Sequence[Written]) -> list[Written]:
    left = Counter(meaning(each.tree) for each in others)
    for write in writes:
        if not left[value := meaning(write.tree)]:
            return [write]
        left[value] -= 1
    return []

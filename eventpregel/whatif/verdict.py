"""Comparing a branch with its recording, at the end of each turn."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final

from eventpregel.audit.summaries import names
from eventpregel.core.commands import MISSING
from eventpregel.core.values.trees import Tree
from eventpregel.log.plain import brief, plain
from eventpregel.whatif.messages import is_alike, meaning
from eventpregel.whatif.report import Difference, Flip
from eventpregel.whatif.script import Turn
from eventpregel.whatif.trace import Standing, Trace, Written, own_key

_WIDEST: Final = 40
"""A longer value is not spelled out in a summary."""


def _state_changes(
    old: Mapping[str, Tree], new: Mapping[str, Tree], keys: Collection[str]
) -> Iterator[Difference]:
    for key in {**old, **new}:
        is_in_both = key == own_key(key) or (key in old and key in new)  # A subgraph may be over.
        if not is_in_both or (keys and own_key(key) not in keys):
            continue
        was, now = old.get(key, MISSING), new.get(key, MISSING)
        if not is_alike(was, now):
            values = (None if tree is MISSING else plain(tree) for tree in (was, now))
            yield Difference(key, next(values), next(values), _summary(was, now))


def _summary(old: Tree, new: Tree) -> str:
    was, now = ("(none)" if tree is MISSING else brief(tree, _WIDEST) for tree in (old, new))
    if was.endswith("…") or now.endswith("…"):
        return "added" if old is MISSING else "removed" if new is MISSING else "differs"
    if type(old) in (str, type(MISSING)) and type(new) in (str, type(MISSING)):
        was, now = (text[1:-1] or text if text[0] == '"' else text for text in (was, now))
    return f"{was} → {now}"


def changes(
    turn: Turn, now: Standing, keys: Collection[str], called: Collection[str]
) -> Iterator[Difference]:
    """How the branch differs in `keys`. With none, also in its ending, questions and calls.

    `called` names its calls that could change the world, and that the recording does not hold.
    """
    was = turn.ending
    yield from _state_changes(was.values, now.values, keys)
    if keys:
        return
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


def changes_so_far(
    turn: Turn, now: Standing, keys: Collection[str], recording: Trace, branch: Trace
) -> Iterator[Difference]:
    """Those of a branch that was cut off. What it has not come to write is no change."""
    for change in _state_changes(turn.ending.values, now.values, keys):
        if _first_unmatched([*branch.writes(change.key)], [*recording.writes(change.key)]):
            yield change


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

"""Comparing a branch with its recording, at the end of each turn."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final

from eventpregel.audit.summaries import names
from eventpregel.core.commands import MISSING
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import canonical
from eventpregel.core.values.trees import Tree
from eventpregel.log.plain import brief, plain
from eventpregel.whatif.messages import renamed
from eventpregel.whatif.report import Difference, Flip
from eventpregel.whatif.script import Turn
from eventpregel.whatif.trace import Standing, Trace, Written, own_key

_WIDEST: Final = 40
"""A longer value is not spelled out in a summary."""


def _meaning(tree: Tree) -> bytes:
    return b"" if tree is MISSING else canonical(renamed(tree, None))


def _state_changes(
    old: Mapping[str, Tree], new: Mapping[str, Tree], keys: Collection[str]
) -> Iterator[Difference]:
    for key in {**old, **new}:
        is_in_both = key == own_key(key) or (key in old and key in new)  # A subgraph may be over.
        if not is_in_both or (keys and own_key(key) not in keys):
            continue
        was, now = old.get(key, MISSING), new.get(key, MISSING)
        is_alike = was is now or (MISSING not in (was, now) and same(was, now))
        if not is_alike and _meaning(was) != _meaning(now):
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
    turn: Turn, now: Standing, keys: Collection[str], faked: Sequence[str]
) -> Iterator[Difference]:
    """How the branch differs in `keys`. With none, also in how it ended, and in what it called."""
    was = turn.ending
    yield from _state_changes(was.values, now.values, keys)
    if keys or turn.is_cut_short:
        return
    if (old := _ending(was)) != (new := _ending(now)):
        yield Difference("(ending)", old, new, f"{old} → {new}")
    # How far the tasks beside a failed one got is a matter of chance.
    dropped = Counter() if was.failure else was.calls - now.calls
    if dropped or faked:
        said = [f"no longer {name}()" for name in sorted(dropped) if name not in faked]
        said += [f"new or changed {name}()" for name in sorted(set(faked))]
        yield Difference("(calls)", dict(was.calls), dict(now.calls), ", ".join(said))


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
    left = Counter(_meaning(each.tree) for each in others)
    for write in writes:
        if not left[meaning := _meaning(write.tree)]:
            return [write]
        left[meaning] -= 1
    return []

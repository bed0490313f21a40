"""Which logged calls might a new one be about to repeat?

A record that is still unclaimed when a new call of its name arrives is that call's *rival*: the
node may have made the same payment before, and merely describe it differently now. A call that may
be made at most once is also looked for in the histories that the thread has left.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise, product

from eventpregel.core.calls.decision import AFTER, Call, Evidence, Relation, Rival
from eventpregel.core.calls.guesses import is_unsafe_guess
from eventpregel.core.calls.identity import (
    differs_only_at,
    differs_only_by_chance,
    has_other_credentials,
    has_same_args,
    is_same,
    logged_args,
    marks_of,
)
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.calls.scopes import is_inside, outwards
from eventpregel.core.calls.unclaimed import records_of
from eventpregel.core.projection import EffectRecord


def evidence(calls: CallMatcher, call: Call) -> Evidence:
    """What the task, and the runs before it, hold about a call that has been claimed."""
    record = calls.task.effects.get(call.id)
    if record is not None or call.kind == "read_only":
        return Evidence(record, call.id in calls.spoiled)
    if (tried := calls.failed_try(call)) is not None:
        return Evidence(failed_try=tried)
    left = left_behind(calls, call, calls.projection.left)
    for *_, rival in _rivals(calls, call):
        if not _is_replaced(calls, rival.record):
            return Evidence(rival=rival, left=left)
    return Evidence(left=left)


def doubt(calls: CallMatcher, call: Call) -> None:
    """Note that the call has paused the attempt over its rivals."""
    for owner, scope, other, _ in _rivals(calls, call):
        owner.doubts.add(other, scope)


def stands_for(calls: CallMatcher, call: Call, earlier: EffectRecord) -> bool:
    """Whether a confirmed call takes the place of `earlier`, which then raises no more doubt.

    It does if only chance sets them apart. Any other may be an extra call, ahead of the repeat.
    """
    is_other_receiver = not _has_same_receiver(calls, call, earlier)
    was = {"args": logged_args(earlier), "receiver": False}
    now = {"args": call.args, "receiver": is_other_receiver}
    is_by_chance = _is_like(calls, call, earlier) and not is_other_receiver
    return is_by_chance or differs_only_at(was, now, call.varies)


def _is_replaced(calls: CallMatcher, record: EffectRecord) -> bool:
    """Whether a person has already confirmed another call in this one's place."""
    root = calls.outermost
    others = [*root.projection.once, *root.task.effects.values()]
    others += (each for child in root.task.children.values() for each in child.changes.values())
    return any(other.replaces == record.idempotency_key for other in others)


# Rivals


def _rivals(calls: CallMatcher, call: Call) -> Iterator[tuple[CallMatcher, str, str, Rival]]:
    """Those that give the most cause for doubt come first.

    A rival is a record of the call's own task, or lies in a subgraph call that this task or one of
    its callers has not claimed. So each comes with its task's matcher, the scope in which the call
    lies there, and the id to be claimed there.
    """
    owners = [each for each in _callers(calls, call.scope) if call.name in each[0].unclaimed.names]
    for relation, (owner, scope) in product(_relations(call) if owners else (), owners):
        if relation == "lookalike":
            found = owner.unclaimed.with_args(call)
        else:
            found = iter(owner.unclaimed.named(call.name, before_edit=relation == "edited"))
        for other in found:
            if other in owner.task.children:
                is_open = not owner.doubts.is_accounted_for(other, scope)
            else:
                is_open = owner is calls and _is_open(calls, call, other, relation)
            for record in records_of(owner.task, other) if is_open else ():
                is_related = record.name == call.name and _is_related(calls, call, record, relation)
                is_kept = owner.guesses.is_kept_for_its_job(other)
                if is_related and (
                    is_kept or _may_have_acted(call, record, other in owner.spoiled)
                ):
                    yield owner, scope, other, Rival(record, relation)


def _callers(calls: CallMatcher, scope: str) -> Iterator[tuple[CallMatcher, str]]:
    """This matcher and those around it, each with the scope there that `scope` lies in."""
    yield calls, scope
    if calls.outer is not None:
        yield from _callers(calls.outer, calls.called_in)


def _relations(call: Call) -> tuple[Relation, ...]:
    """The kinds of rival that a call can have: rows 7, 9 and 8 of the table."""
    if call.kind == "at_most_once":
        return "lookalike", "drifted", "edited"
    return ("lookalike", "drifted") if call.key is None else ("lookalike",)


def _is_related(calls: CallMatcher, call: Call, record: EffectRecord, relation: Relation) -> bool:
    if relation != "lookalike":
        return (record.edits != calls.projection.edits) == (relation == "edited")
    if call.key is not None and call.kind == "ordinary":
        # Its key says that it is another call, unless a class has changed, and the key with it.
        is_suspect = record.digest != call.digest
    else:
        is_suspect = (record.hints.get(AFTER), record.key) == (call.hints.get(AFTER), call.key)
    return is_suspect and has_same_args(call, record, calls.redigest)


def _may_have_acted(call: Call, record: EffectRecord, is_spoiled: bool) -> bool:
    """An ordinary call may be made again once it has failed, or a retry has dropped it."""
    is_void = record.failed or record.status == "forgotten" or is_spoiled
    is_in_doubt = call.kind == "at_most_once" or not is_void or is_unsafe_guess(call, record)
    return record.status != "suspended" and is_in_doubt


def _is_open(calls: CallMatcher, call: Call, other: str, relation: Relation) -> bool:
    """Whether an effect of the call's own task could be one that the call stands in place of."""
    # An at-most-once call with the very arguments is a rival in any scope.
    is_wary = relation == "lookalike" and call.kind == "at_most_once"
    if not (is_wary or _is_near(calls, call, other)):
        return False
    if not calls.doubts.is_accounted_for(other, call.scope):
        return True
    return relation == "lookalike" and _may_be_own(calls, call, other)


def _is_near(calls: CallMatcher, call: Call, other: str) -> bool:
    """A call that has been claimed accounts for the records inside it, except to its own code."""
    scopes = list(outwards(calls.task, calls.task.effects[other].scope))
    claimed = (inner for inner, outer in pairwise(scopes) if calls.is_claimed(outer, inner))
    return is_inside(calls.task, call.scope, [next(claimed, scopes[-1])])


def _may_be_own(calls: CallMatcher, call: Call, other: str) -> bool:
    """The call that accounted for a record may be this one, with hints that have changed."""
    record = calls.task.effects[other]
    if other in calls.guesses.ruled_out or has_other_credentials(call, record):
        return False
    is_alike = is_same(call, record, calls.projection.counters, edited=False)
    return is_alike and record.scope == call.scope


# Histories that were left


def left_behind(
    calls: CallMatcher, call: Call, left: Collection[EffectRecord]
) -> EffectRecord | None:
    """An at-most-once call's record among those `left`, unless a person was asked about it."""
    if call.kind != "at_most_once":
        return None
    alike = [record for record in left if _is_like(calls, call, record)]
    alike.sort(key=lambda record: not _has_same_receiver(calls, call, record))
    return next((record for record in alike if not _is_replaced(calls, record)), None)


def _is_like(calls: CallMatcher, call: Call, record: EffectRecord) -> bool:
    if record.name != call.name:
        return False
    if call.key is not None:
        return record.key is not None and differs_only_by_chance(record.key, call.key)
    is_equal = has_same_args(call, record, calls.redigest)
    return is_equal or differs_only_by_chance(logged_args(record), call.args)


def _has_same_receiver(calls: CallMatcher, call: Call, record: EffectRecord) -> bool:
    counters = calls.projection.counters
    return record.traits is None or marks_of(record, counters) == marks_of(call, counters)

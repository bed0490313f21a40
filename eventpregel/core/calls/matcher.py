"""Which logged call is this one?

A task may run many times, and its record holds the calls of all its attempts so far. Each attempt
*claims* those records as its code comes to them again, one call for each. A record that is still
unclaimed when a new call of its name arrives is that call's *rival*: the node may have made the
same payment before, and merely describe it differently now.

Nothing here does I/O or runs user code. The caller holds the thread's lock.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count
from typing import Final, Self

from eventpregel.core.calls.decision import (
    AFTER,
    CREDENTIALS,
    HANDLER,
    TOOL_CALL,
    Call,
    Evidence,
    Rival,
)
from eventpregel.core.ids import short_id
from eventpregel.core.projection import EffectRecord, Projection, Task
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree

SUBGRAPHS: Final = ""
"""The name under which subgraph calls are claimed. No effect has it."""

_Index = str | tuple[str, str, str]

Redigest = Callable[[EffectRecord], str]
"""The digest that a record's arguments would get today, if their classes have moved or grown."""


def differences(old: Mapping[str, str], new: Mapping[str, str], skip: Collection[str]) -> set[str]:
    names = (name for name in {*old, *new} if name not in skip)
    return {name for name in names if old.get(name) != new.get(name)}


def args_as_logged(call: Call, record: EffectRecord) -> Tree:
    """The call's arguments, less any that the record's format did not hold."""
    if record.traits is None and call.implied:
        return {name: tree for name, tree in call.args.items() if name not in call.implied}
    return call.args


def has_same_args(call: Call, record: EffectRecord, redigest: Redigest) -> bool:
    if record.digest == call.digest:
        return True
    args = args_as_logged(call, record)
    return redigest(record) == (call.digest if args is call.args else digest(args))


def is_same(call: Call, record: EffectRecord, counters: Collection[str], *, edited: bool) -> bool:
    """Whether a record with the call's name and arguments is surely of this very call."""
    if record.traits is None:  # Format 1 knows no more, and a tool's key there was only its id.
        return call.key in (None, record.key)
    if call.key != record.key or differences(record.traits, call.traits, counters):
        return False
    unseen = differences(record.hints, call.hints, (*counters, CREDENTIALS, TOOL_CALL))
    if AFTER in unseen and not call.may_swap:
        return False
    return not (edited and (call.is_closure or unseen - {AFTER}))


def enclosing(task: Task, scope: str) -> str | None:
    """The scope around this one. One with a slash is a task of a subgraph that keeps no log."""
    if "/" in scope:
        return scope.partition("/")[0]
    return task.effects[scope].scope if scope in task.effects else None


def is_inside(task: Task, scope: str | None, scopes: Collection[str]) -> bool:
    while scope is not None and scope not in scopes:
        scope = enclosing(task, scope)
    return scope is not None


def keyed_id(scope: str, name: str, key: str | None) -> str:
    """A key means the same to a node and to its error handler."""
    return short_id(f"{'' if scope == HANDLER else scope}/{name}#{key}")


def _may_have_acted(record: EffectRecord, call: Call) -> bool:
    """An ordinary call may be made again once it has failed, or a retry has dropped it."""
    is_void = record.failed or record.status == "forgotten"
    return record.status != "suspended" and (call.kind == "at_most_once" or not is_void)


class CallMatcher:
    """The claims of one attempt. `outer` is the matcher of the task that called its subgraph."""

    def __init__(
        self, projection: Projection, task: Task, redigest: Redigest, outer: Self | None = None
    ) -> None:
        self.projection, self.task, self.outer, self._redigest = projection, task, outer, redigest
        self.served: set[str] = set()
        self.spoiled: set[str] = set()  # by a retry inside this attempt
        self._claimed: dict[str, set[str]] = {}  # by scope
        # The unclaimed records, oldest first: by name, and by scope, name and digest.
        self._free: dict[_Index, dict[str, None]] = {}
        self._occurrences: dict[str, int] = {}
        self._failed: dict[tuple[str, str, str], list[str]] = {}  # and not yet tried again
        self._doubted: set[str] = set()  # the rivals over which this attempt has paused
        self._guessed: dict[tuple[str, str, str], list[str]] = {}  # claimed despite their hints
        self._misclaimed: set[str] = set()
        # What an attempt that ran just before has learnt about records (see `follow`):
        self._spoken_for: set[str] = set()  # their own calls will come, so they are no rivals
        self._reserved: set[str] = set()  # a call that has their very hints will come
        self._set_free([*task.effects, *task.children])

    # Claims

    def _keys(self, call: str) -> tuple[_Index, ...]:
        if (record := self.task.effects.get(call)) is None:
            return (SUBGRAPHS,) if call in self.task.children else ()
        return record.name, (record.scope, record.name, record.digest)

    def _set_free(self, calls: Collection[str]) -> None:
        keys = {key for call in calls for key in self._keys(call)}
        free = {*calls, *(call for key in keys for call in self._free.pop(key, ()))}
        for call in filter(free.__contains__, (*self.task.effects, *self.task.children)):
            for key in keys.intersection(self._keys(call)):
                self._free.setdefault(key, {})[call] = None
        self._occurrences.clear()

    def unclaimed(self, name: str) -> Collection[str]:
        return self._free.get(name, ())

    def is_claimed(self, scope: str, call: str) -> bool:
        return call in self._claimed.get(scope, ())

    def is_current(self, call: str, scope: str) -> bool:
        """Whether this attempt came to the call, or to a served one that had made it."""
        return self.is_claimed(scope, call) or is_inside(self.task, scope, self.served)

    def take(self, scope: str, call: str) -> None:
        self._claimed.setdefault(scope, set()).add(call)
        for key in self._keys(call):
            self._free.get(key, {}).pop(call, None)

    def release(self, scope: str, call: str) -> None:
        """Let the next equal call claim this one."""
        self._claimed.get(scope, set()).discard(call)
        self._set_free([call])

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""
        if claimed := self._claimed.pop(scope, None):
            self._set_free(claimed)
            self._failed = {what: ids for what, ids in self._failed.items() if what[0] != scope}

    def claim(self, call: Call) -> str:
        """The id of the record that the call repeats, or else a new one."""
        if call.key is not None:
            found = self._keyed(call)
        else:
            found = self._best(call) or self._new_id(call)
        self.take(call.scope, found)
        return found

    def _keyed(self, call: Call) -> str:
        """A key stands for one call, until that call fails and the node itself tries again."""
        found, effects = keyed_id(call.scope, call.name, call.key), self.task.effects
        while found in effects:
            following = effects.get(short_id(found))
            has_failed = effects[found].status == "raised" and found not in self.spoiled
            by_node = following and (following.scope != HANDLER or following.starts > 1)
            if not (
                (has_failed and self.is_claimed(call.scope, found))
                or (call.scope == HANDLER and by_node)
            ):
                break
            found = short_id(found)
        return found

    def _equals(self, call: Call) -> Iterator[str]:
        """The unclaimed records of the call's scope with its name and arguments."""
        yield from self._free.get((call.scope, call.name, call.digest), ())
        for other in self.unclaimed(call.name):
            record = self.task.effects[other]
            is_other = record.scope == call.scope and record.digest != call.digest
            if is_other and has_same_args(call, record, self._redigest):
                yield other

    def _distance(self, call: Call, other: str) -> int:
        return len(
            differences(self.task.effects[other].hints, call.hints, self.projection.counters)
        )

    def _best(self, call: Call) -> str | None:
        """The oldest record of this very call, among those whose hints are closest."""
        distances: dict[str, int] = {}
        for other in self._equals(call):
            record = self.task.effects[other]
            edited = record.edits != self.projection.edits
            if is_same(call, record, self.projection.counters, edited=edited):
                if not (distance := self._distance(call, other)):
                    return other
                if other not in self._reserved:
                    distances[other] = distance
        guessed = self._guessed.setdefault((call.scope, call.name, call.digest), [])
        if not distances:
            self._misclaimed.update(other for other in guessed if not self._distance(call, other))
            return None
        guessed.append(min(distances, key=distances.__getitem__))
        return guessed[-1]

    def _new_id(self, call: Call) -> str:
        """It comes from all that identifies the call, so that no race decides whose it is."""
        skip, marks = (*self.projection.counters, TOOL_CALL), {**call.traits, **call.hints}
        marked = "".join(sorted(mark for name, mark in marks.items() if name not in skip))
        stem = f"{call.scope}/{call.name}{marked}/{call.digest}"
        for occurrence in count(self._occurrences.get(stem, 0)):
            found = short_id(f"{stem}/{occurrence}")
            if found not in self.task.effects and not self.is_claimed(call.scope, found):
                break
        self._occurrences[stem] = occurrence + 1
        return found

    # Evidence

    def evidence(self, call: Call) -> Evidence:
        """What the task, and the runs before it, hold about a call that has been claimed."""
        record = self.task.effects.get(call.id)
        if record is not None or call.kind == "read_only":
            return Evidence(record, call.id in self.spoiled)
        for other in self._failed.get((call.scope, call.name, call.key or call.digest), ()):
            tried = self.task.effects[other]
            marks = {**call.traits, **call.hints}, {**(tried.traits or {}), **tried.hints}
            if not differences(*marks, (*self.projection.counters, AFTER)):
                return Evidence(failed_try=tried)
        return Evidence(rival=self._rival(call), left=self.among(call, self.projection.left))

    def note_outcome(self, call: str) -> None:
        """The attempt has got this far with a call. A failure is open until the next try."""
        effects = self.task.effects
        record = effects[call]
        what = record.scope, record.name, record.key or record.digest
        key, earlier = record.idempotency_key, self._failed.pop(what, ())
        failed = [other for other in earlier if effects[other].idempotency_key != key]
        if record.status == "raised":
            failed.append(call)
        if failed:
            self._failed[what] = failed

    def has_passed_on_key(self, failed: EffectRecord) -> bool:
        """Whether a later call, taken for its next try, has got through under its key."""
        return any(
            other.idempotency_key == failed.idempotency_key and other.status == "returned"
            for other in self.task.effects.values()
            if other is not failed
        )

    def among(self, call: Call, left: Collection[EffectRecord]) -> EffectRecord | None:
        """The same call in a history that was left, unless a person has been asked about it."""
        for record in left if call.kind == "at_most_once" else ():
            if record.name == call.name and not self._is_replaced(record):
                is_equal = call.key is None and has_same_args(call, record, self._redigest)
                if is_equal or (call.key is not None and call.key == record.key):
                    return record
        return None

    def _is_replaced(self, record: EffectRecord) -> bool:
        root = self
        while root.outer is not None:
            root = root.outer
        others = [*self.projection.once, *root.task.effects.values()]
        others += (each for child in root.task.children.values() for each in child.changes.values())
        return any(other.replaces == record.idempotency_key for other in others)

    def _rival(self, call: Call) -> Rival | None:
        """The rival that gives the most cause for doubt."""
        found: dict[str, EffectRecord] = {}
        for _, _, record in self._rivals(call):
            if call.key is not None and call.kind == "ordinary":
                # The key says that it is another call, unless its class has changed its digest.
                if record.digest != call.digest and has_same_args(call, record, self._redigest):
                    return None if self._is_replaced(record) else Rival(record, "lookalike")
                continue
            relation = "drifted" if record.edits == self.projection.edits else "edited"
            is_alike = record.hints.get(AFTER) == call.hints.get(AFTER) and call.key == record.key
            if is_alike and has_same_args(call, record, self._redigest):
                relation = "lookalike"
            is_cause = relation != "edited" or call.kind == "at_most_once"
            if is_cause and relation not in found and not self._is_replaced(record):
                found[relation] = record
        return next((Rival(found[each], each) for each in _BY_DOUBT if each in found), None)

    def _rivals(self, call: Call) -> Iterator[tuple[Self, str, EffectRecord]]:
        """Each with the matcher that would claim it, and the id under which."""
        for other in self.unclaimed(call.name):
            record = self.task.effects[other]
            as_now = record._replace(status="forgotten") if other in self.spoiled else record
            if _may_have_acted(as_now, call) and self._is_near(other, call):
                yield self, other, record
        matcher: Self | None = self
        while matcher is not None:  # A subgraph call that is not claimed has left its calls behind.
            for other in matcher.unclaimed(SUBGRAPHS):
                if matcher._is_open(other):
                    changes = matcher.task.children[other].changes.values()
                    rivals = (
                        r for r in changes if r.name == call.name and _may_have_acted(r, call)
                    )
                    yield from ((matcher, other, record) for record in rivals)
            matcher = matcher.outer

    def _is_open(self, call: str) -> bool:
        """Whether nothing in this attempt accounts for a record yet."""
        record = self.task.effects.get(call) or self.task.children[call]
        return call not in self._spoken_for and not self.is_current(call, record.scope)

    def _is_near(self, other: str, call: Call) -> bool:
        """A call that has been claimed accounts for the records inside it, except to itself."""
        scope = self.task.effects[other].scope
        while (outer := enclosing(self.task, scope)) is not None:
            if self.is_claimed(outer, scope):
                break
            scope = outer
        is_near = call.kind == "at_most_once" or is_inside(self.task, call.scope, [scope])
        return is_near and self._is_open(other)

    # No false alarms: concurrent calls may come in another order than before.

    def doubt(self, call: Call) -> None:
        """The call has paused the attempt over its rivals."""
        for matcher, other, _ in self._rivals(call):
            matcher._doubted.add(other)

    def _dispelled(self) -> set[str]:
        return {other for other in self._doubted if not self._is_open(other)}

    @property
    def awaits_claims(self) -> bool:
        return len(self._dispelled()) < len(self._doubted)

    @property
    def has_misclaimed(self) -> bool:
        """Whether a call was served a record whose own call then came too."""
        return bool(self._misclaimed)

    @property
    def knows_better(self) -> bool:
        """Whether another attempt, following this one, would decide differently."""
        return self.has_misclaimed or bool(self._dispelled())

    def follow(self, earlier: Self) -> None:
        claimed = set().union(*earlier._claimed.values())
        self._spoken_for = earlier._spoken_for | earlier._dispelled() | claimed
        self._reserved = earlier._reserved | earlier._misclaimed


_BY_DOUBT: Final = ("lookalike", "drifted", "edited")

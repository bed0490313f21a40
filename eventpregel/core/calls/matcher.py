"""Which logged call is this one?

A task may run many times, and its record holds the calls of all its attempts so far. Each attempt
*claims* those records as its code comes to them again, one call for each. A record that is still
unclaimed when a new call of its name arrives is that call's *rival*: the node may have made the
same payment before, and merely describe it differently now.

Nothing here does I/O or runs user code. The caller holds the thread's lock.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain, count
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
from eventpregel.core.calls.identity import (
    Redigest,
    differences,
    differs_only_at,
    differs_only_by_chance,
    digests_of,
    has_other_credentials,
    has_same_args,
    is_same,
    logged_args,
)
from eventpregel.core.ids import short_id
from eventpregel.core.projection import EffectRecord, Projection, Task

_SUBGRAPHS: Final = "subgraphs"
_OTHER_CREDENTIALS: Final = 1000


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


def _may_be_anothers(record: EffectRecord, call: Call) -> bool:
    """An unsettled call under other credentials: perhaps since rotated, perhaps another tenant's.

    A result that was served on a wrong guess can be taken back. A call that was made cannot.
    """
    is_open = call.is_racing and call.kind != "read_only" and not record.settled
    is_alike = (record.digest, record.scope) == (call.digest, call.scope)
    return is_open and is_alike and has_other_credentials(call, record)


def _may_have_acted(record: EffectRecord, call: Call, is_spoiled: bool) -> bool:
    """An ordinary call may be made again once it has failed, or a retry has dropped it."""
    is_void = record.failed or record.status == "forgotten" or is_spoiled
    is_in_doubt = call.kind == "at_most_once" or not is_void or _may_be_anothers(record, call)
    return record.status != "suspended" and is_in_doubt


class CallMatcher:
    """The claims of one attempt.

    `outer` is the matcher of the task that called its subgraph, and `called_in` the scope there.
    """

    def __init__(
        self,
        projection: Projection,
        task: Task,
        redigest: Redigest,
        outer: Self | None = None,
        called_in: str = "",
    ) -> None:
        self.projection, self.task, self._redigest = projection, task, redigest
        self.outer, self._called_in = outer, called_in
        self.served: set[str] = set()
        self.spoiled: set[str] = set()  # by a retry inside this attempt
        self._claimed: dict[str, set[str]] = {}  # by scope
        self._free: dict[Hashable, dict[str, None]] = {}  # unclaimed, oldest first; see `_keys`
        self._keys_of: dict[str, set[Hashable]] = {}  # the keys of each unclaimed call
        self._knows_todays_digests = False  # They are slow to work out, and seldom needed.
        self._occurrences: dict[str, int] = {}
        self._failed: dict[tuple[str, str, str], list[str]] = {}  # and not yet tried again
        # The rivals over which this attempt has paused, each with the scope of the new call.
        self._doubted: set[tuple[str, str]] = set()
        self._put_off: set[str] = set()  # their calls came, but a pause kept them from going on
        # Records, each with its `_distance` from a call:
        self._guessed: dict[tuple[str, str, str], dict[str, int]] = {}  # the one that claimed it
        self._misclaimed: dict[str, int] = {}  # a closer one, which came too late
        self._in_use: set[str] = set()  # credentials that calls have come with, so not rotated
        # What an attempt that ran just before has learnt about records (see `follow`):
        self._spoken_for: set[str] = set()  # their own calls will come, so they are no rivals
        self._reserved: dict[str, int] = {}  # a call whose hints are this close will come
        self._renamed: dict[str, str] = {}  # by `keyed_id` today, the id from before a migration
        for call, record in task.effects.items() if projection.migrations else ():
            if record.key is not None:
                self._renamed.setdefault(keyed_id(record.scope, record.name, record.key), call)
        self._set_free([*task.effects, *task.children])

    # Claims

    def _records(self, call: str) -> Iterable[EffectRecord]:
        """An effect's record, or those of the changes that a subgraph call made."""
        if call in self.task.children:
            return self.task.children[call].changes.values()
        return [self.task.effects[call]] if call in self.task.effects else []

    def _keys(self, call: str) -> set[Hashable]:
        """Under which an unclaimed call is found, so that a task with thousands stays quick."""
        keys: set[Hashable] = {_SUBGRAPHS} if call in self.task.children else set()
        for record in self._records(call):
            name, is_recent = record.name, record.edits == self.projection.edits
            keys |= {
                (name, is_recent),
                (name, record.digest),
                (name, bool(record.varies), "varies"),
            }
            keys.add((name, record.digest, self._marks(record.traits or {}, record.hints)))
            if self._knows_todays_digests:
                keys.add((name, self._redigest(record)))
        return keys

    def _marks(self, traits: Mapping[str, str], hints: Mapping[str, str]) -> str:
        """All that tells a call from others with its name and arguments."""
        skip, marks = self.projection.counters, {**traits, **hints}
        return "".join(
            sorted(m for name, m in marks.items() if name not in skip and name != TOOL_CALL)
        )

    def _set_free(self, calls: Collection[str]) -> None:
        free, self._free = {*calls, *self._keys_of}, {}
        self._occurrences.clear()
        for call in filter(free.__contains__, (*self.task.effects, *self.task.children)):
            self._keys_of[call] = self._keys(call)
            for key in self._keys_of[call]:
                self._free.setdefault(key, {})[call] = None

    def _unclaimed(self, key: Hashable) -> Collection[str]:
        return self._free.get(key, ())

    def unclaimed_subgraphs(self) -> Collection[str]:
        return self._unclaimed(_SUBGRAPHS)

    def _with_args(self, call: Call) -> Iterator[str]:
        """The unclaimed calls that may have this one's name and arguments, the likeliest first."""
        yield from self._unclaimed((call.name, call.digest))
        if self._unclaimed((call.name, True)) or self._unclaimed((call.name, False)):
            if not self._knows_todays_digests:
                self._knows_todays_digests = True
                self._set_free(())
            for each in digests_of(call):
                yield from self._unclaimed((call.name, each))

    def is_claimed(self, scope: str, call: str) -> bool:
        return call in self._claimed.get(scope, ())

    def is_current(self, call: str, scope: str) -> bool:
        """Whether this attempt came to the call, or to a served one that had made it."""
        return self.is_claimed(scope, call) or is_inside(self.task, scope, self.served)

    def take(self, scope: str, call: str) -> None:
        self._claimed.setdefault(scope, set()).add(call)
        for key in self._keys_of.pop(call, ()):
            self._free[key].pop(call, None)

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
        self._note_credentials(call.hints.get(CREDENTIALS))
        if call.key is not None:
            found = self._keyed(call)
        else:
            found = self._best(call) or self._varied(call) or self._new_id(call)
        self.take(call.scope, found)
        return found

    def _note_credentials(self, credentials: str | None) -> None:
        """Their records are not for a call with others, even one that has taken them already."""
        if credentials is not None and credentials not in self._in_use:
            self._in_use.add(credentials)
            for other, distance in chain.from_iterable(map(dict.items, self._guessed.values())):
                is_theirs = self.task.effects[other].hints.get(CREDENTIALS) == credentials
                if is_theirs and distance >= _OTHER_CREDENTIALS:
                    self._misclaimed[other] = _OTHER_CREDENTIALS - 1

    def first_keyed(self, call: Call) -> str:
        """The id of the first try of a call that has a key."""
        found, effects = keyed_id(call.scope, call.name, call.key), self.task.effects
        found = self._renamed.get(found, found)
        while found in effects and effects[found].name != call.name:
            found = short_id(f"{found}/")  # A migration has left this id with another effect.
        return found

    def _keyed(self, call: Call) -> str:
        """A key stands for one call, until that call fails and the node itself tries again."""
        found, effects = self.first_keyed(call), self.task.effects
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

    def _distance(self, call: Call, other: str) -> int:
        """How many hints differ. Other credentials outweigh all the rest."""
        hints = differences(self.task.effects[other].hints, call.hints, self.projection.counters)
        return len(hints) + (_OTHER_CREDENTIALS if CREDENTIALS in hints else 0)

    def _best(self, call: Call) -> str | None:
        """The oldest record of this very call, among those whose hints are closest."""
        distances: dict[str, int] = {}
        exact = self._unclaimed((call.name, call.digest, self._marks(call.traits, call.hints)))
        for other in chain(exact, self._with_args(call)):
            record = self.task.effects.get(other)
            if record is None or record.scope != call.scope:
                continue
            edited = record.edits != self.projection.edits
            is_alike = is_same(call, record, self.projection.counters, edited=edited)
            if is_alike and has_same_args(call, record, self._redigest):
                if not (distance := self._distance(call, other)):
                    return other
                is_reserved = self._reserved.get(other, distance) < distance
                is_anothers = _may_be_anothers(record, call) or (
                    has_other_credentials(call, record)
                    and record.hints[CREDENTIALS] in self._in_use
                )
                if not (is_reserved or is_anothers):
                    distances[other] = distance
        best = min(distances, key=distances.__getitem__, default=None)
        guessed = self._guessed.setdefault((call.scope, call.name, call.digest), {})
        for other, guess in guessed.items():
            distance = self._distance(call, other)
            if distance < guess and (best is None or distance < distances[best]):
                self._misclaimed[other] = distance
        if best is not None:
            guessed[best] = distances[best]
        return best

    def _varied(self, call: Call) -> str | None:
        """A record that differs only in what, as a person has accepted, always differs."""
        for other in self._unclaimed((call.name, True, "varies")):
            record = self.task.effects.get(other)
            if record and (record.scope, record.edits) == (call.scope, self.projection.edits):
                traits = differences(record.traits or {}, call.traits, self.projection.counters)
                was, now = {"args": record.args, "receiver": False}, {"args": call.args}
                if differs_only_at(was, now | {"receiver": bool(traits)}, record.varies):
                    return other
        return None

    def _new_id(self, call: Call) -> str:
        """It comes from all that identifies the call, so that no race decides whose it is."""
        stem = f"{call.scope}/{call.name}{self._marks(call.traits, call.hints)}/{call.digest}"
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
        """The call in a history that was left, unless a person has been asked about it."""
        alike = [
            record
            for record in (left if call.kind == "at_most_once" else ())
            if record.name == call.name and self._is_like(call, record)
        ]
        alike.sort(key=lambda record: not self.is_surely(call, record))
        return next((record for record in alike if not self._is_replaced(record)), None)

    def _is_like(self, call: Call, record: EffectRecord) -> bool:
        if call.key is not None:
            return record.key is not None and differs_only_by_chance(record.key, call.key)
        is_equal = has_same_args(call, record, self._redigest)
        return is_equal or differs_only_by_chance(logged_args(record), call.args)

    def is_surely(self, call: Call, record: EffectRecord) -> bool:
        """Whether a record of another history has this call's receiver, too."""
        marks = self._marks(record.traits or {}, record.hints)
        return record.traits is None or marks == self._marks(call.traits, call.hints)

    def _is_replaced(self, record: EffectRecord) -> bool:
        root = self
        while root.outer is not None:
            root = root.outer
        others = [*self.projection.once, *root.task.effects.values()]
        others += (each for child in root.task.children.values() for each in child.changes.values())
        return any(other.replaces == record.idempotency_key for other in others)

    def _rival(self, call: Call) -> Rival | None:
        """The rival that gives the most cause for doubt."""
        rivals = (rival for _, _, rival in self._rivals(call))
        return next((rival for rival in rivals if not self._is_replaced(rival.record)), None)

    def _rivals(self, call: Call) -> Iterator[tuple[Self, str, Rival]]:
        """Each with the matcher that would claim it, and the id under which."""
        # An ordinary call's key says that it is another call, unless its class has changed.
        is_keyed = call.key is not None and call.kind == "ordinary"
        for matcher, other, record in self._candidates(call, None):
            is_alike = (record.hints.get(AFTER), record.key) == (call.hints.get(AFTER), call.key)
            is_suspect = record.digest != call.digest if is_keyed else is_alike
            if is_suspect and has_same_args(call, record, self._redigest):
                yield matcher, other, Rival(record, "lookalike")
        if not is_keyed:
            for matcher, other, record in self._candidates(call, True):
                yield matcher, other, Rival(record, "drifted")
        if call.kind == "at_most_once":
            for matcher, other, record in self._candidates(call, False):
                yield matcher, other, Rival(record, "edited")

    def _candidates(
        self, call: Call, is_recent: bool | None
    ) -> Iterator[tuple[Self, str, EffectRecord]]:
        """Unclaimed records with the call's arguments (None), or since the last edit, or before.

        They are the task's own, or lie in a subgraph call that it or one of its callers has left.
        """
        for matcher, scope in self._outwards(call):
            key, edits = (call.name, is_recent), self.projection.edits
            for other in matcher._with_args(call) if is_recent is None else matcher._unclaimed(key):
                # An at-most-once call with the very arguments is a rival in any scope.
                is_wary = is_recent is None and call.kind == "at_most_once"
                is_near = other in matcher.task.children or (
                    matcher is self and (is_wary or self._is_near(other, call))
                )
                is_open = is_near and (
                    not matcher._is_accounted_for(other, scope)
                    or (matcher is self and is_recent is None and self._may_be_own(other, call))
                )
                for record in matcher._records(other) if is_open else ():
                    is_of_its_time = is_recent in (None, record.edits == edits)
                    is_wanted = record.name == call.name and is_of_its_time
                    if is_wanted and _may_have_acted(record, call, other in self.spoiled):
                        yield matcher, other, record

    def _outwards(self, call: Call) -> Iterator[tuple[Self, str]]:
        """This matcher and those around it, each with the scope in which the call lies there."""
        matcher, scope = self, call.scope
        yield matcher, scope
        while matcher.outer is not None:
            matcher, scope = matcher.outer, matcher._called_in
            yield matcher, scope

    def _is_open(self, call: str) -> bool:
        """Whether nothing in this attempt accounts for a record yet."""
        record = self.task.effects.get(call) or self.task.children[call]
        return call not in self._spoken_for and not self.is_current(call, record.scope)

    def _is_accounted_for(self, other: str, scope: str) -> bool:
        """As seen from `scope`. A call that was put off accounts for its records to other code."""
        if not self._is_open(other):
            return True
        record = self.task.effects.get(other) or self.task.children[other]
        beside = {call for call in self._put_off if not is_inside(self.task, scope, [call])}
        return other in beside or is_inside(self.task, record.scope, beside)

    def _may_be_own(self, other: str, call: Call) -> bool:
        """The call that accounted for a record may be this one, with hints that have changed."""
        record = self.task.effects.get(other)
        if record is None or other in self._reserved:
            return False
        is_alike = is_same(call, record, self.projection.counters, edited=False)
        return is_alike and record.scope == call.scope and not has_other_credentials(call, record)

    def _is_near(self, other: str, call: Call) -> bool:
        """A call that has been claimed accounts for the records inside it, except to itself."""
        scope = self.task.effects[other].scope
        while (outer := enclosing(self.task, scope)) is not None:
            if self.is_claimed(outer, scope):
                break
            scope = outer
        return is_inside(self.task, call.scope, [scope])

    # No false alarms: concurrent calls may come in another order than before.

    def doubt(self, call: Call) -> None:
        """The call has paused the attempt over its rivals."""
        scopes = dict(self._outwards(call))
        for matcher, other, _ in self._rivals(call):
            scope = scopes[matcher]
            if not matcher._is_accounted_for(other, scope):  # Else no attempt would know better.
                matcher._doubted.add((other, scope))

    def put_off(self, call: str) -> None:
        """The call has to wait for a later attempt, in which it will claim its record again."""
        self._put_off.add(call)

    def _dispelled(self) -> list[str]:
        return [other for other, scope in self._doubted if self._is_accounted_for(other, scope)]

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
        met = {other for other, _ in earlier._doubted if not earlier._is_open(other)}
        self._spoken_for = earlier._spoken_for | met | claimed
        self._put_off = set(earlier._put_off)
        self._reserved = earlier._reserved | earlier._misclaimed

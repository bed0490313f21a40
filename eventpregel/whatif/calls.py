"""The calls of a branch. `core.calls.decide` rules on them, as for any experimental fork.

What differs from a plain fork is what it has to be served from. A fork gets the results that its
parent went on from. A branch that is to come the same way gets all of one turn's in order, failed
attempts included, and then those that earlier branches paid for.
"""

import inspect
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, TypeAlias

import attrs

from eventpregel.audit.usage import spent
from eventpregel.core import events as ev
from eventpregel.core.calls.decision import Call, Evidence
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.calls.scopes import calls_around, is_inside
from eventpregel.core.errors import LiveCallError, UnstorableValueError
from eventpregel.core.projection import EffectRecord, Projection, Question, Task
from eventpregel.core.values.plain import brief
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.stores.overlay import OverlayStore
from eventpregel.runtime.calls.effects import is_async_callable
from eventpregel.runtime.control_flow import Paused
from eventpregel.runtime.recording.ancestors import (
    Events,
    PastResult,
    past_result,
)
from eventpregel.runtime.recording.forks import FREE, Fork, is_on_store
from eventpregel.runtime.recording.protocol import CallOutcome, RecordedResult
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.state.scope import require_scope
from eventpregel.whatif.matching import Recorded, given_to
from eventpregel.whatif.report import Calls

Budget: TypeAlias = Callable[[], bool]
"""Uses up one of the live calls that all threads and processes share. False if none was left."""


def _costs(call: Call | EffectRecord) -> bool:
    return call.name not in FREE and not is_on_store(call)


def _tokens(body: ev.EffectFinished, after: Projection) -> int:
    """What the call cost when it was made, even if this thread only reused it."""
    usage = spent(attrs.evolve(body, origin="live") if body.origin == "reused" else body, after)
    return usage.tokens if usage else 0


class Results(Fork):
    """One branch's `Fork`, for all its runs. It is filled while the recording is read."""

    def __init__(
        self,
        repository: ThreadRepository,
        codec: Codec,
        nodes: Collection[str],
        budget: Budget,
        fakes: Mapping[str, Any],
    ) -> None:
        super().__init__(repository, list, None)
        self._codec, self._nodes, self._budget, self._fakes = codec, nodes, budget, fakes
        self.overlay, self._unforeseen = OverlayStore(None), OverlayStore(None)
        self.calls = Calls()
        self.changed: set[str] = set()  # the names of faked calls and new writes to the store
        self.served = 0
        self.waits_to_retry = False  # Only a call that has just failed live needs time to pass.
        self.may_ask = True  # Else a changed call that could change the world is refused.
        self.questions: dict[tuple[str, str], list[Question]] = {}  # by task and call
        self._by_turn: defaultdict[int, list[PastResult]] = defaultdict(list)
        self._given: defaultdict[int, dict[tuple[str, ...], Tree]] = defaultdict(dict)
        self._paid_for: list[Recorded] = []
        self._clock: tuple[str, float] | None = None  # a recorded time, and when it was set
        self._tokens: Counter[str] = Counter()  # by idempotency key, with those of inner calls
        self._made: set[str] = set()

    # Reading the recording

    def noting(self, events: Events) -> Events:
        return self._noting(events)

    def see(self, body: ev.Body, after: Projection, turn: int) -> None:
        if type(body) is ev.EffectFinished and body.outcome in ("returned", "raised"):
            result, results = self._result(body, after), self._by_turn[turn]
            if body.origin == "replaced":
                results[:] = (earlier for earlier in results if earlier.path != result.path)
            results.append(result)
            frame = after.frames[body.ns]
            self._given[turn][result.path] = given_to(after, frame, frame.tasks[body.task])
        elif type(body) is ev.RunEnded and not body.ns:
            for frame, task, _ in {w.task.id: w for w in after.waiting(after.root)}.values():
                for result in _pauses(task):
                    self._by_turn[turn].append(result)
                    self._given[turn][result.path] = given_to(after, frame, task)

    def _result(self, body: ev.EffectFinished, after: Projection) -> PastResult:
        task = after.frames[body.ns].tasks[body.task]
        if tokens := _tokens(body, after):
            for call in calls_around(task, body.call):
                self._tokens[task.effects[call].idempotency_key] += tokens
        return past_result(task, body.call)

    def keep(self) -> None:
        """The results so far are before the cut, so the branch has them already."""
        assert self.overlay is not None
        for record, _, path, *_ in (each for turn in self._by_turn.values() for each in turn):
            if is_on_store(record) and not (record.read_only or record.failed):
                self.overlay.apply(record.name, self._codec.decode(record.args))
            if record.settled and len(path) == 2:
                self._count_reuse(record)
        self._by_turn.clear()
        self._given.clear()

    def add_paid_for(self, events: Events) -> None:
        """Take in the results that an earlier branch got live, and can be sure of."""
        results = [
            self._result(body, after)
            for _, body, after in events
            if type(body) is ev.EffectFinished
            and (body.origin, body.outcome) == ("live", "returned")
            if not body.failed
        ]
        reads = [each for each in results if each.record.read_only and not is_on_store(each.record)]
        self._paid_for.append(Recorded(reads, self._nodes, {}))

    # Running the branch

    def enter(self, turn: int) -> None:
        results, given = self._by_turn.pop(turn, []), self._given.pop(turn, {})
        self.recorded = Recorded(results, self._nodes, given)
        self._ancestors = [self.recorded, *self._paid_for]

    def set_clock(self, at: str) -> None:
        """A new call of `now()` gets the time of the recording, which runs on from `at`."""
        if self._clock is None or self._clock[0] != at:
            self._clock = at, time.monotonic()

    def add_evidence(
        self, call: Call, seen: Evidence, calls: CallMatcher, codec: Codec
    ) -> Evidence:
        if self.recorded.has_guessed_wrong(call):
            reason = "has a result in the recording, but a call with other credentials has got it."
            require_scope(call.name).abort(LiveCallError(f"{call.name}() {reason}"))
        is_write = is_on_store(call) and call.kind != "read_only"
        if is_write:
            assert self._unforeseen is not None
            # The recorded reads have seen a write that the recording made too.
            if self._reusable(call, calls) is None or self._offered is None:
                self.changed.add(call.name)
                with suppress(TypeError, ValueError):  # The store itself is about to refuse it.
                    self._unforeseen.apply(call.name, codec.decode(call.args))
            else:
                self._offered[0].take(self._offered[1])
        seen = super().add_evidence(call, seen, calls, codec)
        if seen.reusable is None and not is_write:
            self.recorded.depart(calls)
        elif seen.reusable is not None and seen.reusable.status == "suspended":
            self.questions[calls.task.id, call.id] = seen.reusable.value
        # No person has let this branch make a call, whatever it has paused on.
        return seen._replace(is_allowed=False)

    def reuse(self, record: EffectRecord) -> CallOutcome:
        if record.status == "suspended":  # It is not used up: the task may pause there again.
            return CallOutcome("suspended")
        self.served += 1
        self._count_reuse(record)
        return super().reuse(record)

    def _count_reuse(self, record: EffectRecord) -> None:
        if _costs(record):
            self.calls.reused += 1
            self.calls.reused_tokens += self._tokens.pop(record.idempotency_key, 0)

    def stand_in(self, call: Call, codec: Codec) -> CallOutcome | None:
        if call.name in self._fakes:
            self.calls.faked += 1
            if call.kind != "read_only":
                self.changed.add(call.name)
            return _faked(self._fakes[call.name], call, codec)
        if call.name == "now" and self._clock is not None:
            at, since = self._clock
            now = datetime.fromisoformat(at) + timedelta(seconds=time.monotonic() - since)
            return CallOutcome("returned", codec.encode(now))
        return None

    def admit(self, call: Call) -> None:
        if not _costs(call):
            return
        if call.kind == "read_only" and not self._budget():
            raise LiveCallError(
                f"{call.name}({brief(call.args)}) has changed, and the live calls are used up."
                " Raise max_live_calls."
            )
        if call.kind != "read_only" and not self.may_ask:
            raise LiveCallError(changed_call(call.name, call.args))

    def count_live(self, call: Call) -> None:
        if _costs(call):
            self.calls.live += 1
            self._made.add(call.id)

    def note_finished(self, body: ev.EffectFinished, after: Projection) -> None:
        if body.failed or body.outcome == "raised":
            self.waits_to_retry = body.origin == "live"
        if body.origin == "live" and body.call in self._made:
            self.calls.live_tokens += _tokens(body, after)


def _faked(fake: Any, call: Call, codec: Codec) -> CallOutcome:
    args, value = codec.decode(call.args), fake
    try:
        if callable(fake):
            if is_async_callable(fake):
                raise TypeError("it is async. Give a plain function, even for an async effect.")
            inspect.signature(fake).bind(**args)
            try:
                value = fake(**args)
            except Exception as error:
                return CallOutcome("raised", codec.encode_error(error))
        return CallOutcome("returned", codec.encode(value))
    except (TypeError, UnstorableValueError) as error:
        # The node must not catch a mistake in the fake, and take it for a failed call.
        mistake = TypeError(f"The fake does not fit {call.name}({', '.join(args)}): {error}")
        require_scope(call.name).abort(mistake)


def changed_call(name: str, args: Any) -> str:
    return (
        f"{name}({brief(args)}) is not in the recording, and could change the world."
        f" Stand in for it with fake={{{name!r}: VALUE}}."
    )


def _pauses(task: Task) -> Iterable[PastResult]:
    """The calls that wait on questions of their own, with those questions for their values."""
    waiting = [q for q in task.questions.values() if q.status == "open" and not q.is_confirmation]
    for call, record in task.effects.items():
        if record.status == "suspended" and (
            inside := [q for q in waiting if is_inside(task, q.scope, [call])]
        ):
            yield past_result(task, call)._replace(record=record._replace(value=inside))


class BranchRecorder(CallRecorder):
    """Has an unchanged call that asked questions ask them again, without running its body."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        assert isinstance(site.fork, Results)
        self._results = site.fork

    def serve(self, call: str) -> RecordedResult:
        if self.task.effects[call].status != "suspended":
            return super().serve(call)
        questions = self._results.questions.pop((self.task.id, call))
        for question in questions:
            with suppress(Paused):
                self.ask(call, question.value, question.response_schema, bind=True, aside=True)
        raise Paused

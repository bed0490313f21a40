"""The recorder of a live attempt: it carries out what `core.calls.decide` says, and logs it.

A call passes through `claim`, `begin` and, if it is made, `end`. Questions and subgraph calls have
matchers of their own, which the recorder holds.
"""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Final, NoReturn, Self

import attrs

from eventpregel.core.calls.decision import Ask, Call, Enter, Evidence, Serve, decide
from eventpregel.core.calls.evidence import doubt, evidence, stands_for
from eventpregel.core.calls.identity import likeness, logged_args
from eventpregel.core.calls.invalidation import keeps_key, to_forget
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.calls.scopes import is_inside
from eventpregel.core.errors import LiveCallError, StoredTypeError, UnstorableValueError
from eventpregel.core.events import EffectFinished, EffectStarted, Origin
from eventpregel.core.ids import mark, uuid_text
from eventpregel.core.packing import slot
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.control_flow import Abort, Paused
from eventpregel.runtime.drivers.flows import Commit, Flow
from eventpregel.runtime.recording import store_writes
from eventpregel.runtime.recording.activity import Activity
from eventpregel.runtime.recording.confirmations import Confirmations
from eventpregel.runtime.recording.interrupt_matcher import InterruptMatcher
from eventpregel.runtime.recording.protocol import (
    Answer,
    CallOutcome,
    Position,
    RecordedResult,
    StartedCall,
)
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.recording.subgraph_matcher import SubgraphMatcher

NAMES: Final = "names"
"""A pseudo-scope for detecting two effects with one name and key. Its counts survive retries."""


class _Digests:
    """The digests that logged values would get now that their classes may have moved or grown."""

    def __init__(self, codec: Codec, is_stored: bool) -> None:
        self._codec, self._is_stored = codec, is_stored
        self._known: dict[str, str] = {}

    def today(self, logged: Tree) -> str:
        if self._is_stored:
            with suppress(StoredTypeError, UnstorableValueError):
                logged = self._codec.encode(self._codec.decode(logged))
        return digest(logged)

    def of_arguments(self, record: EffectRecord) -> str:
        if record.digest not in self._known:
            self._known[record.digest] = self.today(logged_args(record))
        return self._known[record.digest]


class CallRecorder:
    is_replay = False
    calls: CallMatcher

    def __init__(self, site: Site) -> None:
        self.task, self.writer, self.codec, outer = site.task, site.writer, site.codec, site.outer
        self._ns, self._place, self._fork = site.ns, site.place, site.fork
        digests = _Digests(site.codec, site.writer.durable)
        self._counts: dict[str, Counter[str]] = {}
        self._cancelled: list[str] = []
        self._asking: set[str] = set()  # the scopes in which a call waits for a person
        self.activity = Activity(outer.activity if outer else None)
        around = outer.calls if isinstance(outer, CallRecorder) else None
        frame = self.writer.projection.frames.get(site.ns)
        called_in = frame.caller[3] if frame and frame.caller else ""
        self.calls = CallMatcher(
            self.writer.projection, site.task, digests.of_arguments, around, called_in
        )
        self.questions = InterruptMatcher(site, digests.today)
        self.subgraphs = SubgraphMatcher(site, self.calls, digests.today)
        self._confirmations = Confirmations(self.questions)

    def follow(self, earlier: Self, *, same_attempt: bool) -> None:
        self.activity.follow(earlier.activity)
        self._counts[NAMES] = earlier._counts.get(NAMES, Counter())
        if same_attempt:
            self.calls.follow(earlier.calls)

    # Effects

    def claim(self, call: Call) -> Call:
        for secret in call.secrets:
            self.writer.secrets.learn(secret)
        with self.writer.lock:
            if call.job:
                call = attrs.evolve(call, job=self.turn_of(call.scope, call.job, call.digest))
            return attrs.evolve(call, id=self.calls.claim(call))

    def turn_of(self, scope: str, job: str, what: str) -> str:
        """Names a job's next call among its equal ones, alike in each attempt."""
        return job and mark((job, what, self.count(scope, f"{job}/{what}")))

    def release(self, call: Call) -> None:
        with self.writer.lock:
            self.calls.release(call.scope, call.id)

    def cancel(self, call: Call) -> None:
        with self.writer.lock:
            if call.id in self.task.effects:
                self._cancelled.append(call.id)
            if call.kind == "at_most_once":  # Another try has to ask.
                self.calls.release(call.scope, call.id)

    def begin(self, call: Call, position: Position) -> Flow[RecordedResult | StartedCall]:
        if call.kind == "at_most_once" and self._fork and not self.calls.projection.is_experiment:
            yield from self._fork.look_back()
        with self.writer.lock:
            seen = evidence(self.calls, call)
            is_served = seen.record is not None and isinstance(decide(call, seen), Serve)
            if is_served and not self.calls.guesses.wrong:
                return self.serve(call.id)
            self._check_may_go_on(call, position)
            started, ending, origin = self._open(call, seen, position)
        if ending is None:
            yield Commit(self.writer)
            return started
        yield from self.end(started, ending, origin)
        return self.serve(started.call.id)

    def serve(self, call: str) -> RecordedResult:
        record = self.task.effects[call]
        assert record.settled
        self.calls.served.add(call)
        self.calls.note_outcome(call)
        return RecordedResult(record.settled, record.value, record.starts)

    def _check_may_go_on(self, call: Call, position: Position) -> None:
        aborted, is_the_nodes = self.activity.aborted, position.in_order and not call.scope
        # A pool job's question stops the node, but not the jobs beside it.
        if aborted is not None and (is_the_nodes or not isinstance(aborted, Paused)):
            self.calls.doubts.put_off(call.id)
            raise Abort(aborted)
        self.check_open(self.activity.is_over)
        if self.calls.guesses.wrong or (
            call.kind != "read_only" and self.calls.stops_over_failure()
        ):
            self._hold_back(call.scope, call.id, Paused())

    def _open(
        self, call: Call, seen: Evidence, position: Position
    ) -> tuple[StartedCall, CallOutcome | None, Origin]:
        """Log the start of a call that its task cannot serve. Its outcome may be known already."""
        fork = self._fork
        if fork is not None:
            seen = fork.add_evidence(call, seen, self.calls, self.codec)
        decision = decide(call, seen)
        if isinstance(decision, Serve):
            assert fork is not None
            call = attrs.evolve(call, id=self.calls.claim_in_flight(call, decision.record))
            return self._start(call, position), fork.reuse(decision.record), "reused"
        if isinstance(decision, Enter):
            return self._start(call, position)._replace(is_isolated=True), None, "live"
        if fork is not None:
            if (pretended := fork.stand_in(call, self.codec)) is not None:
                return self._start(call, position), pretended, "answered"
            try:
                fork.admit(call)
            except LiveCallError as refusal:
                self.activity.abort(refusal)
        if isinstance(decision, Ask):
            started, ending = self._start_if_confirmed(call, decision, seen, position)
            if ending is not None:
                return started, ending, "answered"
        else:
            if call.kind != "read_only":
                self._check_not_a_fallback(call.scope, call.id)
            started = self._start(call, position, repeats=decision.repeats)
        if fork is not None:
            fork.count_live(call)
        return started, None, "live"

    def _start_if_confirmed(
        self, call: Call, ask: Ask, seen: Evidence, position: Position
    ) -> tuple[StartedCall, CallOutcome | None]:
        """Pause until a person answers. They may give the call's outcome in place of making it."""
        try:
            call, ending = self._confirmations.confirm(call, ask, position)
        except Paused as pause:
            doubt(self.calls, call)
            self._hold_back(call.scope, call.id, pause)
        self.calls.take(call.scope, call.id)
        earlier = ask.earlier
        if earlier is None or earlier in (seen.record, seen.failed_try):
            return self._start(call, position, repeats=earlier), ending
        # Of calls side by side, nobody knows which one stands in a rival's place.
        takes_place = earlier is seen.left or position.in_order
        takes_place &= stands_for(self.calls, call, earlier)
        return self._start(call, position, replaces=earlier if takes_place else None), ending

    def _check_not_a_fallback(self, scope: str, call: str) -> None:
        """Code that caught the pause of one call may take it for a failure, and try another."""
        if self.activity.unconfirmed is not None:
            is_caught = any(is_inside(self.task, asking, [scope]) for asking in self._asking)
            if is_caught or not scope:
                self._hold_back(scope, call, Paused())

    def check_may_call_subgraph(self, scope: str, call: str) -> None:
        with self.writer.lock:
            if self.activity.aborted is not None:
                raise Abort(self.activity.aborted)
            if self.calls.guesses.wrong or self.calls.stops_over_failure():
                self._hold_back(scope, call, Paused())
            if call not in self.task.children:
                self._check_not_a_fallback(scope, call)

    def check_may_fail(self, error: BaseException) -> None:
        """A failure that fails the attempt is forgotten, so it had better be the job's own."""
        with self.writer.lock:
            is_borrowed = self.calls.guesses.borrowed.keys() & self.activity.causes(error)
            if is_borrowed and not self.is_replay and self.calls.stops_over_failure():
                self.activity.hold_back(Paused())

    def _hold_back(self, scope: str, call: str, pause: Paused) -> NoReturn:
        """Pause the attempt, even if the node catches that. The call will come again."""
        self._asking.add(scope)
        self.activity.hold_back(pause)
        self.calls.doubts.put_off(call)
        self.calls.release(scope, call)  # A loop that tries again asks the same question.
        raise pause

    def _start(
        self,
        call: Call,
        position: Position,
        *,
        repeats: EffectRecord | None = None,
        replaces: EffectRecord | None = None,
    ) -> StartedCall:
        record = self.task.effects.get(call.id)
        earlier = record or repeats
        if earlier is not None and keeps_key(self.task, earlier):
            key = earlier.idempotency_key
        else:
            stem = call.id if call.key is None else self.calls.first_keyed(call)
            starts = record.starts if record else 0
            key = uuid_text(f"{self.writer.projection.seed}/{self.task.id}/{stem}/{starts}")
        args, lane = self.writer.pack(call.args, slot("args", self.task.node, call.name))
        self.writer.append(
            EffectStarted(
                *self._place,
                call.id,
                call.name,
                args,
                call.digest,
                key,
                call.scope,
                call.key,
                fresh_on_retry=call.fresh_on_retry,
                at_most_once=call.kind == "at_most_once",
                read_only=call.kind == "read_only",
                traits=dict(call.traits),
                hints=call.hints,
                strand=position.strand,
                job=call.job,
                replaces=replaces.idempotency_key if replaces else None,
                varies=call.varies,
                abandons=self._abandoned_for(call),
                lane=lane,
            )
        )
        self.calls.note_outcome(call.id)
        if record is not None:
            self.calls.spoiled.discard(call.id)
            self.enter(call.id)
        return StartedCall(call, key, time.perf_counter())

    def _abandoned_for(self, call: Call) -> list[str]:
        """The cancelled calls from which the node goes on to this one."""
        if not self._cancelled or call.kind == "read_only" or self.activity.is_stopping:
            return []
        effects, cancelled, self._cancelled = self.task.effects, self._cancelled, []
        counters = self.writer.projection.counters
        return [
            other
            for other in cancelled
            if other != call.id and effects[other].status == "started"
            if likeness(effects[other], counters) != likeness(call, counters)
        ]

    def end(self, started: StartedCall, ending: CallOutcome, origin: Origin = "live") -> Flow[None]:
        call, ms = started.call, round((time.perf_counter() - started.began) * 1000, 3)
        with self.writer.lock:
            self.check_open()
            result, error, lane, counters = None, None, 0, self.writer.projection.counters
            if ending.outcome == "returned":
                place = slot("result", self.task.node, call.name)
                result, lane = self.writer.pack(ending.value, place)
            else:
                error = self.writer.scrub(ending.value)
            self.writer.append(
                EffectFinished(
                    *self._place,
                    call.id,
                    call.name,
                    ending.outcome,
                    ms,
                    result,
                    error,
                    origin,
                    failed=ending.failed and ending.outcome == "returned",
                    changed=[n for n in ending.changed if call.name not in counters.get(n, ())],
                    lane=lane,
                )
            )
            self.calls.note_outcome(call.id)
        yield Commit(self.writer)

    def check_open(self, too_late: bool = False) -> None:
        frame = self.writer.projection.frames.get(self._ns)
        if too_late or frame is None or frame.tasks.get(self.task.id) is not self.task:
            raise RuntimeError(
                f"A call outlived its task, {self.task.node!r}, and cannot be logged."
                " Wait for the threads and coroutines that a node starts before it returns."
                " Start a thread that serves many tasks with daemon=True."
            )

    def retry(self, scope: str, causes: Collection[str]) -> None:
        with self.writer.lock:
            self.calls.spoiled.update(to_forget(self.task, causes, scope))

    def enter(self, scope: str) -> None:
        with self.writer.lock:
            self._counts.pop(scope, None)
            self.calls.enter(scope)
            self.questions.enter(scope)

    def count(self, scope: str, what: str) -> int:
        with self.writer.lock:
            counts = self._counts.setdefault(scope, Counter())
            counts[what] += 1
            return counts[what] - 1

    def stood_until(self, call: Call, undone: list[str]) -> bool:
        return store_writes.stood_until(call, undone, dict(self.task.effects))

    def awaits_claims(self) -> bool:
        with self.writer.lock:
            guesses = self.calls.guesses
            is_unsure = (
                guesses.has_stopped and not guesses.wrong and self.calls.stops_over_failure()
            )
            has_doubts = is_unsure or not self.calls.doubts.all_dispelled
            return has_doubts or self._confirmations.has_unused_answers

    def may_cache(self, *, is_first_attempt: bool) -> bool:
        """An answer is for its own thread only, and an experiment's results may be pretended."""
        may_rest_on_answer = not is_first_attempt and (self.task.questions or self.task.children)
        return not (self.writer.projection.is_experiment or may_rest_on_answer)

    def suspend(self) -> Exception | None:
        """Log the attempt's open questions. Returns an error if an answer could not be used."""
        self.activity.suspend()
        with self.writer.lock:
            unused = self.questions.suspend(self._confirmations.revise(), self._has_come_to)
            return unused or self.subgraphs.unused_answer()

    def _has_come_to(self, scope: str) -> bool:
        record = self.task.effects.get(scope)
        return record is None or self.calls.is_claimed(record.scope, scope)

    # Questions

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Answer:
        question = self.questions.ask(scope, value, schema, bind=bind, aside=aside)
        asker = self.task.effects.get(scope)
        # Format 1 shared a key between branches, and a call of its own may have used it already.
        is_new = asker and asker.traits is not None and asker.first_seed != question.answer_seed
        return Answer(question.answer, question.answer_seed if is_new else "")

    def refuse_answer(self, scope: str, value: Tree, error: Exception, *, aside: bool) -> NoReturn:
        self.questions.refuse_answer(scope, value, error, aside=aside)

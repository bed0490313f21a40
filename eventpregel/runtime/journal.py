"""The effects of one attempt: which are served from the log, and which are made and logged."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import attrs

from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, EffectStarted, Origin, Outcome
from eventpregel.core.ids import short_id, uuid_text
from eventpregel.core.packing import slot
from eventpregel.core.projection import EffectRecord, Task
from eventpregel.core.trees import Tree
from eventpregel.runtime.calls import EffectCall, Live, Served, Tap
from eventpregel.runtime.children import Children
from eventpregel.runtime.claims import NAMES
from eventpregel.runtime.doubts import Doubts
from eventpregel.runtime.flow import Commit, Flow, Join
from eventpregel.runtime.scope import HANDLER
from eventpregel.runtime.signals import NOT_THE_NODES_FAULT

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


_FROM_THE_LOG: Final = (
    "This is the logged error of an earlier attempt, from which the node had gone on. To call the"
    " subgraph again, fork the thread before the error."
)


class _Raised(NamedTuple):
    call: str
    error: BaseException
    calls_before: int


class Journal(Doubts, Children):
    is_replay = False
    is_over = False
    is_stopping = False
    refusal: LiveCallError | None = None

    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self.in_flight: dict[Future[Any], Any] = {}
        """What runs beside the node, each with its asyncio task, or None if it blocks."""
        self.setbacks: dict[str, EffectCall] = {}
        """By id: calls whose result reports a failure, such as an HTTP 500."""
        self.unanswered: dict[str, EffectCall] = {}
        """The same for requests that got no reply, until the node goes on to another call."""
        self.loose_ends: list[Callable[[], Flow[None]]] = []
        """To run when the attempt ends, unless it is cancelled: they log streams left open."""
        self.abandoned: dict[tuple[str, str, str], str] = {}
        """The ids of at-most-once calls that were cancelled midway, by scope, name and digest."""
        self._inherited = list(task.effects.values())
        self._held: dict[str, Future[None]] = {}
        self._calls = 0
        self._numbers: dict[str, int] = {}  # of the calls, in the order in which they began
        self._last_fruitful = 0  # the number of the last call of which something came
        self._failed_children: dict[str, int] = {}  # each with the number of calls until then
        self._raised: list[_Raised] = []
        self._afresh: set[str] = set()

    def follow(self, earlier: "Journal") -> None:
        """An attempt that timed out may have left calls running."""
        self.in_flight, self._held = earlier.in_flight, earlier._held
        self._counts[NAMES] = earlier._counts.get(NAMES, Counter())

    def is_current(self, call: str, record: EffectRecord) -> bool:
        """Whether this attempt came to the call, or to a served one that had made it."""
        return call in self._claims(record.scope) or self.is_inside(record.scope, self._served)

    @property
    def uses_cache(self) -> bool:
        return self.run.cache is not None

    def identify(self, call: EffectCall) -> EffectCall:
        """The call with its id, which is the same in every attempt."""
        if call.key is None:
            what = f"{call.scope}/{call.name}{call.after}/{call.digest}"
            again = self.abandoned.pop((call.scope, call.name, call.digest), None)
            found = again or self._unkeyed(call, self.count(call.scope, what))
        else:
            # A key stands for one call, until that call fails and the node itself tries again.
            found, failed = _stem(call), {raised.call for raised in self._raised}
            while (found in failed and found in self._claims(call.scope)) or (
                call.scope == HANDLER and self._was_retried_by_node(found)
            ):
                found = short_id(found)
        self._numbers[found] = self.note_call(call.digest)
        self._claims(call.scope).add(found)
        return attrs.evolve(call, id=found)

    def _unkeyed(self, call: EffectCall, occurrence: int) -> str:
        stem = f"{call.scope}/{call.name}{call.after}"
        found = short_id(f"{stem}/{call.digest}/{occurrence}")
        if found not in self.task.effects:
            for former in self._former_digests.get(call.digest, ()):
                if (earlier := short_id(f"{stem}/{former}/{occurrence}")) in self.task.effects:
                    return earlier
        return found

    @cached_property
    def _former_digests(self) -> dict[str, list[str]]:
        """By today's digest: those that earlier attempts logged, before a class changed."""
        formers: dict[str, list[str]] = {}
        for logged, args in {r.digest: r.args for r in self._inherited}.items():
            if (today := self.digest_today(args)) != logged:
                formers.setdefault(today, []).append(logged)
        return formers

    def note_call(self, digest: str = "") -> int:
        """An effect or a subgraph is being called. Returns its number."""
        number = self._calls = self._calls + 1
        for call in list(self.unanswered.values()):
            if call.digest != digest:
                self.unanswered.pop(call.id, None)
        return number

    def note_result(self, number: int) -> None:
        """That call has finished, or something inside it has."""
        self._last_fruitful = max(self._last_fruitful, number)
        if self.run.parent is not None:
            self.run.parent.attempt.journal.note_result(self.run.call_number)

    def note_failed_child(self, call: str, error: BaseException) -> None:
        self._failed_children[call] = self._calls
        self.note_error(call, error)

    def _was_retried_by_node(self, call: str) -> bool:
        again = self.task.effects.get(short_id(call))
        return again is not None and (again.scope != HANDLER or again.starts > 1)

    def hold(self, call: str) -> Flow[Callable[[], None]]:
        """Wait until nobody else is making this very call. Returns how to let the next one in."""
        mine: Future[None] = Future()
        while (holder := self._held.setdefault(call, mine)) is not mine:
            yield Join(holder)
        return lambda: self._held.pop(call).set_result(None)

    def open(self, call: EffectCall) -> Flow[Served | Live]:
        """Serve the call from the log, or log that it starts."""
        record = self.task.effects.get(call.id)
        if record and record.settled and call.id not in self._afresh:
            self._served.add(call.id)
            if record.settled == "returned":
                self.note_result(self._numbers.get(call.id, 0))
            return Served(record.settled, record.value)
        self._afresh.discard(call.id)
        tap = self.run.session.tap
        origin: Origin = "reused"
        served = tap.serve(call, self.task) if tap else None
        if served is None and call.at_most_once:
            served, origin = self._confirm(call, record), "answered"
        if served is None and tap:
            self._admit(tap, call)
        live = self._start(call, record)
        if served is not None:
            yield from self.close(live, *served, origin)
            return served
        yield Commit(self.writer)
        return live

    def caught_error(self, call: str) -> BaseException | None:
        """What a subgraph call failed with, if the node went on from that and so must again."""
        is_afresh = call in self._afresh
        self._afresh.discard(call)
        child = self.task.children.get(call)
        if child is None or child.error is None or is_afresh or not self.could_catch(child):
            return None
        error = self.codec.decode_error(child.error)
        if isinstance(error, NOT_THE_NODES_FAULT):
            return None
        with suppress(AttributeError):  # a frozen exception
            error.add_note(_FROM_THE_LOG)
        return error

    def _admit(self, tap: Tap, call: EffectCall) -> None:
        try:
            tap.admit(call)
        except LiveCallError as refusal:
            # Whoever catches it, no task may go on to a result that rests on the refusal.
            journal: Journal | None = self
            while journal is not None:
                journal.refusal = refusal
                journal = journal.run.parent.journal if journal.run.parent else None
            raise

    def _start(self, call: EffectCall, record: EffectRecord | None) -> Live:
        with self.writer.lock:
            if record is None or (record.fresh_on_retry and record.status == "forgotten"):
                starts = record.starts if record else 0
                stem = call.id if call.key is None else _stem(call)
                key = uuid_text(f"{self.writer.thread.seed}/{self.task.id}/{stem}/{starts}")
            else:
                key = record.idempotency_key
            args, lane = self.writer.pack(call.args, slot("args", self.task.node, call.name))
            flags = call.key, call.fresh_on_retry, call.at_most_once, lane
            self.check_open(self.is_over)
            self.writer.append(
                EffectStarted(
                    *self.place, call.id, call.name, args, call.digest, key, call.scope, *flags
                )
            )
            self.enter(call.id)
        return Live(call, key, time.perf_counter())

    def close(
        self, live: Live, outcome: Outcome, value: Tree = None, origin: Origin = "live"
    ) -> Flow[None]:
        """Log how a call ended."""
        call, ms = live.call, round((time.perf_counter() - live.began) * 1000, 3)
        with self.writer.lock:
            self.check_open()
            result, error, lane = None, value, 0
            if outcome == "returned":
                result, lane = self.writer.pack(value, slot("result", self.task.node, call.name))
                error = None
                self.note_result(self._numbers.get(call.id, 0))
            self.writer.append(
                EffectFinished(
                    *self.place, call.id, call.name, outcome, ms, result, error, origin, lane=lane
                )
            )
        yield Commit(self.writer)

    def check_open(self, too_late: bool = False) -> None:
        frame = self.writer.thread.frames.get(self.run.ns)
        if too_late or frame is None or frame.tasks.get(self.task.id) is not self.task:
            raise RuntimeError(
                f"A call outlived its task, {self.task.node!r}, and cannot be logged."
                " Wait for the threads and coroutines that a node starts before it returns."
            )

    def call_unlogged(self) -> None:
        """A router of an edit is about to make a call, which no event records."""

    def note_error(self, call: str, error: BaseException) -> BaseException:
        self._raised.append(_Raised(call, error, self._calls))
        return error

    def spoiled_by(self, error: BaseException, scope: str = "") -> list[str]:
        """The calls to make afresh now that `error` has failed an attempt of `scope`."""
        causes, contexts = causes_of(error, implicit=False), causes_of(error, implicit=True)
        # An error that was only being handled counts as caught, once another call has followed.
        calls = [
            call
            for call, raised, before in self._raised
            if id(raised) in (contexts if before == self._calls else causes)
        ]
        effects, children = dict(self.task.effects), self.task.children
        doubted = [(call.id, call.scope) for call in (self.setbacks | self.unanswered).values()]
        doubted += [
            (call, record.scope)
            for call, record in effects.items()
            if record.fresh_on_retry and record.status == "returned"
        ]
        doubted += [  # Nothing rests on these errors, so the subgraphs may as well go on.
            (call, children[call].scope)
            for call, before in self._failed_children.copy().items()
            if before >= self._last_fruitful
        ]
        calls += [call for call, where in doubted if not scope or self.is_inside(where, [scope])]
        failed = {call for call, child in list(children.items()) if child.error is not None}
        return [call for call in dict.fromkeys(calls) if call in effects or call in failed]

    def retry(self, error: BaseException, scope: str) -> None:
        """Part of this attempt failed and is about to run again."""
        self._afresh.update(self.spoiled_by(error, scope))


def _stem(call: EffectCall) -> str:
    return keyed(call.scope, call.name, call.key)


def keyed(scope: str, name: str, key: str | None) -> str:
    """The id of a keyed call. A key means the same to a node and to its error handler."""
    return short_id(f"{'' if scope == HANDLER else scope}/{name}#{key}")


def causes_of(error: BaseException, *, implicit: bool) -> set[int]:
    """The identities of an error and of those behind it."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        cause = stack.pop()
        if cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            stack += [cause.__cause__, cause.__context__ if implicit else None]
            if isinstance(cause, BaseExceptionGroup):
                stack += cause.exceptions
    return seen

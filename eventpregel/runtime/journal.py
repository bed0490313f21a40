"""The effects of one attempt: which are served from the log, and which are made and logged."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, EffectStarted, Origin, Outcome
from eventpregel.core.ids import short_id, uuid_text
from eventpregel.core.packing import slot
from eventpregel.core.projection import EffectRecord, Task
from eventpregel.core.trees import Tree
from eventpregel.log.ledger import Ledger, Segment
from eventpregel.runtime.children import Children
from eventpregel.runtime.claims import NAMES
from eventpregel.runtime.flow import Commit, Flow, Join
from eventpregel.runtime.items import Items
from eventpregel.runtime.questions import Questions
from eventpregel.runtime.scope import HANDLER
from eventpregel.runtime.signals import NOT_THE_NODES_FAULT, Paused

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


@attrs.frozen
class EffectCall:
    """One call of an effect, as the log knows it."""

    name: str
    scope: str
    args: Tree
    digest: str
    key: str | None = None
    fresh_on_retry: bool = False
    at_most_once: bool = False
    id: str = ""
    incidental: Collection[str] = ()  # arguments that a replay does not compare


class Served(NamedTuple):
    """An outcome that needs no call."""

    outcome: Outcome
    value: Tree


class Live(NamedTuple):
    """A call that is logged as started, and is now to be made."""

    call: EffectCall
    idempotency_key: str
    began: float


class Tap(Protocol):
    """Sits between a run and the outside world."""

    def prepare(self, ledger: Ledger, lineage: list[Segment]) -> None:
        """The run has opened, on the branch that is first in `lineage`."""

    def serve(self, call: EffectCall, task: Task) -> Served | None:
        """An outcome to use in place of making the call, if there is one."""

    def admit(self, call: EffectCall) -> None:
        """The call is about to be made. Raise to prevent that."""


class _Raised(NamedTuple):
    call: str
    error: BaseException
    calls_before: int


class Journal(Questions, Children):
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
        self.tools_to_retry: list[tuple[str, Any, str | None]] = []
        """The scope, call and key of each tool call whose `ToolNode` has raised."""
        self._inherited = list(task.effects.values())
        self._items = Items(self._inherited, has_failed=task.error is not None)
        self._held: dict[str, Future[None]] = {}
        self._doubts: dict[str, Paused] = {}
        self._calls = 0
        self._served: set[str] = set()
        self._raised: list[_Raised] = []
        self._afresh: set[str] = set()

    def follow(self, earlier: "Journal") -> None:
        """An attempt that timed out may have left calls running."""
        self.in_flight, self._held = earlier.in_flight, earlier._held
        self._counts[NAMES] = earlier._counts.get(NAMES, Counter())

    def enter(self, scope: str) -> None:
        if scope in self._claimed:  # A retry within the attempt: its first try is the past.
            written = self._items.written.copy().items()
            self._items = Items(list(self.task.effects.values()), has_failed=True)
            self._items.written = {a: by for a, by in written if not self.is_inside(by, [scope])}
        super().enter(scope)

    @property
    def uses_cache(self) -> bool:
        return self.run.cache is not None

    def is_inside(self, scope: str, calls: Collection[str]) -> bool:
        """Whether `scope` lies within one of these effects."""
        while scope not in calls and ("/" in scope or scope in self.task.effects):
            scope = scope.partition("/")[0] if "/" in scope else self.task.effects[scope].scope
        return scope in calls

    def identify(self, call: EffectCall) -> EffectCall:
        """The call with its id, which is the same in every attempt."""
        if call.key is None:
            what = f"{call.scope}/{call.name}/{call.digest}"
            again = self.abandoned.pop((call.scope, call.name, call.digest), None)
            found = again or self._unkeyed(call, self.count(call.scope, what))
        else:
            # A key stands for one call, until that call fails and the node itself tries again.
            found, failed = _stem(call), {raised.call for raised in self._raised}
            while (found in failed and found in self._claims(call.scope)) or (
                call.scope == HANDLER and self._was_retried_by_node(found)
            ):
                found = short_id(found)
        self.note_call(call.digest)
        self._claims(call.scope).add(found)
        return attrs.evolve(call, id=found)

    def _unkeyed(self, call: EffectCall, occurrence: int) -> str:
        stem = f"{call.scope}/{call.name}"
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

    def note_call(self, digest: str = "") -> None:
        self._calls += 1
        for call in list(self.unanswered.values()):
            if call.digest != digest:
                self.unanswered.pop(call.id, None)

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
        if (
            record
            and record.settled
            and not (call.id in self._afresh or self._items.is_stale(record))
        ):
            self._served.add(call.id)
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
        self._items.note_made(call.name, call.args, call.scope)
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
        return None if isinstance(error, NOT_THE_NODES_FAULT) else error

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

    def _confirm(self, call: EffectCall, record: EffectRecord | None) -> Served | None:
        """Ask before an at-most-once call that may already have been made."""
        if record is None and call.name in self._doubts:
            # The node caught it and tries again, as a retry loop of its own would.
            raise self._doubts[call.name]
        reason, earlier = "its outcome is unknown", record
        if record is None:
            reason, earlier = "it was made with other arguments", self._rival(call)
        elif record.status == "suspended":
            earlier = None
        elif record.status != "started":
            reason = "it raised an error, and may have taken effect all the same"
        if earlier is None:
            return None
        question = {
            "effect": call.name,
            "args": call.args,
            "reason": reason,
            "earlier_args": earlier.args,
            "idempotency_key": earlier.idempotency_key,
            "answer_with": "'call' to make the call, or {'result': value} to go on without it",
        }
        while True:
            try:
                answer = self.ask(f"{call.id}:{self.tries(call)}", question, bind=True)
            except Paused as doubt:
                if not self._is_aside():
                    self._doubts[call.name] = doubt
                raise
            if answer == "call":
                return None
            if type(answer) is dict and list(answer) == ["result"]:
                return Served("returned", answer["result"])

    def _rival(self, call: EffectCall) -> EffectRecord | None:
        """An earlier attempt's call of the same effect that this attempt has not come to."""
        effects = self.task.effects
        # Most are this attempt's own, and a task may make thousands.
        for other in filterfalse(self._claims(call.scope).__contains__, list(effects)):
            record = effects[other]
            if (
                record.name == call.name
                and record.status in ("started", "returned", "forgotten")
                and record.edits == self.writer.thread.edits
                and other not in self._claims(record.scope)
                and not self.is_inside(record.scope, self._served)
            ):
                return record
        return self._rival_in_subgraph(call)

    def _rival_in_subgraph(self, call: EffectCall) -> EffectRecord | None:
        """The same, in a subgraph that an earlier attempt of this task or of its callers ran."""
        for other, child in list(self.task.children.items()):
            if child.once and call.name in child.once and other not in self._claims(child.scope):
                record = EffectRecord(*child.once[call.name])
                is_served = self.is_inside(child.scope, self._served)
                if record.edits == self.writer.thread.edits and not is_served:
                    return record
        return self.run.parent.journal._rival_in_subgraph(call) if self.run.parent else None

    def call_unlogged(self) -> None:
        """A router of an edit is about to make a call, which no event records."""

    def tries(self, call: EffectCall) -> int:
        """How often the call has been started, in all attempts."""
        record = self.task.effects.get(call.id)
        return record.starts if record else 0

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
        calls += [call for call, where in doubted if not scope or self.is_inside(where, [scope])]
        return [call for call in dict.fromkeys(calls) if call in effects or call in children]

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

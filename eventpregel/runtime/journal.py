"""The effects of one attempt: which are served from the log, and which are made and logged."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, EffectStarted, Origin, Outcome
from eventpregel.core.ids import short_id, uuid_text
from eventpregel.core.packing import slot
from eventpregel.core.projection import EffectRecord, Task
from eventpregel.core.trees import Tree
from eventpregel.runtime.calls import EffectCall, Live, Served, Tap
from eventpregel.runtime.claims import NAMES
from eventpregel.runtime.flow import Commit, Flow, Join
from eventpregel.runtime.scope import HANDLER
from eventpregel.runtime.setbacks import Setbacks
from eventpregel.runtime.signals import Abort

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


class Journal(Setbacks):
    is_replay = False
    is_over = False
    is_stopping = False
    refusal: Exception | None = None

    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self.in_flight: dict[Future[Any], Any] = {}
        """What runs beside the node, each with its asyncio task, or None if it blocks."""
        self.loose_ends: list[Callable[[], Flow[None]]] = []
        """To run when the attempt ends, unless it is cancelled: they log streams left open."""
        self.abandoned: dict[tuple[str, str, str], str] = {}
        """The ids of at-most-once calls that were cancelled midway, by scope, name and digest."""
        self._inherited = dict(task.effects)
        self._held: dict[str, Future[None]] = {}

    def follow(self, earlier: "Journal") -> None:
        """An attempt that timed out may have left calls running."""
        self.in_flight, self._held = earlier.in_flight, earlier._held
        self._counts[NAMES] = earlier._counts.get(NAMES, Counter())

    @property
    def uses_cache(self) -> bool:
        return self.run.cache is not None

    def identify(self, call: EffectCall) -> EffectCall:
        """The call with its id, which is the same in every attempt."""
        if call.key is None:
            again = self.abandoned.pop((call.scope, call.name, call.digest), None)
            found = again or self._next_unkeyed(call)
        else:
            # A key stands for one call, until that call fails and the node itself tries again.
            found, failed = _stem(call), {raised.call for raised in self._raised}
            while (found in failed and found in self._claims(call.scope)) or (
                call.scope == HANDLER and self._was_retried_by_node(found)
            ):
                found = short_id(found)
        self.note_action(self.note_call(call.digest))
        self._claims(call.scope).add(found)
        return attrs.evolve(call, id=found)

    def _next_unkeyed(self, call: EffectCall) -> str:
        what = f"{call.scope}/{call.name}{call.after}/{call.digest}"
        while True:
            found = self._unkeyed(call, self.count(call.scope, what))
            if found not in self._claims(call.scope):  # Else a call that swapped has taken it.
                return found

    def _unkeyed(self, call: EffectCall, occurrence: int) -> str:
        stem = f"{call.scope}/{call.name}{call.after}"
        found = short_id(f"{stem}/{call.digest}/{occurrence}")
        if found not in self.task.effects:
            for former in self._former_digests.get(call.digest, ()):
                if (earlier := short_id(f"{stem}/{former}/{occurrence}")) in self.task.effects:
                    return earlier
            if call.may_swap:
                alike = self._logged_alike.get((call.scope, call.name, call.digest), ())
                return next((each for each in alike if each not in self._claims(call.scope)), found)
        return found

    @cached_property
    def _logged_alike(self) -> dict[tuple[str, str, str], list[str]]:
        """The ids of the calls of earlier attempts, by scope, name and digest."""
        alike: dict[tuple[str, str, str], list[str]] = {}
        for call, record in self._inherited.items():
            alike.setdefault((record.scope, record.name, record.digest), []).append(call)
        return alike

    @cached_property
    def _former_digests(self) -> dict[str, list[str]]:
        """By today's digest: those that earlier attempts logged, before a class changed."""
        formers: dict[str, list[str]] = {}
        for logged, args in {r.digest: r.args for r in self._inherited.values()}.items():
            if (today := self.digest_today(args)) != logged:
                formers.setdefault(today, []).append(logged)
        return formers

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

    def _admit(self, tap: Tap, call: EffectCall) -> None:
        try:
            tap.admit(call)
        except LiveCallError as refusal:
            self.abort(refusal)

    def abort(self, error: Exception) -> NoReturn:
        journal: Journal | None = self
        while journal is not None:
            journal.refusal = error
            journal = journal.run.parent.journal if journal.run.parent else None
        raise Abort(error)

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

    def call_unlogged(self) -> None:
        """A router of an edit is about to make a call, which no event records."""


def _stem(call: EffectCall) -> str:
    return keyed(call.scope, call.name, call.key)


def keyed(scope: str, name: str, key: str | None) -> str:
    """The id of a keyed call. A key means the same to a node and to its error handler."""
    return short_id(f"{'' if scope == HANDLER else scope}/{name}#{key}")

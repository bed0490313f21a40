"""What one attempt of a task does to the log before it ends: effects, questions and subgraphs.

A task may run many times. Its record in the projection holds what earlier attempts did, and the
journal matches each call of this attempt against that record.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from eventpregel.core.commands import MISSING, Interrupt
from eventpregel.core.deltas import same
from eventpregel.core.digest import digest
from eventpregel.core.errors import QuestionChangedError
from eventpregel.core.events import EffectFinished, EffectStarted, InterruptRaised, Origin, Outcome
from eventpregel.core.ids import long_id, short_id, uuid_text
from eventpregel.core.packing import pack, slot
from eventpregel.core.projection import EffectRecord, Question, Task
from eventpregel.core.trees import Tree
from eventpregel.log.ledger import Ledger, Segment
from eventpregel.runtime.flow import Commit, Flow
from eventpregel.runtime.signals import GraphInterrupt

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

    def serve(self, call: EffectCall) -> Served | None:
        """An outcome to use in place of making the call, if there is one."""

    def admit(self, call: EffectCall) -> None:
        """The call is about to be made. Raise to prevent that."""


class Asked(NamedTuple):
    question: Question
    aside: bool  # from a coroutine of its own, which may have overtaken another


class Journal:
    is_replay = False

    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        self.run, self.task, self.attempt = run, task, attempt
        self.codec = run.codec
        self.writer = run.writer
        self.place = (run.ns, run.frame.step + 1, task.id, task.node)
        self.claimed: dict[str, set[str]] = {}
        """By scope: the ids of the calls, questions and subgraphs that this attempt has met."""
        self.asked: list[Asked] = []
        self.lane: object = None  # the asyncio task in which the node itself runs
        self.in_flight: dict[Future[Any], Any] = {}  # each with the event loop that it needs
        self._counts: dict[str, Counter[str]] = {}
        self._raised: list[tuple[str, BaseException]] = []
        self._afresh: set[str] = set()

    @property
    def uses_cache(self) -> bool:
        return self.run.cache is not None

    def count(self, scope: str, what: str) -> int:
        """How many times `what` has come up in `scope` before."""
        with self.writer.lock:
            counts = self._counts.setdefault(scope, Counter())
            counts[what] += 1
            return counts[what] - 1

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""
        self._counts.pop(scope, None)
        self.claimed.pop(scope, None)

    def _claims(self, scope: str) -> set[str]:
        return self.claimed.setdefault(scope, set())

    def pack(self, tree: Tree, name: str) -> Tree:
        return pack(tree, self.writer.thread.recent, name) if self.writer.durable else tree

    # Effects

    def identify(self, call: EffectCall) -> EffectCall:
        """The call with its id, which is the same in every attempt."""
        if call.key is None:
            what = f"{call.name}/{call.digest}"
            what += f"/{self.count(call.scope, what)}"
        else:
            what = f"{call.name}#{call.key}"
        call = attrs.evolve(call, id=short_id(f"{call.scope}/{what}"))
        self._claims(call.scope).add(call.id)
        return call

    def open(self, call: EffectCall) -> Flow[Served | Live]:
        """Serve the call from the log, or log that it starts."""
        record = self.task.effects.get(call.id)
        if record and record.status in ("returned", "raised") and call.id not in self._afresh:
            return Served("returned" if record.status == "returned" else "raised", record.value)
        self._afresh.discard(call.id)
        tap = self.run.session.tap
        origin: Origin = "reused"
        served = tap.serve(call) if tap else None
        if served is None and call.at_most_once:
            served, origin = self._confirm(call, record), "answered"
        if served is None and tap:
            tap.admit(call)
        live = self._start(call, record)
        if served is not None:
            yield from self.close(live, *served, origin)
            return served
        yield Commit(self.writer)
        return live

    def _start(self, call: EffectCall, record: EffectRecord | None) -> Live:
        with self.writer.lock:
            if record is None or (record.fresh_on_retry and record.status == "forgotten"):
                starts = record.starts if record else 0
                key = uuid_text(f"{self.writer.thread.seed}/{self.task.id}/{call.id}/{starts}")
            else:
                key = record.idempotency_key
            args = self.pack(call.args, slot("args", self.task.node, call.name))
            flags = call.key, call.fresh_on_retry, call.at_most_once
            self._check_open()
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
            self._check_open()
            result = error = None
            if outcome == "returned":
                result = self.pack(value, slot("result", self.task.node, call.name))
            else:
                error = value
            self.writer.append(
                EffectFinished(*self.place, call.id, call.name, outcome, ms, result, error, origin)
            )
        yield Commit(self.writer)

    def _check_open(self) -> None:
        frame = self.writer.thread.frames.get(self.run.ns)
        if frame is None or frame.tasks.get(self.task.id) is not self.task:
            raise RuntimeError(
                f"An effect outlived its task, {self.task.node!r}, and cannot be logged."
                " Wait for the threads and coroutines that a node starts before it returns."
            )

    def _confirm(self, call: EffectCall, record: EffectRecord | None) -> Served | None:
        """Ask before an at-most-once call that may already have been made."""
        reason, earlier = "its outcome is unknown", record
        if record is None:
            reason, earlier = "it was made with other arguments", self._rival(call)
        elif record.status != "started":
            earlier = None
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
            answer = self.ask(f"{call.id}:{earlier.starts}", question, bind=True)
            if answer == "call":
                return None
            if type(answer) is dict and list(answer) == ["result"]:
                return Served("returned", answer["result"])

    def _rival(self, call: EffectCall) -> EffectRecord | None:
        for other, record in list(self.task.effects.items()):
            if (
                (record.scope, record.name) == (call.scope, call.name)
                and other not in self._claims(call.scope)
                and record.status in ("started", "returned")
                and record.edits == self.writer.thread.edits
            ):
                return record
        return None

    def note_error(self, call: str, error: BaseException) -> BaseException:
        self._raised.append((call, error))
        return error

    def spoiled_by(self, error: BaseException, scope: str = "") -> list[str]:
        """The calls to make afresh now that `error` has failed an attempt of `scope`."""
        causes = {id(cause) for cause in _causes(error)}
        calls = [call for call, raised in self._raised if id(raised) in causes]
        effects = dict(self.task.effects)

        def is_within(path: str) -> bool:
            while path != scope and path in effects:
                path = effects[path].scope
            return path == scope or not scope

        calls += [
            call
            for call, record in effects.items()
            if record.fresh_on_retry and record.status == "returned" and is_within(record.scope)
        ]
        return [call for call in dict.fromkeys(calls) if call in effects]

    def retry(self, error: BaseException, scope: str) -> None:
        """Part of this attempt failed and is about to run again."""
        self._afresh.update(self.spoiled_by(error, scope))

    # Questions

    def ask(self, scope: str, value: Tree, *, bind: bool) -> Tree:
        """The answer to this question, or `GraphInterrupt` if it has none yet."""
        fingerprint = digest(value)
        with self.writer.lock:
            claims, edits = self._claims(scope), self.writer.thread.edits
            known = [q for q in self.task.questions.values() if q.scope == scope]
            free = [q for q in known if q.id not in claims and q.status != "replaced"]
            found = next((q for q in free if q.digest == fingerprint), None)
            if found is None and free:
                first = free[0]
                loose = first.status == "answered" and first.alone and first.edits < edits
                found = first if loose or not bind else None
            if found is None:
                twins = sum(q.digest == fingerprint for q in known) + self.count(scope, fingerprint)
                new_id = long_id(f"{self.task.id}/{scope}/{fingerprint}/{twins}")
                found = Question(new_id, scope, value, fingerprint, True, -1)
            claims.add(found.id)
            if found.status == "answered":
                return found.answer
            self.asked.append(Asked(found, self._is_aside()))
        raise GraphInterrupt((Interrupt(self.codec.decode(found.value), found.id),))

    def _is_aside(self) -> bool:
        return self.lane is not None and current_task() not in (None, self.lane)

    def suspend(self) -> QuestionChangedError | None:
        """Log this attempt's open questions. Returns an error if one displaced an answer."""
        changed = None
        per_scope = Counter(asked.question.scope for asked in self.asked)
        with self.writer.lock:
            for question, aside in sorted(self.asked, key=lambda asked: asked.question.id):
                if question.edits == self.writer.thread.edits:
                    continue  # logged before, and still listed
                is_new = question.id not in self.task.questions
                stale = self._unclaimed(question.scope) if is_new and not aside else []
                if answered := next((q for q in stale if q.status == "answered"), None):
                    values = map(self.codec.decode, (answered.value, question.value))
                    if answered.edits == self.writer.thread.edits:
                        changed = changed or QuestionChangedError(self.task.node, *values)
                value = self.pack(question.value, slot("question", self.task.node))
                alone = per_scope[question.scope] == 1 and not aside
                about = question.digest, question.scope, self.attempt, alone, [q.id for q in stale]
                ns, step, task, node = self.place
                self.writer.append(
                    InterruptRaised(ns, step, task, node, question.id, value, *about)
                )
        return changed

    def _unclaimed(self, scope: str) -> list[Question]:
        return [
            q
            for q in self.task.questions.values()
            if q.scope == scope and q.status != "replaced" and q.id not in self._claims(scope)
        ]

    # Subgraphs

    def claim_child(self, scope: str, name: str, given: Tree = MISSING) -> str:
        """The id of this call of a subgraph: that of an earlier attempt's, if there was one."""
        with self.writer.lock:
            claims, graphs = self._claims(scope), self.writer.thread.graphs
            free = [
                (call, child)
                for call, child in self.task.children.items()
                if child.scope == scope
                and call not in claims
                and graphs[child.graph].outline["name"] == name
            ]
            # Concurrent calls may come in any order, and an edit may have changed the input.
            call = next((call for call, child in free if same(child.input, given)), None)
            if call is None:
                call = free[0][0] if free else str(len(self.task.children))
            claims.add(call)
            return call


def current_task() -> object:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except RuntimeError:
        return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        cause = stack.pop()
        if cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            stack += [cause.__cause__, cause.__context__]
            if isinstance(cause, BaseExceptionGroup):
                stack += cause.exceptions

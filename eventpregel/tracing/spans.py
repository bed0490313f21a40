"""From a thread's events to spans: a run holds its nodes' attempts, and each of those its calls.

Each run of the root graph is one trace. Ids come from the hashes of events, so a span has the same
id whenever it is sent, and from whichever copy of the log.

Some work never gets an event that ends it: a node is cancelled, or a process is killed. Such a span
ends with the one around it, and a run whose process died ends at its last event.
"""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any, Final, TypeAlias

import attrs

from eventpregel.audit.summaries import actor_of
from eventpregel.audit.usage import Usage, spent
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.ids import short_id
from eventpregel.core.joins import is_join
from eventpregel.core.projection import EffectRecord, Projection
from eventpregel.core.values.plain import class_name, plain
from eventpregel.core.values.trees import Tree
from eventpregel.log.database import Row
from eventpregel.log.event import resolve
from eventpregel.runtime.calls.builtins import CHANCE
from eventpregel.tracing.calls import describe

Key: TypeAlias = tuple[str, ...]
"""A run's namespace; with a task, that task's attempt; and with a call as well, that call."""

_ROOT: Final = ("",)
_MICROSECOND: Final = timedelta(microseconds=1)
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)


@attrs.frozen
class Selection:
    """Which runs are wanted, by when they started, and whether with their content."""

    since: datetime | None = None
    until: datetime | None = None
    experiments: bool = False
    content: bool = False

    def takes(self, started: datetime, *, is_experiment: bool) -> bool:
        is_in_time = (self.since or started) <= started <= (self.until or started)
        return is_in_time and (self.experiments or not is_experiment)


@attrs.define(eq=False)
class Span:
    """Times are nanoseconds since the epoch. An attribute that is None is not sent."""

    name: str
    trace_id: int
    id: int
    parent: "Span | None"
    start: int
    attributes: dict[str, Any]
    end: int = 0
    is_client: bool = False
    error: str | None = None  # a description, which may be empty
    events: list[tuple[str, int, dict[str, Any]]] = attrs.Factory(list)
    inside: dict[Key, None] = attrs.Factory(dict)  # the spans that are open in it
    call: tuple[EffectRecord, Usage | None, bool] | None = None  # what `describe` is to be given
    first_child: int | None = None  # when that started


class SpanBuilder:
    """Takes the events of one thread in order, and gives each span as it ends."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._open: dict[Key, Span] = {}
        self._planned: dict[str, int] = {}  # by namespace: since when its tasks could run
        self._numbers, self._run_hash = count(), ""
        self._now = 0
        self.run_offset: int | None = None
        """Where the open run began. A new builder that starts there gives the same spans."""

    def add(self, row: Row, body: ev.Body, after: Projection) -> Iterator[Span]:
        is_root_start = type(body) is ev.RunStarted and not body.ns
        if is_root_start or isinstance(body, ev.Branched | ev.StateEdited | ev.GraphMigrated):
            yield from self.crashed()
        at = datetime.fromisoformat(row.at)
        # Within a run, time never goes back, whatever the clock did.
        self._now = max(self._now if self._open else 0, (at - _EPOCH) // _MICROSECOND * 1000)
        if is_root_start and self._selection.takes(at, is_experiment=after.is_experiment):
            self.run_offset, self._run_hash, self._numbers = row.offset, row.hash, count()
        if self.run_offset is not None:
            yield from self._in_a_run(row, body, after)

    def crashed(self) -> Iterator[Span]:
        """The open run, if there is one, will get no more events."""
        if self._open:
            self._open[_ROOT].error = ""
            self._open[_ROOT].attributes["error.type"] = "crashed"
            yield from self._close(_ROOT, "crashed")

    def _in_a_run(self, row: Row, body: ev.Body, after: Projection) -> Iterator[Span]:
        match body:
            case ev.RunStarted():
                yield from self._close((body.ns,), "unfinished")
                self._start_run(row, body, after)
            case ev.StepPlanned():
                self._planned[body.ns] = self._now
            case ev.RunEnded() if (body.ns,) in self._open:
                self._fail(self._open[body.ns,], body.error if body.status == "failed" else None)
                yield from self._close((body.ns,), body.status)
            case ev.EffectStarted() if body.name not in CHANCE:
                yield from self._close((body.ns, body.task, body.call), "unfinished")
                self._start_call(row, body, after)
            case ev.EffectFinished() if body.name not in CHANCE:
                yield from self._end_call(row, body, after)
            case ev.TaskWrote() | ev.TaskFailed() if body.node != START:
                yield from self._end_node(row, body, after)
            case ev.InterruptRaised(task=str(task)):
                # Its span is closed with the run's, as more of its questions may follow.
                node = self._node(row, body.ns, task, after)
                question = self._content({"eventpregel.question": resolve(body, after)["value"]})
                node.events.append(("eventpregel.asked", self._now, question))
                node.end = self._now
            case ev.InterruptAnswered():
                answer = self._content({"eventpregel.answer": resolve(body, after)["answer"]})
                self._open[_ROOT].events.append(("eventpregel.answered", self._now, answer))

    def _begin(self, key: Key, name: str, parent: Span | None, start: int, row: Row) -> Span:
        span_id = int(short_id(f"{self._run_hash}/{next(self._numbers)}"), 16)
        about = {"gen_ai.conversation.id": row.thread, "eventpregel.offset": row.offset}
        span = Span(name, int(self._run_hash[:32], 16), span_id, parent, start, about)
        if parent is not None:
            parent.inside[key] = None
            parent.first_child = parent.first_child or start
        self._open[key] = span
        return span

    def _close(self, key: Key, status: str) -> Iterator[Span]:
        if (span := self._open.pop(key, None)) is None:
            return
        span.end = 0 if span.inside else span.end
        for inner in list(span.inside):
            yield from self._close(inner, "unfinished" if status in ("done", "failed") else status)
        if span.parent is not None:
            del span.parent.inside[key]
        if len(key) == 1:
            self._planned.pop(key[0], None)
        if key == _ROOT:
            self.run_offset = None
        if span.call is not None:
            self._describe(span, *span.call)
        span.end, span.attributes["eventpregel.status"] = span.end or self._now, status
        yield span

    def _start_run(self, row: Row, body: ev.RunStarted, after: Projection) -> None:
        name, parent = after.graphs[body.graph].outline["name"], None
        if body.caller:
            ns, task, _, scope = body.caller
            parent = self._around(row, ns, task, scope, after)
        span = self._begin((body.ns,), f"invoke_workflow {name}", parent, self._now, row)
        self._planned[body.ns] = self._now
        given = resolve(body, after)["input"]
        span.attributes |= {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": name,
            "eventpregel.resumed": body.mode != "input",
            "eventpregel.experiment": after.is_experiment,
            **self._content({"eventpregel.input": given, "eventpregel.actor": actor_of(body)}),
        }

    def _node(self, row: Row, ns: str, task: str, after: Projection) -> Span:
        """No event starts an attempt, so its span opens with the first that is about it."""
        if (ns, task) not in self._open:
            frame = after.frames[ns]
            run, node = self._open.get((ns,), self._open[_ROOT]), frame.tasks[task].node
            span = self._begin((ns, task), node, run, self._planned.get(ns, self._now), row)
            span.attributes |= {"eventpregel.node": node, "eventpregel.step": frame.step + 1}
        return self._open[ns, task]

    def _around(self, row: Row, ns: str, task: str, scope: str, after: Projection) -> Span:
        """The call that a scope is inside, or else the node."""
        call = self._open.get((ns, task, scope.partition("/")[0]))
        return call or self._node(row, ns, task, after)

    def _end_node(
        self, row: Row, body: ev.TaskWrote | ev.TaskFailed, after: Projection
    ) -> Iterator[Span]:
        span = self._node(row, body.ns, body.task, after)
        began = min(self._now - int(body.ms * 1e6), span.first_child or self._now)
        span.start, span.end = max(span.start, began), self._now
        span.attributes["eventpregel.attempt"] = body.attempt
        if isinstance(body, ev.TaskFailed):
            self._fail(span, body.error)
        elif self._selection.content:
            writes = [list(w) for w in resolve(body, after)["writes"] if not is_join(w[0])]
            span.attributes |= self._content({"eventpregel.writes": writes})
        status = "failed" if isinstance(body, ev.TaskFailed) else "done"
        yield from self._close((body.ns, body.task), status)

    def _start_call(
        self, row: Row, body: ev.EffectStarted | ev.EffectFinished, after: Projection
    ) -> Span:
        record = after.frames[body.ns].tasks[body.task].effects[body.call]
        parent = self._around(row, body.ns, body.task, record.scope, after)
        span = self._begin((body.ns, body.task, body.call), body.name, parent, self._now, row)
        span.call = record, None, False
        return span

    def _end_call(self, row: Row, body: ev.EffectFinished, after: Projection) -> Iterator[Span]:
        key = body.ns, body.task, body.call
        span = self._open.get(key) or self._start_call(row, body, after)
        record = after.frames[body.ns].tasks[body.task].effects[body.call]
        span.call = record, spent(body, after), body.origin == "live"
        span.attributes["eventpregel.origin"] = body.origin
        if body.outcome in ("raised", "unstorable"):
            self._fail(span, body.error)
        elif body.failed:
            code = record.value.get("status") if type(record.value) is dict else None
            span.attributes["error.type"] = str(code) if type(code) is int else "_OTHER"
            span.error = ""
        status = "done" if span.error is None else "failed"
        yield from self._close(key, "paused" if body.outcome == "suspended" else status)

    def _describe(
        self, span: Span, record: EffectRecord, used: Usage | None, is_live: bool
    ) -> None:
        span.name, attributes, content, span.is_client = describe(record, used, is_live=is_live)
        span.attributes |= attributes
        if self._selection.content:
            span.attributes |= {name: _as_text(value) for name, value in content().items()}

    def _fail(self, span: Span, error: Tree) -> None:
        if error is not None:  # Its message may quote anything, so it is content.
            span.attributes["error.type"] = class_name(error)
            span.error = error.get("message", "") if self._selection.content else ""

    def _content(self, trees: Mapping[str, Tree]) -> dict[str, Any]:
        wanted = trees.items() if self._selection.content else ()
        return {name: _as_text(plain(tree)) for name, tree in wanted}


def _as_text(value: Any) -> str | None:
    """An attribute cannot nest, so the conventions ask for JSON."""
    return value if value is None or type(value) is str else json.dumps(value, ensure_ascii=False)

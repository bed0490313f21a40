"""Running today's code for a thread's interrupted tasks, as far as they had got.

A resume runs each of them again from its top, so this runs no code that a resume would not. It
uses the rules of a live run on a copy of the thread, isolated as an experiment is. Finished calls
are served, and the task is stopped at any other call, or once it has come to all that it had done.

The body of a call is where real I/O belongs, and isolation cannot see all of that. So a body is run
only as in any experiment: for the subgraph inside it. Whatever else it did stays *unchecked*.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, TypeAlias

from eventpregel.core.calls.decision import HANDLER, Call, Serve, decide
from eventpregel.core.calls.evidence import evidence
from eventpregel.core.calls.scopes import calls_around
from eventpregel.core.errors import GraphChangedError, LiveCallError, StoredTypeError
from eventpregel.core.events import Body, Origin
from eventpregel.core.fold import fold
from eventpregel.core.projection import (
    IMPORTED,
    EffectRecord,
    Frame,
    Projection,
    Question,
    SubgraphRecord,
    Task,
)
from eventpregel.core.values.deltas import same
from eventpregel.core.values.plain import brief
from eventpregel.core.values.trees import Tree
from eventpregel.log.writer import Writer
from eventpregel.runtime import bridge
from eventpregel.runtime.control_flow import Abort, GraphInterrupt, Paused
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.execution.changes import Problem
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.execution.lifecycle import isolate_experiments, new_scheduler
from eventpregel.runtime.execution.node import run_attempt
from eventpregel.runtime.execution.start import apply_pending_update
from eventpregel.runtime.execution.subgraph import call_subgraph
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.protocol import (
    Answer,
    CallOutcome,
    Position,
    RecordedResult,
    StartedCall,
)
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.options import Options
from eventpregel.runtime.state.run import Run, Session

Done: TypeAlias = EffectRecord | Question | SubgraphRecord

_CALL_CURE = (
    "If the effect was renamed, migrate with --rename-effect. Otherwise a resume makes the new"
    " call, or asks first if it may be a repeat: restore the code, or migrate with --force."
)
_QUESTION_CURE = "An answer holds only for the question that was shown. Restore it, or accept that."
_UNCHECKED_CURE = (
    "If a call there was renamed, a resume would repeat it: migrate with --rename-effect. Once you"
    " have made sure of the names, give --allow-unchecked."
)


class _Scratch(Writer):
    durable = True  # so that values are encoded as they are in the log

    def _record(self, body: Body) -> None:
        fold(self.projection, body)


def interrupted(projection: Projection, ns: str = "") -> list[Task]:
    """The tasks that have something to lose. An import holds no calls to compare with."""
    frame = projection.frames[ns]
    if IMPORTED in projection.graphs[frame.graph].outline:
        return []
    return [
        task
        for task in frame.unfinished()
        if task.effects or task.questions or task.children
        if all(question.scope != IMPORTED for question in task.questions.values())
    ]


def rehearse(
    program: Program, options: Options, projection: Projection, *, is_async: bool
) -> Flow[list[Problem]]:
    problems: list[Problem] = []
    run = Run(program, options, new_scheduler(options, is_async=is_async))
    subgraphs = partial(call_subgraph, go_on=partial(_subgraph, problems))
    writer = _Scratch(projection.copy())
    run.attach(Session(writer, recorder=_Recorder, subgraphs=subgraphs, is_experiment=True))
    run.enter(writer.projection.root)
    run.frame.last_step = run.frame.step + 2 + options.limit
    if (langchain := bridge.langchain()) is not None:
        run.observer = langchain.observe(run, None)
    if is_async:
        asyncio.get_running_loop().set_exception_handler(_report_unless_stopped)
    isolate_experiments()
    try:
        yield from _tasks(run, problems)
    finally:
        run.scheduler.close()
    return problems


def _report_unless_stopped(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A stopped node leaves futures that nobody awaits. The loop is the rehearsal's own."""
    if not isinstance(context.get("exception"), Abort | Paused):
        loop.default_exception_handler(context)


def _subgraph(problems: list[Problem], run: Run) -> Flow[Result]:
    yield from _tasks(run, problems)
    assert run.caller is not None
    recorder = run.caller.own_recorder
    assert isinstance(recorder, _Recorder)
    if run.frame.caller[2] in recorder.earlier_subgraphs:
        recorder.has_caught_up = True
    else:
        recorder.new_subgraphs.append(run.program.name)
    recorder.stop(run.caller.path, run.caller.position.in_order)


def _tasks(run: Run, problems: list[Problem]) -> Flow[None]:
    run.executor = None
    apply_pending_update(run, inherited=True)
    for task in interrupted(run.writer.projection, run.ns):
        has_handler = task.handling and run.program.nodes[task.node].handler is not None
        attempt = Attempt(run, task, 1, run.codec.decode_error(task.error) if has_handler else None)
        recorder = attempt.recorder
        assert isinstance(recorder, _Recorder)
        recorder.is_handling = has_handler
        if recorder.is_through():
            continue
        ending: BaseException | None = None
        try:
            yield from run_attempt(attempt)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            ending = error
        if problem := next(_differences(recorder, run.frame, ending), None):
            problems.append(problem)


class _Recorder(CallRecorder):
    """It starts no call. It notes which new ones the node wants, and which old ones are left."""

    is_handling = False
    has_caught_up = False
    """Whether it has come to a place where the task really was: beyond it, nothing is known."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.new_calls: list[Call] = []
        self.new_subgraphs: list[str] = []
        self.earlier_subgraphs = dict(self.task.children)  # before a new call displaces one
        self._confirmed: set[str] = set()
        self._released: set[str] = set()
        self._entered: set[str] = set()  # the calls whose bodies run, for their subgraphs

    def begin(self, call: Call, position: Position) -> Flow[RecordedResult | StartedCall]:
        yield from ()
        with self.writer.lock:
            if isinstance(decide(call, evidence(self.calls, call)), Serve):
                served = self.serve(call.id)
                if served.outcome == "returned":
                    self._check_result(served.value)
                if not self.is_through():
                    return served
            elif self._waits_in_subgraph(call.id):
                self._entered.add(call.id)
                key = self.task.effects[call.id].idempotency_key
                return StartedCall(call, key, 0, is_isolated=True)
            elif self._confirms(call) or call.id in self.task.effects:
                self.has_caught_up = True
            else:
                self.new_calls.append(call)
        self.stop(call.scope, position.in_order)

    def _waits_in_subgraph(self, call: str) -> bool:
        record = self.task.effects.get(call)
        return (record is not None and record.status == "suspended") and any(
            call in calls_around(self.task, child.scope)
            for child in self.earlier_subgraphs.values()
            if child.values is None and not child.is_displaced
        )

    def end(self, started: StartedCall, ending: CallOutcome, origin: Origin = "live") -> Flow[None]:
        """An entered call that did not pause has missed its subgraph. The node must not go on."""
        yield from ()
        if ending.outcome == "raised":
            error = self.codec.decode_error(ending.value)
            assert isinstance(error, Exception)
            self.activity.abort(error)
        if ending.outcome != "suspended":
            raise Abort(Paused())

    def _check_result(self, tree: Tree) -> None:
        try:
            self.codec.decode(tree)
        except StoredTypeError as error:
            self.activity.abort(error)

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Answer:
        answer = super().ask(scope, value, schema, bind=bind, aside=aside)
        if self.is_through():
            self.stop(scope, not aside)
        return answer

    def stop(self, scope: str, in_order: bool) -> NoReturn:
        """Code beside the node's own, such as a tool, only pauses, so that its siblings go on."""
        if in_order and scope.partition("/")[0] not in self._entered:
            raise Abort(Paused())  # which the node cannot catch
        self.activity.hold_back(pause := Paused())
        raise pause

    def release(self, call: Call) -> None:
        self._released.add(call.id)
        super().release(call)

    def has_come_to(self, call: str, scope: str) -> bool:
        return call in self._released or self.calls.is_current(call, scope)

    def awaits_claims(self) -> bool:
        return not self.is_through()

    def may_cache(self, *, is_first_attempt: bool) -> bool:
        return False

    def _confirms(self, call: Call) -> bool:
        """Whether the engine has asked a person about this very call."""
        found = {
            asked.id
            for asked in self.task.questions.values()
            if asked.is_confirmation and asked.value["effect"] == call.name
            if "varies" in asked.value or same(asked.value["args"], call.args)
        }
        self._confirmed |= found
        return bool(found)

    # What the task had done, and this attempt has not come to

    def runs(self, scope: str) -> bool:
        """Whether this attempt runs the code of a scope."""
        scope = scope.partition("/")[0]  # A subgraph that keeps no log is part of its caller.
        return scope in self._entered or scope == (HANDLER if self.is_handling else "")

    def is_through(self) -> bool:
        with self.writer.lock:
            return not any(self.left())

    def left(self) -> Iterator[Done]:
        """Newest first. What lies inside a call does not count, unless that was entered."""
        for asked in reversed(self.task.questions.values()):
            if self.runs(asked.scope.split(":", 2)[-1]) and self._is_left(asked):
                yield asked
        for call, record in reversed(self.task.effects.items()):
            if self.runs(record.scope) and not self.has_come_to(call, record.scope):
                yield record
        for call in self.calls.unclaimed.subgraphs():
            child = self.earlier_subgraphs[call]
            if self.runs(child.scope) and not (child.is_displaced or child.error):
                yield child

    def _is_left(self, asked: Question) -> bool:
        if asked.is_confirmation:
            return asked.status == "open" and asked.id not in self._confirmed
        return asked in self.questions.unclaimed(asked.scope)


def _differences(
    recorder: _Recorder, frame: Frame, ending: BaseException | None
) -> Iterator[Problem]:
    """The most telling first. `ending` is None if the node ran to its end."""
    task, left = recorder.task, list(recorder.left())[::-1]
    node, known = f"node {task.node!r}", {record.name for record in task.effects.values()}
    changes = [each for each in left if isinstance(each, EffectRecord) and not each.read_only]
    for call in (call for call in recorder.new_calls if call.name not in known):
        yield from (_changed_call(node, call, old) for old in changes if old.digest == call.digest)
    is_stopped = isinstance(ending, GraphInterrupt | BaseExceptionGroup)
    if ending is not None and not is_stopped and not recorder.activity.causes(ending):
        yield _failure(node, ending)

    # After an edit a task may rightly do otherwise, and after a failure it may call afresh.
    left = [each for each in left if each.edits == recorder.writer.projection.edits]
    left = [each for each in left if getattr(each, "status", None) != "forgotten"]
    questions = [each for each in left if isinstance(each, Question)]
    asked = [each.question for each in recorder.questions.asked.values()]
    for new in (each for each in asked if each.id not in task.questions):
        for was in (each for each in questions if not each.is_confirmation):
            detail = f"It was {brief(was.value)}, and would be {brief(new.value)}."
            summary = f"has a question that {node} would now ask differently"
            yield Problem("question", summary, _QUESTION_CURE, detail)
    has_caught_up = recorder.has_caught_up or any(each.id in task.questions for each in asked)
    if not has_caught_up and ending is None:
        projection = recorder.writer.projection
        waiting = (each.question for each in projection.waiting(frame, task))  # at any depth
        for was in (each for each in waiting if each.edits == projection.edits):
            summary = f"waits on a question that {node} would no longer ask"
            yield Problem("question", summary, _QUESTION_CURE, f"It was {brief(was.value)}.")
        return
    if not has_caught_up and not all(isinstance(e, EffectRecord) and e.read_only for e in left):
        yield from _detours(node, recorder, [r for r in left if isinstance(r, EffectRecord)])
    yield from _unchecked(node, recorder)


def _detours(node: str, recorder: _Recorder, calls: list[EffectRecord]) -> Iterator[Problem]:
    """What the task would do in place of, or ahead of, what it had done."""
    for call in recorder.new_calls:
        yield from (_changed_call(node, call, old) for old in calls if old.name == call.name)
        yield from (_changed_call(node, call, old) for old in calls)
        summary = f"would have {node} call {call.name}() before it gets back to where it was"
        yield Problem("call", summary, _CALL_CURE, f"It would be given {brief(call.args)}.")
    for name in recorder.new_subgraphs:
        summary = f"would have {node} start the subgraph {name!r} anew"
        yield Problem("call", summary, "Give it the input and the name that it had.")


def _unchecked(node: str, recorder: _Recorder) -> Iterator[Problem]:
    """What the attempt has not come to, and a resume could repeat under another name."""
    task, edits = recorder.task, recorder.writer.projection.edits
    replaced = {record.replaces for record in task.effects.values()}
    new_names = {call.name for call in recorder.new_calls}
    at_stake = [
        (call, record.scope, f"call of {record.name}()")
        for call, record in task.effects.items()
        if not (record.read_only or record.failed or record.idempotency_key in replaced)
        if record.status not in ("forgotten", "suspended")
        if record.edits == edits or record.name not in new_names  # An edit may change arguments.
    ]
    at_stake += [
        (call, child.scope, "subgraph")
        for call, child in recorder.earlier_subgraphs.items()
        if (child.changes or child.values is None) and not (child.is_displaced or child.error)
        if child.edits == edits or not recorder.new_subgraphs
    ]
    for call, scope, what in at_stake:
        around = [task.effects[outer] for outer in calls_around(task, scope)]
        is_own = recorder.runs(around[-1].scope if around else scope)
        if is_own and not recorder.has_come_to(call, scope):
            where = f"inside {around[0].name}() in {node}" if around else f"in {node}"
            summary = f"has a {what} {where} that the check could not get to"
            yield Problem("unchecked", summary, _UNCHECKED_CURE)


def _changed_call(node: str, call: Call, old: EffectRecord) -> Problem:
    how = "otherwise than it did" if old.name == call.name else f"where it called {old.name}()"
    now = "the same" if old.digest == call.digest else brief(call.args)
    detail = f"It was given {brief(old.args)}, and would be given {now}."
    return Problem("call", f"would have {node} call {call.name}() {how}", _CALL_CURE, detail)


def _failure(node: str, error: BaseException) -> Problem:
    if isinstance(error, LiveCallError):
        summary = f"was not checked in full, since {node} does I/O outside an effect"
        cure = "Allow the host, or go on without the rest of the check with --allow-unchecked."
        return Problem("unchecked", summary, cure, str(error))
    if isinstance(error, GraphChangedError):
        summary = f"would be refused in a subgraph that {node} calls"
        return Problem("call", summary, "Restore the subgraph, or migrate the thread.", str(error))
    if isinstance(error, StoredTypeError):
        summary = f"holds a result or an answer for {node} whose class no longer fits"
        return Problem("class", summary, "Keep the class able to read it.", str(error))
    summary = f"would make {node} raise {type(error).__name__} before it gets back to where it was"
    cure = "If the node needs a context or a config, give those to the check too."
    return Problem("error", summary, cure, str(error))

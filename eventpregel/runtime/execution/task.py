"""A task from start to end: its attempts, retries and error handler."""

import time
from typing import Literal

from eventpregel.core.barrier import Rejected
from eventpregel.core.calls.invalidation import to_forget
from eventpregel.core.errors import LogError
from eventpregel.core.events import TaskFailed, TaskWrote
from eventpregel.core.packing import Packer, may_shrink
from eventpregel.core.projection import Task
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT, GraphInterrupt
from eventpregel.runtime.drivers.flows import Cancelled, Flow, Join
from eventpregel.runtime.execution.node import run_attempt, wait_for_stragglers
from eventpregel.runtime.policies import retry_delay
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.retry import with_retries
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.writes import Output
from eventpregel.runtime.views import chunks

Then = Literal["retry", "handler", "raise"]


def run_task(run: Run, task: Task) -> Flow[BaseException | None]:
    """Returns None if the task finished or was stopped, or else what paused or failed it."""
    return _in_a_slot(run, task) if run.max_concurrency else _attempts(run, task)


def _in_a_slot(run: Run, task: Task) -> Flow[BaseException | None]:
    slots = run.slots
    turn = slots.take()
    try:
        yield Join(turn)
        return (yield from _attempts(run, task))
    finally:
        if not turn.cancel():
            slots.give()


def _attempts(run: Run, task: Task) -> Flow[BaseException | None]:
    """Most tasks need one attempt, so the retry loop is set up only if that raises."""
    has_handler = task.handling and run.program.nodes[task.node].handler is not None
    attempt = Attempt(run, task, 1, run.codec.decode_error(task.error) if has_handler else None)
    retries, outcome = None, None
    try:
        try:
            log_writes(attempt, (yield from run_attempt(attempt)))
        except Exception as error:
            retries = _Retries(attempt, error)
        # Outside the `except`, or the errors of later attempts would be chained to this one.
        if retries is not None:
            outcome = yield from retries.run()
            attempt = retries.attempt
    except Cancelled:
        if not run.is_stopping():
            raise
        return None  # What stopped the run is the thing to report.
    if run.streams.listeners:
        chunks.task_ended(run, attempt, outcome)
    attempt.config = attempt.runtime = None  # Both refer back to the attempt.
    return outcome


class _Retries:
    """What follows when a task's first attempt raises: a pause, a failure or more attempts."""

    _next: tuple[BaseException | None, int] | None = None  # the next attempt's failure and number
    _has_given_up = False

    def __init__(self, attempt: Attempt, error: Exception) -> None:
        self.attempt, self._errors = attempt, [error]  # popped, or its traceback would hold it

    def run(self) -> Flow[BaseException | None]:
        try:
            yield from with_retries(self.attempt.run, self._once, self._after)
        except GraphInterrupt as pause:
            return _suspend(self.attempt) or pause
        except Rejected as rejected:
            return self.attempt.run.reject(rejected)
        except Exception as error:
            if not self._has_given_up:  # It is the log's, and not the node's.
                raise
            return _annotate(self.attempt, error)
        return None

    def _once(self) -> Flow[None]:
        if self._next is None:
            error = self._errors.pop()
            context = error.__context__
            try:
                raise error  # The first attempt is over, and the loop has yet to see how.
            finally:  # `raise` has chained it to any error that the graph's caller is handling.
                object.__setattr__(error, "__context__", context)
                del error
        self.attempt = _follow(self.attempt, *self._next)
        log_writes(self.attempt, (yield from run_attempt(self.attempt)))

    def _after(self, error: Exception) -> Flow[float | None]:
        attempt = self.attempt
        if isinstance(error, GraphInterrupt) and _recorder(attempt).calls.knows_better:
            self._next = attempt.failure, attempt.number  # It paused over a false alarm.
            return 0
        if isinstance(error, GraphInterrupt | Rejected):
            return None
        then, delay = what_next(attempt, error)
        if then != "retry":
            yield from wait_for_stragglers(attempt)
        _log_failure(attempt, error, then)
        self._has_given_up = then == "raise"
        if self._has_given_up:
            return None
        if commit := attempt.run.flush():
            yield commit
        self._next = error if then == "handler" else None, attempt.number + 1
        return delay


def _recorder(attempt: Attempt) -> CallRecorder:
    assert isinstance(attempt.recorder, CallRecorder)
    return attempt.recorder


def _follow(attempt: Attempt, failure: BaseException | None, number: int) -> Attempt:
    following = Attempt(attempt.run, attempt.task, number, failure)
    following.first_began = attempt.first_began
    _recorder(following).follow(_recorder(attempt), same_attempt=number == attempt.number)
    return following


def what_next(attempt: Attempt, error: Exception) -> tuple[Then, float]:
    node = attempt.node
    is_aborted = error is attempt.recorder.activity.aborted
    if attempt.failure is not None or is_aborted or isinstance(error, NOT_THE_NODES_FAULT):
        return "raise", 0
    delay = retry_delay(node.retry, error, attempt.number)
    if delay is not None:
        return "retry", delay
    return ("raise" if node.handler is None else "handler"), 0


def _milliseconds(attempt: Attempt) -> float:
    return (time.perf_counter_ns() - attempt.began) // 1000 / 1000


def log_writes(attempt: Attempt, output: Output) -> None:
    run, task, writer = attempt.run, attempt.task, attempt.run.writer
    ns, step, ms = run.ns, attempt.step, _milliseconds(attempt)
    number, to_parent = attempt.number, output.to_parent
    writes, routes = output.writes, output.routes
    if writer.durable and may_shrink(writes, routes):
        with writer.lock:  # Packed values refer to what the last event left.
            packer = Packer(writer.projection.recent)
            writes, routes = packer.writes(writes, run.frame, task.arg), packer.routes(routes)
            writer.append(
                TaskWrote(ns, step, task.id, task.node, ms, writes, routes, number, to_parent)
            )
    else:
        writer.append(
            TaskWrote(ns, step, task.id, task.node, ms, writes, routes, number, to_parent)
        )
    if output.untracked or output.sent_untracked:
        run.untracked.add(task, output)


def _suspend(attempt: Attempt) -> Exception | None:
    try:
        return _recorder(attempt).suspend()
    except Exception as error:  # such as a question too large to store
        return error


def _log_failure(attempt: Attempt, error: Exception, then: Then) -> None:
    run, recorder, forget = attempt.run, Scope.of(attempt).recorder, []
    causes = recorder.activity.causes(error)
    if recorder is attempt.recorder:
        with run.writer.lock:
            forget = to_forget(attempt.task, causes)
    else:
        recorder.retry(attempt.path, causes)
    stored, ms = run.encode_error(error), _milliseconds(attempt)
    place = run.ns, attempt.step, attempt.task.id, attempt.task.node
    try:
        run.writer.append(TaskFailed(*place, ms, stored, then, attempt.number, forget))
    except LogError:
        if not isinstance(error, LogError):
            raise


def _annotate(attempt: Attempt, error: Exception) -> Exception:
    note = f"In node {attempt.node.name!r}, at step {attempt.step}."
    if note not in getattr(error, "__notes__", ()):
        try:
            error.add_note(note)
        except AttributeError:  # a frozen exception
            return error
    return error

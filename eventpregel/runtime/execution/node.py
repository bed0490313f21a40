"""One attempt of a task: call the node, follow its edges and routers, and say what it wrote.

This is the one place that calls a node's code. It appends no event itself: the node's effects go
through the attempt's recorder, and `task` logs how the attempt ended.
"""

import inspect
import warnings
from contextvars import Context
from functools import partial
from typing import Any

import attrs

from eventpregel.core.errors import GraphWarning, InvalidUpdateError, NodeTimeoutError
from eventpregel.core.projection import Task
from eventpregel.core.values.trees import TAG
from eventpregel.runtime.calls.cache import through_cache, uses_cache
from eventpregel.runtime.calls.store import restore_items
from eventpregel.runtime.control_flow import (
    Abort,
    GraphBubbleUp,
    GraphInterrupt,
    ParentCommand,
    Paused,
)
from eventpregel.runtime.drivers.flows import Execute, Flow, Join, Request, call_on, current_task
from eventpregel.runtime.policies import TimeoutPolicy
from eventpregel.runtime.program import NodeCallable, Router
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import bind
from eventpregel.runtime.state.inputs import present
from eventpregel.runtime.state.passing import as_value, pass_on
from eventpregel.runtime.state.scope import CURRENT, Scope
from eventpregel.runtime.state.writes import Output


def call_of(
    attempt: Attempt,
    action: NodeCallable,
    given: Any,
    timeout: TimeoutPolicy | None = None,
    *,
    brief: bool = False,
) -> Request:
    """The request that calls user code, in the form that suits this attempt."""
    if attempt.on_loop and action.coroutine is not None:
        call = bind(attempt, action, action.coroutine, given)
        attempt.asyncio_task = current_task()
        from eventpregel.runtime.drivers.aio import Watchdog, within

        if timeout is not None:
            name = attempt.node.name
            call = partial(within, timeout, name, lambda: attempt.last_progress, call)
        attempt.on_hold_back((watchdog := Watchdog(attempt.asyncio_task)).start)
        return Execute(partial(watchdog.run, call))
    if action.plain is None or timeout is not None:
        raise needs_loop(action.name)
    call = bind(attempt, action, action.plain, given)
    if attempt.on_loop:
        return attempt.run.scheduler.blocking(call, outlast_cancel=True, brief=brief)
    return Execute(call)


def run_attempt(attempt: Attempt) -> Flow[Output]:
    """Run user code up to the point where its writes and routes are known."""
    run, node, observer = attempt.run, attempt.node, attempt.run.observer
    token = CURRENT.set(Scope.of(attempt))
    try:
        if observer is not None and (asked := observer.enter(attempt)):
            yield asked
        try:
            if node.direct and not (attempt.on_loop or attempt.failure or run.executor):
                result = node.direct(attempt.input())
            else:
                result = yield from _call_node(attempt)
        except GraphBubbleUp as signal:
            result = _caught(attempt, signal)
        except ExceptionGroup as group:  # A `TaskGroup` wraps the pauses of its coroutines.
            raise group if group.split(Paused)[1] else Paused() from group.__cause__
        output = yield from conclude(attempt, result)
        if attempt.recorder_in_use is not None:
            yield from wait_for_stragglers(attempt)
            if (verdict := _overruling(attempt, None)) is not None:
                raise verdict
            yield from restore_items(attempt)
        attempt.has_finished = True  # A call that began before this is in flight by now.
        if attempt.recorder_in_use is not None:
            yield from wait_for_stragglers(attempt)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from _unwind(attempt, error)
        if (verdict := _overruling(attempt, error)) is not None and verdict is not error:
            raise verdict from verdict.__cause__
        raise
    finally:
        attempt.is_over = True
        if attempt.recorder_in_use is not None:
            attempt.recorder_in_use.activity.is_over = True
        CURRENT.reset(token)
    if observer is not None and (asked := observer.leave(attempt, result, None)):
        yield asked
    recorder = attempt.recorder_in_use
    if isinstance(recorder, CallRecorder) and recorder.questions.asked and not recorder.is_replay:
        message = f"Node {node.name!r} caught the GraphInterrupt of a question and went on."
        warnings.warn(f"{message} Let it pass, to pause.", GraphWarning, stacklevel=2)
    return output


def _overruling(attempt: Attempt, error: BaseException | None) -> Exception | None:
    """How the attempt must end, whatever the node made of a call that was stopped."""
    if error is not None and not _is_from_a_call(error):
        return None
    activity = attempt.recorder.activity
    if activity.aborted is None and isinstance(error, Abort):  # from a Ray worker, or a host
        activity.aborted = error.args[0]
    return activity.aborted or (None if isinstance(error, Paused) else activity.unconfirmed)


def _call_node(attempt: Attempt) -> Flow[Any]:
    node = attempt.node
    if attempt.failure is not None and node.handler is not None:
        return (yield call_of(attempt, node.handler, attempt.input()))
    if node.action is None:
        arg = attempt.task.arg
        if node.translate is None and type(arg) is dict and TAG not in arg:
            return {key: pass_on(attempt.run.codec, tree) for key, tree in arg.items()}
        return attempt.input()
    if node.cache is not None and uses_cache(Scope.of(attempt)):
        return (yield from through_cache(attempt, node.cache, _call_action(attempt, node.action)))
    return (yield from _call_action(attempt, node.action))


def _caught(attempt: Attempt, signal: GraphBubbleUp) -> Any:
    """A subgraph's Command to its parent is this node's result. A pause goes on up."""
    if isinstance(signal, ParentCommand):
        return signal.args[0]
    if isinstance(signal, GraphInterrupt) and not isinstance(signal, Paused):
        raise TypeError(
            f"Node {attempt.node.name!r} raised GraphInterrupt itself, which cannot be answered."
            " Call interrupt(question) instead."
        ) from signal
    raise signal


def _call_action(attempt: Attempt, action: NodeCallable) -> Flow[Any]:
    if (executor := attempt.run.executor) is not None:
        result = yield from executor.call(attempt, action)
    else:
        result = yield call_of(attempt, action, _input_of(attempt), attempt.node.timeout)
    for following in attempt.node.then:
        result = yield call_of(attempt, following, result)
    return attempt.with_queued(result) if attempt.has_queued else result  # before it is cached


def _input_of(attempt: Attempt) -> Any:
    run, node = attempt.run, attempt.node
    if node.passes_trees and node.reads.is_plain and not attempt.task.sent:
        is_seen = node.cache or (run.observer and run.observer.reads_output)
        return run.reader.read(node.reads, passing=not is_seen)
    return attempt.input()


def conclude(attempt: Attempt, result: Any) -> Flow[Output]:
    """The writes and routes that follow from the node's returning `result`."""
    run, node = attempt.run, attempt.node
    if type(result) is not dict and inspect.iscoroutine(result):
        result.close()
        raise needs_loop(node.name)
    output = Output(
        run.program, run.codec, node.name, run.writer.projection.id_seed, attempt.task.id
    )
    if run.caller is not None:
        output.parent = run.caller.run.program
    output.take(node, attempt.with_queued(result) if attempt.has_queued else result)
    if output.to_parent and run.caller is None:
        raise InvalidUpdateError(
            f"Node {node.name!r} returned a Command for the parent graph, and there is"
            " none. Leave `graph` out, or run this graph as a subgraph."
        )
    return route(attempt, output, result)


def route(attempt: Attempt, output: Output, result: Any = None) -> Flow[Output]:
    """Add where the node's edges lead, and what its routers choose given its writes."""
    node = attempt.node
    if attempt.failure is not None or output.to_parent:
        return output  # A handler, or a Command to the parent, says for itself where to go.
    if node.edges or node.joins:
        output.follow_edges(node)
    for router in node.routers:
        state, action = _router_input(attempt, router, output), router.action
        if router.sees_result and type(result) is dict and type(state) is dict:
            for key in result:
                if key not in state:
                    state[key] = as_value(result[key])
        if action.direct and not attempt.on_loop:
            choice = action.direct(state)
        else:
            choice = yield call_of(attempt, action, state, brief=True)
        output.go("router", choice, router.targets)
    return output


def _router_input(attempt: Attempt, router: Router, output: Output) -> Any:
    run, reads, writes = attempt.run, router.reads, output.writes
    changed = run.barrier.taken(writes)
    if changed is None:
        author = Task(attempt.task.id, attempt.task.node, (), writes)
        changed = run.barrier.preview(run.frame, [author], age=attempt.is_task)
    if output.untracked:
        state = run.reader.read(reads, changed, run.untracked.values | dict(output.untracked))
    else:
        state = run.reader.read(reads, changed)
    try:
        return (
            state if reads.is_plain else present(reads, state, run.frame.last_step - attempt.step)
        )
    except Exception:
        # Blame the write, if it is at fault.
        run.barrier.validate(run.frame, [attrs.evolve(attempt.task, writes=output.writes)], changed)
        raise


def _unwind(attempt: Attempt, error: BaseException) -> Flow[None]:
    timed_out, observer = isinstance(error, NodeTimeoutError), attempt.run.observer
    if timed_out or not _is_from_a_call(error):
        _stop_stragglers(attempt)
    elif isinstance(recorder := attempt.recorder, CallRecorder):
        recorder.check_may_fail(error)
    try:
        if not (timed_out or _awaits_claims(attempt, error)):  # A retry need not wait for them.
            yield from wait_for_stragglers(attempt)
        if _awaits_claims(attempt, error):  # perhaps only now, because of one of those
            from eventpregel.runtime.drivers.aio import outwait_coroutines

            is_own = partial(_belongs_to, attempt)
            yield Execute(partial(outwait_coroutines, is_own, attempt.recorder.awaits_claims))
            yield from wait_for_stragglers(attempt)
    finally:
        if observer is not None and (asked := observer.leave(attempt, None, error)):
            yield asked


def _awaits_claims(attempt: Attempt, error: BaseException) -> bool:
    """Whether the node's other coroutines may yet show its pause to be a false alarm.

    A call that waits for a person pauses the attempt even if another error got there first.
    """
    activity = attempt.recorder.activity
    pauses = isinstance(error, Paused) or (activity.unconfirmed and not activity.is_stopping)
    return bool(pauses and attempt.on_loop and attempt.recorder.awaits_claims())


def _belongs_to(attempt: Attempt, context: Context) -> bool:
    return (scope := context.get(CURRENT)) is not None and scope.attempt is attempt


def _stop_stragglers(attempt: Attempt) -> None:
    activity = attempt.recorder.activity
    activity.is_stopping = True
    for job in list(activity.in_flight.values()):
        if job is not None and job is not current_task():
            call_on(job.get_loop(), job.cancel)


def wait_for_stragglers(attempt: Attempt) -> Flow[None]:
    """Let the effects, tasks and subgraphs still running beside the node reach the log."""
    activity = attempt.recorder.activity
    while waiting := [
        done
        for done, job in list(activity.in_flight.items())
        if job is None
        or (job is not current_task() and job.get_loop().is_running() and not job.done())
    ]:
        yield Join(waiting[-1])
    while activity.loose_ends and not activity.is_stopping:
        yield from activity.loose_ends.pop()()


def _is_from_a_call(error: BaseException) -> bool:
    """As opposed to a cancellation or an exit, which come from outside."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_from_a_call, error.exceptions))
    return isinstance(error, Exception | Abort)


def needs_loop(name: str) -> TypeError:
    return TypeError(f"{name!r} is async. Run the graph with ainvoke or astream.")

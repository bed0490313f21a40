"""One attempt of a task: call the node, follow its edges and routers, and say what it wrote."""

import inspect
import time
import warnings
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import attrs

from eventpregel.core.calls.decision import HANDLER
from eventpregel.core.errors import GraphWarning, InvalidUpdateError, NodeTimeoutError
from eventpregel.core.ids import short_id
from eventpregel.core.projection import Task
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
from eventpregel.runtime.program import Glimpse, Node, NodeCallable, Router
from eventpregel.runtime.recording.protocol import Recorder
from eventpregel.runtime.recording.recorder import CallRecorder
from eventpregel.runtime.state.injection import bind, config_for, runtime_for
from eventpregel.runtime.state.inputs import present
from eventpregel.runtime.state.scope import (
    CURRENT,
    Runtime,
    Scope,
)
from eventpregel.runtime.state.writes import Output

if TYPE_CHECKING:
    from eventpregel.runtime.state.run import Run


class Attempt:
    """With `failure`, the attempt is that of the node's error handler."""

    was_cached = has_finished = False
    last_progress = 0.0
    asyncio_task: object = None  # the one in which the node itself runs

    def __init__(
        self,
        run: "Run",
        task: Task,
        number: int = 1,
        failure: BaseException | None = None,
        *,
        is_task: bool = True,
    ) -> None:
        self.run, self.task, self.number, self.failure = run, task, number, failure
        self.is_task = is_task  # false for the routers of an edit, which log nothing
        self.is_over = False
        self._recorder: Recorder | None = None
        self._config: dict[str, Any] | None = None
        self.node: Node = run.program.nodes[task.node]
        self.step = run.frame.step + 1
        self.began = time.perf_counter_ns()
        self.on_loop = run.scheduler.is_async and current_task() is not None
        self.path = "" if failure is None else HANDLER
        if (host := run.session.host) is not None:
            own = short_id(f"{host.path}/{task.id}/{self.path}")
            self.path = f"{host.path.partition('/')[0]}/{own}"  # after the enclosing call, if any
            host.recorder.enter(self.path)

    @property
    def scope(self) -> Scope:
        # Not kept, since a cycle would leave every attempt to the garbage collector.
        # A subgraph that keeps no log gives its effects and questions to the task that called it.
        host = self.run.session.host
        return Scope(self, host.recorder if host else None, self.path)

    @property
    def recorder(self) -> Recorder:
        """Made on first use: most attempts call nothing that needs one."""
        if self._recorder is None:
            with self.run.writer.lock:
                if self._recorder is None:
                    recorder = self.run.session.recorder(self.run, self.task, self.number)
                    recorder.activity.is_over = self.is_over
                    self._recorder = recorder
        return self._recorder

    @property
    def config(self) -> dict[str, Any]:
        if self._config is None:
            self._config = config_for(self)
        return self._config

    def discard(self) -> None:
        """The task has ended. This breaks the cycle through the config's scope."""
        self._config = None

    @cached_property
    def first_began(self) -> float:
        """When the task's first attempt in this run began, by the wall clock."""
        return time.time() - (time.perf_counter_ns() - self.began) / 1e9

    @cached_property
    def runtime(self) -> Runtime[Any]:
        return runtime_for(self)

    def heartbeat(self) -> None:
        self.last_progress = time.monotonic()

    def progress(self) -> None:
        """A sign of life other than a heartbeat, for this attempt and those that called it."""
        if self.node.timeout is not None and self.node.timeout.refresh_on == "auto":
            self.heartbeat()
        if self.run.parent is not None:
            self.run.parent.attempt.progress()

    def input(self, glimpse: Glimpse | None = None) -> Any:
        run, task = self.run, self.task
        reads = glimpse.reads if glimpse and glimpse.holds() else self.node.reads
        if task.triggers and task.triggers[0].sent:
            return run.untracked.arg(task.arg, run.codec)
        state = run.reader.read(reads)
        return state if reads.is_plain else present(reads, state, run.frame.last_step - self.step)

    def request(
        self, action: NodeCallable, given: Any, timeout: TimeoutPolicy | None = None
    ) -> Request:
        """The request that calls user code, in the form that suits this attempt."""
        if self.on_loop and action.coroutine is not None:
            call = bind(self, action, action.coroutine, given)
            self.asyncio_task = current_task()
            if timeout is None:
                return Execute(call)
            from eventpregel.runtime.drivers.aio import within

            return Execute(
                partial(within, timeout, self.node.name, lambda: self.last_progress, call)
            )
        if action.plain is None or timeout is not None:
            raise needs_loop(action.name)
        call = bind(self, action, action.plain, given)
        return (
            self.run.scheduler.blocking(call, outlast_cancel=True)
            if self.on_loop
            else Execute(call)
        )

    def execute(self) -> Flow[Output]:
        """Run user code up to the point where its writes and routes are known."""
        run, node, observer = self.run, self.node, self.run.observer
        token = CURRENT.set(self.scope)
        try:
            if observer is not None and (request := observer.enter(self)):
                yield request
            try:
                if node.direct and not (self.on_loop or self.failure or run.executor):
                    result = node.direct(self.input(node.glimpse))
                else:
                    result = yield from self._call_node()
            except GraphBubbleUp as signal:
                result = self._caught(signal)
            except ExceptionGroup as group:  # A `TaskGroup` wraps the pauses of its coroutines.
                raise group if group.split(Paused)[1] else Paused() from group.__cause__
            output = yield from self.conclude(result)
            if self._recorder is not None:
                yield from self.wait_for_stragglers()
                if (verdict := self._overruling(None)) is not None:
                    raise verdict
                yield from restore_items(self)
            self.has_finished = True  # A call that began before this is in flight by now.
            if self._recorder is not None:
                yield from self.wait_for_stragglers()
        except GeneratorExit:
            raise
        except BaseException as error:
            yield from self._unwind(error)
            if (verdict := self._overruling(error)) is not None and verdict is not error:
                raise verdict from verdict.__cause__
            raise
        finally:
            self.is_over = True
            if self._recorder is not None:
                self._recorder.activity.is_over = True
            CURRENT.reset(token)
        if observer is not None and (request := observer.leave(self, result, None)):
            yield request
        if isinstance(self._recorder, CallRecorder) and self._recorder.questions.asked:
            message = f"Node {node.name!r} caught the GraphInterrupt of a question and went on."
            warnings.warn(f"{message} Let it pass, to pause.", GraphWarning, stacklevel=2)
        return output

    def _overruling(self, error: BaseException | None) -> Exception | None:
        """How the attempt must end, whatever the node made of a call that was stopped."""
        if error is not None and not _is_from_a_call(error):
            return None
        activity = self.recorder.activity
        if activity.aborted is None and isinstance(error, Abort):  # from a Ray worker, or a host
            activity.aborted = error.args[0]
        return activity.aborted or (None if isinstance(error, Paused) else activity.unconfirmed)

    def _call_node(self) -> Flow[Any]:
        node = self.node
        if self.failure is not None and node.handler is not None:
            return (yield self.request(node.handler, self.input()))
        if node.action is None:
            return self.input()
        if node.cache is not None and uses_cache(self.scope):
            return (yield from through_cache(self, node.cache, self._call_action(node.action)))
        return (yield from self._call_action(node.action))

    def _caught(self, signal: GraphBubbleUp) -> Any:
        """A subgraph's Command to its parent is this node's result. A pause goes on up."""
        if isinstance(signal, ParentCommand):
            return signal.args[0]
        if isinstance(signal, GraphInterrupt) and not isinstance(signal, Paused):
            raise TypeError(
                f"Node {self.node.name!r} raised GraphInterrupt itself, which cannot be answered."
                " Call interrupt(question) instead."
            ) from signal
        raise signal

    def _call_action(self, action: NodeCallable) -> Flow[Any]:
        if (executor := self.run.executor) is not None:
            result = yield from executor.call(self, action)
        else:
            result = yield self.request(action, self.input(self.node.glimpse), self.node.timeout)
        for following in self.node.then:
            result = yield self.request(following, result)
        return result

    def conclude(self, result: Any) -> Flow[Output]:
        """The writes and routes that follow from the node's returning `result`."""
        run, node = self.run, self.node
        if type(result) is not dict and inspect.iscoroutine(result):
            result.close()
            raise needs_loop(node.name)
        output = Output(run.program, run.codec, node.name, run.writer.projection.seed, self.task.id)
        if run.parent is not None:
            output.parent = run.parent.attempt.run.program
        output.take(node, result)
        if output.to_parent and run.parent is None:
            raise InvalidUpdateError(
                f"Node {node.name!r} returned a Command for the parent graph, and there is"
                " none. Leave `graph` out, or run this graph as a subgraph."
            )
        return self.route(output, result)

    def route(self, output: Output, result: Any = None) -> Flow[Output]:
        """Add where the node's edges lead, and what its routers choose given its writes."""
        node = self.node
        if self.failure is not None or output.to_parent:
            return output  # A handler, or a Command to the parent, says for itself where to go.
        if node.edges or node.joins:
            output.follow_edges(node)
        for router in node.routers:
            state, action = self._router_input(router, output), router.action
            if router.sees_result and type(result) is dict and type(state) is dict:
                for key in result:
                    if key not in state:
                        state[key] = result[key]
            if action.direct and (action.is_instant or not self.on_loop):
                choice = action.direct(state)
            else:
                choice = yield self.request(action, state)
            output.go("router", choice, router.targets)
        return output

    def _router_input(self, router: Router, output: Output) -> Any:
        run, glimpse = self.run, router.glimpse
        reads = glimpse.reads if glimpse and glimpse.holds() else router.reads
        writes = output.writes
        if reads is not router.reads:  # No reducer need run for a key that it does not read.
            writes = [write for write in writes if write[0] in reads.keys]
        changed = run.barrier.taken(writes)
        if changed is None:
            author = Task(self.task.id, self.task.node, (), writes)
            changed = run.barrier.preview(run.frame, [author], age=self.is_task)
        if output.untracked:
            state = run.reader.read(reads, changed, run.untracked.values | dict(output.untracked))
        else:
            state = run.reader.read(reads, changed)
        try:
            return (
                state if reads.is_plain else present(reads, state, run.frame.last_step - self.step)
            )
        except Exception:
            # Blame the write, if it is at fault.
            run.barrier.validate(
                run.frame, [attrs.evolve(self.task, writes=output.writes)], changed
            )
            raise

    def _unwind(self, error: BaseException) -> Flow[None]:
        timed_out, observer = isinstance(error, NodeTimeoutError), self.run.observer
        if timed_out or not _is_from_a_call(error):
            self._stop_stragglers()
        try:
            if isinstance(error, Paused) and self.on_loop and self.recorder.awaits_claims():
                from eventpregel.runtime.drivers.aio import outwait_coroutines

                yield Execute(partial(outwait_coroutines, self, self.recorder.awaits_claims))
            if not timed_out:  # A retry need not wait for them.
                yield from self.wait_for_stragglers()
        finally:
            if observer is not None and (request := observer.leave(self, None, error)):
                yield request

    def _stop_stragglers(self) -> None:
        activity = self.recorder.activity
        activity.is_stopping = True
        for job in list(activity.in_flight.values()):
            if job is not None and job is not current_task():
                call_on(job.get_loop(), job.cancel)

    def wait_for_stragglers(self) -> Flow[None]:
        """Let the effects, tasks and subgraphs still running beside the node reach the log."""
        activity = self.recorder.activity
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

"""One attempt of a task: call the node, follow its edges and routers, and log the result."""

import inspect
import time
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from eventpregel.core.errors import GraphWarning, InvalidUpdateError, NodeTimeoutError
from eventpregel.core.ids import short_id
from eventpregel.core.projection import Task
from eventpregel.runtime.caching import through_cache
from eventpregel.runtime.effects import Injected
from eventpregel.runtime.flow import Call, Flow, Join, Request, call_on, current_task
from eventpregel.runtime.outputs import Output
from eventpregel.runtime.policies import TimeoutPolicy
from eventpregel.runtime.program import Action, Node, Router
from eventpregel.runtime.reading import gather, present
from eventpregel.runtime.scope import (
    CURRENT,
    SCOPE_KEY,
    ExecutionInfo,
    NodeError,
    Runtime,
    Scope,
)
from eventpregel.runtime.signals import GraphInterrupt, ParentCommand, Paused

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


class _CustomWriter(Injected):
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt

    def __call__(self, chunk: Any) -> None:
        self._attempt.progress()
        self._attempt.run.streams.emit("custom", lambda _: chunk)


class Attempt:
    """With `failure`, the attempt is that of the node's error handler."""

    is_over = False
    was_cached = False
    last_progress = 0.0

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
        self.node: Node = run.program.nodes[task.node]
        self.step = run.frame.step + 1
        self.first_began, self.began = time.time(), time.perf_counter()
        self.journal = run.session.journal(run, task, number)
        self.scope = self._scope()

    def _scope(self) -> Scope:
        path = "" if self.failure is None else "handler"
        host = self.run.session.host
        if host is None:
            return Scope(self, self.journal, path)
        # This subgraph keeps no log, so its effects and questions go to the task that called it.
        path = short_id(f"{host.path}/{self.task.id}/{path}")
        host.journal.enter(path)
        return Scope(self, host.journal, path)

    @cached_property
    def config(self) -> dict[str, Any]:
        run, node = self.run, self.node
        config, ns = dict(run.config), run.frame.child_ns(self.task)
        thread_id = run.configurable.get("thread_id")
        config["configurable"] = {**run.configurable, "checkpoint_ns": ns, SCOPE_KEY: self.scope}
        config["metadata"] = {
            **config.get("metadata", {}),
            **({} if thread_id is None else {"thread_id": thread_id}),
            "langgraph_step": self.step,
            "langgraph_node": node.name,
            "langgraph_triggers": trigger_names(self.task),
            "langgraph_checkpoint_ns": ns,
            **node.metadata,
        }
        if node.tags:
            config["tags"] = [*config.get("tags", ()), *node.tags]
        return config

    @cached_property
    def runtime(self) -> Runtime[Any]:
        run = self.run
        thread_id, run_id = run.configurable.get("thread_id"), run.config.get("run_id")
        info = ExecutionInfo(
            run.checkpoint_id(),
            run.frame.child_ns(self.task),
            self.task.id,
            None if thread_id is None else str(thread_id),
            None if run_id is None else str(run_id),
            self.number,
            self.first_began,
        )
        return Runtime(
            context=run.context,
            store=run.store,
            stream_writer=_CustomWriter(self),
            heartbeat=self.heartbeat,
            previous=run.previous(),
            execution_info=info,
        )

    def heartbeat(self) -> None:
        self.last_progress = time.monotonic()

    def progress(self) -> None:
        """A sign of life other than a heartbeat, for this attempt and those that called it."""
        if self.node.timeout is not None and self.node.timeout.refresh_on == "auto":
            self.heartbeat()
        if self.run.parent is not None:
            self.run.parent.attempt.progress()

    def injected(self, what: str) -> Any:
        match what:
            case "config":
                return self.config
            case "runtime":
                return self.runtime
            case "writer":
                return self.runtime.stream_writer
            case "error" if self.failure is not None:
                return NodeError(self.node.name, self.failure)
        return getattr(self.runtime, what, None)

    def input(self) -> Any:
        run, task, reads = self.run, self.task, self.node.reads
        if task.sent:
            return run.overlay.arg(task.arg, run.codec)
        state = gather(reads, run.frame.values, run.codec, overlay=run.overlay.values)
        return present(reads, state, run.frame.last_step - self.step)

    def bind(self, action: Action, function: Callable[..., Any], given: Any) -> Callable[[], Any]:
        if not action.wants:
            return partial(function, given)
        extra = {name: self.injected(what) for name, what in action.wants}
        for name, what in action.wants:
            # A parameter's own default beats a store or a previous value that is not there.
            if (
                what in ("store", "previous")
                and extra[name] is None
                and _has_default(function, name)
            ):
                del extra[name]
        return partial(function, given, **extra)

    def request(self, action: Action, given: Any, timeout: TimeoutPolicy | None = None) -> Request:
        """The request that calls user code, in the form that suits this run."""
        crew = self.run.crew
        if crew.is_async and action.coroutine is not None:
            call = self.bind(action, action.coroutine, given)
            self.journal.lane = current_task()
            if timeout is None:
                return Call(call)
            from eventpregel.runtime.loop import within

            return Call(partial(within, timeout, self.node.name, lambda: self.last_progress, call))
        if action.plain is None or timeout is not None:
            raise needs_loop(action.name)
        return crew.blocking(self.bind(action, action.plain, given), outlast_cancel=True)

    def execute(self) -> Flow[Output]:
        """Run user code up to the point where its writes and routes are known."""
        observer, journal = self.run.observer, self.journal
        token = CURRENT.set(self.scope)
        try:
            if observer is not None and (request := observer.enter(self)):
                yield request
            result = yield from self._call_node()
            output = yield from self.conclude(result)
            if journal.in_flight or journal.loose_ends:
                yield from self.wait_for_stragglers()
        except GeneratorExit:
            raise
        except BaseException as error:
            yield from self._unwind(error)
            raise
        finally:
            self.is_over = journal.is_over = True
            CURRENT.reset(token)
        if observer is not None and (request := observer.leave(self, result, None)):
            yield request
        if self.journal.asked:
            message = (
                f"Node {self.node.name!r} caught the GraphInterrupt of a question and went on."
            )
            warnings.warn(f"{message} Let it pass, to pause.", GraphWarning, stacklevel=2)
        return output

    def _call_node(self) -> Flow[Any]:
        node = self.node
        try:
            if self.failure is not None and node.handler is not None:
                return (yield self.request(node.handler, self.input()))
            if node.action is None:
                return self.input()
            if node.cache is not None and self.scope.journal.uses_cache:
                return (yield from through_cache(self, node.cache, self._call_action(node.action)))
            return (yield from self._call_action(node.action))
        except ParentCommand as command:
            return command.args[0]
        except GraphInterrupt as pause:
            if isinstance(pause, Paused):
                raise
            raise TypeError(
                f"Node {node.name!r} raised GraphInterrupt itself, which cannot be answered."
                " Call interrupt(question) instead."
            ) from pause

    def _call_action(self, action: Action) -> Flow[Any]:
        if (executor := self.run.executor) is not None:
            result = yield from executor.call(self, action)
        else:
            result = yield self.request(action, self.input(), self.node.timeout)
        for following in self.node.then:
            result = yield self.request(following, result)
        return result

    def conclude(self, result: Any) -> Flow[Output]:
        """The writes and routes that follow from the node's returning `result`."""
        run, node = self.run, self.node
        if type(result) is not dict and inspect.iscoroutine(result):
            result.close()
            raise needs_loop(node.name)
        output = Output(run.program, run.codec, node.name, run.id_seed(self.task))
        if run.parent is not None:
            output.parent = run.parent.attempt.run.program
        output.take(node, result)
        if output.to_parent:
            if run.parent is None:
                raise InvalidUpdateError(
                    f"Node {node.name!r} returned a Command for the parent graph, and there is"
                    " none. Leave `graph` out, or run this graph as a subgraph."
                )
        elif self.failure is None:
            yield from self.route(output, result)
        return output

    def route(self, output: Output, result: Any = None) -> Flow[None]:
        """Add where the node's edges lead, and what its routers choose given its writes."""
        output.follow_edges(self.node)
        for router in self.node.routers:
            state = self._router_input(router, output)
            if router.sees_result and type(result) is dict and type(state) is dict:
                state |= {key: value for key, value in result.items() if key not in state}
            choice = yield self.request(router.action, state)
            output.go("router", choice, router.targets)

    def _router_input(self, router: Router, output: Output) -> Any:
        run, reads = self.run, router.reads
        draft = Task(self.task.id, self.node.name, (), output.writes)
        changed = run.barrier.preview(run.frame, [draft], age=self.is_task)
        overlay = run.overlay.values
        if output.untracked:
            overlay = overlay | dict(output.untracked)
        state = gather(reads, run.frame.values, run.codec, changed, overlay)
        try:
            return present(reads, state, run.frame.last_step - self.step)
        except Exception:
            run.barrier.validate(run.frame, [draft], changed)  # blames the write, if it is at fault
            raise

    def _unwind(self, error: BaseException) -> Flow[None]:
        timed_out, observer = isinstance(error, NodeTimeoutError), self.run.observer
        if timed_out or not isinstance(error, Exception):
            self._stop_stragglers()
        try:
            if not timed_out:  # A retry need not wait for them.
                yield from self.wait_for_stragglers()
        finally:
            if observer is not None and (request := observer.leave(self, None, error)):
                yield request

    def _stop_stragglers(self) -> None:
        self.journal.is_stopping = True
        for job in list(self.journal.in_flight.values()):
            if job is not None and job is not current_task():
                call_on(job.get_loop(), job.cancel)

    def wait_for_stragglers(self) -> Flow[None]:
        """Let the effects, tasks and subgraphs still running beside the node reach the log."""
        journal = self.journal
        while waiting := [
            done
            for done, job in list(journal.in_flight.items())
            if job is None
            or (job is not current_task() and job.get_loop().is_running() and not job.done())
        ]:
            yield Join(waiting[-1])
        while journal.loose_ends and not journal.is_stopping:
            yield from journal.loose_ends.pop()()


def _has_default(function: Callable[..., Any], name: str) -> bool:
    return inspect.signature(function).parameters[name].default is not inspect.Parameter.empty


def needs_loop(name: str) -> TypeError:
    return TypeError(f"{name!r} is async. Run the graph with ainvoke or astream.")


def trigger_names(task: Task) -> tuple[str, ...]:
    """What triggered a task, in the words that LangGraph's streams and metadata use."""
    if task.sent:
        return ("__pregel_push",)
    names = (d.source if d.via == "channel" else f"branch:to:{task.node}" for d in task.triggers)
    return tuple(dict.fromkeys(names))

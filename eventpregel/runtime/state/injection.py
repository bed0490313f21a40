"""What user code is handed besides the state: its config, its runtime and the rest."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeAlias

import attrs
from typing_extensions import TypeVar

from eventpregel.core import structs
from eventpregel.core.hints import signature_of
from eventpregel.core.projection import Task
from eventpregel.runtime import bridge
from eventpregel.runtime.program import NodeCallable
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.scope import SCOPE_KEY, Scope, require_scope

ContextT = TypeVar("ContextT", default=Any)

StreamWriter: TypeAlias = Callable[[Any], None]


class Injected:
    """Marks what the engine hands to nodes. As an argument, it is no part of a call's identity."""


@structs.frozen
class ExecutionInfo:
    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None


def _ignore(*args: Any) -> None:
    pass


@structs.frozen(kw_only=True, slots=False)
class Runtime(Generic[ContextT]):
    """What a node may use besides the state. None of it is logged."""

    context: ContextT = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = _ignore
    heartbeat: Callable[[], None] = _ignore
    previous: Any = None
    execution_info: ExecutionInfo | None = None

    def override(self, **overrides: Any) -> Self:
        """A copy with these fields replaced."""
        return attrs.evolve(self, **overrides)

    def merge(self, other: "Runtime[ContextT]") -> Self:
        """A copy that takes from `other` each field that is set there."""
        given = ((field, getattr(other, field.name)) for field in attrs.fields(Runtime))
        return self.override(**{f.name: value for f, value in given if value is not f.default})


@structs.frozen
class NodeError:
    """Passed to an error handler: which node gave up, and on what."""

    node: str
    error: BaseException


class _CustomWriter(Injected):
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __call__(self, chunk: Any) -> None:
        self._attempt.progress()
        self._attempt.run.emit("custom", lambda _: chunk)


def task_metadata(task: Task, step: int, ns: str) -> dict[str, Any]:
    """Where a task is, under LangGraph's names."""
    return {
        "langgraph_step": step,
        "langgraph_node": task.node,
        "langgraph_triggers": trigger_names(task),
        "langgraph_checkpoint_ns": ns,
    }


def node_config(attempt: Attempt) -> dict[str, Any]:
    if attempt.config is not None:
        return attempt.config
    run, node = attempt.run, attempt.node
    config, ns = run.config.copy(), run.frame.child_ns(attempt.task)
    config["configurable"] = {**run.configurable, "checkpoint_ns": ns, SCOPE_KEY: Scope.of(attempt)}
    config["metadata"] = {
        **run.metadata,
        **task_metadata(attempt.task, attempt.step, ns),
        **node.metadata,
    }
    if node.tags:
        config["tags"] = [*config.get("tags", ()), *node.tags]
    if (langgraph := bridge.langgraph("task_config")) is not None:
        langgraph.complete(config, attempt)
    attempt.config = config
    return config


def node_runtime(attempt: Attempt) -> Runtime[Any]:
    runtime: Runtime[Any] = attempt.runtime or _new_runtime(attempt)
    attempt.runtime = runtime
    return runtime


def _new_runtime(attempt: Attempt) -> Runtime[Any]:
    run = attempt.run
    thread_id, run_id = run.configurable.get("thread_id"), run.config.get("run_id")
    info = ExecutionInfo(
        run.checkpoint_id(),
        run.frame.child_ns(attempt.task),
        attempt.task.id,
        None if thread_id is None else str(thread_id),
        None if run_id is None else str(run_id),
        attempt.number,
        attempt.first_began,
    )
    return Runtime(
        context=run.context,
        store=run.store,
        stream_writer=_CustomWriter(attempt),
        heartbeat=attempt.heartbeat,
        previous=run.previous(),
        execution_info=info,
    )


def bind(
    attempt: Attempt, action: NodeCallable, function: Callable[..., Any], given: Any
) -> Callable[[], Any]:
    if not action.wants:
        return partial(function, given)
    extra = {name: _injected(attempt, what) for name, what in action.wants}
    for name, what in action.wants:
        # A parameter's own default beats a store or a previous value that is not there.
        if what in ("store", "previous") and extra[name] is None and _has_default(function, name):
            del extra[name]
    return partial(function, given, **extra)


def _injected(attempt: Attempt, what: str) -> Any:
    match what:
        case "config":
            return node_config(attempt)
        case "runtime":
            return node_runtime(attempt)
        case "writer":
            return node_runtime(attempt).stream_writer
        case "error" if attempt.failure is not None:
            return NodeError(attempt.node.name, attempt.failure)
    return getattr(node_runtime(attempt), what, None)


def _has_default(function: Callable[..., Any], name: str) -> bool:
    return signature_of(function).parameters[name].default is not inspect.Parameter.empty


def trigger_names(task: Task) -> tuple[str, ...]:
    """What triggered a task, in the words that LangGraph's streams and metadata use."""
    names: tuple[str, ...] = ()
    for due in task.triggers:
        if due.sent:
            return ("__pregel_push",)
        name = due.source if due.via == "channel" else f"branch:to:{task.node}"
        if name not in names:
            names += (name,)
    return names


def get_config() -> dict[str, Any]:
    """The config of the running node."""
    return node_config(require_scope("get_config()").attempt)


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The running node's `Runtime`. `context_schema` only serves type checkers."""
    return node_runtime(require_scope("get_runtime()").attempt)


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to `stream_mode="custom"`."""
    return get_runtime().stream_writer


def get_store() -> Any:
    """The store that the graph was compiled with."""
    return get_runtime().store

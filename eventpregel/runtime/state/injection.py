"""What user code is handed besides the state: its config, its runtime and the rest."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from eventpregel.core.projection import Task
from eventpregel.runtime.calls.descriptions import Injected
from eventpregel.runtime.program import NodeCallable
from eventpregel.runtime.state.scope import (
    SCOPE_KEY,
    ExecutionInfo,
    NodeError,
    Runtime,
)

if TYPE_CHECKING:
    from eventpregel.runtime.state.attempt import Attempt


class _CustomWriter(Injected):
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt

    def __call__(self, chunk: Any) -> None:
        self._attempt.progress()
        self._attempt.run.streams.emit("custom", lambda _: chunk)


def config_for(attempt: "Attempt") -> dict[str, Any]:
    run, node = attempt.run, attempt.node
    config, ns = run.config.copy(), run.frame.child_ns(attempt.task)
    config["configurable"] = {**run.configurable, "checkpoint_ns": ns, SCOPE_KEY: attempt.scope}
    config["metadata"] = {
        **run.metadata,
        "langgraph_step": attempt.step,
        "langgraph_node": node.name,
        "langgraph_triggers": trigger_names(attempt.task),
        "langgraph_checkpoint_ns": ns,
        **node.metadata,
    }
    if node.tags:
        config["tags"] = [*config.get("tags", ()), *node.tags]
    return config


def runtime_for(attempt: "Attempt") -> Runtime[Any]:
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
    attempt: "Attempt", action: NodeCallable, function: Callable[..., Any], given: Any
) -> Callable[[], Any]:
    if not action.wants:
        return partial(function, given)
    extra = {name: _injected(attempt, what) for name, what in action.wants}
    for name, what in action.wants:
        # A parameter's own default beats a store or a previous value that is not there.
        if what in ("store", "previous") and extra[name] is None and _has_default(function, name):
            del extra[name]
    return partial(function, given, **extra)


def _injected(attempt: "Attempt", what: str) -> Any:
    match what:
        case "config":
            return attempt.config
        case "runtime":
            return attempt.runtime
        case "writer":
            return attempt.runtime.stream_writer
        case "error" if attempt.failure is not None:
            return NodeError(attempt.node.name, attempt.failure)
    return getattr(attempt.runtime, what, None)


def _has_default(function: Callable[..., Any], name: str) -> bool:
    return inspect.signature(function).parameters[name].default is not inspect.Parameter.empty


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

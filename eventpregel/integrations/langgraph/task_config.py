"""What LangGraph's functions expect to find in the config of a running task.

With it, their `interrupt`, `get_runtime`, `get_store`, `get_stream_writer` and `@task` work in any
of our nodes, and so does a library that reads and writes the state through the config.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
from langgraph.errors import NodeError
from langgraph.runtime import ExecutionInfo, Runtime

from eventpregel.core.commands import MISSING
from eventpregel.integrations.langgraph import private
from eventpregel.integrations.langgraph.policies import cache_policy, retry_policies, timeout_policy
from eventpregel.integrations.langgraph.repeatable import make_repeatable
from eventpregel.runtime.calls.interrupts import interrupt
from eventpregel.runtime.calls.tasks import task
from eventpregel.runtime.foreign import native
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.injection import node_runtime
from eventpregel.runtime.state.scope import require_scope

make_repeatable()

_SCRATCHPAD = private.Scratchpad(interrupt)


def complete(config: dict[str, Any], attempt: Attempt) -> None:
    config.setdefault("callbacks", [])
    config["configurable"] |= {
        private.RUNTIME: _runtime(attempt),
        private.SCRATCHPAD: _SCRATCHPAD,
        private.READ: read_state,
        private.READ_STATE: read_state,
        private.SEND: _write,
        private.CALL: _call_task,
    }
    if attempt.failure is not None:
        config["configurable"][private.NODE_ERROR] = NodeError(attempt.node.name, attempt.failure)


def _runtime(attempt: Attempt) -> Runtime[Any]:
    ours = node_runtime(attempt)
    assert ours.execution_info is not None
    return Runtime(
        context=ours.context,
        store=ours.store,
        stream_writer=ours.stream_writer,
        heartbeat=ours.heartbeat,
        previous=ours.previous,
        execution_info=ExecutionInfo(**attrs.asdict(ours.execution_info)),
    )


def read_state(keys: str | Sequence[str] | None = None, fresh: bool = False) -> Any:
    """A copy of the state, or of some keys. If `fresh`, with the task's queued writes."""
    scope = require_scope("Reading the state")
    attempt, run = scope.attempt, scope.attempt.run
    wanted = run.program.shown.keys if keys is None else [keys] if isinstance(keys, str) else keys
    state = run.reader.read(attrs.evolve(run.program.shown, keys=wanted))
    for key, value in attempt.queued(scope.path) if fresh else ():
        if key in wanted:
            channel = run.program.topology.channels[key].from_checkpoint(state.get(key, MISSING))
            channel.update([native(value)])
            state[key] = channel.get()
    if keys is None:
        left = run.frame.last_step - attempt.step
        state |= {key: compute(left) for key, compute in attempt.node.reads.managed.items()}
    return state.get(keys) if isinstance(keys, str) else state


def _write(writes: Iterable[tuple[str, Any]]) -> None:
    scope = require_scope("Writing the state")
    scope.attempt.queue(scope.path, [write for write in writes if write[0] != private.RESUME])


def _call_task(function: Callable[..., Any], given: Any, **options: Any) -> Any:
    args, kwargs = given
    decorate = task(
        retry_policy=retry_policies(options["retry_policy"]),
        cache_policy=cache_policy(options["cache_policy"]),
        timeout=timeout_policy(options["timeout"]),
    )
    return decorate(function)(*args, **kwargs)

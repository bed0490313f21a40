"""`RayExecutor`: which nodes go to the cluster, and what their tasks wait for meanwhile."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager
from typing import Any, Final

from eventpregel.core.errors import did_you_mean
from eventpregel.graph.subgraphs import program_of
from eventpregel.integrations.ray import job_payload
from eventpregel.integrations.ray.broker import BrokerClient
from eventpregel.integrations.ray.dispatch import WORK, Dispatch
from eventpregel.integrations.ray.serialization import WorkerResult, loads
from eventpregel.runtime.drivers.flows import Cancelled, Flow, Join
from eventpregel.runtime.execution.node import call_of
from eventpregel.runtime.program import Node, NodeCallable
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.scope import Scope

_OPTIONS: Final = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("label_selector", "scheduling_strategy", "runtime_env"),
)


class RayExecutor:
    """Runs a graph's nodes as Ray tasks: `builder.compile(executor=RayExecutor())`.

    A node asks for resources with Ray's own options, as in
    `add_node("embed", embed, metadata={"ray": {"num_gpus": 1}})`, and `metadata={"ray": False}`
    keeps it on the driver. Routers, reducers, error handlers and the log always stay there.

    Args:
        num_cpus: What a task reserves, unless its node says otherwise.
        max_restarts: How often an attempt starts again after losing its worker, before it fails.
    """

    def __init__(self, *, num_cpus: float = 1, max_restarts: int = 3) -> None:
        if type(num_cpus) not in (int, float) or not num_cpus >= 0:
            raise ValueError(f"num_cpus must be a number from 0 up, not {num_cpus!r}.")
        if type(max_restarts) is not int or max_restarts < 0:
            raise ValueError(
                f"max_restarts must be a whole number from 0 up, not {max_restarts!r}."
            )
        self._num_cpus, self._max_restarts = num_cpus, max_restarts

    def __repr__(self) -> str:
        return f"RayExecutor(num_cpus={self._num_cpus}, max_restarts={self._max_restarts})"

    def check(self, node: Node) -> None:
        """Raise if Ray could not run this node. `compile` calls this."""
        if (options := self._options(node)) is not None:
            try:
                WORK.options(**options)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"Ray refuses the options of node {node.name!r}: {error}"
                ) from None
            job_payload.pack_node(node)
        elif (subgraph := program_of(node.source)) is not None:
            for inner in subgraph.nodes.values():
                self.check(inner)

    def pool(self, settings: Any, max_live_calls: int) -> AbstractContextManager[Any]:
        """Workers for the threads of a what-if. `what_if(..., executor=...)` calls this."""
        from eventpregel.integrations.ray import what_if

        return what_if.pool(settings, max_live_calls, self._num_cpus)

    def _options(self, node: Node) -> dict[str, Any] | None:
        """Ray's options for the node's tasks, or None if it runs on the driver."""
        given = node.metadata.get("ray", {})
        if program_of(node.source) is not None and "ray" in node.metadata:
            raise ValueError(
                f"Node {node.name!r} is a subgraph, whose nodes are placed one by one."
                " Put the 'ray' metadata on those."
            )
        if given is False or node.action is None or program_of(node.source) is not None:
            return None
        if not isinstance(given, Mapping):
            raise ValueError(
                f"The 'ray' metadata of node {node.name!r} is a dict, such as {{'num_gpus': 1}},"
                f" or False to stay on the driver; not {given!r}."
            )
        if unknown := [key for key in given if key not in _OPTIONS]:
            hint = did_you_mean(unknown[0], _OPTIONS)
            raise ValueError(f"Node {node.name!r} cannot ask Ray for {unknown[0]!r}. {hint}")
        return {"num_cpus": self._num_cpus, **given}

    def call(self, attempt: Attempt, action: NodeCallable) -> Flow[Any]:
        """Run one attempt, on Ray unless its node stays on the driver. The runtime calls this."""
        node, run = attempt.node, attempt.run
        if (options := self._options(node)) is None:
            return (yield call_of(attempt, action, attempt.input(), node.timeout))
        broker = BrokerClient.current()
        prefers_async = run.scheduler.is_async or node.timeout is not None or action.plain is None
        is_async = prefers_async and action.coroutine is not None
        arguments = job_payload.arguments(attempt, is_async=is_async)
        dispatch = Dispatch(broker, attempt, arguments, options, self._max_restarts)
        cancellation = (yield from _wait_for_end(dispatch)) or Cancelled()
        if (outcome := dispatch.outcome.result()) is None:
            raise cancellation
        ending: WorkerResult = loads(outcome, node.name, "its result")
        if ending.failure is None:
            return ending.result
        error = ending.failure.error()
        Scope.of(attempt).recorder.activity.blame(ending.failure.causes, error)
        if ending.is_aborted and isinstance(error, Exception):
            Scope.of(attempt).abort(error)
        gave_way = dispatch.was_stopped and isinstance(error, asyncio.CancelledError)
        raise cancellation if gave_way else error


def _wait_for_end(dispatch: Dispatch) -> Flow[BaseException | None]:
    """Wait for the task's end, even if cancelled. Returns the cancellation, if there was one."""
    cancellation = None
    while not dispatch.outcome.done():
        try:
            yield Join(dispatch.outcome)
        except asyncio.CancelledError as error:
            cancellation = error
            dispatch.stop()
        except BaseException as error:
            dispatch.abandon()
            if not isinstance(error, GeneratorExit):
                wait([dispatch.outcome])  # Its last appends must come before the run's end.
            raise
    return cancellation

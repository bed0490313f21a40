"""What streams show of a `@task` call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from eventpregel.core.ids import long_id
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.state.attempt import Attempt


class TaskCall(NamedTuple):
    """A call of a `@task`, which streams show as they do a node. A served one shows nothing."""

    attempt: Attempt
    call: str
    name: str

    def started(self, arguments: Callable[[], Any]) -> None:
        self._show("task", lambda: {"input": arguments(), "triggers": ("__pregel_push",)})

    def returned(self, result: Callable[[], Any]) -> None:
        self.attempt.run.emit("updates", lambda _: {self.name: result()})
        self._ended(None, lambda: {"__return__": result()})

    def raised(self, error: Exception) -> None:
        self._ended(None if isinstance(error, GraphInterrupt) else error, dict)

    def _ended(self, error: Exception | None, result: Callable[[], Any]) -> None:
        self._show("task_result", lambda: {"error": error, "result": result(), "interrupts": []})

    def _show(self, kind: str, make: Callable[[], dict[str, Any]]) -> None:
        attempt = self.attempt
        if attempt.run.streams.listeners:
            about = {"id": long_id(f"{attempt.task.id}/{self.call}"), "name": self.name}
            attempt.run.emit_detail(
                "tasks", kind, attempt.step, lambda _: about | make(), logged=False
            )
            attempt.run.hurry()

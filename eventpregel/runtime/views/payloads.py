"""What each kind of chunk holds, whether it comes from a live run or is read from the log."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Final

from eventpregel.core.commands import Interrupt
from eventpregel.core.projection import Task
from eventpregel.core.values.trees import Codec
from eventpregel.runtime.program import InputSpec
from eventpregel.runtime.state.injection import trigger_names
from eventpregel.runtime.views.snapshots import StateSnapshot, task_result, task_update

HANDLER_PREFIX: Final = "__error_handler__"


def update(task: Task, reads: InputSpec, codec: Codec, *, cached: bool) -> dict[str, Any]:
    name = HANDLER_PREFIX + task.node if task.handling else task.node
    extra = {"__metadata__": {"cached": True}} if cached else {}
    return {name: task_update(task, reads, codec), **extra}


def task_started(task: Task, given: Any) -> dict[str, Any]:
    return {"id": task.id, "name": task.node, "input": given, "triggers": trigger_names(task)}


def task_ended(
    task: Task,
    reads: InputSpec,
    codec: Codec,
    error: BaseException | None,
    asked: Sequence[Interrupt],
) -> dict[str, Any]:
    return {
        "id": task.id,
        "name": task.node,
        "error": error,
        "result": task_result(task, reads, codec),
        "interrupts": list(_plain(asked)),
    }


def checkpoint(snapshot: StateSnapshot) -> dict[str, Any]:
    tasks = [
        {"id": t.id, "name": t.name, "interrupts": _plain(t.interrupts), "state": t.state}
        for t in snapshot.tasks
    ]
    fields = {key: getattr(snapshot, key) for key in ("config", "parent_config", "values")}
    return fields | {"metadata": snapshot.metadata, "next": [*snapshot.next], "tasks": tasks}


def _plain(interrupts: Sequence[Interrupt]) -> tuple[dict[str, Any], ...]:
    return tuple(dataclasses.asdict(each) for each in interrupts)

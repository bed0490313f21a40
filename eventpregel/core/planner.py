"""Turns a frame's agenda, the list of reasons for nodes to run, into its next step's tasks."""

from collections.abc import Collection, Sequence
from typing import Any

from eventpregel.core.events import StepPlanned
from eventpregel.core.ids import short_id
from eventpregel.core.projection import Frame, Task, Trigger
from eventpregel.core.values.deltas import same


def plan(frame: Frame, deferred: Collection[str], seed: str) -> StepPlanned | None:
    """The next step, or None if nothing is due or a step is already open.

    Tasks come in the order in which the barrier applies their writes: one pull task for each node
    that was routed to or woken, by name; then one push task for each Send, in the order sent.
    """
    if not frame.agenda or (frame.tasks and not frame.replan):
        return None
    stem = f"{seed}/{frame.ns}/{frame.plans}/"
    node, via, source, _, sent, _, _ = frame.agenda[0]
    if len(frame.agenda) == 1 and not (frame.tasks or sent):  # the usual step: nothing to sort
        name = frame.former.get(node, node) if frame.former else node
        task = {"id": short_id(stem + name), "node": node, "triggers": [(via, source, 0)]}
        return StepPlanned(frame.ns, frame.step + 1, [task])
    pulls: dict[str, list[Any]] = {}
    pushes: list[tuple[Trigger, list[Any]]] = []
    for index, due in enumerate(frame.agenda):
        trigger = (due.via, due.source, index)
        if due.sent:
            pushes.append((due, [trigger]))
        else:
            pulls.setdefault(due.node, []).append(trigger)
    if deferred and (pushes or frame.tasks or any(node not in deferred for node in pulls)):
        pulls = {node: triggers for node, triggers in pulls.items() if node not in deferred}

    tasks = [
        {"id": short_id(stem + frame.former.get(node, node)), "node": node, "triggers": pulls[node]}
        for node in sorted(pulls)
    ]
    for number, (due, triggers) in enumerate(pushes):
        tasks.append({"id": short_id(f"{stem}:{number}"), "node": due.node, "triggers": triggers})
    if frame.tasks:
        tasks = _join_open_step(frame, tasks)
    return StepPlanned(frame.ns, frame.step + 1, tasks)


def _join_open_step(frame: Frame, tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """After an edit: a task that is due again keeps its id, and with it all that it has done."""
    left = list(frame.tasks.values())
    pushed = set()
    for planned in tasks:
        due = frame.agenda[planned["triggers"][0][2]]
        if (task := take_match(left, due)) is not None:
            planned["id"] = task.id
        if due.sent:
            pushed.add(planned["id"])
    pushed.update(task.id for task in left if task.sent)
    kept = [{"id": task.id, "node": task.node, "triggers": []} for task in left]
    return sorted(
        kept + tasks, key=lambda t: (True, "") if t["id"] in pushed else (False, t["node"])
    )


def take_match(tasks: list[Task], due: Trigger) -> Task | None:
    """Remove and return the task that `due` asks for again, if there is one."""
    for index, task in enumerate(tasks):
        if task.node == due.node and task.sent == due.sent and same(task.arg, due.arg):
            return tasks.pop(index)
    return None


def upcoming(frame: Frame, deferred: Collection[str], seed: str) -> Sequence[Task]:
    """The tasks of the open step, or those that the next plan will hold."""
    planned = plan(frame, deferred, seed)
    if planned is None:
        return list(frame.tasks.values())
    return [
        frame.tasks.get(t["id"])
        or Task(t["id"], t["node"], [frame.agenda[index] for _, _, index in t["triggers"]])
        for t in planned.tasks
    ]

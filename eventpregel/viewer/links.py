"""What ties an event to others, for the page's timeline, lit edges and why chains."""

from collections.abc import Sequence
from typing import Any

from eventpregel.core import events as ev
from eventpregel.core.projection import Frame


def links(body: ev.Body, frame: Frame, was_due: int) -> dict[str, Any]:
    """`frame` has just folded the event, before which its agenda had `was_due` entries."""
    match body:
        case ev.StepPlanned():
            return {"tasks": [_planned(task, frame) for task in body.tasks]}
        case ev.VersionsBumped():
            scheduled = frame.agenda[was_due - len(body.unscheduled) :]
            return {
                "keys": list(body.channels),
                "extended": [key for key, (_, how) in body.channels.items() if how == "extend"],
                "routed": [due.origin for due in scheduled if due.via != "channel"],
            }
        case ev.TaskWrote():
            return {"routes": _targets(body.routes)}
        case ev.RunStarted():
            return _started(body, frame)
        case ev.StateEdited():
            return {
                "authors": [update["node"] for update in body.updates if update["node"]],
                "routes": _targets([route for u in body.updates for route in u["routes"]]),
            }
        case ev.GraphMigrated():
            return {"frames": [_migrated(entry) for entry in body.frames]}
        case ev.GraphDeclared():
            outline = body.outline
            return {"name": outline["name"], "channels": list(outline["channels"].items())}
    return {}


def is_fresh(body: ev.Body, frame: Frame) -> bool:
    """Whether the event starts a subgraph from nothing, perhaps in a namespace used before."""
    return type(body) is ev.RunStarted and bool(body.ns) and frame.checkpoint is None


def _started(body: ev.RunStarted, frame: Frame) -> dict[str, Any]:
    found: dict[str, Any] = {"fresh": is_fresh(body, frame)}
    if body.routes:
        found["routes"] = _targets(body.routes)
    if body.mode == "input" and frame.intent:  # With no start node, it goes straight to channels.
        found["fills"] = [key for key, _ in frame.intent.authors[0].writes or ()]
    return found


def _migrated(entry: Any) -> dict[str, Any]:
    changes = entry.get("values", {})
    return {
        "ns": entry["ns"],
        "to": entry.get("to", entry["ns"]),
        "graph": entry["graph"],
        "keys": list(entry.get("keys", {}).items()),
        "set": [key for key in changes if changes[key] != "clear"],
        "dropped": [key for key in changes if changes[key] == "clear"],
    }


def _planned(planned: Any, frame: Frame) -> dict[str, Any]:
    task = frame.tasks[planned["id"]]
    return {
        "id": task.id,
        "node": task.node,
        "triggers": [(due.via, due.source, due.origin, due.sent) for due in task.triggers],
        "takes": [index for _, _, index in planned["triggers"]],
    }


def _targets(routes: Sequence[ev.Route]) -> list[ev.Route]:
    """The routes that are not Sends, which are among the event's values."""
    return [route for route in routes if len(route) == 2]

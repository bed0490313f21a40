"""The routes and changes that make a barrier arrive at exactly what a checkpoint holds."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from eventpregel.core.commands import MISSING, START
from eventpregel.core.events import Route
from eventpregel.core.fold import writes_by_key
from eventpregel.core.merging import Merged, describe
from eventpregel.core.projection import Frame, Task
from eventpregel.core.values.deltas import same
from eventpregel.integrations.langgraph_import.steps import SavedTask

_EMPTY: Final = Merged(MISSING)


def route_to(work: SavedTask) -> Route:
    if work.arg is MISSING:
        return ("edge", work.node)
    return ("input" if work.node == START else "router", work.node, work.arg)


def share_out(routes: Sequence[Route], tasks: Sequence[SavedTask]) -> None:
    """Leave each task those of `routes` that it made, and give the last all the others."""
    authors = [work.handler or work for work in tasks]
    sends = [route for route in routes if len(route) == 3]
    made = [route for work in authors for route in work.routes if len(route) == 3]
    keeps_sends = same([list(route) for route in made], [list(route) for route in sends])
    pulls = {route for route in routes if len(route) == 2}
    for work in authors:
        work.routes = [r for r in work.routes if (keeps_sends if len(r) == 3 else r in pulls)]
    left = pulls - {route for work in authors for route in work.routes if len(route) == 2}
    authors[-1].routes += [*sorted(left, key=tuple), *([] if keeps_sends else sends)]


def still_waiting(frame: Frame, due: Sequence[SavedTask]) -> list[str]:
    """The frame's unfinished tasks, if they are just those that are due again; else none."""
    tasks = frame.unfinished()
    alike = len(tasks) == len(due) and all(
        task.node == work.node and same(task.arg if task.sent else MISSING, work.arg)
        for task, work in zip(tasks, due, strict=True)
    )
    return [task.id for task in tasks] if alike else []


def changes(
    frame: Frame, state: Mapping[str, Merged], authors: Sequence[Task]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `channels` and `saved` of the barrier that leads to `state`."""
    channels, saved, written = {}, {}, writes_by_key(authors)
    for key in {**frame.values, **frame.saved, **state}:
        new = state.get(key, _EMPTY)
        shown, kept = frame.values.get(key, MISSING), frame.saved.get(key, MISSING)
        if key in written or not (same(shown, new.shown) and same(kept, new.saved)):
            change = describe(shown, new.shown, written.get(key, ()), compact=True)
            channels[key] = (frame.versions.get(key, 0) + 1, change)
            if kept is not MISSING or new.saved is not MISSING:
                saved[key] = describe(kept, new.saved, (), compact=True)
    return channels, saved

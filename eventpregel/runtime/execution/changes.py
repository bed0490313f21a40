"""Whether a thread can go on under a graph that has changed since it stopped."""

from eventpregel.core.commands import START
from eventpregel.core.errors import (
    GraphChangedError,
    did_you_mean,
)
from eventpregel.core.fold import writes_by_key
from eventpregel.core.joins import is_join, parse_join
from eventpregel.core.projection import Frame
from eventpregel.runtime.state.run import Run


def check_graph(run: Run, frame: Frame) -> None:
    """Refuse to go on if work is pending for a node or a channel that no longer exists."""
    needed = [due.node for due in frame.agenda]
    for task in frame.tasks.values():
        if task.writes is None:
            needed.append(task.node)
        elif not task.to_parent:
            needed += [route[1] for route in task.routes]
    for name in needed:
        if name not in run.program.nodes:
            raise GraphChangedError(
                f"Thread {run.writer.projection.thread!r} is waiting to run node {name!r}, which"
                f" the graph no longer has. {did_you_mean(name, set(run.program.nodes) - {START})}"
                " Put the node back, or move the thread on with update_state(..., as_node=...)."
            )
    if frame.graph != run.declaration.graph and (lost := _lost_channel(run, frame)):
        what = f"a value for the key {lost!r}"
        if is_join(lost):
            sources, target = parse_join(lost)
            what = f"an arrival at the join of {sources} into {target!r}"
        config = "the subgraph's config" if frame.ns else "config"
        raise GraphChangedError(
            f"Thread {run.writer.projection.thread!r} holds {what}, which the graph no longer has."
            f" Put it back; or call update_state({config}, {{}}), with the value under its new key"
            " if it has one, and go on."
        )


def _lost_channel(run: Run, frame: Frame) -> str | None:
    """A channel that has gone, and that holds a value or has one coming."""
    outline = run.writer.projection.graphs[frame.graph].outline
    joins = [key for key, arrived in frame.saved.items() if is_join(key) and arrived]
    gone = outline["channels"].keys() - run.program.topology.channels.keys()
    is_due = frame.tasks or frame.agenda
    held = [key for key in outline["keys"] if key in frame.values and key in frame.versions]
    wanted = (*writes_by_key(frame.finished()), *joins, *(held if is_due else ()))
    return next((key for key in wanted if key in gone), None)

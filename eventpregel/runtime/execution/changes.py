"""Whether a thread can go on under a graph that has changed since it stopped.

`obstacles` is the one judgement, and it is pure. A resume raises the first that it finds, `check`
lists them, and `migrate` writes nothing to a thread that would still have one.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from eventpregel.core.commands import START
from eventpregel.core.errors import GraphChangedError, did_you_mean
from eventpregel.core.fold import writes_by_key
from eventpregel.core.joins import is_join, parse_join
from eventpregel.core.projection import Frame
from eventpregel.runtime.program import UNNAMED, Program
from eventpregel.runtime.state.run import Run

ProblemKind: TypeAlias = Literal[
    "node", "key", "required", "class", "question", "call", "error", "busy", "unchecked"
]


class Problem(NamedTuple):
    """`summary` holds names and no values, so that it is the same for threads with one cause."""

    kind: ProblemKind
    summary: str
    cure: str
    detail: str = ""


def check_graph(run: Run, frame: Frame) -> None:
    """Refuse to go on if work is pending for a node or a channel that no longer exists."""
    projection, is_same = run.writer.projection, frame.graph == run.declaration.graph
    theirs = None if is_same else projection.graphs[frame.graph].outline
    for problem in obstacles(frame, theirs, run.program):
        config = "the subgraph's config" if frame.ns else "config"
        by_hand = (
            f"move the thread on with update_state({config}, ..., as_node=...)"
            if problem.kind == "node"
            else f"accept the loss with update_state({config}, {{}})"
        )
        raise GraphChangedError(
            f"Thread {projection.thread!r} {problem.summary}. {problem.cure} Or {by_hand}."
        )


def obstacles(
    frame: Frame, theirs: Mapping[str, Any] | None, program: Program
) -> Iterator[Problem]:
    """What `program` would lose of a frame. `theirs` is the outline that ran it, if another."""
    for node in _pending_nodes(frame):
        if node not in program.nodes:
            yield Problem(
                "node",
                f"is waiting to run node {node!r}, which the graph no longer has",
                f"{did_you_mean(node, set(program.nodes) - {START})} Put the node back, or run"
                f" `eventpregel migrate` with --rename-node {node}=NEW.",
            )
    for key in _lost_channels(frame, theirs, program) if theirs else ():
        what, rename = f"a value for the key {key!r}", f"--rename-key {key}=NEW"
        if is_join(key):
            sources, target = parse_join(key)
            what, rename = f"an arrival at the join of {sources} into {target!r}", "--rename-node"
        yield Problem(
            "key",
            f"holds {what}, which the graph no longer has",
            f"Put it back, or run `eventpregel migrate` with {rename} or --drop-key {key!r}.",
        )


def _pending_nodes(frame: Frame) -> dict[str, None]:
    needed = [due.node for due in frame.agenda]
    for task in *frame.tasks.values(), *(frame.intent.authors if frame.intent else ()):
        if task.writes is None:
            needed.append(task.node)
        elif not task.to_parent:
            needed += [route[1] for route in task.routes]
    return dict.fromkeys(needed)


def _lost_channels(frame: Frame, theirs: Mapping[str, Any], program: Program) -> list[str]:
    """The channels that have gone, and that hold a value or have one coming."""
    joins = [key for key, arrived in frame.saved.items() if is_join(key) and arrived]
    gone = theirs["channels"].keys() - program.topology.channels.keys()
    held = [key for key in theirs["keys"] if key in frame.values and key in frame.versions]
    wanted = (*keys_to_come(frame), *joins, *(held if frame.has_work() else ()))
    return [key for key in dict.fromkeys(wanted) if key in gone]


def keys_to_come(frame: Frame) -> list[str]:
    """Those of the writes, and of an input, that are logged and not yet applied."""
    authors = [*frame.finished(), *(frame.intent.authors if frame.intent else ())]
    inputs = [due.arg for due in frame.agenda if due.node == START]
    inputs += [task.arg for task in frame.unfinished() if task.node == START]
    inputs += [route[2] for author in authors for route in author.routes if route[1] == START]
    return [*writes_by_key(authors), *(key for given in inputs for key in given)]


def has_grown_from(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """A log may hold threads of several graphs, so only a name can vouch for a changed one."""
    return UNNAMED != theirs["name"] == ours["name"] and all(
        set(theirs[part]) <= set(ours[part]) for part in ("keys", "nodes")
    )

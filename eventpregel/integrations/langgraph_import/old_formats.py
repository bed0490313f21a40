"""Checkpoints in formats 1 to 3, from before LangGraph 0.5, put into the shape of format 4.

Today each node has one channel, `branch:to:node`, which says that it is due. Formats 1 and 2 have
one for each way to it: `start:node`, `branch:source:router:node`, and for a plain edge a channel
that is named after its *source*. That last one says who has run and not who is next, so the edge
has to come from the graph, from a time when the thread took it, or from what the task has saved.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha1
from typing import Any, Final, NamedTuple
from uuid import UUID, uuid5

from xxhash import xxh3_128_hexdigest

from eventpregel.core.commands import END, START, Interrupt
from eventpregel.integrations.langgraph_import.layout import EDGE, JOIN, NOT_NODES, PULL_PATH
from eventpregel.integrations.langgraph_import.source import (
    DAMAGE,
    SENDS,
    Loaded,
    SavedCheckpoint,
    SavedWrite,
    Source,
    Uncarried,
)
from eventpregel.integrations.langgraph_import.steps import (
    INTERRUPT,
    NO_WRITES,
    PULL,
    PUSH,
    RESUME,
    questions_in,
    task_id,
)
from eventpregel.integrations.langgraph_import.values import Unpacker
from eventpregel.runtime.program import Program

OLD_FORMATS: Final = (1, 2, 3)

NEEDS_EDGES: Final = (
    "it stopped midway, in a format that does not say where edges lead. Import it with graph=,"
    " or let LangGraph finish that run"
)

_THEN: Final = "::then"  # of `add_conditional_edges(then=...)`


class Saved(NamedTuple):
    checkpoint: dict[str, Any]
    writes: Sequence[SavedWrite]


class Upgrader:
    """For the checkpoints of one namespace."""

    def __init__(
        self,
        checkpoints: Iterable[Mapping[str, Any]],
        program: Program | None,
        unpacker: Unpacker,
    ) -> None:
        self._program, self._unpacker = program, unpacker
        self._seen: dict[str, set[str]] = {}  # by node: the channels that have ever started it
        self._nodes: set[str] = set()  # those with a channel of their name, as in a StateGraph
        for checkpoint in checkpoints:
            values = checkpoint["channel_values"]
            for node, seen in checkpoint["versions_seen"].items():
                if node not in NOT_NODES:
                    self._seen.setdefault(node, set()).update(seen)
                if type(values.get(node)) is str and values[node] == node:
                    self._nodes.add(node)
        if START in self._seen or self._nodes:
            self._nodes = {*self._seen, *(program.nodes if program else ())} - {START}

    def upgrade(
        self, entry: SavedCheckpoint, saved: Saved, callers: Mapping[str, str], *, is_last: bool
    ) -> Saved:
        """`callers` are the nodes, by task id, whose subgraphs were called from this checkpoint."""
        edit = str(uuid5(UUID(entry.id), INTERRUPT))  # The next checkpoint has what it wrote.
        writes = [self._write(entry, each) for each in saved.writes if each.task != edit]
        checkpoint, values = saved.checkpoint, saved.checkpoint["channel_values"]
        if sends := checkpoint.get("pending_sends"):
            values[SENDS] = sends
        if checkpoint["v"] == 3:
            return Saved(checkpoint, writes)
        if is_last:
            self._check_last(checkpoint, writes)
        edges, askers = self._edges(is_last=is_last), self._unpacker.askers
        ran = sorted(self._nodes & values.keys())
        fired = self._fired(checkpoint, ran, edges)
        named = {**callers, **{w.task: askers[w.task] for w in writes if w.task in askers}}
        named |= {write.task: write.channel for write in writes if write.channel in self._nodes}
        ids = _task_ids(entry, checkpoint, fired, writes, named)
        for node in ids.keys() - fired.keys():
            if isinstance(node, str) and ran:  # It has begun, so an edge that we lack led there.
                fired[node] = ran
        about = {"task_ids": ids, "loose_ends": ran if self._program is None else []}
        upgraded = _rechannelled(checkpoint, self._nodes, fired) | about
        return Saved(upgraded, list(_routes(writes, self._nodes, edges)))

    def _check_last(self, checkpoint: Mapping[str, Any], writes: Sequence[SavedWrite]) -> None:
        values = checkpoint["channel_values"]
        if any(name.endswith(_THEN) and values[name][0] for name in values):
            raise Uncarried("it waits in a router's then=. Let LangGraph finish that run")
        if self._program is None and START in self._seen:
            # A task that has finished has written its node's name, to the channel of that name.
            for write in writes:
                if type(value := self._unpacker.load(write.blob)) is str and value == write.channel:
                    raise Uncarried(NEEDS_EDGES)

    def _fired(
        self, checkpoint: Mapping[str, Any], ran: Sequence[str], edges: Mapping[str, set[str]]
    ) -> dict[str, list[str]]:
        """By node: its channels that hold something which it has not seen."""
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        ways = [(source, node) for source in ran for node in edges.get(source, ())]
        ways += [(name, node) for name in values if (node := _leads_to(name))]
        ways += [(name, node) for node, seen in self._seen.items() for name in seen & values.keys()]
        fired: dict[str, list[str]] = {}
        for name, node in sorted(set(ways)):
            seen = checkpoint["versions_seen"].get(node, {})
            is_new = name not in seen or versions[name] > seen[name]
            is_cut = name in ran and node not in edges.get(name, ())
            if is_new and not is_cut and not name.endswith(_THEN):
                fired.setdefault(node, []).append(name)
        return fired

    def _edges(self, *, is_last: bool) -> dict[str, set[str]]:
        """The targets of plain edges, by source. What runs next is for today's graph to say."""
        nodes = self._program.nodes if self._program else {}
        edges = {name: set(node.edges) - {END} for name, node in nodes.items() if name != START}
        if not (nodes and is_last):
            for node, seen in self._seen.items():
                for source in (seen & self._seen.keys()) - {START}:
                    edges.setdefault(source, set()).add(node)
        return edges

    def _write(self, entry: SavedCheckpoint, write: SavedWrite) -> SavedWrite:
        if write.channel == RESUME and not isinstance(
            answer := self._unpacker.load(write.blob), list
        ):
            return write._replace(blob=Loaded([answer]))
        if write.channel != INTERRUPT:
            return write
        # One that a node raised itself has no id. It needs the same in each graph that it leaves.
        outermost = entry.ns.partition("|")[0].partition(":")[2] or write.task
        questions = [
            Interrupt(each.value, each.id or xxh3_128_hexdigest(f"{outermost}{each}".encode()))
            for each in questions_in(self._unpacker.load(write.blob))
        ]
        return write._replace(blob=Loaded(questions))


def edges_taken(source: Source) -> set[tuple[str, str]]:
    """Each channel and the node that it has started, in any thread's root graph."""
    taken = set()
    for thread in source.threads():
        with suppress(*DAMAGE, Uncarried):  # Its own import will say so.
            last = [entry for entry in source.entries(thread) if not entry.ns][-1]
            seen = source.checkpoint(thread, last, Unpacker().load)["versions_seen"]
            taken |= {(name, node) for node in seen.keys() - NOT_NODES for name in seen[node]}
    return taken


def _leads_to(channel: str) -> str:
    """The node that the channel of an entry, a router, a `goto` or a join leads to."""
    is_way = channel.startswith(("start:", "branch:", JOIN)) and not channel.endswith(_THEN)
    return channel.rpartition(":")[2] if is_way else ""


def _is_edge(channel: str, nodes: Collection[str]) -> bool:
    return channel in nodes or channel.startswith(("start:", "branch:"))


def _rechannelled(
    checkpoint: Mapping[str, Any], nodes: Collection[str], fired: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """With one channel for each node, in place of all the edges to it."""

    def others(by_channel: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in by_channel.items() if not _is_edge(name, nodes)}

    old = checkpoint["channel_versions"]
    values, versions, seen = others(checkpoint["channel_values"]), others(old), {}
    for node, names in fired.items():
        if due := [old[name] for name in names if _is_edge(name, nodes)]:
            values[EDGE + node], versions[EDGE + node] = None, max(due)
    for node, its in checkpoint["versions_seen"].items():
        seen[node] = others(its)
        past = [version for name, version in its.items() if _is_edge(name, nodes)]
        if past and EDGE + node not in values:
            seen[node][EDGE + node] = versions[EDGE + node] = max(past)
    return {
        **checkpoint,
        "channel_values": values,
        "channel_versions": versions,
        "versions_seen": seen,
    }


def _routes(
    writes: Sequence[SavedWrite], nodes: Collection[str], edges: Mapping[str, set[str]]
) -> Iterator[SavedWrite]:
    for write in writes:
        if write.channel in nodes:
            targets = sorted(edges.get(write.channel, ()))
            yield from (write._replace(channel=EDGE + node) for node in targets)
            yield write._replace(channel=NO_WRITES)  # It has finished, even if nothing follows.
        elif not _is_edge(write.channel, ()):
            yield write
        elif node := _leads_to(write.channel):
            yield write._replace(channel=EDGE + node)


def _task_ids(
    entry: SavedCheckpoint,
    checkpoint: Mapping[str, Any],
    fired: Mapping[str, Sequence[str]],
    writes: Sequence[SavedWrite],
    named: Mapping[str, str],
) -> dict[str | int, str]:
    """By node, or by a Send's position. `named` has the nodes of some tasks, by their ids.

    Which channels went into an id differs between releases, so what was saved is believed first.
    """

    digest = _sha1 if checkpoint["v"] == 1 else xxh3_128_hexdigest
    hashed = partial(task_id, entry, hashed=digest)
    sends = enumerate(checkpoint["channel_values"].get(SENDS, ()))
    ids: dict[str | int, str] = {at: hashed(send.node, PUSH, str(at)) for at, send in sends}
    pushed = set(ids.values())
    ids |= {node: hashed(node, PULL, *names) for node, names in fired.items()}
    ids |= {node: task for task, node in named.items() if task not in pushed}
    ids |= {w.path.removeprefix(PULL_PATH): w.task for w in writes if w.path.startswith(PULL_PATH)}
    return ids


def _sha1(data: bytes) -> str:
    return sha1(data, usedforsecurity=False).hexdigest()

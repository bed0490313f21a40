"""One thread of the source: its namespaces, and their checkpoints as steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, Final

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.core.commands import MISSING, Interrupt
from eventpregel.core.merging import Merged, state_of
from eventpregel.core.projection import Frame
from eventpregel.core.values.trees import Tree
from eventpregel.integrations.http.secrets import is_secret
from eventpregel.integrations.langgraph_import.layout import DELTA_COUNTERS, InferredGraph, target
from eventpregel.integrations.langgraph_import.old_formats import (
    OLD_FORMATS,
    Saved,
    Upgrader,
    edges_taken,
)
from eventpregel.integrations.langgraph_import.reducers import Reducer
from eventpregel.integrations.langgraph_import.source import (
    SavedCheckpoint,
    SavedWrite,
    Source,
    Uncarried,
)
from eventpregel.integrations.langgraph_import.steps import (
    INTERRUPT,
    SavedTask,
    Step,
    StepReader,
    encode_write,
    questions_in,
)
from eventpregel.integrations.langgraph_import.values import DeltaSnapshot, Unpacker
from eventpregel.runtime.program import Program

_ENGINES_METADATA: Final = ("source", "step", "parents", "writes", "thread_id", DELTA_COUNTERS)


@attrs.frozen
class GraphCall:
    """The checkpoints of the root graph, or of one call of a subgraph."""

    entries: Sequence[SavedCheckpoint]
    number: int = 0  # among the calls of its task
    persistent: bool = False

    @property
    def has_input(self) -> bool:
        return self.entries[0].metadata.get("source") == "input"


class SavedThread:
    def __init__(self, source: Source, thread: str) -> None:
        self.codec = ValueCodec()
        self.notes: dict[str, None] = {}
        self._source, self._thread = source, thread
        self._unpacker = Unpacker()
        self._by_ns: dict[str, list[SavedCheckpoint]] = {}
        every = source.entries(thread)
        for entry in every:
            self._by_ns.setdefault(entry.ns, []).append(entry)
        # By the namespace of a task's first call, and then by the number of each call.
        self._numbered: dict[str, dict[int, list[SavedCheckpoint]]] = {}
        for ns, entries in self._by_ns.items():
            first, _, last = ns.rpartition("|")
            first, number = (first, int(last)) if last.isdigit() else (ns, 0)
            self._numbered.setdefault(first, {})[number] = entries
        self._unread = {(ns, e.id) for ns, entries in self._by_ns.items() for e in entries}
        self._edited = {e.parent for e in every if e.metadata.get("source") == "update"}
        self._layouts: dict[str, InferredGraph] = {}
        self._upgraders: dict[str, Upgrader] = {}
        self._asked_in: dict[str, str] = {}  # by a question's id: the deepest namespace so far

    def root(self) -> GraphCall:
        if "" not in self._by_ns:
            raise Uncarried("it has checkpoints of subgraphs only")
        return GraphCall(self._by_ns[""])

    def calls(self, step: Step, work: SavedTask) -> list[GraphCall]:
        """The subgraphs that a task called, each as the one branch that it ended on."""
        ns = step.entry.ns
        first = f"{ns}|{work.node}:{work.id}" if ns else f"{work.node}:{work.id}"
        numbered = sorted(self._numbered.get(first, {}).items())
        calls = [GraphCall(_last_branch(entries), number) for number, entries in numbered]
        # A subgraph with checkpointer=True has one namespace for all its calls.
        parts = (part.partition(":")[0] for part in first.split("|") if not part.isdigit())
        shared = self._by_ns.get("|".join(parts), ())
        if own := [e for e in shared if e.metadata.get("parents", {}).get(ns) == step.entry.id]:
            calls.append(GraphCall(_last_branch(own), persistent=True))
        return calls

    def memories(self) -> Iterator[GraphCall]:
        """What subgraphs with checkpointer=True remember of calls whose steps were not saved."""
        for ns in sorted(ns for ns in self._by_ns if ns and ":" not in ns):
            if unread := list(takewhile(self._is_unread, _last_branch(self._by_ns[ns])[::-1])):
                yield GraphCall(unread[::-1], persistent=True)

    def _is_unread(self, entry: SavedCheckpoint) -> bool:
        return (entry.ns, entry.id) in self._unread

    def layout(self, ns: str, locate: Callable[[], Program | None]) -> InferredGraph:
        if ns not in self._layouts:
            layout = self._layouts[ns] = InferredGraph(locate())
            for entry in self._by_ns[ns]:
                checkpoint, writes = self._saved(entry)
                layout.learn(checkpoint, entry.metadata)
                for write in writes:
                    layout.learn_task(write.path)
                    if write.channel == INTERRUPT:
                        asked = questions_in(self._unpacker.load(write.blob))
                        self._asked_in |= {question.id: ns for question in asked}
                    if target(write.channel):
                        layout.learn_channel(write.channel)
            layout.complete()
        return self._layouts[ns]

    def _checkpoint(self, entry: SavedCheckpoint) -> Any:
        return self._source.checkpoint(self._thread, entry, self._unpacker.load)

    def _saved(self, entry: SavedCheckpoint) -> Saved:
        """A checkpoint and the writes after it, in today's format."""
        saved = Saved(self._checkpoint(entry), self._source.writes(self._thread, entry))
        if saved.checkpoint["v"] not in OLD_FORMATS:
            return saved
        ns, entries = entry.ns, self._by_ns[entry.ns]
        if ns not in self._upgraders:
            every, program = map(self._checkpoint, entries), self._layouts[ns].program
            self._upgraders[ns] = Upgrader(every, program, self._unpacker)
        callers = self._callers.get((ns, entry.id), {})
        return self._upgraders[ns].upgrade(entry, saved, callers, is_last=entry is entries[-1])

    @cached_property
    def _callers(self) -> dict[tuple[str, str], dict[str, str]]:
        """By namespace and checkpoint: the node of each task that called a subgraph from there."""
        callers: dict[tuple[str, str], dict[str, str]] = {}
        for ns, entries in self._by_ns.items():
            outer, _, last = ns.rpartition("|")
            node, _, task = last.partition(":")
            if task and (parent := entries[0].metadata.get("parents", {}).get(outer)):
                callers.setdefault((outer, parent), {})[task] = node
        return callers

    def step(self, entry: SavedCheckpoint) -> Step:
        self._unread.discard((entry.ns, entry.id))
        reader = StepReader(self._layouts[entry.ns], self._unpacker, self.codec)
        return reader.read(entry, *self._saved(entry), entry.id in self._edited)

    def own_questions(self, step: Step, work: SavedTask) -> list[Interrupt]:
        """A subgraph's question is saved again for each task that it rises through."""
        return [asked for asked in work.questions if self._asked_in[asked.id] == step.entry.ns]

    def others_went_on(self, step: Step) -> bool:
        """Whether any thread has taken an edge that this step may have, but does not know of."""
        if self._source.edges is None:
            self._source.edges = edges_taken(self._source)
        due = {work.node for work in step.due}
        return any(name in step.loose_ends and node not in due for name, node in self._source.edges)

    def unread(self) -> int:
        return len(self._unread)

    def metadata(self, step: Step) -> dict[str, Tree]:
        """LangGraph copies `configurable` into it, and that is where keys are passed."""
        kept = {}
        for name, value in step.entry.metadata.items():
            if isinstance(value, str) and is_secret(name):
                self.notes[f"the metadata {name!r}, which looks like a secret"] = None
            elif name not in _ENGINES_METADATA:
                kept[name] = self.codec.encode(value)
        return kept

    def state(self, step: Step, parent: Step | None, frame: Frame) -> dict[str, Merged]:
        """Each channel that has a value at this checkpoint. `frame` stands at its parent."""
        layout = self._layouts[step.entry.ns]
        state = {
            key: self._channel(
                key, value.value if isinstance(value, DeltaSnapshot) else value, layout
            )
            for key, value in step.values.items()
        }
        follows_on = parent and step.follows(parent)
        for key in sorted(layout.deltas):
            reducer = Reducer(layout.program, key)
            if key not in state:
                writes = self._delta_writes(key, step, parent)
                state[key] = reducer.apply(frame.values.get(key, MISSING), writes)
            elif follows_on and (writes := self._delta_writes(key, step, parent)):
                reducer.check(reducer.apply(frame.values.get(key, MISSING), writes), state[key])
        for key, (arrived, is_full) in step.joins.items():
            state[key] = Merged(None if is_full else MISSING, arrived)
        return state

    def _channel(self, key: str, value: Any, layout: InferredGraph) -> Merged:
        """A checkpoint holds what a channel saves. Only its class knows what it then shows."""
        tree, program = self.codec.encode(value), layout.program
        channel = program and program.topology.channels.get(key)
        if not program or not channel or type(channel).__module__.startswith("eventpregel."):
            return Merged(tree)
        saved = program.codec.decode(tree)
        try:
            return state_of(channel.from_checkpoint(saved), key, program.codec)
        except Exception as error:
            raise Uncarried(
                f"the channel of {key!r} raised {error!r}. Make it accept what it once saved"
            ) from error

    def _delta_writes(self, key: str, step: Step, parent: Step | None) -> list[Tree]:
        """The writes to a `DeltaChannel` that lead to this checkpoint, in their order."""
        if step.source == "fork":
            return []
        saved = parent.saved if parent else self._saved_by_last_call(key, step.entry)
        ordered = sorted(saved, key=lambda w: (w.path, w.task, w.position))
        values = (self._unpacker.load(write.blob) for write in ordered if write.channel == key)
        return [encode_write(self.codec, value) for value in values]

    def _saved_by_last_call(self, key: str, entry: SavedCheckpoint) -> Sequence[SavedWrite]:
        before = next((e for e in self._by_ns[entry.ns] if e.id == entry.parent), None)
        if before and self._is_unread(before):
            raise Uncarried(
                f"the DeltaChannel {key!r} in {entry.ns!r} rests on calls that no saved step leads"
                " to. Let LangGraph finish that step"
            )
        return self._source.writes(self._thread, before) if before else ()


def _last_branch(entries: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    by_id = {entry.id: entry for entry in entries}
    branch = [by_id.pop(entries[-1].id)]
    while branch[-1].parent in by_id:
        branch.append(by_id.pop(str(branch[-1].parent)))
    return branch[::-1]

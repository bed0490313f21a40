"""Checkpoints and tasks as `get_state` and the streams show them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from eventpregel.core import structs
from eventpregel.core.barrier import Rejected
from eventpregel.core.commands import START, Interrupt
from eventpregel.core.events import EMPTY
from eventpregel.core.planner import upcoming
from eventpregel.core.projection import IMPORTED, Frame, Projection, Task
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.checkpoints import HistoricCheckpoint, checkpoint_id
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.program import InputSpec, Program
from eventpregel.runtime.recording.interrupt_matcher import shown as as_interrupt
from eventpregel.runtime.state.inputs import Reader, shape


class PregelTask(NamedTuple):
    id: str
    name: str
    path: tuple[str | int, ...]
    error: BaseException | None = None
    interrupts: tuple[Interrupt, ...] = ()
    state: Any = None
    """For a task that runs a subgraph: its config, or with `subgraphs=True` its snapshot."""
    result: Any = None


class StateSnapshot(NamedTuple):
    """A checkpoint: the state at a barrier, and the step that follows it."""

    values: Any
    next: tuple[str, ...]
    config: dict[str, Any]
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]


def config_of(thread: str, ns: str, place: Sequence[Any] | None = None) -> dict[str, Any]:
    configurable = {"thread_id": thread, "checkpoint_ns": ns}
    if place:
        configurable["checkpoint_id"] = checkpoint_id(thread, place[0], place[1])
    return {"configurable": configurable}


def empty_snapshot(config: dict[str, Any]) -> StateSnapshot:
    return StateSnapshot({}, (), config, None, None, None, (), ())


def _writes(task: Task, reads: InputSpec, codec: Codec) -> list[tuple[str, Any]]:
    writes = () if task.to_parent else task.writes or ()
    return [(key, codec.decode(tree)) for key, tree in writes if key in reads.keys]


def task_update(task: Task, reads: InputSpec, codec: Codec) -> Any:
    """A task's writes to the keys of `reads`, as one update, or a list if a key comes twice."""
    writes = _writes(task, reads, codec)
    if len(dict(writes)) < len(writes):
        return [value if reads.bare else {key: value} for key, value in writes]
    return shape(reads, dict(writes)) if writes else None


def task_result(task: Task, reads: InputSpec, codec: Codec) -> dict[str, Any]:
    """The same writes by key. A key that comes twice has `{"$writes": [first, second]}`."""
    by_key: dict[str, list[Any]] = {}
    for key, value in _writes(task, reads, codec):
        by_key.setdefault(key, []).append(value)
    return {key: each[0] if len(each) == 1 else {"$writes": each} for key, each in by_key.items()}


@structs.frozen
class SnapshotBuilder:
    """Builds snapshots for one thread. Without a `program`, it goes by what the log declares."""

    thread: str
    program: Program | None
    codec: Codec
    subgraph: Callable[[dict[str, Any]], Any] = dict  # from a subgraph's config to a task's state

    def latest(self, projection: Projection, frame: Frame, *, preview: bool) -> StateSnapshot:
        """The newest checkpoint. With `preview`, the finished tasks' writes count as applied."""
        outline = projection.graphs[frame.graph].outline
        tasks = upcoming(frame, outline["deferred"], projection.id_seed)
        changed: Mapping[str, Tree] = EMPTY
        if preview and self.program is not None and (finished := frame.finished()):
            with suppress(Rejected):
                barrier = self.program.barrier(self.codec)
                changed = barrier.preview(frame, finished)
        asked = {task.id: listed(projection, frame, self.codec, task) for task in tasks}
        return self._snapshot(frame, outline, tasks, asked, changed, preview)

    def past(self, past: HistoricCheckpoint) -> StateSnapshot:
        outline = past.declaration.outline
        tasks = past.tasks or upcoming(past.frame, outline["deferred"], past.seed)
        asked = {task.id: self._last_asked(task, past) for task in tasks}
        return self._snapshot(past.frame, outline, tasks, asked, EMPTY, False)

    def _last_asked(self, task: Task, past: HistoricCheckpoint) -> tuple[Interrupt, ...]:
        questions = [q for q in task.questions.values() if q.status != "replaced"]
        last = past.waited.get(task.id) or [q for q in questions if q.status == "open"]
        return tuple(as_interrupt(question, self.codec) for question in last or questions[-1:])

    def _snapshot(
        self,
        frame: Frame,
        outline: Mapping[str, Any],
        tasks: Sequence[Task],
        asked: Mapping[str, tuple[Interrupt, ...]],
        changed: Mapping[str, Tree],
        preview: bool,
    ) -> StateSnapshot:
        reads = self.program.shown if self.program else InputSpec(outline["keys"])
        if len(tasks) > 1:
            rank = {
                name: index
                for index, name in enumerate(
                    self.program.nodes if self.program else outline["nodes"]
                )
            }
            tasks = sorted(tasks, key=lambda task: -1 if task.sent else rank.get(task.node, 0))
        shown = tuple(
            self._task(frame, task, index, reads, asked[task.id])
            for index, task in enumerate(tasks)
        )
        # A step whose tasks have all finished still has its barrier to come.
        left = [task for task in tasks if task.writes is None] if preview else tasks
        last = frame.checkpoint
        if self.program is not None and IMPORTED in outline:  # It was imported without them.
            frame = attrs.evolve(frame, values={**self.program.declaration.initial, **frame.values})
        return StateSnapshot(
            shape(reads, Reader(frame, self.codec).read(reads, changed)),
            tuple(task.node for task in left or tasks),
            config_of(self.thread, frame.ns, last),
            self.metadata(frame),
            last.at if last else None,
            config_of(self.thread, frame.ns, last.parent) if last and last.parent else None,
            shown,
            tuple(interrupt for task in shown for interrupt in task.interrupts),
        )

    def metadata(self, frame: Frame) -> dict[str, Any] | None:
        if (last := frame.checkpoint) is None:
            return None
        given = {key: self.codec.decode(tree) for key, tree in last.metadata.items()}
        return {**given, "source": last.source, "step": last.step, "parents": {}}

    def _task(
        self, frame: Frame, task: Task, index: int, reads: InputSpec, asked: tuple[Interrupt, ...]
    ) -> PregelTask:
        pushed = task.sent and task.node != START
        path = ("__pregel_push", index, False) if pushed else ("__pregel_pull", task.node)
        error = None if task.error is None else self.codec.decode_error(task.error)
        result = None if task.writes is None else shape(reads, task_result(task, reads, self.codec))
        return PregelTask(task.id, task.node, path, error, asked, self._state(frame, task), result)

    def _state(self, frame: Frame, task: Task) -> Any:
        children = list(task.children.values())
        if children:
            ns = next((child for child in children if child.values is None), children[-1]).ns
            return self.subgraph(config_of(self.thread, ns))
        node = self.program.nodes.get(task.node) if self.program else None
        if node is None or not node.is_subgraph or node.source.checkpointer is False:
            return None
        return self.subgraph(config_of(self.thread, frame.child_ns(task)))

"""The chunks of each stream mode, read from a run's events instead of from the run.

They are those that `astream(version="v2")` yields, which a test holds them to. This module says
which event gives which chunks, and `runtime/views/payloads.py` what they hold. An event's possible
chunks are numbered, as *slots*, whichever modes are wanted, so a chunk's position is the same for
every reader.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Final, NamedTuple, TypeAlias

from eventpregel.codec import ValueCodec
from eventpregel.core import events as ev
from eventpregel.core.commands import START, Interrupt
from eventpregel.core.projection import Frame, Projection, Task
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.graph.subgraphs import locate
from eventpregel.log.event import view
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.program import InputSpec, Program
from eventpregel.runtime.state.injection import task_metadata
from eventpregel.runtime.state.inputs import Reader, shape
from eventpregel.runtime.state.streams import INTERRUPT
from eventpregel.runtime.views import payloads
from eventpregel.runtime.views.messages import HIDDEN, message_id, written_by
from eventpregel.runtime.views.snapshots import SnapshotBuilder

Position: TypeAlias = tuple[int, int, int]
"""The event's offset, the slot, and the chunk's number within the slot."""

Slot: TypeAlias = tuple[str, Callable[[], Iterable[Any]]]
"""A mode, and the function that makes its chunks if they are wanted."""

_PLAIN_CODEC: Final = ValueCodec(mode="read")


class Logged(NamedTuple):
    position: Position
    mode: str
    ns: tuple[str, ...]
    data: Any


class ChunkReader:
    """Turns a run's events, in order, into chunks. With no `program`, it goes by the log alone."""

    def __init__(self, program: Program | None, modes: Collection[str], subgraphs: bool) -> None:
        self._program, self._modes, self._subgraphs = program, modes, subgraphs
        self._codec = program.reading_codec if program else _PLAIN_CODEC
        self._shown: set[str] = set()  # the ids of messages that are not news
        self._has_begun = False

    def chunks(self, event: ev.Body, after: Projection, since: int) -> Iterator[Logged]:
        """The chunks of an event, unless its offset is before `since`."""
        ns = getattr(event, "ns", "")
        path = tuple(ns.split("|")) if ns else ()
        slots: list[Slot] = [("events", lambda: [view(event, after, self._codec)])]
        if ns in after.frames and (self._subgraphs or not ns):
            program = self._program and locate(self._program, after, ns)
            slots += self._slots(event, _FrameView(after, after.frames[ns], program))
        for number, (mode, make) in enumerate(slots):
            # Messages are always made, since each depends on those before it.
            if mode in self._modes and (after.offset >= since or mode == "messages"):
                for index, data in enumerate(make()):
                    yield Logged((after.offset, number, index), mode, path, data)

    def _slots(self, event: ev.Body, at: "_FrameView") -> Iterator[Slot]:
        frame = at.frame
        match event:
            case ev.RunStarted():
                is_restart = self._has_begun and (not event.ns or event.mode == "continue")
                self._has_begun = self._has_begun or not event.ns
                if "messages" in self._modes:
                    done = (tree for task in frame.finished() for _, tree in task.writes or ())
                    self._shown.update(_message_ids([*frame.values.values(), *done]))
                if frame.intent is None and not (is_restart and not event.ns):
                    yield from at.resumed()
            case ev.VersionsBumped(source="command"):
                yield from at.resumed()
            case ev.VersionsBumped():
                changed = (key for key in event.channels if key in frame.values)
                if event.source == "loop" and any(key in at.reads.keys for key in changed):
                    yield "values", at.values
                yield from at.checkpoint()
            case ev.StepPlanned():
                yield from at.started()
            case ev.TaskWrote() if event.node != START and not event.to_parent:
                task = frame.tasks[event.task]
                yield "messages", partial(self._messages, at, task)
                yield "updates", lambda: [at.update(task)]
                yield from at.ended(task)
            case ev.TaskFailed(then="raise") if event.node != START:
                yield from at.ended(frame.tasks[event.task], at.codec.decode_error(event.error))
            case ev.RunEnded(status="paused"):
                yield from at.paused()

    def _messages(self, at: "_FrameView", task: Task) -> Iterator[Any]:
        node = at.program.nodes.get(task.node) if at.program else None
        if node is not None and HIDDEN in node.tags:
            return
        chats = at.program.topology.tree_reducers if at.program else ()
        given = list(task.arg.values()) if type(task.arg) is dict else [task.arg]
        known = set(_message_ids([*at.frame.values.values(), *given]))
        metadata = {
            **{key: at.codec.decode(tree) for key, tree in at.frame.metadata.items()},
            "thread_id": at.projection.thread,
            **task_metadata(task, at.frame.step + 1, at.frame.child_ns(task)),
            **(node.metadata if node else {}),
        }
        for message in written_by(task, at.codec, chats):
            name = message_id(message)
            if name not in known and name not in self._shown:
                self._shown.update([name] if name else ())
                yield message, dict(metadata)


def _message_ids(trees: Iterable[Tree]) -> Iterator[str]:
    for tree in trees:
        for item in tree if type(tree) is list else (tree,):
            fields = item.get("v") if type(item) is dict and TAG in item else item
            if type(fields) is dict and type(name := fields.get("id")) is str:
                yield name


class _FrameView:
    """What can be said of one namespace, just after an event."""

    def __init__(self, projection: Projection, frame: Frame, program: Program | None) -> None:
        self.projection, self.frame, self.program = projection, frame, program
        self.codec = program.reading_codec if program else _PLAIN_CODEC
        self._snapshots = SnapshotBuilder(projection.thread, program, self.codec)

    @property
    def reads(self) -> InputSpec:
        if self.program is not None:
            return self.program.shown
        return InputSpec(self.projection.graphs[self.frame.graph].outline["keys"])

    def values(self) -> list[Any]:
        state = Reader(self.frame, self.codec).read(self.reads)
        return [shape(self.reads, state)] if state else []

    def update(self, task: Task, *, cached: bool = False) -> dict[str, Any]:
        return payloads.update(task, self.reads, self.codec, cached=cached)

    def _detail(self, mode: str, kind: str, make: Callable[[], Iterable[Any]]) -> list[Slot]:
        step = self.frame.step + (kind != "checkpoint")
        about = {"step": step, "timestamp": self.projection.at, "type": kind}
        return [(mode, make), ("debug", lambda: (about | {"payload": each} for each in make()))]

    def checkpoint(self) -> list[Slot]:
        def payload() -> Iterator[Any]:
            yield payloads.checkpoint(
                self._snapshots.latest(self.projection, self.frame, preview=False)
            )

        return self._detail("checkpoints", "checkpoint", payload)

    def resumed(self) -> Iterator[Slot]:
        done = [task for task in self.frame.finished() if task.node != START]
        yield from self.checkpoint()
        yield "values", self.values
        yield "updates", lambda: (self.update(task, cached=True) for task in done)
        yield from self.started()

    def started(self) -> list[Slot]:
        def payload(task: Task) -> dict[str, Any]:
            node = self.program.nodes.get(task.node) if self.program else None
            reads = node.reads if node else self.reads
            if task.sent:
                given = self.codec.decode(task.arg)
            else:
                given = shape(reads, Reader(self.frame, self.codec).read(reads))
            return payloads.task_started(task, given)

        tasks = [task for task in self.frame.unfinished() if task.node != START]
        return self._detail("tasks", "task", lambda: map(payload, tasks))

    def _asked(self, task: Task | None = None) -> Sequence[Interrupt]:
        return listed(self.projection, self.frame, self.codec, task)

    def ended(self, task: Task, error: BaseException | None = None) -> list[Slot]:
        def payload() -> Iterator[Mapping[str, Any]]:
            yield payloads.task_ended(task, self.reads, self.codec, error, self._asked(task))

        return self._detail("tasks", "task_result", payload)

    def paused(self) -> Iterator[Slot]:
        asking = [task for task in self.frame.tasks.values() if self._asked(task)]
        for task in asking:
            yield from self.ended(task)
        asked = [self._asked(task) for task in asking] or ([] if self.frame.ns else [()])
        yield "updates", lambda: ({INTERRUPT: each} for each in asked)

        def values() -> Iterator[Any]:
            state = self._snapshots.latest(self.projection, self.frame, preview=True).values
            yield {**(state if isinstance(state, dict) else {}), INTERRUPT: self._asked()}

        if asking:
            yield "values", values

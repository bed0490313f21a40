"""What one checkpoint means: the state at a barrier, the tasks due, and how far each has got."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final
from uuid import UUID

import attrs
from xxhash import xxh3_128_hexdigest

from eventpregel.core.commands import MISSING, START, Interrupt, Overwrite
from eventpregel.core.events import Route, Write
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.integrations.langgraph_import.layout import (
    EDGE,
    JOIN,
    PULL_PATH,
    InferredGraph,
    target,
)
from eventpregel.integrations.langgraph_import.source import SENDS, SavedCheckpoint, SavedWrite
from eventpregel.integrations.langgraph_import.values import Unpacker

CALLER: Final = "00000000-0000-0000-0000-000000000000"
"""The task id under which a `Command` given as input is saved."""

_ERROR, INTERRUPT, RESUME, _RETURN = "__error__", "__interrupt__", "__resume__", "__return__"
_HANDLED, NO_WRITES = "__error_source_node__", "__no_writes__"
PULL, PUSH = "__pregel_pull", "__pregel_push"


@attrs.define
class SavedTask:
    """A task, with all that was saved of it."""

    id: str
    node: str
    arg: Tree = MISSING  # of a Send, or the input
    woken_by: Sequence[str] = ()  # our channels; none if an edge or a Send leads here
    is_finished: bool = False
    writes: list[Write] = attrs.Factory(list)
    routes: list[Route] = attrs.Factory(list)
    questions: Sequence[Interrupt] = ()
    answers: Sequence[Any] = ()
    is_answered: bool = False  # the last answer is known to be to `questions`
    error: str | None = None
    handler: "SavedTask | None" = None

    @property
    def has_begun(self) -> bool:
        return self.is_finished or bool(self.questions or self.answers) or self.error is not None


@attrs.define
class Step:
    entry: SavedCheckpoint
    at: str
    number: int
    values: dict[str, Any]  # as LangGraph saved them
    joins: dict[str, tuple[list[str], bool]]  # who has arrived, and whether that is everyone
    due: list[SavedTask]
    held: list[SavedTask]  # deferred nodes whose turn has not come
    command: SavedTask
    last_ran: Sequence[str]
    saved: Sequence[SavedWrite]
    strays: Sequence[str]  # tasks that wrote, and are none of those due
    loose_ends: Sequence[str] = ()  # nodes that just ran, whose edges an old format does not tell

    @property
    def source(self) -> str:
        return str(self.entry.metadata.get("source", "loop"))

    def follows(self, parent: "Step") -> bool:
        """Whether it is what came of the very next step after `parent`."""
        return self.source == "loop" and parent.number + 1 == self.number

    @property
    def task_results(self) -> int:
        """How many calls of a `@task` had returned."""
        return sum(write.channel == _RETURN for write in self.saved)


@attrs.frozen
class StepReader:
    layout: InferredGraph
    unpacker: Unpacker
    codec: Codec

    def read(
        self,
        entry: SavedCheckpoint,
        checkpoint: Mapping[str, Any],
        saved: Sequence[SavedWrite],
        is_edited: bool,
    ) -> Step:
        layout, values = self.layout, checkpoint["channel_values"]
        by_task: dict[str, list[SavedWrite]] = {}
        for write in saved:
            by_task.setdefault(write.task, []).append(write)
        command = self._fill(SavedTask(CALLER, ""), by_task.pop(CALLER, []))
        due, held = self._pulls(checkpoint, [r[1] for r in command.routes if len(r) == 2])
        # Writes name their task by an id, and only newer files also by its path.
        by_path = {write.path: write.task for write in saved}
        known = checkpoint.get("task_ids", {})  # those of an old format
        for work in due:
            given = known.get(work.node) or by_path.get(PULL_PATH + work.node)
            work.id = given or task_id(entry, work.node, PULL, *sorted(layout.triggers[work.node]))
        sends: list[Route] = [
            ("", send.node, self.codec.encode(send.arg)) for send in values.get(SENDS, ())
        ]
        sends += [route for route in command.routes if len(route) == 3]
        due += [
            SavedTask(known.get(at) or task_id(entry, node, PUSH, str(at)), node, arg)
            for at, (_, node, arg) in enumerate(sends)
        ]
        if not is_edited:
            _pair_leftovers(due, by_task)
        self._match(due, by_task, entry)
        return Step(
            entry,
            checkpoint["ts"],
            int(entry.metadata["step"]),
            {key: value for key, value in values.items() if layout.is_value(key)},
            dict(self._joins(values)),
            due,
            held,
            command,
            _last_ran(checkpoint["versions_seen"], layout),
            saved,
            [task for task, writes in by_task.items() if _is_stray(writes)],
            checkpoint.get("loose_ends", ()),
        )

    def _pulls(
        self, checkpoint: Mapping[str, Any], goto: Sequence[str]
    ) -> tuple[list[SavedTask], list[SavedTask]]:
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        due: list[SavedTask] = []
        held: list[SavedTask] = []
        for node, triggers in sorted(self.layout.triggers.items()):
            seen = checkpoint["versions_seen"].get(node, {})
            fired = [
                channel
                for channel in sorted(triggers & values.keys())
                if channel not in seen or versions[channel] > seen[channel]
                if self._is_filled(channel, values[channel])
            ]
            if node == START and fired:
                due.append(SavedTask("", node, self.codec.encode(values[START])))
            elif fired or node in goto:
                woken_by = [self.layout.key(c) for c in fired if not c.startswith(EDGE)]
                waits = bool(fired) and all(_is_held(channel, values[channel]) for channel in fired)
                (held if waits else due).append(SavedTask("", node, woken_by=woken_by))
        return due, held

    def _is_filled(self, channel: str, value: Any) -> bool:
        if not channel.startswith(JOIN):
            return True
        return _arrived(value) == self.layout.join_sources(channel)

    def _joins(self, values: Mapping[str, Any]) -> Iterator[tuple[str, tuple[list[str], bool]]]:
        for channel, value in values.items():
            if channel.startswith(JOIN) and (arrived := _arrived(value)):
                yield self.layout.key(channel), (arrived, self._is_filled(channel, value))

    def _match(
        self, due: list[SavedTask], by_task: dict[str, list[SavedWrite]], entry: SavedCheckpoint
    ) -> None:
        """Hand each task its writes, which leaves in `by_task` those of no task."""
        for work in due:
            writes = by_task.pop(work.id, [])
            self._fill(work, writes)
            if any(write.channel == _HANDLED for write in writes):
                handler = SavedTask(_handler_id(entry, work, by_task), work.node)
                work.handler = self._fill(handler, by_task.pop(handler.id, []))

    def _fill(self, work: SavedTask, saved: Sequence[SavedWrite]) -> SavedTask:
        results = [w for w in saved if w.channel not in (_ERROR, INTERRUPT, RESUME, _HANDLED)]
        for write in sorted(results, key=lambda write: write.position):
            self._add_result(work, write.channel, self.unpacker.load(write.blob))
        work.is_finished = bool(results)
        for write in saved if work.id != CALLER else ():
            # Neither an error nor a question is cleared when the task goes on: the later stands.
            if write.channel == _ERROR:
                work.error, work.questions = str(self.unpacker.load(write.blob)), ()
            elif write.channel == INTERRUPT:
                work.error, work.questions = None, questions_in(self.unpacker.load(write.blob))
            elif write.channel == RESUME:
                work.answers = self.unpacker.load(write.blob)
        # A result's position counts the answers before it, and only the first list of them is kept.
        answered = min((write.position for write in results), default=0)
        work.is_answered = 0 < answered == len(work.answers)
        return work

    def _add_result(self, work: SavedTask, channel: str, value: Any) -> None:
        if channel == SENDS:
            work.routes.append(("router", value.node, self.codec.encode(value.arg)))
        elif channel.startswith(EDGE):
            work.routes.append(("edge", target(channel)))
        elif channel != NO_WRITES:
            work.writes.append((self.layout.key(channel), encode_write(self.codec, value)))


def questions_in(saved: Any) -> list[Interrupt]:
    return saved if isinstance(saved, list) else [saved]


def encode_write(codec: Codec, value: Any) -> Tree:
    if type(value) is dict and list(value) == ["__overwrite__"]:
        value = Overwrite(value["__overwrite__"])
    return codec.encode(value)


def _arrived(value: Any) -> list[str]:
    return sorted(value[0] if isinstance(value, list) else value)


def _is_held(channel: str, value: Any) -> bool:
    return bool(target(channel)) and isinstance(value, list) and not value[1]


def _pair_leftovers(due: Sequence[SavedTask], by_task: Mapping[str, Sequence[SavedWrite]]) -> None:
    """A task's id cannot be worked out if it covers a join that nothing has written to yet."""
    idle = [work for work in due if work.id not in by_task]
    others = by_task.keys() - {work.id for work in due}
    strays = [task for task in others if not by_task[task][0].path and _is_stray(by_task[task])]
    if len(idle) == len(strays) == 1 and idle[0].arg is MISSING:
        idle[0].id = strays[0]


def _is_stray(writes: Sequence[SavedWrite]) -> bool:
    """Not so the writes of an edit or of a `@task`, which belong to no node."""
    path = writes[0].path
    if path:
        return path.startswith(PULL_PATH)
    return all(write.channel != _RETURN for write in writes)


def _last_ran(versions_seen: Mapping[str, Mapping[str, Any]], layout: InferredGraph) -> list[str]:
    """The nodes that have seen the newest version. One is a count, a dot and a random part."""
    newest = {
        node: max(int(str(version).partition(".")[0]) for version in seen.values())
        for node, seen in versions_seen.items()
        if seen and node in layout.triggers
    }
    return sorted(node for node, version in newest.items() if version == max(newest.values()))


def _handler_id(entry: SavedCheckpoint, failed: SavedTask, candidates: Mapping[str, object]) -> str:
    names = (f"__error_handler__{failed.node}", "__default_error_handler__")
    parts, within = (PUSH, "node_error_handler", failed.id), f"{failed.node}:{failed.id}"
    ids = [task_id(entry, name, *parts, within=within) for name in names]
    return next((task for task in ids if task in candidates), ids[0])


def task_id(
    entry: SavedCheckpoint,
    node: str,
    *parts: str,
    within: str = "",
    hashed: Callable[[bytes], str] = xxh3_128_hexdigest,
) -> str:
    """The id that LangGraph gives to a task of the step after a checkpoint."""
    ns = "|".join(filter(None, (entry.ns, within, node)))
    text = "".join((ns, str(int(entry.metadata["step"]) + 1), node, *parts))
    return str(UUID(hashed(UUID(entry.id).bytes + text.encode())[:32]))

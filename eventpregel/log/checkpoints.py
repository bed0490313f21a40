"""LangGraph's checkpoints, read from events: each is a barrier, with the step that follows it."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

from eventpregel.core.errors import UnknownOffsetError
from eventpregel.core.events import (
    Body,
    Branched,
    GraphMigrated,
    RunEnded,
    StepPlanned,
    VersionsBumped,
)
from eventpregel.core.projection import Declaration, Frame, Projection, Question, Task
from eventpregel.log.chain import GENESIS
from eventpregel.log.database import Row
from eventpregel.log.records import parse, peek
from eventpregel.log.repository import Segment, ThreadRepository

_NOT_CHECKPOINTS = ("command", "partial")


class CheckpointRef(NamedTuple):
    """Where a checkpoint's barrier is, and how far the thread that asks can see past it."""

    thread: str
    offset: int
    horizon: int


class HistoricCheckpoint(NamedTuple):
    """A frame at a barrier, and what became of the tasks that followed."""

    frame: Frame
    seed: str
    declaration: Declaration
    tasks: Sequence[Task]
    waited: dict[str, list[Question]]  # by task: what it, or a subgraph of it, last paused on


def checkpoint_id(reader: str, thread: str, offset: int) -> str:
    """The id of a barrier. One that `reader` inherited through a fork also names its thread."""
    return f"{offset:012d}" if thread == reader else f"{offset:012d}@{thread}"


def is_newest(projection: Projection, ns: str, wanted: object) -> bool:
    """Whether this is the id of a namespace's newest checkpoint, even from before it moved."""
    frame = projection.frames.get(ns)
    last = frame.checkpoint if frame else None
    return last is not None and wanted == checkpoint_id(projection.thread, *last[:2])


def migrations(repository: ThreadRepository, thread: str) -> list[GraphMigrated]:
    """Those of a thread and of its ancestors, on any branch and even after the fork, in order."""
    names = [segment.thread for segment in ancestry(repository, thread)]
    rows = (
        r for n in reversed(names) for r in repository.database.read(n, kind=GraphMigrated.kind)
    )
    return [body for body in map(repository.body, rows) if isinstance(body, GraphMigrated)]


def migrations_behind(repository: ThreadRepository, now: Projection) -> list[GraphMigrated]:
    """Those that this state is made from, in order."""
    segments = list(repository.lineage(now.thread, now.offset)) if now.migrations else []
    read = repository.database.read
    rows = (row for each in reversed(segments) for row in read(*each, kind=GraphMigrated.kind))
    return [body for body in map(repository.body, rows) if isinstance(body, GraphMigrated)]


def _is_checkpoint(repository: ThreadRepository, row: Row, before: Row | None, ns: str) -> bool:
    if row.kind != VersionsBumped.kind:
        return False
    if keys := repository.database.keys:
        return _ends_step(parse(row, before.hash if before else GENESIS, row.offset, keys), ns)
    fields = peek(row)
    return fields.get("ns") == ns and fields.get("source") not in _NOT_CHECKPOINTS


def ancestry(repository: ThreadRepository, thread: str) -> Iterator[Segment]:
    """The whole of a thread, then as much of each ancestor as came before the fork."""
    head = repository.database.head(thread)
    stop = head.offset if head else -1
    while stop >= 0:
        yield Segment(thread, 0, stop)
        source = next(islice(repository.lineage(thread, 0), 1, None), None)
        if source is None:
            return
        thread, stop = source.thread, source.stop


def places(
    repository: ThreadRepository, thread: str, ns: str, before: CheckpointRef | None = None
) -> Iterator[CheckpointRef]:
    """The checkpoints of every branch, newest first."""
    for name, _, horizon in ancestry(repository, thread):
        if before is not None and before.thread != name:
            continue
        stop, before = before.offset - 1 if before else horizon, None
        rows = repository.database.read(name, 0, stop, reverse=True)
        for row, earlier in pairwise(chain(rows, [None])):
            if row and _is_checkpoint(repository, row, earlier, ns):
                yield CheckpointRef(name, row.offset, horizon)


def newest(repository: ThreadRepository, thread: str, ns: str) -> CheckpointRef:
    for place in places(repository, thread, ns):
        return place
    raise UnknownOffsetError(
        f"Thread {thread!r} has no checkpoint in namespace {ns!r}."
        " Take a subgraph's config from get_state(config).tasks."
    )


def find(repository: ThreadRepository, thread: str, ns: str, wanted: object) -> CheckpointRef:
    digits, _, owner = str(wanted).partition("@")
    if digits.isascii() and digits.isdigit():
        for name, _, horizon in ancestry(repository, thread):
            if name == (owner or thread) and int(digits) <= horizon:
                row, earlier = (repository.row(name, int(digits) - back) for back in (0, 1))
                if row is not None and _is_checkpoint(repository, row, earlier, ns):
                    return CheckpointRef(name, row.offset, horizon)
    ids = [checkpoint_id(thread, *place[:2]) for place in places(repository, thread, ns)]
    where = f"Thread {thread!r}" + (f", in namespace {ns!r}," if ns else "")
    valid = f"Its {len(ids)} run from {ids[-1]!r} to {ids[0]!r}" if ids else "It has none yet"
    raise UnknownOffsetError(
        f"{where} has no checkpoint {wanted!r}. {valid}; get_state_history lists them."
    )


def _ends_step(body: Body, ns: str) -> bool:
    if type(body) is RunEnded:
        return body.ns == ns and body.status == "done"
    if type(body) is VersionsBumped:
        return body.ns == ns and body.source not in _NOT_CHECKPOINTS
    return type(body) is Branched


def read(
    repository: ThreadRepository, ns: str, wanted: Iterator[CheckpointRef], first: int = 16
) -> Iterator[HistoricCheckpoint]:
    """The checkpoints at `wanted`, newest first, folded a growing batch at a time."""
    size = first
    while batch := list(islice(wanted, size)):
        for _, group in groupby(batch, lambda place: place.thread):
            yield from reversed(_read_forward(repository, ns, list(group)[::-1]))
        size = min(size * 4, 16_384)


def _read_forward(
    repository: ThreadRepository, ns: str, wanted: Sequence[CheckpointRef]
) -> list[HistoricCheckpoint]:
    found: list[HistoricCheckpoint] = []
    current: HistoricCheckpoint | None = None
    offsets = {place.offset for place in wanted}

    def close(past: HistoricCheckpoint) -> None:
        found.append(past._replace(tasks=[task.copy() for task in past.tasks]))

    for row, body, projection in repository.scan(*wanted[0]):
        if current is not None and _ends_step(body, ns):
            close(current)
            current = None
            if len(found) == len(wanted):
                break
        if row.offset in offsets:
            frame = projection.frames[ns]
            live = list(frame.tasks.values())
            current = HistoricCheckpoint(
                frame.copy(), projection.id_seed, projection.graphs[frame.graph], live, {}
            )
        elif current is not None and type(body) is StepPlanned and body.ns == ns:
            current = current._replace(tasks=list(projection.frames[ns].tasks.values()))
        elif current is not None and type(body) is RunEnded and body.ns == ns:
            for task in current.tasks:
                if waiting := [entry.question for entry in projection.waiting(current.frame, task)]:
                    current.waited[task.id] = waiting
    if current is not None:
        close(current)
    return found


def pauses(repository: ThreadRepository, ns: str, place: CheckpointRef) -> Iterator[Projection]:
    """The thread at each moment when the step after this checkpoint waited for an answer."""
    for row, body, projection in repository.scan(*place):
        if row.offset > place.offset and _ends_step(body, ns):
            return
        # An edit makes a checkpoint at which a question is open already.
        is_at_rest = row.offset == place.offset or (type(body) is RunEnded and not body.ns)
        if (is_at_rest or type(body) is GraphMigrated) and any(projection.waiting(projection.root)):
            yield projection.copy()

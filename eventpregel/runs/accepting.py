"""Taking a run into its thread's queue, or refusing it. All of it blocks."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from eventpregel.core import events as ev
from eventpregel.core.commands import MISSING, Command
from eventpregel.core.errors import (
    QueueFullError,
    RunRefusedError,
    UnknownInterruptError,
    UnstorableValueError,
)
from eventpregel.core.packing import slot
from eventpregel.core.projection import Projection
from eventpregel.core.queues import RUN_ID, Progress, Queue, QueuedRun
from eventpregel.core.values.digest import digest
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.core.values.trees import Tree
from eventpregel.log import checkpoints
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.queues import Queues
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.calls.interrupts import addressed, match_answers
from eventpregel.runtime.program import Program

IfBusy: TypeAlias = Literal["enqueue", "reject", "interrupt"]

LONGEST_QUEUE: Final = 100


class Request(NamedTuple):
    thread: str
    assistant: str
    input: Any
    options: Mapping[str, Any]
    """The `config` less its metadata, and the other arguments of `invoke`."""
    metadata: Mapping[str, Any]
    if_busy: IfBusy
    modes: Sequence[str]
    subgraphs: bool
    key: str | None


def progress_of(repository: ThreadRepository, thread: str, run: QueuedRun) -> tuple[Progress, str]:
    """How far a run has come, and the hash of the thread's last event as of then."""
    progress, head = Progress(run.accepted.id), repository.head(thread)
    if head is not None and head.offset > run.after:
        for row, event, _ in repository.scan(thread, run.after + 1, head.offset):
            progress.see(row.offset, event)
    return progress, head.hash if head else ""


def accept(
    queues: Queues, program: Program, request: Request, keep: Callable[[str, Request], None]
) -> str:
    """Log the run and return its id. If part of it cannot be logged, `keep` is given all."""
    repository, thread, codec = queues.repository, request.thread, program.codec
    given, options, is_partial = _loggable(program, request)
    metadata = encode_metadata(request.metadata, codec)
    fingerprint = request.key and digest([request.assistant, codec.encode(given), options])
    with queues.changing(thread) as (queue, writer):
        if request.key and (earlier := _repeated(queue, request, metadata, fingerprint)):
            return earlier
        waiting = _unfinished(repository, thread, queue)
        _check_room(repository, request, queue, waiting)
        projection = repository.latest(thread).projection
        place = _checkpoint(repository, request)
        if isinstance(given, Command) and given.resume is not MISSING:
            taken = {key for run in waiting for key in _answered(program, run)}
            answers = _bind(repository, projection, given.resume, place, taken)
            given = replace(given, resume=answers)
            request = request._replace(input=replace(request.input, resume=answers))
        if request.if_busy == "interrupt":
            request_cancel(queue, writer, [run.accepted.id for run in waiting], metadata)
        run_id = str(uuid.uuid4())
        packed, lane = writer.pack(codec.encode(given), slot("accepted"))
        about = run_id, request.assistant, projection.offset, request.if_busy, list(request.modes)
        more = request.subgraphs, is_partial, request.key, fingerprint
        writer.append(
            ev.RunAccepted(*about, options, packed, *more, metadata | {RUN_ID: run_id}, lane)
        )
        if is_partial:
            keep(run_id, request)
    return run_id


def request_cancel(
    queue: Queue, writer: LogWriter, ids: Sequence[str], metadata: Mapping[str, Tree]
) -> None:
    """The first run of a queue may be under way, so it is settled by whoever holds the thread."""
    for run_id in ids:
        if run_id in queue.open and not queue.runs[run_id].is_cancelling:
            writer.append(ev.CancelRequested(run_id, metadata))
            if run_id != queue.open[0]:
                writer.append(ev.RunSettled(run_id, "cancelled"))


def _loggable(program: Program, request: Request) -> tuple[Any, Tree, bool]:
    """The input and options without what must not or cannot be logged; and whether any was."""
    options, found = hide_credentials(request.options)
    trees, given = {}, request.input
    for name, value in options.items():
        with suppress(UnstorableValueError):
            trees[name] = program.codec.encode(value)
    if isinstance(given, Command):
        writes = () if given.update is None else program.updates(given.update)
    else:
        writes = () if given is None else program.accept(given)
    if any(key in program.topology.untracked for key, _ in writes):
        return replace(given, update=None) if isinstance(given, Command) else None, trees, True
    return given, trees, bool(found) or len(trees) < len(options)


def _repeated(
    queue: Queue, request: Request, metadata: Mapping[str, Tree], fingerprint: str | None
) -> str | None:
    for run in queue.runs.values():
        earlier = run.accepted
        if earlier.key == request.key and earlier.metadata.get("actor") == metadata.get("actor"):
            if earlier.digest != fingerprint:
                raise RunRefusedError(
                    f"The idempotency key {request.key!r} was used for another request, which"
                    f" started run {earlier.id}. Give each request a key of its own."
                )
            return earlier.id
    return None


def _unfinished(repository: ThreadRepository, thread: str, queue: Queue) -> list[QueuedRun]:
    """The open runs, less one whose end a caller may have seen just before it is settled."""
    runs = [queue.runs[run_id] for run_id in queue.open]
    return runs[1:] if runs and progress_of(repository, thread, runs[0])[0].ended else runs


def _check_room(
    repository: ThreadRepository, request: Request, queue: Queue, waiting: Sequence[QueuedRun]
) -> None:
    thread = request.thread
    if request.if_busy == "reject" and (
        waiting or (not queue.open and repository.database.is_locked(thread))
    ):
        raise RunRefusedError(
            f"Thread {thread!r} is busy with another run. Wait for it, or use 'enqueue' or"
            " 'interrupt' in place of 'reject'."
        )
    if request.if_busy == "enqueue" and len(waiting) >= LONGEST_QUEUE:
        raise QueueFullError(
            f"Thread {thread!r} has {len(waiting)} unfinished runs, which is the limit. Wait for"
            " some, or cancel them."
        )


def _checkpoint(repository: ThreadRepository, request: Request) -> tuple[str, str, int] | None:
    """The namespace, thread and offset of the checkpoint that the request names."""
    named = request.options["config"]["configurable"]
    if named.get("checkpoint_id") is None:
        return None
    ns = named.get("checkpoint_ns") or ""
    return ns, *checkpoints.find(repository, request.thread, ns, named["checkpoint_id"])[:2]


def _answered(program: Program, run: QueuedRun) -> Sequence[str]:
    given = None if run.is_cancelling else program.reading_codec.decode(run.accepted.input)
    return addressed(given.resume) if isinstance(given, Command) else ()


def _bind(
    repository: ThreadRepository,
    projection: Projection,
    resume: Any,
    place: tuple[str, str, int] | None,
    taken: set[str],
) -> dict[str, Any]:
    """The answers by id, so that none can reach a question that is asked while it is queued."""
    thread = projection.thread
    if place is not None:
        frame = projection.frames.get(place[0])
        if frame is None or frame.checkpoint is None or frame.checkpoint[:2] != place[1:]:
            raise UnknownInterruptError(
                f"The answer is for a checkpoint that thread {thread!r} has left. Read its state"
                " again. To answer an old question anew, fork the thread there."
            )
        since = place[2] if place[1] == thread else 0
        later = repository.database.read(thread, since, kind=ev.InterruptAnswered.kind)
        if not addressed(resume) and next(later, None):
            raise UnknownInterruptError(
                f"Thread {thread!r} has had an answer at this checkpoint already. If this one is"
                " for a later question, name that by its id: resume={id: answer}."
            )
    try:
        matched = match_answers(projection, resume)
    except RuntimeError as ambiguous:
        raise UnknownInterruptError(str(ambiguous)) from None
    answers = {waiting.question.id: answer for waiting, answer in matched}
    if doubled := taken & answers.keys():
        raise UnknownInterruptError(
            f"An answer to question {min(doubled)!r} of thread {thread!r} is already accepted."
        )
    return answers

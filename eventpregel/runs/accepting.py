"""Taking a run into its thread's queue, or refusing it. All of it blocks."""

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
    UnknownThreadError,
    UnstorableValueError,
)
from eventpregel.core.packing import slot
from eventpregel.core.projection import Projection
from eventpregel.core.queues import RUN_ID, Progress, Queue, QueuedRun, description_in
from eventpregel.core.values.digest import digest
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log import checkpoints
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.queues import Queues
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.writer import LogWriter
from eventpregel.runs.withholding import loggable_input, loggable_options
from eventpregel.runtime.calls.interrupts import addressed, match_answers
from eventpregel.runtime.program import Program

IfBusy: TypeAlias = Literal["enqueue", "reject", "interrupt"]

LONGEST_QUEUE: Final = 100


class Request(NamedTuple):
    id: str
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
    scope: Mapping[str, str]
    log_context: bool


def progress_of(repository: ThreadRepository, thread: str, run: QueuedRun) -> tuple[Progress, str]:
    """How far a run has come, and the hash of the thread's last event as of then."""
    progress, head = Progress(run.accepted.id), repository.head(thread)
    if head is not None and head.offset > run.after:
        for row, event, _ in repository.scan(thread, run.after + 1, head.offset):
            progress.see(row.offset, event)
    return progress, head.hash if head else ""


def accept(
    queues: Queues, program: Program, request: Request, keep: Callable[[Request], None]
) -> str:
    """Log the run, and return its id or that of the run it repeats.

    If part of it cannot be logged, `keep` is given all.
    """
    repository, thread, codec = queues.repository, request.thread, program.codec
    given, is_whole = loggable_input(program, request.input)
    options, has_all_options = loggable_options(codec, request.options, request.log_context)
    is_partial = not (is_whole and has_all_options)
    metadata = encode_metadata(request.metadata, codec)
    fingerprint = request.key and _fingerprint(codec, request, given)
    with queues.changing(thread) as (queue, writer):
        _apply_scope(queues, request, queue, writer, metadata)
        if earlier := _repeated(queue, request, metadata, fingerprint):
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
        packed, lane = writer.pack(codec.encode(given), slot("accepted"))
        accepted = ev.RunAccepted(
            id=request.id,
            assistant=request.assistant,
            after=projection.offset,
            if_busy=request.if_busy,
            modes=list(request.modes),
            options=options,
            input=packed,
            subgraphs=request.subgraphs,
            partial=is_partial,
            key=request.key,
            digest=fingerprint,
            metadata=metadata | {RUN_ID: request.id},
            lane=lane,
        )
        if not has_scope({**request.scope, **description_in(accepted)}, request.scope):
            raise RunRefusedError(f"The graph {request.assistant!r} is outside the caller's scope.")
        writer.append(accepted)
        if is_partial:
            keep(request)
    return request.id


def request_cancel(
    queue: Queue, writer: LogWriter, ids: Sequence[str], metadata: Mapping[str, Tree]
) -> None:
    """The first run of a queue may be under way, so it is settled by whoever holds the thread."""
    for run_id in ids:
        if run_id in queue.open and not queue[run_id].is_cancelling:
            writer.append(ev.CancelRequested(run_id, metadata))
            if run_id != queue.open[0]:
                writer.append(ev.RunSettled(run_id, "cancelled"))


def has_scope(description: Mapping[str, Tree], scope: Mapping[str, str]) -> bool:
    return all(description.get(key) == value for key, value in scope.items())


def _apply_scope(
    queues: Queues, request: Request, queue: Queue, writer: LogWriter, metadata: Mapping[str, Tree]
) -> None:
    """A new thread gets the scope in the run's own commit, so a refusal leaves no thread behind."""
    if has_scope(queue.description, request.scope):
        return
    if queues.exists(request.thread):
        raise UnknownThreadError(f"There is no thread {request.thread!r} in this scope.")
    actor = {key: tree for key, tree in metadata.items() if key == "actor"}
    writer.append(ev.ThreadDescribed(dict(request.scope), actor))


def _fingerprint(codec: Codec, request: Request, given: Any) -> str:
    """Tells one request from another. A credential is no part of it, so it may be renewed."""
    trees = {}
    for name, value in hide_credentials(request.options)[0].items():
        with suppress(UnstorableValueError):
            trees[name] = codec.encode(value)
    return digest([request.assistant, codec.encode(given), trees])


def _repeated(
    queue: Queue, request: Request, metadata: Mapping[str, Tree], fingerprint: str | None
) -> str | None:
    earlier = queue.with_key(request.key, metadata.get("actor")) if request.key else None
    if earlier is not None and earlier.accepted.digest != fingerprint:
        raise RunRefusedError(
            f"The idempotency key {request.key!r} was used for another request, which started"
            f" run {earlier.accepted.id}. Give each request a key of its own."
        )
    return None if earlier is None else earlier.accepted.id


def _unfinished(repository: ThreadRepository, thread: str, queue: Queue) -> list[QueuedRun]:
    """The open runs, less one whose end a caller may have seen just before it is settled."""
    runs = [queue[run_id] for run_id in queue.open]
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

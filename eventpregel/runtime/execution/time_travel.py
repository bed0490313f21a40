"""Going back to an older checkpoint, to run its step again or to give it another answer."""

from collections.abc import Mapping
from typing import Any, Literal

from eventpregel.core.commands import MISSING
from eventpregel.core.errors import UnknownInterruptError
from eventpregel.core.events import GraphMigrated, InterruptAnswered
from eventpregel.core.projection import Projection
from eventpregel.core.values.digest import digest
from eventpregel.core.values.plain import brief
from eventpregel.core.values.trees import Tree
from eventpregel.log import checkpoints
from eventpregel.log.event import resolve
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.calls.interrupts import addressed
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.writes import encode


def older_checkpoint(run: Run) -> checkpoints.CheckpointRef | None:
    """The checkpoint that the config names, unless it is the newest of its namespace."""
    writer, ns, wanted = run.writer, run.options.ns, run.options.checkpoint_id
    if not isinstance(writer, LogWriter) or checkpoints.is_newest(writer.projection, ns, wanted):
        return None
    name, frame = writer.projection.thread, writer.projection.frames.get(ns)
    if wanted is None:
        if frame is not None:
            return None
        place = checkpoints.newest(writer.repository, name, ns)
    else:
        place = checkpoints.find(writer.repository, name, ns, wanted)
    is_newest = frame is not None and frame.checkpoint and frame.checkpoint[:2] == place[:2]
    return None if is_newest else place


def go_back(
    run: Run, place: checkpoints.CheckpointRef, resume: Any, metadata: Mapping[str, Tree]
) -> None:
    writer = run.writer
    assert isinstance(writer, LogWriter)
    if resume is not MISSING:
        # Another answer goes to the moment of the question, with all that was done until then.
        ids, moment, asked = set(addressed(resume)), None, dict[str, Tree]()
        unlisted: set[str] = set()
        for paused in checkpoints.pauses(writer.repository, run.options.ns, place):
            waiting = {q.id: q.value for _, _, q in paused.waiting(paused.root)}
            if ids <= waiting.keys():
                moment, asked = paused.offset, asked | waiting
            if paused.offset == place.offset:
                unlisted = set(waiting)  # An edit has come after them.
            for key in unlisted & _replaced(paused):
                asked.pop(key, None)
        if len(asked) > 1 and not ids:
            listed = ", ".join(f"{key!r} for {brief(value)}" for key, value in asked.items())
            raise RuntimeError(
                f"That step asked {len(asked)} questions. Say which you answer, with"
                f" Command(resume={{id: answer}}): {listed}."
            )
        if moment is not None:
            answers = resume if ids else dict.fromkeys(asked, resume)
            _refuse_repeat(
                run, writer, moment if place.thread == writer.projection.thread else 0, answers
            )
            rewind(writer, place.thread, moment, "cut", metadata)
            return
    rewind(writer, place.thread, place.offset, "redo", metadata)


def rewind(
    writer: LogWriter,
    thread: str,
    at: int,
    mode: Literal["cut", "redo"],
    metadata: Mapping[str, Tree],
) -> None:
    """Effects keep their new names, since one under its old name would be made again unnoticed."""
    had = writer.projection.migrations
    writer.branch(thread, at, mode, metadata)
    if had:
        for each in checkpoints.migrations(writer.repository, writer.projection.thread):
            if each.effects and each.name not in writer.projection.migrations:
                writer.append(GraphMigrated("", effects=each.effects))


def _replaced(projection: Projection) -> set[str]:
    tasks = (task for frame in projection.frames.values() for task in frame.tasks.values())
    return {q.id for task in tasks for q in task.questions.values() if q.status == "replaced"}


def _refuse_repeat(run: Run, writer: LogWriter, since: int, answers: Mapping[str, Any]) -> None:
    """An approval that is sent twice with its checkpoint must not make its payment twice."""
    repository, name, given = writer.repository, writer.projection.thread, set()
    for row in repository.database.read(name, since, kind=InterruptAnswered.kind):
        if isinstance(body := repository.body(row), InterruptAnswered) and body.id in answers:
            given.add(
                (body.id, digest(resolve(body, repository.project(name, row.offset))["answer"]))
            )
    again = {(key, digest(encode(run.codec, a, "resume", None))) for key, a in answers.items()}
    if again <= given and not writer.projection.is_experiment:
        raise UnknownInterruptError(
            f"Thread {name!r} has already had this very answer to question {min(answers)!r}. To run"
            " on from it again, fork the thread at the question, and answer the fork."
        )

"""Where a thread stands, and what it waits for."""

from typing import Any, Literal, TypeAlias

import attrs

from eventpregel.audit import summaries
from eventpregel.audit.text import moment, path
from eventpregel.core.events import Branched, RunEnded
from eventpregel.core.projection import Frame, Projection
from eventpregel.core.values.plain import brief, plain, printable
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import source_of, thread_name
from eventpregel.log.repository import ThreadRepository, project

Standing: TypeAlias = Literal["done", "paused", "failed", "cancelled", "running", "crashed"]


@attrs.frozen
class OpenQuestion:
    """A call of `interrupt` that has no answer yet. `value` is in its JSON form."""

    id: str
    ns: str
    node: str
    value: Any
    summary: str

    def __str__(self) -> str:
        return printable(f"{path(self.ns, self.node)} asks {self.summary}")


@attrs.frozen
class ThreadStatus:
    """A thread as of its last event, which is at `offset` and was written `at` that time.

    `crashed` is a run that has not ended, and whose lock no process holds.
    """

    thread: str
    status: Standing
    offset: int
    at: str
    next: list[str]
    """The nodes that are due or unfinished."""
    waiting: list[OpenQuestion]
    error: str | None
    forked_from: tuple[str, int] | None
    experiment: bool
    """Whether it is a fork that was not made live."""

    def __str__(self) -> str:
        lines = [f"{self.thread}: {self.status} at offset {self.offset}, {moment(self.at)} UTC"]
        if self.forked_from:
            kind = "an experiment, " if self.experiment else ""
            lines.append("  {}forked from {} at offset {}".format(kind, *self.forked_from))
        if self.error:
            lines.append(f"  {self.error}")
        if self.next:
            lines.append(f"  next: {summaries.names(self.next)}")
        lines += [f"  {question} (id {question.id})" for question in self.waiting]
        return "\n".join(map(printable, lines))


def status(log: EventLog, thread: object) -> ThreadStatus:
    """Whether a thread is done, paused, failed, cancelled, running or crashed, and what is next."""
    repository, name = repository_of(log), thread_name(thread)
    while True:
        now = project(repository, name)
        standing = logged_standing(now)
        if standing == "running" and not repository.database.is_locked(name):
            standing = "crashed"
        # A run that ended between the two looks has let go of its lock, and has not crashed.
        if standing != "crashed" or repository.locate(name).hash == now.hash:
            break
    waiting = [
        OpenQuestion(asked.id, frame.ns, task.node, plain(asked.value), brief(asked.value, 400))
        for frame, task, asked in now.waiting(now.root)
    ]
    error = last_error(repository, now) if standing == "failed" else None
    first = repository.locate(name, 0)
    source = source_of(first)[:2] if first.kind == Branched.kind else None
    about = next_nodes(now.root), waiting, error, source, now.is_experiment
    return ThreadStatus(name, standing, now.offset, now.at, *about)


def logged_standing(now: Projection) -> Standing:
    """As far as the events tell, and they do not show that a run has crashed."""
    root = now.root
    if root.status == "idle" or root.status == "done":  # A fork or an edit may leave work to do.
        return "paused" if root.has_work() else "done"
    return root.status


def next_nodes(frame: Frame) -> list[str]:
    nodes = [task.node for task in frame.unfinished()]
    routed = [route[1] for task in frame.finished() for route in task.routes]
    return list(dict.fromkeys(nodes or [due.node for due in frame.agenda] + routed))


def last_error(repository: ThreadRepository, now: Projection) -> str | None:
    for segment in repository.lineage(now.thread, now.offset):
        for row in repository.database.read(*segment, kind=RunEnded.kind, reverse=True):
            body = repository.body(row)
            if isinstance(body, RunEnded) and not body.ns:
                return summaries.error(body.error, 400) if body.error else None
    return None

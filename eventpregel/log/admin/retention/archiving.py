"""Moving finished threads out of the log, into an archive.

Each batch of threads is locked, and then goes through three steps:

1. The log notes where their copies will be, so that a deletion finds those whatever follows.
2. Each file is written, synced, read back and given its name, and the folder is synced.
3. One transaction removes the threads, and records that.

So a thread is whole in at least one place at every moment, and a second run takes up the rest.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import chain

import attrs

from eventpregel.core.errors import CorruptLogError, LogError, ThreadBusyError, UnknownThreadError
from eventpregel.core.events import ThreadDeleted
from eventpregel.log import archived, files, sql
from eventpregel.log.admin.deletions import by_source
from eventpregel.log.admin.retention import erase
from eventpregel.log.admin.retention.archive import Archive, parts_of
from eventpregel.log.database import QUEUES, Progress, Row
from eventpregel.log.queues import Queues
from eventpregel.log.repository import ThreadRepository


@attrs.frozen
class ArchiveReport:
    """What `EventLog.archive` did with each thread that was old enough."""

    archived: list[str] = attrs.Factory(list)
    kept: dict[str, str] = attrs.Factory(dict)
    """The threads that are still needed in the log, each with the reason."""
    failed: dict[str, str] = attrs.Factory(dict)
    """The threads that stay because they or their files are damaged, each with the error."""


def archive(
    repository: ThreadRepository,
    to: files.Path,
    before: datetime | timedelta,
    *,
    dry_run: bool = False,
    actor: str | None = None,
    progress: Progress | None = None,
) -> ArchiveReport:
    erase.require_text(actor=actor)
    if isinstance(before, timedelta):
        before = datetime.now(UTC) - before
    if not isinstance(before, datetime):
        raise TypeError(f"`before` is a datetime, or an age as a timedelta, not {before!r}.")
    mover = _Mover(repository, Archive(to), actor)
    due = mover.plan(before.astimezone(UTC).isoformat(timespec="microseconds"))
    if dry_run:
        return attrs.evolve(mover.report, archived=sorted(due))
    mover.archive.create()
    for batch in erase.batches(repository.database, due):
        mover.move(batch)
        if progress:
            progress(len(batch))
    # Even if nothing moved, since the run before may have been killed here. What it cannot wipe
    # needs no warning: the threads still exist, and deleting them wipes the file again.
    erase.scrub(repository.database)
    mover.report.archived.sort()
    return mover.report


class _Mover:
    def __init__(self, repository: ThreadRepository, archive: Archive, actor: str | None) -> None:
        self._repository, self._database = repository, repository.database
        self._metadata = {} if actor is None else {"actor": actor}
        self._planned: dict[str, list[Row]] = {}
        self._sources = dict(sql.forks(self._database.query))
        self.archive, self.report = archive, ArchiveReport()

    def plan(self, cutoff: str) -> list[str]:
        """The threads to move, each after its forks."""
        database, planned = self._database, self._planned
        queued = set(Queues(self._repository).unsettled())
        old = {head.thread for head in sql.heads(database) if str(head.at) < cutoff}
        for name in sorted(old.union(queue.removeprefix(QUEUES) for queue in database.queues())):
            heads = self._heads(name)
            if not heads or any(str(head.at) >= cutoff for head in heads):
                continue
            try:
                if reason := self._reason_to_keep(name, queued):
                    self.report.kept[name] = reason
                else:
                    planned[name] = heads
            except CorruptLogError as error:
                self.report.failed[name] = str(error)
            except UnknownThreadError:  # Another process has just archived it.
                continue
        forks = by_source(self._sources)
        due = [name for name in planned if not forks[name]]
        for name in due:
            if (source := self._sources.get(name)) and source.thread in planned:
                forks[source.thread].remove(name)
                if not forks[source.thread]:
                    due.append(source.thread)
        for name in sorted(planned.keys() - due):
            self._keep_for(name, forks[name])
        return due

    def _heads(self, name: str) -> list[Row]:
        heads = filter(None, map(self._database.head, parts_of(name)))
        return [head._replace(payload="") for head in heads]  # Those of all threads are kept.

    def _reason_to_keep(self, name: str, queued: set[str]) -> str | None:
        if name in queued:
            return "it has a run to finish"
        if self._database.is_locked(name):
            return "it is running"
        now = self._repository.latest(name).projection
        root = now.root
        if root.status == "running":
            return "it crashed, and waits to be recovered"
        has_work = root.status in ("idle", "done") and root.has_work()
        if has_work or root.status == "paused" or any(now.waiting(root)):
            return "it is paused"
        return None

    def _keep_for(self, name: str, forks: set[str]) -> None:
        self.report.kept[name] = f"its fork {min(forks)!r} stays"

    def move(self, names: Sequence[str]) -> None:
        database = self._database
        with ExitStack() as leases:
            copies = {
                name: list(map(self._copy, self._planned[name]))
                for name in names
                if self._take(name, leases) and self._may_replace_files(name)
            }
            with database.transaction() as execute:
                archived.add(execute, chain.from_iterable(copies.values()))
            written = list(filter(self._write, copies))
            self.archive.sync()
            with database.transaction() as execute:
                forks = by_source(dict(sql.forks(execute)))  # One may have begun since the plan.
                for name in written:
                    if forks[name]:
                        self._keep_for(name, forks[name])
                        continue
                    for copy in copies[name]:
                        last = copy.thread, copy.last_offset, copy.last_hash, copy.source_hash
                        event = ThreadDeleted(*last, metadata=self._metadata, archived=True)
                        erase.remove(database, execute, event)
                        forks[copy.source or ""].discard(name)
                    self.report.archived.append(name)

    def _take(self, name: str, leases: ExitStack) -> bool:
        """Lock a thread, and return whether it is still as it was planned."""
        try:
            for part in parts_of(name):
                leases.callback(self._database.lock(part).release)
        except ThreadBusyError:
            self.report.kept[name] = "it is running"
            return False
        if (heads := self._heads(name)) and heads != self._planned[name]:
            self.report.kept[name] = "it has just been used"
        return heads == self._planned[name]

    def _may_replace_files(self, name: str) -> bool:
        """A file gives way only to the same events, or to more of them."""
        try:
            for part in filter(self.archive.has, (head.thread for head in self._planned[name])):
                old = self.archive.inspect(self._database, part)
                if not sql.has_event(self._database.query, old.head):
                    raise LogError(f"{old.name} has events that this log lacks.")
        except LogError as error:
            self.report.failed[name] = f"{error} To archive the thread, move that file away."
        return name not in self.report.failed

    def _copy(self, head: Row) -> archived.Copy:
        source = self._sources.get(head.thread)
        place = self.archive.folder, archived.location(self._database)
        origin = (source.thread, source.hash) if source else (None, None)
        return archived.Copy(head.thread, *place, head.offset, head.hash, *origin)

    def _write(self, name: str) -> bool:
        try:
            for head in self._planned[name]:
                if self.archive.write(self._database, head.thread).head.hash != head.hash:
                    raise CorruptLogError("Its last event changed while it was locked.")
        except CorruptLogError as error:
            self.report.failed[name] = str(error)
        return name not in self.report.failed

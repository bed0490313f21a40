"""`EventLog`: the checkpointer, and everything that can be done with a log and no graph."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from eventpregel.codec import ValueCodec
from eventpregel.core.errors import UnknownOffsetError
from eventpregel.log import archived
from eventpregel.log.chain import EventRef
from eventpregel.log.connect import connect
from eventpregel.log.database import DELETIONS, WRITE, Database
from eventpregel.log.derived import Parameters, query_tables
from eventpregel.log.encryption.keys import Key, Keys, one_service
from eventpregel.log.event import Event, view
from eventpregel.log.files import Path, is_archive
from eventpregel.log.records import thread_name
from eventpregel.log.repository import ThreadRepository, project, shown, snapshot_faults

if TYPE_CHECKING:
    from eventpregel.log.admin.retention.archiving import ArchiveReport
    from eventpregel.log.admin.verification.report import Verification


class EventLog:
    """An append-only log of threads, in a SQLite file, on PostgreSQL or (no path) in memory.

    One object serves any number of graphs, threads and event loops.

    Args:
        path: The file, created if need be, or a `postgresql://` URL.
        fsync: Whether a commit survives a power cut. Without it, it still survives the process.
        timeout: How many seconds to wait for another process's write lock.
        readonly: Never create or change the log. A query still keeps its tables beside it.
        key: What `eventpregel keygen` printed, or a `KeyService`: a new log is then encrypted. In a
            list, the first encrypts a new log, and any opens one. The default is EVENTPREGEL_KEY,
            except in memory, and False is no key at all.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        fsync: bool = True,
        timeout: float = 30.0,
        readonly: bool = False,
        key: Keys = None,
    ) -> None:
        self._open(connect(path, fsync=fsync, timeout=timeout, readonly=readonly, key=key))

    def _open(self, database: Database) -> None:
        self._repository = ThreadRepository(database)
        self._codec = ValueCodec(mode="read")

    def __repr__(self) -> str:
        return f"<EventLog {self._repository.database.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Commit what is queued, and close the database. A log in memory is then gone."""
        self._repository.close()

    def threads(self) -> list[str]:
        """The names of the threads, sorted."""
        return list(self._repository.database.threads())

    def events(self, thread: object, *, start: int = 0, stop: int | None = None) -> Iterator[Event]:
        """The events from offset `start` to `stop`, both included; none for an unknown thread."""
        if type(start) is not int:
            raise UnknownOffsetError(f"`start` is an offset from 0 up, not {start!r}.")
        if stop is not None and (type(stop) is not int or stop < 0):
            raise UnknownOffsetError(f"`stop` is an offset from 0 up, or None, not {stop!r}.")
        return self._events(thread_name(thread), start, stop)

    def deletions(self) -> Iterator[Event]:
        """The `thread_deleted` events: which threads were erased, when, by whom and why."""
        return (event for event in self._events(DELETIONS, 0, None) if not event.archived)

    def archived(self) -> dict[str, str]:
        """The threads that have been moved to an archive, each with its folder."""
        return archived.folders(self._repository.database)

    def _events(self, thread: str, start: int, stop: int | None) -> Iterator[Event]:
        head = self._repository.head(thread)
        if head is None and (elsewhere := archived.error(self._repository.database, thread)):
            raise elsewhere
        if head is not None and start <= head.offset:
            self._repository.locate(thread, start)
            last = head.offset if stop is None else stop
            for _, body, after in self._repository.scan(thread, start, last):
                yield view(body, after, self._codec)

    def state(self, thread: object, at: int | None = None, *, ns: str = "") -> dict[str, Any]:
        """The state as of the last barrier at or before offset `at` (default: the head).

        With `ns`, that of a subgraph that is running or paused at that offset.
        """
        projection = project(self._repository, thread_name(thread), at)
        return {key: self._codec.decode(tree) for key, tree in shown(projection, ns).items()}

    def query(
        self,
        sql: str,
        parameters: Parameters = (),
        *,
        experiments: bool = False,
        archived: bool = True,
    ) -> list[dict[str, Any]]:
        """The rows of a SQLite `SELECT` over the whole log, each as a dict.

        The tables are `threads`, `runs`, `calls`, `questions`, `waiting` and `writes`, and are
        first brought up to date. `parameters` fill each `?` or `:name`. Only `threads` has the
        rows of experiments, unless `experiments` is true. Archived threads count too, and are read
        once from their files, unless `archived` is false.
        """
        database = self._repository.database
        return query_tables().query(
            database, sql, parameters, experiments=experiments, archived=archived
        )

    def search(self, text: str, *, archived: bool = True) -> list[dict[str, Any]]:
        """The events of any thread that hold this text, as whole words and in any case.

        Each is a dict of `thread`, `offset`, `kind`, `node` and `text`, an excerpt. Archived
        threads are searched too, unless `archived` is false.
        """
        return query_tables().search(self._repository.database, text, archived=archived)

    def fork(
        self,
        thread: object,
        at: int | None = None,
        *,
        into: object,
        live: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Start the new thread `into` as an exact cut of `thread` after the event at `at`.

        Nothing is copied, and `thread` may be running. Returns the new thread's name.

        A fork is an experiment, which asks before any call that could change the world. A `live`
        fork is a real thread, whose calls are made.
        """
        sys.audit(WRITE, "forks a thread")
        from eventpregel.log.admin.forking import fork

        return fork(self._repository, thread_name(thread), at, thread_name(into), live, metadata)

    def replace_result(
        self,
        thread: object,
        result: Any,
        *,
        effect: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Give an effect of an unfinished task this result, in place of any that it had.

        `effect` is the effect's name or the `call` id of its events; it may be left out when there
        is only one. Typically used on a fork cut at the effect's own event.
        """
        sys.audit(WRITE, "replaces a result in a log")
        from eventpregel.log.admin.forking import replace_result

        replace_result(self._repository, thread_name(thread), result, effect, metadata)

    def verify(
        self,
        thread: object = None,
        *,
        seal: Path | None = None,
        signer: Path | None = None,
        archive: Path | Sequence[Path] = (),
    ) -> "Verification":
        """Check the hash chain and snapshots of every thread, or of one.

        Args:
            seal: Also hold the log to this seal.
            signer: The file of the public key that must have signed the seal.
            archive: Also check the archived threads, in this folder or these.
        """
        from eventpregel.log.admin.verification.verify import verify

        database, name = self._repository.database, None if thread is None else thread_name(thread)
        faults = partial(snapshot_faults, self._repository)
        return verify(
            database, name, seal=seal, signer=signer, archive=archive, check_snapshots=faults
        )

    def seal(self, path: Path, *, sign: Path | None = None) -> None:
        """Write every thread's head to a small file, to keep elsewhere for `verify(seal=...)`.

        `sign` is the file of a private key from `generate_signing_key`.
        """
        from eventpregel.log.admin.verification.seal import seal

        seal(self._repository.database, path, sign=sign)

    def export(self, thread: object, path: Path, *, plain: bool = False) -> int:
        """Write the thread, with its ancestry if it is a fork, as JSON Lines. Returns the count.

        The export of an encrypted log is encrypted too, unless it is `plain`.
        """
        from eventpregel.log.admin.exports.writing import export

        return export(
            self._repository.database,
            self._repository.locate(thread_name(thread))[0],
            path,
            plain=plain,
        )

    def export_proof(
        self,
        thread: object,
        path: Path,
        *,
        seal: Path,
        ancestors: bool = False,
        plain: bool = False,
    ) -> int:
        """Export the thread as a signed seal has it, with a proof for `verify_proof`.

        The file names no other thread. So a fork is refused, unless `ancestors` lets the file hold
        the events that it rests on. That of an encrypted log can be read without the log's key only
        if it is `plain`: it then holds the thread's data key. Returns the event count.
        """
        from eventpregel.log.admin.verification.proof import export_proof

        database = self._repository.database
        return export_proof(
            database, thread_name(thread), path, seal, ancestors=ancestors, plain=plain
        )

    def load(
        self, path: Path, *, threads: Iterable[object] | None = None, force: bool = False
    ) -> list[str]:
        """Verify an export and take all of it or nothing. Returns its threads, ancestors first.

        From an archive's folder it takes `threads`, or else every thread, one file at a time.
        It adds no events under the name of a thread that was erased here, unless given `force`.
        """
        sys.audit(WRITE, "imports into a log")
        from eventpregel.log.admin.exports.loading import load
        from eventpregel.log.admin.retention.archive import Archive
        from eventpregel.log.admin.retention.selecting import selected

        database = self._repository.database
        names = None if threads is None else selected(database, threads)
        if names is not None or (isinstance(path, str | os.PathLike) and is_archive(path)):
            return Archive(path).restore(database, names, force=force)
        return load(database, path, force=force)

    def archive(
        self,
        to: Path,
        *,
        before: datetime | timedelta,
        dry_run: bool = False,
        actor: str | None = None,
    ) -> "ArchiveReport":
        """Move the finished threads whose last event is older than `before` into the folder `to`.

        A thread leaves the log only once its file is verified and synced. Those that wait or run
        stay, and so do those with a fork that stays. If this is cut short, call it again.
        """
        from eventpregel.log.admin.retention.archiving import archive

        sys.audit(WRITE, "archives threads")
        try:
            return archive(self._repository, to, before, dry_run=dry_run, actor=actor)
        finally:
            self._repository.drop_cache()

    def delete_threads(
        self,
        threads: Iterable[object] = (),
        *,
        search: str | None = None,
        forks: bool = False,
        archive: Path | Sequence[Path] = (),
        dry_run: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> list[str]:
        """Erase threads from the log and its archives, much faster than one by one.

        Returns the names erased, which leave out those that no thread has.

        Args:
            threads: Their names, or the result of `search`.
            search: Also erase every thread that holds this text, in the log or in an archive.
            forks: Also erase the threads that were forked from them.
            archive: Where the archive is now, if it or the log has been moved.
            dry_run: Only return the names, or raise what the deletion would.
        """
        from eventpregel.log.admin.retention.erase import delete_threads
        from eventpregel.log.admin.retention.selecting import selected

        sys.audit(WRITE, "deletes a thread")
        database = self._repository.database
        try:
            return delete_threads(
                database,
                selected(database, threads, search, archive),
                forks=forks,
                archive=archive,
                dry_run=dry_run,
                actor=actor,
                reason=reason,
            )
        finally:
            self._repository.drop_cache()

    def rotate_key(self, key: Key) -> int:
        """Make `key` the only one that opens this log, in one commit that rewrites no event.

        Returns the number of threads. Earlier backups and exports keep the old key.
        """
        sys.audit(WRITE, "rotates a log's key")
        from eventpregel.log.admin.encrypting import rotate

        return rotate(self._repository.database, one_service(key))

    def copy_from(self, source: "EventLog") -> None:
        """Fill this empty, encrypted log with all of `source` and its store, or with nothing."""
        sys.audit(WRITE, "imports into a log")
        from eventpregel.log.admin.encrypting import copy_log

        copy_log(repository_of(source).database, self._repository.database)

    def origins(self) -> list[EventRef]:
        """The `thread`, `offset` and `hash` of each head that was copied here and encrypted."""
        from eventpregel.log.admin.encrypting import origins

        return origins(self._repository.database)

    def delete_thread(
        self,
        thread: object,
        *,
        forks: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> list[str]:
        """Erase a thread, and with `forks` those forked from it. Returns the names erased.

        The record of the deletion keeps the name, `actor` and `reason` for good.
        """
        return self.delete_threads([thread], forks=forks, actor=actor, reason=reason)

    async def adelete_thread(
        self,
        thread: object,
        *,
        forks: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> list[str]:
        """`delete_thread`, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(
            self.delete_thread, thread, forks=forks, actor=actor, reason=reason
        )


def log_of(database: Database) -> EventLog:
    """A log on a database that is open already."""
    log = EventLog.__new__(EventLog)
    log._open(database)
    return log


def repository_of(log: EventLog) -> ThreadRepository:
    """The inside of a log, for the packages above this one."""
    if not isinstance(log, EventLog):
        raise TypeError(
            f"Expected an EventLog, not {type(log).__name__}. Open one with EventLog(path)."
        )
    return log._repository


def database_of(log: EventLog) -> Database:
    return repository_of(log).database

"""The log in a SQLite file, or in memory."""

import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, TypeVar

from eventpregel.core.errors import LogError
from eventpregel.log import locks, sql, sqlite_errors, sqlite_schema
from eventpregel.log.database import Batch, Execute, Lease, Row
from eventpregel.log.sqlite_errors import FAILURES
from eventpregel.log.sqlite_handles import Handle

T = TypeVar("T")

LARGEST_REWRITE = 256 << 20
"""Up to this size, `scrub` rewrites the file. Beyond it, other writers would wait too long."""


class SqliteDatabase(sql.SqlDatabase):
    """One connection writes and another reads, so that no read waits for the disk to sync."""

    def __init__(
        self,
        name: str,
        reader: Handle,
        writer: Handle,
        held: locks.Locks,
        timeout: float,
    ) -> None:
        self.name = name
        self.files = [reader.path + end for end in ("", "-wal", "-shm", "-lock") if reader.path]
        self._reader, self._writer, self._locks = reader, writer, held
        self._timeout = timeout
        self.refusal: str | None = None  # Why the log cannot be written.
        self._owner = object()
        self._finalizer = weakref.finalize(self, _let_go, reader, writer, held, self._owner)
        self._finalizer.atexit = False  # A user's exit hook may still write.

    def lock(self, thread: str) -> Lease:
        self._require_writable()
        sql.check_name(thread)
        lease = locks.FileLease(self._locks, thread, self._owner)
        try:
            if self._locks.take(thread, lease.claim):
                return lease
            raise sql.thread_busy(thread)
        except OSError as error:
            lease.release()
            raise self._explain(error) from error

    def is_locked(self, thread: str) -> bool:
        self._require_open()
        try:
            if self.refusal and self._reader.path:
                return locks.peek(self._reader.path, thread)
            return self._locks.is_taken(thread)
        except OSError as error:
            raise self._explain(error) from error

    def write(self, batches: Sequence[Batch]) -> None:
        self._require_writable()
        holders = self._locks.holders
        for batch in batches:
            thread = sql.thread_of(batch)
            if holders.get(thread, False) is not getattr(batch.lease, "claim", None):
                raise sql.lease_lost(thread)
        if statement := sql.as_one_statement(batches):
            for _ in self._turn(*statement):
                pass
        else:
            for execute in self._turn():
                sql.store(execute, batches)

    def transaction(self) -> AbstractContextManager[Execute]:
        self._require_writable()
        return contextmanager(self._turn)()

    def query(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        return self._read(lambda connection: connection.execute(statement, parameters).fetchall())

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM pragma_table_info(?)", (name,)))

    def remove(self, execute: Execute, thread: str) -> None:
        execute("DROP TRIGGER IF EXISTS events_no_delete")  # No other connection sees it gone.
        execute("DELETE FROM events WHERE thread = ?", (thread,))
        execute("DELETE FROM snapshots WHERE thread = ?", (thread,))
        execute(sqlite_schema.NO_DELETE)

    def scrub(self) -> str | None:
        if self._writer.path is None:
            return None
        # secure_delete zeroes the rows, but not the copies left behind when pages were rebalanced.
        [(size,)] = self.query(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        if size <= LARGEST_REWRITE:
            for _ in self._turn("VACUUM"):
                pass
        for _ in _pauses(min(self._timeout, 1.0)):
            for execute in self._turn("SELECT 1"):
                [(pinned, _, _)] = execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not pinned:
                break
        else:
            return "a reader still pins the WAL. They go when the last connection closes"
        if size > LARGEST_REWRITE:
            return "a log this large is not rewritten after each deletion. Run VACUUM on it"
        return None

    def prepare(self) -> None:
        """Make whatever tables are missing, unless another opener gets there first."""
        for execute in self._turn():
            if missing := sqlite_schema.missing_tables(execute, self.name):
                sqlite_schema.create(self._writer.connection(), missing)

    def close(self) -> None:
        self._finalizer()

    def _turn(
        self, opening: str = "BEGIN IMMEDIATE", parameters: Sequence[Any] = ()
    ) -> Iterator[Execute]:
        """Wait for the turn to write, run `opening`, yield once, and commit.

        The turn also covers the checkpoint that a commit may start: before SQLite 3.51.3, a write
        that overlaps another connection's checkpoint can corrupt the file. A `for` loop over this
        generator ends the turn wherever Ctrl-C lands, which `with` cannot promise.
        """
        held, me = self._locks, threading.get_ident()
        if held.writer == me:
            raise LogError(f"Cannot write to the log {self.name} from inside another write to it.")
        for _ in _pauses(self._timeout):
            try:
                try:
                    if held.take_turn():
                        with self._writer.mutex:
                            if (yield from self._attempt(opening, parameters)):
                                return
                finally:
                    held.end_turn()
            except BaseException:
                held.end_turn()  # Ctrl-C may have landed in the first call.
                raise
        raise sqlite_errors.busy(self.name, self._timeout)

    def _attempt(self, opening: str, parameters: Sequence[Any]) -> Generator[Execute, None, bool]:
        connection = None
        try:
            try:
                connection = self._writer.connection()
                connection.execute(opening, parameters).fetchall()
            except FAILURES as error:
                if sqlite_errors.is_busy(error):
                    return False
                raise self._explain(error) from error
            yield self._execute
            if connection.in_transaction:
                self._execute("COMMIT")
            return True
        finally:
            if connection is not None and self._finalizer.alive:
                connection.rollback()

    def _execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        try:
            return self._writer.connection().execute(statement, parameters).fetchall()
        except FAILURES as error:
            raise self._explain(error) from error

    def _page(self, statement: str, parameters: Sequence[Any], _: str) -> tuple[list[Row], bool]:
        def fetch(connection: sqlite3.Connection) -> tuple[list[Row], bool]:
            rows, room = [], sql.PAGE_BYTES
            with closing(connection.execute(statement, parameters)) as cursor:
                for row in cursor:
                    rows.append(row)
                    room -= len(row[4] or "")
                    if room <= 0:
                        break
            return rows, room <= 0

        return self._read(fetch)

    def _read(self, action: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._reader.read(action)
        except FAILURES as error:
            raise self._explain(error) from error

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise sql.closed(self.name)

    def _require_writable(self) -> None:
        self._require_open()
        if self.refusal:
            raise LogError(f"Cannot write to the log {self.name}: {self.refusal}.")

    def _explain(self, error: BaseException) -> LogError:
        return sqlite_errors.explain(error, self.name, self._timeout)


def _pauses(timeout: float) -> Iterator[None]:
    """Yield at once, and then after short sleeps until the time is up."""
    yield
    deadline, pause = time.monotonic() + timeout, 0.0002
    while time.monotonic() < deadline:
        time.sleep(pause)
        yield
        pause = min(pause * 1.5, 0.005)


def _let_go(reader: Handle, writer: Handle, held: locks.Locks, owner: object) -> None:
    reader.close()
    writer.close()
    held.give_up_all(owner)
    locks.detach(held)

"""The log in a SQLite file, or in memory."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from eventpregel.core.errors import LogError
from eventpregel.log import sql
from eventpregel.log.database import FORMAT_VERSION, Batch, ExecuteSql, Lease, OnCreation, Row
from eventpregel.log.files import identity
from eventpregel.log.sqlite import byte_locks, errors, locks, schema, wiping
from eventpregel.log.sqlite.errors import FAILURES
from eventpregel.log.sqlite.handles import Handle

T = TypeVar("T")

_PAYLOAD = Row._fields.index("payload")

LARGEST_REWRITE = 16 << 20
"""With up to this much left in it, `scrub` rewrites the file, which also gives its space back."""

_PAGES_AT_A_TIME = 1024

_SIZES = """SELECT page_size, page_size * (page_count - freelist_count)
FROM pragma_page_size, pragma_page_count, pragma_freelist_count"""


class SqliteDatabase(sql.SqlDatabase):
    """One connection writes and another reads, so that no read waits for the disk to sync."""

    is_remote = False

    def __init__(
        self, name: str, reader: Handle, writer: Handle, held: locks.Locks, timeout: float
    ) -> None:
        self.name = name
        self.files = [reader.path + end for end in ("", "-wal", "-shm", "-lock") if reader.path]
        self._reader, self._writer, self._locks = reader, writer, held
        self._timeout = timeout
        self.refusal: str | None = None  # Why the log cannot be written.
        self.identity: tuple[int, int] | None = None  # Of the file, when it was opened.
        self._owner = object()
        self._finalizer = weakref.finalize(self, _let_go, reader, writer, held, self._owner)
        self._finalizer.atexit = False  # A user's exit hook may still write.

    def lock(self, thread: str) -> Lease:
        self._require_writable()
        self._require_in_place()
        sql.check_name(thread)
        lease = locks.FileLease(self._locks, thread, self._owner)
        try:
            if self._locks.take(thread, lease.claim):
                return lease
            raise sql.thread_busy(thread)
        except BaseException as error:
            lease.release()
            if isinstance(error, OSError):
                raise self._explain(error) from error
            raise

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
            if not (byte_locks.SURVIVE_CLOSE or self._locks.lock_bytes(thread)):
                raise sql.lease_lost(thread)
        if statement := self._as_one_statement(batches):
            self._run(*statement)
        else:
            for execute in self._turn():
                self._store(execute, batches)
            self.version = FORMAT_VERSION

    @contextmanager
    def transaction(self) -> Iterator[ExecuteSql]:
        self._require_writable()
        self._require_in_place()
        yield from self._turn()

    def query(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        return self._read(lambda connection: connection.execute(statement, parameters).fetchall())

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM pragma_table_info(?)", (name,)))

    def remove(self, execute: ExecuteSql, thread: str) -> None:
        execute("DROP TRIGGER IF EXISTS events_no_delete")  # No other connection sees it gone.
        execute("DELETE FROM events WHERE thread = ?", (thread,))
        execute("DELETE FROM snapshots WHERE thread = ?", (thread,))
        execute(schema.NO_DELETE)

    def scrub(self) -> str | None:
        if self._writer.path is None:
            return None
        [(page_size, used)] = self.query(_SIZES)
        # VACUUM can renumber the rows of a user's table, and fails on a collation that we lack.
        may_rewrite = used <= LARGEST_REWRITE and not schema.other_tables(self.query)
        if may_rewrite or not wiping.is_possible(self.query):
            self._run("VACUUM")
            is_done = self._wipe(page_size, [])
        else:
            is_done = all(self._wipe(page_size, some) for some in self._unclean(page_size))
        return None if is_done else "another connection still uses the WAL. Run this again later"

    def _unclean(self, page_size: int) -> Iterator[list[int]]:
        """The pages to wipe, a few at a time, from one pass that holds up no writer."""

        def look(pages: range, _: sqlite3.Connection) -> list[int]:
            return wiping.unclean(self._reader.guard.fd(), page_size, pages)

        found: list[int] = []
        yield []  # Until the WAL has been emptied, the file is not up to date.
        for start in range(0, self.query("PRAGMA page_count")[0][0], _PAGES_AT_A_TIME):
            found += self._read(partial(look, range(start, start + _PAGES_AT_A_TIME)))
            if len(found) >= _PAGES_AT_A_TIME:
                yield found
                found = []
                time.sleep(sql.GIVE_WAY)
        yield found

    def _wipe(self, page_size: int, pages: list[int]) -> bool:
        """Empty the WAL, and then wipe these pages. Returns False if others keep it in use."""
        for _ in sql.pauses(min(self._timeout, 5.0)):
            is_done = False
            for [(pinned, _, _)] in self._turn_after("PRAGMA wal_checkpoint(TRUNCATE)"):
                try:
                    is_done = not pinned and (not pages or self._wipe_in_turn(page_size, pages))
                except FAILURES as error:
                    if not errors.is_busy(error):  # Other programs do not wait for their turn.
                        raise self._explain(error) from error
            if is_done:
                return True
        return False

    def _wipe_in_turn(self, page_size: int, pages: list[int]) -> bool:
        # With the write lock held and the WAL empty, no connection has anything to put in the file.
        self._writer.connection().execute("BEGIN IMMEDIATE")
        if os.path.getsize(f"{self._writer.path}-wal") or not wiping.is_possible(self._execute):
            return False
        wiping.wipe(self._writer.guard.fd(), page_size, pages)
        # A cached page would bring its old bytes back. A commit empties others' caches, not ours.
        self._execute("PRAGMA shrink_memory")
        self._execute(f"PRAGMA user_version = {schema.version(self._execute)}")
        self._execute("COMMIT")
        return True

    def copy_into(self, path: str) -> None:
        """Fill an existing file with the log as of one moment."""

        def copy(connection: sqlite3.Connection) -> None:
            os.truncate(path, 0)  # A read is made again if a writer began meanwhile.
            connection.execute("VACUUM INTO ?", (path,))

        self._read(copy)

    def prepare(self, on_creation: OnCreation) -> None:
        """Make whatever tables are missing, unless another opener gets there first."""
        import sqlite_utils  # noqa: F401 (It is slow to load, and other writers would wait.)

        for execute in self._turn():
            if missing := schema.missing_tables(execute, self.name):
                schema.create(self._writer.connection(), missing)
            if on_creation and "events" in missing:
                on_creation(execute)

    def close(self) -> None:
        self._finalizer()

    def _raise_version(self, execute: ExecuteSql) -> None:
        if schema.version(execute) < FORMAT_VERSION:
            execute(schema.SET_VERSION)

    def _run(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Write with one statement, which commits by itself."""
        [rows] = self._turn_after(statement, parameters)
        return rows

    def _turn(self) -> Iterator[ExecuteSql]:
        """Yield once, inside a transaction.

        A `for` loop over this ends the turn wherever Ctrl-C lands, which `with` cannot promise.
        """
        for _ in self._turn_after("BEGIN IMMEDIATE"):
            yield self._execute
            self._execute("COMMIT")

    def _turn_after(self, statement: str, parameters: Sequence[Any] = ()) -> Iterator[list[Any]]:
        """Wait for the turn to write, run a statement, and yield its rows before giving way.

        The turn also covers the checkpoint that a commit may start: before SQLite 3.51.3, a write
        that overlaps another connection's checkpoint can corrupt the file.
        """
        held, writer, pauses = self._locks, self._writer, None
        if held.writer == threading.get_ident():
            raise LogError(f"Cannot write to the log {self.name} from inside another write to it.")
        while True:
            try:
                if held.take_turn():
                    with writer.mutex:
                        connection = writer.connection()
                        try:
                            writer.guard.begin_write()
                            yield connection.execute(statement, parameters).fetchall()
                            writer.guard.check()
                        finally:
                            connection.rollback()
                            writer.guard.end_write()
                    held.end_turn()
                    return
                held.end_turn()
            except BaseException as error:
                held.end_turn()
                if not isinstance(error, FAILURES):
                    raise
                if not errors.is_busy(error):
                    raise self._explain(error) from error
            pauses = pauses or sql.pauses(self._timeout)
            if next(pauses, "expired"):
                raise sql.busy(self.name, self._timeout)

    def _execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        try:
            connection = self._writer.connection()
            if not connection.in_transaction:  # It would commit by itself.
                raise LogError(f"The transaction on {self.name} has ended, after a failure in it.")
            self._writer.guard.check()
            return connection.execute(statement, parameters).fetchall()
        except FAILURES as error:
            raise self._explain(error) from error

    def _page(self, statement: str, parameters: Sequence[Any], _: str) -> tuple[list[Any], bool]:
        def fetch(connection: sqlite3.Connection) -> tuple[list[Any], bool]:
            rows, room = [], sql.PAGE_BYTES
            with closing(connection.execute(statement, parameters)) as cursor:
                for row in cursor:
                    rows.append(row)
                    room -= len(row[_PAYLOAD] or "")
                    if room <= 0:
                        break
            return rows, room <= 0

        return self._read(fetch)

    def _read(self, action: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return self._reader.read(action)
            except sqlite3.OperationalError as error:
                if "UTF-8" not in str(error):
                    raise
                return self._reader.read(partial(_leniently, action))
        except FAILURES as error:
            raise self._explain(error) from error

    def _require_open(self) -> None:
        if self._writer.is_closed:
            raise sql.closed(self.name)

    def _require_writable(self) -> None:
        if self.refusal or self._writer.is_closed:
            self._require_open()
            raise LogError(f"Cannot write to the log {self.name}: {self.refusal}.")

    def _require_in_place(self) -> None:
        """SQLite would go on writing to a file that has lost its name, and so lose the events."""
        with suppress(OSError):
            if not self.identity or self.identity == identity(os.stat(self.files[0])):
                return
        raise LogError(
            f"The log {self.name} was moved, deleted or replaced while it was open. Open it again."
        )

    def _explain(self, error: BaseException) -> LogError:
        return errors.explain(error, self.name, self._timeout)


def _leniently(action: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
    """Read damaged text as bytes, so that the hash chain can name the event that holds it."""

    def decode(data: bytes) -> str | bytes:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    connection.text_factory = decode
    try:
        return action(connection)
    finally:
        connection.text_factory = str


def _let_go(reader: Handle, writer: Handle, held: locks.Locks, owner: object) -> None:
    reader.close()
    writer.close()
    held.give_up_all(owner)
    locks.detach(held)

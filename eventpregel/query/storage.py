"""The database that holds a log's tables, and the turn to write to it.

A file is opened for each use, so that it can be removed at any time. It is in WAL mode, so that a
slow query holds up nobody.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Final, NamedTuple

from eventpregel.core.errors import LogBusyError, LogError
from eventpregel.log import sql
from eventpregel.log.database import Database
from eventpregel.log.derived import encrypted_tables_file, tables_file
from eventpregel.log.files import create_private
from eventpregel.log.sqlite import locks
from eventpregel.query import encrypted, schema

IN_MEMORY: Final = ":memory:"
TEMPORARY: Final = ""
"""For this name SQLite makes a private file that has no name, and that goes with its process."""

PATIENCE: Final = 300.0
"""Seconds to wait for one turn of another writer, which may be rewriting the whole file."""

_BUSY_SECONDS: Final = 30
_UNREADABLE: Final = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_MARKS: Final = "SELECT * FROM pragma_application_id, pragma_user_version"


def place_for(database: Database) -> str:
    """The file for this log's tables. With none that can be written, they last while it is open."""
    path = tables_file(database)
    if path is None or database.keys:  # Nothing of an encrypted log may reach the disk as it is.
        return IN_MEMORY
    return path if _may_write(database, path) else TEMPORARY


def _may_write(database: Database, path: str) -> bool:
    with suppress(OSError):
        if database.is_remote:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        # One who may only read the log must not leave a copy that its owner cannot erase.
        needed = [os.path.dirname(path), *([path] if os.path.exists(path) else database.files[:1])]
        return all(os.access(each, os.W_OK) for each in needed)
    return False


class Tables(NamedTuple):
    connection: sqlite3.Connection
    turns: locks.Locks

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Be the only writer. As in the log, a checkpoint must not overlap another's write."""
        try:
            for _ in sql.pauses(PATIENCE):
                if self.turns.take_turn():
                    yield
                    return
                self.turns.end_turn()
        finally:
            self.turns.end_turn()
        raise LogBusyError("Another process has kept the log's query tables busy. Try again.")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.turn(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield

    def checkpoint(self) -> bool:
        """In a turn, empty the WAL into the file. Returns False if a slow query prevents that."""
        self.connection.execute("PRAGMA busy_timeout = 1000")
        [(is_pinned, _, _)] = self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")
        return not is_pinned


class _Passing:
    """Tables with no file, which have one connection for all their users."""

    def __init__(self, database: Database, place: str) -> None:
        self.tables, self.mutex = Tables(_connect(place), locks.Locks()), threading.RLock()
        weakref.finalize(self, self.tables.connection.close)
        if not encrypted.load(self.tables.connection, database):
            with self.tables.transaction():
                schema.create(self.tables.connection)


passing: Final[weakref.WeakKeyDictionary[Database, _Passing]] = weakref.WeakKeyDictionary()

_opening: Final = threading.Lock()
"""Closing a file that was just created would drop the locks that another thread has taken on it."""


@contextmanager
def keeping(tables: Tables, database: Database) -> Iterator[None]:
    """Around a catching up. That of an encrypted log would otherwise end with its process."""
    path = encrypted_tables_file(database)
    is_kept = path is not None and _may_write(database, path)
    with encrypted.saving(tables.connection, database) if is_kept else nullcontext():
        yield


@contextmanager
def opened(database: Database) -> Iterator[Tables]:
    """The tables as they were left, or empty ones."""
    held = passing.get(database)
    place = IN_MEMORY if held else place_for(database)
    try:
        if place in (IN_MEMORY, TEMPORARY):
            held = held or passing.setdefault(database, _Passing(database, place))
            with held.mutex:
                yield held.tables
        else:
            with _in_file(place, like=next(iter(database.files), None)) as tables:
                yield tables
    except sqlite3.Error as error:
        raise LogError(
            f"Cannot use the query tables of {database.name}: {error}. They are made from the log"
            f" alone, so {place or 'their temporary file'} can be removed."
        ) from error


@contextmanager
def _in_file(path: str, like: str | None) -> Iterator[Tables]:
    with ExitStack() as stack:
        turns = _attach(path, like)
        stack.callback(locks.detach, turns)
        tables = Tables(stack.enter_context(closing(_connect(path))), turns)
        if _marks(tables.connection) != (schema.APPLICATION_ID, schema.VERSION):
            with tables.turn():
                tables.connection.close()
                _make_anew(path, like)
            tables = Tables(stack.enter_context(closing(_connect(path))), turns)
        tables.connection.execute("PRAGMA synchronous = NORMAL")
        try:
            yield tables
        except sqlite3.DatabaseError as error:
            if is_unreadable(error):
                with tables.turn():
                    _remove(path)
            raise


def _attach(path: str, like: str | None) -> locks.Locks:
    try:
        with _opening:
            create_private(path, like=like)
            return locks.attach(path, write=True)
    except OSError as error:
        raise LogError(f"Cannot open the query tables: {error}.") from error


def _connect(place: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        place, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
    connection.execute("PRAGMA secure_delete = ON")
    if place == IN_MEMORY:
        connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _marks(connection: sqlite3.Connection) -> tuple[int, int]:
    try:
        return tuple(connection.execute(_MARKS).fetchall()[0])
    except sqlite3.DatabaseError as error:
        if is_unreadable(error):
            return schema.APPLICATION_ID, 0
        raise


def _make_anew(path: str, like: str | None) -> None:
    """Fill a blank file, or replace a damaged or outdated one, unless another opener just has."""
    with closing(_connect(path)) as connection:
        application, version = _marks(connection)
        is_ours = application == schema.APPLICATION_ID
        if not is_ours and connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise LogError(f"The log's query tables belong in {path}, which is taken. Rename it.")
    if is_ours:
        if version == schema.VERSION:
            return
        _remove(path)
        create_private(path, like=like)
    with closing(_connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("BEGIN IMMEDIATE")
        schema.create(connection)


def _remove(path: str) -> None:
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.unlink(path + suffix)


def is_unreadable(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _UNREADABLE

"""Opening a SQLite log. A file is looked at, and found to be ours, before anything is written."""

import os
from contextlib import closing

from eventpregel.core.errors import LogError
from eventpregel.log.database import OnCreation
from eventpregel.log.files import identity
from eventpregel.log.sql import OPENED_READONLY
from eventpregel.log.sqlite import errors, locks, schema
from eventpregel.log.sqlite.database import SqliteDatabase
from eventpregel.log.sqlite.handles import Handle, ReadOnlyHandle

_SMALLEST_PAGE = 512


def open_memory(*, timeout: float, readonly: bool, on_creation: OnCreation) -> SqliteDatabase:
    handle = Handle(None, 0, ["temp_store = MEMORY"])
    database = SqliteDatabase(":memory:", handle, handle, locks.Locks(), timeout)
    database.prepare(on_creation)
    database.refusal = OPENED_READONLY if readonly else None
    return database


def open_file(
    name: str, *, fsync: bool, timeout: float, readonly: bool, on_creation: OnCreation
) -> SqliteDatabase:
    try:
        path = _resolve(name)
        refusal = OPENED_READONLY if readonly else _why_unwritable(path)
        missing, version = _inspect(name, path, timeout) if os.path.exists(path) else (None, 0)
        if not refusal:
            return _open_writable(
                name, path, fsync, timeout, version, on_creation, ready=missing == set()
            )
    except (*errors.FAILURES, ValueError) as error:
        raise errors.explain(error, name, timeout) from error
    if missing is not None and "events" not in missing:
        database = _look_at(name, path, timeout)
        database.refusal = refusal
        return database
    if not readonly:
        raise LogError(f"Cannot create the log {name}: {refusal}.")
    found = "the file does not exist" if missing is None else "the file is empty"
    raise LogError(f"There is no log at {name}: {found}. Check the path.")


def _resolve(name: str) -> str:
    if not name:
        raise LogError("The log's path is empty. Give a file's path, or None for a log in memory.")
    path = os.path.realpath(os.path.expanduser(name))
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise LogError(
            f"Cannot open the log {name}: the folder {folder} does not exist. Create it, or check"
            " the path."
        )
    if os.path.exists(path) and not os.path.isfile(path):
        found = "a folder" if os.path.isdir(path) else "not a regular file"
        raise LogError(f"Cannot open the log {name}: it is {found}. Give the path of a file.")
    return path


def _why_unwritable(path: str) -> str | None:
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "the file is read-only. Change its permissions, or work on a copy"
    if not os.access(os.path.dirname(path), os.W_OK):
        return "its folder is read-only. Change the folder's permissions, or choose another"
    return None


def _look_at(name: str, path: str, timeout: float) -> SqliteDatabase:
    handle = ReadOnlyHandle(path, timeout)
    return SqliteDatabase(name, handle, handle, locks.Locks(), timeout)


def _inspect(name: str, path: str, timeout: float) -> tuple[set[str], int]:
    """The tables that the file lacks, and its format version."""
    with closing(_look_at(name, path, timeout)) as database:
        missing = schema.missing_tables(database.query, name)
        version = schema.version(database.query)
        [(page_size,)] = database.query("PRAGMA page_size")
    # SQLite takes a file of one byte for an empty one, and pads a last page that was cut short.
    size = os.path.getsize(path)
    if 0 < size < _SMALLEST_PAGE:
        raise errors.not_a_log(name)
    if size % page_size and not os.path.exists(path + "-wal"):
        raise errors.truncated(name)
    return missing, version


def _open_writable(
    name: str,
    path: str,
    fsync: bool,
    timeout: float,
    version: int,
    on_creation: OnCreation,
    *,
    ready: bool,
) -> SqliteDatabase:
    pragmas = [
        f"synchronous = {'FULL' if fsync else 'NORMAL'}",
        f"fullfsync = {'ON' if fsync else 'OFF'}",  # Plain fsync on macOS stops at the drive.
        # A sync is cheaper once the WAL is being reused; without syncs, checkpoints are the cost.
        f"wal_autocheckpoint = {256 if fsync else 4000}",
        "secure_delete = ON",
        f"journal_size_limit = {16 << 20}",
        "journal_mode = WAL",
    ]
    # The writer never waits inside SQLite, where Ctrl-C cannot reach it.
    reader, writer = Handle(path, timeout), Handle(path, 0, pragmas)
    database = SqliteDatabase(name, reader, writer, locks.attach(path, write=True), timeout)
    database.version = version
    try:
        if not ready:
            database.prepare(on_creation)
        database.identity = identity(os.stat(path))
    except BaseException:
        database.close()
        raise
    return database

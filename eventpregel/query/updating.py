"""Bringing the tables up to date, and erasing threads from them.

The `threads` table says how far each thread has been read, and is committed with the rows that this
gave. So the work can stop anywhere, and any number of processes can share it. The log's cursor only
spares looking at every thread, and moves once all that it reported has been read.
"""

import heapq
import time
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from sqlite3 import Connection
from typing import Final

from eventpregel.core.errors import CorruptLogError, first_few
from eventpregel.log import sql
from eventpregel.log.chain import EventRef
from eventpregel.log.changes import changes
from eventpregel.log.database import QUEUES, Database, Progress, Row
from eventpregel.log.derived import has_tables, tables_file
from eventpregel.log.repository import CachedProjection, ThreadRepository
from eventpregel.query import storage, words
from eventpregel.query.queues import read_queue, unless_erased
from eventpregel.query.rows import ThreadRows
from eventpregel.query.schema import TABLES
from eventpregel.query.storage import Tables

TURN_SECONDS: Final = 1.0
"""How long a transaction goes on, before another process gets its turn."""

EVENTS_AT_ONCE: Final = 5000
_BYTES_AT_ONCE: Final = 8 << 20
_GIVE_WAY: Final = 0.01

_HEADS: Final = """SELECT thread, hash FROM threads
UNION ALL SELECT ? || thread, hash FROM queues ORDER BY 1"""
_DAMAGED: Final = "SELECT thread FROM threads WHERE status = 'damaged'"


def catch_up(tables: Tables, database: Database, progress: Progress | None = None) -> None:
    """Take in all that the log has committed so far. `progress` is told of each thread done."""
    connection = tables.connection
    names, cursor, is_void = _changed(connection, database)
    todo = deque(dict.fromkeys([*names, *(name for (name,) in connection.execute(_DAMAGED))]))
    repository = ThreadRepository(database)  # with a cache of its own, which no run relies on
    must_write = bool(todo) or is_void
    while must_write:
        with tables.transaction():
            deadline = time.monotonic() + TURN_SECONDS
            while todo:
                if _read_on(connection, repository, todo[0]):
                    todo.popleft()
                    if progress:
                        progress(1)
                if time.monotonic() >= deadline:
                    break
            if not todo:
                connection.execute("UPDATE progress SET cursor = ?", (cursor,))
        if must_write := bool(todo):
            time.sleep(_GIVE_WAY)
    _wipe(tables)
    if damaged := [name for (name,) in connection.execute(_DAMAGED)]:
        message = f"The result is incomplete, since the log is damaged in {first_few(damaged)}."
        warnings.warn(f"{message} Run `eventpregel verify`.", stacklevel=2)


def _changed(connection: Connection, database: Database) -> tuple[list[str], str, bool]:
    """The threads to look at, the next cursor, and whether the last one was of no use."""
    [(cursor,)] = connection.execute("SELECT cursor FROM progress")
    names, cursor = changes(database, cursor, queues=True)
    return list(_differing(connection, database)) if names is None else names, cursor, names is None


def _differing(connection: Connection, database: Database) -> Iterator[str]:
    """The threads whose last event is not the same in the tables as in the log."""
    known = connection.execute(_HEADS, (QUEUES,))
    heads = ((head.thread, head.hash) for head in sql.heads(database, queues=True))
    for name, found in groupby(heapq.merge(known, heads, key=itemgetter(0)), itemgetter(0)):
        ours, *theirs = found
        if theirs != [ours]:
            yield name


def _read_on(connection: Connection, repository: ThreadRepository, name: str) -> bool:
    """Add some of a thread's new events, and say whether those were all."""
    if name.startswith(QUEUES):
        read_queue(connection, repository, name)
        return True
    rows, database = ThreadRows(connection, repository, name), repository.database
    known, head = EventRef(name, rows.thread["offset"], rows.thread["hash"]), database.head(name)
    if head is None or (known.hash and not sql.has_event(database.query, known)):
        _drop(connection, name)
        return head is None
    if head.hash == known.hash and rows.thread["status"] != "damaged":
        return True
    try:
        is_done = _add_events(rows, repository, known, head)
    except CorruptLogError as error:
        rows.note_damage(str(error))
        is_done = True
    rows.save()
    if not sql.has_event(database.query, head):  # It was erased meanwhile.
        _drop(connection, name)
        return False
    return is_done


def _add_events(rows: ThreadRows, repository: ThreadRepository, known: EventRef, head: Row) -> bool:
    if type(head.offset) is not int:
        repository.head(head.thread)  # It says what is wrong.
    after, room = None, _BYTES_AT_ONCE
    for row, body, after in repository.scan(head.thread, known.offset + 1, head.offset):
        rows.add(row, body, after)
        room -= len(row.payload)
        if row.offset - known.offset >= EVENTS_AT_ONCE or room < 0:
            repository.remember(CachedProjection(after))
            break
    after = after or repository.project(known.thread, known.offset)
    rows.note_standing(after)
    return after.offset in (head.offset, known.offset)


def _drop(connection: Connection, name: str) -> None:
    texts = connection.execute("SELECT id, text FROM texts WHERE thread = ?", (name,))
    entries = ((number, words.indexed(text)) for number, text in texts)
    forget = "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)"
    if connection.executemany(forget, entries).rowcount > 0:
        connection.execute("UPDATE progress SET must_wipe = 1")
    for table in (*TABLES, "texts"):
        connection.execute(f"DELETE FROM {table} WHERE thread = ?", (name,))


def _wipe(tables: Tables) -> str | None:
    """Leave no byte of the threads that were dropped, or return why some remain.

    The index only notes that an entry is deleted, until it is merged. And SQLite leaves copies of
    the rows that it once moved between pages, until the file is rewritten.
    """
    connection, asking = tables.connection, "SELECT 1 FROM progress WHERE must_wipe"
    if not connection.execute(asking).fetchall():
        return None
    with tables.turn():
        if not connection.execute(asking).fetchall():
            return None
        connection.execute("INSERT INTO words (words) VALUES ('optimize')")
        connection.execute("VACUUM")
        connection.execute("UPDATE progress SET must_wipe = 0")
        [(timeout,)] = connection.execute("PRAGMA busy_timeout")
        connection.execute("PRAGMA busy_timeout = 1000")
        [(is_pinned, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.execute(f"PRAGMA busy_timeout = {timeout}")
    return "a query still reads the tables. They go when the last one ends" if is_pinned else None


def erase(database: Database) -> str | None:
    """Wipe the threads that have left the log from its tables, or return why some may remain."""
    on_disk, obstacle = has_tables(database), None
    if on_disk or database in storage.passing:
        with storage.opened(database) as tables:
            with tables.transaction():
                for name in _changed(tables.connection, database)[0]:
                    if name.startswith(QUEUES):
                        unless_erased(tables.connection, database, name)
                    elif _is_gone(tables.connection, database, name):
                        _drop(tables.connection, name)
            obstacle = _wipe(tables)
    if on_disk and database in storage.passing:
        return f"this log cannot use the tables in {tables_file(database)}. Remove that file"
    return obstacle


def _is_gone(connection: Connection, database: Database, name: str) -> bool:
    """False for a new thread of the same name, which another reader may have taken in already."""
    known = connection.execute("SELECT offset, hash FROM threads WHERE thread = ?", (name,))
    return not all(sql.has_event(database.query, EventRef(name, *row)) for row in known.fetchall())

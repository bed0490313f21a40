"""Bringing the tables up to date, and erasing threads from them.

The `threads` table says how far each thread has been read, and is committed with the rows that this
gave. So the work can stop anywhere, and any number of processes can share it. The log's cursor only
spares looking at every thread, and moves once all that it reported has been read.

A thread that is archived loses its rows, and is noted in the table `archived`. The first reader who
wants archived threads then reads it from its file.
"""

import heapq
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import itemgetter
from sqlite3 import Connection
from typing import Final

from eventpregel.core.errors import CorruptLogError, first_few
from eventpregel.log import archived, sql
from eventpregel.log.chain import EventRef
from eventpregel.log.changes import changes
from eventpregel.log.database import QUEUES, Database, Progress, Row
from eventpregel.log.derived import discard_encrypted_tables, has_tables, tables_file
from eventpregel.log.repository import CachedProjection, ThreadRepository
from eventpregel.query import storage, words
from eventpregel.query.archives import Archives
from eventpregel.query.queues import read_queue, unless_erased
from eventpregel.query.rows import ThreadRows
from eventpregel.query.schema import TABLES
from eventpregel.query.storage import Tables

TURN_SECONDS: Final = 1.0
"""How long a transaction goes on, before another process gets its turn."""

EVENTS_AT_ONCE: Final = 5000
_BYTES_AT_ONCE: Final = 8 << 20
_GIVE_WAY: Final = 0.01

_MANY_CHANGED: Final = 5000
"""To look up more threads than this one by one is no quicker than to list them all."""

_HEADS: Final = """SELECT thread, hash FROM threads
WHERE thread NOT IN (SELECT thread FROM archived)
UNION ALL SELECT ? || thread, hash FROM queues ORDER BY 1"""
_DAMAGED: Final = "SELECT thread FROM main.threads WHERE status = 'damaged'"
UNREAD: Final = "SELECT thread FROM archived WHERE NOT is_read"


def catch_up(
    tables: Tables, database: Database, progress: Progress | None, *, archives: bool
) -> None:
    """Take in all that the log has committed so far. `progress` is told of each thread done."""
    connection = tables.connection
    names, cursor, is_void = _changed(connection, database)
    repository = ThreadRepository(database)  # with a cache of its own, which no run relies on
    todo = dict.fromkeys([*names, *_names(connection, _DAMAGED)])
    _in_turns(tables, todo, partial(_read_on, connection, repository), progress)
    if todo or is_void:
        with tables.transaction():
            connection.execute("UPDATE progress SET cursor = ?", (cursor,))
    _wipe(tables, database)
    if archives:
        with closing(Archives(database)) as files:
            read = partial(_read_archived, connection, database, files)
            _in_turns(tables, _names(connection, UNREAD), read, progress)
    if damaged := _names(connection, _DAMAGED):
        message = f"The result is incomplete, since the log is damaged in {first_few(damaged)}."
        warnings.warn(f"{message} Run `eventpregel verify`.", stacklevel=2)


def maybe_unended(database: Database) -> list[str] | None:
    """Names that include every thread with an open run, or None if the tables cannot say.

    It does not catch up, which could take much longer than its caller would without the tables.
    """
    with storage.opened(database) as tables, tables.connection as connection:
        connection.execute("BEGIN")
        [cursor] = _names(connection, "SELECT cursor FROM progress")
        known = _names(connection, f"{_DAMAGED} OR status = 'running'")
    new = changes(database, cursor).threads
    return None if new is None or len(new) > _MANY_CHANGED else sorted({*known, *new})


def _names(connection: Connection, query: str) -> list[str]:
    return [name for (name,) in connection.execute(query)]


def _in_turns(
    tables: Tables, names: Iterable[str], read: Callable[[str], bool], progress: Progress | None
) -> None:
    """Call `read` for each thread until it says that it is done, in short transactions."""
    todo = deque(names)
    while todo:
        with tables.transaction():
            deadline = time.monotonic() + TURN_SECONDS
            while todo:
                if read(todo[0]):
                    todo.popleft()
                    if progress:
                        progress(1)
                if time.monotonic() >= deadline:
                    break
        if todo:
            time.sleep(_GIVE_WAY)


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
    noted = dict(connection.execute("SELECT thread, hash FROM archived"))
    yield from sorted({name for name, _ in noted.items() ^ archived.hashes(database).items()})


def _read_on(connection: Connection, repository: ThreadRepository, name: str) -> bool:
    """Add some of a thread's new events, and say whether those were all."""
    if name.startswith(QUEUES):
        read_queue(connection, repository, name)
        return True
    database = repository.database
    head = database.head(name)
    if head is None or _is_outdated(connection, database, name):
        _drop(connection, database, name)
        return head is None
    is_done = _add_some(connection, repository, head)
    if not sql.has_event(database.query, head):  # It was erased meanwhile.
        _drop(connection, database, name)
        return False
    return is_done


def _read_archived(connection: Connection, database: Database, files: Archives, name: str) -> bool:
    if not connection.execute(f"{UNREAD} AND thread = ?", (name,)).fetchall():
        return True  # Another reader has seen to it.
    if (found := files.open(name)) is None:
        _drop(connection, database, name)
        return True
    is_done = _add_some(connection, *found)
    connection.execute("UPDATE archived SET is_read = ? WHERE thread = ?", (is_done, name))
    return is_done


def _add_some(connection: Connection, repository: ThreadRepository, head: Row) -> bool:
    rows = ThreadRows(connection, repository, head.thread)
    known = EventRef(head.thread, rows.thread["offset"], rows.thread["hash"])
    if head.hash == known.hash and rows.thread["status"] != "damaged":
        return True
    try:
        is_done = _add_events(rows, repository, known, head)
    except CorruptLogError as error:
        rows.note_damage(str(error))
        is_done = True
    rows.save()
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


def _is_outdated(connection: Connection, database: Database, name: str) -> bool:
    """Whether the tables have rows of this name that did not come from what is now in the log."""
    if connection.execute("SELECT 1 FROM archived WHERE thread = ?", (name,)).fetchall():
        return True
    query = "SELECT offset, hash FROM threads WHERE thread = ? AND hash IS NOT NULL"
    known = connection.execute(query, (name,)).fetchall()
    return not all(sql.has_event(database.query, EventRef(name, *row)) for row in known)


def _drop(connection: Connection, database: Database, name: str) -> None:
    """Remove a thread's rows. If it is archived, note that in the same commit."""
    texts = connection.execute("SELECT id, text FROM texts WHERE thread = ?", (name,))
    entries = ((number, words.indexed(text)) for number, text in texts)
    forget = "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)"
    if connection.executemany(forget, entries).rowcount > 0:
        connection.execute("UPDATE progress SET must_wipe = 1")
    for table in (*TABLES, "texts", "archived"):
        connection.execute(f"DELETE FROM {table} WHERE thread = ?", (name,))
    if (copies := archived.copies(database, name)) and database.head(name) is None:
        connection.execute("INSERT INTO archived VALUES (?, ?, 0)", (name, copies[-1].last_hash))


def _wipe(tables: Tables, database: Database) -> str | None:
    """Leave no byte of the threads that were dropped, or return why some remain."""
    connection, asking = tables.connection, "SELECT 1 FROM progress WHERE must_wipe"
    if not connection.execute(asking).fetchall():
        return None
    with tables.turn():
        if not connection.execute(asking).fetchall():
            return None
        # The index only notes that an entry is deleted, until it is merged.
        connection.execute("INSERT INTO words (words) VALUES ('optimize')")
        connection.execute("VACUUM")  # SQLite leaves copies of the rows that it has moved.
        discard_encrypted_tables(database)  # It may have been deleted from another host.
        connection.execute("UPDATE progress SET must_wipe = 0")
        is_whole = tables.checkpoint()
    return None if is_whole else "a query still reads the tables. They go when the last one ends"


def erase(database: Database) -> str | None:
    """Wipe the threads that have left the log from its tables, or return why some may remain."""
    on_disk, obstacle = has_tables(database), None
    if on_disk or database in storage.passing:
        with storage.opened(database) as tables:
            with tables.transaction():
                for name in _changed(tables.connection, database)[0]:
                    if name.startswith(QUEUES):
                        unless_erased(tables.connection, database, name)
                    elif _is_outdated(tables.connection, database, name):
                        _drop(tables.connection, database, name)
            obstacle = _wipe(tables, database)
    if on_disk and database in storage.passing:
        return f"this log cannot use the tables in {tables_file(database)}. Remove that file"
    return obstacle

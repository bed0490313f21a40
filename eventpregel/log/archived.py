"""The table that says which archives hold a copy of a thread.

A row is added before its file is written, and stays until the thread is deleted. So a deletion
finds every copy, even one that an import or an interrupted archiving left. A thread is *archived*
when it has a row here and no events in the log.

The first archiving makes the table. It is an index: `verify` goes by the record in `$deleted`.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

from eventpregel.core.errors import UnknownThreadError
from eventpregel.log.database import RESERVED, Database, ExecuteSql

_TABLE: Final = "archived_threads"
_GONE: Final = f"NOT EXISTS (SELECT 1 FROM events WHERE events.thread = {_TABLE}.thread)"

_CREATE: Final = f"""CREATE TABLE IF NOT EXISTS {_TABLE} (
    thread text NOT NULL,
    folder text NOT NULL,
    log text NOT NULL,
    last_offset bigint NOT NULL,
    last_hash text NOT NULL,
    source text,
    source_hash text,
    PRIMARY KEY (thread, folder)
)"""


class Copy(NamedTuple):
    """A thread's file in `folder`, which was written when the log was at `log`."""

    thread: str
    folder: str
    log: str
    last_offset: int
    last_hash: str
    source: str | None
    source_hash: str | None


def location(database: Database) -> str:
    """What tells a log from a copy of it, which must not reach into the original's archive."""
    return database.files[0] if database.files else database.name


def add(execute: ExecuteSql, new: Iterable[Copy]) -> None:
    execute(_CREATE)
    for copy in new:
        execute(f"DELETE FROM {_TABLE} WHERE thread = ? AND folder = ?", copy[:2])
        execute(f"INSERT INTO {_TABLE} VALUES (?, ?, ?, ?, ?, ?, ?)", copy)


def forget(execute: ExecuteSql, thread: str) -> None:
    execute(f"DELETE FROM {_TABLE} WHERE thread = ?", (thread,))


def copies(database: Database, thread: str) -> list[Copy]:
    """The thread's copies, the longest last."""
    return _select(database, "thread = ? ORDER BY last_offset", thread)


def forks(database: Database) -> list[Copy]:
    """The copies of forks, each of which holds events of its ancestors."""
    return _select(database, "source IS NOT NULL")


def folders(database: Database) -> dict[str, str]:
    """Each archived thread, with the folder that holds all of it."""
    return dict(sorted({copy.thread: copy.folder for copy in _of_archived(database)}.items()))


def hashes(database: Database) -> dict[str, str]:
    """Each archived thread, with the hash of its last event."""
    return {copy.thread: copy.last_hash for copy in _of_archived(database)}


def _of_archived(database: Database) -> list[Copy]:
    found = _select(database, f"{_GONE} ORDER BY last_offset")
    return [copy for copy in found if not copy.thread.startswith(RESERVED)]


def folders_used(database: Database) -> set[str]:
    """Each folder that has a copy, even of a thread that has come back."""
    return {copy.folder for copy in _select(database, "true")}


def error(database: Database, thread: str) -> UnknownThreadError | None:
    """For a name that has no events in the log. An archived thread must not pass for a new one."""
    if not (found := copies(database, thread)):
        return None
    return UnknownThreadError(
        f"Thread {thread!r} is archived in {found[-1].folder}. Read it there, bring it back with"
        " `eventpregel import`, or delete it to free its name."
    )


def _select(database: Database, condition: str, *parameters: str) -> list[Copy]:
    if not database.has_table(_TABLE):
        return []
    rows = database.query(f"SELECT * FROM {_TABLE} WHERE {condition}", parameters)
    return list(map(Copy._make, rows))

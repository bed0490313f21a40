"""Which threads have changed since a cursor, at a cost that follows what is new.

Events have no order across threads, so this leans on what each database knows of its own commits.
SQLite has one writer, and numbers its rows upwards. An erasure appends its record before it removes
any row, so no number is used twice. On PostgreSQL transactions commit in any order. There each row
names its transaction, and the cursor lists those that had not yet ended.

Neither survives everything: `VACUUM` may renumber rows, and a log may be restored or replaced. So a
cursor also holds a digest of a few rows where it saw them. If those have moved or gone, the cursor
is void, and the caller compares `sql.heads` with what it knows.
"""

import json
from hashlib import sha256
from typing import Any, Final, NamedTuple

from eventpregel.core.errors import CorruptLogError
from eventpregel.log.database import DELETIONS, Database
from eventpregel.log.postgres.schema import HAS_XACT
from eventpregel.log.records import peek
from eventpregel.log.sql import is_listed


class Changes(NamedTuple):
    threads: list[str] | None
    """Those that have new events or were erased, in order. None if any may have changed."""
    cursor: str
    """For the next call. Whatever is committed during this one may be reported by both."""


def changes(database: Database, cursor: str | None = None, *, queues: bool = False) -> Changes:
    """What has changed since the call that gave `cursor`, in any process. Perhaps queues too."""
    order = _Transactions(database) if database.is_remote else _RowNumbers(database)
    last_deletion = database.head(DELETIONS)
    now = order.now()
    ahead = json.dumps([now, order.digest(now), last_deletion.offset + 1 if last_deletion else 0])
    then, digest, deletions = json.loads(cursor) if cursor else (None, None, 0)
    if then is None or now is None or type(then) is not type(now):
        return Changes(None, ahead)
    names = {name for (name,) in order.between(then, now)}
    if not digest or order.digest(then) != digest:  # Last, so that it covers the query above.
        return Changes(None, ahead)
    try:
        names.update(peek(row)["name"] for row in database.read(DELETIONS, deletions))
    except (CorruptLogError, KeyError):  # `verify` reports it.
        return Changes(None, ahead)
    return Changes(sorted(name for name in names if is_listed(name, queues)), ahead)


class _RowNumbers(NamedTuple):
    """A place in a SQLite log is its highest rowid."""

    database: Database

    def now(self) -> Any:
        return self.database.query("SELECT max(rowid) FROM events")[0][0]

    def between(self, then: int, now: int) -> list[Any]:
        query = "SELECT DISTINCT thread FROM events NOT INDEXED WHERE rowid > ? AND rowid <= ?"
        return self.database.query(query, (then, now))

    def digest(self, place: int | None) -> str:
        # Not the last row alone, which two logs share if each ends with the same import.
        samples = [(place or 0) * quarter // 4 for quarter in (1, 2, 3, 4)]
        query = "SELECT rowid, hash FROM events WHERE rowid IN (?, ?, ?, ?) ORDER BY rowid"
        rows = self.database.query(query, samples)
        return _digest(rows if rows and rows[-1][0] == place else [])


# Rows restored from another server may name transactions that are still to come on this one.
_NOW: Final = """SELECT pg_current_snapshot()::text, thread, "offset" FROM events
WHERE xact < pg_snapshot_xmax(pg_current_snapshot()) ORDER BY xact DESC LIMIT 1"""

_BETWEEN: Final = """SELECT thread FROM events
WHERE xact >= pg_snapshot_xmax(?::text::pg_snapshot)
    AND xact < pg_snapshot_xmax(?::text::pg_snapshot)
UNION SELECT thread FROM events
WHERE xact = ANY (ARRAY(SELECT pg_snapshot_xip(?::text::pg_snapshot)))"""


class _Transactions(NamedTuple):
    """A place in a PostgreSQL log is a snapshot, with the thread and offset of its newest row."""

    database: Database

    def now(self) -> Any:
        rows = self.database.query(_NOW) if self.database.query(HAS_XACT) else []
        return list(rows[0]) if rows else None

    def between(self, then: list[Any], now: list[Any]) -> list[Any]:
        return self.database.query(_BETWEEN, (then[0], now[0], then[0]))

    def digest(self, place: list[Any] | None) -> str:
        # A dump keeps `xact`, but a restored row has another `xmin`.
        query = 'SELECT hash, xmin::text, tableoid FROM events WHERE thread = ? AND "offset" = ?'
        return _digest(self.database.query(query, place[1:]) if place else [])


def _digest(rows: list[Any]) -> str:
    return sha256(repr(rows).encode()).hexdigest()[:32] if rows else ""

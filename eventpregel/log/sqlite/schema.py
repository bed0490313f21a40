"""What makes a SQLite file a log: its tables, its triggers and the marks in its header."""

import sqlite3
from typing import Final

from eventpregel.core.errors import LogError
from eventpregel.log.database import FORMAT_VERSION, ExecuteSql
from eventpregel.log.sql import check_version

APPLICATION_ID: Final = int.from_bytes(b"EvPg")

SET_VERSION: Final = f"PRAGMA user_version = {FORMAT_VERSION}"

NO_DELETE: Final = """CREATE TRIGGER events_no_delete BEFORE DELETE ON events
BEGIN SELECT RAISE(ABORT, 'events are append-only: use delete_thread'); END"""

_NO_UPDATE = """CREATE TRIGGER events_no_update BEFORE UPDATE ON events
BEGIN SELECT RAISE(ABORT, 'events are append-only'); END"""

# The second test stops a REPLACE aimed at a rowid, which would pass the delete trigger.
# An ordinary insert is spared it, since its `NEW.rowid` is -1.
_AT_HEAD = """CREATE TRIGGER events_at_head BEFORE INSERT ON events
WHEN NEW."offset" IS NOT
        coalesce((SELECT max("offset") + 1 FROM events WHERE thread = NEW.thread), 0)
    OR (NEW.rowid > 0 AND EXISTS (SELECT 1 FROM events WHERE rowid = NEW.rowid))
BEGIN SELECT RAISE(ABORT, 'events are append-only: not at the head of the thread'); END"""

_BRANCHES = """CREATE INDEX events_branched ON events (thread, "offset") WHERE kind = 'branched'"""

_MARKS = """SELECT application_id, user_version, (SELECT json_group_array(name) FROM sqlite_master)
FROM pragma_application_id, pragma_user_version"""

_OTHER_TABLES = """SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'
AND name NOT IN ('events', 'snapshots', 'store_items', 'eventpregel_keys', 'archived_threads')"""


def missing_tables(execute: ExecuteSql, name: str) -> set[str]:
    """The tables still to be made: both, in a blank file. Refuses any other file but a log."""
    [(application, found, objects)] = execute(_MARKS)
    if (application, found, objects) == (0, 0, "[]"):
        return {"events", "snapshots"}
    if application != APPLICATION_ID or '"events"' not in objects:
        raise LogError(
            f"{name} is a SQLite database, but not an eventpregel log. Choose another path."
        )
    check_version(name, found)
    return set() if '"snapshots"' in objects else {"snapshots"}


def other_tables(execute: ExecuteSql) -> list[str]:
    """The tables of the user's own that share the file."""
    return sorted(name for (name,) in execute(_OTHER_TABLES))


def version(execute: ExecuteSql) -> int:
    return int(execute("PRAGMA user_version")[0][0])


def create(connection: sqlite3.Connection, tables: set[str]) -> None:
    """Make these tables, within the caller's transaction."""
    import sqlite_utils

    database = sqlite_utils.Database(connection, execute_plugins=False)
    key = {"thread": str, "offset": int}
    for table, texts in [
        ("events", ["kind", "at", "payload", "hash"]),
        ("snapshots", ["hash", "body", "checksum"]),
    ]:
        if table in tables:
            columns = key | dict.fromkeys(texts, str)
            database.create_table(table, columns, pk=("thread", "offset"), not_null=set(columns))
    if "events" in tables:
        for statement in (_BRANCHES, _AT_HEAD, _NO_UPDATE, NO_DELETE):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(SET_VERSION)

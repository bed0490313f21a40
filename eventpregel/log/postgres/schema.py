"""What makes a PostgreSQL schema a log: its tables, its triggers and its format version."""

from contextlib import suppress
from typing import Final

from eventpregel.core.errors import LogError
from eventpregel.log.database import FORMAT_VERSION, ExecuteSql, OnCreation
from eventpregel.log.sql import check_version

NOT_AT_HEAD: Final = "EP001"
LEASE_LOST: Final = "EP002"

LOCK_CLASS: Final = int.from_bytes(b"EvPg")
"""The first half of two-part advisory locks. The second is 0 to create, 1 to upgrade, or an id."""

RAISE_VERSION: Final = f"""UPDATE eventpregel SET format_version = {FORMAT_VERSION}
WHERE format_version < {FORMAT_VERSION}"""

_XACT_INDEX: Final = """SELECT indexrelid::regclass::text FROM pg_index, pg_class
WHERE indrelid = 'events'::regclass AND pg_class.oid = indexrelid AND relname = 'events_xact'"""
HAS_XACT: Final = f"{_XACT_INDEX} AND indisvalid"

_EVENTS = (
    "CREATE TABLE eventpregel (format_version integer NOT NULL)",
    f"INSERT INTO eventpregel VALUES ({FORMAT_VERSION})",
    """CREATE TABLE events (
        thread text COLLATE "C" NOT NULL,
        "offset" bigint NOT NULL,
        kind text NOT NULL,
        at text NOT NULL,
        payload text NOT NULL,
        hash text NOT NULL,
        xact xid8 DEFAULT pg_current_xact_id(),
        PRIMARY KEY (thread, "offset")
    )""",
    "CREATE INDEX events_xact ON events (xact)",  # See `log.changes`.
    """CREATE INDEX events_branched ON events (thread, "offset") WHERE kind = 'branched'""",
    f"""CREATE OR REPLACE FUNCTION eventpregel_at_head() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF NOT EXISTS (
            SELECT FROM added WHERE "offset" <> 0 AND NOT EXISTS (
                SELECT FROM events WHERE thread = added.thread AND "offset" = added."offset" - 1
                OFFSET 0  -- one look-up in the index for each row, never a join
            )
        ) THEN
            RETURN NULL;
        END IF;
        RAISE 'events are append-only: not at the head of the thread'
            USING ERRCODE = '{NOT_AT_HEAD}';
    END $$""",
    """CREATE OR REPLACE FUNCTION eventpregel_no_change() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF TG_OP = 'DELETE' AND current_setting('eventpregel.erasing', true) = 'on' THEN
            RETURN NULL;
        END IF;
        RAISE 'events are append-only: only delete_thread removes any';
    END $$""",
    # A session holds its own key for as long as it holds threads. If the key is free, it died.
    f"""CREATE OR REPLACE FUNCTION eventpregel_fence(session bigint) RETURNS void
    LANGUAGE plpgsql AS $$
    BEGIN
        IF pg_try_advisory_xact_lock_shared(session) THEN
            RAISE 'the writer has lost its lock' USING ERRCODE = '{LEASE_LOST}';
        END IF;
    END $$""",
    """CREATE TRIGGER events_at_head AFTER INSERT ON events REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION eventpregel_at_head()""",
    """CREATE TRIGGER events_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON events
    FOR EACH STATEMENT EXECUTE FUNCTION eventpregel_no_change()""",
)

_SNAPSHOTS = """CREATE TABLE snapshots (
    thread text COLLATE "C" NOT NULL,
    "offset" bigint NOT NULL,
    hash text NOT NULL,
    body text NOT NULL,
    checksum text NOT NULL,
    PRIMARY KEY (thread, "offset")
)"""

_TABLES = """SELECT relname, oid::integer FROM pg_class
WHERE relname IN ('eventpregel', 'events', 'snapshots') AND pg_table_is_visible(oid)"""


def prepare(
    execute: ExecuteSql, name: str, *, readonly: bool, on_creation: OnCreation = None
) -> int:
    """Find the log, creating what it lacks, and return an id that no other schema's log has."""
    tables = _inspect(execute, name)
    if readonly and not tables:
        raise LogError(f"There is no log in {name}: it has no eventpregel tables. Check the URL.")
    if not readonly and "snapshots" not in tables:
        execute("BEGIN")
        execute(f"SELECT pg_advisory_xact_lock({LOCK_CLASS}, 0)")
        tables = _inspect(execute, name)
        for statement in () if tables else _EVENTS:
            execute(statement)
        if on_creation and not tables:
            on_creation(execute)
        if "snapshots" not in tables:
            execute(_SNAPSHOTS)
        execute("COMMIT")
        tables = _inspect(execute, name)
    if not readonly and not execute(HAS_XACT):
        with suppress(LogError):
            _add_xact(execute)
    return tables["events"]


def _add_xact(execute: ExecuteSql) -> None:
    """Give a log of format 1 the column `xact` and its index, while other processes write.

    The log works without them. So if this role does not own the table, or a long transaction is in
    the way, a later opener does it. The caller closes the connection, which ends its lock.
    """
    if not execute(f"SELECT pg_try_advisory_lock({LOCK_CLASS}, 1)")[0][0] or execute(HAS_XACT):
        return
    execute("SET lock_timeout = '250ms'")  # Writers queue behind an ALTER that waits.
    # With the default set apart, no row is rewritten.
    execute(
        "ALTER TABLE events ADD IF NOT EXISTS xact xid8,"
        " ALTER xact SET DEFAULT pg_current_xact_id()"
    )
    execute("SET lock_timeout = '2s'")
    for (index,) in execute(_XACT_INDEX):  # An attempt that failed has left it invalid.
        execute(f"DROP INDEX CONCURRENTLY {index}")
    execute("CREATE INDEX CONCURRENTLY events_xact ON events (xact)")


def version(execute: ExecuteSql) -> int:
    return int(execute("SELECT coalesce(max(format_version), 0) FROM eventpregel")[0][0])


def _inspect(execute: ExecuteSql, name: str) -> dict[str, int]:
    tables = dict(execute(_TABLES))
    if tables and not tables.keys() >= {"eventpregel", "events"}:
        raise LogError(
            f"{name} has a table {min(tables)!r} that is not part of an eventpregel log. Use"
            " another database, or another schema: add ?options=-csearch_path%3DNAME to the URL."
        )
    if tables:
        check_version(name, version(execute))
    return tables

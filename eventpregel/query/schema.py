"""The tables and their columns. docs/queries.md says what each holds."""

import sqlite3
from typing import Any, Final

APPLICATION_ID: Final = int.from_bytes(b"EvPq")

VERSION: Final = 3
"""Raise this when the same events come to give other rows. Tables of any other are built anew."""

VALUE: Final = bytes
"""JSON text, but a number as a number. Only in a BLOB column does SQLite convert neither."""

_EVENT: Final = {"thread": str, "offset": int}
_IN_TASK: Final = {"at": str, "run": int, "ns": str, "task": str, "node": str}

# Long values come last, so that a scan of the other columns need not step over them.
TABLES: Final[dict[str, dict[str, type]]] = {
    "threads": {
        "thread": str,
        "status": str,
        "graph": str,
        "first_at": str,
        "last_at": str,
        "waiting_since": str,
        "parent": str,
        "parent_offset": int,
        "experiment": int,
        "offset": int,
        "hash": str,
        "next": str,
        "error": str,
        "metadata": str,
    },
    "runs": {
        **_EVENT,
        "at": str,
        "graph": str,
        "mode": str,
        "actor": str,
        "outcome": str,
        "duration_ms": float,
        "experiment": int,
        "error": str,
        "metadata": str,
        "input": VALUE,
    },
    "calls": {
        **_EVENT,
        **_IN_TASK,
        "name": str,
        "outcome": str,
        "duration_ms": float,
        "model": str,
        "input_tokens": int,
        "output_tokens": int,
        "cache_read_tokens": int,
        "cache_write_tokens": int,
        "tokens": int,
        "origin": str,
        "supplied": int,
        "supplied_by": str,
        "read_only": int,
        "starts": int,
        "call": str,
        "idempotency_key": str,
        "experiment": int,
        "error": str,
        "args": VALUE,
        "result": VALUE,
    },
    "questions": {
        **_EVENT,
        "run": int,
        "ns": str,
        "node": str,
        "id": str,
        "status": str,
        "asked_at": str,
        "answered_at": str,
        "answered_offset": int,
        "actor": str,
        "experiment": int,
        "value": VALUE,
        "answer": VALUE,
    },
    "waiting": {
        "thread": str,
        "position": int,
        "id": str,
        "ns": str,
        "node": str,
        "asked_at": str,
        "confirmation": int,
        "experiment": int,
        "summary": str,
        "response_schema": str,
        "value": VALUE,
    },
    "writes": {
        **_EVENT,
        "position": int,
        **_IN_TASK,
        "key": str,
        "rejected": int,
        "experiment": int,
        "value": VALUE,
    },
}

INSERTS: Final = {
    table: f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(columns))})"
    for table, columns in TABLES.items()
}

_BEHIND_THE_SCENES: Final = (
    "CREATE INDEX threads_status ON threads (status)",
    "CREATE INDEX archived_unread ON archived (thread) WHERE NOT is_read",
    "CREATE INDEX queues_first ON queues (first_at)",
    "CREATE INDEX texts_thread ON texts (thread)",
    # It holds no text, only which rows of `texts` have a word. See `words`.
    "CREATE VIRTUAL TABLE words USING fts5(text, content = '', columnsize = 0, tokenize = ascii)",
    "INSERT INTO progress VALUES (NULL, 0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


def create(connection: sqlite3.Connection) -> None:
    """Make everything, within the caller's transaction."""
    database = create_tables(connection)
    texts = {"id": int, **_EVENT, "kind": str, "node": str, "text": str}
    database.create_table("texts", texts, pk="id")
    queues = {**_EVENT, "hash": str, "first_at": str, "last_at": str, "unfinished": int}
    database.create_table("queues", queues | {"metadata": str}, pk="thread")
    database.create_table("archived", {"thread": str, "hash": str, "is_read": int}, pk="thread")
    database.create_table("progress", {"cursor": str, "must_wipe": int})
    for statement in _BEHIND_THE_SCENES:
        connection.execute(statement)


def create_tables(connection: sqlite3.Connection) -> Any:
    """Make the tables that users see."""
    import sqlite_utils

    database = sqlite_utils.Database(connection, execute_plugins=False)
    for name, columns in TABLES.items():
        is_part = name != "threads"
        key = ["thread", *(each for each in ("offset", "position") if is_part and each in columns)]
        links = [("thread", "threads", "thread")] if is_part else []
        database.create_table(name, columns, pk=key if is_part else "thread", foreign_keys=links)
    database.table("calls").create_index(["name"])
    return database

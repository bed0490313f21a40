"""The table `queues`, in which a server searches for threads: one row for each thread's queue."""

import json
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from eventpregel.core import events as ev
from eventpregel.core.errors import CorruptLogError
from eventpregel.core.queues import description_in
from eventpregel.core.values.plain import plain
from eventpregel.log import sql
from eventpregel.log.chain import EventRef
from eventpregel.log.database import QUEUES, Database
from eventpregel.log.repository import ThreadRepository
from eventpregel.query.rows import sql_time
from eventpregel.query.values import as_json

_KNOWN = "SELECT offset, hash, first_at, unfinished, metadata FROM queues WHERE thread = ?"


def unless_erased(connection: Connection, database: Database, name: str) -> Any:
    """What is known of a queue. The row of one that has left the log is dropped."""
    thread = name.removeprefix(QUEUES)
    known = connection.execute(_KNOWN, (thread,)).fetchone()
    if known is None or sql.has_event(database.query, EventRef(name, *known[:2])):
        return known
    connection.execute("DELETE FROM queues WHERE thread = ?", (thread,))
    connection.execute("UPDATE progress SET must_wipe = 1")
    return None


def read_queue(connection: Connection, repository: ThreadRepository, name: str) -> None:
    """Bring the row of the queue `name` up to date."""
    thread, query = name.removeprefix(QUEUES), repository.database.query
    known = unless_erased(connection, repository.database, name)
    offset, _, first_at, unfinished, text = known or (-1, "", None, 0, "{}")
    metadata, last = json.loads(text), None
    with suppress(CorruptLogError):  # `verify` reports it.
        for last, body, _ in repository.scan(name, offset + 1):
            if first_at is None:  # The thread may have run before it was first served.
                first_at = sql_time(min(last.at, (repository.row(thread, 0) or last).at))
            unfinished += isinstance(body, ev.RunAccepted) - isinstance(body, ev.RunSettled)
            metadata |= {key: plain(tree) for key, tree in description_in(body).items()}
    if last is not None and sql.has_event(query, last):
        row = last.offset, last.hash, first_at, sql_time(last.at), unfinished, as_json(metadata)
        connection.execute("REPLACE INTO queues VALUES (?, ?, ?, ?, ?, ?, ?)", (thread, *row))

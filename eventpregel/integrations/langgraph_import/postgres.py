"""The rows of a `PostgresSaver`'s tables, as they stood at one moment."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg

from eventpregel.core.errors import LogError
from eventpregel.integrations.langgraph_import.source import (
    SENDS,
    Blob,
    SavedCheckpoint,
    SavedWrite,
    Source,
)
from eventpregel.log.postgres.client import describe_url, parse_url

_ONE = "thread_id = %s AND checkpoint_ns = %s"


class SaverTables(Source):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._query = connection.execute
        self._query("SELECT checkpoint_id, version FROM checkpoints, checkpoint_blobs LIMIT 0")
        columns = self._query("SELECT * FROM checkpoint_writes LIMIT 0").description or ()
        self._path = "task_path" if any(each.name == "task_path" for each in columns) else "''"

    def threads(self) -> list[str]:
        return sorted(
            thread for (thread,) in self._query("SELECT DISTINCT thread_id FROM checkpoints")
        )

    def stored_items(self) -> int:
        [(may_read,)] = self._query("SELECT has_table_privilege(to_regclass('store'), 'SELECT')")
        [(count,)] = self._query("SELECT count(*) FROM store") if may_read else [(0,)]
        return int(count)

    def entries(self, thread: str) -> list[SavedCheckpoint]:
        rows = self._query(
            "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints"
            ' WHERE thread_id = %s ORDER BY checkpoint_id COLLATE "C"',
            (thread,),
        )
        return [SavedCheckpoint._make(row) for row in rows]

    def checkpoint(self, thread: str, entry: SavedCheckpoint, load: Callable[[Any], Any]) -> Any:
        """Scalars are in the checkpoint's own row. Other values have a row for each version."""
        [(checkpoint,)] = self._query(
            f"SELECT checkpoint FROM checkpoints WHERE {_ONE} AND checkpoint_id = %s",
            (thread, entry.ns, entry.id),
        )
        versions = checkpoint["channel_versions"]
        rows = self._query(
            f"SELECT channel, type, blob FROM checkpoint_blobs WHERE {_ONE} AND type <> 'empty'"
            " AND (channel, version) IN (SELECT * FROM unnest(%s::text[], %s::text[]))",
            (thread, entry.ns, list(versions), [str(each) for each in versions.values()]),
        )
        values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
        values |= {channel: load(Blob(kind, data)) for channel, kind, data in rows}
        if checkpoint["v"] < 4 and entry.parent:  # Its Sends are only among the parent's writes.
            saved = self.writes(thread, entry._replace(id=entry.parent))
            saved.sort(key=lambda write: (write.path, write.task, write.position))
            checkpoint["pending_sends"] = [load(w.blob) for w in saved if w.channel == SENDS]
        return checkpoint

    def writes(self, thread: str, entry: SavedCheckpoint) -> list[SavedWrite]:
        """The table keeps no order, but each row knows the transaction that last wrote it."""
        rows = self._query(
            f"SELECT task_id, {self._path}, idx, channel, type, blob FROM checkpoint_writes"
            f" WHERE {_ONE} AND checkpoint_id = %s ORDER BY age(xmin) DESC, task_id, idx",
            (thread, entry.ns, entry.id),
        )
        return [SavedWrite._make((*row[:4], Blob(*row[4:]))) for row in rows]


@contextmanager
def open_tables(url: str) -> Iterator[SaverTables]:
    """One read-only transaction, which sets and prepares nothing that a pooler would pass on."""
    options: dict[str, Any] = {"connect_timeout": 10, **parse_url(url), "client_encoding": "utf8"}
    name = describe_url(options)
    try:
        with closing(psycopg.connect(**options, prepare_threshold=None)) as connection:
            connection.read_only = True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            yield SaverTables(connection)
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
        raise LogError(
            f"{name} does not have the tables of LangGraph's PostgresSaver"
            f" ({error.diag.message_primary}). The old database comes first, and the log second."
            " For another schema, add ?options=-csearch_path%3DNAME to the URL."
        ) from None
    except psycopg.Error as error:
        raise LogError(
            f"Cannot read {name}: {str(error).strip().splitlines()[0]}. Check the URL and the"
            " role's rights, and import again: threads that have come over are kept."
        ) from None

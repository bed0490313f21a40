"""A store in a table beside a log's events."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Final

import orjson

from eventpregel.codec import ValueCodec
from eventpregel.log.database import WRITE, ExecuteSql
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.stores.base import BaseStore, Item, Namespace

_PAGE: Final = 200

_TABLE: Final = """CREATE TABLE IF NOT EXISTS store_items (
    namespace text COLLATE {bytewise} NOT NULL,
    key text NOT NULL,
    value text NOT NULL,
    created_at text NOT NULL,
    updated_at text NOT NULL,
    place bigint NOT NULL,
    PRIMARY KEY (namespace, key),
    UNIQUE (namespace, place)
)"""

_SELECT: Final = "SELECT namespace, key, value, created_at, updated_at, place FROM store_items"

_PUT: Final = """INSERT INTO store_items VALUES (
    ?, ?, ?, ?, ?, (SELECT coalesce(max(place), 0) + 1 FROM store_items WHERE namespace = ?)
) ON CONFLICT (namespace, key)
DO UPDATE SET value = excluded.value, updated_at = excluded.updated_at"""


class LogStore(BaseStore):
    """A durable store in the same database as `log`. Each write is committed before it returns."""

    def __init__(self, log: EventLog, **unsupported: Any) -> None:
        self._refuse(unsupported)
        if not isinstance(log, EventLog):
            raise TypeError(f"LogStore takes an EventLog, not {type(log).__name__}.")
        self._database = repository_of(log).database
        self._codec = ValueCodec()
        self._has_table = False  # The first write makes it, so that a read-only log can be read.

    def __repr__(self) -> str:
        return f"<LogStore {self._database.name}>"

    def _query(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self._has_table = self._has_table or self._database.has_table("store_items")
        return self._database.query(statement, parameters) if self._has_table else []

    def _create_table(self, execute: ExecuteSql) -> None:
        from eventpregel.log.sqlite.database import SqliteDatabase

        is_sqlite = isinstance(self._database, SqliteDatabase)
        execute(_TABLE.format(bytewise="BINARY" if is_sqlite else '"C"'))

    def _item(self, row: Sequence[Any]) -> Item:
        namespace, key, value, created, updated, _ = row
        return Item(
            namespace=tuple(namespace.split(".")),
            key=key,
            value=self._codec.decode(orjson.loads(value)),
            created_at=datetime.fromisoformat(created),
            updated_at=datetime.fromisoformat(updated),
        )

    def _read(self, namespace: Namespace, key: str) -> Item | None:
        rows = self._query(f"{_SELECT} WHERE namespace = ? AND key = ?", (".".join(namespace), key))
        return self._item(rows[0]) if rows else None

    def _write(self, namespace: Namespace, key: str, value: dict[str, Any] | None) -> None:
        sys.audit(WRITE, "writes to a LogStore that it was not handed")
        dotted, text = ".".join(namespace), orjson.dumps(self._codec.encode(value)).decode()
        with self._database.transaction() as execute:
            if not self._has_table:
                self._create_table(execute)
            if value is None:
                execute("DELETE FROM store_items WHERE namespace = ? AND key = ?", (dotted, key))
            else:
                now = datetime.now(UTC).isoformat()
                execute(_PUT, (dotted, key, text, now, now, dotted))
        self._has_table = True

    def _scan(self, prefix: Namespace) -> Iterator[Item]:
        dotted = ".".join(prefix)
        # "/" follows "." in every encoding, so the range holds all that starts with "prefix.".
        below = " AND namespace < ? AND (namespace = ? OR namespace > ?)" if prefix else ""
        bounds = (f"{dotted}/", dotted, f"{dotted}.") if prefix else ()
        statement = (
            f"{_SELECT} WHERE (namespace, place) > (?, ?){below}"
            f" ORDER BY namespace, place LIMIT {_PAGE}"
        )
        last = (dotted, 0)
        while True:
            rows = self._query(statement, (*last, *bounds))
            yield from map(self._item, rows)
            if len(rows) < _PAGE:
                return
            last = (rows[-1][0], rows[-1][-1])

    def _namespaces(self) -> Iterable[Namespace]:
        rows = self._query("SELECT DISTINCT namespace FROM store_items")
        return [tuple(dotted.split(".")) for (dotted,) in rows]

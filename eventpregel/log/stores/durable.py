"""A store in a table beside a log's events."""

import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import orjson

from eventpregel.codec import ValueCodec
from eventpregel.log.database import WRITE
from eventpregel.log.eventlog import EventLog, database_of
from eventpregel.log.store_table import StoredItem, StoreTable
from eventpregel.log.stores.base import BaseStore, Item, Namespace


class LogStore(BaseStore):
    """A durable store in the same database as `log`. Each write is committed before it returns."""

    def __init__(self, log: EventLog, **unsupported: Any) -> None:
        self._refuse(unsupported)
        if not isinstance(log, EventLog):
            raise TypeError(f"LogStore takes an EventLog, not {type(log).__name__}.")
        self._database = database_of(log)
        self._table = StoreTable(self._database)
        self._codec = ValueCodec()

    def __repr__(self) -> str:
        return f"<LogStore {self._database.name}>"

    def _item(self, stored: StoredItem) -> Item:
        return Item(
            namespace=stored.namespace,
            key=stored.key,
            value=self._codec.decode(orjson.loads(stored.value)),
            created_at=datetime.fromisoformat(stored.created_at),
            updated_at=datetime.fromisoformat(stored.updated_at),
        )

    def _read(self, namespace: Namespace, key: str) -> Item | None:
        stored = self._table.get(namespace, key)
        return self._item(stored) if stored else None

    def _write(self, namespace: Namespace, key: str, value: dict[str, Any] | None) -> None:
        sys.audit(WRITE, "writes to a LogStore that it was not handed")
        text = orjson.dumps(self._codec.encode(value)).decode()
        with self._database.transaction() as execute:
            if value is None:
                self._table.delete(execute, namespace, key)
            else:
                now = datetime.now(UTC).isoformat()
                self._table.put(execute, StoredItem(namespace, key, text, now, now))
        self._table.exists = True

    def _scan(self, prefix: Namespace) -> Iterator[Item]:
        return map(self._item, self._table.scan(prefix))

    def _namespaces(self) -> Iterable[Namespace]:
        return self._table.namespaces()

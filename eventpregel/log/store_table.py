"""The table behind `LogStore`, whose values are JSON here.

In an encrypted log, each label of a namespace and each key is encrypted on its own, and always to
the same text, so that the table's index still finds an item and all that lies below a namespace.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

from eventpregel.core.errors import CorruptLogError
from eventpregel.log.database import Database, ExecuteSql

T = TypeVar("T")

Namespace: TypeAlias = tuple[str, ...]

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


class StoredItem(NamedTuple):
    namespace: Namespace
    key: str
    value: str
    created_at: str
    updated_at: str


class StoreTable:
    """Reads and writes plain items, however they are stored."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.exists = False  # The first write makes it, so that a read-only log can be read.

    def get(self, namespace: Namespace, key: str) -> StoredItem | None:
        where = self._address(namespace, key)
        rows = self._query(f"{_SELECT} WHERE namespace = ? AND key = ?", where)
        return self._item(rows[0]) if rows else None

    def put(self, execute: ExecuteSql, item: StoredItem) -> None:
        dotted, key = self._address(item.namespace, item.key)
        value = item.value
        if keys := self._database.keys:
            value = keys.own().encrypt(value.encode(), _context(dotted, key)).decode()
        self._create(execute)
        execute(_PUT, (dotted, key, value, item.created_at, item.updated_at, dotted))

    def delete(self, execute: ExecuteSql, namespace: Namespace, key: str) -> None:
        self._create(execute)
        where = self._address(namespace, key)
        execute("DELETE FROM store_items WHERE namespace = ? AND key = ?", where)

    def scan(self, prefix: Namespace) -> Iterator[StoredItem]:
        """The items at or below `prefix`, by dotted namespace and then oldest first."""
        dotted = self._dotted(prefix)
        # "/" follows "." in every encoding, so the range holds all that starts with "prefix.".
        below = " AND namespace < ? AND (namespace = ? OR namespace > ?)" if prefix else ""
        bounds = (f"{dotted}/", dotted, f"{dotted}.") if prefix else ()
        if self._database.keys is None:
            yield from self._pages(dotted, below, bounds)
            return
        # Encrypted names sort in no useful order.
        distinct = f"SELECT DISTINCT namespace FROM store_items WHERE namespace >= ?{below}"
        found = [each for (each,) in self._query(distinct, (dotted, *bounds))]
        for each in sorted(found, key=lambda stored: ".".join(self._labels(stored))):
            yield from self._pages(each, " AND namespace = ?", (each,))

    def namespaces(self) -> list[Namespace]:
        rows = self._query("SELECT DISTINCT namespace FROM store_items")
        return [self._labels(dotted) for (dotted,) in rows]

    def last_change(self) -> list[Any]:
        """A value that differs after any write."""
        return self._query("SELECT count(*), max(updated_at) FROM store_items")

    def _pages(self, first: str, only: str, bounds: Sequence[str]) -> Iterator[StoredItem]:
        statement = (
            f"{_SELECT} WHERE (namespace, place) > (?, ?){only}"
            f" ORDER BY namespace, place LIMIT {_PAGE}"
        )
        last = (first, 0)
        while True:
            rows = self._query(statement, (*last, *bounds))
            yield from map(self._item, rows)
            if len(rows) < _PAGE:
                return
            last = (rows[-1][0], rows[-1][-1])

    def _query(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.exists = self.exists or self._database.has_table("store_items")
        return self._database.query(statement, parameters) if self.exists else []

    def _create(self, execute: ExecuteSql) -> None:
        if not self.exists:
            execute(_TABLE.format(bytewise='"C"' if self._database.is_remote else "BINARY"))

    def _item(self, row: Sequence[Any]) -> StoredItem:
        dotted, key, value, created, updated, _ = row
        if keys := self._database.keys:
            value = self._sound(keys.own().decrypt(value, _context(dotted, key))).decode()
            key = self._sound(keys.own().decrypt_name(key, f"key\n{dotted}"))
        return StoredItem(self._labels(dotted), key, value, created, updated)

    def _address(self, namespace: Namespace, key: str) -> tuple[str, str]:
        dotted, keys = self._dotted(namespace), self._database.keys
        return dotted, keys.own().encrypt_name(key, f"key\n{dotted}") if keys else key

    def _dotted(self, namespace: Namespace) -> str:
        if (keys := self._database.keys) is None:
            return ".".join(namespace)
        stored: list[str] = []
        for label in namespace:
            stored.append(keys.own().encrypt_name(label, "label\n" + ".".join(stored)))
        return ".".join(stored)

    def _labels(self, dotted: str) -> Namespace:
        stored = dotted.split(".")
        if (keys := self._database.keys) is None:
            return tuple(stored)
        return tuple(
            self._sound(keys.own().decrypt_name(label, "label\n" + ".".join(stored[:depth])))
            for depth, label in enumerate(stored)
        )

    def _sound(self, decrypted: T | None) -> T:
        if decrypted is None:
            raise CorruptLogError(
                f"An item in the store of {self._database.name} was changed or moved. Restore the"
                " table store_items from a backup."
            )
        return decrypted


def _context(dotted: str, key: str) -> bytes:
    return f"store\n{dotted}\n{key}".encode()

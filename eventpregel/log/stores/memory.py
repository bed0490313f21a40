"""A store that lasts as long as its process."""

import sys
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.log.database import WRITE
from eventpregel.log.stores.base import BaseStore, Item, Namespace

T = TypeVar("T")


class InMemoryStore(BaseStore):
    """Values are copied in and out, so changing one in place never changes the store."""

    def __init__(self, **unsupported: Any) -> None:
        self._refuse(unsupported)
        self._items: dict[Namespace, dict[str, Item]] = {}  # with trees for values
        self._codec = ValueCodec(mode="volatile")
        self._lock = threading.Lock()

    async def _call(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return method(*args, **kwargs)

    def _decoded(self, item: Item) -> Item:
        return attrs.evolve(item, value=self._codec.decode(item.value))

    def _read(self, namespace: Namespace, key: str) -> Item | None:
        item = self._items.get(namespace, {}).get(key)
        return item and self._decoded(item)

    def _write(self, namespace: Namespace, key: str, value: dict[str, Any] | None) -> None:
        sys.audit(WRITE, "writes to its store by another way than the one that it was handed", self)
        tree = self._codec.encode(value)
        with self._lock:
            items, now = self._items.setdefault(namespace, {}), datetime.now(UTC)
            if value is None:
                items.pop(key, None)
            else:
                created = items[key].created_at if key in items else now
                items[key] = Item(
                    namespace=namespace, key=key, value=tree, created_at=created, updated_at=now
                )
            if not items:
                del self._items[namespace]

    def _scan(self, prefix: Namespace) -> Iterable[Item]:
        with self._lock:
            below = sorted((n for n in self._items if n[: len(prefix)] == prefix), key=".".join)
            items = [item for namespace in below for item in self._items[namespace].values()]
        return map(self._decoded, items)

    def _namespaces(self) -> Iterable[Namespace]:
        with self._lock:
            return list(self._items)

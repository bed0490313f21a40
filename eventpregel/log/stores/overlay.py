"""An experiment's store: its own writes, laid over a real store that it only reads.

Every method comes down to an *operation*: a dict of its arguments, with the kind under `"op"`, as
the log has the parts of a `batch`. A read is written once, as a generator that yields the calls it
needs of the real store and is sent their results, so that blocking and async code share it.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

import attrs

from eventpregel.codec import ValueCodec
from eventpregel.log.stores.base import (
    BaseStore,
    Item,
    Namespace,
    _address,
    _as_dict,
    _begins,
    _page,
    matcher,
)

T = TypeVar("T")

Operation: TypeAlias = Mapping[str, Any]
Address: TypeAlias = tuple[Namespace, str]
Reading: TypeAlias = Generator[tuple[str, Sequence[Any], Mapping[str, Any]], Any, T]

_PAGE: Final = 1000
_KINDS: Final = {
    "get": "GetOp",
    "put": "PutOp",
    "delete": "PutOp",
    "search": "SearchOp",
    "list_namespaces": "ListNamespacesOp",
}


class _Write(NamedTuple):
    item: Item | None  # with a tree for its value; None for a deletion
    is_new: bool  # it follows a deletion, so the real item's age and place are not its own


def _methods(name: str, *positional: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A method and its async form."""

    def start(store: "OverlayStore", args: Sequence[Any], kwargs: Operation) -> Reading[Any]:
        named = {**dict(zip(positional, args, strict=False)), **kwargs}
        results = yield from store._perform(_operations(name, named))
        return results if name == "batch" else results[0]

    def called(self: "OverlayStore", /, *args: Any, **kwargs: Any) -> Any:
        reading, result = start(self, args, kwargs), None
        while True:
            try:
                method, given, named = reading.send(result)
            except StopIteration as end:
                return end.value
            result = getattr(self._real, method)(*given, **named)

    async def awaited(self: "OverlayStore", /, *args: Any, **kwargs: Any) -> Any:
        reading, result = start(self, args, kwargs), None
        while True:
            try:
                method, given, named = reading.send(result)
            except StopIteration as end:
                return end.value
            result = await getattr(self._real, f"a{method}")(*given, **named)

    return called, awaited


class OverlayStore:
    """Takes every write, and answers a read from those writes first and then from `real`."""

    def __init__(self, real: Any) -> None:
        self._real = real
        # Our stores list items by age, which a write must then keep. LangGraph's promise no order.
        self._is_ordered = BaseStore in type(real).__mro__
        self._writes: dict[Address, _Write] = {}
        self._lock = threading.Lock()
        self._codec = ValueCodec(mode="volatile")

    get, aget = _methods("get", "namespace", "key")
    put, aput = _methods("put", "namespace", "key", "value", "index")
    delete, adelete = _methods("delete", "namespace", "key")
    search, asearch = _methods("search", "namespace")
    list_namespaces, alist_namespaces = _methods("list_namespaces")
    batch, abatch = _methods("batch", "ops")

    def over(self, real: Any) -> "OverlayStore":
        """The same writes, past and future, over another real store."""
        view = OverlayStore(real)
        view._writes, view._lock = self._writes, self._lock
        return view

    def apply(self, name: str, args: Mapping[str, Any]) -> None:
        """Make the writes of a logged call, such as `store.put`, again."""
        for operation in _operations(name.removeprefix("store."), args):
            if operation["op"] == "PutOp":
                self._put(operation)

    def touches(self, name: str, args: Mapping[str, Any]) -> bool:
        """Whether what has been written could change the result of a logged call."""
        return any(map(self._seen_by, _operations(name.removeprefix("store."), args)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, by which a tool checks the store that it is given."""
        return self._real.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"In an experiment, a store has no {name!r}, which could change the real store."
            " Use get, put, delete, search, list_namespaces or batch."
        )

    def __repr__(self) -> str:
        return f"<overlay on {self._real!r}>"

    def _perform(self, operations: Sequence[Operation]) -> Reading[list[Any]]:
        """As in LangGraph's stores, the reads of a batch do not see its writes."""
        reads = {"GetOp": self._get, "SearchOp": self._search, "ListNamespacesOp": self._list}
        results = []
        for each in operations:
            results.append(None if each["op"] == "PutOp" else (yield from reads[each["op"]](each)))
        for each in operations:
            if each["op"] == "PutOp":
                self._put(each)
        return results

    def _put(self, operation: Operation) -> None:
        namespace, key = address = _address(operation["namespace"], operation["key"])
        value, now = _as_dict(operation.get("value")), datetime.now(UTC)
        tree = self._codec.encode(value)
        item = Item(namespace=namespace, key=key, value=tree or {}, created_at=now, updated_at=now)
        with self._lock:
            earlier, is_new = self._writes.get(address, (None, False))
            if value is None:
                self._writes[address] = _Write(None, True)
            elif earlier is None:
                self._writes.pop(address, None)  # so that the writes stay in order of creation
                self._writes[address] = _Write(item, is_new)
            else:
                item = attrs.evolve(item, created_at=earlier.created_at)
                self._writes[address] = _Write(item, is_new)

    def _seen_by(self, operation: Operation) -> dict[Address, _Write]:
        """The writes to what an operation reads."""
        with self._lock:
            if operation["op"] == "GetOp":
                address = tuple(operation["namespace"]), str(operation["key"])
                return {address: self._writes[address]} if address in self._writes else {}
            writes = {} if operation["op"] == "PutOp" else dict(self._writes)
        return {at: write for at, write in writes.items() if _covers(operation, at[0])}

    def _read_only(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Even a read changes a store whose items expire, unless it is told not to."""
        expires = getattr(self._real, "supports_ttl", False)
        return {**options, "refresh_ttl": False} if expires else dict(options)

    def _get(self, operation: Operation) -> Reading[Any]:
        address = operation["namespace"], operation["key"]
        write = next(iter(self._seen_by(operation).values()), None)
        if write is None:
            return (yield "get", address, self._read_only({}))
        if (item := write.item) is None:
            return None
        real = (yield "get", address, {}) if self._is_ordered and not write.is_new else None
        created = (real or item).created_at
        return attrs.evolve(item, value=self._codec.decode(item.value), created_at=created)

    def _search(self, operation: Operation) -> Reading[list[Any]]:
        prefix, writes = _prefix(operation), self._seen_by(operation)
        limit, offset = operation.get("limit", 10), operation.get("offset", 0)
        options = {name: operation[name] for name in ("filter", "query") if operation.get(name)}
        options = self._read_only(options)
        if not writes:
            return list((yield "search", [prefix], options | {"limit": limit, "offset": offset}))
        # Each write hides at most one real item, so this many are enough to fill the page.
        real = yield "search", [prefix], options | {"limit": offset + limit + len(writes)}
        matches, written = matcher(options.get("filter", {})), {}
        for namespace, key in writes:
            item = yield from self._get({"op": "GetOp", "namespace": namespace, "key": key})
            if item is not None and matches(item.value):
                written[namespace, key] = item
        found = []
        for item in real:
            address = tuple(item.namespace), item.key
            if address not in writes:
                found.append(item)
            elif address in written and not writes[address].is_new:
                found.append(written.pop(address))
        if "query" in options:  # Nothing here can rank them, and last they would never be found.
            return _page([*written.values(), *found], limit, offset)
        found += written.values()
        if self._is_ordered:
            found.sort(key=lambda item: (".".join(item.namespace), item.created_at))
        return _page(found, limit, offset)

    def _list(self, operation: Operation) -> Reading[list[Namespace]]:
        writes, options = self._seen_by(operation), dict(_conditions(operation))
        found: set[Namespace] = set()
        for offset in count(0, _PAGE):
            page = yield "list_namespaces", (), options | {"limit": _PAGE, "offset": offset}
            found.update(each for each in map(tuple, page) if _covers(operation, each))
            if len(page) < _PAGE:
                break
        filled = {namespace for (namespace, _), write in writes.items() if write.item}
        for namespace in found & ({namespace for namespace, _ in writes} - filled):
            if not (yield from self._has_others(namespace, writes)):
                found.remove(namespace)
        cut = {namespace[: operation.get("max_depth")] for namespace in found | filled}
        return _page(sorted(cut), operation.get("limit", 100), operation.get("offset", 0))

    def _has_others(self, namespace: Namespace, deleted: Mapping[Address, _Write]) -> Reading[bool]:
        """Whether the real store has an item in this very namespace that was not deleted."""
        offset = 0
        while True:
            page = yield "search", [namespace], self._read_only({"limit": _PAGE, "offset": offset})
            keys = (item.key for item in page if tuple(item.namespace) == namespace)
            if any((namespace, key) not in deleted for key in keys):
                return True
            if len(page) < _PAGE:
                return False
            offset += _PAGE


def _operations(method: str, named: Mapping[str, Any]) -> list[Operation]:
    if method == "batch":
        return [_plain(each) for each in named["ops"]]
    if method == "put" and "value" not in named:
        raise TypeError("put() needs a value. To remove an item, call delete().")
    return [{**named, "op": _KINDS[method]}]


def _plain(given: Any) -> Operation:
    """One of LangGraph's named tuples, as the log has it."""
    return given if isinstance(given, Mapping) else {"op": type(given).__name__, **given._asdict()}


def _prefix(search: Operation) -> Namespace:
    return tuple(search.get("namespace", search.get("namespace_prefix")))


def _conditions(listing: Operation) -> Iterable[tuple[str, Namespace]]:
    """The patterns that a listed namespace must have, each as a `"prefix"` or a `"suffix"`."""
    yield from ((end, tuple(listing[end])) for end in ("prefix", "suffix") if listing.get(end))
    for condition in map(_plain, listing.get("match_conditions") or ()):
        yield condition["match_type"], tuple(condition["path"])


def _covers(operation: Operation, namespace: Namespace) -> bool:
    """Whether a search or a listing looks at this namespace."""
    if operation["op"] == "SearchOp":
        prefix = _prefix(operation)
        return namespace[: len(prefix)] == prefix
    return all(
        _begins(namespace, path) if end == "prefix" else _begins(namespace[::-1], path[::-1])
        for end, path in _conditions(operation)
    )

"""What every store does, in terms of four operations that each kind provides."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Final, TypeAlias, TypeVar

import attrs

from eventpregel.core.errors import EventPregelError, did_you_mean

T = TypeVar("T")

Namespace: TypeAlias = tuple[str, ...]

_UNSTORABLE: Final = re.compile("[\0\ud800-\udfff]")


_OPERATORS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


class InvalidNamespaceError(EventPregelError, ValueError):
    """A namespace is not a tuple of labels, or a label is empty or holds a dot."""


@attrs.frozen(kw_only=True)
class Item:
    """A stored value. `score` is set only by a search of a store that ranks by meaning."""

    namespace: Namespace
    key: str
    value: dict[str, Any]
    created_at: datetime
    updated_at: datetime
    score: float | None = None

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def dict(self) -> dict[str, Any]:
        """The item with its namespace as a list and its times as text."""
        times = {name: getattr(self, name).isoformat() for name in ("created_at", "updated_at")}
        return attrs.asdict(self, recurse=False) | {"namespace": list(self.namespace), **times}


class BaseStore(ABC):
    """Dicts under keys, in namespaces such as `("users", "ada")`, which nest like folders."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """LangGraph's stores count too, since graphs take them as they are."""
        methods = ("get", "put", "delete", "search", "list_namespaces")
        is_store = cls is BaseStore and all(hasattr(other, name) for name in methods)
        return is_store or NotImplemented

    @abstractmethod
    def _read(self, namespace: Namespace, key: str) -> Item | None: ...

    @abstractmethod
    def _write(self, namespace: Namespace, key: str, value: dict[str, Any] | None) -> None:
        """Set the value, or with None remove it."""

    @abstractmethod
    def _scan(self, prefix: Namespace) -> Iterable[Item]:
        """The items at or below `prefix`, by dotted namespace and then oldest first."""

    @abstractmethod
    def _namespaces(self) -> Iterable[Namespace]:
        """Those that hold an item."""

    async def _call(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        import asyncio

        return await asyncio.to_thread(method, *args, **kwargs)

    def get(self, namespace: Sequence[str], key: str, **unsupported: Any) -> Item | None:
        """The item, or None."""
        self._refuse(unsupported)
        return self._read(*_address(namespace, key))

    def put(
        self,
        namespace: Sequence[str],
        key: str,
        value: Mapping[str, Any] | None,
        **unsupported: Any,
    ) -> None:
        """Store a copy of `value` in place of any other under this key. None deletes."""
        self._refuse(unsupported)
        self._write(*_address(namespace, key), _as_dict(value))

    def delete(self, namespace: Sequence[str], key: str) -> None:
        """Remove the item, if there is one."""
        self._write(*_address(namespace, key), None)

    def search(
        self,
        namespace_prefix: Sequence[str],
        /,
        *,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        **unsupported: Any,
    ) -> list[Item]:
        """The items at or below a namespace whose values match, by namespace and oldest first."""
        self._refuse(unsupported)
        if not isinstance(filter, Mapping | None):
            raise TypeError(f"A filter is a dict, such as {{'stars': 5}}, not {filter!r:.80}.")
        matches = matcher(filter or {})
        items = self._scan(_labels(namespace_prefix))
        return _page((item for item in items if matches(item.value)), limit, offset)

    def list_namespaces(
        self,
        *,
        prefix: Sequence[str] | None = None,
        suffix: Sequence[str] | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """The namespaces in use, sorted and cut to `max_depth`. `"*"` matches any one label."""
        if max_depth is not None and not (isinstance(max_depth, int) and max_depth >= 0):
            raise ValueError(f"max_depth is None or a whole number from 0 up, not {max_depth!r}.")
        start, end = _labels(prefix or ()), _labels(suffix or ())
        found = {
            namespace[:max_depth]
            for namespace in self._namespaces()
            if _begins(namespace, start) and _begins(namespace[::-1], end[::-1])
        }
        return _page(sorted(found), limit, offset)

    async def aget(self, namespace: Sequence[str], key: str, **options: Any) -> Item | None:
        """`get` for async code: the item, or None."""
        return await self._call(self.get, namespace, key, **options)

    async def aput(
        self, namespace: Sequence[str], key: str, value: Mapping[str, Any] | None, **options: Any
    ) -> None:
        """`put` for async code: store a copy of `value` under this key. None deletes."""
        await self._call(self.put, namespace, key, value, **options)

    async def adelete(self, namespace: Sequence[str], key: str) -> None:
        """`delete` for async code: remove the item, if there is one."""
        await self._call(self.delete, namespace, key)

    async def asearch(self, namespace_prefix: Sequence[str], /, **options: Any) -> list[Item]:
        """`search` for async code: the matching items at or below a namespace."""
        return await self._call(self.search, namespace_prefix, **options)

    async def alist_namespaces(self, **options: Any) -> list[Namespace]:
        """`list_namespaces` for async code: the namespaces in use, sorted."""
        return await self._call(self.list_namespaces, **options)

    def _refuse(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            problem = f"{type(self).__name__} does not support the argument {name!r}."
            if name not in ("index", "query", "ttl", "refresh_ttl"):
                raise TypeError(f"{problem} Leave it out.")
            if value is not None and value is not False:
                raise TypeError(
                    f"{problem} For search by meaning or expiry, compile the graph with one of"
                    " LangGraph's stores, which work as they are."
                )


def _labels(given: Sequence[str]) -> Namespace:
    if not isinstance(given, tuple | list):
        raise InvalidNamespaceError(f"A namespace is a tuple, such as ('users',), not {given!r}.")
    for label in given:
        if not isinstance(label, str) or not label or "." in label or _UNSTORABLE.search(label):
            raise InvalidNamespaceError(
                f"The namespace {given!r} has the label {label!r}."
                " A label is text, not empty, with no dot, NUL or lone surrogate."
            )
    return tuple(map(str.__str__, given))


def _address(namespace: Sequence[str], key: str) -> tuple[Namespace, str]:
    if not (labels := _labels(namespace)):
        raise InvalidNamespaceError("An item's namespace needs a label, such as ('users',).")
    if key is None:
        raise TypeError("An item's key is None. Give it text.")
    if _UNSTORABLE.search(str(key)):
        raise ValueError(f"The key {key!r} holds a NUL or a lone surrogate. Use plain text.")
    return labels, str(key)


def _as_dict(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"A store holds dicts, not {value!r:.80}. Wrap it: {{'value': ...}}.")
    return None if value is None else dict(value)


def _begins(namespace: Namespace, pattern: Namespace) -> bool:
    pairs = zip(pattern, namespace, strict=False)
    return len(namespace) >= len(pattern) and all(want in ("*", got) for want, got in pairs)


def _page(found: Iterable[T], limit: int, offset: int) -> list[T]:
    if not all(isinstance(number, int) and number >= 0 for number in (limit, offset)):
        raise ValueError(f"limit and offset are whole numbers from 0 up: {limit!r}, {offset!r}.")
    return list(islice(found, offset, offset + limit))


def matcher(wanted: Any) -> Callable[[Any], bool]:
    """A search's `filter` as a test. It is built first, so a bad one fails on an empty store."""
    if not isinstance(wanted, Mapping):
        return _comparison("$eq", wanted)
    tests = [
        _comparison(key, inner) if str(key).startswith("$") else _field(key, matcher(inner))
        for key, inner in wanted.items()
    ]
    return lambda value: all(test(value) for test in tests)


def _field(key: Any, test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Mapping) and test(value.get(key))


def _comparison(name: str, operand: Any) -> Callable[[Any], bool]:
    if name not in _OPERATORS:
        raise ValueError(f"A filter has no operator {name!r}. {did_you_mean(name, _OPERATORS)}")

    def test(value: Any) -> bool:
        try:
            return bool(_OPERATORS[name](value, operand))
        except TypeError:  # such as a missing field against a number
            return False

    return test

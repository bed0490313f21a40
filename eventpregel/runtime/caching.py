"""Node and task results kept across runs. A look-up is an effect, so replay needs no cache."""

import threading
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from cachetools import TLRUCache

from eventpregel.core.digest import digest
from eventpregel.log.codec import ValueCodec
from eventpregel.runtime.calls import Live, Served
from eventpregel.runtime.effects import Effect
from eventpregel.runtime.flow import Flow
from eventpregel.runtime.origins import Identity
from eventpregel.runtime.outputs import encode
from eventpregel.runtime.policies import CachePolicy
from eventpregel.runtime.scope import Scope

if TYPE_CHECKING:
    from eventpregel.runtime.attempt import Attempt

LOOK_UP = Effect("cache.get")


class InMemoryCache:
    """Holds the results of nodes and tasks that have a `CachePolicy`, up to `maxsize` of them."""

    def __init__(self, maxsize: int = 10_000) -> None:
        self._entries: TLRUCache[tuple[str, str, str], Any] = TLRUCache(
            maxsize, lambda _key, entry, now: now + entry[1], time.monotonic
        )
        self._lock = threading.Lock()
        self._codec = ValueCodec(mode="volatile")

    def _get(self, key: tuple[str, str, str]) -> list[Any]:
        with self._lock:
            entry = self._entries.get(key)
        return [] if entry is None else [self._codec.decode(entry[0])]

    def _set(self, key: tuple[str, str, str], value: Any, ttl: float | None, holds: Any) -> None:
        life = float("inf") if ttl is None else ttl
        with self._lock:
            self._entries[key] = (self._codec.encode(value), life, holds)

    def clear(self, names: Collection[str] | None = None) -> None:
        """Drop every entry, or those of the named nodes and tasks."""
        with self._lock:
            for key in [key for key in self._entries if names is None or key[0] in names]:
                self._entries.pop(key, None)


def cached(
    scope: Scope, name: str, who: Identity, key: Any, policy: CachePolicy, compute: Flow[Any]
) -> Flow[tuple[Any, bool]]:
    """The result and whether it came from the cache. `who` tells apart equal names."""
    run = scope.attempt.run
    cache: InMemoryCache = run.cache
    tree = encode(scope.journal.codec, key, "the cache key", scope.attempt.node.name)
    entry = (name, who.text, digest(tree))
    call = LOOK_UP.call(scope, (), {"name": name, "key": entry[2]})
    opened = yield from scope.journal.open(call)
    is_first_attempt = isinstance(opened, Live)
    if isinstance(opened, Live):
        hit = encode(scope.journal.codec, cache._get(entry), "the cached result", name)
        yield from scope.journal.close(opened, "returned", hit)
        opened = Served("returned", hit)
    found = scope.journal.codec.decode(opened.value)
    if found:
        return found[0], True
    result = yield from compute
    # An answer is for its own thread only, and so is a result that may rest on one.
    if is_first_attempt or not (scope.journal.is_replay or scope.journal.may_have_asked()):
        cache._set(entry, result, policy.ttl, who.holds)
    return result, False


def through_cache(attempt: "Attempt", policy: CachePolicy, compute: Flow[Any]) -> Flow[Any]:
    node, given = attempt.node, attempt.input()
    key = given if policy.key_func is None else policy.key_func(given)
    result, attempt.was_cached = yield from cached(
        attempt.scope, node.name, node.identity, key, policy, compute
    )
    return result

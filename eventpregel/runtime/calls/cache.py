"""Node and task results kept across runs. A look-up is an effect, so replay needs no cache."""

import threading
import time
from collections.abc import Collection
from typing import Any

from cachetools import TLRUCache

from eventpregel.codec import ValueCodec
from eventpregel.core.values.digest import digest
from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.origins import Identity
from eventpregel.runtime.policies import CachePolicy
from eventpregel.runtime.recording.protocol import CallOutcome, StartedCall
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.writes import encode

LOOK_UP = Effect("cache.get", kind="read_only")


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


def uses_cache(scope: Scope) -> bool:
    """A replay looks up whatever its recording did, with or without a cache of its own."""
    if scope.recorder.is_replay:
        return any(record.name == LOOK_UP.name for record in scope.recorder.task.effects.values())
    return scope.attempt.run.cache is not None


def cached(
    scope: Scope, name: str, who: Identity, key: Any, policy: CachePolicy, compute: Flow[Any]
) -> Flow[tuple[Any, bool]]:
    """The result and whether it came from the cache. `who` tells apart equal names."""
    run = scope.attempt.run
    cache: InMemoryCache = run.cache
    tree = encode(scope.codec, key, "the cache key", scope.attempt.node.name)
    entry = (name, who.text, digest(tree))
    call = LOOK_UP.call(scope, (), {"name": name, "key": entry[2]})
    opened = yield from scope.recorder.begin(call, scope.position())
    if isinstance(opened, StartedCall):
        hit = encode(scope.codec, cache._get(entry), "the cached result", name)
        yield from scope.recorder.end(opened, CallOutcome("returned", hit))
    else:
        hit = opened.value
    if found := scope.codec.decode(hit):
        return found[0], True
    result = yield from compute
    if scope.recorder.may_cache(is_first_attempt=isinstance(opened, StartedCall)):
        cache._set(entry, result, policy.ttl, who.holds)
    return result, False


def through_cache(attempt: Attempt, policy: CachePolicy, compute: Flow[Any]) -> Flow[Any]:
    node, given = attempt.node, attempt.input()
    key = given if policy.key_func is None else policy.key_func(given)
    result, attempt.was_cached = yield from cached(
        Scope.of(attempt), node.name, node.identity, key, policy, compute
    )
    return result

"""Node and task results kept across runs. A look-up is an effect, so replay needs no cache."""

import threading
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from cachetools import TLRUCache

from eventpregel.codec import ValueCodec
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.origins import Identity
from eventpregel.runtime.policies import CachePolicy
from eventpregel.runtime.recording.protocol import CallOutcome, StartedCall
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.scope import Scope
from eventpregel.runtime.state.writes import encode

LOOK_UP = Effect("cache.get", kind="read_only")


class _Entry(NamedTuple):
    tree: Tree
    digest: str  # of the result as it was kept. Empty if nothing in it can change.
    life: float
    holds: Any  # keeps alive the objects whose ids are in the key


class InMemoryCache:
    """Holds the results of nodes and tasks that have a `CachePolicy`, up to `maxsize` of them."""

    def __init__(self, maxsize: int = 10_000) -> None:
        self._entries: TLRUCache[tuple[str, str, str], _Entry] = TLRUCache(
            maxsize, lambda _key, entry, now: now + entry.life, time.monotonic
        )
        self._lock = threading.Lock()
        self._codec = ValueCodec(mode="volatile")

    def _get(self, key: tuple[str, str, str]) -> list[Any]:
        from eventpregel.runtime.calls.contents import content_digest

        with self._lock:
            entry = self._entries.get(key)
        # A result that cannot be copied is shared, and whoever got it may have changed it since.
        if entry is None or (entry.digest and entry.digest != content_digest(entry.tree)):
            return []
        return [self._codec.decode(entry.tree)]

    def _set(self, key: tuple[str, str, str], value: Any, ttl: float | None, holds: Any) -> None:
        from eventpregel.runtime.calls.contents import content_digest, shares_objects

        life = float("inf") if ttl is None else ttl
        tree = self._codec.encode(value)
        seen = content_digest(tree) if shares_objects(tree) else ""
        if seen is not None:
            with self._lock:
                self._entries[key] = _Entry(tree, seen, life, holds)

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
    from eventpregel.runtime.calls.contents import content_digest  # It loads `pickle`.

    run = scope.attempt.run
    cache: InMemoryCache = run.cache
    tree = encode(scope.codec, key, "the cache key", scope.attempt.node.name)
    if (content := content_digest(tree)) is None:
        return (yield from compute), False
    entry = (name, who.text, content)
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

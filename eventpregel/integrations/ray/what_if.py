"""A what-if's parcels as Ray tasks. Each runs whole threads, so nothing goes through the broker."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pickle import loads
from threading import Semaphore
from typing import Any

import attrs
import ray

from eventpregel.integrations.ray.serialization import pickled
from eventpregel.recordings.suite import compiled
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.whatif.parcels import Case
from eventpregel.whatif.pools import Pool
from eventpregel.whatif.rerun import Settings
from eventpregel.whatif.worker import Done, Worker


@contextmanager
def pool(settings: Settings, max_live_calls: int, num_cpus: float) -> Iterator[Pool]:
    if not ray.is_initialized():  # Else Ray would quietly start a cluster on this machine.
        raise RuntimeError("A what-if on Ray needs a cluster. Call ray.init() first.")
    packed = ray.put(_pack(settings))
    actor: Any = ray.remote(num_cpus=0)(Semaphore).remote(max_live_calls)
    # A task that is tried again would pay for its live calls again.
    task: Any = ray.remote(num_cpus=num_cpus, max_retries=0)(_work)
    workers = max(int(ray.cluster_resources().get("CPU", 1) / (num_cpus or 1)), 1)
    try:
        yield Pool(workers, lambda parcel: task.remote(packed, actor, parcel).future())
    finally:
        ray.kill(actor)  # Whatever is still running can make no more calls.


def _pack(settings: Settings) -> bytes:
    graph, has_cache = copy.copy(settings.graph), settings.graph.cache is not None
    graph.checkpointer = graph.cache = None
    try:
        fields = attrs.asdict(settings, recurse=False) | {"graph": settings.make_graph or graph}
        return pickled((fields, has_cache))
    except Exception as error:
        raise TypeError(
            f"The graph or an argument cannot be shipped to Ray ({error}). In place of the graph,"
            " pass a function that builds it, which each worker then calls."
        ) from error


@lru_cache(maxsize=1)
def _worker(packed: bytes, actor: Any) -> Worker:
    fields, has_cache = loads(packed)
    if fields["make_graph"] is not None:
        fields["graph"] = compiled(fields["make_graph"]())
    elif has_cache:
        fields["graph"].cache = InMemoryCache()
    return Worker(Settings(**fields), lambda: bool(ray.get(actor.acquire.remote(False))))


def _work(packed: bytes, actor: Any, parcel: Sequence[Case]) -> list[Done]:
    return list(_worker(packed, actor).work(parcel))

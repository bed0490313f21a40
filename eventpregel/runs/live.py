"""What this process knows of a run beyond the log, and how its followers are woken."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from eventpregel.runtime.drivers.flows import Offload

T = TypeVar("T")

_CALLS_AT_ONCE: Final = 12
"""Hundreds of readers would crowd the runs' own commits out of the log's few connections."""

KEPT: Final = 10_000
"""A run keeps this many chunks that are not logged. A slower reader misses the older ones."""


async def lengthy(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Make a call on another thread, which may take too long to hold a turn of `blocking`."""
    result: T = await Offload(partial(function, *args, **kwargs)).wait()
    return result


class Unlogged(NamedTuple):
    offset: int  # of the event that it came after
    mode: str
    ns: tuple[str, ...]
    data: Any


class LiveRun:
    """The newest chunks of one run that no event holds, numbered from 0. Readers share them."""

    def __init__(self) -> None:
        self.epoch = os.urandom(4).hex()  # Tells these numbers from another process's.
        self.offset: int | None = None
        """While the run is under way here: the event up to which `chunks` is complete."""
        self.chunks: deque[Unlogged] = deque(maxlen=KEPT)
        self.count = 0
        self.messages: dict[str, int] = {}
        """The number of the first chunk of each message, by its id."""

    @property
    def oldest(self) -> int:
        return self.count - len(self.chunks)

    def add(self, chunk: Unlogged, message: str | None) -> None:
        if message is not None:
            self.messages.setdefault(message, self.count)
        self.chunks.append(chunk)
        self.count += 1


class Topic:
    """Wakes whoever waits on one thread. To miss nothing, take `event` before reading the log."""

    def __init__(self) -> None:
        self.event = asyncio.Event()
        self.logged = 0  # How many notifications were for logged events.

    def notify(self, *, logged: bool) -> None:
        self.logged += logged
        self.event.set()
        self.event = asyncio.Event()


class Broker:
    """Publishes from workers to followers, on one event loop. An entry lasts while one holds it."""

    def __init__(self) -> None:
        self._runs: WeakValueDictionary[str, LiveRun] = WeakValueDictionary()
        self._topics: WeakValueDictionary[str, Topic] = WeakValueDictionary()
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self.is_closed = False

    async def blocking(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a brief call to the log, on another thread, when its turn comes."""
        async with self._turns:
            return await lengthy(function, *args, **kwargs)

    def run(self, run_id: str) -> LiveRun:
        return self._runs.get(run_id) or self._runs.setdefault(run_id, LiveRun())

    def topic(self, thread: str) -> Topic:
        return self._topics.get(thread) or self._topics.setdefault(thread, Topic())

    def notify(self, thread: str, *, logged: bool = True) -> None:
        if (topic := self._topics.get(thread)) is not None:
            topic.notify(logged=logged)

    def notify_all(self) -> None:
        for thread in list(self._topics):
            self.notify(thread)

    def close(self) -> None:
        self.is_closed = True
        self.notify_all()

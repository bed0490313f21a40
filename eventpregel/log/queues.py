"""Reading and appending to the threads' queues, which `core/queues.py` explains."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Final

import attrs
from cachetools import LRUCache

from eventpregel.core.errors import ThreadBusyError
from eventpregel.core.events import RunAccepted, RunSettled
from eventpregel.core.queues import Queue
from eventpregel.log.database import QUEUES
from eventpregel.log.event import resolve
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.sql import busy, pauses
from eventpregel.log.writer import LogWriter

_PATIENCE: Final = 30.0

# "0" follows "/", so the range holds every queue.
_UNSETTLED: Final = f"""SELECT thread FROM events WHERE thread >= ? AND thread < ? GROUP BY thread
HAVING sum(CASE kind WHEN '{RunAccepted.kind}' THEN 1 WHEN '{RunSettled.kind}' THEN -1 END) > 0"""


class Queues:
    """The queues of one log. Threads may share it."""

    def __init__(self, repository: ThreadRepository) -> None:
        self.repository = repository
        self._cache: LRUCache[str, Queue] = LRUCache(4096)
        self._lock = threading.Lock()

    def read(self, thread: str) -> Queue:
        """The thread's queue as it is now, not to be changed. Empty if there is none."""
        repository, name = self.repository, QUEUES + thread
        head = repository.head(name)
        with self._lock:
            queue = self._cache.pop(thread, None) if head is None else self._cache.get(thread)
        if head is None:
            return Queue()
        if queue is not None and queue.hash == head.hash:
            return queue
        known = queue and repository.row(name, queue.offset)
        queue = queue.copy() if queue and known and known.hash == queue.hash else Queue()
        for row, body, after in repository.scan(name, queue.offset + 1, head.offset):
            if isinstance(body, RunAccepted):
                body = attrs.evolve(body, input=resolve(body, after)["input"])
            queue.fold(body, row.at)
            queue.offset, queue.hash = row.offset, row.hash
        with self._lock:
            self._cache[thread] = queue
        return queue

    def exists(self, thread: str) -> bool:
        """Whether the thread has an event, of its own or in its queue."""
        return any(map(self.repository.head, (QUEUES + thread, thread)))

    @contextmanager
    def changing(self, thread: str) -> Iterator[tuple[Queue, LogWriter]]:
        """The queue, which nobody else can change meanwhile. All appends commit, or none."""
        with closing(self._writer(thread)) as writer:
            yield self.read(thread), writer
            writer.commit()

    def _writer(self, thread: str) -> LogWriter:
        for _ in pauses(_PATIENCE, 0.02):
            with suppress(ThreadBusyError):
                return LogWriter(self.repository, QUEUES + thread)
        raise busy(self.repository.database.name, _PATIENCE)

    def unsettled(self) -> list[str]:
        """The threads that have a run to finish. It reads no payload, and no thread proper."""
        rows = self.repository.database.query(_UNSETTLED, (QUEUES, QUEUES[:-1] + "0"))
        return [name.removeprefix(QUEUES) for (name,) in rows]

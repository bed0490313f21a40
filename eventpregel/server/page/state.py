"""What an app keeps for its page. All of it can be made again from the log."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Final, TypeVar

from cachetools import TTLCache
from starlette.exceptions import HTTPException

from eventpregel.core.queues import Queue
from eventpregel.log.database import Database
from eventpregel.query.reading import Reader, reading
from eventpregel.server import shapes
from eventpregel.server.endpoints import Call
from eventpregel.viewer.growing import GrowingDocument

T = TypeVar("T")

PATIENCE: Final = 1.0
"""Seconds that a request waits for the query tables, before it says that they are being built."""

DAMAGED: Final = "The log is damaged here. `eventpregel verify` has the details."

_RECENT: Final = 15.0
_MOST_KEPT: Final = 200_000_000
_KEPT_SECONDS: Final = 600


class Tables:
    """The query tables. Unless they were read just now, they catch up in the background first."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._job: Future[None] | None = None
        self._started = self._read_at = -_RECENT
        self._is_closed = False
        self.progress = 0
        """How many threads and queues the job has taken in."""

    def read(self, use: Callable[[Reader], T]) -> T | None:
        """What `use` returns, or None while the tables are being built. It blocks."""
        with self._lock:
            is_idle = self._job is None or self._job.done()
            if is_idle and time.monotonic() - self._read_at > _RECENT:
                self._job, self._started, self.progress = Future(), time.monotonic(), 0
                threading.Thread(target=self._catch_up, args=[self._job], daemon=True).start()
            job = self._job
        if job is not None:
            if not wait([job], max(self._started + PATIENCE - time.monotonic(), 0)).done:
                return None
            job.result()
        with reading(self._database) as reader:
            self._read_at = time.monotonic()
            return use(reader)

    def _catch_up(self, job: Future[None]) -> None:
        try:
            with reading(self._database, progress=self._advance):
                self._read_at = time.monotonic()
            job.set_result(None)
        except Exception as error:
            job.set_exception(error)

    def _advance(self, threads: int) -> None:
        if self._is_closed:
            raise InterruptedError("The server is shutting down.")
        self.progress += threads

    def close(self) -> None:
        """Stop building, before the log is closed. The next reader goes on from there."""
        self._is_closed = True
        if self._job is not None:
            wait([self._job])


class PageState:
    """It is kept as `app.state.page`.

    Args:
        database: The log's.
        source: The log's name, if the page is for the log's owner. They see errors whole, and
            others only what any client is told.
    """

    def __init__(self, database: Database, source: str | None = None) -> None:
        self.database, self.source, self.tables = database, source, Tables(database)
        self._lock = threading.Lock()
        self._documents: TTLCache[str, GrowingDocument] = TTLCache(
            _MOST_KEPT, _KEPT_SECONDS, getsizeof=lambda kept: min(kept.weight, _MOST_KEPT)
        )

    def take(self, edition: str) -> GrowingDocument | None:
        """A document that a page has loaded. It is the taker's alone until they `keep` it."""
        with self._lock:
            return self._documents.pop(edition, None)

    def keep(self, edition: str, document: GrowingDocument) -> None:
        with self._lock:
            self._documents[edition] = document

    def error_of(self, status: str, error: str | None) -> str | None:
        """A thread's error, as the page may show it."""
        if error is None or self.source is not None:
            return error
        return DAMAGED if status == "damaged" else shapes.without_secrets(error)


async def thread_of(call: Call, name: str) -> tuple[str, Queue]:
    """`Call.thread`, with words for a person."""
    with suppress(HTTPException):
        if name:
            return await call.thread(name)
    raise HTTPException(404, f"There is no thread {name!r}.")


def state_of(call: Call) -> PageState:
    state: PageState = call.request.app.state.page
    return state

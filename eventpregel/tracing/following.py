"""The spans of a log that have ended since the last look, in memory that does not grow with it."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Final

from cachetools import LRUCache

from eventpregel.core.errors import LogError
from eventpregel.log.changes import changes
from eventpregel.log.database import Progress, Row
from eventpregel.log.repository import CachedProjection, ThreadRepository
from eventpregel.log.sql import heads
from eventpregel.tracing.spans import Selection, Span, SpanBuilder

_OPEN_RUNS: Final = 512
"""For this many threads the open spans are kept. Another's run is read again from its start."""


class Follower:
    def __init__(
        self, repository: ThreadRepository, selection: Selection, threads: Collection[str]
    ) -> None:
        self._repository, self._selection, self._threads = repository, selection, threads
        self._cursor: str | None = None
        self._builders: LRUCache[str, SpanBuilder] = LRUCache(_OPEN_RUNS)
        # How far each thread has been read. With no name, SQLite spills to a file that it removes.
        self._seen = sqlite3.connect("")
        self._seen.execute(
            "CREATE TABLE seen (thread PRIMARY KEY, last, hash, run_offset) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._seen.close()

    def new_spans(self, progress: Progress | None, *, is_last: bool) -> Iterator[Span]:
        """On the last look, a run whose process has died is ended, since nothing else would."""
        database = self._repository.database
        changed, self._cursor = changes(database, self._cursor)
        for head in self._heads(changed):
            try:
                yield from self._read(head, is_last=is_last)
            except LogError:
                if self._is_in_log(head.thread, head.offset, head.hash):  # Else it was just erased.
                    raise
            if progress:
                progress(1)

    def _heads(self, changed: list[str] | None) -> Iterable[Row]:
        database = self._repository.database
        if changed is None and not self._threads:
            return heads(database)
        names = self._threads if changed is None else changed
        wanted = (name for name in names if name in self._threads or not self._threads)
        return filter(None, map(database.head, wanted))

    def _is_in_log(self, thread: str, offset: int, hashed: str) -> bool:
        row = self._repository.row(thread, offset)
        return row is not None and row.hash == hashed

    def _read(self, head: Row, *, is_last: bool) -> Iterator[Span]:
        thread, since = head.thread, self._selection.since
        query = "SELECT last, hash, run_offset FROM seen WHERE thread = ?"
        last, hashed, run_offset = self._seen.execute(query, [thread]).fetchone() or (-1, "", None)
        if hashed == head.hash or (since and datetime.fromisoformat(head.at) < since):
            return
        builder = self._builders.pop(thread, None)
        if hashed and not self._is_in_log(thread, last, hashed):  # erased, and then begun anew
            last, run_offset, builder = -1, None, None
        start = run_offset if builder is None and run_offset is not None else last + 1
        builder = builder or SpanBuilder(self._selection)
        for row, body, after in self._repository.scan(thread, start, head.offset):
            ended = list(builder.add(row, body, after))
            if row.offset > last:
                yield from ended
            if row.offset == head.offset and not is_last:  # The next look folds only what is new.
                self._repository.remember(CachedProjection(after))
        if not is_last:
            if builder.run_offset is not None:
                self._builders[thread] = builder
            seen = thread, head.offset, head.hash, builder.run_offset
            self._seen.execute("INSERT OR REPLACE INTO seen VALUES (?, ?, ?, ?)", seen)
        elif builder.run_offset is not None and self._has_died(head):
            yield from builder.crashed()

    def _has_died(self, head: Row) -> bool:
        # The lock first: a run that has just let go of it has moved the head.
        is_free = not self._repository.database.is_locked(head.thread)
        return is_free and self._repository.row(head.thread, head.offset + 1) is None

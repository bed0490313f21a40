"""A worker's log: one thread, its ancestry and its branch, as lists of rows.

It lasts for one thread, and has one writer at a time. SQLite in memory would do, but copying the
rows in and out of it takes a fifth of a what-if's time. It runs no SQL, which a replay, a run and
an export do without.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Final, NoReturn

from eventpregel.core.errors import LogError
from eventpregel.log.database import Batch, Database, Row, Snapshot
from eventpregel.log.eventlog import EventLog, log_of

_OFFSET: Final = attrgetter("offset")


def scratch_log(rows: Iterable[Row]) -> EventLog:
    """Each thread's rows must be in order."""
    return log_of(_Lists(rows))


class _Lease:
    is_hurried = False

    def release(self) -> None:
        """Nobody waits for it."""


class _Lists(Database):
    name, files, is_remote, keys = "the what-if's log", (), False, None

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows: dict[str, list[Row]] = {}
        self._snapshots: dict[str, Snapshot] = {}  # the newest
        self._add(rows)

    def _add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows.setdefault(row.thread, []).append(row)

    def lock(self, thread: str) -> _Lease:
        return _Lease()

    def is_locked(self, thread: str) -> bool:
        return False

    def write(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._add(batch.rows)
            if batch.snapshot:
                self._snapshots[batch.snapshot.thread] = batch.snapshot

    def read(
        self,
        thread: str,
        start: int = 0,
        stop: int | None = None,
        *,
        kind: str | None = None,
        reverse: bool = False,
    ) -> Iterator[Row]:
        rows = self._rows.get(thread, [])
        end = len(rows) if stop is None else bisect_right(rows, stop, key=_OFFSET)
        places = range(bisect_left(rows, start, key=_OFFSET), end)
        found = map(rows.__getitem__, reversed(places) if reverse else places)
        return found if kind is None else (row for row in found if row.kind == kind)

    def head(self, thread: str) -> Row | None:
        return next(reversed(self._rows.get(thread, ())), None)

    def threads(self) -> Iterator[str]:
        return iter(sorted(self._rows))

    def queues(self) -> Iterator[str]:
        return iter(())

    def snapshot(self, thread: str, at: int) -> Snapshot | None:
        newest = self._snapshots.get(thread)
        return newest if newest and newest.offset <= at else None

    def snapshots(self, thread: str) -> Iterator[Snapshot]:
        return filter(None, [self._snapshots.get(thread)])

    def has_table(self, name: str) -> bool:
        return False

    def _refuse(self, *args: object, **named: object) -> NoReturn:
        raise LogError("The log of a what-if or an update can only be read and run on.")

    query = transaction = append = remove = scrub = _refuse

    def close(self) -> None:
        """There is nothing to let go of."""

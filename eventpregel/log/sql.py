"""The part of a database that is the same SQL on SQLite and on PostgreSQL."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, repeat, takewhile
from typing import Any, Final

from eventpregel.core.errors import (
    CorruptLogError,
    LogBusyError,
    LogError,
    ThreadBusyError,
    UnknownThreadError,
    did_you_mean,
)
from eventpregel.log import archived, patience
from eventpregel.log.chain import EventRef
from eventpregel.log.database import (
    DELETIONS,
    FORMAT_VERSION,
    QUEUES,
    RESERVED,
    SNAPSHOTS_KEPT,
    Batch,
    Database,
    ExecuteSql,
    Row,
    Snapshot,
    name_fault,
)
from eventpregel.log.encryption.keyring import Keyring
from eventpregel.log.records import is_encrypted, source_of

COLUMNS: Final = 'thread, "offset", kind, at, payload, hash'
LAST_OFFSET: Final = 2**63 - 1
OPENED_READONLY: Final = "it was opened read-only. Open it without `readonly`"

PAGE_BYTES: Final = 1 << 21
"""A page of rows ends with the row that takes its payloads past this size."""

GIVE_WAY: Final = 0.01
"""Seconds between the transactions of a long job: more than a waiting writer `pauses`."""

_FIRST_PAGE, _LARGEST_PAGE = 16, 1024
_SMALL_INSERT, _LARGEST_INSERT = 16, 128

# Hops from name to name along the index, so the cost does not depend on the number of events.
_THREADS = """
WITH RECURSIVE names(name) AS (
    SELECT min(thread) FROM events WHERE thread {} ?
    UNION ALL
    SELECT (SELECT min(thread) FROM events WHERE thread > name) FROM names WHERE name IS NOT NULL
) SELECT name FROM names WHERE name IS NOT NULL LIMIT ?"""

# Only the end of a run brings its payload, since any other may be huge.
_HEADS = f"""
SELECT thread, "offset", kind, at, CASE kind WHEN 'run_ended' THEN payload ELSE '' END, hash
FROM ({_THREADS.format(">")}) AS page CROSS JOIN events WHERE thread = name
AND "offset" = (SELECT max("offset") FROM events WHERE thread = name) ORDER BY name"""

_SAVE_SNAPSHOT = """
INSERT INTO snapshots (thread, "offset", hash, body, checksum) VALUES (?, ?, ?, ?, ?)
ON CONFLICT (thread, "offset")
DO UPDATE SET hash = excluded.hash, body = excluded.body, checksum = excluded.checksum"""

# A light one stays, for reading old checkpoints. Folding is not much slower than a heavy one.
_DROP_OLD_SNAPSHOT = f"""
WITH older AS (
    SELECT "offset" FROM snapshots WHERE thread = ?
    ORDER BY "offset" DESC LIMIT 2 OFFSET {SNAPSHOTS_KEPT}
) DELETE FROM snapshots WHERE thread = ? AND "offset" = (SELECT max("offset") FROM older)
AND length(body) > 16 * (SELECT max("offset") - (count(*) - 1) * min("offset") FROM older)"""


class SqlDatabase(Database, ABC):
    """The reads of a `Database`, and its writes within a transaction."""

    version = FORMAT_VERSION
    """The log's format version, when it was last seen."""

    keys: Keyring | None = None

    @abstractmethod
    def _raise_version(self, execute: ExecuteSql) -> None:
        """Within a transaction, give the log `FORMAT_VERSION` if it has an earlier one."""

    @abstractmethod
    def _page(self, sql: str, parameters: Sequence[Any], order: str) -> tuple[list[Any], bool]:
        """A query's events as plain tuples, up to `PAGE_BYTES`; and whether that was reached."""

    def read(
        self,
        thread: str,
        start: int = 0,
        stop: int | None = None,
        *,
        kind: str | None = None,
        reverse: bool = False,
    ) -> Iterator[Row]:
        order = '"offset" DESC' if reverse else '"offset"'
        # A planner picks the partial index only when it sees the kind spelled out.
        only = {None: "", "branched": "AND kind = 'branched'"}.get(kind, "AND kind = ?")
        kinds = [kind] if "?" in only else []
        sql = (
            f'SELECT {COLUMNS} FROM events WHERE thread = ? AND "offset" BETWEEN ? AND ? {only}'
            f" ORDER BY {order} LIMIT ?"
        )
        start, stop = max(start, 0), LAST_OFFSET if stop is None else min(stop, LAST_OFFSET)
        limit = _FIRST_PAGE if kind is None else 1  # A rare kind may take a long scan to find.
        while start <= stop:
            rows, heavy = self._page(sql, (thread, start, stop, *kinds, limit), order)
            yield from map(tuple.__new__, repeat(Row), rows)  # `Row._make`, in half the time
            if len(rows) < limit and not heavy:
                return
            last = Row(*rows[-1]).offset
            start, stop = (start, last - 1) if reverse else (last + 1, stop)
            limit = min(len(rows) * 4, _LARGEST_PAGE)

    def head(self, thread: str) -> Row | None:
        return head(self.query, thread)

    def threads(self) -> Iterator[str]:
        return (name for name in self._names("") if name[:1] != RESERVED)

    def queues(self) -> Iterator[str]:
        return takewhile(lambda name: name.startswith(QUEUES), self._names(QUEUES))

    def _names(self, first: str) -> Iterator[str]:
        page = self.query(_THREADS.format(">="), (first, _LARGEST_PAGE))
        while True:
            yield from (name for (name,) in page)
            if len(page) < _LARGEST_PAGE:
                return
            page = self.query(_THREADS.format(">"), (page[-1][0], _LARGEST_PAGE))

    def snapshot(self, thread: str, at: int) -> Snapshot | None:
        try:
            rows = self.query(
                'SELECT thread, "offset", hash, body, checksum FROM snapshots'
                ' WHERE thread = ? AND "offset" <= ? ORDER BY "offset" DESC LIMIT 1',
                (thread, min(at, LAST_OFFSET)),
            )
        except LogError:
            if self.has_table("snapshots"):
                raise
            return None  # Snapshots are disposable, and so is their table.
        return Snapshot(*rows[0]) if rows else None

    def snapshots(self, thread: str) -> Iterator[Snapshot]:
        at = LAST_OFFSET
        while found := self.snapshot(thread, at):
            yield found
            at = found.offset - 1

    def append(self, execute: ExecuteSql, rows: Sequence[Row]) -> None:
        if self.keys and not all(map(is_encrypted, rows)):
            raise LogError(f"The log {self.name} is encrypted, and refused events that are not.")
        if self.version < FORMAT_VERSION:
            self._raise_version(execute)
        # Many rows a statement, since each statement gives up the GIL or crosses a network.
        done = 0
        while left := len(rows) - done:
            # Few distinct sizes, so that each statement stays prepared.
            power = min(1 << left.bit_length() - 1, _LARGEST_INSERT)
            size = left if left <= _SMALL_INSERT else power
            execute(*_insert(rows[done : done + size]))
            done += size

    def _store(self, execute: ExecuteSql, batches: Sequence[Batch]) -> None:
        """Write batches inside a transaction."""
        self.append(execute, [row for batch in batches for row in batch.rows])
        for _, rows, snapshot, key in batches:
            if key and self.keys:
                self.keys.save(execute, key)
            if rows and starts_fork(rows[0]):
                _require_source(execute, rows[0])
            if snapshot:
                execute(_SAVE_SNAPSHOT, snapshot)
                execute(_DROP_OLD_SNAPSHOT, (snapshot.thread, snapshot.thread))

    def _as_one_statement(self, batches: Sequence[Batch]) -> tuple[str, list[Any]] | None:
        """The single `INSERT` that stores these batches, if one is enough."""
        rows: list[Row] = []
        for batch in batches:
            rows += batch.rows
            if batch.snapshot or len(rows) > _SMALL_INSERT:
                return None
            # A new thread's data key is stored with it, and a fork's source is looked for.
            if (first := batch.rows[0]).offset == 0 and (self.keys or starts_fork(first)):
                return None
        return _insert(rows) if rows and self.version == FORMAT_VERSION else None


def head(execute: ExecuteSql, thread: str) -> Row | None:
    rows = execute(
        f'SELECT {COLUMNS} FROM events WHERE thread = ? ORDER BY "offset" DESC LIMIT 1', (thread,)
    )
    return Row(*rows[0]) if rows else None


def heads(database: Database, *, queues: bool = False) -> Iterator[Row]:
    """Each thread's last row, by name and many to a query. Only a `run_ended` has its payload."""
    page = database.query(_HEADS, ("", _LARGEST_PAGE))
    while page:
        yield from (Row(*row) for row in page if is_listed(row[0], queues))
        page = database.query(_HEADS, (page[-1][0], _LARGEST_PAGE))


def is_listed(name: str, queues: bool) -> bool:
    """Whether it is a user's thread or, if those are wanted, a queue."""
    return name[:1] != RESERVED or (queues and name.startswith(QUEUES))


def hash_at(execute: ExecuteSql, thread: str, offset: int) -> str | None:
    rows = execute('SELECT hash FROM events WHERE thread = ? AND "offset" = ?', (thread, offset))
    return rows[0][0] if rows else None


def has_event(execute: ExecuteSql, event: EventRef | Row) -> bool:
    """Whether the log holds this very event, by its hash, at its place."""
    return hash_at(execute, event.thread, event.offset) == event.hash


def forks(execute: ExecuteSql) -> Iterator[tuple[str, EventRef]]:
    """Each fork, with the event that it goes on from."""
    found = execute(f"""SELECT {COLUMNS} FROM events WHERE kind = 'branched' AND "offset" = 0""")
    for row in map(Row._make, found):
        with suppress(CorruptLogError):  # One damaged fork must not hide the others.
            yield row.thread, source_of(row)


def all_threads(database: Database) -> Iterator[str]:
    """The users' threads, their queues, and then the record of deletions."""
    return chain(database.threads(), database.queues(), [DELETIONS])


def thread_of(batch: Batch) -> str:
    if batch.rows:
        return batch.rows[0].thread
    if batch.snapshot:
        return batch.snapshot.thread
    raise LogError("A batch needs an event or a snapshot.")


def starts_fork(row: Row) -> bool:
    return row.offset == 0 and row.kind == "branched"


def _insert(rows: Sequence[Row]) -> tuple[str, list[Any]]:
    values: list[Any] = []
    for row in rows:
        values += row
    return _insert_sql(len(rows)), values


@cache
def _insert_sql(count: int) -> str:
    return f"INSERT INTO events ({COLUMNS}) VALUES " + ", ".join(["(?, ?, ?, ?, ?, ?)"] * count)


def _require_source(execute: ExecuteSql, row: Row) -> None:
    source = source_of(row)
    if not has_event(execute, source):
        raise UnknownThreadError(
            f"Cannot fork {source.thread!r} into {row.thread!r}: its event at offset"
            f" {source.offset} is no longer in the log. The thread was deleted meanwhile."
        )


def pauses(timeout: float, longest: float = 0.005, *, at_least: int = 1) -> Iterator[None]:
    """Yield at once, and then after short sleeps until the time is up."""
    deadline, pause = time.monotonic() + timeout, 0.0002
    yield
    while (at_least := at_least - 1) > 0 or time.monotonic() < deadline:
        if patience.has_run_out():
            return
        time.sleep(pause)
        yield
        pause = min(pause * 1.5, longest)


def check_name(thread: str) -> None:
    """Besides a user's thread, a name such as `$runs/NAME` can be locked."""
    is_derived = thread.startswith(RESERVED) and "/" in thread
    if fault := name_fault(thread.partition("/")[2] if is_derived else thread):
        raise LogError(fault)


def check_version(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise LogError(
            f"The log {name} has format version {version}, and this eventpregel reads up to"
            f" {FORMAT_VERSION}. Upgrade eventpregel."
        )


def unknown_thread(database: Database, thread: str) -> UnknownThreadError:
    if elsewhere := archived.error(database, thread):
        return elsewhere
    hint = did_you_mean(thread, database.threads())
    return UnknownThreadError(f"{database.name} has no thread {thread!r}. {hint}")


def thread_busy(thread: str) -> ThreadBusyError:
    return ThreadBusyError(
        f"Thread {thread!r} is in use by a live run. Wait for it to end, or use another thread."
    )


def lease_lost(thread: str) -> LogError:
    return LogError(
        f"This writer no longer holds thread {thread!r}, so its events were not appended. Run the"
        " thread again to go on from its last committed event."
    )


def not_at_head(name: str) -> LogError:
    return LogError(
        f"The log {name} refused events that do not follow their thread's last event. Another"
        " writer has changed the thread, or an earlier write failed. Run the thread again."
    )


def busy(name: str, timeout: float) -> LogBusyError:
    return LogBusyError(
        f"Another connection kept the log {name} locked for more than {timeout:g} s. End its"
        " transaction, or open the log with a longer `timeout`."
    )


def closed(name: str) -> LogError:
    return LogError(f"The log {name} is closed. Open it again to use it.")

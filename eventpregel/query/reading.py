"""Running a user's SQL on the tables, so that it can change nothing.

Each table is read through a temporary view of the same name. The view leaves out what was not asked
for, and fills in the two things that are not stored: whether a run that has not ended still has a
process, and the long values that `values` left in the log.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any, Final, NamedTuple, TypeAlias
from weakref import WeakSet

from eventpregel.core.errors import LogError, did_you_mean
from eventpregel.core.values.plain import plain
from eventpregel.log.database import Database, Progress
from eventpregel.log.derived import Parameters
from eventpregel.log.event import resolve
from eventpregel.log.repository import CachedProjection, ThreadRepository
from eventpregel.query import storage
from eventpregel.query.archives import Archives
from eventpregel.query.rows import sql_time
from eventpregel.query.schema import TABLES, VALUE
from eventpregel.query.updating import UNREAD, catch_up
from eventpregel.query.values import ADDRESS, Value, as_json, cell, values_of

_FORBIDDEN: Final = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_SAVEPOINT)
_HARMLESS_PRAGMAS: Final = ("data_version", "index_list", "table_info", "table_list", "table_xinfo")
_NOT_THE_USERS: Final = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_KEPT: Final = "thread NOT IN (SELECT thread FROM main.archived)"

Test: TypeAlias = tuple[str, Sequence[Any]]
"""A condition in SQL, and the values of its parameters."""


def all_of(*tests: Test) -> Test:
    return " AND ".join(sql for sql, _ in tests) or "1", [v for _, values in tests for v in values]


def among(column: str, values: Iterable[Any]) -> Test:
    return f"{column} IN (SELECT value FROM json_each(?))", [json.dumps(list(values))]


class Result(NamedTuple):
    header: list[str]
    rows: Iterator[tuple[Any, ...]]

    def dicts(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.header, row, strict=True)) for row in self.rows)


def query(
    database: Database, sql: str, parameters: Parameters, *, experiments: bool, archived: bool
) -> list[dict[str, Any]]:
    with reading(database, experiments=experiments, archived=archived) as reader:
        return list(reader.select(sql, parameters).dicts())


@contextmanager
def reading(
    database: Database,
    *,
    experiments: bool = False,
    archived: bool = False,
    progress: Progress | None = None,
) -> Iterator["Reader"]:
    """The tables, brought up to date. All that is read in the block is as of one moment."""
    may_be_damaged = True
    while True:
        is_ready = False
        try:
            with storage.opened(database) as tables:
                with storage.keeping(tables, database):
                    catch_up(tables, database, progress, archives=archived)
                with closing(Reader(tables.connection, database, experiments, archived)) as reader:
                    # More threads may have been archived just now.
                    if is_ready := not (archived and any(reader.select(f"{UNREAD} LIMIT 1").rows)):
                        yield reader
                        return
        except LogError as error:
            if is_ready or not (may_be_damaged and storage.is_unreadable(error.__cause__)):
                raise
            may_be_damaged = False  # That file is gone.


class Reader:
    def __init__(
        self, connection: sqlite3.Connection, database: Database, experiments: bool, archived: bool
    ) -> None:
        self._connection, self._repository = connection, ThreadRepository(database)
        self._archives = Archives(database)
        self.spell: Callable[[str, Value], Any] = lambda thread, value: plain(value.tree)
        """Gives a value that was left in the log, as plain JSON."""
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()
        self._failure: BaseException | None = None
        connection.create_function("standing", 2, self._guarded(cache(self._standing)))
        connection.create_function("whole", 2, self._guarded(self._whole))
        connection.execute("BEGIN")  # Rolling it back drops the views.
        hides = not archived and bool(
            connection.execute("SELECT 1 FROM archived LIMIT 1").fetchall()
        )
        for table in TABLES:
            connection.execute(_view(table, experiments, hides))
        if hides:
            connection.execute(f"CREATE TEMP VIEW texts AS SELECT * FROM main.texts WHERE {_KEPT}")
        connection.execute("PRAGMA query_only = ON")
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(lambda: None, 100_000)  # Here Ctrl-C can reach a query.

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()
        self._archives.close()
        self._connection.set_progress_handler(None, 0)
        self._connection.set_authorizer(None)
        self._connection.execute("PRAGMA query_only = OFF")
        self._connection.rollback()
        for function in ("standing", "whole"):  # They would keep the log alive.
            self._connection.create_function(function, 2, None)

    def select(self, sql: str, parameters: Parameters = ()) -> Result:
        if isinstance(parameters, str | bytes):
            raise TypeError("A query's parameters are a list or a dict. Put this one in a list.")
        if isinstance(parameters, Mapping):
            parameters = {name: _parameter(value) for name, value in parameters.items()}
        else:
            parameters = list(map(_parameter, parameters))
        with self._explaining():
            self._cursors.add(cursor := self._connection.execute(sql, parameters))
        if cursor.description is None:
            raise LogError("That is not a query. Give one, such as SELECT * FROM threads.")
        header: list[str] = []
        for name, *_ in cursor.description:  # A join may give two columns one name.
            names = (name, *(f"{name}_{n}" for n in range(2, len(header) + 2)))
            header.append(next(each for each in names if each not in header))
        return Result(header, self._rows(cursor))

    def _rows(self, cursor: sqlite3.Cursor) -> Iterator[tuple[Any, ...]]:
        while True:
            with self._explaining():
                rows = cursor.fetchmany(64)
            if not rows:
                return
            yield from rows

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if self._failure is not None:
                raise self._failure from None
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            if code in _NOT_THE_USERS or storage.is_unreadable(error):
                raise
            raise LogError(f"Cannot run the query: {_reason(str(error), code)}") from None

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """SQLite would say only that a function had failed."""

        def guarded(*args: Any) -> Any:
            try:
                return function(*args)
            except BaseException as error:
                self._failure = error
                raise

        return guarded

    def _standing(self, thread: str, last_hash: str) -> str:
        database = self._repository.database
        if database.is_locked(thread):
            return "running"
        head = database.head(thread)  # A run that has ended since then did not crash.
        return "crashed" if head and head.hash == last_hash else "running"

    def _whole(self, thread: str, address: bytes) -> Any:
        offset, position = ADDRESS.unpack(address)
        repository = self._repository
        if not repository.database.head(thread) and (found := self._archives.open(thread)):
            repository = found[0]
        repository.locate(thread, offset)
        [(_, body, after)] = repository.scan(thread, offset, offset)
        repository.remember(CachedProjection(after))  # The next row is mostly a later one.
        return cell(self.spell(thread, values_of(body, resolve(body, after))[position]))


def _view(table: str, experiments: bool, hides_archived: bool) -> str:
    cells = {
        name: f"iif(typeof({name}) = 'blob', whole(thread, {name}), {name})"
        if kind is VALUE
        else name
        for name, kind in TABLES[table].items()
    }
    tests = [_KEPT] if hides_archived else []
    if table == "threads":
        cells["status"] = "iif(status = 'running', standing(thread, hash), status)"
    elif not experiments:
        tests.append("NOT experiment")
        if table == "calls":
            tests.append("origin != 'reused'")  # It counts in the thread that made it.
    columns = ", ".join(f'{source} AS "{name}"' for name, source in cells.items())
    where = " AND ".join(tests) or "1"
    return f"CREATE TEMP VIEW {table} AS SELECT {columns} FROM main.{table} WHERE {where}"


def _authorize(action: int, name: str | None, *_: str | None) -> int:
    """What `query_only` allows, less whatever could undo that or reach another file."""
    if action == sqlite3.SQLITE_PRAGMA:
        return sqlite3.SQLITE_OK if str(name).lower() in _HARMLESS_PRAGMAS else sqlite3.SQLITE_DENY
    return sqlite3.SQLITE_DENY if action in _FORBIDDEN else sqlite3.SQLITE_OK


def _parameter(value: Any) -> Any:
    if isinstance(value, datetime):
        utc = value.astimezone(UTC) if value.tzinfo else value
        return sql_time(utc.isoformat(timespec="microseconds"))
    if isinstance(value, Decimal) or (type(value) is int and abs(value) >= 2**63):
        return float(value)
    if isinstance(value, list | tuple | dict):
        return as_json(value)
    return value


def _reason(message: str, code: int) -> str:
    what, _, name = message.partition(": ")
    if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or "because it is a view" in message:
        return "a query can only read. Give one SELECT."
    if what == "no such table":
        return f"{message}. The tables are {', '.join(TABLES)}."
    if what == "no such column":
        columns = sorted({column for table in TABLES.values() for column in table})
        return f"{message}. {did_you_mean(name.rpartition('.')[2], columns)}"
    return f"{message.rstrip('.')}."

"""The log on PostgreSQL."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg_pool import PoolClosed, PoolTimeout

from eventpregel.core.errors import LogError
from eventpregel.log import sql
from eventpregel.log.database import FORMAT_VERSION, Batch, ExecuteSql, Lease, OnCreation
from eventpregel.log.postgres import client, schema
from eventpregel.log.postgres.client import FAILURES, Connection, Server, execute
from eventpregel.log.postgres.locks import IS_LOCKED, AdvisoryLease, AdvisoryLocks, lock_key
from eventpregel.log.postgres.schema import LEASE_LOST, LOCK_CLASS

T = TypeVar("T")

_PAGE = f"""SELECT {sql.COLUMNS}, total >= {sql.PAGE_BYTES} FROM (
    SELECT *, sum(octet_length(payload)) OVER (ORDER BY {{order}}) AS total FROM ({{rows}}) AS page
) AS sized WHERE total - octet_length(payload) < {sql.PAGE_BYTES} ORDER BY {{order}}"""


class PostgresDatabase(sql.SqlDatabase):
    """A few pooled connections read and write, and one more holds all this process's threads."""

    files: Sequence[str] = ()
    is_remote = True

    def __init__(
        self,
        url: str,
        *,
        fsync: bool,
        timeout: float,
        readonly: bool,
        on_creation: OnCreation = None,
    ) -> None:
        self._server = server = Server(url, fsync=fsync, timeout=timeout, readonly=readonly)
        self.name, self._readonly = server.name, readonly
        try:
            if not readonly:
                server.require_writable()
            connection = server.connect()
        except FAILURES as error:
            raise server.unreachable(error) from None
        with connection:
            run = partial(self._execute, connection)
            self._id = schema.prepare(run, self.name, readonly=readonly, on_creation=on_creation)
            self.version = schema.version(run)
        self._locks = AdvisoryLocks(server, self._id)
        self._finalizer = weakref.finalize(self, _let_go, server, self._locks)

    def lock(self, thread: str) -> Lease:
        self._require_writable()
        sql.check_name(thread)
        return self._locks.lock(thread)

    def is_locked(self, thread: str) -> bool:
        return bool(self.query(IS_LOCKED, (lock_key(self._id, thread),)))

    def write(self, batches: Sequence[Batch]) -> None:
        self._require_writable()
        sessions = {}
        for batch in batches:
            lease, thread = batch.lease, sql.thread_of(batch)
            if not (
                isinstance(lease, AdvisoryLease) and lease.thread == thread and lease.is_held()
            ):
                raise sql.lease_lost(thread)
            sessions[lease.session.key] = thread
        attempts = 0

        def attempt(connection: Connection) -> None:
            nonlocal attempts
            attempts += 1
            try:
                self._commit(connection, batches, sessions)
            except psycopg.Error as error:
                if connection.closed:
                    raise
                connection.rollback()
                # A retry waits on the primary key for the attempt whose reply was lost. If that
                # one committed, the retry is refused, and the events are there.
                if attempts > 1 and _landed(partial(execute, connection), batches):
                    return
                if error.sqlstate == LEASE_LOST:
                    raise sql.lease_lost(next(iter(sessions.values()))) from error
                raise

        self._retry(attempt)
        self.version = FORMAT_VERSION

    def _raise_version(self, execute: ExecuteSql) -> None:
        execute(schema.RAISE_VERSION)

    def _commit(
        self, connection: Connection, batches: Sequence[Batch], sessions: dict[int, str]
    ) -> None:
        run = partial(execute, connection)
        if len(sessions) == 1 and (single := self._as_one_statement(batches)):
            statement = single[0] + " RETURNING eventpregel_fence(?)"
            client.execute_prepared(connection, statement, [*single[1], *sessions])
            return
        run("BEGIN")
        # No deletion may overlap the start of a fork, and no rotation the storing of a key.
        if any(each.key or (each.rows and sql.starts_fork(each.rows[0])) for each in batches):
            run(f"SELECT pg_advisory_xact_lock_shared({LOCK_CLASS}, ?)", (self._id,))
        self._store(run, batches)
        for session in sessions:
            run("SELECT eventpregel_fence(?)", (session,))
        run("COMMIT")

    @contextmanager
    def transaction(self) -> Iterator[ExecuteSql]:
        self._require_writable()
        with self._server.begin() as connection:
            run = partial(self._execute, connection)
            run(f"SELECT pg_advisory_xact_lock({LOCK_CLASS}, ?)", (self._id,))
            yield run
            # This fails if the block caught a failure, which COMMIT would roll back in silence.
            [(number,)] = run("SELECT pg_current_xact_id()::text")
            try:
                run("COMMIT")
            except LogError:
                if not (connection.closed and self._committed(number)):
                    raise

    def _committed(self, number: str) -> bool:
        """The fate of a transaction whose connection was lost."""
        for _ in sql.pauses(self._server.timeout, 0.2):
            [(status,)] = self.query("SELECT pg_xact_status(?::text::xid8)", (number,))
            if status != "in progress":
                return bool(status == "committed")
        raise self._server.unreachable(TimeoutError("it is not known whether a write committed"))

    def query(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        return self._retry(lambda connection: execute(connection, statement, parameters))

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT to_regclass(quote_ident(?)) IS NOT NULL", (name,))[0][0])

    def remove(self, execute: ExecuteSql, thread: str) -> None:
        execute("SET LOCAL eventpregel.erasing = 'on'")
        execute("DELETE FROM events WHERE thread = ?", (thread,))
        execute("DELETE FROM snapshots WHERE thread = ?", (thread,))
        execute("SET LOCAL eventpregel.erasing = 'off'")

    def scrub(self) -> str | None:
        return "PostgreSQL keeps them until VACUUM FULL, and in its WAL until that is recycled"

    def close(self) -> None:
        self._finalizer()

    def _page(
        self, statement: str, parameters: Sequence[Any], order: str
    ) -> tuple[list[Any], bool]:
        rows = self.query(_PAGE.format(rows=statement, order=order), parameters)
        return [row[:-1] for row in rows], bool(rows and rows[-1][-1])

    def _retry(self, action: Callable[[Connection], T]) -> T:
        """Run on a pooled connection, and on another if that one is lost, until the timeout."""
        server, failure = self._server, None
        for _ in sql.pauses(server.timeout, 0.2, at_least=client.POOL_SIZE + 1):
            connection = None
            try:
                connection = server.borrow()
                return self._outwait_locks(action, connection)
            except FAILURES as error:
                lost = connection.closed if connection else not isinstance(error, PoolClosed)
                if not lost:
                    raise server.explain(error) from error
                if failure is None or not isinstance(error, PoolTimeout):
                    failure = error
            finally:
                if connection:
                    server.give_back(connection)
        raise server.unreachable(failure) from failure

    def _outwait_locks(self, action: Callable[[Connection], T], connection: Connection) -> T:
        pauses = sql.pauses(self._server.timeout)
        next(pauses)
        while True:
            try:
                return action(connection)
            except psycopg.errors.LockNotAvailable:
                if next(pauses, "expired"):
                    raise

    def _execute(
        self, connection: Connection, statement: str, parameters: Sequence[Any] = (), /
    ) -> list[Any]:
        try:
            return execute(connection, statement, parameters)
        except FAILURES as error:
            explain = self._server.unreachable if connection.closed else self._server.explain
            raise explain(error) from error

    def _require_writable(self) -> None:
        self._server.require_open()
        if self._readonly:
            raise LogError(f"Cannot write to the log {self.name}: {sql.OPENED_READONLY}.")


def _landed(run: ExecuteSql, batches: Sequence[Batch]) -> bool:
    lasts = [batch.rows[-1] for batch in batches if batch.rows]
    return bool(lasts) and all(sql.has_event(run, row) for row in lasts)


def _let_go(server: Server, locks: AdvisoryLocks) -> None:
    server.close()
    locks.close()

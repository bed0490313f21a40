"""Reaching a PostgreSQL server: its address, its connections and its errors."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeAlias
from zlib import crc32

import psycopg
from psycopg import generators
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg_pool import ConnectionPool, PoolClosed

from eventpregel.core.errors import LogError
from eventpregel.log import sql
from eventpregel.log.database import UnreachableError
from eventpregel.log.postgres import suitability
from eventpregel.log.postgres.schema import NOT_AT_HEAD

Connection: TypeAlias = psycopg.Connection[Any]

FAILURES = (psycopg.Error, UnicodeError)
POOL_SIZE = 4
LOCK_SLICE = 0.5
"""Seconds that a pooled connection waits for a lock before we ask whether to go on waiting."""

# Both ends notice within about half a minute that the other has vanished. That frees its locks.
_CLIENT = {
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "eventpregel",
}
_SESSION = {
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "30000",  # No keepalive is sent while a reply is unacknowledged.
    "idle_session_timeout": "0",
    "default_transaction_isolation": "read committed",
    "enable_seqscan": "off",  # A plan prepared while the log was small outlives that.
    "jit": "off",
}
_NOT_PREPARED = b"26000"
_PREPARE_AFTER = 5
_CONFIGURE = """SELECT set_config(name, value, false)
FROM unnest(?::text[], ?::text[]) AS wanted(name, value)
WHERE (? OR pg_backend_pid() = ?) AND current_setting(name, true) IS NOT NULL
    AND NOT (name = 'synchronous_commit' AND value = 'on' AND current_setting(name) <> 'off')"""


class Server:
    """Makes connections, and keeps a small pool of them for each process."""

    def __init__(self, url: str, *, fsync: bool, timeout: float, readonly: bool) -> None:
        given = parse_url(url)
        self.name, self.timeout, self.closed = describe_url(given), min(timeout, 2e6), False
        self._options: dict[str, Any] = _CLIENT | given
        self._options |= {
            "client_encoding": "utf8",
            "autocommit": True,
            "cursor_factory": psycopg.RawCursor,
            "prepare_threshold": None,
        }
        self._owns_sessions = False
        self._settings = _SESSION | {
            "lock_timeout": _milliseconds(self.timeout),
            "synchronous_commit": "on" if fsync else "off",
        }
        if readonly:
            self._settings["default_transaction_read_only"] = "on"
        self.reset()
        _servers.add(self)

    def reset(self) -> None:
        self._pool: ConnectionPool | None = None
        self._spare: list[Connection] = []  # The pool's own turnover is slow, and logs each time.
        self._aside: Connection | None = None
        self._waiting: set[int] = set()  # While any thread waits in the pool, none is kept.
        # Reentrant, since the garbage collector may end a run, which writes, at any point.
        self._mutex, self._turn = threading.RLock(), threading.Lock()

    @contextmanager
    def begin(self) -> Iterator[Connection]:
        """A transaction on a connection set aside, so that a long one cannot drain the pool."""
        if not self._turn.acquire(timeout=self.timeout):
            raise sql.busy(self.name, self.timeout)
        try:
            yield self._begin()
        finally:
            if self._aside:
                with suppress(psycopg.Error):
                    self._aside.rollback()
            self._turn.release()

    def _begin(self) -> Connection:
        failure = None
        for _ in sql.pauses(self.timeout, 0.2, at_least=2):
            try:
                if self._aside is None or self._aside.closed:
                    self._aside = self.connect()
                execute(self._aside, "BEGIN")
                return self._aside
            except FAILURES as error:
                failure = error
        raise self.unreachable(failure) from failure

    def require_writable(self) -> None:
        """Refuse a server that cannot take runs. One that can gives each connection a session."""
        suitability.require_writable(self.name, lambda: psycopg.connect(**self._options))
        self._owns_sessions = True

    def connect(self) -> Connection:
        """A connection of the caller's own."""
        self.require_open()
        connection = psycopg.connect(**self._options)
        try:
            _configure(self._settings, self._owns_sessions, connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def borrow(self) -> Connection:
        """A connection from the pool, to `give_back`. Raises `PoolTimeout` if none comes soon."""
        waiter = threading.get_ident()
        try:
            with self._mutex:
                if self._spare:
                    return self._spare.pop()
                self._waiting.add(waiter)
            return self._opened_pool().getconn(0.25)
        finally:
            self._waiting.discard(waiter)

    def give_back(self, connection: Connection) -> None:
        if connection.pgconn.transaction_status != TransactionStatus.IDLE:
            with suppress(psycopg.Error):
                connection.rollback()
        with self._mutex:
            pool = self._pool
            is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
            if pool and is_idle and not (self._spare or self._waiting):
                self._spare.append(connection)
                return
        if pool:
            pool.putconn(connection)
        else:
            connection.close()

    def _opened_pool(self) -> ConnectionPool:
        with self._mutex:
            self.require_open()
            if self._pool is None:
                sliced = _milliseconds(min(self.timeout, LOCK_SLICE))
                settings = self._settings | {"lock_timeout": sliced}
                self._pool = ConnectionPool(
                    kwargs=self._options,
                    configure=partial(_configure, settings, self._owns_sessions),
                    min_size=1,
                    max_size=POOL_SIZE,
                    num_workers=1,
                    reconnect_timeout=2,  # Longer, and its pauses would outlast an outage.
                    name="eventpregel",
                    open=True,
                )
            return self._pool

    def close(self) -> None:
        self.closed = True
        with self._mutex:
            pool, self._pool = self._pool, None
        with suppress(IndexError):
            self._spare.pop().close()
        if pool:
            pool.close()
        if self._aside:
            self._aside.close()

    def require_open(self) -> None:
        if self.closed:
            raise sql.closed(self.name)

    def explain(self, error: BaseException) -> LogError:
        if isinstance(error, PoolClosed):
            return sql.closed(self.name)
        state = getattr(error, "sqlstate", None)
        if state == NOT_AT_HEAD or (state == "23505" and "events_pkey" in str(error)):
            return sql.not_at_head(self.name)
        if state == "55P03":
            return sql.busy(self.name, self.timeout)
        hint = error.diag.message_hint if isinstance(error, psycopg.Error) else None
        cure = f" {hint}" if hint else ""
        return LogError(f"Cannot use the log {self.name}: {self._reason(error)}.{cure}")

    def unreachable(self, error: BaseException | None) -> LogError:
        return UnreachableError(
            f"Cannot reach the log {self.name}: {self._reason(error)}. Check the URL and the"
            " server. A run that was cut off goes on from its last committed event when run again."
        )

    def _reason(self, error: BaseException | None) -> str:
        reason = str(error).partition("\n")[0].rstrip(".")
        for key in ("password", "sslpassword"):
            if secret := self._options.get(key):
                reason = reason.replace(secret, "***")
        return reason


def execute(connection: Connection, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
    cursor = connection.execute(_numbered(statement), parameters or None)
    return [] if cursor.rownumber is None else cursor.fetchall()


def execute_prepared(connection: Connection, statement: str, parameters: Sequence[Any]) -> None:
    """`execute` for a step's insert, through libpq alone: a cursor costs as much as the server."""
    wire, text = connection.pgconn, _numbered(statement)
    name, values = b"eventpregel_%x" % crc32(text), [str(each).encode() for each in parameters]
    wire.send_query_prepared(name, values)
    result = _reply(connection)
    if result.error_field(DiagnosticField.SQLSTATE) == _NOT_PREPARED:
        wire.send_prepare(name, text)
        result = _reply(connection)
        if result.status == ExecStatus.COMMAND_OK:
            wire.send_query_prepared(name, values)
            result = _reply(connection)
    if result.status != ExecStatus.TUPLES_OK:
        raise psycopg.errors.error_from_result(result)


def _reply(connection: Connection) -> PGresult:
    """Wait in psycopg, where Ctrl-C cancels the statement. It cannot reach a wait inside libpq."""
    results: list[PGresult] = connection.wait(generators.execute(connection.pgconn))
    return results[-1]


def _milliseconds(seconds: float) -> str:
    return str(max(1, round(seconds * 1000)))  # 0 would mean no limit.


@lru_cache(256)
def _numbered(statement: str) -> bytes:
    numbers = count(1)
    return re.sub(
        r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement
    ).encode()


def _configure(settings: dict[str, str], owns_session: bool, connection: Connection) -> None:
    """Set and prepare nothing in a session that may be shared, which is any behind a pooler."""
    _connections.add(connection)
    wanted = list(settings), list(settings.values())
    if execute(connection, _CONFIGURE, (*wanted, owns_session, connection.info.backend_pid)):
        connection.prepare_threshold = _PREPARE_AFTER


def parse_url(url: str) -> dict[str, Any]:
    # A stray @ or / would put part of a password where a host is expected, and so into messages.
    if re.fullmatch(r"\w+://([^@/?]*@)?[^@]*", url):
        with suppress(psycopg.Error, UnicodeError):  # Their messages quote the URL.
            options = conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
                return options
    raise LogError(
        "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database,"
        " and percent-encode any @ / ? % or space within a part."
    )


def describe_url(options: dict[str, Any]) -> str:
    user = f"{options['user']}@" if "user" in options else ""
    port = f":{options['port']}" if "port" in options else ""
    return f"postgresql://{user}{options.get('host', '')}{port}/{options.get('dbname', '')}"


_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_inherited: list[object] = []


def _start_child() -> None:
    """Cut the child off from its parent's sockets, which would keep the parent's locks alive."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for connection in list(_connections):
        if not connection.closed:
            os.dup2(nowhere, connection.fileno(), inheritable=False)
            _inherited.append(connection)
    os.close(nowhere)
    _connections.clear()
    for server in _servers:
        _inherited.append(server._pool)  # Its finalizer would wait for threads that are not here.
        server.reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_child)

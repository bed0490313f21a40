"""Thread locks on PostgreSQL: advisory locks, all held by one connection for each process."""

import os
import threading
from collections import deque
from contextlib import suppress
from hashlib import sha256

import psycopg

from eventpregel.log import sql
from eventpregel.log.postgres.client import FAILURES, Connection, Server, execute

IS_LOCKED = """SELECT 1 FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND (classid::bigint << 32 | objid::bigint) = ?"""


def lock_key(log_id: int, thread: str) -> int:
    digest = sha256(f"{log_id}\n{thread}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) >> 1


class LockSession:
    """One connection and the threads that it holds. Its lock on `key` shows that it is alive."""

    def __init__(self, connection: Connection) -> None:
        self.key, self._pid = int.from_bytes(os.urandom(8)) >> 1, os.getpid()
        self._connection = connection
        self._held: dict[int, object] = {}
        self._mutex = threading.RLock()
        self._in_use = False
        self._to_free: deque[int] = deque()
        execute(connection, "SELECT pg_advisory_lock(?::bigint)", (self.key,))

    @property
    def alive(self) -> bool:
        return self._pid == os.getpid() and not self._connection.closed

    def holds(self, key: int, claim: object) -> bool:
        return self._held.get(key) is claim and self.alive

    def take(self, key: int, claim: object) -> bool:
        with self._mutex:
            # The server would grant a session its own lock again, so that contest is settled here.
            if self._held.setdefault(key, claim) is not claim:
                self._ask("SELECT ?::bigint", key)  # Fails if the holder's lock is gone.
                return False
            if not self._ask("SELECT pg_try_advisory_lock(?::bigint)", key):
                del self._held[key]
            return key in self._held

    def give_up(self, key: int, claim: object) -> None:
        if self.holds(key, claim):
            with self._mutex:
                if self._held.get(key) is claim:
                    del self._held[key]
                    self._to_free.append(key)
                    self._free()

    def close(self) -> None:
        if self.alive:
            with self._mutex:
                if not self._in_use:  # Unlike just closing, this is done when it returns.
                    with suppress(psycopg.Error):
                        execute(self._connection, "SELECT pg_advisory_unlock_all()")
                self._connection.close()

    def _ask(self, statement: str, key: int) -> bool:
        try:
            return self._run(statement, key)
        finally:
            self._free()

    def _free(self) -> None:
        # The garbage collector may release a lease in the middle of a statement. That one waits.
        while self._to_free and not self._in_use:
            with suppress(psycopg.Error):  # A connection that is lost holds nothing.
                self._run("SELECT pg_advisory_unlock(?::bigint)", self._to_free.popleft())

    def _run(self, statement: str, key: int) -> bool:
        try:
            self._in_use = True
            return bool(execute(self._connection, statement, (key,))[0][0])
        finally:
            self._in_use = False


class AdvisoryLease:
    __slots__ = ("_claim", "_key", "is_hurried", "session", "thread")

    def __init__(self, session: LockSession, thread: str, key: int) -> None:
        self.session, self.thread, self._key, self._claim = session, thread, key, object()
        self.is_hurried = False

    def take(self) -> bool:
        return self.session.take(self._key, self._claim)

    def is_held(self) -> bool:
        return self.session.holds(self._key, self._claim)

    def release(self) -> None:
        self.session.give_up(self._key, self._claim)

    __del__ = release


class AdvisoryLocks:
    """Hands out leases, on a new session whenever the last one has died."""

    def __init__(self, server: Server, log_id: int) -> None:
        self._server, self._log_id = server, log_id
        self._session: LockSession | None = None
        self._mutexes: dict[int, threading.Lock] = {}  # By process, as a fork may copy a held one.

    def lock(self, thread: str) -> AdvisoryLease:
        failure = None
        for _ in sql.pauses(self._server.timeout, 0.2, at_least=2):
            lease = None
            try:
                lease = AdvisoryLease(self._current(), thread, lock_key(self._log_id, thread))
                if lease.take():
                    return lease
                raise sql.thread_busy(thread)
            except FAILURES as error:
                if lease and lease.session.alive:
                    lease.release()
                    raise self._server.explain(error) from error
                failure = error
        raise self._server.unreachable(failure) from failure

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _current(self) -> LockSession:
        with self._mutexes.setdefault(os.getpid(), threading.Lock()):
            if self._session is None or not self._session.alive:
                self._session = LockSession(self._server.connect())
            return self._session

"""Keeping SQLite's locks in force when this process copies or reads the log's files.

SQLite uses POSIX locks, so a `shutil.copy` of a live log drops them (see `byte_locks`). The next
process to close the log then takes itself for the last user and deletes the WAL, and whatever we
commit afterwards goes to a file with no name. SQLite notices none of this.

So each log file that a process has open gets a guard, which locks the same bytes as SQLite does:
https://sqlite.org/walformat.html. With OFD locks, that is enough. Without them the guard's locks
are dropped too, so around each use it takes them again, and stops if the WAL was deleted meanwhile.
"""

import os
import sqlite3
import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Final

from eventpregel.log.files import create_private, guarded, identity
from eventpregel.log.sql import pauses
from eventpregel.log.sqlite import byte_locks
from eventpregel.log.sqlite.byte_locks import drop, take

if sys.platform != "win32":
    import fcntl

# Bytes of the database.
_SHARED: Final = 0x40000002, 510  # While another holds these, no connection deletes the WAL.
_CLOSING: Final = 0x40000200  # Our own: held while a process may be deleting the WAL.
_MODE, _WAL_MODE = 18, b"\2"  # Not a lock, but the header's journal mode.

# Bytes of the -shm file.
_IN_USE: Final = 128  # While another holds this, no connection resets the file.
_READ_0: Final = 123  # While another holds this, no connection checkpoints.

_LONGEST_RESET: Final = 1.0  # In seconds. Whoever keeps the turn for longer is writing.
_OPEN_WAL: Final = "PRAGMA schema_version"  # Any read makes a connection open -wal and -shm.


class LocksLostError(OSError):
    """Another process found the log unlocked, and acted as its only user."""


class Guard:
    """What a connection tells its guard. This one does nothing: some connections need none."""

    def hold(self, user: object, connection: sqlite3.Connection, timeout: float) -> None:
        """Take the locks, if the file is in WAL mode. Raises `BlockingIOError` if it is busy."""

    def check(self) -> None:
        """Raise `LocksLostError` if the connections can no longer be trusted."""

    def fd(self) -> int:
        """The file's descriptor, to use while a connection is open. Closing another drops locks."""
        raise PermissionError("the file is read-only")

    def begin_read(self, user: object, timeout: float) -> None: ...

    def end_read(self, user: object) -> None: ...

    def begin_write(self) -> None: ...

    def end_write(self) -> None: ...

    def leave(self, user: object, connection: sqlite3.Connection | None) -> None:
        """Close a connection."""
        if connection is not None:
            connection.close()
        _close_unused()


NO_GUARD: Final = Guard()


class _FileGuard(Guard, ABC):
    """Shared by this process's connections to one file, as SQLite's own locks are."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.users: set[object] = set()
        self.fds = {"": os.open(path, os.O_RDWR)}  # by the suffix of their file
        self._mutex = threading.RLock()
        self._holders: set[object] = set()  # The users whose connection has the WAL open.

    def hold(self, user: object, connection: sqlite3.Connection, timeout: float) -> None:
        with self._mutex:
            self.check()
            if user in self._holders:
                return
            if self._holders:
                connection.execute(_OPEN_WAL).fetchall()
            elif self._is_in_wal_mode(connection):
                self._first_open(connection, timeout)
            else:
                return
            self._holders.add(user)

    def fd(self) -> int:
        return self.fds[""]

    def _is_in_wal_mode(self, connection: sqlite3.Connection) -> bool:
        def header_says_so() -> bool:
            return os.pread(self.fds[""], 1, _MODE) == _WAL_MODE

        # A process died while it switched the mode. To undo that, SQLite needs the file unlocked.
        if header_says_so() and os.path.exists(self.path + "-journal"):
            connection.execute(_OPEN_WAL).fetchall()
        return header_says_so()

    def leave(self, user: object, connection: sqlite3.Connection | None) -> None:
        with self._mutex, ExitStack() as after:
            after.callback(self.users.discard, user)
            after.callback(self._holders.discard, user)
            if self._holders <= {user}:
                self._before_last_close(after)
            if connection is not None:
                connection.close()
        _close_unused()

    def _first_open(self, connection: sqlite3.Connection, timeout: float) -> None:
        _wait_for(self._take_database, timeout)
        connection.execute(_OPEN_WAL).fetchall()
        self._open("-shm")
        _wait_for(self._take_shm, timeout)

    @abstractmethod
    def _before_last_close(self, after: ExitStack) -> None: ...

    def _take_database(self) -> bool:
        return take(self.fds[""], *_SHARED, shared=True)

    def _take_shm(self) -> bool:
        return take(self.fds["-shm"], _IN_USE, shared=True)

    def _open(self, suffix: str) -> None:
        old = self.fds.get(suffix)
        if old is None or not os.path.samestat(os.fstat(old), os.stat(self.path + suffix)):
            self.fds[suffix] = os.open(self.path + suffix, os.O_RDONLY)
            if old is not None:
                os.close(old)


class _OfdGuard(_FileGuard):
    """Holds locks that no other descriptor's closing can drop."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._readers: set[object] = set()

    def begin_read(self, user: object, timeout: float) -> None:
        """Hold off checkpoints, which could overwrite the pages that the query has yet to read."""
        with self._mutex:
            if not self._holders:
                return
            self._readers.add(user)
        if not self._take_read():
            with suppress(BlockingIOError):  # SQLite's own lock still covers the query.
                _wait_for(self._take_read, timeout)

    def end_read(self, user: object) -> None:
        with self._mutex:
            self._readers.discard(user)
            if self._holders and not self._readers:
                drop(self.fds["-shm"], _READ_0)

    def _take_read(self) -> bool:
        return take(self.fds["-shm"], _READ_0, shared=True)

    def _take_database(self) -> bool:
        return super()._take_database() and not byte_locks.is_taken(self.fds[""], _CLOSING)

    def _before_last_close(self, after: ExitStack) -> None:
        """Let SQLite find out whether it is the last user, and so may delete the WAL."""
        take(self.fds[""], _CLOSING, shared=True)
        after.callback(drop, self.fds[""], _CLOSING)
        drop(self.fds[""], *_SHARED)
        if "-shm" in self.fds:
            after.callback(drop, self.fds["-shm"], 0, _IN_USE + 1)


class _PosixGuard(_FileGuard):
    """Takes back locks that were dropped, and finds out whether it is too late.

    The locks can be dropped again at any moment, so a check alone would prove nothing. But a
    process deletes the WAL only in its last close, and resets -shm only in its first open. Those
    two and every write take turns, under a `flock` on the WAL, which a copy does not drop. So what
    a write checks at its start stays true until it has committed.
    """

    _lost = False
    _shm_size = 0

    def check(self) -> None:
        if self._is_lost():
            raise LocksLostError

    def begin_write(self) -> None:
        if self._holders and not self._take_turn():
            raise BlockingIOError
        self.check()

    def end_write(self) -> None:
        if self._holders:
            self._end_turn()

    def _take_turn(self) -> bool:
        try:
            fcntl.flock(self.fds["-wal"], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _end_turn(self) -> None:
        if "-wal" in self.fds:
            fcntl.flock(self.fds["-wal"], fcntl.LOCK_UN)

    def _first_open(self, connection: sqlite3.Connection, timeout: float) -> None:
        def take_turn_on_current_wal() -> bool:
            create_private(self.path + "-wal", like=self.path)
            try:
                self._open("-wal")
            except FileNotFoundError:
                return False
            if not (self._take_turn() and self._take_database()):
                return False
            return os.fstat(self.fds["-wal"]).st_nlink > 0

        self._lost, self._shm_size = False, 0
        try:
            _wait_for(take_turn_on_current_wal, timeout)
            super()._first_open(connection, timeout)
            self._shm_size = os.fstat(self.fds["-shm"]).st_size
        finally:
            self._end_turn()

    def _is_lost(self) -> bool:
        with self._mutex:
            if not self._holders:
                return False
            if not self._lost:
                is_locked = self._take_database() and self._take_shm()
                wal, shm = os.fstat(self.fds["-wal"]), os.fstat(self.fds["-shm"])
                was_reset = shm.st_size < self._shm_size  # To touch what was cut off would crash.
                self._lost = was_reset or not (is_locked and wal.st_nlink and shm.st_nlink)
                self._shm_size = shm.st_size
            return self._lost

    def _before_last_close(self, after: ExitStack) -> None:
        """Out of turn, or with a stale WAL, closing last could delete another's commits.

        A read-only connection deletes nothing, so then one is opened to outlast ours.
        """
        if not self._holders:
            return
        after.callback(self._end_turn)
        has_turn = self._take_turn()
        if self._is_lost() or not has_turn:
            if self._lost:  # A newcomer may be resetting -shm, which cannot be read meanwhile.
                any(self._take_turn() for _ in pauses(_LONGEST_RESET))
            with suppress(sqlite3.Error):
                last = sqlite3.connect(f"{Path(self.path).as_uri()}?mode=ro", uri=True)
                after.enter_context(closing(last)).execute(_OPEN_WAL).fetchall()


def _wait_for(attempt: Callable[[], bool], timeout: float) -> None:
    if not any(attempt() for _ in pauses(timeout)):
        raise BlockingIOError


_guards: dict[tuple[int, int], _FileGuard] = {}
_guards_mutex = threading.RLock()


def join(path: str, user: object) -> Guard:
    """The file's guard, which `user` must `leave`."""
    # A process that may not write the file commits nothing, and SQLite reads it in another way.
    if sys.platform == "win32" or not os.access(path, os.W_OK):
        return NO_GUARD
    with _guards_mutex:
        key = identity(os.stat(path))
        guard = _guards.get(key) or (_OfdGuard if byte_locks.SURVIVE_CLOSE else _PosixGuard)(path)
        if not guard.users:
            guard.path = path
        guard.users.add(user)
        _guards[key] = guard
        guarded.add(key)
        return guard


def _close_unused() -> None:
    """Close each guard that has no user, unless that would unlock a connection that is not ours."""
    with _guards_mutex:
        if unused := [key for key, guard in _guards.copy().items() if not guard.users]:
            descriptors = _descriptors()
            for key in unused:
                if descriptors[key] <= 1:
                    _close(key)


def _descriptors() -> Counter[tuple[int, int]]:
    """How many descriptors this process has of each file."""
    found: Counter[tuple[int, int]] = Counter()
    with suppress(OSError):
        for number in os.listdir("/dev/fd"):
            with suppress(OSError):  # It was closed meanwhile.
                found[identity(os.fstat(int(number)))] += 1
    return found


def _close(key: tuple[int, int]) -> None:
    guarded.discard(key)
    if guard := _guards.pop(key, None):
        for fd in guard.fds.values():
            os.close(fd)


def _start_child() -> None:
    """No connection is open during a fork, but descriptors may be, and would share their locks."""
    for key in list(_guards):
        _close(key)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_child)

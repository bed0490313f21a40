"""SQLite connections that are safe across threads and `fork`, and one that only reads."""

import atexit
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from eventpregel.log.files import create_private
from eventpregel.log.sqlite import guards

T = TypeVar("T")

_CLOCK_TICK = 2.0
"""Seconds within which two changes may leave a file with the same modification time."""


class Handle:
    """One connection, opened on demand, and used only while holding `mutex`."""

    def __init__(self, path: str | None, timeout: float, pragmas: Sequence[str] = ()) -> None:
        self.path, self.writes = path, bool(pragmas)
        self.guard = guards.NO_GUARD
        self.mutex = threading.RLock()
        self._timeout, self._pragmas = min(timeout, 2e6), pragmas
        self._connection: sqlite3.Connection | None = None
        self.is_closed = False
        with _handles_mutex:
            _handles.add(self)

    def connection(self) -> sqlite3.Connection:
        if self.is_closed:
            raise sqlite3.ProgrammingError("closed")
        if self._connection is None:
            self._connection = self._open()
        return self._connection

    def read(self, action: Callable[[sqlite3.Connection], T]) -> T:
        with self.mutex:
            connection = self.connection()
            self.guard.hold(self, connection, self._timeout)  # It may only now be in WAL mode.
            try:
                self.guard.begin_read(self, self._timeout)
                return action(connection)
            finally:
                self.guard.end_read(self)

    def disconnect(self) -> None:
        with self.mutex:
            connection, self._connection = self._connection, None
            self._close(connection)

    def close(self) -> None:
        with self.mutex:
            self.is_closed = True
            self.disconnect()

    def _open(self) -> sqlite3.Connection:
        return self._connect(self.path, "mode=rw", guarded=True)

    def _connect(
        self, path: str | None, options: str, *, guarded: bool = False
    ) -> sqlite3.Connection:
        connection = None
        try:
            if guarded and path is not None:
                self.guard = guards.join(path, self)
            connection = sqlite3.connect(
                ":memory:" if path is None else f"{Path(path).as_uri()}?{options}",
                timeout=self._timeout,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            self.guard.hold(self, connection, self._timeout)
            # Whichever connection closes last moves everyone's commits, so all must sync in full.
            for pragma in ("checkpoint_fullfsync = ON", *self._pragmas):
                connection.execute(f"PRAGMA {pragma}")
            self.guard.hold(self, connection, self._timeout)  # A pragma may have turned on the WAL.
        except BaseException:
            self._close(connection)
            raise
        return connection

    def _close(self, connection: sqlite3.Connection | None) -> None:
        guard, self.guard = self.guard, guards.NO_GUARD
        guard.leave(self, connection)


class ReadOnlyHandle(Handle):
    """Reads a file without changing it or making any file beside it.

    Even a read-only connection creates `-wal` and `-shm`. When those are absent nobody is writing,
    so the file is read as immutable, and read again if it turns out that somebody began.
    """

    def __init__(self, path: str, timeout: float) -> None:
        super().__init__(path, timeout)
        self._file = path
        self._seen: tuple[int, ...] | None = None
        self._settled = False
        self._scratch = ExitStack()

    def read(self, action: Callable[[sqlite3.Connection], T]) -> T:
        with self.mutex:
            if self._seen and not self._settled:
                self.disconnect()
            while True:
                try:
                    result = super().read(action)
                except (sqlite3.DatabaseError, FileNotFoundError):
                    if self.is_closed or self._unchanged():
                        raise
                else:
                    if self._unchanged():
                        return result
                self.disconnect()

    def disconnect(self) -> None:
        with self.mutex:
            super().disconnect()
            self._scratch.close()

    def _unchanged(self) -> bool:
        return self._seen is None or self._seen == self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        """What any writer would change, or None while SQLite's own locking is available."""
        try:
            wal = os.stat(self._file + "-wal").st_size
        except FileNotFoundError:
            wal = 0
        else:
            if os.path.exists(self._file + "-shm"):
                return None
        stat = os.stat(self._file)
        return wal, stat.st_mtime_ns, stat.st_size, stat.st_ino

    def _open(self) -> sqlite3.Connection:
        self._seen = self._stamp()
        if self._seen is None:
            return self._connect(self._file, "mode=ro", guarded=True)
        wal, modified, *_ = self._seen
        self._settled = bool(wal) or abs(time.time() - modified / 1e9) > _CLOCK_TICK
        if wal:
            return self._connect(self._private_copy(), "mode=ro")
        return self._connect(self._file, "mode=ro&immutable=1")

    def _private_copy(self) -> str:
        """For a copy made with its WAL but no `-shm`, which SQLite cannot read without making."""
        import shutil
        import tempfile

        copy = os.path.join(self._scratch.enter_context(tempfile.TemporaryDirectory()), "log")
        for suffix in ("", "-wal"):
            create_private(copy + suffix)
            shutil.copyfile(self._file + suffix, copy + suffix)
        return copy


# SQLite remembers per process which file locks it holds, and a child inherits the memory but not
# the locks. Even its new connections would go unseen, and the parent could delete the WAL under
# them. So no connection to a file is open at the moment of a fork.
_handles: weakref.WeakSet[Handle] = weakref.WeakSet()
_handles_mutex = threading.RLock()
_paused = ExitStack()


@atexit.register
def _disconnect_at_exit() -> None:
    """Left to the interpreter, a guarded connection would close without emptying its WAL."""
    with _handles_mutex:
        handles = [handle for handle in _handles if handle.path is not None]
    for handle in handles:
        if handle.mutex.acquire(blocking=False):
            try:
                handle.disconnect()
            finally:
                handle.mutex.release()


def _before_fork() -> None:
    _handles_mutex.acquire()
    _paused.callback(_handles_mutex.release)
    for handle in sorted(_handles, key=lambda handle: not handle.writes):  # A writer may read.
        _paused.enter_context(handle.mutex)
        if handle.path is not None:
            handle.disconnect()


def _after_fork() -> None:
    _paused.pop_all().close()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

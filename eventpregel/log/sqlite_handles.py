"""SQLite connections that are safe across threads and `fork`, and one that leaves no trace."""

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

T = TypeVar("T")

_CLOCK_TICK = 2.0
"""Seconds within which two changes may leave a file with the same modification time."""


class Handle:
    """One connection, opened on demand, and used only while holding `mutex`."""

    def __init__(self, path: str | None, timeout: float, pragmas: Sequence[str] = ()) -> None:
        self.path, self.writes = path, bool(pragmas)
        self.creates = False  # Whether the next connection may make the file.
        self.mutex = threading.RLock()
        self._timeout, self._pragmas = min(timeout, 2e6), pragmas
        self._connection: sqlite3.Connection | None = None
        self._retired = False
        with _handles_mutex:
            _handles.add(self)

    def connection(self) -> sqlite3.Connection:
        if self._retired:
            raise sqlite3.ProgrammingError("closed")
        if self._connection is None:
            self._connection = self._open()
        return self._connection

    def read(self, action: Callable[[sqlite3.Connection], T]) -> T:
        with self.mutex:
            return action(self.connection())

    def disconnect(self) -> None:
        with self.mutex:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def close(self) -> None:
        with self.mutex:
            self._retired = True
            self.disconnect()

    def _open(self) -> sqlite3.Connection:
        connection = self._connect(self.path, "mode=rwc" if self.creates else "mode=rw")
        self.creates = False
        return connection

    def _connect(self, path: str | None, options: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            ":memory:" if path is None else f"{Path(path).as_uri()}?{options}",
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            for pragma in self._pragmas:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection


class Onlooker(Handle):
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
                    result = action(self.connection())
                except (sqlite3.DatabaseError, FileNotFoundError):
                    if self._retired or self._unchanged():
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
            return self._connect(self._file, "mode=ro")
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
            shutil.copyfile(self._file + suffix, copy + suffix)
        return copy


# SQLite remembers per process which file locks it holds, and a child inherits the memory but not
# the locks. Even its new connections would go unseen, and the parent could delete the WAL under
# them. So no connection to a file is open at the moment of a fork.
_handles: weakref.WeakSet[Handle] = weakref.WeakSet()
_handles_mutex = threading.RLock()
_paused = ExitStack()


def open_paths() -> set[str]:
    """The files to which this process has a connection."""
    with _handles_mutex:
        return {handle.path for handle in _handles if handle.path and handle._connection}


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

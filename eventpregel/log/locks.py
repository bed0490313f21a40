"""Locks that die with their process: single bytes of one empty file beside the database.

Byte 0 is the turn to write. A thread has two bytes, found from its name. Whoever gets the first
owns the thread, and then takes the second. Onlookers try only the second, so they can delay an
owner for an instant but never turn one away.

The system grants these locks to a process, and drops them all when it closes any descriptor of the
file. So a process opens the file once, and settles its own contests in memory.
"""

import errno
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256

_TURN = 0

if sys.platform == "win32":
    import msvcrt

    def _take(fd: int, byte: int, shared: bool) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)

    def _drop(fd: int, byte: int) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        with suppress(PermissionError):  # It was not locked.
            msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _take(fd: int, byte: int, shared: bool) -> None:
        fcntl.lockf(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, byte)

    def _drop(fd: int, byte: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, byte)


class Locks:
    """This process's locks on one database. With no file, there are no other processes."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = fd
        self.users = 0
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        # Reentrant, because the garbage collector may release a lease at any point.
        self._mutex = threading.RLock()
        self.holders: dict[str, tuple[object]] = {}
        self.writer: int | None = None

    def take(self, thread: str, claim: tuple[object]) -> bool:
        byte = _first_byte(thread)
        with self._mutex:
            if self.holders.setdefault(thread, claim) is not claim:
                return False
            if not self._try(byte):
                del self.holders[thread]
                return False
            while not self._try(byte + 1):
                time.sleep(0.0001)
            return True

    def give_up(self, thread: str, claim: tuple[object]) -> None:
        with self._mutex:
            if self.holders.get(thread) is claim:
                byte = _first_byte(thread)
                self._free(byte + 1)
                self._free(byte)
                del self.holders[thread]

    def give_up_all(self, owner: object) -> None:
        for thread, claim in self.holders.copy().items():
            if claim[0] is owner:
                self.give_up(thread, claim)

    def is_taken(self, thread: str) -> bool:
        byte = _first_byte(thread) + 1
        with self._mutex:
            if thread in self.holders:
                return True
            try:
                return not self._try(byte, shared=True)
            finally:
                self._free(byte)

    def take_turn(self) -> bool:
        """Try for the turn to write. Whatever the answer, `end_turn` must follow."""
        with self._mutex:
            if self.writer is not None:
                return False
            self.writer = threading.get_ident()
            return self._try(_TURN)

    def end_turn(self) -> None:
        with self._mutex:
            if self.writer == threading.get_ident():
                self.writer = None
                self._free(_TURN)

    def _try(self, byte: int, *, shared: bool = False) -> bool:
        try:
            if self.fd is not None:
                _take(self.fd, byte, shared)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def _free(self, byte: int) -> None:
        if self.fd is not None:
            _drop(self.fd, byte)


class FileLease:
    """A claim on a thread, good while `Locks` lists it. A forked child's copy is not."""

    __slots__ = ("claim", "locks", "thread")

    def __init__(self, locks: Locks, thread: str, owner: object) -> None:
        self.locks, self.thread, self.claim = locks, thread, (owner,)

    def release(self) -> None:
        if self.locks.holders.get(self.thread) is self.claim:
            self.locks.give_up(self.thread, self.claim)

    __del__ = release


@lru_cache(maxsize=256)
def _first_byte(thread: str) -> int:
    digest = sha256(thread.encode(errors="surrogatepass")).digest()
    return 2 + 2 * (int.from_bytes(digest[:8]) >> 4)


_all: weakref.WeakSet[Locks] = weakref.WeakSet()
_files: dict[tuple[int, int], Locks] = {}
_files_mutex = threading.RLock()


def attach(database: str, *, write: bool) -> Locks:
    """The locks of the database at this real path. Only a writer creates their file."""
    path = database + "-lock"
    with _files_mutex:
        try:
            locks = _files.get(identity(os.stat(path)))
        except FileNotFoundError:
            locks = None
        if locks is None:
            fd = _open(path, database, write)
            locks = _files[identity(os.fstat(fd))] = Locks(fd)
        locks.users += 1
        return locks


def detach(locks: Locks) -> None:
    with _files_mutex:
        locks.users -= 1
        if locks.fd is not None and not locks.users:
            fd, locks.fd = locks.fd, None
            del _files[identity(os.fstat(fd))]
            os.close(fd)


def peek(database: str, thread: str) -> bool:
    """Whether a thread is taken, for a reader that must not create the file."""
    try:
        locks = attach(database, write=False)
    except FileNotFoundError:
        return False
    try:
        return locks.is_taken(thread)
    finally:
        detach(locks)


def _open(path: str, database: str, write: bool) -> int:
    if not write:
        try:
            return os.open(path, os.O_RDWR)  # A writer in this process may come to share it.
        except OSError:
            return os.open(path, os.O_RDONLY)
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        return os.open(path, os.O_RDWR)
    if sys.platform != "win32":
        with suppress(OSError):  # Whoever may write the database must be able to lock it.
            like = os.stat(database)
            os.fchmod(fd, like.st_mode & 0o666)
            os.fchown(fd, like.st_uid, like.st_gid)
    return fd


def identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino


def _start_child() -> None:
    global _files_mutex
    _files_mutex = threading.RLock()
    for locks in _all:
        locks.reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_child)

"""Locks that die with their process: single bytes of one empty file beside the database.

Byte 0 is the turn to write. A thread has two bytes, found from its name. Whoever gets the first
owns the thread, and then takes the second. Readers try only the second, so they can delay an
owner for an instant but never turn one away.

A process opens the file once, and settles its own contests in memory.
"""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256

from eventpregel.log.files import create_private, identity
from eventpregel.log.sqlite import byte_locks

_TURN = 0


class Locks:
    """This process's locks on one database. With no file, there are no other processes."""

    def __init__(self, path: str | None = None, fd: int | None = None) -> None:
        self.path, self.fd = path, fd
        self.users = 0
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        # Reentrant, because the garbage collector may release a lease at any point.
        self._mutex = threading.RLock()
        self.holders: dict[str, tuple[object]] = {}
        self.writer: int | None = None

    def take(self, thread: str, claim: tuple[object]) -> bool:
        with self._mutex:
            if self.holders.setdefault(thread, claim) is not claim:
                return False
            if self.lock_bytes(thread):
                return True
            del self.holders[thread]
            return False

    def lock_bytes(self, thread: str) -> bool:
        """Take a thread from other processes. Done again, it restores a lock that was dropped."""
        byte = _first_byte(thread)
        with self._mutex:
            if not self._try(byte):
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
        if self.fd is None:
            if self.path is None:
                return True
            with _files_mutex:  # This is a forked child.
                self.fd = _open(self.path, write=False)
        return byte_locks.take(self.fd, byte, shared=shared)

    def _free(self, byte: int) -> None:
        if self.fd is not None:
            byte_locks.drop(self.fd, byte)

    def close_file(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


class FileLease:
    """A claim on a thread, good while `Locks` lists it. A forked child's copy is not."""

    __slots__ = ("claim", "is_hurried", "locks", "thread")

    def __init__(self, locks: Locks, thread: str, owner: object) -> None:
        self.locks, self.thread, self.claim = locks, thread, (owner,)
        self.is_hurried = False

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
    """The locks of the database at this real path. A writer creates both files, if need be."""
    path = database + "-lock"
    with _files_mutex:
        if write:  # In here, so that closing a new file drops no lock of another thread.
            create_private(database)
            create_private(path, like=database)
        key = identity(os.stat(path))
        locks = _files.get(key)
        # With no descriptor to keep it, a file may be gone and its identity given to another.
        if locks is None or (locks.fd is None and locks.path != path):
            locks = _files[key] = Locks(path, _open(path, write=write))
        locks.users += 1
        return locks


def detach(locks: Locks) -> None:
    with _files_mutex:
        locks.users -= 1
        if not locks.users:
            for key in [key for key, each in _files.copy().items() if each is locks]:
                del _files[key]
            locks.path = None
            locks.close_file()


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


def _open(path: str, *, write: bool) -> int:
    if not write:
        with suppress(OSError):
            return os.open(path, os.O_RDWR)  # A writer in this process may come to share it.
    return os.open(path, os.O_RDWR if write else os.O_RDONLY)


def _start_child() -> None:
    """Let go of the parent's descriptors, through which its locks would outlive it."""
    _files_mutex.release()
    for locks in _all:
        locks.reset()
        locks.close_file()


if sys.platform != "win32":
    os.register_at_fork(
        before=_files_mutex.acquire,
        after_in_parent=_files_mutex.release,
        after_in_child=_start_child,
    )

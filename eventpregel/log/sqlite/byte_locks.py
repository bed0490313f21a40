"""The system's locks on ranges of a file's bytes. None of these calls waits.

A POSIX lock belongs to a process, which loses it on closing *any* descriptor of the file: a
`shutil.copy` is enough. Linux's open file description (OFD) locks belong to the descriptor that
took them, as Windows's do, so they are used where they exist. The two kinds exclude each other,
even within one process. A forked child shares its parent's OFD locks, until it closes the file.
"""

import errno
import os
import struct
import sys
from contextlib import suppress
from typing import Final

_FLOCK: Final = struct.Struct("hhqqi0q")
"""Linux's `struct flock`: type, whence, start, length, process id."""


def _has_ofd_locks() -> bool:
    if sys.platform != "linux":
        return False
    try:
        with open(os.devnull, "rb") as file:
            is_taken(file.fileno(), 0)
    except OSError as error:  # Some sandboxes lack them.
        return error.errno != errno.EINVAL
    return True


def take(fd: int, start: int, length: int = 1, *, shared: bool = False) -> bool:
    """Lock these bytes, or return False if another holds them."""
    try:
        _take(fd, start, length, shared)
    except (BlockingIOError, PermissionError):
        return False
    return True


if sys.platform == "win32":
    import msvcrt

    def _take(fd: int, start: int, length: int, shared: bool) -> None:
        os.lseek(fd, start, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK, length)

    def drop(fd: int, start: int, length: int = 1) -> None:
        os.lseek(fd, start, os.SEEK_SET)
        with suppress(PermissionError):  # It was not locked.
            msvcrt.locking(fd, msvcrt.LK_UNLCK, length)

else:
    import fcntl

    def _take(fd: int, start: int, length: int, shared: bool) -> None:
        if SURVIVE_CLOSE:
            kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
        else:
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.lockf(fd, kind | fcntl.LOCK_NB, length, start)

    def drop(fd: int, start: int, length: int = 1) -> None:
        if SURVIVE_CLOSE:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, start, length, 0))
        else:
            fcntl.lockf(fd, fcntl.LOCK_UN, length, start)

    def is_taken(fd: int, byte: int) -> bool:
        """Whether this byte is locked other than through `fd`. Needs OFD locks."""
        found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


SURVIVE_CLOSE = sys.platform == "win32" or _has_ofd_locks()
"""Whether a lock outlasts the closing of another descriptor of its file."""

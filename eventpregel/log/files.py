"""Telling what a path holds, and creating files that only their owner can read."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Final, Literal, TypeAlias

Path: TypeAlias = str | os.PathLike[str]

GZIP: Final = b"\x1f\x8b"

ARCHIVE_MARK: Final = "eventpregel-archive"
"""An empty file that tells an archive from another folder, such as a mount point with no disk."""

guarded: Final[set[tuple[int, int]]] = set()
"""The `identity` of each log file that this process has open. `sqlite.guards` keeps it."""


def require(file: object, use: Literal["read", "write"]) -> None:
    """Refuse what is neither a path nor an open text file."""
    is_binary = isinstance(file, io.RawIOBase | io.BufferedIOBase)
    if is_binary or not (isinstance(file, str | os.PathLike) or hasattr(file, use)):
        raise TypeError(
            f"Expected a file to {use}, not {type(file).__name__}. Give its path, as a str or a"
            " Path, or a file that is open in text mode."
        )


def private(path: Path, flags: int) -> int:
    """An `opener` that creates its file with mode 0600."""
    return os.open(path, flags, 0o600)


def create_private(path: Path, *, like: Path | None = None) -> None:
    """Create an empty file unless there is one: private, or open to the users of `like`."""
    with suppress(FileExistsError), open(path, "xb", opener=private) as file:
        if like is not None:
            copy_access(like, file.fileno())


@contextmanager
def drafted(path: str, draft: str | None = None) -> Iterator[str]:
    """A name to write under. That file replaces `path` if the block succeeds, and else goes."""
    folder = os.path.dirname(os.path.abspath(path))
    draft = draft or os.path.join(folder, f".eventpregel-{os.urandom(6).hex()}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        for each in draft, f"{draft}-journal":  # SQLite may leave one beside it.
            with suppress(OSError):
                os.unlink(each)


def copy_access(model: Path, fd: int) -> None:
    """Give an open file the mode, group and owner of `model`, as far as the system allows."""
    if sys.platform != "win32":
        with suppress(OSError):
            stat = os.stat(model)
            os.fchmod(fd, stat.st_mode & 0o777)
            os.fchown(fd, stat.st_uid if os.geteuid() == 0 else -1, stat.st_gid)


def sync(fd: int) -> None:
    """Put a file on the disk itself. On macOS, `fsync` stops at the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # A network's file systems have no such cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    os.fsync(fd)


def sync_folder(folder: str) -> None:
    if sys.platform != "win32":  # There, a folder cannot be opened.
        fd = os.open(folder, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino


def may_be_open(path: Path) -> bool:
    """Whether SQLite may have this file open. If so, reading it could drop SQLite's locks."""
    if os.path.exists(os.path.realpath(path) + "-shm"):
        return True
    return os.path.exists(path) and identity(os.stat(path)) in guarded  # A hard link has no -shm.


def is_among(path: Path, others: Iterable[str]) -> bool:
    """Whether this is one of those files, by whatever name."""
    return os.path.exists(path) and any(
        os.path.exists(other) and os.path.samefile(other, path) for other in others
    )


def is_database(path: Path) -> bool:
    return os.path.isfile(path) and (may_be_open(path) or _start(path)[:16] == b"SQLite format 3\0")


def is_archive(path: Path) -> bool:
    return os.path.isfile(os.path.join(path, ARCHIVE_MARK))


def is_export(path: Path) -> bool:
    """Whether this names an exported thread, rather than a database or nothing."""
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)  # a pipe
    if is_database(path):
        return False
    if (start := _start(path)).startswith(GZIP):
        return True
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    return text.startswith("{") or os.fspath(path).lower().endswith((".jsonl", ".ndjson", ".json"))


def _start(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(256)
    except OSError:  # The caller gets the error when it opens the file.
        return b""


def shown(path: Path) -> str:
    """A path as a message may give it: one that is really a URL may hold a password."""
    text = os.fspath(path)
    return "that URL" if re.match(r"\s*\w[\w+.-]+:/.*@|.*\bpassword=", text, re.I) else text

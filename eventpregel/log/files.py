"""Telling what a path holds, without harm to a database that is open.

Closing any descriptor of a file drops all the locks that the process has on it, SQLite's included.
Another process would then take itself for the last user, and delete the WAL with its commits. So a
path that a user gives is put to `is_database` before it is opened as a file.
"""

import io
import json
import os
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

Path: TypeAlias = str | os.PathLike[str]


def require(file: object, use: Literal["read", "write"]) -> None:
    """Refuse what is neither a path nor an open text file."""
    is_binary = isinstance(file, io.RawIOBase | io.BufferedIOBase)
    if is_binary or not (isinstance(file, str | os.PathLike) or hasattr(file, use)):
        raise TypeError(
            f"Expected a file to {use}, not {type(file).__name__}. Give its path, as a str or a"
            " Path, or a file that is open in text mode."
        )


def may_be_open(path: Path) -> bool:
    """Whether SQLite may have this file open, here or elsewhere."""
    from eventpregel.log.sqlite_handles import open_paths

    if os.path.exists(os.path.realpath(path) + "-shm"):
        return True
    # A hard link has no -shm beside it.
    return is_among(path, open_paths())


def is_among(path: Path, others: Iterable[str]) -> bool:
    """Whether this is one of those files, by whatever name."""
    return os.path.exists(path) and any(
        os.path.exists(other) and os.path.samefile(other, path) for other in others
    )


def is_database(path: Path) -> bool:
    return os.path.isfile(path) and (may_be_open(path) or _start(path)[:16] == b"SQLite format 3\0")


def is_export(path: Path) -> bool:
    """Whether this names an exported thread, rather than a database or nothing."""
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)  # a pipe
    if is_database(path):
        return False
    start = _start(path)
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    return text.startswith("{") or os.fspath(path).lower().endswith((".jsonl", ".ndjson", ".json"))


def _start(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(256)
    except OSError:  # Whoever opens it in earnest will say why.
        return b""


def shown(path: Path) -> str:
    """A path as a message may give it: one that is really a URL may hold a password."""
    text = os.fspath(path)
    return "that URL" if re.match(r"\s*\w[\w+.-]+:/.*@|.*\bpassword=", text, re.I) else text

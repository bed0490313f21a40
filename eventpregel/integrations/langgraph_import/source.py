"""A saver's rows, and how those of a `SqliteSaver` file are read from a private copy."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final, NamedTuple

from eventpregel.core.errors import LogError
from eventpregel.log import files

SENDS: Final = "__pregel_tasks"
DAMAGE: Final = (sqlite3.DatabaseError, AttributeError, LookupError, TypeError, ValueError)

_PARTS: Final = ("", "-wal", "-journal")
_COPY_TRIES: Final = 3


class Uncarried(Exception):
    """Why a thread cannot be brought over."""


class Blob(NamedTuple):
    format: str
    data: bytes


class Loaded(NamedTuple):
    """In place of a blob whose value had to be mended."""

    value: Any


class SavedCheckpoint(NamedTuple):
    """A checkpoint without its content."""

    ns: str
    id: str
    parent: str | None
    metadata: dict[str, Any]


class SavedWrite(NamedTuple):
    task: str
    path: str  # empty in files from before langgraph-checkpoint-sqlite kept it
    position: int
    channel: str
    blob: Blob | Loaded


class Source(ABC):
    edges: set[tuple[str, str]] | None = None  # Kept here, since it takes a look at every thread.

    @abstractmethod
    def threads(self) -> list[str]: ...

    @abstractmethod
    def stored_items(self) -> int:
        """How many items a LangGraph store keeps in the same database."""

    @abstractmethod
    def entries(self, thread: str) -> list[SavedCheckpoint]:
        """Oldest first: an id begins with its time."""

    @abstractmethod
    def checkpoint(self, thread: str, entry: SavedCheckpoint, load: Callable[[Blob], Any]) -> Any:
        """Its content, with each blob put through `load`."""

    @abstractmethod
    def writes(self, thread: str, entry: SavedCheckpoint) -> list[SavedWrite]:
        """In the order in which they were made."""

    def fingerprint(self, thread: str) -> str:
        """Changes when the thread moves on, even if only by an answer."""
        entries = self.entries(thread)
        last = {entry.ns: entry for entry in entries}.values()
        facts = [entry.id for entry in entries], [self.writes(thread, entry) for entry in last]
        return sha256(json.dumps(facts, default=bytes.hex).encode()).hexdigest()[:32]


class SaverFile(Source):
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._query = connection.execute
        columns = {row[1] for row in self._query("PRAGMA table_info(writes)")}
        self._path = "task_path" if "task_path" in columns else "''"
        self._query("SELECT checkpoint, channel FROM checkpoints, writes LIMIT 0")  # Or fail now.

    def threads(self) -> list[str]:
        found = self._query("SELECT DISTINCT thread_id FROM checkpoints ORDER BY 1")
        return [thread for (thread,) in found]

    def stored_items(self) -> int:
        if not self._query("PRAGMA table_info(store)").fetchall():
            return 0
        return int(self._query("SELECT count(*) FROM store").fetchone()[0])

    def entries(self, thread: str) -> list[SavedCheckpoint]:
        rows = self._query(
            "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints"
            " WHERE thread_id = ? ORDER BY checkpoint_id",
            (thread,),
        )
        return [SavedCheckpoint._make((*row[:3], json.loads(row[3] or "{}"))) for row in rows]

    def checkpoint(self, thread: str, entry: SavedCheckpoint, load: Callable[[Blob], Any]) -> Any:
        rows = self._query(
            "SELECT type, checkpoint FROM checkpoints"
            " WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?",
            (thread, entry.ns, entry.id),
        )
        return load(Blob(*rows.fetchone()))

    def writes(self, thread: str, entry: SavedCheckpoint) -> list[SavedWrite]:
        rows = self._query(
            f"SELECT task_id, {self._path}, idx, channel, type, value FROM writes"
            " WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? ORDER BY rowid",
            (thread, entry.ns, entry.id),
        )
        return [SavedWrite._make((*row[:4], Blob(*row[4:]))) for row in rows]


@contextmanager
def open_file(path: Path) -> Iterator[SaverFile]:
    """Even a read-only connection writes to the files beside a database, so a copy is opened."""
    if not path.is_file():
        raise LogError(
            f"There is no file {files.shown(path)}. Give the path of a SqliteSaver database,"
            " or the postgresql:// URL of a PostgresSaver's."
        )
    with TemporaryDirectory(prefix="eventpregel-") as folder:
        copy = Path(folder, "source.db")
        _copy(path.resolve(), copy)
        with closing(sqlite3.connect(copy)) as connection:
            try:
                source = SaverFile(connection)
                source.threads()
            except sqlite3.DatabaseError as error:
                raise LogError(
                    f"{path} is not a database of LangGraph's SqliteSaver, or is damaged ({error})."
                    " The old file comes first, and the log second."
                ) from None
            yield source


def _copy(path: Path, target: Path) -> None:
    copy = _copy_elsewhere if files.may_be_open(path) else shutil.copyfile
    for _ in range(_COPY_TRIES):
        before = _stamps(path)
        try:
            for part in _PARTS:
                Path(f"{target}{part}").unlink(missing_ok=True)
                if part in before:
                    files.create_private(f"{target}{part}")
                    copy(f"{path}{part}", f"{target}{part}")
        except FileNotFoundError:
            continue
        except OSError as error:
            raise LogError(
                f"Cannot copy {path} to {target.parent}, to read it there: {error.strerror}."
                " Check that it is readable, and that TMPDIR names a disk with room for it."
            ) from None
        if _stamps(path) == before:
            return
    raise LogError(f"{path} keeps changing. Stop the program that writes to it, and try again.")


def _copy_elsewhere(source: str, target: str) -> None:
    """In another process, since this one may be the saver's, and would lose its locks."""
    code = "import shutil, sys\ntry: shutil.copyfile(*sys.argv[1:])\n"
    code += "except OSError as error: sys.exit(error.errno)"
    if status := subprocess.call([sys.executable, "-IS", "-c", code, source, target]):
        raise OSError(status, os.strerror(status))


def _stamps(path: Path) -> dict[str, tuple[int, int]]:
    stamps = {}
    for part in _PARTS:
        with suppress(FileNotFoundError):
            stat = Path(f"{path}{part}").stat()
            stamps[part] = stat.st_size, stat.st_mtime_ns
    return stamps

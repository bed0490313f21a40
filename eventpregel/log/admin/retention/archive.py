"""An archive: a folder with a compressed export for each thread, in a file found from its name.

So one thread is read, replaced or erased without touching another, whatever the archive's size.
"""

import gzip
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from glob import escape, glob
from hashlib import sha256
from typing import Final, TypeAlias

import attrs

from eventpregel.core.errors import CorruptLogError, LogError, UnknownThreadError
from eventpregel.log import archived, files
from eventpregel.log.admin.deletions import Deletions
from eventpregel.log.admin.exports.jsonlines import JsonLinesReader
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.parsing import Contents, inspect
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.database import QUEUES, RESERVED, Database

Folders: TypeAlias = files.Path | Sequence[files.Path]

_SUFFIX: Final = ".jsonl.gz"
_DRAFT: Final = ".tmp"


def _real(path: files.Path) -> str:
    return os.path.realpath(os.path.expanduser(path))


@attrs.frozen
class Archive:
    folder: str = attrs.field(converter=_real)

    def exists(self) -> bool:
        return files.is_archive(self.folder)

    def create(self) -> None:
        with self._writing():
            if not os.path.isdir(self.folder):
                os.mkdir(self.folder, 0o700)
            files.create_private(os.path.join(self.folder, files.ARCHIVE_MARK))
            files.sync_folder(os.path.dirname(self.folder))

    def path(self, thread: str) -> str:
        """The start of the name is for people. Its digest tells threads apart on any disk."""
        start = re.sub(r"^-|[^\w-]", "_", thread[:60], flags=re.ASCII)
        return os.path.join(
            self.folder, f"{start}-{sha256(thread.encode()).hexdigest()[:24]}{_SUFFIX}"
        )

    def has(self, thread: str) -> bool:
        return os.path.exists(self.path(thread))

    def inspect(self, database: Database, thread: str, suffix: str = "") -> Contents:
        """Verify a thread's file."""
        path = self.path(thread) + suffix
        if (contents := inspect(database, path)).head.thread != thread:
            raise CorruptLogError(f"{path} holds another thread than {thread!r}. Restore it.")
        return contents

    def write(self, database: Database, thread: str) -> Contents:
        """Give the thread's file its name, once it is synced and has been read back."""
        path = self.path(thread)
        # The draft's name is fixed, so that `remove` finds one that a kill has left.
        with self._writing(), files.drafted(path, path + _DRAFT) as draft:
            with open(draft, "wb", opener=files.private) as raw:
                packed = gzip.GzipFile("", "wb", 6, raw, mtime=0)
                with io.TextIOWrapper(packed, "utf-8", newline="\n") as text:
                    export(database, thread, text)
                raw.flush()
                files.sync(raw.fileno())
            return self.inspect(database, thread, _DRAFT)

    def remove(self, thread: str) -> bool:
        """Whether there was a file to remove."""
        found = list(filter(os.path.exists, (self.path(thread) + end for end in (_DRAFT, ""))))
        with self._writing():
            for path in found:
                os.unlink(path)
        return bool(found)

    def sync(self) -> None:
        """Make the files that were named or removed stay so after a power cut."""
        with self._writing():
            files.sync_folder(self.folder)

    def restore(
        self,
        database: Database,
        threads: Iterable[str] | None = None,
        *,
        force: bool = False,
        scratch: bool = False,
    ) -> list[str]:
        """Load these threads, or all, each after its ancestors. Returns the names in that order.

        A fork's own file has only a part of each ancestor, which could pass for unfinished work.
        """
        if threads is None:
            # This skips hidden files, such as the `._NAME` that macOS adds to a copy.
            paths = sorted(glob(os.path.join(escape(self.folder), f"*{_SUFFIX}")))
        else:
            paths = [path for thread in threads for path in self._required(thread)]
        deletions, done = Deletions(database), set()
        loaded: dict[str, None] = {}
        for path in paths:
            ancestors = [p for name in self._ancestors(database, path) for p in self._files(name)]
            for each in (*ancestors, path):
                if each not in done:
                    done.add(each)
                    found = load(database, each, force=force, scratch=scratch, known=deletions)
                    loaded |= dict.fromkeys(found)
        return [name for name in loaded if not name.startswith(RESERVED)]

    def _ancestors(self, database: Database, path: str) -> list[str]:
        """The threads that come before a file's own, oldest first."""
        found: dict[str, None] = {}
        with closing(JsonLinesReader(database, path, "export")) as reader:
            own = reader.header().get("thread")
            if self.path(str(own)) != path:
                raise reader.fault(f"the file's name is not that of its thread, {own!r}")
            for _, fields in reader.records():
                reader.require(fields, thread=str)
                if fields["thread"] == own:
                    break
                found[fields["thread"]] = None
        return list(found)

    def _files(self, thread: str) -> list[str]:
        return [self.path(part) for part in parts_of(thread) if self.has(part)]

    def _required(self, thread: str) -> list[str]:
        if not (found := self._files(thread)):
            raise UnknownThreadError(f"The archive {self.folder} has no thread {thread!r}.")
        return found

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LogError(
                f"Cannot write to the archive {self.folder}: {error.strerror or error}. Check the"
                " path, its permissions and the disk's space, then try again."
            ) from error


def parts_of(thread: str) -> tuple[str, str]:
    """A thread and its queue, which leave the log together. Either may exist without the other."""
    return thread, QUEUES + thread


def holder(database: Database, copy: archived.Copy, named: Sequence[Archive]) -> Archive | None:
    """The archive that has this copy, or None if it is to be looked for in those named."""
    archive, is_ours = Archive(copy.folder), copy.log == archived.location(database)
    if archive.exists() and (is_ours or archive in named):
        return archive
    if named:
        return None
    fault = "which is no longer there" if is_ours else f"from the log {copy.log}"
    raise LogError(
        f"Thread {copy.thread!r} was archived to {copy.folder}, {fault}. Name the folder that holds"
        " this log's archive now, with archive=DIR."
    )


def named_archives(folders: Folders) -> list[Archive]:
    """The archives that a caller names. A mistyped one must not pass for one that is empty."""
    paths = [folders] if isinstance(folders, str | os.PathLike) else folders
    for path in paths:
        if not os.path.isdir(_real(path)):
            raise LogError(f"There is no folder {files.shown(path)}. Check the archive's path.")
    return list(map(Archive, paths))

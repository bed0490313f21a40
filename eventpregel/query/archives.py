"""Reading archived threads, through a log in memory that holds a few of them at a time."""

import os
from typing import Final

from eventpregel.core.errors import LogError
from eventpregel.log import archived
from eventpregel.log.connect import connect
from eventpregel.log.database import Database, Row
from eventpregel.log.repository import ThreadRepository

_FILES_AT_ONCE: Final = 100
_BYTES_AT_ONCE: Final = 1 << 20


class Archives:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._scratch: ThreadRepository | None = None
        self._sizes: dict[str, int] = {}  # of the files that it holds

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.close()
        self._scratch, self._sizes = None, {}

    def open(self, thread: str) -> tuple[ThreadRepository, Row] | None:
        """A log that has the thread until the next call, and its last row. None if it is erased."""
        if not (copies := archived.copies(self._database, thread)):
            return None
        copy = copies[-1]
        try:
            scratch = self._holding(copy)
            head = scratch.row(thread, copy.last_offset)
            if head is None or head.hash != copy.last_hash:
                raise LogError("Its file has other events than those that were archived.")
        except (LogError, OSError) as error:
            if not archived.copies(self._database, thread):
                return None
            reason = f"{error.strerror}." if isinstance(error, OSError) else error
            raise LogError(
                f"Cannot read thread {thread!r}, which is archived in {copy.folder}: {reason} Put"
                " the archive back there, or leave out archived threads with archived=False."
            ) from error
        return scratch, head

    def _holding(self, copy: archived.Copy) -> ThreadRepository:
        from eventpregel.log.admin.exports.loading import load
        from eventpregel.log.admin.retention.archive import Archive

        path, sizes = Archive(copy.folder).path(copy.thread), self._sizes
        if self._scratch is not None and path in sizes:
            return self._scratch
        if len(sizes) >= _FILES_AT_ONCE or sum(sizes.values()) >= _BYTES_AT_ONCE:
            self.close()
        if self._scratch is None:
            self._scratch = ThreadRepository(connect(None))
            self._scratch.database.keys = self._database.keys  # A file's may be rotated away.
        size = os.path.getsize(path)
        load(self._scratch.database, path)
        self._sizes[path] = size
        return self._scratch

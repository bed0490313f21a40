"""A copy of a SQLite log as of one moment, made while runs go on.

SQLite's backup API starts over whenever another connection commits, so on a busy log it may never
end. `VACUUM INTO` reads one snapshot, and holds up no writer.
"""

import os
from contextlib import closing, suppress
from functools import partial

from eventpregel.core.errors import CorruptLogError, LogError
from eventpregel.log import files
from eventpregel.log.admin.verification.report import Verification
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import Database, Progress
from eventpregel.log.repository import ThreadRepository, snapshot_faults
from eventpregel.log.sqlite.database import SqliteDatabase


def backup(database: Database, target: str, progress: Progress | None = None) -> Verification:
    """Write the copy, and give it the name `target` only once it is found sound."""
    if not isinstance(database, SqliteDatabase):
        raise LogError(f"The log {database.name} is on PostgreSQL. Back it up with pg_dump.")
    _require_free(database, target)
    try:
        with files.drafted(target) as draft:
            files.create_private(draft)
            try:
                database.copy_into(draft)
            except LogError as error:  # SQLite does not say which of the two files is at fault.
                raise type(error)(f"Cannot copy the log to {target}. {error}") from error
            with closing(connect(draft, readonly=True)) as copy:
                copy.name = database.name  # Whatever is wrong with the copy came from there.
                faults = partial(snapshot_faults, ThreadRepository(copy))
                found = verify(copy, check_snapshots=faults, progress=progress)
            if not found.ok:
                raise CorruptLogError(
                    f"No backup was written, since the copy of {database.name} is damaged. Keep"
                    f" the earlier backups, and run `eventpregel verify` on the log.\n{found}"
                )
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())  # VACUUM INTO does not always sync what it writes.
            _require_free(database, target)
        with suppress(OSError):  # Not every file system syncs a folder.
            files.sync_folder(os.path.dirname(os.path.abspath(target)))
    except OSError as error:
        raise LogError(
            f"Cannot write {files.shown(target)}: {error.strerror}. Check the path, its folder and"
            " their permissions."
        ) from error
    return found


def _require_free(database: Database, target: str) -> None:
    if os.path.realpath(target) in database.files:
        raise LogError(f"Will not write {target}: it belongs to the log. Choose another name.")
    # SQLite would apply a WAL or a journal that an earlier file of this name left behind.
    for path in (target, f"{target}-wal", f"{target}-journal"):
        if os.path.lexists(path):
            raise LogError(f"{path} already exists. Back up to a new name, or remove it first.")

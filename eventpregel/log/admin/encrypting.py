"""What is done to an encrypted log as a whole: filling it from another, and rotating its key."""

import os
import warnings
from contextlib import suppress

from eventpregel.core.errors import EncryptionKeyError, LogError
from eventpregel.log import archived, sql
from eventpregel.log.admin.deletions import by_source
from eventpregel.log.admin.exports.copying import copy_threads
from eventpregel.log.chain import EventRef, damaged
from eventpregel.log.database import Database, Progress, Row
from eventpregel.log.derived import discard_encrypted_tables, has_tables, tables_file
from eventpregel.log.encryption.keyring import Keyring
from eventpregel.log.encryption.keys import VARIABLE, KeyService
from eventpregel.log.records import origin_of
from eventpregel.log.store_table import StoreTable


def keys_of(database: Database) -> Keyring:
    if database.keys is None:
        raise EncryptionKeyError(
            f"{database.name} is not encrypted. A log is encrypted when it is created with `key`,"
            f" or with {VARIABLE} set."
        )
    return database.keys


def copy_log(
    source: Database, target: Database, progress: Progress | None = None
) -> list[EventRef]:
    """Copy all of a log into an empty encrypted one, or nothing. Returns the heads copied."""
    keys_of(target)
    if elsewhere := archived.folders(source):
        raise LogError(
            f"Cannot copy {source.name}: its threads in the archive {min(elsewhere.values())} would"
            " be left behind. Import them first, and archive them again from the new log."
        )
    items = StoreTable(source)
    heads, last_change = _heads(source), items.last_change()
    _require_idle(source, heads)
    with target.transaction() as execute:
        if execute("SELECT 1 FROM events LIMIT 1") or any(StoreTable(target).namespaces()):
            raise LogError(f"Cannot copy into {target.name}: it is not empty. Name a new log.")
        copy_threads(source, heads, target, execute, progress=progress)
        copy = StoreTable(target)
        for item in items.scan(()):
            copy.put(execute, item)
        _require_idle(source, heads)
        if (_heads(source), items.last_change()) != (heads, last_change):
            raise LogError(
                f"Nothing was copied, since {source.name} changed meanwhile. Stop whatever writes"
                " to it, and try again."
            )
    return heads


def _require_idle(database: Database, heads: list[EventRef]) -> None:
    """A run that is in a long call adds no event, and its copy would be recovered as crashed."""
    for head in heads:
        if database.is_locked(head.thread):
            raise LogError(
                f"Nothing was copied, since thread {head.thread!r} is running. Stop whatever writes"
                f" to {database.name}, and try again."
            )


def other_copies(database: Database) -> list[str]:
    """The files and folders that hold a log's text beside the log itself."""
    tables = [tables_file(database)] if has_tables(database) else []
    wals = [f"{path}-wal" for path in (*database.files[:1], *tables)]
    paths = filter(None, [*tables, *wals, *archived.folders_used(database)])
    return sorted(filter(os.path.exists, paths))


def _heads(database: Database) -> list[EventRef]:
    """Each fork comes after its source, and the record of deletions last."""
    found = {name: database.head(name) for name in sql.all_threads(database)}
    forks = by_source(sources := dict(sql.forks(database.query)))
    *names, deletions = (name for name in found if name not in sources)
    for name in names:
        names += sorted(forks.pop(name, ()))
    if forks:
        raise damaged(min(map(min, forks.values())), 0, "branches from an event that is missing")
    heads = filter(None, map(found.get, [*names, deletions]))
    return [EventRef.of(head) for head in heads]


def origins(database: Database) -> list[EventRef]:
    """The heads that threads had in the logs from which they were copied."""
    if (keys := database.keys) is None:
        return []
    marked = database.query(
        f'SELECT {sql.COLUMNS} FROM events WHERE payload LIKE ? ORDER BY thread, "offset"',
        ('%"origin":"%',),
    )
    return [origin_of(Row(*row), keys) for row in marked]


def rotate(database: Database, new: KeyService) -> int:
    """Wrap every data key with `new`, in one commit. Returns the number of threads."""
    store = keys_of(database).rotation(new)
    with database.transaction() as execute:
        count = store(execute)
    obstacle: str | None = "the file could not be rewritten"
    with suppress(LogError):
        discard_encrypted_tables(database)
        obstacle = database.scrub()
    if obstacle:
        warnings.warn(
            f"The key is rotated, but what the old one wrapped may remain on disk: {obstacle}.",
            stacklevel=3,
        )
    return count

"""Erasing threads, from the log and its archives. A record without content stays.

Threads go a batch to a transaction, so that other writers get their turns in between, and the file
is wiped once, at the end.
"""

import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Final

from eventpregel.core.errors import LogError, first_few
from eventpregel.core.events import ThreadDeleted
from eventpregel.log import archived, sql
from eventpregel.log.admin.deletions import Deletions, by_source
from eventpregel.log.admin.retention.archive import (
    Archive,
    Folders,
    holder,
    named_archives,
    parts_of,
)
from eventpregel.log.chain import GENESIS, now
from eventpregel.log.database import DELETIONS, Database, ExecuteSql
from eventpregel.log.derived import erase_from_tables
from eventpregel.log.records import row_of

BATCH: Final = 100
_LARGEST_BATCH: Final = 2000  # Its threads are all locked, and PostgreSQL has room for 12,800.
_FORKS_A_THREAD: Final = 25  # To look at this many takes about as long as to remove a thread.


def delete_threads(
    database: Database,
    threads: Iterable[str],
    *,
    forks: bool = False,
    archive: Folders = (),
    dry_run: bool = False,
    actor: str | None = None,
    reason: str | None = None,
) -> list[str]:
    """Erase threads, and with `forks` all that descend from them. Returns the names erased.

    Whatever can be refused is refused before the first one goes.
    """
    require_text(actor=actor, reason=reason)
    erasure = _Erasure(database, named_archives(archive), actor, reason)
    doomed = erasure.plan(names := list(threads), forks)
    if dry_run:
        return doomed
    if not doomed and any(map(Deletions(database).of, names)):
        scrub(database)  # The deletion that took them may have been killed before it got to this.
    erased: list[str] = []
    allowed = None if forks else set(doomed)
    try:
        for batch in batches(database, doomed):
            erased += erasure.erase(batch, allowed)
    finally:
        if erased and (obstacle := scrub(database)):
            _warn(erased, f"some bytes may remain on disk: {obstacle}")
    if erasure.not_found:
        _warn(erasure.not_found, "an archived copy was not found, and may remain elsewhere")
    return erased


class _Erasure:
    def __init__(
        self, database: Database, named: list[Archive], actor: str | None, reason: str | None
    ) -> None:
        self._database, self._named, self._reason = database, named, reason
        self._metadata = {} if actor is None else {"actor": actor}
        self.not_found: list[str] = []

    def plan(self, names: list[str], forks: bool) -> list[str]:
        family = list(self._family(self._database.query, names, None if forks else set(names)))
        for name in family:
            if self._database.is_locked(name):
                raise sql.thread_busy(name)
            for part in parts_of(name):
                for copy in archived.copies(self._database, part):
                    holder(self._database, copy, self._named)
        return family

    def erase(self, names: Sequence[str], allowed: Collection[str] | None) -> list[str]:
        database = self._database
        with ExitStack() as leases:
            for name in names:
                leases.callback(database.lock(name).release)
            # A fork is written in a transaction that checks its source: it is seen, or refused.
            with database.transaction() as execute:
                family = self._family(execute, names, allowed)
                for fork in family.keys() - names:
                    leases.callback(database.lock(fork).release)
                touched = {
                    archive
                    for name in family
                    for part in parts_of(name)
                    for archive in self._erase(execute, part, family.get(part))
                }
                for archive in touched:  # Before the commit, which forgets where the files were.
                    archive.sync()
        return list(family)

    def _erase(self, execute: ExecuteSql, name: str, source_hash: str | None) -> list[Archive]:
        """Erase one thread, and return the archives that had a file of it."""
        copies = archived.copies(self._database, name)
        if head := sql.head(execute, name):
            last = head.offset, head.hash, source_hash
        elif copies:
            last = copies[-1].last_offset, copies[-1].last_hash, copies[-1].source_hash
        else:
            return []
        remove(self._database, execute, ThreadDeleted(name, *last, self._reason, self._metadata))
        if copies:
            archived.forget(execute, name)
        holders = [holder(self._database, copy, self._named) for copy in copies]
        touched = [each for each in (*self._named, *holders) if each and each.remove(name)]
        has_moved = None in holders and not any(each in self._named for each in touched)
        if has_moved or not (head or touched):
            self.not_found.append(name)
        return touched

    def _family(
        self, execute: ExecuteSql, names: Iterable[str], allowed: Collection[str] | None
    ) -> dict[str, str | None]:
        """Those of these threads that exist, each with its forks to any depth, archived or not.

        With each fork that is in the log comes the hash of the event that it goes on from.
        """
        database, sources = self._database, dict(sql.forks(execute))
        children = by_source(sources)
        for copy in archived.forks(database):
            children[copy.source or ""].add(copy.thread)
        found: dict[str, None] = {}
        for name in names:
            if name not in found and exists(database, name):
                family = [name]
                for member in family:
                    family += sorted(children.pop(member, ()))
                if allowed is not None and (others := [f for f in family if f not in allowed]):
                    raise LogError(
                        f"Cannot delete thread {name!r} while forks depend on it:"
                        f" {first_few(others)}. Delete them first, or take them too with"
                        " forks=True."
                    )
                found |= dict.fromkeys(family)
        return {name: sources[name].hash if name in sources else None for name in found}


def exists(database: Database, thread: str) -> bool:
    """Whether there is anything to erase, in the log or in an archive."""
    return any(database.head(part) or archived.copies(database, part) for part in parts_of(thread))


def remove(database: Database, execute: ExecuteSql, event: ThreadDeleted) -> None:
    """Within a transaction, take a thread out and record it: the one way that events leave."""
    before = sql.head(execute, DELETIONS)
    previous, offset = (before.hash, before.offset + 1) if before else (GENESIS, 0)
    cipher = database.keys.own() if database.keys else None
    database.append(execute, [row_of(previous, DELETIONS, offset, now(), event, cipher)])
    database.remove(execute, event.name)
    if database.keys and not event.archived:
        database.keys.forget(execute, event.name)


def batches(database: Database, names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each batch looks at all of the log's forks, so with many of those, batches are larger."""
    size = BATCH
    if len(names) > BATCH:
        forks = len(list(sql.forks(database.query))) + len(archived.forks(database))
        size = min(max(size, forks // _FORKS_A_THREAD), _LARGEST_BATCH)
    for start in range(0, len(names), size):
        if start:
            time.sleep(sql.GIVE_WAY)
        yield names[start : start + size]


def scrub(database: Database) -> str:
    """Wipe what was removed from the log's files and its query tables, or say why some remains."""
    try:
        return "; ".join(filter(None, [erase_from_tables(database), database.scrub()]))
    except LogError as error:
        return str(error).removesuffix(".")


def require_text(**given: object) -> None:
    for name, value in given.items():
        if value is not None and not isinstance(value, str):
            raise TypeError(f"The {name} is text, not {type(value).__name__}. Use str().")
        if value and value.encode(errors="ignore").decode() != value:
            raise LogError(f"The {name} {value!r} holds a lone surrogate. Remove that.")


def _warn(erased: list[str], caveat: str) -> None:
    warnings.warn(f"Deleted {first_few(erased)}, but {caveat}.", stacklevel=4)

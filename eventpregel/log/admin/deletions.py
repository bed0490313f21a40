"""Reading the record of deletions, for what it tells of threads that are gone and of forks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from eventpregel.core.errors import CorruptLogError
from eventpregel.log import sql
from eventpregel.log.chain import GENESIS, EventRef
from eventpregel.log.database import DELETIONS, Database, Row
from eventpregel.log.records import peek, plain_payload


class Deletion(NamedTuple):
    """A `thread_deleted` event, at `offset` of the record."""

    offset: int
    at: str
    name: str
    last_offset: int
    last_hash: str
    source_hash: str | None
    actor: str | None
    reason: str | None
    archived: bool
    """Whether the thread went into an archive, and was not erased."""

    @property
    def last(self) -> EventRef:
        return EventRef(self.name, self.last_offset, self.last_hash)

    def __str__(self) -> str:
        """When, by whom and why, to follow the word "deleted"."""
        by = f" by {self.actor!r}" if self.actor else ""
        return f"on {self.at[:10]}{by}" + (f" ({self.reason!r})" if self.reason else "")


def _recorded(database: Database, start: int = 0) -> Iterator[Deletion]:
    for row in database.read(DELETIONS, start):
        try:
            said = _fields(database, row)
            erased = str(said["name"]), int(said["last_offset"]), str(said["last_hash"])
            source = str(said.get("source_hash") or "") or None
            actor = said.get("metadata", {}).get("actor")
        except (CorruptLogError, ValueError, KeyError, TypeError, AttributeError):
            continue  # The chain's own check reports it.
        why = said.get("reason"), said.get("archived") is True
        yield Deletion(row.offset, str(row.at), *erased, source, actor, *why)


def _fields(database: Database, row: Row) -> dict[str, Any]:
    """In an encrypted log, who deleted a thread and why can be read only with the key."""
    if not (database.keys and database.keys.services):
        return peek(row)
    previous = sql.hash_at(database.query, DELETIONS, row.offset - 1) or GENESIS
    return dict(orjson.loads(plain_payload(row, previous, row.offset, database.keys)))


def fork_points(database: Database) -> dict[str, str]:
    """The hash of each event from which a fork went on, with that fork's name. Deleted ones too."""
    points = {source.hash: fork for fork, source in sql.forks(database.query)}
    for record in _recorded(database):
        if record.source_hash:
            points.setdefault(record.source_hash, record.name)
    return points


def by_source(sources: dict[str, EventRef]) -> defaultdict[str, set[str]]:
    """The names of each thread's forks, given the event that each fork goes on from."""
    forks = defaultdict(set)
    for fork, source in sources.items():
        forks[source.thread].add(fork)
    return forks


class Deletions:
    """The deletions recorded from an offset of their thread on."""

    def __init__(self, database: Database, start: int = 0) -> None:
        self._database, self._next = database, start
        self._by_name: dict[str, list[Deletion]] = defaultdict(list)

    def of(self, thread: str) -> list[Deletion]:
        """Each time that a thread of this name was erased, up to now and oldest first."""
        return [each for each in self._up_to_now().get(thread, ()) if not each.archived]

    def archiving(self, thread: str) -> Deletion | None:
        """The thread's last record, if that moved it to an archive."""
        records = self._up_to_now().get(thread)
        return records[-1] if records and records[-1].archived else None

    def archivings(self) -> list[Deletion]:
        """Those records of all threads, by name. Some of the threads may have come back."""
        lasts = (records[-1] for _, records in sorted(self._up_to_now().items()))
        return [last for last in lasts if last.archived]

    def _up_to_now(self) -> dict[str, list[Deletion]]:
        for record in _recorded(self._database, self._next):
            self._next = record.offset + 1
            self._by_name[record.name].append(record)
        return self._by_name

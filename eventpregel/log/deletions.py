"""Reading the record of deletions, for what it tells of threads that are gone."""

from collections import defaultdict
from collections.abc import Iterator

import orjson

from eventpregel.core.events import ThreadDeleted
from eventpregel.log import sql
from eventpregel.log.chain import Source
from eventpregel.log.database import DELETIONS, Database


def _recorded(database: Database, start: int = 0) -> Iterator[tuple[int, ThreadDeleted]]:
    for row in database.read(DELETIONS, start):
        try:
            said = orjson.loads(row[4])
            last = int(said["last_offset"]), str(said["last_hash"])
            source = said.get("source_hash")
            record = ThreadDeleted(str(said["name"]), *last, str(source) if source else None)
        except (ValueError, KeyError, TypeError):  # The chain's own check reports it.
            continue
        yield row[1], record


def fork_points(database: Database) -> dict[str, str]:
    """The hash of each event from which a fork went on, with that fork's name. Deleted ones too."""
    points = {source.hash: fork for fork, source in sql.forks(database.query)}
    for _, record in _recorded(database):
        if record.source_hash:
            points.setdefault(record.source_hash, record.name)
    return points


class Deletions:
    """The deletions recorded from an offset of their thread on."""

    def __init__(self, database: Database, start: int) -> None:
        self._database, self._next = database, start
        self._last: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def explain(self, head: Source) -> bool:
        """Whether the thread was erased at this sealed head, or after growing beyond it."""
        for offset, record in _recorded(self._database, self._next):
            self._next = offset + 1
            self._last[record.name].append((record.last_offset, record.last_hash))
        return any(
            offset > head.offset or (offset, last) == (head.offset, head.hash)
            for offset, last in self._last.get(head.thread, ())
        )

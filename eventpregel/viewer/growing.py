"""A document that takes in new events, so that following a long thread costs only what is new.

Events and values keep their numbers, and later ones are added at the end. So a page that says how
many of each it has can be sent the rest.
"""

from collections.abc import Iterable
from typing import Any

from eventpregel.log import sql
from eventpregel.log.chain import now
from eventpregel.log.database import Database, Row
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.viewer.document import Document, Reader, problems_in
from eventpregel.viewer.entries import Cursor
from eventpregel.viewer.family import branch_points
from eventpregel.viewer.limits import check_size
from eventpregel.viewer.values import Values


def stamp(database: Database, head: Row) -> str:
    """It changes when the thread gets an event, and when its process dies, which logs none."""
    return f"{head.hash} {database.is_locked(head.thread)}"


class GrowingDocument:
    def __init__(self, log: EventLog, names: Iterable[str], values: Values) -> None:
        """Read and verify these threads, of which each comes after those it was forked from."""
        self._database, self._reader = repository_of(log).database, Reader(log, names, values)
        self._heads = dict(self._reader.heads)
        self._cursors: dict[str, Cursor] = {}
        self.threads: dict[str, dict[str, Any]] = {}
        for head in self._reader.heads.values():
            self._read(head)
        self._verdict = {
            "problems": problems_in(log, self._heads),
            "written": now(),
            "events": len(self._reader.entries),
            "threads": len(self._heads),
        }

    @property
    def weight(self) -> int:
        """Roughly the bytes that it holds."""
        return self._reader.values.size + 1000 * len(self._reader.entries)

    def extend(self, head: Row) -> bool:
        """Take in a thread's events up to `head`. False if it takes a new document to do that."""
        known = self.threads.get(head.thread)
        if (
            known is None
            or known["status"] == "damaged"
            or not all(sql.has_event(self._database.query, old) for old in self._heads.values())
            # No cursor was kept at the event that a new branch goes back to.
            or any(branch_points(self._database, head.thread, head.offset, known["count"]))
        ):
            return False
        check_size(events=len(self._reader.entries) + head.offset + 1 - known["count"])
        self._read(head)
        return True

    def _read(self, head: Row) -> None:
        name, reader, seen = head.thread, self._reader, stamp(self._database, head)
        known = self.threads.get(name, {"count": 0, "tokens": 0, "spans": []})
        new = reader.read(name, head.offset, known["count"], self._cursors.get(name))
        spans, start = list(known["spans"]), new["first"]
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        spans.append((start, len(reader.entries)))
        sums = {key: known[key] + new[key] for key in ("count", "tokens")}
        self.threads[name] = new | sums | {"spans": spans, "stamp": seen}
        self._heads[name], self._cursors[name] = head, reader.cursor

    def since(self, events: int, values: int) -> Document:
        """The document, less so many of its first events and values."""
        about = {"threads": [*self.threads.values()], "verdict": self._verdict, "divergences": []}
        return about | self._reader.contents(events, values)

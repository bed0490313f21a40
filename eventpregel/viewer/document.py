"""Everything that the page knows, read from the log in one pass."""

from collections.abc import Mapping
from typing import Any

from eventpregel.audit.threads import status
from eventpregel.core.errors import CorruptLogError
from eventpregel.core.events import Branched, GraphDeclared
from eventpregel.core.joins import is_join, parse_join
from eventpregel.log.chain import damaged, now
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.viewer.entries import Cursor, Entry
from eventpregel.viewer.family import branch_points, family
from eventpregel.viewer.shapes import Shapes
from eventpregel.viewer.values import Values


def document(log: EventLog, thread: str | None) -> dict[str, Any]:
    """The data of a page on `thread` and its family, or on every thread."""
    repository = repository_of(log)
    if thread is not None:
        repository.locate(thread)
    # The heads are fixed first, since a thread may be running.
    names = family(repository.database, thread)
    heads = {name: head.offset for name in names if (head := repository.database.head(name))}
    reader = _Reader(log, heads)
    threads = [reader.read(name, head) for name, head in heads.items()]
    verified = [log.verify(name) for name in (heads if thread is not None else [None])]
    problems = dict.fromkeys(problem for each in verified for problem in each.problems)
    return {
        "written": now(),
        "threads": threads,
        "events": reader.entries,
        "texts": reader.values.texts,
        "bases": reader.values.bases,
        "drawings": reader.shapes.drawings(),
        "joins": reader.joins,
        "problems": [str(problem) for problem in problems],
    }


class _Reader:
    """Numbers the events of all threads in one sequence."""

    def __init__(self, log: EventLog, heads: Mapping[str, int]) -> None:
        self._log, self._repository = log, repository_of(log)
        self.values, self.shapes = Values(), Shapes()
        self.entries: list[Entry] = []
        self.joins: dict[str, dict[str, Any]] = {}  # by channel: its sources and its target
        self._wanted = {
            (source.thread, source.offset)
            for name, head in heads.items()
            for source in branch_points(self._repository.database, name, head)
        }
        self._cuts: dict[tuple[str, int], Cursor] = {}

    def read(self, thread: str, head: int) -> dict[str, Any]:
        """Take in a thread, as far as it is sound."""
        first, fault, experiment = len(self.entries), None, False
        try:
            self._scan(thread, head)
            found = status(self._log, thread)
            standing: str = found.status
            experiment = found.experiment
        except CorruptLogError as error:
            standing, fault = "damaged", str(error)
        count = len(self.entries) - first
        about = {"status": standing, "fault": fault, "experiment": experiment}
        return {"name": thread, "first": first, "count": count, **about}

    def _scan(self, thread: str, head: int) -> None:
        cursor = Cursor(self.values)
        for row, body, after in self._repository.scan(thread, 0, head):
            if type(body) is Branched:
                cut = self._cuts.get((body.source, body.source_offset))
                if cut is None:
                    raise damaged(thread, row.offset, "branches from an event that cannot be read")
                cursor = cut.copy()
            elif type(body) is GraphDeclared:
                for channel in filter(is_join, body.outline["channels"]):
                    self.joins[channel] = parse_join(channel)._asdict()
            drawing = self.shapes.note(body, after)
            entry = cursor.entry(len(self.entries), body, after)
            entry |= {"kind": row.kind, "at": row.at, "hash": row.hash, "drawing": drawing}
            self.entries.append(entry)
            if (thread, row.offset) in self._wanted:
                self._cuts[thread, row.offset] = cursor.copy()

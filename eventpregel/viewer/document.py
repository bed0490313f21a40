"""Everything that the page knows about one log, read in one pass."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from eventpregel.audit.threads import status
from eventpregel.core.errors import CorruptLogError
from eventpregel.core.events import Branched, GraphDeclared
from eventpregel.core.joins import is_join, parse_join
from eventpregel.log.chain import damaged, now
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import thread_name
from eventpregel.replay.report import Divergence
from eventpregel.viewer.entries import Cursor, Entry
from eventpregel.viewer.family import branch_points, family
from eventpregel.viewer.limits import check_size
from eventpregel.viewer.shapes import Shapes
from eventpregel.viewer.values import Values

Document: TypeAlias = dict[str, Any]


def document(
    log: EventLog,
    thread: object = None,
    *,
    only: Collection[str] | None = None,
    divergences: Sequence[Divergence] = (),
    source: str | None = None,
) -> Document:
    """Read threads for a page. The log is only read, and its threads may be running.

    Args:
        log: The log.
        thread: Take this thread with its family of forks, and open on it. By default, take all.
        only: Of those, take just these threads and the ones that they were forked from.
        divergences: Where replays parted from the recording.
        source: What to call the log in the page's title and in its `fork` command.

    Raises:
        PageTooLargeError: The threads hold more than a page can.
    """
    repository = repository_of(log)
    opened = None if thread is None else repository.locate(thread_name(thread)).thread
    reader = Reader(log, family(repository.database, opened, only), Values())
    threads = [reader.read(name, head.offset) for name, head in reader.heads.items()]
    is_whole = opened is None and only is None
    return {
        "source": source and _text(source),
        "written": now(),
        "opened": opened if opened in reader.heads else None,
        "threads": threads,
        **reader.contents(),
        "size": reader.values.size,
        "problems": problems_in(log, [None] if is_whole else reader.heads),
        # Forks that diverge in the history that they share all name the same place.
        "divergences": list({str(found): _divergence(found) for found in divergences}.values()),
    }


def problems_in(log: EventLog, threads: Iterable[str | None]) -> list[str]:
    """What verifying these threads finds, each problem once. None stands for the whole log."""
    return list(dict.fromkeys(str(each) for name in threads for each in log.verify(name).problems))


def _standing(log: EventLog, thread: str) -> dict[str, Any]:
    """What the overview says about a thread."""
    found = status(log, thread)
    return {
        "status": found.status,
        "at": found.at,
        "error": found.error,
        "waiting": [{"id": q.id, "node": q.node, "summary": q.summary} for q in found.waiting],
        "parent": found.forked_from and found.forked_from[0],
        "experiment": found.experiment,
    }


def _divergence(found: Divergence) -> dict[str, Any]:
    place = {"thread": found.thread, "offset": found.offset, "node": found.node}
    return place | {"summary": _text(found.summary), "diff": _text(found.diff)}


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Reader:
    """Numbers the events of all threads in one sequence."""

    def __init__(self, log: EventLog, names: Iterable[str], values: Values) -> None:
        self._log, self._repository = log, repository_of(log)
        database = self._repository.database
        # The heads are fixed first, since a thread may be running.
        self.heads = {name: head for name in names if (head := database.head(name))}
        check_size(events=sum(h.offset + 1 for h in self.heads.values() if type(h.offset) is int))
        self.values, self.shapes = values, Shapes()
        self.cursor = Cursor(values)  # where the last `read` ended
        self.entries: list[Entry] = []
        self.joins: dict[str, dict[str, Any]] = {}  # by channel: its sources and its target
        self._wanted = {
            (source.thread, source.offset)
            for name, head in self.heads.items()
            for source in branch_points(database, name, head.offset)
        }
        self._cuts: dict[tuple[str, int], Cursor] = {}

    def read(
        self, thread: str, head: int, start: int = 0, cursor: Cursor | None = None
    ) -> dict[str, Any]:
        """Take in a thread, as far as it is sound. To go on at `start`, give the cursor there."""
        first, self.cursor = len(self.entries), cursor or Cursor(self.values)
        try:
            self._scan(thread, start, head)
            about = _standing(self._log, thread)
        except CorruptLogError as error:
            about = {"status": "damaged", "error": str(error)}
        own = self.entries[first:]
        tokens = sum(entry.get("tokens", 0) for entry in own)
        return {"name": thread, "first": first, "count": len(own), "tokens": tokens, **about}

    def contents(self, events: int = 0, values: int = 0) -> Document:
        """What has been read, less so many of the first events and values."""
        return {
            "events": self.entries[events:],
            "texts": self.values.texts[values:],
            "bases": self.values.bases[values:],
            "drawings": self.shapes.drawings(),
            "joins": dict(self.joins),
        }

    def _scan(self, thread: str, start: int, head: int) -> None:
        events = self._repository.scan(
            thread, start, head, before=lambda _, body, __: self.cursor.release(body)
        )
        for row, body, after in events:
            if type(body) is Branched:
                cut = self._cuts.get((body.source, body.source_offset))
                if cut is None:
                    raise damaged(thread, row.offset, "branches from an event that cannot be read")
                self.cursor = cut.copy()
            elif type(body) is GraphDeclared:
                for channel in filter(is_join, body.outline["channels"]):
                    self.joins[channel] = parse_join(channel)._asdict()
            drawing = self.shapes.note(body, after)
            entry = self.cursor.entry(len(self.entries), body, after)
            entry |= {"kind": row.kind, "at": row.at, "hash": row.hash, "drawing": drawing}
            self.entries.append(entry)
            if (thread, row.offset) in self._wanted:
                self._cuts[thread, row.offset] = self.cursor.copy()

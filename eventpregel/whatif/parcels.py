"""Threads on their way to a worker, and branches on their way back.

A worker never opens the user's log. It is handed plain copies of a few threads, and holds them in
memory. So it cannot write to the log, needs no password or key, sees a running thread stand still,
and leaves no file behind.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Final, NamedTuple

from eventpregel.core.errors import CorruptLogError, UnknownThreadError
from eventpregel.log.admin.exports.copying import Copier
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.writing import ancestry, export
from eventpregel.log.database import Database, Row
from eventpregel.log.eventlog import EventLog, database_of
from eventpregel.log.sql import PAGE_BYTES

_MOST_THREADS: Final = 32


class Case(NamedTuple):
    """One thread to try. `rows` also hold its ancestry, and its `earlier` branches."""

    thread: str
    branch: str
    earlier: Sequence[str] = ()
    rows: Sequence[Row] = ()
    damage: str = ""


def parcels(cases: Iterable[Case], workers: int) -> Iterator[list[Case]]:
    """They start small, so that a few slow threads are spread over all the workers too."""
    parcel: list[Case] = []
    size = 0
    for number, case in enumerate(cases):
        parcel.append(case)
        size += sum(len(row.payload) for row in case.rows)
        if size > PAGE_BYTES or len(parcel) >= min(number // (4 * workers), _MOST_THREADS):
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel


def cases(log: EventLog, threads: Iterable[str], into: EventLog | None) -> Iterator[Case]:
    """Each thread is copied `into` first, so that a clash there shows before anything is paid."""
    source = database_of(log)
    target = None if into is None else database_of(into)
    for thread in threads:
        branch, earlier = _names(thread, source, target)
        try:
            if into is not None:
                add(into, exported(log, thread))
            rows = plain_rows(source, thread)
            for name in earlier if target else ():
                rows += (row for row in plain_rows(target or source, name) if row.thread == name)
        except UnknownThreadError:
            continue  # It was erased just now.
        except CorruptLogError as error:
            yield Case(thread, branch, damage=str(error))
        else:
            yield Case(thread, branch, earlier, rows)


def _names(thread: str, source: Database, target: Database | None) -> tuple[str, list[str]]:
    """That of the thread's next branch, and those of its earlier ones."""
    earlier = []
    names = (f"{thread}-whatif-{number}" for number in count(1))
    for name in (name for name in names if source.head(name) is None):
        if target is None or target.head(name) is None:
            break
        earlier.append(name)
    return name, earlier


def plain_rows(database: Database, thread: str) -> list[Row]:
    """The thread's events after those of its ancestors, decrypted if need be."""
    if (head := database.head(thread)) is None:
        raise UnknownThreadError(thread)
    ends = ancestry(database, head)
    if database.keys:
        copier = Copier(database, ends)
        return [row for end in ends for row in copier.rows(end)]
    return [row for end in ends for row in database.read(end.thread, 0, end.offset)]


def exported(log: EventLog, thread: str) -> str:
    export(database_of(log), thread, text := io.StringIO(), plain=True)
    return text.getvalue()


def add(log: EventLog, text: str) -> None:
    """Take in an export. An encrypted log encrypts it."""
    (file := io.StringIO(text)).name = "the thread"
    load(database_of(log), file)

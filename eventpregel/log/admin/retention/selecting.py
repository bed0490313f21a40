"""Which threads a caller means: those that it names, and those in which a search finds a text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from eventpregel.core.errors import LogError
from eventpregel.log import archived
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.retention.archive import Archive, Folders, holder, named_archives
from eventpregel.log.connect import connect
from eventpregel.log.database import Database
from eventpregel.log.derived import query_tables
from eventpregel.log.records import thread_name

_FILES_AT_ONCE = 100


def selected(
    database: Database, threads: Iterable[object], search: str | None = None, archive: Folders = ()
) -> list[str]:
    """`threads` are names, or the rows of a search or a query."""
    if isinstance(threads, str | bytes | Mapping):
        raise TypeError(f"Expected a list of threads, not one {type(threads).__name__}.")
    names = [
        thread_name(each.get("thread", each) if isinstance(each, Mapping) else each)
        for each in threads
    ]
    if search is not None:
        found = _holding(database, search)
        found.update(_holding_in_archives(database, search, named_archives(archive)))
        names += sorted(found)
    return names


def _holding(database: Database, text: str) -> set[str]:
    return {row["thread"] for row in query_tables().search(database, text, archived=False)}


def _holding_in_archives(database: Database, text: str, named: list[Archive]) -> Iterator[str]:
    threads = list(archived.folders(database))
    for start in range(0, len(threads), _FILES_AT_ONCE):
        with closing(connect(None)) as scratch:
            scratch.keys = database.keys  # They are current, where a file's may be rotated away.
            for thread in threads[start : start + _FILES_AT_ONCE]:
                usual = holder(database, archived.copies(database, thread)[-1], named)
                archive = usual or next((each for each in named if each.has(thread)), named[0])
                if not archive.has(thread):
                    raise LogError(
                        f"Cannot search thread {thread!r}: its file is not in {archive.folder}."
                        " Restore that, or delete the thread by its name."
                    )
                load(scratch, archive.path(thread))
            yield from _holding(scratch, text)

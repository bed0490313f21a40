"""Opening a command's DB: a SQLite file, a PostgreSQL URL, an export or an archive."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Final

from eventpregel.cli.failures import Failure
from eventpregel.cli.terminal import note, progress
from eventpregel.log.database import Progress
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.files import is_archive, is_export

LARGEST_IN_MEMORY: Final = 8 << 20
"""A larger export is read through a temporary file."""


@contextmanager
def reading(location: str, thread: str | None = None, *others: str) -> Iterator[EventLog]:
    """If a command names a thread, no more of an archive is read than that and `others`."""
    if is_archive(location):
        from eventpregel.log.admin.retention.archive import Archive

        wanted = [thread, *filter(Archive(location).has, others)] if thread else None
        with _scratch(location, is_large=not wanted) as log:
            with progress(f"Reading {location}"):
                Archive(location).restore(database_of(log), wanted, scratch=True)
            yield log
    elif is_export(location):
        with unpacked(location) as (log, _):
            yield log
    else:
        with EventLog(location, readonly=True) as log:
            yield log


@contextmanager
def unpacked(export: str) -> Iterator[tuple[EventLog, str]]:
    """A scratch log that holds a verified export, and the thread that the export is of."""
    with _scratch(export, is_large=os.path.getsize(export) > LARGEST_IN_MEMORY) as log:
        yield log, load(log, export, scratch=True)[-1]


@contextmanager
def _scratch(name: str, *, is_large: bool) -> Iterator[EventLog]:
    with ExitStack() as stack:
        scratch = None
        if is_large:
            import tempfile

            scratch = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "log.db")
        log = stack.enter_context(EventLog(scratch, fsync=False, key=False))
        database_of(log).name = name
        yield log


@contextmanager
def recording(
    location: str, thread: str | None = None
) -> Iterator[tuple[EventLog, list[str] | None]]:
    """The log, and the thread that is meant, if one is: `thread`, or else the exported one."""
    if thread is None and is_export(location):
        with unpacked(location) as (log, exported):
            yield log, [exported]
    else:
        with reading(location, thread) as log:
            yield log, None if thread is None else [repository_of(log).locate(thread).thread]


def load(log: EventLog, export: str, *, force: bool = False, scratch: bool = False) -> list[str]:
    from eventpregel.log.admin.exports.loading import load

    total = (lambda: _count_lines(export)) if os.path.isfile(export) else None
    with progress(f"Reading {os.path.basename(export)}", total) as advance:
        return load(database_of(log), export, force=force, scratch=scratch, progress=advance)


def _count_lines(path: str) -> int:
    with open(path, "rb") as file:
        return sum(1 for _ in file)


def writing(location: str, *, create: bool = False) -> EventLog:
    if is_export(location) or is_archive(location):
        kind = "export" if is_export(location) else "archive"
        raise Failure(
            f"{location} is an {kind}, which cannot be changed. Put it in a log first:"
            f" eventpregel import agent.db {location}"
        )
    if not create:
        EventLog(location, readonly=True).close()  # A mistyped path must not become a new log.
    return EventLog(location)


def count_events(log: EventLog, thread: str | None = None) -> int:
    database = database_of(log)
    heads = map(database.head, database.threads() if thread is None else [thread])
    return sum(head.offset + 1 for head in heads if head)


def count_threads(log: EventLog) -> int:
    return sum(1 for _ in database_of(log).threads())


def thread_progress(
    label: str, log: EventLog, named: Sequence[str] = (), *, hidden: bool = False
) -> AbstractContextManager[Progress]:
    """For a command that goes through the threads named, or else through all."""
    return progress(label, lambda: len(named) or count_threads(log), hidden=hidden)


def require_plain(log: EventLog, plain: bool) -> None:
    """Before a page or a copy of the tables is written, since neither can be encrypted."""
    if database_of(log).keys and not plain:
        raise Failure(
            f"{name_of(log)} is encrypted, and the file to write would not be. Add --plain to write"
            " it all the same."
        )


def note_archived(log: EventLog) -> None:
    """For a command that goes through the events of all threads, and finds none of theirs."""
    for folder in sorted(set(log.archived().values())):
        note(f"The threads that are archived in {folder} are left out. For those, give that as DB.")


def name_of(log: EventLog) -> str:
    """Where the log is, with no password."""
    return database_of(log).name

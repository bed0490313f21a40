"""The commands that take threads out of a log: archive and delete."""

import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import attrs
import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit, Failure
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import note, progress, say, say_json, tell
from eventpregel.core.errors import first_few
from eventpregel.core.values.plain import counted
from eventpregel.log import archived, sql
from eventpregel.log.admin.deletions import Deletions
from eventpregel.log.database import Database
from eventpregel.log.eventlog import database_of, repository_of

_MOST_NAMED = 10

dry_run_option = click.option(
    "--dry-run", is_flag=True, help="List the threads, and change nothing."
)


@command(
    "archive", "agent.db --before 90d --to old", "agent.db --before 2026-01-01 --to old --dry-run"
)
@parameters.database
@parameters.time(
    "--before",
    required=True,
    help="Take threads whose last event is older: an age such as 90d, or a date.",
)
@click.option("--to", metavar="DIR", required=True, help="The archive. It is created if need be.")
@dry_run_option
@parameters.actor
def archive(
    db: str, before: datetime, to: str, dry_run: bool, actor: str | None, as_json: bool
) -> None:
    """Move finished threads into compressed exports.

    A thread leaves the log only once its file is verified and synced. Those that wait or run stay,
    and so do those with a fork that stays. If this is cut short, run it again. Exits with 1 if a
    thread stays because it is damaged.
    """
    from eventpregel.log.admin.retention.archiving import archive

    with logs.writing(db) as log, progress("Archiving") as step:
        report = archive(
            repository_of(log), to, before, dry_run=dry_run, actor=actor, progress=step
        )
    if as_json:
        say_json({**attrs.asdict(report), "dry_run": dry_run})
    else:
        for name in report.archived if dry_run else ():
            say(name)
        verb = "Would archive" if dry_run else "Archived"
        (note if dry_run else tell)(f"{verb} {counted(len(report.archived), 'thread')} in {to}.")
        for name, reason in list(report.kept.items())[:_MOST_NAMED]:
            note(f"Kept {name!r}: {reason}.")
        if len(report.kept) > _MOST_NAMED:
            note(f"Kept {len(report.kept) - _MOST_NAMED:,} more, which --json lists.")
    if report.failed:
        lines = (f"Could not archive {name!r}. {error}" for name, error in report.failed.items())
        raise Failure("\n".join(lines), Exit.FAILED)


@command(
    "delete",
    "agent.db refund-1 --actor ann --reason 'erasure request 17'",
    "agent.db refund-1 refund-2",
    "agent.db --search ann@example.com --dry-run",
)
@parameters.database
@parameters.threads
@click.option("--search", metavar="TEXT", help="Erase every thread that holds it, archived or not.")
@click.option("--forks", is_flag=True, help="Also erase the threads that were forked from them.")
@parameters.repeatable(
    "--archive", metavar="DIR", help="Where the archive is now, if it or the log has been moved."
)
@dry_run_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask first, even on a terminal.")
@parameters.actor
@click.option("--reason", metavar="TEXT", help="Why, for the record.")
def delete(
    db: str,
    threads: Sequence[str],
    search: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """Erase threads for good, from the log and its archives.

    The log keeps a record of when each was erased, by whom and why, with none of its content.
    """
    must_ask = not (dry_run or yes)
    if search is None and not threads:
        raise click.UsageError("Name the threads to erase, or give --search.")
    if search is not None and must_ask and not sys.stdin.isatty():
        raise click.UsageError("See what --search finds with --dry-run, and then pass --yes.")
    with logs.writing(db) as log:
        database = database_of(log)
        _require_known(database, threads)
        try:
            with progress("Looking"):
                erased = log.delete_threads(threads, search=search, dry_run=True, **how)
        except ValueError as error:  # The text is empty.
            raise click.UsageError(str(error)) from None
        if erased and must_ask and sys.stdin.isatty():
            click.confirm(f"Erase {_described(database, erased)}?", abort=True, err=True)
        if not dry_run:
            with progress("Erasing"):
                erased = log.delete_threads(erased or threads, **how)
        if threads and not erased:
            raise sql.unknown_thread(database, threads[0])
    if as_json:
        say_json({"would_delete" if dry_run else "deleted": erased})
    elif dry_run:
        for name in erased:
            say(name)
        note(f"Would erase {counted(len(erased), 'thread')}.")
    else:
        few = 0 < len(erased) <= _MOST_NAMED
        tell(f"Erased {', '.join(erased) if few else counted(len(erased), 'thread')}.")


def _require_known(database: Database, threads: Sequence[str]) -> None:
    """A mistyped name stops everything. One that an interrupted run has erased does not."""
    from eventpregel.log.admin.retention.erase import exists

    record = Deletions(database)
    for name in threads:
        if not (exists(database, name) or record.of(name)):
            raise sql.unknown_thread(database, name)


def _length(database: Database, thread: str) -> int:
    if head := database.head(thread):
        return head.offset + 1
    return max((copy.last_offset + 1 for copy in archived.copies(database, thread)), default=0)


def _described(database: Database, threads: Sequence[str]) -> str:
    events = counted(sum(_length(database, name) for name in threads), "event")
    what = "thread" if len(threads) == 1 else f"{len(threads):,} threads:"
    return f"{what} {first_few(threads)} ({events})"

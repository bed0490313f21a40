"""The commands that read a log: threads, log, state and why."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, Final, NamedTuple

import attrs
import click

from eventpregel import audit
from eventpregel.audit.causes import DEPTH, WIDTH, explain, explanation_lines
from eventpregel.audit.summaries import actor_of
from eventpregel.audit.text import moment
from eventpregel.audit.timeline import Entry, Filter, Timeline
from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.commands.querying import tables_of
from eventpregel.cli.failures import Exit, Failure
from eventpregel.cli.formatting import (
    MEASURED_ROWS,
    STANDINGS,
    UNCUT,
    EventPrinter,
    print_state,
    print_table,
    remarks,
)
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import note, paint, progress, say, say_json
from eventpregel.core.errors import CorruptLogError, UnknownThreadError
from eventpregel.core.events import KINDS
from eventpregel.core.values.plain import plain, printable
from eventpregel.core.values.widths import pad, width_of
from eventpregel.log.admin.deletions import fork_points
from eventpregel.log.derived import has_tables
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.files import is_export
from eventpregel.log.repository import project, shown
from eventpregel.log.sql import all_threads, heads

POLL_SECONDS: Final = 0.2
_WIDEST_NAME: Final = 40
_THREAD_COLUMNS: Final = (
    "thread",
    "status",
    "offset",
    "at",
    "parent",
    "experiment",
    "waiting",
    "error",
)
_EVENT_COLUMNS: Final = ("thread", "offset", "at", "kind", "node", "actor", "summary")

full = click.option("--full", is_flag=True, help="Show long values whole.")


class _Listed(NamedTuple):
    found: audit.ThreadStatus
    continued_in: str | None  # a fork from its last event, as with the ancestry of an imported one

    def to_json(self) -> dict[str, Any]:
        more = {"continued_in": self.continued_in} if self.continued_in else {}
        return attrs.asdict(self.found) | more

    def cells(self) -> tuple[Any, ...]:
        found = self.found
        parent, waiting = found.forked_from and found.forked_from[0], map(str, found.waiting)
        about = parent, found.experiment, "\n".join(waiting), found.error
        return found.thread, found.status, found.offset, found.at, *about

    def remarks(self) -> Iterable[str]:
        if self.continued_in is None:
            return remarks(self.found)
        caution = (
            f"fork {self.continued_in} goes on from here",
            "if this thread was imported with that fork, it is only its history: do not resume it",
        )
        return [*caution, *remarks(self.found)]


@command(
    "threads",
    "agent.db",
    "agent.db --status paused",
    "agent.db --waiting 1d --metadata customer=42",
)
@parameters.database
@parameters.statuses
@parameters.time("--older-than", help="Only with no event since then.")
@parameters.time("--newer-than", help="Only with an event since then.")
@parameters.time("--waiting", "waiting_before", help="Only if waiting since then.")
@parameters.assignments("--metadata", help="Only with this in the metadata of its runs.")
@click.option("--experiments", is_flag=True, help="With --status or --waiting: experiments too.")
@parameters.csv
def threads(db: str, as_json: bool, as_csv: bool, **tests: Any) -> None:
    """List threads, their status and what they wait for.

    A crashed thread is one whose run never ended, and that no process holds. Nobody waits for
    an experiment, so --status and --waiting leave those out. TIME is ISO 8601, in UTC unless it has
    an offset, or an age such as 15m, 2h or 7d.
    """
    with logs.reading(db) as log, ExitStack() as stack:
        database = database_of(log)
        own = "statuses", "experiments"  # A mere listing never builds the tables.
        if has_tables(database) or any(tests[name] for name in tests if name not in own):
            from eventpregel.query.listing import ThreadFilter, statuses

            reader = stack.enter_context(tables_of(log, archived=False))
            found = statuses(reader, ThreadFilter(**tests))
        else:
            found = stack.enter_context(_folded(log, *(tests[name] for name in own)))
        forked = fork_points(database)
        listed = (
            _Listed(each, None if each.status in ("done", "running") else forked.get(last_hash))
            for each, last_hash in found
        )
        if as_csv:
            print_table(_THREAD_COLUMNS, map(_Listed.cells, listed), as_json=as_json, as_csv=True)
        elif as_json:
            terminal.say_json_array(map(_Listed.to_json, listed))
        else:
            first = list(islice(listed, MEASURED_ROWS))
            widest = max((width_of(printable(each.found.thread)) for each in first), default=0)
            _print_threads(chain(first, listed), min(widest, _WIDEST_NAME))


@contextmanager
def _folded(
    log: EventLog, wanted: Sequence[str], experiments: bool
) -> Iterator[Iterator[tuple[audit.ThreadStatus, str]]]:
    """Each thread's status, from its events. A damaged one fails the command after the others."""
    database = database_of(log)
    damaged: list[str] = []

    def statuses() -> Iterator[tuple[audit.ThreadStatus, str]]:
        for head in heads(database):
            advance(1)
            try:
                found = audit.status(log, head.thread)
            except UnknownThreadError:  # It was erased just now.
                continue
            except CorruptLogError as error:
                damaged.append(str(error))
                continue
            if not wanted or (found.status in wanted and (experiments or not found.experiment)):
                yield found, head.hash if head.offset == found.offset else ""

    with logs.thread_progress("Reading", log) as advance:
        yield statuses()
    if damaged:
        raise Failure("\n".join(damaged), Exit.FAILED)


def _print_threads(statuses: Iterable[_Listed], width: int) -> None:
    width, is_empty = max(width, len("THREAD")), True
    for listed in statuses:
        found = listed.found
        if is_empty:
            say(paint(f"{'THREAD':<{width}}  STATUS     EVENTS  LAST EVENT (UTC)", "faint"))
        is_empty = False
        fork = "  fork of {} at {}".format(*found.forked_from) if found.forked_from else ""
        fork += " (experiment)" if found.experiment else ""
        say(
            f"{pad(printable(found.thread), width)}  "
            + paint(f"{found.status:<9}", STANDINGS[found.status])
            + printable(f"{found.offset + 1:>8,}  {moment(found.at)}")
            + (fork and paint(fork, "faint")),
            *(f"  {line}" for line in listed.remarks()),
        )
    if is_empty:
        note("No threads.")


@command(
    "log",
    "agent.db refund-1",
    "agent.db refund-1 --kind interrupt_answered --since 2h",
    "agent.db refund-1 --follow",
)
@parameters.database
@parameters.any_thread
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(list(KINDS)),
    metavar="KIND",
    multiple=True,
    help=f"Only events of this kind: {', '.join(KINDS)}.",
)
@click.option("--node", "nodes", metavar="NAME", multiple=True, help="Only events of this node.")
@click.option("--actor", "actors", metavar="NAME", multiple=True, help="Only what this actor did.")
@click.option(
    "--effect", "effects", metavar="NAME", multiple=True, help="Only calls of this effect."
)
@parameters.time("--since", help="Only from this time on.")
@parameters.time("--until", help="Only up to this time.")
@click.option("--from", "start", type=click.IntRange(0), metavar="N", help="The first offset.")
@click.option("--to", "stop", type=click.IntRange(0), metavar="N", help="The last offset.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing events as they are committed.")
@full
@parameters.csv
def log(
    db: str,
    thread: str | None,
    start: int | None,
    stop: int | None,
    follow: bool,
    full: bool,
    as_json: bool,
    as_csv: bool,
    **filters: Any,
) -> None:
    """Show a thread's timeline, or every thread's.

    --kind, --node, --actor and --effect can be repeated. TIME is ISO 8601, in UTC unless it has an
    offset, or an age such as 15m, 2h or 7d. --json prints one object a line.
    """
    if follow and (thread is None or is_export(db)):
        raise click.UsageError("--follow needs a live log and a THREAD.")
    if start is not None and stop is not None and stop < start:
        raise click.UsageError(f"--to {stop} is before --from {start}.")
    wanted = Filter(**filters)
    with logs.reading(db, thread) as opened:
        repository = repository_of(opened)
        if thread is not None and not follow:
            repository.locate(thread, start)
        if thread is None:
            logs.note_archived(opened)
        printer = EventPrinter(logs.count_events(opened, thread) - 1 if thread else 0, full=full)
        printed = 0
        with progress("Reading", lambda: logs.count_events(opened, thread), hidden=follow) as step:
            timelines = (
                Timeline(repository, name, start or 0, stop, wanted)
                for name in ([thread] if thread else all_threads(repository.database))
            )
            entries = (
                entry
                for timeline in timelines
                for _ in (_polls(timeline) if follow else [None])
                for entry in timeline.read(step)
            )
            if as_csv:
                print_table(_EVENT_COLUMNS, map(_cells, entries), as_json=as_json, as_csv=True)
                return
            for entry in entries:
                printed += 1
                if as_json:
                    say(terminal.as_json(entry.to_json(full=full)))
                else:
                    printer.print(entry)
    if not printed and not as_json:
        note("No events match.")


def _cells(entry: Entry) -> tuple[Any, ...]:
    row, about = entry.row, (entry.where, actor_of(entry.body), entry.summary(UNCUT))
    return row.thread, row.offset, row.at, row.kind, *about


def _polls(timeline: Timeline) -> Iterator[None]:
    database, thread = timeline.repository.database, timeline.thread
    if database.head(thread) is None:
        note(f"Waiting for thread {thread!r} to begin. Press Ctrl-C to stop.")
    while (first := timeline.repository.row(thread, 0)) is None:
        time.sleep(POLL_SECONDS)
    while timeline.repository.row(thread, 0) == first:
        yield
        sys.stdout.flush()
        if timeline.is_finished:
            return
        time.sleep(POLL_SECONDS)
    raise Failure(f"Thread {thread!r} was deleted.", Exit.FAILED)


@command("state", "agent.db refund-1", "agent.db refund-1 --at 17 --json")
@parameters.database
@parameters.thread
@parameters.at
@parameters.namespace
def state(db: str, thread: str, at: int | None, ns: str, as_json: bool) -> None:
    """Show a thread's state at any offset.

    This is the state as of the last barrier, at or before that offset.
    """
    with logs.reading(db, thread) as log, progress("Reading"):
        trees = shown(project(repository_of(log), thread, at), ns)
    if as_json:
        say_json({key: plain(tree) for key, tree in trees.items()})
    elif trees:
        print_state(trees, full=True)
    else:
        note("The state is empty at that offset.")


@command("why", "agent.db refund-1 receipt", "agent.db refund-1 amount --at 30")
@parameters.database
@parameters.thread
@click.argument("key")
@parameters.at
@parameters.namespace
@click.option(
    "--depth",
    type=click.IntRange(0),
    default=DEPTH,
    metavar="N",
    help=f"How many steps to follow before skipping to the input; 0 for all. Default: {DEPTH}.",
)
@full
def why(
    db: str, thread: str, key: str, at: int | None, ns: str, depth: int, full: bool, as_json: bool
) -> None:
    """Trace a value back to the input.

    Shows the write, its task, the effects and answers that the task used, what triggered it, and
    so on, with actors and times.
    """
    width, room = (UNCUT, None) if full else (WIDTH, terminal.columns())
    with (
        logs.reading(db, thread) as log,
        progress("Tracing", lambda: at or logs.count_events(log, thread)) as step,
    ):
        found = explain(
            repository_of(log),
            thread,
            key,
            at,
            ns=ns,
            depth=depth or None,
            width=width,
            progress=step,
        )
    say_json(found) if as_json else say(*explanation_lines(found, paint, room))

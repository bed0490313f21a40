"""The `diff` and `transcript` commands."""

from collections.abc import Sequence
from typing import Any

import click

from eventpregel import audit
from eventpregel.audit.comparing import diff_lines
from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit
from eventpregel.cli.parameters import command, thread_of
from eventpregel.cli.terminal import paint, progress, say, say_json, say_json_array
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.files import is_export
from eventpregel.recordings.differences import RecordingDiff, diff_recordings, recording_diff_lines
from eventpregel.recordings.transcripts import transcript_lines
from eventpregel.replay.tolerance import Tolerance


@command(
    "diff",
    "old.jsonl new.jsonl",
    "agent.db refund-1 17 40",
    "agent.db refund-1 what-if",
    "agent.db refund-1 what-if --from 17 --to 9",
)
@parameters.database
@parameters.thread
@click.argument("others", nargs=-1, type=thread_of, metavar="[OTHER_THREAD | FROM [TO]]")
@click.option("--from", "start", type=int, metavar="N", help="The offset of the first state.")
@click.option("--to", "stop", type=int, metavar="N", help="The offset of the second state.")
@parameters.namespace
@parameters.ignore
@parameters.mask
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the states differ.")
def diff(
    db: str,
    thread: str,
    others: Sequence[str],
    start: int | None,
    stop: int | None,
    ns: str,
    exit_code: bool,
    as_json: bool,
    **overlooked: Any,
) -> None:
    """Compare two states, or two recordings.

    Given two exports, it shows what differs in meaning. Otherwise it compares a thread's state at
    two offsets, or the states of two threads.

    An offset that is left out is the thread's last. A lone number that names a thread is taken as
    that thread: use --from for the offset.
    """
    found: audit.StateDiff | RecordingDiff
    if is_export(db) and not others and start is None:
        if stop is not None or ns:
            raise click.UsageError("Two recordings are compared whole: leave --to and --ns out.")
        if not is_export(thread):
            raise click.UsageError(
                f"{thread} is not an export. Give a second export, or a thread and offsets."
            )
        with progress("Reading"):
            found = diff_recordings(db, thread, **overlooked)
        lines = recording_diff_lines(found, paint)
    else:
        with logs.reading(db, thread, *others) as log, progress("Reading"):
            found = audit.diff(log, thread, *_sides(log, others, start, stop), ns=ns, **overlooked)
        lines = diff_lines(found, paint)
    say_json(found) if as_json else say(*lines)
    if found and exit_code:
        raise click.exceptions.Exit(Exit.FAILED)


def _sides(
    log: EventLog, others: Sequence[str], start: int | None, stop: int | None
) -> tuple[int | None, str | None, int | None]:
    are_numbers = all(word.isdecimal() for word in others)
    if len(others) == 1 and (not are_numbers or database_of(log).head(others[0])):
        return start, others[0], stop
    if not others and start is not None:
        return start, None, stop
    if (
        len(others) in (1, 2)
        and are_numbers
        and start is None
        and (stop is None or len(others) == 1)
    ):
        return int(others[0]), None, int(others[1]) if len(others) == 2 else stop
    raise click.UsageError("After THREAD, give another thread, or one or two offsets.")


@command("transcript", "tests/recordings/refund.jsonl", "agent.db refund-1")
@parameters.database
@parameters.any_thread
@parameters.ignore
@parameters.mask
def transcript(db: str, thread: str | None, as_json: bool, **overlooked: Any) -> None:
    """Show what a recording means, as text for a diff.

    It has no times, hashes or made-up ids, and parallel work comes in a fixed order. So it suits
    git's textconv: git config diff.eventpregel.textconv 'eventpregel transcript'
    """
    with logs.recording(db, thread) as (log, meant):
        if len(threads := meant or log.threads()) != 1:
            raise click.UsageError(f"{db} has {len(threads):,} threads. Give one THREAD.")
        with progress("Reading", lambda: logs.count_events(log, threads[0])) as advance:
            tolerance = Tolerance.of(**overlooked)
            lines = transcript_lines(repository_of(log), threads[0], tolerance, advance)
            if as_json:
                say_json_array(lines)
            else:
                for line in lines:
                    say(line)

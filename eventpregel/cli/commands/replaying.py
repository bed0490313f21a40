"""The `replay` command."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import attrs
import click

from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.commands import updating
from eventpregel.cli.commands.visualize import ReplayPage
from eventpregel.cli.failures import Exit, failure_of, in_a_shell
from eventpregel.cli.graphs import load_graph, prints_aside
from eventpregel.cli.parameters import command, thread_of
from eventpregel.cli.terminal import note, progress, say, tell, tell_lines
from eventpregel.core.errors import LogError
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.files import is_export
from eventpregel.recordings.suite import ReplaySummary, Suite, name_in, threads_to_replay
from eventpregel.replay.report import ReplayReport


class _Thread(NamedTuple):
    log: EventLog
    thread: str
    name: str  # in a report


@command(
    "replay",
    "agent:graph tests/recordings/*.jsonl",
    "agent:graph tests/recordings/*.jsonl --coverage --fail-under 90",
    "agent:graph tests/recordings/*.jsonl --update --fake pay=ok",
    "agent:graph agent.db --stub send_email --html divergence.html",
)
@parameters.graph
@click.argument("recordings", metavar="RECORDING...", nargs=-1, required=True)
@click.option("--thread", type=thread_of, metavar="NAME", help="Replay this thread only.")
@parameters.stub
@parameters.ignore
@parameters.mask
@parameters.allow_hosts
@parameters.context
@parameters.config
@click.option(
    "--update", is_flag=True, help="Accept the changes: rewrite the exports that diverge."
)
@parameters.changes
@click.option("--coverage", is_flag=True, help="List the nodes and routes that no recording takes.")
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="Exit with 1 if the coverage is lower. Implies --coverage.",
)
@click.option("--html", metavar="FILE", help="Show every divergence in this HTML file.")
@parameters.plain
def replay(
    graph: str,
    recordings: Sequence[str],
    thread: str | None,
    update: bool,
    coverage: bool,
    fail_under: float | None,
    html: str | None,
    plain: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run today's code against recordings. Exits with 1 if it diverges.

    A RECORDING is an export, or a log, all of whose threads are replayed. Effects are served from
    the recording and never called, and only --update changes it. A cause that breaks several
    recordings is reported once.
    """
    compiled = load_graph(graph)
    if html is not None:
        logs.check_target(html, *recordings)
    options, updated = updating.run(compiled, recordings, options, update=update, only=thread)
    suite = Suite(compiled, coverage=coverage or fail_under is not None, **options)
    page = ReplayPage(html)
    with closing(_threads(recordings, thread, page.read)) as threads:
        for number, found in enumerate(threads):
            if html:
                logs.require_plain(found.log, plain)
            report = _replay(suite, found, as_json)
            if as_json:  # Each is printed as it ends, so that none is kept.
                result = {"recording": logs.name_of(found.log), "ok": report.ok}
                opening = "," if number else '{"replays": ['
                say(opening + terminal.as_json(result | attrs.asdict(report)))
            page.add(report)
    page.write()
    summary = suite.summary()
    covered = summary.coverage
    falls_short = covered is not None and not covered.percent >= (fail_under or 0)
    is_ok = summary.ok and not falls_short
    if as_json:
        counts = covered and {"percent": covered.percent, **attrs.asdict(covered)}
        rest = terminal.as_json(
            {"ok": is_ok, "causes": summary.causes, "coverage": counts} | updated
        )
        say("], " + rest.removeprefix("{"))
    else:
        _print(summary)
        if html:
            tell(f"Wrote {html}.")
    if falls_short:
        note(f"The coverage is under {fail_under:g}%. Record a run that takes what is missing.")
    if not is_ok:
        raise click.exceptions.Exit(Exit.FAILED)


def _threads(
    recordings: Sequence[str], only: str | None, at_end: Callable[[EventLog], None]
) -> Generator[_Thread, None, None]:
    """Each thread to replay, while its recording is open."""

    def count(recording: str) -> int:
        if only is None and not is_export(recording):
            # A log that cannot be read is reported when its turn comes.
            with suppress(LogError), logs.reading(recording) as log:
                return sum(1 for _ in repository_of(log).database.threads())
        return 1

    with progress("Replaying", lambda: sum(map(count, recordings))) as advance:
        for recording in recordings:
            if only is None and is_export(recording):
                with logs.unpacked(recording) as (log, exported):
                    yield _Thread(log, exported, recording)
                    at_end(log)
                advance(1)
                continue
            with logs.reading(recording) as log:
                for thread in threads_to_replay(log) if only is None else [only]:
                    yield _Thread(log, thread, name_in(log, thread))
                    advance(1)
                at_end(log)


def _replay(suite: Suite, found: _Thread, as_json: bool) -> ReplayReport:
    try:
        with prints_aside(as_json):
            return suite.replay(*found)
    except (ValueError, TypeError) as error:  # such as a --stub that names no node
        raise failure_of(error) from error


def _print(summary: ReplaySummary) -> None:
    for cause in summary.causes:
        first, _, rest = str(cause).partition("\n")
        tell(in_a_shell(first), "bad")
        tell_lines(rest + "\n") if rest else say()
    if summary.coverage is not None:
        say(*str(summary.coverage).split("\n"))
    tell(summary.verdict, "good" if summary.ok else "bad")

"""The `replay` command."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import click

from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.commands.visualize import ReplayPage
from eventpregel.cli.failures import Exit, in_a_shell, mistakes
from eventpregel.cli.graphs import load_graph, prints_aside
from eventpregel.cli.parameters import command, thread_of
from eventpregel.cli.terminal import note, output_aside, progress, say, tell, tell_lines
from eventpregel.core.errors import LogError
from eventpregel.core.values.plain import counted
from eventpregel.graph.calls import ReplayArguments
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.admin.exports.jsonlines import refuse_target
from eventpregel.log.files import is_export
from eventpregel.recordings.suite import ReplaySummary, Suite, name_in, threads_to_replay
from eventpregel.whatif.report import Calls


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
        refuse_target(html, *recordings)
    options, updated = _update(compiled, recordings, options, update=update, only=thread)
    suite = Suite(compiled, coverage=coverage or fail_under is not None, **options)
    page = ReplayPage(html)
    opening = '{"replays": ['
    with progress("Replaying", lambda: sum(_count(each, thread) for each in recordings)) as advance:
        for recording in recordings:
            with logs.recording(recording) as (log, exported):
                if html:
                    logs.require_plain(log, plain)
                for name in [thread] if thread else exported or threads_to_replay(log):
                    label = recording if exported and not thread else name_in(log, name)
                    with prints_aside(as_json), mistakes():
                        report = suite.replay(log, name, label)
                    if as_json:  # Each is printed as it ends, so that none is kept.
                        result = {"recording": logs.name_of(log), "ok": report.ok}
                        say(opening + terminal.as_json(result | attrs.asdict(report)))
                        opening = ","
                    page.add(report)
                    advance(1)
                page.read(log)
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


def _update(
    graph: CompiledGraph,
    recordings: Sequence[str],
    given: dict[str, Any],
    *,
    update: bool,
    only: str | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Update the recordings, if asked to. Returns the replay's options, and fields for its JSON."""
    options = parameters.changes_of(given)
    to_replay = {key: options[key] for key in options.keys() & ReplayArguments.__annotations__}
    if not update:
        if options.keys() != to_replay.keys():
            raise click.UsageError("--fake, --answer and --max-live-calls go with --update.")
        return to_replay, {}
    if only is not None:
        raise click.UsageError("--update rewrites whole exports. Leave --thread out.")
    from eventpregel.whatif.updating import UpdateError, Updater, require_export

    for recording in recordings:
        require_export(recording)
    updated, calls = [], Calls()
    with Updater(graph, options) as updater, progress("Updating", recordings.__len__) as advance:
        for recording in recordings:
            try:
                with output_aside(), mistakes():
                    done = updater.update(recording)
            except UpdateError as error:  # The replay goes on to show how it diverges.
                note(str(error))
            else:
                updated += [recording] * done.has_changed
                calls.add(done.calls)
            advance(1)
    note(f"Updated {counted(len(updated), 'recording')}." + (f" {calls}" if updated else ""))
    return to_replay, {"updated": updated, "calls": calls}


def _count(recording: str, only: str | None) -> int:
    if only is None and not is_export(recording):
        # A log that cannot be read is reported when its turn comes.
        with suppress(LogError), logs.reading(recording) as log:
            return logs.count_threads(log)
    return 1


def _print(summary: ReplaySummary) -> None:
    for cause in summary.causes:
        first, _, rest = str(cause).partition("\n")
        tell(in_a_shell(first), "bad")
        tell_lines(rest + "\n") if rest else say()
    if summary.coverage is not None:
        say(*str(summary.coverage).split("\n"))
    tell(summary.verdict, "good" if summary.ok else "bad")

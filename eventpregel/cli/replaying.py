"""The `replay` command."""

from collections.abc import Sequence
from typing import Any

import attrs
import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit, Failure, failure_of, in_a_shell
from eventpregel.cli.graphs import load_graph, prints_aside
from eventpregel.cli.parameters import command, thread_of
from eventpregel.cli.terminal import progress, say_json, tell, tell_lines
from eventpregel.cli.visualize import write_page
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.eventlog import EventLog
from eventpregel.log.plain import counted
from eventpregel.replay.report import ReplayReport


@command(
    "replay",
    "agent:graph tests/recordings/*.jsonl",
    "agent:graph agent.db --stub send_email --html divergence.html",
)
@parameters.graph
@click.argument("recordings", metavar="RECORDING...", nargs=-1, required=True)
@click.option("--thread", type=thread_of, metavar="NAME", help="Replay this thread only.")
@click.option(
    "--stub",
    metavar="NODE",
    multiple=True,
    help="Take this node's writes from the recording, and do not run it. Repeatable.",
)
@click.option("--ignore", metavar="KEY", multiple=True, help="Do not compare this key. Repeatable.")
@parameters.allow_hosts
@parameters.context
@parameters.config
@click.option("--html", metavar="FILE", help="Show the first divergence in this HTML file.")
def replay(
    graph: str,
    recordings: Sequence[str],
    thread: str | None,
    html: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run today's code against recordings. Exits with 1 if it diverges.

    A RECORDING is an export, or a log, all of whose threads are replayed. Effects are served from
    the recording and never called, and the recording is not changed.
    """
    compiled, results, page = load_graph(graph), [], None
    if html is not None:
        logs.check_target(html, *recordings)
    for recording in recordings:
        with logs.chosen(recording, thread) as (log, threads):
            if not threads:
                raise Failure(f"{recording} has no threads, so there is nothing to replay.")
            for name in threads:
                with prints_aside(as_json), progress(f"Replaying {name!r}"):
                    report = _replay(compiled, log, name, options)
                where = logs.name_of(log)
                results.append({"recording": where, "ok": report.ok, **attrs.asdict(report)})
                if not as_json:
                    _print(where, report)
                # Until one diverges, the page shows the first thread.
                if html and page != "diverged" and (page is None or not report.ok):
                    write_page(log, name, html, report.divergence)
                    page = "clean" if report.ok else "diverged"
    diverged = sum(not result["ok"] for result in results)
    if as_json:
        say_json({"ok": not diverged, "replays": results})
    else:
        verdict = f"{diverged:,} diverged" if diverged else "no divergence"
        tell(
            f"Replayed {counted(len(results), 'thread')}: {verdict}.", "bad" if diverged else "good"
        )
        if html:
            tell(f"Wrote {html}.")
    if diverged:
        raise click.exceptions.Exit(Exit.FAILED)


def _replay(graph: CompiledGraph, log: EventLog, thread: str, options: Any) -> ReplayReport:
    try:
        return graph.replay(log, thread, **options)
    except (ValueError, TypeError) as error:  # such as a --stub that names no node
        raise failure_of(error) from error


def _print(recording: str, report: ReplayReport) -> None:
    first, _, rest = str(report).partition("\n")
    first = in_a_shell(first)
    tell(f"{recording}: {first}", "plain" if report.ok else "bad")
    if rest:
        tell_lines(rest + "\n")

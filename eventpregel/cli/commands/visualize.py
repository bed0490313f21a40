"""The commands that make pictures: draw and view."""

import os
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from eventpregel.audit.threads import status
from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Failure
from eventpregel.cli.graphs import load_graph
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import conclude, document_stream, progress, say, say_json
from eventpregel.core.errors import CorruptLogError, UnknownThreadError
from eventpregel.core.events import RunStarted
from eventpregel.graph.drawing import Drawing, brief_json, draw
from eventpregel.log.admin.exports import jsonlines
from eventpregel.log.admin.exports.jsonlines import refuse_target
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.repository import ThreadRepository, project
from eventpregel.replay.report import ReplayReport


@command("draw", "agent:graph", "agent.db refund-1")
@click.argument("source", metavar="MODULE:GRAPH|DB")
@parameters.any_thread
@click.option("--xray", is_flag=True, help="Open the subgraphs; from a log, those that have run.")
def draw_(source: str, thread: str | None, xray: bool, as_json: bool) -> None:
    """Print a graph as a Mermaid flowchart.

    It comes from the code, or from a log: the graph that THREAD last ran under.
    """
    is_code = source.endswith(".py") or re.fullmatch(r"(?!.*://).+:[\w.]+", source)
    if is_code and (source.endswith(".py") or not os.path.exists(source)):
        if thread is not None:
            raise click.UsageError("THREAD goes with a log, not with MODULE:GRAPH.")
        drawing = load_graph(source).get_graph(xray=xray)
    else:
        with logs.recording(source, thread) as (log, meant):
            drawing = _recorded(repository_of(log), meant or log.threads(), xray)
    say_json(brief_json(drawing)) if as_json else say(*drawing.draw_mermaid().split("\n")[:-1])


def _recorded(repository: ThreadRepository, threads: list[str], xray: bool) -> Drawing:
    if not threads:
        raise Failure(f"{repository.database.name} has no threads, and so no graph.")
    now = project(repository, threads[0])
    for other in threads[1:]:
        if project(repository, other).root.graph != now.root.graph:
            raise Failure(f"{now.thread!r} and {other!r} ran different graphs. Name a THREAD.")
    inside: dict[str, dict[str, str]] = {}  # by graph and node: the subgraph that it calls
    for segment in reversed(list(repository.lineage(now.thread, now.offset))) if xray else ():
        for _, body, after in repository.scan(*segment):
            if isinstance(body, RunStarted) and body.caller:
                outer = after.frames[body.caller[0]]
                inside.setdefault(outer.graph, {})[outer.tasks[body.caller[1]].node] = body.graph

    def drawn(graph: str, *around: str) -> Drawing:
        calls = inside.get(graph, {}).items() if graph not in around else ()
        return draw(now.graphs[graph].outline, {n: drawn(g, graph, *around) for n, g in calls})

    return drawn(now.root.graph)


class ReplayPage:
    """The page of `replay --html`: every thread that diverged, or else the first thread.

    With no target it does nothing.
    """

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._reports: list[ReplayReport] = []  # of the recording that is open
        self._diverged: list[dict[str, Any]] = []
        self._first: list[dict[str, Any]] = []
        self._log: EventLog | None = None

    def add(self, report: ReplayReport) -> None:
        if self._target and not (report.ok and self._reports):
            self._reports.append(report)

    def read(self, log: EventLog) -> None:
        """Take what the reports so far need from their recording, before it is closed."""
        if divergences := [report.divergence for report in self._reports if report.divergence]:
            only = {report.thread for report in self._reports if not report.ok}
            self._diverged.append(read_document(log, None, only=only, divergences=divergences))
        elif self._reports and self._log is None:
            self._first.append(read_document(log, self._reports[0].thread))
        self._reports, self._log = [], log

    def write(self) -> None:
        if self._target and self._log is not None:
            write_page(self._log, self._diverged or self._first, self._target)


def read_document(log: EventLog, thread: str | None, **choices: Any) -> dict[str, Any]:
    from eventpregel.viewer import document

    with progress("Drawing"):
        return document(log, thread, source=logs.name_of(log), **choices)


def write_page(log: EventLog, documents: Sequence[dict[str, Any]], target: str) -> None:
    from eventpregel.viewer import page

    html = page(documents)
    file = document_stream() if target == "-" else target
    with jsonlines.writing(database_of(log), file) as write:
        write(html)


@command(
    "view",
    "agent.db",
    "agent.db refund-1 -o refund-1.html",
    "agent.db --status failed --since 7d",
    "agent.db --live",
)
@parameters.database
@parameters.any_thread
@parameters.statuses
@parameters.time(
    "--since", help="Only threads with an event since this time, or this long ago, as in 7d."
)
@parameters.output
@parameters.plain
@click.option("--live", is_flag=True, help="Serve a page that follows the log, and write no file.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="For --live.")
def view(
    db: str,
    thread: str | None,
    statuses: Sequence[str],
    since: datetime | None,
    output: str | None,
    plain: bool,
    live: bool,
    port: int | None,
    as_json: bool,
) -> None:
    """Look at a log in the browser.

    Writes one HTML file that needs no server, network or code, and opens it unless -o is given.
    With --live it serves the page instead, read only, for any number of threads.
    """
    if live and (statuses or since or output or plain):
        raise click.UsageError("--live writes no file, so it takes no option but --port.")
    if live:
        _view_live(db, thread, port or 0, as_json)
        return
    if port is not None:
        raise click.UsageError("--port goes with --live.")
    from eventpregel.viewer import PageTooLargeError

    with logs.reading(db, thread) as log:
        logs.require_plain(log, plain)
        if output is not None:
            refuse_target(output, db)
        only = _passing(log, statuses, since) if statuses or since else None
        try:
            found = read_document(log, thread, only=only)
        except PageTooLargeError as error:
            raise Failure(f"{error} {_how_to_see_less(log, thread, only)}") from error
        if only is not None and not found["threads"]:
            raise Failure("No thread passes these filters. `eventpregel threads` lists them all.")
        target = output or _private_file()
        write_page(log, [found], target)
    if target != "-":
        opened = output is None and _open(target)
        said = f"Wrote {target}" + (", and opened it." if opened else ". Open it in a browser.")
        conclude(as_json, {"file": target, "opened": opened}, said)


def _how_to_see_less(log: EventLog, thread: str | None, only: set[str] | None) -> str:
    from eventpregel.viewer.family import family

    names = family(database_of(log), thread, only)
    if len(names) > 1:
        choose = "choose them" if thread else "name one, or choose them"
        return (
            f"Show fewer than these {len(names):,} threads: {choose} with --status failed or"
            " --since 1d. --live loads them one at a time."
        )
    start = max(0, logs.count_events(log, names[0]) - 100)
    return (
        f"That is thread {names[0]!r} alone, and a page shows a thread whole. Read a part of it"
        f" with `eventpregel log DB THREAD --from {start}`, which also takes --to, --since, --node"
        " and --kind, and its values with `eventpregel state` and `eventpregel why`."
    )


def _view_live(db: str, thread: str | None, port: int, as_json: bool) -> None:
    import threading
    import webbrowser
    from urllib.parse import urlencode

    from eventpregel.cli.commands.serving import serve_viewer

    def announce(url: str) -> None:
        url += "/" if thread is None else f"/#{urlencode({'thread': thread})}"
        conclude(as_json, {"url": url}, f"Showing the log at {url} until Ctrl-C.")
        sys.stdout.flush()
        # A browser in the terminal would wait here for a page that is not yet served.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    with logs.reading(db, thread) as log:
        if thread is not None:
            repository_of(log).locate(thread)
        serve_viewer(log, port, announce)


def _passing(log: EventLog, statuses: Sequence[str], since: datetime | None) -> set[str]:
    passing = set()
    with progress("Reading"):
        for name in log.threads():
            try:
                at = datetime.fromisoformat(repository_of(log).locate(name).at)
                if since and at < since:
                    continue
                if not statuses or status(log, name).status in statuses:
                    passing.add(name)
            except UnknownThreadError:  # It was erased just now.
                continue
            except (CorruptLogError, ValueError):  # No filter hides damage, which the page reports.
                passing.add(name)
    return passing


def _private_file() -> str:
    import tempfile

    handle, path = tempfile.mkstemp(".html", "eventpregel-")
    os.close(handle)
    return path


def _open(path: str) -> bool:
    import webbrowser

    return webbrowser.open(Path(path).as_uri())

"""The commands that make pictures: draw and view."""

import os
import re
from pathlib import Path
from typing import Any

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Failure
from eventpregel.cli.graphs import load_graph
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import document_stream, progress, say, say_json, tell
from eventpregel.core.events import RunStarted
from eventpregel.graph.drawing import Drawing, brief_json, draw
from eventpregel.log.admin import jsonlines
from eventpregel.log.eventlog import EventLog, project, repository_of
from eventpregel.log.repository import ThreadRepository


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
        with logs.chosen(source, thread) as (log, threads):
            drawing = _recorded(repository_of(log), threads, xray)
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


def write_page(log: EventLog, thread: str | None, target: str, divergence: Any = None) -> None:
    from eventpregel.viewer import render

    with progress("Drawing"):
        page = render(log, thread, divergence=divergence, source=logs.name_of(log))
    file = document_stream() if target == "-" else target
    with jsonlines.writing(repository_of(log).database, file) as write:
        write(page)


@command("view", "agent.db", "agent.db refund-1 -o refund-1.html")
@parameters.database
@parameters.any_thread
@parameters.output
def view(db: str, thread: str | None, output: str | None, as_json: bool) -> None:
    """Look at a log in the browser.

    Writes one HTML file that needs no server, network or code, and opens it unless -o is given.
    """
    with logs.reading(db, thread) as log:
        if thread is not None:
            repository_of(log).locate(thread)
        target = output or _private_file()
        logs.check_target(target, db)
        write_page(log, thread, target)
    if target == "-":
        return
    opened = output is None and _open(target)
    if as_json:
        say_json({"file": target, "opened": opened})
    else:
        tell(f"Wrote {target}" + (", and opened it." if opened else ". Open it in a browser."))


def _private_file() -> str:
    import tempfile

    handle, path = tempfile.mkstemp(".html", "eventpregel-")
    os.close(handle)
    return path


def _open(path: str) -> bool:
    import webbrowser

    return webbrowser.open(Path(path).as_uri())

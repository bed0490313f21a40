"""The command that serves graphs over HTTP, and the server of `view --live`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Failure
from eventpregel.cli.graphs import load_function, load_graph
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import conclude
from eventpregel.log.eventlog import EventLog

TOKENS: Final = "EVENTPREGEL_TOKENS"


@command("serve", "agent:graph agent.db", "langgraph.json agent.db --origin http://localhost:3000")
@click.argument("graph", metavar="MODULE:GRAPH|langgraph.json")
@parameters.database
@click.option("--port", type=click.IntRange(0, 65535), default=2024, metavar="N", show_default=True)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen.")
@click.option("--hostname", "hosts", multiple=True, metavar="NAME", help="A name it is reached by.")
@click.option("--origin", "origins", multiple=True, metavar="URL", help="A page that may call it.")
@click.option("--auth", metavar="MODULE:FUNCTION", help="Gives each request's Caller.")
@click.option(
    "--concurrency", type=click.IntRange(0), default=256, metavar="N", help="Runs at once."
)
@click.option(
    "--grace", type=click.FloatRange(0, 86400), default=25, metavar="SECONDS", help="To drain in."
)
def serve(
    graph: str, db: str, port: int, host: str, auth: str | None, as_json: bool, **how: Any
) -> None:
    """Serve a graph, or a project's graphs, to LangGraph's clients.

    Any address but loopback needs --auth, or tokens in EVENTPREGEL_TOKENS, as NAME=TOKEN pairs
    with commas between.
    """
    with _serve_extra():
        from eventpregel.cli.projects import load_project
        from eventpregel.server import access, create_app

    graphs = load_project(graph) if graph.endswith(".json") else {"agent": load_graph(graph)}
    callers = _callers(auth)  # After the project, whose `env` may hold the tokens.
    if callers is None and not access.is_loopback(host):
        raise Failure(
            f"Anyone who can reach {host or 'this machine'} could run the graph and read its"
            f" threads. Set {TOKENS}, or give --auth, or leave --host out."
        )

    def announce(url: str) -> None:
        said = f"Serving {', '.join(graphs)} at {url}"
        conclude(as_json, {"url": url, "assistants": [*graphs]}, said)
        sys.stdout.flush()

    with logs.writing(db, create=True) as log:
        _listen(lambda: create_app(graphs, log, auth=callers, **how), host, port, announce)


def serve_viewer(log: EventLog, port: int, announce: Callable[[str], None]) -> None:
    """Serve the live page of a log, on loopback, until SIGTERM or Ctrl-C."""
    with _serve_extra():
        from eventpregel.server.app import create_viewer

    name, tokens = logs.name_of(log), _callers(None)
    _listen(lambda: create_viewer(log, name, tokens), "127.0.0.1", port, announce)


@contextmanager
def _serve_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Failure(f'Serving needs {error.name}: pip install "eventpregel[serve]".') from None


def _listen(make: Callable[[], Any], host: str, port: int, announce: Callable[[str], None]) -> None:
    with _serve_extra():
        from eventpregel.server.listening import listen

    try:
        app = make()
    except ValueError as error:
        raise Failure(str(error)) from None
    try:
        listen(app, host, port, announce)
    except OSError as error:
        raise Failure(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def _callers(hook: str | None) -> Any:
    text = os.environ.get(TOKENS)
    if hook is not None and text is not None:
        raise Failure(f"Give --auth or {TOKENS}, not both.")
    if text is None:
        return None if hook is None else load_function(hook)
    pairs = [pair.strip().partition("=") for pair in text.split(",")]
    callers = {token: name for name, _, token in pairs if name and token}
    if len(callers) < len(pairs):
        raise Failure(f"{TOKENS} is NAME=TOKEN pairs with commas between, each token a new one.")
    return callers

"""The `fork` command."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import attrs
import click

from eventpregel.audit import status
from eventpregel.cli import logs, parameters
from eventpregel.cli.commands.running import resume_line
from eventpregel.cli.failures import Exit, Failure, describe, mistakes
from eventpregel.cli.formatting import remarks
from eventpregel.cli.graphs import load_graph, on_log, prints_aside
from eventpregel.cli.parameters import command, given_value, thread_of
from eventpregel.cli.terminal import say, say_json, tell
from eventpregel.core.errors import did_you_mean
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.graph.subgraphs import needs_loop
from eventpregel.log.admin.forking import open_effect
from eventpregel.log.eventlog import EventLog, database_of, repository_of
from eventpregel.log.repository import project
from eventpregel.runtime.drivers.flows import run_blocking


@command(
    "fork",
    "agent.db refund-1 --at 27 --into what-if",
    "agent.db refund-1 --at 27 --into half --graph agent:graph --set amount=40",
    """agent.db refund-1 --at 14 --into stricter --result '{"percent": 25}'""",
)
@parameters.database
@parameters.thread
@parameters.at
@click.option("--into", type=thread_of, metavar="NAME", help="Default: THREAD-fork-1, and so on.")
@parameters.assignments(
    "--set", "edits", help="Edit the fork's state, as update_state() does. Needs --graph."
)
@click.option("--graph", metavar="MODULE:GRAPH", help="The graph whose reducers and routers apply.")
@click.option("--as-node", metavar="NAME", help="Make the edit as if this node had written it.")
@given_value("--result", "results", help="Replace the result of an unfinished task's effect.")
@click.option(
    "--effect", metavar="NAME", help="Which effect, by name or call id. Default: the one at N."
)
@click.option("--live", is_flag=True, help="Make a real thread, whose calls are made unasked.")
@parameters.actor
def fork(
    db: str,
    thread: str,
    at: int | None,
    into: str | None,
    edits: Sequence[tuple[str, Any]],
    graph: str | None,
    as_node: str | None,
    results: Sequence[Any],
    effect: str | None,
    live: bool,
    actor: str | None,
    as_json: bool,
) -> None:
    """Start a new thread from any offset of another.

    Nothing is copied, and the first thread is not changed. Finished tasks stay finished. Go on with
    `eventpregel resume`. VALUE is JSON, plain text, or @FILE.

    Without --live the fork is an experiment, which asks before any call that could change the
    world.
    """
    if (edits or as_node) and graph is None:
        raise click.UsageError("An edit runs the graph's reducers: add --graph MODULE:GRAPH.")
    if len(results) > 1 or (effect and not results):
        raise click.UsageError("To replace an effect's result, give --result once.")
    keys = [key for key, _ in edits]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise click.UsageError(f"--set gives {twice!r} two values. An edit takes one for each key.")
    compiled = load_graph(graph) if graph else None
    metadata = {} if actor is None else {"actor": actor}
    with logs.writing(db) as log:
        # Checked first, since a fork that has been made cannot be taken back without a trace.
        at = repository_of(log).locate(thread, at).offset
        if results:
            effect = effect or getattr(next(log.events(thread, start=at)), "call", None)
            open_effect(project(repository_of(log), thread, at), effect)
        if compiled is not None:
            _check_edit(compiled, edits, as_node)
        into = into or _free_name(log, thread)
        with mistakes():  # such as a live fork of an experiment
            name = log.fork(thread, at, into=into, live=live, metadata=metadata)
        if results:
            log.replace_result(name, results[0], effect=effect, metadata=metadata)
        if compiled is not None and (edits or as_node):
            with prints_aside(as_json):
                _edit(on_log(compiled, log), name, dict(edits), as_node, metadata)
        found = status(log, name)
    if as_json:
        say_json(attrs.asdict(found))
        return
    tell(f"Forked {thread} at offset {at} into {name}.")
    if live:
        tell("It is live: its calls are real.", "notice")
    else:
        tell("It is an experiment: it asks before any call that could change the world.")
    if found.status != "done":
        say(*(f"  {line}" for line in remarks(found)), "Go on with:")
        tell(f"  {resume_line(graph or 'MODULE:GRAPH', db, found)}")


def _free_name(log: EventLog, thread: str) -> str:
    names = (f"{thread}-fork-{number}" for number in count(1))
    return next(name for name in names if database_of(log).head(name) is None)


def _check_edit(graph: CompiledGraph, edits: Sequence[tuple[str, Any]], node: str | None) -> None:
    keys, nodes = graph._program.writable, graph.get_graph().nodes
    for key, _ in edits:
        if key not in keys:
            raise Failure(f"The graph has no key {key!r}. {did_you_mean(key, keys)}")
    if node is not None and node not in nodes:
        raise Failure(f"The graph has no node {node!r}. {did_you_mean(node, nodes)}")


def _edit(
    graph: CompiledGraph, thread: str, values: Any, as_node: str | None, metadata: dict[str, str]
) -> None:
    config = {"configurable": {"thread_id": thread}, "metadata": metadata}
    try:
        if needs_loop(graph._program):
            run_blocking(graph.aupdate_state(config, values or None, as_node))
        else:
            graph.update_state(config, values or None, as_node)
    except (Exception, SystemExit) as error:
        problem = describe(error).replace("as_node", "--as-node")
        raise Failure(
            f"{problem}\nThe fork {thread!r} was made, without the edit. Delete it, or fork again"
            " into another name.",
            Exit.FAILED,
        ) from error

"""The commands that run a graph on a thread: run, resume and recover."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

import attrs
import click

from eventpregel import WhatIf
from eventpregel.audit import ThreadStatus, status
from eventpregel.audit.text import Role
from eventpregel.audit.timeline import Timeline
from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.failures import Exit, Failure, describe, failure_of
from eventpregel.cli.formatting import STANDINGS, EventPrinter, print_state, remarks
from eventpregel.cli.graphs import load_graph, on_log, prints_aside
from eventpregel.cli.parameters import command, given_value
from eventpregel.cli.terminal import command_line, paint, progress, say, say_json, tell
from eventpregel.core.commands import Command
from eventpregel.core.errors import did_you_mean
from eventpregel.core.values.plain import counted, plain
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.graph.subgraphs import needs_loop
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.repository import project, shown
from eventpregel.runtime.drivers.flows import run_blocking
from eventpregel.runtime.state.options import merge_configs


@attrs.frozen
class RunRequest:
    """What `run` and `resume` are both told."""

    graph: str
    db: str
    thread: str
    actor: str | None
    context: Any
    config: Mapping[str, Any] | None
    recursion_limit: int | None
    reuse: bool
    no_live: bool
    allow_hosts: Sequence[str]
    as_json: bool

    def run_config(self) -> dict[str, Any]:
        own: dict[str, Any] = {"configurable": {"thread_id": self.thread}}
        if self.actor is not None:
            own["metadata"] = {"actor": self.actor}
        if self.recursion_limit is not None:
            own["recursion_limit"] = self.recursion_limit
        return merge_configs(self.config, own)

    def limits(self) -> list[str]:
        """The flags that decide which calls are made. A hint without them could make more."""
        flags = ["--reuse"] * self.reuse + ["--no-live"] * self.no_live
        return flags + [f"--allow-host={host}" for host in self.allow_hosts]


def resume_line(graph: str, db: str, found: ThreadStatus, *flags: str) -> str:
    """The command that goes on. Its answers carry ids, so that none reaches a later question."""
    answers = [word for each in found.waiting for word in ("--id", each.id, "--answer", "VALUE")]
    return command_line("resume", graph, db, found.thread, *answers, *flags)


_shared_options = parameters.together(
    parameters.actor,
    parameters.context,
    parameters.config,
    click.option(
        "--recursion-limit", type=click.IntRange(1), metavar="N", help="The most steps to run."
    ),
    click.option(
        "--reuse",
        is_flag=True,
        help="On a fork: take the parent's later effect results for identical calls.",
    ),
    click.option("--no-live", is_flag=True, help="Fail rather than make any effect's call."),
    parameters.allow_hosts,
)


@command(
    "run",
    """agent:graph agent.db refund-7 --input '{"request": "A-1042 is cracked"}'""",
    "agent:graph agent.db what-if --reuse --no-live",
)
@parameters.graph
@parameters.database
@parameters.thread
@given_value(
    "--input", "inputs", help="The input: JSON, or @FILE. Without one, the thread goes on."
)
@_shared_options
def run(inputs: Sequence[Any], **shared: Any) -> None:
    """Run a graph on a thread, until it is done or pauses.

    MODULE:GRAPH names a builder, a compiled graph or a function that returns one, as agent:graph or
    path/to/agent.py:graph. DB is created if need be. Exits with 1 if the run fails.
    """
    request = RunRequest(**shared)
    if len(inputs) > 1:
        raise click.UsageError("Give --input once.")
    graph = load_graph(request.graph)
    with logs.writing(request.db, create=bool(inputs)) as log:
        _execute(request, graph, log, inputs[0] if inputs else None)


@command(
    "resume",
    "agent:graph agent.db refund-7 --id 3f9c --answer true --actor ops",
    "agent:graph agent.db refund-7 --id 3f9c --answer yes --id b07e --answer no",
)
@parameters.graph
@parameters.database
@parameters.thread
@given_value("--answer", "answers", help="The answer: JSON, plain text, or @FILE.")
@click.option(
    "--id",
    "ids",
    metavar="ID",
    multiple=True,
    help="The question that each --answer is for: its id, or the start of it.",
)
@_shared_options
def resume(answers: Sequence[Any], ids: Sequence[str], **shared: Any) -> None:
    """Answer a thread's questions, and run on.

    With no --answer, go on from a breakpoint, a failure, a crash or a fork. `eventpregel threads`
    lists the questions and their ids. Exits with 1 if the run fails.
    """
    request = RunRequest(**shared)
    if len(ids) != len(answers) and (ids or len(answers) > 1):
        raise click.UsageError("Give one --answer, or an --id for each --answer.")
    graph = load_graph(request.graph)
    with logs.writing(request.db) as log:
        found = status(log, request.thread)
        given = Command(resume=_addressed(found, answers, ids)) if answers else None
        _execute(request, graph, log, given)


def _addressed(found: ThreadStatus, answers: Sequence[Any], ids: Sequence[str]) -> Any:
    known = [question.id for question in found.waiting]
    if not ids:
        is_by_id = isinstance(answers[0], dict) and any(key in known for key in answers[0])
        if len(known) > 1 and not is_by_id:
            listed = "".join(f"\n  {question.id}  {question}" for question in found.waiting)
            raise Failure(f"{len(known)} questions are open. Say which, with --id:{listed}")
        return answers[0]
    by_id = {}
    for start, answer in zip(ids, answers, strict=True):
        matching = [each for each in known if start and each.startswith(start)]
        if len(matching) != 1:
            raise Failure(
                f"{len(matching) or 'No'} open questions of thread {found.thread!r} have an id that"
                f" starts with {start!r}. {did_you_mean(start, known)}"
            )
        if matching[0] in by_id:
            raise Failure(f"Question {matching[0]} is given two answers. Give it one.")
        by_id[matching[0]] = answer
    return by_id


def drive(
    graph: CompiledGraph, given: Any, config: Any, each: Callable[[], None], **more: Any
) -> None:
    """Run the graph, calling `each` as events are committed, and once more at the end."""

    async def awaited() -> None:
        async with aclosing(graph.astream(given, config, stream_mode="events", **more)) as events:
            async for _ in events:
                each()

    try:
        if needs_loop(graph._program):
            run_blocking(awaited())
        else:
            with closing(graph.stream(given, config, stream_mode="events", **more)) as events:
                for _ in events:
                    each()
    finally:
        each()


def narrator(timeline: Timeline, *, quiet: bool) -> Callable[[], None]:
    """A function that prints what has happened since it was last called."""
    printer = EventPrinter(timeline.next, terse=True)

    def narrate() -> None:
        try:
            for entry in timeline.read():
                printer.print(entry)
            sys.stdout.flush()
        except BrokenPipeError:  # A reader who leaves must not stop a run halfway.
            terminal.stop_printing()

    return (lambda: None) if quiet else narrate


def _execute(request: RunRequest, graph: CompiledGraph, log: EventLog, given: Any) -> None:
    thread, error = request.thread, None
    before = logs.count_events(log, thread)
    each = narrator(Timeline(repository_of(log), thread, before), quiet=request.as_json)
    more: dict[str, Any] = {"context": request.context, "allow_hosts": request.allow_hosts}
    if request.reuse or request.no_live:
        more["what_if"] = WhatIf(reuse=request.reuse, allow_live=not request.no_live)
    try:
        with prints_aside(request.as_json):
            drive(on_log(graph, log), given, request.run_config(), each, **more)
    except (Exception, SystemExit) as raised:
        error = failure_of(raised, Exit.FAILED)
        if error.exit_code == Exit.BUSY or logs.count_events(log, thread) == before:
            raise failure_of(raised) from raised
    _report(request, log, more.get("what_if"))
    if error is not None:
        raise error


def _report(request: RunRequest, log: EventLog, what_if: Any) -> None:
    found = status(log, request.thread)
    state = shown(project(repository_of(log), request.thread))
    if request.as_json:
        counts = {} if what_if is None else {"reused": what_if.reused, "live": what_if.live}
        values = {key: plain(tree) for key, tree in state.items()}
        say_json({**attrs.asdict(found), "state": values, **counts})
        return
    standing = paint(found.status, STANDINGS[found.status])
    kind = " (experiment)" if found.experiment else ""
    say("", f"{paint(found.thread, 'strong')}: {standing} at offset {found.offset}{kind}")
    print_state(state, full=False, indent="  ")
    if what_if is not None:
        tell(f"Effects: {what_if.reused:,} reused, {what_if.live:,} live.")
    if found.status == "paused":
        say("", *remarks(found))
        tell(f"  {resume_line(request.graph, request.db, found, *request.limits())}")


@command("recover", "agent:graph agent.db")
@parameters.graph
@parameters.database
@parameters.context
@parameters.config
@click.option("--experiments", is_flag=True, help="Finish experimental forks too.")
def recover(graph: str, db: str, as_json: bool, **options: Any) -> None:
    """Finish the runs whose process died.

    Paused and live runs are left alone, so this is safe to run on every host at once. Exits with 1
    if a recovered run fails.
    """
    compiled = load_graph(graph)
    with logs.writing(db) as log, prints_aside(as_json), progress("Recovering"):
        recoveries = on_log(compiled, log).recover(**options)
    results = [
        {"thread": each.thread, "status": each.status, "error": each.error and describe(each.error)}
        for each in recoveries
    ]
    if as_json:
        say_json(results)
    else:
        for result in results:
            role: Role = "bad" if result["status"] == "failed" else "plain"
            tell(f"{result['thread']}: {result['status']}", role)
            if result["error"]:
                terminal.tell_lines(f"  {result['error']}")
        tell(f"Found {counted(len(results), 'crashed run')}.")
    if any(each.status == "failed" for each in recoveries):
        raise click.exceptions.Exit(Exit.FAILED)

"""The `check` and `migrate` commands."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit, in_a_shell, mistakes
from eventpregel.cli.graphs import load_graph, prints_aside
from eventpregel.cli.parameters import F, command
from eventpregel.cli.terminal import as_json as json_text
from eventpregel.cli.terminal import say, say_json_array, tell
from eventpregel.log.eventlog import EventLog

if TYPE_CHECKING:
    from eventpregel.migration import MigrationReport

_allow_unchecked = click.option(
    "--allow-unchecked", is_flag=True, help="Pass the threads that can be checked only in part."
)


def _renames(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    names: dict[str, str] = {}
    for text in given:
        old, _, new = text.partition("=")
        if not (old and new):
            raise click.BadParameter(f"{text:.80} is not of the form OLD=NEW.")
        if names.setdefault(old, new) != new:
            raise click.BadParameter(f"{old:.80} is given two new names. Choose one.")
    return names


def _rename(what: str) -> Callable[[F], F]:
    return parameters.repeatable(
        f"--rename-{what}",
        f"rename_{what}s",
        metavar="OLD=NEW",
        callback=_renames,
        help=f"The {what} OLD is now called NEW.",
    )


@command("check", "agent:graph agent.db")
@parameters.graph
@parameters.database
@parameters.threads_or_all
@_allow_unchecked
@parameters.allow_hosts
@parameters.context
@parameters.config
def check(graph: str, db: str, threads: Sequence[str], as_json: bool, **options: Any) -> None:
    """List the threads that this graph could not continue.

    Exits with 1 if there are any, or if one could be checked only in part. It writes nothing: each
    interrupted node runs only as far as it had got, with its finished calls served from the log.
    """
    from eventpregel import migration

    with logs.reading(db) as log:
        report = _run(migration.check, graph, log, threads, as_json, options)
    _print(report, as_json)


@command(
    "migrate",
    "agent:graph agent.db --rename-node review=approve --dry-run",
    "agent:graph agent.db --rename-key total=amount --set currency=EUR",
)
@parameters.graph
@parameters.database
@parameters.threads_or_all
@_rename("node")
@_rename("key")
@_rename("effect")
@parameters.assignments("--set", "values", help="Give KEY this value, in place of any that it has.")
@parameters.repeatable("--drop-key", "drop_keys", metavar="KEY", help="Drop KEY's value.")
@click.option("--name", metavar="NAME", help="Name it. No thread's values change twice by a name.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and write nothing.")
@click.option("--force", is_flag=True, help="Go ahead though a question or a call would change.")
@_allow_unchecked
@parameters.actor
@parameters.allow_hosts
@parameters.context
@parameters.config
def migrate(graph: str, db: str, threads: Sequence[str], as_json: bool, **options: Any) -> None:
    """Bring threads up to a changed graph.

    It appends one migration to each thread that needs it, and can be killed and run again. A
    thread that still could not go on is listed and left as it was, and the command exits with 1.
    """
    from eventpregel import migration

    options["values"] = dict(options["values"])
    with logs.reading(db) if options["dry_run"] else logs.writing(db) as log:
        report = _run(migration.migrate, graph, log, threads, as_json, options)
    _print(report, as_json)


def _run(
    function: "Callable[..., MigrationReport]",
    graph: str,
    log: EventLog,
    threads: Sequence[str],
    as_json: bool,
    options: dict[str, Any],
) -> "MigrationReport":

    compiled = load_graph(graph)
    with (
        logs.thread_progress("Reading threads", log, threads) as advance,
        prints_aside(as_json),
        mistakes(),
    ):
        return function(compiled, log, threads or None, progress=advance, **options)


def _print(report: "MigrationReport", as_json: bool) -> None:
    if as_json:
        _print_json(report)
    else:
        for line in report.lines():
            tell(line if line.startswith("    ") else in_a_shell(line))
        tell(report.verdict, "good" if report.ok else "bad")
    if not report.ok:
        is_busy = report.blocked == sum(len(c.threads) for c in report.causes if c.kind == "busy")
        raise click.exceptions.Exit(Exit.BUSY if is_busy else Exit.FAILED)


def _print_json(report: "MigrationReport") -> None:
    """In pieces, since a list of threads may be too long to hold."""

    def opened(source: object, *names: str) -> str:
        return json_text({name: getattr(source, name) for name in names}).removesuffix("}")

    counts = "threads", "unfinished", "skipped", "blocked", "earlier", "new", "changes"
    say(opened(report, "ok", "action", *counts) + ', "migrated":')
    say_json_array(report.migrated)
    say(', "causes": [')
    for number, cause in enumerate(report.causes):
        say(
            "," * bool(number)
            + opened(cause, "kind", "summary", "cure", "example")
            + ', "threads":'
        )
        say_json_array(cause.threads)
        say("}")
    say("]}")

"""The `whatif` command."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Final

import attrs
import click

from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.failures import Failure, in_a_shell, mistakes
from eventpregel.cli.formatting import print_table
from eventpregel.cli.graphs import load_graph, prints_aside
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import note, say, tell
from eventpregel.log.eventlog import EventLog
from eventpregel.whatif.report import Calls, ThreadOutcome, WhatIfReport

if TYPE_CHECKING:
    from eventpregel.whatif.worker import Done

_MOST_LISTED: Final = 20


@command(
    "whatif",
    "agent:graph agent.db --compare decision",
    "agent:graph agent.db --fake pay=ok --answer true --into whatif.db --html whatif.html",
)
@parameters.graph
@parameters.database
@parameters.threads_or_all
@parameters.repeatable("--compare", metavar="KEY", help="Only this key counts.")
@parameters.changes
@click.option("--into", metavar="DB2", help="Keep the branches here, and reuse what they paid for.")
@click.option("--jobs", type=click.IntRange(1), default=1, metavar="N", help="Use N processes.")
@click.option("--ray", metavar="ADDRESS", help="Use the Ray cluster at this address, or `auto`.")
@click.option("--async", "use_async", is_flag=True, help="Run the graph as ainvoke() does.")
@parameters.stub
@parameters.allow_hosts
@parameters.context
@parameters.config
@click.option("--html", metavar="FILE", help="Write a report that links to each comparison.")
@parameters.plain
@parameters.csv
def whatif(
    graph: str,
    db: str,
    threads: Sequence[str],
    ray: str | None,
    html: str | None,
    plain: bool,
    as_csv: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Try new code on recorded threads, and see what would have changed.

    Each thread is fed its recorded inputs, edits and answers, as an experiment. Unchanged calls
    are served, and changed read-only ones are made. Any other stops its thread. DB is never
    written to.
    """
    from eventpregel.cli.commands.whatif_page import Page
    from eventpregel.whatif.bulk import try_threads

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    options, report = parameters.changes_of(given), WhatIfReport()
    app: Any = load_graph(graph)
    if ray is not None:
        app, options["executor"] = partial(load_graph, graph), _executor(ray)
    with ExitStack() as stack:
        log, exported = stack.enter_context(logs.recording(db))
        threads = threads or exported or ()
        if html:
            logs.require_plain(log, plain)
        page = html and stack.enter_context(closing(Page(log, html, db, options["into"] or db)))
        keep = ("changed", "stopped", "failed") if page else ()
        results = try_threads(app, log, threads or None, options, keep)  # type: ignore[arg-type]

        def outcomes() -> Iterator[ThreadOutcome]:
            for outcome, branch in _watched(results, log, threads, as_json or as_csv):
                shown = attrs.evolve(outcome, reason=in_a_shell(outcome.reason))
                report.count(shown)
                if page:
                    page.add(shown, branch)
                yield shown if options["into"] else attrs.evolve(shown, branch=None)

        stack.enter_context(closing(results))
        if as_json:
            _print_json(outcomes(), report)
        elif as_csv:
            _print_csv(outcomes(), options["compare"])
        else:
            _print_report(outcomes(), report)
        if page:
            note(f"Wrote {' and '.join(page.write(report))}.")


def _executor(address: str) -> Any:
    try:
        from eventpregel.integrations.ray import RayExecutor
    except ImportError:
        raise Failure('--ray needs Ray. Run: pip install "eventpregel[ray]"') from None
    import ray

    try:
        if not ray.is_initialized():
            with terminal.output_aside():
                ray.init(address=address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise Failure(f"Cannot reach a Ray cluster at {address}: {error}") from error
    return RayExecutor()


def _watched(
    results: "Iterator[Done]", log: EventLog, named: Sequence[str], is_for_a_program: bool
) -> "Iterator[Done]":
    """With a progress bar, and with whatever the nodes print kept out of JSON and CSV."""
    with logs.thread_progress("Trying", log, named) as advance:
        while True:
            with prints_aside(is_for_a_program), mistakes((ValueError, TypeError, RuntimeError)):
                done = next(results, None)
            if done is None:
                return
            advance(1)
            yield done


def _print_report(outcomes: Iterable[ThreadOutcome], report: WhatIfReport) -> None:
    """The first threads that are not the same, and then the totals, once `report` has them."""
    listed: list[ThreadOutcome] = []
    for outcome in outcomes:
        if outcome.outcome != "same" and len(listed) < _MOST_LISTED:
            listed.append(outcome)
    if listed:
        rows = ([each.thread, each.outcome, _flipped_at(each), each.detail] for each in listed)
        print_table(["thread", "outcome", "flipped at", "what"], rows)
        if more := sum(report.outcomes.values()) - report.outcomes["same"] - len(listed):
            tell(f"and {more:,} more, which --csv, --json and --html list", "faint")
        say()
    tell(report.verdict, "notice" if listed else "good")
    say(*(f"  {line}" for line in report.summary), str(report.calls))


def _flipped_at(outcome: ThreadOutcome) -> str:
    if (flip := outcome.flip) is None:
        return ""
    where = f"{flip.offset}" if flip.thread == outcome.thread else f"{flip.thread}@{flip.offset}"
    return f"{where} {flip.node}" if flip.node else where


def _print_json(outcomes: Iterable[ThreadOutcome], report: WhatIfReport) -> None:
    opening = '{"threads": ['
    for outcome in outcomes:  # Each is printed as it ends, so that none is kept.
        say(opening + terminal.as_json(outcome))
        opening = ","
    summary = [line._asdict() for line in report.summary]
    totals = {"outcomes": report.outcomes, "summary": summary, "calls": report.calls}
    say(f"{opening.strip(',')}], {terminal.as_json(totals).removeprefix('{')}")


def _print_csv(outcomes: Iterable[ThreadOutcome], keys: Sequence[str]) -> None:
    def row(each: ThreadOutcome) -> list[Any]:
        changed = {change.key: (change.old, change.new) for change in each.changes}
        flip = [each.flip.offset, each.flip.node] if each.flip else [None, None]
        return [
            *(each.thread, each.outcome, each.summary),
            *(value for key in keys for value in changed.get(key, (None, None))),
            *(*flip, each.reason, each.branch, each.skipped_edits, *attrs.astuple(each.calls)),
        ]

    header = [
        *("thread", "outcome", "changes"),
        *(f"{key}_{side}" for key in keys for side in ("old", "new")),
        *("offset", "node", "reason", "branch", "skipped_edits", *attrs.fields_dict(Calls)),
    ]
    # The first is fetched before the header is printed, so that a mistake prints nothing.
    rows = map(row, outcomes)
    print_table(header, chain(list(islice(rows, 1)), rows), as_csv=True)

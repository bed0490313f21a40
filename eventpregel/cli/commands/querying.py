"""The commands that ask about the whole log: sql, search, usage and tables."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from importlib.util import find_spec
from itertools import groupby
from math import isinf
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit
from eventpregel.cli.formatting import print_table
from eventpregel.cli.parameters import command, value_of
from eventpregel.cli.terminal import note, progress, tell
from eventpregel.core.errors import did_you_mean, first_few
from eventpregel.core.values.plain import counted
from eventpregel.log.eventlog import EventLog, database_of

if TYPE_CHECKING:
    from eventpregel.query.reading import Reader

experiments_option = click.option(
    "--experiments", is_flag=True, help="Also count the rows of experimental forks."
)
archived_option = click.option(
    "--no-archived", "archived", flag_value=False, default=True, help="Leave out archived threads."
)


@contextmanager
def tables_of(log: EventLog, *, archived: bool, experiments: bool = False) -> Iterator["Reader"]:
    """The log's tables, up to date. On a damaged log, the command fails once it has printed."""
    from eventpregel.query.reading import reading

    with ExitStack() as stack:
        with progress("Reading new events") as advance:
            database = database_of(log)
            reader = stack.enter_context(
                reading(database, experiments=experiments, archived=archived, progress=advance)
            )
        yield reader
        is_damaged = any(reader.select("SELECT 1 FROM main.threads WHERE status = 'damaged'").rows)
    if is_damaged:
        raise click.exceptions.Exit(Exit.FAILED)


@command(
    "sql",
    "agent.db 'SELECT status, count(*) FROM threads GROUP BY status'",
    "agent.db 'SELECT * FROM calls WHERE name = :name' -p name=send_money --csv",
)
@parameters.database
@click.argument("query")
@click.argument("values", nargs=-1, type=value_of, metavar="[VALUE]...")
@parameters.assignments(
    "-p", "--param", "named", metavar="NAME=VALUE", help="The value of :NAME in the query."
)
@experiments_option
@archived_option
@parameters.csv
def sql(
    db: str,
    query: str,
    values: Sequence[Any],
    named: Sequence[tuple[str, Any]],
    experiments: bool,
    archived: bool,
    **form: Any,
) -> None:
    """Run a SELECT over all threads.

    The tables are threads, runs, calls, questions, waiting and writes, and the SQL is SQLite's for
    any log. Each VALUE fills a ? in the query. Only the table threads has experiments, unless
    --experiments is given.
    """
    if values and named:
        raise click.UsageError("Give values for ? or --param for :NAME, not both.")
    with (
        logs.reading(db) as log,
        tables_of(log, archived=archived, experiments=experiments) as reader,
    ):
        header, rows = reader.select(query, dict(named) or values)
        print_table(header, ([*map(_printable, row)] for row in rows), **form)


def _printable(cell: Any) -> Any:
    """JSON has neither bytes nor infinity."""
    if type(cell) is bytes:
        return cell.hex()
    return str(cell) if type(cell) is float and isinf(cell) else cell


@command("search", "agent.db ann@example.com", "agent.db 'order A-1042' --threads")
@parameters.database
@click.argument("text")
@click.option("--threads", "by_thread", is_flag=True, help="One row for each thread that has it.")
@archived_option
@parameters.csv
def search(db: str, text: str, by_thread: bool, archived: bool, **form: Any) -> None:
    """Find a text in all threads.

    It looks in inputs, prompts, results, questions, answers, state, errors and metadata, for whole
    words in any case. No character of TEXT has a special meaning.
    """
    from eventpregel.query.searching import matches, require_text

    try:
        require_text(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with logs.reading(db) as log, tables_of(log, archived=archived) as reader:
        header, rows = matches(reader, text)
        if by_thread:
            rows = (next(found) for _, found in groupby(rows, itemgetter(0)))
        print_table(header, rows, empty="No match.", **form)


@command("usage", "agent.db --since 7d", "agent.db --by model,node,day --prices prices.json")
@parameters.database
@click.option(
    "--by",
    default="model",
    metavar="NAMES",
    help="What to add up by, with commas: model (the default), node, day, month, thread, graph,"
    " actor or name.",
)
@parameters.time("--since", help="Only calls from this time on.")
@parameters.time("--until", help="Only calls up to this time.")
@click.option("--prices", metavar="FILE", help="Your own prices, in place of the list prices.")
@experiments_option
@archived_option
@parameters.csv
def usage(
    db: str,
    by: str,
    since: datetime | None,
    until: datetime | None,
    prices: str | None,
    experiments: bool,
    archived: bool,
    **form: Any,
) -> None:
    """Add up the tokens and the cost of model calls.

    A price file is JSON, with prices for a million tokens: {"gpt-4o": {"input": 2.5, "output":
    10}}. Without one, the cost is in US dollars at list prices, which need the extra `prices`.
    """
    from eventpregel.query import costs

    groups = list(dict.fromkeys(name.strip() for name in by.split(",")))
    for name in groups:
        if name not in costs.GROUPS:
            raise click.UsageError(f"Cannot add up by {name!r}. {did_you_mean(name, costs.GROUPS)}")
    cure = "Give it in a file, with --prices."
    if prices is not None:
        cost = costs.price_file(prices)
    elif find_spec("genai_prices"):
        cost = costs.list_prices()
    else:
        cost, cure = lambda *_: None, 'Use --prices FILE, or: pip install "eventpregel[prices]"'
    with (
        logs.reading(db) as log,
        tables_of(log, archived=archived, experiments=experiments) as reader,
    ):
        found = costs.totals(reader, groups, cost, since, until)
        print_table(found.header, found.rows, empty="No calls of a model.", **form)
        if found.unpriced:
            note(f"There is no price for {first_few(found.unpriced)}. {cure}")
        if found.uncounted:
            note(f"{counted(found.uncounted, 'call')} reported no tokens, and added nothing.")


@command("tables", "agent.db tables.db")
@parameters.database
@click.argument("file", metavar="OUT.db")
@experiments_option
@archived_option
@parameters.plain
@parameters.csv
def tables(db: str, file: str, experiments: bool, archived: bool, plain: bool, **form: Any) -> None:
    """Write the tables to a file, for Datasette or a notebook.

    OUT.db is new, or an earlier such copy. It is never encrypted, and deleting a thread does not
    reach it.
    """
    from eventpregel.query.exporting import require_free, write_copy

    require_free(file)
    with logs.reading(db) as log:
        logs.require_plain(log, plain)
        with (
            tables_of(log, archived=archived, experiments=experiments) as reader,
            progress("Writing"),
        ):
            written = write_copy(reader, file)
        if not any(form.values()):
            tell(f"Wrote {file}.")
        print_table(["table", "rows"], written.rows.items(), **form)
        if written.shortened:
            note(
                f"In the copy, {counted(written.shortened, 'long value')} that mostly repeat an"
                ' earlier one are shortened with "$repeated". `eventpregel sql` has them whole.'
            )

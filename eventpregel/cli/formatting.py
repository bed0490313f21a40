"""How events, states, threads and tables look in a terminal."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, Final

import click

from eventpregel.audit.summaries import actor_of, names
from eventpregel.audit.text import Role, Span, fitted
from eventpregel.audit.threads import Standing, ThreadStatus
from eventpregel.audit.timeline import Entry
from eventpregel.cli.terminal import columns, document_stream, note, paint, say, say_json_array
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.values.plain import brief, printable
from eventpregel.core.values.trees import Tree
from eventpregel.core.values.widths import clip, pad, width_of

UNCUT: Final = sys.maxsize

STANDINGS: Final[Mapping[Standing, Role]] = {
    "done": "good",
    "paused": "notice",
    "failed": "bad",
    "cancelled": "notice",
    "running": "outside",
    "crashed": "bad",
}
_PIPED_VALUE: Final = 200
_KIND: Final = max(map(len, ev.KINDS))

MEASURED_ROWS: Final = 1000
"""A table's columns are as wide as its first rows need, so that the rest can stream."""
_WIDEST_COLUMN: Final = 60
_NARROWEST_COLUMN: Final = 12
_FORMULA: Final = re.compile(r"[\t\r\n]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")


def is_bookkeeping(body: ev.Body) -> bool:
    engine = ev.GraphDeclared | ev.StepPlanned | ev.VersionsBumped
    return isinstance(body, engine) or (isinstance(body, ev.TaskWrote) and body.node == START)


def _role(body: ev.Body) -> Role:
    match body:
        case ev.TaskFailed() | ev.WritesRejected() | ev.EffectFinished(outcome="raised"):
            return "bad"
        case ev.EffectStarted() | ev.EffectFinished():
            return "outside"
        case ev.InterruptRaised() | ev.InterruptAnswered() | ev.StateEdited() | ev.Branched():
            return "notice"
        case ev.GraphMigrated():
            return "notice"
        case ev.RunEnded():
            return STANDINGS[body.status]
    return "faint" if is_bookkeeping(body) else "plain"


class EventPrinter:
    """One line an event. On a terminal it is cut to fit, but never so as to lose the actor."""

    def __init__(self, last_offset: int, *, full: bool = False, terse: bool = False) -> None:
        self._digits = max(len(str(last_offset)), 3)
        self._columns = None if full else columns()
        self._value = UNCUT if full else self._columns or _PIPED_VALUE
        self._terse = terse
        self._heading: tuple[str, str] | None = None

    def print(self, entry: Entry) -> None:
        row = entry.row
        if self._terse and is_bookkeeping(entry.body):
            return
        role, actor, where = _role(entry.body), actor_of(entry.body), entry.where
        parts: list[Span] = [(f"{row.offset:>{self._digits}}  ", "faint")]
        if not self._terse:
            self._head(row.thread, row.at[:10])
            parts += [(f"{row.at[11:19]}  ", "faint"), (f"{row.kind:<{_KIND}}  ", role)]
        if where:
            parts.append((f"{where}: ", "faint" if role == "faint" else "strong"))
        said: Span = entry.summary(self._value), role if self._terse or role == "faint" else "plain"
        by: Span = "" if actor is None else f" by {actor}", "person"
        say(fitted(parts, said, [by], paint, self._columns))

    def _head(self, thread: str, day: str) -> None:
        if self._heading != (thread, day):
            if self._heading is not None:
                say()
            self._heading = thread, day
            say(paint(thread, "strong") + paint(f"  {day}, times in UTC", "faint"))


def print_state(state: Mapping[str, Tree], *, full: bool, indent: str = "") -> None:
    """A key a line; a list or dict that is too long for that, an item a line."""
    room = (columns() or 100) - len(indent)
    for key, tree in state.items():
        name, line = indent + paint(key, "strong"), brief(tree, UNCUT if full else room)
        if not full:
            say(f"{name} = {printable(clip(line, max(room - width_of(key) - 3, 20)))}")
        elif width_of(key + line) + 3 <= room or not (items := _items(tree)):
            say(f"{name} = {printable(line)}")
        else:
            say(f"{name} =")
            for label, item in items:
                say(paint(f"{indent}  {label} ", "faint") + printable(brief(item, UNCUT)))


def _items(tree: Tree) -> Iterable[tuple[str, Tree]]:
    if type(tree) is list:
        return [(f"[{index}]", item) for index, item in enumerate(tree)]
    if type(tree) is dict and "$" not in tree:
        return [(f"{key}:", item) for key, item in tree.items()]
    return []


def remarks(found: ThreadStatus) -> Iterable[str]:
    """What a thread waits for, or what stopped it."""
    if found.error:
        yield paint(found.error, "bad")
    for question in found.waiting:
        yield paint(str(question), "notice") + paint(f"  id {question.id}", "faint")
    if found.next and not found.waiting:
        yield paint(f"next: {names(found.next)}", "faint")


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    *,
    as_json: bool = False,
    as_csv: bool = False,
    empty: str = "No rows.",
) -> None:
    """Print rows as they come: in columns, as a JSON array of objects, or as CSV.

    A cell is text, a number, None or JSON data. Only a terminal gets cells cut to fit.
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if as_json:
        say_json_array(dict(zip(header, row, strict=True)) for row in rows)
    elif as_csv:
        _print_csv(chain([header], rows))
    elif first := list(islice(rows := iter(rows), MEASURED_ROWS)):
        _print_columns(header, first, rows)
    else:
        note(empty)


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False, default=str)


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float)


def _print_csv(rows: Iterable[Sequence[Any]]) -> None:
    """In UTF-8. An apostrophe goes before text that a spreadsheet would run as a formula."""
    on_terminal = SimpleNamespace(write=lambda line: say(line.removesuffix("\r\n")))
    writer = csv.writer(on_terminal if sys.stdout.isatty() else document_stream())
    for row in rows:
        texts = (_text(cell).encode(errors="backslashreplace").decode() for cell in row)
        writer.writerow(
            f"'{text}" if _FORMULA.match(text) and not _is_number(cell) else text
            for cell, text in zip(row, texts, strict=True)
        )


def _print_columns(
    header: Sequence[str], first: Sequence[Sequence[Any]], rest: Iterable[Sequence[Any]]
) -> None:
    by_column = list(zip(header, *first, strict=True))
    widths = [max(width_of(printable(_text(cell))) for cell in cells) for cells in by_column]
    numeric = [any(map(_is_number, cells)) for cells in by_column]
    room, widest = columns(), _WIDEST_COLUMN
    if room is not None:
        fitting = range(room, _NARROWEST_COLUMN, -1)
        fits = (most for most in fitting if sum(min(w, most) + 2 for w in widths) <= room + 2)
        widest = next(fits, _NARROWEST_COLUMN)

    def line(row: Sequence[Any]) -> str:
        cells = []
        for cell, width, is_right in zip(row, widths, numeric, strict=True):
            text, width = printable(_text(cell)), width if is_right else min(width, widest)
            if room is not None and not _is_number(cell):
                text = clip(text, max(width, widest))
            cells.append(" " * (width - width_of(text)) + text if is_right else pad(text, width))
        return "  ".join(cells).rstrip()

    say(paint(line(header), "faint"))
    for row in chain(first, rest):
        say(line(row))

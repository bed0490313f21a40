"""Everything that a command prints goes through here.

Whoever talked to the agent may have written the text in a log, so it must not forge a line or act
on a terminal. `say` and `tell` print one line for each string, and spell out its control
characters. `tell_lines`, `note` and errors keep line breaks, but put a bar after each.
"""

import io
import json
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from itertools import count
from typing import IO, Any, Final, cast

import attrs
import click

from eventpregel.audit.text import Role
from eventpregel.cli.failures import BAR, Failure, fit_to_show, without_passwords
from eventpregel.core.values.plain import printable

PATIENCE: Final = 0.5
"""Work that takes longer than this many seconds gets a progress bar."""

_STYLES: Final[dict[Role, dict[str, Any]]] = {
    "faint": {"dim": True},
    "strong": {"bold": True},
    "good": {"fg": "green"},
    "bad": {"fg": "red"},
    "notice": {"fg": "yellow"},
    "outside": {"fg": "cyan"},
    "person": {"fg": "magenta"},
}

_PAINTED: Final = "".join(click.style("", **style) for style in _STYLES.values())
_STYLE_CODE: Final = re.compile(
    "({})".format("|".join(map(re.escape, re.findall(r"\x1b\[\d+m", _PAINTED))))
)

_bars_in_the_way: Final[list[Callable[[], None]]] = []


def prepare_streams() -> None:
    """Python gives None for a standard stream that was closed when it started."""
    if sys.stdout is None:
        raise Failure(f"Standard output is closed. To discard it, send it to {os.devnull}.")
    for name, mode in ("stdin", "r"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def output_aside() -> Iterator[None]:
    """Send standard output to standard error. Its descriptor too, which subprocesses inherit."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@lru_cache(maxsize=1)
def _takes_colour(stream: Any) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, role: Role) -> str:
    text = printable(text)
    if role in _STYLES and _takes_colour(sys.stdout):
        return click.style(text, **_STYLES[role])
    return text


def columns() -> int | None:
    """The terminal's width, or None when the output goes elsewhere."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def say(*lines: str) -> None:
    """Print lines, which may be painted. Not `click.echo`, which flushes each one."""
    for line in lines or ("",):
        parts = _STYLE_CODE.split(line) if _takes_colour(sys.stdout) else [line]
        parts[::2] = map(printable, parts[::2])
        _write("".join(parts) + "\n")


def _write(text: str) -> None:
    _make_way()
    sys.stdout.write(text)


def _make_way() -> None:
    """Lines that scroll past are their own sign of progress, and a bar would garble them."""
    while _bars_in_the_way:
        _bars_in_the_way.pop()()


def tell(line: str, role: Role = "plain") -> None:
    say(paint(line, role))


def tell_lines(report: str) -> None:
    """Print the details of the line before, such as an error or a diff, behind a bar."""
    say(*(line and BAR + printable(line) for line in report.split("\n")))


def note(text: str) -> None:
    _make_way()
    sys.stdout.flush()
    click.echo(fit_to_show(text), err=True)


def as_json(value: Any, indent: int | None = None) -> str:
    """In ASCII alone, so no terminal acts on it and no encoding can spoil it."""
    return json.dumps(value, indent=indent, default=_jsonable)


def _jsonable(value: Any) -> Any:
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else str(value)


def say_json(value: Any) -> None:
    _write(as_json(value, indent=2) + "\n")


def conclude(is_for_a_program: bool, result: Any, *lines: str) -> None:
    """How a command ends: with its result as JSON, or with lines that say the same."""
    say_json(result) if is_for_a_program else say(*map(printable, lines))


def say_json_array(items: Iterable[Any]) -> None:
    """One array, written an item at a time."""
    opening = "[\n"
    for item in items:
        _write(f"{opening}  {as_json(item)}")
        opening = ",\n"
    _write("[]\n" if opening == "[\n" else "\n]\n")


def document_stream() -> IO[str]:
    """Standard output for a whole file. A terminal gets it in ASCII, so cannot act on it."""
    sys.stdout.flush()
    return cast(IO[str], _Document())


class _Document:
    name = "standard output"

    def write(self, text: str) -> None:
        _make_way()
        if sys.stdout.isatty():
            text = re.sub("[^\n -~]+", lambda found: json.dumps(found[0])[1:-1], text)
        sys.stdout.buffer.write(text.encode())


def command_line(*words: object) -> str:
    return without_passwords(shlex.join(["eventpregel", *map(str, words)]))


def stop_printing() -> None:
    """After the reader has gone: let later writes, and the flush at exit, go nowhere."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.close(nowhere)


@contextmanager
def progress(
    label: str, total: Callable[[], int] | None = None, *, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. `total` is asked only if a bar appears."""
    done, finished = 0, threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def draw() -> None:
        if finished.wait(PATIENCE):
            return
        length = total() if total else None
        bar = click.progressbar(count(), length, printable(label), file=sys.stderr, show_eta=False)
        while not finished.wait(0.1):
            bar.update(max(done - bar.pos, 0) if length else 1)
        sys.stderr.write("\r\x1b[K\x1b[?25h")  # Erase the bar, and show the cursor again.
        sys.stderr.flush()

    def dismiss() -> None:
        finished.set()
        if drawer.is_alive():
            drawer.join()

    drawer = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty() and not hidden:
        drawer.start()
        if sys.stdout.isatty():
            _bars_in_the_way.append(dismiss)
    try:
        yield advance
    finally:
        dismiss()

"""From an error to a message and an exit code."""

import re
import shlex
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Final

import click

from eventpregel.core.errors import CorruptLogError, EventPregelError, LogBusyError, ThreadBusyError
from eventpregel.core.values.plain import printable


class Exit(IntEnum):
    FAILED = 1
    """A check or a run failed."""
    MISTAKE = 2
    BUSY = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


BAR: Final = "  | "
"""Starts each further line of a text that may hold a log's line breaks, so none passes for ours."""

# The library's messages give their cure in Python.
_IN_A_SHELL: Final = {
    "forks=True": "--forks",
    "plain=True": "--plain",
    "archived=False": "--no-archived",
    ", or pass `key` to EventLog. With readonly=True, it can": ". It can",
    "force=True": "--force",
    "ancestors=True": "--ancestors",
    "archive=DIR": "--archive DIR",
    "with answer=VALUE": "with --answer VALUE",
    "max_live_calls": "--max-live-calls",
    "in the config: {'recursion_limit': 100}": "with --recursion-limit",
    "invoke it with None": "use `eventpregel resume`",
    "pass None as the input": "leave out --answer",
    "The graph got None as its input": "There is no --input",
    ", or None for a log in memory": "",
}
_ALLOW_HOSTS: Final = re.compile(r"allow_hosts=\['([^']*)'\]")
_FAKE: Final = re.compile(r"fake=\{'([^']*)': VALUE\}")
_PASSWORD: Final = re.compile(r"(://[^:/\s]*:)\S*(?=@)|(password=)[^&\s]*")
_LIBRARIES: Final = (
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<",
)


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.MISTAKE) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def in_a_shell(message: str) -> str:
    for python, shell in _IN_A_SHELL.items():
        message = message.replace(python, shell)
    message = _FAKE.sub(lambda found: f"--fake {shlex.quote(found[1])}=VALUE", message)
    return without_passwords(_ALLOW_HOSTS.sub(r"--allow-host \1", message))


def fit_to_show(message: str) -> str:
    return f"\n{BAR}".join(map(printable, in_a_shell(message).rstrip("\n").split("\n")))


def failure_of(error: Exception | SystemExit, code: Exit = Exit.MISTAKE) -> Failure:
    if isinstance(error, ThreadBusyError | LogBusyError):
        code = Exit.BUSY
    elif isinstance(error, CorruptLogError):
        code = Exit.FAILED
    failure = Failure(describe(error), code)
    failure.__cause__ = error
    return failure


@contextmanager
def mistakes(kinds: tuple[type[Exception], ...] = (ValueError, TypeError)) -> Iterator[None]:
    """Around a call of the library that may refuse an argument, such as a node to stub."""
    try:
        yield
    except kinds as error:
        raise failure_of(error) from error


def describe(error: BaseException) -> str:
    """The error on one line; and, if it came from the user's code, where."""
    if isinstance(error, EventPregelError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not own and type(error) in (ValueError, TypeError, RuntimeError):
        return str(error)  # The engine's own words about a bad argument.
    where = "".join(f"\n  at {at.filename}:{at.lineno}, in {at.name}" for at in own[-1:])
    if isinstance(error, SystemExit):
        return (
            f"The graph's code called sys.exit({error.code!r}). Return, or raise an error.{where}"
        )
    return f"{type(error).__name__}: {error}{where}"

"""The arguments and options that several commands share."""

import json
import re
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import reduce
from pathlib import Path
from typing import Any, Final, TypeVar, get_args

import click

from eventpregel.audit.threads import Standing
from eventpregel.log.records import thread_name
from eventpregel.replay.tolerance import compile_mask

F = TypeVar("F", bound=Callable[..., Any])

_UNITS: Final = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_MISSPELLED: Final = {"true": "true", "false": "false", "none": "null", "null": "null"}


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Left to itself, click would not show the text of a `ValueError`."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


thread_of, mask_of = _checked(thread_name), _checked(compile_mask)


def value_of(text: str) -> Any:
    """JSON, or else plain text. `@FILE` reads JSON from a file, and `@-` from standard input."""
    try:
        if text.startswith("@"):
            return json.loads(
                sys.stdin.buffer.read() if text == "@-" else Path(text[1:]).read_bytes()
            )
        return json.loads(text)
    except OSError as error:
        raise click.BadParameter(
            f"Cannot read {text[1:]}: {error.strerror}. For text that starts with @, use a JSON"
            " string, in double quotes."
        ) from None
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("@", "{", "[", '"')):
            raise click.BadParameter(f"{text:.80} is not valid JSON: {error}.") from None
    if meant := _MISSPELLED.get(text.strip().lower()):  # The text "False" would count as a yes.
        raise click.BadParameter(f"Write {meant} for the JSON value, or '\"{text}\"' for the text.")
    return text


def object_of(text: str) -> dict[str, Any]:
    if not isinstance(value := value_of(text), dict):
        raise click.BadParameter(f'{text:.80} is not a JSON object, such as {{"key": 1}}.')
    return value


def assignment_of(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{text:.80} is not of the form KEY=VALUE, such as amount=40.")
    return key, value_of(value)


def time_of(text: str) -> datetime:
    """ISO 8601, in UTC unless it names an offset; or a span such as `15m`, back from now."""
    try:
        if ago := re.fullmatch(r"(\d+)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text:.80} is not a time. Write 2026-03-01, 2026-03-01T14:30, or an age such as 15m,"
            " 2h or 7d."
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def command(name: str, *examples: str) -> Callable[[Callable[..., Any]], click.Command]:
    """A command, with its examples at the foot of its help, and `--json`."""
    lines = "".join(f"\n  eventpregel {name} {example}".rstrip() for example in examples)
    epilog = f"\b\nExample{'s' if len(examples) > 1 else ''}:{lines}"

    def decorate(function: Callable[..., Any]) -> click.Command:
        made = click.command(name, epilog=epilog)(function)
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        return made

    return decorate


def repeatable(*names: str, help: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **settings)


def assignments(*names: str, help: str, metavar: str = "KEY=VALUE") -> Callable[[F], F]:
    return repeatable(*names, type=assignment_of, metavar=metavar, help=help)


def time(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, type=time_of, metavar="TIME", **settings)


def given_value(*names: str, **settings: Any) -> Callable[[F], F]:
    """An option whose values come as a tuple, so that `null` differs from leaving it out."""
    return click.option(*names, type=value_of, metavar="VALUE", multiple=True, **settings)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator for options that the help is to list in this order."""
    return lambda function: reduce(lambda made, option: option(made), reversed(options), function)


def changes_of(given: dict[str, Any]) -> dict[str, Any]:
    """A command's options as Python keywords, less those of `changes` that were not given."""
    options = dict(given)
    fake, answers, most = (options.pop(name) for name in ("fake", "answer", "max_live_calls"))
    if len(answers) > 1:
        raise click.UsageError("Give one --answer. It is the answer to every new question.")
    options |= {"fake": dict(fake)} if fake else {}
    options |= {"answer": answers[0]} if answers else {}
    return options if most is None else options | {"max_live_calls": most}


database = click.argument("db")
thread = click.argument("thread", type=thread_of)
any_thread = click.argument("thread", type=thread_of, required=False)
threads = click.argument("threads", type=thread_of, nargs=-1)
threads_or_all = click.argument("threads", metavar="[THREAD]...", type=thread_of, nargs=-1)
graph = click.argument("graph", metavar="MODULE:GRAPH")
at = click.option("--at", type=int, metavar="N", help="The offset. Default: the last event.")
namespace = click.option(
    "--ns", default="", metavar="NS", help="A subgraph that is open at that offset, by namespace."
)
csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
statuses = repeatable(
    "--status",
    "statuses",
    type=click.Choice(get_args(Standing)),
    metavar="STATUS",
    help=f"Only threads that are: {', '.join(get_args(Standing))}.",
)
actor = click.option("--actor", metavar="NAME", help="Who is doing this, for the record.")
output = click.option("-o", "--output", metavar="FILE", help="The file to write.")
ignore = repeatable("--ignore", metavar="KEY", help="Do not compare this key.")
mask = repeatable(
    "--mask",
    type=mask_of,
    metavar="REGEX",
    help="Do not compare the text that this matches, such as a date.",
)
plain = click.option("--plain", is_flag=True, help="Of an encrypted log, write it unencrypted.")
stub = repeatable(
    "--stub", metavar="NODE", help="Take this node's writes from the recording, and do not run it."
)
allow_hosts = repeatable(
    "--allow-host",
    "allow_hosts",
    metavar="HOST",
    help="Let an experiment reach HOST or HOST:PORT outside any effect.",
)
changes = together(  # for what new code does that a recording does not hold: see `changes_of`
    assignments(
        "--fake",
        metavar="EFFECT=VALUE",
        help="Give the changed calls of EFFECT this result, and do not make them.",
    ),
    given_value("--answer", help="The answer to new questions."),
    click.option(
        "--max-live-calls",
        type=click.IntRange(0),
        metavar="N",
        help="Make at most N changed read-only calls in all, such as a model's. Default: 1000.",
    ),
)
context = click.option(
    "--context", type=value_of, metavar="JSON", help="The graph's context. It is never logged."
)
config = click.option(
    "--config", type=object_of, metavar="JSON", help="The run's config, as for invoke()."
)

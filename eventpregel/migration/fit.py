"""Whether the values that a thread holds still fit today's classes and schemas.

A resume finds this out when a node reads them. Here it is found out beforehand.
"""

from collections.abc import Collection, Iterator
from typing import Any, get_origin

from eventpregel.core.commands import START
from eventpregel.core.errors import StoredTypeError
from eventpregel.core.planner import upcoming
from eventpregel.core.projection import Frame
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.execution.changes import Problem
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.inputs import Reader, present

_CURE = (
    "Give a new field a default, register a class that has moved under its old name, or replace"
    " the value with `eventpregel migrate`."
)


def misfits(
    frame: Frame, known: Collection[str], program: Program, *, is_whole: bool
) -> list[Problem]:
    """`known` are the keys that the old graph had. Unless `is_whole`, some have been lost."""
    found = list(_undecodable(frame, program))
    if is_whole and not found:
        found = list(_missing(frame, known, program)) or list(_refused(frame, program))
    return found


def _held(frame: Frame, program: Program) -> Iterator[tuple[str, Tree]]:
    for key, tree in *frame.values.items(), *frame.saved.items():
        if key in program.writable:
            yield f"a value for {key!r}", tree
    for task in frame.finished():
        yield from ((f"a value for {key!r}", tree) for key, tree in task.writes or ())
    for task in frame.unfinished():
        yield f"an input for {task.node!r}", task.arg
    yield from ((f"an input for {due.node!r}", due.arg) for due in frame.agenda)


def _undecodable(frame: Frame, program: Program) -> Iterator[Problem]:
    for what, tree in _held(frame, program):
        try:
            program.codec.decode(tree)
        except StoredTypeError as error:
            yield Problem("class", f"holds {what} whose class no longer fits", _CURE, str(error))


def _missing(frame: Frame, known: Collection[str], program: Program) -> Iterator[Problem]:
    """Nothing enforces a TypedDict, so only a key that its input has newly come to need counts."""
    schema = get_origin(program.input_type) or program.input_type
    for key in sorted(getattr(schema, "__required_keys__", ())):
        is_stored = key in program.writable and key not in program.topology.untracked
        if is_stored and key not in known and key not in frame.values:
            yield _required(key, " If a node writes it before any reads it, mark it NotRequired.")


def _required(key: str, more: str = "") -> Problem:
    cure = f"Run `eventpregel migrate` with --set {key}=VALUE.{more}"
    return Problem("required", f"has no value for the required key {key!r}", cure)


def _refused(frame: Frame, program: Program) -> Iterator[Problem]:
    """A schema that is a class is built as it would be for the nodes that are next."""
    tasks = upcoming(frame, program.topology.deferred, "")
    nodes = {task.node for task in tasks if task.writes is None and not task.sent} - {START}
    for reads in dict.fromkeys(program.nodes[node].reads for node in sorted(nodes)):
        if reads.build is None or frame.intent is not None:
            continue
        state = Reader(frame, program.codec).read(reads)
        try:
            present(reads, dict(state), 1)
        except Exception as error:
            absent = [key for key in reads.keys if key not in state and _is_named(key, error)]
            for key in (key for key in absent if key not in program.topology.untracked):
                yield _required(key, " Or give it a default.")
            if not absent:
                summary = "has a state that its schema now refuses"
                yield Problem("class", summary, _CURE, f"{type(error).__name__}: {error}")


def _is_named(key: str, error: Any) -> bool:
    if hasattr(error, "errors"):  # pydantic's
        return any(each["type"] == "missing" and each["loc"] == (key,) for each in error.errors())
    return isinstance(error, TypeError) and repr(key) in str(error)

"""Errors and warnings. Each message says what happened, where, and what to do."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal


class EventPregelError(Exception):
    """The base of the errors that eventpregel defines."""

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)  # Not that of a base which LangGraph has added.

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses build their message in __init__, so copying must not call it again.
        return BaseException.__new__, (type(self),), {"args": self.args, **vars(self)}


class GraphWarning(UserWarning):
    """Something legal that is probably a mistake. `compile(strict=True)` raises instead."""


class GraphRecursionError(EventPregelError, RecursionError):
    """A run used up its `recursion_limit`. The thread can go on."""


class InvalidUpdateError(EventPregelError):
    """A write or a route that the graph cannot accept."""


class EmptyChannelError(EventPregelError):
    """A channel was read while it held no value."""


class EmptyInputError(EventPregelError):
    """A run was given no input and has nothing to continue."""


class GraphChangedError(EventPregelError):
    """The thread has work pending for a node that the graph no longer has."""


class UnknownInterruptError(EventPregelError):
    """An answer was given to a question that is not open."""


class QuestionChangedError(EventPregelError):
    """A resumed node asked something other than what was answered."""

    def __init__(self, node: str, answered: Any, asked: Any) -> None:
        super().__init__(
            f"Node {node!r} was answered about {answered!r}, but now asks {asked!r}. The answer"
            " was not used, and the thread waits on the new question. Compute what the question"
            " shows in an @effect or an earlier node, or call interrupt(value, bind=False)."
        )
        self.node, self.answered, self.asked = node, answered, asked


class NodeTimeoutError(EventPregelError):
    """An attempt of an async node ran too long, or went too long without progress."""

    def __init__(self, node: str, elapsed: float, kind: Literal["run", "idle"]) -> None:
        super().__init__(
            f"Node {node!r} hit its {kind} timeout after {elapsed:.3f} s."
            " Raise its `timeout`, or give it a retry policy.",
        )
        self.node, self.elapsed, self.kind = node, elapsed, kind


class TraceExportError(EventPregelError):
    """An OpenTelemetry receiver did not take the spans that it was sent."""


class LiveCallError(EventPregelError):
    """A call was refused: the run is an experiment, or was told not to call out."""


class UnstorableValueError(EventPregelError, TypeError):
    """A value would not come back from the log equal and of the same type."""

    def __init__(self, type_name: str, reason: str, path: tuple[Any, ...] = ()) -> None:
        super().__init__(type_name, reason)
        self.type_name, self.reason, self.path = type_name, reason, path
        self.node: str | None = None
        self.key: str | None = None

    def __str__(self) -> str:
        where = (self.key or "value") + "".join(f"[{step!r}]" for step in self.path)
        origin = f" from node {self.node!r}" if self.node else ""
        return f"Cannot store the {self.type_name} at {where}{origin}: {self.reason}"


class StoredTypeError(EventPregelError):
    """A stored value's class is not loaded, or no longer fits what was stored."""


class LogError(EventPregelError):
    """The log could not be opened, read or written."""


class LogBusyError(LogError):
    """Another connection held the database's write lock for longer than the timeout."""


class CorruptLogError(LogError):
    """A stored event is not what was written."""


class EncryptionKeyError(LogError):
    """A log's key is missing, malformed or wrong, or was given for a log that is not encrypted."""


class ThreadBusyError(LogError):
    """The thread already has a live writer."""


class UnknownThreadError(LogError, LookupError):
    """The log has no such thread."""


class UnknownOffsetError(LogError, ValueError):
    """The thread has no such offset or checkpoint."""


class UnknownRunError(EventPregelError, LookupError):
    """The thread has no such accepted run."""


class RunRefusedError(EventPregelError):
    """A run was not accepted, as it conflicts with one that was."""


class QueueFullError(RunRefusedError):
    """A run was not accepted, as too many are waiting."""


class DrainingError(EventPregelError):
    """This process is shutting down. Another, or this one after a restart, goes on."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or else lists the first few."""
    import difflib

    names = sorted(known)
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {first_few(names)}." if names else "There are none."


def first_few(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")

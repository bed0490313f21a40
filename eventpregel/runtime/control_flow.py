"""Exceptions that steer a run, rather than report a fault."""

from collections.abc import Sequence
from typing import Any

from eventpregel.core.commands import Command, Interrupt
from eventpregel.core.errors import GraphChangedError, LiveCallError, LogError, QuestionChangedError

NOT_THE_NODES_FAULT = (LogError, GraphChangedError, LiveCallError, QuestionChangedError)
"""No retry, error handler or model gets these: they are for the caller."""


class Abort(BaseException):
    """Unwinds an attempt that must not go on, past any `except Exception` of the node's own."""


class Unrecorded(BaseException):
    """Unwinds replayed code that has diverged, or has run past the end of its recording."""


class _Signal(Exception):
    """Python can add a base, such as LangGraph's, only to a class whose own is not built in."""


class GraphBubbleUp(_Signal):
    """Let these pass: a node that catches every `Exception` should raise them again."""


class GraphInterrupt(GraphBubbleUp):
    """Unwinds a task that waits for an answer, or whose subgraph has paused."""

    def __init__(self, interrupts: Sequence[Interrupt] = ()) -> None:
        super().__init__(interrupts)


class Paused(GraphInterrupt):
    """The `GraphInterrupt` that the engine raises, when there is a logged reason to pause."""


class ParentCommand(GraphBubbleUp):
    """Carries `Command(graph=Command.PARENT)` out of a subgraph."""

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command)

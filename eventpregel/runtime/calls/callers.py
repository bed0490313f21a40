"""Who is calling, as the stack tells it: the user's code, or machinery that works on its own.

A task's code sets off work that is no part of the task: a lazy import, a tracer's upload, a commit
to the log. Such work may start threads and open connections, even in an experiment.
"""

import os
import sys
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Final

_TRACERS: Final = (
    "langchain_core.callbacks.manager.",
    "langsmith.client.",
    "opentelemetry.exporter.",
    "opentelemetry.sdk.",
)
_MACHINERY: Final = (
    *_TRACERS,
    "eventpregel.log.",
    "ray.",
    "importlib._bootstrap.",
    "_frozen_importlib.",
    "platform.",  # It runs `uname`, and API clients ask it for their user agent.
    "ctypes.util.",  # It runs `ldconfig` to find a library.
)
_ENGINE: Final = ("eventpregel.runtime.drivers.flows.", "eventpregel.runtime.execution.node.")
"""The modules that call a task's code. Whatever lies further out called the graph, not the task."""

_LOOP: Final = ("asyncio.events.", "asyncio.runners.")


def _stack() -> Iterator[FrameType]:
    """From the innermost frame outward."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    """Its name and a dot, so that a prefix matches whole names only."""
    return f"{frame.f_globals.get('__name__')}."


def is_machinery() -> bool:
    """Whether the running code was reached through an import, a tracer, the log or the like."""
    exempt: tuple[str, ...] = _MACHINERY
    for module in map(_module, _stack()):
        if module.startswith(exempt):
            return True
        if module.startswith(_ENGINE):
            break
        if module.startswith(_LOOP):
            # Whoever started a loop, say during an import, does not answer for its coroutines.
            # But LangChain starts one just to call an async tracer.
            exempt = _TRACERS
    return False


def users_line() -> str | None:
    """The `file:line` in the task's own code that led here, if the stack has it."""
    frames = dropwhile(lambda frame: _module(frame).startswith("eventpregel."), _stack())
    theirs = [
        frame
        for frame in takewhile(lambda frame: not _module(frame).startswith(_ENGINE + _LOOP), frames)
        if _module(frame).partition(".")[0] not in (*sys.stdlib_module_names, "eventpregel")
    ]
    if not theirs:
        return None
    # If all of it is installed, the user's own included, the outermost frame is the node.
    found = next(
        (f for f in theirs if f"-packages{os.sep}" not in f.f_code.co_filename), theirs[-1]
    )
    return f"{found.f_code.co_filename}:{found.f_lineno}"

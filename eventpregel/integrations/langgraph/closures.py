"""Whether a task built one of LangGraph's objects, whose functions may then read its variables.

Our own graphs and tools find that out as they are built. LangGraph's are converted only when a task
first calls them, and would all seem to be the task's.
"""

from collections.abc import Callable
from contextvars import Context
from typing import Any, Final, TypeVar

from eventpregel.runtime.state.scope import CURRENT

T = TypeVar("T")

_MARK: Final = "_eventpregel_built_in_task"


def noting_task(name: str, constructor: Callable[..., None]) -> Callable[..., None]:
    def construct(built: Any, *args: Any, **kwargs: Any) -> None:
        constructor(built, *args, **kwargs)
        if CURRENT.get() is not None:
            setattr(built, _MARK, True)

    return construct


def as_when_built(built: Any, convert: Callable[[], T]) -> T:
    """Call `convert` outside any task, unless a task built the object."""
    return convert() if getattr(built, _MARK, False) else Context().run(convert)

"""The values with which a node or a caller steers a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Final, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

START: Final = "__start__"
END: Final = "__end__"

N = TypeVar("N", default=Any, covariant=True)


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"

    def __reduce__(self) -> str:
        return "MISSING"


MISSING: Final[Any] = _Missing()
"""No value at all, where `None` is a value like any other."""


# These are dataclasses so that `replace`, `asdict` and web frameworks work on them.


@dataclass(frozen=True, slots=True, init=False)
class Send:
    """Run `node` in the next step, with `arg` in place of the state."""

    node: str
    arg: Any

    def __init__(self, node: str, arg: Any, *, timeout: None = None) -> None:
        if timeout is not None:
            raise TypeError("Send does not support a timeout. Give it to add_node instead.")
        object.__setattr__(self, "node", node)
        object.__setattr__(self, "arg", arg)


@dataclass(frozen=True, kw_only=True, repr=False)
class Command(Generic[N]):
    """Update the state and choose what runs next; as a run's input, also answer a question.

    `goto` takes node names and Sends. `resume` is the answer to `interrupt`, or a dict of answers
    by id. With `graph=Command.PARENT`, a subgraph's node updates and routes its parent graph.
    """

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"

    graph: str | None = None
    update: Any = None
    resume: Any = MISSING
    goto: N | Send | Sequence[N | Send] = ()

    def __repr__(self) -> str:
        given = ((field, getattr(self, field.name)) for field in fields(Command))
        shown = (f"{field.name}={value!r}" for field, value in given if value is not field.default)
        return f"Command({', '.join(shown)})"


@dataclass(frozen=True, slots=True)
class Overwrite:
    """A write that replaces a key's value instead of passing through its reducer."""

    value: Any


@dataclass(frozen=True, slots=True)
class Interrupt:
    """A question, `value`, that waits for `Command(resume={id: answer})`."""

    value: Any
    id: str = ""
    response_schema: Mapping[str, Any] | None = None
    """The JSON Schema of the answer, if the question gave one."""


class StateUpdate(NamedTuple):
    """One edit for `bulk_update_state`."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None

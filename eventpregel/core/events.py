"""The closed set of things that can happen to a thread.

Each class is one payload of docs/log-format.md, field for field; a field at its default is left
out. Values are trees, and those called *packed* may be a delta against one that the projection
already holds (see `packing`).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal, TypeAlias, get_args

import attrs

from eventpregel.core.values.trees import Tree

# Frozen for the type checker only: enforcing it at run time makes an event three times as dear.
if TYPE_CHECKING:
    from attrs import frozen as _event
else:
    from eventpregel.core.structs import define as _event

Write: TypeAlias = Sequence[Any]
"""`[key, value]`. In an event, a lane may follow."""
Route: TypeAlias = Sequence[Any]
"""`[via, node]`, or `[via, node, arg]` for a Send; `via` is edge, router or command.

In an event, a lane may follow the argument.
"""

Source: TypeAlias = Literal["input", "loop", "update", "fork", "command", "partial"]
EditMode: TypeAlias = Literal["keep", "reroute", "stand_in", "clear"]
Ending: TypeAlias = Literal["done", "paused", "failed", "cancelled"]
Outcome: TypeAlias = Literal["returned", "raised", "suspended", "unstorable"]
Origin: TypeAlias = Literal["live", "reused", "answered", "replaced"]

EMPTY: Final[Mapping[str, Any]] = MappingProxyType({})


@_event
class GraphDeclared:
    kind: ClassVar[str] = "graph_declared"
    graph: str
    outline: Mapping[str, Any]
    initial: Mapping[str, Tree] = EMPTY
    saved: Mapping[str, Tree] = EMPTY
    seed: str | None = None


@_event
class RunStarted:
    kind: ClassVar[str] = "run_started"
    ns: str
    graph: str
    mode: Literal["input", "command", "continue"]
    limit: int
    input: Tree = None
    writes: Sequence[Write] = ()
    routes: Sequence[Route] = ()
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    metadata: Mapping[str, Tree] = EMPTY
    caller: Sequence[str] = ()
    persistent: bool = False
    what_if: bool = False
    takes_over: bool = False  # format 1 only
    displaces: Sequence[str] = ()
    strand: int | None = None
    job: str = ""
    lane: int = 0


@_event
class StepPlanned:
    kind: ClassVar[str] = "step_planned"
    ns: str
    step: int
    tasks: Sequence[Mapping[str, Any]]


@_event
class _InTask:
    """The fields with which every event of one task begins."""

    ns: str
    step: int
    task: str
    node: str


@_event
class TaskWrote(_InTask):
    kind: ClassVar[str] = "task_wrote"
    ms: float
    writes: Sequence[Write] = ()
    routes: Sequence[Route] = ()
    attempt: int = 1
    to_parent: bool = False


@_event
class TaskFailed(_InTask):
    kind: ClassVar[str] = "task_failed"
    ms: float
    error: Tree
    then: Literal["retry", "handler", "raise"]
    attempt: int = 1
    forget: Sequence[str] = ()
    reclaimed: Sequence[str] = ()  # format 1 only


@_event
class EffectStarted(_InTask):
    kind: ClassVar[str] = "effect_started"
    call: str
    name: str
    args: Tree
    digest: str
    idempotency_key: str
    scope: str = ""
    key: str | None = None
    fresh_on_retry: bool = False
    at_most_once: bool = False
    lane: int = 0
    read_only: bool = False
    traits: Mapping[str, str] | None = None  # None only in format 1
    hints: Mapping[str, str] = EMPTY
    strand: int = 0
    replaces: str | None = None
    varies: Sequence[Sequence[str | int]] = ()
    abandons: Sequence[str] = ()
    job: str = ""


@_event
class EffectFinished(_InTask):
    kind: ClassVar[str] = "effect_finished"
    call: str
    name: str
    outcome: Outcome
    ms: float
    result: Tree = None
    error: Tree = None
    origin: Origin = "live"
    metadata: Mapping[str, Tree] = EMPTY
    lane: int = 0
    failed: bool = False
    changed: Sequence[str] = ()


@_event
class InterruptRaised:
    """A task's question or, when `breakpoint` is set, a stop between two steps."""

    kind: ClassVar[str] = "interrupt_raised"
    ns: str
    step: int
    task: str | None = None
    node: str | None = None
    id: str | None = None
    value: Tree = None
    digest: str | None = None
    scope: str = ""
    attempt: int = 1
    alone: bool = True
    replaces: Sequence[str] = ()
    response_schema: Tree = None
    breakpoint: Literal["before", "after"] | None = None
    nodes: Sequence[str] = ()
    lane: int = 0


@_event
class InterruptAnswered(_InTask):
    kind: ClassVar[str] = "interrupt_answered"
    id: str
    answer: Tree
    metadata: Mapping[str, Tree] = EMPTY
    lane: int = 0
    bound: bool = False


@_event
class VersionsBumped:
    kind: ClassVar[str] = "versions_bumped"
    ns: str
    step: int
    channels: Mapping[str, Sequence[Any]] = EMPTY
    source: Source = "loop"
    saved: Mapping[str, Any] = EMPTY
    woke: Sequence[Sequence[str]] = ()
    cancelled: Sequence[str] = ()
    unscheduled: Sequence[int] = ()


@_event
class WritesRejected:
    kind: ClassVar[str] = "writes_rejected"
    ns: str
    step: int
    tasks: Sequence[str]
    nodes: Sequence[str]
    keys: Sequence[str]
    error: Tree


@_event
class StateEdited:
    kind: ClassVar[str] = "state_edited"
    ns: str
    graph: str
    mode: EditMode
    updates: Sequence[Mapping[str, Any]]
    metadata: Mapping[str, Tree] = EMPTY


@_event
class GraphMigrated:
    kind: ClassVar[str] = "graph_migrated"
    name: str
    frames: Sequence[Mapping[str, Any]] = ()
    nodes: Mapping[str, str] = EMPTY
    effects: Mapping[str, str] = EMPTY
    metadata: Mapping[str, Tree] = EMPTY


@_event
class Branched:
    kind: ClassVar[str] = "branched"
    source: str
    source_offset: int
    source_hash: str
    seed: str
    mode: Literal["cut", "redo"]
    metadata: Mapping[str, Tree] = EMPTY
    experiment: bool = False


@_event
class RunEnded:
    kind: ClassVar[str] = "run_ended"
    ns: str
    status: Ending
    error: Tree = None


@_event
class ThreadDeleted:
    kind: ClassVar[str] = "thread_deleted"
    name: str
    last_offset: int
    last_hash: str
    source_hash: str | None = None
    reason: str | None = None
    metadata: Mapping[str, Tree] = EMPTY
    archived: bool = False


@_event
class ThreadDescribed:
    kind: ClassVar[str] = "thread_described"
    description: Mapping[str, Tree] = EMPTY
    metadata: Mapping[str, Tree] = EMPTY


@_event
class RunAccepted:
    kind: ClassVar[str] = "run_accepted"
    id: str
    assistant: str
    after: int
    if_busy: str
    modes: Sequence[str]
    options: Tree
    input: Tree = None
    subgraphs: bool = False
    partial: bool = False
    key: str | None = None
    digest: str | None = None
    metadata: Mapping[str, Tree] = EMPTY
    lane: int = 0


@_event
class CancelRequested:
    kind: ClassVar[str] = "cancel_requested"
    id: str
    metadata: Mapping[str, Tree] = EMPTY


@_event
class RunSettled:
    kind: ClassVar[str] = "run_settled"
    id: str
    status: Ending
    last: int | None = None
    error: Tree = None


QueueEvent: TypeAlias = ThreadDescribed | RunAccepted | CancelRequested | RunSettled
"""These are found only in a thread's queue, which `queues` explains."""

Body: TypeAlias = (
    GraphDeclared
    | RunStarted
    | StepPlanned
    | TaskWrote
    | TaskFailed
    | EffectStarted
    | EffectFinished
    | InterruptRaised
    | InterruptAnswered
    | VersionsBumped
    | WritesRejected
    | StateEdited
    | GraphMigrated
    | Branched
    | RunEnded
    | ThreadDeleted
    | QueueEvent
)

KINDS: Final[Mapping[str, type[Body]]] = {cls.kind: cls for cls in get_args(Body)}


def _payload_function(cls: type[Body]) -> Callable[[Any], dict[str, Any]]:
    """Generated, as attrs generates `__init__`: a loop over the fields costs a tenth of a step."""
    lines = ["def payload(body):", "    stored = {}"]
    for field in attrs.fields(cls):
        name, default = field.name, field.default
        if default is attrs.NOTHING:
            test = "True"
        else:
            test = f"body.{name}" if default in (EMPTY, ()) else f"body.{name} != {default!r}"
        lines.append(f"    if {test}: stored[{name!r}] = body.{name}")
    made: dict[str, Any] = {}
    exec("\n".join([*lines, "    return stored"]), made)
    function: Callable[[Any], dict[str, Any]] = made["payload"]
    return function


payload_of: Callable[[Any], Callable[[Any], dict[str, Any]]] = cache(_payload_function)
"""For a class of event, the function that gives its fields to store: all not at their default."""

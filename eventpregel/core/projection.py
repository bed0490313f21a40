"""What a thread's events add up to: a `Projection`, with a `Frame` for each open namespace.

Only `fold` changes any of it. A field named `edits` holds the thread's count of edits at some
moment, so comparing it with `Projection.edits` tells whether the state was edited since.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple, Self, TypeAlias, TypeVar

import attrs

from eventpregel.core import structs
from eventpregel.core.events import EMPTY, EditMode, Ending, Outcome, Route, Source, Write
from eventpregel.core.values.lanes import Held
from eventpregel.core.values.trees import Tree

T = TypeVar("T")

Status: TypeAlias = Ending | Literal["running", "idle"]

IMPORTED: Final = "imported"
"""Marks what another engine ran: a key of the graph's outline, and the scope of its questions."""


def evolved(original: T, **changes: Any) -> T:
    """`attrs.evolve`, several times as fast. A replay copies a frame for every event."""
    cls: Any = type(original)
    twin: T = cls(*structs.field_getter(cls)(original))
    for name, value in changes.items():
        setattr(twin, name, value)
    return twin


class Trigger(NamedTuple):
    """A reason for a node to run in a coming step."""

    node: str
    via: str  # edge, router, command, input or channel
    source: str  # the node that routed, or the channel that woke
    origin: str = ""  # the id of the task that routed
    sent: bool = False
    arg: Tree = None
    edits: int = 0  # when it was routed


class EffectRecord(NamedTuple):
    """A call to the outside.

    `started` has no known outcome. Nor has `abandoned`, which the node cancelled before it went on
    to another call. `forgotten` is to be made again. `Call` explains the fields that both have.
    """

    name: str
    scope: str
    args: Tree
    digest: str
    idempotency_key: str
    key: str | None
    fresh_on_retry: bool
    read_only: bool
    traits: Mapping[str, str] | None
    hints: Mapping[str, str]
    strand: int  # numbers the coroutine, pool job or thread that made it
    job: str
    replaces: str | None  # the idempotency key of the call in whose place it was confirmed
    varies: Sequence[Sequence[str | int]]
    edits: int  # when it last started
    starts: int
    first_seed: str  # the seeds of the branches on which it first and last started
    last_seed: str
    began: int  # the value of `Task.clock` then
    ended: int = 0
    status: Outcome | Literal["started", "abandoned", "forgotten"] = "started"
    value: Tree = None
    failed: bool = False  # it raised, or its result reports a failure, as an HTTP 500 does

    @property
    def settled(self) -> Outcome | None:
        """How the call ended, if that can be served in place of making it again."""
        return self.status if self.status == "returned" or self.status == "raised" else None


class Question(NamedTuple):
    id: str
    scope: str
    value: Tree
    digest: str
    alone: bool
    edits: int  # when it was last shown
    response_schema: Tree = None
    status: Literal["open", "answered", "replaced"] = "open"
    answer: Tree = None
    answer_seed: str = ""  # of the branch on which it was answered
    own_edit: int = -1  # the thread's edits just after an answer that brought an edit of its own

    @property
    def is_confirmation(self) -> bool:
        """Whether the engine asked it, to confirm an effect, rather than the node."""
        return ":" in self.scope


class SubgraphRecord(NamedTuple):
    """One call of a subgraph. Once it is done, it holds the result and the frame is dropped."""

    ns: str
    graph: str
    scope: str
    input: Tree
    edits: int  # when it began
    changes: dict[str, EffectRecord]
    """Its calls that were not read only, at any depth, by idempotency key."""
    strand: int | None  # as for an effect; None in format 1
    job: str
    began: int  # by its task's clock
    acted: int = 0  # by its task's clock: when it last made such a call, or finished
    ended: int = 0
    values: Mapping[str, Tree] | None = None
    escape: Sequence[Any] | None = None  # see Frame.escape
    error: Tree = None  # what it failed with, unless that then failed its caller too
    is_displaced: bool = False  # a call with another input came in its place, so it does not wait
    taken_over: bool = False  # in format 1, by a call with another input


@structs.define
class Task:
    """One run of a node in one step, over all its attempts; or one author of an edit."""

    id: str
    node: str
    triggers: Sequence[Trigger] = ()
    writes: Sequence[Write] | None = None
    routes: Sequence[Route] = ()
    to_parent: bool = False
    error: Tree = None
    handling: bool = False
    effects: dict[str, EffectRecord] = attrs.Factory(dict)
    questions: dict[str, Question] = attrs.Factory(dict)
    children: dict[str, SubgraphRecord] = attrs.Factory(dict)
    clock: int = 0  # orders its calls; offsets would not, as a fork's start anew
    # After a migration, the old names from which a subgraph that keeps no log derives its ids:
    first_ns: str = ""
    former: Mapping[str, str] = EMPTY  # by the node's name today

    @property
    def sent(self) -> bool:
        return bool(self.triggers) and self.triggers[0].sent

    @property
    def arg(self) -> Tree:
        return self.triggers[0].arg if self.triggers else None

    def record_of(self, call: str) -> EffectRecord | SubgraphRecord:
        """What it holds about a call, be that of an effect or of a subgraph."""
        return self.effects.get(call) or self.children[call]

    def copy(self) -> Self:
        return evolved(
            self,
            effects=dict(self.effects),
            questions=dict(self.questions),
            children={
                call: child._replace(changes=dict(child.changes))
                for call, child in self.children.items()
            },
        )


class PendingUpdate(NamedTuple):
    """An input, command or edit that is logged, and whose barrier is not yet."""

    source: Source
    mode: EditMode
    authors: Sequence[Task]


class Checkpoint(NamedTuple):
    thread: str
    offset: int
    at: str
    step: int
    source: Source
    metadata: Mapping[str, Tree]
    parent: Sequence[Any] | None  # its thread and offset


@structs.define
class Frame:
    """The state of one namespace: the root graph, or one call of a subgraph."""

    ns: str
    graph: str = ""
    values: dict[str, Tree] = attrs.Factory(dict)
    saved: dict[str, Tree] = attrs.Factory(dict)
    versions: dict[str, int] = attrs.Factory(dict)
    tasks: dict[str, Task] = attrs.Factory(dict)
    agenda: list[Trigger] = attrs.Factory(list)
    intent: PendingUpdate | None = None
    checkpoint: Checkpoint | None = None
    step: int = -2
    last_step: int = 0
    plans: int = 0
    ran: Sequence[str] = ()  # the nodes whose routes are on the agenda; "" for an error handler
    halfway: bool = False  # an edit has applied some of the open step's tasks
    replan: bool = False  # an edit's routes are to join the open step
    stopped: bool = False  # at a breakpoint that no caller has been told of yet
    cleared: bool = False  # the breakpoints at this barrier have been passed
    status: Status = "idle"
    metadata: Mapping[str, Tree] = attrs.Factory(dict)
    caller: Sequence[str] = ()  # the namespace, task and call that run this subgraph
    persistent: bool = False
    edited: Mapping[str, int] = attrs.Factory(dict)  # by key: the thread's edits after its last one
    former: Mapping[str, str] = EMPTY  # in a subgraph that keeps no log: its caller's `former`

    def finished(self) -> list[Task]:
        """The tasks whose writes await the barrier, in the order in which it applies them."""
        found = []
        for task in self.tasks.values():
            if task.writes is not None and not task.to_parent:
                found.append(task)
        return found

    def has_work(self) -> bool:
        return bool(self.tasks or self.agenda or self.intent)

    def unfinished(self) -> list[Task]:
        found = []
        for task in self.tasks.values():  # Before Python 3.12, a comprehension costs a call.
            if task.writes is None:
                found.append(task)
        return found

    def escape(self) -> Sequence[Any] | None:
        """The id, writes and routes of the first task that returned a Command to the parent."""
        return next(((t.id, t.writes, t.routes) for t in self.tasks.values() if t.to_parent), None)

    def child_ns(self, task: Task) -> str:
        """The namespace of the first subgraph that `task` calls."""
        own = f"{self.former.get(task.node, task.node)}:{task.id}"
        return f"{self.ns}|{own}" if self.ns else own

    def copy(self, only: Iterable[Task] | None = None) -> Self:
        """An independent frame, with all of its tasks or `only` some."""
        tasks = self.tasks.values() if only is None else only
        return evolved(
            self,
            values=dict(self.values),
            saved=dict(self.saved),
            versions=dict(self.versions),
            tasks={task.id: task.copy() for task in tasks},
            agenda=list(self.agenda),
        )


class Declaration(NamedTuple):
    outline: Mapping[str, Any]
    initial: Mapping[str, Tree]
    saved: Mapping[str, Tree]


class Waiting(NamedTuple):
    frame: Frame
    task: Task
    question: Question


@structs.define
class Projection:
    """A thread as of the event at `offset`."""

    thread: str
    offset: int = -1
    at: str = ""
    hash: str = ""
    seed: str = ""
    edits: int = 0
    graphs: dict[str, Declaration] = attrs.Factory(dict)
    frames: dict[str, Frame] = attrs.Factory(lambda: {"": Frame("")})
    recent: dict[str, Held] = attrs.Factory(dict)  # the bases of deltas, by slot and lane
    is_experiment: bool = False  # a fork that was not made live
    counters: Mapping[str, Sequence[str]] = attrs.Factory(dict)
    """The attributes of receivers that calls have changed, each with the names of those calls."""
    once: list[EffectRecord] = attrs.Factory(list)
    """The at-most-once calls since the last input, until its run is done."""
    left: Sequence[EffectRecord] = ()
    """The at-most-once calls of the unfinished runs that the last input replaced."""
    id_seed: str = attrs.Factory(lambda self: self.seed, takes_self=True)
    """The seed of task and message ids. Idempotency keys come from `seed`, the branch's own."""
    migrations: Sequence[str] = ()  # the names of those that it has had

    @property
    def root(self) -> Frame:
        return self.frames[""]

    def children(self, task: Task) -> Iterator[Frame]:
        """The unfinished subgraphs that `task` has called."""
        for child in task.children.values():
            if child.values is None and child.ns in self.frames:
                yield self.frames[child.ns]

    def waiting(self, frame: Frame, task: Task | None = None) -> Iterator[Waiting]:
        """The open questions of a frame, or of one of its tasks, those in subgraphs included."""
        if frame.intent is not None and frame.intent.mode == "clear":
            return  # A new input is about to drop them.
        for asker in frame.tasks.values() if task is None else (task,):
            if asker.writes is None:
                for question in asker.questions.values():
                    if question.status == "open":
                        yield Waiting(frame, asker, question)
                for child in asker.children.values():
                    if child.values is None and child.ns in self.frames and not child.is_displaced:
                        yield from self.waiting(self.frames[child.ns])

    def copy(self) -> Self:
        """An independent projection. Trees are shared, so the state's size does not matter."""
        return evolved(
            self,
            graphs=dict(self.graphs),
            frames={ns: frame.copy() for ns, frame in self.frames.items()},
            recent=dict(self.recent),
            once=list(self.once),
        )

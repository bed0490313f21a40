"""Following a thread's events, so that a recording and its branch can be laid side by side.

Offsets, step numbers and task ids all shift when new code adds a node. So a moment is known here
by what has just happened and by how often that has happened in the *turn*: the stretch from one
input or rewind to the next.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import NamedTuple, Self, TypeAlias

from eventpregel.core import events as ev
from eventpregel.core.barrier import Barrier, Rejected
from eventpregel.core.calls.scopes import calls_around
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import GraphRecursionError
from eventpregel.core.projection import Frame, Projection, Question, Task
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree
from eventpregel.log.repository import shown
from eventpregel.replay.comparison import failure_of

Path: TypeAlias = tuple[str, ...]
"""Names a task or a subgraph by the nodes and Sends that lead to it, and by no id."""

Failure: TypeAlias = tuple[str, str]
"""An error's class and message."""


class Mark(NamedTuple):
    """A barrier or the end of a run."""

    turn: int
    what: tuple[Path, str, frozenset[str]] | None = None  # None at the start of the turn
    times: int = 0


class Asked(NamedTuple):
    node: str
    digest: str
    asker: Path  # tells apart the Sends and tools that ask the very same thing


class Written(NamedTuple):
    tree: Tree
    node: str
    thread: str
    offset: int


class Standing(NamedTuple):
    """Where a thread is between two runs."""

    values: Mapping[str, Tree]
    """Of a paused thread, with the writes of its finished tasks, and each `subgraph|key` too."""
    due: frozenset[str]
    questions: list[tuple[Asked, Question]]
    failure: Failure | None
    calls: Counter[str]
    """Those of this turn that could change the world, by name."""
    answers: Counter[str]
    """How many questions have been answered in this turn, by node."""
    sends: list[Tree]
    """The arguments of the Sends that are due."""


def path_of(projection: Projection, frame: Frame, task: Task | None = None) -> Path:
    """That of a frame, or of one of its tasks."""
    own = () if task is None else (task.node, digest(task.arg) if task.sent else "")
    if not frame.caller:
        return (frame.ns, *own)
    ns, task_id, _, scope = frame.caller
    outer = projection.frames[ns]
    return *_within(projection, outer, outer.tasks[task_id], scope), *own


def _within(projection: Projection, frame: Frame, task: Task, scope: str) -> Path:
    around = (task.effects[call].digest for call in calls_around(task, scope))
    return *path_of(projection, frame, task), *around


def asked(projection: Projection, frame: Frame, task: Task, question: Question) -> Asked:
    what = question.digest
    if question.is_confirmation:  # A branch has another reason to ask about the same call.
        what = digest([question.value["effect"], question.value["args"]])
    return Asked(task.node, what, _within(projection, frame, task, question.scope))


def due(frame: Frame) -> frozenset[str]:
    """The nodes of the open step, and those that are waiting for the next."""
    return frozenset([task.node for task in frame.tasks.values()] + [d.node for d in frame.agenda])


def _inside(projection: Projection) -> Iterator[tuple[str, Tree]]:
    """The values of the subgraphs that are under way."""
    for frame in projection.frames.values():
        if frame.caller:
            name = "|".join(filter(None, path_of(projection, frame)))
            yield from ((f"{name}|{k}", tree) for k, tree in shown(projection, frame.ns).items())


def own_key(key: str) -> str:
    """A key of a `Standing`, without the subgraph that it is in."""
    return key.rpartition("|")[2]


def failure(error: Tree) -> Failure:
    found = failure_of(error)
    if found["type"] == GraphRecursionError.__name__:  # Its message names the limit that was left.
        return found["type"], "The run reached its limit of steps."
    return found["type"], found["message"]


class Trace:
    def __init__(self, barrier: Barrier) -> None:
        self._barrier = barrier
        self.turn = 0
        self.last_barrier = Mark(0)  # of the root graph
        self._times: Counter[object] = Counter()
        self._failure: Failure | None = None
        self._calls: Counter[str] = Counter()
        self.answered: dict[object, str] = {}  # the node that asked each question of this turn
        self._writes: list[tuple[Task, str, int]] = []

    def cut(self) -> Self:
        """Forget the writes so far, and return a trace for a branch that starts here."""
        self._writes = []
        twin = copy(self)
        twin._times, twin._calls = self._times.copy(), self._calls.copy()
        twin.answered, twin._writes = dict(self.answered), []
        return twin

    def next_turn(self) -> None:
        self.turn += 1
        self.last_barrier, self._times, self._calls = Mark(self.turn), Counter(), Counter()
        self.answered = {}

    def see(self, body: ev.Body, after: Projection) -> Mark | None:
        """Take in an event, and return its mark if it has one."""
        if type(body) is ev.VersionsBumped:
            frame = after.frames[body.ns]
            mark = self._mark(path_of(after, frame), body.source, frozenset(frame.ran))
            if not body.ns and body.source != "input":
                self.last_barrier = mark
            return mark
        if type(body) is ev.TaskWrote:
            self._writes.append(
                (after.frames[body.ns].tasks[body.task], after.thread, after.offset)
            )
        elif type(body) is ev.EffectFinished:
            task = after.frames[body.ns].tasks[body.task]
            record = task.effects[body.call]
            is_change = body.outcome == "returned" and not (record.read_only or record.failed)
            # Those inside another call are not made again when that is served.
            if (
                is_change
                and body.origin != "replaced"
                and not any(calls_around(task, record.scope))
            ):
                self._calls[record.name] += 1
        elif type(body) is ev.InterruptAnswered:
            if not after.frames[body.ns].tasks[body.task].questions[body.id].is_confirmation:
                self.answered[body.id] = body.node
        elif type(body) is ev.RunStarted and body.mode == "input" and not body.ns:
            self.next_turn()
        elif type(body) is ev.RunEnded and not body.ns:
            self._failure = body.error and failure(body.error)
            return self._mark((), body.status, due(after.root))
        return None

    def _mark(self, *what: object) -> Mark:
        self._times[what] += 1
        return Mark(self.turn, what, self._times[what])  # type: ignore[arg-type]

    def standing(self, projection: Projection) -> Standing:
        root = projection.root
        questions = [(asked(projection, *each), each.question) for each in projection.waiting(root)]
        failed = self._failure if root.status == "failed" else None
        values = shown(projection)
        if root.status == "paused" and root.tasks:
            with suppress(Rejected):
                pending = self._barrier.preview(root, root.finished())
                keys = projection.graphs[root.graph].outline["keys"]
                values |= {k: v for k, v in pending.items() if k in keys and v is not MISSING}
            values |= _inside(projection)
        counts = self._calls.copy(), Counter(self.answered.values())
        sends = [task.arg for task in root.tasks.values() if task.sent]
        sends += (trigger.arg for trigger in root.agenda if trigger.sent)
        return Standing(values, due(root), questions, failed, *counts, sends)

    def writes(self, key: str) -> Iterator[Written]:
        """The writes of tasks to this key since the cut, in any subgraph too."""
        for task, thread, offset in self._writes:
            for name, tree in task.writes or ():
                if name == own_key(key):
                    yield Written(tree, task.node, thread, offset)

"""From a recording to the script of a branch: where to cut, and what people did after that.

Each thing that a person or an application did to the thread is a *move*, which remembers the nodes
that were due when it was made. A run that was killed, cancelled or forked midway has no move of its
own for that. If it was simply continued, its two runs are one move. Otherwise its turn gets a
*halt*: the barrier after which the branch is to be cancelled too.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from eventpregel.core import events as ev
from eventpregel.core.calls.scopes import calls_around
from eventpregel.core.commands import END
from eventpregel.core.joins import is_join
from eventpregel.core.projection import IMPORTED, Frame, Projection, Question, Task
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.database import Row
from eventpregel.log.event import resolve
from eventpregel.log.repository import ThreadRepository
from eventpregel.replay.plan import checked_segments
from eventpregel.runtime.state.options import DEFAULT_LIMIT
from eventpregel.whatif.calls import Results
from eventpregel.whatif.trace import (
    Asked,
    Failure,
    Mark,
    Path,
    Standing,
    Trace,
    asked,
    due,
    failure,
    path_of,
)


class Position(NamedTuple):
    thread: str
    offset: int


class Update(NamedTuple):
    """What an author asked for. Edges, routers and joins are left to today's graph."""

    writes: Sequence[ev.Write] = ()
    goto: Sequence[ev.Route] = ()
    as_node: str | None = None
    task: str | None = None

    @classmethod
    def of(cls, writes: Iterable[ev.Write] | None, routes: Iterable[ev.Route]) -> "Update":
        own = [write for write in writes or () if not is_join(write[0])]
        return cls(own, [route for route in routes if route[0] == "command"])


@attrs.define(eq=False)
class Move:
    kind: Literal["input", "resume", "edit", "copy", "rewind"]
    thread: str
    due: frozenset[str] | None
    """None if it came straight after the move before it, with no run between them."""
    at: str = ""
    had_failed: bool = False
    values: Mapping[str, Tree] = ev.EMPTY  # the state that it was made on
    metadata: Mapping[str, Tree] = ev.EMPTY
    frame: Path = ("",)
    updates: Sequence[Update] = ()
    # For an input or a resume:
    input: Tree = None
    answers: list[tuple[Asked, Tree]] = attrs.Factory(list)
    was_displaced: bool = False  # the branch has been given another answer in its place
    confirms: bool = False  # it answered a question about a call, which a branch is not asked
    limit: int = DEFAULT_LIMIT
    steps: int | None = None  # the root graph's own limit, if this is not one whole recorded run
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # For a rewind:
    target: Mark | Position | None = None  # a position is before the cut
    mode: Literal["cut", "redo"] = "cut"


@attrs.define
class Turn:
    number: int
    moves: list[Move] = attrs.Factory(list)
    halts: set[Mark] = attrs.Factory(set)
    asked: set[Asked] = attrs.Factory(set)  # whatever it has waited on, answered or not
    failures: set[Failure] = attrs.Factory(set)
    last_failures: set[Failure] = attrs.Factory(set)  # those of its last run
    outputs: defaultdict[Path, deque[Update]] = attrs.Factory(lambda: defaultdict(deque))
    """What its stubbed nodes returned."""
    ending: Standing = attrs.field(init=False)
    is_cut_short: bool = False


class Script:
    """Reads a thread with its ancestry.

    `start` is the first event that today's code may not repeat: the one given, or an earlier one
    that a replay does not check. `cut` is the last event before that after which no task ran.
    """

    def __init__(
        self,
        repository: ThreadRepository,
        thread: str,
        start: Position | None,
        results: Results,
        graph: CompiledGraph,
        stub: Collection[str],
    ) -> None:
        self.thread, self.start, self._results, self._stub = thread, start, results, stub
        self.cut = Position("", -1)
        self._graph, program = graph, graph._program
        self.trace = self.branch_trace = Trace(program.barrier(program.codec))
        self.turns = [Turn(0)]
        self._has_started = False
        self._marks: dict[Position, Mark] = {}
        self._last = Position("", -1)
        self._opened: Move | None = None  # by the event that is about to be folded
        self._run = Move("resume", thread, None)  # the last, or the one that is under way
        self._is_running = self._has_run = self._has_advanced = self._has_planned = False
        self._first_step = 0
        after = Projection(thread)
        for segment in reversed(list(checked_segments(repository, thread))):
            for row, body, after in results.noting(repository.scan(*segment, before=self._before)):
                self._after(Position(row.thread, row.offset), body, after)
        self._end_turn(after)
        self.last_run = attrs.evolve(self._run, steps=None)

    def _before(self, row: Row, body: ev.Body, before: Projection) -> None:
        if type(body) is ev.RunStarted and not body.ns:
            if body.mode == "input":
                self._next_turn(before)
            elif body.writes or body.routes:
                self._halt()
            self._open("input" if body.mode == "input" else "resume", row, body.metadata, before)
        elif type(body) is ev.StateEdited:
            self._halt()
            self._open("edit", row, body.metadata, before, before.frames[body.ns])
        elif type(body) is ev.VersionsBumped and body.source == "fork":
            self._open("copy", row, ev.EMPTY, before, before.frames[body.ns])
        elif type(body) is ev.Branched:
            source = Position(body.source, body.source_offset)
            if source != self._last or body.mode == "redo":  # Else it only goes on from here.
                self._next_turn(before)
                self.trace.next_turn()
                move = self._open("rewind", row, body.metadata, before)
                move.target, move.mode = self._marks.get(source, source), body.mode

    def _open(
        self, kind: Any, row: Row, metadata: Any, before: Projection, frame: Frame | None = None
    ) -> Move:
        root, frame = before.root, frame or before.root
        when = due(root) if self._has_run else None, row.at, root.status == "failed"
        where = dict(frame.values), metadata, path_of(before, frame)
        self._opened = Move(kind, row.thread, *when, *where)
        return self._opened

    def _after(self, position: Position, body: ev.Body, after: Projection) -> None:
        self._last, turn = position, self.turns[-1]
        if not self._has_started and (
            position == self.start or escapes_replay(body, after, self._graph)
        ):
            self._has_started, self.start = True, position
        mark = self.trace.see(body, after)
        if self._opened is not None:
            self._add(self._opened, body, after)
            self._opened = None
        if mark is not None:
            self._marks[position] = mark
        match body:
            case ev.VersionsBumped(ns=""):
                self._has_advanced = True
            case ev.StepPlanned() | ev.InterruptRaised():
                self._has_planned = True
            case ev.InterruptAnswered():
                self._answered(body, after)
            case ev.TaskWrote() if body.node in self._stub:
                task = (frame := after.frames[body.ns]).tasks[body.task]
                turn.outputs[path_of(after, frame, task)].append(
                    Update.of(task.writes, task.routes)
                )
            case ev.TaskFailed(then="raise") | ev.RunEnded(status="failed"):
                turn.failures.add(failed := failure(body.error))
                turn.last_failures.add(failed)
        if type(body) is ev.RunEnded and not body.ns:
            turn.asked.update(asked(after, *each) for each in after.waiting(after.root))
            # An update as "__input__" is logged as a run that pauses before it has begun.
            is_update = self._run.kind == "input" and not self._has_planned
            self._is_running &= body.status == "cancelled" or (
                body.status == "paused" and is_update
            )
        self._results.see(body, after, turn.number)
        if self.cut.offset < 0 or (not self._has_started and _can_cut_after(body, after.root)):
            self._cut_at(position, after.root, after.at)

    def _add(self, move: Move, body: ev.Body, after: Projection) -> None:
        moves, root = self.turns[-1].moves, after.root
        if type(body) is ev.RunStarted:
            self.turns[-1].last_failures = set()
            if body.mode == "continue" and self._is_running:
                self._run.steps = root.last_step - self._first_step - 2
                return
            fields = resolve(body, after)
            move.input = fields["input"]
            move.limit, move.before, move.after = body.limit, body.before, body.after
            if body.writes or body.routes:
                move.updates = [Update.of(fields["writes"], fields["routes"])]
            self._begin_run(move, root)
            return
        if type(body) is ev.StateEdited:
            move.updates = _updates(body, after.frames[body.ns])
        if move.kind == "copy" and self._is_running and not self._has_advanced:
            # A rewind's run makes this checkpoint as it starts, and counts it as a step.
            move.due, self._run.due, self._run.steps = self._run.due, None, self._run.limit - 1
            moves.insert(len(moves) - 1, move)
        else:
            moves.append(move)
            self._has_run = False

    def _begin_run(self, move: Move, root: Frame) -> None:
        self.turns[-1].moves.append(move)
        self._run, self._first_step = move, root.step
        self._is_running = self._has_run = True
        self._has_advanced = self._has_planned = False

    def _answered(self, body: ev.InterruptAnswered, after: Projection) -> None:
        """An answer about a call is never given again: the call's result is served instead."""
        task = (frame := after.frames[body.ns]).tasks[body.task]
        if (question := task.questions[body.id]).is_confirmation:
            self._run.confirms = True
        elif not self._has_planned:  # Else a tool has only claimed an imported answer as its own.
            self._run.answers.append((asked(after, frame, task, question), question.answer))

    def _halt(self) -> None:
        """No resume follows, so if a run was cut short, the branch's must be too."""
        turn = self.turns[-1]
        if self._is_running and (self._has_advanced or self._run.kind == "input"):
            turn.halts.add(self.trace.last_barrier)
        elif self._is_running:
            turn.moves.remove(self._run)  # It finished no step.
        self._is_running = False

    def _end_turn(self, projection: Projection) -> None:
        turn = self.turns[-1]
        turn.is_cut_short = self._is_running
        turn.ending = self.trace.standing(projection)
        self._halt()

    def _next_turn(self, before: Projection) -> None:
        self._end_turn(before)
        self.turns.append(Turn(self.trace.turn + 1))
        self._has_run = False

    def _cut_at(self, position: Position, root: Frame, at: str) -> None:
        """Today's code has repeated all so far, so none of that belongs in the script."""
        self.cut, self.branch_trace = position, self.trace.cut()
        self.turns, self._marks = [Turn(self.trace.turn)], {}
        self._results.keep()
        self._is_running = self._has_run = False
        if root.status == "running":
            run = self._run
            rest = Move("resume", run.thread, None, at, metadata=run.metadata, limit=run.limit)
            rest.before, rest.after, rest.steps = run.before, run.after, _steps_left(root)
            self._begin_run(rest, root)


def _steps_left(root: Frame) -> int:
    """The limit with which a new run would end where the one under way does."""
    return root.last_step - root.step - 2


def _can_cut_after(body: ev.Body, root: Frame) -> bool:
    if type(body) is ev.VersionsBumped and not body.ns:
        is_whole = body.source not in ("command", "partial")  # Answers or an edit follow those.
        return is_whole and (root.status != "running" or _steps_left(root) > 0)
    return type(body) is ev.RunEnded and not body.ns


def escapes_replay(body: ev.Body, after: Projection, graph: CompiledGraph) -> bool:
    """Whether a run begins that today's graph may do otherwise, though it replays.

    A replay runs no graph that is called inside an effect. And it takes as given where a run
    paused, and which keys its input could set.
    """
    if type(body) is not ev.RunStarted:
        return False
    if body.caller:
        ns, task, _, scope = body.caller
        return any(calls_around(after.frames[ns].tasks[task], scope))
    if IMPORTED in after.graphs[body.graph].outline:
        return False
    given = resolve(body, after)["input"] if body.mode == "input" else None
    keys = given if type(given) is dict and TAG not in given else ()
    return not (
        all(key in graph._program.input_keys for key in keys)
        and {*graph.interrupt_before_nodes} <= {*body.before}
        and {*graph.interrupt_after_nodes} <= {*body.after}
    )


def _updates(body: ev.StateEdited, frame: Frame) -> list[Update]:
    assert frame.intent is not None
    if body.mode == "clear":
        return [Update(as_node=END)]
    authors: Sequence[Task] = frame.intent.authors
    # An edit that names no node writes as the last one, which may be another under today's code.
    is_inferred = body.mode == "reroute" and [author.node for author in authors] == [*frame.ran]
    is_inferred &= len(authors) == 1 and not frame.halfway
    return [
        Update.of(author.writes, author.routes)._replace(
            as_node=None if is_inferred else author.node or None, task=author.id or None
        )
        for author in authors
    ]


Open = Sequence[tuple[Asked, Question]]


def recorded_as(questions: Open, moves: Iterable[Move], ending: Standing) -> dict[str, Asked]:
    """By id, what each open question was in the recording: answered by a move, or left open.

    An answer goes to the same question from the same node (I11). Where several Sends or tools ask
    the very same thing, it goes only to the one that asked it then.
    """
    if not questions:
        return {}
    left = Counter(each for move in moves for each, _ in move.answers)
    left.update(each for each, _ in ending.questions)
    found: dict[str, Asked] = {}
    others: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for each, question in questions:
        if left[each]:
            left[each] -= 1
            found[question.id] = each
        else:
            others[each[:2]].append(question.id)
    # A Send whose argument has changed still gets its answer, if no other could be meant.
    unclaimed = left.keys() - found.values()
    for what, ids in others.items():
        candidates = [each for each in unclaimed if each[:2] == what]
        if len(ids) == len(candidates) == 1:
            found[ids[0]] = candidates[0]
    return found

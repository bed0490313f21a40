"""Running one branch: the moves of its script, in today's graph.

New code may pause elsewhere than the old did. So the next move is not simply the next in the
script, but the first that *fits*: an answer whose question is open, or another move that was made
while one of the same nodes was due.
"""

import copy
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Final

import attrs

from eventpregel.core import events as ev
from eventpregel.core.barrier import step_after
from eventpregel.core.commands import END, MISSING, Command, Send, StateUpdate
from eventpregel.core.errors import LiveCallError
from eventpregel.core.planner import upcoming
from eventpregel.core.projection import Frame, Projection
from eventpregel.core.values.plain import brief
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.graph.arguments import as_names
from eventpregel.graph.calls import as_recorded
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.writer import LogWriter, Writer
from eventpregel.runtime.drivers.flows import Cancelled, Flow
from eventpregel.runtime.execution.node import call_of
from eventpregel.runtime.program import LoggedWrites, Node, NodeCallable
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.run import Run
from eventpregel.whatif.calls import BranchRecorder, Results, changed_call
from eventpregel.whatif.messages import counterparts, renamed
from eventpregel.whatif.report import Outcome
from eventpregel.whatif.script import Move, Open, Position, Script, Turn, Update, recorded_as
from eventpregel.whatif.trace import Asked, Mark, Standing, failure, path_of

_MOST_IMPROVISED: Final = 100
"""Of the runs in one turn that no recorded move asks for. A node may go on asking for ever."""


@attrs.frozen
class Settings:
    """What all the branches of one what-if share."""

    graph: CompiledGraph
    compare: Sequence[str]
    fake: Mapping[str, Any]
    answer: Any
    stub: Collection[str]
    replay: Any  # the keywords of `CompiledGraph.replay`
    is_async: bool
    nodes: Collection[str]  # of the graph and its subgraphs
    keep: Collection[Outcome] = ()  # the outcomes whose branches are wanted
    make_graph: Callable[[], Any] | None = None  # for a worker that cannot be sent the graph


class CutOff(Exception):
    """The branch goes no further. `cause` is the part of the reason that other threads share."""

    def __init__(self, outcome: Outcome, reason: str, cause: str) -> None:
        self.outcome, self.reason, self.cause = outcome, reason, cause


class Rerun:
    """The branch `name`, which it cuts in `log`. `wait` sees a coroutine through."""

    def __init__(
        self,
        settings: Settings,
        script: Script,
        results: Results,
        log: EventLog,
        name: str,
        wait: Callable[[Coroutine[Any, Any, Any]], Any],
    ) -> None:
        self._settings, self._results, self._name, self._wait = settings, results, name, wait
        self._repository, self._codec = repository_of(log), settings.graph._program.codec
        self._turns = {turn.number: turn for turn in script.turns}
        self.trace, self._run = script.branch_trace, script.last_run
        self._marks: dict[Mark, int] = {}
        self._halts: set[Mark] = set()
        self._has_run = False
        self._failed_node: str | None = None
        self.skipped_edits = 0
        self.app = copy.copy(settings.graph)
        """The graph, with each of its runs and edits made a part of this branch."""
        self.app.checkpointer, self.app.debug = log, False
        self.app._on_open = self._join
        stub = settings.stub
        self.app._executor = _Stubs(stub, self._recorded_output) if stub else None
        self._seen_as = self._run.thread
        self._seed = cut_branch(log, name, script.cut, script.thread)
        results.enter(self.trace.turn)
        self._look()

    def _look(self) -> None:
        self.projection = self._repository.latest(self._name).projection

    # Following the branch's runs

    def _join(self, run: Run) -> None:
        if (thread := run.writer.projection.thread) != self._name:
            raise ValueError(
                f"The scenario runs thread {thread!r}, and its recording holds just {self._name!r}."
                " Call the app with the config that the scenario is given."
            )
        run.session = attrs.evolve(run.session, fork=self._results, recorder=BranchRecorder)
        run.configurable["thread_id"] = self._seen_as  # Its lock is taken, under its own name.
        if hosts := as_names(self._settings.replay.get("allow_hosts")):
            run.options = attrs.evolve(run.options, allow_hosts=(*run.options.allow_hosts, *hosts))
        if self._run.steps is not None:  # Subgraphs take theirs from `run.config`.
            steps = {"recursion_limit": max(self._run.steps, 1)}
            run.options = attrs.evolve(run.options, config=run.config | steps)
        self._watch(run.writer)

    def _watch(self, writer: Writer) -> None:
        if writer.projection.seed != self._seed:  # It has been rewound.
            self._seed = writer.projection.seed
            self.trace.next_turn()
            self._results.enter(self.trace.turn)
        writer.watchers.append(self._see)

    def _see(self, body: ev.Body, after: Projection) -> None:
        turn = self.trace.turn
        if (mark := self.trace.see(body, after)) is not None:
            self._marks[mark] = after.offset
        elif self.trace.turn != turn:
            self._results.enter(self.trace.turn)
        elif type(body) is ev.EffectFinished:
            self._results.note_finished(body, after)
        elif type(body) is ev.TaskFailed and not body.ns:
            self._failed_node = body.node
        elif type(body) is ev.StepPlanned and not body.ns and self._is_due_to_halt():
            self._halts.remove(self.trace.last_barrier)
            raise Cancelled

    def _is_due_to_halt(self) -> bool:
        return self._has_run and self.trace.last_barrier in self._halts

    def _recorded_output(self, attempt: Attempt) -> Command[Any]:
        run, turn = attempt.run, self._turns.get(self.trace.turn)
        outputs = turn and turn.outputs[path_of(run.writer.projection, run.frame, attempt.task)]
        if not outputs:
            raise LiveCallError(
                f"Node {attempt.node.name!r} is stubbed, and the recording has no writes for it"
                " here. Record the thread anew, or mark the node's calls with @effect."
            )
        return _command(outputs.popleft(), run.codec, {})

    # Choosing moves

    def play(self, turn: Turn) -> Standing:
        """Make the moves of a turn, and say where that leaves the branch. May raise `CutOff`."""
        pending, self._halts = list(turn.moves), set(turn.halts)
        following = dict(zip([None, *turn.moves], turn.moves, strict=False))
        last, improvised, progress, self._has_run = None, 0, None, False
        while True:
            now = self.trace.standing(self.projection)
            known = recorded_as(now.questions, pending, turn.ending)
            new = [each for each in now.questions if each[1].id not in known]
            if self._has_run and not _fails_as_recorded(turn, now):
                # The recording may have paused at the same call, for an edit that changed it.
                _stop_for_call([each for each in new if each[0] not in turn.asked])
            if (move := _first_to_fit(pending, following.get(last), now, known, new)) is not None:
                self._make(last := move, pending, known)
                continue
            is_stuck = progress == (progress := (self.trace.last_barrier, self._results.served))
            may_improvise = (improvised := improvised + 1) <= _MOST_IMPROVISED
            if not (may_improvise and self._improvise(turn, pending, now, new, is_stuck)):
                self.skipped_edits += sum(bool(move.updates) for move in pending)
                self._check_ending(turn, now, new)
                return now

    def _make(self, move: Move, pending: list[Move], known: Mapping[str, Asked]) -> None:
        if move.answers:
            answers = {}
            for key, asked in known.items():
                if given := next((each for each in move.answers if each[0] == asked), None):
                    move.answers.remove(given)
                    answers[key] = self._codec.decode(given[1])
            self._answer(move, pending, answers)
            return
        passed = [each for each in pending[: pending.index(move)] if not each.answers]
        self.skipped_edits += sum(bool(each.updates) for each in passed)
        pending[:] = (each for each in pending if each is not move and each not in passed)
        if move.kind in ("input", "resume"):
            self._invoke(move, self._given(move))
        else:
            self._has_run = False
            self._edit(move) if move.kind == "edit" else self._go_back_or_copy(move)

    def _answer(
        self, move: Move, pending: list[Move], answers: dict[str, Any], **metadata: str
    ) -> None:
        """Give these answers, with the edit that came with the move's own."""
        command = self._given(move) or Command()
        move.updates = ()
        if not move.answers and move in pending:
            pending.remove(move)
        move = attrs.evolve(move, metadata={**move.metadata, **metadata})
        self._invoke(move, Command(update=command.update, goto=command.goto, resume=answers))

    def _improvise(
        self,
        turn: Turn,
        pending: list[Move],
        now: Standing,
        new: Open,
        is_stuck: bool,
    ) -> bool:
        """Go on where no move fits, if the recording or the user says how."""
        has_answer = self._settings.answer is not MISSING
        plain = attrs.evolve(self._run, kind="resume", updates=(), answers=[], steps=None)
        if now.failure is not None:  # Tasks side by side may fail in more runs than they did.
            was_passed = now.failure in turn.failures and not _fails_as_recorded(turn, now)
            goes_on = was_passed and not is_stuck
        elif new and has_answer and not any(question.is_confirmation for _, question in new):
            self._answer_anew(pending, new, plain)
            return True
        else:
            was_passed = any(m.kind == "resume" and m.due and m.due & now.due for m in turn.moves)
            goes_on = (was_passed or has_answer) and self._is_at_new_breakpoint(turn, now)
            if goes_on and not was_passed:  # A person would have had to let it go on.
                self.trace.answered[self.projection.offset] = min(now.due)
        if goes_on:
            self._invoke(plain, None)
        return goes_on

    def _answer_anew(self, pending: list[Move], new: Open, plain: Move) -> None:
        """The recorded answer that this one displaces is kept: its question may yet come."""
        move = next((each for each in pending if _is_displaced_by(each, new)), plain)
        move.was_displaced, answer = True, self._settings.answer
        values = {question.id: self._codec.decode(question.value) for _, question in new}
        try:
            answers = {key: answer(v) if callable(answer) else answer for key, v in values.items()}
        except Exception as error:
            cause = f"{type(error).__name__} in the function for answers"
            raise CutOff("failed", f"{cause}: {error}", cause) from error
        self._results.recorded.departed.update(self.projection.root.tasks)
        self._answer(move, pending, answers, actor="whatif")  # No person gave these.

    def _is_at_new_breakpoint(self, turn: Turn, now: Standing) -> bool:
        is_paused = self._has_run and self.projection.root.status == "paused"
        return is_paused and bool(now.due) and not (now.questions or now.due & turn.ending.due)

    def _check_ending(self, turn: Turn, now: Standing, new: Open) -> None:
        if now.failure is not None:
            if not _fails_as_recorded(turn, now):
                raise self._failed(*now.failure)
        elif new and not turn.is_cut_short:
            _stop_for_call(new)
            node, shown = new[0][0].node, brief(new[0][1].value)
            cure = "Answer it with answer=VALUE."
            if self._settings.answer is not MISSING:
                cure = f"It has been answered {_MOST_IMPROVISED} times already."
            reason = f"Node {node!r} asks {shown}, which is a new question. {cure}"
            raise CutOff("stopped", reason, f"{node} asks a new question")
        elif self._is_at_new_breakpoint(turn, now):
            cause = f"a breakpoint before {min(now.due)}"
            reason = (
                f"It waits at {cause}, which the thread never passed. Pass it with answer=VALUE."
            )
            raise CutOff("stopped", reason, cause)

    def _failed(self, kind: str, message: str) -> CutOff:
        where = f" in {self._failed_node}" if self._failed_node else ""
        if kind != LiveCallError.__name__:
            return CutOff("failed", f"{kind}{where}: {message}", kind + where)
        is_spent = "max_live_calls" in message
        cause = "the live calls are used up" if is_spent else f"an unrecorded call{where}"
        return CutOff("stopped", message, cause)

    # Making them

    def _config(self, move: Move, ns: str = "") -> dict[str, Any]:
        """Nodes see the recorded thread's name and metadata, under whatever the caller supplies."""
        self._seen_as = move.thread
        self._results.set_clock(move.at)
        given = self._settings.replay.get("config")
        own = {"thread_id": self._name, "checkpoint_ns": ns}
        return as_recorded(self.app._program, move.metadata, move.limit, given, own)

    def _given(self, move: Move) -> Any:
        edit = move.input if move.kind == "input" else [each.writes for each in move.updates]
        ids = counterparts(edit, move.values, self.projection.root.values)
        if move.kind != "input":
            return _command(move.updates[0], self._codec, ids) if move.updates else None
        if isinstance(given := self._codec.decode(renamed(move.input, ids)), Command):
            return Command(update=LoggedWrites(dict(given.update or {}).items()), goto=given.goto)
        return LoggedWrites(given.items())

    def _invoke(self, move: Move, given: Any) -> None:
        app, graph = self.app, self._settings.graph
        more = {name: self._settings.replay.get(name) for name in ("context", "allow_hosts")}
        app.interrupt_before_nodes = self._breakpoints(move.before, graph.interrupt_before_nodes)
        app.interrupt_after_nodes = self._breakpoints(move.after, graph.interrupt_after_nodes)
        self._run, self._has_run, self._failed_node = move, True, None
        method = app.ainvoke if self._settings.is_async else app.invoke
        self._call(method, given, self._config(move), durability="exit", output_keys=(), **more)

    def _breakpoints(self, recorded: Sequence[str], today: Collection[str]) -> list[str]:
        """The recorded ones stay, since they may have been the caller's."""
        names = dict.fromkeys((*recorded, *today))
        return [name for name in names if name == "*" or name in self.app._program.nodes]

    def _edit(self, move: Move) -> None:
        if (frame := self._frame(move)) is None:
            self.skipped_edits += 1
            return
        ids = counterparts([each.writes for each in move.updates], move.values, frame.values)
        deferred = self.projection.graphs[frame.graph].outline["deferred"]
        tasks = {task.id for task in upcoming(frame, deferred, self.projection.id_seed)}
        updates = [
            StateUpdate(
                None if each.as_node == END else _command(each, self._codec, ids),
                each.as_node,
                each.task if each.task in tasks else None,
            )
            for each in move.updates
        ]
        app = self.app
        method = app.abulk_update_state if self._settings.is_async else app.bulk_update_state
        self._call(method, self._config(move, frame.ns), [updates])

    def _frame(self, move: Move) -> Frame | None:
        projection = self.projection
        frames = projection.frames.values()
        return next((each for each in frames if path_of(projection, each) == move.frame), None)

    def _go_back_or_copy(self, move: Move) -> None:
        target, frame = move.target, self._frame(move)
        if isinstance(target, Mark):
            if target not in self._marks:
                cause = "a rewind to a checkpoint that the new code does not come to"
                raise CutOff("stopped", f"The thread has {cause}.", cause)
            target = Position(self._name, self._marks[target])
        with closing(LogWriter(self._repository, self._name)) as writer:
            if target is not None:
                writer.branch(*target, move.mode, move.metadata)
            self._watch(writer)
            if target is None and frame is not None:
                writer.append(ev.VersionsBumped(frame.ns, step_after(frame, "fork"), source="fork"))
            writer.commit()
        self._look()

    def _call(self, method: Callable[..., Any], *args: Any, **named: Any) -> None:
        """A run's failure is in the log. That of an edit, or of a run as it opens, is not."""
        head = self.projection.offset

        async def awaited() -> None:
            try:
                await method(*args, **named)
            except SystemExit as error:  # It would take the event loop with it.
                raise RuntimeError(f"The code called sys.exit({error.code!r}).") from None

        try:
            with suppress(Cancelled):
                self._wait(awaited()) if self._settings.is_async else method(*args, **named)
            self._look()
        except (Exception, SystemExit) as error:
            self._look()
            if self.projection.offset == head or self.projection.root.status != "failed":
                raise self._failed(*failure(self._codec.encode_error(error))) from error


def cut_branch(log: EventLog, name: str, cut: Position, recorded: str) -> str:
    """Make `name` an experiment that goes on from `cut`, and return its seed."""
    with closing(LogWriter(repository_of(log), name)) as writer:
        writer.branch(*cut, "cut", {"whatif": recorded}, experiment=True)
        writer.commit()
        return writer.projection.seed


def _first_to_fit(
    pending: Sequence[Move],
    following: Move | None,
    now: Standing,
    known: Mapping[str, Asked],
    new: Open,
) -> Move | None:
    is_open = set(known.values())
    is_blocked = False  # Later moves wait for the question that has taken an answered one's place.
    for move in pending:
        if move.answers:
            if any(asked in is_open for asked, _ in move.answers):
                return move
            is_blocked |= _is_displaced_by(move, new)
        elif move.due is None:
            if move is following:
                return move
        elif not is_blocked and (move.due & now.due or move.due == now.due):
            only_goes_on = move.kind == "resume" and not move.updates
            is_needed = move.had_failed == (now.failure is not None) and not move.confirms
            if is_needed or not only_goes_on:
                return move
    return None


def _is_displaced_by(move: Move, new: Open) -> bool:
    """Whether a node that this move answered now asks something else, which has no answer yet."""
    nodes = {asked.node for asked, _ in new}
    return not move.was_displaced and any(asked.node in nodes for asked, _ in move.answers)


def _fails_as_recorded(turn: Turn, now: Standing) -> bool:
    was = turn.ending.failure
    return was is not None and now.failure in (was, *turn.last_failures)


def _stop_for_call(new: Open) -> None:
    for _, question in new:
        if question.is_confirmation:
            name, args = question.value["effect"], question.value["args"]
            cause = f"{name}() is new or has changed"
            raise CutOff("stopped", changed_call(name, args), cause)


def _command(update: Update, codec: Codec, ids: Mapping[str, str]) -> Command[Any]:
    def value(tree: Tree) -> Any:
        return codec.decode(renamed(tree, ids) if ids else tree)

    goto = [Send(node, value(arg[0])) if arg else node for _, node, *arg in update.goto]
    return Command(
        update=LoggedWrites((key, value(tree)) for key, tree in update.writes), goto=goto
    )


@attrs.frozen
class _Stubs:
    """An executor that runs nodes here, but takes the output of some from the recording."""

    _nodes: Collection[str]
    _output: Callable[[Attempt], Command[Any]]

    def check(self, node: Node) -> None:
        """Any node can run here."""

    def call(self, attempt: Attempt, action: NodeCallable) -> Flow[Any]:
        if attempt.node.name in self._nodes:
            return self._output(attempt)
        return (yield call_of(attempt, action, attempt.input(), attempt.node.timeout))

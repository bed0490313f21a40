"""The events that bring a frame to each of LangGraph's checkpoints in turn.

A checkpoint says what the state is and what is due, so each barrier is written to arrive at just
that. No reducer runs, and the tasks' writes are only there to be read, except in the last step.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Final, Literal

import attrs

from eventpregel.codec import StoredError
from eventpregel.core import events as ev
from eventpregel.core.barrier import Rejected
from eventpregel.core.calls.decision import HANDLER
from eventpregel.core.commands import MISSING, START
from eventpregel.core.events import InterruptAnswered, InterruptRaised
from eventpregel.core.ids import long_id, new_seed
from eventpregel.core.packing import Packer, slot
from eventpregel.core.projection import IMPORTED, Frame
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree
from eventpregel.graph.subgraphs import locate
from eventpregel.integrations.langgraph_import.barriers import (
    changes,
    route_to,
    share_out,
    still_waiting,
)
from eventpregel.integrations.langgraph_import.history import GraphCall, SavedThread
from eventpregel.integrations.langgraph_import.old_formats import NEEDS_EDGES
from eventpregel.integrations.langgraph_import.source import SavedCheckpoint, Uncarried
from eventpregel.integrations.langgraph_import.steps import SavedTask, Step
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.program import Program

_LIMIT: Final = 25  # A checkpoint does not say; the next run sets its own.

Place = tuple[str, int, str, str]


@attrs.frozen
class ThreadImport:
    """What the writers of one thread's root graph and subgraphs share."""

    writer: LogWriter
    history: SavedThread
    program: Program | None
    fingerprint: str


def write_thread(job: ThreadImport) -> None:
    EventWriter(job, job.history.root()).write()
    for call in job.history.memories():
        ns = call.entries[0].ns
        if (frame := job.writer.projection.frames.get(ns)) and frame.caller:
            raise Uncarried(
                f"the subgraph in {ns!r} has a newer state than the call that is open. Let"
                " LangGraph finish that step"
            )
        EventWriter(job, call, ns).write(is_over=True)


class EventWriter:
    """Writes the root graph's checkpoints, or those of one call of a subgraph."""

    def __init__(
        self, job: ThreadImport, call: GraphCall, ns: str = "", caller: Sequence[str] = ()
    ) -> None:
        self.job, self.writer, self.history = job, job.writer, job.history
        self.call, self.ns, self.caller, self.codec = call, ns, caller, job.history.codec
        program, projection = job.program, self.writer.projection
        self.layout = self.history.layout(
            call.entries[0].ns, lambda: program and locate(program, projection, ns)
        )
        about = {"from": "langgraph"} | ({} if ns else {"fingerprint": job.fingerprint})
        self.outline = self.layout.outline(about)
        self.graph = digest(self.outline)[:16]

    @property
    def frame(self) -> Frame:
        return self.writer.projection.frames[self.ns]

    def write(self, *, is_over: bool = False, is_last: bool = True) -> ev.Ending:
        """`is_over`: the calling task has ended. `is_last`: a run may go on from here."""
        barriers: dict[str, tuple[SavedCheckpoint, int]] = {}
        step: Step | None = None
        last_edits = self._last_edits()
        for entry in self.call.entries:
            following = self.history.step(entry)
            if step is None:
                self._declare(following)
            elif entry.parent in barriers and (
                entry.parent != step.entry.id or following.source == "fork"
            ):
                self._leave(step)
                parent, offset = barriers[entry.parent]
                self._set_clock(following)
                self._branch(offset, "redo")
                step = self.history.step(parent)
            self._arrive(step, following, is_last_edit=entry.id in last_edits)
            step, barriers[entry.id] = following, (entry, self.writer.projection.offset)
        assert step is not None
        return self._leave(step, is_over=is_over, is_last=is_last and not is_over)

    def _last_edits(self) -> set[str]:
        """The `update_state` calls that no task has run since."""
        edits = set()
        for entry in reversed(self.call.entries):
            if entry.metadata.get("source") != "update" or self._has_begun(
                self.history.step(entry)
            ):
                break
            edits.add(entry.id)
        return edits

    def _has_begun(self, step: Step) -> bool:
        return any(work.has_begun or self.history.calls(step, work) for work in step.due)

    def _declare(self, first: Step) -> None:
        self._set_clock(first)
        projection = self.writer.projection
        if self.graph not in projection.graphs:
            seed = None if projection.seed else new_seed()
            self.writer.append(ev.GraphDeclared(self.graph, self.outline, seed=seed))

    def _set_clock(self, step: Step) -> None:
        at = datetime.fromisoformat(step.at).astimezone(UTC).isoformat(timespec="microseconds")
        self.writer.clock = lambda: at

    def _branch(self, offset: int, mode: Literal["cut", "redo"]) -> None:
        self.writer.commit()
        self.writer.branch(self.writer.projection.thread, offset, mode, {})

    # Runs

    def _start(self, step: Step, mode: Any = "continue", **fields: Any) -> None:
        fields |= {"caller": self.caller, "persistent": self.call.persistent}
        metadata = self.history.metadata(step)
        self.writer.append(
            ev.RunStarted(self.ns, self.graph, mode, _LIMIT, metadata=metadata, **fields)
        )

    def _keep_running(self, step: Step) -> None:
        frame = self.writer.projection.frames.get(self.ns)
        if not frame or frame.status != "running" or frame.metadata != self.history.metadata(step):
            self._start(step)

    def _leave(self, step: Step, *, is_over: bool = False, is_last: bool = False) -> ev.Ending:
        """Write the step after a checkpoint as far as it got, and end the run there."""
        status: ev.Ending = "paused" if step.due or step.held else "done"
        if is_last:
            self._check_last(step)
        if is_last and step.command.writes:
            self._pending_update(step)
        if self._has_begun(step):
            self._keep_running(step)
            if self._run_tasks(step, is_last=is_last):
                status = "failed"
        elif step.due:
            nodes = [work.node for work in step.due]
            stop = ev.InterruptRaised(self.ns, step.number + 1, breakpoint="before", nodes=nodes)
            self.writer.append(stop)
        if self.ns:
            status = "done" if is_over else status
        if self.frame.status == "running" or self.ns:
            errors = [task.error for task in self.frame.tasks.values() if task.error]
            error = errors[0] if status == "failed" else None
            self.writer.append(ev.RunEnded(self.ns, status, error))
        return status

    def _check_last(self, step: Step) -> None:
        if step.strays:
            raise Uncarried(
                "its last step has results that match none of the tasks due. Import it with"
                " graph=, or let LangGraph finish that step"
            )
        if step.loose_ends and (not step.due if self.ns else self.history.others_went_on(step)):
            raise Uncarried(NEEDS_EDGES)
        if step.loose_ends and not step.due:
            note = (
                "any edge that leads on from its last node, which its format does not tell. It"
                " counts as finished. If it had stopped midway, delete it and import it with graph="
            )
            self.history.notes[note] = None
        if count := step.task_results:
            note = f"the results of @task calls in its open step, which will run again: {count}"
            self.history.notes[note] = None

    def _pending_update(self, step: Step) -> None:
        """A `Command(update=...)` that no checkpoint holds yet."""
        if (program := self.layout.program) is None:
            raise Uncarried("its last Command(update=...) needs reducers. Import it with graph=")
        self._start(step, "command", writes=step.command.writes)
        assert self.frame.intent is not None
        try:
            barrier = program.barrier(program.codec)
            self.writer.append(barrier.apply_intent(self.frame, self.frame.intent))
        except Rejected as rejected:
            raise Uncarried(f"the graph refuses its last update: {rejected.error}") from None

    # Barriers

    def _arrive(self, parent: Step | None, step: Step, *, is_last_edit: bool) -> None:
        """From the parent checkpoint, where the frame stands, to this one."""
        follows_on = parent and parent.due and step.follows(parent)
        if parent and not follows_on and step.source != "fork" and (parent.due or not self.ns):
            self._leave(parent)
        # A question stays answerable after an edit, so its task must outlast the edit.
        kept = still_waiting(self.frame, step.due) if parent and is_last_edit else []
        wanted = step.held if kept else [*step.due, *step.held]
        routes = [route_to(work) for work in wanted if not work.woken_by]
        if step.source == "loop":
            ran = parent if parent and follows_on else self._bridge(parent, step)
            self._keep_running(step)
            share_out(routes, ran.due)
            self._run_tasks(ran, following=step)
        else:
            self._set_clock(step)
            self._intend(step, routes)
        self._set_clock(step)
        frame = self.frame
        authors = frame.intent.authors if frame.intent else frame.finished()
        channels, saved = changes(frame, self.history.state(step, parent, frame), authors)
        self.writer.append(
            ev.VersionsBumped(
                self.ns,
                step.number,
                channels,
                step.source,  # type: ignore[arg-type]
                saved,
                woke=[(work.node, key) for work in wanted for key in work.woken_by],
                cancelled=[]
                if step.source == "loop"
                else [t for t in frame.tasks if t not in kept],
                unscheduled=list(range(len(frame.agenda))),
            )
        )

    def _intend(self, step: Step, routes: Sequence[ev.Route]) -> None:
        given = next((work.arg for work in step.due if work.node == START), MISSING)
        if step.source == "input" and (given is not MISSING or START not in self.outline["nodes"]):
            if given is MISSING:
                given = (
                    {START: self.codec.encode(step.values[START])} if START in step.values else {}
                )
            packed, lane = self.writer.pack(given, slot("input", self.graph))
            self._start(step, "input", input=packed, lane=lane)
            return
        if self.ns not in self.writer.projection.frames or (self.ns and not self.frame.caller):
            self._start(step)
        update = {
            "node": "",
            "writes": [],
            "routes": Packer(self.writer.projection.recent).routes(routes),
        }
        metadata = self.history.metadata(step)
        self.writer.append(ev.StateEdited(self.ns, self.graph, "keep", [update], metadata))

    def _bridge(self, parent: Step | None, step: Step) -> Step:
        """A stand-in for the steps before this one, if they were not saved."""
        if parent is not None and (parent.due or parent.source != "loop"):
            self._branch(self.writer.projection.offset, "cut")  # which closes the parent's step
        nodes = enumerate(step.last_ran or [START])
        return attrs.evolve(
            step, due=[SavedTask(f"{step.entry.id}-{at}", node) for at, node in nodes]
        )

    # Tasks

    def _run_tasks(
        self, step: Step, *, following: Step | None = None, is_last: bool = False
    ) -> bool:
        """With `following`, every task finishes. True if one has failed instead."""
        number = following.number if following else step.number + 1
        self._plan(step.due, number)
        failed = False
        for work in step.due:
            place = self.ns, number, work.id, work.node
            last = work.handler or work
            is_finished = last.is_finished or following is not None
            self._run_subgraphs(step, work, is_over=is_finished, is_last=is_last)
            if last is not work:
                self._fail(place, work, "handler")
            last.questions = self.history.own_questions(step, last)
            self._ask(place, last, is_finished=is_finished)
            self._fail(place, last, "raise")
            if following is not None:
                self._set_clock(following)
            if is_finished:
                packer = Packer(self.writer.projection.recent)
                writes = packer.writes(last.writes, self.frame, self.frame.tasks[work.id].arg)
                routes = packer.routes(last.routes)
                self.writer.append(ev.TaskWrote(*place, 0, writes, routes))
            failed = failed or (last.error is not None and not is_finished)
        return failed

    def _plan(self, tasks: Sequence[SavedTask], number: int) -> None:
        pulls: dict[str, list[Any]] = {}
        sends: list[Any] = []
        for index, due in enumerate(self.frame.agenda):
            trigger = (due.via, due.source, index)
            (sends if due.sent else pulls.setdefault(due.node, [])).append(trigger)
        pushes = iter(sends)
        planned = [
            {
                "id": work.id,
                "node": work.node,
                "triggers": pulls.get(work.node, []) if work.arg is MISSING else [next(pushes)],
            }
            for work in tasks
        ]
        self.writer.append(ev.StepPlanned(self.ns, number, planned))

    def _run_subgraphs(self, step: Step, work: SavedTask, *, is_over: bool, is_last: bool) -> None:
        for number, call in enumerate(self.history.calls(step, work)):
            if is_last and not is_over and call.number > number and not call.has_input:
                raise Uncarried(
                    f"node {work.node!r} calls several subgraphs, and not all of them were saved."
                    " Let LangGraph finish that step"
                )
            ns = self.frame.child_ns(self.frame.tasks[work.id]) + (f"|{number}" if number else "")
            if call.persistent:
                ns = "|".join(part.partition(":")[0] for part in ns.split("|"))
            inner = EventWriter(self.job, call, ns, (self.ns, work.id, str(number), ""))
            inner.write(is_over=is_over, is_last=is_last)

    def _ask(self, place: Place, work: SavedTask, *, is_finished: bool) -> None:
        """LangGraph keeps a task's last question, and the answers before it."""
        scope = IMPORTED if work.id == place[2] else HANDLER
        alone = len(work.questions) <= 1

        def ask(question_id: str, value: Tree, fingerprint: str) -> None:
            packed, lane = self.writer.pack(value, slot("question", place[3]))
            about = question_id, packed, fingerprint, scope
            self.writer.append(InterruptRaised(*place, *about, alone=alone, lane=lane))

        def answer(question_id: str, value: Any) -> None:
            packed, lane = self.writer.pack(self.codec.encode(value), slot("answer", place[3]))
            self.writer.append(InterruptAnswered(*place, question_id, packed, lane=lane))

        last_is_known = is_finished and work.is_answered and len(work.questions) == 1
        for number, given in enumerate(work.answers[: -1 if last_is_known else None]):
            ask(question_id := long_id(f"{work.id}/{number}"), None, "")
            answer(question_id, given)
        for question in work.questions:
            tree = self.codec.encode(question.value)
            ask(question.id, tree, digest(tree))
            if last_is_known:
                answer(question.id, work.answers[-1])

    def _fail(self, place: Place, work: SavedTask, then: Literal["handler", "raise"]) -> None:
        if work.error is not None:  # LangGraph keeps only its `repr`.
            error = StoredError(work.error.partition("(")[0], work.error)
            self.writer.append(ev.TaskFailed(*place, 0, self.codec.encode_error(error), then))

"""Running today's code through the checks of a recording."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import attrs

from eventpregel.core import events as ev
from eventpregel.core.barrier import Rejected
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import StoredTypeError
from eventpregel.core.fold import fold, writes_by_key
from eventpregel.core.joins import is_join
from eventpregel.core.planner import plan
from eventpregel.core.projection import Task
from eventpregel.core.values.list_cache import ListCache
from eventpregel.core.values.plain import class_name
from eventpregel.log.repository import ThreadRepository
from eventpregel.log.writer import Watcher
from eventpregel.replay.comparison import Comparison
from eventpregel.replay.plan import Check, ReplayPlan
from eventpregel.replay.recorder import NoWriter, ReplayRecorder
from eventpregel.replay.report import Divergence, ReplayReport
from eventpregel.replay.tolerance import Tolerance
from eventpregel.replay.verdict import judge
from eventpregel.runtime import bridge
from eventpregel.runtime.control_flow import Abort, Paused, Unrecorded
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.execution.lifecycle import isolate_experiments, new_scheduler
from eventpregel.runtime.execution.node import route, run_attempt
from eventpregel.runtime.execution.subgraph import (
    call_unlogged_subgraph,
    child_input,
    finished_call,
)
from eventpregel.runtime.program import Program
from eventpregel.runtime.recording.subgraph_matcher import SubgraphCall
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.options import Options, merge_configs
from eventpregel.runtime.state.run import Caller, Run, Session
from eventpregel.runtime.state.scope import CURRENT, Scope
from eventpregel.runtime.state.untracked import UntrackedValues
from eventpregel.runtime.state.writes import Output


@attrs.define
class Replayer:
    stub: Collection[str]
    tolerance: Tolerance
    watch: Watcher | None = None  # is shown each recorded event, as far as the replay reads
    found: list[tuple[int, Divergence]] = attrs.Factory(list)
    served: list[int] = attrs.Factory(list)  # for each attempt, the calls served
    lists: ListCache = attrs.Factory(ListCache)

    def replay(
        self,
        program: Program,
        options: Options,
        repository: ThreadRepository,
        thread: str,
        *,
        is_async: bool,
    ) -> Flow[ReplayReport]:
        root = Run(program, options, new_scheduler(options, is_async=is_async))
        isolate_experiments()
        try:
            batches = iter(ReplayPlan(repository, thread, self.watch))
            while not self.found:
                batch = yield root.scheduler.blocking(partial(next, batches, None))
                if batch is None:
                    break
                yield from self._run_checks(root, batch, options.config)
        finally:
            root.scheduler.close()
        first = min(self.found, key=lambda entry: entry[0])[1] if self.found else None
        return ReplayReport(thread, first, len(self.served), sum(self.served))

    def _run_checks(self, base: Run, checks: Sequence[Check], config: Any = None) -> Flow[None]:
        """`base` stands for the graph that the checks are about."""
        for are_attempts, group in groupby(checks, lambda check: check.task is not None):
            if are_attempts:
                yield from self._attempts(base, list(group))
            for check in () if are_attempts else group:
                if isinstance(check.body, ev.RunStarted):
                    _new_turn(base, check, config)
                elif not _is_planned_alike(base, check):
                    comparison = Comparison(check, self.tolerance)
                    yield from self._frame(self._stage(base, comparison), comparison)
                    self.found += comparison.found

    def _stage(self, base: Run, comparison: Comparison) -> Run:
        """A run that stands where the recording stood."""
        projection, frame = comparison.check.projection, comparison.check.frame
        run = Run(base.program, base.options, base.scheduler, base.caller)
        session = Session(
            NoWriter(projection),
            recorder=partial(ReplayRecorder, comparison),
            subgraphs=self._child,
            is_experiment=True,
        )
        session.writer.lists = self.lists
        run.attach(session, frame.ns)
        run.untracked, run.executor = base.untracked, None
        run.enter(frame)
        if (langchain := bridge.langchain()) is not None:
            run.observer = base.observer = base.observer or langchain.observe(run, None)
        declared = base.program.declaration
        if declared.graph != frame.graph:  # Keys that are new start as they would today.
            fresh = {k: v for k, v in declared.initial.items() if k not in frame.versions}
            frame.values = fresh | frame.values
        return run

    # Attempts of tasks

    def _attempts(self, base: Run, checks: Sequence[Check]) -> Flow[None]:
        """Tasks run side by side, as they did: one may wait for another."""
        by_task: dict[str, list[Check]] = {}
        for check in checks:
            assert check.task is not None
            by_task.setdefault(check.task.id, []).append(check)
        flows = {task: self._in_turn(base, attempts) for task, attempts in by_task.items()}
        for outcome in (yield from base.scheduler.run_all(flows)).values():
            if outcome is not None:
                raise outcome

    def _in_turn(self, base: Run, checks: Sequence[Check]) -> Flow[BaseException | None]:
        for check in checks:
            comparison = Comparison(check, self.tolerance)
            yield from self._attempt(self._stage(base, comparison), comparison)
            self.found += comparison.found
            if comparison.found:
                break
        return None

    def _attempt(self, run: Run, comparison: Comparison) -> Flow[None]:
        check, task = comparison.check, comparison.check.task
        assert task is not None
        if task.node not in run.program.nodes:
            comparison.differ("graph", "the graph no longer has this node")
            return
        if task.node in self.stub:
            if isinstance(check.body, ev.TaskWrote) and not (task.handling or check.body.to_parent):
                yield from self._routes(run, comparison, task, check.fields)
            return
        if comparison.was_cut_short and not (check.effects or check.calls):
            return
        failure = run.codec.decode_error(task.error) if task.handling else None
        attempt = Attempt(run, task, check.attempt, failure)
        if failure is not None and attempt.node.handler is None:
            comparison.differ("error", "it no longer has an error handler")
            return
        recorder = attempt.recorder
        assert isinstance(recorder, ReplayRecorder)
        try:
            output = yield from run_attempt(attempt)
        except (Exception, SystemExit) as error:
            judge(recorder, attempt, error)
        except (Unrecorded, BaseExceptionGroup):
            if not (recorder.ran_out or comparison.found):
                raise
        else:
            judge(recorder, attempt, output)
            if isinstance(check.body, ev.TaskWrote) and not comparison.found:
                run.untracked.add(attrs.evolve(task, routes=check.fields["routes"]), output)
        self.served.append(recorder.served)

    def _routes(self, run: Run, comparison: Comparison, task: Task, recorded: Any) -> Flow[None]:
        """Take a node's writes and Commands from the recording, and check where they lead."""
        attempt = Attempt(run, task)
        output = Output(run.program, run.codec, task.node, "", task.id)
        output.writes = [w for w in recorded["writes"] if not is_join(w[0])]
        output.routes = [route for route in recorded["routes"] if route[0] == "command"]
        attempt.is_task = comparison.check.task is not None
        token = CURRENT.set(Scope.of(attempt))
        try:
            yield from route(attempt, output)
        except Unrecorded:
            return
        except Abort as abort:
            comparison.refused(abort.args[0])
        except Exception as error:
            failure = run.codec.encode_error(error.error if isinstance(error, Rejected) else error)
            comparison.differ(
                "route", f"its router now raises {class_name(failure)}", MISSING, failure
            )
        else:
            comparison.output(recorded["writes"], recorded["routes"], output)
        finally:
            CURRENT.reset(token)

    def _child(self, run: Run, caller: Caller, given: Any) -> Flow[Result]:
        """A call of a subgraph: make its checks, then end as the recorded call ended."""
        if run.options.checkpointer is False:
            return (yield from call_unlogged_subgraph(run, caller, given))
        recorder = caller.own_recorder
        assert isinstance(recorder, ReplayRecorder)
        comparison = recorder.comparison
        run.attach(caller.run.session)
        tree, output = child_input(run, given)
        new = SubgraphCall(run.program, run.declaration.graph, caller.path, tree, by_position=True)
        job = recorder.turn_of(caller.path, caller.position.job, "subgraph")
        name, _ = recorder.subgraphs.claim(new._replace(job=job))
        child, call = recorder.task.children.get(name), recorder.check.calls.get(name)
        if child is None:
            if not comparison.was_cut_short:
                comparison.differ("graph", f"it now calls the subgraph {run.program.name!r}")
            recorder.run_out()
        recorder.meet_subgraph(name, run.program.name, caller.position.strand)
        if call is not None:
            summary = f"the input of the subgraph {run.program.name!r} changed"
            if call.is_new and not comparison.compare(
                "write", summary, child.input, tree, call.moment
            ):
                raise Unrecorded
            run.untracked.values.update(output.untracked)
            known = len(self.found)
            try:
                yield from self._run_checks(run, call.checks)
            finally:
                run.scheduler.close()
            if len(self.found) > known and any(d.ns.startswith(child.ns) for _, d in self.found):
                recorder.run_out()
        recorder.stop_if_through()
        if child.values is not None:
            return finished_call(run, child)
        if call is None and (caught := recorder.subgraphs.caught_error(name)) is not None:
            raise caught
        ending = call and call.ending
        if ending and ending.status == "failed":
            raise run.codec.decode_error(ending.error)
        if ending and ending.status == "paused":
            raise Paused
        recorder.run_out()

    # Plans, barriers and edits

    def _frame(self, run: Run, comparison: Comparison) -> Flow[None]:
        check, frame = comparison.check, run.frame
        match check.body:
            case ev.StepPlanned(tasks=tasks):
                planned = plan(frame, run.program.topology.deferred, check.projection.id_seed)
                now = [task["node"] for task in planned.tasks] if planned else []
                was = [task["node"] for task in tasks]
                comparison.compare("route", "other nodes are due", was, now, exactly=True)
            case ev.StateEdited(mode="reroute" | "stand_in"):
                for update in check.fields["updates"]:
                    comparison.node = update["node"]
                    if update["node"] not in run.program.nodes:
                        comparison.differ("graph", "the graph no longer has this node")
                    else:
                        yield from self._routes(run, comparison, Task("", update["node"]), update)
            case ev.VersionsBumped(source=source) if source != "fork":
                _barrier(run, comparison, source)
            case ev.WritesRejected():
                _barrier(run, comparison, "loop")


def _is_planned_alike(base: Run, check: Check) -> bool:
    """A plan depends on no code, only on the frame and on the graph's shape."""
    is_plan = type(check.body) is ev.StepPlanned
    return is_plan and check.frame.graph == base.program.declaration.graph


def _new_turn(base: Run, check: Check, config: Any) -> None:
    """Nodes see the recorded thread's name and metadata, under whatever the caller supplies."""
    decode = base.program.reading_codec.decode
    recorded = {
        "configurable": {"thread_id": check.moment.thread},
        "metadata": {key: decode(tree) for key, tree in check.fields["metadata"].items()},
        "recursion_limit": check.fields["limit"],
    }
    base.options = attrs.evolve(base.options, config=merge_configs(recorded, config))
    base.untracked = UntrackedValues()


def _barrier(run: Run, comparison: Comparison, source: ev.Source) -> None:
    check, frame = comparison.check, run.frame
    authors = frame.intent.authors if frame.intent else frame.finished()
    try:
        if frame.intent is not None:
            event = run.barrier.apply_intent(frame, frame.intent)
        else:
            untracked = run.untracked.merge(run.program.topology, authors)
            event = run.barrier.close_step(frame, source, untracked)
    except Rejected as rejected:
        if isinstance(rejected.error, StoredTypeError):
            raise rejected.error from None
        if not isinstance(check.body, ev.WritesRejected):
            comparison.node = next((task.node for task in rejected.tasks), None)
            error = run.codec.encode_error(rejected.error)
            comparison.differ(
                "reducer", f"the writes to {rejected.keys} are now refused", actual=error
            )
        return
    if isinstance(check.body, ev.WritesRejected):
        comparison.differ("reducer", "the writes are no longer refused", check.body.error)
        return
    recorded, before = check.fields, dict(frame.values)
    writers = {key: task.node for task in authors for key in writes_by_key([task])}
    for task in frame.tasks.values():
        task.children.clear()  # Their frames are not part of this check.
    fold(check.projection, event)
    frame.step = recorded["step"] - 1
    for key in {**recorded["channels"], **event.channels}:
        if key in run.program.writable or key in recorded["values"]:
            after = recorded["values"] if key in recorded["channels"] else before
            was, now = ({key: held[key]} if key in held else {} for held in (after, frame.values))
            comparison.node = writers.get(key) or None
            comparison.compare("reducer", f"the writes to {key!r} merge to another value", was, now)
    if not run.program.topology.untracked:
        woke, wakes = (sorted(n for n, _ in each) for each in (recorded["woke"], event.woke))
        comparison.compare("route", "the changes wake other nodes", woke, wakes, exactly=True)

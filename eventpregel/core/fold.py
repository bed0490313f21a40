"""What each event does to a thread. Live runs and later readers both come through `fold`.

A frame moves in a cycle. A barrier (`versions_bumped`) applies the writes of the finished tasks
and puts their routes on the *agenda*. `step_planned` turns the agenda into tasks. Each task then
gathers effects, questions, failures and subgraph calls until `task_wrote` finishes it.

An input, command or edit is first a *pending update* (`Frame.intent`), which the next barrier
applies in place of the tasks. So a thread cut after any event knows what it has still to do.

Nothing here runs user code or needs the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from sys import getrefcount
from typing import Any, Final

from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.packing import slot, unpack, unpack_routes, unpack_writes
from eventpregel.core.projection import (
    Checkpoint,
    Declaration,
    EffectRecord,
    Frame,
    PendingUpdate,
    Projection,
    Question,
    SubgraphRecord,
    Task,
    Trigger,
)
from eventpregel.core.renaming import rename, rewrite_pending
from eventpregel.core.values.deltas import apply
from eventpregel.core.values.trees import TAG, Tree

_new = tuple.__new__
"""Makes a named tuple from all its fields, in a third of the time that calling its class takes."""


def fold(projection: Projection, event: ev.Body) -> None:
    """Apply one event. The caller has already moved the projection's `offset` and `at` to it.

    Before a `Branched`, the caller swaps in the projection of the event that it names.
    """
    RULES[type(event)](projection, event)


def _graph_declared(projection: Projection, event: ev.GraphDeclared) -> None:
    declared = Declaration(event.outline, dict(event.initial), dict(event.saved))
    projection.graphs[event.graph] = declared
    if event.seed:
        projection.seed = projection.id_seed = event.seed
    if not projection.root.graph:
        _adopt(projection, projection.root, event.graph)


def _branched(projection: Projection, event: ev.Branched) -> None:
    projection.seed = event.seed or projection.seed
    if not (event.experiment and event.mode == "cut"):  # Unchanged, such a fork equals its parent.
        projection.id_seed = projection.seed
    projection.is_experiment = projection.is_experiment or event.experiment
    _disown(projection)
    _clear_breakpoints(projection)


def _disown(projection: Projection) -> None:
    """Mark a run that was cut or edited midway as idle, so that `recover` leaves it alone."""
    if projection.root.status == "running":
        projection.root.status = "idle"


def _clear_breakpoints(projection: Projection) -> None:
    """Let the next run pass the breakpoints. Only do so once a caller has seen the pause."""
    for frame in projection.frames.values():
        if frame.stopped:
            frame.stopped, frame.cleared = False, True


def _adopt(projection: Projection, frame: Frame, graph: str) -> None:
    """Run `frame` under `graph` from now on; keys that are new to it get their initial values."""
    if frame.graph != graph:
        frame.graph = graph
        declared = projection.graphs[graph]
        for mine, initial in (frame.values, declared.initial), (frame.saved, declared.saved):
            for key, value in initial.items():
                if key not in frame.versions:
                    mine[key] = value


def _run_started(projection: Projection, event: ev.RunStarted) -> None:
    frame = projection.frames.get(event.ns)
    if frame is None:
        frame = projection.frames[event.ns] = Frame(event.ns, persistent=event.persistent)
        frame.former = projection.root.former
    _adopt(projection, frame, event.graph)
    frame.status = "running"
    frame.metadata = dict(event.metadata)
    frame.last_step = frame.step + 2 + event.limit
    given = None
    if event.mode == "input":
        given = unpack(event.input, projection.recent, slot("input", event.graph), event.lane)
        if START in projection.graphs[event.graph].outline["nodes"]:
            author = Task("", "", writes=(), routes=[("input", START, given)])
        else:
            author = Task("", "", writes=list(given.items()))
        frame.intent = PendingUpdate("input", "clear", [author])
    elif event.writes or event.routes:
        author = _author(projection, frame, "", "", event.writes, event.routes)
        frame.intent = PendingUpdate("command" if frame.checkpoint else "input", "keep", [author])
    if event.caller:
        ns, task, call, scope = frame.caller = event.caller
        frame.metadata = projection.frames[ns].metadata
        caller = projection.frames[ns].tasks[task]
        children = caller.children
        called_by = event.strand, event.job
        child = children.get(call) or SubgraphRecord(
            event.ns, event.graph, scope, given, projection.edits, {}, *called_by, _tick(caller)
        )
        # The graph and scope too, since an import knows neither its name nor which tool called it.
        children[call] = child._replace(
            graph=event.graph,
            scope=scope,
            job=event.job,
            error=None,
            is_displaced=False,
            taken_over=child.taken_over or event.takes_over,
        )
        for other in event.displaces:
            children[other] = children[other]._replace(is_displaced=True)


def _author(
    projection: Projection,
    frame: Frame,
    task: str,
    node: str,
    writes: Sequence[ev.Write],
    routes: Sequence[ev.Route],
) -> Task:
    recent = projection.recent
    return Task(task, node, (), unpack_writes(writes, frame, recent), unpack_routes(routes, recent))


def _state_edited(projection: Projection, event: ev.StateEdited) -> None:
    frame = projection.frames[event.ns]
    _adopt(projection, frame, event.graph)
    _disown(projection)
    frame.metadata = dict(event.metadata)
    authors = [
        _author(projection, frame, u.get("task", ""), u["node"], u["writes"], u["routes"])
        for u in event.updates
    ]
    frame.intent = PendingUpdate("update", event.mode, authors)


def _graph_migrated(projection: Projection, event: ev.GraphMigrated) -> None:
    """It is no edit: questions stay current, and a call whose arguments drift is still doubted."""
    rename(projection, event)
    for entry in event.frames:
        # An entry without a frame is about a subgraph call that has finished.
        if (frame := projection.frames.get(entry.get("to", entry["ns"]))) is not None:
            _migrate_values(frame, entry)
            frame.graph = ""  # A key that was cleared starts anew, even under the same graph.
            _adopt(projection, frame, entry["graph"])
    projection.migrations = [*projection.migrations, event.name]


def _migrate_values(frame: Frame, entry: Mapping[str, Any]) -> None:
    for key, change in entry.get("values", ev.EMPTY).items():
        _change(frame.values, key, change, ())
        frame.saved.pop(key, None)
        version = frame.versions.pop(key, 0)
        if change != "clear":
            frame.versions[key] = version + 1
    if deltas := entry.get("pending"):
        rewrite_pending(frame, lambda at, tree: apply(tree, deltas[at]) if at in deltas else tree)


def _step_planned(projection: Projection, event: ev.StepPlanned) -> None:
    frame = projection.frames[event.ns]
    agenda, before, tasks = frame.agenda, frame.tasks, {}
    taken = 0
    for planned in event.tasks:
        task_id, triggers = planned["id"], []
        for trigger in planned["triggers"]:
            triggers.append(agenda[trigger[2]])
        taken += len(triggers)
        if task_id in before:  # An edit has made it due again.
            task = tasks[task_id] = before[task_id]
            task.triggers = [*task.triggers, *triggers]
        else:
            tasks[task_id] = Task(task_id, planned["node"], triggers)
    frame.tasks, frame.agenda = tasks, [] if taken == len(agenda) else _held_back(agenda, event)
    frame.plans += 1
    frame.replan = frame.stopped = False
    frame.cleared = True


def _held_back(agenda: Sequence[Trigger], event: ev.StepPlanned) -> list[Trigger]:
    taken = {trigger[2] for planned in event.tasks for trigger in planned["triggers"]}
    return [due for index, due in enumerate(agenda) if index not in taken]


def _task_wrote(projection: Projection, event: ev.TaskWrote) -> None:
    frame = projection.frames[event.ns]
    task = frame.tasks[event.task]
    task.writes = unpack_writes(event.writes, frame, projection.recent, task)
    task.routes = unpack_routes(event.routes, projection.recent)
    task.to_parent = event.to_parent
    if not task.handling:
        task.error = None


def _task_failed(projection: Projection, event: ev.TaskFailed) -> None:
    task = projection.frames[event.ns].tasks[event.task]
    task.error = event.error
    task.handling = event.then == "handler"
    for call in event.forget:
        if call in task.children:
            task.children[call] = task.children[call]._replace(error=None)
        else:
            task.effects[call] = task.effects[call]._replace(status="forgotten", value=None)
    for call in event.reclaimed:
        task.children[call] = task.children[call]._replace(taken_over=False)


def _tick(task: Task) -> int:
    task.clock += 1
    return task.clock


def _tell_callers(projection: Projection, frame: Frame, change: EffectRecord) -> None:
    """Record a subgraph's call in each task above it, since its own frame will be dropped."""
    while frame.caller:
        ns, task_id, call, _ = frame.caller
        frame = projection.frames[ns]
        task = frame.tasks[task_id]
        child = task.children[call] = task.children[call]._replace(acted=_tick(task))
        child.changes[change.idempotency_key] = change._replace(value=None)


def _effect_started(projection: Projection, event: ev.EffectStarted) -> None:
    frame = projection.frames[event.ns]
    task = frame.tasks[event.task]
    earlier = task.effects.get(event.call)
    record = task.effects[event.call] = EffectRecord(
        event.name,
        event.scope,
        unpack(event.args, projection.recent, slot("args", event.node, event.name), event.lane),
        event.digest,
        event.idempotency_key,
        event.key,
        event.fresh_on_retry,
        event.read_only,
        event.traits,
        dict(event.hints),
        event.strand,
        event.job,
        event.replaces or (earlier.replaces if earlier else None),
        event.varies or (earlier.varies if earlier else ()),
        projection.edits,
        earlier.starts + 1 if earlier else 1,
        earlier.first_seed if earlier else projection.seed,
        projection.seed,
        _tick(task),
    )
    for key, question in task.questions.items():  # A doubt about it may have been dispelled.
        if question.status == "open" and question.scope.startswith(f"{event.call}:"):
            task.questions[key] = question._replace(status="replaced")
    for other in event.abandons:
        task.effects[other] = task.effects[other]._replace(status="abandoned")
    if not event.read_only:
        _tell_callers(projection, frame, record)
    if event.at_most_once and earlier is None:
        projection.once.append(record)


def _effect_finished(projection: Projection, event: ev.EffectFinished) -> None:
    frame = projection.frames[event.ns]
    task, value = frame.tasks[event.task], event.error
    if event.outcome == "returned":
        name = slot("result", event.node, event.name)
        value = unpack(event.result, projection.recent, name, event.lane)
    failed = event.failed or event.outcome == "raised"
    record = task.effects[event.call] = task.effects[event.call]._replace(
        status=event.outcome, value=value, failed=failed, ended=_tick(task)
    )
    if event.origin == "reused" and event.outcome == "suspended":
        # This branch only copied the pause, which is no leave to make the rest of the call.
        task.effects[event.call] = record._replace(last_seed="")
    if frame.caller and not record.read_only:
        _tell_callers(projection, frame, record)
    for name in event.changed:
        counters = projection.counters
        projection.counters = {**counters, name: [*counters.get(name, ()), event.name]}
    if event.origin == "replaced":
        projection.edits += 1


def _interrupt_raised(projection: Projection, event: ev.InterruptRaised) -> None:
    frame = projection.frames[event.ns]
    if event.task is None or event.id is None or event.digest is None:
        frame.stopped = True
        return
    task = frame.tasks[event.task]
    for stale in event.replaces:
        task.questions[stale] = task.questions[stale]._replace(status="replaced")
    value = unpack(event.value, projection.recent, slot("question", event.node), event.lane)
    about = event.alone, projection.edits, event.response_schema
    task.questions[event.id] = Question(event.id, event.scope, value, event.digest, *about)
    if not task.handling:
        task.error = None


def _interrupt_answered(projection: Projection, event: ev.InterruptAnswered) -> None:
    questions = projection.frames[event.ns].tasks[event.task].questions
    answer = unpack(event.answer, projection.recent, slot("answer", event.node), event.lane)
    questions[event.id] = questions[event.id]._replace(
        status="answered",
        answer=answer,
        answer_seed=projection.seed,
        own_edit=-1 if event.bound else projection.edits,
    )


def _writes_rejected(projection: Projection, event: ev.WritesRejected) -> None:
    frame = projection.frames[event.ns]
    frame.intent = None
    for task_id in event.tasks:
        task = frame.tasks[task_id]
        task.writes, task.routes, task.error, task.handling = None, (), event.error, False


def _run_ended(projection: Projection, event: ev.RunEnded) -> None:
    frame = projection.frames[event.ns]
    frame.status = event.status
    if event.status == "paused" and not event.ns:
        _clear_breakpoints(projection)
    if event.status == "done" and not event.ns:
        projection.once, projection.left = [], ()
    if event.status in ("done", "failed") and frame.caller:
        ns, task_id, call, _ = frame.caller
        task = projection.frames[ns].tasks[task_id]
        child, now = task.children[call], _tick(task)
        if event.status == "failed":
            task.children[call] = child._replace(error=event.error, ended=now)
        else:
            values, escape = dict(frame.values), frame.escape()
            task.children[call] = child._replace(values=values, escape=escape, acted=now)
            _discard(projection, frame)


def _discard(projection: Projection, frame: Frame) -> None:
    """Forget a subgraph whose call is over, unless it keeps its state between calls."""
    for task in frame.tasks.values():
        _release(projection, task)
    frame.caller = ()
    if not frame.persistent:
        del projection.frames[frame.ns]


def _release(projection: Projection, task: Task) -> None:
    for child in list(projection.children(task)):
        _discard(projection, child)


def _versions_bumped(projection: Projection, event: ev.VersionsBumped) -> None:
    frame, source = projection.frames[event.ns], event.source
    intent, frame.intent = frame.intent, None
    closes_tasks = source == "loop" or source == "partial"
    authors = frame.finished() if closes_tasks else intent.authors if intent else ()
    _change_channels(frame, event, authors)
    if event.cancelled or event.unscheduled:
        _drop_displaced(projection, frame, event)

    agenda, nodes = frame.agenda, []
    for author in authors:
        for route in author.routes:
            sent = len(route) > 2
            arg = route[2] if sent else None
            due = route[1], route[0], author.node, author.id, sent, arg, projection.edits
            agenda.append(_new(Trigger, due))
        if closes_tasks:
            nodes.append("" if author.handling else author.node)
            del frame.tasks[author.id]
            if author.children:
                _release(projection, author)
    if event.woke:
        agenda += [Trigger(node, "channel", channel) for node, channel in event.woke]

    if closes_tasks:
        _note_authors(frame, nodes)
    elif intent is not None:
        _after_intent(projection, frame, intent)
    frame.stopped, frame.cleared = False, source != "loop" and source != "input"
    if source == "partial":
        projection.edits += 1  # The tasks that remain now see another state.
    elif source != "command":
        last, frame.step = frame.checkpoint, event.step
        parent = last and last[:2]
        thread, offset, at = projection.thread, projection.offset, projection.at
        fields = thread, offset, at, event.step, source, frame.metadata, parent
        frame.checkpoint = _new(Checkpoint, fields)


def _drop_displaced(projection: Projection, frame: Frame, event: ev.VersionsBumped) -> None:
    for task_id in event.cancelled:
        _release(projection, frame.tasks.pop(task_id))
    for index in reversed(event.unscheduled):
        del frame.agenda[index]


def _note_authors(frame: Frame, nodes: list[str]) -> None:
    """Record who wrote the agenda. A step that an edit splits has authors at several barriers."""
    frame.ran = [*frame.ran, *nodes] if frame.halfway else nodes
    frame.halfway = len(frame.tasks) > 0


def _after_intent(projection: Projection, frame: Frame, intent: PendingUpdate) -> None:
    source, mode, authors = intent
    if source == "update" or (source == "command" and authors[0].writes):
        projection.edits += 1
        frame.edited = {**frame.edited, **dict.fromkeys(writes_by_key(authors), projection.edits)}
    nodes = [author.node for author in authors if author.node]
    if mode == "clear":
        frame.ran, frame.halfway = (), False
        if source == "input" and projection.once and not frame.ns:
            projection.once, projection.left = [], [*projection.left, *projection.once]
    elif mode == "stand_in" or frame.halfway:
        _note_authors(frame, nodes)
    elif mode == "reroute":
        frame.ran = nodes
    rerouted = mode == "reroute" or (source == "command" and bool(authors[0].routes))
    frame.replan = (rerouted or frame.replan) and bool(frame.tasks) and not frame.halfway


def writes_by_key(authors: Sequence[Task]) -> dict[str, list[Tree]]:
    grouped: dict[str, list[Tree]] = {}
    for author in authors:
        for key, value in author.writes or ():
            if key in grouped:
                grouped[key].append(value)
            else:
                grouped[key] = [value]
    return grouped


def _change_channels(frame: Frame, event: ev.VersionsBumped, authors: Sequence[Task]) -> None:
    last = {}
    for author in authors:
        for key, tree in author.writes or ():
            last[key] = tree
    written = None
    for key, (version, change) in event.channels.items():
        frame.versions[key] = version
        if change == "take":
            frame.values[key] = last[key]
        else:
            written = written or writes_by_key(authors)
            _change(frame.values, key, change, written.get(key, ()))
    if event.saved:
        written = written or writes_by_key(authors)
        for key, change in event.saved.items():
            _change(frame.saved, key, change, written.get(key, ()))


def _change(values: dict[str, Tree], key: str, change: Any, writes: Sequence[Tree]) -> None:
    if change == "extend" and _is_unshared(values, key):
        for write in writes:
            values[key] += write
    elif change == "extend":
        values[key] = extended(values[key], writes)
    elif change == "clear":
        values.pop(key, None)
    else:
        values[key] = apply(values.get(key), [_with_write(op, writes) for op in change])


def _is_unshared(values: dict[str, Tree], key: str) -> bool:
    """Whether only `values` holds this list, so that nobody could see it grow in place.

    Copying it at each step would make reading a long thread quadratic. What the count is for a list
    with one holder depends on Python's version, so it is compared with that of such a list.
    """
    unshared: dict[str, Tree] = {key: []}
    return type(values[key]) is list and getrefcount(values[key]) == getrefcount(unshared[key])


def extended(old: list[Tree], writes: Sequence[Tree]) -> list[Tree]:
    new = old.copy()
    for write in writes:
        new += write
    return new


def _with_write(op: list[Any], writes: Sequence[Tree]) -> list[Any]:
    """The operation, with a reference to one of the step's writes replaced by that write."""
    value = op[-1]
    if type(value) is not dict or value.get(TAG) != "write":
        return op
    write = writes[value["index"]]
    for step in value.get("path", ()):
        write = write[step]
    return [*op[:-1], write]


def _run_accepted(projection: Projection, event: ev.RunAccepted) -> None:
    unpack(event.input, projection.recent, slot("accepted"), event.lane)


RULES: Final[Mapping[type[ev.Body], Callable[[Projection, Any], None]]] = {
    ev.GraphDeclared: _graph_declared,
    ev.RunStarted: _run_started,
    ev.StepPlanned: _step_planned,
    ev.TaskWrote: _task_wrote,
    ev.TaskFailed: _task_failed,
    ev.EffectStarted: _effect_started,
    ev.EffectFinished: _effect_finished,
    ev.InterruptRaised: _interrupt_raised,
    ev.InterruptAnswered: _interrupt_answered,
    ev.VersionsBumped: _versions_bumped,
    ev.WritesRejected: _writes_rejected,
    ev.StateEdited: _state_edited,
    ev.GraphMigrated: _graph_migrated,
    ev.Branched: _branched,
    ev.RunEnded: _run_ended,
    ev.RunAccepted: _run_accepted,
    **dict.fromkeys(  # These are about another thread.
        (ev.ThreadDeleted, ev.ThreadDescribed, ev.CancelRequested, ev.RunSettled),
        lambda projection, event: None,
    ),
}

"""What each event does to a thread. Live runs and later readers both come through `fold`.

A frame moves in a cycle. A barrier (`versions_bumped`) applies the writes of the finished tasks
and puts their routes on the *agenda*. `step_planned` turns the agenda into tasks. Each task then
gathers effects, questions, failures and subgraph calls until `task_wrote` finishes it.

An input, command or edit is first an *intent*, which the next barrier applies in place of the
tasks. So a thread cut after any event knows what it has still to do.

Nothing here runs user code or needs the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.deltas import apply
from eventpregel.core.packing import slot, unpack, unpack_routes, unpack_writes
from eventpregel.core.projection import (
    Checkpoint,
    Child,
    Declaration,
    Due,
    EffectRecord,
    Frame,
    Intent,
    Projection,
    Question,
    Task,
)
from eventpregel.core.trees import TAG, Tree

_new = tuple.__new__
"""Makes a named tuple from all its fields, in a third of the time that calling its class takes."""


def fold(thread: Projection, event: ev.Body) -> None:
    """Apply one event. The caller has already moved `thread.offset` and `thread.at` to it.

    Before a `Branched`, the caller swaps in the projection of the event that it names.
    """
    RULES[type(event)](thread, event)


def _graph_declared(thread: Projection, event: ev.GraphDeclared) -> None:
    thread.graphs[event.graph] = Declaration(event.outline, dict(event.initial), dict(event.saved))
    thread.seed = event.seed or thread.seed
    if not thread.root.graph:
        _adopt(thread, thread.root, event.graph)


def _branched(thread: Projection, event: ev.Branched) -> None:
    thread.seed = event.seed or thread.seed
    thread.is_experiment = thread.is_experiment or event.experiment
    _disown(thread)
    _clear_breakpoints(thread)


def _disown(thread: Projection) -> None:
    """A run that was cut or edited midway is no crash: whoever did that decides what follows."""
    if thread.root.status == "running":
        thread.root.status = "idle"


def _clear_breakpoints(thread: Projection) -> None:
    """Someone has seen the pause. Until then, a crash must not let recovery run past it."""
    for frame in thread.frames.values():
        if frame.stopped:
            frame.stopped, frame.cleared = False, True


def _adopt(thread: Projection, frame: Frame, graph: str) -> None:
    """Run `frame` under `graph` from now on; keys that are new to it get their initial values."""
    if frame.graph != graph:
        frame.graph = graph
        declared = thread.graphs[graph]
        for mine, initial in (frame.values, declared.initial), (frame.saved, declared.saved):
            for key, value in initial.items():
                if key not in frame.versions:
                    mine[key] = value


def _run_started(thread: Projection, event: ev.RunStarted) -> None:
    frame = thread.frames.get(event.ns)
    if frame is None:
        frame = thread.frames[event.ns] = Frame(event.ns, persistent=event.persistent)
    _adopt(thread, frame, event.graph)
    frame.status = "running"
    frame.metadata = dict(event.metadata)
    frame.last_step = frame.step + 2 + event.limit
    given = None
    if event.mode == "input":
        given = unpack(event.input, thread.recent, slot("input", event.graph), event.lane)
        if START in thread.graphs[event.graph].outline["nodes"]:
            author = Task("", "", writes=(), routes=[("input", START, given)])
        else:
            author = Task("", "", writes=list(given.items()))
        frame.intent = Intent("input", "clear", [author])
    elif event.writes or event.routes:
        author = _author(thread, frame, "", "", event.writes, event.routes)
        frame.intent = Intent("command" if frame.checkpoint else "input", "keep", [author])
    if event.caller:
        ns, task, call, scope = frame.caller = event.caller
        frame.metadata = thread.frames[ns].metadata
        children = thread.frames[ns].tasks[task].children
        child = children.get(call) or Child(event.ns, event.graph, scope, given, thread.edits, {})
        # The graph and scope too, since an import knows neither its name nor which tool called it.
        children[call] = child._replace(
            graph=event.graph,
            scope=scope,
            error=None,
            is_displaced=False,
            taken_over=child.taken_over or event.takes_over,
        )
        for other in event.displaces:
            children[other] = children[other]._replace(is_displaced=True)


def _author(
    thread: Projection,
    frame: Frame,
    task: str,
    node: str,
    writes: Sequence[ev.Write],
    routes: Sequence[ev.Route],
) -> Task:
    recent = thread.recent
    return Task(task, node, (), unpack_writes(writes, frame, recent), unpack_routes(routes, recent))


def _state_edited(thread: Projection, event: ev.StateEdited) -> None:
    frame = thread.frames[event.ns]
    _adopt(thread, frame, event.graph)
    _disown(thread)
    frame.metadata = dict(event.metadata)
    authors = [
        _author(thread, frame, u.get("task", ""), u["node"], u["writes"], u["routes"])
        for u in event.updates
    ]
    frame.intent = Intent("update", event.mode, authors)


def _step_planned(thread: Projection, event: ev.StepPlanned) -> None:
    frame = thread.frames[event.ns]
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


def _held_back(agenda: Sequence[Due], event: ev.StepPlanned) -> list[Due]:
    taken = {trigger[2] for planned in event.tasks for trigger in planned["triggers"]}
    return [due for index, due in enumerate(agenda) if index not in taken]


def _task_wrote(thread: Projection, event: ev.TaskWrote) -> None:
    frame = thread.frames[event.ns]
    task = frame.tasks[event.task]
    task.writes = unpack_writes(event.writes, frame, thread.recent, task)
    task.routes = unpack_routes(event.routes, thread.recent)
    task.to_parent = event.to_parent
    if not task.handling:
        task.error = None


def _task_failed(thread: Projection, event: ev.TaskFailed) -> None:
    task = thread.frames[event.ns].tasks[event.task]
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


def _tell_callers(thread: Projection, frame: Frame, change: EffectRecord) -> None:
    """The subgraph has acted. Its callers keep note of that, since its frame will be dropped."""
    while frame.caller:
        ns, task_id, call, _ = frame.caller
        frame = thread.frames[ns]
        task = frame.tasks[task_id]
        child = task.children[call] = task.children[call]._replace(acted=_tick(task))
        child.changes[change.idempotency_key] = change._replace(value=None)


def _effect_started(thread: Projection, event: ev.EffectStarted) -> None:
    frame = thread.frames[event.ns]
    task = frame.tasks[event.task]
    earlier = task.effects.get(event.call)
    record = task.effects[event.call] = EffectRecord(
        event.name,
        event.scope,
        unpack(event.args, thread.recent, slot("args", event.node, event.name), event.lane),
        event.digest,
        event.idempotency_key,
        event.key,
        event.fresh_on_retry,
        event.read_only,
        event.traits,
        dict(event.hints),
        event.strand,
        event.replaces or (earlier.replaces if earlier else None),
        thread.edits,
        earlier.starts + 1 if earlier else 1,
        earlier.first_seed if earlier else thread.seed,
        thread.seed,
        _tick(task),
    )
    if not event.read_only:
        _tell_callers(thread, frame, record)
    if event.at_most_once and earlier is None:
        thread.once.append(record)


def _effect_finished(thread: Projection, event: ev.EffectFinished) -> None:
    frame = thread.frames[event.ns]
    task, value = frame.tasks[event.task], event.error
    if event.outcome == "returned":
        value = unpack(
            event.result, thread.recent, slot("result", event.node, event.name), event.lane
        )
    failed = event.failed or event.outcome == "raised"
    record = task.effects[event.call] = task.effects[event.call]._replace(
        status=event.outcome, value=value, failed=failed, ended=_tick(task)
    )
    if frame.caller and not record.read_only:
        _tell_callers(thread, frame, record)
    if event.changed:
        thread.counters = sorted({*thread.counters, *event.changed})
    if event.origin == "replaced":
        thread.edits += 1


def _interrupt_raised(thread: Projection, event: ev.InterruptRaised) -> None:
    frame = thread.frames[event.ns]
    if event.task is None or event.id is None or event.digest is None:
        frame.stopped = True
        return
    task = frame.tasks[event.task]
    for stale in event.replaces:
        task.questions[stale] = task.questions[stale]._replace(status="replaced")
    value = unpack(event.value, thread.recent, slot("question", event.node), event.lane)
    about = event.alone, thread.edits, event.response_schema
    task.questions[event.id] = Question(event.id, event.scope, value, event.digest, *about)
    if not task.handling:
        task.error = None


def _interrupt_answered(thread: Projection, event: ev.InterruptAnswered) -> None:
    questions = thread.frames[event.ns].tasks[event.task].questions
    answer = unpack(event.answer, thread.recent, slot("answer", event.node), event.lane)
    questions[event.id] = questions[event.id]._replace(
        status="answered",
        answer=answer,
        answer_seed=thread.seed,
        own_edit=-1 if event.bound else thread.edits,
    )


def _writes_rejected(thread: Projection, event: ev.WritesRejected) -> None:
    frame = thread.frames[event.ns]
    frame.intent = None
    for task_id in event.tasks:
        task = frame.tasks[task_id]
        task.writes, task.routes, task.error, task.handling = None, (), event.error, False


def _run_ended(thread: Projection, event: ev.RunEnded) -> None:
    frame = thread.frames[event.ns]
    frame.status = event.status
    if event.status == "paused" and not event.ns:
        _clear_breakpoints(thread)
    if event.status == "done" and not event.ns:
        thread.once, thread.left = [], ()
    if event.status in ("done", "failed") and frame.caller:
        ns, task_id, call, _ = frame.caller
        task = thread.frames[ns].tasks[task_id]
        child, now = task.children[call], _tick(task)
        if event.status == "failed":
            task.children[call] = child._replace(error=event.error, ended=now)
        else:
            values, escape = dict(frame.values), frame.escape()
            task.children[call] = child._replace(values=values, escape=escape, acted=now)
            _discard(thread, frame)


def _discard(thread: Projection, frame: Frame) -> None:
    """Forget a subgraph whose call is over, unless it keeps its state between calls."""
    for task in frame.tasks.values():
        _release(thread, task)
    frame.caller = ()
    if not frame.persistent:
        del thread.frames[frame.ns]


def _release(thread: Projection, task: Task) -> None:
    for child in list(thread.children(task)):
        _discard(thread, child)


def _versions_bumped(thread: Projection, event: ev.VersionsBumped) -> None:
    frame, source = thread.frames[event.ns], event.source
    intent, frame.intent = frame.intent, None
    closes_tasks = source == "loop" or source == "partial"
    authors = frame.finished() if closes_tasks else intent.authors if intent else ()
    _change_channels(frame, event, authors)
    if event.cancelled or event.unscheduled:
        _drop_displaced(thread, frame, event)

    agenda, nodes = frame.agenda, []
    for author in authors:
        for route in author.routes:
            sent = len(route) > 2
            arg = route[2] if sent else None
            due = route[1], route[0], author.node, author.id, sent, arg, thread.edits
            agenda.append(_new(Due, due))
        if closes_tasks:
            nodes.append("" if author.handling else author.node)
            del frame.tasks[author.id]
            if author.children:
                _release(thread, author)
    if event.woke:
        agenda += [Due(node, "channel", channel) for node, channel in event.woke]

    if closes_tasks:
        _note_authors(frame, nodes)
    elif intent is not None:
        _after_intent(thread, frame, intent)
    frame.stopped, frame.cleared = False, source != "loop" and source != "input"
    if source == "partial":
        thread.edits += 1  # The tasks that remain now see another state.
    elif source != "command":
        last, frame.step = frame.checkpoint, event.step
        parent = last and last[:2]
        where = thread.thread, thread.offset, thread.at, event.step, source, frame.metadata, parent
        frame.checkpoint = _new(Checkpoint, where)


def _drop_displaced(thread: Projection, frame: Frame, event: ev.VersionsBumped) -> None:
    for task_id in event.cancelled:
        _release(thread, frame.tasks.pop(task_id))
    for index in reversed(event.unscheduled):
        del frame.agenda[index]


def _note_authors(frame: Frame, nodes: list[str]) -> None:
    """Record who wrote the agenda. A step that an edit splits has authors at several barriers."""
    frame.ran = [*frame.ran, *nodes] if frame.halfway else nodes
    frame.halfway = len(frame.tasks) > 0


def _after_intent(thread: Projection, frame: Frame, intent: Intent) -> None:
    source, mode, authors = intent
    if source == "update" or (source == "command" and authors[0].writes):
        thread.edits += 1
        frame.edited = {**frame.edited, **dict.fromkeys(writes_by_key(authors), thread.edits)}
    nodes = [author.node for author in authors if author.node]
    if mode == "clear":
        frame.ran, frame.halfway = (), False
        if source == "input" and thread.once and not frame.ns:
            thread.once, thread.left = [], [*thread.left, *thread.once]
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
    if change == "extend":
        values[key] = extended(values[key], writes)
    elif change == "clear":
        values.pop(key, None)
    else:
        values[key] = apply(values.get(key), [_with_write(op, writes) for op in change])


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
    ev.Branched: _branched,
    ev.RunEnded: _run_ended,
    ev.ThreadDeleted: lambda thread, event: None,  # It speaks of another thread.
}

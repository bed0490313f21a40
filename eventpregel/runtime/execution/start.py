"""How a run begins: take the thread, go back if asked, and log the input, command or answers."""

import warnings
from functools import partial
from typing import Any

import attrs

from eventpregel.core.barrier import Rejected, step_after
from eventpregel.core.commands import MISSING, START, Command
from eventpregel.core.errors import (
    EmptyInputError,
    GraphWarning,
    InvalidUpdateError,
    ThreadBusyError,
)
from eventpregel.core.events import Branched, InterruptAnswered, RunStarted, VersionsBumped
from eventpregel.core.packing import Packer, slot
from eventpregel.core.projection import Waiting
from eventpregel.core.values.secrets import credentials_in
from eventpregel.core.values.trees import Tree
from eventpregel.log.metadata import encode_metadata
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.calls.interrupts import match_answers
from eventpregel.runtime.execution.changes import check_graph
from eventpregel.runtime.execution.time_travel import go_back, older_checkpoint
from eventpregel.runtime.program import LoggedWrites
from eventpregel.runtime.recording.forks import Fork, WhatIf
from eventpregel.runtime.state.run import Phase, Run
from eventpregel.runtime.state.writes import Output, encode
from eventpregel.runtime.views import chunks


def caller_metadata(run: Run) -> dict[str, Tree]:
    if not run.writer.durable or run.caller is not None:
        return {}
    for settings in run.config.get("metadata"), run.configurable, run.context:
        for secret in credentials_in(settings) if settings is not None else ():
            run.writer.secrets.learn(secret)
    return encode_metadata(run.config.get("metadata"), run.codec)


def open_root(run: Run, given: Any) -> None:
    """Nothing here is flushed, so an opening that raises leaves the log as it was."""
    writer = run.writer
    resume = given.resume if isinstance(given, Command) else MISSING
    if resume is not MISSING and not writer.durable:
        raise RuntimeError(
            "Command(resume=...) needs a log to resume from: compile(checkpointer=EventLog(...))."
        )
    if run.options.only_at not in (None, writer.projection.hash):
        raise ThreadBusyError(f"Another process has moved thread {writer.projection.thread!r} on.")
    head, place = writer.projection.offset, older_checkpoint(run)
    if place is not None:
        go_back(run, place, resume, caller_metadata(run))
    meet_ancestors(run, head)
    run.enter(writer.projection.root)
    apply_pending_update(run, inherited=True)
    if given is None or isinstance(given, Command):
        _go_on(run, given, redo=place is not None and given is None, head=head)
    else:
        start(run, *prepare_input(run, given))


def meet_ancestors(run: Run, head: int) -> None:
    """`head` is the thread's last committed offset."""
    if run.options.on_open is not None:
        run.options.on_open(run)
        return
    writer, what_if = run.writer, run.options.what_if
    if not isinstance(what_if, WhatIf | None):
        raise TypeError(f"what_if takes a WhatIf(...), not {what_if!r}.")
    if isinstance(writer, LogWriter):
        fork = Fork(writer.repository, partial(writer.lineage, head), what_if)
        run.session = attrs.evolve(run.session, fork=fork)
        if not (what_if or writer.projection.is_experiment):
            return
        name, is_experiment = writer.projection.thread, writer.projection.is_experiment
        if is_experiment or (head >= 0 and writer.repository.locate(name, 0).kind == Branched.kind):
            fork.prepare(run.codec, is_experiment=is_experiment)
            return
    if what_if is not None:
        raise ValueError(
            "what_if is for a fork, and this is a real thread, on which the run would count."
            " Make one with log.fork(thread, into=name), and run that."
        )


def _go_on(run: Run, command: Command[Any] | None, *, redo: bool, head: int) -> None:
    frame, writer = run.frame, run.writer
    answers = []
    if command is not None and command.resume is not MISSING:
        answers = match_answers(writer.projection, command.resume)
    if command is not None:
        _check_command(command)
    if frame.checkpoint is None:
        if command is None:
            raise nothing_to_continue(run)
        start(run, *prepare_input(run, command))
        return
    check_graph(run, frame)
    output = None if command is None else _command_output(run, command)
    if output is not None and answers:
        _check_edit_arrives(run, output, [waiting for waiting, _ in answers])
    is_due = command or writer.projection.offset != head or frame.agenda or frame.tasks
    if frame.status == "done" and not is_due:
        run.phase = Phase.DONE_ALREADY
    else:
        _log_start(run, output)
    if redo:
        redone = writer.projection.frames[run.options.ns]
        writer.append(VersionsBumped(redone.ns, step_after(redone, "fork"), source="fork"))
    edits = writer.projection.edits
    apply_pending_update(run)
    for (asker, task, question), answer in answers:
        tree, lane = writer.pack(
            encode(run.codec, answer, "resume", None), slot("answer", task.node)
        )
        place = asker.ns, asker.step + 1, task.id, task.node
        # Whoever edits as they answer knows what that makes of the question, if it was current.
        bound = not (question.edits == edits < writer.projection.edits)
        writer.append(InterruptAnswered(*place, question.id, tree, frame.metadata, lane, bound))
    chunks.resumed(run)


def nothing_to_continue(run: Run) -> EmptyInputError:
    why = "its thread has no run to continue" if run.writer.durable else "it has no checkpointer"
    return EmptyInputError(f"The graph got None as its input, and {why}. Pass an input.")


def _check_command(command: Command[Any]) -> None:
    if command.graph is not None:
        raise ValueError("A Command given as input is for this graph. Leave `graph` out.")
    if command.update is None and not command.goto and command.resume is MISSING:
        raise EmptyInputError("The Command is empty. Give it resume, update or goto, or pass None.")


def _check_edit_arrives(run: Run, edit: Output, answered: list[Waiting]) -> None:
    """A node that is a graph goes on with the state that it has, and then writes that back."""
    projection = run.writer.projection
    for task in run.frame.unfinished():
        inner = list(projection.children(task)) if run.program.nodes[task.node].is_subgraph else []
        if inner and any(waiting.frame.ns.startswith(inner[0].ns) for waiting in answered):
            channels = projection.graphs[inner[0].graph].outline["channels"]
            for key in (key for key, _ in edit.writes if channels.get(key) == "LastValue"):
                raise InvalidUpdateError(
                    f"The question comes from the subgraph {task.node!r}, which has its own copy of"
                    f" {key!r} and would not see this update. Edit that copy instead, with"
                    " update_state(get_state(config).tasks[0].state, ...), and go on with None."
                )


def _command_output(run: Run, command: Command[Any]) -> Output:
    projection = run.writer.projection
    output = Output(run.program, run.codec, "", projection.id_seed, f"command/{projection.edits}")
    output.command(command)
    return output


def prepare_input(run: Run, given: Any) -> tuple[Tree, Output]:
    """The input as it is logged, and the part of it that is not."""
    program = run.program
    output = Output(program, run.codec, "", "", None)
    goto = None
    if isinstance(given, Command):
        given, goto = given.update, given.goto
        output.go("command", goto)  # only to check it now: the START task does the routing
    if given is not None:
        quietly = run.caller is not None
        items = given if type(given) is LoggedWrites else program.accept(given)
        output.write(items, keys=program.input_keys, quietly=quietly)
    tree: Tree = {write[0]: write[1] for write in output.writes}
    if goto and START in program.nodes:
        update = {key: run.codec.decode(value) for key, value in tree.items()}
        tree = encode(run.codec, Command(update=update, goto=goto), "input", None)
    return tree, output


def start(run: Run, given: Tree, output: Output, **nested: Any) -> None:
    """Log a new input, which replaces whatever work was pending."""
    writer, graph = run.writer, run.declare()
    _warn_of_open_calls(run)
    packed, lane = writer.pack(given, slot("input", graph))
    _append_start(run, graph, "input", input=packed, lane=lane, **nested)
    run.earlier_versions = dict(run.frame.versions)
    run.untracked.values.update(output.untracked)
    apply_pending_update(run, [key for key, _ in output.untracked])


def _warn_of_open_calls(run: Run) -> None:
    projection = run.writer.projection
    for frame in projection.frames.values() if run.caller is None else ():
        for task in frame.tasks.values():
            for record in task.effects.values() if task.writes is None else ():
                if record.status == "started":
                    run.program.warn_or_raise(
                        f"A new input drops the unfinished task {task.node!r}, whose call of"
                        f" {record.name}() may have taken effect. To finish it instead, pass None.",
                    )


def _log_start(run: Run, output: Output | None) -> None:
    graph = run.declare()
    if output is None:
        _append_start(run, graph, "continue")
        return
    packer = Packer(run.writer.projection.recent)
    writes, routes = packer.writes(output.writes, run.frame), packer.routes(output.routes)
    _append_start(run, graph, "command", writes=writes, routes=routes)
    run.untracked.values.update(output.untracked)


def resume_nested(run: Run, **nested: Any) -> None:
    run.enter(run.writer.projection.frames[run.ns])
    check_graph(run, run.frame)
    _append_start(run, run.declare(), "continue", **nested)
    if run.frame.intent is None:
        chunks.resumed(run)
    apply_pending_update(run)


def _append_start(run: Run, graph: str, mode: Any, **fields: Any) -> None:
    options = run.options
    run.writer.append(
        RunStarted(
            run.ns,
            graph,
            mode,
            options.limit,
            before=list(options.before),
            after=list(options.after),
            metadata=caller_metadata(run),
            what_if=run.options.what_if is not None,
            **fields,
        )
    )
    run.enter(run.writer.projection.frames[run.ns])


def apply_pending_update(
    run: Run, untracked: list[str] | None = None, *, inherited: bool = False
) -> None:
    """Log the barrier of the frame's intent, if it has one.

    An `inherited` one was left by a cut, and must not block the thread if today's code refuses it.
    """
    frame = run.frame
    if frame.intent is None:
        return
    try:
        event = run.barrier.apply_intent(frame, frame.intent, untracked or ())
    except Rejected as rejected:
        error = run.reject(rejected)
        if not inherited:
            raise error from error.__cause__
        message = f"The thread's last input or edit could not be applied: {error!r}"
        warnings.warn(message, GraphWarning, stacklevel=2)
        return
    run.writer.append(event)
    if run.streams.listeners and not inherited and event.source != "command":
        chunks.barrier(run, ())

"""Seeing a run through its supersteps to its `run_ended` and its result, however it ends."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from eventpregel.core.barrier import Rejected
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import LogBusyError, LogError
from eventpregel.core.events import EMPTY, Ending, RunEnded
from eventpregel.core.values.trees import Tree
from eventpregel.log.database import UnreachableError
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.calls.interrupts import listed
from eventpregel.runtime.control_flow import ParentCommand, Paused
from eventpregel.runtime.drivers.flows import Cancelled, Commit, Flow, drive, is_cancellation
from eventpregel.runtime.execution.supersteps import supersteps
from eventpregel.runtime.state.inputs import Reader
from eventpregel.runtime.state.run import Phase, Run
from eventpregel.runtime.views import chunks


class Result(NamedTuple):
    state: dict[str, Any] | None
    """None if the run began a turn, and wrote no output key."""
    interrupts: Sequence[Interrupt] = ()
    paused: bool = False


def run_to_end(run: Run) -> Flow[Result]:
    """Run an opened graph until it is done or pauses."""
    is_done, run.phase = run.phase is Phase.DONE_ALREADY, Phase.RUNNING
    status: Ending = "done" if is_done else (yield from _logged_supersteps(run))
    frame, changed, interrupts = run.frame, EMPTY, tuple[Interrupt, ...]()
    if status == "paused":
        with suppress(Rejected):
            changed = run.barrier.preview(frame, frame.finished())
        chunks.paused(run, changed)
        with run.writer.lock:
            interrupts = listed(run.writer.projection, frame, run.codec)
        if run.caller is not None:
            raise Paused(interrupts)
    result = result_of(run, run.reader, changed, frame.escape())
    # A bare output has no place beside the questions.
    has_output = (interrupts and not run.options.output.bare) or _has_output(run, changed)
    return Result(result.state if has_output else None, interrupts, status == "paused")


def _has_output(run: Run, changed: Mapping[str, Tree]) -> bool:
    """An earlier turn's output must not pass for the answer to a new input."""
    earlier, versions = run.earlier_versions, run.frame.versions
    if earlier is None or run.caller is not None:
        return True
    return any(
        versions.get(key) != earlier.get(key) or key in changed or key in run.untracked
        for key in run.options.output.keys
    )


def result_of(
    run: Run, reader: Reader, changed: Mapping[str, Tree], escape: Sequence[Any] | None
) -> Result:
    if escape is not None:
        raise ParentCommand(run.untracked.command(escape, run.codec))
    own = run.streams.own
    if own is not None and not (own.wants_result or (run.observer and run.observer.reads_output)):
        return Result(None)  # Nobody will look at it.
    return Result(reader.read(run.options.output, changed, passing=run.passes_output))


def _logged_supersteps(run: Run) -> Flow[Ending]:
    try:
        status = yield from supersteps(run)
    except GeneratorExit:
        # Collected with its stream. It cannot yield any more, so it ends by blocking.
        if not run.scheduler.is_async or not run.scheduler.running:
            with suppress(LogError):
                drive(_end_by(run, Cancelled()))
        raise
    except BaseException as error:
        yield from _end_by(run, error)
        raise
    run.writer.append(RunEnded(run.ns, status))
    yield from _commit_end(run)
    return status


def _end_by(run: Run, error: BaseException) -> Flow[None]:
    failed, given_up = isinstance(error, Exception), _hurry_for(run, error)
    run.stop(Phase.FAILING if failed and not run.scheduler.running else Phase.CANCELLED)
    try:
        yield from _wait_for_tasks(run)
    finally:
        ended = _log_ending(run, error, failed)
    if ended:
        with suppress(*given_up):
            yield from _commit_end(run)


def _hurry_for(run: Run, error: BaseException) -> tuple[type[LogError], ...]:
    """Hurry the log if `error` is Ctrl-C. Returns the errors with which it may then give up.

    Ctrl-C reaches an async run as a cancellation. A subgraph's may be a mere node timeout.
    """
    if isinstance(error, KeyboardInterrupt) or (run.caller is None and is_cancellation(error)):
        run.writer.hurry()
        return LogBusyError, UnreachableError
    return ()


def _wait_for_tasks(run: Run) -> Flow[None]:
    """A blocking node cannot be stopped, so its result is kept. A second Ctrl-C gives up."""
    scheduler = run.scheduler
    while scheduler.cancel():
        try:
            yield scheduler.pause(0.05)  # Ctrl-C may have cut short the call that would wake it.
        except BaseException as again:
            if not is_cancellation(again):
                raise
            scheduler.cancel(again=True)
    scheduler.drain()


def _log_ending(run: Run, error: BaseException, failed: bool) -> bool:
    writer = run.writer
    try:
        if isinstance(error, KeyboardInterrupt) and isinstance(writer, LogWriter):
            if run.caller is not None:
                return False  # The root run first finds out what reached the log.
            writer.resync()
        stored = run.encode_error(error) if failed else None
        writer.append(RunEnded(run.ns, "failed" if failed else "cancelled", stored))
    except LogError:
        return False  # The log itself has failed, and `error` is the one to report.
    return True


def _commit_end(run: Run) -> Flow[None]:
    if run.caller is not None and run.session.durability != "sync":
        return
    try:
        yield Commit(run.writer)
    except BaseException as error:
        if is_cancellation(error):  # The lock must outlast the write.
            with suppress(*_hurry_for(run, error)):
                yield run.scheduler.blocking(Commit(run.writer).block, brief=True)
        raise

"""Seeing a run through to its `run_ended`, however it ends."""

import sys
from contextlib import suppress

from eventpregel.core.errors import LogError
from eventpregel.core.events import (
    Ending,
    RunEnded,
)
from eventpregel.log.writer import LogWriter
from eventpregel.runtime.drivers.flows import Cancelled, Commit, Flow, drive
from eventpregel.runtime.execution.supersteps import supersteps
from eventpregel.runtime.state.run import Run


def execute(run: Run) -> Flow[Ending]:
    """Run supersteps until the graph is done or pauses, and log how the run ended."""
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
    failed = isinstance(error, Exception)
    run.is_failing = True
    run.was_cancelled = not failed or bool(run.scheduler.running)
    try:
        yield from _wait_for_tasks(run)
    finally:
        ended = _log_ending(run, error, failed)
    if ended:
        yield from _commit_end(run)


def _wait_for_tasks(run: Run) -> Flow[None]:
    """A blocking node cannot be stopped, so its result is kept. A second Ctrl-C gives up."""
    scheduler = run.scheduler
    while scheduler.cancel():
        try:
            yield scheduler.pause(0.05)  # Ctrl-C may have cut short the call that would wake it.
        except BaseException as again:
            if not _is_cancellation(again):
                raise
            scheduler.cancel(again=True)
    scheduler.drain()


def _log_ending(run: Run, error: BaseException, failed: bool) -> bool:
    writer = run.writer
    try:
        if isinstance(error, KeyboardInterrupt) and isinstance(writer, LogWriter):
            if run.parent is not None:
                return False  # The root run first finds out what reached the log.
            writer.resync()
        stored = run.encode_error(error) if failed else None
        writer.append(RunEnded(run.ns, "failed" if failed else "cancelled", stored))
    except LogError:
        return False  # The log itself has failed, and `error` is the one to report.
    return True


def _commit_end(run: Run) -> Flow[None]:
    if run.parent is not None and run.session.durability != "sync":
        return
    try:
        yield Commit(run.writer)
    except BaseException as error:
        if _is_cancellation(error):
            Commit(run.writer).block()  # The lock must outlast the write.
        raise


def _is_cancellation(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)

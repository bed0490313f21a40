"""The threads, pool jobs and coroutines in which a task's code runs.

Code finds its task in a context variable. A coroutine inherits that and a thread does not, so an
effect called from a pool would go unrecorded, and be made for real in a replay. Python has no hook
for the start of a thread or a job. So the first run patches the few methods that start them, to
hand on the caller's task, and no other variable. Outside a task they do what they always did.
They also name each job (`Jobs`), and for that alone the start of a coroutine is patched too.

A pool's worker outlives the task that happened to start it, and so does a daemon thread or a
tracer's. These belong to no task.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, Final

from eventpregel.runtime.calls.callers import is_machinery
from eventpregel.runtime.control_flow import Abort, Paused
from eventpregel.runtime.drivers.scheduler import EnginePool
from eventpregel.runtime.drivers.strands import PoolJob, running
from eventpregel.runtime.state.scope import CURRENT, Scope

_INHERITED: Final = "_eventpregel_inherited_daemon"
"""Marks a thread that is a daemon only because the one that made it is, as in many web servers."""

_POOL_METHODS: Final = (
    *("apply_async", "imap", "imap_unordered"),
    *("map", "map_async", "starmap", "starmap_async"),
)


_patched: Final[set[tuple[object, str]]] = set()
_patching: Final = threading.RLock()


def is_exempt() -> bool:
    """Whether the running code is machinery such as a tracer, or a job that it has handed out."""
    return (running.job is not None and running.job.is_exempt) or is_machinery()


def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Route a function's calls through `replacement`, which gets the original first. Once only."""
    if (owner, name) in _patched:
        return
    with _patching:
        if (owner, name) not in _patched:
            original = getattr(owner, name)

            @wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, patched)
            _patched.add((owner, name))


def follow_threads() -> None:
    """From now on, a thread or a pool job belongs to the task that starts it."""
    _follow_coroutines()
    if (threading.Thread, "start") in _patched:
        return
    with _patching:
        if (threading.Thread, "start") not in _patched:
            patch(ThreadPoolExecutor, "submit", _submit)
            patch(Future, "add_done_callback", _add_done_callback)
            patch(threading.Thread, "__init__", _create)
            daemon = vars(threading.Thread)["daemon"]
            threading.Thread.daemon = daemon.setter(partial(_set_daemon, daemon.fset))
            patch(threading.Thread, "start", _start)
    _follow_multiprocessing()


@contextmanager
def _within(scope: Scope | None) -> Iterator[None]:
    token = CURRENT.set(scope)
    try:
        yield
    finally:
        CURRENT.reset(token)


def _as_job(
    scope: Scope, function: Callable[..., Any], *, is_named: bool = True
) -> Callable[..., Any]:
    exempt = scope.is_isolated and is_exempt()
    name = scope.jobs.next_name(function) if is_named else ""

    def job(*args: Any, **kwargs: Any) -> Any:
        outer, running.job = running.job, PoolJob(exempt)
        if name:
            scope.jobs.names[running.job] = name
        token = CURRENT.set(scope)
        try:
            return function(*args, **kwargs)
        finally:
            CURRENT.reset(token)
            running.job = outer

    return job


def _is_unwinding(error: BaseException) -> bool:
    """Whether the engine raised it to stop a task, and so has noted why."""
    return not isinstance(error, Exception) and type(error).__module__.startswith("eventpregel.")


def _pausing(scope: Scope, job: Callable[..., Any]) -> Callable[..., Any]:
    """A job's question pauses its task, even if the node never looks at how the job ended."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return job(*args, **kwargs)
        except Paused as pause:
            if not scope.attempt.is_over:
                with suppress(Abort):
                    scope.abort(pause)
            raise

    return call


def _unwatched(scope: Scope, function: Callable[..., Any]) -> Callable[..., None]:
    """A thread's body or a callback, whose exceptions never reach the node."""
    job = _pausing(scope, _as_job(scope, function))

    def call(*args: Any) -> None:
        try:
            job(*args)
        except Paused:
            if scope.attempt.is_over:
                raise
        except BaseException as error:
            if not _is_unwinding(error):
                raise

    return call


# concurrent.futures, and so `loop.run_in_executor`


def _submit(submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A job for another interpreter is pickled, and so cannot take its task along.
    if (scope := CURRENT.get()) is None or type(pool).__name__ == "InterpreterPoolExecutor":
        return submit(pool, function, *args, **kwargs)
    if isinstance(pool, EnginePool):  # It may run the scope's own code.
        job = _as_job(scope, function, is_named=False)
    else:
        job = _pausing(scope, _as_job(scope, function))
    token = CURRENT.set(None)  # for the worker that this may start
    try:
        return submit(pool, job, *args, **kwargs)
    finally:
        CURRENT.reset(token)


def _add_done_callback(add: Any, future: Any, fn: Any) -> Any:
    scope = CURRENT.get()
    return add(future, fn if scope is None else _unwatched(scope, fn))


# threading


def _create(create: Any, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    create(thread, *args, **kwargs)
    if CURRENT.get() is not None and thread.daemon and kwargs.get("daemon") is None:
        vars(thread)[_INHERITED] = True


def _set_daemon(set_daemon: Any, thread: threading.Thread, value: bool) -> None:
    set_daemon(thread, value)
    vars(thread).pop(_INHERITED, None)


def _start(start: Any, thread: threading.Thread) -> None:
    _follow_multiprocessing()
    if (scope := CURRENT.get()) is None:
        start(thread)
        return
    is_daemon = thread.daemon and _INHERITED not in vars(thread)
    is_of_a_pool = type(thread).__module__.startswith("concurrent.futures.")
    if thread.ident is None and not (is_daemon or is_of_a_pool or is_exempt()):
        body = _unwatched(scope, thread.run)

        def run() -> None:
            del vars(thread)["run"]  # A thread that is kept must not keep the task.
            body()

        vars(thread)["run"] = run
    with _within(None):  # From Python 3.14, a thread may inherit every variable.
        start(thread)


# asyncio


def _follow_coroutines() -> None:
    """It is slow to import, so only a program that has imported it is followed."""
    for module, name in ("asyncio", "BaseEventLoop"), ("uvloop", "Loop"):
        if (loop := getattr(sys.modules.get(module), name, None)) is not None:
            patch(loop, "create_task", _create_task)


def _create_task(create: Any, loop: Any, /, coro: Any, **options: Any) -> Any:
    if (scope := CURRENT.get()) is None or scope.attempt.is_over:
        return create(loop, coro, **options)
    return scope.jobs.start(coro, partial(create, loop, coro, **options))


# multiprocessing.pool.ThreadPool


def _follow_multiprocessing() -> None:
    """It is slow to import. Each of its pools is older than the first run, or starts a thread."""
    pool = getattr(sys.modules.get("multiprocessing.pool"), "ThreadPool", None)
    for name in _POOL_METHODS if pool is not None else ():
        patch(pool, name, _hand_out)


def _hand_out(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (scope := CURRENT.get()) is None:
        return method(*args, **kwargs)
    bound = inspect.signature(method).bind(*args, **kwargs)
    given = bound.arguments
    given["func"] = partial(_spare_worker, _pausing(scope, _as_job(scope, given["func"])))
    for name in ("callback", "error_callback"):
        if given.get(name) is not None:
            given[name] = _unwatched(scope, given[name])
    return method(*bound.args, **bound.kwargs)


def _spare_worker(job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Anything but an `Exception` would end the worker, and leave the node waiting for ever."""
    try:
        return job(*args, **kwargs)
    except BaseException as error:
        if _is_unwinding(error):
            raise RuntimeError("The task that this job belongs to was stopped.") from error
        raise

"""`@task`: an effect that runs beside its caller, and so returns a future."""

import functools
import threading
from collections.abc import Awaitable, Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, overload

import attrs

from eventpregel.core.calls.decision import Call
from eventpregel.core.ids import new_seed
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.calls.cache import InMemoryCache, cached
from eventpregel.runtime.calls.contents import content_digest
from eventpregel.runtime.calls.descriptions import SELF, Effect, describe
from eventpregel.runtime.calls.effects import (
    is_async_callable,
    perform,
    unwrap,
)
from eventpregel.runtime.calls.task_chunks import TaskCall
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT, GraphBubbleUp
from eventpregel.runtime.drivers.flows import (
    Cancelled,
    Execute,
    Flow,
    Join,
    Request,
    adrive,
    current_task,
    drive,
)
from eventpregel.runtime.origins import Identity, identity_of
from eventpregel.runtime.policies import (
    CachePolicy,
    Retries,
    RetryPolicy,
    Timeout,
    TimeoutPolicy,
    retry_delay,
    retry_policies,
    timeout_policy,
)
from eventpregel.runtime.recording.protocol import Position, RecordedResult, StartedCall
from eventpregel.runtime.state.retry import with_retries
from eventpregel.runtime.state.scope import Scope, require_scope

P = ParamSpec("P")
R = TypeVar("R")


class TaskFuture(Future[R], Generic[R]):
    """Call `result()` on it, or await it."""

    def __await__(self) -> Generator[Any, None, R]:
        yield from Join(self).wait().__await__()
        return self.result()


class TaskFunction(Protocol[P, R]):
    """What `@task` makes of a function."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[R]: ...

    @overload
    def __get__(self, instance: None, owner: Any = ..., /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: Any = ..., /) -> "TaskFunction[..., R]": ...

    def clear_cache(self, cache: InMemoryCache) -> None:
        """Drop the task's cached results."""

    async def aclear_cache(self, cache: InMemoryCache) -> None: ...


@attrs.frozen
class _Task:
    function: Callable[..., Any]
    effect: Effect
    name: str  # in streams and caches. The log's has the class in it too.
    identity: Identity
    retry: Sequence[RetryPolicy]
    cache: CachePolicy | None
    timeout: TimeoutPolicy | None

    def spawn(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = require_scope(f"The task {self.effect.name}()")
        # Identified now, in the caller's order, whatever order the tasks then run in.
        call = self.effect.call(scope, args, kwargs)
        flow = self._run(scope, call, args, kwargs, scope.is_in_order())
        if current_task() is None:
            return self._on_thread(scope, flow)
        import asyncio

        if not is_async_callable(self.function):
            return asyncio.wrap_future(self._on_thread(scope, flow))
        turn = _take_slot(scope) if scope.attempt.run.max_concurrency else None
        job = asyncio.ensure_future(adrive(_after(turn, flow)))
        _track(scope, turn, job, job)
        return job

    def _on_thread(self, scope: Scope, flow: Flow[Any]) -> TaskFuture[Any]:
        future: TaskFuture[Any] = TaskFuture()
        turn, context = _take_slot(scope), copy_context()

        def work() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                if is_async_callable(self.function):
                    import asyncio

                    future.set_result(context.run(asyncio.run, adrive(flow)))
                else:
                    future.set_result(context.run(drive, flow))
            except BaseException as error:
                future.set_exception(error)

        # A thread each, started once it has a slot: in a pool, nested tasks could deadlock.
        thread = threading.Thread(target=work, name="eventpregel-task")
        try:
            _track(scope, turn, future, None)
            turn.add_done_callback(lambda _: thread.start())
        except BaseException:  # Ctrl-C, or no more threads: nobody must wait for this task.
            future.cancel()
            raise
        return future

    def _run(self, scope: Scope, call: Call, args: Any, kwargs: Any, in_order: bool) -> Flow[Any]:
        if scope.attempt.recorder.activity.is_stopping or scope.attempt.run.is_cancelled():
            raise Cancelled
        let_go = yield from scope.recorder.activity.hold(call.id)
        try:
            return (yield from self._attempts(scope, call, args, kwargs, in_order))
        finally:
            let_go()

    def _attempts(
        self, scope: Scope, call: Call, args: Any, kwargs: Any, in_order: bool
    ) -> Flow[Any]:
        recorder, run, tries = scope.recorder, scope.attempt.run, 0
        position = Position(recorder.activity.strand(), in_order)
        code = self.function, args, kwargs

        def once() -> Flow[Any]:
            nonlocal call, tries
            opened = yield from recorder.begin(call, position)
            if not isinstance(opened, StartedCall):
                tries = opened.tries  # A logged failure has some left, if a crash came before them.
                return unwrap(scope, call, opened, code)
            call, tries = opened.call, tries + 1
            tree = yield from self._perform(scope, opened, args, kwargs)
            return unwrap(scope, call, RecordedResult("returned", tree), code)

        def after(error: Exception) -> Flow[float | None]:
            yield from ()
            if recorder.is_replay or isinstance(error, (GraphBubbleUp, *NOT_THE_NODES_FAULT)):
                return None
            if (delay := retry_delay(self.retry, error, max(tries, 1))) is not None:
                recorder.retry(call.id, recorder.activity.causes(error))
            return delay

        return with_retries(run, once, after)

    def _perform(self, scope: Scope, started: StartedCall, args: Any, kwargs: Any) -> Flow[Tree]:
        """Make the call, in view of the run's streams and callbacks."""
        call, observer = started.call, scope.attempt.run.observer
        shown = TaskCall(scope.attempt, call.id, self.name)

        def copies() -> tuple[tuple[Any, ...], dict[str, Any]]:
            given, named = self.effect.copies(scope.codec, call, args, kwargs)
            return tuple(given), named

        body = self._body(*copies(), call)
        if observer is not None:
            logged = functools.partial(scope.codec.decode, call.args)
            body = observer.around(self.name, logged, body, is_async_callable(self.function))
        shown.started(copies)
        try:
            tree = yield from perform(scope, started, body, self.effect.watch(args))
        except Exception as error:
            shown.raised(error)
            raise
        shown.returned(functools.partial(scope.codec.decode, tree))
        return tree

    def _body(self, args: Sequence[Any], kwargs: dict[str, Any], call: Call) -> Request:
        body: Callable[[], Any] = functools.partial(self.function, *args, **kwargs)
        if self.timeout is not None:
            from eventpregel.runtime.drivers.aio import within

            attempt = require_scope("A task").attempt
            body = functools.partial(
                within, self.timeout, call.name, lambda: attempt.last_progress, body
            )
        policy = self.cache
        if policy is None or require_scope("A task").attempt.run.cache is None:
            return Execute(body)

        def look_up() -> Flow[Any]:
            if policy.key_func is not None:
                key = policy.key_func(*args, **kwargs)
            elif (key := content_digest(call.args)) is None:
                return (yield Execute(body))
            scope, compute = require_scope("A task"), _just(Execute(body))
            result, _ = yield from cached(scope, self.name, self.identity, key, policy, compute)
            return result

        driver = adrive if is_async_callable(self.function) else drive
        return Execute(functools.partial(driver, look_up()))


def _just(request: Request) -> Flow[Any]:
    return (yield request)


def _after(turn: Future[None] | None, flow: Flow[Any]) -> Flow[Any]:
    if turn is not None:
        yield Join(turn)
    return (yield from flow)


def _take_slot(scope: Scope) -> Future[None]:
    """A caller lends its own slot while it has tasks out, and the last to end hands one back."""
    with scope.recorder.writer.lock:
        scope.spawned += 1
        if scope.spawned > 1:
            return scope.attempt.run.slots.take()
    lent: Future[None] = Future()
    lent.set_result(None)
    return lent


def _track(scope: Scope, turn: Future[None] | None, future: Any, job: Any) -> None:
    """Keep the attempt open until the future of a task, which has not begun, is done."""
    done: Future[None] = Future()
    in_flight = scope.attempt.recorder.activity.in_flight

    def release(_: object) -> None:
        with scope.recorder.writer.lock:
            scope.spawned -= 1
            others = scope.spawned
        if others:
            scope.attempt.run.slots.give()

    def ended(_: object) -> None:
        if turn is not None:
            turn.add_done_callback(release)
        in_flight.pop(done, None)
        done.set_result(None)

    future.add_done_callback(ended)
    in_flight[done] = job  # Last, or Ctrl-C could leave an entry that nothing ends.


class _Decorator:
    def __init__(self, name: str | None, options: dict[str, Any], **policies: Any) -> None:
        self._name, self._options, self._policies = name, options, policies

    @overload
    def __call__(self, function: Callable[P, Awaitable[R]]) -> TaskFunction[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R]) -> TaskFunction[P, R]: ...
    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        effect = describe(function, self._name, **self._options)
        name = self._name or effect.name.rpartition(".")[2]
        identity = identity_of(function)
        if identity.holds:  # A task may run in another process, where addresses mean nothing.
            identity = Identity(new_seed())
        spec = _Task(function, effect, name, identity, **self._policies)
        is_method = next(iter(effect.signature.parameters if effect.signature else ()), "") in SELF
        if is_method and spec.cache is not None and spec.cache.key_func is None:
            raise ValueError(
                f"Task {name!r} is a method, and a cache cannot tell its instances apart."
                " Give its CachePolicy a key_func that does."
            )
        if spec.timeout is not None and not is_async_callable(function):
            raise ValueError(f"Task {name!r} blocks, so a timeout cannot stop it. Make it async.")

        @functools.wraps(function)
        def spawn(*args: Any, **kwargs: Any) -> Any:
            return spec.spawn(args, kwargs)

        def clear_cache(cache: InMemoryCache) -> None:
            cache.clear([name])

        async def aclear_cache(cache: InMemoryCache) -> None:
            clear_cache(cache)

        vars(spawn).update(clear_cache=clear_cache, aclear_cache=aclear_cache)
        return spawn


@overload
def task(function: Callable[P, Awaitable[R]], /) -> TaskFunction[P, R]: ...
@overload
def task(function: Callable[P, R], /) -> TaskFunction[P, R]: ...
@overload
def task(
    *,
    name: str | None = ...,
    ignore: Collection[str] = ...,
    read_only: bool = ...,
    retry_policy: Retries = ...,
    cache_policy: CachePolicy | None = ...,
    timeout: Timeout = ...,
) -> _Decorator: ...
def task(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    ignore: Collection[str] = (),
    read_only: bool = False,
    retry_policy: Retries = None,
    cache_policy: CachePolicy | None = None,
    timeout: Timeout = None,
) -> Any:
    """Make a function start at once, beside the node that calls it, and return a future.

    Like an effect, it is served from the log once it has returned. `ignore` and `read_only` are as
    for `effect`.
    """
    decorator = _Decorator(
        name,
        {"ignore": ignore, "kind": "read_only" if read_only else "ordinary"},
        retry=retry_policies(retry_policy),
        cache=cache_policy,
        timeout=timeout_policy(timeout),
    )
    return decorator if function is None else decorator(function)

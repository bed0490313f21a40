"""`@effect`: a call to the outside world, made once and from then on served from the log."""

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar, overload

from eventpregel.core.calls.decision import Call, Kind
from eventpregel.core.errors import LiveCallError, LogError
from eventpregel.core.values.secrets import clean
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.calls.descriptions import Effect, Watch, describe
from eventpregel.runtime.control_flow import GraphInterrupt, Unrecorded
from eventpregel.runtime.drivers.flows import Execute, Flow, Request, adrive, drive, is_cancellation
from eventpregel.runtime.recording.protocol import CallOutcome, RecordedResult, StartedCall
from eventpregel.runtime.state.scope import CURRENT, Scope, require_scope
from eventpregel.runtime.state.writes import encode

P = ParamSpec("P")
R = TypeVar("R")


def recording_scope() -> Scope | None:
    """The current scope, if effects are recorded in it."""
    scope = CURRENT.get()
    if scope is None or scope.is_on_its_own:
        return None
    if scope.attempt.is_task:
        return scope
    if scope.recorder.is_replay:
        raise Unrecorded  # A router of an edit: there is nothing to serve its call from.
    return None


def unrecorded(name: str, kind: Kind) -> AbstractContextManager[None]:
    """Surrounds a call that no event can record, such as a router's during an edit."""
    scope = CURRENT.get()
    if scope is None or not scope.is_isolated or scope.recorder.is_replay:
        return nullcontext()
    if kind != "read_only":
        scope.abort(
            LiveCallError(
                f"An edit of an experiment has a router call {name}(), and cannot pause to ask"
                " about that. Mark the call read_only=True, or move it into a node."
            )
        )
    return Scope(scope.attempt, scope.recorder, scope.path, may_reach_out=True).entered()


def unwrap(scope: Scope, call: Call, recorded: RecordedResult, body: object = None) -> Any:
    """Return or raise what was logged, in the classes that the call's `body` would have used."""
    codec = scope.codec.near(body)
    if recorded.outcome == "raised":
        error = codec.decode_error(recorded.value)
        scope.recorder.activity.blame([call.id], error)
        raise error
    try:
        return codec.decode(recorded.value)
    except Exception as error:  # The call did not fail, and the node must not think that it did.
        scope.abort(error)


def perform(scope: Scope, started: StartedCall, body: Request, watch: Watch = tuple) -> Flow[Tree]:
    """Make a call that has been logged as started, and log how it ends."""
    recorder, call = scope.recorder, started.call
    try:
        with scope.within(started).entered():
            result = yield body
    except GraphInterrupt:
        yield from recorder.end(started, CallOutcome("suspended", changed=watch()))
        raise
    except (LogError, LiveCallError):
        raise
    except Exception as error:
        recorder.activity.blame([call.id], error)
        if scope.attempt.run.writer.durable:  # The node sees what a later attempt will be served.
            clean(error, scope.attempt.run.writer.secrets)
        stored = scope.codec.encode_error(error)
        yield from recorder.end(started, CallOutcome("raised", stored, changed=watch()))
        raise
    return (yield from log_result(scope, started, result, changed=watch()))


def log_result(scope: Scope, started: StartedCall, result: Any, **about: Any) -> Flow[Tree]:
    """The call has happened, so a failure to log that must not look like a failure of the call."""
    where = f"the result of {started.call.name}()", scope.attempt.node.name
    try:
        tree = encode(scope.codec, result, *where)
        yield from scope.recorder.end(started, CallOutcome("returned", tree, **about))
    except Exception as error:
        with suppress(Exception):  # The log itself may be what has failed.
            stored = scope.codec.encode_error(error)
            yield from scope.recorder.end(started, CallOutcome("unstorable", stored, **about))
        scope.abort(error)
    scope.attempt.progress()
    return tree


def record(
    scope: Scope,
    call: Call,
    body: Callable[[], Any],
    *,
    is_async: bool,
    watch: Callable[[], Watch] = lambda: tuple,
) -> Flow[Any]:
    """The call's result: from the log, or from `body` and then in the log."""
    recorder = scope.recorder
    with recorder.activity.running(is_async=is_async):
        if scope.is_on_its_own:  # Its task has finished just now.
            return (yield Execute(body))
        let_go = yield from recorder.activity.hold(call.id)
        try:
            opened = yield from recorder.begin(call, scope.position())
            if isinstance(opened, StartedCall):
                call = opened.call
                tree = yield from perform(scope, opened, Execute(body), watch())
                opened = RecordedResult("returned", tree)
        except BaseException as error:
            if call.kind != "read_only" and is_cancellation(error):
                recorder.cancel(call)
            elif call.kind == "at_most_once" and not isinstance(error, Exception | GeneratorExit):
                recorder.release(call)  # Another try has to ask.
            raise
        finally:
            let_go()
        # Decoded even when live, so that the caller sees what a later attempt will see.
        return unwrap(scope, call, opened, body)


def is_async_callable(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def _wrap(function: Callable[..., Any], spec: Effect) -> Callable[..., Any]:
    is_async = is_async_callable(function)

    def flow(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flow[Any]:
        scope = recording_scope()
        if scope is None:
            with unrecorded(spec.name, spec.kind):
                return (yield Execute(functools.partial(function, *args, **kwargs)))
        call = spec.call(scope, args, kwargs)

        def body() -> Any:
            given, named = spec.copies(scope.codec, call, args, kwargs)
            return function(*given, **named)

        watch = functools.partial(spec.watch, args)
        return (yield from record(scope, call, body, is_async=is_async, watch=watch))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await adrive(flow(args, kwargs))

    def called(*args: Any, **kwargs: Any) -> Any:
        return drive(flow(args, kwargs))

    return functools.wraps(function)(awaited if is_async else called)


@overload
def effect(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def effect(
    function: Callable[P, R],
    /,
    *,
    name: str | None = ...,
    key: Callable[..., object] | str | None = ...,
    ignore: Collection[str] = ...,
    read_only: bool = ...,
    fresh_on_retry: bool = ...,
    at_most_once: bool = ...,
) -> Callable[P, R]: ...
@overload
def effect(
    *,
    name: str | None = ...,
    key: Callable[..., object] | str | None = ...,
    ignore: Collection[str] = ...,
    read_only: bool = ...,
    fresh_on_retry: bool = ...,
    at_most_once: bool = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def effect(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    key: Callable[..., object] | str | None = None,
    ignore: Collection[str] = (),
    read_only: bool = False,
    fresh_on_retry: bool = False,
    at_most_once: bool = False,
) -> Any:
    """Mark a call to the outside world. Once it has returned, its task never makes it again.

    Outside a run, it is a plain call.

    Args:
        name: The name in the log. By default the function's own.
        key: What tells calls apart, in place of their arguments and order: a function of the
            same arguments, or a constant.
        ignore: Arguments that are neither logged nor part of a call's identity. With "self",
            the receiver is no part of it either.
        read_only: The call changes nothing, so it is made without asking, in experiments too.
        fresh_on_retry: Call again after a failed attempt, as for a model whose answer was bad.
        at_most_once: Pause and ask, rather than repeat a call whose outcome is unknown.
    """
    if at_most_once and (fresh_on_retry or read_only):
        other = "read_only" if read_only else "fresh_on_retry"
        raise ValueError(f"An effect cannot be both {other} and at_most_once. Choose one.")
    kind = "read_only" if read_only else "at_most_once" if at_most_once else "ordinary"

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        options = {"key": key, "ignore": ignore, "fresh_on_retry": fresh_on_retry, "kind": kind}
        spec = describe(function, name, **options)
        return _wrap(function, spec)

    return decorate if function is None else decorate(function)


def idempotency_key() -> str:
    """Inside an effect: a key that stays the same if a crash or an error makes the call repeat.

    Outside a run nothing is repeated, so each call gets a random key.
    """
    if recording_scope() is None:
        import uuid

        return str(uuid.uuid4())
    key = require_scope("idempotency_key()").idempotency_key
    if key is None:
        raise RuntimeError("idempotency_key() belongs to a call: use it inside an @effect.")
    return key

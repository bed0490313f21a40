"""`@effect`: a call to the outside world, made once and from then on served from the log."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Final, ParamSpec, TypeVar, overload

import attrs

from eventpregel.core.digest import digest
from eventpregel.core.errors import LiveCallError, LogError, UnstorableValueError
from eventpregel.core.trees import Codec, Tree
from eventpregel.runtime.calls import EffectCall, Live, Served
from eventpregel.runtime.claims import NAMES
from eventpregel.runtime.flow import Call, Flow, Request, adrive, current_task, drive
from eventpregel.runtime.journal import Journal, keyed
from eventpregel.runtime.origins import place_of
from eventpregel.runtime.outputs import encode
from eventpregel.runtime.scope import CURRENT, SCOPE_KEY, Runtime, Scope, require_scope
from eventpregel.runtime.signals import GraphInterrupt

P = ParamSpec("P")
R = TypeVar("R")

SELF: Final = ("self", "cls")


class Injected:
    """Marks what the engine hands to nodes. As an argument, it is no part of a call's identity."""


def _is_injected(value: Any) -> bool:
    if type(value) is dict:
        configurable = value.get("configurable")
        return isinstance(configurable, dict) and SCOPE_KEY in configurable
    return isinstance(value, Runtime | Injected)


def _or_error(value: Any, copy: Any) -> Any:
    return value if isinstance(value, BaseException) else copy  # A copy would have no traceback.


def _beside(taken: Collection[str], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A keyword may have the name of `*args`, or of a parameter that goes only by position."""
    return {f"**{name}" if name in taken else name: value for name, value in keywords.items()}


def _names(given: Collection[str]) -> Collection[str]:
    return (given,) if isinstance(given, str) else tuple(given)


@attrs.frozen
class Effect:
    """How the calls of one function are told apart and logged."""

    name: str
    signature: inspect.Signature | None = None
    key: Callable[..., object] | str | None = None
    ignore: Collection[str] = attrs.field(default=(), converter=_names)
    fresh_on_retry: bool = False
    at_most_once: bool = False
    origin: str | None = None  # which function it is, if the name is only its default
    incidental: Collection[str] = ()

    def call(self, scope: Scope, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> EffectCall:
        return scope.journal.identify(self.unidentified(scope, args, kwargs))

    def unidentified(
        self, scope: Scope, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> EffectCall:
        key = self.key(*args, **kwargs) if callable(self.key) else self.key
        named = self._logged(args, kwargs)
        try:
            tree = encode(scope.journal.codec, named, f"{self.name}()", scope.attempt.node.name)
        except UnstorableValueError as error:
            if self.signature is not None:  # Else it is not the user's effect.
                error.reason += f" Or leave it out of the log: ignore={list(error.path[:1])}."
            raise
        if (text := self._key_text(scope, key)) is not None and self.origin is not None:
            self._check_namesakes(scope, text)
        flags = text, self.fresh_on_retry, self.at_most_once, "", self.incidental
        return EffectCall(self.name, scope.path, tree, digest(tree), *flags)

    def copies(
        self, codec: Codec, call: EffectCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with a fresh copy of each that is logged.

        A call that is served changes none of them, so one that is made must not either.
        """
        fresh, (names, rest) = codec.decode(call.args), self._positional
        more = iter(fresh.get(rest, ()) if len(args) > len(names) else ())
        given = [
            _or_error(value, fresh.get(n, value)) for n, value in zip(names, args, strict=False)
        ]
        given += [v if _is_injected(v) else _or_error(v, next(more, v)) for v in args[len(names) :]]
        return given, {
            name: _or_error(value, fresh.get(f"**{name}", fresh.get(name, value)))
            for name, value in kwargs.items()
        }

    @functools.cached_property
    def _positional(self) -> tuple[list[str], str]:
        """The parameters that go by position, and the name under which the rest are logged."""
        if self.signature is None:
            return [], "args"
        parameters = self.signature.parameters.values()
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        return [p.name for p in parameters if p.kind < p.VAR_POSITIONAL], rest

    def _check_namesakes(self, scope: Scope, key: str) -> None:
        journal, call = scope.journal, keyed(scope.path, self.name, key)
        if not journal.count(NAMES, f"{call}@{self.origin}") and journal.count(NAMES, call):
            raise TypeError(
                f"Two effects are named {self.name!r} and have the key {key!r}, so the second would"
                " get the result of the first. Give each a name=."
            )

    def _logged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._bind(args, kwargs).items()
            if name.removeprefix("**") not in self.ignore and not _is_injected(value)
        }

    def _key_text(self, scope: Scope, key: object) -> str | None:
        """The same for equal keys in every process, which `str` of a dict or an object is not."""
        if key is None or type(key) in (str, int) or type(key).__module__ == "uuid":
            return None if key is None else str(key)
        where = f"the key of {self.name}()", scope.attempt.node.name
        return digest(encode(scope.journal.codec, key, *where))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        if self.signature is None:
            named = {"args": [item for item in args if not _is_injected(item)]} if args else {}
            return named | _beside(named, kwargs)
        bound = self.signature.bind(*args, **kwargs).arguments
        for position, (name, value) in enumerate(bound.items()):
            kind = self.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                named |= _beside(bound.keys() - {name}, value)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                named[name] = [item for item in value if not _is_injected(item)]
            elif position or name not in SELF:
                named[name] = value
        return named


def describe(function: Callable[..., Any], name: str | None, **options: Any) -> Effect:
    label = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{label} is a generator, whose result cannot be logged. Return a list.")
    try:
        signature = inspect.signature(function)
    except ValueError:
        signature = None
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"The name of {label} must be text that is not empty, not {name!r}.")
    if name is None and isinstance(function, functools.partial):
        raise TypeError(
            "A partial has no name, and its bound arguments are not logged. Give it a name= that"
            " says what they are, or mark the function itself and bind the arguments afterwards."
        )
    effect = Effect(
        name or label, signature, origin=None if name else place_of(function), **options
    )
    parameters = signature.parameters if signature else {}
    is_open = not signature or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not is_open and (unknown := [n for n in effect.ignore if n not in parameters]):
        raise TypeError(f"{label} has no argument {unknown[0]!r} to ignore: {list(parameters)}.")
    if isinstance(key := effect.key, str) and key in parameters:
        raise TypeError(
            f"key={key!r} is a constant, so every call of {label} would count as the first. To tell"
            f" calls apart by that argument, write key=lambda {', '.join(parameters)}: {key}."
        )
    return effect


def recording_scope() -> Scope | None:
    """The current scope, if effects are recorded in it."""
    scope = CURRENT.get()
    if scope is None or scope.is_on_its_own:
        return None
    if scope.attempt.is_task:
        return scope
    scope.journal.call_unlogged()
    return None


@contextmanager
def in_flight(journal: Journal, *, is_async: bool) -> Iterator[None]:
    """Keep the attempt from ending while this runs beside it."""
    done: Future[None] = Future()
    journal.in_flight[done] = current_task() if is_async else None
    try:
        yield
    finally:
        del journal.in_flight[done]
        done.set_result(None)


def unwrap(journal: Journal, call: EffectCall, served: Served) -> Any:
    if served.outcome == "raised":
        raise journal.note_error(call.id, journal.codec.decode_error(served.value))
    return journal.codec.decode(served.value)


def perform(scope: Scope, live: Live, body: Request) -> Flow[Tree]:
    """Make a call that has been logged as started, and log how it ends."""
    journal, call = scope.journal, live.call
    token = CURRENT.set(Scope(scope.attempt, journal, call.id, live.idempotency_key))
    try:
        try:
            result = yield body
        finally:
            CURRENT.reset(token)
    except GraphInterrupt:
        yield from journal.close(live, "suspended")
        raise
    except (LogError, LiveCallError):
        raise
    except Exception as error:
        journal.note_error(call.id, error)
        yield from journal.close(live, "raised", journal.codec.encode_error(error))
        raise
    tree = encode(journal.codec, result, f"the result of {call.name}()", scope.attempt.node.name)
    yield from journal.close(live, "returned", tree)
    scope.attempt.progress()
    return tree


def record(scope: Scope, call: EffectCall, body: Callable[[], Any], *, is_async: bool) -> Flow[Any]:
    """The call's result: from the log, or from `body` and then in the log."""
    with in_flight(scope.journal, is_async=is_async):
        if scope.is_on_its_own:  # Its task has finished just now.
            return (yield Call(body))
        let_go = yield from scope.journal.hold(call.id)
        try:
            opened = yield from scope.journal.open(call)
            if isinstance(opened, Live):
                opened = Served("returned", (yield from perform(scope, opened, Call(body))))
        except BaseException as error:
            if call.at_most_once and not isinstance(error, Exception):
                scope.journal.abandoned[call.scope, call.name, call.digest] = call.id
            raise
        finally:
            let_go()
        # Decoded even when live, so that the caller sees what a later attempt will see.
        return unwrap(scope.journal, call, opened)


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
            return (yield Call(functools.partial(function, *args, **kwargs)))
        call = spec.call(scope, args, kwargs)

        def body() -> Any:
            given, named = spec.copies(scope.journal.codec, call, args, kwargs)
            return function(*given, **named)

        return (yield from record(scope, call, body, is_async=is_async))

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
    fresh_on_retry: bool = ...,
    at_most_once: bool = ...,
) -> Callable[P, R]: ...
@overload
def effect(
    *,
    name: str | None = ...,
    key: Callable[..., object] | str | None = ...,
    ignore: Collection[str] = ...,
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
    fresh_on_retry: bool = False,
    at_most_once: bool = False,
) -> Any:
    """Mark a call to the outside world. Once it has returned, its task never makes it again.

    Outside a run, it is a plain call.

    Args:
        name: The name in the log. By default the function's own.
        key: What tells calls apart, in place of their arguments and order: a function of the
            same arguments, or a constant.
        ignore: Arguments that are neither logged nor part of a call's identity.
        fresh_on_retry: Call again after a failed attempt, as for a model whose answer was bad.
        at_most_once: Pause and ask, rather than repeat a call whose outcome is unknown.
    """
    if fresh_on_retry and at_most_once:
        raise ValueError("An effect cannot be both fresh_on_retry and at_most_once. Choose one.")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        spec = describe(
            function,
            name,
            key=key,
            ignore=ignore,
            fresh_on_retry=fresh_on_retry,
            at_most_once=at_most_once,
        )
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

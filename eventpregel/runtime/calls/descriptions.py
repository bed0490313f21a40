"""From a function and its arguments to the `Call` that the log knows it by."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final

import attrs

from eventpregel.core import structs
from eventpregel.core.calls.decision import CREDENTIALS, MODULE, Call, Kind
from eventpregel.core.calls.identity import differences
from eventpregel.core.calls.matcher import keyed_id
from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.events import EMPTY
from eventpregel.core.hints import signature_of
from eventpregel.core.ids import mark
from eventpregel.core.values.digest import digest
from eventpregel.core.values.secrets import fingerprint, hide_credentials
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.calls.traits import Traits, credentials_of, traits_of
from eventpregel.runtime.origins import place_of
from eventpregel.runtime.recording.recorder import NAMES
from eventpregel.runtime.state.injection import Injected, Runtime
from eventpregel.runtime.state.scope import CURRENT, SCOPE_KEY, Scope
from eventpregel.runtime.state.writes import encode

SELF: Final = ("self", "cls")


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


def _copy_if_storable(codec: Codec, value: Any) -> Any:
    with suppress(UnstorableValueError):
        return codec.decode(codec.encode(value))
    return value


Watch = Callable[[], Sequence[str]]
"""Once a call has ended: the traits of its receiver that it changed."""


@structs.frozen
class Effect:
    """How the calls of one function are told apart and logged."""

    name: str
    signature: inspect.Signature | None = None
    key: Callable[..., object] | str | None = None
    ignore: Collection[str] = attrs.field(default=(), converter=_names)
    fresh_on_retry: bool = False
    kind: Kind = "ordinary"
    origin: str | None = None  # which function it is, if the name is only its default
    function: Any = None  # None for a model, a tool, a request or a store's method
    defaults: Mapping[str, Any] = EMPTY
    is_closure: bool = False
    is_data: bool = False  # its arguments are kept whole, as state is

    def call(
        self, scope: Scope, args: tuple[Any, ...], kwargs: Mapping[str, Any], **more: Any
    ) -> Call:
        return scope.recorder.claim(self.describe_call(scope, args, kwargs, **more))

    def describe_call(
        self,
        scope: Scope,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        *,
        credentials: Sequence[str] = (),
        **more: Any,
    ) -> Call:
        """`more` are fields of the `Call`, for a model, a tool or a request to fill in."""
        key = self.key(*args, **kwargs) if callable(self.key) else self.key
        bound = self._bind(args, kwargs)
        named, hidden, ignored = self._split(bound)
        try:
            tree = encode(scope.codec, named, f"{self.name}()", scope.attempt.node.name)
        except UnstorableValueError as error:
            if self.signature is not None:  # Else it is not the user's effect.
                error.reason += f" Or leave it out of the log: ignore={list(error.path[:1])}."
            raise
        if (text := self._key_text(scope, key)) is not None and self.origin is not None:
            self._check_namesakes(scope, text)
        credentials = [*credentials, *hidden]
        if self.function is not None:
            defaults, in_defaults = self._encoded_defaults(scope.codec, bound)
            found = self.traits(args)
            tree, credentials = tree | defaults, credentials + in_defaults + found.credentials
            more |= {"implied": [*defaults], "receiver": found.shown}
            if text is None:  # Else the key says which call it is.
                more |= {
                    "traits": found.traits,
                    "hints": found.hints,
                    "is_closure": self.is_closure,
                }
        if credentials and text is None:
            more["hints"] = {**more.get("hints", {}), CREDENTIALS: fingerprint(credentials)}
            more["is_racing"] = not scope.is_in_order()
        about = tree, digest(tree, scope.codec.lists), self.kind, text, self.fresh_on_retry
        secrets = [*credentials, *ignored]
        return Call(self.name, scope.path, *about, secrets=secrets, job=scope.job(), **more)

    def _split(self, bound: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], list[str]]:
        """The arguments to log; the credentials among them all; and the texts that are ignored."""
        named: dict[str, Any] = {}
        ignored: dict[str, Any] = {}
        for name, value in bound.items():
            if not _is_injected(value):
                (ignored if name.removeprefix("**") in self.ignore else named)[name] = value
        named, credentials = (named, []) if self.is_data else hide_credentials(named)
        for name, value in ignored.items():
            credentials += hide_credentials({name: value})[1] or credentials_of(value)
        # Prose is no key, and its words would be missed in an error.
        texts = [v for v in ignored.values() if type(v) is str and len(v.split(maxsplit=2)) < 3]
        return named, credentials, texts

    def _encoded_defaults(self, codec: Codec, given: Collection[str]) -> tuple[Tree, list[str]]:
        """Those that apply, and their credentials. One that cannot be stored is left out."""
        used = {name: value for name, value in self.defaults.items() if name not in given}
        trees, (named, credentials, _) = {}, self._split(used)
        for name, value in named.items():
            with suppress(UnstorableValueError):
                trees[name] = codec.encode(value)
        return trees, credentials

    def traits(self, args: Sequence[Any]) -> Traits:
        found = traits_of(self.name, self.function, self._receiver(args), self.is_closure)
        if self.origin is not None:
            found.hints[MODULE] = mark(self.origin.partition(":")[0])
        return found

    def _receiver(self, args: Sequence[Any]) -> Any:
        if any(name in self.ignore for name in SELF):
            return None
        if args and any(name in SELF for name in self._positional[0][:1]):
            return args[0]
        if inspect.isroutine(self.function) or isinstance(self.function, functools.partial | type):
            receiver = getattr(self.function, "__self__", None)
            return None if inspect.ismodule(receiver) else receiver
        return self.function

    def watch(self, args: Sequence[Any]) -> Watch:
        def marks() -> dict[str, str]:
            found = self.traits(args)
            return found.traits | found.hints

        before = marks()
        return lambda: sorted(differences(before, marks(), ()))

    def copies(
        self, codec: Codec, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with a fresh copy of each that is logged.

        A call that is served changes none of them, so one that is made must not either.
        """
        fresh, (names, rest) = codec.decode(call.args), self._positional
        if call.secrets:  # The log's form of an argument that holds one is of no use to the call.
            for name, value in self._bind(args, kwargs).items():
                if name in fresh and hide_credentials({name: value})[1]:
                    fresh[name] = _copy_if_storable(codec, value)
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
        recorder, call = scope.recorder, keyed_id(scope.path, self.name, key)
        if not recorder.count(NAMES, f"{call}@{self.origin}") and recorder.count(NAMES, call):
            raise TypeError(
                f"Two effects are named {self.name!r} and have the key {key!r}, so the second would"
                " get the result of the first. Give each a name=."
            )

    def _key_text(self, scope: Scope, key: object) -> str | None:
        """The same for equal keys in every process, which `str` of a dict or an object is not."""
        if key is None or type(key) in (str, int) or type(key).__module__ == "uuid":
            is_plain = key is None or not hide_credentials({"": key})[1]
            return (None if key is None else str(key)) if is_plain else fingerprint([str(key)])
        where = f"the key of {self.name}()", scope.attempt.node.name
        return digest(encode(scope.codec, key, *where))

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


def is_closure(function: Any) -> bool:
    """Whether a task is wrapping a function that can read the task's variables."""
    carries = isinstance(function, functools.partial) or getattr(function, "__closure__", None)
    return CURRENT.get() is not None and bool(carries) and not inspect.ismethod(function)


def describe(function: Callable[..., Any], name: str | None, **options: Any) -> Effect:
    label = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{label} is a generator, whose result cannot be logged. Return a list.")
    try:
        signature = signature_of(function)
    except ValueError:
        signature = None
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"The name of {label} must be text that is not empty, not {name!r}.")
    if name is None and isinstance(function, functools.partial):
        raise TypeError(
            "A partial has no name, and its bound arguments are not logged. Give it a name= that"
            " says what they are, or mark the function itself and bind the arguments afterwards."
        )
    parameters = signature.parameters if signature else {}
    # As they are now: a function may keep a tally or a cache in a default of its own.
    defaults = {
        p.name: p.default.copy() if type(p.default) in (list, dict, set) else p.default
        for p in parameters.values()
        if p.default is not p.empty
    }
    options |= {"function": function, "defaults": defaults, "is_closure": is_closure(function)}
    effect = Effect(
        name or label, signature, origin=None if name else place_of(function), **options
    )
    is_open = not signature or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not is_open and (unknown := [n for n in effect.ignore if n not in (*parameters, *SELF)]):
        raise TypeError(f"{label} has no argument {unknown[0]!r} to ignore: {list(parameters)}.")
    if isinstance(key := effect.key, str) and key in parameters:
        raise TypeError(
            f"key={key!r} is a constant, so every call of {label} would count as the first. To tell"
            f" calls apart by that argument, write key=lambda {', '.join(parameters)}: {key}."
        )
    return effect

"""State schemas: from a TypedDict, dataclass, attrs or pydantic class to channels, and back."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Final, TypeAlias, get_args, get_origin

import attrs
from typing_extensions import is_typeddict

from eventpregel.core import structs
from eventpregel.core.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from eventpregel.core.commands import Interrupt, Overwrite, Send
from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.hints import (
    class_hints,
    is_pydantic,
    members,
    signature_of,
    substitute,
    unalias,
    unwrap,
)
from eventpregel.core.joins import is_join
from eventpregel.core.values.trees import TAG
from eventpregel.runtime import bridge
from eventpregel.runtime.program import InputSpec, Items

ROOT: Final = "__root__"
Channel: TypeAlias = BaseChannel[Any, Any, Any]


@structs.frozen
class Managed:
    """Marks a key that the engine computes from the number of steps that remain."""

    compute: Callable[[int], Any]


def _is_last(remaining: int) -> bool:
    return remaining == 1


RemainingSteps: TypeAlias = Annotated[int, Managed(int)]
IsLastStep: TypeAlias = Annotated[bool, Managed(_is_last)]


@structs.frozen
class Schema:
    source: Any
    channels: Mapping[str, Channel]
    reads: InputSpec


def _field_names(cls: Any) -> list[str] | None:
    """None for a type that has no fields."""
    if not isinstance(cls, type):
        return None
    if is_pydantic(cls):
        return list(cls.model_fields)  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls) if field.init]
    if is_typeddict(cls) or issubclass(cls, dict | tuple):
        return list(_hints(cls)) or ([] if is_typeddict(cls) else None)
    return None


def has_keys(hint: Any) -> bool:
    return _field_names(get_origin(hint) or hint) is not None


@contextmanager
def _resolving(schema: Any) -> Iterator[None]:
    try:
        yield
    except NameError as error:
        rebuild = ", or call model_rebuild() once it is defined" if is_pydantic(schema) else ""
        raise NameError(
            f"Cannot read the annotations of {getattr(schema, '__name__', schema)}: {error}. Define"
            f" that name at the top of its module, before the graph is built{rebuild}."
        ) from None


def _hints(cls: type) -> dict[str, Any]:
    with _resolving(cls):
        return class_hints(cls)


def read_schema(source: Any) -> Schema:
    with _resolving(source):
        source = unalias(source)
    cls = source if get_origin(source) is Annotated else get_origin(source) or source
    names = _field_names(cls)
    is_plain_class = names is None and isinstance(cls, type) and bool(_hints(cls))
    if is_plain_class:  # Its annotations name the keys, and nodes get a dict.
        names = list(_hints(cls))
    if names is None:
        if not (isinstance(cls, type) or get_origin(source) or source is Any):
            raise TypeError(
                f"A state schema is a class, such as a TypedDict or a dataclass, not {source!r}."
            )
        with _resolving(source):
            return Schema(source, {ROOT: _channel(ROOT, source)}, InputSpec([ROOT], bare=True))
    hints = _hints(cls)
    arguments = dict(zip(getattr(cls, "__parameters__", ()), get_args(source), strict=False))
    channels, managed = {}, {}
    for name in names:
        if name in (TAG, "__interrupt__") or is_join(name):
            raise ValueError(f"{name!r} is reserved, and cannot be a key of {cls.__name__}.")
        hint = substitute(hints.get(name, Any), arguments)
        with _resolving(cls):
            if marks := [mark for mark in _type_and_marks(hint)[1] if isinstance(mark, Managed)]:
                managed[name] = marks[0].compute
            else:
                channels[name] = _channel(name, hint)
    build = None if is_plain_class else _builder(cls)
    return Schema(source, channels, InputSpec(list(channels), False, build, managed))


def _type_and_marks(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """`unwrap`, with LangGraph's channels and managed values as ours."""
    typ, marks = unwrap(hint)
    if marks and (langgraph := bridge.langgraph("channels")) is not None:
        marks = tuple(langgraph.as_mark(mark, typ) for mark in marks)
    return typ, marks


def _is_rule(mark: Any) -> bool:
    """Whether this `Annotated` metadata is a channel, a class of channels or a reducer."""
    if isinstance(kind := get_origin(mark) or mark, type):
        return issubclass(kind, BaseChannel)
    return isinstance(mark, BaseChannel) or callable(mark)


def _has_rule(hint: Any) -> bool:
    typ, marks = _type_and_marks(hint)
    return any(map(_is_rule, marks)) or any(map(_has_rule, members(typ)))


def _channel(name: str, hint: Any) -> Channel:
    typ, marks = _type_and_marks(hint)
    rule = next(filter(_is_rule, marks), None)
    if rule is None:
        if _has_rule(typ):
            raise TypeError(
                f"The key {name!r} has a reducer on one member of a union, but a key merges all its"
                " writes in one way. Put it around the whole: Annotated[A | B, reducer]."
            )
        return LastValue(typ)
    if isinstance(rule, BaseChannel):
        return rule
    if isinstance(kind := get_origin(rule) or rule, type):
        channel: Channel = kind(typ)
        return channel
    _check_reducer(name, rule)
    return BinaryOperatorAggregate(typ, rule)


def _check_reducer(name: str, reducer: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(reducer):
        raise ValueError(f"The reducer of {name!r} is async. Reducers are plain, pure functions.")
    try:
        signature = signature_of(reducer)
    except ValueError:  # some builtins, such as max
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise ValueError(
            f"The reducer of {name!r} takes {signature}. It must take (old, new)."
        ) from None


def _builder(cls: Any) -> Callable[[dict[str, Any]], Any] | None:
    if issubclass(cls, dict):
        return None
    if is_pydantic(cls):
        aliased = any(field.validation_alias for field in cls.model_fields.values())
        if aliased:
            from eventpregel.codec.models import validate_by_name

            return lambda state: validate_by_name(cls, state)
    elif attrs.has(cls):
        aliases = {field.name: field.alias for field in attrs.fields(cls)}
        return lambda state: cls(**{aliases[key]: value for key, value in state.items()})
    return lambda state: cls(**state)


def same_rule(one: Channel, other: Channel) -> bool:
    """Whether two schemas mean the same channel for a key."""
    if type(one) is not type(other):
        return False
    if not isinstance(one, BinaryOperatorAggregate):
        return True
    ours, theirs = one.operator, other.operator  # type: ignore[attr-defined]
    lambdas = all(getattr(f, "__name__", "") == "<lambda>" for f in (ours, theirs))
    return lambdas or bool(ours == theirs)


def items_of(update: Any) -> Items:
    """The keys and values in an update to a state that has keys."""
    if isinstance(update, Mapping):
        return update.items()
    if update is None:
        return ()
    cls = type(update)
    if is_pydantic(cls):
        # A field left at a default of None was not meant, and must not erase the state's value.
        given, fields = update.model_fields_set, cls.model_fields
        values = ((name, getattr(update, name)) for name in fields)
        return [
            (name, value)
            for name, value in values
            if value is not None or name in given or fields[name].default is not None
        ]
    if cls not in (Interrupt, Overwrite, Send) and (names := _field_names(cls)) is not None:
        return [(name, getattr(update, name)) for name in names]
    if isinstance(update, list | tuple) and all(
        type(pair) is tuple and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    ):
        return update
    raise InvalidUpdateError(
        f"{update!r:.80}, which is not an update. Give a dict of state keys, a Command or None."
    )


def root_items(update: Any) -> Items:
    """An update to a state that is one value."""
    return () if update is None else [(ROOT, update)]

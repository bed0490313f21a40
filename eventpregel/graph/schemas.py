"""State schemas: from a TypedDict, dataclass, attrs or pydantic class to channels, and back."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Final, NotRequired, Required, TypeAlias, get_args, get_origin

import attrs
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from eventpregel.codec.models import validate_by_name
from eventpregel.core.barrier import Check, Rejected
from eventpregel.core.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from eventpregel.core.commands import Interrupt, Overwrite, Send
from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.joins import is_join
from eventpregel.core.values.trees import TAG, Codec, Tree
from eventpregel.runtime import bridge
from eventpregel.runtime.program import InputSpec, Items

ROOT: Final = "__root__"
Channel: TypeAlias = BaseChannel[Any, Any, Any]


@attrs.frozen
class Managed:
    """Marks a key that the engine computes from the number of steps that remain."""

    compute: Callable[[int], Any]


def _is_last(remaining: int) -> bool:
    return remaining == 1


RemainingSteps: TypeAlias = Annotated[int, Managed(int)]
IsLastStep: TypeAlias = Annotated[bool, Managed(_is_last)]


@attrs.frozen
class Schema:
    source: Any
    channels: Mapping[str, Channel]
    reads: InputSpec


def _is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_fields") and hasattr(cls, "model_validate")


def _field_names(cls: Any) -> list[str] | None:
    """None for a type that has no fields."""
    if not isinstance(cls, type):
        return None
    if _is_pydantic(cls):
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


def _hints(cls: type) -> dict[str, Any]:
    if _is_pydantic(cls):
        fields = cls.model_fields  # type: ignore[attr-defined]
        return {name: field.rebuild_annotation() for name, field in fields.items()}
    try:
        return get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise NameError(
            f"Cannot read the annotations of {cls.__name__}: {error}. Define that name at the"
            " top of its module, where the annotation can find it."
        ) from None


def read_schema(source: Any) -> Schema:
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
        return Schema(source, {ROOT: _channel(ROOT, source)}, InputSpec([ROOT], bare=True))
    hints = _hints(cls)
    channels, managed = {}, {}
    for name in names:
        if name in (TAG, "__interrupt__") or is_join(name):
            raise ValueError(f"{name!r} is reserved, and cannot be a key of {cls.__name__}.")
        hint = _bare(hints.get(name, Any))
        marks = [mark for mark in _marks(hint) if isinstance(mark, Managed)]
        if marks:
            managed[name] = marks[0].compute
        else:
            channels[name] = _channel(name, hint)
    build = None if is_plain_class else _builder(cls)
    return Schema(source, channels, InputSpec(list(channels), False, build, managed))


def _bare(hint: Any) -> Any:
    while get_origin(hint) in (Required, NotRequired, ReadOnly):
        hint = get_args(hint)[0]
    return hint


def _marks(hint: Any) -> tuple[Any, ...]:
    """The `Annotated` metadata of a hint, outermost first."""
    if get_origin(hint) is not Annotated:
        return ()
    inner, *marks = get_args(hint)
    if (langgraph := bridge.langgraph("channels")) is not None:
        marks = [langgraph.as_mark(mark, inner) for mark in marks]
    return (*reversed(marks), *_marks(_bare(inner)))


def _channel(name: str, hint: Any) -> Channel:
    typ = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    for mark in _marks(hint):
        if isinstance(mark, BaseChannel):
            return mark
        if isinstance(kind := get_origin(mark) or mark, type):
            if issubclass(kind, BaseChannel):
                return kind(typ)
        elif callable(mark):
            _check_reducer(name, mark)
            return BinaryOperatorAggregate(typ, mark)
    return LastValue(typ)


def _check_reducer(name: str, reducer: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(reducer):
        raise ValueError(f"The reducer of {name!r} is async. Reducers are plain, pure functions.")
    try:
        signature = inspect.signature(reducer)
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
    if _is_pydantic(cls):
        aliased = any(field.validation_alias for field in cls.model_fields.values())
        if aliased:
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
    if _is_pydantic(cls):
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


def write_check(schema: Schema) -> Check | None:
    """For a pydantic state: refuse invalid writes at the barrier, before they reach the state."""
    build, keys = schema.reads.build, schema.reads.keys
    if build is None or not _is_pydantic(get_origin(schema.source) or schema.source):
        return None
    from pydantic import ValidationError

    managed = {key: compute(0) for key, compute in schema.reads.managed.items()}

    def check(values: Mapping[str, Tree], changed: Collection[str], codec: Codec) -> None:
        written = [key for key in changed if key in schema.channels]
        if not written:
            return
        try:
            build({key: codec.decode(values[key]) for key in keys if key in values} | managed)
        except ValidationError as error:
            # A field may still be missing: only a node that reads the whole model needs it.
            faults = [e["loc"] for e in error.errors() if e["type"] != "missing" or e["loc"][1:]]
            named = [key for key in written if any(loc[:1] in ((), (key,)) for loc in faults)]
            if named:
                raise Rejected(error, named) from None

    return check

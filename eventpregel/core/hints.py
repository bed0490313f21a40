"""Reading annotations, in every spelling that Python has had for them.

An annotation may be an object, a string, or (from Python 3.14) code that runs when it is first
read. Any of the last two may name something that exists only for type checkers. That is harmless
on a function, so such a hint is left out. On a key of the state it may hide a reducer, so
`class_hints` and `unwrap` raise `NameError`.
"""

import functools
import inspect
import sys
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Final, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import ReadOnly, get_type_hints

_QUALIFIERS: Final = (Required, NotRequired, ReadOnly, typing.Final)

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        """`inspect.signature`, whatever the annotations name."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def _written(owner: Any) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

else:
    signature_of = inspect.signature
    _written = inspect.get_annotations


def is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_fields") and hasattr(cls, "model_validate")


def _globals_of(thing: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    return getattr(thing, "__globals__", None) or getattr(module, "__dict__", {})


def _resolve(hint: Any, owner: Any, *, extras: bool = True) -> Any:
    """Evaluate the strings in a hint, where its function, class or alias was defined."""
    parameters = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
    own = {**vars(owner)} if isinstance(owner, type) else {}
    if isinstance(owner, type) or _is_alias(owner):
        own[owner.__name__] = owner
    holder = type("Holder", (), {"__annotations__": {"hint": hint}})
    names = _globals_of(owner)
    return get_type_hints(holder, names, ChainMap(parameters, names, own), extras)["hint"]


def _annotations(owner: Any) -> dict[str, Any]:
    try:
        return _written(owner)
    except Exception:  # An annotation may be any expression at all.
        return {}


def _resolvable(owner: Any, *, extras: bool = False) -> dict[str, Any]:
    """One at a time, so that a hint that cannot be resolved hides no other."""
    hints = {}
    for name, hint in _annotations(owner).items():
        with suppress(Exception):
            hints[name] = unalias(_resolve(hint, owner, extras=extras))
    return hints


def function_hints(function: Any, *, extras: bool = False) -> dict[str, Any]:
    """Those that can be resolved. With `extras`, `Annotated` is kept."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    return _resolvable(function, extras=extras)


def known_field_hints(cls: type) -> list[Any]:
    """The hints of a class and of its bases, as far as they can be resolved."""
    if isinstance(fields := getattr(cls, "__pydantic_fields__", None), dict):
        return [field.annotation for field in fields.values()]
    return [h for base in cls.__mro__ for h in (_annotations(base) | _resolvable(base)).values()]


def class_hints(cls: Any, *, extras: bool = True) -> dict[str, Any]:
    """The hint of every field. With `extras`, `Annotated` is kept."""
    if not is_pydantic(cls):
        return get_type_hints(cls, include_extras=extras)
    # Pydantic puts off a name that was not yet defined, and the field's metadata with it.
    if cls.model_fields:  # `BaseModel` itself cannot be rebuilt.
        cls.model_rebuild(raise_errors=False)
    return {
        name: _resolve(field.rebuild_annotation(), cls, extras=extras)
        for name, field in cls.model_fields.items()
    }


def _is_alias(hint: Any) -> bool:
    return type(hint).__name__ == "TypeAliasType"  # from typing, or from typing_extensions


def substitute(hint: Any, arguments: Mapping[Any, Any]) -> Any:
    """The hint with `arguments` in place of its type variables."""
    if isinstance(hint, typing.TypeVar):
        return arguments.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    if any(each in arguments for each in variables):
        with suppress(TypeError):  # variadic, so its arguments do not pair off
            return hint[tuple(arguments.get(each, each) for each in variables)]
    return hint


def unalias(hint: Any) -> Any:
    """What a `type` statement stands for. Any other hint is returned as it is."""
    seen = []
    while _is_alias(alias := get_origin(hint) or hint) and hint not in seen:
        seen.append(hint)
        arguments = dict(zip(alias.__type_params__, get_args(hint), strict=False))
        hint = substitute(_resolve(alias.__value__, alias), arguments)
    return hint


def members(hint: Any) -> list[Any]:
    """The members of a union, None aside. Any other hint has none."""
    is_union = get_origin(hint) in (Union, UnionType)
    return [each for each in get_args(hint) if each is not NoneType] if is_union else []


def unwrap(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A hint's type, and the `Annotated` metadata around that, outermost first."""
    hint = unalias(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        typ, marks = unwrap(arguments[0])
        return typ, (*reversed(arguments[1:]), *marks)
    if origin in _QUALIFIERS:
        return unwrap(arguments[0])
    inner = [hint.__supertype__] if isinstance(hint, typing.NewType) else members(hint)
    if len(inner) == 1 and (found := unwrap(inner[0]))[1]:
        return found
    return hint, ()

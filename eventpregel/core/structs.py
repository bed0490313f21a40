"""attrs' `define` and `frozen`, but quicker to import.

attrs compiles a `__repr__`, an `__eq__` and a `__hash__` for each class. For all of ours, that
would be a tenth of the time from start to first result, so these classes share one of each.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import attrs


@cache
def field_getter(cls: Any) -> Callable[[Any], Any]:
    return attrgetter(*attrs.fields_dict(cls))


def _repr(self: Any) -> str:
    fields = (
        f"{each.name}={getattr(self, each.name)!r}"
        for each in attrs.fields(type(self))
        if each.repr
    )
    return f"{type(self).__name__}({', '.join(fields)})"


def _eq(self: Any, other: object) -> Any:
    fields = field_getter(self.__class__)
    return fields(self) == fields(other) if other.__class__ is self.__class__ else NotImplemented


def _hash(self: Any) -> int:
    return hash(field_getter(self.__class__)(self))


def _decorate(decorator: Any, cls: Any = None, /, *, eq: bool = True, **options: Any) -> Any:
    if cls is None:
        return partial(_decorate, decorator, eq=eq, **options)
    cls.__repr__ = _repr
    if eq:
        cls.__eq__, cls.__hash__ = _eq, _hash if decorator is attrs.frozen else None
    return decorator(cls, repr=False, eq=False, **options)


if TYPE_CHECKING:
    from attrs import define as define
    from attrs import frozen as frozen
else:
    define, frozen = partial(_decorate, attrs.define), partial(_decorate, attrs.frozen)

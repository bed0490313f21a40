"""Which writer takes a class, and which reader a tag."""

from enum import Enum
from functools import cache
from typing import Any, Final

from eventpregel.core.foreign import Foreign
from eventpregel.core.trees import Tree
from eventpregel.log.codec import arrays, basics, exceptions, objects
from eventpregel.log.codec.decoder import Reader
from eventpregel.log.codec.encoder import Encoder, Writer, in_parts, whole
from eventpregel.log.codec.faults import REGISTER, Refusal
from eventpregel.log.codec.registry import per_class

_STANDARD_MODULES: Final = ("datetime", "decimal", "fractions", "pathlib", "uuid", "zoneinfo")
_READERS: Final[dict[str, Reader]] = {
    **basics.READERS,
    **objects.READERS,
    "error": exceptions.read,
    "numpy": arrays.read,
}


@per_class
def writer_for(cls: type) -> Writer:
    if converter := objects.converter_of(cls):
        return whole(objects.custom_writer(cls, converter))
    if writer := basics.WRITERS.get(cls):
        return in_parts(writer)
    if issubclass(cls, BaseException):
        return _write_error
    return whole(_object_writer(cls) or _refuse)


def _object_writer(cls: type) -> Writer | None:
    if issubclass(cls, Enum):
        return objects.enum_writer(cls)
    if str(cls.__module__).partition(".")[0] in _STANDARD_MODULES:
        from eventpregel.log.codec import standard

        if cls in standard.WRITERS:
            return standard.WRITERS[cls]
    if arrays.is_numpy(cls):
        return arrays.write
    layout = objects.layout_of(cls)
    return layout.write if layout else None


def _write_error(encoder: Encoder, error: BaseException, depth: int) -> Tree:
    # A copy would lose its traceback, so an error is shared where that is allowed.
    return Foreign(error) if encoder.classes is None else exceptions.write(encoder, error, depth)


def _refuse(encoder: Encoder, value: Any, depth: int) -> Tree:
    cls = type(value)
    if base := next((base for base in cls.__mro__ if base in basics.WRITERS), None):
        name = base.__name__
        reason = f"a subclass of {name} can hold more than its {name}. Write a plain {name}, or"
    elif hasattr(cls, "__del__") or callable(value):
        reason = "it is code or a resource, not data. Pass it in the run's `context`, or"
    else:
        reason = "its class is not one that can be stored. Write plain data or a dataclass, or"
    raise Refusal(value, f"{reason} {REGISTER}.")


@cache
def reader_for(tag: str) -> Reader:
    if tag in _READERS:
        return _READERS[tag]
    from eventpregel.log.codec import standard

    if tag in standard.READERS:
        return standard.READERS[tag]
    raise ValueError(f"the tag {tag!r} is unknown; a newer eventpregel may have written it")

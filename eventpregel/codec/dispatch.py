"""Which writer takes a class, and which reader a tag.

All but the basic ones are imported on first use, as most programs need few of them.
"""

from enum import Enum
from functools import cache
from typing import Any, Final

from eventpregel.codec import basics
from eventpregel.codec.decoder import Reader
from eventpregel.codec.encoder import Encoder, Writer, in_parts, whole
from eventpregel.codec.faults import REGISTER, Refusal, expect
from eventpregel.codec.registry import BY_CLASS, per_class
from eventpregel.core.errors import LogError
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import Tree

_STANDARD_MODULES: Final = ("datetime", "decimal", "fractions", "pathlib", "uuid", "zoneinfo")


@per_class
def writer_for(cls: type) -> Writer:
    registration = BY_CLASS.get(cls)
    if cls in basics.WRITERS and not (registration and registration.encode):
        return in_parts(basics.WRITERS[cls])
    from eventpregel.codec import objects

    if converter := objects.converter_of(cls):
        return whole(objects.custom_writer(cls, converter))
    if issubclass(cls, BaseException):
        return _write_error
    if issubclass(cls, Enum):
        return whole(objects.enum_writer(cls))
    layout = objects.layout_of(cls)
    return whole(layout.write if layout else _library_writer(cls) or _refuse)


def _library_writer(cls: type) -> Writer | None:
    package = str(cls.__module__).partition(".")[0]
    if package in _STANDARD_MODULES:
        from eventpregel.codec import standard

        return standard.WRITERS.get(cls)
    if package == "numpy":
        from eventpregel.codec import arrays

        return arrays.write if arrays.is_numpy(cls) else None
    return None


def _write_error(encoder: Encoder, error: BaseException, depth: int) -> Tree:
    from eventpregel.codec import exceptions

    # A copy would lose its traceback, so an error is shared where that is allowed.
    return (
        SharedObject(error) if encoder.classes is None else exceptions.write(encoder, error, depth)
    )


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
    if tag in basics.READERS:
        return basics.READERS[tag]
    from eventpregel.codec import arrays, exceptions, objects

    readers = {**objects.READERS, "error": exceptions.read, "numpy": arrays.read}
    if tag in readers:
        return readers[tag]
    from eventpregel.codec import standard

    if tag in standard.READERS:
        return standard.READERS[tag]
    raise LogError(
        f"A stored value has the tag {expect(str, tag)!r}, which is new. Upgrade eventpregel."
    )

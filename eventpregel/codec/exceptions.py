"""Errors: always stored, and rebuilt without `__init__`, whose signature can be anything."""

import re
import sys
from contextlib import suppress
from typing import Any, Final

from eventpregel.codec.classes import REBUILT
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder, is_text
from eventpregel.codec.faults import MAX_DEPTH, MAX_SIZE, Refusal, expect, too_deep, too_large
from eventpregel.codec.layouts import slots_of, state_of
from eventpregel.codec.registry import default_name, name_of, per_class
from eventpregel.codec.standins import StoredError, StoredObject
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import TAG, Tree

_LONGEST_MESSAGE: Final = 1_000_000
_LARGEST_PART: Final = 8 * 1024 * 1024
_VALIDATION_ERROR: Final = "pydantic_core._pydantic_core:ValidationError"
_FIXED_TEXT: Final = "_eventpregel_message"
_KEPT_HEADERS: Final = re.compile("retry|rate-?limit|request-id", re.IGNORECASE)
_IMPLIED_BASES: Final = (Exception, BaseException)


def _printable(text: str) -> str:
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def _message_of(error: BaseException) -> str:
    try:
        return _printable(str(error))
    except Exception:
        return f"<unprintable {type(error).__name__}>"


@per_class
def _slots_of(cls: type) -> dict[str, Any]:
    """Where built-in errors keep the likes of `errno`, apart from what is stored otherwise."""
    left_out = [
        BaseException.__dict__["__suppress_context__"],
        AttributeError.__dict__["obj"],  # Any object at all, and no part of the error.
        *(BaseExceptionGroup.__dict__[name] for name in ("message", "exceptions")),
    ]
    return {name: slot for name, slot in slots_of(cls).items() if slot not in left_out}


def write(encoder: Encoder, error: BaseException, depth: int) -> Tree:
    if isinstance(error, StoredError):
        return error._tree or {
            TAG: "error",
            "type": _printable(error.type_name),
            "message": _message_of(error),
        }
    cls: Any = vars(type(error)).get(REBUILT, type(error))
    tree: dict[str, Tree] = {TAG: "error", "type": name_of(cls), "message": _message_of(error)}
    if encoder.classes is None:
        return tree | {"error": SharedObject(error)}
    if depth >= MAX_DEPTH:
        raise too_deep()
    if id(error) in encoder.open_errors:
        raise Refusal(error, "it contains itself.")
    encoder.charge(len(tree["message"]) + 40)
    encoder.classes.note(tree["type"], cls)
    outer = encoder.open_errors
    encoder.open_errors = (*outer, id(error))
    try:
        return tree | _parts(encoder, error, cls, depth + 1)
    finally:
        encoder.open_errors = outer


def _parts(encoder: Encoder, error: BaseException, cls: type, depth: int) -> dict[str, Tree]:
    def part(value: Any) -> Tree:
        return _encode_or_describe(encoder, value, depth)

    slots = _slots_of(cls)
    args = BaseException.__dict__["args"].__get__(error)
    grouped: tuple[BaseException, ...] = ()
    if isinstance(error, BaseExceptionGroup):
        args, grouped = (error.message,), error.exceptions
    parts: dict[str, Tree] = {
        "bases": [
            name_of(base)
            for base in cls.__mro__[1:]
            if issubclass(base, BaseException) and base not in _IMPLIED_BASES
        ],
        "args": [part(arg) for arg in args],
        "attributes": {
            name: part(item)
            for name, item in state_of(error, slots).items()
            if type(name) is str and name not in (TAG, _FIXED_TEXT) and is_text(name)
            if item is not None or name not in slots or _is_declared(slots[name])
        },
        "errors": [part(member) for member in grouped],
        "cause": error.__cause__ is not None and part(error.__cause__),
    }
    if default_name(cls) == _VALIDATION_ERROR:
        parts["validation"] = _validation_details(encoder, error, depth)
    return {key: content for key, content in parts.items() if content}


def _is_declared(slot: Any) -> bool:
    """A built-in error shows an empty slot as None, but prints differently if it is set to it."""
    return "__slots__" in vars(slot.__objclass__)


def _encode_or_describe(encoder: Encoder, value: Any, depth: int) -> Tree:
    size = encoder.size
    with suppress(Exception):
        tree = encoder.encode(value, depth)
        # An error must always fit in an event, beside whatever else is there.
        if encoder.size - size < _LARGEST_PART and encoder.size < MAX_SIZE // 2:
            return tree
    if encoder.has_reused:
        raise too_large()  # It may fit after all, which the codec's next, exact walk will tell.
    encoder.size = size
    return {TAG: "described", "type": name_of(type(value)), "v": _response_fields(value)}


def _response_fields(value: Any) -> dict[str, Tree]:
    """What handlers ask of an HTTP response. Its request and other headers may hold secrets."""
    fields: dict[str, Tree] = {}
    with suppress(Exception):
        if type(value).__name__ == "Response":
            fields["status_code"] = int(value.status_code)
            fields["headers"] = {
                _printable(name.lower()): _printable(text)
                for name, text in value.headers.items()
                if _KEPT_HEADERS.search(name)
            }
            if type(vars(value).get("_content")) is bytes:  # Else reading it would do I/O.
                fields["text"] = _printable(value.text)
    return fields


def _validation_details(encoder: Encoder, error: Any, depth: int) -> Tree:
    shows_input = "input_value=" in _message_of(error)
    lines = [
        {name: _encode_or_describe(encoder, item, depth + 1) for name, item in line.items()}
        for line in error.errors(include_url=False, include_input=shows_input)
    ]
    return {"title": _printable(error.title), "lines": lines}


def read(decoder: Decoder, tree: Tree) -> BaseException:
    name, message = expect(str, tree["type"]), expect(str, tree["message"])
    if type(carried := tree.get("error")) is SharedObject:
        return carried.value  # type: ignore[no-any-return]
    # An error is served even if some value in it has lost its class.
    decoder = Decoder(decoder.reader_for, decoder.classes, lenient=True)
    args = tuple(decoder.items(tree.get("args", [])))
    attributes = decoder.fields(tree.get("attributes", {}))
    members = [_as_error(member) for member in decoder.items(tree.get("errors", []))]
    details = decoder.decode(tree.get("validation"))
    error: BaseException | None = None
    cls = decoder.classes.find(name)
    if cls is not None and issubclass(cls, BaseException) and not issubclass(cls, StoredError):
        with suppress(Exception):
            if details and default_name(cls) == _VALIDATION_ERROR:
                error = _validation_error(cls, details)
            else:
                error = _rebuild(cls, message, args, attributes, members)
    if error is None:
        error = _stand_in(decoder, tree, attributes)
    if "cause" in tree:
        cause = _as_error(decoder.decode(tree["cause"]))
        BaseException.__dict__["__cause__"].__set__(error, cause)
    return error


def _as_error(value: Any) -> BaseException:
    if isinstance(value, BaseException):
        return value
    return StoredError(expect(StoredObject, value).type_name, "")


def _rebuild(
    cls: type, message: str, args: tuple[Any, ...], attributes: dict[str, Any], members: list[Any]
) -> BaseException:
    error = _assemble(cls, args, attributes, members)
    if _message_of(error) != message and len(args) == 1 and type(args[0]) is StoredObject:
        error = _assemble(cls, (message,), attributes, members)
    if _message_of(error) != message:
        # Its text came from something that was not stored.
        with suppress(Exception):
            error = _assemble(_with_fixed_text(cls), args, attributes, members)
            vars(error)[_FIXED_TEXT] = message
    return error


def _assemble(
    cls: Any, args: tuple[Any, ...], attributes: dict[str, Any], members: list[Any]
) -> BaseException:
    error: BaseException
    if members:
        args = (args[0], members)
        error = BaseExceptionGroup.__new__(cls, *args)
    else:
        error = _blank(cls)
    BaseException.__dict__["args"].__set__(error, args)
    _restore(error, attributes)
    return error


def _blank(cls: Any) -> BaseException:
    native = cls
    while native.__module__ != "builtins" or "__new__" not in vars(native):
        native = native.__base__
    return native.__new__(cls)  # type: ignore[no-any-return]


def _restore(error: BaseException, attributes: dict[str, Any]) -> None:
    slots = _slots_of(type(error))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(error, item)
        else:
            vars(error)[name] = item


@per_class
def _with_fixed_text(cls: type) -> type:
    namespace = {
        REBUILT: cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda self: vars(self).get(_FIXED_TEXT, ""),
    }
    return type(cls.__name__, (cls,), namespace)


@per_class
def _stand_in_class(base: type) -> type:
    namespace = {REBUILT: StoredError, "__module__": StoredError.__module__}
    return type("StoredError", (StoredError, base), namespace)


def _stand_in(decoder: Decoder, tree: Tree, attributes: dict[str, Any]) -> BaseException:
    """A StoredError that is also an instance of the nearest base class that is loaded."""
    error: Any = StoredError.__new__(StoredError)
    for name in expect(list, tree.get("bases", [])):
        base = decoder.classes.find(expect(str, name))
        if base is not None and issubclass(base, Exception):
            with suppress(Exception):
                candidate: Any = _blank(_stand_in_class(base))
                _restore(candidate, attributes)
                StoredError.__init__(candidate, tree["type"], tree["message"])
                error = candidate
                break
    else:
        vars(error).update(attributes)
        StoredError.__init__(error, tree["type"], tree["message"])
    error._tree = tree
    return error  # type: ignore[no-any-return]


def _validation_error(cls: Any, details: dict[str, Any]) -> Any:
    """Pydantic's class is written in Rust, and can only be made from its lines."""
    core = sys.modules["pydantic_core"]
    lines = []
    for line in details["lines"]:
        kind, context = line["type"], line.get("ctx")
        known = False
        with suppress(Exception):
            known = core.PydanticKnownError(kind, context).message() == line["msg"]
        if not known:
            kind = core.PydanticCustomError(kind, line["msg"], context)
        lines.append({"input": None, **line, "type": kind})
    hidden = not any("input" in line for line in details["lines"])
    return cls.from_exception_data(details["title"], lines, hide_input=hidden)

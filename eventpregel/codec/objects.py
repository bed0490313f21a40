"""Tags that name a class: data classes, enums, and classes with `encode` and `decode`."""

from collections.abc import Callable
from enum import Enum, Flag
from typing import Any, Final

from eventpregel.codec.decoder import Decoder, Reader
from eventpregel.codec.encoder import Encoder, Writer
from eventpregel.codec.faults import REGISTER, Misfit, Refusal, expect
from eventpregel.codec.layouts import Layout, plain_layout
from eventpregel.codec.models import model_layout, parametrised_as, read_hint
from eventpregel.codec.registry import BY_CLASS, Registration, default_name, name_of, per_class
from eventpregel.core.commands import Command
from eventpregel.core.values.shared_objects import SharedObject
from eventpregel.core.values.trees import Tree

_URLS: Final = ("pydantic.networks:AnyUrl", "pydantic.networks:_BaseMultiHostUrl")
_TEXTS: Final = (
    "langchain_core.messages.base:TextAccessor",
    "pydantic_core._pydantic_core:Url",
    *(f"ipaddress:IPv{n}{kind}" for n in "46" for kind in ("Address", "Interface", "Network")),
)


@per_class
def layout_of(cls: type) -> Layout | None:
    return model_layout(cls) or plain_layout(cls)


@per_class
def converter_of(cls: type) -> Registration | None:
    """The user's functions for a class, or ours for one that libraries slip into plain data."""
    registration = BY_CLASS.get(cls)
    if registration and registration.encode:
        return registration
    name = default_name(cls)
    if name == "pydantic_core._pydantic_core:TzInfo":
        return Registration(name, lambda zone: int(zone.utcoffset(None).total_seconds()), cls)
    is_url = cls.__module__ == "pydantic.networks" and any(
        default_name(base) in _URLS for base in cls.__mro__
    )
    if is_url or name in _TEXTS:
        return Registration(name, lambda value: str.__str__(str(value)), cls)
    return None


def custom_writer(cls: type, converter: Registration) -> Writer:
    carried = SharedObject(cls)
    encode: Any = converter.encode

    def write(encoder: Encoder, value: Any, depth: int) -> Tree:
        try:
            plain = encode(value)
        except Exception as error:
            raise Refusal(value, f"its registered `encode` raised {error!r}.") from error
        return encoder.typed("custom", converter.name, carried, encoder.inner(value, plain, depth))

    return write


def _read_custom(decoder: Decoder, tree: Tree) -> Any:
    content = tree["v"]
    cls = decoder.class_of(tree)
    converter = converter_of(cls) if cls else None
    if converter is None or converter.decode is None:
        raise Misfit(f"its class is not loaded, or not registered. Import it, or {REGISTER}.")
    value = _or_misfit(converter.decode, decoder.decode(content), "its registered `decode`")
    if type(value) is not cls:
        raise Misfit(f"its registered `decode` returned a {type(value).__name__}.")
    return value


def _or_misfit(function: Callable[[Any], Any], argument: Any, what: str) -> Any:
    try:
        return function(argument)
    except Exception as error:
        raise Misfit(f"{what} raised {error!r}.") from error


def enum_writer(cls: type[Enum]) -> Writer:
    carried, name = SharedObject(cls), name_of(cls)

    def write(encoder: Encoder, member: Enum, depth: int) -> Tree:
        if not isinstance(member, Flag) and cls.__members__.get(member._name_) is not member:
            raise Refusal(member, "it is not one of its enum's named members. Write its value.")
        fields = {"name": encoder.encode(member._name_, depth)}
        if type(member._value_) in (str, int, float, bool):
            fields["value"] = encoder.encode(member._value_, depth)
        return encoder.typed("enum", name, carried, fields)

    return write


def _read_enum(decoder: Decoder, tree: Tree) -> Enum:
    fields = decoder.fields(tree["v"])
    cls = _class_of(decoder, tree)
    if not issubclass(cls, Enum):
        raise Misfit("the class is no longer an enum.")
    if "dumped" in tree:  # Imported, with nothing but its value.
        found: Enum = _or_misfit(cls, fields["value"], "looking up its value")
        return found
    name = fields["name"]
    member = cls.__members__.get(name)
    if member is None and issubclass(cls, Flag):
        combined = _or_misfit(cls, expect(int, fields["value"]), "combining its flags")
        if set(str(getattr(combined, "name", "")).split("|")) == set(str(name).split("|")):
            member = combined
    if member is None:
        raise Misfit(f"the enum no longer has the member {name!r}. Keep that name as an alias.")
    return member


def _read_object(decoder: Decoder, tree: Tree) -> Any:
    cls = None if "generic" in tree else decoder.class_of(tree)
    layout = layout_of(cls or _class_of(decoder, tree))
    if layout is None:
        raise Misfit("the class of that name is not a data class.")
    return layout.read(decoder, tree)


def _read_command(decoder: Decoder, tree: Tree) -> Any:
    return _read_object(decoder, tree) if "type" in tree else Command(**decoder.fields(tree["v"]))


def _class_of(decoder: Decoder, tree: Tree) -> type:
    if "generic" in tree and "class" not in tree:
        return _generic_class(decoder, tree)
    if (cls := decoder.class_of(tree) or _from_origin(decoder, tree["type"])) is None:
        raise Misfit(
            "its class is not loaded. Import it before the thread is used or, if it has moved,"
            f" call register_type(cls, aliases=[{tree['type']!r}])."
        )
    return cls


def _from_origin(decoder: Decoder, name: str) -> type | None:
    head, bracket, _ = name.partition("[")
    origin = decoder.classes.find(head) if bracket else None
    return None if origin is None else parametrised_as(origin, name.partition(":")[2])


def _generic_class(decoder: Decoder, tree: Tree) -> type:
    # `Box[a.Item]` and `Box[b.Item]` have one name, so the name alone is not trusted. Nor is it
    # with a local class in it, which each call of its function defines anew.
    cls = decoder.class_of(tree)
    if cls not in BY_CLASS and (
        cls is None
        or "<locals>" in tree["type"]
        or getattr(layout_of(cls), "generic", None) != tree["generic"]
    ):
        cls = read_hint(decoder.classes, tree["generic"])
    if not isinstance(cls, type):
        raise TypeError("a generic model is not a class")
    return cls


READERS: Final[dict[str, Reader]] = {
    "object": _read_object,
    "command": _read_command,
    "enum": _read_enum,
    "custom": _read_custom,
}

"""Finding classes, classes that move or drift, and stand-ins."""

import copy
import dataclasses
import enum
import sys
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import pydantic
import pytest

from eventpregel.codec import StoredObject, ValueCodec, register_type
from eventpregel.codec.registry import default_name
from eventpregel.core.errors import StoredTypeError, UnstorableValueError
from tests.values.strategies import Colour, Key, Model, Note
from tests.values.support import round_trip, stored


def local_class():
    @dataclasses.dataclass
    class Local:
        n: int = 0

    return Local


def as_if(cls, **fields):
    return {"$": "object", "type": default_name(cls), "v": fields}


def test_the_order_in_which_classes_of_one_name_are_preferred():
    declared, mine, latest = local_class(), local_class(), local_class()

    class State(TypedDict):
        broken: "Undefined"  # noqa: F821
        items: NotRequired[Annotated[list[dict[str, declared | None]], len]]

    codec = ValueCodec()
    tree = codec.encode(mine())
    ValueCodec().encode(latest())
    assert type(ValueCodec([State]).decode(tree)) is declared
    assert type(codec.decode(tree)) is mine
    assert type(ValueCodec().decode(tree)) is latest


def test_a_local_class_that_was_never_encoded_here_is_found():
    @dataclasses.dataclass
    class Unseen:
        n: int

    assert ValueCodec().decode(as_if(Unseen, n=1)) == Unseen(1)


def test_a_class_stored_by_a_script_is_found_in_the_schemas():
    tree = {"$": "object", "type": "__main__:Key", "v": {"part": 1}}
    assert ValueCodec([list[Key]]).decode(tree) == Key(1)


T = TypeVar("T")


class Box(pydantic.BaseModel, Generic[T]):
    item: T


@pytest.mark.parametrize("argument", [TypeVar("Reply"), Literal["a.b"], Annotated[str, "note"]])
def test_a_generic_model_whose_arguments_were_never_spelled_here_is_made_from_its_origin(argument):
    value = Box[argument](item="a.b")
    tree = stored(ValueCodec().encode(value))
    tree["type"] = tree["type"].replace("[", "[elsewhere.", 1)
    again = ValueCodec().decode(tree)
    assert isinstance(again, Box)
    assert again == value
    assert ValueCodec().encode(again) == tree


def test_a_named_module_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "unloaded_shapes.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    tree = {"$": "object", "type": "unloaded_shapes:Square", "v": {"side": 1}}
    with pytest.raises(StoredTypeError, match=r"unloaded_shapes:Square.*not loaded"):
        ValueCodec().decode(tree)
    assert ValueCodec(mode="read").decode(tree).side == 1
    assert "unloaded_shapes" not in sys.modules


@pytest.mark.parametrize("tag", ["object", "enum", "custom"])
def test_a_named_class_that_is_not_data_is_never_called(tag):
    class Loud:
        def __new__(cls, *args, **kwargs):
            raise SystemExit("called")

    with pytest.raises(StoredTypeError):
        ValueCodec([Loud]).decode({"$": tag, "type": default_name(Loud), "v": {"name": "x"}})


@dataclasses.dataclass
class Plain:
    old: int
    added: list = dataclasses.field(default_factory=list)


@attrs.frozen
class Slotted:
    old: int
    added: list = attrs.field(default=(), converter=list)


class Checked(pydantic.BaseModel):
    old: int
    added: list = []
    _cache: dict = {}


class Row(NamedTuple):
    old: int
    added: list = []  # noqa: RUF012


@pytest.mark.parametrize("cls", [Plain, Slotted, Checked, Row])
def test_drift(cls):
    codec = ValueCodec()
    assert codec.decode(as_if(cls, old=1)) == cls(old=1)
    assert codec.decode(as_if(cls, added=[2], old=1)) == cls(old=1, added=[2])
    with pytest.raises(StoredTypeError, match="'old' was added"):
        codec.decode(as_if(cls, added=[]))
    with pytest.raises(StoredTypeError, match="no longer has the field 'gone'"):
        codec.decode(as_if(cls, old=1, gone=2))
    assert ValueCodec(mode="read").decode(as_if(cls, gone=2)).fields == {"gone": 2}


def test_an_extra_that_became_a_field_keeps_its_value():
    tree = as_if(Model, payload=1) | {"given": ["count", "payload"], "extra": {"count": 5}}
    assert ValueCodec().decode(tree) == Model(payload=1, count=5)


def test_enum_members_are_found_by_name_and_never_by_a_reused_number():
    def decode(cls, name, value):
        tree = {"$": "enum", "type": default_name(cls), "v": {"name": name, "value": value}}
        return ValueCodec([cls]).decode(tree)

    level, flags = enum.Enum("Level", "NEW LOW"), enum.Flag("Flags", "NEW A B")
    assert decode(level, "LOW", 1) is level.LOW
    for cls, name, value in [(level, "GONE", 1), (flags, "A|B", 3)]:
        with pytest.raises(StoredTypeError, match="member"):
            decode(cls, name, value)


def test_a_registered_class_can_move():
    @dataclasses.dataclass
    class Invoice:
        total: int

    register_type(Invoice, name="test.Invoice", aliases=["billing.old:Invoice"])
    assert ValueCodec().encode(Invoice(1))["type"] == "test.Invoice"
    for name in ("test.Invoice", "billing.old:Invoice"):
        assert ValueCodec().decode({"$": "object", "type": name, "v": {"total": 1}}) == Invoice(1)
    with pytest.raises(ValueError, match="is registered for"):
        register_type(local_class(), name="test.Invoice")


def test_a_class_with_its_own_functions():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    codec = ValueCodec()
    with pytest.raises(UnstorableValueError):
        codec.encode(Money(1))
    register_type(Money, encode=lambda money: (abs(money.cents),), decode=lambda v: Money(*v))
    assert codec.decode(stored(codec.encode(Money(5)))).cents == 5
    with pytest.raises(UnstorableValueError, match="`encode` raised TypeError"):
        codec.encode(Money("five"))
    with pytest.raises(StoredTypeError, match="`decode` raised TypeError"):
        codec.decode(codec.encode(Money(5)) | {"v": []})
    with pytest.raises(UnstorableValueError):
        codec.encode(type("Debt", (Money,), {})(5))


@pytest.mark.parametrize(
    ("cls", "options"), [(dict, {}), (Note(1), {}), (Note, {"encode": str}), (Note, {"name": ""})]
)
def test_a_senseless_registration_is_refused(cls, options):
    with pytest.raises((TypeError, ValueError), match=r"register_type|name"):
        register_type(cls, **options)


def test_stand_ins_read_well_and_can_be_written_back():
    tree = ValueCodec().encode([{Key(1), Key(2)}, Colour.RED, Model(payload=1, more=2)])
    for part in (*tree[0]["v"], *tree[1:]):
        part["type"] = part["type"].replace("tests.values.strategies", "absent")
    tree.append({"$": "custom", "type": "absent:Money", "v": 5})
    keys, colour, model, money = found = ValueCodec(mode="read").decode(tree)
    assert keys == {StoredObject("absent:Key", {"part": n}) for n in (1, 2)}
    assert repr(colour) == "StoredObject('absent:Colour', name='RED', value='red')"
    assert (model.payload, model.more, money.value) == (1, 2, 5)
    assert copy.deepcopy(found) == found
    assert ValueCodec().encode(found) == tree
    with pytest.raises(AttributeError, match="It has: name, value"):
        _ = colour.shade


def test_a_stand_in_made_by_hand_becomes_its_class():
    assert round_trip(StoredObject(default_name(Key), {"part": 1})) == Key(1)

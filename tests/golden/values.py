"""A value for every tag, and for every optional key of a tag."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from pathlib import PurePosixPath, PureWindowsPath
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import numpy as np
from pydantic import BaseModel, PrivateAttr, ValidationError

from eventpregel import MISSING, Command, Interrupt, Overwrite, Send, register_type

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: float


@dataclass
class Parcel:
    weight: float
    label: str = field(init=False, repr=False, compare=False)

    def __post_init__(self):
        self.volume = 2 * self.weight


@attrs.frozen
class Address:
    city: str


class Box(BaseModel, Generic[T], extra="allow"):
    content: T
    sealed: bool = False
    _secret: int = PrivateAttr(default=7)


@dataclass
class Money:
    cents: int


class Declined(ValueError):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


for cls in (Colour, Access, Point, Parcel, Address, Box, Declined):
    register_type(cls, name=f"golden.{cls.__name__}")
register_type(Money, name="golden.Money", encode=lambda money: money.cents, decode=Money)

PARIS = ZoneInfo("Europe/Paris")

VALUES = {
    "json": [None, True, 1, -0.0, 1e300, 'é\n"', {"b": 1, "a": []}],
    "int": -(2**70),
    "float": [float("nan"), float("inf"), float("-inf")],
    "str": "a\udc80",
    "bytes": [b"\x00\xff", bytearray(b"ab")],
    "complex": 1 - 2j,
    "range": range(1, 10, 3),
    "tuple": (1, (2,)),
    "set": [{1, 2}, frozenset({(1, "a")})],
    "deque": deque([1], maxlen=2),
    "dict": {1: "one", "$": "tag"},
    "counter": Counter("aab"),
    "ordereddict": OrderedDict(b=1, a=2),
    "defaultdict": defaultdict(list, a=[1]),
    "date": date(2025, 10, 26),
    "datetime": [
        datetime(2025, 10, 26, 2, 30),
        datetime(2025, 10, 26, 2, 30, tzinfo=UTC),
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=PARIS),
    ],
    "time": [time(2, 30, 0, 5), time(2, 30, fold=1, tzinfo=PARIS)],
    "timedelta": timedelta(-1, 2, 3),
    "zones": [timezone(timedelta(hours=-5), "EST"), PARIS],
    "decimal": Decimal("9.90"),
    "fraction": Fraction(1, 3),
    "uuid": UUID(int=7),
    "path": [PurePosixPath("a/b"), PureWindowsPath("c:/d")],
    "numpy": [np.array([[1.5, 2.5]], "<f4"), np.int16(3), np.zeros(1, [("a", "<i2")])],
    "steering": [
        Overwrite([1]),
        Send("node", {"a": 1}),
        Interrupt("go on?", "0" * 32),
        Interrupt("how many?", "1" * 32, {"type": "integer"}),
        Command(graph=Command.PARENT, update={"a": 1}, resume=None, goto="node"),
        MISSING,
    ],
    "enum": [Colour.RED, Access.READ | Access.WRITE],
    "object": [Point(1, 2.0), Parcel(1.5), Address("Oslo"), Box[list[int]](content=[1], more=2)],
    "custom": [Money(990), ip_address("192.0.2.1")],
}


def tangled_error():
    """An error with a cause, members, a validation error and a part that cannot be stored."""
    try:
        Box[int](content="many")
    except ValidationError as invalid:
        group = ExceptionGroup("several", [Declined(51), OSError(object()), invalid])
    group.__cause__ = KeyError("cause")
    return group

"""Telling apart functions that have one name."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from eventpregel.core.ids import long_id
from eventpregel.core.values.trees import SCALARS


class Identity(NamedTuple):
    """Which function a result is of. Two from one factory differ in the values that they carry."""

    text: str
    holds: Sequence[Any] = ()  # the objects whose addresses are in the text, and must stay theirs


def place_of(function: Any) -> str:
    """Where a function was written."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    # The table has columns too, which tell apart the lambdas of one line.
    line = f"{code.co_filename}:{code.co_firstlineno}:{code.co_linetable.hex()}" if code else ""
    return f"{getattr(function, '__module__', '')}:{line}"


def identity_of(function: Any) -> Identity:
    carried = [function]
    if inspect.ismethod(function):
        carried = [function.__self__]
    elif inspect.isfunction(function):
        carried = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            try:
                carried.append(cell.cell_contents)
            except ValueError:  # It is not set yet, and may come to hold anything.
                carried.append(cell)
    parts = [each if type(each) in SCALARS else [id(each)] for each in carried]
    holds = [each for each in carried if type(each) not in SCALARS]
    return Identity(long_id(f"{place_of(function)}:{parts}"), holds)

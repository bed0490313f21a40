"""What tells calls apart besides their arguments: the receiver, and what the function carries.

Only plain scalars are read, from an object's own attributes, so no property runs. The log gets a
short digest of each.
"""

import datetime
import enum
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from eventpregel.core.ids import short_id
from eventpregel.core.values.secrets import HIDDEN, hide_credentials

_SCALARS: Final = (str, int, float, bytes, type(None), enum.Enum, datetime.date)
_SCALAR_MODULES: Final = ("decimal", "uuid", "pathlib")  # by name, as they are slow to import


def mark(value: object) -> str:
    return short_id(repr(value))[:12]


class Reading(NamedTuple):
    """Scalars by name, with the credentials among them taken out."""

    scalars: dict[str, Any]
    credentials: list[str]

    def marks(self, prefix: str, *, private: bool) -> dict[str, str]:
        chosen = (name for name in self.scalars if name.startswith("_") == private)
        return {f"{prefix}.{name}": mark(self.scalars[name]) for name in chosen}


def _read(named: Mapping[str, Any]) -> Reading:
    plain = {name: value for name, value in named.items() if _is_plain(value)}
    shown, credentials = hide_credentials(plain)
    # A key that is missing, as in a replay, is no change either.
    unset, _ = hide_credentials(dict.fromkeys(plain, "unset"))
    names = (n for n, value in shown.items() if HIDDEN not in (unset[n], value))
    return Reading({name: shown[name] for name in names}, credentials)


def _is_plain(value: object) -> bool:
    kind = type(value)
    return (
        issubclass(kind, _SCALARS)
        or kind.__module__.partition(".")[0] in _SCALAR_MODULES
        or hasattr(kind, "get_secret_value")
    )


def attributes_of(receiver: object) -> Reading:
    if isinstance(receiver, type):
        return Reading({}, [])
    state = object.__getstate__(receiver)  # its `__dict__`, or that and its slots
    parts: Iterable[Any] = state if type(state) is tuple else (state,)
    return _read({str(name): value for part in parts if part for name, value in part.items()})


def _variables_of(function: Any) -> Reading:
    """Those that a function has closed over."""
    function, named = inspect.unwrap(function), {}
    if inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            try:
                named[f"_{name}"] = cell.cell_contents  # As private as any attribute.
            except ValueError:  # It is not set yet.
                continue
    return _read(named) if named else Reading({}, [])


class Traits(NamedTuple):
    """The fields of a `Call` that its receiver and its function give."""

    traits: dict[str, str]
    hints: dict[str, str]
    credentials: list[str]
    shown: str | None = None


def traits_of(name: str, function: Any, receiver: object) -> Traits:
    variables = _variables_of(function)
    hints = variables.marks(name, private=True)
    if receiver is None:
        return Traits({}, hints, variables.credentials)
    cls = receiver if isinstance(receiver, type) else type(receiver)
    kind, attributes = cls.__qualname__.rpartition("<locals>.")[2], attributes_of(receiver)
    public = (f"{n}={value!r:.80}" for n, value in attributes.scalars.items() if n[:1] != "_")
    return Traits(
        {"self": mark(kind), **attributes.marks(kind, private=False)},
        hints | attributes.marks(kind, private=True),
        variables.credentials + attributes.credentials,
        f"{kind}({', '.join(public)})",
    )

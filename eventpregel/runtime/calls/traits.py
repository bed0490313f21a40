"""What tells calls apart besides their arguments: the receiver, and what the function carries.

Only plain values are read, from an object's own attributes, so no property runs. The log gets a
short digest of each.
"""

import datetime
import enum
import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

from eventpregel.core.ids import mark
from eventpregel.core.values.secrets import (
    HIDDEN,
    SHORTEST_IN_DATA,
    hide_credentials,
    is_credential,
)

_SCALARS: Final = (str, int, float, bytes, type(None), enum.Enum, datetime.date)
_SCALAR_MODULES: Final = ("decimal", "uuid", "pathlib")  # by name, as they are slow to import
_KEY: Final = re.compile(r"(token|key|auth)$", re.IGNORECASE)
_LARGEST: Final = 32


class Reading(NamedTuple):
    """Plain values by name, with the credentials among them taken out."""

    values: dict[str, Any]
    credentials: list[str]


def _read(named: Mapping[Any, Any]) -> Reading:
    plain = {str(name): value for name, value in named.items() if _is_plain(value)}
    shown, credentials = hide_credentials(plain)
    for name, value in plain.items():
        # `token = "ETH"` says which call it is, and a long one is a client's key.
        if type(value) is str and len(value) >= SHORTEST_IN_DATA and _KEY.search(name):
            shown[name], credentials = HIDDEN, [*credentials, value]
    # A key that is missing, as in a replay, is no change either.
    kept = (name for name in shown if shown[name] is not HIDDEN and not is_credential(name))
    return Reading({name: shown[name] for name in kept if shown[name] is not None}, credentials)


def _is_plain(value: object) -> bool:
    kind = type(value)
    return (
        issubclass(kind, _SCALARS)
        or kind.__module__.partition(".")[0] in _SCALAR_MODULES
        or hasattr(kind, "get_secret_value")
    )


def _attributes(thing: object) -> dict[str, Any]:
    state = None if isinstance(thing, type) else object.__getstate__(thing)
    parts: Iterable[Any] = state if type(state) is tuple else (state,)  # `__dict__`, and slots
    return {name: value for part in parts if part for name, value in part.items()}


def _held_by(value: object) -> Reading:
    """What an attribute holds one level down, if it is a small dict, a tuple or an object."""
    if type(value) is tuple or type(value) is dict:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return _read(dict(items) if len(value) <= _LARGEST else {})
    public = {name: item for name, item in _attributes(value).items() if str(name)[:1] != "_"}
    return _read({} if inspect.ismodule(value) else public)


def credentials_of(client: object) -> list[str]:
    return _read(_attributes(client)).credentials


def _variables_of(function: Any) -> Reading:
    """Those that a function has closed over."""
    function, named = inspect.unwrap(function), {}
    if inspect.isfunction(function):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It is not set yet.
                named[name] = cell.cell_contents
    return _read(named)


class Traits(NamedTuple):
    """The fields of a `Call` that its receiver and its function give."""

    traits: dict[str, str]
    hints: dict[str, str]
    credentials: list[str]
    shown: str | None = None


def traits_of(name: str, function: Any, receiver: object, is_closure: bool) -> Traits:
    variables = _variables_of(function)
    found = Traits({}, {}, variables.credentials)
    # The variables of a function that the task has just defined are its arguments in all but name.
    marks = found.traits if is_closure else found.hints
    marks.update({f"{name}.{key}": mark(value) for key, value in variables.values.items()})
    if receiver is None:
        return found
    cls = receiver if isinstance(receiver, type) else type(receiver)
    kind, attributes = cls.__qualname__.rpartition("<locals>.")[2], _attributes(receiver)
    own = _read(attributes)
    found.traits["self"] = mark(kind)
    found.credentials.extend(own.credentials)
    for key, value in own.values.items():
        (found.hints if key.startswith("_") else found.traits)[f"{kind}.{key}"] = mark(value)
    for key, value in attributes.items():
        if not _is_plain(value) and any(held := _held_by(value)):
            found.hints[f"{kind}.{key}"] = mark(sorted(held.values.items()))
            found.credentials.extend(held.credentials)
    public = (f"{key}={value!r:.80}" for key, value in own.values.items() if key[:1] != "_")
    return found._replace(shown=f"{kind}({', '.join(public)})")

"""The names under which classes are stored, and `register_type`."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Final, NamedTuple, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Registration(NamedTuple):
    name: str
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None


BY_CLASS: Final[dict[type, Registration]] = {}
BY_NAME: Final[dict[str, type]] = {}

_FIXED: Final = (type(None), bool, int, float, str, list, dict)
_cache_clearers: Final[list[Callable[[], None]]] = []


def register_type(
    cls: type[T],
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Say how instances of exactly `cls` are stored, in every log of this process.

    `name` is what logs call the class, by default "module:Qualname", and `aliases` are names it
    had before. `encode` turns an instance into any storable value and `decode` turns that back;
    data classes, enums and errors need neither.
    """
    if not isinstance(cls, type) or cls in _FIXED:
        raise TypeError(f"register_type takes a class other than JSON's own types, not {cls!r}.")
    if (encode, decode) != (None, None) and not (callable(encode) and callable(decode)):
        raise TypeError("Give register_type both `encode` and `decode` as functions, or neither.")
    names = [default_name(cls) if name is None else name]
    names += [aliases] if isinstance(aliases, str) else aliases
    for each in names:
        _check_name(each, cls)
    BY_CLASS[cls] = Registration(names[0], encode, decode)
    BY_NAME.update(dict.fromkeys(names, cls))
    for clear in _cache_clearers:
        clear()
    return cls


def _check_name(name: str, cls: type) -> None:
    if type(name) is not str or not name or not name.isprintable():
        raise ValueError(f"A type's name must be a printable, non-empty string, not {name!r}.")
    # The same definition may run again, as in a notebook or a reloaded module.
    holder = default_name(BY_NAME.get(name, cls))
    if holder != default_name(cls):
        raise ValueError(f"The name {name!r} is registered for {holder}. Choose another.")


def name_of(cls: type) -> str:
    """What a log calls this class."""
    registration = BY_CLASS.get(cls)
    return registration.name if registration else default_name(cls)


def default_name(cls: type) -> str:
    module = str(getattr(cls, "__module__", ""))
    if module == "__mp_main__":  # What multiprocessing calls the script in a child.
        module = "__main__"
    elif module.startswith("eventpregel.") and not module.startswith("eventpregel.examples"):
        module = "eventpregel"  # The subpackages are private, and a log must outlast them.
    return f"{module}:{cls.__qualname__}"


def per_class(function: F) -> F:
    """Cache a function of a class until the next registration, without keeping all alive."""
    cached: Any = lru_cache(maxsize=1024)(function)
    _cache_clearers.append(cached.cache_clear)
    return cached  # type: ignore[no-any-return]

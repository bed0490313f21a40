"""Finds the class that a stored name means, among those that this process already has."""

import gc
import sys
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, Final
from weakref import WeakValueDictionary

from eventpregel.codec.registry import BY_NAME, default_name
from eventpregel.core.hints import known_field_hints

_unreachable: Final[WeakValueDictionary[str, type]] = WeakValueDictionary()
"""The class last encoded under each name, where the name does not lead to it through a module."""

# LangChain loads these one by one on demand, so a program can hold a chat without having them all.
_MESSAGE_MODULES: Final = tuple(
    f"langchain_core.messages.{name}"
    for name in ("ai", "base", "chat", "function", "human", "modifier", "system", "tool")
)

_REACH: Final = 2_000
"""How many objects are looked at for a class that some code holds."""

REBUILT: Final = "_eventpregel_rebuilt"
"""Marks a subclass that the codec made, and that must never be taken for the original."""


class ClassFinder:
    """One codec's view of the classes in the process."""

    __slots__ = ("_declared", "_needed", "_scanned", "_schemas", "encoded")

    def __init__(self, schemas: Iterable[Any], needed: bool) -> None:
        self._schemas = tuple(schemas)
        self._needed = needed
        self._declared: dict[str, type] | None = None if self._schemas else {}
        self._scanned: dict[str, type | None] = {}
        self.encoded: dict[str, type] = {}

    def note(self, name: str, cls: type) -> None:
        """Remember that `cls` was just encoded as `name`."""
        self.encoded[name] = cls
        if _in_module(name) is cls:
            _unreachable.pop(name, None)
        else:
            _unreachable[name] = cls

    def find(self, name: str) -> type | None:
        return (
            BY_NAME.get(name)
            or (self._declared or self._in_schemas()).get(name)
            or self.encoded.get(name)
            or _unreachable.get(name)
            or _in_module(name)
            or self._message_class(name)
            or self._across_main(name)
            or self._scan(name)
        )

    def _in_schemas(self) -> dict[str, type]:
        if self._declared is None:
            self._declared = {default_name(cls): cls for cls in _mentioned(self._schemas)}
        return self._declared

    def _message_class(self, name: str) -> type | None:
        if self._needed or "langchain_core" in sys.modules:
            for module in _MESSAGE_MODULES:
                if name.startswith(f"{module}:"):
                    with suppress(ImportError):
                        import_module(module)
                    return _in_module(name)
        return None

    def _across_main(self, name: str) -> type | None:
        """A file's classes are in `__main__` when it is run, and under its name when imported."""
        module, _, qualname = name.partition(":")
        found = [
            cls
            for cls in self._in_schemas().values()
            if cls.__qualname__ == qualname
            and (module == "__main__" or (cls.__module__ == "__main__" and _is_main(module)))
        ]
        return found[0] if len(found) == 1 else None

    def _scan(self, name: str) -> type | None:
        """Look through every class there is. That is slow, so a mere reader does it once."""
        module, _, qualname = name.partition(":")
        if module not in sys.modules and "<locals>" not in qualname:
            return None
        if name not in self._scanned or (self._needed and self._scanned[name] is None):
            self._scanned[name] = None
            for cls in _descendants(object):
                named = cls.__qualname__ == qualname and default_name(cls) == name
                if named and REBUILT not in vars(cls):
                    self._scanned[name] = cls
        return self._scanned[name]


class NearbyFinder(ClassFinder):
    """Prefers a class that some code holds, for a name that leads to none through a module.

    A class that is defined inside a node is a new one in every attempt and every parallel task. A
    call's result must be of the one that this call was given, or that its function closes over.
    """

    __slots__ = ("_found", "_holder", "_usual")

    def __init__(self, usual: ClassFinder, holder: object) -> None:
        self._usual, self._holder = usual, holder
        self._found: dict[str, type | None] = {}

    def find(self, name: str) -> type | None:
        if name not in self._found:
            held = None
            if name not in BY_NAME and _in_module(name) is None:
                held = next((c for c in _held_by(self._holder) if default_name(c) == name), None)
            self._found[name] = held or self._usual.find(name)
        return self._found[name]


def _held_by(holder: object) -> Iterator[type]:
    """The classes that an object refers to, nearest first, each with those that its fields name."""
    things, seen = [holder], {id(holder)}
    for thing in things:
        kind = type(thing)
        if issubclass(kind, type):
            yield from _mentioned([thing])
            continue
        if issubclass(kind, ModuleType) or str(kind.__module__).startswith("eventpregel."):
            continue  # They lead to everything, classes of earlier attempts included.
        if type(thing) is FunctionType:  # Its globals likewise.
            parts = [*gc.get_referents(*thing.__closure__ or ()), thing.__defaults__]
            parts += [thing.__kwdefaults__]
        else:
            parts = gc.get_referents(thing)
        # A long list, such as a conversation, must not use up the whole search.
        for part in parts[: _REACH // 20]:
            if len(things) < _REACH and part is not kind and id(part) not in seen:
                seen.add(id(part))
                things.append(part)


def _is_main(module: str) -> bool:
    script = str(getattr(sys.modules["__main__"], "__file__", "")).replace("\\", "/")
    return f"/{script}".endswith(f"/{module.rpartition('.')[2]}.py")


def _in_module(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), ModuleType):
        return None
    # Only namespaces are read: `getattr` could make a lazy module import something.
    namespace = object.__getattribute__(found, "__dict__")
    for part in qualname.split("."):
        found = namespace.get(part)
        if not issubclass(type(found), type):
            return None
        namespace = vars(found)
    return typing.cast(type, found)


def _descendants(root: type) -> Iterator[type]:
    """Every class below `root`; of two siblings, the older first."""
    classes, seen = [root], set()
    for cls in classes:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)


def _mentioned(schemas: Iterable[Any]) -> Iterator[type]:
    """The classes that these annotations name, however indirectly."""
    pending, seen = list(schemas), {}
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if (origin := typing.get_origin(hint)) is not None:
            pending += [origin, *typing.get_args(hint)]
        elif isinstance(hint, type):
            yield hint
            pending += known_field_hints(hint)
        elif type(hint).__module__ in ("typing", "typing_extensions"):
            for inner in ("__value__", "__supertype__", "__bound__"):  # Alias, NewType, TypeVar.
                with suppress(Exception):
                    pending.append(getattr(hint, inner))
        elif hasattr(type(hint), "__members__"):  # An enum member in a Literal.
            pending.append(type(hint))

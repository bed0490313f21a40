"""Channels: how the writes of one step to one key become its next value.

An instance in a graph is only a template. The barrier rebuilds a working copy with
`from_checkpoint`, updates it, and logs what it then shows and saves.
"""

import collections.abc
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Generic, NotRequired, Required, Self, get_args, get_origin

from typing_extensions import TypeVar

from eventpregel.core.commands import MISSING, Overwrite
from eventpregel.core.errors import EmptyChannelError, InvalidUpdateError

Value = TypeVar("Value", default=Any)
Update = TypeVar("Update", default=Any)
Saved = TypeVar("Saved", default=Any)


class BaseChannel(ABC, Generic[Value, Update, Saved]):
    """The rule by which a key takes writes. Subclass it, and annotate the key with your class."""

    key: str = ""

    def __init__(self, typ: Any = Any, key: str = "") -> None:
        self.typ = typ
        self.key = key

    @property
    def ValueType(self) -> Any:
        """The type of the value that readers see."""
        return self.typ

    @property
    def UpdateType(self) -> Any:
        """The type of one write."""
        return self.typ

    @abstractmethod
    def from_checkpoint(self, checkpoint: Saved) -> Self:
        """A new channel that holds what `checkpoint()` gave, or an empty one for `MISSING`."""

    @abstractmethod
    def update(self, values: Sequence[Update]) -> bool:
        """Take a step's writes, in task order and possibly none. True if anything changed."""

    @abstractmethod
    def get(self) -> Value:
        """What readers see. Raises `EmptyChannelError` if there is nothing."""

    def is_available(self) -> bool:
        """Whether `get` has a value to return."""
        try:
            self.get()
        except EmptyChannelError:
            return False
        return True

    def checkpoint(self) -> Any:
        """What `from_checkpoint` needs. By default, the value shown."""
        return self.get() if self.is_available() else MISSING

    def copy(self) -> Self:
        """A new channel in the same state."""
        return self.from_checkpoint(self.checkpoint())

    def consume(self) -> bool:
        """Called when a task that this channel triggered has run. True if anything changed."""
        return False

    def finish(self) -> bool:
        """Called when nothing else is left to run. True if anything changed."""
        return False


class _Cell(BaseChannel[Value, Any, Any]):
    """A channel whose whole state is the value that it shows."""

    value: Any = MISSING

    def from_checkpoint(self, checkpoint: Any) -> Self:
        fresh = copy.copy(self)
        fresh.value = self._empty() if checkpoint is MISSING else checkpoint
        return fresh

    def get(self) -> Value:
        if self.value is MISSING:
            raise EmptyChannelError(f"Channel {self.key!r} has no value yet.")
        value: Value = self.value
        return value

    def _empty(self) -> Any:
        return MISSING

    def _take(self, values: Sequence[Any], *, guard: bool, keep: bool) -> bool:
        if guard and len(values) > 1:
            raise InvalidUpdateError(
                f"Key {self.key!r} takes one write a step, and got {len(values)}. To merge them,"
                f" give it a reducer, such as `{self.key}: Annotated[list, operator.add]`."
            )
        if not values and (keep or self.value is MISSING):
            return False
        self.value = values[-1] if values else MISSING
        return True


class LastValue(_Cell[Value]):
    """Keeps the last value written. Two writes in one step are an error."""

    def update(self, values: Sequence[Any]) -> bool:
        return self._take(values, guard=True, keep=True)


class AnyValue(_Cell[Value]):
    """Shows the last of a step's writes, during the next step only."""

    def update(self, values: Sequence[Any]) -> bool:
        return self._take(values, guard=False, keep=False)


class EphemeralValue(_Cell[Value]):
    """Shows a write during the next step only. With `guard`, two writes are an error."""

    def __init__(self, typ: Any = Any, guard: bool = True) -> None:
        super().__init__(typ)
        self.guard = guard

    def update(self, values: Sequence[Any]) -> bool:
        return self._take(values, guard=self.guard, keep=False)


class UntrackedValue(_Cell[Value]):
    """Holds any object for the length of one run. It is never copied or logged."""

    def __init__(self, typ: Any = Any, guard: bool = True) -> None:
        super().__init__(typ)
        self.guard = guard

    def update(self, values: Sequence[Any]) -> bool:
        return self._take(values, guard=self.guard, keep=True)


_CONCRETE: dict[Any, type] = {
    collections.abc.Sequence: list,
    collections.abc.MutableSequence: list,
    collections.abc.Set: set,
    collections.abc.MutableSet: set,
    collections.abc.Mapping: dict,
    collections.abc.MutableMapping: dict,
}


def concrete_type(typ: Any) -> Any:
    """The class whose empty instance an annotation such as `Sequence[int]` starts from."""
    while get_origin(typ) in (Annotated, Required, NotRequired):
        typ = get_args(typ)[0]
    typ = get_origin(typ) or typ
    return _CONCRETE.get(typ, typ)


class BinaryOperatorAggregate(_Cell[Value]):
    """Folds each write into the value with `operator(old, new)`, starting from `typ()`."""

    def __init__(self, typ: Any, operator: Callable[[Any, Any], Any]) -> None:
        super().__init__(typ)
        self.operator = operator

    def _empty(self) -> Any:
        try:
            return concrete_type(self.typ)()
        except Exception:  # A type with no empty value starts from its first write.
            return MISSING

    def update(self, values: Sequence[Any]) -> bool:
        overwrites = [value for value in values if isinstance(value, Overwrite)]
        if len(overwrites) > 1:
            raise InvalidUpdateError(
                f"Key {self.key!r} takes one Overwrite a step, and got {len(overwrites)}."
                " Let a single node overwrite it."
            )
        if overwrites:
            self.value = overwrites[0].value
            return True
        for value in values:
            self.value = value if self.value is MISSING else self.operator(self.value, value)
        return bool(values)


class Topic(_Cell[Sequence[Value]]):
    """Collects writes, and the items of lists, from the last step or (`accumulate`) from all."""

    def __init__(self, typ: Any = Any, accumulate: bool = False) -> None:
        super().__init__(typ)
        self.accumulate = accumulate

    def update(self, values: Sequence[Any]) -> bool:
        new = [item for v in values for item in (v if isinstance(v, list) else [v])]
        held = [] if self.value is MISSING else self.value
        self.value = (held + new if self.accumulate else new) or MISSING
        return bool(new or (held and not self.accumulate))


class NamedBarrierValue(BaseChannel[None, Any, Any]):
    """Opens once each of `names` has been written, and closes when its subscriber has run."""

    def __init__(self, typ: Any, names: Iterable[Any]) -> None:
        super().__init__(typ)
        self.names = set(names)
        self.seen: list[Any] = []

    def from_checkpoint(self, checkpoint: Any) -> Self:
        fresh = copy.copy(self)
        fresh.seen = [] if checkpoint is MISSING else checkpoint
        return fresh

    def checkpoint(self) -> Any:
        return self.seen or MISSING

    def update(self, values: Sequence[Any]) -> bool:
        before = len(self.seen)
        for name in values:
            if name not in self.names:
                raise InvalidUpdateError(
                    f"Barrier {self.key!r} waits for {sorted(self.names, key=repr)},"
                    f" and got {name!r}. Write one of those names."
                )
            if name not in self.seen:
                self.seen.append(name)
        return len(self.seen) > before

    def get(self) -> None:
        if not self.names.issubset(self.seen):
            raise EmptyChannelError(f"Barrier {self.key!r} is still waiting.")

    def consume(self) -> bool:
        if not self.is_available():
            return False
        self.seen = []
        return True


def needs_every_step(channel: BaseChannel[Any, Any, Any]) -> bool:
    """Whether the channel may change in a step that does not write to it."""
    if type(channel) is Topic:
        return not channel.accumulate
    lasting = LastValue, BinaryOperatorAggregate, NamedBarrierValue, UntrackedValue
    return type(channel) not in lasting

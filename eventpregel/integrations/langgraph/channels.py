"""LangGraph's channels, reducers and managed values, as ours."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Self

from langgraph import channels as theirs
from langgraph import errors, types
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import add_messages as their_add_messages
from langgraph.managed.base import is_managed_value

from eventpregel.core import channels as ours
from eventpregel.core.commands import MISSING, Overwrite
from eventpregel.core.errors import EmptyChannelError
from eventpregel.graph.messages import add_messages, add_messages_leniently
from eventpregel.graph.schemas import Channel, Managed
from eventpregel.integrations.langgraph import private
from eventpregel.integrations.langgraph.repeatable import make_repeatable

make_repeatable()


def as_mark(mark: Any, typ: Any) -> Any:
    """Ours for what a key is annotated with, if that is LangGraph's."""
    if is_managed_value(mark):
        return Managed(managed(mark))
    if isinstance(mark, type) and issubclass(mark, theirs.BaseChannel):
        mark = mark(typ)
    if isinstance(mark, theirs.DeltaChannel):  # It learns its type from the annotation.
        mark = theirs.DeltaChannel(mark.reducer, ours.concrete_type(typ))
    return as_channel(mark) if isinstance(mark, theirs.BaseChannel) else _reducer(mark)


def managed(kind: Any) -> Callable[[int], Any]:
    """LangGraph computes such a value from the step and the last step. We know their difference."""
    if kind.__module__ != "langgraph.managed.is_last_step":
        raise TypeError(
            f"The managed value {kind.__name__} cannot be adopted. Compute it in a node instead."
        )
    return lambda remaining: kind.get(SimpleNamespace(step=0, stop=remaining))


def _reducer(function: Any) -> Any:
    return add_messages if function is their_add_messages else function


def as_channel(channel: Any) -> Channel:
    kind, typ = type(channel), channel.typ
    if kind in (theirs.LastValue, theirs.AnyValue):
        return ours.LastValue(typ) if kind is theirs.LastValue else ours.AnyValue(typ)
    if kind is theirs.EphemeralValue:
        return ours.EphemeralValue(typ, channel.guard)
    if isinstance(channel, theirs.UntrackedValue):
        return ours.UntrackedValue(typ, channel.guard)
    if kind is theirs.Topic:
        return ours.Topic(typ, channel.accumulate)
    if kind is theirs.BinaryOperatorAggregate:
        return ours.BinaryOperatorAggregate(typ, _reducer(channel.operator))
    if kind is TranscriptChannel:
        return ours.BinaryOperatorAggregate(list, add_messages)
    if kind is theirs.DeltaChannel and private.is_messages_reducer(channel.reducer):
        return ours.BinaryOperatorAggregate(list, add_messages_leniently)
    return AdoptedChannel(channel)


class AdoptedChannel(ours.BaseChannel[Any, Any, Any]):
    """Any other channel of LangGraph's or of the user's, which keeps its own rule."""

    def __init__(self, channel: Any) -> None:
        super().__init__(channel.typ)
        self._channel = channel

    def from_checkpoint(self, checkpoint: Any) -> Self:
        empty = private.missing()
        return type(self)(
            self._channel.from_checkpoint(empty if checkpoint is MISSING else checkpoint)
        )

    def update(self, values: Sequence[Any]) -> bool:
        given = [types.Overwrite(v.value) if type(v) is Overwrite else v for v in values]
        return bool(self._channel.update(given))

    def get(self) -> Any:
        try:
            return self._channel.get()
        except errors.EmptyChannelError:
            raise EmptyChannelError(f"Channel {self.key!r} has no value yet.") from None

    def checkpoint(self) -> Any:
        # LangGraph rebuilds a `DeltaChannel` from its writes. Our log stores differences anyway.
        if isinstance(self._channel, theirs.DeltaChannel):
            return super().checkpoint()
        saved = self._channel.checkpoint()
        return MISSING if saved is private.missing() else saved

    def consume(self) -> bool:
        return bool(self._channel.consume())

    def finish(self) -> bool:
        return bool(self._channel.finish())

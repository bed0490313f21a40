"""The part of a graph that the planner and the barrier need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import attrs

from eventpregel.core import structs
from eventpregel.core.channels import BaseChannel, LastValue, UntrackedValue, needs_every_step
from eventpregel.core.values.list_cache import ListCache
from eventpregel.core.values.trees import Tree

MESSAGE_IDS: ContextVar[Callable[[], str] | None] = ContextVar("message_ids", default=None)
"""Set while a reducer runs, so that one which mints ids does so reproducibly."""


class TreeReducer(Protocol):
    """A pure reducer that can also work on trees, and so needs no copy of the old value."""

    def prepare(self, write: Any, mint: Callable[[], str]) -> Any:
        """The write as it is to be logged."""

    def only_appends(self, merged: list[Tree], lists: ListCache | None) -> bool:
        """Whether the reducer, given these items one after another, would keep them all."""

    def merge(self, old: Tree, write: Tree) -> Tree:
        """The reduced tree, or `MISSING` where only the reducer itself can tell."""


@structs.frozen
class Topology:
    channels: Mapping[str, BaseChannel[Any, Any, Any]]
    subscribers: Mapping[str, Sequence[str]]
    deferred: Collection[str] = frozenset()
    tree_reducers: Mapping[str, TreeReducer] = attrs.Factory(dict)

    # Derived once, so that a step never has to look at every channel.
    ageing: Sequence[str] = attrs.field(init=False)
    finishing: Sequence[str] = attrs.field(init=False)
    untracked: frozenset[str] = attrs.field(init=False)

    plain: frozenset[str] = attrs.field(init=False)
    """The keys whose one write simply becomes their value, and wakes nobody."""

    @plain.default
    def _plain(self) -> frozenset[str]:
        channels = self.channels.items()
        return frozenset(
            k for k, c in channels if type(c) is LastValue and k not in self.subscribers
        )

    @ageing.default
    def _ageing(self) -> Sequence[str]:
        return [key for key, channel in self.channels.items() if needs_every_step(channel)]

    @finishing.default
    def _finishing(self) -> Sequence[str]:
        return [k for k, c in self.channels.items() if type(c).finish is not BaseChannel.finish]

    @untracked.default
    def _untracked(self) -> frozenset[str]:
        return frozenset(k for k, c in self.channels.items() if isinstance(c, UntrackedValue))

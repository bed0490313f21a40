"""What a namespace's checkpoints give away about the graph that wrote them."""

import re
from collections.abc import Mapping
from typing import Any, Final

import attrs

from eventpregel.core.commands import END, START
from eventpregel.core.joins import is_join, join_name
from eventpregel.core.projection import IMPORTED
from eventpregel.integrations.langgraph_import.source import SENDS, Uncarried
from eventpregel.integrations.langgraph_import.values import DeltaSnapshot
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.run import PREVIOUS

EDGE: Final = "branch:to:"
JOIN: Final = "join:"  # LangGraph spells a join `join:a+b:c`.
PULL_PATH: Final = "~__pregel_pull, "
DELTA_COUNTERS: Final = "counters_since_delta_snapshot"

NOT_NODES: Final = ("__input__", "__interrupt__")
_FORMAT: Final = 4


@attrs.define
class InferredGraph:
    """Channels go by LangGraph's names. Dicts stand for sets that keep their order."""

    program: Program | None
    channels: dict[str, None] = attrs.Factory(dict)
    triggers: dict[str, set[str]] = attrs.Factory(dict)  # by node
    deferred: set[str] = attrs.Factory(set)
    deltas: set[str] = attrs.Factory(set)

    def learn(self, checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        if checkpoint["v"] > _FORMAT:
            raise Uncarried(
                f"it has a checkpoint in format {checkpoint['v']}. Formats up to {_FORMAT}"
                " are read. Upgrade eventpregel"
            )
        self.deltas.update(metadata.get(DELTA_COUNTERS) or ())
        for channel in checkpoint["channel_versions"]:
            self.learn_channel(channel)
        for node, seen in checkpoint["versions_seen"].items():
            if node not in NOT_NODES:
                self.triggers.setdefault(node, set()).update(seen)
        for channel, value in checkpoint["channel_values"].items():
            if isinstance(value, DeltaSnapshot):
                self.deltas.add(channel)
            elif (node := target(channel)) and isinstance(value, list):  # with a flag beside it
                self.deferred.add(node)

    def learn_channel(self, channel: str) -> None:
        self.channels[channel] = None
        if node := target(channel):
            self.triggers.setdefault(node, set()).update((channel, EDGE + node))

    def learn_task(self, path: str) -> None:
        if path.startswith(PULL_PATH) and ", node_error_handler" not in path:
            self.triggers.setdefault(path.removeprefix(PULL_PATH), set())

    def complete(self) -> None:
        """Work out who takes the input, once every checkpoint has been seen."""
        if self.program is not None:
            for channel, nodes in self.program.topology.subscribers.items():
                for node in () if is_join(channel) else nodes:
                    self.triggers.setdefault(node, set()).add(channel)
            self.deferred.update(self.program.topology.deferred)
        elif START not in self.channels and not any(map(target, self.channels)):
            raise Uncarried("it was run by a bare Pregel graph. Import it with graph=")
        elif len(self.triggers) == 1 and not any(map(target, self.channels)):
            next(iter(self.triggers.values())).add(START)  # an @entrypoint
        if not self.triggers or any(map(target, self.channels)):
            self.triggers[START] = {START}
        if self.deltas and self.program is None:
            raise Uncarried(
                f"only the reducer of the DeltaChannel {min(self.deltas)!r} can work out its"
                " values. Import it with graph="
            )

    def is_value(self, channel: str) -> bool:
        if channel == START:
            return START not in self.triggers
        return channel != SENDS and not target(channel)

    def join_sources(self, channel: str) -> list[str]:
        names = sorted(map(re.escape, self.triggers), key=len, reverse=True)  # may hold a "+"
        sources = channel.split(":")[1]
        return sorted(set(re.findall(rf"({'|'.join(names)}|[^+]+)(?:\+|$)", sources)))

    def key(self, channel: str) -> str:
        """Our name for a channel."""
        if not channel.startswith(JOIN):
            return channel
        return join_name(self.join_sources(channel), target(channel))

    def outline(self, about: Mapping[str, Any]) -> dict[str, Any]:
        """What `graph_declared` holds. A checkpoint knows no edges, and no kinds of channel."""
        keys = [key for key in self.channels if self.is_value(key) and key not in (START, PREVIOUS)]
        joins = [channel for channel in self.channels if channel.startswith(JOIN)]
        nodes = sorted(self.triggers, key=lambda node: node != START)
        if self.program is not None:
            nodes = list(dict.fromkeys([*self.program.nodes, *nodes]))
        return {
            "name": "LangGraph",
            "nodes": nodes,
            "edges": [],
            "triggers": {
                node: [self.key(join) for join in joins if target(join) == node]
                for node in map(target, joins)
            },
            "deferred": sorted(self.deferred),
            "keys": [END] if END in keys else keys,
            "channels": dict.fromkeys(keys, "BaseChannel")
            | dict.fromkeys(map(self.key, joins), "NamedBarrierValue"),
            IMPORTED: dict(about),
        }


def target(channel: str) -> str:
    """The node that the channel of an edge or a join leads to; else nothing."""
    return channel.rpartition(":")[2] if channel.startswith((EDGE, JOIN)) else ""

"""The names of join channels. Logs hold them, so their spelling cannot change.

`add_edge(["a", "b"], "c")` becomes a channel `join:a|b:c`, which `a` and `b` write to and which
wakes `c`. It is no key of the state. A node's name holds no ":" or "|", so the name can be parsed.
"""

from collections.abc import Sequence
from typing import NamedTuple


class JoinEdge(NamedTuple):
    sources: list[str]
    target: str


def join_name(sources: Sequence[str], target: str) -> str:
    return f"join:{'|'.join(sources)}:{target}"


def is_join(channel: str) -> bool:
    return channel.startswith("join:")


def parse_join(channel: str) -> JoinEdge:
    _, sources, target = channel.split(":")
    return JoinEdge(sources.split("|"), target)

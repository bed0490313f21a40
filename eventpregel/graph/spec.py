"""What a `StateGraph` has been told so far."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import attrs

from eventpregel.core import structs
from eventpregel.graph.schemas import Schema
from eventpregel.runtime.policies import CachePolicy, RetryPolicy, TimeoutPolicy
from eventpregel.runtime.program import NodeCallable


@structs.frozen
class Policies:
    retry: Sequence[RetryPolicy] = ()
    cache: CachePolicy | None = None
    timeout: TimeoutPolicy | None = None
    handler: NodeCallable | None = None

    def over(self, defaults: "Policies") -> "Policies":
        return Policies(
            self.retry or defaults.retry,
            self.cache or defaults.cache,
            self.timeout or defaults.timeout,
            self.handler or defaults.handler,
        )


@structs.frozen
class NodeSpec:
    source: Any
    action: NodeCallable
    schema: Schema
    policies: Policies
    defer: bool
    metadata: Mapping[str, Any]
    destinations: Mapping[str, str | None]  # where its Commands go, each with a label
    may_command: bool  # nothing rules out a Command to anywhere

    # What LangGraph calls these, for the readers of `StateGraph.nodes`.
    runnable = property(attrgetter("source"))
    input_schema = property(attrgetter("schema.source"))
    retry_policy = property(attrgetter("policies.retry"))
    cache_policy = property(attrgetter("policies.cache"))
    timeout = property(attrgetter("policies.timeout"))
    ends = property(attrgetter("destinations"))


@structs.frozen
class BranchSpec:
    action: NodeCallable
    schema: Schema | None
    targets: Mapping[Any, str] | None
    path: Any  # what the user gave as the router

    ends = property(attrgetter("targets"))


@structs.define
class GraphSpec:
    state: Schema
    input: Schema
    output: Schema
    nodes: dict[str, NodeSpec] = attrs.Factory(dict)
    edges: dict[tuple[str, str], None] = attrs.Factory(dict)  # an ordered set
    joins: dict[tuple[tuple[str, ...], str], None] = attrs.Factory(dict)
    branches: dict[str, dict[str, BranchSpec]] = attrs.Factory(dict)
    defaults: Policies = Policies()

    def arrows(self) -> Iterator[tuple[str, str, str, str | None]]:
        """Every known way from one node to another: source, target, kind and label."""
        for source, target in self.edges:
            yield source, target, "edge", None
        for sources, target in self.joins:
            yield from ((source, target, "join", None) for source in sources)
        for source, branches in self.branches.items():
            for branch in branches.values():
                if branch.targets is None:
                    yield source, "*", "router", None
                for choice, target in (branch.targets or {}).items():
                    yield source, target, "router", None if choice == target else _label(choice)
        for source, node in self.nodes.items():
            for target, label in node.destinations.items():
                yield source, target, "command", label


def _label(choice: Any) -> str:
    """Labels are part of a graph's fingerprint, so an object's address must not be in one."""
    text = str(choice)
    return type(choice).__name__ if " at 0x" in text else text

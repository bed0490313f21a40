"""The low-level API: nodes that subscribe to channels and write to channels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Never, Self

import attrs

from eventpregel.core.channels import BaseChannel
from eventpregel.core.commands import END, START
from eventpregel.core.errors import InvalidUpdateError, did_you_mean
from eventpregel.core.joins import is_join
from eventpregel.core.topology import Topology
from eventpregel.graph.actions import coerced, to_action
from eventpregel.graph.arguments import refuse
from eventpregel.graph.compiled import Checkpointer, CompiledGraph
from eventpregel.graph.compiler import tree_reducers, value_types
from eventpregel.graph.schemas import items_of
from eventpregel.graph.validation import check_name
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.hooks import Executor
from eventpregel.runtime.policies import (
    CachePolicy,
    Retries,
    RetryPolicy,
    Timeout,
    TimeoutPolicy,
    retry_policies,
    timeout_policy,
)
from eventpregel.runtime.program import UNNAMED, InputSpec, Items, Node, NodeCallable, Program
from eventpregel.runtime.state.streams import StreamMode

Keys = str | Sequence[str]


@attrs.define
class NodeBuilder:
    """Describes a node of a `Pregel`: what wakes it, what it reads, does and writes."""

    _triggers: list[str] = attrs.field(init=False, factory=list)
    _reads: str | list[str] = attrs.field(init=False, factory=list)
    _steps: list[Any] = attrs.field(init=False, factory=list)
    _writes: list[tuple[str, Callable[[Any], Any]]] = attrs.field(init=False, factory=list)
    _tags: list[str] = attrs.field(init=False, factory=list)
    _metadata: dict[str, Any] = attrs.field(init=False, factory=dict)
    _retry: list[RetryPolicy] = attrs.field(init=False, factory=list)
    _cache: CachePolicy | None = attrs.field(init=False, default=None)
    _timeout: TimeoutPolicy | None = attrs.field(init=False, default=None)

    def subscribe_only(self, channel: str) -> Self:
        """Run when this channel changes, with its bare value as the input."""
        if self._reads:
            raise ValueError("subscribe_only stands alone. Use subscribe_to for several channels.")
        self._triggers.append(channel)
        self._reads = channel
        return self

    def subscribe_to(self, *channels: str, read: bool = True) -> Self:
        """Run when any of these changes. With `read`, the input is a dict that includes them."""
        self._triggers += channels
        return self.read_from(*channels) if read else self

    def read_from(self, *channels: str) -> Self:
        """Include these in the input, without being woken by them."""
        if isinstance(self._reads, str):
            raise ValueError("subscribe_only stands alone. Use subscribe_to for several channels.")
        self._reads += channels
        return self

    def do(self, node: Any) -> Self:
        """What the node does. A second call feeds the first one's result to another function."""
        self._steps.append(coerced(node))
        return self

    def write_to(self, *channels: str, **computed: Any) -> Self:
        """Write the result to `channels`; to each keyword, a constant or a function of it."""
        self._writes += [(channel, lambda result: result) for channel in channels]
        for channel, value in computed.items():
            self._writes.append((channel, value if callable(value) else _constant(value)))
        return self

    def meta(self, *tags: str, **metadata: Any) -> Self:
        """Add tags and metadata to the node's config."""
        self._tags += tags
        self._metadata |= metadata
        return self

    def add_retry_policies(self, *policies: RetryPolicy) -> Self:
        """Run the node again when it raises an error that one of these policies matches."""
        self._retry += retry_policies(policies)
        return self

    def add_cache_policy(self, policy: CachePolicy) -> Self:
        """Reuse the node's writes for an equal input, if the graph has a `cache`."""
        self._cache = policy
        return self

    def set_timeout(self, timeout: Timeout) -> Self:
        """Limit each attempt of an async node, in seconds or with a `TimeoutPolicy`."""
        self._timeout = timeout_policy(timeout)
        return self

    def build(self) -> Self:
        """`Pregel` takes the builder itself, so this only ends a chain of calls."""
        return self


def _constant(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


def _reads(keys: Keys) -> InputSpec:
    return InputSpec([keys], bare=True) if isinstance(keys, str) else InputSpec(list(keys))


def _node(name: str, given: NodeBuilder, retry: Retries, cache: CachePolicy | None) -> Node:
    check_name(name)
    if not isinstance(given, NodeBuilder):
        raise TypeError(f"Node {name!r} must be a NodeBuilder, not {given!r}.")
    writes = tuple(given._writes)
    steps = [to_action(step, name) for step in given._steps]
    return Node(
        name,
        steps[0] if steps else NodeCallable(name, lambda value: value),
        _reads(given._reads),
        lambda result: [(channel, compute(result)) for channel, compute in writes],
        then=steps[1:],
        retry=tuple(given._retry) or retry_policies(retry),
        timeout=given._timeout,
        cache=given._cache or cache,
        metadata=dict(given._metadata),
        tags=tuple(given._tags),
        source=given._steps[0] if steps else None,
        is_subgraph=bool(steps) and isinstance(given._steps[0], CompiledGraph),
    )


def _acceptor(keys: Keys) -> Callable[[Any], Items]:
    def accept(given: Any) -> Items:
        if isinstance(keys, str):
            return [(keys, given)]
        if not isinstance(given, Mapping):
            raise InvalidUpdateError(
                f"The input must be a dict of {list(keys)}, not {given!r:.80}."
            )
        return given.items()

    return accept


def _edges(
    nodes: Mapping[str, NodeBuilder], inputs: InputSpec, outputs: InputSpec
) -> list[tuple[str, str, str, str | None]]:
    writers = {name: [channel for channel, _ in node._writes] for name, node in nodes.items()}
    readers = {name: node._triggers for name, node in nodes.items()}
    return [
        (source, target, "channel", channel)
        for source, written in {START: inputs.keys, **writers}.items()
        for target, read in {**readers, END: outputs.keys}.items()
        for channel in written
        if channel in read and (source, target) != (START, END)
    ]


class Pregel(CompiledGraph):
    """A graph given as channels, and nodes that run whenever a channel they follow changes.

    `input_channels` and `output_channels` are each one name, for a bare value, or a list, for a
    dict.
    """

    def __init__(
        self,
        *,
        nodes: Mapping[str, NodeBuilder],
        channels: Mapping[str, BaseChannel[Any, Any, Any]],
        input_channels: Keys,
        output_channels: Keys,
        stream_channels: Keys | None = None,
        stream_mode: StreamMode = "values",
        interrupt_before_nodes: Collection[str] = (),
        interrupt_after_nodes: Collection[str] = (),
        step_timeout: float | None = None,
        checkpointer: Checkpointer = None,
        store: Any = None,
        cache: InMemoryCache | None = None,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        context_schema: Any = None,
        config: Mapping[str, Any] | None = None,
        name: str = UNNAMED,
        executor: Executor | None = None,
        debug: bool = False,
        **unsupported: Never,
    ) -> None:
        refuse("Pregel", unsupported)
        built = {key: _node(key, node, retry_policy, cache_policy) for key, node in nodes.items()}
        inputs, outputs = _reads(input_channels), _reads(output_channels)
        shown = _reads(list(channels) if stream_channels is None else stream_channels)
        subscribers: dict[str, list[str]] = {}
        used = [*inputs.keys, *outputs.keys, *shown.keys]
        for key, node in nodes.items():
            used += [*node._triggers, *built[key].reads.keys, *(c for c, _ in node._writes)]
            for channel in dict.fromkeys(node._triggers):
                subscribers.setdefault(channel, []).append(key)
        _check_channels(channels, used)
        if not any(key in subscribers for key in inputs.keys):
            raise ValueError(f"No node subscribes to the input {input_channels!r}. Add one.")
        program = Program(
            name,
            built,
            Topology(dict(channels), subscribers, tree_reducers=tree_reducers(channels)),
            accept=_acceptor(input_channels),
            updates=items_of,
            input_keys=inputs.keys,
            output=outputs,
            shown=shown,
            edges=_edges(nodes, inputs, outputs),
            schemas=[getattr(channel, "typ", Any) for channel in channels.values()],
            input_type=value_types(channels, inputs),
            output_type=value_types(channels, outputs),
        )
        super().__init__(
            program,
            checkpointer=checkpointer,
            store=store,
            cache=cache,
            context_schema=context_schema,
            interrupt_before=interrupt_before_nodes,
            interrupt_after=interrupt_after_nodes,
            step_timeout=step_timeout,
            executor=executor,
        )
        self.debug = debug
        self.stream_mode, self.config = stream_mode, None if config is None else dict(config)


def _check_channels(channels: Mapping[str, Any], used: Sequence[str]) -> None:
    for key, channel in channels.items():
        if not isinstance(channel, BaseChannel):
            raise TypeError(f"Channel {key!r} must be a channel, such as LastValue(int).")
        if key == "$" or is_join(key):
            raise ValueError(f"{key!r} is reserved. Give the channel another name.")
    for key in used:
        if key not in channels:
            raise ValueError(f"There is no channel {key!r}. {did_you_mean(key, channels)}")

"""`StateGraph`: the builder of graphs whose nodes share a state."""

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Never, Self

from typing_extensions import TypeVar

from eventpregel.core.channels import LastValue
from eventpregel.core.commands import END, START
from eventpregel.core.errors import GraphWarning
from eventpregel.graph import actions, validation
from eventpregel.graph.actions import coerced
from eventpregel.graph.arguments import refuse
from eventpregel.graph.compiled import Checkpointer, CompiledGraph
from eventpregel.graph.compiler import compile_spec
from eventpregel.graph.schemas import Channel, Schema, has_keys, read_schema, same_rule
from eventpregel.graph.spec import BranchSpec, GraphSpec, NodeSpec, Policies
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.hooks import Executor
from eventpregel.runtime.policies import (
    CachePolicy,
    Retries,
    Timeout,
    retry_policies,
    timeout_policy,
)
from eventpregel.runtime.program import UNNAMED

StateT = TypeVar("StateT", default=Any)
ContextT = TypeVar("ContextT", default=Any)
InputT = TypeVar("InputT", default=StateT)
OutputT = TypeVar("OutputT", default=StateT)

PathMap = Mapping[Any, str] | Sequence[str] | None


class CompiledStateGraph(CompiledGraph, Generic[StateT, ContextT, InputT, OutputT]):
    """What `StateGraph.compile` returns. Run it with `invoke` or `stream`."""

    builder: "StateGraph[StateT, ContextT, InputT, OutputT]"


def _policies(
    retry: Retries, cache: CachePolicy | None, handler: Callable[..., Any] | None, timeout: Timeout
) -> Policies:
    action = handler and actions.to_action(handler, actions.name_of(handler), also=["error"])
    return Policies(retry_policies(retry), cache, timeout_policy(timeout), action)


class StateGraph(Generic[StateT, ContextT, InputT, OutputT]):
    """Nodes that read a shared state and return updates to it, and the edges between them.

    Args:
        state_schema: A TypedDict, dataclass, attrs or pydantic class. `Annotated[type, reducer]`
            on a key says how its writes merge.
        context_schema: The type of `runtime.context`, which is never logged.
        input_schema: The keys that a caller may give. By default, the state's.
        output_schema: The keys that a run returns. By default, the state's.
    """

    def __init__(
        self,
        state_schema: type[StateT] | Any,
        context_schema: type[ContextT] | None = None,
        *,
        input_schema: type[InputT] | None = None,
        output_schema: type[OutputT] | None = None,
        **unsupported: Never,
    ) -> None:
        refuse("StateGraph", unsupported, ["context_schema", "input_schema", "output_schema"])
        self.context_schema = context_schema
        self._channels: dict[str, Channel] = {}
        self._schemas: list[Schema] = []
        self._spec = GraphSpec(
            self._adopt(state_schema),
            self._adopt(input_schema or state_schema),
            self._adopt(output_schema or state_schema),
        )

    # What the builder has been told. These are views: only its methods change it.

    @property
    def state_schema(self) -> Any:
        return self._spec.state.source

    @property
    def input_schema(self) -> Any:
        return self._spec.input.source

    @property
    def output_schema(self) -> Any:
        return self._spec.output.source

    @property
    def channels(self) -> Mapping[str, Channel]:
        """The channel of each key, from all the schemas."""
        return MappingProxyType(self._channels)

    @property
    def nodes(self) -> Mapping[str, NodeSpec]:
        """Each node by name, with its `runnable` and its options."""
        return MappingProxyType(self._spec.nodes)

    @property
    def edges(self) -> frozenset[tuple[str, str]]:
        """The plain edges, each as (source, target)."""
        return frozenset(self._spec.edges)

    @property
    def waiting_edges(self) -> frozenset[tuple[tuple[str, ...], str]]:
        """The joins, each as (sorted sources, target)."""
        return frozenset(self._spec.joins)

    @property
    def branches(self) -> Mapping[str, Mapping[str, BranchSpec]]:
        """The routers by source and name, each with its `path` and its `ends`."""
        branches = self._spec.branches.items()
        return MappingProxyType({source: MappingProxyType(named) for source, named in branches})

    def _adopt(self, source: Any) -> Schema:
        """Add a schema's keys to the graph's. A key that names no reducer takes any other's."""
        for known in self._schemas:
            if known.source == source:
                return known
        schema = read_schema(source)
        for key, channel in schema.channels.items():
            held = self._channels.get(key)
            if held and type(channel) is not LastValue and not same_rule(held, channel):
                raise ValueError(
                    f"Two schemas merge the key {key!r} in different ways."
                    " Give it the same reducer in both, or name it in the state schema only."
                )
        self._channels |= {k: c for k, c in schema.channels.items() if k not in self._channels}
        self._schemas.append(schema)
        return schema

    def _hinted_schema(self, function: Any) -> Schema | None:
        hint = actions.state_hint(function)
        return self._adopt(hint) if has_keys(hint) and not self._spec.state.reads.bare else None

    def add_node(
        self,
        node: str | Any,
        action: Any = None,
        *,
        defer: bool = False,
        metadata: Mapping[str, Any] | None = None,
        input_schema: Any = None,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Callable[..., Any] | None = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        timeout: Timeout = None,
        **unsupported: Never,
    ) -> Self:
        """Add a function, a Runnable or a compiled graph, under the given name or its own.

        Args:
            defer: Wait until nothing else is left to run.
            input_schema: What the node reads. By default, its first parameter's annotation.
            retry_policy: A `RetryPolicy`, or several, of which the first that matches applies.
            error_handler: Runs in the node's place once its retries are used up.
            destinations: Where its Commands go, for drawing and for `compile`'s checks.
            timeout: For an async node: seconds for each attempt, or a `TimeoutPolicy`.
        """
        refuse("add_node", unsupported, ["retry_policy", "error_handler", "timeout", "defer"])
        if not isinstance(node, str) and action is None:
            node, action = actions.name_of(node), node
        validation.check_name(node)
        name = str.__str__(node)
        if name in self._spec.nodes:
            raise ValueError(f"The graph already has a node {name!r}. Give this one another name.")
        action = coerced(bridge.adopted(action, is_root=False))
        callable_ = actions.to_action(action, name)
        schema = self._adopt(input_schema) if input_schema else self._hinted_schema(action)
        gotos: Mapping[str, str | None]
        if isinstance(destinations, Mapping):
            gotos = destinations
        else:
            gotos = dict.fromkeys(destinations or actions.declared_gotos(action))
        self._spec.nodes[name] = NodeSpec(
            action,
            callable_,
            schema or self._spec.state,
            _policies(retry_policy, cache_policy, error_handler, timeout),
            defer,
            dict(metadata or {}),
            gotos,
            error_handler is not None or (not gotos and actions.may_command(action)),
        )
        return self

    def set_node_defaults(
        self,
        *,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Callable[..., Any] | None = None,
        timeout: Timeout = None,
    ) -> Self:
        """Policies for the nodes that have none of their own."""
        given = _policies(retry_policy, cache_policy, error_handler, timeout)
        self._spec.defaults = given.over(self._spec.defaults)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run `end_key` after `start_key`; given several, once all of them have run."""
        sources = [start_key] if isinstance(start_key, str) else list(start_key)
        if not sources or not all(isinstance(name, str) for name in (*sources, end_key)):
            raise TypeError(f"An edge joins node names, not {start_key!r} and {end_key!r}.")
        if END in sources:
            raise ValueError("An edge cannot start at END. Start it at a node.")
        if end_key == START:
            raise ValueError("An edge cannot lead to START. Lead it to the first node instead.")
        *sources, target = map(str.__str__, (*sources, end_key))
        if isinstance(start_key, str):
            self._spec.edges[sources[0], target] = None
            return self
        for name in (*sources, target):
            if name not in self._spec.nodes and name != END:
                raise ValueError(f"A join names {name!r}, which is not a node yet. Add it first.")
        self._spec.joins[tuple(sorted(set(sources))), target] = None
        return self

    def add_conditional_edges(
        self,
        source: str,
        path: Callable[..., Hashable | Sequence[Any] | Any] | Any,
        path_map: PathMap = None,
    ) -> Self:
        """After `source`, go where `path(state)` says: a node, END, a Send, or a list of those.

        `path_map` translates what it returns to node names, or lists the names that it may return.
        """
        name = actions.name_of(path)
        action = actions.to_action(path, name)
        branches = self._spec.branches.setdefault(str.__str__(source), {})
        if name in branches and (name != "<lambda>" or branches[name].action == action):
            raise ValueError(f"{source!r} already has a router named {name!r}. Add it only once.")
        if path_map is None:
            path_map = actions.literals(actions.hints_of(path).get("return"))
        if path_map is not None and not isinstance(path_map, Mapping):
            path_map = {target: target for target in path_map}
        targets = None if path_map is None else dict(path_map)
        key = name if name not in branches else f"{name}{len(branches)}"
        branches[key] = BranchSpec(action, self._hinted_schema(path), targets, path)
        return self

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        """Add nodes, or (name, node) pairs, each with an edge to the next."""
        if not nodes:
            raise ValueError("A sequence needs at least one node.")
        previous = None
        for item in nodes:
            name, action = item if isinstance(item, tuple) else (actions.name_of(item), item)
            self.add_node(name, action)
            if previous is not None:
                self.add_edge(previous, name)
            previous = name
        return self

    def set_entry_point(self, key: str) -> Self:
        """Start at this node. The same as `add_edge(START, key)`."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(self, path: Any, path_map: PathMap = None) -> Self:
        """Start where `path(state)` says. The same as `add_conditional_edges(START, ...)`."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """End after this node. The same as `add_edge(key, END)`."""
        return self.add_edge(key, END)

    def compile(
        self,
        checkpointer: Checkpointer = None,
        *,
        cache: InMemoryCache | None = None,
        store: Any = None,
        interrupt_before: Collection[str] | None = None,
        interrupt_after: Collection[str] | None = None,
        name: str | None = None,
        strict: bool = False,
        step_timeout: float | None = None,
        executor: Executor | None = None,
        debug: bool = False,
        **unsupported: Never,
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """Check the graph and make it runnable.

        Args:
            checkpointer: An `EventLog`. For a subgraph: None to share its parent's, True to keep
                its state between calls, False to keep its state out of the log.
            store: Memory that threads share, which nodes get as `runtime.store`.
            interrupt_before: Nodes to pause before, or "*" for all.
            interrupt_after: Nodes to pause after, or "*" for all.
            strict: Raise where there would be a `GraphWarning`.
            step_timeout: Seconds that a superstep may take.
            debug: Print each update and each state as the graph runs.
        """
        refuse("compile", unsupported, ["checkpointer", "interrupt_before", "store", "strict"])
        validation.check_structure(self._spec)
        graph: CompiledStateGraph[StateT, ContextT, InputT, OutputT] = CompiledStateGraph(
            compile_spec(self._spec, self._channels, self._schemas, name or UNNAMED, strict),
            checkpointer=checkpointer,
            store=store,
            cache=cache,
            context_schema=self.context_schema,
            interrupt_before=interrupt_before,
            interrupt_after=interrupt_after,
            step_timeout=step_timeout,
            executor=executor,
        )
        graph.builder, graph.debug = self, debug
        for finding in validation.findings(self._spec):
            if strict:
                raise ValueError(finding)
            warnings.warn(finding, GraphWarning, stacklevel=2)
        return graph

"""From a graph that LangGraph built to one of ours with the same nodes and edges."""

import asyncio
import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import attrs
from langgraph.cache.memory import InMemoryCache as TheirCache
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph as TheirGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel

from eventpregel.core.commands import START
from eventpregel.graph.builder import CompiledStateGraph
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.graph.compiler import compile_spec
from eventpregel.graph.schemas import ROOT, Channel, Schema
from eventpregel.graph.spec import BranchSpec, GraphSpec, NodeSpec, Policies
from eventpregel.integrations.langgraph import policies, private
from eventpregel.integrations.langgraph.channels import as_channel, managed
from eventpregel.integrations.langgraph.closures import as_when_built
from eventpregel.integrations.langgraph.discovery import held_by
from eventpregel.integrations.langgraph.repeatable import make_repeatable
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.program import InputSpec, NodeCallable
from eventpregel.runtime.state.scope import require_scope

Graph = CompiledStateGraph[Any, Any, Any, Any]

_subgraphs: WeakKeyDictionary[Any, Graph] = WeakKeyDictionary()
_caches: WeakKeyDictionary[Any, InMemoryCache] = WeakKeyDictionary()


def as_root(graph: Any) -> Graph:
    """With LangGraph's limit on steps, which a subgraph would take from its caller."""
    app = as_subgraph(graph).with_config()
    app.config = {"recursion_limit": private.default_recursion_limit(), **(app.config or {})}
    return app


def as_subgraph(graph: Any) -> Graph:
    """Without its saver: a subgraph is logged with its caller."""
    compiled = compiled_form(graph)
    if compiled not in _subgraphs:
        make_repeatable()
        _subgraphs[compiled] = as_when_built(compiled, lambda: _convert(compiled))
    return _subgraphs[compiled]


def compiled_form(graph: Any) -> Any:
    private.check_version()
    if isinstance(graph, StateGraph):
        return graph.compile()
    if isinstance(graph, TheirGraph):
        return graph
    if isinstance(graph, Pregel):
        raise TypeError(
            f"{graph.name!r} is a LangGraph @entrypoint or a bare Pregel graph, and only a"
            " StateGraph can be adopted. Import `entrypoint` or `Pregel` from eventpregel instead."
        )
    raise TypeError(
        f"adopt takes a LangGraph StateGraph, compiled or not, and got {type(graph).__module__}."
        f"{type(graph).__name__}. An eventpregel graph needs no adopting."
    )


def _convert(graph: Any) -> Graph:
    builder = graph.builder
    if builder.nodes.keys() != graph.nodes.keys() - {START}:
        raise ValueError(
            f"The builder of {graph.name!r} has changed since it was compiled. Compile it again."
        )
    channels = {key: as_channel(channel) for key, channel in builder.channels.items()}
    schema = cache(lambda source: _schema(source, builder.schemas[source], channels))
    spec = GraphSpec(
        schema(builder.state_schema), schema(builder.input_schema), schema(builder.output_schema)
    )
    for name, node in builder.nodes.items():
        if not node.is_error_handler:
            handler = builder.nodes.get(node.error_handler_node)
            spec.nodes[name] = _node(name, node, schema(node.input_schema), handler)
    # LangGraph keeps edges in sets, whose order differs from process to process.
    spec.edges = dict.fromkeys(sorted(builder.edges))
    spec.joins = dict.fromkeys(sorted((tuple(sorted(s)), end) for s, end in builder.waiting_edges))
    for source, branches in builder.branches.items():
        spec.branches[source] = {
            name: BranchSpec(_action(path, name), reads and schema(reads), targets or None, path)
            for name, (path, targets, reads) in branches.items()
        }
    schemas = [schema(source) for source in builder.schemas]
    program = compile_spec(spec, channels, schemas, graph.name, strict=False)
    traced = {
        name: attrs.evolve(program.nodes[name], trace_policy=builder.nodes[name].trace_policy)
        for name in spec.nodes
    }
    app: Graph = CompiledStateGraph(
        attrs.evolve(program, nodes={**program.nodes, **traced}, ignored_keys=_AnyKey()),
        checkpointer=graph.checkpointer if isinstance(graph.checkpointer, bool) else None,
        store=graph.store,
        cache=graph.cache and _cache_in_place_of(graph.cache),
        context_schema=graph.context_schema,
        interrupt_before=graph.interrupt_before_nodes,
        interrupt_after=graph.interrupt_after_nodes,
        step_timeout=graph.step_timeout,
    )
    app.stream_mode, app.debug, app.builder = graph.stream_mode, graph.debug, builder
    return app.with_config(graph.config)


class _AnyKey(frozenset[str]):
    """LangGraph drops a write to an unknown key without a word, and its libraries rely on that."""

    def __contains__(self, key: object) -> bool:
        return True


def _cache_in_place_of(theirs: Any) -> InMemoryCache:
    if not isinstance(theirs, TheirCache):
        raise TypeError(
            f"The graph's {type(theirs).__name__} cannot be adopted. Compile it with LangGraph's"
            " InMemoryCache, or with none."
        )
    return _caches.setdefault(theirs, InMemoryCache())


def _schema(source: Any, keys: Mapping[str, Any], channels: Mapping[str, Channel]) -> Schema:
    own = {key: channels[key] for key in keys if key in channels}
    if list(keys) == [ROOT]:
        return Schema(source, own, InputSpec([ROOT], bare=True))
    computed = {key: managed(kind) for key, kind in keys.items() if key not in channels}
    is_class = dataclasses.is_dataclass(source) or (
        isinstance(source, type) and issubclass(source, BaseModel)
    )
    build = (lambda state: source(**state)) if is_class else None
    return Schema(source, own, InputSpec(list(own), False, build, computed))


def _node(name: str, node: Any, schema: Schema, handler: Any) -> NodeSpec:
    runnable = node.runnable
    source = next(filter(None, private.functions_of(runnable) or ()), runnable)
    if isinstance(runnable, Pregel):
        source = runnable = as_subgraph(runnable)
    elif isinstance(source, CompiledGraph):  # LangGraph took it for a function.
        runnable = source
    elif private.manages_shell(source):
        runnable = _UnlessExperiment(runnable)
    chosen = Policies(
        policies.retry_policies(node.retry_policy),
        policies.cache_policy(node.cache_policy),
        policies.timeout_policy(node.timeout),
        handler and _action(handler.runnable, name),
    )
    gotos = node.ends if isinstance(node.ends, Mapping) else dict.fromkeys(node.ends or ())
    about = node.defer, dict(node.metadata or {}), gotos, True
    return NodeSpec(source, _action(runnable, name), schema, chosen, *about)


def _action(runnable: Any, name: str) -> NodeCallable:
    """With only the forms that the user wrote, so that a blocking node is run as one."""
    plain, awaited = private.functions_of(runnable) or (True, True)
    forms = runnable.invoke if plain else None, runnable.ainvoke if awaited else None
    return NodeCallable(name, *forms, [("config", "config")])


@attrs.frozen
class _UnlessExperiment:
    """A node that only starts or stops a process for a tool, which can also start it itself."""

    runnable: Any

    def invoke(self, state: Any, config: Any) -> Any:
        return None if require_scope("A node").is_isolated else self.runnable.invoke(state, config)

    async def ainvoke(self, state: Any, config: Any) -> Any:
        return await asyncio.to_thread(self.invoke, state, config)


def subgraphs_held_by(node: Any) -> list[Graph]:
    return [as_subgraph(each) for each in held_by(node) if isinstance(each, TheirGraph)]

"""From a `StateGraph`'s specification to the program that the runtime executes."""

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any, get_origin

import attrs
from typing_extensions import is_typeddict

from eventpregel.core.channels import BinaryOperatorAggregate, NamedBarrierValue
from eventpregel.core.commands import END, START
from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.joins import join_name
from eventpregel.core.topology import Topology, TreeReducer
from eventpregel.graph.compiled import OWN_INVOKE, CompiledGraph
from eventpregel.graph.messages import MessageTrees, is_add_messages
from eventpregel.graph.schemas import ROOT, Channel, Schema, items_of, root_items
from eventpregel.graph.spec import BranchSpec, GraphSpec
from eventpregel.graph.write_check import write_check
from eventpregel.runtime.program import InputSpec, Items, Node, NodeCallable, Program, Router
from eventpregel.runtime.state.inputs import shape


def compile_spec(
    spec: GraphSpec,
    channels: Mapping[str, Channel],
    schemas: Sequence[Schema],
    name: str,
    strict: bool,
) -> Program:
    # Plain edges need no channel: they are routes. A join is a barrier that its sources write to.
    joins = {
        join_name(sources, target): (sources, target)
        for sources, target in spec.joins
        if target != END
    }
    barriers = {key: NamedBarrierValue(str, sources) for key, (sources, _) in joins.items()}
    topology = Topology(
        {**channels, **barriers},
        {key: [target] for key, (_, target) in joins.items()},
        frozenset(key for key, node in spec.nodes.items() if node.defer),
        tree_reducers(channels),
    )
    bare = spec.state.reads.bare
    return Program(
        name,
        _nodes(spec, joins),
        topology,
        accept=root_items if bare else _accept,
        updates=root_items if bare else items_of,
        input_keys=frozenset(spec.input.channels),
        output=attrs.evolve(spec.output.reads, managed={}),
        shown=InputSpec([ROOT], bare=True)
        if bare
        else InputSpec(list(channels), False, _full(spec, channels)),
        edges=list(dict.fromkeys(spec.arrows())),
        ignored_keys=frozenset(key for schema in schemas for key in schema.reads.managed),
        schemas=[schema.source for schema in schemas],
        check=write_check(spec.state),
        strict=strict,
        input_type=_described(spec.input),
        output_type=_described(spec.output),
    )


def _described(schema: Schema) -> Any:
    """The schema itself, unless it is a plain class, or has keys that the engine computes."""
    reads = schema.reads
    is_dict = is_typeddict(get_origin(schema.source) or schema.source)
    if reads.bare or reads.build is not None or (is_dict and not reads.managed):
        return schema.source
    return value_types(schema.channels, reads)


def value_types(channels: Mapping[str, Channel], reads: InputSpec) -> Any:
    """The type of a bare value, or else each key's."""
    types = {key: getattr(channels[key], "typ", Any) for key in reads.keys}
    return shape(reads, types)


def _full(spec: GraphSpec, channels: Mapping[str, Channel]) -> Any:
    """How to make an instance of the whole state, if one schema covers it."""
    return spec.state.reads.build if len(channels) == len(spec.state.channels) else None


def tree_reducers(channels: Mapping[str, Channel]) -> dict[str, TreeReducer]:
    return {
        key: MessageTrees()
        for key, channel in channels.items()
        if type(channel) is BinaryOperatorAggregate and is_add_messages(channel.operator)
    }


def _accept(given: Any) -> Items:
    try:
        return items_of(given)
    except InvalidUpdateError:
        raise InvalidUpdateError(
            f"The input {given!r:.80} is not a state. Give a dict of state keys."
        ) from None


def _nodes(spec: GraphSpec, joins: Mapping[str, tuple[Sequence[str], str]]) -> dict[str, Node]:
    edges: dict[str, list[str]] = {}
    for source, target in spec.edges:
        if target != END:
            edges.setdefault(source, []).append(target)

    def wired(node: Node, schema: Schema) -> Node:
        branches = spec.branches.get(node.name, {}).values()
        return attrs.evolve(
            node,
            edges=edges.get(node.name, ()),
            joins=[key for key, (sources, _) in joins.items() if node.name in sources],
            routers=[_router(branch, schema) for branch in branches],
        )

    translate = _start_of_root if spec.state.reads.bare else None
    nodes = {START: wired(Node(START, None, spec.input.reads, translate), spec.state)}
    for name, given in spec.nodes.items():
        policies = given.policies.over(spec.defaults)
        node = Node(
            name,
            given.action,
            given.schema.reads,
            retry=policies.retry,
            timeout=policies.timeout,
            cache=policies.cache,
            handler=policies.handler,
            metadata=given.metadata,
            source=given.source,
            is_subgraph=isinstance(given.source, CompiledGraph),
            passes_trees=_only_runs_a_graph(given.action),
        )
        nodes[name] = wired(node, given.schema)
    return nodes


def _only_runs_a_graph(action: NodeCallable) -> bool:
    """Not if a subclass, a mock or a tracing library has put its own `invoke` in the way."""
    forms = zip((action.plain, action.coroutine), OWN_INVOKE, strict=True)
    return all(type(form) is MethodType and form.__func__ is own for form, own in forms)


def _router(branch: BranchSpec, default: Schema) -> Router:
    action, reads = branch.action, (branch.schema or default).reads
    return Router(action, reads, branch.targets, not branch.schema)


def _start_of_root(given: Any) -> Items:
    """A logged input is always keyed; an edit as START gives the bare value."""
    return given.items() if isinstance(given, dict) and set(given) <= {ROOT} else root_items(given)

"""A compiled graph as the runtime sees it, whichever API built it."""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any, Final

import attrs
import orjson

from eventpregel.codec import ValueCodec
from eventpregel.core import structs
from eventpregel.core.barrier import Barrier, Check
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import GraphWarning, InvalidUpdateError
from eventpregel.core.events import GraphDeclared
from eventpregel.core.joins import is_join
from eventpregel.core.merging import state_of
from eventpregel.core.topology import Topology
from eventpregel.core.values.trees import TAG, Codec, Tree
from eventpregel.runtime.origins import Identity, identity_of
from eventpregel.runtime.policies import CachePolicy, RetryPolicy, TimeoutPolicy

PACKAGE_FOLDER: Final = os.path.dirname(os.path.dirname(__file__)) + os.sep
UNNAMED: Final = "graph"

Items = Iterable[tuple[str, Any]]


class LoggedWrites(list[tuple[str, Any]]):
    """An input or an update that was read from a log. It is already in keys and values."""


@structs.frozen
class NodeCallable:
    """User code: a blocking form, an async form or both, and the extra arguments it asks for."""

    name: str
    plain: Callable[..., Any] | None
    coroutine: Callable[..., Any] | None = None
    wants: Sequence[tuple[str, str]] = ()  # a parameter's name, and what to pass for it

    direct: Callable[[Any], Any] | None = attrs.field(init=False)
    """The blocking form, if it needs nothing but the input."""

    @direct.default
    def _direct(self) -> Callable[[Any], Any] | None:
        return None if self.wants else self.plain


@structs.frozen(eq=False)
class InputSpec:
    """Which channels make up a value, and in what shape."""

    keys: Sequence[str]
    bare: bool = False  # the one key's value, rather than a dict
    build: Callable[[dict[str, Any]], Any] | None = None
    managed: Mapping[str, Callable[[int], Any]] = attrs.Factory(dict)  # of the steps remaining

    is_plain: bool = attrs.field(init=False)
    """Whether a node gets the dict of the keys as it is."""

    @is_plain.default
    def _is_plain(self) -> bool:
        return not (self.bare or self.build or self.managed)


@structs.frozen
class Router:
    action: NodeCallable
    reads: InputSpec
    targets: Mapping[Any, str] | None
    sees_result: bool = False  # besides its keys, it is shown any others that the node returned


@structs.frozen
class Node:
    name: str
    action: NodeCallable | None  # None passes the input on
    reads: InputSpec
    translate: Callable[[Any], Items] | None = None  # from result to writes, if not an update
    then: Sequence[NodeCallable] = ()  # each is given the result so far
    edges: Sequence[str] = ()
    joins: Sequence[str] = ()
    routers: Sequence[Router] = ()
    retry: Sequence[RetryPolicy] = ()
    timeout: TimeoutPolicy | None = None
    cache: CachePolicy | None = None
    handler: NodeCallable | None = None
    metadata: Mapping[str, Any] = attrs.Factory(dict)
    tags: Sequence[str] = ()
    trace_policy: Any = None  # LangGraph's, which masks what tracers are shown of the node
    source: Any = None  # what the user gave as the node
    is_subgraph: bool = False
    passes_trees: bool = False  # It is a graph, and no user code sees its input or its result.

    direct: Callable[[Any], Any] | None = attrs.field(init=False)
    """The function to call, if there is nothing more to running the node than that."""
    blocks: bool = attrs.field(init=False)
    """Whether all its code is blocking, so that one thread can see a task through."""
    identity: Identity = attrs.field(init=False)
    """What a cache knows it by."""

    @identity.default
    def _identity(self) -> Identity:
        return identity_of(self.source) if self.cache else Identity("")

    @direct.default
    def _direct(self) -> Callable[[Any], Any] | None:
        return (
            None
            if self.then or self.cache or self.timeout or not self.action
            else self.action.direct
        )

    @blocks.default
    def _blocks(self) -> bool:
        return not self.timeout and all(action.coroutine is None for action in self.actions())

    def actions(self) -> list[NodeCallable]:
        listed = (self.action, self.handler, *self.then, *(r.action for r in self.routers))
        return [action for action in listed if action is not None]


@structs.frozen(slots=False, eq=False)
class Program:
    name: str = attrs.field()
    nodes: Mapping[str, Node]
    topology: Topology
    accept: Callable[[Any], Items]
    """From a run's input to the writes that it asks for."""
    updates: Callable[[Any], Items]
    """From what a node returned, Commands aside, to the writes that it asks for."""
    input_keys: Collection[str]
    output: InputSpec
    shown: InputSpec
    edges: Sequence[tuple[str, str, str, str | None]] = ()  # source, target, kind, label
    ignored_keys: Collection[str] = ()
    schemas: Sequence[Any] = ()
    check: Check | None = None
    strict: bool = False
    is_entrypoint: bool = False
    input_type: Any = Any  # a type, or a dict from keys to types
    output_type: Any = Any

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"A graph's name is text that is not empty, not {name!r}.")

    def warn_or_raise(self, message: str, error: type[Exception] = InvalidUpdateError) -> None:
        """Warn of a likely mistake, at the user's own line, or raise if the graph is strict."""
        if self.strict:
            raise error(message)
        level, frame = 1, inspect.currentframe()
        while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            level, frame = level + 1, frame.f_back
        warnings.warn(message, GraphWarning, stacklevel=level)

    @cached_property
    def writable(self) -> frozenset[str]:
        return frozenset(key for key in self.topology.channels if not is_join(key))

    @cached_property
    def needs_loop(self) -> bool:
        """Whether some of its code can only be awaited."""
        return any(
            node.timeout or any(action.plain is None for action in node.actions())
            for node in self.nodes.values()
        )

    @cached_property
    def codec(self) -> Codec:
        return ValueCodec(self.schemas)

    @cached_property
    def reading_codec(self) -> Codec:
        return ValueCodec(self.schemas, "read")

    @cached_property
    def volatile_codec(self) -> Codec:
        """For a run with no log, whose state may hold any object."""
        return ValueCodec(mode="volatile")

    def barrier(self, codec: Codec, *, durable: bool = True) -> Barrier:
        return Barrier(self.topology, codec, self.check, compact=durable)

    @cached_property
    def outline(self) -> dict[str, Any]:
        """The graph's shape, for readers who have none of its code."""
        topology = self.topology
        triggers: dict[str, list[str]] = {}
        for key, nodes in topology.subscribers.items():
            for node in nodes:
                triggers.setdefault(node, []).append(key)
        return {
            "name": self.name,
            "nodes": list(self.nodes),
            "edges": [list(edge) for edge in self.edges],
            "triggers": triggers,
            "deferred": sorted(topology.deferred),
            "keys": list(self.shown.keys),
            "channels": {key: type(channel).__name__ for key, channel in topology.channels.items()},
        }

    def _declare(self, codec: Codec) -> GraphDeclared:
        states = {
            key: state_of(channel.from_checkpoint(MISSING), key, codec)
            for key, channel in self.topology.channels.items()
            if key not in self.topology.untracked
        }
        initial = {key: s.shown for key, s in states.items() if s.shown is not MISSING}
        saved = {key: s.saved for key, s in states.items() if s.saved is not MISSING}
        return declared(self.outline, initial, saved)

    @cached_property
    def declaration(self) -> GraphDeclared:
        return self._declare(self.codec)

    @cached_property
    def volatile_declaration(self) -> GraphDeclared:
        return self._declare(self.volatile_codec)


def declared(
    outline: Mapping[str, Any], initial: Mapping[str, Tree], saved: Mapping[str, Tree]
) -> GraphDeclared:
    # Initial values may be random, so only their types count.
    types = {key: _type_of(tree) for key, tree in initial.items()}
    fingerprint = sha256(orjson.dumps([outline, types])).hexdigest()[:16]
    return GraphDeclared(fingerprint, outline, initial, saved)


def _type_of(tree: Tree) -> list[Any]:
    if type(tree) is dict and TAG in tree:
        return [tree[TAG], tree.get("type")]
    return [type(tree).__name__]

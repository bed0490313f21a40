"""`CompiledGraph`: what a user calls, whichever API built the graph.

A method checks its arguments, turns them into `Options`, and hands a flow of the runtime to the
blocking or the async driver. It keeps nothing between calls.
"""

import copy
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final, Self, TypeAlias, Unpack

import attrs

from eventpregel.core.commands import StateUpdate
from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.projection import Projection
from eventpregel.graph import calls, json_schemas, validation
from eventpregel.graph.arguments import missing_attribute, refuse
from eventpregel.graph.calls import CallArguments, Configs, Recording, ReplayArguments
from eventpregel.graph.subgraphs import ONLY_ASYNC, drive_as_needed, graphs_in, locate
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.calls.descriptions import is_closure
from eventpregel.runtime.calls.store import recorded
from eventpregel.runtime.drivers.flows import Flow, adrive, aiterate, drive, iterate, run_blocking
from eventpregel.runtime.drivers.scheduler import DEFAULT_THREADS, ThreadScheduler
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.hooks import Config, Executor
from eventpregel.runtime.policies import seconds
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.injection import node_config
from eventpregel.runtime.state.options import Options, merge_configs
from eventpregel.runtime.state.scope import SCOPE_KEY, Scope
from eventpregel.runtime.state.streams import StreamMode
from eventpregel.runtime.views.snapshots import StateSnapshot

if TYPE_CHECKING:
    from eventpregel.graph.drawing import Drawing
    from eventpregel.graph.recovery import Recovery
    from eventpregel.replay.report import ReplayReport
    from eventpregel.runtime.views.history import History

Checkpointer: TypeAlias = EventLog | bool | None
_ARGUMENTS = frozenset(CallArguments.__annotations__)
_SETTABLE = (
    *("name", "checkpointer", "store", "cache", "config", "context_schema", "step_timeout"),
    *("interrupt_before_nodes", "interrupt_after_nodes", "stream_mode", "debug"),
)


class CompiledGraph:
    """A runnable graph. One object serves any number of threads, in sync and async code alike."""

    stream_mode: StreamMode = "updates"
    debug = False
    _on_open: Callable[[Any], None] | None = None  # set on the graph of a what-if's branch

    def __init__(
        self,
        program: Program,
        *,
        checkpointer: Checkpointer = None,
        store: Any = None,
        cache: InMemoryCache | None = None,
        context_schema: Any = None,
        interrupt_before: Collection[str] | None = None,
        interrupt_after: Collection[str] | None = None,
        step_timeout: float | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._program, self._executor = program, executor
        self.checkpointer, self.store, self.cache = checkpointer, store, cache
        self.context_schema, self.step_timeout = context_schema, seconds(step_timeout)
        self.config: dict[str, Any] | None = None
        self.interrupt_before_nodes: Collection[str] = validation.breakpoints(
            interrupt_before, program.nodes
        )
        self.interrupt_after_nodes: Collection[str] = validation.breakpoints(
            interrupt_after, program.nodes
        )
        self._is_closure = any(is_closure(node.source) for node in program.nodes.values())
        self._check_parts()
        validation.check_timeouts(program.nodes.values())
        recorded(store)
        if executor is not None:
            if not hasattr(executor, "check"):
                raise TypeError(f"The executor must be a RayExecutor, not {executor!r}.")
            for node in program.nodes.values():
                executor.check(node)

    def _check_parts(self) -> None:
        if not isinstance(self.checkpointer, EventLog | bool | None):
            raise TypeError(
                f"The checkpointer must be an EventLog, not {type(self.checkpointer).__name__}."
                " Use EventLog('agent.db'), or EventLog() for one in memory."
            )
        if not isinstance(self.cache, InMemoryCache | None):
            raise TypeError(f"The cache must be eventpregel's InMemoryCache, not {self.cache!r}.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def name(self) -> str:
        """The name that it was compiled with, under which its runs are logged and traced."""
        return self._program.name

    @name.setter
    def name(self, name: str) -> None:
        self._program = attrs.evolve(self._program, name=name)

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        """The graph's name, or `name` if given, with `suffix` added. LangChain asks for this."""
        return (name or self.name) + (suffix or "")

    def with_config(self, config: Config | None = None, **more: Any) -> Self:
        """A copy of the graph whose calls start from this config."""
        bound = copy.copy(self)
        bound.config = merge_configs(self.config, config, more)
        return bound

    def copy(self, update: Mapping[str, Any] | None = None) -> Self:
        """A copy of the graph, with the attributes in `update` set, such as `checkpointer`."""
        copied = copy.copy(self)
        for name, value in (update or {}).items():
            if name not in _SETTABLE:
                raise TypeError(f"copy cannot set {name!r}. It can set {', '.join(_SETTABLE)}.")
            setattr(copied, name, value)
        copied._check_parts()
        return copied

    # As a step of a LangChain chain, which takes any callable

    def __call__(self, input: Any, *, run_manager: object = None) -> Any:
        """LangChain wraps a callable, passes `run_manager`, and runs the Runnable it returns."""
        if run_manager is None:
            raise TypeError("A graph is not a function. Use graph.invoke(input, config).")
        return bridge.as_runnable(self)

    def astream_events(self, input: Any, config: Config | None = None, **arguments: Any) -> Any:
        """LangChain's events for the run, its nodes, and the models and tools that they call."""
        return bridge.as_runnable(self).astream_events(input, config, **arguments)

    def __or__(self, following: Any) -> Any:
        return bridge.as_runnable(self) | following

    def __ror__(self, preceding: Any) -> Any:
        return preceding | bridge.as_runnable(self)

    # Running

    def _options(
        self, config: Config | None, arguments: CallArguments, parent: Scope | None = None
    ) -> Options:
        if not _ARGUMENTS.issuperset(arguments):
            refuse("A call of a graph", arguments, _ARGUMENTS)
        self._check_parts()
        program = self._program
        outer = parent.attempt.run.options if parent else None
        langchain = bridge.langchain()
        ambient = (langchain and langchain.ambient_config()) or (
            parent and node_config(parent.attempt)
        )
        merged = merge_configs(ambient or None, self.config, config)
        if parent is None:
            calls.refuse_in_experiment(
                config, f"runs the graph {self.name!r} on a thread of its own"
            )
            calls.leave_task(merged["configurable"], config)
            if self.checkpointer is True:
                raise RuntimeError("checkpointer=True is for a subgraph. Give an EventLog instead.")
        context, what_if = arguments.get("context"), arguments.get("what_if")
        if what_if is not None and parent is not None:
            raise ValueError("what_if covers a whole run. Give it to the outermost graph.")
        before, after = arguments.get("interrupt_before"), arguments.get("interrupt_after")
        return Options(
            merged,
            calls.chosen_keys(program, arguments.get("output_keys")) or program.output,
            self.checkpointer,
            calls.as_context(self.context_schema, _or(context, outer and outer.context)),
            _or(recorded(self.store), outer and outer.store),
            _or(self.cache, outer and outer.cache),
            _or(self._executor, outer and outer.executor),
            what_if,
            validation.breakpoints(before or self.interrupt_before_nodes, program.nodes),
            validation.breakpoints(after or self.interrupt_after_nodes, program.nodes),
            arguments.get("durability") or "sync",
            self.step_timeout,
            is_closure=self._is_closure,
            allow_hosts=(*(outer.allow_hosts if outer else ()), *calls.hosts(arguments)),
            on_open=self._on_open,
        )

    def _invoke(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        parent = calls.parent_of(self.checkpointer, self.config, config)
        version, options = calls.version_of(arguments), self._options(config, arguments, parent)
        program, printed = self._program, calls.printed_modes(arguments, self.debug)
        printer = calls.listener_for(program, arguments, None, printed) if printed else None
        result = yield from launch(program, options, given, printer, parent, is_async=is_async)
        return calls.returned(result, options.output, version)

    def _stream(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        parent = calls.parent_of(self.checkpointer, self.config, config)
        options = self._options(config, arguments, parent)
        # Given a node's own config, it is being streamed as that node: its value is what counts.
        default = (
            "values" if SCOPE_KEY in merge_configs(config)["configurable"] else self.stream_mode
        )
        printed = calls.printed_modes(arguments, self.debug)
        listener = calls.listener_for(self._program, arguments, default, printed)
        return (
            yield from launch(self._program, options, given, listener, parent, is_async=is_async)
        )

    def invoke(
        self, input: Any, config: Config | None = None, **arguments: Unpack[CallArguments]
    ) -> Any:
        """Run until the graph is done or pauses, and return its output.

        `input` starts a new turn; None goes on from where the thread stands; a `Command` answers,
        edits or redirects it. With a `stream_mode` other than "values", returns a list of chunks.
        """
        if arguments.get("stream_mode") not in (None, "values"):
            return list(self.stream(input, config, **arguments))
        return drive(self._invoke(input, config, arguments, is_async=False))

    async def ainvoke(
        self, input: Any, config: Config | None = None, **arguments: Unpack[CallArguments]
    ) -> Any:
        """`invoke` for async code: run until the graph is done or pauses, and return its output."""
        if arguments.get("stream_mode") not in (None, "values"):
            return [chunk async for chunk in self.astream(input, config, **arguments)]
        return await adrive(self._invoke(input, config, arguments, is_async=True))

    def stream(
        self, input: Any, config: Config | None = None, **arguments: Unpack[CallArguments]
    ) -> Generator[Any, None, None]:
        """Like `invoke`, but yields as it goes. Closing the stream cancels the run."""
        return iterate(self._stream(input, config, arguments, is_async=False))

    def astream(
        self, input: Any, config: Config | None = None, **arguments: Unpack[CallArguments]
    ) -> AsyncGenerator[Any, None]:
        """Like `ainvoke`, but yields as it goes. Closing the stream cancels the run."""
        return aiterate(self._stream(input, config, arguments, is_async=True))

    def batch(
        self,
        inputs: Sequence[Any],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **arguments: Unpack[CallArguments],
    ) -> list[Any]:
        """`invoke` for each input, side by side, with one config or one each."""
        configs, width = calls.spread(inputs, config)
        scheduler = ThreadScheduler(width or DEFAULT_THREADS)
        try:
            invoke = partial(self.invoke, **arguments)
            jobs = [scheduler.submit(invoke, *call) for call in zip(inputs, configs, strict=True)]
            return calls.gathered(
                [job.exception() or [job.result()] for job in jobs], return_exceptions
            )
        finally:
            scheduler.close()

    async def abatch(
        self,
        inputs: Sequence[Any],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **arguments: Unpack[CallArguments],
    ) -> list[Any]:
        """`ainvoke` for each input, side by side, with one config or one each."""
        import asyncio

        configs, width = calls.spread(inputs, config)
        room = asyncio.Semaphore(width or len(inputs))

        async def one(given: Any, config: Config | None) -> list[Any]:
            async with room:
                return [await self.ainvoke(given, config, **arguments)]

        outcomes = await asyncio.gather(*map(one, inputs, configs), return_exceptions=True)
        return calls.gathered(outcomes, return_exceptions)

    # Reading and editing a thread

    def _thread(self, config: Config, what: str) -> tuple[EventLog, Options]:
        merged = merge_configs(self.config, config)
        self._check_parts()
        if not isinstance(self.checkpointer, EventLog):
            raise ValueError(f"{what} needs a log: compile(checkpointer=EventLog('agent.db')).")
        store = recorded(self.store)
        return self.checkpointer, Options(
            merged, self._program.output, self.checkpointer, store=store
        )

    def _history(self, config: Config, what: str) -> "tuple[History, Options]":
        from eventpregel.runtime.views.history import History

        log, options = self._thread(config, what)
        find, codec = partial(locate, self._program), self._program.reading_codec
        return History(repository_of(log), options.thread, find, codec), options

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's newest checkpoint, or the one that the config names."""
        history, options = self._history(config, "get_state")
        return history.state(options.ns, options.checkpoint_id, subgraphs=subgraphs)

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """`get_state` for async code: the newest checkpoint, or the one that the config names."""
        import asyncio

        return await asyncio.to_thread(self.get_state, config, subgraphs=subgraphs)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The checkpoints of every branch, newest first. `filter` matches their metadata."""
        history, options = self._history(config, "get_state_history")
        end = merge_configs(before)["configurable"].get("checkpoint_id")
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ValueError(f"limit is a whole number, 0 or more, or None for all, not {limit!r}.")
        return history.checkpoints(options.ns, options.checkpoint_id, end, filter or {}, limit)

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[StateSnapshot, None]:
        """`get_state_history` for async code: the checkpoints of every branch, newest first."""
        import asyncio

        snapshots = self.get_state_history(config, filter=filter, before=before, limit=limit)
        while (snapshot := await asyncio.to_thread(next, snapshots, None)) is not None:
            yield snapshot

    def _edit(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]], *, is_async: bool
    ) -> Flow[dict[str, Any]]:
        from eventpregel.runtime.execution.update_state import edit

        _, options = self._thread(config, "update_state")
        calls.refuse_in_experiment(config, f"edits thread {options.thread!r}")
        return edit(self._program, options, supersteps, self._program_in, is_async=is_async)

    def _program_in(self, projection: Projection, ns: str) -> Program:
        if (program := locate(self._program, projection, ns)) is None:
            raise InvalidUpdateError(
                f"Cannot find the subgraph that runs in {ns!r}, whose reducers an edit needs."
                " Add it as a node, or refer to it by name in the node's own code."
            )
        return program

    def update_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """Write `values` as if `as_node` had, and return the config of the new checkpoint.

        By default, that is the node that wrote last. Editing an older checkpoint starts a branch.
        """
        return self.bulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    async def aupdate_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """`update_state` for async code: write `values`, and return the new checkpoint's config."""
        return await self.abulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    def bulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """Several supersteps of edits, all committed or none."""
        return drive(self._edit(config, supersteps, is_async=False))

    async def abulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """`bulk_update_state` for async code: supersteps of edits, all committed or none."""
        return await adrive(self._edit(config, supersteps, is_async=True))

    # Replay and recovery

    def replay(
        self, recording: Recording, thread: object = None, **options: Unpack[ReplayArguments]
    ) -> "ReplayReport":
        """Check today's code against a recorded thread, without calling any effect.

        `recording` is an exported file, a log's file or an `EventLog`. `thread` may be left out
        for an export, and for a log that has only one.
        """
        flow = partial(self._replay, recording, thread, options)
        report = drive_as_needed(self._program, flow)
        if (found := report.divergence) is not None and ONLY_ASYNC in found.summary:
            again = run_blocking(adrive(flow(is_async=True)))
            if again.divergence is None or again.divergence.offset > found.offset:
                return again
        return report

    async def areplay(
        self, recording: Recording, thread: object = None, **options: Unpack[ReplayArguments]
    ) -> "ReplayReport":
        """`replay` for async code: check today's code against a recorded thread."""
        return await adrive(self._replay(recording, thread, options, is_async=True))

    def _replay(
        self, recording: Recording, thread: object, given: ReplayArguments, **how: Any
    ) -> "Flow[ReplayReport]":
        from eventpregel.graph.replaying import replay

        context, hosts = given.get("context"), given.get("allow_hosts")
        options = self._options(given.get("config"), {"context": context, "allow_hosts": hosts})
        return replay(self._program, options, recording, thread, given, **how)

    def recover(
        self, *, context: Any = None, config: Config | None = None, experiments: bool = False
    ) -> "list[Recovery]":
        """Finish the runs whose process died, side by side. Paused and live ones are left alone.

        Any number of processes may do this at once: each thread is taken up by one of them.
        Experiments are left alone too, unless `experiments` is true.
        """
        from eventpregel.graph.recovery import recover

        log, _ = self._thread(config or {}, "recover")
        calls.refuse_in_experiment(config, "recovers a log's threads")
        options = self._options(config, {"context": context})
        return recover(self._program, options, repository_of(log), experiments=experiments)

    # The graph's parts

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, "CompiledGraph"]]:
        """The nodes that run a graph, as `node` or `node|inner_node`, each with that graph."""
        for name, node in self._program.nodes.items():
            logged = [g for g in graphs_in(node) if g is not self and g.checkpointer is not False]
            for graph in logged[:1]:
                inner = graph.get_subgraphs(recurse=True) if recurse else ()
                found = [(name, graph), *((f"{name}|{path}", g) for path, g in inner)]
                yield from (pair for pair in found if namespace in (None, pair[0]))

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> AsyncGenerator[tuple[str, "CompiledGraph"], None]:
        """`get_subgraphs` for async code: the nodes that run a graph, each with that graph."""
        for found in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield found

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> "Drawing":
        """The graph's shape. `xray` opens its subgraphs: all of them, or to that depth."""
        from eventpregel.graph.drawing import describe, draw

        deeper = xray if xray is True else xray - 1
        inner = self.get_subgraphs() if xray else ()
        about = describe(self._program, self.interrupt_before_nodes, self.interrupt_after_nodes)
        return draw(self._program.outline, {n: g.get_graph(xray=deeper) for n, g in inner}, about)

    async def aget_graph(
        self, config: Config | None = None, *, xray: int | bool = False
    ) -> "Drawing":
        """`get_graph` for async code: the graph's shape."""
        return self.get_graph(config, xray=xray)

    @property
    def nodes(self) -> Mapping[str, Any]:
        """Each node's name, with what it was added as."""
        return MappingProxyType({name: node.source for name, node in self._program.nodes.items()})

    @property
    def channels(self) -> Mapping[str, Any]:
        """The channel of each key. These are patterns, and hold no thread's values."""
        channels, keys = self._program.topology.channels, self._program.writable
        return MappingProxyType({key: each for key, each in channels.items() if key in keys})

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        """The JSON Schema of the graph's input. Like the other schemas, it needs pydantic."""
        return json_schemas.json_schema(self._program.input_type, f"{self.name}_input")

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        """The JSON Schema of the graph's output."""
        return json_schemas.json_schema(self._program.output_type, f"{self.name}_output")

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        """The JSON Schema of `context_schema`, if the graph has one."""
        if self.context_schema is None:
            return None
        return json_schemas.json_schema(self.context_schema, f"{self.name}_context")

    def get_input_schema(self, config: Config | None = None) -> Any:
        """A pydantic model of the graph's input."""
        return json_schemas.model(self._program.input_type, f"{self.name}_input")

    def get_output_schema(self, config: Config | None = None) -> Any:
        """A pydantic model of the graph's output."""
        return json_schemas.output_model(self._program.output_type, f"{self.name}_output")

    input_schema = property(get_input_schema)
    output_schema = property(get_output_schema)

    if not TYPE_CHECKING:  # A type checker should go on refusing unknown attributes.

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    def clear_cache(self, nodes: Collection[str] | None = None) -> None:
        """Forget the cached results of these nodes, or by default of all."""
        if self.cache is None:
            raise ValueError("The graph has no cache. Compile it with cache=InMemoryCache().")
        self.cache.clear(nodes)

    async def aclear_cache(self, nodes: Collection[str] | None = None) -> None:
        """`clear_cache` for async code: forget the cached results of these nodes, or of all."""
        self.clear_cache(nodes)


OWN_INVOKE: Final = CompiledGraph.invoke, CompiledGraph.ainvoke
"""The two methods as they are before any program can replace them."""


def _or(own: Any, inherited: Any) -> Any:
    return inherited if own is None else own

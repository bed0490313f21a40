"""The compiled graph: running it, reading its threads and editing them."""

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
from typing import Any, Self, TypeAlias, TypeVar, Unpack

from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.projection import Projection
from eventpregel.graph import calls, recovery, validation
from eventpregel.graph.arguments import refuse
from eventpregel.graph.calls import CallArguments, Recording, ReplayArguments
from eventpregel.graph.drawing import Drawing, draw
from eventpregel.graph.recovery import Recovery
from eventpregel.graph.subgraphs import graphs_in, locate
from eventpregel.log.eventlog import EventLog, ledger_of
from eventpregel.replay.report import ReplayReport
from eventpregel.replay.whatif import WhatIfTap
from eventpregel.runtime import bridge
from eventpregel.runtime.caching import InMemoryCache
from eventpregel.runtime.crew import DEFAULT_THREADS, ThreadCrew
from eventpregel.runtime.edits import StateUpdate, edit
from eventpregel.runtime.flow import Flow, adrive, aiterate, drive, iterate
from eventpregel.runtime.history import History
from eventpregel.runtime.journal import current_task
from eventpregel.runtime.launch import launch
from eventpregel.runtime.options import Options, merge_configs
from eventpregel.runtime.program import Executor, Program
from eventpregel.runtime.scope import SCOPE_KEY, Config, Scope, enclosing
from eventpregel.runtime.stores import recorded
from eventpregel.runtime.streams import StreamMode
from eventpregel.runtime.views import StateSnapshot

Checkpointer: TypeAlias = EventLog | bool | None
Configs: TypeAlias = Config | Sequence[Config] | None

T = TypeVar("T")

_ARGUMENTS = frozenset(CallArguments.__annotations__)


class CompiledGraph:
    """A runnable graph. One object serves any number of threads, in sync and async code alike."""

    stream_mode: StreamMode = "updates"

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
        self.context_schema, self.step_timeout = context_schema, step_timeout
        self.config: dict[str, Any] | None = None
        self._before = validation.breakpoints(interrupt_before, program.nodes)
        self._after = validation.breakpoints(interrupt_after, program.nodes)
        self._check_parts()
        validation.check_timeouts(program.nodes.values())
        for node in program.nodes.values() if executor is not None else ():
            executor.check(node)  # type: ignore[union-attr]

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
        return self._program.name

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return (name or self.name) + (suffix or "")

    def with_config(self, config: Config | None = None, **more: Any) -> Self:
        """A copy of the graph whose calls start from this config."""
        bound = copy.copy(self)
        bound.config = merge_configs(self.config, config, more)
        return bound

    # As a step of a LangChain chain, which takes any callable

    def __call__(self, input: Any, config: Config | None = None) -> Any:
        return self.invoke(input, config)

    def __or__(self, following: Any) -> Any:
        return bridge.as_runnable(self) | following

    def __ror__(self, preceding: Any) -> Any:
        return preceding | bridge.as_runnable(self)

    # Running

    def _options(self, config: Config | None, arguments: CallArguments) -> Options:
        if not _ARGUMENTS.issuperset(arguments):
            unknown = {key: value for key, value in arguments.items() if key not in _ARGUMENTS}
            refuse("A call of a graph", unknown, _ARGUMENTS)
        self._check_parts()
        program, parent = self._program, self._parent(config)
        outer = parent.attempt.run.options if parent else None
        langchain = bridge.langchain()
        ambient = (langchain and langchain.ambient_config()) or (parent and parent.attempt.config)
        merged = merge_configs(ambient or None, self.config, config)
        if parent is None:
            _leave_task(merged["configurable"], config)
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
            parent,
            calls.as_context(self.context_schema, _or(context, outer and outer.context)),
            _or(recorded(self.store), outer and outer.store),
            _or(self.cache, outer and outer.cache),
            _or(self._executor, outer and outer.executor),
            None if what_if is None else WhatIfTap(what_if),
            validation.breakpoints(before, program.nodes) if before else self._before,
            validation.breakpoints(after, program.nodes) if after else self._after,
            arguments.get("durability") or "sync",
            self.step_timeout,
        )

    def _parent(self, config: Config | None) -> Scope | None:
        """The task whose subgraph this call is, unless it names a thread in a log of its own."""
        parent = enclosing(config)
        if parent is None or not parent.attempt.is_task:
            return None
        if not isinstance(self.checkpointer, EventLog):
            return parent
        outer = parent.attempt.run
        thread = merge_configs(self.config, config)["configurable"].get("thread_id")
        its_own = not outer.writer.durable or thread != outer.configurable.get("thread_id")
        return None if thread is not None and its_own else parent

    def _invoke(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        options, version = self._options(config, arguments), calls.version_of(arguments)
        result = yield from launch(self._program, options, given, None, is_async=is_async)
        return calls.returned(result, options.output, version)

    def _stream(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        options = self._options(config, arguments)
        default = self.stream_mode if options.parent is None else "values"
        listener = calls.listener_for(self._program, arguments, default)
        return (yield from launch(self._program, options, given, listener, is_async=is_async))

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
        configs, width = _spread(inputs, config)
        crew = ThreadCrew(width or DEFAULT_THREADS)
        try:
            invoke = partial(self.invoke, **arguments)
            jobs = [crew.submit(invoke, *call) for call in zip(inputs, configs, strict=True)]
            return _gathered([job.exception() or [job.result()] for job in jobs], return_exceptions)
        finally:
            crew.close()

    async def abatch(
        self,
        inputs: Sequence[Any],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **arguments: Unpack[CallArguments],
    ) -> list[Any]:
        import asyncio

        configs, width = _spread(inputs, config)
        room = asyncio.Semaphore(width or len(inputs))

        async def one(given: Any, config: Config | None) -> list[Any]:
            async with room:
                return [await self.ainvoke(given, config, **arguments)]

        outcomes = await asyncio.gather(*map(one, inputs, configs), return_exceptions=True)
        return _gathered(outcomes, return_exceptions)

    # Reading and editing threads

    def _thread(self, config: Config, what: str) -> tuple[EventLog, Options]:
        merged = merge_configs(self.config, config)
        self._check_parts()
        if not isinstance(self.checkpointer, EventLog):
            raise ValueError(f"{what} needs a log: compile(checkpointer=EventLog('agent.db')).")
        store = recorded(self.store)
        return self.checkpointer, Options(
            merged, self._program.output, self.checkpointer, store=store
        )

    def _history(self, config: Config, what: str) -> tuple[History, Options]:
        log, options = self._thread(config, what)
        find, codec = partial(locate, self._program), self._program.reading_codec
        return History(ledger_of(log), options.thread, find, codec), options

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's newest checkpoint, or the one that the config names."""
        history, options = self._history(config, "get_state")
        return history.state(options.ns, options.checkpoint_id, subgraphs=subgraphs)

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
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
        return history.checkpoints(options.ns, options.checkpoint_id, end, filter or {}, limit)

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[StateSnapshot, None]:
        import asyncio

        snapshots = self.get_state_history(config, filter=filter, before=before, limit=limit)
        while (snapshot := await asyncio.to_thread(next, snapshots, None)) is not None:
            yield snapshot

    def _edit(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]], *, is_async: bool
    ) -> Flow[dict[str, Any]]:
        _, options = self._thread(config, "update_state")
        return edit(self._program, options, supersteps, self._program_in, is_async=is_async)

    def _program_in(self, thread: Projection, ns: str) -> Program:
        if (program := locate(self._program, thread, ns)) is None:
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
        return await self.abulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    def bulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """Several supersteps of edits, all committed or none."""
        return drive(self._edit(config, supersteps, is_async=False))

    async def abulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        return await adrive(self._edit(config, supersteps, is_async=True))

    # Replay and recovery

    def replay(
        self, recording: Recording, thread: object = None, **options: Unpack[ReplayArguments]
    ) -> ReplayReport:
        """Check today's code against a recorded thread, without calling any effect.

        `recording` is an exported file, a log's file or an `EventLog`. `thread` may be left out
        for an export, and for a log that has only one.
        """
        return self._drive(partial(self._replay, recording, thread, options))

    async def areplay(
        self, recording: Recording, thread: object = None, **options: Unpack[ReplayArguments]
    ) -> ReplayReport:
        return await adrive(self._replay(recording, thread, options, is_async=True))

    def _replay(
        self, recording: Recording, thread: object, given: ReplayArguments, *, is_async: bool
    ) -> Flow[ReplayReport]:
        from eventpregel.graph.replaying import replay

        options = self._options(given.get("config"), {"context": given.get("context")})
        return replay(self, options, recording, thread, given, is_async=is_async)

    def recover(self, *, context: Any = None, config: Config | None = None) -> list[Recovery]:
        """Finish the runs whose process died, side by side. Paused and live ones are left alone.

        Any number of processes may do this at once: each thread is taken up by one of them.
        """
        log, _ = self._thread(config or {}, "recover")
        options = self._options(config, {"context": context})
        return recovery.recover(self._program, options, ledger_of(log), self._drive)

    def _drive(self, make: Callable[..., Flow[T]]) -> T:
        """Run a flow to its end from blocking code, on an event loop if the graph needs one."""
        graphs = [self, *(graph for _, graph in self.get_subgraphs(recurse=True))]
        if not any(graph._program.needs_loop for graph in graphs):
            return drive(make(is_async=False))
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if current_task() is None:
            return asyncio.run(adrive(make(is_async=True)))
        with ThreadPoolExecutor(1) as pool:  # This thread's own loop is busy running the caller.
            return pool.submit(asyncio.run, adrive(make(is_async=True))).result()

    # The graph itself

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, "CompiledGraph"]]:
        """The nodes that run a graph, as `node` or `node|inner_node`, each with that graph."""
        for name, node in self._program.nodes.items():
            for graph in [graph for graph in graphs_in(node) if graph is not self][:1]:
                inner = graph.get_subgraphs(recurse=True) if recurse else ()
                found = [(name, graph), *((f"{name}|{path}", g) for path, g in inner)]
                yield from (pair for pair in found if namespace in (None, pair[0]))

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Drawing:
        """The graph's shape. `xray` opens its subgraphs: all of them, or to that depth."""
        deeper = xray if xray is True else xray - 1
        inner = self.get_subgraphs() if xray else ()
        return draw(self._program.outline, {n: g.get_graph(xray=deeper) for n, g in inner})

    def clear_cache(self, nodes: Collection[str] | None = None) -> None:
        if self.cache is None:
            raise ValueError("The graph has no cache. Compile it with cache=InMemoryCache().")
        self.cache.clear(nodes)

    async def aclear_cache(self, nodes: Collection[str] | None = None) -> None:
        self.clear_cache(nodes)


def _or(own: Any, inherited: Any) -> Any:
    return inherited if own is None else own


def _leave_task(configurable: dict[str, Any], given: Config | None) -> None:
    """A root run that starts inside a task must not take over that task's place in its thread."""
    if configurable.pop(SCOPE_KEY, None) is not None:
        own = (given or {}).get("configurable") or {}
        for key in ("checkpoint_ns", "checkpoint_id"):
            if SCOPE_KEY in own or key not in own:
                configurable.pop(key, None)


def _spread(inputs: Sequence[Any], config: Configs) -> tuple[Sequence[Config | None], int | None]:
    configs = config if isinstance(config, Sequence) else [config] * len(inputs)
    if len(configs) != len(inputs):
        raise ValueError(f"There are {len(inputs)} inputs and {len(configs)} configs. Match them.")
    return configs, merge_configs(*configs[:1]).get("max_concurrency")


def _gathered(outcomes: Sequence[list[Any] | BaseException], return_exceptions: bool) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (
            return_exceptions and isinstance(outcome, Exception)
        ):
            raise outcome
    return [outcome[0] if isinstance(outcome, list) else outcome for outcome in outcomes]

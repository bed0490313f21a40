"""The part of a compiled graph that runs it."""

import copy
from collections.abc import (
    AsyncGenerator,
    Collection,
    Generator,
    Sequence,
)
from functools import partial
from typing import Any, Self, TypeAlias, Unpack

import attrs

from eventpregel.graph import calls, validation
from eventpregel.graph.arguments import refuse
from eventpregel.graph.calls import CallArguments
from eventpregel.log.eventlog import EventLog
from eventpregel.runtime import bridge
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.calls.descriptions import is_closure
from eventpregel.runtime.calls.store import recorded
from eventpregel.runtime.drivers.flows import Flow, adrive, aiterate, drive, iterate
from eventpregel.runtime.drivers.scheduler import DEFAULT_THREADS, ThreadScheduler
from eventpregel.runtime.execution.lifecycle import launch
from eventpregel.runtime.hooks import Config, Executor
from eventpregel.runtime.policies import seconds
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.injection import node_config
from eventpregel.runtime.state.options import Options, merge_configs
from eventpregel.runtime.state.scope import SCOPE_KEY, Scope, enclosing
from eventpregel.runtime.state.streams import StreamMode

Checkpointer: TypeAlias = EventLog | bool | None
Configs: TypeAlias = Config | Sequence[Config] | None

_ARGUMENTS = frozenset(CallArguments.__annotations__)


class Runner:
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
        return self._program.name

    @name.setter
    def name(self, name: str) -> None:
        self._program = attrs.evolve(self._program, name=name)

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return (name or self.name) + (suffix or "")

    def with_config(self, config: Config | None = None, **more: Any) -> Self:
        """A copy of the graph whose calls start from this config."""
        bound = copy.copy(self)
        bound.config = merge_configs(self.config, config, more)
        return bound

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
            unknown = {key: value for key, value in arguments.items() if key not in _ARGUMENTS}
            refuse("A call of a graph", unknown, _ARGUMENTS)
        self._check_parts()
        program = self._program
        outer = parent.attempt.run.options if parent else None
        langchain = bridge.langchain()
        ambient = (langchain and langchain.ambient_config()) or (
            parent and node_config(parent.attempt)
        )
        merged = merge_configs(ambient or None, self.config, config)
        if parent is None:
            refuse_in_experiment(config, f"runs the graph {self.name!r} on a thread of its own")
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
        )

    def _parent(self, config: Config | None) -> Scope | None:
        """The task whose subgraph this call is, unless it names a thread in a log of its own."""
        parent = enclosing(config)
        if parent is None or not parent.attempt.is_task:
            return None
        if not isinstance(self.checkpointer, EventLog):
            return parent
        if parent.attempt.is_over:
            return None
        outer = parent.attempt.run
        thread = merge_configs(self.config, config)["configurable"].get("thread_id")
        its_own = not outer.writer.durable or thread != outer.configurable.get("thread_id")
        return None if thread is not None and its_own else parent

    def _invoke(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        parent, version = self._parent(config), calls.version_of(arguments)
        options = self._options(config, arguments, parent)
        result = yield from launch(self._program, options, given, None, parent, is_async=is_async)
        return calls.returned(result, options.output, version)

    def _stream(
        self, given: Any, config: Config | None, arguments: CallArguments, *, is_async: bool
    ) -> Flow[Any]:
        parent = self._parent(config)
        options = self._options(config, arguments, parent)
        # Given a node's own config, it is being streamed as that node: its value is what counts.
        default = (
            "values" if SCOPE_KEY in merge_configs(config)["configurable"] else self.stream_mode
        )
        listener = calls.listener_for(self._program, arguments, default)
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
        scheduler = ThreadScheduler(width or DEFAULT_THREADS)
        try:
            invoke = partial(self.invoke, **arguments)
            jobs = [scheduler.submit(invoke, *call) for call in zip(inputs, configs, strict=True)]
            return _gathered([job.exception() or [job.result()] for job in jobs], return_exceptions)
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
        import asyncio

        configs, width = _spread(inputs, config)
        room = asyncio.Semaphore(width or len(inputs))

        async def one(given: Any, config: Config | None) -> list[Any]:
            async with room:
                return [await self.ainvoke(given, config, **arguments)]

        outcomes = await asyncio.gather(*map(one, inputs, configs), return_exceptions=True)
        return _gathered(outcomes, return_exceptions)


def refuse_in_experiment(config: Config | None, action: str) -> None:
    """Another thread is no part of the experiment, so what is done to it would be real."""
    if (scope := enclosing(config)) is not None and scope.is_isolated:
        from eventpregel.runtime.calls.isolation import refuse

        refuse(scope, action)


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

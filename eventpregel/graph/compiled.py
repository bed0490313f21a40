"""The compiled graph, whichever API built it."""

from collections.abc import (
    Callable,
    Collection,
    Iterator,
    Mapping,
)
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from eventpregel.graph import recovery
from eventpregel.graph.arguments import missing_attribute
from eventpregel.graph.calls import Recording, ReplayArguments
from eventpregel.graph.drawing import Drawing, draw
from eventpregel.graph.recovery import Recovery
from eventpregel.graph.running import refuse_in_experiment
from eventpregel.graph.subgraphs import family, graphs_in
from eventpregel.graph.threads import ThreadAccess
from eventpregel.log.eventlog import repository_of
from eventpregel.replay.report import ReplayReport
from eventpregel.runtime.drivers.flows import Flow, adrive, current_task, drive
from eventpregel.runtime.hooks import Config

T = TypeVar("T")


class CompiledGraph(ThreadAccess):
    """A runnable graph. One object serves any number of threads, in sync and async code alike."""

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

        context, hosts = given.get("context"), given.get("allow_hosts")
        options = self._options(given.get("config"), {"context": context, "allow_hosts": hosts})
        return replay(self._program, options, recording, thread, given, is_async=is_async)

    def recover(
        self, *, context: Any = None, config: Config | None = None, experiments: bool = False
    ) -> list[Recovery]:
        """Finish the runs whose process died, side by side. Paused and live ones are left alone.

        Any number of processes may do this at once: each thread is taken up by one of them.
        Experiments are left alone too, unless `experiments` is true.
        """
        log, _ = self._thread(config or {}, "recover")
        refuse_in_experiment(config, "recovers a log's threads")
        options = self._options(config, {"context": context})
        if named := options.configurable.keys() & {"thread_id", "checkpoint_id", "checkpoint_ns"}:
            raise ValueError(
                f"recover takes up every crashed thread, so its config cannot have a {min(named)}."
                " To finish one thread, call invoke(None, config)."
            )
        return recovery.recover(
            self._program, options, repository_of(log), self._drive, experiments=experiments
        )

    def _drive(self, make: Callable[..., Flow[T]]) -> T:
        """Run a flow to its end from blocking code, on an event loop if the graph needs one."""
        if not any(program.needs_loop for program in family(self._program)):
            return drive(make(is_async=False))
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if current_task() is None:
            return asyncio.run(adrive(make(is_async=True)))
        with ThreadPoolExecutor(1) as pool:  # This thread's own loop is busy running the caller.
            return pool.submit(asyncio.run, adrive(make(is_async=True))).result()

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

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Drawing:
        """The graph's shape. `xray` opens its subgraphs: all of them, or to that depth."""
        deeper = xray if xray is True else xray - 1
        inner = self.get_subgraphs() if xray else ()
        return draw(self._program.outline, {n: g.get_graph(xray=deeper) for n, g in inner})

    async def aget_graph(
        self, config: Config | None = None, *, xray: int | bool = False
    ) -> Drawing:
        return self.get_graph(config, xray=xray)

    @property
    def nodes(self) -> Mapping[str, Any]:
        """Each node's name, with what it was added as."""
        return MappingProxyType({name: node.source for name, node in self._program.nodes.items()})

    if not TYPE_CHECKING:  # A type checker should go on refusing unknown attributes.

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    def clear_cache(self, nodes: Collection[str] | None = None) -> None:
        if self.cache is None:
            raise ValueError("The graph has no cache. Compile it with cache=InMemoryCache().")
        self.cache.clear(nodes)

    async def aclear_cache(self, nodes: Collection[str] | None = None) -> None:
        self.clear_cache(nodes)

"""The part of a compiled graph that reads and edits its threads."""

from collections.abc import (
    AsyncGenerator,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any

from eventpregel.core.errors import InvalidUpdateError
from eventpregel.core.projection import Projection
from eventpregel.graph.running import Runner, refuse_in_experiment
from eventpregel.graph.subgraphs import locate
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.runtime.calls.store import recorded
from eventpregel.runtime.drivers.flows import Flow, adrive, drive
from eventpregel.runtime.execution.update_state import StateUpdate, edit
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.options import Options, merge_configs
from eventpregel.runtime.views.history import History
from eventpregel.runtime.views.snapshots import StateSnapshot


class ThreadAccess(Runner):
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
        return History(repository_of(log), options.thread, find, codec), options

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
        import asyncio

        snapshots = self.get_state_history(config, filter=filter, before=before, limit=limit)
        while (snapshot := await asyncio.to_thread(next, snapshots, None)) is not None:
            yield snapshot

    def _edit(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]], *, is_async: bool
    ) -> Flow[dict[str, Any]]:
        _, options = self._thread(config, "update_state")
        refuse_in_experiment(config, f"edits thread {options.thread!r}")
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

"""The state of one attempt of a task. `execution.node` runs it."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from eventpregel.core.calls.decision import HANDLER
from eventpregel.core.commands import Command
from eventpregel.core.ids import short_id
from eventpregel.core.projection import Task
from eventpregel.runtime.drivers.flows import current_task
from eventpregel.runtime.program import Node
from eventpregel.runtime.recording.activity import OnHoldBack
from eventpregel.runtime.recording.protocol import Recorder
from eventpregel.runtime.recording.site import Site
from eventpregel.runtime.state.inputs import present
from eventpregel.runtime.state.run import Run


class Attempt:
    """With `failure`, the attempt is that of the node's error handler."""

    was_cached = has_finished = has_queued = False
    last_progress = 0.0
    config: dict[str, Any] | None = None  # `injection` makes these two on first use
    runtime: Any = None
    asyncio_task: object = None  # the one in which the node itself runs
    _on_hold_back: OnHoldBack | None = None

    def __init__(
        self,
        run: Run,
        task: Task,
        number: int = 1,
        failure: BaseException | None = None,
        is_task: bool = True,
    ) -> None:
        self.run, self.task, self.number, self.failure = run, task, number, failure
        self.is_task = is_task  # false for the routers of an edit, which log nothing
        self.is_over = False
        self.recorder_in_use: Recorder | None = None
        self.node: Node = run.program.nodes[task.node]
        self.step = run.frame.step + 1
        self.began = time.perf_counter_ns()
        self.on_loop = run.scheduler.is_async and current_task() is not None
        self.path = "" if failure is None else HANDLER
        if (host := run.session.host) is not None:
            own = short_id(f"{host.path}/{task.id}/{self.path}")
            self.path = f"{host.path.partition('/')[0]}/{own}"  # after the enclosing call, if any
            host.recorder.enter(self.path)

    @property
    def recorder(self) -> Recorder:
        """Made on first use: most attempts call nothing that needs one."""
        if self.recorder_in_use is None:
            run, session = self.run, self.run.session
            with run.writer.lock:
                if self.recorder_in_use is None:
                    where = run.writer, run.codec, run.program, run.ns, self.step, self.task
                    outer = run.caller.recorder if run.caller else None
                    site = Site(*where, self.number, session.fork, session.host is not None, outer)
                    recorder = session.recorder(site)
                    recorder.activity.is_over = self.is_over
                    recorder.activity.on_hold_back = self._on_hold_back
                    self.recorder_in_use = recorder
        return self.recorder_in_use

    def on_hold_back(self, tell: OnHoldBack) -> None:
        """Have `tell` called if a call waits for a person. It makes no recorder for that."""
        self._on_hold_back = tell
        if self.recorder_in_use is not None:
            self.recorder_in_use.activity.on_hold_back = tell

    @cached_property
    def first_began(self) -> float:
        """When the task's first attempt in this run began, by the wall clock."""
        return time.time() - (time.perf_counter_ns() - self.began) / 1e9

    def heartbeat(self) -> None:
        self.last_progress = time.monotonic()

    def progress(self) -> None:
        """A sign of life other than a heartbeat, for this attempt and those that called it."""
        if self.node.timeout is not None and self.node.timeout.refresh_on == "auto":
            self.heartbeat()
        if self.run.caller is not None:
            self.run.caller.progress()

    # Writes that a library sends through the config, where a node would return them

    @cached_property
    def _queues(self) -> dict[str, list[tuple[str, Any]]]:
        return {}

    def queue(self, scope: str, writes: Sequence[tuple[str, Any]]) -> None:
        if writes:
            self._queues.setdefault(scope, []).extend(writes)
            self.has_queued = True

    def queued(self, scope: str) -> list[tuple[str, Any]]:
        """Those that code in `scope` can see: the node's, and its own."""
        return [w for each in dict.fromkeys((self.path, scope)) for w in self._queues.get(each, ())]

    def take_queued(self, scope: str) -> list[tuple[str, Any]]:
        return self._queues.pop(scope, [])

    def with_queued(self, result: Any) -> Any:
        """The node's result, after the writes that it has queued."""
        writes = self.take_queued(self.path)
        if self._queues:
            raise TypeError(
                f"An effect of node {self.node.name!r} writes the state through its config, which"
                " it would not do when it is served from the log. Write outside the effect."
            )
        if not writes:
            return result
        return [Command(update=writes), *(result if type(result) is list else [result])]

    def input(self) -> Any:
        """A fresh copy of what the node is given."""
        run, task, reads = self.run, self.task, self.node.reads
        if task.triggers and task.triggers[0].sent:
            return run.untracked.arg(task.arg, run.codec)
        state = run.reader.read(reads)
        return state if reads.is_plain else present(reads, state, run.frame.last_step - self.step)

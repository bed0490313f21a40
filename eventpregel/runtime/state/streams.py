"""The consumers of a run's streams. `views.chunks` says what they are sent."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, Literal, TypeAlias, get_args

import attrs

from eventpregel.core import structs
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import did_you_mean
from eventpregel.log.writer import Watcher
from eventpregel.runtime.program import InputSpec

StreamMode: TypeAlias = Literal[
    "values", "updates", "custom", "messages", "tools", "tasks", "checkpoints", "debug", "events"
]

INTERRUPT: Final = "__interrupt__"
_LIVE_MODES: Final = frozenset({"custom", "messages", "tools", "events"})
_TASK_MODES: Final = frozenset({"updates", "tasks", "debug"})  # those that show `@task` calls


@structs.define(eq=False)
class Listener:
    """The consumer of one `stream` call."""

    modes: Collection[str] = attrs.field()
    labelled: bool = False  # chunks come with their mode
    subgraphs: bool = False
    version: str = "v1"
    keys: InputSpec | None = None
    chunks: deque[Any] = attrs.Factory(deque)
    printed: Collection[str] = ()  # those of `modes` that go to standard output
    muted: Collection[str] = ()  # those that are only printed
    lines: deque[str] = attrs.Factory(deque)  # to print, when the chunks are delivered
    wants_result: bool = False  # it only prints, for a call of `invoke`
    seen_messages: set[str] = attrs.Factory(set)
    wake: Callable[[], None] | None = None  # has its run deliver chunks while tasks are running
    reads_log: bool = False  # it makes the chunks of nodes and checkpoints itself, from the events
    away: bool = False  # it holds a chunk, and the run's loop stands still

    @modes.validator
    def _check_modes(self, _: object, modes: Collection[str]) -> None:
        for mode in modes:
            if mode not in get_args(StreamMode):
                hint = did_you_mean(mode, get_args(StreamMode))
                raise ValueError(f"There is no stream mode {mode!r}. {hint}")

    def push(self, ns: str, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()) -> None:
        path = tuple(ns.split("|")) if ns else ()
        if mode in self.printed:
            self.lines.append(f"[{mode}] {f'{ns} ' if ns else ''}{data!r}")
        if mode not in self.muted:
            self.chunks.append(self._chunk(path, mode, data, interrupts))
        if self.wake is not None:
            self.wake()

    def _chunk(
        self, path: tuple[str, ...], mode: str, data: Any, interrupts: Sequence[Interrupt]
    ) -> Any:
        chunk: Any
        if self.version == "v2":
            chunk = {"type": mode, "ns": path, "data": data}
            if mode == "values":
                chunk["interrupts"] = tuple(interrupts)
        else:
            if interrupts:
                data = {**(data if isinstance(data, dict) else {}), INTERRUPT: tuple(interrupts)}
            chunk = (mode, data) if self.labelled else (data,)
            chunk = (path, *chunk) if self.subgraphs else chunk if self.labelled else data
        return chunk


class Streams:
    """One run's listeners: its own caller, and those of outer runs who asked for subgraphs."""

    listeners: list[Listener]

    def __init__(self, outer: "Streams | None") -> None:
        self.own: Listener | None = None
        self.listeners = [each for each in outer.listeners if each.subgraphs] if outer else []
        self.modes = {mode for each in self.listeners for mode in each.modes}
        self.is_live = False  # chunks are due while a task runs, so it cannot run inline
        self.watcher: Watcher | None = None  # follows the writer, for the mode "events"

    def listen(self, listener: Listener, wake: Callable[[], None], *, has_tasks: bool) -> None:
        self.own = listener
        live = _LIVE_MODES | _TASK_MODES if has_tasks else _LIVE_MODES
        self.is_live = listener.subgraphs or not live.isdisjoint(listener.modes)
        listener.wake = wake if self.is_live else None
        self.listeners.append(listener)
        self.modes.update(listener.modes)

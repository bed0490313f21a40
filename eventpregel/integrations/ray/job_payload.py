"""What a task needs in a worker. Whatever tasks have in common is packed once, and shared."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import ray

from eventpregel.codec.registry import BY_CLASS, BY_NAME
from eventpregel.core.projection import Frame, Task
from eventpregel.integrations.ray.serialization import dumps, try_dumps
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.program import Node
from eventpregel.runtime.recording.protocol import Recorder
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.run import Run
from eventpregel.runtime.state.scope import SCOPE_KEY

_INLINE: Final = 1024
"""Up to this many bytes, a value costs less inside each task than as an object of its own."""


class RunSettings(NamedTuple):
    """What stays the same throughout a run."""

    config: dict[str, Any]
    context: Any
    thread: str
    durable: bool
    keys: Sequence[str]
    modes: frozenset[str]
    has_store: bool
    has_cache: bool
    is_timed: bool  # a task further out has a timeout, and so wants to hear of progress
    types: Sequence[bytes]  # the arguments of each call of `register_type`
    is_experiment: bool
    allow_hosts: Sequence[str]


class Job(NamedTuple):
    """What is particular to one attempt. The frame and the task come without their values."""

    frame: Frame
    task: Task
    number: int
    first_began: float
    path: str
    is_async: bool
    held: Sequence[str]  # the keys that have a value
    keys: Sequence[str]  # those whose values are sent, in order; none for a Send


def portable(config: Config) -> dict[str, Any]:
    """A config without what is tied to this process."""
    configurable = {
        key: value
        for key, value in config["configurable"].items()
        if key != SCOPE_KEY and not key.startswith("__pregel_")  # These belong to this process.
    }
    return {k: v for k, v in config.items() if k != "callbacks"} | {"configurable": configurable}


def pack_node(node: Node) -> bytes:
    """Only the node's own function goes: its routers and its policies work on the driver."""
    about = {"timeout": node.timeout, "metadata": node.metadata, "tags": node.tags}
    bare = Node(node.name, node.action, node.reads, **about)  # type: ignore[arg-type]
    return dumps(bare, node.name, "its code, or something that it refers to,")


def arguments(attempt: Attempt, *, is_async: bool) -> list[Any]:
    """The job, settings, node and input values for `worker.work`: bytes, or references to bytes."""
    run, task, node = attempt.run, attempt.task, attempt.node
    parts, frame = _shared_parts.setdefault(run, _SharedParts()), run.frame
    if task.sent:
        keys, values = [], [dumps(attempt.input(), node.name, "the argument of its Send")]
    else:
        keys = [key for key in node.reads.keys if key in frame.values or key in run.untracked]
        values = [_share_value(parts, attempt, key) for key in keys]
    job = Job(
        Frame(frame.ns, checkpoint=frame.checkpoint, step=frame.step, last_step=frame.last_step),
        Task(task.id, task.node, [due._replace(arg=None) for due in task.triggers]),
        attempt.number,
        attempt.first_began,
        attempt.path,
        is_async,
        list(frame.values),
        keys,
    )
    return [
        dumps(job, node.name, "its task"),
        parts.share("settings", None, lambda: _pack_settings(run, node.name)),
        parts.share(("node", node.name), None, lambda: pack_node(node)),
        *values,
    ]


def _share_value(parts: "_SharedParts", attempt: Attempt, key: str) -> Any:
    run, frame = attempt.run, attempt.run.frame

    def pack() -> bytes:
        reads = attrs.evolve(attempt.node.reads, keys=[key])
        value = run.reader.read(reads)[key]
        return dumps(value, attempt.node.name, f"the state key {key!r}")

    # An untracked value has no version that could be trusted, since it can change in place.
    return parts.share(
        ("key", key), frame.step if key in run.untracked else frame.versions.get(key), pack
    )


def _pack_settings(run: Run, node: str) -> bytes:
    settings = RunSettings(
        portable(run.config),
        run.context,
        run.writer.projection.thread,
        run.writer.durable,
        run.program.shown.keys,
        frozenset(run.streams.modes),
        run.store is not None,
        run.cache is not None,
        _is_awaited_with_timeout(run),
        [data for cls in list(BY_CLASS) if (data := try_dumps(_registration(cls)))],
        run.session.is_experiment,
        tuple(run.options.allow_hosts),
    )
    return dumps(settings, node, "the run's context or config")


def _registration(cls: type) -> tuple[type, Mapping[str, Any]]:
    aliases = [name for name, named in list(BY_NAME.items()) if named is cls]
    return cls, BY_CLASS[cls]._asdict() | {"aliases": aliases}


def _is_awaited_with_timeout(run: Run) -> bool:
    if (caller := run.caller) is None:
        return False
    is_timed = caller.run.program.nodes[caller.task.node].timeout is not None
    return is_timed or _is_awaited_with_timeout(caller.run)


def callers(run: Run) -> list[Recorder]:
    """Stands for each attempt that waits for this run, the nearest first."""
    return [] if run.caller is None else [run.caller.own_recorder, *callers(run.caller.run)]


class _SharedParts:
    """The latest version of each thing that a run has put in Ray's object store."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[Hashable, tuple[object, Any]] = {}

    def share(self, name: Hashable, version: object, pack: Callable[[], bytes]) -> Any:
        with self._lock:
            if name not in self._held or self._held[name][0] != version:
                data = pack()
                self._held[name] = version, data if len(data) <= _INLINE else ray.put(data)
            return self._held[name][1]


_shared_parts: Final[WeakKeyDictionary[Run, _SharedParts]] = WeakKeyDictionary()

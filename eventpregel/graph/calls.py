"""The arguments of `invoke`, `stream` and `batch`, and the shapes of what they return.

A call that is made inside a task is a subgraph of it, or a run of its own: see `parent_of`.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypedDict

from typing_extensions import TypeVar

from eventpregel.core import structs
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import did_you_mean
from eventpregel.core.values.trees import Tree
from eventpregel.graph.arguments import as_names
from eventpregel.graph.schemas import has_keys
from eventpregel.log.eventlog import EventLog
from eventpregel.runtime.execution.ending import Result
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.program import InputSpec, Program
from eventpregel.runtime.recording.forks import WhatIf
from eventpregel.runtime.state.inputs import shape
from eventpregel.runtime.state.options import Durability, merge_configs
from eventpregel.runtime.state.scope import SCOPE_KEY, Scope, enclosing
from eventpregel.runtime.state.streams import INTERRUPT, Listener, StreamMode
from eventpregel.runtime.views.chunks import typed

T = TypeVar("T", default=Any)
Configs: TypeAlias = Config | Sequence[Config] | None


class CallArguments(TypedDict, total=False):
    context: Any
    """Reaches nodes as `runtime.context`, and is never logged."""
    stream_mode: StreamMode | Sequence[StreamMode] | None
    print_mode: StreamMode | Sequence[StreamMode] | None
    """Modes whose chunks are printed, whatever is yielded or returned."""
    debug: bool | None
    """Short for `print_mode=["values", "updates"]`."""
    output_keys: str | Sequence[str] | None
    interrupt_before: Collection[str] | None
    interrupt_after: Collection[str] | None
    durability: Durability | None
    """When events are flushed: before each step, in the background, or at the end."""
    subgraphs: bool
    version: Literal["v1", "v2"]
    what_if: WhatIf | None
    """On a fork or a branch: reuse the parent's effect results, or refuse live calls."""
    allow_hosts: Collection[str] | None
    """On an experimental fork: hosts that nodes may reach outside any effect."""


Recording: TypeAlias = EventLog | str | os.PathLike[str]


class ReplayArguments(TypedDict, total=False):
    stub: Collection[str]
    """Nodes whose writes are taken from the recording, for those that call out without @effect."""
    ignore: Collection[str]
    """Keys to leave out of every comparison, at any depth."""
    mask: str | re.Pattern[str] | Collection[str | re.Pattern[str]]
    """Regular expressions for text that is not compared, such as a date or an id in a prompt."""
    allow_hosts: Collection[str]
    """Hosts that nodes may reach outside any effect, each as `host` or `host:port`."""
    context: Any
    config: Mapping[str, Any] | None


@structs.frozen(slots=False)
class GraphOutput(Generic[T]):
    """What `invoke(..., version="v2")` returns."""

    value: T
    interrupts: tuple[Interrupt, ...] = ()


def chosen_keys(program: Program, keys: str | Sequence[str] | None) -> InputSpec | None:
    if keys is None:
        return None
    names = [keys] if isinstance(keys, str) else list(keys)
    for name in names:
        if name not in program.writable:
            hint = did_you_mean(name, program.writable)
            raise ValueError(f"output_keys names {name!r}, which is not a key. {hint}")
    return InputSpec(names, bare=isinstance(keys, str))


def hosts(arguments: CallArguments) -> tuple[str, ...]:
    listed = as_names(arguments.get("allow_hosts"))
    for host in listed:
        if not isinstance(host, str) or not host or "://" in host or "*" in host:
            raise ValueError(
                f"allow_hosts takes hosts, such as 'db.internal' or 'localhost:6379', not {host!r}."
            )
    return listed


def version_of(arguments: CallArguments) -> str:
    version = arguments.get("version", "v1")
    if version not in ("v1", "v2"):
        raise ValueError(f"version is 'v1' or 'v2', not {version!r}.")
    return version


def printed_modes(arguments: CallArguments, debug: bool) -> tuple[str, ...]:
    given = arguments.get("debug")
    is_debugging = debug if given is None else given
    return as_names(arguments.get("print_mode")) or (("values", "updates") if is_debugging else ())


def listener_for(
    program: Program, arguments: CallArguments, default: StreamMode | None, printed: Sequence[str]
) -> Listener:
    """With no `default` mode, it is the listener of an `invoke`, and only prints."""
    modes = default and (arguments.get("stream_mode") or default)
    muted = [mode for mode in printed if mode not in as_names(modes)]
    return Listener(
        (*as_names(modes), *muted),
        not isinstance(modes, str),
        arguments.get("subgraphs", False),
        version_of(arguments),
        chosen_keys(program, arguments.get("output_keys")),
        printed=printed,
        muted=muted,
        wants_result=default is None,
    )


def returned(result: Result, reads: InputSpec, version: str) -> Any:
    state, interrupts, _ = result
    if version == "v2":
        return GraphOutput(None if state is None else typed(reads, state), tuple(interrupts))
    value = None if state is None else shape(reads, state)
    if not interrupts:
        return value
    return {**(value if isinstance(value, dict) else {}), INTERRUPT: list(interrupts)}


def as_context(schema: Any, given: Any) -> Any:
    """A dict stands for an instance of the context schema."""
    if isinstance(given, Mapping) and has_keys(schema) and not issubclass(schema, dict):
        return schema(**given)
    return given


def as_recorded(
    program: Program, metadata: Mapping[str, Tree], limit: int | None, *configs: Config | None
) -> dict[str, Any]:
    """The config of a recorded run, under whatever the caller supplies."""
    decoded = {key: program.reading_codec.decode(tree) for key, tree in metadata.items()}
    return merge_configs({"metadata": decoded, "recursion_limit": limit}, *configs)


def spread(inputs: Sequence[Any], config: Configs) -> tuple[Sequence[Config | None], int | None]:
    """A config for each input of a batch, and how many of them may run at once."""
    configs = config if isinstance(config, Sequence) else [config] * len(inputs)
    if len(configs) != len(inputs):
        raise ValueError(f"There are {len(inputs)} inputs and {len(configs)} configs. Match them.")
    return configs, merge_configs(*configs[:1]).get("max_concurrency")


def gathered(outcomes: Sequence[list[Any] | BaseException], return_exceptions: bool) -> list[Any]:
    """A batch's results. Each comes in a list, since a result may itself be an exception."""
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (
            return_exceptions and isinstance(outcome, Exception)
        ):
            raise outcome
    return [outcome[0] if isinstance(outcome, list) else outcome for outcome in outcomes]


def parent_of(log: object, bound: Config | None, config: Config | None) -> Scope | None:
    """The task whose subgraph a call is, unless it names a thread in a log of its own."""
    parent = enclosing(config)
    if parent is None or not parent.attempt.is_task:
        return None
    if not isinstance(log, EventLog):
        return parent
    if parent.attempt.is_over:
        return None
    outer = parent.attempt.run
    thread = merge_configs(bound, config)["configurable"].get("thread_id")
    its_own = not outer.writer.durable or thread != outer.configurable.get("thread_id")
    return None if thread is not None and its_own else parent


def leave_task(configurable: dict[str, Any], given: Config | None) -> None:
    """A root run that starts inside a task must not take over that task's place in its thread."""
    if configurable.pop(SCOPE_KEY, None) is not None:
        own = (given or {}).get("configurable") or {}
        for key in ("checkpoint_ns", "checkpoint_id"):
            if SCOPE_KEY in own or key not in own:
                configurable.pop(key, None)


def refuse_in_experiment(config: Config | None, action: str) -> None:
    """Another thread is no part of the experiment, so what is done to it would be real."""
    if (scope := enclosing(config)) is not None and scope.is_isolated:
        from eventpregel.runtime.calls.isolation import refuse

        refuse(scope, action)

"""What one call asks of a run, merged from the graph, the enclosing task and the call itself."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, Literal, TypeAlias

import attrs

from eventpregel.core import structs
from eventpregel.log.eventlog import EventLog
from eventpregel.log.records import thread_name
from eventpregel.runtime import bridge
from eventpregel.runtime.hooks import Config, Executor
from eventpregel.runtime.program import InputSpec
from eventpregel.runtime.recording.forks import WhatIf

Durability: TypeAlias = Literal["sync", "async", "exit"]

DEFAULT_LIMIT: Final = 25

_CONFIG_KEYS: Final = frozenset(
    ("configurable", "metadata", "tags", "callbacks", "run_name", "run_id")
) | {"recursion_limit", "max_concurrency"}


def merge_configs(*configs: Config | None) -> dict[str, Any]:
    """Later configs win. A key that is not a config's own goes under `configurable`."""
    merged: dict[str, Any] = {"configurable": {}}
    for config in configs:
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(
                f"A config is a dict, such as {{'configurable': {{'thread_id': 't'}}}},"
                f" not {config!r}."
            )
        for key, value in (config or {}).items():
            if value is None:
                continue
            if key in ("configurable", "metadata"):
                merged[key] = {**merged.get(key, {}), **value}
            elif key == "tags":
                tags = (value,) if isinstance(value, str) else value
                merged[key] = list(dict.fromkeys((*merged.get(key, ()), *tags)))
            elif key == "callbacks" and key in merged:
                merged[key] = bridge.join_callbacks(merged[key], value)
            elif key in _CONFIG_KEYS:
                merged[key] = value
            else:
                merged["configurable"][key] = value
    return merged


def _positive(config: Config, key: str) -> int | None:
    value = config.get(key)
    if value is not None and (not isinstance(value, int) or value < 1):
        raise ValueError(f"{key} must be a whole number from 1 up, not {value!r}.")
    return value


@structs.frozen
class Options:
    config: dict[str, Any]
    output: InputSpec
    checkpointer: EventLog | bool | None = None
    context: Any = None
    store: Any = None
    cache: Any = None
    executor: Executor | None = None
    what_if: WhatIf | None = None
    before: Collection[str] = ()
    after: Collection[str] = ()
    durability: Durability = attrs.field(default="sync")
    step_timeout: float | None = None
    is_closure: bool = False  # the graph was built inside the task that calls it
    only_at: str | None = None  # the hash that the thread's head must still have
    allow_hosts: Collection[str] = ()  # that an experiment may reach outside any effect
    should_stop: Callable[[], bool] | None = None  # asked at each barrier; if true, it is cancelled
    on_open: Callable[[Any], None] | None = None  # is handed the root `Run`, to give it a `Fork`

    @durability.validator
    def _check_durability(self, _: object, value: str) -> None:
        if value not in ("sync", "async", "exit"):
            raise ValueError(f"durability is 'sync', 'async' or 'exit', not {value!r}.")

    @property
    def configurable(self) -> dict[str, Any]:
        configurable: dict[str, Any] = self.config["configurable"]
        return configurable

    @property
    def limit(self) -> int:
        return _positive(self.config, "recursion_limit") or DEFAULT_LIMIT

    @property
    def max_concurrency(self) -> int | None:
        return _positive(self.config, "max_concurrency")

    @property
    def thread(self) -> str:
        if self.configurable.get("thread_id") is None:
            raise ValueError(
                "A graph with a checkpointer needs a thread:"
                " pass {'configurable': {'thread_id': 'some name'}} as the config."
            )
        return thread_name(self.configurable["thread_id"])

    @property
    def ns(self) -> str:
        return self.configurable.get("checkpoint_ns") or ""

    @property
    def checkpoint_id(self) -> object:
        return self.configurable.get("checkpoint_id")

"""Where running code is: which task, and which effect within it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Any, Final, Generic, NoReturn, Protocol, TypeAlias

import attrs
from typing_extensions import TypeVar

from eventpregel.core.values.trees import Codec
from eventpregel.runtime.drivers.flows import Request, current_task
from eventpregel.runtime.recording.protocol import Position, Recorder, StartedCall

if TYPE_CHECKING:
    from eventpregel.runtime.recording.store_writes import Writes
    from eventpregel.runtime.state.attempt import Attempt

ContextT = TypeVar("ContextT", default=Any)

Config: TypeAlias = Mapping[str, Any]
StreamWriter: TypeAlias = Callable[[Any], None]

SCOPE_KEY: Final = "__eventpregel_scope"
"""In a node's `configurable`, so that passing the config on also works across daemon threads."""


@attrs.frozen
class ExecutionInfo:
    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None


def _ignore(*args: Any) -> None:
    pass


@attrs.frozen(kw_only=True, slots=False)
class Runtime(Generic[ContextT]):
    """What a node may use besides the state. None of it is logged."""

    context: ContextT = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = _ignore
    heartbeat: Callable[[], None] = _ignore
    previous: Any = None
    execution_info: ExecutionInfo | None = None


@attrs.frozen
class NodeError:
    """Passed to an error handler: which node gave up, and on what."""

    node: str
    error: BaseException


class Observer(Protocol):
    """Follows one run on behalf of another library. A hook may ask the run to wait for it."""

    awaits: bool
    """Whether its requests need the run's event loop, if there is one."""
    reads_output: bool
    """Whether `close` looks at the run's output."""

    def open(self) -> Request | None: ...

    def enter(self, attempt: "Attempt") -> Request | None:
        """An attempt is about to call user code, in the context in which it will."""

    def leave(
        self, attempt: "Attempt", result: Any, error: BaseException | None
    ) -> Request | None: ...

    def close(self, output: Any, error: BaseException | None) -> Request | None: ...


class Scope:
    """A task, or an effect within one. Calls and questions are counted per scope."""

    __slots__ = (
        "_recorder",
        "attempt",
        "idempotency_key",
        "may_reach_out",
        "path",
        "spawned",
        "thread",
        "written",
    )

    def __init__(
        self,
        attempt: "Attempt",
        recorder: Recorder | None = None,
        path: str = "",
        idempotency_key: str | None = None,
        *,
        may_reach_out: bool = False,
    ) -> None:
        self.attempt, self._recorder, self.path = attempt, recorder, path
        self.idempotency_key, self.may_reach_out = idempotency_key, may_reach_out
        self.spawned = 0  # @task calls that have not ended
        self.thread = get_ident()
        self.written: Writes | None = None  # to the store

    def within(self, started: StartedCall) -> "Scope":
        """The scope of a call that this one makes."""
        where = self.attempt, self.recorder, started.call.id, started.idempotency_key
        return Scope(*where, may_reach_out=not started.is_isolated)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def is_in_coroutine_of_its_own(self) -> bool:
        """Whether the caller is a coroutine beside the node's, and so may overtake another."""
        return self.attempt.asyncio_task is not None and current_task() not in (
            None,
            self.attempt.asyncio_task,
        )

    def is_in_order(self) -> bool:
        """Whether the caller is this scope's own code, not a thread or coroutine beside it."""
        return self.thread == get_ident() and current_task() in (None, self.attempt.asyncio_task)

    def position(self) -> Position:
        return Position(self.recorder.activity.strand(), self.is_in_order())

    @property
    def recorder(self) -> Recorder:
        """Where its effects and questions go: by default, to its own attempt's."""
        return self._recorder or self.attempt.recorder

    @property
    def codec(self) -> Codec:
        return self.recorder.run.codec

    @property
    def is_isolated(self) -> bool:
        """Whether this code belongs to an experiment, and to no call that it was allowed."""
        return self.attempt.run.session.is_experiment and not self.may_reach_out

    @property
    def is_on_its_own(self) -> bool:
        """Whether this is work that a finished task left running, whose calls are plain ones.

        That of a task which paused or failed is not, since the task will run again. Nor is an
        experiment's, which must never become real.
        """
        attempt = self.attempt
        is_left = attempt.has_finished and (attempt.is_over or self.idempotency_key is None)
        return is_left and not attempt.run.session.is_experiment

    def abort(self, error: Exception) -> NoReturn:
        """Fail the task and its callers with `error`, whatever their code catches."""
        self.attempt.recorder.activity.abort(error)

    def __deepcopy__(self, memo: object) -> "Scope":
        return self


CURRENT: ContextVar[Scope | None] = ContextVar("eventpregel_scope", default=None)


def require_scope(name: str) -> Scope:
    scope = CURRENT.get()
    if scope is None:
        raise RuntimeError(
            f"{name} works only inside a running node, or a thread or pool job that one starts."
            " In a daemon thread, run it with contextvars.copy_context().run."
        )
    return scope


def enclosing(config: Config | None) -> Scope | None:
    """The running task that a graph called with this config is part of, if any."""
    configurable = config.get("configurable") if isinstance(config, Mapping) else None
    scope = CURRENT.get() or (configurable or {}).get(SCOPE_KEY)
    return scope if isinstance(scope, Scope) and not scope.is_on_its_own else None


def get_config() -> dict[str, Any]:
    """The config of the running node."""
    return require_scope("get_config()").attempt.config


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The running node's `Runtime`. `context_schema` only serves type checkers."""
    return require_scope("get_runtime()").attempt.runtime


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to `stream_mode="custom"`."""
    return get_runtime().stream_writer


def get_store() -> Any:
    """The store that the graph was compiled with."""
    return get_runtime().store

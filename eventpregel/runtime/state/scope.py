"""Where running code is: which task, and which effect within it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from os import getpid
from threading import get_ident
from typing import Final, NoReturn

from eventpregel.core.values.trees import Codec
from eventpregel.runtime.drivers.flows import current_task
from eventpregel.runtime.drivers.strands import Jobs
from eventpregel.runtime.hooks import Config
from eventpregel.runtime.recording.protocol import Position, Recorder, StartedCall
from eventpregel.runtime.recording.store_writes import Writes
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.run import Caller

SCOPE_KEY: Final = "__eventpregel_scope"
"""In a node's `configurable`, so that passing the config on also works across daemon threads."""


class Scope:
    """A task, or an effect within one. Calls and questions are counted per scope."""

    spawned = 0  # @task calls that have not ended
    written: Writes | None = None  # to the store
    _jobs: Jobs | None = None

    def __init__(
        self,
        attempt: Attempt,
        recorder: Recorder | None = None,
        path: str = "",
        idempotency_key: str | None = None,
        may_reach_out: bool = False,
    ) -> None:
        self.attempt, self._recorder, self.path = attempt, recorder, path
        self.idempotency_key, self.may_reach_out = idempotency_key, may_reach_out
        self.thread = get_ident()
        self.process = None if idempotency_key is None else getpid()  # that makes the effect

    @classmethod
    def of(cls, attempt: Attempt) -> "Scope":
        """The node's own. To keep it would make a cycle, and work for the garbage collector."""
        host = attempt.run.session.host
        return cls(attempt, host.recorder if host else None, attempt.path)

    def as_caller(self, position: Position | None = None) -> Caller:
        """For the run of a subgraph that this scope's code calls."""
        attempt, where = self.attempt, (self.path, position or self.position())
        return Caller(
            attempt.run, attempt.task, *where, attempt.recorder, self.recorder, attempt.progress
        )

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
        return Position(self.recorder.activity.strand(), self.is_in_order(), self.job())

    def job(self) -> str:
        """The name of the running code, if it is a job that this scope has started."""
        return self._jobs.current() if self._jobs else ""

    @property
    def jobs(self) -> Jobs:
        self._jobs = self._jobs or Jobs()
        return self._jobs

    @property
    def recorder(self) -> Recorder:
        """Where its effects and questions go: by default, to its own attempt's."""
        return self._recorder or self.attempt.recorder

    @property
    def codec(self) -> Codec:
        return self.recorder.codec

    @property
    def is_isolated(self) -> bool:
        """Whether this code belongs to an experiment, and to no call that it was allowed."""
        return self.attempt.run.session.is_experiment and not self.may_reach_out

    @property
    def is_on_its_own(self) -> bool:
        """Whether this is work that a finished task left running, whose calls are plain ones.

        That of a task which paused or failed is not, since the task will run again. Nor is an
        experiment's, which must never become real. A process that an effect forks is on its own
        too: it cannot reach the log, and its work is part of that effect.
        """
        if self.process is not None and self.process != getpid():
            return not self.is_isolated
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

"""Policies for retrying, timing out and caching."""

import random
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from eventpregel.core import structs
from eventpregel.core.errors import EventPregelError, NodeTimeoutError

_BUGS = (
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
    EventPregelError,
)


_LOST_CONNECTIONS = frozenset(
    {
        ("requests", "ConnectionError"),
        ("requests", "ChunkedEncodingError"),
        ("requests", "Timeout"),
        ("aiohttp", "ClientConnectionError"),
    }
)
"""Packages and classes that derive from `OSError`, but not from the built-in `ConnectionError`."""


def is_transient(error: Exception) -> bool:
    """Lost connections, a node's timeouts, HTTP 408, 429 and 5xx, and all not known to be a bug."""
    if (status := _failed_status(error)) is not None:
        return status in (408, 429) or status >= 500
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(error).__mro__}
    if isinstance(error, ConnectionError | NodeTimeoutError) or classes & _LOST_CONNECTIONS:
        return True
    if ("urllib", "URLError") in classes:
        return isinstance(getattr(error, "reason", None), ConnectionError | TimeoutError)
    return ("requests", "HTTPError") in classes or not isinstance(error, _BUGS)


def _failed_status(error: Exception) -> int | None:
    """The HTTP status that an error reports. A stream that broke after a 200 has none."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


class RetryPolicy(NamedTuple):
    """When and how soon a failed attempt is made again. `max_attempts` counts the first."""

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = (
        is_transient
    )


Retries: TypeAlias = RetryPolicy | Sequence[RetryPolicy] | None


def retry_policies(given: Retries) -> tuple[RetryPolicy, ...]:
    policies = (given,) if isinstance(given, RetryPolicy) else given or ()
    if not isinstance(policies, Sequence) or not all(isinstance(p, RetryPolicy) for p in policies):
        raise TypeError(f"retry_policy takes a RetryPolicy or a list of them, not {given!r}.")
    for policy in policies:
        _check_retry(policy)
    return tuple(policies)


def _check_retry(policy: RetryPolicy) -> None:
    """When the graph is built, since a failure of the node is too late to find out."""
    *delays, attempts, _, rule = policy
    if not (attempts >= 1 and all(delay >= 0 for delay in delays)):
        raise ValueError(
            f"{policy} cannot be followed. Give max_attempts from 1 up, and intervals and a factor"
            " from 0 up."
        )
    classes = rule if isinstance(rule, Sequence) else [rule] if isinstance(rule, type) else None
    if not (callable(rule) if classes is None else all(map(_is_error_class, classes))):
        raise TypeError(f"retry_on takes error classes or a function of the error, not {rule!r}.")


def _is_error_class(given: object) -> bool:
    return isinstance(given, type) and issubclass(given, BaseException)


def _covers(policy: RetryPolicy, error: Exception) -> bool:
    rule = policy.retry_on
    if isinstance(rule, type):
        return isinstance(error, rule)
    return isinstance(error, tuple(rule)) if isinstance(rule, Sequence) else bool(rule(error))


def retry_delay(policies: Sequence[RetryPolicy], error: Exception, attempt: int) -> float | None:
    """Seconds until the next attempt under the first policy that covers `error`; None to stop."""
    policy = next((policy for policy in policies if _covers(policy, error)), None)
    if policy is None or attempt >= policy.max_attempts:
        return None
    try:
        delay = policy.initial_interval * policy.backoff_factor ** (attempt - 1)
    except OverflowError:
        delay = policy.max_interval
    delay = min(delay, policy.max_interval)
    if not policy.jitter:
        return delay
    # At the cap the spread lies below it, so that clients which failed together still part.
    spread = min(delay, 1)
    longest = min(delay + spread, policy.max_interval)
    return random.uniform(max(longest - spread, min(delay, policy.initial_interval)), longest)


def seconds(value: float | timedelta | None) -> float | None:
    length = value.total_seconds() if isinstance(value, timedelta) else value
    if length is not None and not length > 0:
        raise ValueError(f"A timeout must be above zero, not {value!r}.")
    return length


@structs.frozen
class TimeoutPolicy:
    """Limits on one attempt of an async node: on its whole length, and on a silence.

    `runtime.heartbeat()` ends a silence. Under `refresh_on="auto"`, so does a streamed chunk, an
    effect or a subgraph's step.
    """

    run_timeout: float | None = attrs.field(default=None, converter=seconds)
    idle_timeout: float | None = attrs.field(default=None, converter=seconds)
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    def __attrs_post_init__(self) -> None:
        if self.run_timeout is None and self.idle_timeout is None:
            raise ValueError("A TimeoutPolicy needs a run_timeout, an idle_timeout or both.")
        if self.refresh_on not in ("auto", "heartbeat"):
            raise ValueError(f"refresh_on is 'auto' or 'heartbeat', not {self.refresh_on!r}.")


Timeout: TypeAlias = float | timedelta | TimeoutPolicy | None


def timeout_policy(given: Timeout) -> TimeoutPolicy | None:
    return given if given is None or isinstance(given, TimeoutPolicy) else TimeoutPolicy(given)


@structs.frozen
class CachePolicy:
    """Reuse a result for `ttl` seconds (default: for ever) when `key_func(input)` is the same."""

    key_func: Callable[..., Any] | None = None
    ttl: float | None = None

    def __attrs_post_init__(self) -> None:
        if not (self.key_func is None or callable(self.key_func)):
            raise TypeError(
                f"key_func is a function, not {self.key_func!r}. For seconds, use ttl=."
            )
        if self.ttl is not None and not self.ttl >= 0:
            raise ValueError(f"ttl is a number of seconds, 0 or more, not {self.ttl!r}.")

"""LangGraph's policies for retrying, caching and timing out, as ours."""

from typing import Any

from langgraph import types

from eventpregel.integrations.langgraph import private
from eventpregel.runtime.policies import CachePolicy, RetryPolicy, TimeoutPolicy, is_transient


def retry_policies(given: Any) -> tuple[RetryPolicy, ...]:
    listed = [given] if isinstance(given, types.RetryPolicy) else given or ()
    return tuple(
        policy._replace(retry_on=is_transient)
        if private.is_default_retry_rule(policy.retry_on)
        else policy
        for policy in map(RetryPolicy._make, listed)
    )


def cache_policy(given: Any) -> CachePolicy | None:
    if given is None:
        return None
    is_default = given.key_func is types.CachePolicy().key_func  # It pickles the input.
    return CachePolicy(None if is_default else given.key_func, given.ttl)


def timeout_policy(given: Any) -> TimeoutPolicy | None:
    return given and TimeoutPolicy(given.run_timeout, given.idle_timeout, given.refresh_on)

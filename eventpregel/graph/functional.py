"""`@entrypoint`: a plain function as a graph of one node."""

from collections.abc import Callable
from typing import Any, Generic, Never, get_args, get_origin

import attrs
from typing_extensions import TypeVar

from eventpregel.core.channels import EphemeralValue, LastValue
from eventpregel.core.commands import END, START
from eventpregel.core.topology import Topology
from eventpregel.graph.actions import hints_of, name_of, state_hint, to_action
from eventpregel.graph.arguments import refuse
from eventpregel.graph.compiled import Checkpointer, CompiledGraph
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.policies import (
    CachePolicy,
    Retries,
    Timeout,
    retry_policies,
    timeout_policy,
)
from eventpregel.runtime.program import InputSpec, Items, Node, Program
from eventpregel.runtime.state.run import PREVIOUS

R = TypeVar("R", default=Any)
S = TypeVar("S", default=Any)


def _writes(result: Any) -> Items:
    if isinstance(result, entrypoint.final):
        return [(END, result.value), (PREVIOUS, result.save)]
    return [(END, result), (PREVIOUS, result)]


def _returned(hint: Any) -> Any:
    """The type that the caller gets, which for `entrypoint.final[R, S]` is `R`."""
    if get_origin(hint) is entrypoint.final:
        return get_args(hint)[0]
    return Any if hint is entrypoint.final else hint


def _input(given: Any) -> Items:
    return [(START, given)]


class entrypoint:
    """`@entrypoint(checkpointer=log)` makes a function of one input into a graph.

    If the function has a parameter `previous`, that gets what the thread's last call returned.
    """

    @attrs.frozen(slots=False, kw_only=True)
    class final(Generic[R, S]):
        """Return `value` to the caller, and keep `save` as the next call's `previous`."""

        value: R
        save: S

    def __init__(
        self,
        checkpointer: Checkpointer = None,
        store: Any = None,
        cache: InMemoryCache | None = None,
        context_schema: Any = None,
        cache_policy: CachePolicy | None = None,
        retry_policy: Retries = None,
        timeout: Timeout = None,
        **unsupported: Never,
    ) -> None:
        refuse("entrypoint", unsupported)
        if callable(checkpointer):
            raise TypeError("entrypoint takes arguments: write @entrypoint(), with parentheses.")
        self._parts = {"store": store, "cache": cache, "context_schema": context_schema}
        self._checkpointer, self._cache_policy = checkpointer, cache_policy
        self._retry, self._timeout = retry_policies(retry_policy), timeout_policy(timeout)

    def __call__(self, function: Callable[..., Any]) -> CompiledGraph:
        name, output = name_of(function), InputSpec([END], bare=True)
        node = Node(
            name,
            to_action(function, name, also=["previous"]),
            InputSpec([START], bare=True),
            _writes,
            retry=self._retry,
            timeout=self._timeout,
            cache=self._cache_policy,
            source=function,
        )
        channels = {START: EphemeralValue(), END: LastValue(), PREVIOUS: LastValue()}
        program = Program(
            name,
            {name: node},
            Topology(channels, {START: [name]}),
            accept=_input,
            updates=_writes,
            input_keys=[START],
            output=output,
            shown=output,
            edges=[(START, name, "edge", None)],
            schemas=list(hints_of(function).values()),
            is_entrypoint=True,
            input_type=state_hint(function) or Any,
            output_type=_returned(hints_of(function).get("return", Any)),
        )
        return CompiledGraph(program, checkpointer=self._checkpointer, **self._parts)

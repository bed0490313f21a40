"""What of an accepted run stays out of the log.

Another process can execute a run only from what is logged. So a run from which anything is
withheld is *partial*: the process that accepted it keeps the rest in memory, and must execute it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Final

from eventpregel.core.commands import Command
from eventpregel.core.errors import UnstorableValueError
from eventpregel.core.values.plain import plain
from eventpregel.core.values.secrets import SHORTEST_IN_DATA, hide_credentials
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.program import Program

_PLACE: Final = ("checkpoint_id", "checkpoint_ns")
_SECRET_NAME: Final = re.compile(r"(auth|credential|dsn|jwt|key|secret|token)s?$", re.IGNORECASE)
"""Wider than `is_credential`. A false alarm here only ties a run to the process that took it."""


def loggable_input(program: Program, given: Any) -> tuple[Any, bool]:
    """The input, or as much of it as writes no untracked key; and whether that is all of it."""
    if isinstance(given, Command):
        writes = () if given.update is None else program.updates(given.update)
    else:
        writes = () if given is None else program.accept(given)
    if any(key in program.topology.untracked for key, _ in writes):
        return replace(given, update=None) if isinstance(given, Command) else None, False
    return given, True


def loggable_options(
    codec: Codec, given: Mapping[str, Any], log_context: bool
) -> tuple[Tree, bool]:
    """The options that may and can be logged, and whether those are all."""

    def loggable(named: Mapping[str, Any], is_allowed: Callable[[str], bool]) -> dict[str, Any]:
        return {k: v for k, v in named.items() if is_allowed(k) and _is_harmless(codec, k, v)}

    others = dict(given)
    config = dict(others.pop("config"))
    configurable = config.pop("configurable")
    kept = (
        loggable(others, lambda name: log_context or name != "context"),
        loggable(config, lambda _: True),
        loggable(configurable, lambda name: log_context or name in _PLACE),
    )
    options = {"config": {"configurable": kept[2], **kept[1]}, **kept[0]}
    return codec.encode(options), sum(map(len, kept)) == len([*others, *config, *configurable])


def _is_harmless(codec: Codec, name: str, value: Any) -> bool:
    """Whether a value can be stored, and has nothing in it that looks like a credential."""
    try:
        tree = codec.encode(value)
    except UnstorableValueError:
        return False
    return not (hide_credentials({name: tree})[1] or _has_secret(name, plain(tree)))


def _has_secret(name: object, value: Any) -> bool:
    is_named = _SECRET_NAME.search(str(name)) is not None
    if isinstance(value, dict):
        # All that is under a name such as `api_keys` counts, whatever its own name.
        return any(_has_secret(name if is_named else key, each) for key, each in value.items())
    if isinstance(value, list):
        return any(_has_secret(name, each) for each in value)
    if not isinstance(value, str):
        return False
    return (is_named and len(value) >= SHORTEST_IN_DATA) or bool(
        hide_credentials({str(name): value})[1]
    )

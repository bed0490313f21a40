"""Refusing the arguments that eventpregel does not support, rather than ignoring them."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from eventpregel.core.errors import did_you_mean

_INSTEAD: Final = {
    "debug": "Use stream_mode='debug', or read the log.",
    "print_mode": "Print the chunks of stream(), or read the log.",
    "control": "Close the stream, or cancel the call: the thread can go on afterwards.",
    "trace_policy": "Leave it out.",
    "transformers": "Transform the chunks of stream() yourself.",
    "checkpoint_during": "Use durability.",
    "config_schema": "Use context_schema.",
    "input": "Use input_schema.",
    "output": "Use output_schema.",
    "retry": "Use retry_policy.",
}
_OFF: Final = (None, False, ())


def refuse(where: str, given: Mapping[str, Any], known: Iterable[str] = ()) -> None:
    """Raise for the first of `given`, unless it merely switches off what we do not have."""
    for name, value in given.items():
        if name in _INSTEAD and any(value is off for off in _OFF):
            continue
        cure = _INSTEAD.get(name) or (did_you_mean(name, known) if known else "Leave it out.")
        raise TypeError(f"{where} does not support the argument {name!r}. {cure}")

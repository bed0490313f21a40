"""LangGraph's `Command`, `Send` and `Overwrite`, as ours. All that steers a run comes by here.

It never imports LangGraph: a program that has not loaded it has none of its objects.
"""

import sys
from typing import Any

from eventpregel.core.commands import MISSING, Command, Overwrite, Send


def native(value: Any) -> Any:
    """Our form of one of those objects. Any other value is returned as it is."""
    theirs = sys.modules.get("langgraph.types")
    if theirs is None:
        return value
    if isinstance(value, theirs.Command):
        resume = MISSING if value.resume is None else value.resume
        update = value.update
        if type(update) is dict:
            update = {key: native(each) for key, each in update.items()}
        return Command(graph=value.graph, update=update, resume=resume, goto=natives(value.goto))
    if isinstance(value, theirs.Send):
        return Send(value.node, value.arg, timeout=value.timeout)
    return Overwrite(value.value) if isinstance(value, theirs.Overwrite) else value


def natives(value: Any) -> Any:
    """The same, for a value that may also be a list or a tuple of them."""
    if type(value) in (list, tuple) and "langgraph.types" in sys.modules:
        return type(value)(map(native, value))
    return native(value)

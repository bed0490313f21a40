"""Ids that LangGraph and its libraries draw at random, for messages, tool calls and files.

They end up in the state and in prompts, so a retry or a replay must draw the same. Inside a task or
a reducer, those libraries' `uuid4` therefore counts from the thread's random seed. Only the name in
their own modules is replaced: `uuid` itself, and every other user of it, are left alone.
"""

import sys
import uuid
from typing import Any, Final

from eventpregel.core.ids import uuid_text
from eventpregel.core.topology import MESSAGE_IDS
from eventpregel.runtime.state.scope import CURRENT

_LIBRARIES: Final = (
    "deepagents.",
    "langchain.agents.",
    "langgraph.graph.",
    "langgraph_supervisor.",
    "langgraph_swarm.",
)


def uuid4() -> uuid.UUID:
    if (mint := MESSAGE_IDS.get()) is not None:
        return uuid.UUID(uuid_text(mint()), version=4)
    if (scope := CURRENT.get()) is None or scope.is_on_its_own:
        return uuid.uuid4()
    turn = scope.recorder.count(scope.path, "uuid4")
    return uuid.UUID(uuid_text(f"{scope.attempt.task.id}/{scope.path}/uuid4/{turn}"), version=4)


class _UuidModule:
    uuid4 = staticmethod(uuid4)

    def __getattr__(self, name: str) -> Any:
        return getattr(uuid, name)


def make_ids_repeatable() -> None:
    """In the libraries that are loaded by now."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_LIBRARIES):
            names = vars(module)
            if names.get("uuid") is uuid:
                names["uuid"] = _UuidModule()
            if names.get("uuid4") is uuid.uuid4:
                names["uuid4"] = uuid4

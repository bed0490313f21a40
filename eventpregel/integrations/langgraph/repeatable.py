"""What LangGraph and its libraries take from chance, the clock and files, made repeatable.

Ids and times end up in the state and in prompts, so a retry or a replay must get the same. Inside a
task or a reducer, those libraries' `uuid4` therefore counts from the thread's random seed, and
their `datetime.now` is an effect. Only the names in their own modules are replaced: `uuid` and
`datetime` themselves, and every other user of them, are left alone.
"""

import sys
import uuid
from datetime import datetime, tzinfo
from typing import Any, Final

from eventpregel.core.ids import uuid_text
from eventpregel.core.topology import MESSAGE_IDS
from eventpregel.integrations.langgraph.backends import record_backends
from eventpregel.runtime.calls.builtins import now
from eventpregel.runtime.calls.effects import recording_scope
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


class _DatetimeClass:
    def now(self, tz: tzinfo | None = None) -> datetime:
        return datetime.now(tz) if tz is None or recording_scope() is None else now().astimezone(tz)

    def __call__(self, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, datetime)

    def __getattr__(self, name: str) -> Any:
        return getattr(datetime, name)


def make_repeatable() -> None:
    """In the libraries that are loaded by now."""
    record_backends()
    for name, module in list(sys.modules.items()):
        if name.startswith(_LIBRARIES):
            names = vars(module)
            if names.get("uuid") is uuid:
                names["uuid"] = _UuidModule()
            if names.get("uuid4") is uuid.uuid4:
                names["uuid4"] = uuid4
            if names.get("datetime") is datetime and name.startswith("deepagents."):
                names["datetime"] = _DatetimeClass()

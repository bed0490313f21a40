"""What the endpoints give: our values, in the JSON that LangGraph's clients expect."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Final

from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from eventpregel.codec import StoredError, StoredObject, ValueCodec
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import LogError, UnstorableValueError, did_you_mean
from eventpregel.core.values.plain import plain
from eventpregel.core.values.secrets import Secrets, hide_credentials
from eventpregel.log.event import Event
from eventpregel.runtime.views.snapshots import PregelTask, StateSnapshot

CODEC: Final = ValueCodec(mode="read")
_SECRET_NAMES: Final = ("_KEY", "_TOKEN", "_TOKENS")
_WORD: Final = re.compile(r"[^\s'\"(<]+")


def encode(value: Any) -> bytes:
    """One line of ASCII."""
    how: Any = {"by_alias": False, "inf_nan_mode": "null", "bytes_mode": "base64"}
    return json.dumps(
        to_jsonable_python(value, fallback=_other, **how), separators=(",", ":")
    ).encode()


def _other(value: Any) -> Any:
    if isinstance(value, BaseException):
        return "{error}: {message}".format(**failure(value))
    if isinstance(value, Event):
        return {n: getattr(value, n) for n in ("thread", "offset", "kind", "at")} | value.fields
    if isinstance(value, StoredObject):
        return value.fields
    if hasattr(value, "tolist"):
        return value.tolist()
    with suppress(UnstorableValueError):
        return plain(CODEC.encode(value))
    return f"<{type(value).__name__}>"  # Its text could hold anything.


def failure(error: BaseException) -> dict[str, str]:
    """An error's class and message, with no traceback, no path of the log and no credential."""
    name = type(error).__name__
    if isinstance(error, StoredError):
        name = error.type_name.rpartition(":")[2]
    if isinstance(error, LogError) and not isinstance(error, ValueError):
        return {"error": name, "message": "The server's log has the details."}
    return {"error": name, "message": without_secrets(str(error))}


def without_secrets(text: str) -> str:
    """Less the credentials in the environment, and those in any address that the text quotes."""
    secrets, found = Secrets(), hide_credentials(os.environ)[1]
    found += [value for name, value in os.environ.items() if name.endswith(_SECRET_NAMES)]
    for secret in found:
        secrets.learn(secret)
    return _WORD.sub(lambda word: hide_credentials({"": word[0]})[0][""], secrets.remove(text))


def selected(whole: Mapping[str, Any], fields: Sequence[str]) -> Mapping[str, Any]:
    for name in set(fields) - whole.keys():
        raise HTTPException(422, f"select {name!r} is not supported. {did_you_mean(name, whole)}")
    return {name: whole[name] for name in fields} or whole


def questions(interrupts: Sequence[Interrupt]) -> list[dict[str, Any]]:
    """Clients expect no `response_schema` where there is none, rather than null."""
    return [
        {"id": each.id, "value": each.value}
        | ({} if each.response_schema is None else {"response_schema": each.response_schema})
        for each in interrupts
    ]


def checkpoint(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if config is None else {"checkpoint_id": None, **config["configurable"]}


def state(snapshot: StateSnapshot) -> dict[str, Any]:
    here, parent = checkpoint(snapshot.config), checkpoint(snapshot.parent_config)
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": [_task(task) for task in snapshot.tasks],
        "interrupts": questions(snapshot.interrupts),
        "metadata": snapshot.metadata or {},
        "created_at": snapshot.created_at,
        "checkpoint": here,
        "parent_checkpoint": parent,
        "checkpoint_id": here and here["checkpoint_id"],
        "parent_checkpoint_id": parent and parent["checkpoint_id"],
    }


def _task(task: PregelTask) -> dict[str, Any]:
    is_opened = isinstance(task.state, StateSnapshot)
    return task._asdict() | {
        "interrupts": questions(task.interrupts),
        "checkpoint": None if is_opened else checkpoint(task.state),
        "state": state(task.state) if is_opened else None,
    }

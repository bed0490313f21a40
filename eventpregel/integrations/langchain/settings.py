"""A model's settings as JSON that is the same in every process, and holds no credential."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from typing import Any, Final

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from eventpregel.core.values.secrets import NO_TEXT, hide_credentials, is_credential

# A model's name for its key is often just `token`, so more names count here than in arguments.
_LIKE_A_SECRET: Final = re.compile(
    r"(key|token|secret|password|credentials?|auth|authorization|cookies?|headers)$", re.IGNORECASE
)
_HARMLESS: Final = re.compile(r"(^|_)((bos|eos|pad|sep|stop|unk)_token|cache_key)$")
_TRANSPORT: Final = re.compile(
    r"(^|_)(api_base|client|credentials|endpoint|headers|host|keep_alive|max_retries|organization"
    r"|port|proxies|proxy|region|retry|retries|socket|ssl|stream|streaming|timeout|tls|transport"
    r"|uri|url|verify)(_|$)|^(default_query|extra_query|run_manager)$"
)
_SCHEMA_PARTS: Final = ("properties", "$defs")
_NO_DATA: Final = object()
_DEEPEST: Final = 60  # Settings may refer to each other in a circle.
_ROLES: Final = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_SAID: Final = ("name", "tool_calls", "invalid_tool_calls", "tool_call_id", "additional_kwargs")


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    return is_credential(name) or bool(_LIKE_A_SECRET.search(name) and not _HARMLESS.search(name))


@lru_cache(maxsize=1024)
def _is_transport(name: str) -> bool:
    return _TRANSPORT.search(name) is not None


def said(message: BaseMessage) -> dict[str, Any]:
    """Without its id or usage, which a model does not read and which differ between branches."""
    # Not by `getattr`, which is slow to find that a pydantic model lacks a field.
    fields = vars(message) | (message.__pydantic_extra__ or {})
    role = fields.get("role") or _ROLES.get(message.type, message.type)
    parts = {name: value for name in _SAID if (value := fields.get(name))}
    if fields.get("status") == "error":
        parts["status"] = "error"
    content = message.content
    blocks = content if isinstance(content, str) else [_block(each) for each in content]
    return {"role": role, "content": blocks, **parts}


def _block(block: Any) -> Any:
    """LangChain makes up a random id for a content block too."""
    if isinstance(block, dict) and str(block.get("id")).startswith("lc_"):
        return {name: value for name, value in block.items() if name != "id"}
    return block


def outline(value: Any, *, names: bool = False) -> Any:
    """The JSON in a value. Logs hold it as an argument's identity, so it cannot change.

    With `names`, the keys are a schema's field names, and all stay.
    """
    value = _unwrapped(value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {
            str(key): outline(item, names=not names and key in _SCHEMA_PARTS)
            for key, item in value.items()
            if names or not _LIKE_A_SECRET.search(str(key))
        }
    return [outline(each) for each in value] if isinstance(value, list | tuple) else _name(value)


def _unwrapped(value: Any) -> Any:
    if type(value) in (str, dict, list):
        return value
    if isinstance(value, Enum):
        return _unwrapped(value.value)
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, BaseTool):
        return convert_to_openai_tool(value)
    if isinstance(value, BaseModel):
        return {name: field for name, field in value if field is not None}
    return value


def _name(value: Any) -> str:
    # Only its name: the text of an object may hold a secret, or an address that always differs.
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def in_full(settings: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """All the data in the settings that a model is sent. Objects such as clients are left out."""
    sent = {
        name: in_full(value, depth + 1)
        if name == "model_kwargs" and isinstance(value, Mapping)
        else _data(value, depth + 1)
        for name, value in settings.items()
        if value is not None and not _is_transport(name) and not _is_secret(name)
    }
    return hide_credentials({k: v for k, v in sent.items() if v is not _NO_DATA})[0]


def _data(value: Any, depth: int, *, names: bool = False) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > _DEEPEST:
        return _NO_DATA
    if isinstance(value, BaseMessage):
        value = said(value)
    elif hasattr(type(value), "_llm_type"):  # A model that this one passes the call on to.
        return in_full(fields_of(value), depth + 10)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    value = _unwrapped(value)

    def item(each: Any, *, names: bool = False) -> Any:
        return _name(each) if (data := _data(each, depth + 1, names=names)) is _NO_DATA else data

    if isinstance(value, Mapping):
        return {
            str(key): item(each, names=not names and key in _SCHEMA_PARTS)
            for key, each in value.items()
            if names or not _is_secret(str(key))
        }
    if isinstance(value, list | tuple):
        return [item(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(item, value), key=repr)
    if isinstance(value, bytes):
        return f"sha256:{sha256(value).hexdigest()}"
    if type(value) in (int, float, bool):
        return value
    return str(value) if isinstance(value, str | int | float | Decimal) else _NO_DATA


def fields_of(model: Any) -> dict[str, Any]:
    """The fields that a model's class adds to LangChain's own, which are for tracing and caching.

    One that is empty, or off by default, stays out. So a provider's new options change no call.
    """
    values = vars(model)
    return (getattr(model, "__pydantic_extra__", None) or {}) | {
        name: value
        for name, default in _defaults(type(model)).items()  # type: ignore[arg-type]
        if (value := values.get(name)) is not None and not _is_empty(value, default)
    }


@lru_cache(maxsize=256)
def _defaults(cls: Any) -> dict[str, Any]:
    bases = (each for each in cls.__mro__ if each.__name__ in ("BaseChatModel", "BaseLLM"))
    inherited = getattr(next(bases, None), "model_fields", ())
    return {
        name: field.default
        for name, field in getattr(cls, "model_fields", {}).items()
        if name not in inherited
    }


def _is_empty(value: Any, default: Any) -> bool:
    if isinstance(value, list | tuple | dict | set):
        return not value
    return isinstance(value, int | float | str) and not value and value == default


def credentials_in(value: Any, name: str = "", depth: int = 0) -> list[str]:
    """The keys among a model's attributes or a call's options, and those of their clients."""
    kind = _kind_of(type(value)) if depth <= 5 else None  # type: ignore[arg-type]
    items: Iterable[tuple[str, Any]]
    if kind == "secret":
        return credentials_in(value.get_secret_value(), "secret")
    if kind == "text":
        return [value] if value and _is_secret(name) else hide_credentials({name: value})[1]
    if kind == "sequence":
        items = [(name, each) for each in value[:32]]
    elif kind == "dict" or (kind and name.endswith("headers") and isinstance(value, Mapping)):
        items = [(str(key), each) for key, each in dict(value).items() if key not in _SCHEMA_PARTS]
    elif kind == "model" or (kind and name.endswith("client")):
        own = getattr(value, "__dict__", {}) | (getattr(value, "__pydantic_private__", None) or {})
        items = own.items()
    else:
        return []
    found: list[str] = []
    for key, each in items:
        if type(each) not in NO_TEXT:  # as most are, which this spares a call
            found += credentials_in(each, key, depth + 1)
    return found


@lru_cache(maxsize=1024)
def _kind_of(cls: type) -> str:
    """Pydantic is slow to find that a class lacks an attribute."""
    if hasattr(cls, "get_secret_value"):
        return "secret"
    for kind, base in ("text", str), ("sequence", list), ("sequence", tuple), ("dict", dict):
        if issubclass(cls, base):
            return kind
    return "model" if hasattr(cls, "_llm_type") else "other"

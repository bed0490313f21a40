"""A model call as the log shows it: who was asked, what, and with which settings."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Final

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

# Of a model's own fields, only these are read. Any other might hold a credential.
_SETTINGS: Final = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "num_predict",
    "n",
    "seed",
    "stop",
    "stop_sequences",
    "frequency_penalty",
    "presence_penalty",
    "reasoning",
    "reasoning_effort",
    "thinking",
)
_TRANSPORT: Final = frozenset({"stream", "stream_usage", "timeout", "extra_query", "run_manager"})
_SECRET: Final = re.compile(
    r"(key|token|secret|password|credentials?|auth|authorization|cookies?|headers)$", re.IGNORECASE
)
_SCHEMA_PARTS: Final = ("properties", "$defs")
_ROLES: Final = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_SAID: Final = ("name", "tool_calls", "invalid_tool_calls", "tool_call_id", "additional_kwargs")


def describe_call(
    model: BaseChatModel, messages: Sequence[BaseMessage], options: Mapping[str, Any]
) -> dict[str, Any]:
    own = {name: getattr(model, name, None) for name in _SETTINGS}
    given = {name: value for name, value in options.items() if value is not None}
    settings = {
        name: value
        for name, value in (own | given).items()
        if value is not None and name not in _TRANSPORT
    }
    name = model._get_ls_params().get("ls_model_name") or type(model).__name__
    return {"model": name, "messages": [_said(each) for each in messages]} | _plain(settings)


def _said(message: BaseMessage) -> dict[str, Any]:
    """Without its id or usage, which a model does not read and which differ between branches."""
    # Not by `getattr`, which is slow to find that a pydantic model lacks a field.
    fields = vars(message) | (message.__pydantic_extra__ or {})
    role = fields.get("role") or _ROLES.get(message.type, message.type)
    said = {name: value for name in _SAID if (value := fields.get(name))}
    if fields.get("status") == "error":
        said["status"] = "error"
    content = message.content
    blocks = content if isinstance(content, str) else [_block(each) for each in content]
    return {"role": role, "content": blocks, **said}


def _block(block: Any) -> Any:
    """LangChain makes up a random id for a content block too."""
    if isinstance(block, dict) and str(block.get("id")).startswith("lc_"):
        return {name: value for name, value in block.items() if name != "id"}
    return block


def _plain(settings: Mapping[Any, Any], *, names: bool = False) -> dict[str, Any]:
    """As JSON, without secrets. With `names`, the keys are a schema's field names, and all stay."""
    return {
        str(key): _value(value, names=not names and key in _SCHEMA_PARTS)
        for key, value in settings.items()
        if names or not _SECRET.search(str(key))
    }


def _value(value: Any, *, names: bool = False) -> Any:
    if isinstance(value, Enum):
        return _value(value.value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return _plain(value, names=names)
    if isinstance(value, list | tuple):
        return [_value(each) for each in value]
    if isinstance(value, type) and issubclass(value, BaseModel):
        return _plain(value.model_json_schema())
    if isinstance(value, BaseTool):
        return _plain(convert_to_openai_tool(value))
    if isinstance(value, BaseModel):
        return _plain({name: field for name, field in value if field is not None})
    # Only its name: the text of an object may hold a secret, or an address that always differs.
    return f"<{getattr(value, '__name__', type(value).__name__)}>"

"""The name and attributes of a call's span, by OpenTelemetry's GenAI and HTTP conventions.

Attributes come in two sets. `attributes` say what was called and at what cost. `content` holds
whatever a person or a model may have written, and is only worked out if it was asked for.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from eventpregel.audit.usage import Usage, usage_of
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.plain import plain
from eventpregel.tracing import messages
from eventpregel.tracing.messages import fields

_SETTINGS: Final = {
    "temperature": float,
    "top_p": float,
    "top_k": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "max_tokens": int,
    "seed": int,
}
_OPERATIONS: Final = {"embeddings": "embeddings", "completions": "text_completion"}
_ENGINES_OWN: Final = ("store.", "cache.")


class Description(NamedTuple):
    name: str
    attributes: dict[str, Any]
    content: Callable[[], dict[str, Any]]  # as plain JSON
    is_client: bool = False  # of a remote service


def describe(record: EffectRecord, spent: Usage | None, *, is_live: bool) -> Description:
    """`spent` is what the call adds to a total, so that a backend's sums count each reply once."""
    args, result = fields(record.args), record.value if record.status == "returned" else None
    is_request = {"method", "server", "path"} <= args.keys()
    asked = usage_of(args, result)
    # A live call that spent nothing has only passed on the reply of a recorded call inside it.
    if asked is not None and (spent is not None or not is_live):
        return _model(args, plain(result), asked.model, spent, is_request)
    if is_request:
        return _request(args, result)

    def content() -> dict[str, Any]:
        arguments = {"gen_ai.tool.call.arguments": plain(args)}
        return arguments | {"gen_ai.tool.call.result": _tool_result(plain(result))}

    if asked is not None or record.name.startswith(_ENGINES_OWN):
        return Description(record.name, {}, dict if asked else content)
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": record.name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": _text(fields(fields(result).get("v")).get("tool_call_id")),
    }
    return Description(f"execute_tool {record.name}", attributes, content)


def _text(value: Any) -> str | None:
    return value if type(value) is str and value else None


def _tool_result(result: Any) -> Any:
    return result["content"] if fields(result).get("$type") == "ToolMessage" else result


def _server(args: dict[str, Any]) -> dict[str, Any]:
    host, colon, port = str(args["server"]).rpartition("@")[2].rpartition(":")
    if colon and port.isdecimal():
        return {"server.address": host.strip("[]"), "server.port": int(port)}
    return {"server.address": (host + colon + port).strip("[]")}


def _request(args: dict[str, Any], result: Any) -> Description:
    status = fields(result).get("status")
    attributes = {
        "http.request.method": args["method"],
        "http.response.status_code": status if type(status) is int else None,
    }
    # A path may name a customer, so it is content.
    return Description(
        str(args["method"]), attributes | _server(args), lambda: {"url.path": args["path"]}, True
    )


def _model(
    args: dict[str, Any], result: Any, model: str, spent: Usage | None, is_request: bool
) -> Description:
    request = fields(args.get("json")) if is_request else args
    # A stream is logged with its pieces put together, and a response with its headers.
    reply = fields(result).get("reply") or (fields(result).get("json") if is_request else result)
    replies = messages.outputs(reply)
    operation, provider = (
        "chat",
        fields(fields(reply).get("response_metadata")).get("model_provider"),
    )
    if is_request:
        last = args["path"].rstrip("/").rpartition("/")[2]
        operation = "chat" if "messages" in request else _OPERATIONS.get(last, "chat")
        # The conventions ask whose API it is, which is not always whose server.
        is_anthropic = last == "messages" or "anthropic_version" in request
        provider = "anthropic" if is_anthropic else "openai"
    requested = _text(request.get("model")) or model
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _text(provider) or "unknown",
        "gen_ai.request.model": requested,
        "gen_ai.response.model": model if reply else None,
        "gen_ai.response.id": _text(fields(reply).get("id")),
        "gen_ai.response.finish_reasons": [r for m in replies if (r := m["finish_reason"])] or None,
        **(_server(args) if is_request else {}),
    }
    for name, kind in _SETTINGS.items():
        if type(request.get(name)) in (int, float):
            attributes[f"gen_ai.request.{name}"] = kind(request[name])
    if spent is not None:
        attributes |= {
            "gen_ai.usage.input_tokens": spent.input_tokens,
            "gen_ai.usage.output_tokens": spent.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": spent.cache_read_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": spent.cache_write_tokens or None,
        }

    def content() -> dict[str, Any]:
        asked = plain(request)
        return {
            "gen_ai.system_instructions": messages.instructions(asked) or None,
            "gen_ai.input.messages": messages.inputs(asked),
            "gen_ai.output.messages": replies if operation != "embeddings" and replies else None,
        }

    return Description(f"{operation} {requested}", attributes, content, True)

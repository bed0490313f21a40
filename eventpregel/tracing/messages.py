"""A model's prompt and reply in the form that the GenAI conventions give to messages.

Everything here is plain JSON, in LangChain's, OpenAI's or Anthropic's dialect. A part that none of
the rules knows is passed on as it is, which the conventions allow.
"""

from collections.abc import Iterator
from typing import Any


def fields(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value] if value else []


def inputs(request: dict[str, Any]) -> list[dict[str, Any]]:
    given = request.get("messages") or request.get("input") or request.get("prompt")
    return [_message(each, "user") for each in _listed(given)]


def instructions(request: dict[str, Any]) -> list[dict[str, Any]]:
    return [_part(each) for each in _listed(request.get("system") or request.get("instructions"))]


def outputs(reply: Any) -> list[dict[str, Any]]:
    """One message for each choice, with its `finish_reason`."""
    found = []
    for choice in _listed(fields(reply).get("choices") or reply):
        about = fields(choice) | fields(fields(choice).get("response_metadata"))
        message = _message(about.get("message") or choice, "assistant")
        reason = about.get("finish_reason") or about.get("stop_reason") or about.get("status")
        found.append(message | {"finish_reason": reason if type(reason) is str else ""})
    return found


def _message(message: Any, role: str) -> dict[str, Any]:
    if type(message) is not dict:
        return {"role": role, "parts": [_part(message)]}
    if message.get("type") in ("function_call", "function_call_output"):
        is_call = message["type"] == "function_call"
        return {"role": "assistant" if is_call else "tool", "parts": [_part(message)]}
    return {"role": message.get("role") or role, "parts": list(_parts(message))}


def _parts(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "tool_call_id" in message:
        yield _response(message["tool_call_id"], message.get("content"))
        return
    for item in _listed(message.get("content") or message.get("output") or message.get("text")):
        kind = fields(item).get("type")
        if kind == "message":
            yield from _parts(item)
        elif kind not in ("tool_use", "function_call") or not message.get("tool_calls"):
            yield _part(item)  # LangChain lists such a call again under `tool_calls`.
    for call in map(fields, _listed(message.get("tool_calls"))):
        yield _call(call | fields(call.get("function")))


def _part(part: Any) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "content": text}
        case {"type": "tool_use" | "function_call" | "tool_call"}:
            return _call(part)
        case {"type": "tool_result", "tool_use_id": call}:
            return _response(call, part.get("content"))
        case {"type": "function_call_output", "call_id": call}:
            return _response(call, part.get("output"))
        case {"type": str()}:
            return dict(part)
    return {"type": "other", "content": part}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = next((call[key] for key in ("args", "arguments", "input") if key in call), None)
    named = {"id": call.get("call_id") or call.get("id"), "name": call.get("name")}
    return {"type": "tool_call", **named, "arguments": arguments}


def _response(call: Any, response: Any) -> dict[str, Any]:
    return {"type": "tool_call_response", "id": call, "response": response}

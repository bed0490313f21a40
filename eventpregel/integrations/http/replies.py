"""A streamed reply put together for people who read the log. Nothing is served from it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import attrs


@attrs.define
class _Reply:
    model: str | None = None
    text: list[str] = attrs.Factory(list)
    tools: dict[Any, dict[str, str]] = attrs.Factory(dict)
    usage: dict[str, Any] = attrs.Factory(dict)

    def add(self, event: dict[str, Any]) -> None:
        whole = event.get("message") or event.get("response") or event
        self.model = whole.get("model") or self.model
        self.usage |= {k: v for k, v in (whole.get("usage") or {}).items() if v is not None}
        match event:
            # OpenAI's completions
            case {"choices": [{"delta": dict(delta)} as choice, *_]} if not choice.get("index"):
                self.text.append(delta.get("content") or "")
                for call in delta.get("tool_calls") or ():
                    self._tool(call.get("index"), call["function"])
            case {"choices": [{"text": str(text)}, *_]}:
                self.text.append(text)
            # OpenAI's responses
            case {"type": "response.output_text.delta", "delta": str(text)}:
                self.text.append(text)
            case {"type": "response.output_item.done", "item": {"type": "function_call"} as call}:
                self._tool(event.get("output_index"), call)
            # Anthropic's messages
            case {"delta": {"type": "text_delta", "text": str(text)}}:
                self.text.append(text)
            case {"content_block": {"type": "tool_use"} as call}:
                self._tool(event.get("index"), call)
            case {"delta": {"partial_json": str(text)}}:
                self._tool(event.get("index"), {"arguments": text})

    def _tool(self, index: Any, part: dict[str, Any]) -> None:
        call = self.tools.setdefault(index, {"name": "", "arguments": ""})
        for name in call:
            call[name] += part.get(name) or ""


def summarise(events: Iterable[Any]) -> dict[str, Any]:
    """The model, text, tool calls and token use, as far as the events tell."""
    reply = _Reply()
    for event in events:
        with suppress(AttributeError, KeyError, TypeError):  # a dialect that we do not know
            reply.add(event)
    summary = {
        "model": reply.model,
        "text": "".join(map(str, reply.text)),
        "tool_calls": list(reply.tools.values()),
        "usage": reply.usage,
    }
    return {name: value for name, value in summary.items() if value}

"""A response's body as the log holds it, and back."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, Final

from eventpregel.core.values.deltas import apply, diff
from eventpregel.integrations.http.replies import summarise

EVENT_STREAM: Final = "text/event-stream"

_LINE_END: Final = re.compile(r"\r\n|\r|\n")
_DEEPEST: Final = 64  # well within what the log can nest


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def as_text(content: bytes) -> str | None:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def as_json(text: str) -> Any:
    """The object or array that `text` spells, or None."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict | list) and _is_shallow(parsed) else None


def _is_shallow(parsed: Any) -> bool:
    level = [parsed]
    for _ in range(_DEEPEST):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return True
    return False


def _spell(parsed: Any) -> bytes:
    text = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate


def store(content: bytes, kind: str, *, from_model: bool) -> dict[str, Any]:
    """A model's JSON comes back as equal JSON. Any other body comes back byte for byte."""
    if from_model and kind == EVENT_STREAM:
        events = list(_parse_events(content.decode(errors="replace")))
        return {"reply": summarise(e.get("json") for e in events), "events": _shorten(events)}
    if (text := as_text(content)) is None:
        return {"bytes": content}
    parsed = as_json(text)
    if parsed is not None and (from_model or _spell(parsed) == content):
        return {"json": parsed}
    return {"text": text}


def pieces(stored: dict[str, Any]) -> Iterator[bytes]:
    """The body again; a model's stream event by event."""
    if "events" in stored:
        event: Any = None
        for entry in stored["events"]:
            event = apply(event, entry) if isinstance(entry, list) else entry
            yield _spell_event(event)
    elif "json" in stored:
        yield _spell(stored["json"])
    else:
        yield stored["bytes"] if "bytes" in stored else stored.get("text", "").encode()


def is_whole(stored: dict[str, Any]) -> bool:
    """Whether a stream has said that it is over. Clients hang up on seeing that."""
    last = b"".join(list(pieces(stored))[-1:]) if "events" in stored else b""
    return last.startswith((b"data: [DONE]", b"event: message_stop", b"event: response.completed"))


def _parse_events(text: str) -> Iterator[dict[str, Any]]:
    """Server-sent events. As in a client, comments and an unfinished last event are dropped."""
    event: dict[str, Any] = {}
    for line in _LINE_END.split(text)[:-1]:
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name == "data":
            event[name] = f"{event[name]}\n{value}" if name in event else value
        elif name in ("event", "id", "retry"):
            event[name] = value
        elif not line and event:
            if (parsed := as_json(event.get("data", ""))) is not None:
                del event["data"]
                event["json"] = parsed
            yield event
            event = {}


def _spell_event(event: dict[str, Any]) -> bytes:
    lines = [
        b"data: " + _spell(value) if name == "json" else f"{name}: {line}".encode()
        for name, value in event.items()
        for line in ([""] if name == "json" else value.split("\n"))
    ]
    return b"\n".join(lines) + b"\n\n"


def _shorten(events: list[dict[str, Any]]) -> list[Any]:
    """An event mostly repeats the one before it, so where that is shorter it is a delta."""
    return events[:1] + [_after(old, new) for old, new in pairwise(events)]


def _after(old: dict[str, Any], new: dict[str, Any]) -> Any:
    whole = _spell(new)
    with suppress(TypeError):  # These are not trees: they may hold a huge int or half a character.
        delta = diff(old, new)
        if len(_spell(delta)) <= len(whole) and _spell(apply(old, delta)) == whole:
            return delta
    return new

"""A request as the log shows it, which is also all that tells it from another."""

import re
from email.message import Message
from email.parser import BytesHeaderParser
from hashlib import sha256
from typing import Any, Final
from urllib.parse import parse_qsl, urlsplit

from eventpregel.integrations.http.bodies import as_json, as_text, media_type
from eventpregel.integrations.http.secrets import RequestSecrets

PROMPT_FIELDS: Final = ("messages", "input", "prompt")
_GRANTS: Final = ("authorization_code", "client_credential", "password", "refresh_token", "urn:")
_FORM: Final = re.compile(r"[\w.-]+=[^\s&]*(&[\w.-]+=[^\s&]*)*")


def describe(request: Any, content: bytes, secrets: RequestSecrets) -> dict[str, Any]:
    """The headers are no part of it: they vary, and the call is the same."""
    secrets.pairs(request.headers.multi_items())
    url = urlsplit(secrets.url(str(request.url)))
    shown: dict[str, Any] = {"method": request.method, "server": secrets.hide(url.netloc)}
    shown["path"] = secrets.hide(url.path)
    if url.query:
        shown["query"] = secrets.hide(url.query)
    if "range" in request.headers:
        shown["range"] = request.headers["range"]
    if content:
        shown |= _body(request.headers.get("content-type", ""), content, shown["path"], secrets)
    return shown


def asks_model(body: Any, path: str) -> bool:
    """Azure and Bedrock name the model in the path, so `messages` alone counts too."""
    if not isinstance(body, dict):
        return False
    if "model" in body:
        return any(name in body for name in PROMPT_FIELDS)
    return "messages" in body and ("anthropic_version" in body or "/deployments/" in path)


def asks_token(shown: dict[str, Any]) -> bool:
    """An OAuth exchange. Its answer is a credential, which can be neither logged nor served."""
    body = shown.get("json")
    fields = dict([*parse_qsl(shown.get("query", "")), *shown.get("form", ())])
    fields |= {part["name"]: part.get("text") for part in shown.get("parts", ())}
    grant = (body if isinstance(body, dict) else {}).get("grant_type") or fields.get("grant_type")
    return isinstance(grant, str) and grant.startswith(_GRANTS)


def _body(content_type: str, content: bytes, path: str, secrets: RequestSecrets) -> dict[str, Any]:
    kind = media_type(content_type)
    if kind.startswith("multipart/") and (parts := _parts(content_type, content, secrets)):
        return {"parts": parts}
    text = as_text(content)
    if text is None:
        return _fingerprint(content)
    if kind == "application/x-www-form-urlencoded" or (not kind and _FORM.fullmatch(text)):
        return {"form": secrets.form(secrets.hide(text))}
    if (parsed := as_json(text)) is None:
        return {"text": secrets.hide(text)}
    return {"json": secrets.json(parsed, PROMPT_FIELDS if asks_model(parsed, path) else ())}


def _fingerprint(content: bytes) -> dict[str, Any]:
    """An upload need only be recognised, never sent again."""
    return {"size": len(content), "sha256": sha256(content).hexdigest()}


def _parts(content_type: str, content: bytes, secrets: RequestSecrets) -> list[dict[str, Any]]:
    """The parts of a multipart body, without the boundary, which is random."""
    header = Message()
    header["content-type"] = content_type
    if (boundary := header.get_boundary()) is None:
        return []
    parts = []
    for raw in (b"\r\n" + content).split(b"\r\n--" + boundary.encode())[1:-1]:
        head, _, data = raw.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head.lstrip())
        name = str(headers.get_param("name", "", "content-disposition"))
        text = as_text(data) if headers.get_filename() is None else None
        if text is None:
            parts.append({"name": name, **_fingerprint(data)})  # Temporary files' names vary.
        else:
            parts.append({"name": name, "text": secrets.pairs([(name, secrets.hide(text))])[0][1]})
    return parts

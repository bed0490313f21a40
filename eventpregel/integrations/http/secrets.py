"""Keeping credentials out of the log: by the name they travel under, and by their text."""

import re
from collections.abc import Iterable
from typing import Any, AnyStr, Final
from urllib.parse import parse_qsl, quote, urlencode, urlsplit, urlunsplit

HIDDEN: Final = "[hidden]"
PROMPT_FIELDS: Final = ("messages", "input", "prompt")

_WORD: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")
_SECRET_WORDS: Final = frozenset(
    {"apikey", "auth", "authentication", "authorization", "cookie", "credential", "credentials"}
    | {"jwt", "key", "passwd", "password", "secret", "sig", "signature", "token"}
)
_HARMLESS_WORDS: Final = frozenset({"continuation", "idempotency", "next", "page", "sort"})

# In a body, `key`, `token` and `signature` are ordinary data, so only these endings count.
_SECRET_FIELD: Final = re.compile(
    r"(api|access|private|secret)key$|(access|api|auth|authorization|bearer|refresh)token$"
    r"|(authorization|cookie|password|secret)$"
)
_PLACEHOLDER_LENGTH: Final = 16
"""A shorter key, such as "lm-studio", may be an ordinary word in a prompt or a reply."""
_WORD_LENGTH: Final = 7  # longer than "Bearer"


def is_secret(name: str) -> bool:
    """Whether a header, a query parameter or a setting of this name holds a credential."""
    words = {word.lower() for word in _WORD.findall(name)}
    return bool(words & _SECRET_WORDS) and not words & _HARMLESS_WORDS


def _is_secret_field(name: str) -> bool:
    return _SECRET_FIELD.search(name.lower().replace("_", "").replace("-", "")) is not None


class Secrets:
    """The credentials that one request carries."""

    def __init__(self) -> None:
        self._known: list[str] = []

    def learn(self, value: str) -> None:
        """Note a value, and its parts: `Bearer x` and `a=x; b=y` are echoed as `x`."""
        parts = {value.strip(), *re.split(r"[\s;,=]+", value)}
        parts |= {quote(part, safe="", errors="replace") for part in parts}
        self._known = sorted({*self._known, *parts}, key=len, reverse=True)

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
        """Headers, a query or a form, with the secret values noted and hidden."""
        shown = []
        for name, value in pairs:
            if is_secret(name):
                self.learn(value)
            shown.append([name, HIDDEN if is_secret(name) else value])
        return shown

    def url(self, url: str) -> str:
        """The URL without its user and password, and with secret parameters hidden."""
        parts = urlsplit(url)
        for part in (parts.username, parts.password):
            self.learn(part or "")
        given = parse_qsl(parts.query, keep_blank_values=True)
        query = parts.query
        if any(is_secret(name) for name, _ in given):
            query = urlencode([(name, value) for name, value in self.pairs(given)], safe="[]")
        return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query))

    def json(self, value: Any, name: str = "", *, is_prompt: bool = False) -> Any:
        """A request's JSON. A tool's settings may hold a key, but a conversation is only data."""
        is_prompt = is_prompt or name in PROMPT_FIELDS
        if isinstance(value, dict):
            return {key: self.json(item, key, is_prompt=is_prompt) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item, is_prompt=is_prompt) for item in value]
        if not isinstance(value, str):
            return value
        if not is_prompt and _is_secret_field(name):
            self.learn(value)
            return HIDDEN
        return self.hide(value)

    def hide(self, text: AnyStr, *, is_error: bool = False) -> AnyStr:
        shortest = _WORD_LENGTH if is_error else _PLACEHOLDER_LENGTH
        for secret in self._known:
            if len(secret) < shortest:
                break
            if isinstance(text, str):
                text = text.replace(secret, HIDDEN)
            else:
                text = text.replace(secret.encode(errors="replace"), HIDDEN.encode())
        return text

    def clean(self, error: BaseException) -> None:
        """Rewrite an error and its causes in place, since the task's failure is logged too."""
        pending, seen = [error], set()
        while pending:
            error = pending.pop()
            if id(error) not in seen:
                seen.add(id(error))
                error.args = tuple(
                    self.hide(arg, is_error=True) if isinstance(arg, str | bytes) else arg  # type: ignore[type-var]
                    for arg in error.args
                )
                linked = (*error.args, error.__cause__, *getattr(error, "exceptions", ()))
                pending += [other for other in linked if isinstance(other, BaseException)]

"""Keeping credentials out of the log: by the name they travel under, and by their text."""

import re
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, AnyStr, Final
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit, urlunsplit

HIDDEN: Final = "[hidden]"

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
_COOKIE_NAME: Final = re.compile(r"(^|;)\s*[\w.-]+=(?=[^=;])")
_PLACEHOLDER_LENGTH: Final = 16
"""A shorter key, such as "lm-studio", may be an ordinary word in a prompt or a reply."""
_WORD_LENGTH: Final = 7  # longer than "Bearer"


def is_secret(name: str) -> bool:
    """Whether a header, a query parameter or a setting of this name holds a credential."""
    words = {word.lower() for word in _WORD.findall(name)}
    return _is_secret_field(name) or (bool(words & _SECRET_WORDS) and not words & _HARMLESS_WORDS)


def _is_secret_field(name: str) -> bool:
    return _SECRET_FIELD.search(name.lower().replace("_", "").replace("-", "")) is not None


class Secrets:
    """The credentials that one request carries."""

    def __init__(self, chosen: Mapping[str, bool]) -> None:
        """`chosen` has the names, in lower case, that the user has said are secret or are not."""
        self._chosen = chosen
        self._known: dict[str, str] = {}  # longest first, each with the name that it came under

    def afresh(self) -> "Secrets":
        """With the same choices, and nothing learnt."""
        return Secrets(self._chosen)

    def covers(self, name: str, guess: Callable[[str], bool] = is_secret) -> bool:
        return self._chosen.get(name.lower(), guess(name))

    def learn(self, name: str, value: str) -> None:
        """Note a value, and its parts: `Bearer x` and `a=x; b=y` are echoed as `x`."""
        values = _COOKIE_NAME.sub(" ", value) if name == "cookie" else value
        parts = {value.strip(), *re.split(r"[\s;,=]+", values)}
        if value.startswith("Basic "):
            with suppress(ValueError):
                user, _, password = b64decode(value.removeprefix("Basic ")).decode().partition(":")
                parts |= {password} if len(password) >= _WORD_LENGTH else {user, password}
        parts |= {quote(part, safe="", errors="replace") for part in parts}
        known = dict.fromkeys(parts, name) | self._known
        self._known = {text: known[text] for text in sorted(known, key=len, reverse=True)}

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
        """Headers or a form, with the secret values noted and hidden."""
        shown = []
        for name, value in pairs:
            if hides := self.covers(name):
                self.learn(name, value)
            shown.append([name, HIDDEN if hides else value])
        return shown

    def form(self, text: str) -> list[list[str]]:
        """`pairs` of a form or a query. An error may quote a value as it was escaped."""
        self.pairs((unquote(n), v) for n, _, v in (pair.partition("=") for pair in text.split("&")))
        return self.pairs(parse_qsl(text, keep_blank_values=True))

    def url(self, url: str) -> str:
        """The URL without its user and password, and with secret parameters hidden."""
        try:
            parts = urlsplit(url)
        except ValueError:
            return url.partition("?")[0]
        for part in (parts.username, parts.password):
            self.learn("userinfo", part or "")
        query, shown = parts.query, self.form(parts.query)
        if any(self.covers(name) for name, _ in shown):
            query = urlencode([(name, value) for name, value in shown], safe="[]")
        return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query))

    def json(self, body: Any, prompt: Collection[str]) -> Any:
        """A request's JSON. A tool's settings may hold a key, but a `prompt` field is only data."""
        if not isinstance(body, dict):
            return self._settings(body, "")
        return {
            name: _each_text(item, self.hide) if name in prompt else self._settings(item, name)
            for name, item in body.items()
        }

    def _settings(self, value: Any, name: str) -> Any:
        if isinstance(value, list):
            return [self._settings(item, name) for item in value]
        if isinstance(
            value, dict
        ):  # Only a `value` is what its parent names. The rest describes it.
            return {
                key: self._settings(item, name if key in ("value", "values") else key)
                for key, item in value.items()
            }
        if isinstance(value, str) and self.covers(name, _is_secret_field):
            self.learn(name, value)
            return HIDDEN
        return _each_text(value, self.hide)

    def repeated_in(self, content: bytes) -> list[str]:
        """The names whose values `hide` would take out of a reply."""
        long = (text for text in self._known if len(text) >= _PLACEHOLDER_LENGTH)
        return sorted({self._known[t] for t in long if t.encode(errors="replace") in content})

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


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value

"""Where HTTP carries credentials: in headers, URLs, forms and JSON."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, AnyStr, Final
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit, urlunsplit

from eventpregel.core.values import secrets as core
from eventpregel.core.values.secrets import HIDDEN, SHORTEST_IN_DATA, is_credential, spellings

_WORD: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")
_SECRET_WORDS: Final = frozenset(
    {"apikey", "auth", "authentication", "authorization", "cookie", "credential", "credentials"}
    | {"jwt", "key", "passwd", "password", "secret", "sig", "signature", "token"}
)
_HARMLESS_WORDS: Final = frozenset({"continuation", "idempotency", "next", "page", "sort"})


def is_secret(name: str) -> bool:
    """Whether a header or a parameter holds a credential. There, even `key` or `token` does."""
    words = {word.lower() for word in _WORD.findall(name)}
    return is_credential(name) or (bool(words & _SECRET_WORDS) and not words & _HARMLESS_WORDS)


class RequestSecrets:
    """The credentials that one request carries."""

    def __init__(self, chosen: Mapping[str, bool]) -> None:
        """`chosen` has the names, in lower case, that the user has said are secret or are not."""
        self._chosen = chosen
        self._names: dict[str, str] = {}  # of each value, the name that it was sent under
        self._sent = core.Secrets()
        self._seen = core.Secrets()  # also those that the response brought

    def afresh(self) -> "RequestSecrets":
        """With the same choices, and nothing learnt."""
        return RequestSecrets(self._chosen)

    def covers(self, name: str, guess: Callable[[str], bool] = is_secret) -> bool:
        return self._chosen.get(name.lower(), guess(name))

    def learn(self, name: str, value: str) -> None:
        self._names.setdefault(value, name)
        self._sent.learn(value)
        self._seen.learn(value)

    def learn_from_response(self, headers: Iterable[tuple[str, str]]) -> None:
        """Keep a new cookie or token out of errors. A good reply may show it to the node."""
        for name, value in headers:
            if self.covers(name):
                # A cookie's path, domain and expiry follow it, and are no secret.
                self._seen.learn(value.partition(";")[0] if name == "set-cookie" else value)

    def known(self) -> list[str]:
        """The request's credentials, and those of the response once they have been learnt."""
        return self._seen.known()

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
        if isinstance(value, dict):
            # Only a `value` is what its parent names. The rest describes it.
            return {
                key: self._settings(item, name if key in ("value", "values") else key)
                for key, item in value.items()
            }
        if isinstance(value, str) and self.covers(name, is_credential):
            self.learn(name, value)
            return HIDDEN
        return _each_text(value, self.hide)

    def repeated_in(self, content: bytes) -> list[str]:
        """The names whose values `hide` would take out of a reply."""
        return sorted(
            {
                name
                for value, name in self._names.items()
                for text in spellings(value)
                if len(text) >= SHORTEST_IN_DATA and text.encode(errors="replace") in content
            }
        )

    def hide(self, text: AnyStr, *, is_error: bool = False) -> AnyStr:
        return self._seen.remove(text) if is_error else self._sent.remove(text, SHORTEST_IN_DATA)

    def clean(self, error: BaseException) -> None:
        """Rewrite an error and its causes in place, since the task's failure is logged too."""
        core.clean(error, self._seen)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value

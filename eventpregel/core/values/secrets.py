"""Keeping credentials out of the log: by the name that they go under, and then by their text.

`hide_credentials` takes them out of arguments, metadata and settings. An error may quote one
anywhere, so `Secrets` remembers those that were found and takes their text out of errors.

The list of names is narrow on purpose. What is hidden no longer tells two calls apart, and
`send(token="ETH")` is not `send(token="BTC")`.
"""

import copy
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import pbkdf2_hmac
from threading import Lock
from typing import Any, AnyStr, Final

from eventpregel.core.values.trees import TAG, Tree

HIDDEN: Final = "[hidden]"

SHORTEST_IN_ERRORS: Final = 7  # longer than "Bearer"
SHORTEST_IN_DATA: Final = 16
"""A shorter key, such as "lm-studio", may be an ordinary word in a prompt or a reply."""

_CREDENTIAL: Final = re.compile(
    r"((api|access|private|secret|subscription)key"
    r"|(access|api|auth|authorization|bearer|bot|refresh|secret|security|session)token"
    r"|authorization|cookies?|passphrase|passwd|password|secret)$"
)
_ADDRESS: Final = re.compile(r"[\w+.:-]{1,40}://|(\w{1,40}|Data Source|User I[dD])=")
"""How a URL begins, or a connection string such as `host=db user=me`."""
_URL_PASSWORD: Final = re.compile(r"^([\w+.:-]+://[^/\s:]*:)([^/?#\s]+)(?=@)")
_SETTING: Final = re.compile(r"(?<![\w-])([\w-]+)=('[^']*'|[^\s&;#?]+)")
_COOKIE_NAME: Final = re.compile(r"(^|;)\s*[\w.-]+=(?=[^=;])")
_LONGEST_LIST: Final = 32
"""A longer list, such as a conversation, is searched only if its first item has a credential."""
_DEEPEST: Final = 8
_PAIR: Final = object()
"""Stands for the name of an item in a list of headers, which brings its own."""
NO_TEXT: Final = frozenset({int, float, bool, type(None)})
_LOCK: Final = Lock()  # Shared, so that a `Secrets` can be pickled.


@lru_cache(maxsize=4096)
def is_credential(name: str) -> bool:
    """Whether an argument, an attribute or a field of this name holds a credential."""
    return _CREDENTIAL.search(name.lower().replace("_", "").replace("-", "")) is not None


def hide_credentials(named: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A copy with HIDDEN in place of each credential, and the credentials.

    The values may be live or trees: hiding and encoding give the same tree in either order.
    A value that holds no credential is returned as the same object.
    """
    found: list[str] = []
    return {name: _hide(value, name, found, 0) for name, value in named.items()}, found


def credentials_in(settings: Any) -> list[str]:
    """Those that a mapping or an instance holds directly. It looks no deeper, so it is quick."""
    found: list[str] = []
    for _, name, item in _items(settings, None):
        if type(item) is str:
            _hide(item, name, found, 0)
    return found


def _hide(value: Any, name: Any, found: list[str], depth: int) -> Any:
    if type(value) in NO_TEXT or depth > _DEEPEST:
        return value
    if (text := _as_text(value)) is not None:
        if not text or text == HIDDEN:
            return value
        if hasattr(value, "get_secret_value") or is_credential(_as_text(name) or ""):
            found.append(text)
            return HIDDEN
        shown = _hide_in_address(text, found) if _ADDRESS.match(text) else text
        return value if shown == text else shown
    if type(value) is dict and TAG in value and "v" in value:
        content = _hide_in_tagged(value[TAG], value["v"], name, found, depth)
        return value if content is value["v"] else value | {"v": content}
    changes = {
        place: shown
        for place, item_name, item in _items(value, name)
        if (shown := _hide(item, item_name, found, depth + 1)) is not item
    }
    return _with_changes(value, changes) if changes else value


def _hide_in_tagged(tag: Any, content: Any, name: Any, found: list[str], depth: int) -> Any:
    if tag in ("tuple", "object"):
        return _hide(content, name, found, depth)
    if tag in ("dict", "ordereddict", "defaultdict") and type(content) is list:
        count, shown = len(found), content.copy()
        for at in range(1, len(content), 2):  # key, value, key, value
            shown[at] = _hide(content[at], _name_within(name, content[at - 1]), found, depth + 1)
        return shown if len(found) > count else content
    return content


def _as_text(value: Any) -> str | None:
    """The text of a string, of bytes, or of a secret or a URL of pydantic's."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if type(value) is dict:
        tag, content = value.get(TAG), value.get("v")
        if type(tag) is not str or type(content) is not str:
            return None
        if tag == "bytes":
            with suppress(ValueError):
                return _as_text(b64decode(content))
        return content if str(value.get("type")).startswith("pydantic") else None
    if hasattr(type(value), "get_secret_value"):
        return _as_text(value.get_secret_value())
    return str(value) if hasattr(type(value), "unicode_string") else None


def _hide_in_address(text: str, found: list[str]) -> str:
    def password(match: re.Match[str]) -> str:
        if match[2] != HIDDEN:
            found.append(match[2])
        return match[1] + HIDDEN

    def setting(match: re.Match[str]) -> str:
        if match[2] == HIDDEN or not (is_credential(match[1]) or match[1].lower() == "pwd"):
            return match[0]
        found.append(match[2].strip("'"))
        return f"{match[1]}={HIDDEN}"

    return text if "\n" in text else _SETTING.sub(setting, _URL_PASSWORD.sub(password, text))


def _items(value: Any, name: Any) -> Iterable[tuple[Any, Any, Any]]:
    """The place, the name and the value of each item in a container that has this name."""
    if isinstance(value, Mapping):
        return [(key, _name_within(name, key), item) for key, item in value.items()]
    cls: type = type(value)
    if fields := _fields_of(cls):
        return [(key, _name_within(name, key), getattr(value, key, None)) for key in fields]
    if cls not in (list, tuple):
        return ()
    if len(value) > _LONGEST_LIST and _hide(value[0], name, [], _DEEPEST - 2) is value[0]:
        return ()
    if name is _PAIR:
        return [(0, None, value[0]), (1, value[0], value[1])]
    are_pairs = all(map(_is_pair, value)) and not is_credential(_as_text(name) or "")
    return [(at, _PAIR if are_pairs else name, item) for at, item in enumerate(value)]


def _is_pair(item: Any) -> bool:
    if type(item) is dict and item.get(TAG) == "tuple":
        item = item.get("v")
    return type(item) in (list, tuple) and len(item) == 2 and _as_text(item[0]) is not None


def _name_within(outer: Any, key: Any) -> Any:
    """A `value` is what its parent names, and so is each cookie. Other fields only describe it."""
    inherits = type(outer) is str and (outer == "cookies" or key in ("value", "values"))
    return outer if inherits else key


@lru_cache(maxsize=1024)
def _fields_of(cls: type) -> tuple[str, ...]:
    """Those that a dataclass, a pydantic model, a named tuple or an attrs class declares."""
    for declared in ("__dataclass_fields__", "__pydantic_fields__", "_fields"):
        if isinstance(names := getattr(cls, declared, None), dict | tuple):
            return tuple(names)
    return tuple(field.name for field in getattr(cls, "__attrs_attrs__", ()))


def _with_changes(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping):
        twin = copy.copy(value) if isinstance(value, dict) else dict(value)
        twin.update(changes)
        return twin
    if type(value) in (list, tuple):
        return type(value)(changes.get(at, item) for at, item in enumerate(value))
    if isinstance(value, tuple):
        return value._replace(**changes)  # type: ignore[attr-defined]
    twin = copy.copy(value)
    for name, item in changes.items():
        object.__setattr__(twin, name, item)  # It may be frozen.
    return twin


def spellings(value: str) -> set[str]:
    """How a credential may be quoted: `Bearer x` and `a=x; b=y` as `x`, and each one escaped."""
    from urllib.parse import quote, unquote

    parts = {value.strip(), *re.split(r"[\s;,=]+", _COOKIE_NAME.sub(" ", value))}
    if value.startswith("Basic "):
        with suppress(ValueError):
            user, _, password = b64decode(value.removeprefix("Basic ")).decode().partition(":")
            parts |= {password} if len(password) >= SHORTEST_IN_ERRORS else {user, password}
    return {
        spelling
        for part in parts
        for spelling in (part, quote(part, "", errors="replace"), unquote(part), repr(part)[1:-1])
        if len(spelling) >= SHORTEST_IN_ERRORS
    }


class Secrets:
    """The credentials that have been seen, to be taken out of texts. Threads may share it."""

    def __init__(self) -> None:
        self._values: dict[str, None] = {}
        self._texts: tuple[str, ...] = ()  # longest first, as one may hold another

    def learn(self, value: str) -> None:
        if value and value != HIDDEN and value not in self._values:
            with _LOCK:
                self._texts = tuple(sorted({*self._texts, *spellings(value)}, key=len)[::-1])
                self._values[value] = None

    def known(self) -> list[str]:
        """The values that were learnt, however short."""
        with _LOCK:
            return list(self._values)

    def remove(self, text: AnyStr, shortest: int = SHORTEST_IN_ERRORS) -> AnyStr:
        """The text with HIDDEN for each credential that is too long to be an ordinary word."""
        for secret in self._texts:
            if len(secret) < shortest:
                break
            if isinstance(text, str):
                text = text.replace(secret, HIDDEN)
            else:
                text = text.replace(_as_bytes(secret), HIDDEN.encode())
        return text

    def scrub(self, tree: Tree) -> Tree:
        """An encoded error without the credentials, even those that only its attributes name."""
        errors = [tree]
        for error in errors:
            if type(error) is dict and error.get(TAG) == "error":
                errors += [error.get("cause"), *error.get("errors", ())]
                for value in hide_credentials(error.get("attributes", {}))[1]:
                    self.learn(value)
        return self._scrub(tree) if self._texts else tree

    def _scrub(self, tree: Tree) -> Tree:
        if type(tree) is str:
            return self.remove(tree)
        if type(tree) is list:
            return [self._scrub(item) for item in tree]
        if type(tree) is not dict or tree.get(TAG) == "enum":
            return tree
        if TAG not in tree:
            return {self.remove(k, SHORTEST_IN_DATA): self._scrub(v) for k, v in tree.items()}
        if tree[TAG] in ("bytes", "bytearray"):
            return tree | {"v": b64encode(self.remove(b64decode(tree["v"]))).decode()}
        if type(content := tree.get("v")) is str:
            # What is left of a UUID or a URL would not parse, so it becomes plain text.
            return tree if (shown := self.remove(content)) == content else shown
        return {k: v if k in (TAG, "type", "bases") else self._scrub(v) for k, v in tree.items()}


def clean(error: BaseException, secrets: Secrets) -> None:
    """Take the credentials out of the texts of an error and its causes, in place."""
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            args: list[Any] = list(error.args)
            args = [secrets.remove(arg) if type(arg) in (str, bytes) else arg for arg in args]
            if any(new is not old for new, old in zip(args, error.args, strict=True)):
                object.__setattr__(error, "args", tuple(args))  # It may be frozen.
            linked = (*args, error.__cause__, *getattr(error, "exceptions", ()))
            pending += [other for other in linked if isinstance(other, BaseException)]


def _as_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def fingerprint(values: Sequence[str]) -> str:
    """8 hex digits that tell sets of credentials apart. Logs hold them, so this cannot change."""
    return _derive(tuple(sorted(set(values))))


@lru_cache(maxsize=1024)
def _derive(values: tuple[str, ...]) -> str:
    # Slow and short: each guess costs milliseconds, and one in four billion fits by chance.
    text = b"".join(b"%d:%b" % (len(data), data) for data in map(_as_bytes, values))
    return pbkdf2_hmac("sha256", text, b"eventpregel credentials", 10_000, 4).hex()

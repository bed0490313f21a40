"""The user's keys: their text, the environment variable, and key services. No error quotes one."""

import os
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from typing import Final, Literal, Protocol, TypeAlias

from eventpregel.core.errors import EncryptionKeyError

VARIABLE: Final = "EVENTPREGEL_KEY"
KEY_BYTES: Final = 32

_PREFIX: Final = "epk1_"


class KeyService(Protocol):
    """Keeps a key that never leaves it, such as a KMS's, and wraps a log's data keys with it.

    `context` names what the data key is for. Bind it, as associated data or an encryption context.
    """

    def wrap(self, data_key: bytes, context: str) -> bytes:
        """Encrypt a data key."""

    def unwrap(self, wrapped: bytes, context: str) -> bytes:
        """Decrypt what `wrap` returned for this context, or raise."""


Key: TypeAlias = str | KeyService
Keys: TypeAlias = Key | Sequence[Key] | Literal[False] | None


def generate_key() -> str:
    """A new random key for `EventLog(path, key=...)`. Whoever loses it loses the log."""
    return _PREFIX + os.urandom(KEY_BYTES).hex()


class LocalKey:
    """The key service for a key that was given as text."""

    def __init__(self, secret: bytes) -> None:
        from eventpregel.log.encryption.cipher import Cipher

        self._cipher = Cipher(secret)

    def wrap(self, data_key: bytes, context: str) -> bytes:
        return a2b_base64(self._cipher.encrypt(data_key, context.encode()))

    def unwrap(self, wrapped: bytes, context: str) -> bytes:
        data_key = self._cipher.decrypt(b2a_base64(wrapped, newline=False), context.encode())
        if data_key is None:
            raise EncryptionKeyError("It was wrapped with another key.")
        return data_key


def services(given: Keys, origin: str = "`key`") -> list[KeyService]:
    """A service for each key that was given; for None, for each in the environment."""
    if given is None:
        text = os.environ.get(VARIABLE)
        return [] if text is None else services(text, VARIABLE)
    if given is False:
        return []
    if isinstance(given, str):
        return [_from_text(text.strip(), origin) for text in given.split(",")]
    if isinstance(given, list | tuple) and given and all(given):
        return [service for each in given for service in services(each, origin)]
    if hasattr(given, "wrap") and hasattr(given, "unwrap"):
        return [given]
    raise EncryptionKeyError(
        f"{origin} takes the text that `eventpregel keygen` prints, an object with `wrap` and"
        f" `unwrap`, or a list of one or more of these. This {type(given).__name__} is none."
    )


def one_service(given: Key) -> KeyService:
    found = services(given) if given is not None else []
    if len(found) != 1:
        raise EncryptionKeyError("Give one new key. `eventpregel keygen` prints one.")
    return found[0]


def _from_text(text: str, origin: str) -> KeyService:
    if re.fullmatch(f"{_PREFIX}[0-9a-f]{{{2 * KEY_BYTES}}}", text):
        return LocalKey(bytes.fromhex(text.removeprefix(_PREFIX)))
    if origin == VARIABLE and re.fullmatch(r"[\w.]+:[\w.]+", text) and _PREFIX not in text:
        return _imported(text)
    # An empty one is most often a secret that failed to load, so it never means "no key".
    fault = f"is not {_PREFIX} and {2 * KEY_BYTES} hex digits" if text else "is empty"
    raise EncryptionKeyError(
        f"A key in {origin} {fault}. Give what `eventpregel keygen` printed, or for a plain log"
        f" {'unset the variable' if origin == VARIABLE else 'pass key=False'}."
    )


def _imported(name: str) -> KeyService:
    from pkgutil import resolve_name

    try:
        [service] = services([resolve_name(name)], f"The object that {VARIABLE} names")
    except (ImportError, AttributeError, ValueError) as error:
        raise EncryptionKeyError(
            f"The key service that {VARIABLE} names cannot be imported ({type(error).__name__})."
            " Write it as MODULE:OBJECT, with the module on Python's path."
        ) from None
    return service

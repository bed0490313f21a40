"""The ciphers, which are those of the `cryptography` package as they come.

A nonce is random, or within one run counted up from a random one (NIST SP 800-38D, 8.2.2). One that
outlived the run, or was made from the offset, would come again after a commit that rolled back, a
restored backup or an `os.fork`.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256
from itertools import count, repeat
from os import urandom
from typing import Any, Final, NoReturn

from eventpregel.core.errors import LogError

try:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF
except ImportError as error:
    raise LogError(
        'An encrypted log needs cryptography. Run: pip install "eventpregel[crypto]"'
    ) from error

_NONCE_BYTES: Final = 12


class Cipher:
    """AES-256-GCM under one key. What it encrypts decrypts only with the same `context`."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._gcm = AESGCM(secret)
        self._nonces: Iterator[bytes] = map(urandom, repeat(_NONCE_BYTES))

    def for_one_writer(self) -> "Cipher":
        """A copy that counts its nonces, and so makes no system call for each event.

        A forked process would inherit the count, but a writer never commits in such a process.
        """
        copy, first = object.__new__(Cipher), int.from_bytes(urandom(_NONCE_BYTES))
        copy.secret, copy._gcm = self.secret, self._gcm
        copy._nonces = map(int.to_bytes, count(first), repeat(_NONCE_BYTES))
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A key cannot be pickled. Open the log in the process that needs it.")

    def key_hash(self) -> bytes:
        """What commits to this key, in hex."""
        return sha256(b"eventpregel data key\n" + self.secret).hexdigest().encode()

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        """The nonce, the ciphertext and the tag, in base64."""
        nonce = next(self._nonces)
        return b2a_base64(nonce + self._gcm.encrypt(nonce, data, context), newline=False)

    def decrypt(self, text: bytes | str, context: bytes) -> bytes | None:
        """None if the text was changed, or made with another key or context."""
        try:
            data = a2b_base64(text)
            if b2a_base64(data, newline=False) != (text.encode() if type(text) is str else text):
                return None  # Base64 has spare bits, which the tag does not cover.
            return self._gcm.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], context)
        except (InvalidTag, ValueError):
            return None

    @cached_property
    def _siv(self) -> Any:
        return AESSIV(HKDF(SHA256(), 64, None, b"eventpregel names").derive(self.secret))

    def encrypt_name(self, name: str, context: str) -> str:
        """With AES-SIV, which gives equal names equal text, so that an index can find them."""
        data = self._siv.encrypt(f"={name}".encode(), [f"={context}".encode()])  # never empty
        return b2a_base64(data, newline=False).decode()

    def decrypt_name(self, text: str, context: str) -> str | None:
        try:
            data = self._siv.decrypt(a2b_base64(text), [f"={context}".encode()])
        except (InvalidTag, ValueError):
            return None
        return str(data[1:].decode())

"""Ed25519 keys and signed notes, as https://c2sp.org/signed-note defines them.

The key files have the one-line forms of Go's `sumdb/note`, so that the tools of transparency logs
read them. No error quotes one.
"""

import json
import os
import re
from base64 import b64decode, b64encode
from contextlib import ExitStack, suppress
from hashlib import sha256
from typing import Final, NamedTuple

from eventpregel.core.errors import LogError
from eventpregel.log import files

try:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import (
        Ed25519PrivateKey,
        Ed25519PublicKey,
    )
except ImportError as error:
    raise LogError(
        'A signature needs cryptography. Run: pip install "eventpregel[crypto]"'
    ) from error

_ED25519: Final = b"\1"
_PRIVATE: Final = "PRIVATE+KEY+"
_NAME: Final = r"[^\s+\x00-\x1f\ud800-\udfff]+"
_KEY: Final = re.compile(
    rf"({re.escape(_PRIVATE)})?({_NAME})\+([0-9a-f]{{8}})\+([A-Za-z0-9+/]{{44}})"
)


class Verifier(NamedTuple):
    """A public key."""

    name: str
    key: bytes

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + _ED25519 + self.key).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}"

    def has_signed(self, note: str) -> bool:
        """Whether the note bears this key's signature. Those of other keys are ignored."""
        text, _, signatures = note.rpartition("\n\n")
        for line in signatures.split("\n")[:-1]:
            name, _, encoded = line.rpartition(" ")
            with suppress(ValueError, InvalidSignature):
                signature = b64decode(encoded, validate=True)
                if name == f"— {self.name}" and signature[:4] == self.id:
                    key = Ed25519PublicKey.from_public_bytes(self.key)
                    key.verify(signature[4:], f"{text}\n".encode())
                    return True
        return False


class Signer:
    """A private key."""

    def __init__(self, name: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = Verifier(name, self._key.public_key().public_bytes_raw())

    def sign(self, text: str) -> str:
        """The note of a text that ends in a line feed."""
        signature = self.verifier.id + self._key.sign(text.encode())
        return f"{text}\n— {self.verifier.name} {b64encode(signature).decode()}\n"


def generate_signing_key(path: files.Path) -> str:
    """Write a new private key to `path`, and its public key to `path` + ".pub".

    The file's name becomes the signer's, which every seal and proof shows. No file is replaced.
    Returns the public key.
    """
    path = os.fspath(path)
    if not re.fullmatch(_NAME, name := os.path.basename(path)):
        raise LogError(f"{name!r} cannot name a signer. Choose a name with no space and no +.")
    seed = os.urandom(32)
    verifier = Signer(name, seed).verifier
    public, private = (
        f"{verifier}+{b64encode(_ED25519 + k).decode()}" for k in (verifier.key, seed)
    )
    try:
        with ExitStack() as undo:
            for target, text, opener in (
                (path, _PRIVATE + private, files.private),
                (f"{path}.pub", public, None),
            ):
                with open(target, "x", encoding="utf-8", opener=opener) as file:
                    undo.callback(os.unlink, target)
                    print(text, file=file, flush=True)
                    files.sync(file.fileno())
            undo.pop_all()
    except OSError as error:
        raise LogError(f"Cannot write {target}: {error.strerror}. Choose another name.") from error
    return public


def read_signer(path: files.Path) -> Signer:
    name, key_id, seed = _read(path, private=True)
    signer = Signer(name, seed)
    _require_id(path, signer.verifier, key_id)
    return signer


def read_verifier(path: files.Path) -> Verifier:
    name, key_id, key = _read(path, private=False)
    _require_id(path, verifier := Verifier(name, key), key_id)
    return verifier


def _read(path: files.Path, *, private: bool) -> tuple[str, str, bytes]:
    if _PRIVATE in os.fspath(path):
        raise LogError("Give the path of the key's file, not the key itself.")
    try:
        with open(path, "rb") as file:
            data = file.read(4096)
    except OSError as error:
        raise LogError(f"Cannot read the key {path}: {error.strerror}. Check the path.") from error
    found = _KEY.fullmatch(data.decode(json.detect_encoding(data), "replace").strip())
    if not found or (key := b64decode(found[4]))[:1] != _ED25519:
        raise LogError(
            f"{path} is not a signing key. Make one with `eventpregel keygen --signing`."
        )
    if private and not found[1]:
        raise LogError(f"{path} is a public key. Sign with the private one, which has no .pub.")
    if found[1] and not private:
        raise LogError(f"{path} is a private key. Keep it secret, and check with its .pub file.")
    return found[2], found[3], key[1:]


def _require_id(path: files.Path, verifier: Verifier, key_id: str) -> None:
    if verifier.id.hex() != key_id:
        raise LogError(f"The key in {path} does not match its id. It was edited: restore it.")

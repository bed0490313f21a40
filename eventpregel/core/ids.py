"""Ids. Each is a hash of logged facts, so recovery and replay arrive at the same one."""

import os
from collections.abc import Callable
from hashlib import blake2b
from itertools import count

_SHORT = blake2b(digest_size=8)


def new_seed() -> str:
    """The one random input to a branch's ids."""
    return os.urandom(16).hex()


def short_id(text: str) -> str:
    """An id that need only be unique within its thread."""
    digest = _SHORT.copy()  # twice as fast as a new one
    digest.update(text.encode() if text.isascii() else text.encode("utf-8", "surrogatepass"))
    return digest.hexdigest()


def mark(value: object) -> str:
    """The digest under which a trait or a hint of a call is logged."""
    return short_id(repr(value))[:12]


def long_id(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def uuid_text(text: str) -> str:
    """A long id in the shape of a version 4 UUID, which outside services tend to expect."""
    h = long_id(text)
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"


def minter(prefix: str) -> Callable[[], str]:
    """A source of message ids: the same sequence for the same prefix."""
    numbers = count()
    return lambda: uuid_text(f"{prefix}/{next(numbers)}")

"""The hash chain: each event's hash covers its envelope, its payload's text and the hash before."""

import time
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from eventpregel.core.errors import CorruptLogError
from eventpregel.log.database import Row

GENESIS = ""
"""What stands for the previous hash at offset 0."""

_SHA256 = sha256()


def link(previous: str, thread: str, offset: int, kind: str, at: str, payload: bytes) -> str:
    """The hash of an event whose stored payload is these UTF-8 bytes."""
    inner, outer = _SHA256.copy(), _SHA256.copy()  # quicker than new ones
    inner.update(payload)
    outer.update(f"{previous}\n{thread}\n{offset}\n{kind}\n{at}\n{inner.hexdigest()}".encode())
    return outer.hexdigest()


def new_row(previous: str, thread: str, offset: int, kind: str, at: str, payload: bytes) -> Row:
    """The row of a new event, chained to the event whose hash is `previous`."""
    hashed = link(previous, thread, offset, kind, at, payload)
    return tuple.__new__(Row, (thread, offset, kind, at, payload.decode(), hashed))  # quicker


@lru_cache(maxsize=1)
def _second(seconds: str) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(int(seconds)))


def now() -> str:
    micros = str(int(time.time() * 1e6)).zfill(7)
    return f"{_second(micros[:-6])}.{micros[-6:]}+00:00"


def check(row: Row, previous: str, expected_offset: int) -> bytes:
    """The row's payload, if the row is the one that follows the event hashed `previous`."""
    thread, offset, kind, at, text, stored = row
    if offset != expected_offset:
        raise damaged(thread, expected_offset, "is missing")
    payload = text.encode() if type(text) is str else b""
    if link(previous, thread, offset, kind, at, payload) != stored:
        raise damaged(thread, offset, "does not match its hash")
    return payload


class EventRef(NamedTuple):
    """Names one event for good, such as a sealed head or the source of a branch."""

    thread: str
    offset: int
    hash: str

    @classmethod
    def of(cls, row: Row) -> "EventRef":
        return cls(row.thread, row.offset, row.hash)


def damaged(thread: str, offset: int, fault: str) -> CorruptLogError:
    return CorruptLogError(
        f"The event at offset {offset} of thread {thread!r} {fault}. Run `eventpregel verify`,"
        " then restore a backup or fork the thread at an earlier offset."
    )

"""The hash chain: each event's hash covers its envelope, its payload's text and the hash before."""

import time
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

import orjson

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


class Source(NamedTuple):
    """The event that a `branched` event goes on from."""

    thread: str
    offset: int
    hash: str


def source_of(row: Row) -> Source:
    """Where a `branched` event points."""
    try:
        payload = orjson.loads(row[4])
        source = Source(payload["source"], payload["source_offset"], payload["source_hash"])
        if tuple(map(type, source)) == (str, int, str) and 0 <= source.offset < 2**63:
            return source
    except (ValueError, KeyError, TypeError):
        pass
    raise damaged(row[0], row[1], "does not say where it branches from")


def damaged(thread: str, offset: int, fault: str) -> CorruptLogError:
    return CorruptLogError(
        f"The event at offset {offset} of thread {thread!r} {fault}. Run `eventpregel verify`,"
        " then restore a backup or fork the thread at an earlier offset."
    )

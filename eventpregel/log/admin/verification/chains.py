"""Following one thread's hash chain, and naming the first thing that is wrong with it."""

from eventpregel.core.errors import CorruptLogError
from eventpregel.log import sql
from eventpregel.log.admin.verification.report import Problem
from eventpregel.log.chain import GENESIS, link
from eventpregel.log.database import Database, Progress, Row
from eventpregel.log.encryption.keyring import Keyring
from eventpregel.log.records import NOT_AUTHENTIC, is_encrypted, plain_payload, source_of

_NEARBY = 1000
"""How far ahead to look for an event that is not in its place."""

LOST_SOURCE = "branches from an event that is missing or has changed"


def walk(
    database: Database,
    thread: str,
    stop: int | None,
    rests_on: dict[str, int] | None,
    progress: Progress | None,
) -> tuple[int, Problem | None]:
    """How many of the thread's events are sound, and what is wrong with the next.

    `rests_on` collects the last offset that a branch needs of each thread.
    """
    previous, offset, problem = GENESIS, 0, None
    try:
        for row in database.read(thread, 0, stop):
            if row.offset != offset or not _fits(row, previous, offset):
                problem = _diagnose(database, row, previous, offset)
                break
            if database.keys and (fault := _key_fault(database.keys, row, previous)):
                problem = Problem(thread, offset, fault)
                break
            if row.kind == "branched" and not _is_linked(database, row, rests_on):
                problem = Problem(thread, offset, LOST_SOURCE)
                break
            previous, offset = row.hash, offset + 1
            if progress:
                progress(1)
        else:
            problem = _stray(database, thread, offset) if stop is None else None
    except CorruptLogError:
        problem = Problem(thread, offset, "or one soon after it is in a damaged part of the file")
    return offset, problem


def _fits(row: Row, previous: str, offset: int) -> bool:
    """Whether the row was written at this offset, after the event hashed `previous`."""
    payload = row.payload.encode() if type(row.payload) is str else b""
    return link(previous, row.thread, offset, row.kind, row.at, payload) == row.hash


def _key_fault(keys: Keyring, row: Row, previous: str) -> str | None:
    """Its thread's data key must be whole and, if it can be unwrapped, have encrypted the row."""
    if row.offset == 0 and not keys.is_whole(row.thread):
        return "starts a thread whose data key is missing or damaged"
    try:
        if keys.services:
            plain_payload(row, previous, row.offset, keys)
    except CorruptLogError:
        return NOT_AUTHENTIC
    return None if is_encrypted(row) else "is not encrypted"


def _is_linked(database: Database, row: Row, rests_on: dict[str, int] | None) -> bool:
    try:
        source = source_of(row)
    except CorruptLogError:
        return False
    if rests_on is not None:
        rests_on[source.thread] = max(source.offset, rests_on.get(source.thread, 0))
    return sql.has_event(database.query, source)


def _diagnose(database: Database, row: Row, previous: str, offset: int) -> Problem:
    """Name the fault, given the first row that is not the one expected at `offset`."""
    thread = row.thread
    if row.offset < offset:
        return Problem(thread, offset, "has an inserted event before it")
    here = database.read(thread, offset, offset + _NEARBY)
    moved = next((found.offset for found in here if _fits(found, previous, offset)), None)
    if moved is not None:
        if row.offset == offset and not _belongs_later(database, row, moved):
            return Problem(thread, offset, "was inserted")
        return Problem(thread, offset, f"is out of order: it is stored at offset {moved}")
    if row.offset > offset:
        return Problem(thread, offset, "is missing")
    if offset and _fits(
        row, sql.hash_at(database.query, thread, offset - 2) or GENESIS, offset - 1
    ):
        return Problem(thread, offset - 1, "was inserted")
    return Problem(thread, offset, "was changed: it does not match its hash")


def _belongs_later(database: Database, row: Row, moved: int) -> bool:
    """Whether the row is a real event, that was swapped with `moved`, pushed up or pulled down."""
    return any(
        _fits(row, before.hash, offset)
        for before in database.read(row.thread, row.offset, row.offset + _NEARBY)
        for offset in (before.offset, before.offset + 1, row.offset + 1, moved)
    )


def _stray(database: Database, thread: str, length: int) -> Problem | None:
    """A row that no read would reach: its offset is negative or, in SQLite, not a number."""
    outside = 'SELECT "offset" FROM events WHERE thread = ? AND "offset" {} ?'
    found = database.query(
        f"{outside.format('<')} UNION ALL {outside.format('>')} LIMIT 1",
        (thread, 0, thread, sql.LAST_OFFSET),
    )
    if not found:
        return None
    [(offset,)] = found
    return Problem(thread, offset if type(offset) is int else length, "was inserted or renumbered")

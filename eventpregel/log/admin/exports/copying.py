"""Copying threads across encryption: into an encrypted log, or out of one as plain events.

A hash covers the stored text, so a copy has a chain of its own. All else stays byte for byte, and
so the plain copy of an encrypted copy has the original's hashes again.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from eventpregel.core.errors import LogError
from eventpregel.core.events import Branched, ThreadDeleted
from eventpregel.log import sql
from eventpregel.log.chain import GENESIS, EventRef, damaged, new_row
from eventpregel.log.database import DELETIONS, Database, ExecuteSql, Progress, Row
from eventpregel.log.records import encrypted_row, peek, plain_payload

if TYPE_CHECKING:
    from eventpregel.log.encryption.cipher import Cipher

_CHUNK = 128
_POINTING = Branched.kind, ThreadDeleted.kind
"""The kinds of event that name another by its `source_hash`."""


class Copier:
    """Chains anew the threads that end at `ends`. Each must be copied after its ancestors."""

    def __init__(self, source: Database, ends: Iterable[EventRef]) -> None:
        self._source = source
        self._renamed: dict[str, str] = {}  # The hash in the copy of each event that is pointed to.
        for thread, stop, _ in ends:
            kind = None if thread == DELETIONS else Branched.kind
            for row in source.read(thread, 0, stop, kind=kind):
                if old := peek(row).get("source_hash"):
                    self._renamed[old] = old

    def rows(
        self, end: EventRef, cipher: "Cipher | None" = None, target: Database | None = None
    ) -> Iterator[Row]:
        """The thread's copy, less the events that `target` has already. Plain, with no cipher."""
        held = _read(target, end.thread, end.offset) if target else iter(())
        previous, last = GENESIS, None
        for last, data in _read(self._source, end.thread, end.offset):
            if last.kind in _POINTING and (old := peek(last).get("source_hash")):
                pointers = (
                    f'"source_hash":"{each}"'.encode() for each in (old, self._renamed[old])
                )
                data = data.replace(next(pointers), next(pointers), 1)
            if found := next(held, None):
                if (found[0][:4], found[1]) != (last[:4], data):
                    raise LogError(
                        f"The log already has a thread {end.thread!r}, which differs from offset"
                        f" {last.offset} on. Load the file into another log."
                    )
                row = found[0]
            elif cipher is None:
                yield (row := new_row(previous, *last[:4], data))
            else:
                origin = last.hash if last.offset == end.offset else None
                yield (row := encrypted_row(previous, *last[:4], data, cipher, origin))
            previous = row.hash
            if last.hash in self._renamed:
                self._renamed[last.hash] = previous
        if last is None or last.hash != end.hash:
            raise damaged(end.thread, last.offset + 1 if last else 0, "is missing")


def copy_threads(
    source: Database,
    ends: list[EventRef],
    target: Database,
    execute: ExecuteSql,
    *,
    claim: Callable[[str], object] | None = None,
    progress: Progress | None = None,
) -> None:
    """Within a transaction, add threads to an encrypted log. `claim` hears of each that grows."""
    keys, copier = target.keys, Copier(source, ends)
    assert keys is not None
    for end in ends:
        is_new = end.thread != DELETIONS and sql.head(execute, end.thread) is None
        key = keys.new(end.thread) if is_new else keys.stored(end.thread)
        if is_new:
            keys.save(execute, key)
        for number, chunk in enumerate(chunks(copier.rows(end, key.cipher, target))):
            if claim and not number:
                claim(end.thread)
            target.append(execute, chunk)
            if progress:
                progress(len(chunk))


def _read(database: Database, thread: str, stop: int) -> Iterator[tuple[Row, bytes]]:
    previous = GENESIS
    for offset, row in enumerate(database.read(thread, 0, stop)):
        yield row, plain_payload(row, previous, offset, database.keys)
        previous = row.hash


def chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Runs of one thread's rows, of bounded size."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        if chunk and (
            len(chunk) == _CHUNK or size > sql.PAGE_BYTES or row.thread != chunk[0].thread
        ):
            yield chunk
            chunk, size = [], 0
        chunk.append(row)
        size += len(row.payload)
    if chunk:
        yield chunk

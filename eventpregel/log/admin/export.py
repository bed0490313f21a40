"""A thread as a JSON Lines file that stands alone, and the way back into a log."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import orjson

from eventpregel.core.errors import LogError
from eventpregel.log import files, sql
from eventpregel.log.admin import jsonlines
from eventpregel.log.admin.deletions import Deletion, Deletions
from eventpregel.log.admin.jsonlines import File, JsonLinesReader
from eventpregel.log.chain import GENESIS, EventRef, check, damaged, new_row
from eventpregel.log.database import Database, ExecuteSql, Progress, Row
from eventpregel.log.records import source_of

_FIELDS = {"thread": str, "offset": int, "kind": str, "at": str, "payload": dict, "hash": str}
_AFTER_PAYLOAD = len(',"hash":""}') + 64
_CHUNK = 128


def export(
    database: Database, thread: str, target: File, *, progress: Progress | None = None
) -> int:
    """Write a thread, after as much of its ancestors as it rests on. Returns the event count."""
    files.require(target, "write")
    head = database.head(thread)
    if head is None:
        raise sql.unknown_thread(database, thread)
    count = 0
    with jsonlines.writing(database, target) as write:
        write(jsonlines.header("export", thread=thread))
        for end in ancestry(database, head):
            for chunk in _chunks(_checked(database, end)):
                write("".join(map(_render, chunk)))
                count += len(chunk)
                if progress:
                    progress(len(chunk))
        write(jsonlines.footer("export", events=count, hash=head.hash))
    return count


def ancestry(database: Database, head: Row) -> list[EventRef]:
    """The last event needed of each thread that `head` rests on, oldest ancestor first."""
    ends = {head.thread: EventRef(head.thread, head.offset, head.hash)}
    threads = [head.thread]
    for thread in threads:
        # A branch points only to its own thread or up the line, so this thread's end is final.
        for row in database.read(thread, 0, ends[thread].offset, kind="branched"):
            source = source_of(row)
            if not sql.has_event(database.query, source):
                raise damaged(
                    thread, row.offset, "branches from an event that is missing or changed"
                )
            ends[source.thread] = max(source, ends.get(source.thread, source))
            if row.offset == 0 and source.thread not in threads:
                threads.append(source.thread)
    if strangers := ends.keys() - threads:
        raise damaged(
            head.thread, head.offset, f"rests on {min(strangers)!r}, which is not an ancestor"
        )
    return [ends[thread] for thread in reversed(threads)]


def _checked(database: Database, end: EventRef) -> Iterator[Row]:
    previous, offset = GENESIS, 0
    for row in database.read(end.thread, 0, end.offset):
        check(row, previous, offset)
        previous, offset = row.hash, offset + 1
        yield row
    if previous != end.hash:
        raise damaged(end.thread, offset, "is missing")


def _render(row: Row) -> str:
    return jsonlines.line(**row._asdict() | {"payload": orjson.Fragment(row.payload)})


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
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


def load(
    database: Database, source: File, *, force: bool = False, progress: Progress | None = None
) -> list[str]:
    """Verify an export and take all of it or nothing. Returns its threads, ancestors first."""
    files.require(source, "read")
    with closing(JsonLinesReader(database, source, "export")) as reader, ExitStack() as leases:
        parser, deletions = _Parser(reader), Deletions(database)
        held: set[str] = set()
        with database.transaction() as execute:
            for chunk in _chunks(parser.rows()):
                if new := _not_yet_stored(execute, chunk, reader.name):
                    if (thread := new[0].thread) not in held:
                        if not force and (erased := deletions.of(thread)):
                            raise _was_erased(erased[-1], reader.name)
                        leases.callback(database.lock(thread).release)
                        held.add(thread)
                    database.append(execute, new)
                if progress:
                    progress(len(chunk))
            parser.check_branches(execute)
    return list(parser.lengths)


def _was_erased(deletion: Deletion, file: str) -> LogError:
    return LogError(
        f"Cannot load {file}: thread {deletion.name!r} was deleted from this log {deletion}. Load"
        " the file into another log, or bring the thread back with force=True."
    )


def _not_yet_stored(execute: ExecuteSql, chunk: list[Row], file: str) -> list[Row]:
    thread = chunk[0].thread
    stored = execute(
        'SELECT hash FROM events WHERE thread = ? AND "offset" BETWEEN ? AND ? ORDER BY "offset"',
        (thread, chunk[0].offset, chunk[-1].offset),
    )
    for row, (found,) in zip(chunk, stored, strict=False):
        if row.hash != found:
            raise LogError(
                f"Cannot load {file}: the log already has a thread {thread!r}, which differs from"
                f" offset {row.offset} on. Load the file into another log."
            )
    return chunk[len(stored) :]


class _Parser:
    """The events of an export, each checked against the chain before it is given out."""

    def __init__(self, reader: JsonLinesReader) -> None:
        self._reader = reader
        self._header = reader.header()
        self._branches: list[tuple[int, EventRef]] = []
        self.lengths: dict[str, int] = {}

    def rows(self) -> Iterator[Row]:
        reader, lengths = self._reader, self.lengths
        thread: Any = None
        previous = GENESIS
        for text, fields in reader.records():
            reader.require(fields, **_FIELDS)
            if fields["thread"] != thread:
                thread, previous = fields["thread"], GENESIS
            expected = lengths.get(thread, 0)
            if fields["offset"] != expected:
                raise reader.fault(f"offset {expected} of thread {thread!r} should come here")
            row = _as_written(text, fields, previous) or self._respelled(text, fields, previous)
            if row.kind == "branched":
                self._note_branch(row)
            previous, lengths[thread] = row.hash, expected + 1
            yield row
        reader.require(reader.footer, events=int, hash=str)
        if (reader.footer["events"], reader.footer["hash"]) != (sum(lengths.values()), previous):
            raise reader.fault("the footer does not match the events before it")
        if thread is None or self._header.get("thread") != thread:
            reader.number = 1
            raise reader.fault("the header does not name the thread that the file ends with")

    def check_branches(self, execute: ExecuteSql) -> None:
        for number, source in self._branches:
            if not sql.has_event(execute, source):
                self._reader.number = number
                raise self._reader.fault("the event that this one branches from has changed")

    def _note_branch(self, row: Row) -> None:
        try:
            source = source_of(row)
        except LogError:
            raise self._reader.fault("the event does not say where it branches from") from None
        if source.offset >= self.lengths.get(source.thread, 0):
            raise self._reader.fault("the event that this one branches from is missing")
        self._branches.append((self._reader.number, source))

    def _respelled(self, text: str, fields: dict[str, Any], previous: str) -> Row:
        """Undo changes of spacing and escapes. Numbers keep their spelling, which was hashed."""
        try:
            payload = orjson.dumps(_TOKENS.decode(text)["payload"])
        except (ValueError, TypeError, RecursionError):
            raise self._reader.fault("the event repeats a key, or nests too deep") from None
        row = _row(fields, payload.decode(), previous)
        if row is None or fields.keys() != _FIELDS.keys():
            raise self._reader.fault(
                "the event does not match its hash, which covers its keys' order and its numbers'"
                " spelling too"
            )
        return row


def _as_written(text: str, fields: dict[str, Any], previous: str) -> Row | None:
    """The row, if its line is exactly what `export` writes."""
    row = _row(fields, text.partition(',"payload":')[2][:-_AFTER_PAYLOAD], previous)
    return row if row and _render(row) == text + "\n" else None


def _row(fields: dict[str, Any], payload: str, previous: str) -> Row | None:
    envelope = fields["thread"], fields["offset"], fields["kind"], fields["at"]
    row = new_row(previous, *envelope, payload.encode())
    return row if row.hash == fields["hash"] else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("a repeated key")
    return fields


_TOKENS = json.JSONDecoder(
    parse_int=orjson.Fragment, parse_float=orjson.Fragment, object_pairs_hook=_unique
)

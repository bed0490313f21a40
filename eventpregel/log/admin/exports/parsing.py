"""Reading an export, and checking each line against its hash, however the file was saved again."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import orjson

from eventpregel.core.errors import LogError
from eventpregel.log import files
from eventpregel.log.admin.exports.jsonlines import File, JsonLinesReader
from eventpregel.log.admin.exports.writing import render
from eventpregel.log.chain import GENESIS, EventRef, new_row
from eventpregel.log.database import Database, Row
from eventpregel.log.encryption.keys import KEY_BYTES
from eventpregel.log.records import is_encrypted, source_of

_FIELDS = {"thread": str, "offset": int, "kind": str, "at": str, "payload": dict, "hash": str}
_AFTER_PAYLOAD = len(',"hash":""}') + 64


class Contents(NamedTuple):
    """What a verified export holds, less its payloads."""

    name: str
    header: dict[str, Any]
    head: EventRef
    events: set[EventRef]
    branches: list[tuple[EventRef, EventRef]]
    """Each `branched` event with its source, in the file's order."""


def inspect(database: Database, source: File) -> Contents:
    """Verify an export's hashes without loading it."""
    files.require(source, "read")
    events, branches = set(), []
    with closing(JsonLinesReader(database, source, "export")) as reader:
        parser = Parser(reader)
        for row in parser.rows():
            events.add(last := EventRef.of(row))
            if row.kind == "branched":
                branches.append((last, source_of(row)))
        parser.check_branches(events.__contains__)
    return Contents(reader.name, parser.header, last, events, branches)


class Parser:
    """The events of an export, each checked against the chain before it is given out."""

    def __init__(self, reader: JsonLinesReader) -> None:
        self._reader = reader
        self.header = reader.header()
        self._branches: list[tuple[int, EventRef]] = []
        self.lengths: dict[str, int] = {}
        self.name = reader.name
        self.has_data_keys = "data_keys" in self.header
        field = "data_keys" if self.has_data_keys else "keys"
        if field in self.header:
            reader.require(self.header, **{field: dict})
        self.keys: dict[str, object] = self.header.get(field, {})

    def data_key(self, thread: str) -> bytes:
        with suppress(ValueError):
            if len(key := b64decode(str(self.keys.get(thread)), validate=True)) == KEY_BYTES:
                return key
        raise self._reader.fault("a data key is malformed")

    def rows(self) -> Iterator[Row]:
        reader, lengths = self._reader, self.lengths
        thread: Any = None
        previous = GENESIS
        for text, fields in reader.records():
            reader.require(fields, **_FIELDS)
            if fields["thread"] != thread:
                thread, previous = fields["thread"], GENESIS
                if thread in lengths:
                    raise reader.fault(f"thread {thread!r} has already ended")
            expected = lengths.get(thread, 0)
            if fields["offset"] != expected:
                raise reader.fault(f"offset {expected} of thread {thread!r} should come here")
            row = _as_written(text, fields, previous) or self._respelled(text, fields, previous)
            if is_encrypted(row) != bool(self.keys):
                raise reader.fault("the event and the header disagree on whether it is encrypted")
            if row.kind == "branched":
                self._note_branch(row)
            previous, lengths[thread] = row.hash, expected + 1
            yield row
        reader.require(reader.footer, events=int, hash=str)
        if (reader.footer["events"], reader.footer["hash"]) != (sum(lengths.values()), previous):
            raise reader.fault("the footer does not match the events before it")
        if thread is None or self.header.get("thread") != thread:
            reader.number = 1
            raise reader.fault("the header does not name the thread that the file ends with")

    def check_branches(self, has_event: Callable[[EventRef], bool]) -> None:
        for number, source in self._branches:
            if not has_event(source):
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
    return row if row and render(row) == text + "\n" else None


def _row(fields: dict[str, Any], payload: str, previous: str) -> Row | None:
    envelope = fields["thread"], fields["offset"], fields["kind"], fields["at"]
    row = new_row(previous, *envelope, payload.encode())
    return row if row.hash == fields["hash"] else None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


_TOKENS = json.JSONDecoder(
    parse_int=orjson.Fragment, parse_float=orjson.Fragment, object_pairs_hook=unique_keys
)

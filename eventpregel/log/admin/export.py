"""A thread as a JSON Lines file that stands alone, and the way back into a log."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import orjson

from eventpregel.core.errors import CorruptLogError, EncryptionKeyError, LogError
from eventpregel.log import archived, files, sql
from eventpregel.log.admin import jsonlines
from eventpregel.log.admin.copying import Copier, chunks, copy_threads
from eventpregel.log.admin.deletions import Deletion, Deletions
from eventpregel.log.admin.jsonlines import File, JsonLinesReader
from eventpregel.log.chain import GENESIS, EventRef, check, damaged, new_row
from eventpregel.log.connect import attach_keys, connect
from eventpregel.log.database import Database, ExecuteSql, Progress, Row
from eventpregel.log.encryption import keyring
from eventpregel.log.encryption.keyring import Keyring
from eventpregel.log.encryption.keys import KEY_BYTES, generate_key, services
from eventpregel.log.records import is_encrypted, plain_payload, source_of
from eventpregel.log.store_table import StoreTable

_FIELDS = {"thread": str, "offset": int, "kind": str, "at": str, "payload": dict, "hash": str}
_AFTER_PAYLOAD = len(',"hash":""}') + 64


def export(
    database: Database,
    thread: str,
    target: File,
    *,
    plain: bool = False,
    up_to: EventRef | None = None,
    proof: dict[str, Any] | None = None,
    progress: Progress | None = None,
) -> int:
    """Write a thread, after as much of its ancestors as it rests on. Returns the event count.

    That of an encrypted log has the rows as they are stored, and their wrapped data keys. A `plain`
    one has them decrypted, and so chained anew. A `proof` holds only for the stored rows, so a
    `plain` export with one has those, and their data keys unwrapped.
    """
    files.require(target, "write")
    head = up_to or database.head(thread)
    if head is None:
        raise sql.unknown_thread(database, thread)
    count, last, ends, keys = 0, head.hash, ancestry(database, head), database.keys
    rows: Callable[[EventRef], Iterator[Row]] = partial(_checked, database)
    about: dict[str, Any] = {"proof": proof} if proof else {}
    if keys and not plain:
        about["keys"] = {end.thread: keys.wrapped(end.thread) for end in ends}
    elif keys and proof:
        secrets = {end.thread: keys.stored(end.thread).cipher.secret for end in ends}
        about["data_keys"] = {name: b64encode(key).decode() for name, key in secrets.items()}
    elif keys:
        rows = Copier(database, ends).rows
    with jsonlines.writing(database, target) as write:
        write(jsonlines.header("export", thread=thread, **about))
        for end in ends:
            for chunk in chunks(rows(end)):
                write("".join(map(_render, chunk)))
                count, last = count + len(chunk), chunk[-1].hash
                if progress:
                    progress(len(chunk))
        write(jsonlines.footer("export", events=count, hash=last))
    return count


def ancestry(database: Database, head: Row | EventRef) -> list[EventRef]:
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
        parser = _Parser(reader)
        for row in parser.rows():
            events.add(last := EventRef.of(row))
            if row.kind == "branched":
                branches.append((last, source_of(row)))
        parser.check_branches(events.__contains__)
    return Contents(reader.name, parser.header, last, events, branches)


def load(
    database: Database,
    source: File,
    *,
    force: bool = False,
    scratch: bool = False,
    known: Deletions | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Verify an export and take all of it or nothing. Returns its threads, ancestors first.

    An empty log that is in memory, or is `scratch`, becomes encrypted if the export is. Many loads
    can share `known`, so that the record of deletions is read once.
    """
    files.require(source, "read")
    with closing(JsonLinesReader(database, source, "export")) as reader, ExitStack() as leases:
        parser, deletions = _Parser(reader), known or Deletions(database)

        @cache
        def claim(thread: str) -> None:
            # If it has been archived since, `_require_whole` lets in only the thread that was.
            if not force and (erased := deletions.of(thread)) and not deletions.archiving(thread):
                raise _was_erased(erased[-1], reader.name)
            leases.callback(database.lock(thread).release)

        if parser.keys and not database.keys:
            _make_encrypted(database, parser, scratch)
        if database.keys and not parser.keys:
            with closing(connect(None)) as plain:
                _store(plain, parser, lambda thread: None, progress)
                ends = [EventRef.of(head) for head in map(plain.head, parser.lengths) if head]
                with database.transaction() as execute:
                    copy_threads(plain, ends, database, execute, claim=claim)
                    _require_whole(database, execute, parser)
        else:
            _store(database, parser, claim, progress)
    return list(parser.lengths)


def _make_encrypted(database: Database, parser: "_Parser", scratch: bool) -> None:
    file = parser.name
    is_kept = (database.files or database.is_remote) and not scratch
    if (
        is_kept
        or database.query("SELECT 1 FROM events LIMIT 1")
        or StoreTable(database).namespaces()
    ):
        raise EncryptionKeyError(
            f"Cannot load {file}: it is encrypted, and {database.name} is not. Load it into an"
            " encrypted log, or export the thread again with plain=True."
        )
    given = services(None) or services(parser.has_data_keys and generate_key())
    with database.transaction() as execute:
        keyring.create(execute, given)
    attach_keys(database, given).name = file


def _store(
    database: Database, parser: "_Parser", claim: Callable[[str], None], progress: Progress | None
) -> None:
    with database.transaction() as execute:
        for chunk in chunks(parser.rows()):
            if new := _not_yet_stored(execute, chunk, parser.name):
                claim(new[0].thread)
                if database.keys:
                    _authenticate(database.keys, execute, new, parser)
                database.append(execute, new)
            if progress:
                progress(len(chunk))
        parser.check_branches(partial(sql.has_event, execute))
        _require_whole(database, execute, parser)


def _require_whole(database: Database, execute: ExecuteSql, parser: "_Parser") -> None:
    """An archived thread comes back with every event that it had, or not at all."""
    for thread in parser.lengths:
        for copy in archived.copies(database, thread)[-1:]:
            if sql.hash_at(execute, thread, copy.last_offset) != copy.last_hash:
                raise LogError(
                    f"Cannot load {parser.name}: it lacks events of thread {thread!r}, which is"
                    f" archived in {copy.folder}. Import the thread from that folder first."
                )


def _authenticate(keys: Keyring, execute: ExecuteSql, rows: list[Row], parser: "_Parser") -> None:
    """Take a new thread's key from the file, and check that it encrypted these rows."""
    thread, start = rows[0][:2]
    previous = sql.hash_at(execute, thread, start - 1) or GENESIS
    try:
        if start == 0 and parser.has_data_keys:
            keys.adopt_unwrapped(execute, thread, parser.data_key(thread))
        elif start == 0 and not keys.is_whole(thread):  # An archived thread's stays in the log.
            keys.adopt(execute, thread, keys.checked(thread, parser.keys.get(thread)))
        for row in rows if keys.services else ():
            plain_payload(row, previous, row.offset, keys)
            previous = row.hash
    except CorruptLogError:
        raise CorruptLogError(
            f"Cannot load {parser.name}: the events of thread {thread!r} do not match the data key"
            " in its header. The export was edited: restore it, or make it again."
        ) from None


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

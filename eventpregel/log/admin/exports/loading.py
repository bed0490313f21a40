"""Taking an export into a log, all of it or nothing."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial

from eventpregel.core.errors import CorruptLogError, EncryptionKeyError, LogError
from eventpregel.log import archived, files, sql
from eventpregel.log.admin.deletions import Deletion, Deletions
from eventpregel.log.admin.exports.copying import chunks, copy_threads
from eventpregel.log.admin.exports.jsonlines import File, JsonLinesReader
from eventpregel.log.admin.exports.parsing import Parser
from eventpregel.log.chain import GENESIS, EventRef
from eventpregel.log.connect import attach_keys, connect
from eventpregel.log.database import Database, ExecuteSql, Progress, Row
from eventpregel.log.encryption import keyring
from eventpregel.log.encryption.keyring import Keyring
from eventpregel.log.encryption.keys import generate_key, services
from eventpregel.log.records import plain_payload
from eventpregel.log.store_table import StoreTable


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
        parser, deletions = Parser(reader), known or Deletions(database)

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


def _make_encrypted(database: Database, parser: Parser, scratch: bool) -> None:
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
    database: Database, parser: Parser, claim: Callable[[str], None], progress: Progress | None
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


def _require_whole(database: Database, execute: ExecuteSql, parser: Parser) -> None:
    """An archived thread comes back with every event that it had, or not at all."""
    for thread in parser.lengths:
        for copy in archived.copies(database, thread)[-1:]:
            if sql.hash_at(execute, thread, copy.last_offset) != copy.last_hash:
                raise LogError(
                    f"Cannot load {parser.name}: it lacks events of thread {thread!r}, which is"
                    f" archived in {copy.folder}. Import the thread from that folder first."
                )


def _authenticate(keys: Keyring, execute: ExecuteSql, rows: list[Row], parser: Parser) -> None:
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

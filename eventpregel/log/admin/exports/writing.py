"""A thread as a JSON Lines file that stands alone."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import orjson

from eventpregel.log import files, sql
from eventpregel.log.admin.exports import jsonlines
from eventpregel.log.admin.exports.copying import Copier, chunks
from eventpregel.log.admin.exports.jsonlines import File
from eventpregel.log.chain import GENESIS, EventRef, check, damaged
from eventpregel.log.database import Database, Progress, Row
from eventpregel.log.records import source_of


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
                write("".join(map(render, chunk)))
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
            found = next(database.read(source.thread, source.offset, source.offset), None)
            if found is None or found.hash != source.hash:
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


def render(row: Row) -> str:
    return jsonlines.line(**row._asdict() | {"payload": orjson.Fragment(row.payload)})

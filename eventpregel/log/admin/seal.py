"""Seals: every thread's head in a small file. Kept elsewhere, it shows what a chain cannot."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from eventpregel.log import files, sql
from eventpregel.log.admin import jsonlines
from eventpregel.log.admin.deletions import Deletions
from eventpregel.log.admin.jsonlines import File, JsonLinesReader
from eventpregel.log.chain import EventRef, now
from eventpregel.log.database import DELETIONS, Database, Row


def seal(database: Database, path: File) -> int:
    """Write the seal, and return how many threads it covers."""
    files.require(path, "write")
    count = deletions = 0
    with jsonlines.writing(database, path) as write:
        write(jsonlines.header("seal", at=now()))
        for head in _heads(database):
            write(jsonlines.line(thread=head.thread, offset=head.offset, hash=head.hash))
            count += 1
            deletions += head.thread == DELETIONS
        write(jsonlines.footer("seal", heads=count))
    return count - deletions


def _heads(database: Database) -> Iterator[Row]:
    """The head of the record of deletions, and then of each thread that no later deletion names.

    So whatever deletion follows the first head happened after its thread was sealed.
    """
    if last := database.head(DELETIONS):
        yield last
    meanwhile = Deletions(database, last.offset + 1 if last else 0)
    for thread in chain(database.threads(), database.queues()):
        if (head := database.head(thread)) and not meanwhile.of(thread):
            yield head


def sealed_heads(database: Database, path: File) -> Iterator[EventRef]:
    files.require(path, "read")
    with closing(JsonLinesReader(database, path, "seal")) as reader:
        reader.header()
        count = 0
        for _, fields in reader.records():
            reader.require(fields, thread=str, offset=int, hash=str)
            if not 0 <= fields["offset"] <= sql.LAST_OFFSET:
                raise reader.fault("the offset is out of range")
            count += 1
            yield EventRef(fields["thread"], fields["offset"], fields["hash"])
        if reader.footer.get("heads") != count:
            raise reader.fault("the footer does not match the heads before it")

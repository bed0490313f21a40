"""Seals: every thread's head in a small file. Kept elsewhere, it shows what a chain cannot."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import orjson

from eventpregel.log import jsonlines, sql
from eventpregel.log.chain import Source, now
from eventpregel.log.database import DELETIONS, Database
from eventpregel.log.jsonlines import File, Reader


def seal(database: Database, path: File) -> int:
    """Write the seal, and return how many threads it covers."""
    count = deletions = 0
    with jsonlines.writing(database, path) as write:
        write(jsonlines.header("seal", at=now()))
        # The record of deletions goes first: whatever is erased from here on follows its head.
        for thread in chain([DELETIONS], database.threads()):
            if head := database.head(thread):
                write(jsonlines.line(thread=thread, offset=head[1], hash=head[5]))
                count += 1
                deletions += thread == DELETIONS
        write(jsonlines.footer("seal", heads=count))
    return count - deletions


def sealed_heads(database: Database, path: File) -> Iterator[Source]:
    with closing(Reader(database, path, "seal")) as reader:
        reader.header()
        count = 0
        for _, fields in reader.records():
            reader.require(fields, thread=str, offset=int, hash=str)
            if not 0 <= fields["offset"] <= sql.LAST_OFFSET:
                raise reader.fault("the offset is out of range")
            count += 1
            yield Source(fields["thread"], fields["offset"], fields["hash"])
        if reader.footer.get("heads") != count:
            raise reader.fault("the footer does not match the heads before it")


class Deletions:
    """The deletions recorded from an offset of their thread on."""

    def __init__(self, database: Database, start: int) -> None:
        self._database, self._next = database, start
        self._last: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def explain(self, head: Source) -> bool:
        """Whether the thread was erased at this sealed head, or after growing beyond it."""
        for row in self._database.read(DELETIONS, self._next):
            self._next = row[1] + 1
            with suppress(ValueError, KeyError, TypeError):  # The chain's own check reports it.
                record = orjson.loads(row[4])
                self._last[record["name"]].append((int(record["last_offset"]), record["last_hash"]))
        return any(
            offset > head.offset or (offset, last) == (head.offset, head.hash)
            for offset, last in self._last.get(head.thread, ())
        )

"""The threads that pass a filter, as `audit.status` would describe each."""

import json
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, Final

import attrs

from eventpregel.audit.threads import OpenQuestion, ThreadStatus
from eventpregel.query.reading import Reader, Test, all_of, among
from eventpregel.query.rows import iso_time
from eventpregel.query.values import as_json

_THREADS: Final = """SELECT thread, status, offset, last_at, next, error, parent, parent_offset,
    experiment, hash, waiting_since FROM threads WHERE {} ORDER BY thread"""

_WAITING: Final = """SELECT id, ns, node, value, summary FROM main.waiting
WHERE thread = ? ORDER BY position"""

_HAS_METADATA: Final = """EXISTS (SELECT 1 FROM json_each(metadata) WHERE key = ?
AND iif(type IN ('true', 'false', 'null'), type, CAST(value AS TEXT)) = ?)"""


@attrs.frozen
class ThreadFilter:
    """A thread must pass each test that is given. Its age is that of its last event."""

    statuses: Collection[str] = ()
    older_than: datetime | None = None
    newer_than: datetime | None = None
    waiting_before: datetime | None = None
    metadata: Sequence[tuple[str, Any]] = ()
    """Values are compared as text, so 42 finds "42" too."""
    experiments: bool = False
    """Nobody waits for an experiment, so a test of status or waiting leaves it out unless so."""

    def tests(self) -> Iterator[Test]:
        if self.statuses:
            yield among("status", self.statuses)
        for test, time in [
            ("last_at < ?", self.older_than),
            ("last_at >= ?", self.newer_than),
            ("waiting_since <= ?", self.waiting_before),
        ]:
            if time is not None:
                yield test, [time]
        for key, value in self.metadata:
            yield _HAS_METADATA, [key, value if type(value) is str else as_json(value)]
        if (self.statuses or self.waiting_before) and not self.experiments:
            yield "NOT experiment", []


def statuses(reader: Reader, wanted: ThreadFilter) -> Iterator[tuple[ThreadStatus, str]]:
    """Each thread that can be read and passes, by name, with the hash of its last event."""
    where, values = all_of(("status != 'damaged'", ()), *wanted.tests())
    for row in reader.select(_THREADS.format(where), values).rows:
        name, status, offset, at, due, error, parent, cut, experiment, hashed, since = row
        questions = reader.select(_WAITING, [name]).rows if since else ()
        waiting = [
            OpenQuestion(asked, ns, node, json.loads(str(value)), summary)
            for asked, ns, node, value, summary in questions
        ]
        source = None if parent is None else (parent, cut)
        about = json.loads(due), waiting, error, source, bool(experiment)
        yield ThreadStatus(name, status, offset, iso_time(at), *about), hashed

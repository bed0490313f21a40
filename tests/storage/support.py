"""Well-chained rows without an engine, and ways to damage them."""

import multiprocessing
import os
import time
import warnings
from contextlib import contextmanager

import orjson
import pytest

from eventpregel.log.admin.retention.erase import delete_threads
from eventpregel.log.chain import GENESIS, link
from eventpregel.log.database import Batch, Row

AT = "2026-01-02T03:04:05.678901+00:00"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def chained(thread, payloads, after=None, kind="task_wrote"):
    """Rows for these payloads (or that many numbered ones), following the row `after`."""
    previous, start = (after.hash, after.offset + 1) if after else (GENESIS, 0)
    if isinstance(payloads, int):
        payloads = [{"n": start + n} for n in range(payloads)]
    rows = []
    for offset, payload in enumerate(payloads, start):
        data = payload.encode() if isinstance(payload, str) else orjson.dumps(payload)
        previous = link(previous, thread, offset, kind, AT, data)
        rows.append(Row(thread, offset, kind, AT, data.decode(), previous))
    return rows


def write(db, rows, snapshot=None):
    lease = db.lock(rows[0].thread if rows else snapshot.thread)
    try:
        db.write([Batch(lease, rows, snapshot)])
    finally:
        lease.release()
    return rows


def grow(db, thread, payloads, kind="task_wrote"):
    return write(db, chained(thread, payloads, db.head(thread), kind))


def pointer(row):
    return {
        "source": row.thread,
        "source_offset": row.offset,
        "source_hash": row.hash,
        "mode": "cut",
    }


def branch(db, thread, source_row):
    return grow(db, thread, [pointer(source_row)], "branched")[0]


def erase(db, thread, **options):
    """`delete_thread`, without the warning that PostgreSQL always gives."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*PostgreSQL keeps")
        return delete_threads(db, [thread], **options)


def tamper(db, *statements):
    """Do what the triggers refuse, as the owner of the database can."""
    with db.transaction() as execute:
        if db.name.startswith("postgres"):
            execute("ALTER TABLE events DISABLE TRIGGER USER")
        else:
            for trigger in ("at_head", "no_update", "no_delete"):
                execute(f"DROP TRIGGER IF EXISTS events_{trigger}")
        for statement in statements:
            execute(*statement if isinstance(statement, tuple) else [statement])


def rewrite(db, thread, rows):
    """Put these rows in place of the thread's, numbered from 0 in the order given."""
    insert = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)"
    renumbered = [(insert, (thread, n, *row[2:])) for n, row in enumerate(rows)]
    tamper(db, ("DELETE FROM events WHERE thread = ?", (thread,)), *renumbered)


@contextmanager
def child(function, *arguments):
    """Run `function(pipe, *arguments)` in a forked process, and give the pipe's other end."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours, process
    finally:
        process.kill()
        process.join()
        process.close()
        ours.close()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)

"""Erasing threads: the one way that events leave the log. A record without content stays."""

import warnings
from collections import defaultdict
from contextlib import ExitStack

import orjson

from eventpregel.core.errors import LogError
from eventpregel.log import sql
from eventpregel.log.chain import GENESIS, link, now
from eventpregel.log.database import DELETIONS, Database, Execute, Row


def delete_thread(database: Database, thread: str, *, forks: bool = False) -> list[str]:
    """Erase a thread, and with `forks` all that descend from it. Returns the names erased."""
    with ExitStack() as leases:
        leases.callback(database.lock(thread).release)
        # A fork is written in a transaction that checks its source: it is seen here, or refused.
        with database.transaction() as execute:
            family = _family(execute, thread) if sql.head(execute, thread) else []
            if len(family) > 1 and not forks:
                raise _has_forks(thread, family[1:])
            for fork in family[1:]:
                leases.callback(database.lock(fork).release)
            for name in family:
                if last := sql.head(execute, name):
                    _record(execute, last)
                database.remove(execute, name)
    if family:
        _scrub(database, thread)
    return family


def _family(execute: Execute, thread: str) -> list[str]:
    """The thread and its forks to any depth, each after its source."""
    children = defaultdict(list)
    for fork, source in sql.forks(execute):
        if fork != thread:
            children[source.thread].append(fork)
    family = [thread]
    for name in family:
        family += sorted(children.pop(name, ()))
    return family


def _record(execute: Execute, last: Row) -> None:
    before = sql.head(execute, DELETIONS)
    previous, offset = (before[5], before[1] + 1) if before else (GENESIS, 0)
    payload = orjson.dumps({"name": last[0], "last_offset": last[1], "last_hash": last[5]})
    envelope = (DELETIONS, offset, "thread_deleted", now())
    sql.append(execute, [(*envelope, payload.decode(), link(previous, *envelope, payload))])


def _scrub(database: Database, thread: str) -> None:
    try:
        obstacle = database.scrub()
    except LogError as error:
        obstacle = str(error).removesuffix(".")
    if obstacle:
        warnings.warn(
            f"Thread {thread!r} is deleted, but some of its bytes may remain on disk: {obstacle}.",
            stacklevel=4,
        )


def _has_forks(thread: str, forks: list[str]) -> LogError:
    listed = ", ".join(map(repr, forks[:10])) + (", ..." if len(forks) > 10 else "")
    return LogError(
        f"Cannot delete thread {thread!r} while forks depend on it: {listed}. Delete them first,"
        " or take them too with forks=True."
    )

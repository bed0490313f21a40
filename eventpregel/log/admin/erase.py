"""Erasing threads: the one way that events leave the log. A record without content stays."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

from eventpregel.core.errors import LogError, first_few
from eventpregel.core.events import ThreadDeleted
from eventpregel.log import sql
from eventpregel.log.chain import GENESIS, EventRef, now
from eventpregel.log.database import DELETIONS, QUEUES, Database, ExecuteSql, Row
from eventpregel.log.derived import erase_from_tables
from eventpregel.log.records import row_of


def delete_thread(
    database: Database,
    thread: str,
    *,
    forks: bool = False,
    actor: str | None = None,
    reason: str | None = None,
) -> list[str]:
    """Erase a thread, and with `forks` all that descend from it. Returns the names erased."""
    _require_text(actor=actor, reason=reason)
    metadata = {} if actor is None else {"actor": actor}
    with ExitStack() as leases:
        leases.callback(database.lock(thread).release)
        # A fork is written in a transaction that checks its source: it is seen here, or refused.
        with database.transaction() as execute:
            sources = dict(sql.forks(execute))
            family = _family(sources, thread) if _exists(execute, thread) else []
            if len(family) > 1 and not forks:
                raise LogError(
                    f"Cannot delete thread {thread!r} while forks depend on it:"
                    f" {first_few(family[1:])}. Delete them first, or take them too with"
                    " forks=True."
                )
            for fork in family[1:]:
                leases.callback(database.lock(fork).release)
            for name in (*family, *(QUEUES + name for name in family)):
                if last := sql.head(execute, name):
                    source = sources[name].hash if name in sources else None
                    event = ThreadDeleted(name, last.offset, last.hash, source, reason, metadata)
                    database.append(execute, [_record(database, execute, event)])
                database.remove(execute, name)
    if family:
        _scrub(database, thread)
    return family


def _exists(execute: ExecuteSql, thread: str) -> bool:
    """A thread that was only made through a server has nothing yet but its queue."""
    return bool(sql.head(execute, thread) or sql.head(execute, QUEUES + thread))


def _require_text(**given: object) -> None:
    for name, value in given.items():
        if value is not None and not isinstance(value, str):
            raise TypeError(f"A deletion's {name} is text, not {type(value).__name__}. Use str().")
        if value and value.encode(errors="ignore").decode() != value:
            raise LogError(f"The {name} {value!r} holds a lone surrogate. Remove that.")


def _family(sources: Mapping[str, EventRef], thread: str) -> list[str]:
    """The thread and its forks to any depth, each after its source."""
    children = defaultdict(list)
    for fork, source in sources.items():
        if fork != thread:
            children[source.thread].append(fork)
    family = [thread]
    for name in family:
        family += sorted(children.pop(name, ()))
    return family


def _record(database: Database, execute: ExecuteSql, event: ThreadDeleted) -> Row:
    before = sql.head(execute, DELETIONS)
    previous, offset = (before.hash, before.offset + 1) if before else (GENESIS, 0)
    cipher = database.keys.own() if database.keys else None
    return row_of(previous, DELETIONS, offset, now(), event, cipher)


def _scrub(database: Database, thread: str) -> None:
    try:
        obstacle = "; ".join(filter(None, [erase_from_tables(database), database.scrub()]))
    except LogError as error:
        obstacle = str(error).removesuffix(".")
    if obstacle:
        warnings.warn(
            f"Thread {thread!r} is deleted, but some of its bytes may remain on disk: {obstacle}.",
            stacklevel=4,
        )

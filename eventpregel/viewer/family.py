"""Which threads a page shows, and the order in which to read them."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from eventpregel.core.errors import CorruptLogError
from eventpregel.core.events import Branched
from eventpregel.log.chain import EventRef
from eventpregel.log.database import Database
from eventpregel.log.records import source_of


def branch_points(database: Database, thread: str, stop: int, start: int = 0) -> Iterator[EventRef]:
    """The events that the thread's `branched` events, up to offset `stop`, go on from."""
    for row in database.read(thread, start, stop, kind=Branched.kind):
        with suppress(CorruptLogError):  # Reading the thread reports it.
            yield source_of(row)


def family(database: Database, thread: str | None, only: Collection[str] | None) -> list[str]:
    """The threads with the same first ancestor as `thread`, or all; each before its forks.

    `only` narrows them to those that it names, and their ancestors.
    """
    names = list(database.threads())
    known = set(names)
    parents = {
        name: source.thread
        for name in names
        for source in branch_points(database, name, 0)
        if source.thread in known
    }
    forks: dict[str, list[str]] = {}
    for name, parent in parents.items():
        forks.setdefault(parent, []).append(name)

    def first_ancestor(name: str) -> str:
        seen = set()  # Only a damaged log has a cycle.
        while name in parents and name not in seen:
            seen.add(name)
            name = parents[name]
        return name

    ordered: dict[str, None] = {}
    for name in names if thread is None else [thread]:
        pending = [] if name in ordered else [first_ancestor(name)]
        while pending:
            if (member := pending.pop()) not in ordered:
                ordered[member] = None
                pending += reversed(forks.get(member, ()))
    kept = set(ordered if only is None else only)
    for name in reversed(ordered):
        if name in kept and name in parents:
            kept.add(parents[name])
    return [name for name in ordered if name in kept]

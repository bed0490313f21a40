"""Reads a thread as of any offset, by folding its events into a projection.

A fold starts from the nearest cached projection or snapshot whose hash still matches the log.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Final, NamedTuple

from cachetools import LRUCache

from eventpregel.core import structs
from eventpregel.core.errors import LogError, UnknownOffsetError
from eventpregel.core.events import Body, Branched
from eventpregel.core.fold import fold
from eventpregel.core.projection import Projection, evolved
from eventpregel.core.values.list_cache import KnownList
from eventpregel.core.values.trees import Tree
from eventpregel.log import archived, snapshots
from eventpregel.log.chain import GENESIS, damaged
from eventpregel.log.committer import Committer
from eventpregel.log.database import Database, Row
from eventpregel.log.encryption.keyring import DataKey
from eventpregel.log.records import parse
from eventpregel.log.sql import unknown_thread

ROW_OVERHEAD: Final = 120
_CACHE_BYTES: Final = 64 * 2**20
_CACHE_THREADS: Final = 512
_BAD_CHECKSUM: Final = "has a snapshot that does not match its checksum"


@structs.define
class CachedProjection:
    """A projection, with what the snapshot policy and the next run can use of its past."""

    projection: Projection
    snapshot_size: int = 0
    bytes_since: int = 0
    key: DataKey | None = None
    """The data key of the last writer of these events, which saves the next one a query."""
    lists: Sequence[KnownList] = ()  # those that the last run used

    def weight(self) -> int:
        size = self.snapshot_size + self.bytes_since + sum(map(KnownList.weight, self.lists))
        return min(max(size, _CACHE_BYTES // _CACHE_THREADS), _CACHE_BYTES)

    def copy(self) -> "CachedProjection":
        return evolved(self, projection=self.projection.copy())


class Segment(NamedTuple):
    """The events of one thread from `start` to `stop`, both included."""

    thread: str
    start: int
    stop: int


class ThreadRepository:
    """A database, its committer and its cache: what an `EventLog` is made of."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.committer = Committer(database)
        self.streaming: dict[str, Future[None]] = {}
        """The threads that an async stream of this process holds. Each is done when it lets go."""
        self.drop_cache()
        _repositories.add(self)

    def drop_cache(self) -> None:
        # A cached projection is never changed: whoever wants to fold takes a copy.
        self._warm: LRUCache[str, CachedProjection] = LRUCache(
            _CACHE_BYTES, CachedProjection.weight
        )
        self._warm_lock = threading.Lock()

    def remember(self, cached: CachedProjection) -> None:
        with self._warm_lock:
            self._warm[cached.projection.thread] = cached

    def close(self) -> None:
        self.committer.close()
        self.database.close()
        self.drop_cache()

    def row(self, thread: str, offset: int) -> Row | None:
        return next(self.database.read(thread, offset, offset), None)

    def head(self, thread: str) -> Row | None:
        head = self.database.head(thread)
        if head is not None and type(head.offset) is not int:
            raise damaged(thread, head.offset, "has an offset that is not a number")
        return head

    def body(self, row: Row) -> Body:
        """The event in a row that is read on its own, checked against the hash before it."""
        before = self.row(row.thread, row.offset - 1) if row.offset else None
        return parse(row, before.hash if before else GENESIS, row.offset, self.database.keys)

    def locate(self, thread: str, at: int | None = None) -> Row:
        """The row at offset `at`, by default the head; or an error that says what there is."""
        head = self.head(thread)
        if head is None:
            raise unknown_thread(self.database, thread)
        if at is None:
            return head
        if type(at) is not int or not 0 <= at <= head.offset:
            raise UnknownOffsetError(
                f"Thread {thread!r} has no offset {at!r}. Its offsets run from 0 to {head.offset}."
            )
        row = self.row(thread, at)
        if row is None:
            raise damaged(thread, at, "is missing")
        return row

    def project(self, thread: str, at: int) -> Projection:
        """The thread as of an offset that exists, or -1. The caller may fold onto it."""
        return self._load(thread, at).projection

    def latest(self, thread: str) -> CachedProjection:
        """The thread as of its head, not to be changed. Empty if there is no such thread."""
        head = self.head(thread)
        if head is None:
            if elsewhere := archived.error(self.database, thread):
                raise elsewhere
            return CachedProjection(Projection(thread))
        with self._warm_lock:
            warm = self._warm.get(thread)
        if warm is None or warm.projection.hash != head.hash:
            warm = self._load(thread, head.offset)
            self.remember(warm)
        return warm

    def scan(
        self,
        thread: str,
        start: int = 0,
        stop: int | None = None,
        *,
        before: Callable[[Row, Body, Projection], None] | None = None,
        onto: Projection | None = None,
    ) -> Iterator[tuple[Row, Body, Projection]]:
        """Each event with the projection just after it, which the next event goes on to change.

        `onto` is the projection before `start`, if the caller has one that may be changed.
        """
        projection = onto or self.project(thread, start - 1)
        wanted: Counter[int] | None = None  # the offsets that later rewinds go back to
        kept: dict[int, Projection] = {}
        for row in self.database.read(thread, start, stop):
            body = parse(row, projection.hash, projection.offset + 1, self.database.keys)
            if before is not None:
                before(row, body, projection)
            if type(body) is Branched:
                wanted = self._rewinds(thread, row.offset + 1, stop) if wanted is None else wanted
                at = body.source_offset
                if body.source == thread and at in kept:
                    wanted[at] -= 1
                    projection = kept[at].copy() if wanted[at] else kept.pop(at)
                else:
                    projection = self.project(body.source, at)
                if projection.hash != body.source_hash:
                    raise _lost_source(row, body)
            advance(projection, row, body)
            if wanted and row.offset in wanted:
                kept[row.offset] = projection.copy()
            yield row, body, projection

    def retrace(self, thread: str, at: int) -> Iterator[tuple[Row, Body, Projection]]:
        """Like `scan`, for the events that the state at `at` is made from, oldest first."""
        projection = Projection(thread)
        for segment in reversed(list(self.lineage(thread, at))):
            start = segment.start
            previous = self.locate(segment.thread, start - 1).hash if start else GENESIS
            for offset, row in enumerate(self.database.read(*segment), start):
                body, previous = parse(row, previous, offset, self.database.keys), row.hash
                advance(projection, row, body)
                yield row, body, projection

    def _rewinds(self, thread: str, start: int, stop: int | None) -> Counter[int]:
        offsets: Counter[int] = Counter()
        with suppress(LogError):  # The scan reports damage when it gets there.
            for row in self.database.read(thread, start, stop, kind=Branched.kind):
                if isinstance(body := self.body(row), Branched) and body.source == thread:
                    offsets[body.source_offset] += 1
        return offsets

    def lineage(self, thread: str, at: int) -> Iterator[Segment]:
        """The runs of events that the state at `at` is made from, newest first."""
        while branch := self._last_branch(thread, 0, at):
            row, body = branch
            yield Segment(thread, row.offset, at)
            thread, at = body.source, body.source_offset
        yield Segment(thread, 0, at)

    def _last_branch(self, thread: str, start: int, stop: int) -> tuple[Row, Branched] | None:
        row = next(self.database.read(thread, start, stop, kind=Branched.kind, reverse=True), None)
        if row is None:
            return None
        body = self.body(row)
        assert type(body) is Branched
        source = self.row(body.source, body.source_offset)
        if source is None or source.hash != body.source_hash:
            raise _lost_source(row, body)
        return row, body

    def _load(self, thread: str, at: int) -> CachedProjection:
        # A loop, not recursion: forks of forks may go to any depth.
        later: list[tuple[Row, Branched, int]] = []
        while True:
            cached = self._nearest(thread, at)
            start = cached.projection.offset + 1
            branch = self._last_branch(thread, start, at) if start <= at else None
            if branch is None:
                break
            later.append((*branch, at))
            thread, at = branch[1].source, branch[1].source_offset
        self._fold_to(cached, at)
        if later and thread not in self._warm:  # A fork's first run reads its source again.
            self.remember(cached.copy())
        for row, body, stop in reversed(later):
            advance(cached.projection, row, body)
            cached.bytes_since += snapshots.MIN_BYTES // 4  # a hop costs several queries
            self._fold_to(cached, stop)
        return cached

    def _fold_to(self, cached: CachedProjection, stop: int) -> None:
        projection, size, keys = cached.projection, 0, self.database.keys
        if projection.offset < stop:
            for row in self.database.read(projection.thread, projection.offset + 1, stop):
                advance(projection, row, parse(row, projection.hash, projection.offset + 1, keys))
                size += len(row.payload) + ROW_OVERHEAD
        if projection.offset != stop:
            raise damaged(projection.thread, projection.offset + 1, "is missing")
        cached.bytes_since += size

    def _nearest(self, thread: str, at: int) -> CachedProjection:
        """The latest cached or saved projection at or before `at` that still fits the log."""
        with self._warm_lock:
            warm = self._warm.get(thread)
        if warm and not (warm.projection.offset <= at and self._is_in_log(warm.projection)):
            warm = None
        floor = warm.projection.offset if warm else -1
        while at > floor and (saved := self.database.snapshot(thread, at)):
            plain = snapshots.decrypt(saved, self.database.keys) if saved.offset > floor else None
            restored = snapshots.restore(plain) if plain else None
            if restored is not None and self._is_in_log(restored):
                return CachedProjection(restored, len(saved.body))
            at = saved.offset - 1
        return warm.copy() if warm else CachedProjection(Projection(thread))

    def _is_in_log(self, projection: Projection) -> bool:
        row = self.row(projection.thread, projection.offset)
        return row is not None and row.hash == projection.hash


def project(repository: ThreadRepository, thread: str, at: int | None = None) -> Projection:
    """A thread that must exist, as of an offset that must exist. Not to be changed."""
    repository.locate(thread, at)
    return repository.latest(thread).projection if at is None else repository.project(thread, at)


def shown(projection: Projection, ns: str = "") -> dict[str, Tree]:
    """A namespace's state, without the channels that only serve the engine."""
    frame = projection.frames.get(ns)
    if frame is None:
        raise UnknownOffsetError(
            f"At offset {projection.offset}, thread {projection.thread!r} has no open namespace"
            f" {ns!r}. It has {list(projection.frames)}."
        )
    keys = projection.graphs[frame.graph].outline["keys"] if frame.graph else ()
    return {key: frame.values[key] for key in keys if key in frame.values}


def advance(projection: Projection, row: Row, body: Body) -> None:
    """Fold a stored event."""
    projection.thread, projection.offset, _, projection.at, _, projection.hash = row
    try:
        fold(projection, body)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(row.thread, row.offset, "does not fit the events before it") from error


def _lost_source(row: Row, body: Branched) -> Exception:
    fault = f"branches from offset {body.source_offset} of {body.source!r}, which has changed"
    return damaged(row.thread, row.offset, fault)


def snapshot_faults(repository: ThreadRepository, thread: str) -> Iterator[tuple[int, str]]:
    """The snapshots of `thread` that are not what its events add up to."""
    saved = {snapshot.offset: snapshot for snapshot in repository.database.snapshots(thread)}
    keys = repository.database.keys
    if keys and not keys.services:  # With no key, only the checksums can be checked.
        yield from ((at, _BAD_CHECKSUM) for at in saved if not snapshots.is_intact(saved[at]))
        return
    if not saved:
        return
    # Only earlier snapshots can feed this fold, at a branch, and those are checked first.
    for row, _, projection in repository.scan(thread, 0, max(saved)):
        snapshot = saved.pop(row.offset, None)
        if snapshot is None:
            continue
        if not snapshots.is_intact(snapshot):
            yield row.offset, _BAD_CHECKSUM
        elif (plain := snapshots.decrypt(snapshot, keys)) is None or (
            snapshots.is_current(plain) and not snapshots.agrees(plain, projection)
        ):
            yield row.offset, "has a snapshot that disagrees with the events"
    for offset in saved:
        yield offset, "has a snapshot but no event"


_repositories: "weakref.WeakSet[ThreadRepository]" = weakref.WeakSet()


def _after_fork() -> None:
    # Another thread of the parent may have held a cache's lock.
    for repository in _repositories:
        repository.drop_cache()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

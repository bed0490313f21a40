"""Appending to a thread: each event is chained, folded and queued for the next commit."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

from eventpregel.core.errors import LogError
from eventpregel.core.events import Body, Branched
from eventpregel.core.fold import RULES, fold
from eventpregel.core.ids import new_seed
from eventpregel.core.packing import Packer
from eventpregel.core.projection import Projection
from eventpregel.core.values.list_cache import KnownList, ListCache
from eventpregel.core.values.secrets import Secrets
from eventpregel.core.values.trees import Tree
from eventpregel.log import snapshots
from eventpregel.log.chain import new_row, now
from eventpregel.log.committer import Ticket
from eventpregel.log.database import Batch, Row, Snapshot
from eventpregel.log.patience import on_behalf_of
from eventpregel.log.records import encrypted_row, serialise
from eventpregel.log.repository import ROW_OVERHEAD, CachedProjection, Segment, ThreadRepository

Watcher = Callable[[Body, Projection], None]


class Writer:
    """A thread with no log: its events are folded and dropped."""

    durable = False

    def __init__(self, projection: Projection, lists: Sequence[KnownList] = ()) -> None:
        self.projection, self.lists = projection, ListCache(lists)
        self.lock = threading.RLock()
        """Held to append, and by a task while it reads what it is about to append from."""
        self.watchers: list[Watcher] = []
        self.secrets = Secrets()
        """The credentials that this run has met, which no stored error may quote."""

    def append(self, body: Body) -> None:
        with self.lock:
            self.projection.offset += 1
            RULES[type(body)](self.projection, body)  # `fold`, less one call
            if self.watchers:
                self._tell_watchers(body)

    def _tell_watchers(self, body: Body) -> None:
        for watcher in self.watchers:
            watcher(body, self.projection)

    def pack(self, tree: Tree, name: str) -> tuple[Tree, int]:
        """The one packed value of the next event, and its lane."""
        return Packer(self.projection.recent).value(tree, name) if self.durable else (tree, 0)

    def scrub(self, error: Tree) -> Tree:
        return self.secrets.scrub(error) if self.durable else error

    def flush(self) -> Ticket | None:
        """Queue what has been appended. The ticket is done once all of that is committed."""
        return None

    def hurry(self) -> None:
        """From now on, wait only briefly for a database that is locked or away."""

    def close(self) -> None:
        """Give up the thread. Events that were not flushed are discarded."""


class LogWriter(Writer):
    """Holds a thread's lock, from construction to `close`."""

    durable = True

    def __init__(self, repository: ThreadRepository, name: str) -> None:
        self.repository = repository
        self.clock: Callable[[], str] = now  # An import keeps its source's times.
        self._process = repository.committer.process
        self._lease = repository.database.lock(name)
        try:
            self._start_from(repository.latest(name).copy())
            super().__init__(self._cached.projection, self._cached.lists)
        except BaseException:
            self._lease.release()
            raise

    def _start_from(self, cached: CachedProjection) -> None:
        self._cached = cached
        self.projection = cached.projection
        self._rows: list[Row] = []
        self._tickets: list[Ticket] = []
        self._refusal: str | None = None
        self._branched_from: tuple[str, int] | None = None
        keys, name = self.repository.database.keys, cached.projection.thread
        if keys and not (cached.key and cached.key.thread == name):  # A fork has its parent's.
            cached.key = keys.new(name) if cached.projection.offset < 0 else keys.stored(name)
        self._cipher = cached.key.cipher.for_one_writer() if cached.key else None

    def append(self, body: Body) -> None:
        with self.lock:
            if self._refusal is not None:
                raise LogError(
                    f"Cannot append to thread {self.projection.thread!r}: {self._refusal}."
                )
            data = serialise(body)
            projection = self.projection
            name, offset, at = projection.thread, projection.offset + 1, self.clock()
            if self._cipher is None:
                row = new_row(projection.hash, name, offset, body.kind, at, data)
            else:
                row = encrypted_row(
                    projection.hash, name, offset, body.kind, at, data, self._cipher
                )
            # It stays set if Ctrl-C interrupts what follows.
            self._refusal = "an append was cut short"
            if type(body) is Branched:
                projection = self.projection = self._cached.projection = self._source
            projection.thread, projection.offset = name, offset
            projection.at, projection.hash = at, row.hash
            fold(projection, body)
            self._rows.append(row)
            self._cached.bytes_since += len(data) + ROW_OVERHEAD
            self._refusal = None
            if self.watchers:
                self._tell_watchers(body)

    def branch(
        self,
        source: str,
        at: int,
        mode: Literal["cut", "redo"],
        metadata: Mapping[str, Tree],
        *,
        experiment: bool = False,
    ) -> None:
        """Go on from an earlier event of this thread, or of one that it was forked from."""
        self._source, self._branched_from = self.repository.project(source, at), (source, at)
        # An experiment stays one, even if it goes back to a checkpoint from before it was forked.
        about = mode, metadata, experiment or self.projection.is_experiment
        self.append(Branched(source, at, self._source.hash, new_seed(), *about))
        self._cached.bytes_since += snapshots.MIN_BYTES  # reaching the source may have been slow

    def lineage(self, head: int) -> list[Segment]:
        """The lineage as of the committed `head`, and of any branch that is not yet."""
        name = self.projection.thread
        if self._branched_from is None:
            return list(self.repository.lineage(name, head))
        return [Segment(name, head + 1, head), *self.repository.lineage(*self._branched_from)]

    def flush(self) -> Ticket | None:
        if self._process != self.repository.committer.process:
            raise LogError(
                "A process that was forked from a node, such as a multiprocessing pool's worker,"
                f" cannot record calls in thread {self.projection.thread!r}: only the process that"
                " runs the graph can. Use a pool of threads, or mark the function that starts the"
                " processes with @effect, which records all their work as one call."
            )
        with self.lock:
            self._check_tickets()
            if self._rows:
                rows, self._rows = self._rows, []
                key = None if rows[0].offset else self._cached.key
                batch = Batch(self._lease, rows, self._snapshot(), key)
                self._tickets.append(self.repository.committer.enqueue(batch))
            return self._tickets[-1] if self._tickets else None

    def _check_tickets(self) -> None:
        """Raise the first failed commit, for ever after: the projection is now ahead of the log."""
        tickets = self._tickets
        while tickets and tickets[0].done:
            if (error := tickets[0].error) is not None:
                self._refusal = f"an earlier commit failed ({error})"
                raise error
            del tickets[0]

    def _snapshot(self) -> Snapshot | None:
        cached = self._cached
        projection, since, last_size = cached.projection, cached.bytes_since, cached.snapshot_size
        if self._refusal or not snapshots.is_due(projection, since, last_size):
            return None
        snapshot = snapshots.take(projection)
        cached.snapshot_size = len(snapshot.body)  # Even if it is dropped, the next can wait.
        if not snapshots.is_due(projection, since, last_size, cached.snapshot_size):
            return None
        cached.bytes_since = 0
        return snapshots.encrypt(snapshot, self._cipher) if self._cipher else snapshot

    def commit(self) -> None:
        """Flush, and block until it is committed."""
        if (ticket := self.flush()) is not None:
            self.repository.committer.wait(ticket)

    def hurry(self) -> None:
        self._lease.is_hurried = True

    def resync(self) -> None:
        """Start again from what the log holds, after an interruption at an unknown point."""
        with self.lock:
            self.commit()
            read = partial(self.repository.latest, self.projection.thread)
            on_behalf_of([self._lease], lambda: self._start_from(read().copy()))

    def close(self) -> None:
        with self.lock:
            committed = all(ticket.done and ticket.error is None for ticket in self._tickets)
            is_in_log = committed and not self._rows and self._refusal is None
            if is_in_log and self.projection.offset >= 0:
                self._cached.lists = self.lists.used()
                self.repository.remember(self._cached)
            self._rows, self._refusal = [], "its run has ended"
        self._lease.release()

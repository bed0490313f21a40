"""One reader's way through a run: the logged chunks, with the live ones in their places.

A follower pulls, a page of events at a time. The run never waits for it, and nothing piles up
for it.
"""

import re
from collections.abc import AsyncGenerator, Collection, Iterator
from typing import Any, Final, NamedTuple

from eventpregel.core.errors import DrainingError, UnknownOffsetError, UnknownRunError
from eventpregel.core.projection import Projection
from eventpregel.core.queues import Progress, QueuedRun
from eventpregel.log.queues import Queues
from eventpregel.runs.live import Broker
from eventpregel.runs.logged_chunks import ChunkReader, Logged, Position
from eventpregel.runtime.program import Program
from eventpregel.runtime.views.messages import message_id

_PAGE: Final = 64
_PAST_EVERY_SLOT: Final = 10**9
_ID: Final = re.compile(
    r"(-1|\d{1,18})(?:\.(\d{1,10})\.(\d{1,10})(?:\.([0-9a-f]{8})\.(\d{1,18})\.(\d{1,18}))?)?",
    re.ASCII,
)


class Part(NamedTuple):
    """A chunk of a stream. `follow(after=part.id)` goes on with the next one, in any process."""

    id: str
    mode: str
    """A stream mode, or "gap" where chunks that are not logged were missed."""
    ns: tuple[str, ...]
    data: Any


def find(queues: Queues, thread: str, run_id: str) -> QueuedRun:
    if (run := queues.read(thread).get(run_id)) is None:
        raise UnknownRunError(f"Thread {thread!r} has no run {run_id!r}. List its runs.")
    return run


def shutting_down(run_id: str) -> DrainingError:
    return DrainingError(
        f"This process is shutting down. Run {run_id} goes on in another, or after a restart."
    )


class Follower:
    def __init__(
        self,
        queues: Queues,
        broker: Broker,
        thread: str,
        run: QueuedRun,
        program: Program | None,
        modes: Collection[str],
        after: int | str | None,
    ) -> None:
        self._queues, self._broker, self._thread, self._id = queues, broker, thread, run.accepted.id
        self._run, self._modes, self._live = run, modes, broker.run(self._id)
        self._reader = ChunkReader(program, modes, run.accepted.subgraphs)
        self._progress = Progress(self._id)
        self._projection: Projection | None = None
        self._whole: set[str | None] = set()  # the messages that were sent from the log
        if (found := _ID.fullmatch("-1" if after is None else str(after))) is None:
            raise UnknownOffsetError(f"{after!r} is neither an offset nor the id of a chunk.")
        offset, slot, index, epoch, since, following = found.groups()
        self._position: Position = int(offset), int(slot or _PAST_EVERY_SLOT), int(index or 0)
        # This reader has had every live chunk from number `_since` up to `_next`.
        self._since = self._next = 0
        if epoch == self._live.epoch:
            self._since, self._next = int(since), int(following)
        elif int(offset) >= 0:
            earlier = sum(chunk.offset < int(offset) for chunk in self._live.chunks)
            self._since = self._next = self._live.oldest + earlier

    async def parts(self) -> AsyncGenerator[Part, None]:
        topic, seen, is_last = self._broker.topic(self._thread), -1, False
        while not is_last:
            news, chunks, has_more = topic.event, list[Logged](), False
            is_closed = self._broker.is_closed
            if seen != topic.logged and not self._is_level():
                seen = topic.logged
                chunks, has_more, is_last = await self._broker.blocking(self._read)
            for chunk in chunks:
                for part in self._unlogged(chunk.position[0] - 1):
                    yield part
                self._position = chunk.position
                if not self._was_streamed(chunk):
                    yield self._part(*chunk[1:])
            for part in self._unlogged(self._projection.offset if self._projection else -1):
                yield part
            if has_more:
                seen = -1
            elif not is_last:
                if is_closed:
                    raise shutting_down(self._id)
                await news.wait()

    def _is_level(self) -> bool:
        """Whether the run is under way here, and has logged nothing that was not read."""
        return self._projection is not None and self._projection.offset == self._live.offset

    def _read(self) -> tuple[list[Logged], bool, bool]:
        """The next page's chunks; whether more is there to read; and whether the run ends here."""
        # While the run is under way here, an event waits for the live chunks before it.
        repository, run, end = self._queues.repository, self._run, self._live.offset
        if end is None:
            run = find(self._queues, self._thread, self._id)
            end = None if run.settled is None else run.settled.last
        if run.settled is not None and end is None:
            return [], False, True
        if self._projection is None:
            self._projection = repository.project(self._thread, run.after)
        start, chunks = self._projection.offset + 1, list[Logged]()
        stop = start + _PAGE if end is None else min(start + _PAGE, end)
        for row, event, after in repository.scan(self._thread, start, stop, onto=self._projection):
            self._projection = after
            if self._progress.see(row.offset, event):
                made = self._reader.chunks(event, after, self._position[0])
                chunks += (chunk for chunk in made if chunk.position > self._position)
        has_more = self._projection.offset == stop != end
        return chunks, has_more, run.settled is not None and not has_more

    def _was_streamed(self, chunk: Logged) -> bool:
        """A message is sent whole, unless this reader has had all of it in pieces."""
        if chunk.mode != "messages":
            return False
        name = message_id(chunk.data[0])
        if self._live.messages.get(name or "", -1) >= self._since:
            return True
        self._whole.add(name)
        return False

    def _unlogged(self, offset: int) -> Iterator[Part]:
        """The live chunks that came before the event after `offset`."""
        live = self._live
        while self._next < live.count:
            if self._next < live.oldest:
                self._since = self._next = live.oldest
                yield self._part("gap", (), {"reason": "expired"})
                continue
            chunk = live.chunks[self._next - live.oldest]
            if chunk.offset > offset:
                return
            self._next += 1
            name = message_id(chunk.data[0]) if chunk.mode == "messages" else None
            if chunk.mode in self._modes and not (name and name in self._whole):
                yield self._part(*chunk[1:])

    def _part(self, mode: str, ns: tuple[str, ...], data: Any) -> Part:
        live = (self._live.epoch, self._since, self._next) if self._next else ()
        return Part(".".join(map(str, (*self._position, *live))), mode, ns, data)

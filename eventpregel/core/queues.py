"""A thread's queue: the runs that were accepted for it, and what became of them.

A running thread takes events from one writer only, yet any process must be able to queue another
run or to cancel this one. So those events go to a second, reserved thread, which is locked only
for the moment of an append. This module folds them. The run itself is logged in the thread proper,
as any other is, with its id as `run_id` in its metadata.
"""

from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple, Self

import attrs

from eventpregel.core import events as ev
from eventpregel.core.values.trees import Tree

RUN_ID: Final = "run_id"


def description_in(event: ev.Body) -> Mapping[str, Tree]:
    """What an event adds to a thread's metadata. Clients look there for its last run's graph."""
    if isinstance(event, ev.RunAccepted):
        return dict.fromkeys(("graph_id", "assistant_id"), event.assistant)
    return event.description if isinstance(event, ev.ThreadDescribed) else ev.EMPTY


class QueuedRun(NamedTuple):
    accepted: ev.RunAccepted
    """With its input unpacked, and dropped once the run is settled."""
    created_at: str
    updated_at: str
    after: int
    """An offset of the thread that comes before all of the run's events."""
    is_cancelling: bool = False
    settled: ev.RunSettled | None = None


@attrs.define
class Queue:
    """A queue as of its event at `offset`."""

    offset: int = -1
    hash: str = ""
    created_at: str = ""
    updated_at: str = ""
    description: Mapping[str, Tree] = ev.EMPTY
    """The metadata of the thread itself."""
    open: list[str] = attrs.Factory(list)
    """The ids of the runs that are not settled, oldest first. Only the first can have begun."""
    _unsettled: dict[str, QueuedRun] = attrs.Factory(dict)
    _count: int = 0
    # An entry of these never changes, so copies share them, and a copy costs nothing for old runs.
    _settled: dict[str, QueuedRun] = attrs.Factory(dict)
    _id_by_number: dict[int, str] = attrs.Factory(dict)
    _id_by_key: dict[tuple[str, str], str] = attrs.Factory(dict)

    def copy(self) -> Self:
        return attrs.evolve(self, open=list(self.open), unsettled=dict(self._unsettled))

    def __getitem__(self, run_id: str) -> QueuedRun:
        return self._unsettled.get(run_id) or self._settled[run_id]

    def get(self, run_id: str) -> QueuedRun | None:
        return self._unsettled.get(run_id) or self._settled.get(run_id)

    def with_key(self, key: str, actor: Tree) -> QueuedRun | None:
        """The run that this actor started with this idempotency key."""
        return self.get(self._id_by_key.get((key, repr(actor)), ""))

    def newest_first(self) -> Iterator[QueuedRun]:
        return (self[self._id_by_number[number]] for number in reversed(range(self._count)))

    def fold(self, event: ev.Body, at: str) -> None:
        self.created_at, self.updated_at = self.created_at or at, at
        self.description = {**self.description, **description_in(event)}
        unsettled = self._unsettled
        match event:
            case ev.RunAccepted():
                unsettled[event.id] = QueuedRun(event, at, at, event.after)
                self.open.append(event.id)
                self._id_by_number[self._count] = event.id
                self._count += 1
                if event.key:
                    self._id_by_key[event.key, repr(event.metadata.get("actor"))] = event.id
            case ev.CancelRequested():
                unsettled[event.id] = unsettled[event.id]._replace(is_cancelling=True)
            case ev.RunSettled():
                run = unsettled.pop(event.id)
                run = run._replace(accepted=attrs.evolve(run.accepted, input=None))
                self._settled[event.id] = run._replace(updated_at=at, settled=event)
                self.open.remove(event.id)
                if event.last is not None:
                    for other in self.open:
                        unsettled[other] = unsettled[other]._replace(after=event.last)


@attrs.define
class Progress:
    """How far an accepted run has come, by the events of its thread."""

    id: str
    last: int | None = None
    """The offset of its latest event, once it has begun."""
    ended: ev.RunEnded | None = None
    """How it ended for good. A cancellation is not final: a shutdown causes one too."""
    restarts: int = 0
    """How often it has been taken up again since its last barrier."""

    def see(self, offset: int, event: ev.Body) -> bool:
        """Take note of the thread's next event. True if it belongs to the run."""
        if self.ended is not None:
            return False
        is_root = not getattr(event, "ns", "")
        if isinstance(event, ev.RunStarted) and is_root:
            is_own = event.metadata.get(RUN_ID) == self.id
            if self.last is None:
                self.last = offset if is_own else None
                return is_own
            if not (is_own or event.mode == "continue"):
                return self._replaced()
            self.restarts += 1
        elif self.last is None:
            return False
        elif isinstance(event, ev.StateEdited | ev.Branched):
            return self._replaced()
        elif isinstance(event, ev.VersionsBumped):
            self.restarts = 0
        elif isinstance(event, ev.RunEnded) and is_root and event.status != "cancelled":
            self.ended = event
        self.last = offset
        return True

    def _replaced(self) -> bool:
        """While no process had the run, somebody gave its thread another future."""
        self.ended = ev.RunEnded("", "cancelled")
        return False

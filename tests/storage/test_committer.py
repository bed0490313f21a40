import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from eventpregel.core.errors import LogBusyError, LogError
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.committer import Committer
from eventpregel.log.connect import connect
from eventpregel.log.database import Batch
from tests.storage.support import chained, child, eventually, needs_fork


class Watched:
    """A database that notes each write, and lets a test hold it up or make it fail."""

    def __init__(self, database):
        self._database, self.writes = database, []
        self.entered, self.gate = threading.Event(), threading.Event()
        self.gate.set()
        self.failure = None

    def __getattr__(self, name):
        return getattr(self._database, name)

    def write(self, batches):
        self.writes.append((len(batches), threading.current_thread()))
        self.entered.set()
        assert self.gate.wait(30)
        if self.failure:
            raise self.failure
        self._database.write(batches)


@pytest.fixture
def watched(memory):
    return Watched(memory)


def queue(committer, db, thread, rows=None):
    return committer.enqueue(Batch(db.lock(thread), rows or chained(thread, 2)))


def test_the_waiter_writes_everything_queued_itself(watched):
    committer = Committer(watched)
    tickets = [queue(committer, watched, name) for name in "abc"]
    assert not watched.writes
    committer.wait(tickets[0])
    committer.wait(tickets[0])
    assert watched.writes == [(3, threading.current_thread())]
    assert [(ticket.done, ticket.error) for ticket in tickets] == [(True, None)] * 3


def test_a_bad_batch_fails_alone(db):
    committer = Committer(db)
    tickets = {name: queue(committer, db, name) for name in "abc"}
    bad = queue(committer, db, "bad", chained("bad", 3)[1:])
    tickets |= {name: queue(committer, db, name) for name in "de"}
    for _ in range(2):
        with pytest.raises(LogError, match="do not follow"):
            committer.wait(bad)
    assert list(db.threads()) == list("abcde")
    assert all(ticket.done and not ticket.error for ticket in tickets.values())


def test_a_busy_database_is_waited_for_once(watched):
    committer, watched.failure = Committer(watched), LogBusyError("busy")
    tickets = [queue(committer, watched, name) for name in "abcd"]
    with pytest.raises(LogBusyError):
        committer.wait(tickets[-1])
    assert len(watched.writes) == 1


def test_many_threads_keep_their_order(db):
    committer = Committer(db)

    def work(name):
        lease = db.lock(name)
        for row in chained(name, 50):
            ticket = committer.enqueue(Batch(lease, [row]))
            (committer.start if row[1] % 5 else committer.wait)(ticket)
        committer.wait(ticket)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, "abcdefgh"))
    committer.close()
    assert verify(db).events == 400


def test_the_background_writer_ends_by_itself(watched):
    committer = Committer(watched)
    for name in "ab":
        ticket = queue(committer, watched, name)
        committer.start(ticket)
        eventually(lambda: ticket.done)  # noqa: B023
        watched.writes[-1][1].join(30)
        assert not watched.writes[-1][1].is_alive()


def test_async_waiters_share_a_commit_and_a_wakeup_and_survive_cancellation(watched):
    async def main():
        loop, wakeups = asyncio.get_running_loop(), []
        call = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *a, **k: (wakeups.append(1), call(*a, **k))[1]
        committer.start(queue(committer, watched, "first"))
        assert watched.entered.wait(30)
        tickets = [queue(committer, watched, str(n)) for n in range(50)]
        tasks = [asyncio.create_task(committer.until(ticket)) for ticket in tickets]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        watched.gate.set()
        await asyncio.gather(*tasks)
        assert len(wakeups) == 1
        with pytest.raises(LogError, match="do not follow"):
            await committer.until(queue(committer, watched, "bad", chained("bad", 2)[1:]))

    committer = Committer(watched)
    watched.gate.clear()
    asyncio.run(main())
    assert [size for size, _ in watched.writes] == [1, 50, 1]
    assert len(list(watched.threads())) == 51


def test_a_closed_loop_does_not_stop_the_writer(watched):
    async def abandon():
        task = asyncio.create_task(committer.until(queue(committer, watched, "a")))
        await asyncio.sleep(0)
        assert not task.done()

    committer = Committer(watched)
    watched.gate.clear()
    asyncio.run(abandon())
    watched.gate.set()
    asyncio.run(committer.until(queue(committer, watched, "b")))
    assert list(watched.threads()) == ["a", "b"]


def test_close_writes_what_is_queued(memory):
    committer = Committer(memory)
    queue(committer, memory, "a")
    committer.close()
    assert list(memory.threads()) == ["a"]
    with pytest.raises(LogError, match="is closed"):
        queue(committer, memory, "b")


@pytest.mark.parametrize("events", [2, 20])
def test_ctrl_c_at_any_call_loses_and_doubles_nothing(path, events):
    """Python runs signal handlers as a function starts and as a C call returns: try each."""

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(calls) == nth:
            raise KeyboardInterrupt

    with closing(connect(path, fsync=False, timeout=1)) as db, ThreadPoolExecutor(1) as pool:
        committer = Committer(db)
        for nth in itertools.count():
            calls = itertools.count()
            ticket = queue(committer, db, str(nth), chained(str(nth), events))
            try:
                sys.setprofile(interrupt)
                committer.wait(ticket)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                pool.submit(committer.wait, ticket).result(30)
                assert list(db.read(str(nth))) == ticket.batch.rows
        assert nth > 30


@needs_fork
def test_a_forked_child_does_not_write_its_parents_queue(path):
    def work(pipe):
        with pytest.raises(LogError, match="forked"):
            committer.wait(inherited)
        asyncio.run(committer.until(queue(committer, db, "child")))
        pipe.send(list(db.threads()))

    with closing(connect(path)) as db:
        committer = Committer(db)
        asyncio.run(committer.until(queue(committer, db, "before")))
        inherited = queue(committer, db, "parent")
        with child(work) as (pipe, _):
            assert pipe.recv() == ["before", "child"]
        committer.wait(inherited)
        assert verify(db).threads == 3

"""What every database does."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from eventpregel.core.errors import LogBusyError, LogError, ThreadBusyError, UnknownThreadError
from eventpregel.log import sql
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import DELETIONS, SNAPSHOTS_KEPT, Batch, Snapshot
from tests.storage.support import (
    branch,
    chained,
    child,
    erase,
    eventually,
    grow,
    needs_fork,
    pointer,
    write,
)


def test_rows_come_back_as_written(db):
    rows = grow(db, "é ?'%s", ['{"z":1e+16,  "a":"\\u0000 😀"}', {"b": 2}])
    assert list(db.read("é ?'%s")) == rows
    assert db.head("é ?'%s") == rows[-1]
    assert (db.head("other"), list(db.read("other"))) == (None, [])


def test_reads_take_any_range_in_either_direction(db):
    rows = grow(db, "t", 1500)
    for start, stop in [(0, None), (0, 15), (0, 16), (7, 7), (100, 1400), (9, 3), (-5, 2**70)]:
        wanted = rows[max(start, 0) : None if stop is None else stop + 1]
        assert list(db.read("t", start, stop)) == wanted
        assert list(db.read("t", start, stop, reverse=True)) == wanted[::-1]
    assert list(db.read("t", 2**70)) == []


def test_reads_filter_by_kind(db):
    first = grow(db, "t", 3)
    branches = [branch(db, "t", row) for row in first]
    ended = grow(db, "t", 2, "run_ended")
    assert list(db.read("t", kind="branched", reverse=True)) == branches[::-1]
    assert list(db.read("t", 0, 4, kind="branched")) == branches[:2]
    assert list(db.read("t", kind="run_ended")) == ended


def test_pages_are_bounded_in_bytes(db, monkeypatch):
    rows = grow(db, "t", [{"text": "x" * (sql.PAGE_BYTES // 3)}] * 8)
    sizes, page = [], db._page

    def spy(*arguments):
        found = page(*arguments)
        sizes.append(len(found[0]))
        return found

    monkeypatch.setattr(db, "_page", spy)
    assert list(db.read("t")) == rows
    assert list(db.read("t", reverse=True)) == rows[::-1]
    assert sizes == [3, 3, 2] * 2


def test_a_half_read_thread_blocks_nothing(db):
    grow(db, "t", 40)
    reading = db.read("t")
    next(reading)
    grow(db, "t", 1)
    assert len(list(reading)) == 40


def test_threads_are_listed_in_code_point_order(db):
    names = ["b", "B", "a b", "é", "!", "😀", *(f"t{n}" for n in range(1100))]
    with db.transaction() as execute:
        db.append(execute, [row for name in [*names, DELETIONS] for row in chained(name, 2)])
    assert list(db.threads()) == sorted(names)


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize("start", [0, 2, 4])
def test_a_batch_off_the_head_fails_the_whole_write(db, start, size):
    rows = chained("t", 50)
    write(db, rows[:3])
    good, bad = Batch(db.lock("u"), chained("u", 2)), Batch(db.lock("t"), rows[start:][:size])
    with pytest.raises(LogError, match="do not follow"):
        db.write([good, bad])
    assert (list(db.read("t")), db.head("u")) == (rows[:3], None)
    db.write([good, bad._replace(rows=rows[3:5]), bad._replace(rows=rows[5:])])
    assert list(db.read("t")) == rows


@pytest.mark.parametrize("statement", ["UPDATE events SET kind = 'x'", "DELETE FROM events"])
def test_events_are_append_only_even_after_a_deletion(db, statement):
    rows = grow(db, "t", 2)
    grow(db, "gone", 1)
    erase(db, "gone")
    with pytest.raises(LogError, match="append-only"), db.transaction() as execute:
        execute(statement)
    assert list(db.read("t")) == rows


def test_a_fork_needs_its_very_source_event(db):
    source = grow(db, "t", 2)[1]
    erase(db, "t")
    grow(db, "t", [{"other": 1}, {"other": 2}])
    with pytest.raises(UnknownThreadError, match="no longer in the log"):
        grow(db, "fork", [pointer(source)], "branched")
    assert db.head("fork") is None


def test_a_snapshot_stays_for_good_once_enough_events_lie_before_it(db):
    rows = chained("t", 40)
    for row in rows:
        write(db, [row], Snapshot("t", row[1], row[5], "x" * 160, "sum"))
    assert [each.offset for each in db.snapshots("t")] == [39, 38, 37, 30, 20, 10]


def test_of_heavy_snapshots_only_the_newest_are_kept(db):
    other = Snapshot("u", 0, "h", "body", "sum")
    write(db, chained("u", 1), other)
    rows = chained("t", 6)
    snapshots = [Snapshot("t", row[1], row[5], f"body {row[1]}" * 99, "sum") for row in rows]
    for row, snapshot in zip(rows, snapshots, strict=True):
        write(db, [row], snapshot)
    write(db, [], snapshots[5])
    assert list(db.snapshots("t")) == snapshots[::-1][:SNAPSHOTS_KEPT]
    assert [db.snapshot("t", at) for at in (2, 4, 99)] == [None, snapshots[4], snapshots[5]]
    assert db.snapshot("u", 0) == other


def test_the_snapshots_table_is_disposable(location):
    with closing(connect(location)) as db:
        rows = grow(db, "t", 1)
        with db.transaction() as execute:
            execute("DROP TABLE snapshots")
        assert db.snapshot("t", 0) is None
    with closing(connect(location)) as db:
        write(db, [], Snapshot("t", 0, rows[0][5], "body", "sum"))
        assert db.snapshot("t", 0).body == "body"


def test_a_thread_has_one_lease_at_a_time(db):
    lease = db.lock("t")
    assert (db.is_locked("t"), db.is_locked("u")) == (True, False)
    with pytest.raises(ThreadBusyError, match="'t'"):
        db.lock("t")
    lease.release()
    successor = db.lock("t")
    lease.release()
    assert db.is_locked("t")
    for wrong in (Batch(lease, chained("t", 1)), Batch(successor, chained("u", 1))):
        with pytest.raises(LogError, match="no longer holds"):
            db.write([wrong])
    del successor, wrong
    gc.collect()
    assert not db.is_locked("t")


@pytest.mark.parametrize("name", [DELETIONS, "a\0b", "a\udc80"])
def test_unstorable_names_are_refused(db, name):
    with pytest.raises(LogError, match="thread name"):
        db.lock(name)


def test_other_tables_can_share_the_database(db):
    assert not db.has_table("notes")
    with db.transaction() as execute:
        execute("CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT)")
        execute("INSERT INTO notes VALUES (?, '100%?')", ("a",))
    with suppress(KeyError), db.transaction() as execute:
        execute("DELETE FROM notes")
        raise KeyError
    assert db.has_table("notes")
    assert db.query("SELECT value FROM notes WHERE key = ?", ("a",)) == [("100%?",)]


def test_threads_share_a_database(db):
    def work(name):
        for _ in range(20):
            assert grow(db, name, 2)[-1] == db.head(name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, "abcdefgh"))
    assert (verify(db).ok, verify(db).events) == (True, 320)


def test_use_after_close_is_an_error(db):
    batch = Batch(db.lock("t"), chained("t", 1))
    db.close()
    db.close()
    for use in (db.head, db.lock, db.is_locked, lambda _: db.write([batch]), db.has_table):
        with pytest.raises(LogError, match="is closed"):
            use("t")
    batch.lease.release()


def test_two_databases_in_one_process_exclude_each_other(location):
    with closing(connect(location)) as one, closing(connect(location)) as two:
        held, kept = one.lock("t"), two.lock("u")
        with pytest.raises(ThreadBusyError):
            two.lock("t")
        one.close()
        successor = two.lock("t")
        held.release()
        assert [two.is_locked(lease.thread) for lease in (successor, kept)] == [True, True]


def test_readonly_sees_commits_and_locks_but_cannot_write(location):
    with closing(connect(location)) as db, closing(connect(location, readonly=True)) as reader:
        assert reader.head("t") is None
        assert grow(db, "t", 2) == list(reader.read("t"))
        lease = db.lock("t")
        assert reader.is_locked("t")
        lease.release()
        assert not reader.is_locked("t")
        with pytest.raises(LogError, match="read-only"):
            reader.lock("t")


def test_reads_do_not_wait_for_a_writer(location):
    with closing(connect(location)) as db, ThreadPoolExecutor(1) as pool:
        rows = grow(db, "t", 1)
        with db.transaction() as execute:
            db.append(execute, chained("t", 1, rows[0]))
            assert pool.submit(db.head, "t").result(30) == rows[0]


def test_a_held_write_lock_times_out_and_then_the_log_goes_on(location):
    with closing(connect(location)) as holder, closing(connect(location, timeout=0.05)) as db:
        with ThreadPoolExecutor(1) as pool, holder.transaction() as execute:
            holder.append(execute, chained("t", 1))
            with pytest.raises(LogBusyError, match=r"more than 0\.05 s"):
                pool.submit(grow, db, "t", 1).result()
        assert grow(db, "t", 1)[0][1] == 1


@needs_fork
def test_a_lock_dies_with_its_process_even_if_that_has_children(location):
    def hold(pipe):
        db = connect(location)
        lease = db.lock("t")
        if os.fork() == 0:
            pipe.send("held")
            pipe.poll(40)  # Nobody can kill this orphan, so it ends by itself.
            os._exit(0)
        threading.Event().wait()
        lease.release()

    with closing(connect(location)) as db, child(hold) as (pipe, process):
        assert pipe.recv() == "held"
        assert db.is_locked("t")
        with pytest.raises(ThreadBusyError):
            db.lock("t")
        process.kill()
        eventually(lambda: not db.is_locked("t"))
        db.lock("t").release()
        pipe.send("done")


@needs_fork
def test_looking_never_makes_a_lock_fail(location):
    def look(pipe):
        db = connect(location, readonly=True)
        while not db.is_locked("t"):
            pass
        pipe.send("seen")
        while True:
            db.is_locked("t")

    with closing(connect(location)) as db:
        lease = db.lock("t")
        with child(look) as (pipe, _):
            assert pipe.recv() == "seen"
            lease.release()
            for _ in range(1000):
                db.lock("t").release()


@needs_fork
def test_a_forked_worker_goes_on_after_its_parent_has_closed(location):
    def work(pipe):
        with pytest.raises(LogError, match="no longer holds"):
            db.write([Batch(lease, chained("held", 1))])
        lease.release()
        with pytest.raises(ThreadBusyError):
            db.lock("held")
        pipe.send(grow(db, "t", 1))
        pipe.recv()
        pipe.send(grow(db, "t", 1))

    db = connect(location)
    rows, lease = grow(db, "t", 1), db.lock("held")
    with child(work) as (pipe, _):
        rows += pipe.recv()
        db.write([Batch(lease, chained("held", 1))])
        db.close()
        pipe.send("closed")
        rows += pipe.recv()
    with closing(connect(location)) as db:
        assert list(db.read("t")) == rows


@needs_fork
def test_eight_processes_create_one_log_and_race_for_one_thread(location):
    def work(pipe, name):
        pipe.recv()
        won = 0
        with closing(connect(location, fsync=False)) as db:
            for n in range(25):
                grow(db, f"{name}-{n}", 3)
                with suppress(ThreadBusyError):
                    lease = db.lock("shared")
                    db.write([Batch(lease, chained("shared", 1, db.head("shared")))])
                    lease.release()
                    won += 1
        pipe.send(won)

    with ExitStack() as stack:
        pipes = [stack.enter_context(child(work, name))[0] for name in range(8)]
        for pipe in pipes:
            pipe.send("go")
        won = sum(pipe.recv() for pipe in pipes)
    with closing(connect(location)) as db:
        result = verify(db)
    assert (result.ok, result.threads, result.events) == (True, 201, 600 + won)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts descriptors")
@pytest.mark.parametrize("close", [True, False])
def test_nothing_is_left_open(location, close):
    def use():
        db = connect(location, fsync=False)
        grow(db, "t", 1)
        before = len(os.listdir("/dev/fd"))
        leases = [db.lock(str(n)) for n in range(100)]
        assert len(os.listdir("/dev/fd")) < before + len(leases) // 10
        if close:
            db.close()

    gc.collect()
    descriptors, threads = len(os.listdir("/dev/fd")), threading.active_count()
    for _ in range(3):
        use()
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert threading.active_count() <= threads

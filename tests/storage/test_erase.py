import asyncio
import io
import json
import random
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from eventpregel import EventLog
from eventpregel.core.errors import LogError, ThreadBusyError
from eventpregel.log import sql
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.admin.retention import erase as erasing
from eventpregel.log.admin.retention.erase import delete_threads
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import DELETIONS, Snapshot
from eventpregel.log.sqlite import database as sqlite
from tests.storage.support import branch, chained, child, erase, grow, needs_fork, write
from tests.support import database_of


def test_a_deletion_leaves_a_record_and_frees_the_name(db):
    rows, kept = chained("t", 3), grow(db, "kept", 2)
    write(db, rows, Snapshot("t", 2, rows[2][5], "body", "sum"))
    assert erase(db, "t") == ["t"]
    assert erase(db, "t") == []
    [(_, offset, kind, at, payload, _)] = db.read(DELETIONS)
    assert (offset, kind) == (0, "thread_deleted")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00", at)
    assert json.loads(payload) == {"name": "t", "last_offset": 2, "last_hash": rows[2][5]}
    assert (list(db.threads()), list(db.read("kept"))) == (["kept"], kept)
    assert list(db.snapshots("t")) == []
    assert grow(db, "t", 1)[0][1] == 0
    assert verify(db)


def test_a_deletion_records_who_and_why_for_each_thread():
    with EventLog() as log:
        db = database_of(log)
        branch(db, "fork", grow(db, "t", 1)[0])
        grow(db, "u", 1)
        grow(db, "v", 1)
        log.delete_thread("t", forks=True, actor="ann", reason="request 17")
        asyncio.run(log.adelete_thread("u", actor="bo", reason="expired"))
        log.delete_thread("v")
        assert [(each.name, each.actor, each.reason) for each in log.deletions()] == [
            ("t", "ann", "request 17"),
            ("fork", "ann", "request 17"),
            ("u", "bo", "expired"),
            ("v", None, None),
        ]


@pytest.mark.parametrize("field", ["actor", "reason"])
@pytest.mark.parametrize(("value", "error"), [(7, TypeError), ("\udc80", LogError)])
def test_nothing_goes_if_who_or_why_cannot_be_recorded(memory, field, value, error):
    grow(memory, "t", 1)
    with pytest.raises(error, match=field):
        erase(memory, "t", **{field: value})
    assert list(memory.threads()) == ["t"]


@pytest.mark.parametrize("erased", ["root", "fork"])
def test_an_erased_thread_is_imported_only_by_force_and_its_record_stays(db, erased):
    branch(db, "fork", grow(db, "root", 2)[0])
    export(db, "fork", file := io.StringIO())
    erase(db, erased, forks=True, actor="ann", reason="request 17")
    left, record = list(db.threads()), list(db.read(DELETIONS))
    with pytest.raises(LogError, match=rf"'{erased}' was deleted.*'ann'.*request 17.*force=True"):
        load(db, io.StringIO(file.getvalue()))
    assert list(db.threads()) == left
    assert load(db, io.StringIO(file.getvalue()), force=True) == ["root", "fork"]
    assert (list(db.threads()), list(db.read(DELETIONS))) == (["fork", "root"], record)
    assert load(db, io.StringIO(file.getvalue())) == ["root", "fork"]  # It adds nothing.


def test_forks_go_only_when_told(db):
    root = grow(db, "root", 2)
    branch(db, "root", root[0])
    branch(db, "grandchild", branch(db, "child", root[1]))
    branch(db, "sibling", root[0])
    with pytest.raises(LogError, match=r"'child', 'sibling', 'grandchild'.*forks=True"):
        erase(db, "root")
    assert erase(db, "sibling") == ["sibling"]
    assert erase(db, "root", forks=True) == ["root", "child", "grandchild"]
    assert list(db.threads()) == []
    assert (verify(db).ok, verify(db).events) == (True, 4)


@pytest.mark.parametrize("running", ["root", "child"])
def test_nothing_goes_while_any_of_them_runs(db, running):
    branch(db, "child", grow(db, "root", 1)[0])
    lease = db.lock(running)
    with pytest.raises(ThreadBusyError, match=running):
        erase(db, "root", forks=True)
    assert (list(db.threads()), db.head(DELETIONS)) == (["child", "root"], None)
    lease.release()
    assert erase(db, "root", forks=True) == ["root", "child"]


def test_a_fork_that_races_a_deletion_is_never_orphaned(location, monkeypatch):
    with closing(connect(location)) as db, closing(connect(location)) as other:
        source, remove = grow(db, "t", 1)[0], db.remove

        def fork_meanwhile(execute, thread):
            forking.append(pool.submit(branch, other, "fork", source))
            with suppress(TimeoutError):
                forking[0].result(0.2)
            remove(execute, thread)

        monkeypatch.setattr(db, "remove", fork_meanwhile)
        forking = []
        with ThreadPoolExecutor(1) as pool:
            assert erase(db, "t") == ["t"]
        assert "no longer in the log" in str(forking[0].exception())
        assert list(db.threads()) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rewrite_up_to", [2**30, 0], ids=["rewritten", "wiped in place"])
def test_the_bytes_are_gone_from_every_file(path, monkeypatch, rewrite_up_to):
    """Interleaved threads make SQLite move rows between pages, which leaves copies behind."""
    monkeypatch.setattr(sqlite, "LARGEST_REWRITE", rewrite_up_to)
    monkeypatch.setattr(sqlite, "_PAGES_AT_A_TIME", 50)
    draw = random.Random(0)
    threads = [
        chained(str(n), [{"s": f"SECRET{n}" * draw.randrange(1, 90)} for _ in range(300)])
        for n in range(12)
    ]
    turns = [iter(rows) for rows in threads] * 300
    draw.shuffle(turns)
    with closing(connect(path, fsync=False)) as db:
        with db.transaction() as execute:
            db.append(execute, [next(rows) for rows in turns])
        write(db, [], Snapshot("0", 0, "h", "SECRET0" * 5000, "sum"))
        for n in range(2, 10):
            for name in {"0", str(n)}:
                delete_threads(db, [name])
                data = b"".join(file.read_bytes() for file in path.parent.iterdir())
                assert f"SECRET{name}".encode() not in data
        assert b"SECRET11" in data
        assert db.query("PRAGMA integrity_check") == [("ok",)]
        assert verify(db).events == 3 * 300 + 9


@pytest.mark.parametrize("rewrite_up_to", [2**30, 0])
def test_a_reader_that_pins_the_wal_gets_a_warning(path, monkeypatch, rewrite_up_to):
    monkeypatch.setattr(sqlite, "LARGEST_REWRITE", rewrite_up_to)
    with closing(connect(path, timeout=0.05)) as db, closing(sqlite3.connect(path)) as reader:
        grow(db, "t", 3)
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM events").fetchall()
        with pytest.warns(UserWarning, match="another connection still uses the WAL"):
            assert delete_threads(db, ["t"]) == ["t"]


@pytest.mark.parametrize("writer", [0, 1], ids=["the wiper", "another connection"])
def test_no_cached_page_brings_wiped_bytes_back(path, monkeypatch, writer):
    monkeypatch.setattr(sqlite, "LARGEST_REWRITE", 0)
    with closing(connect(path)) as db:
        grow(db, "t", 1)
        [(page,)] = db.query("SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    with open(path, "r+b") as file:  # As SQLite leaves a row that it has moved to another page.
        file.seek((page - 1) * 4096 + 1000)
        file.write(b"SECRET")
    with closing(connect(path)) as db, closing(connect(path)) as other:
        grow([db, other][writer], "t", 1)
        assert db.scrub() is None
        grow([db, other][writer], "t", 1)
        assert b"SECRET" not in b"".join(file.read_bytes() for file in path.parent.iterdir())


def test_a_file_with_auto_vacuum_is_rewritten_since_its_maps_look_like_other_pages(
    path, monkeypatch
):
    monkeypatch.setattr(sqlite, "LARGEST_REWRITE", 0)
    connect(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    with closing(connect(path)) as db:
        grow(db, "t", [{"s": "SECRET" * 5000}])
        grow(db, "kept", 1)
        delete_threads(db, ["t"])
        assert db.query("SELECT * FROM pragma_freelist_count") == [(0,)]


@pytest.mark.filterwarnings("error")
def test_a_users_own_tables_stay_as_they_are(path):
    """VACUUM would renumber the first, and lacks the collation of the second."""
    connect(path).close()
    with closing(sqlite3.connect(path, isolation_level=None)) as theirs:
        theirs.create_collation("theirs", lambda a, b: len(a) - len(b))
        theirs.execute("CREATE TABLE notes (body)")
        theirs.execute("CREATE TABLE names (name text COLLATE theirs UNIQUE)")
        like_pages = [(kind, bytes([kind, 0, 0, 0, 1, 15, 0]) * 9000) for kind in (2, 5, 10, 13)]
        theirs.executemany("INSERT INTO notes (rowid, body) VALUES (?, ?)", like_pages)
        with closing(connect(path)) as db:
            grow(db, "t", [{"s": "SECRET"}])
            delete_threads(db, ["t"])
        assert theirs.execute("SELECT rowid, body FROM notes").fetchall() == like_pages
        assert theirs.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert b"SECRET" not in path.read_bytes()


@pytest.mark.parametrize("commits", [False, True])
def test_a_wipe_waits_for_a_program_that_writes_right_after_its_checkpoint(
    path, monkeypatch, commits
):
    connect(path).close()
    with closing(sqlite3.connect(path, isolation_level=None)) as theirs:
        [page] = theirs.execute("SELECT rootpage FROM sqlite_master WHERE name = 'events'")
        theirs.execute("CREATE TABLE notes (body)")
    with open(path, "r+b") as file:
        file.seek((page[0] - 1) * 4096 + 1000)
        file.write(b"SECRET")

    def overtaken_once(*arguments):
        monkeypatch.undo()
        theirs.execute("BEGIN IMMEDIATE")
        theirs.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", chained("t", 1)[0])
        if commits:
            theirs.commit()
        try:
            return db._wipe_in_turn(*arguments)
        finally:
            theirs.commit()

    with closing(connect(path)) as db, closing(sqlite3.connect(path)) as theirs:
        monkeypatch.setattr(db, "_wipe_in_turn", overtaken_once)
        assert db.scrub() is None
        assert verify(db).events == 1
    assert b"SECRET" not in path.read_bytes()


@needs_fork
@pytest.mark.filterwarnings("error::UserWarning")
def test_threads_keep_running_while_many_go_and_the_file_is_wiped(path, monkeypatch):
    monkeypatch.setattr(sqlite, "LARGEST_REWRITE", 0)
    monkeypatch.setattr(sqlite, "_PAGES_AT_A_TIME", 4)
    monkeypatch.setattr(erasing, "BATCH", 10)
    threads = [chained(str(n), [{"s": f"<{n % 2}>" * (n + 9)}] * 9) for n in range(120)]

    def keep_writing(pipe):
        with closing(connect(path, fsync=False)) as own:
            pipe.send("ready")
            while not pipe.poll(0.001):
                last = grow(own, "live", [{"s": "x" * 500}])[0]
            pipe.send(last.offset)

    with closing(connect(path, fsync=False)) as db:
        with db.transaction() as execute:
            db.append(execute, [row for rows in zip(*threads, strict=True) for row in rows])
        with child(keep_writing) as (pipe, _):
            pipe.recv()
            for start in 1, 3:
                delete_threads(db, map(str, range(start, 120, 4)))
            pipe.send("stop")
            last = pipe.recv()
        assert b"<1>" not in b"".join(file.read_bytes() for file in path.parent.iterdir())
        assert db.query("PRAGMA integrity_check") == [("ok",)]
        assert (verify(db).ok, verify(db).events) == (True, 60 * 9 + 60 + last + 1)


def test_many_threads_go_with_one_wipe_or_none_goes(db, monkeypatch):
    monkeypatch.setattr(erasing, "BATCH", 2)
    monkeypatch.setattr(db, "scrub", lambda: wipes.append(1))
    wipes, names = [], ["a", "b", "c", "d", "kept"]
    for name in names:
        grow(db, name, 1)
    branch(db, "fork", db.head("d"))
    with pytest.raises(LogError, match="'d' while forks depend on it: 'fork'"):
        delete_threads(db, "abcd")
    wanted = ["a", "nobody", "b", "a", "d", "c", "fork"]
    lease = db.lock("c")
    with pytest.raises(ThreadBusyError, match="'c'"):
        delete_threads(db, wanted)
    lease.release()
    planned = delete_threads(db, wanted, dry_run=True)
    assert (len(list(db.threads())), db.head(DELETIONS), wipes) == (6, None, [])
    assert delete_threads(db, wanted) == planned == ["a", "b", "d", "fork", "c"]
    assert (list(db.threads()), wipes, verify(db).events) == (["kept"], [1], 6)


def test_the_forks_are_looked_at_no_more_often_when_there_are_ten_times_as_many(monkeypatch):
    monkeypatch.setattr(erasing, "BATCH", 2)
    monkeypatch.setattr(erasing, "_FORKS_A_THREAD", 2)
    monkeypatch.setattr(sql, "forks", lambda run, forks=sql.forks: looks.append(1) or forks(run))
    counts = []
    for size in 4, 40:
        with closing(connect(None)) as db:
            for n in range(size):
                branch(db, f"fork {n}", grow(db, str(n), 1)[0])
            looks = []
            assert len(delete_threads(db, map(str, range(size)), forks=True)) == 2 * size
        counts.append(len(looks))
    assert counts[0] == counts[1]


def test_a_deletion_that_was_killed_before_its_wipe_is_finished_by_another(path, monkeypatch):
    with closing(connect(path)) as db:
        grow(db, "t", [{"s": "SECRET"}])
        with monkeypatch.context() as patch:
            patch.setattr(db, "scrub", lambda: None)
            delete_threads(db, ["t"])
        for is_left in True, False:
            assert any(b"SECRET" in file.read_bytes() for file in path.parent.iterdir()) == is_left
            assert delete_threads(db, ["t"]) == []


def test_one_name_is_not_taken_for_a_list_of_its_letters():
    with EventLog() as log:
        grow(database_of(log), "a", 1)
        with pytest.raises(TypeError, match="a list of threads"):
            log.delete_threads("ab")
        assert log.threads() == ["a"]

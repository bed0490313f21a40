"""The log as a file: what can be wrong with it, and what must be left alone."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from eventpregel.core.errors import CorruptLogError, LogBusyError, LogError, ThreadBusyError
from eventpregel.log import sql
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import Batch
from tests.storage.support import branch, chained, child, grow, needs_fork


def make_log(path, events=200):
    with closing(connect(path, fsync=False)) as db:
        return grow(db, "t", events)


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def cut(size):
    def damage(path):
        make_log(path)
        path.write_bytes(path.read_bytes()[:size])

    return damage


def newer(path):
    make_log(path)
    run_sql(path, "PRAGMA user_version = 3")


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("name,amount\n" * 100), "not an eventpregel log"),
        (lambda path: path.write_text("\n"), "not an eventpregel log"),
        (lambda path: run_sql(path, "CREATE TABLE events (x)"), "not an eventpregel log"),
        (lambda path: run_sql(path, "PRAGMA application_id = 7"), "not an eventpregel log"),
        (lambda p: run_sql(p, "PRAGMA journal_mode=WAL; CREATE TABLE x(y)"), "not an eventpregel"),
        (newer, "format version 3.*Upgrade"),
        *[(cut(size), "truncated") for size in (50, 100, 4096, 20_000, -4096, -1)],
    ],
)
def test_a_wrong_file_is_refused_untouched(path, make, message, readonly):
    make(path)
    before = contents(path.parent)
    with pytest.raises(LogError, match=message) as caught:
        connect(path, readonly=readonly)
    assert str(path) in str(caught.value)
    assert contents(path.parent) == before


def test_wrong_places_are_named_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for location, message in [
        (tmp_path / "no" / "log.db", "folder .* does not exist"),
        (tmp_path, "is a folder"),
        ("", "path is empty"),
        ("a\0b", "null"),
        ("mysql://me:secret@host/db", "mysql: URL"),
        ("postgresql:/me:secret@host", "postgresql: URL"),
        ("host=h password=secret", "as a URL"),
    ]:
        with pytest.raises(LogError, match=message) as caught:
            connect(location)
        assert "secret" not in str(caught.value)
    with pytest.raises(LogError, match="does not exist"):
        connect("log.db", readonly=True)
    assert contents(tmp_path) == {}


def test_a_path_is_just_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a b#%41é.db"
    (tmp_path / name).touch()
    with closing(connect(name)) as db:
        monkeypatch.chdir(tmp_path.parent)
        rows = grow(db, "t", 1)
    with closing(connect(tmp_path / name, readonly=True)) as db:
        assert list(db.read("t")) == rows


def test_readonly_leaves_no_trace_and_follows_writers_that_come_and_go(path):
    rows = make_log(path, 1)
    os.unlink(f"{path}-lock")
    os.utime(path, (0, 0))
    before = contents(path.parent)
    with closing(connect(path, readonly=True)) as reader:
        assert (list(reader.read("t")), reader.is_locked("t")) == (rows, False)
        assert contents(path.parent) == before
        for _ in range(5):
            assert make_log(path, 1) == [reader.head("t")]
        with closing(connect(path)) as db:
            assert grow(db, "t", 1) == [reader.head("t")]


def test_a_copy_with_its_wal_reads_without_a_trace(path, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    with closing(connect(path)) as db:
        rows = grow(db, "t", 3)
        for name in ("log.db", "log.db-wal"):
            shutil.copy(tmp_path / name, copy)
    before = contents(copy)
    with closing(connect(copy / "log.db", readonly=True)) as reader:
        assert list(reader.read("t")) == rows
    assert contents(copy) == before


@needs_fork
@pytest.mark.parametrize(("file", "folder"), [(0o444, 0o777), (0o666, 0o555), (0o444, 0o555)])
def test_a_read_only_file_or_folder_reads_but_refuses_writes(file, folder):

    def attempt(pipe):
        if os.geteuid() == 0:  # Permissions do not bind root.
            os.setuid(65534)
        db = connect(path)
        with pytest.raises(LogError) as caught:
            db.lock("t")
        pipe.send((list(db.read("t")), str(caught.value)))

    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, any user can reach it.
        path = Path(name, "log.db")
        rows = make_log(path, 3)
        before = contents(path.parent)
        path.chmod(file)
        path.parent.chmod(folder)
        with child(attempt) as (pipe, _):
            found, message = pipe.recv()
        assert found == rows
        assert ("file is read-only" if file == 0o444 else "folder is read-only") in message
        assert contents(path.parent) == before


@pytest.mark.parametrize("events", [3, 300])
def test_a_full_disk_loses_nothing_and_the_log_goes_on(path, events):
    with closing(connect(path)) as db:
        rows = grow(db, "t", 3)
        with db.transaction() as execute:
            execute("PRAGMA max_page_count = 1")
        with pytest.raises(LogError, match="disk is full"):
            grow(db, "t", [{"text": "x" * 5000}] * events)
        assert list(db.read("t")) == rows
        with db.transaction() as execute:
            execute("PRAGMA max_page_count = 100000")
        grow(db, "t", 3)
        assert verify(db).events == 6


def test_a_transaction_that_sqlite_rolled_back_cannot_go_on(path):
    def swallow_a_failure(execute):
        execute("PRAGMA max_page_count = 1")
        execute("INSERT INTO notes VALUES ('first')")
        with pytest.raises(LogError, match="disk is full"):
            execute("INSERT INTO notes VALUES (zeroblob(100000))")
        execute("INSERT INTO notes VALUES ('last')")

    with closing(connect(path)) as db:
        with db.transaction() as execute:
            execute("CREATE TABLE notes (text)")
        with pytest.raises(LogError, match="has ended"), db.transaction() as execute:
            swallow_a_failure(execute)
        assert db.query("SELECT * FROM notes") == []


def test_a_foreign_write_lock_times_out_but_opening_and_reading_work(path):
    rows = make_log(path, 1)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with closing(connect(path, timeout=0.05)) as db:
            with pytest.raises(LogBusyError, match="longer `timeout`"):
                grow(db, "t", 1)
            assert list(db.read("t")) == rows
            other.rollback()
            grow(db, "t", 1)


@pytest.mark.parametrize("values", ["NULL, 't', 0", "1, 'u', 0", "NULL, 't', 9", "NULL, 'u', -1"])
def test_replace_and_gaps_are_refused_to_any_client(path, values):
    make_log(path, 2)
    columns = f"rowid, {sql.COLUMNS}"
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        run_sql(path, f"REPLACE INTO events ({columns}) VALUES ({values}, 'k', 'a', '{{}}', 'h')")


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_locks_hold_through_a_symlink(path, tmp_path):
    (tmp_path / "link.db").symlink_to(path)
    with closing(connect(path)) as db, closing(connect(tmp_path / "link.db")) as linked:
        lease = db.lock("t")
        with pytest.raises(ThreadBusyError):
            linked.lock("t")
        lease.release()


@needs_fork
def test_closing_one_database_keeps_the_locks_of_another(path):
    with closing(connect(path)) as db:
        lease = db.lock("t")
        connect(path).close()
        assert not connect(path, readonly=True).is_locked("u")
        with child(lambda pipe: pipe.send(connect(path).is_locked("t"))) as (pipe, _):
            assert pipe.recv() is True
        lease.release()


@pytest.mark.parametrize("replaced", [False, True])
def test_writing_to_a_log_that_was_removed_is_an_error(path, replaced):
    with closing(connect(path)) as db:
        grow(db, "t", 1)
        for file in path.parent.iterdir():
            file.unlink()
        if replaced:
            make_log(path)
        with pytest.raises(LogError, match="was moved, deleted or replaced"):
            grow(db, "t", 1)


def test_the_format_marks_and_durability(path):
    with closing(connect(path)) as db, db.transaction() as execute:
        pragmas = ["application_id", "user_version", "journal_mode", "synchronous"]
        assert [execute(f"PRAGMA {name}")[0][0] for name in pragmas] == [0x45765067, 2, "wal", 2]


def instructions(db, action):
    """How much work SQLite does, in steps of its virtual machine."""
    steps = []
    db._reader.connection().set_progress_handler(lambda: steps.append(1), 1)
    action()
    db._reader.connection().set_progress_handler(None, 1)
    return len(steps)


def test_lookups_do_not_grow_with_the_thread(memory):
    def look():
        assert len(list(memory.read("t", kind="branched", reverse=True))) == 1
        assert list(memory.threads()) == ["t"]
        assert memory.head("t")

    branch(memory, "t", grow(memory, "t", 2)[0])
    look()
    small = instructions(memory, look)
    grow(memory, "t", 5000)
    assert instructions(memory, look) == small


def test_a_step_dirties_about_two_pages(path):
    with closing(connect(path, fsync=False)) as db:
        lease, rows = db.lock("t"), chained("t", 300)
        before = os.path.getsize(f"{path}-wal")
        for start in range(0, 300, 3):
            db.write([Batch(lease, rows[start : start + 3])])
        assert (os.path.getsize(f"{path}-wal") - before) / 100 < 2.7 * 4096


def test_a_damaged_page_is_a_clear_error(path):
    make_log(path, 2000)
    data = bytearray(path.read_bytes())
    data[20 * 4096 : 24 * 4096] = b"\xff" * 4 * 4096
    path.write_bytes(data)
    with closing(connect(path, readonly=True)) as db:
        with pytest.raises(CorruptLogError, match="damaged"):
            list(db.read("t"))
        assert "damaged part of the file" in str(verify(db))


def test_opening_a_log_imports_nothing_heavy(path):
    make_log(path, 1)
    script = (
        "import sys; from eventpregel.log.connect import connect; connect(sys.argv[1]).head('t');"
        "print({'sqlite_utils', 'psycopg'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"


@pytest.mark.parametrize("fsync", [True, False])
def test_a_sync_reaches_the_drive_on_macos(path, fsync):
    with closing(connect(path, fsync=fsync)) as db, db.transaction() as execute:
        assert execute("PRAGMA fullfsync") == [(fsync,)]
        for run in execute, db.query:
            assert run("PRAGMA checkpoint_fullfsync") == [(1,)]

"""A process reads or copies the files of a log that it has open, which drops its POSIX locks."""

import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

import eventpregel as ep
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import Batch
from eventpregel.log.sqlite import byte_locks
from tests.faults.support import PATIENCE, ROOT, T, chain, marker
from tests.storage.support import chained, grow

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these locks are POSIX's")
needs_ofd = pytest.mark.skipif(not byte_locks.SURVIVE_CLOSE, reason="needs OFD locks")

_VISIT = """import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], timeout=0)
connection.executescript(sys.argv[2])
connection.close()
"""

_OPEN = """import os, sys
from eventpregel.log.sqlite import byte_locks
from eventpregel.log.connect import connect
from tests.storage.support import grow
byte_locks.SURVIVE_CLOSE = {}
db = connect(sys.argv[1], fsync=False, timeout=float(sys.argv[2]))
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live" / "agent.db"


@pytest.fixture
def without_ofd(monkeypatch):
    monkeypatch.setattr(byte_locks, "SURVIVE_CLOSE", False)


@pytest.fixture(params=[pytest.param("OFD", marks=needs_ofd), "POSIX"])
def either_kind(request, monkeypatch):
    monkeypatch.setattr(byte_locks, "SURVIVE_CLOSE", request.param == "OFD")


def visit(path, script="SELECT * FROM sqlite_master"):
    """Another program uses the file, through SQLite alone."""
    subprocess.run([sys.executable, "-c", _VISIT, path, script], check=True)


def keeps_its_wal(path):
    """A visitor that finds no lock takes itself for the last, and deletes the WAL as it leaves."""
    visit(path)
    return os.path.exists(f"{path}-wal")


def command(path, code, timeout=PATIENCE):
    return [sys.executable, "-c", _OPEN.format(byte_locks.SURVIVE_CLOSE) + code, path, str(timeout)]


def elsewhere(path, code, timeout=PATIENCE):
    """All that another process prints when it runs `code` with the log open as `db`."""
    done = subprocess.run(command(path, code, timeout), cwd=ROOT, capture_output=True, text=True)
    return done.stdout + done.stderr


@contextmanager
def meanwhile(path, code):
    """Another process runs `code`, and keeps the log open until the block ends."""
    words = command(path, f"{code}\nprint(flush=True); sys.stdin.read()")
    with subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"\n"
        yield


def copy_folder(path):
    shutil.copytree(path.parent, path.parent.with_name("backup"), dirs_exist_ok=True)


def threads_in(path):
    with closing(connect(path, readonly=True)) as db:
        assert verify(db)
        return list(db.threads())


USES = {
    "replay": lambda app, path: app.replay(path, "t"),
    "load": lambda app, path: ep.EventLog().load(path),
    "export": lambda app, path: app.checkpointer.export("t", path),
    "seal": lambda app, path: ep.EventLog().seal(path),
    "verify": lambda app, path: ep.EventLog().verify(seal=path),
    "open": lambda app, path: ep.EventLog(path, readonly=True).close(),
    "import": lambda app, path: ep.import_langgraph(path, ep.EventLog()),
}


@pytest.mark.usefixtures("either_kind")
@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["own", "symlink", "hard link"])
@pytest.mark.parametrize("use", USES)
def test_a_live_log_given_by_its_path(tmp_path, use, link):
    if use == "import":
        pytest.importorskip("ormsgpack")
    path = given = tmp_path / "agent.db"
    with ep.EventLog(path, fsync=False) as log:
        app = chain(marker("a")).compile(log)
        app.invoke({}, T)
        if link:
            link(path, given := tmp_path / "other name")
        with suppress(ep.LogError):
            USES[use](app, given)
        assert keeps_its_wal(path)


@pytest.mark.usefixtures("either_kind")
def test_a_link_to_the_lock_file_is_refused_and_the_thread_stays_held(tmp_path):
    path, link = tmp_path / "agent.db", tmp_path / "other name"
    look = "import sys, eventpregel as ep; print(ep.status(ep.EventLog(sys.argv[1]), 't').status)"

    def node(state):
        os.link(f"{path}-lock", link)
        with pytest.raises(ep.LogError, match="belongs to a log"):
            log.export("t", link)
        return {"out": subprocess.check_output([sys.executable, "-c", look, path], text=True)}

    with ep.EventLog(path, fsync=False) as log:
        assert chain(node).compile(log).invoke({}, T)["out"] == "running\n"


def test_the_check_can_fail(tmp_path):
    path = tmp_path / "any.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        assert keeps_its_wal(path)
        path.read_bytes()
        assert not keeps_its_wal(path)


@needs_ofd
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm", "-lock", "all"])
def test_a_copy_drops_no_lock_and_loses_no_commit(path, suffix):
    with closing(connect(path)) as db:
        grow(db, "before", 1)
        lease = db.lock("held")
        if suffix == "all":
            copy_folder(path)
        else:
            shutil.copy(f"{path}{suffix}", path.parent.with_name("backup"))
        assert "ThreadBusyError" in elsewhere(path, "grow(db, 'other', 1); db.lock('held')")
        db.write([Batch(lease, chained("held", 1))])
        assert elsewhere(path, "print(*db.threads())") == "before held other\n"
    assert threads_in(path) == ["before", "held", "other"]
    assert not os.path.exists(f"{path}-wal")


@needs_ofd
def test_a_copy_does_not_let_a_newcomer_reset_the_shared_memory(path):
    with closing(connect(path)) as db:
        grow(db, "t", 1)
        with open(f"{path}-shm", "ab") as shm:
            shm.write(b"a reset would cut this off")
        size = os.path.getsize(f"{path}-shm")
        visit(path)
        assert os.path.getsize(f"{path}-shm") == size


@needs_ofd
def test_a_copy_in_mid_query_does_not_change_what_the_query_sees(path):
    def interfere():
        copy_folder(path)
        visit(path, "UPDATE notes SET n = 1; PRAGMA wal_checkpoint(TRUNCATE)")
        return 0

    with closing(connect(path)) as db:
        with db.transaction() as execute:
            execute("CREATE TABLE notes AS SELECT 0 AS n")
        db.scrub()
        db._reader.connection().create_function("interfere", 0, interfere)
        assert db.query("SELECT interfere() UNION ALL SELECT n FROM notes") == [(0,), (0,)]
        assert db.query("SELECT n FROM notes") == [(1,)]
        assert db.scrub() is None


@needs_ofd
def test_a_restored_backup_is_guarded_once_another_process_turns_on_its_wal(path):
    with closing(connect(path)) as db:
        grow(db, "before", 1)
    visit(path, "PRAGMA journal_mode = DELETE")
    with closing(connect(path)) as db:
        assert db.head("other") is None
        with meanwhile(path, "grow(db, 'other', 1)"):
            assert db.head("other")
            copy_folder(path)
        assert keeps_its_wal(path)


@needs_ofd
def test_a_newcomer_waits_for_a_process_that_may_be_deleting_the_wal(path):
    class Closing:
        def close(self):
            copy_folder(path)
            said.append(elsewhere_without_leaving(path, "grow(db, 'other', 1)"))
            connection.close()

    said = []
    with closing(connect(path)) as db:
        grow(db, "t", 1)
        connection, db._writer._connection = db._writer._connection, Closing()
    assert "LogBusyError" in said[0]


@needs_ofd
def test_copies_made_all_the_while_lose_nothing(path):
    def copy():
        for _ in range(100_000):
            with suppress(shutil.Error):
                copy_folder(path)
            if done.wait(0.001):
                return

    work = "for n in range(60): db.close(); db = connect(sys.argv[1]); grow(db, 'other', 5)"
    done, copier = threading.Event(), threading.Thread(target=copy)
    connect(path).close()
    copier.start()
    try:
        with subprocess.Popen(command(path, work), cwd=ROOT) as other:
            for _ in range(60):
                with closing(connect(path)) as db:
                    grow(db, "own", 5)
    finally:
        done.set()
        copier.join()
    with closing(connect(path)) as db:
        assert (other.returncode, verify(db).ok, verify(db).events) == (0, True, 600)


@pytest.mark.usefixtures("either_kind")
def test_a_copy_in_mid_commit_lets_no_other_writer_in(path):
    with meanwhile(path, "db.head('t')"), closing(connect(path)) as db:
        with db.transaction() as execute:
            db.append(execute, chained("own", 1))
            copy_folder(path)
            said = elsewhere_without_leaving(path, "grow(db, 'other', 1)")
        assert "LogBusyError" in said
    assert threads_in(path) == ["own"]


def elsewhere_without_leaving(path, code):
    """Like `elsewhere`, but the process waits for no lock, and dies without closing the log."""
    report = "except Exception as error: print(repr(error), flush=True)"
    return elsewhere(path, f"try: {code}\n{report}\nos._exit(0)", timeout=0)


@pytest.mark.usefixtures("either_kind")
def test_closing_a_log_keeps_the_locks_of_a_connection_of_your_own(path):
    descriptors = len(os.listdir("/dev/fd"))
    with closing(connect(path)) as db:
        grow(db, "t", 1)
        own = sqlite3.connect(path)
        own.execute("SELECT * FROM events").fetchall()
    with closing(own):
        assert keeps_its_wal(path)
    connect(None).close()
    assert len(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.usefixtures("either_kind")
def test_a_process_that_never_closes_its_log_leaves_it_in_one_file(path):
    assert elsewhere(path, "grow(db, 't', 1); db.head('t')") == ""
    assert sorted(os.listdir(path.parent)) == ["agent.db", "agent.db-lock"]


@pytest.mark.usefixtures("without_ofd")
class TestWithoutOfdLocks:
    def test_the_next_commit_takes_the_locks_back(self, path):
        with closing(connect(path)) as db:
            lease, rows = db.lock("t"), chained("t", 1)
            copy_folder(path)
            db.write([Batch(lease, rows)])
            assert "ThreadBusyError" in elsewhere(path, "db.lock('t')")
            assert keeps_its_wal(path)
        assert threads_in(path) == ["t"]

    def test_a_writer_whose_thread_was_taken_appends_nothing(self, path):
        with closing(connect(path)) as db:
            lease = db.lock("t")
            shutil.copy(f"{path}-lock", path.parent.with_name("backup"))
            with meanwhile(path, "lease = db.lock('t')"):
                with pytest.raises(ep.LogError, match="no longer holds"):
                    db.write([Batch(lease, chained("t", 1))])
                assert db.head("t") is None

    @pytest.mark.parametrize("last", ["db.close()", "os._exit(0)"], ids=["closes", "dies"])
    def test_the_log_stops_once_its_wal_is_gone_and_spares_the_next(self, path, last):
        with closing(connect(path)) as db:
            grow(db, "before", 1)
            lease = db.lock("after")
            copy_folder(path)
            assert not keeps_its_wal(path)
            assert elsewhere(path, f"grow(db, 'other', 1); {last}") == ""
            for use in (
                lambda: db.write([Batch(lease, chained("after", 1))]),
                lambda: db.head("other"),
                lambda: grow(connect(path), "after", 1),
            ):
                with pytest.raises(ep.LogError, match="lost its locks"):
                    use()
        with closing(connect(path)) as db:
            grow(db, "again", 1)
        assert threads_in(path) == ["again", "before", "other"]

    def test_a_process_that_closes_in_mid_commit_spares_the_wal(self, path):
        with closing(connect(path)) as db:
            with ExitStack() as other:
                other.enter_context(meanwhile(path, "grow(db, 'other', 1)"))
                with db.transaction() as execute:
                    db.append(execute, chained("own", 1))
                    copy_folder(path)
                    other.close()
            assert os.path.exists(f"{path}-wal")
        assert threads_in(path) == ["other", "own"]

    def test_no_process_opens_the_log_in_mid_commit(self, path):
        with closing(connect(path)) as db, db.transaction() as execute:
            db.append(execute, chained("own", 1))
            copy_folder(path)
            assert "LogBusyError" in elsewhere(path, "", timeout=0)
        assert threads_in(path) == ["own"]

    def test_the_log_stops_once_a_newcomer_has_cut_its_shared_memory(self, path):
        with closing(connect(path)) as db:
            grow(db, "before", 1)
            with open(f"{path}-shm", "ab") as shm:
                shm.write(b"as if the WAL had once been long")
            assert db.head("before")
            copy_folder(path)
            with meanwhile(path, "db.head('t')"), pytest.raises(ep.LogError, match="lost its"):
                db.head("before")
        assert threads_in(path) == ["before"]

    def test_a_transaction_does_not_commit_to_a_wal_that_is_gone(self, path):
        def load():
            with db.transaction() as execute:
                db.append(execute, chained("t", 1))
                copy_folder(path)
                assert not keeps_its_wal(path)

        with closing(connect(path)) as db, pytest.raises(ep.LogError, match="lost its locks"):
            load()
        assert threads_in(path) == []

    def test_a_commit_during_which_the_wal_went_is_not_acknowledged(self, path):
        def interfere(statement):
            db._writer.connection().set_trace_callback(None)
            copy_folder(path)
            visit(path)

        with closing(connect(path)) as db:
            grow(db, "before", 1)
            db._writer.connection().set_trace_callback(interfere)
            with pytest.raises(ep.LogError, match="lost its locks"):
                grow(db, "t", 1)
        assert threads_in(path) == ["before"]

"""No call that takes a path may drop SQLite's locks on a database that this process has open."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

import eventpregel as ep
from tests.faults.support import T, chain, marker

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these locks are POSIX's")

_VISIT = """import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("SELECT * FROM sqlite_master").fetchall()
connection.close()
"""


def keeps_its_wal(path):
    """A visitor that finds no lock takes itself for the last, and deletes the WAL as it leaves."""
    subprocess.run([sys.executable, "-c", _VISIT, path], check=True)
    return os.path.exists(f"{path}-wal")


USES = {
    "replay": lambda app, path: app.replay(path, "t"),
    "load": lambda app, path: ep.EventLog().load(path),
    "export": lambda app, path: app.checkpointer.export("t", path),
    "seal": lambda app, path: ep.EventLog().seal(path),
    "verify": lambda app, path: ep.EventLog().verify(seal=path),
    "open": lambda app, path: ep.EventLog(path, readonly=True).close(),
    "import": lambda app, path: ep.import_langgraph(path, ep.EventLog()),
}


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


def test_the_check_can_fail(tmp_path):
    path = tmp_path / "any.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        assert keeps_its_wal(path)
        path.read_bytes()
        assert not keeps_its_wal(path)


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

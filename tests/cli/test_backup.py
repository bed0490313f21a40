"""`eventpregel backup`."""

import os
import threading
from pathlib import Path

import pytest

from eventpregel import EventLog, LogStore
from eventpregel.log.sqlite.handles import ReadOnlyHandle
from tests.audit.support import record_refund
from tests.cli.support import GRAPH, cli, data, error, events, out
from tests.cli.test_admin import tamper


def test_a_backup_is_a_private_log_with_the_store_whose_threads_go_on(db):
    with EventLog(db, fsync=False) as log:
        record_refund(log, "only in the WAL")
        LogStore(log).put(("notes",), "key", {"text": "kept"})
        done = data("backup", db, "copy.db")
    assert (done["threads"], done["events"]) == (3, len(events(db)))
    assert events("copy.db") == events(db)
    assert os.name != "posix" or os.stat("copy.db").st_mode & 0o777 == 0o600
    assert {path.name for path in Path().iterdir()} <= {db, f"{db}-lock", "copy.db"}
    with EventLog("copy.db") as copy:
        assert LogStore(copy).get(("notes",), "key").value == {"text": "kept"}
    cli("resume", GRAPH, "copy.db", "waiting", "--answer", "true")


def test_a_busy_log_is_copied_as_of_one_moment(db):
    stop, busy = threading.Event(), threading.Event()

    def keep_writing(log):
        for number in range(2000):
            record_refund(log, f"run {number}", True)
            busy.set()
            if stop.is_set():
                return

    cli("seal", db, "before.seal")
    with EventLog(db, fsync=False) as log:
        writer = threading.Thread(target=keep_writing, args=(log,))
        writer.start()
        try:
            assert busy.wait(30)
            assert "Backed up and verified" in out("backup", db, "copy.db")
            assert writer.is_alive()
        finally:
            stop.set()
            writer.join()
    cli("verify", "copy.db", "--seal", "before.seal")
    cli("seal", "copy.db", "copy.seal")
    cli("verify", db, "--seal", "copy.seal")


def test_a_copy_is_made_again_if_a_writer_arrives_during_it(db, monkeypatch):
    unchanged, arrived = ReadOnlyHandle._unchanged, []

    def arrive(handle):
        if not arrived and any(draft.stat().st_size for draft in Path().glob(".*.tmp")):
            arrived.append(True)
            with EventLog(db, fsync=False) as log:
                record_refund(log, "late")
        return unchanged(handle)

    monkeypatch.setattr(ReadOnlyHandle, "_unchanged", arrive)
    assert data("backup", db, "copy.db")["threads"] == 3


def test_a_damaged_copy_is_not_kept(db):
    tamper(db, "UPDATE events SET at = '2001' WHERE thread = 'paid' AND offset = 29")
    before = sorted(Path().iterdir())
    said = error("backup", db, "copy.db", code=1)
    assert "No backup was written" in said
    assert "offset 29 of thread 'paid' was changed" in said
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("agent.db", "belongs to the log"),
        ("agent.db-wal", "belongs to the log"),
        ("earlier", "earlier already exists"),
        ("crashed.db", "crashed.db-wal already exists"),
        ("nowhere/copy.db", "Cannot write nowhere/copy.db"),
    ],
)
def test_a_backup_writes_over_nothing(db, target, message):
    for name in ("earlier", "crashed.db-wal"):
        Path(name).write_text("precious")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in error("backup", db, target)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_postgres_is_left_to_its_own_tool(postgres_url):
    EventLog(postgres_url).close()
    assert "pg_dump" in error("backup", postgres_url, "copy.db")

"""Threads that move between logs and files, encrypted or not."""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest

import eventpregel as ep
from eventpregel import EncryptionKeyError, EventLog
from eventpregel.log.admin.deletions import fork_points
from eventpregel.log.admin.encrypting import copy_log
from eventpregel.log.records import peek
from eventpregel.log.sql import all_threads
from tests.cli.support import cli, data, error, out
from tests.encryption.support import (
    KEY,
    OTHER,
    database_of,
    on_postgres_bytes_remain,
    opened,
    rows_of,
    run,
)
from tests.golden import encrypted

GOLDEN = Path(__file__).parents[1] / "golden"


def family(log):
    run(log)
    log.fork("t", into="fork")
    run(log, "fork", "y")
    log.fork("fork", into="a fork of it")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_copy_has_every_event_and_records_the_heads_that_it_came_from(location, version):
    shutil.copy(GOLDEN / version / "log.sqlite", "old.db")
    with EventLog("old.db", readonly=True) as old, opened(location) as new:
        new.copy_from(old)
        assert new.verify().ok
        assert new.threads() == old.threads()
        heads = [rows_of(old, name)[-1] for name in sorted(all_threads(database_of(old)))]
        assert new.origins() == [(head.thread, head.offset, head.hash) for head in heads]
        assert [each.reason for each in new.deletions()] == [e.reason for e in old.deletions()]
        for thread in old.threads():
            old.export(thread, "old.jsonl")
            new.export(thread, "new.jsonl", plain=True)
            assert Path("new.jsonl").read_bytes() == Path("old.jsonl").read_bytes()


def test_the_golden_encrypted_log_and_export_still_open():
    shutil.copytree(GOLDEN / "v2-encrypted", "golden")
    with (
        opened("golden/encrypted.sqlite", encrypted.KEY) as log,
        opened(None, encrypted.KEY) as new,
    ):
        assert log.verify().ok
        assert ep.LogStore(log).get(("users", "ada"), "likes").value == {"tea": True}
        assert [deletion.actor for deletion in log.deletions()] == ["ops"]
        assert [origin.thread for origin in log.origins()] == new.load("golden/paused.jsonl")
        assert log.state("paused")["amount"] == new.state("paused")["amount"] == 80


def test_the_command_copies_the_store_and_can_give_an_encrypted_log_new_data_keys(monkeypatch):
    with EventLog("old.db") as old:
        family(old)
        old.delete_thread("a fork of it")
        ep.LogStore(old).put(("users",), "ann", {"n": 1})
        item = ep.LogStore(old).get(("users",), "ann")
    assert "Set EVENTPREGEL_KEY" in error("encrypt", "old.db", "new.db")
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)
    assert "Copied 2 threads" in out("encrypt", "old.db", "new.db")
    assert "not empty" in error("encrypt", "old.db", "new.db")
    assert "not encrypted" in error("encrypt", "new.db", "old.db")
    monkeypatch.setenv("EVENTPREGEL_KEY", f"{OTHER},{KEY}")
    out("encrypt", "new.db", "newer.db")
    with opened("newer.db", OTHER) as log:
        assert ep.LogStore(log).get(("users",), "ann") == item
        assert fork_points(database_of(log))[rows_of(log, "fork")[-1].hash] == "a fork of it"
        assert run(log, "fork", "z") == ["x", "y", "z"]


def test_the_command_names_what_it_leaves_plain_and_what_it_does_not_copy(monkeypatch):
    with EventLog("old.db") as old:
        run(old)
        old.archive("cellar", before=timedelta(0))
        old.load("cellar")
        old.search("x")
        with database_of(old).transaction() as execute:
            execute("CREATE TABLE orders (id)")
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)
    said = cli("encrypt", "old.db", "new.db").output
    assert all(each in said for each in ("old.db-tables with it", "cellar with it", "'orders'"))


def test_a_copy_of_a_log_that_changes_meanwhile_is_undone(location):
    def store_meanwhile(_):
        ep.LogStore(old).put(("users",), "ann", {"n": 1})

    with EventLog() as old, opened(location) as new:
        family(old)
        with pytest.raises(ep.LogError, match="changed meanwhile"):
            copy_log(database_of(old), database_of(new), lambda _: run(old, "late"))
        with pytest.raises(ep.LogError, match="changed meanwhile"):
            copy_log(database_of(old), database_of(new), store_meanwhile)
        lease = database_of(old).lock("t")
        with pytest.raises(ep.LogError, match="'t' is running"):
            new.copy_from(old)
        lease.release()
        assert new.threads() == []
        new.copy_from(old)
        assert new.state("late") == old.state("late")


@on_postgres_bytes_remain
def test_an_encrypted_export_keeps_its_hashes_and_takes_the_key_of_the_log_that_loads_it(location):
    with opened("source.db") as source:
        family(source)
        source.export("fork", "fork.jsonl")
        rows = rows_of(source, "fork")
    with opened(location, OTHER) as log, pytest.raises(EncryptionKeyError, match="key is wrong"):
        log.load("fork.jsonl")
    with opened(location, [OTHER, KEY]) as log:
        assert log.load("fork.jsonl") == log.load("fork.jsonl") == ["t", "fork"]
        log.delete_thread("fork")
        log.load("fork.jsonl", force=True)
    with opened(location, OTHER) as log:
        assert rows_of(log, "fork") == rows
        assert run(log, "fork", "z") == ["x", "y", "z"]
    with EventLog("plain.db") as log, pytest.raises(EncryptionKeyError, match="plain=True"):
        log.load("fork.jsonl")


def test_a_plain_export_is_encrypted_as_it_is_loaded(location):
    with EventLog() as source, opened(location) as log:
        family(source)
        for _ in range(2):
            for thread in ("fork", "fork", "t"):
                source.export(thread, "plain.jsonl")
                log.load("plain.jsonl")
                assert log.state(thread) == source.state(thread)
            run(source)
        assert all("encrypted" in peek(row) for row in rows_of(log))
        assert log.verify().ok
        run(log, value="apart")
        source.export("t", "plain.jsonl")
        with pytest.raises(ep.LogError, match="differs from offset"):
            log.load("plain.jsonl")


@pytest.mark.parametrize("largest", [0, 1 << 20])
def test_commands_read_an_encrypted_export_with_the_key(monkeypatch, largest):
    monkeypatch.setattr("eventpregel.cli.logs.LARGEST_IN_MEMORY", largest)
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)
    with opened() as log:
        family(log)
    out("export", "log.db", "fork", "fork.jsonl")
    out("export", "fork.jsonl", "fork", "again.jsonl")
    out("export", "again.jsonl", "fork", "plain.jsonl", "--plain")
    for file in ("again.jsonl", "plain.jsonl"):
        assert data("state", file, "fork")["items"] == ["x", "y"]


def test_an_export_with_a_damaged_header_is_refused_even_with_no_key():
    with opened() as log:
        run(log)
        log.export("t", "t.jsonl")
    text = Path("t.jsonl").read_text()
    for old, new in [
        ('{"t":"', '{"t":"A'),
        ('{"t":', '{"u":'),
        ('"keys"', '"k"'),
        ('s":{', 's":1,"k":{'),
    ]:
        Path("t.jsonl").write_text(text.replace(old, new, 1))
        assert "edited" in error("verify", "t.jsonl", code=1)

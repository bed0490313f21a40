"""Which keys open which logs, and what a log does with them."""

import gc
import os
import pickle
import sys
import traceback
import weakref
from pathlib import Path
from types import ModuleType

import pytest

import eventpregel as ep
from eventpregel import EncryptionKeyError, EventLog
from eventpregel.log.records import peek
from eventpregel.runtime.state.scope import CURRENT
from tests.audit.support import config, counter, line, record_refund
from tests.cli.support import error, out
from tests.encryption.support import (
    KEY,
    OTHER,
    Service,
    database_of,
    on_postgres_bytes_remain,
    opened,
    rows_of,
    run,
)
from tests.storage.support import child, needs_fork
from tests.test_docs import ROOT, scripts


def test_a_paused_thread_resumes_rewinds_forks_and_replays_after_reopening(location):
    with opened(location) as log:
        record_refund(log)
    with opened(location) as log, EventLog() as plain:
        app = ep.examples.refund.builder.compile(log, name="refund")
        log.fork("t", into="fork")
        assert "receipt" in app.invoke(ep.Command(resume=True), config())
        assert "receipt" not in app.invoke(ep.Command(resume=False), config("fork"))
        history = list(app.get_state_history(config()))
        expected = record_refund(plain, "t", True).get_state_history(config())
        assert [each.next for each in history] == [each.next for each in expected]
        assert app.get_state(history[2].config).values == history[2].values
        assert app.replay(log, "fork").ok
        assert app.recover() == []
        app.update_state(history[-2].config, {"request": "another"})
    with opened(location) as log:
        assert log.state("t")["request"] == "another"
        assert log.verify().ok


def test_a_fork_of_a_thread_that_has_just_run_writes_with_its_own_key():
    with opened() as log:
        run(log)
        log.fork("t", into="fork")
        run(log, "fork")
        assert log.verify().ok


def test_a_cold_read_starts_from_an_encrypted_snapshot():
    with opened() as log:
        counter().compile(log).invoke({"a": 0, "b": 60}, config(recursion_limit=99))
    with opened() as log:
        [snapshot] = database_of(log).snapshots("t")
        loaded = ep.log.eventlog.repository_of(log).latest("t")
        assert (loaded.snapshot_size, loaded.bytes_since) == (len(snapshot.body), 0)
        assert log.state("t")["a"] == 60


def test_a_wrong_or_missing_key_is_refused_before_anything_is_written(location):
    with opened(location) as log:
        run(log)
        before = rows_of(log)
    for key, message in [
        (OTHER, "key is wrong"),
        (None, "no key was given"),
        (Service(), "did not"),
    ]:
        with pytest.raises(EncryptionKeyError, match=message):
            opened(location, key)
    with opened(location, [OTHER, KEY]) as log:
        assert rows_of(log) == before


@on_postgres_bytes_remain
def test_verifying_sealing_and_exporting_need_no_key(location):
    with opened(location) as log:
        run(log, "gone")
        counter().compile(log).invoke({"a": 0, "b": 60}, config(recursion_limit=99))
        log.fork("t", into="fork")
        out("seal", location, "log.seal")
        log.delete_thread("gone", actor="ann", reason="asked")
        [deletion] = log.deletions()
        assert (deletion.actor, deletion.reason) == ("ann", "asked")
    assert "'gone' was deleted on record" in out("verify", location, "--seal", "log.seal")
    out("export", location, "fork", "fork.jsonl")
    assert out("verify", "fork.jsonl").startswith("OK")
    for source in (location, "fork.jsonl"):
        assert "no key was given" in error("state", source, "t")
    assert "no key was given" in error("export", location, "t", "--plain")
    assert "no key was given" in error("import", "new.db", "fork.jsonl")
    assert not os.path.exists("new.db")


@pytest.mark.parametrize("turns", [0, 1])
def test_a_key_for_a_plain_log_is_refused(location, monkeypatch, turns):
    with EventLog(location) as log:
        for _ in range(turns):
            run(log)
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)
    with pytest.raises(EncryptionKeyError, match=r"not encrypted.*unset EVENTPREGEL_KEY"):
        EventLog(location)
    with EventLog(location, key=False) as log:
        assert run(log) == ["x"] * (turns + 1)


@pytest.mark.parametrize("key", ["", " ", KEY[:-1], KEY[5:], f"{KEY},", "hunter2", f"a:{KEY}"])
def test_a_malformed_key_makes_no_log_and_is_not_quoted(folder, monkeypatch, key):
    monkeypatch.setenv("EVENTPREGEL_KEY", key)
    for given in (None, key, key.encode(), [key], [], True):
        with pytest.raises(EncryptionKeyError) as raised:
            EventLog("log.db", key=given)
        shown = "".join(traceback.format_exception(raised.value))
        assert KEY[10:30] not in shown
        assert "hunter2" not in shown
    assert list(folder.iterdir()) == []


def test_the_environment_gives_the_key_or_names_a_key_service(monkeypatch):
    monkeypatch.setenv("EVENTPREGEL_KEY", f"{KEY}\n")
    EventLog("log.db").close()
    opened().close()
    monkeypatch.setattr(ep, "kms", Service(), raising=False)
    with opened("kms.db", ep.kms) as log:
        run(log, value="by the service")
    monkeypatch.setenv("EVENTPREGEL_KEY", "eventpregel:kms")
    assert "by the service" in out("state", "kms.db", "t")
    monkeypatch.setenv("EVENTPREGEL_KEY", "eventpregel:gone")
    assert "cannot be imported" in error("state", "kms.db", "t")


def test_the_demo_runs_encrypted_and_stops_at_a_wrong_key(monkeypatch):
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)
    assert "view demo.db --plain" in out("demo")
    monkeypatch.setenv("EVENTPREGEL_KEY", OTHER)
    assert "key is wrong" in error("demo")


def test_a_key_service_is_asked_once_for_a_thread_and_from_outside_any_task():
    class Watched(Service):
        def _called(self):
            super()._called()
            assert CURRENT.get(None) is None

    with opened(key=(service := Watched())) as log:
        run(log, "other")
    with opened(key=service) as log:
        service.calls = 0
        app = line(read=lambda state: {"b": log.state("other")["a"]}).compile(log)
        for _ in range(3):
            assert app.invoke({}, config())["b"] == "x"
        assert service.calls == 2


def test_a_key_service_that_fails_stops_a_run_before_any_node_and_leaves_no_plain_log():
    service = Service()
    service.fails_at = 1
    with pytest.raises(EncryptionKeyError, match="ConnectionError"):
        opened(key=service)
    with opened(key=service) as log:
        service.fails_at = service.calls + 1
        with pytest.raises(EncryptionKeyError, match="ConnectionError"):
            line(never=lambda state: pytest.fail("it ran")).compile(log).invoke({}, config())
        assert log.threads() == []
        assert run(log) == ["x"]


@on_postgres_bytes_remain
def test_deleting_a_thread_destroys_its_key_and_its_name_gets_a_new_one(location):
    with opened(location) as one, opened(location) as reader, opened(location) as writer:
        run(one, value="old")
        assert reader.state("t") == writer.state("t")
        old = database_of(one).keys.stored("t")
        one.delete_thread("t")
        assert database_of(one).query("SELECT thread FROM eventpregel_keys") == [("$log",)]
        files = b"".join(path.read_bytes() for path in Path().iterdir())
        assert old.wrapped.encode() not in files
        run(one, value="new")
        assert database_of(one).keys.stored("t").cipher.secret != old.cipher.secret
        assert run(writer, value="newer") == reader.state("t")["items"] == ["new", "newer"]


def nonce(log, offset):
    return peek(rows_of(log)[offset])["encrypted"][:16]


def test_no_nonce_comes_again_in_a_restored_backup():
    with opened() as log:
        run(log)
        offset = len(rows_of(log))
    out("backup", "log.db", "backup.db")
    with opened() as log, opened("backup.db") as restored:
        assert run(log) == run(restored)
        assert nonce(log, offset) != nonce(restored, offset)


@needs_fork
def test_a_forked_process_goes_on_with_nonces_of_its_own():
    with opened() as log:
        run(log)
        with child(lambda pipe: pipe.send(run(log, "child"))) as (pipe, _):
            assert pipe.recv() == run(log, "parent")
        rows = rows_of(log, "child") + rows_of(log, "parent")
        assert len({peek(row)["encrypted"][:16] for row in rows}) == len(rows)
        assert log.verify().ok


def test_a_first_commit_that_fails_leaves_no_key(monkeypatch):
    def save_and_fail(execute, key):
        save(execute, key)
        raise ep.LogError("The disk is full.")

    with opened() as log:
        save = database_of(log).keys.save
        with monkeypatch.context() as patch, pytest.raises(ep.LogError, match="full"):  # noqa: PT012
            patch.setattr(database_of(log).keys, "save", save_and_fail)
            run(log)
        assert database_of(log).query("SELECT thread FROM eventpregel_keys") == [("$log",)]
        run(log)
    with opened() as log:
        assert log.state("t")["items"] == ["x"]


def test_no_repr_or_pickle_holds_a_key_and_a_dropped_log_is_closed():
    log = opened()
    keys = database_of(log).keys
    shown = repr([log, vars(keys), vars(keys.services[0])])
    assert KEY[5:] not in shown
    assert repr(keys.own().secret) not in shown
    for holder in (keys.own(), keys.services[0]):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(holder)
    gc.disable()
    try:
        database = weakref.ref(database_of(log))
        del log
        assert database() is None
    finally:
        gc.enable()


def test_without_the_extra_only_a_key_is_refused(monkeypatch):
    with opened() as log:
        run(log)
    monkeypatch.delitem(sys.modules, "eventpregel.log.encryption.cipher")
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", ModuleType("empty"))
    with pytest.raises(ep.LogError, match=r"eventpregel\[crypto\]"):
        opened("new.db")
    assert out("verify", "log.db").startswith("OK")


def test_the_store_keeps_its_order_and_prefixes(location):
    spaces = [("b",), ("a", "z"), ("a",), ("a-",), ("ab", "c"), ("a", "b", "c")]
    with opened(location) as log, EventLog() as plain:
        stores = ep.LogStore(log), ep.LogStore(plain)
        for store in stores:
            for key in ("k", "", "gone"):
                for space in spaces:
                    store.put(space, key, {"at": [*space, key]})
            store.delete(("a",), "gone")
        for prefix in [(), *spaces, ("none",)]:
            ours, theirs = (
                [(i.namespace, i.key, i.value) for i in store.search(prefix, limit=99)]
                for store in stores
            )
            assert ours == theirs
        assert stores[0].list_namespaces() == sorted(spaces)
        assert stores[0].get(("a", "z"), "").value == {"at": ["a", "z", ""]}


def test_the_format_page_is_enough_to_decrypt_a_log():
    page = {}
    exec(*scripts((ROOT / "docs" / "storage-format.md").read_text(encoding="utf-8")), page)
    with EventLog() as plain, opened() as log:
        run(plain)
        plain.fork("t", into="fork")
        log.copy_from(plain)
        assert list(page["decrypted_events"]("log.db", KEY, "t")) == list(map(peek, rows_of(plain)))
        assert next(page["decrypted_events"]("log.db", KEY, "fork"))["mode"] == "cut"
    assert page["first_bad_event"]("log.db") is None

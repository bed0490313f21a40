"""Signed seals, proofs, archives and the deletion of many threads, from the command line."""

import json
import os
from pathlib import Path

import pytest

from eventpregel import EventLog, generate_key
from tests.audit.support import record_refund
from tests.cli.support import GRAPH, cli, data, error, out
from tests.cli.test_admin import tamper

ARCHIVE = "--before", "0s", "--to", "old"


def test_a_seal_is_signed_and_one_thread_is_proved(db):
    pytest.importorskip("cryptography")
    for name in "acme", "other":
        assert data("keygen", "--signing", name)["public"] == f"{name}.pub"
    assert "--signer acme.pub" in out("seal", db, "a.seal", "--sign", "acme")
    assert "No signature was checked" in out("verify", db, "--seal", "a.seal")
    cli("export", db, "paid", "paid.jsonl", "--proof", "a.seal")
    for words in [db, "--seal", "a.seal"], ["paid.jsonl"]:
        assert "Signed by acme" in out("verify", *words, "--signer", "acme.pub")
        assert "not signed by the key other" in out(
            "verify", *words, "--signer", "other.pub", code=1
        )
    assert out("why", "paid.jsonl", "paid", "receipt") == out("why", db, "paid", "receipt")
    assert "give a --seal" in error("verify", db, "--signer", "acme.pub")

    cli("archive", db, *ARCHIVE)
    assert data("seal", db, "b.seal", "--sign", "acme")["threads"] == 2
    assert data("verify", db, "--seal", "b.seal", "--archive", "old")["past_seal"] == 0
    cli("export", "old", "paid", "later.jsonl", "--proof", "b.seal")
    assert "all of thread 'paid'" in out("verify", "later.jsonl", "--signer", "acme.pub")


def test_an_outsider_reads_an_encrypted_thread_only_if_its_proof_is_plain(monkeypatch):
    pytest.importorskip("cryptography")
    cli("keygen", "--signing", "acme")
    with monkeypatch.context() as insider:
        insider.setenv("EVENTPREGEL_KEY", generate_key())
        with EventLog("agent.db", fsync=False) as log:
            record_refund(log, "paid", True)
        state = out("state", "agent.db", "paid")
        cli("seal", "agent.db", "a.seal", "--sign", "acme")
        cli("archive", "agent.db", *ARCHIVE)
        assert out("state", "old", "paid") == state
        assert "add --plain" in cli("export", "old", "paid", "shut", "--proof", "a.seal").stderr
        cli("export", "old", "paid", "open", "--proof", "a.seal", "--plain")
    for file in "shut", "open":
        cli("verify", file, "--signer", "acme.pub")
    for place in "shut", "old":
        assert "no key was given" in error("state", place, "paid")
    assert out("state", "open", "paid") == state
    text = Path("open").read_text(encoding="utf-8")
    key = json.loads(text.partition("\n")[0])["data_keys"]["paid"]
    for other in "A" * 43 + "=", "?":
        Path("open").write_text(text.replace(key, other), encoding="utf-8")
        assert "was edited" in error("verify", "open", "--signer", "acme.pub", code=1)


def test_seal_does_not_take_a_thread_for_its_file(db):
    assert "'paid' is a thread" in error("seal", db, "paid")
    assert not os.path.exists("paid")


def test_an_archive_is_written_verified_read_and_imported(db):
    readings = ["log"], ["state"], ["why", "receipt"], ["diff", 3], ["draw"], ["export"]
    before = [out(name, db, "paid", *words) for name, *words in readings]
    cli("seal", db, "a.seal")
    assert data("archive", db, "--before", "90d", "--to", "old")["archived"] == []
    assert out("archive", db, *ARCHIVE, "--dry-run") == "paid\n"
    assert "Kept 'waiting': it is paused" in cli("archive", db, *ARCHIVE).stderr
    assert "Not checked" in out("verify", db, "--seal", "a.seal")
    assert "2 threads (1 archived)" in out("verify", db, "--seal", "a.seal", "--archive", "old")
    assert "archived thread paid" in out("log", db, "--kind", "thread_deleted")
    assert "is archived in" in error("state", db, "paid")
    [file] = [f"old/{name}" for name in os.listdir("old") if name.endswith(".gz")]
    for place in "old", file:
        assert [out(name, place, "paid", *words) for name, *words in readings] == before
        assert [each["thread"] for each in data("threads", place)] == ["paid"]
    cli("replay", GRAPH, "old")
    assert "has no thread 'x'" in error("state", "old", "x")
    assert "is an archive" in error("delete", "old", "paid")
    assert data("import", db, "old", "paid") == {"threads": ["paid"]}
    assert out("log", db, "paid") == before[0]


def test_archive_fails_for_a_damaged_thread(db):
    tamper(db, "UPDATE events SET at = '2001' WHERE thread = 'paid' AND offset = 29")
    assert "Could not archive 'paid'" in error("archive", db, *ARCHIVE, code=1)


def test_delete_takes_many_threads_wherever_they_are(db):
    cli("archive", db, *ARCHIVE)
    with EventLog(db) as log:
        record_refund(log, "third")
    assert "no thread 'wating'" in error("delete", db, "paid", "wating")
    assert "Name the threads" in error("delete", db)
    assert out("delete", db, "paid", "waiting", "--dry-run") == "paid\nwaiting\n"
    assert data("delete", db, "paid", "waiting") == {"deleted": ["paid", "waiting"]}
    assert os.listdir("old") == ["eventpregel-archive"]
    assert data("delete", db, "paid", "waiting", "third") == {"deleted": ["third"]}


def test_delete_takes_the_result_of_a_search(db):
    cli("archive", db, *ARCHIVE)
    assert "paid" in out("search", db, "kettle")
    assert "paid" in out("search", "old", "kettle")
    assert "--yes" in error("delete", db, "--search", "kettle")
    assert "is empty" in error("delete", db, "--search", " ", "--yes")
    assert data("delete", db, "--search", "teapot", "--yes") == {"deleted": []}
    assert out("delete", db, "--search", "kettle", "--dry-run") == "paid\nwaiting\n"
    assert data("delete", db, "--search", "kettle", "--yes") == {"deleted": ["paid", "waiting"]}
    assert not any(b"kettle" in file.read_bytes() for file in Path().glob("agent.db*"))

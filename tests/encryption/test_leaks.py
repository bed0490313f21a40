"""After every feature has been used, no file or table holds a user's text, a digest or a key."""

import gzip
import hashlib
import io
import json
import re
import tempfile
from base64 import b64encode
from pathlib import Path

import pytest

import eventpregel as ep
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.sql import all_threads
from tests.audit.support import config
from tests.cli.support import cli, data, error, out
from tests.encryption.marked import MARKER, build
from tests.encryption.support import KEY, OTHER, database_of, on_postgres_bytes_remain
from tests.tracing.conftest import receiver  # noqa: F401

GRAPH, RENAMED = "tests.encryption.marked:graph", "tests.encryption.marked:renamed"
HEX = re.compile(rb"[0-9a-f]{16,}")


@pytest.fixture(autouse=True)
def _keep_every_file_here(folder, location, monkeypatch):
    """Temporary files and caches too, and those that would be removed after use."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(tempfile.TemporaryDirectory, "_rmtree", lambda *_, **__: None)
    monkeypatch.setattr("eventpregel.cli.logs.LARGEST_IN_MEMORY", 0)
    monkeypatch.setenv("EVENTPREGEL_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("EVENTPREGEL_KEY", KEY)


def record(log):
    app = build().compile(log, store=ep.LogStore(log), name=MARKER)
    for thread in ("done", "old", "gone", "waiting"):
        app.invoke({"text": MARKER}, config(thread, MARKER))
        if thread != "waiting":
            app.invoke(ep.Command(resume=MARKER), config(thread, MARKER))
    with pytest.raises(ValueError, match=MARKER):
        app.invoke({"text": f"fail {MARKER}"}, config("failed"))
    assert list(database_of(log).snapshots("done"))


def serve(log):
    from tests.serving.servers import client_of, serving

    with serving(ep.create_app(build().compile(), log)) as url, client_of(url) as client:
        thread = client.threads.create(metadata={MARKER: MARKER})["thread_id"]
        client.runs.wait(thread, "agent", input={"text": MARKER}, metadata={MARKER: MARKER})
        client.store.put_item([MARKER], MARKER, {MARKER: MARKER})
        assert len(client.threads.search(metadata={MARKER: MARKER})) == 1


def import_from_langgraph(log, elsewhere):
    from tests.migrating import scenarios
    from tests.migrating.engines import LANGGRAPH, saver

    with saver(elsewhere) as checkpointer:
        scenarios.questions(LANGGRAPH, [], checkpointer).invoke({"x": 1}, config("theirs", MARKER))
    with pytest.MonkeyPatch.context() as patch:  # It reads a temporary copy of their plain file.
        patch.setattr(tempfile, "tempdir", str(elsewhere.parent))
        for _ in range(2):
            assert ep.import_langgraph(elsewhere, log).threads == ["theirs"]


def writing_plain(db):
    yield "tables", db, "plain"
    yield "view", db, "done", "-o", "plain"
    yield "replay", GRAPH, db, "--thread", "done", "--html", "plain"
    yield "whatif", GRAPH, db, "done", "--html", "plain"


def use_the_commands(db):
    out("fork", db, "waiting", "--into", "fork", "--actor", MARKER)
    out("resume", GRAPH, db, "fork", "--answer", MARKER)
    out("replay", GRAPH, db, "--thread", "done")
    assert MARKER in out("why", db, "done", "text") + out("transcript", db, "done")
    assert data("search", db, MARKER)
    assert MARKER in out("sql", db, "SELECT * FROM calls")
    assert data("trace", db, "done")["spans"]
    cli("check", RENAMED, db, "waiting", code=1)
    out("migrate", RENAMED, db, "waiting", "--rename-node", f"ask=ask {MARKER}", "--actor", MARKER)
    out("keygen", "--signing", "signer")
    out("seal", db, "log.seal", "--sign", "signer")
    out("export", db, "done", "proof.jsonl", "--proof", "log.seal")
    out("export", db, "fork", "fork.jsonl")
    assert MARKER in out("state", "fork.jsonl", "fork")
    out("whatif", RENAMED, db, "done", "--answer", MARKER, "--into", "whatif.db")
    out("export", db, "done", "done.jsonl")
    assert (
        "Updated 1" in cli("replay", RENAMED, "done.jsonl", "--update", "--answer", MARKER).stderr
    )
    out("import", "second.db", "fork.jsonl")
    out("encrypt", "second.db", "third.db")
    out("backup", "third.db", "backup.db")
    for words in writing_plain(db):
        assert "--plain" in error(*words)
    out("delete", db, "gone", "--actor", MARKER, "--reason", MARKER)
    out("archive", db, "--before", "0s", "--to", "archive", "--actor", MARKER)
    assert MARKER in out("log", "archive")
    out("verify", db, "--seal", "log.seal", "--archive", "archive")
    out("import", db, "archive", "old")


def secrets_of(log):
    """What must not be found: the marker, the keys, and each digest or id inside an event."""
    database, found = database_of(log), {MARKER.encode(), MARKER.encode("utf-16-le")}
    found |= {b64encode(MARKER[start:].encode())[:12] for start in range(3)}
    for name in ("md5", "sha1", "sha256", "blake2b"):
        found |= {
            hashlib.new(name, t.encode()).hexdigest()[:16].encode()
            for t in (MARKER, json.dumps(MARKER))
        }
    keys = [bytes.fromhex(key[5:]) for key in (KEY, OTHER)]
    for thread in filter(database.head, all_threads(database)):
        keys += [database.keys.stored(thread).cipher.secret] if database.keys else []
        if not thread.startswith("$"):
            export(database, thread, plain := io.StringIO(), plain=True)
            found |= set(re.findall(rb'"([0-9a-f]{16,})"', plain.getvalue().encode()))
    return found | {form for key in keys for form in (key, key.hex().encode(), b64encode(key))}


def places_with(secrets, log):
    places = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    places |= {name: gzip.decompress(places[name]) for name in places if name.endswith(".gz")}
    if (database := database_of(log)).is_remote:
        for (table,) in database.query("SELECT relname FROM pg_stat_user_tables"):
            places[table] = repr(database.query(f"SELECT * FROM {table}")).encode()
    digests = set(filter(HEX.fullmatch, secrets))

    def has_one(held):
        in_hex = b" ".join(set(HEX.findall(held)))  # much less to search
        return any(each in (in_hex if each in digests else held) for each in secrets)

    return {name for name, held in places.items() if has_one(held)}


@on_postgres_bytes_remain
@pytest.mark.usefixtures("receiver")
def test_nothing_readable_is_left_anywhere(location, tmp_path_factory):
    pytest.importorskip("langgraph.checkpoint.sqlite")
    with ep.EventLog(location, fsync=False) as log:
        record(log)
        serve(log)
        import_from_langgraph(log, tmp_path_factory.mktemp("theirs") / "old.db")
        secrets = secrets_of(log)
        assert places_with(secrets, log) == set()  # while the WAL still has it all
        use_the_commands(location)
        secrets |= secrets_of(log)
        log.rotate_key(OTHER)
        assert places_with(secrets, log) == set()


@pytest.mark.parametrize("location", ["log.db"])
def test_what_can_only_be_plain_is_written_on_request(location):
    with ep.EventLog(location, fsync=False) as log:
        record(log)
    for words in writing_plain(location):
        out(*words, "--plain")
        assert Path("plain").stat().st_size
        Path("plain").unlink()


def test_the_search_does_find_what_a_plain_log_leaves(location):
    with ep.EventLog(location, fsync=False, key=False) as log:
        record(log)
        log.export("done", "done.jsonl")
        digests = set(filter(HEX.fullmatch, secrets_of(log)))
        is_remote = database_of(log).is_remote
        expected = {"events", "snapshots", "store_items"} if is_remote else {"log.db-wal"}
        assert places_with({MARKER.encode()}, log) >= {"done.jsonl", *expected}
        assert "done.jsonl" in places_with(digests, log)

import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from eventpregel import EventLog
from tests.audit.support import State, config, record_refund
from tests.cli.support import GRAPH, cli, data, error, events, module, offset_of, on_a_terminal, out


def tamper(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        triggers = connection.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'")
        for (name,) in triggers.fetchall():
            connection.execute(f"DROP TRIGGER {name}")
        connection.execute(statement)


def test_verify_names_a_changed_event_and_readers_refuse_it(db):
    assert "Without a seal" in out("verify", db)
    tamper(db, "UPDATE events SET at = '2001' WHERE thread = 'paid' AND offset = 29")
    assert "offset 29 of thread 'paid' was changed" in out("verify", db, code=1)
    found = data("verify", db, code=1)
    assert (found["ok"], found["problems"][0]["offset"]) == (False, 29)
    assert data("verify", db, "waiting")["ok"]
    for words in ["log"], ["state"], ["why", "receipt"], ["export"]:
        assert "offset 29" in error(words[0], db, "paid", *words[1:], code=1)


def test_threads_lists_the_others_when_one_is_damaged(db):
    tamper(db, "UPDATE events SET at = '2001' WHERE thread = 'paid' AND offset = 29")
    result = cli("threads", db, code=1)
    assert "waiting" in result.stdout
    assert "offset 29 of thread 'paid'" in result.stderr


def test_only_a_seal_catches_a_cut_tail(db, folder):
    assert data("seal", db, "monday.seal") == {"file": "monday.seal", "threads": 2}
    (folder / "piped.seal").write_text(out("seal", db))
    assert "Without a seal" not in out("verify", db, "--seal", "monday.seal")
    tamper(db, "DELETE FROM events WHERE thread = 'paid' AND offset > 27")
    cli("verify", db)
    for seal in "monday.seal", "piped.seal":
        assert "the tail was cut" in out("verify", db, "--seal", seal, code=1)


def test_export_and_import_keep_a_fork_and_its_hashes(db, folder):
    cli("fork", db, "paid", "--at", 27, "--into", "fork")
    assert data("export", db, "fork", "-o", "a.jsonl")["events"] == 29
    assert out("export", db, "fork") == (folder / "a.jsonl").read_text(encoding="utf-8")
    assert data("import", "one.db", "a.jsonl") == {"threads": ["paid", "fork"]}
    cli("import", "a.jsonl", "two.db")
    assert events(db, "fork") == events("one.db", "fork") == events("two.db", "fork")


def test_a_thread_that_is_exported_mid_run_comes_with_a_warning(db):
    tamper(db, "DELETE FROM events WHERE offset > 8")
    cli("export", db, "paid", "a.jsonl")
    assert "'paid' only up to the middle of a run" in cli("import", "new.db", "a.jsonl").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("in_memory", [0, 10**9])
def test_reading_commands_take_an_export_under_any_name(
    db, folder, monkeypatch, encoding, in_memory
):
    monkeypatch.setattr("eventpregel.cli.logs.LARGEST_IN_MEMORY", in_memory)
    (folder / "saved.txt").write_text("\n" + out("export", db, "paid"), encoding, newline="\r\n")
    for name, *words in ["log"], ["state"], ["why", "receipt"], ["diff", 3], ["draw"], ["export"]:
        assert out(name, "saved.txt", "paid", *words) == out(name, db, "paid", *words)
    assert "saved.txt has no thread 'x'" in error("state", "saved.txt", "x")
    assert "is an export" in error("fork", "saved.txt", "paid")


def test_an_edited_export_is_refused_with_its_line_and_leaves_no_log(db, folder):
    text = out("export", db, "paid").replace('"answer":true', '"answer":false')
    (folder / "a.jsonl").write_text(text, encoding="utf-8")
    assert "a.jsonl, line 31" in error("import", "new.db", "a.jsonl", code=1)
    assert not list(folder.glob("new.db*"))
    assert "line 31" in data("verify", "a.jsonl", code=1)["problems"][0]["what"]


def test_nothing_is_written_over_what_is_being_read(db):
    cli("export", db, "paid", "a.jsonl")
    for source in db, "a.jsonl":
        for words in ["export", source, "paid"], ["seal", source], ["view", source]:
            assert "Will not write over" in error(*words, "-o", source)
        assert "Will not write over" in error("replay", GRAPH, source, "--html", source)
        cli("verify", source)


def test_delete_takes_forks_only_when_told_and_leaves_a_record(db):
    cli("fork", db, "paid", "--into", "fork")
    assert "--forks" in error("delete", db, "paid")
    assert data("delete", db, "paid", "--forks") == {"deleted": ["paid", "fork"]}
    assert "has no thread 'paid'" in error("delete", db, "paid")
    assert "erased thread paid" in out("log", db, "--kind", "thread_deleted")


def test_delete_records_who_and_why_and_import_needs_force(db):
    cli("export", db, "paid", "a.jsonl")
    cli("seal", db, "a.seal")
    cli("delete", db, "paid", "--actor", "ann", "--reason", "request 17")
    assert "bring the thread back with --force" in error("import", db, "a.jsonl")
    cli("import", db, "a.jsonl", "--force")
    assert "offset 42: 'request 17' by ann" in out("log", db, "--actor", "ann")
    [record] = events(db, "--kind", "thread_deleted")
    assert (record["actor"], record["reason"]) == ("ann", "request 17")
    assert "and imported again" in out("verify", db, "--seal", "a.seal")


def test_a_seal_fails_for_a_thread_that_ran_again_or_that_it_lacks(db):
    cli("seal", db, "a.seal")
    cli("delete", db, "paid")
    with EventLog(db) as log:
        record_refund(log, "paid", True)
        record_refund(log, "new")
    assert "replaced the sealed one" in out("verify", db, "--seal", "a.seal", code=1)
    assert "not in the seal" in out("verify", db, "new", "--seal", "a.seal", code=1)
    assert data("verify", db, "paid", "--seal", "a.seal", code=1)["past_seal"] == 43
    assert "0 events past the seal" in out("verify", db, "waiting", "--seal", "a.seal")


def test_delete_asks_first_on_a_terminal(db):
    assert "Erase thread 'paid' (43 events)?" in on_a_terminal("delete", db, "paid", typed="n\n")
    assert len(data("threads", db)) == 2
    assert "Erased paid" in on_a_terminal("delete", db, "paid", typed="y\n")


def test_the_commands_work_on_postgres_and_show_no_password(postgres_url, folder):
    url, password = postgres_url, urlsplit(postgres_url).password
    with EventLog(url) as log:
        record_refund(log)
    shown = [
        cli("threads", url),
        cli("log", url, "t"),
        cli("fork", url, "t", "--into", "u", "--live"),
        cli("resume", GRAPH, url, "u", "--answer", "true"),
        cli("why", url, "u", "receipt"),
        cli("seal", url, "a.seal"),
        cli("verify", url, "--seal", "a.seal"),
        cli("export", url, "u", "u.jsonl"),
        cli("replay", GRAPH, url, "--json"),
        cli("recover", GRAPH, url),
        cli("draw", url),
        cli("view", url, "-o", "a.html"),
        cli("delete", url, "u"),
        cli("import", url, "u.jsonl", "--force"),
        cli("demo", url),
        cli("state", url, "nobody", code=2),
    ]
    assert "by customer" in shown[4].output
    assert not any(password in result.output for result in shown)
    assert password not in (folder / "a.html").read_text(encoding="utf-8")


def test_a_paused_langgraph_thread_is_imported_and_resumed(folder):
    saver = pytest.importorskip("langgraph.checkpoint.sqlite").SqliteSaver
    from langgraph.graph import START, StateGraph
    from langgraph.types import interrupt

    builder = StateGraph(State).add_node("ask", lambda _: {"a": interrupt("?")})
    with saver.from_conn_string("old.db") as old:
        builder.add_edge(START, "ask").compile(old).invoke({"b": 1}, config())
    module("""
        def ask(state): return {"a": interrupt("?")}
        graph = side_by_side(ask)
    """)
    assert data("import-langgraph", "old.db", "new.db") == {"threads": ["t"], "skipped": []}
    assert data("resume", "agent:graph", "new.db", "t", "--answer", 2)["state"] == {"a": 2, "b": 1}
    assert "answered 2" in out("why", "new.db", "t", "a")
    cli("delete", "new.db", "t")
    assert "back with --force" in out("import-langgraph", "old.db", "new.db", code=1)
    assert data("threads", "new.db") == []
    assert data("import-langgraph", "old.db", "new.db", "--force")["threads"] == ["t"]
    assert "Will not write over" in error("import-langgraph", "old.db", "old.db")
    assert "new.db" in error("import-langgraph", "new.db", "newer.db")
    assert not (folder / "newer.db").exists()


def test_the_ancestor_of_an_imported_fork_warns_against_a_second_approval(db):
    at = offset_of(db, "paid", "run_ended", status="paused")
    cli("fork", db, "paid", "--at", at, "--into", "fork")
    cli("export", db, "fork", "a.jsonl")
    assert "'paid' is here only as far as its fork" in cli("import", "new.db", "a.jsonl").stderr
    fork, ancestor = out("threads", "new.db").split("\npaid ")
    assert "do not resume it" not in fork
    # The question stays listed, since a thread that was forked here looks the same, and does wait.
    assert ancestor.index("do not resume it") < ancestor.index("asks")
    assert [each.get("continued_in") for each in data("threads", "new.db")] == [None, "fork"]
    cli("delete", "new.db", "fork")
    assert "do not resume it" in out("threads", "new.db")
    assert cli("import", db, "a.jsonl").stderr == ""  # This log has all of the ancestor.

import csv
import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from eventpregel import effect
from tests.audit.support import config, line
from tests.cli.support import cli, data, error, events, out
from tests.query.support import answer, say, shop, store


def table(*words):
    return list(csv.DictReader(io.StringIO(out(*words, "--csv"))))


def test_sql_takes_parameters_and_prints_in_each_form(db):
    query = "SELECT thread, args ->> 'amount' AS amount FROM calls WHERE args ->> 'amount' > "
    assert data("sql", db, query + "?", 79) == [{"thread": "paid", "amount": 80}]
    assert out("sql", db, query + ":n", "-p", "n=79") == "thread  amount\npaid        80\n"
    assert table("sql", db, "SELECT '=1+1' AS \"=a\", x'ff' AS b") == [{"'=a": "'=1+1", "b": "ff"}]
    assert "can only read" in error("sql", db, "DELETE FROM calls")
    assert "bindings" in error("sql", db, query + "?")


def test_an_export_is_queried_with_no_file_beside_it(db):
    cli("export", db, "paid", "paid.jsonl")
    assert data("sql", "paid.jsonl", "SELECT actor FROM questions") == [{"actor": "manager"}]
    assert list(Path().glob("*-tables*")) == []


def test_search_lists_events_or_threads(db):
    assert len(data("search", db, "kettle")) > 2
    found = data("search", db, "kettle", "--threads")
    assert [(row["thread"], row["offset"]) for row in found] == [("paid", 1), ("waiting", 1)]
    assert cli("search", db, "teapot").stderr == "No match.\n"
    assert "empty" in error("search", db, "")


def test_threads_says_the_same_from_the_tables(db):
    cli("fork", db, "waiting")
    forms = [(), ("--json",), ("--csv",), ("--status", "paused")]
    folded = [out("threads", db, *form) for form in forms]
    assert not Path("agent.db-tables").exists()
    cli("sql", db, "SELECT 1")
    assert [out("threads", db, *form) for form in forms] == folded


def test_threads_filters_by_age_waiting_and_metadata(log):
    app = shop(log)
    say(app, "old", amount=1)
    say(app, "done")
    between = datetime.now(UTC).isoformat()
    app.invoke(
        {"messages": [], "amount": 1}, config("new") | {"metadata": {"id": "42", "vip": True}}
    )
    answer(app, "new")
    log.fork("old", into="trial")

    def names(*options):
        return [row["thread"] for row in data("threads", "agent.db", *options)]

    assert names("--older-than", between) == ["done", "old"]
    assert names("--newer-than", between) == ["new", "trial"]
    assert (names("--waiting", "0s"), names("--waiting", "1d")) == (["old"], [])
    assert names("--waiting", "0s", "--experiments") == ["old", "trial"]
    assert names("--metadata", "id=42", "--metadata", "vip=true") == ["new"]
    assert names("--metadata", "vip=1") == []


def test_log_filters_by_effect_and_shows_what_an_actor_was_asked(db):
    found = table("log", db, "--effect", "send_money")
    assert [row["kind"] for row in found] == ["effect_started", "effect_finished"]
    question = "Refund $80 for the kettle?"
    assert f'answered True to "{question}" by manager' in out("log", db, "--actor", "manager")
    assert events(db, "--actor", "manager")[-1]["question"] == question


def spend(log, thread, *uses):
    @effect(read_only=True)
    def ask(model, given, cached):
        details = {"cached_tokens": cached}
        used = {"prompt_tokens": given, "completion_tokens": 100, "prompt_tokens_details": details}
        return {"model": model, "usage": used}

    app = line(node=lambda state: {"b": len([ask(*use) for use in uses])}).compile(log)
    return app.invoke({"a": thread}, config(thread))


def test_usage_prices_calls_from_a_file_and_never_takes_unknown_for_free(log):
    spend(log, "a", ("m-2026-01-31", 1000, 400), ("m", 9000, 0))
    spend(log, "b", ("m-mini", 10, 0))
    log.fork("b", into="trial")
    spend(log, "trial", ("m", 5, 0))
    Path("p.json").write_text(json.dumps({"m": {"input": 2, "output": 10, "cache_read": 0.5}}))

    def usage(*options):
        rows = data("usage", "agent.db", "--prices", "p.json", *options)
        return [(next(iter(row.values())), row["input_tokens"], row["cost"]) for row in rows]

    assert usage() == [("m", 9000, 0.019), ("m-2026-01-31", 1000, 0.0024), ("m-mini", 10, None)]
    assert usage("--by", "thread,node,day") == [("a", 10000, 0.0214), ("b", 10, None)]
    assert usage("--by", "graph,actor,name,month", "--experiments")[0][1:] == (10015, None)
    assert usage("--until", "1h") == []
    assert "no price for 'm-mini'" in cli("usage", "agent.db", "--prices", "p.json").stderr
    assert "Did you mean 'model'" in error("usage", "agent.db", "--by", "modle")


def test_list_prices_are_those_of_each_call(log):
    library = pytest.importorskip("genai_prices")
    uses = [
        ("gemini-2.5-pro", 150_000, 0),
        ("gemini-2.5-pro", 150_001, 7),
        ("gemini-2.5-pro", 250_000, 0),
    ]
    spend(log, "t", *uses)
    each = (
        library.Usage(input_tokens=given, output_tokens=100, cache_read_tokens=cached)
        for _, given, cached in uses
    )
    total = sum(library.calc_price(used, "gemini-2.5-pro").total_price for used in each)
    assert data("usage", "agent.db")[0]["cost"] == pytest.approx(float(total), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("m,2,10", "is not JSON"),
        ('{"m": {"input": 2}}', "no output price"),
        ('{"m": {"input": "2", "output": 1}}', "no number"),
        ('{"m": {"inptu": 2}}', "Did you mean 'input'"),
    ],
)
def test_a_bad_price_file_is_refused(text, fault):
    Path("p.json").write_text(text)
    assert fault in error("usage", "agent.db", "--prices", "p.json")


def test_tables_writes_a_file_that_stands_alone_and_spares_any_other(db, log):
    store(log, third=1)
    for _ in range(2):
        assert {"table": "threads", "rows": 3} in data("tables", db, "out.db")
    with closing(sqlite3.connect("out.db")) as copy:
        for name in ("threads", "runs", "calls", "questions", "waiting", "writes"):
            query = f"SELECT * FROM {name} ORDER BY 1, 2"
            assert copy.execute(query).fetchall() == [(*row.values(),) for row in log.query(query)]
    Path("notes.txt").write_text("mine")
    for taken in (db, "agent.db-tables", "notes.txt"):
        assert "already exists" in error("tables", db, taken)
    assert "Cannot write" in error("tables", db, "nowhere/out.db")


def test_a_copy_grows_no_faster_than_a_value_does(log):
    def grow(state):
        return {"a": [*state["a"], f"item {len(state['a'])} " + "x" * 9000]}

    builder = line(grow=grow).add_conditional_edges(
        "grow", lambda s: "grow" if len(s["a"]) < 80 else []
    )
    items = builder.compile(log).invoke({"a": []}, config(recursion_limit=100))["a"]
    assert "59 long values" in cli("tables", "agent.db", "out.db").stderr
    with closing(sqlite3.connect("out.db")) as copy:
        written = copy.execute("SELECT value FROM writes WHERE node = 'grow' ORDER BY offset")
        values = [json.loads(value) for (value,) in written]
    assert values[:21] == [items[:n] for n in range(1, 22)]
    assert values[21:] == [[{"$repeated": n}, items[n]] for n in range(21, 80)]


def test_archiving_changes_no_answer(log):
    say(shop(log), "old", "kettle")
    say(shop(log), "waits", "kettle", amount=1)
    commands = [
        ("sql", "agent.db", "SELECT thread, tokens FROM calls ORDER BY 1"),
        ("search", "agent.db", "kettle", "--threads"),
        ("usage", "agent.db", "--by", "thread"),
    ]
    before = [data(*words) for words in commands]
    cli("archive", "agent.db", "--to", "cold", "--before", "0s")
    assert [data(*words) for words in commands] == before
    assert {"table": "threads", "rows": 2} in data("tables", "agent.db", "out.db")
    for words in [("threads", "agent.db"), *((*each, "--no-archived") for each in commands)]:
        assert [row["thread"] for row in data(*words)] == ["waits"]
    assert "cold are left out" in cli("log", "agent.db", "--effect", "model").stderr
    Path("agent.db-tables").unlink()
    Path("cold").rename("elsewhere")
    assert "--no-archived" in error(*commands[0])

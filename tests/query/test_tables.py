"""What the tables hold."""

import json
import os
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from eventpregel import InvalidUpdateError, LogError, RetryPolicy, effect
from tests.audit.support import config, line, offset_of
from tests.query.support import answer, rows, say, shop, store


class Crash(BaseException):
    pass


def test_a_payment_with_its_question_and_its_runs(memory):
    app = shop(memory)
    say(app, "t", amount=1200)
    [thread] = memory.query("SELECT * FROM threads")
    [question] = memory.query("SELECT * FROM questions")
    assert (thread["status"], thread["graph"], question["status"]) == ("paused", "shop", "open")
    assert thread["waiting_since"] == question["asked_at"]
    assert rows(memory, "SELECT id, value FROM waiting") == [(question["id"], '{"pay":1200}')]

    answer(app, "t")
    assert rows(memory, "SELECT status, waiting_since FROM threads") == [("done", None)]
    assert rows(memory, "SELECT value, answer, actor, answered_at > asked_at FROM questions") == [
        ('{"pay":1200}', "true", "manager", 1)
    ]
    assert rows(memory, "SELECT actor, input ->> 'amount', outcome, duration_ms > 0 FROM runs") == [
        ("customer", 1200, "paused", 1),
        ("manager", None, "done", 1),
    ]
    offset = offset_of(memory, "effect_started", name="pay")
    calls = "SELECT offset, node, args, result, supplied, model FROM calls WHERE name = 'pay'"
    assert rows(memory, calls) == [(offset, "settle", '{"amount":1200}', '"paid 1200"', 0, None)]
    assert rows(memory, "SELECT model, tokens FROM calls WHERE name = 'model'") == [("m-1", 13)]
    assert rows(memory, "SELECT node, value FROM writes WHERE key = 'receipt'") == [
        ("settle", '"paid 1200"')
    ]
    assert memory.query("SELECT * FROM waiting") == []


def test_numbers_and_times_compare_as_such(memory):
    store(memory, small=80, large=1200.5, huge=2**70, odd=(Decimal("1.5"), "a\udc80"))
    above = "SELECT thread FROM writes WHERE key = 'a' AND value > ? AND thread < 'm' OR value = 80"
    assert sorted(rows(memory, above, Decimal(1000))) == [("huge",), ("large",), ("small",)]
    assert rows(memory, "SELECT value FROM writes WHERE thread = 'odd'") == [
        ('["1.5","a\\\\udc80"]',)
    ]
    recent = "SELECT count(*) FROM threads WHERE last_at BETWEEN ? AND datetime('now', '+1 minute')"
    elsewhere = datetime.now(UTC).astimezone(timezone(timedelta(hours=9))) - timedelta(minutes=5)
    assert rows(memory, recent, elsewhere) == [(4,)]


def test_a_fork_adds_only_its_own_events_and_an_experiment_stays_out_of_totals(memory):
    app = shop(memory)
    say(app, "t", amount=5)
    memory.fork("t", into="live", live=True)
    memory.fork("t", into="trial")
    assert rows(memory, "SELECT thread FROM questions") == [("t",)]
    assert rows(memory, "SELECT thread FROM waiting ORDER BY 1") == [("live",), ("t",)]
    answer(app, "live")
    answer(app, "trial")
    answer(app, "trial", {"result": "pretended"}, "ann")

    assert rows(memory, "SELECT thread, parent, experiment FROM threads ORDER BY 1") == [
        ("live", "t", 0),
        ("t", None, 0),
        ("trial", "t", 1),
    ]
    assert rows(memory, "SELECT thread, name FROM calls ORDER BY 1") == [
        ("live", "pay"),
        ("t", "model"),
    ]
    assert rows(memory, "SELECT count(*), count(DISTINCT asked_at) FROM questions") == [(2, 1)]
    pretended = "SELECT result, supplied, supplied_by FROM calls WHERE experiment"
    assert rows(memory, pretended, experiments=True) == [('"pretended"', 1, "ann")]


def test_a_call_taken_up_after_a_crash_is_one_row_and_a_retry_is_another(memory):
    faults = [Crash(), ConnectionError("down")]

    @effect
    def charge():
        if faults:
            raise faults.pop(0)

    builder = line().add_node("node", lambda state: charge(), retry_policy=RetryPolicy(0))
    app = builder.set_entry_point("node").compile(memory)
    with pytest.raises(Crash):
        app.invoke({"a": 1}, config())
    assert rows(memory, "SELECT outcome, starts FROM calls") == [(None, 1)]
    app.invoke(None, config())
    assert rows(memory, "SELECT outcome, starts, error FROM calls ORDER BY offset") == [
        ("raised", 2, "ConnectionError: down"),
        ("returned", 1, None),
    ]


def test_a_run_is_running_only_while_a_process_holds_it(memory):
    app = line(node=lambda state: {"b": rows(memory, "SELECT status FROM threads")}).compile(memory)
    assert app.invoke({"a": 1}, config())["b"] == [("running",)]


def test_a_question_that_a_new_input_drops_and_writes_that_were_refused(memory):
    app = shop(memory)
    say(app, "t", amount=5)
    say(app, "t")
    assert rows(memory, "SELECT status FROM questions") == [("dropped",)]

    both = line(one=lambda state: {"b": 1}).add_node("two", lambda state: {"b": 2})
    with pytest.raises(InvalidUpdateError):
        both.set_entry_point("two").compile(memory).invoke({"a": 1}, config("u"))
    written = "SELECT key, rejected FROM writes WHERE thread = 'u' ORDER BY offset"
    assert rows(memory, written) == [("a", 0), ("b", 1), ("b", 1)]


def test_a_prompt_is_not_repeated_but_its_tokens_all_count(memory):
    app = shop(memory)
    for turn in range(30):
        say(app, "t", f"question {turn}")
    assert rows(memory, "SELECT sum(input_tokens) FROM calls") == [(10 * 30**2,)]
    [(last,)] = rows(memory, "SELECT args FROM calls ORDER BY offset DESC LIMIT 1")
    repeated, reply, question = json.loads(last)["messages"]
    assert (repeated, question["content"]) == ({"$repeated": 57}, "question 29")
    assert reply["content"].startswith("reply 57 ")


def test_a_value_that_grows_is_whole_in_each_row_but_not_on_disk(log):
    def grow(state):
        return {"a": [*state["a"], f"item {len(state['a'])} " + "x" * 2000]}

    builder = line(grow=grow).add_conditional_edges(
        "grow", lambda s: "grow" if len(s["a"]) < 80 else []
    )
    state = builder.compile(log).invoke({"a": []}, config(recursion_limit=100))
    written = rows(log, "SELECT value FROM writes WHERE node = 'grow' ORDER BY offset")
    assert [json.loads(value) for (value,) in written] == [state["a"][:n] for n in range(1, 81)]
    assert os.path.getsize("agent.db-tables") < sum(len(value) for (value,) in written) / 10


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM calls",
        "DELETE FROM main.calls",
        "DROP VIEW calls",
        "CREATE TEMP TABLE mine (a)",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "PRAGMA query_only = OFF",
        "COMMIT",
        "SELECT 1; DELETE FROM main.calls",
        "",
    ],
)
def test_a_query_can_only_read(memory, sql):
    say(shop(memory), "t")
    with pytest.raises(LogError, match="query"):
        memory.query(sql)
    assert rows(memory, "SELECT count(*) FROM calls") == [(1,)]
    assert os.listdir() == []


def test_parameters_stay_values_and_mistakes_are_named(memory):
    store(memory, t=1)
    assert memory.query("SELECT :x AS a, 2 AS a", {"x": "'; --"}) == [{"a": "'; --", "a_2": 2}]
    with pytest.raises(LogError, match="Did you mean 'thread'"):
        memory.query("SELECT thraed FROM calls")
    with pytest.raises(LogError, match="The tables are threads, runs"):
        memory.query("SELECT * FROM events")
    with pytest.raises(TypeError, match="in a list"):
        memory.query("SELECT ?", "t")

import json
import signal
import sys

import pytest

from eventpregel import Command, EventLog, effect, interrupt
from tests.audit.support import config, line, record_refund
from tests.cli.support import GRAPH, cli, data, error, events, module, offset_of, out, spawn


def test_threads_shows_each_status_and_what_waits(db):
    paid, waiting = data("threads", db)
    assert (paid["thread"], paid["status"], paid["waiting"]) == ("paid", "done", [])
    assert waiting["waiting"][0]["value"] == "Refund $80 for the kettle?"
    text = out("threads", db, "--status", "paused")
    assert f'approve asks "Refund $80 for the kettle?"  id {waiting["waiting"][0]["id"]}' in text
    assert "paid" not in text
    assert data("threads", db, "--status", "failed") == []


def test_log_has_one_line_for_each_event(db):
    with EventLog(db) as log:
        stored = list(log.events("paid"))
    heading, *lines = out("log", db, "paid").splitlines()
    assert heading.startswith(f"paid  {stored[0].at[:10]}")
    assert [line.split()[:3] for line in lines] == [
        [str(event.offset), event.at[11:19], event.kind] for event in stored
    ]
    assert [(e["offset"], e["hash"], e["actor"]) for e in events(db, "paid")] == [
        (event.offset, event.hash, event.actor) for event in stored
    ]
    assert {event["thread"] for event in events(db)} == {"paid", "waiting"}


def test_log_filters(db):
    everything = events(db, "paid")

    def offsets(*options):
        return [event["offset"] for event in events(db, "paid", *options)]

    def where(test):
        return [event["offset"] for event in everything if test(event)]

    kinds = ("run_started", "run_ended")
    assert offsets("--kind", kinds[0], "--kind", kinds[1]) == where(lambda e: e["kind"] in kinds)
    assert offsets("--node", "pay") == where(lambda e: e.get("node") == "pay") != []
    assert offsets("--actor", "manager", "--kind", "interrupt_answered") == [
        offset_of(db, "paid", "interrupt_answered")
    ]
    assert offsets("--from", 3, "--to", 5) == [3, 4, 5]
    assert offsets("--to", 10**30) == offsets("--since", "1h") == offsets()
    assert offsets("--until", "1h") == offsets("--until", "2001-01-01") == []
    middle = everything[20]["at"]
    assert offsets("--since", middle) == where(lambda e: e["at"] >= middle)
    assert offsets("--until", middle.removesuffix("+00:00")) == where(lambda e: e["at"] <= middle)
    assert "No events match" in cli("log", db, "paid", "--node", "nobody").stderr


@pytest.mark.parametrize(
    "reply",
    [
        {"usage_metadata": {"input_tokens": 9, "output_tokens": 3, "total_tokens": 12}},
        {"status": 200, "body": {"usage": {"prompt_tokens": 9, "completion_tokens": 3}}},
    ],
)
def test_log_shows_a_models_token_use(reply):
    model = effect(lambda: reply, name="model")
    with EventLog("a.db") as log:
        line(one=lambda _: {"a": model()}).compile(log).invoke({}, config())
    assert "one: model (12 tokens) returned" in out("log", "a.db", "t")


def test_a_subgraphs_events_belong_to_its_node_too():
    with EventLog("a.db") as log:
        line(sub=line(deep=lambda _: {"a": 1}).compile()).compile(log).invoke({}, config())
    for name in "sub", "deep", "sub/deep":
        assert "sub/deep: wrote a = 1" in out("log", "a.db", "t", "--node", name)


def test_long_values_are_cut_unless_asked_for_and_deltas_are_resolved():
    text = "word " * 100
    with EventLog("a.db") as log:
        line(one=lambda s: {"a": s["a"] + "end"}).compile(log).invoke({"a": text}, config())
    assert text not in out("log", "a.db", "t")
    assert text + "end" in out("log", "a.db", "t", "--full")
    assert text + "end" in out("why", "a.db", "t", "a", "--full")
    assert text + "end" in out("state", "a.db", "t")
    assert events("a.db", "t", "--node", "one")[0]["writes"] == [["a", text + "end"]]
    barriers = ["a.db", "t", "--kind", "versions_bumped"]
    assert "values" not in events(*barriers)[-1]
    assert events(*barriers, "--full")[-1]["values"] == {"a": text + "end"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_follow_prints_each_new_event_once_until_interrupted():
    with EventLog("a.db") as log, spawn("log", "a.db", "t", "--follow", "--json") as follower:
        try:
            assert "Waiting for thread 't'" in follower.stderr.readline()
            seen = []
            app = record_refund(log)
            for answer in True, None:
                while len(seen) < len(list(log.events("t"))):
                    seen.append(json.loads(follower.stdout.readline())["hash"])
                if answer:
                    app.invoke(Command(resume=answer), config())
            assert seen == [event.hash for event in log.events("t")]
        finally:
            follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stderr.read()) == (130, "")


def test_follow_ends_at_its_last_offset_or_when_the_thread_is_erased(db):
    assert len(events(db, "paid", "--follow", "--to", 4)) == 5
    with spawn("log", db, "paid", "--follow") as follower:
        follower.stdout.readline()
        cli("delete", db, "paid")
        assert "was deleted" in follower.communicate()[1]


def test_state_at_every_offset_is_the_logs(db):
    with EventLog(db) as log:
        for event in log.events("paid"):
            assert data("state", db, "paid", "--at", event.offset) == log.state(
                "paid", event.offset
            )
    assert "amount = 80\n" in out("state", db, "paid")


def test_reading_needs_none_of_the_agents_code(folder):
    module("""
        import dataclasses, decimal

        @dataclasses.dataclass
        class Order:
            total: Any

        def one(state):
            return {"a": Order(decimal.Decimal("9.90")), "b": float("nan")}

        graph = side_by_side(one)
    """)
    assert spawn("run", "agent:graph", "a.db", "t", "--input", "{}").communicate()[1] == ""
    (folder / "agent.py").unlink()
    assert data("state", "a.db", "t") == {"a": {"$type": "Order", "total": "9.90"}, "b": "nan"}
    assert "Order(total=" in out("why", "a.db", "t", "a")


def test_state_and_why_of_a_paused_subgraph():
    with EventLog("a.db") as log:
        inner = line(deep=lambda _: {"b": 2}, ask=lambda _: interrupt("?")).compile()
        line(sub=inner).compile(log).invoke({}, config())
    ns = data("threads", "a.db")[0]["waiting"][0]["ns"]
    assert data("state", "a.db", "t", "--ns", ns)["b"] == 2
    assert data("why", "a.db", "t", "b", "--ns", ns)["causes"][0]["node"] == "deep"
    assert '"deep"' in out("draw", "a.db", "--xray")
    assert "deep" not in out("draw", "a.db")


@pytest.mark.parametrize(
    ("words", "sides"),
    [
        ("3 9", ["paid", 3, "paid", 9]),
        ("3", ["paid", 3, "paid", 42]),
        ("3 --to 9", ["paid", 3, "paid", 9]),
        ("--from 7", ["paid", 7, "paid", 42]),
        ("7", ["paid", 42, "7", 0]),
        ("waiting", ["paid", 42, "waiting", 27]),
        ("waiting --from 3 --to 9", ["paid", 3, "waiting", 9]),
    ],
)
def test_the_forms_of_diff(db, words, sides):
    cli("fork", db, "paid", "--into", "7")
    assert list(data("diff", db, "paid", *words.split()).values())[:4] == sides


def test_diff_exits_with_1_only_on_request(db):
    assert "- approved = True" in out("diff", db, "paid", "waiting")
    cli("diff", db, "paid", "waiting", "--exit-code", code=1)
    cli("diff", db, "paid", 3, 3, "--exit-code")
    assert "another thread, or one or two offsets" in error("diff", db, "paid")


def test_why(db):
    text = out("why", db, "paid", "receipt")
    assert text.index("send_money") < text.index("by manager") < text.index("by customer")
    assert len(data("why", db, "paid", "receipt", "--depth", 1)["causes"]) == 2
    assert "no value for 'receipt'" in error("why", db, "paid", "receipt", "--at", 20)


def test_draw_gives_the_same_from_the_code_and_from_the_log(db):
    assert "approve -.-> pay" in out("draw", GRAPH)
    assert out("draw", GRAPH) == out("draw", db, "paid") == out("draw", db)
    assert "pay" in data("draw", db)["nodes"]


def test_view_opens_a_browser_only_without_a_file(db, folder, monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", lambda url: opened.append(url) or True)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    cli("view", db, "paid", "-o", "paid.html")
    assert "<html" in (folder / "paid.html").read_text(encoding="utf-8")
    assert "<html" in out("view", db, "-o", "-")
    assert not opened
    page = folder / data("view", db)["file"]
    assert opened == [page.as_uri()]

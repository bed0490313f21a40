import json

import pytest

from eventpregel import EventLog
from tests.cli.support import GRAPH, cli, data, error, events, module, offset_of, out, spawn
from tests.support import database_of

REQUEST = '{"request": "A-1043 is broken"}'
ONE_NODE = """
    def one(state):
        print("noise")
        return {"b": state["a"]}

    builder = side_by_side(one)
    compiled = builder.compile(EventLog())
    make = lambda: builder
    def with_log(checkpointer):
        return builder.compile(checkpointer)
    async def awaited():
        return compiled
    def needy(model): ...
    number = 1
"""


def test_run_pauses_and_says_how_to_resume():
    text = out("run", GRAPH, "a.db", "t", "--input", REQUEST, "--actor", "customer")
    assert 'approve: asks "Refund $25 for the teapot?"' in text
    asked = data("threads", "a.db")[0]["waiting"][0]["id"]
    hint = f"  eventpregel resume {GRAPH} a.db t --id {asked} --answer VALUE"
    assert text.splitlines()[-1] == hint
    done = data("resume", GRAPH, "a.db", "t", "--answer", "yes", "--actor", "manager")
    assert (done["status"], done["state"]["approved"]) == ("done", True)
    assert events("a.db", "t", "--kind", "interrupt_answered")[0]["actor"] == "manager"
    assert "no open question" in error("resume", GRAPH, "a.db", "t", "--answer", "yes")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("null", None),
        ("false", False),
        ("12", 12),
        ("ship it", "ship it"),
        ('"12"', "12"),
        ("", ""),
    ],
)
def test_an_answer_is_json_or_else_text(db, typed, value):
    cli("resume", GRAPH, db, "waiting", "--answer", typed)
    assert events(db, "waiting", "--kind", "interrupt_answered")[0]["answer"] == value


@pytest.mark.parametrize("typed", ["False", "None", "{'ok': 1}", "[1,", "@missing.json"])
def test_an_answer_that_would_be_misread_is_refused(db, typed):
    assert "--answer" in error("resume", GRAPH, db, "waiting", "--answer", typed)
    assert events(db, "waiting")[-1]["offset"] == 27


def test_input_from_a_file_or_standard_input(folder):
    (folder / "in.json").write_text(REQUEST, encoding="utf-16")
    for thread, source in ("t", "@in.json"), ("u", "@-"):
        found = data("run", GRAPH, "a.db", thread, "--input", source, input=REQUEST)
        assert found["state"]["amount"] == 25


def test_answers_by_id():
    module("""
        def left(state): return {"a": interrupt("left?")}
        def right(state): return {"b": interrupt("right?")}
        graph = side_by_side(left, right)
    """)
    left, right = (
        q["id"] for q in data("run", "agent:graph", "a.db", "t", "--input", "{}")["waiting"]
    )
    cli("fork", "a.db", "t", "--into", "u")
    resume = ["resume", "agent:graph", "a.db"]
    assert f"{right}  right asks" in error(*resume, "t", "--answer", 1)
    assert "No open questions" in error(*resume, "t", "--id", "zz", "--answer", 1)
    assert "two answers" in error(*resume, "t", *["--id", left, "--answer", 1] * 2)
    pairs = ["--id", right[:12], "--answer", 2, "--id", left, "--answer", 1]
    assert data(*resume, "t", *pairs)["state"] == {"a": 1, "b": 2}
    assert data(*resume, "u", "--answer", json.dumps({left: 3, right: 4}))["state"]["b"] == 4


@pytest.mark.parametrize("name", ["builder", "compiled", "make", "with_log", "awaited"])
@pytest.mark.parametrize(
    ("path", "where"),
    [
        ("agent.py", "agent"),
        ("shop/agent.py", "shop.agent"),
        ("a b/my-agent.py", "a b/my-agent.py"),
    ],
)
def test_the_forms_of_a_graph(path, where, name):
    module(ONE_NODE, path)
    module("", "shop/__init__.py")
    assert data("run", f"{where}:{name}", "a.db", "t", "--input", '{"a": 1}')["state"]["b"] == 1
    assert data("state", "a.db", "t")["b"] == 1


def test_a_file_in_a_package_can_import_its_neighbours():
    module(ONE_NODE, "src/shop/parts.py")
    module("", "src/shop/__init__.py")
    module("from .parts import builder", "src/shop/agent.py")
    assert "one" in out("draw", "src/shop/agent.py:builder")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("agent", "agent:builder or agent:compiled"),
        ("agent:bilder", "Did you mean 'builder'?"),
        ("agent:number", "gives a builtins.int"),
        ("agent:needy", "needs the argument 'model'"),
        ("agnet:graph", "There is no module 'agnet'"),
        ("gone.py:graph", "There is no file gone.py"),
        ("broken:graph", "No module named 'not_installed'\n  |   at "),
        ("json.py:graph", "already loaded"),
        ("a.db", "MODULE:GRAPH comes first"),
    ],
)
def test_a_graph_that_cannot_be_loaded(folder, reference, message):
    module(ONE_NODE)
    module("import not_installed", "broken.py")
    module("", "json.py")
    assert message in error("run", reference, "a.db", "t", "--input", "{}")
    assert not (folder / "a.db").exists()


def test_an_async_graph_with_context_and_config():
    module("""
        async def one(state, runtime, config):
            return {"a": [runtime.context["key"], config["configurable"]["model"]]}
        graph = side_by_side(one)
    """)
    given = ["--context", '{"key": 1}', "--config", '{"configurable": {"model": "m"}}']
    assert data("run", "agent:graph", "a.db", "t", "--input", "{}", *given)["state"]["a"] == [
        1,
        "m",
    ]
    cli("replay", "agent:graph", "a.db", *given)
    cli("fork", "a.db", "t", "--into", "u", "--graph", "agent:graph", "--set", "b=2")
    assert data("state", "a.db", "u")["b"] == 2


def test_a_failed_run_names_the_users_line_and_gives_a_traceback_on_request():
    module(ONE_NODE)
    run = ["run", "agent:builder", "a.db", "t", "--input", "{}"]
    message = error(*run, code=1)
    assert "KeyError: 'a'" in message
    assert "agent.py:" in message
    assert "Traceback" not in message
    assert "Traceback" in error("--traceback", *run, code=1)
    assert data(*run, code=1)["status"] == "failed"


def test_the_recursion_limit():
    stopped = error("run", GRAPH, "a.db", "t", "--input", REQUEST, "--recursion-limit", 1, code=1)
    assert "--recursion-limit" in stopped
    assert data("resume", GRAPH, "a.db", "t")["status"] == "paused"


def test_a_busy_thread_exits_with_3(db):
    with EventLog(db) as log:
        lease = database_of(log).lock("waiting")
        cli("resume", GRAPH, db, "waiting", "--answer", "true", code=3)
        cli("delete", db, "waiting", code=3)
        lease.release()


def test_a_fork_reuses_identical_calls_and_can_refuse_the_rest(db):
    for thread in "same", "other":
        cli("fork", db, "paid", "--at", 27, "--into", thread)
    same = data("resume", GRAPH, db, "same", "--answer", "true", "--reuse", "--no-live")
    assert (same["reused"], same["live"], same["state"]) == (2, 0, data("state", db, "paid"))
    other = ["resume", GRAPH, db, "other", "--reuse"]
    assert "live calls are refused" in error(*other, "--answer", "false", "--no-live", code=1)
    assert "Effects: 0 reused, 1 live." in out(*other)


def test_fork_with_an_edit(db):
    edit = ["--graph", GRAPH, "--set", "amount=40", "--actor", "ann"]
    assert data("fork", db, "paid", "--at", 27, *edit)["thread"] == "paid-fork-1"
    assert data("fork", db, "paid")["thread"] == "paid-fork-2"
    assert "Refund $40" in out("resume", GRAPH, db, "paid-fork-1")
    assert "is an experiment" in out("resume", GRAPH, db, "paid-fork-1", "--answer", "true")
    assert "amount=40" in out("resume", GRAPH, db, "paid-fork-1", "--answer", "call")
    assert "amount = 40 → approve by ann" in out("why", db, "paid-fork-1", "receipt")
    assert data("state", db, "paid")["amount"] == 80


def test_fork_replaces_the_result_of_the_effect_at_that_offset(db):
    at = offset_of(db, "paid", "effect_finished", name="get_policy")
    cli("fork", db, "paid", "--at", at, "--into", "u", "--result", '{"percent": 25}')
    assert data("run", GRAPH, db, "u")["state"]["amount"] == 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--set amount=1", "add --graph"),
        (f"--graph {GRAPH} --set amuont=1", "Did you mean 'amount'?"),
        (f"--graph {GRAPH} --set amount", "KEY=VALUE"),
        (f"--graph {GRAPH} --as-node pya", "Did you mean 'pay'?"),
        ("--result 1", "No unfinished task"),
        ("--effect get_order", "give --result"),
        ("--at 99", "from 0 to 42"),
        ("--into waiting", "already exists"),
    ],
)
def test_a_mistaken_fork_leaves_nothing_behind(db, words, message):
    assert message in error("fork", db, "paid", *words.split())
    assert len(data("threads", db)) == 2


def test_recover_finishes_a_killed_run_and_leaves_a_fork_of_it_alone(folder):
    module("""
        def one(state):
            if not os.path.exists("died"):
                open("died", "w").close()
                os._exit(9)
            return {"b": 1}
        graph = side_by_side(one)
    """)
    with spawn("run", "agent:graph", "a.db", "t", "--input", "{}") as doomed:
        doomed.communicate()
    cli("fork", "a.db", "t", "--at", 3, "--into", "u")
    assert [thread["status"] for thread in data("threads", "a.db")] == ["crashed", "paused"]
    assert data("recover", "agent:graph", "a.db") == [
        {"thread": "t", "status": "done", "error": None}
    ]
    assert "0 crashed runs" in out("recover", "agent:graph", "a.db")


def test_a_reader_who_leaves_does_not_stop_a_run():
    with spawn("run", GRAPH, "a.db", "t", "--input", REQUEST) as running:
        running.stdout.close()
        assert (running.stderr.read(), running.wait()) == ("", 0)
    assert data("threads", "a.db")[0]["status"] == "paused"


def test_replay_passes_then_reports_a_change(db, folder):
    cli("export", db, "paid", "paid.jsonl")
    assert "Replayed 3 threads: no divergence." in out("replay", GRAPH, db, "paid.jsonl")
    module("""
        from eventpregel.examples import refund
        graph = StateGraph(refund.Refund)
        for name in "classify", *refund.LOOKUPS, "approve", "pay", "respond":
            graph.add_node(getattr(refund, name))
        graph.add_node("propose", lambda state: {"amount": 81})
        graph.add_edge(START, "classify").add_edge(refund.LOOKUPS, "propose")
        for name in refund.LOOKUPS:
            graph.add_edge("classify", name)
        graph.add_edge("propose", "approve").add_edge("pay", "respond")
        graph.add_conditional_edges("approve", refund.decision)
    """)
    replay = ["replay", "agent:graph", "paid.jsonl"]
    assert "+ 81" in out(*replay, "--html", "a.html", code=1)
    assert "<html" in (folder / "a.html").read_text(encoding="utf-8")
    found = data(*replay, code=1)["replays"][0]["divergence"]
    at = offset_of(db, "paid", "task_wrote", node="propose")
    assert (found["node"], found["offset"]) == ("propose", at)
    cli(*replay, "--stub", "propose")
    cli(*replay, "--ignore", "amount")
    assert len(data("replay", GRAPH, db, "--thread", "waiting")["replays"]) == 1
    assert "Did you mean 'propose'?" in error(*replay, "--stub", "porpose")


def test_replaying_nothing_is_not_a_pass():
    EventLog("empty.db").close()
    assert "nothing to replay" in error("replay", GRAPH, "empty.db")
    assert "does not exist" in error("replay", GRAPH, "gone.jsonl")


def test_a_key_that_is_set_twice_is_refused_before_the_fork_is_made(db):
    edits = "--set", "amount=1", "--set", "amount=2"
    assert "'amount' two values" in error("fork", db, "paid", "--graph", GRAPH, *edits)
    assert len(data("threads", db)) == 2

"""How the commands tell experiments from real threads, and what their hints lead to."""

import shlex
import socket

from eventpregel import EventLog, status
from tests.cli.support import GRAPH, cli, data, error, module, out, spawn

ASKING = """
    def one(state):
        return {"a": [interrupt("first?"), interrupt("second?")]}
    def two(state):
        return {"b": interrupt("other?")}
    graph, both = side_by_side(one), side_by_side(one, two)
"""


def hint(text):
    return shlex.split(text.splitlines()[-1].replace("VALUE", "yes"))[1:]


def test_a_fork_is_an_experiment_unless_it_is_live(db):
    assert "It is an experiment" in out("fork", db, "waiting", "--into", "trial")
    assert "It is live" in out("fork", db, "waiting", "--into", "real", "--live")
    assert "no fork of it can be live" in error("fork", db, "trial", "--live")
    assert [each["thread"] for each in data("threads", db) if each["experiment"]] == ["trial"]
    marked = [line for line in out("threads", db).splitlines() if "(experiment)" in line]
    assert [line.split()[0] for line in marked] == ["trial"]
    assert "(experiment)" in out("resume", GRAPH, db, "trial")
    with EventLog(db) as log:
        assert "an experiment" in str(status(log, "trial"))
        assert "an experiment" not in str(status(log, "real"))


def test_the_list_of_what_waits_leaves_experiments_out(db):
    cli("fork", db, "waiting", "--into", "trial")
    cli("fork", db, "waiting", "--into", "real", "--live")
    paused = "threads", db, "--status", "paused"
    assert [each["thread"] for each in data(*paused)] == ["real", "waiting"]
    listed = [each["thread"] for each in data(*paused, "--experiments")]
    assert listed == ["real", "trial", "waiting"]


def test_recover_leaves_experiments_alone_unless_asked():
    module("""
        def one(state):
            if state["a"] and not os.path.exists("died"):
                open("died", "w").close()
                os._exit(9)
        graph = side_by_side(one)
    """)
    cli("run", "agent:graph", "a.db", "t", "--input", '{"a": false}')
    cli("fork", "a.db", "t", "--into", "u")
    with spawn("run", "agent:graph", "a.db", "u", "--input", '{"a": true}') as doomed:
        doomed.communicate()
    assert data("recover", "agent:graph", "a.db") == []
    recovered = data("recover", "agent:graph", "a.db", "--experiments")
    assert recovered == [{"thread": "u", "status": "done", "error": None}]


def test_a_hint_that_is_pasted_twice_does_not_answer_the_next_question():
    module(ASKING)
    words = hint(out("run", "agent:graph", "a.db", "t", "--input", "{}"))
    assert "second?" in out(*words)
    assert "No open questions" in error(*words)


def test_the_hint_of_a_fork_names_each_question():
    module(ASKING)
    cli("run", "agent:both", "a.db", "t", "--input", "{}")
    words = hint(out("fork", "a.db", "t", "--into", "u", "--graph", "agent:both"))
    assert [question["value"] for question in data(*words)["waiting"]] == ["second?"]


def test_a_hint_keeps_the_flags_that_limit_calls():
    module(ASKING)
    cli("run", "agent:graph", "a.db", "t", "--input", "{}")
    cli("fork", "a.db", "t", "--into", "u", "--live")
    flags = ["--reuse", "--no-live", "--allow-host=localhost"]
    assert hint(out("resume", "agent:graph", "a.db", "u", "--answer", 1, *flags))[-3:] == flags


def test_a_refused_connection_names_the_flag_that_allows_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        module(f"""
            import socket
            def one(state):
                socket.create_connection({server.getsockname()}).close()
            graph = side_by_side(one)
        """)
        cli("run", "agent:graph", "a.db", "t", "--input", "{}")
        cli("fork", "a.db", "t", "--into", "u")
        allow = "--allow-host", "127.0.0.1"
        replay = "replay", "agent:graph", "a.db", "--thread", "t"
        run = "run", "agent:graph", "a.db", "u", "--input", "{}"
        assert " ".join(allow) in out(*replay, code=1)
        assert " ".join(allow) in error(*run, code=1)
        assert data(*replay, *allow)["ok"]
        assert data(*run, *allow)["status"] == "done"

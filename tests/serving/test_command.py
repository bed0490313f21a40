"""`eventpregel serve`: what it loads, what it refuses, and how it is stopped."""

# isort: off
from tests.serving.servers import client_of

import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from eventpregel import EventLog
from tests.cli.support import GRAPH, cli, error, spawn

ROOT = Path(__file__).parents[2]

AGENT = """
import os
from langgraph.graph import START, MessagesState, StateGraph

builder = StateGraph(MessagesState).add_node("say", lambda _: {"messages": [os.environ["WORD"]]})
graph = builder.add_edge(START, "say").compile()
"""


@pytest.fixture
def listening(tmp_path, monkeypatch):
    """What the command would listen with. It binds nothing."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "TOKENS" not in k})
    monkeypatch.setattr("eventpregel.server.listening.listen", lambda *given: calls.append(given))
    monkeypatch.delattr("socket.create_server")
    return calls


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_authentication(listening, host):
    assert "EVENTPREGEL_TOKENS" in error("serve", GRAPH, "a.db", "--host", host)
    assert (listening, os.path.exists("a.db")) == ([], False)
    os.environ["EVENTPREGEL_TOKENS"] = "ada=0123456789abcdef==, bob=fedcba9876543210"
    cli("serve", GRAPH, "a.db", "--host", host)
    [(app, address, port, _)] = listening
    assert (address, port, [*app.state.runs.graphs]) == (host, 2024, ["agent"])


@pytest.mark.parametrize(
    "tokens", ["", "0123456789abcdef", "a=0123456789abcdef,b=0123456789abcdef"]
)
def test_malformed_tokens_are_refused_and_not_shown(listening, tokens):
    os.environ["EVENTPREGEL_TOKENS"] = tokens
    said = error("serve", GRAPH, "a.db")
    assert ("NAME=TOKEN" in said, "0123" in said, listening) == (True, False, [])


def test_a_projects_graphs_are_adopted(listening, tmp_path):
    pytest.importorskip("langgraph.graph")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/a_projects_agent.py").write_text(AGENT)
    (tmp_path / "app/.env").write_text("# A comment\nWORD='from the file'\n")
    graphs = {"one": "./a_projects_agent.py:graph", "two": {"path": "a_projects_agent:graph"}}
    project = {"graphs": graphs, "env": ".env", "dependencies": ["."], "python_version": "3.12"}
    (tmp_path / "app/langgraph.json").write_text(json.dumps(project), encoding="utf-8-sig")
    cli("serve", "app/langgraph.json", "a.db", "--auth", "os:getenv")
    [(app, address, _, _)] = listening
    assert (address, app.state.service.authenticate) == ("127.0.0.1", os.getenv)
    for graph in map(app.state.runs.graphs.get, graphs):
        alone = graph.copy({"checkpointer": None})
        assert alone.invoke({"messages": []})["messages"][0].content == "from the file"


@pytest.mark.parametrize(
    ("project", "said"),
    [
        ('{"graphs": {"a": "a:b"}, "auth": {"path": "auth.py:auth"}}', "section 'auth'"),
        ('{"graphs": {"a": "a:b"}, "auth": {"path": "a:b"}, "auth": null}', "same key twice"),
        ('{"graphs": {"a": "a:b"}, "store": {"ttl": {}}}', "section 'store'"),
        ('{"graphs": {"a": "./gone.py:graph"}}', "no file"),
        ('{"graphs": {"a": 1}}', "must list graphs"),
        ("[]", "must list graphs"),
        ("{", "as JSON"),
    ],
)
def test_a_project_that_cannot_be_honoured_is_refused(listening, project, said):
    Path("langgraph.json").write_text(project)
    assert said in error("serve", "langgraph.json", "a.db")
    assert listening == []


@contextmanager
def server(db, port=0):
    with spawn("serve", "tests.serving.support:slow", db, "--port", port, cwd=ROOT) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving agent at http://127.0.0.1:"), process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch.")
def test_one_stream_sees_a_run_through_a_kill_and_a_drain(tmp_path, monkeypatch):
    monkeypatch.setattr("langgraph_sdk._sync.http._reconnect_delay", lambda *_, **__: 0.01)
    db, gate, seen = tmp_path / "log.db", tmp_path / "gate", []
    with server(db) as (killed, url), client_of(url) as client:
        how = {"stream_mode": ["updates", "custom"], "if_not_exists": "create"}
        stream = client.runs.stream("t", "agent", input={"note": str(gate)}, **how)
        seen += [next(stream) for _ in range(3)]
        killed.kill()
        killed.wait()
        with server(db, port := url.rpartition(":")[2]) as (process, _):
            assert next(stream).data == "waiting"  # The step that was cut short runs again.
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):  # noqa: PT012
                for _ in range(500):
                    httpx.get(f"{url}/ok", trust_env=False)
                    time.sleep(0.01)
            gate.touch()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        with EventLog(db, readonly=True) as log:
            assert log.state("t")["trail"] == ["paid", "waited"]
        with server(db, port):
            seen += stream
    assert [[*part.data] for part in seen if part.event == "updates"] == [
        ["payment"],
        ["wait"],
        ["begin"],
    ]
    assert Path(f"{gate}.ledger").read_text() == "paid\n"

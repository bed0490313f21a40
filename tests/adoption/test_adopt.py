"""What `adopt` takes and refuses, what it logs, and the tools that take a LangGraph graph."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import eventpregel
from eventpregel import Command
from tests.adoption.agents import AGENTS, APPROVE, ASK, LOOK, REFUND, World, bulky
from tests.adoption.support import invoke, on, plain, replay
from tests.cli.support import cli, out
from tests.migrating.server import Anthropic, OpenAI, Server

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import ProviderToolSearchMiddleware, ToolRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import interrupt

from eventpregel.integrations.langgraph import private


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def effects(log, thread="t"):
    return [event for event in log.events(thread) if event.kind == "effect_started"]


def test_each_call_is_one_effect_under_its_own_name(log, world):
    graph, inputs = world.gated()
    app = eventpregel.adopt(graph, log)
    for given in inputs:
        invoke(app, given)
    assert [e.name for e in effects(log)] == ["model", "look_up", "model", "refund", "model"]
    assert effects(log)[3].args == {"order": "A"}


def test_a_replay_notices_another_prompt(log, world):
    invoke(eventpregel.adopt(world.gated(system_prompt="Be kind.")[0], log), ASK)
    report = eventpregel.adopt(world.gated(system_prompt="Be firm.")[0]).replay(log, "t")
    assert (report.ok, report.divergence.node) == (False, "model")


@pytest.mark.parametrize("by_metadata", [False, True])
def test_retry_middleware_cannot_repeat_an_at_most_once_tool(by_metadata, log, world, is_async):
    options = world.flaky(1)
    options["tools"][0].metadata = {"at_most_once": by_metadata}
    graph, _ = world.gated(ToolRetryMiddleware(initial_delay=0), **options)
    app = eventpregel.adopt(graph, log, at_most_once=[] if by_metadata else ["flaky"])
    [question] = invoke(app, ASK, is_async=is_async)["__interrupt__"]
    assert (question.value["effect"], world.calls.count("flaky")) == ("flaky", 1)
    state = invoke(app, Command(resume={"result": "checked by hand"}), is_async=is_async)
    assert (state["messages"][2].content, world.calls.count("flaky")) == ("checked by hand", 1)


def test_a_fork_calls_only_read_only_tools_unasked_even_in_a_subagent(log, world):
    app = eventpregel.adopt(AGENTS["supervisor"](world)[0], log, read_only=["look_up"])
    app.invoke(ASK, on("t"), interrupt_before=["clerk"])
    fork = log.fork("t", into="fork")
    invoke(app, None, fork)
    [question] = invoke(app, APPROVE, fork)["__interrupt__"]
    assert question.value["effect"] == "refund"
    assert [call for call in world.calls if " " in call] == ["look_up A"]


def test_a_tool_call_that_was_edited_while_it_waited_is_not_made_as_it_was(log, world):
    def refund(order: str) -> str:
        """Refund an order."""
        return interrupt("Sure?") and f"refunded {order}"

    app = eventpregel.adopt(create_agent(world.model(REFUND, "Done."), [refund]), log)
    *_, asking = invoke(app, ASK)["messages"]
    asking.tool_calls[0]["args"] = {"order": "B"}
    app.update_state(on("t"), {"messages": [asking]})
    invoke(app, None)
    assert invoke(app, Command(resume="yes"))["messages"][2].content == "refunded B"


def test_a_mark_must_name_a_tool_and_mean_one_thing(world):
    graph, _ = AGENTS["deep_agent"](world)
    eventpregel.adopt(graph, at_most_once="refund", read_only=[world.look_up, "read_file"])
    with pytest.raises(ValueError, match=r"at_most_once names no tool 'refnud'.*'refund'"):
        eventpregel.adopt(graph, at_most_once=["refnud"])
    with pytest.raises(ValueError, match="both read_only and at_most_once"):
        eventpregel.adopt(graph, at_most_once=["refund"], read_only=["refund"])


def test_a_saver_is_replaced_and_never_dropped(world):
    graph, inputs = world.gated(checkpointer=InMemorySaver())
    app = eventpregel.adopt(graph)
    assert [invoke(app, given) for given in inputs][-1]["messages"][-1].content == "Done."
    with closing(sqlite3.connect(":memory:")) as connection:
        graph.checkpointer = SqliteSaver(connection)
        with pytest.raises(TypeError, match=r"SqliteSaver\. Give adopt an EventLog"):
            eventpregel.adopt(graph)
    with pytest.raises(TypeError, match="takes an EventLog"):
        eventpregel.adopt(graph, InMemorySaver())
    with pytest.raises(TypeError, match="takes a LangGraph StateGraph"):
        eventpregel.adopt(app)


def test_a_version_that_lacks_a_private_name_is_refused(world, monkeypatch):
    graph, _ = world.gated()
    monkeypatch.delattr("langgraph._internal._constants.CONFIG_KEY_SEND")
    private.mismatch.cache_clear()
    try:
        with pytest.raises(ImportError, match=r"CONFIG_KEY_SEND.*pip install"):
            eventpregel.adopt(graph)
    finally:
        private.mismatch.cache_clear()


@pytest.mark.parametrize(
    ("name", "dialect"), [("openai:gpt-4o", OpenAI()), ("anthropic:claude-sonnet-4-5", Anthropic())]
)
def test_a_model_given_by_name_is_recorded(name, dialect, log, is_async, monkeypatch, tmp_path):
    provider, key = name.partition(":")[0], "sk-made-up-for-this-test"
    pytest.importorskip(f"langchain_{provider}")
    server = Server()
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", key)
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.url)
    server.will(dialect.whole("Hello."))
    try:
        search = ProviderToolSearchMiddleware(searchable_tools=["refund"])
        middleware = [search] if provider == "anthropic" else []
        agent = create_agent(name, World(tmp_path).tools, middleware=middleware)
        app = eventpregel.adopt(agent, log)
        assert invoke(app, ASK, is_async=is_async)["messages"][-1].text == "Hello."
    finally:
        server.stop()
    assert app.replay(log, "t").ok
    assert [event.name for event in effects(log)] == ["model"]
    log.export("t", tmp_path / "t.jsonl")
    assert key not in (tmp_path / "t.jsonl").read_text()


def test_a_thread_that_langgraph_paused_in_a_subagent_is_imported_and_goes_on(log, world, tmp_path):
    graph, _ = AGENTS["deep_agent"](world)
    with SqliteSaver.from_conn_string(str(tmp_path / "old.db")) as saver:
        graph.checkpointer = saver
        invoke(graph, ASK)
        report = eventpregel.import_langgraph(tmp_path / "old.db", log, graph=graph)
        assert report.threads == ["t"], str(report)
        world.calls.clear()
        expected = plain(invoke(graph, APPROVE)), list(world.calls)
    world.calls.clear()
    assert (plain(invoke(eventpregel.adopt(graph, log), APPROVE)), world.calls) == expected


PROJECT = f"""
from pathlib import Path
from tests.adoption.agents import ASK, World

agent, _ = World(Path()).gated(replies=[{LOOK}, {REFUND}, "Done."])

def test_refund(replay):
    replay(agent, lambda app, config: app.invoke(ASK, config))
"""


def test_the_commands_and_the_fixture_take_a_langgraph_graph(tmp_path, monkeypatch, request):
    (tmp_path / "test_refunds.py").write_text(PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.syspath_prepend(tmp_path)
    graph, decision = "test_refunds:agent", '{"decisions": [{"type": "approve"}]}'
    assert "refund" in out("run", graph, "a.db", "t", "--input", '{"messages": "Refund A."}')
    assert "refunded A" in out("resume", graph, "a.db", "t", "--answer", decision)
    cli("replay", graph, "a.db")
    command = [sys.executable, "-m", "pytest", "-q", "--eventpregel-record", "test_refunds.py"]
    subprocess.run(command, check=True, timeout=150)
    [recording] = tmp_path.rglob("*.jsonl")
    cli("replay", graph, recording)


@pytest.mark.parametrize("on_disk", [True, False], ids=["on disk", "in the store"])
def test_an_experiment_neither_reads_nor_writes_a_deep_agents_files(on_disk, log, world, is_async):
    from deepagents.backends import FilesystemBackend, StoreBackend

    disk = FilesystemBackend(root_dir=world.folder, virtual_mode=True)
    graph, _ = bulky(world, disk if on_disk else StoreBackend(namespace=lambda _: ("files",)))
    app = eventpregel.adopt(graph, log)
    invoke(app, ASK, is_async=is_async)
    files = [path for path in world.folder.rglob("*") if path.is_file()]
    assert len(files) == 2 * on_disk
    for path in files:
        path.write_text("mine")
    report = replay(app, log, is_async=is_async)
    assert report.ok, str(report)
    invoke(app, None, log.fork("t", effects(log)[0].offset - 1, into="fork"), is_async=is_async)
    assert [path.read_text() for path in files] == ["mine"] * len(files)

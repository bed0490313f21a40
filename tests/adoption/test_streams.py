"""An adopted agent streams and traces as it does on LangGraph."""

import asyncio

import pytest

import eventpregel
from tests.adoption.agents import AGENTS, ASK, World
from tests.adoption.support import on, plain

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain.tools import ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import TracePolicy

from tests.agents.fakes import Parrot


def both(build, log):
    theirs = build()
    theirs.checkpointer = InMemorySaver()
    return theirs, eventpregel.adopt(build(), log)


def chunks(app, given, is_async, **options):
    async def collect():
        return [chunk async for chunk in app.astream(given, on("t"), **options)]

    return asyncio.run(collect()) if is_async else list(app.stream(given, on("t"), **options))


def comparable(mode, ns, data):
    where = [part.partition(":")[0] for part in ns]
    if mode == "messages":
        data[0].name = None  # LangGraph names a reply in place, after it has been streamed.
        return where, plain(data[0]), data[1]["langgraph_node"]
    if mode in ("tasks", "debug", "checkpoints"):
        data = data.get("payload", data)
        return where, plain({k: data.get(k) for k in ("name", "values", "next", "result")})
    return where, plain(data)


@pytest.mark.parametrize("mode", ["values", "updates", "messages", "tasks", "checkpoints", "debug"])
@pytest.mark.parametrize("name", ["approval", "supervisor", "deep_agent"])
def test_a_stream_has_langgraphs_chunks(name, mode, log, is_async, tmp_path):
    theirs, ours = (
        [
            comparable(mode, *chunk)
            for chunk in chunks(app, ASK, is_async, stream_mode=mode, subgraphs=True)
        ]
        for app in both(lambda: AGENTS[name](World(tmp_path))[0], log)
    )
    if (name, mode) == ("supervisor", "messages"):  # LangGraph leaves out a handoff's answer.
        assert ours.pop(1)[1][2] == "Successfully transferred to clerk"
    assert ours == theirs != []


def test_tokens_and_custom_chunks_arrive(log, is_async, tmp_path):
    @tool
    def report(runtime: ToolRuntime) -> str:
        """Say how far it is."""
        runtime.stream_writer("half")
        get_stream_writer()("all")
        runtime.emit_output_delta("so far")
        return "reported"

    agent = create_agent(World(tmp_path).model(("report", {}), "Done."), [report])
    assert chunks(eventpregel.adopt(agent), ASK, is_async, stream_mode="custom") == ["half", "all"]
    started, delta, _ = chunks(eventpregel.adopt(agent), ASK, is_async, stream_mode="tools")
    assert (started["tool_name"], delta["delta"]) == ("report", "so far")
    theirs, ours = (
        [message.content for message, _ in chunks(app, ASK, is_async, stream_mode="messages")]
        for app in both(lambda: create_agent(Parrot()), log)
    )
    assert ours == theirs
    assert len(ours) > 3


class Spy(BaseCallbackHandler):
    def __init__(self):
        self.started, self.payloads = [], []

    def on_chain_start(self, serialized, inputs, *, name=None, **_):
        self.started.append(name)
        self.payloads.append((name, inputs))

    def on_chat_model_start(self, *args, **_):
        self.started.append("a model")

    def on_tool_start(self, serialized, *args, **_):
        self.started.append(serialized["name"])


def test_callbacks_see_each_node_model_and_tool_once(log, tmp_path):
    seen = []
    for app in both(lambda: AGENTS["approval"](World(tmp_path))[0], log):
        app.invoke(ASK, {**on("t"), "callbacks": [spy := Spy()]})
        seen.append(spy.started)
    assert seen[1] == seen[0]
    assert "look_up" in seen[1]


def test_a_trace_policy_hides_what_a_node_is_given():
    builder = StateGraph(MessagesState).add_edge(START, "node")
    builder.add_node("node", lambda _: {}, trace_policy=TracePolicy(process_inputs=lambda _: "***"))
    eventpregel.adopt(builder).invoke(ASK, {"callbacks": [spy := Spy()]})
    assert [given for name, given in spy.payloads if name == "node"] == ["***"]


def test_middleware_can_jump_to_the_end(log, tmp_path):
    world = World(tmp_path)
    stop = before_model(can_jump_to=["end"])(lambda state, runtime: {"jump_to": "end"})
    app = eventpregel.adopt(create_agent(world.model("Hello."), middleware=[stop]), log)
    assert len(app.invoke(ASK, on("t"))["messages"]) == 1
    assert world.calls == []

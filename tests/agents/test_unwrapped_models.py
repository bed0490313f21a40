"""Inside a logged task every chat model is recorded, once. Outside one, nothing changes."""

import asyncio
import subprocess
import sys
from contextvars import copy_context
from typing import Any, TypedDict

import pytest

pytest.importorskip("langchain_core")

import httpx
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ConfigurableField

from eventpregel import Command, EventLog, interrupt, record_client, record_model
from tests.agents.fakes import AsyncParrot, Parrot, talker
from tests.agents.support import T, assert_replays, events, invoke, line

HI = {"messages": "hi there"}


class Box(TypedDict, total=False):
    value: object


async def joined(chunks):
    return "".join([chunk.content async for chunk in chunks])


async def first(replies):
    return (await replies)[0].content


async def content(reply):
    return (await reply).content


USES = {
    "invoke": lambda model: model.invoke("a").content,
    "stream": lambda model: "".join(chunk.content for chunk in model.stream("a")),
    "batch": lambda model: model.batch(["a"])[0].content,
    "ainvoke": lambda model: asyncio.run(content(model.ainvoke("a"))),
    "astream": lambda model: asyncio.run(joined(model.astream("a"))),
    "abatch": lambda model: asyncio.run(first(model.abatch(["a"]))),
}


def names(log):
    return [event.name for event in events(log, "effect_started")]


def resumed(log, call, config=T):
    """What `call` gives a node that then pauses and is resumed."""
    app = line(Box, ask=lambda _: {"value": [call(), interrupt("Send?")][0]})
    app = app.compile(checkpointer=log)
    app.invoke({}, config)
    value = app.invoke(Command(resume=True), config)["value"]
    assert_replays(app, log, config=config)
    return value


def delegating():
    """A class that is defined late, and streams through a mixin and a base class."""

    class Mixin:
        def _stream(self, *args, **kwargs):
            return super()._stream(*args, **kwargs)

    class Late(Mixin, AsyncParrot):
        async def _astream(self, *args, **kwargs):
            async for chunk in super()._astream(*args, **kwargs):
                yield chunk

    return Late()


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("make", [Parrot, delegating, lambda: record_model(AsyncParrot())])
def test_every_way_of_calling_is_recorded_once(log, make, use):
    model = make()
    assert resumed(log, lambda: use(model)) == "1: a"
    assert (names(log), len(model.calls)) == (["model"], 1)


def test_a_class_that_a_node_defines_is_recorded(log):
    calls = []

    def ask():
        class Inner(BaseChatModel):
            @property
            def _llm_type(self):
                return "inner"

            def _generate(self, *args, **kwargs):
                raise NotImplementedError

            def _stream(self, *args, **kwargs):
                calls.append(1)
                yield ChatGenerationChunk(message=AIMessageChunk("hello"))

        return USES["stream"](Inner())

    assert (resumed(log, ask), calls) == ("hello", [1])


LATE_IMPORT = """
import sys
from typing import TypedDict
import eventpregel as ep

class State(TypedDict):
    text: str

def ask(state):
    import {module}
    from langchain_core.language_models.fake_chat_models import FakeListChatModel
    return {{"text": FakeListChatModel(responses=["hello"]).invoke("hi").content}}

log = ep.EventLog()
app = ep.StateGraph(State).add_node(ask).add_edge(ep.START, "ask").compile(checkpointer=log)
assert "langchain_core" not in sys.modules
app.invoke({{"text": ""}}, {{"thread_id": "t"}})
print(*(event.name for event in log.events("t") if event.kind == "effect_started"))
"""


@pytest.mark.parametrize(
    "module", ["langchain_core.tools", "eventpregel.integrations.langchain.models"]
)
def test_langchain_may_first_be_imported_by_a_node(module):
    program = LATE_IMPORT.format(module=module)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "model\n", done.stderr


class Remote(Parrot):
    client: Any

    def _reply(self, messages, **_):
        body = {"model": self.model, "messages": [each.content for each in messages]}
        return AIMessage(self.client.post("http://127.0.0.1/chat", json=body).text)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_model_on_a_recorded_client_is_recorded_once(log, use):
    sent = []
    mock = httpx.MockTransport(lambda request: sent.append(1) or httpx.Response(200, text="hello"))
    client = record_client(httpx.Client(transport=mock))

    def ask():
        return use(Remote(client=client)), client.get("http://127.0.0.1/other").text

    assert resumed(log, ask) == ("hello", "hello")
    assert (names(log), len(sent)) == (["model", "HTTP GET"], 2)


class Fixed(Parrot):
    reply: Any

    def _generate(self, *args, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.reply())])


@pytest.mark.parametrize("wrap", [record_model, lambda model: model], ids=["wrapped", "bare"])
def test_a_graph_with_no_log_gets_the_very_reply(wrap):
    reply, got = AIMessage("hello", additional_kwargs={"raw": object()}), []
    model = wrap(Fixed(reply=lambda: reply))
    line(ask=lambda _: got.append(model.invoke("a"))).compile().invoke(HI)
    assert got[0] is reply
    assert model._stream.__func__ is Parrot._stream


def test_a_subgraph_with_no_log_gives_its_calls_to_its_caller(log):
    model = Parrot()
    inner = line(talk=talker(model)).compile(checkpointer=False)
    assert resumed(log, lambda: inner.invoke(HI)["messages"][-1].content) == "1: hi there"
    assert len(model.calls) == 1


def test_the_models_of_a_graph_that_a_model_runs_are_recorded(log, is_async):
    inner = line(talk=talker(record_model(Parrot(), name="inner"))).compile()
    agent = Fixed(reply=lambda: inner.invoke(HI)["messages"][-1])
    invoke(is_async, line(talk=talker(agent, is_async)).compile(checkpointer=log), HI, T)
    assert names(log) == ["model", "inner"]


def test_work_that_outlives_its_node_calls_the_model_plainly(log):
    left = []
    line(leave=lambda _: left.append(copy_context())).compile(checkpointer=log).invoke(HI, T)
    assert left[0].run(Parrot().invoke, "a").content == "1: a"
    assert names(log) == []


def choosing(**configurable):
    return {"configurable": {"thread_id": "t", **configurable}}


def test_a_model_that_the_config_chooses_keeps_its_name():
    base = Parrot().configurable_fields(temperature=ConfigurableField("heat"))
    others = {"made": lambda: Parrot(model="made"), "ready": Parrot(model="ready")}
    model = base.configurable_alternatives(ConfigurableField("which"), **others)
    model, seen = record_model(model, name="writer"), []
    for choice in ({"heat": 1}, {"which": "made"}, {"which": "ready"}):
        log = EventLog()
        assert resumed(log, lambda: model.invoke("a").content, choosing(**choice)) == "1: a"
        seen += [
            (e.name, e.args["model"], e.args["temperature"]) for e in events(log, "effect_started")
        ]
    assert seen == [("writer", "parrot-1", 1), ("writer", "made", 0.5), ("writer", "ready", 0.5)]


@pytest.mark.parametrize("name", ["model", "writer"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_init_chat_model_with_configurable_fields(log, monkeypatch, name, use):
    factory, calls = pytest.importorskip("langchain.chat_models.base"), []
    monkeypatch.setattr(
        factory, "_init_chat_model_helper", lambda **fields: Parrot(calls=calls, **fields)
    )
    model = factory.init_chat_model("small", configurable_fields=["model"]).bind_tools([])
    model = model if name == "model" else record_model(model, name=name)
    assert resumed(log, lambda: use(model), choosing(model="large")) == "1: a"
    [started] = events(log, "effect_started")
    assert (started.name, started.args["model"], len(calls)) == (name, "large", 1)

import asyncio
import threading
import uuid
from typing import TypedDict

import pytest

pytest.importorskip("langchain_core")

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import collect_runs
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from eventpregel import END, TimeoutPolicy, ToolNode, get_runtime
from eventpregel.runtime.state.scope import CURRENT
from tests.agents.fakes import AsyncParrot, Parrot, talker
from tests.agents.support import T, assert_replays, invoke, line, stream

HI = {"messages": "hi"}


class Count(TypedDict):
    n: int


def shape(run):
    return {run.name: [shape(child) for child in run.child_runs]} if run.child_runs else run.name


def said(chunks):
    return [(message.content, about["langgraph_node"]) for message, about in chunks if message.text]


def test_callbacks_see_the_whole_run_tree(is_async):
    def weather(city: str):
        """Look up."""

    inner = line(talk=talker(Parrot().bind_tools([weather]), is_async)).compile(name="team")
    app = line(sub=inner, tools=ToolNode([weather])).compile(name="outer")
    runs, run_id = RunCollectorCallbackHandler(), uuid.uuid4()
    config = {"callbacks": [runs], "run_id": run_id, "run_name": "turn", "tags": ["mine"]}
    state = invoke(is_async, app, HI, config)
    [root] = runs.traced_runs
    assert shape(root) == {
        "turn": [{"sub": [{"team": [{"talk": ["Parrot"]}]}]}, {"tools": ["weather"]}]
    }
    assert (root.id, root.inputs, root.outputs) == (run_id, HI, state)
    tools = root.child_runs[1]
    assert (sorted(tools.tags), tools.metadata["langgraph_step"]) == (["graph:step:2", "mine"], 2)
    assert tools.child_runs[0].tags == ["mine"]


def test_a_failure_ends_the_runs_of_the_node_and_the_graph(is_async):
    runs = RunCollectorCallbackHandler()
    with pytest.raises(ZeroDivisionError):
        invoke(is_async, line(bad=lambda s: 1 / 0).compile(), HI, {"callbacks": [runs]})
    [root] = runs.traced_runs
    assert all("ZeroDivisionError" in run.error for run in (root, *root.child_runs))


def test_a_tracer_that_no_config_names_is_found(log):
    app = line(talk=lambda s: RunnableLambda(dict).invoke({})).compile(checkpointer=log, name="g")
    with collect_runs() as runs:
        app.invoke(HI, T)
        assert [shape(run) for run in runs.traced_runs] == [{"g": [{"talk": ["dict"]}]}]
        assert_replays(app, log)


def test_the_graphs_own_callbacks_add_to_the_calls():
    own, given = RunCollectorCallbackHandler(), RunCollectorCallbackHandler()
    app = line(talk=talker(Parrot())).compile(name="g").with_config(callbacks=[own])
    app.invoke(HI, {"callbacks": [given]})
    for runs in (own, given):
        assert [shape(run) for run in runs.traced_runs] == [{"g": [{"talk": ["Parrot"]}]}]


def test_callbacks_see_a_long_conversation(log, is_async):
    app = line(talk=lambda state: state["messages"] and None).compile(checkpointer=log)
    runs = RunCollectorCallbackHandler()
    state = invoke(is_async, app, {"messages": ["hi"] * 20}, T | {"callbacks": [runs]})
    [root] = runs.traced_runs
    assert [message.content for message in root.outputs["messages"]] == ["hi"] * 20
    assert root.outputs == state


def test_async_handlers_run_on_the_callers_loop():
    loops = []

    class Handler(AsyncCallbackHandler):
        async def on_chain_start(self, *args, **kwargs):
            loops.append(asyncio.get_running_loop())

        on_chain_end = on_chain_start

    async def main():
        await line(a=lambda s: None).compile().ainvoke(HI, {"callbacks": [Handler()]})
        return asyncio.get_running_loop()

    assert [asyncio.run(main())] * 4 == loops


@pytest.mark.parametrize("callbacks", [None, [BaseCallbackHandler()]])
def test_the_ambient_config_is_restored(log, callbacks):
    builder = line(talk=talker(Parrot())).add_conditional_edges("talk", lambda s: END)
    app = builder.compile(checkpointer=log)

    def use(_):
        before = var_child_runnable_config.get()
        for _ in app.stream(HI, T | {"callbacks": callbacks}):
            assert var_child_runnable_config.get() is before
        app.update_state(T, HI, as_node="talk")
        return var_child_runnable_config.get() is before

    assert use(None)
    assert RunnableLambda(use).invoke(None)


def test_a_graph_runs_async_inside_a_chain():
    async def double(state):
        return {"n": state["n"] * 2}

    graph = line(Count, double=double).compile()
    for chain in (RunnableLambda(dict) | graph | dict, graph | dict, {"n": len} | graph):
        assert asyncio.run(chain.ainvoke({"n": 1})) == {"n": 2}
    chain = RunnableLambda(dict) | graph
    assert stream(True, chain, {"n": 2}) == [{"double": {"n": 4}}]


@pytest.mark.parametrize(("own", "steps"), [({}, 24), ({"recursion_limit": 50}, 40)])
def test_a_chain_leaves_the_graph_its_limit(is_async, own, steps):
    builder = line(Count, step=lambda s: {"n": s["n"] + 1})
    builder.add_conditional_edges("step", lambda s: END if s["n"] == steps else "step")
    chain = RunnableLambda(dict) | builder.compile().with_config(own)
    assert invoke(is_async, chain, {"n": 0}) == {"n": steps}


def test_astream_events():
    app = line(talk=talker(AsyncParrot(), True)).compile(name="g")

    async def main():
        return [event async for event in app.astream_events(HI, version="v2")]

    events = asyncio.run(main())
    tokens = [e["data"]["chunk"].content for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "1: hi"
    assert [e["name"] for e in events if e["event"] == "on_chain_end"] == ["talk", "g"]


def test_tokens_count_as_progress():
    beats = []

    async def talk(state):
        attempt = CURRENT.get().attempt
        attempt.last_progress = 0
        async for _ in AsyncParrot().astream("a"):
            beats.append(attempt.last_progress > 0)
            attempt.last_progress = 0

    app = line(talk=(talk, {"timeout": TimeoutPolicy(idle_timeout=60)})).compile()
    asyncio.run(app.ainvoke(HI))
    assert set(beats) == {True}


def test_tokens_arrive_while_the_model_is_still_talking(is_async):
    heard = threading.Event()

    def wait_to_be_heard(word):
        assert word == "1: " or heard.wait(20)

    app = line(talk=talker(Parrot(before_token=wait_to_be_heard), is_async)).compile()

    def hear(chunk):
        heard.set()
        return chunk

    async def listen():
        return [hear(chunk) async for chunk in app.astream(HI, stream_mode="messages")]

    chunks = (
        asyncio.run(listen()) if is_async else map(hear, app.stream(HI, stream_mode="messages"))
    )
    assert said(chunks) == [("1: ", "talk"), ("hi", "talk")]


def test_a_subgraphs_messages_come_once_whether_or_not_it_is_opened(is_async):
    inner = line(talk=talker(Parrot(), is_async), sign=lambda s: {"messages": [("ai", "bye")]})
    app = line(sub=inner.compile()).compile()
    closed = stream(is_async, app, HI, stream_mode="messages")
    assert said(closed) == [("1: hi", "sub"), ("bye", "sub")]
    opened = stream(is_async, app, HI, stream_mode="messages", subgraphs=True)
    assert said(chunk for _, chunk in opened) == [("2: ", "talk"), ("hi", "talk"), ("bye", "sign")]
    assert {ns[0].partition(":")[0] for ns, _ in opened} == {"sub"}


def test_a_nostream_model_is_quiet_and_does_not_hide_what_is_written():
    quiet = Parrot().with_config(tags=["nostream"])
    app = line(think=lambda s: quiet.invoke("secret") and None, talk=talker(quiet)).compile()
    assert said(app.stream(HI, stream_mode="messages")) == [("2: hi", "talk")]


def test_written_messages_come_with_their_final_ids_and_old_ones_do_not(log):
    app = line(
        again=lambda s: {"messages": [*s["messages"], AIMessage("new")]},
        trim=lambda s: {"messages": [RemoveMessage(s["messages"][0].id)]},
    ).compile(checkpointer=log)
    [(message, _)] = app.stream(HI, T, stream_mode="messages")
    assert [message.id] == [kept.id for kept in log.state("t")["messages"]]


def test_a_listener_cannot_change_the_reply():
    changed = threading.Event()

    def talk(state):
        reply = Parrot(disable_streaming=True).invoke("x")
        assert changed.wait(20)
        get_runtime().stream_writer(reply.content)

    for mode, chunk in line(talk=talk).compile().stream(HI, stream_mode=["messages", "custom"]):
        if mode == "messages":
            chunk[0].content = "defaced"
            changed.set()
    assert chunk == "1: x"


@pytest.mark.parametrize("hook", ["on_chain_start", "on_chain_end"])
def test_a_handler_that_masks_in_place_changes_nothing(log, hook, is_async):
    class Customer(TypedDict):
        user: dict

    def mask(self, *arguments, **about):
        arguments[-1]["user"]["card"] = "***"

    handler = type("Mask", (BaseCallbackHandler,), {hook: mask, "raise_error": True})()
    app = line(Customer, sub=line(Customer, node=lambda state: state).compile()).compile(log)
    given = {"user": {"card": "4242"}}
    result = invoke(is_async, app, given, T | {"callbacks": [handler]})
    assert given == result == log.state("t") == {"user": {"card": "4242"}}

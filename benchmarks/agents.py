"""What users run: a chat of LangChain messages whose node calls a model with the whole history.

The model answers at once, so the time is the engine's and LangChain's.
"""

import os
import statistics
import time
from typing import Annotated, TypedDict

from benchmarks.common import config, fingerprint, text, timed


def instant_model(uses_tool=False):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Instant(BaseChatModel):
        _llm_type = "instant"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            number = len(messages)
            if uses_tool and messages[-1].type == "human":
                call = {"name": "look_up", "args": {"order": number}, "id": f"call-{number}"}
                reply = AIMessage("", tool_calls=[call])
            else:
                reply = AIMessage(text("assistant", number))
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Instant()


def chat_graph(engine, shape="plain"):
    """A builder. Its `shape` is plain, subgraph, reducer or pydantic."""
    from langchain_core.messages import AnyMessage
    from pydantic import create_model

    api, model = engine.api, instant_model()

    def own_reducer(old, new):
        return api.add_messages(old, new)

    rule = engine.reducer(own_reducer if shape == "reducer" else api.add_messages)
    hint = Annotated[list[AnyMessage], rule]
    if shape == "pydantic":
        state = create_model("State", messages=(hint, ...))
    else:
        state = TypedDict("State", {"messages": hint})  # noqa: UP013

    def reply(state):
        history = state.messages if shape == "pydantic" else state["messages"]
        return {"messages": [model.invoke(history)]}

    def around(node):
        return api.StateGraph(state).add_node("reply", node).add_edge(api.START, "reply")

    return around(around(reply).compile() if shape == "subgraph" else reply)


def talk(app, turns, thread="t"):
    from langchain_core.messages import HumanMessage

    for turn in range(turns):
        given = {"messages": [HumanMessage(text("user", turn))]}
        result = app.invoke(given, config(thread), durability="sync")
    return result["messages"]


def _timed_chat(engine, path, turns, build):
    with engine.saver(path) as saver:
        app = build(saver)
        talk(app, 2, "warm-up")
        began = time.process_time()
        seconds, messages = timed(talk, app, turns)
        cpu = time.process_time() - began
    return {
        "seconds": seconds / turns,
        "cpu": cpu / turns,
        "result": fingerprint([each.content for each in messages]),
        "bytes": os.path.getsize(path),
    }


def model_chat(engine, path, scale, shape="plain", turns=300):
    builder = chat_graph(engine, shape)
    return _timed_chat(engine, path, turns // scale, lambda log: builder.compile(checkpointer=log))


def tool_agent(engine, path, scale):
    """LangChain's `create_agent`, with one tool call and two model calls a turn."""
    from langchain.agents import AgentState, create_agent
    from langgraph.graph import add_messages

    def look_up(order: int) -> str:
        """Look an order up."""
        return text("tool", order)

    class State(AgentState):
        messages: Annotated[list, engine.reducer(add_messages)]

    def build(saver):
        agent = create_agent(instant_model(uses_tool=True), [look_up], state_schema=State)
        return engine.run_on(saver, agent)

    return _timed_chat(engine, path, 100 // scale, build)


def replay(engine, path, scale):
    """Checking the chat against its recording, in a log that has just been opened."""
    turns, builder = 300 // scale, chat_graph(engine)
    with engine.saver(path, fsync=False) as log:
        talk(builder.compile(log), turns)
    with engine.saver(path) as log:
        seconds, report = timed(builder.compile().replay, log, "t")
    assert report.ok
    return {"seconds": seconds / turns, "result": report.ok}


def fork_and_resume(engine, path, scale):
    """Opening a long chat's log, forking it, and taking one more turn in the fork."""
    builder = chat_graph(engine)
    with engine.saver(path, fsync=False) as log:
        talk(builder.compile(log), 1000 // scale)

    def go_on(name):
        with engine.saver(path) as log:
            return len(talk(builder.compile(log), 1, log.fork("t", into=name)))

    times, results = zip(*(timed(go_on, f"fork {number}") for number in range(5)), strict=True)
    return {"seconds": statistics.median(times), "result": results}

"""LangGraph's graphs and objects inside ours."""

import operator
import uuid
from typing import Annotated, TypedDict

import pytest

import eventpregel as ep
from tests.adoption.agents import APPROVE, ASK, LOOK, World
from tests.adoption.support import invoke, on, replay
from tests.agents.support import line

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph import channels, errors, func, graph, managed, prebuilt, types
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import push_message


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


@pytest.mark.parametrize("called", [False, True], ids=["as the node", "called in it"])
def test_an_agent_in_our_graph_waits_for_its_approval(called, log, is_async, tmp_path):
    world = World(tmp_path)
    agent, _ = world.gated()

    async def awaited(state):
        return await agent.ainvoke(state)

    node = agent if not called else awaited if is_async else lambda state: agent.invoke(state)
    app = line(agent=node, close=lambda _: world.calls.append("close")).compile(log)
    assert "__interrupt__" in invoke(app, ASK, is_async=is_async)
    assert world.calls == ["model", "look_up A", "model"]
    [task] = app.get_state(on("t"), subgraphs=True).tasks
    assert task.state.next == ("HumanInTheLoopMiddleware.after_model",)
    assert invoke(app, APPROVE, is_async=is_async)["messages"][-1].content == "Done."
    assert replay(app, log, is_async=is_async).ok
    assert [call for call in world.calls if " " in call] == ["look_up A", "refund A"]


def test_their_commands_sends_and_overwrites_steer_our_graph(log):
    builder = ep.StateGraph(State).add_edge(ep.START, "first")
    builder.add_node("first", lambda _: types.Command(update={"log": [1]}, goto="second"))
    builder.add_node("second", lambda _: {"log": types.Overwrite([2])})
    builder.add_conditional_edges("second", lambda _: [types.Send("third", 3)], ["third"])
    builder.add_node(
        "third", lambda n: [ep.Command(update={"log": [n]}, goto=types.Send("last", 4))]
    )
    builder.add_node("last", lambda n: {"log": [n, types.interrupt("more?")]})
    app = builder.compile(log)
    [question] = app.invoke({}, on("t"))["__interrupt__"]
    assert question.value == "more?"
    assert app.invoke(types.Command(resume={question.id: None}), on("t"))["log"] == [2, 3, 4, None]
    app.update_state(on("t"), {"log": types.Overwrite([0])})
    assert app.get_state(on("t")).values == {"log": [0]}
    assert app.replay(log, "t").ok


def test_their_reducers_channels_and_managed_values_work_in_our_state(log):
    def merge(old, new):
        return graph.add_messages(old, new)

    class Mixed(graph.MessagesState):
        wrapped: Annotated[list, merge]
        events: Annotated[list, channels.Topic(str, accumulate=True)]
        total: Annotated[int, channels.DeltaChannel(lambda old, new: old + sum(new))]
        left: managed.RemainingSteps

    def node(state):
        push_message(AIMessage("pushed", id="p"))
        return {"messages": "a", "wrapped": "b", "events": "c", "total": state["left"]}

    app = line(Mixed, one=node, two=node).compile(log)
    state = app.invoke({}, on("t"))
    assert [message.content for message in state["messages"]] == ["pushed", "a", "a"]
    assert (len(state["wrapped"]), state["events"], state["total"]) == (2, ["c", "c"], 24 + 23)
    assert app.replay(log, "t").ok


def test_their_task_is_not_made_again(log):
    calls = []

    @func.task
    def double(n):
        calls.append(n)
        return 2 * n

    app = line(State, node=lambda _: {"log": [double(2).result(), ep.interrupt("?")]}).compile(log)
    app.invoke({}, on("t"))
    assert app.invoke(ep.Command(resume="yes"), on("t"))["log"] == [4, "yes"]
    assert calls == [2]


@pytest.mark.parametrize("maker", [prebuilt, ep], ids=["their node", "our node"])
def test_a_tool_may_return_their_command(maker, log, tmp_path):
    def look_up(order: str, call: Annotated[str, InjectedToolCallId]):
        """Look up an order."""
        calls.append(order)
        return types.Command(update={"messages": [ToolMessage("found", tool_call_id=call)]})

    calls, model = [], World(tmp_path).model(LOOK)
    nodes = {"chat": lambda state: {"messages": model.invoke(state["messages"])}}
    app = line(**nodes, tools=maker.ToolNode([look_up])).compile(log)
    assert app.invoke(ASK, on("t"))["messages"][-1].content == "found"
    assert app.replay(log, "t").ok
    assert calls == ["A"]


def test_their_error_classes_catch_ours():
    builder = graph.StateGraph(State).add_node("again", lambda _: {})
    builder.add_edge(graph.START, "again").add_edge("again", "again")
    with pytest.raises(errors.GraphRecursionError):
        ep.adopt(builder.compile().with_config(recursion_limit=3)).invoke({})


def test_what_cannot_be_carried_is_refused_by_name(log):
    workflow = func.entrypoint()(lambda given: given)
    with pytest.raises(TypeError, match="@entrypoint or a bare Pregel"):
        ep.adopt(workflow)
    with pytest.raises(TypeError, match="@entrypoint or a bare Pregel"):
        ep.StateGraph(State).add_node("node", workflow)
    with pytest.raises(TypeError, match="@entrypoint or a bare Pregel"):
        line(State, node=lambda state: workflow.invoke(state)).compile().invoke({})

    builder = graph.StateGraph(State).add_node("node", lambda _: {}).add_edge(graph.START, "node")
    apart = builder.compile(InMemorySaver())
    app = line(State, node=lambda state: apart.invoke(state, on("another"))).compile(log)
    with pytest.raises(TypeError, match="on a thread of its own saver"):
        app.invoke({}, on("t"))


def test_the_same_agent_still_runs_on_langgraph(log, is_async, tmp_path):
    from langgraph_supervisor.handoff import create_handoff_back_messages

    world = World(tmp_path)
    agent, inputs = world.gated(checkpointer=InMemorySaver())
    invoke(ep.adopt(agent, log), ASK)
    logged = len(list(log.events("t")))
    first, last = (invoke(agent, given, is_async=is_async) for given in inputs)
    assert type(first["__interrupt__"][0]) is types.Interrupt
    assert last["messages"][-1].content == "Done."
    assert (len(list(log.events("t"))), world.calls.count("look_up A")) == (logged, 2)
    drawn = {create_handoff_back_messages("a", "b")[1].tool_call_id for _ in range(2)}
    assert len(set(map(uuid.UUID, drawn))) == 2

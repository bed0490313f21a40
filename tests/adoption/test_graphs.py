"""A StateGraph's own features, each beside LangGraph."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

import eventpregel

pytest.importorskip("langgraph")

from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import BaseChannel, DeltaChannel, EphemeralValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import EmptyChannelError, NodeError, NodeTimeoutError
from langgraph.graph import START, StateGraph
from langgraph.graph.message import _messages_delta_reducer
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, interrupt
from pydantic import BaseModel

T = {"configurable": {"thread_id": "t"}}
GRAPHS = []


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


def says(text):
    return lambda _: {"log": [text]}


def line(*nodes, state=State):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0][0])


@GRAPHS.append
def retries_and_a_handler(calls):
    def fail(state):
        calls.append("fail")
        raise ConnectionError("down")

    def handle(state, error: NodeError):
        return Command(update={"log": [f"{error.node}: {error.error}"]}, goto="after")

    retry = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(State).add_node(fail, retry_policy=retry, error_handler=handle)
    return builder.add_node("after", says("after")).add_edge(START, "fail").compile(), [{}]


@GRAPHS.append
def a_timeout(calls):
    async def hang(state):
        calls.append("hang")
        if len(calls) == 1:
            await asyncio.Event().wait()
        return {"log": ["in time"]}

    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=NodeTimeoutError)
    builder = StateGraph(State).add_node(hang, timeout=0.5, retry_policy=retry)
    return builder.add_edge(START, "hang").compile(), [{}]


@GRAPHS.append
def a_cache_and_a_deferred_node(calls):
    def square(n):
        calls.append(n)
        return {"log": [n * n]}

    builder = StateGraph(State).add_node(square, cache_policy=CachePolicy())
    builder.add_node("sum", lambda state: {"log": [sum(state["log"])]}, defer=True)
    builder.add_conditional_edges(START, lambda _: [Send("square", 2), Send("square", 3)])
    builder.add_edge("square", "sum")
    return builder.compile(cache=InMemoryCache()), [{}, {}]


class Tally(BaseChannel):
    """Shows how many writes it has had, and saves them all."""

    ValueType = UpdateType = int
    seen = ()

    def from_checkpoint(self, checkpoint):
        fresh = Tally(self.typ)
        fresh.seen = checkpoint if isinstance(checkpoint, list) else []
        return fresh

    def checkpoint(self):
        return list(self.seen)

    def update(self, values):
        self.seen = [*self.seen, *values]
        return bool(values)

    def get(self):
        if not self.seen:
            raise EmptyChannelError
        return len(self.seen)


@GRAPHS.append
def channels_of_every_kind(calls):
    class Kinds(TypedDict, total=False):
        tally: Annotated[int, Tally]
        batches: Annotated[
            list, DeltaChannel(lambda old, new: [*old, *(n for w in new for n in w)])
        ]
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]
        brief: Annotated[str, EphemeralValue]

    hello = HumanMessage("hello", id="1")
    first = {"tally": 7, "batches": [1], "brief": "x", "messages": [hello], "unknown": 0}
    second = {"tally": 8, "batches": Overwrite([2]), "messages": [RemoveMessage("none")]}
    nodes = ("a", lambda _: first), ("b", lambda _: second), ("c", lambda _: {"batches": [3]})
    return line(*nodes, state=Kinds).compile(interrupt_after=["a", "b"]), [{}, None, None]


@GRAPHS.append
def a_subgraph_that_asks_and_leaves(calls):
    def leave(state):
        return Command(graph=Command.PARENT, update={"log": [interrupt("?")]}, goto="end")

    builder = line(("inner", line(("leave", leave)).compile())).add_node("end", says("end"))
    return builder.compile(), [{}, Command(resume="left")]


@GRAPHS.append
def a_pydantic_state_and_more_steps_than_our_default(calls):
    class Count(BaseModel):
        n: int = 0

    builder = line(("add", lambda state: {"n": state.n + 1}), state=Count)
    builder.add_conditional_edges(
        "add", lambda state: state.n < 60, {True: "add", False: "__end__"}
    )
    return builder.compile(), [{}]


def run(app, inputs):
    results = [asyncio.run(app.ainvoke(given, T)) for given in inputs]
    return [{**r, "__interrupt__": [i.value for i in r.get("__interrupt__", ())]} for r in results]


@pytest.mark.filterwarnings("error::eventpregel.GraphWarning")
@pytest.mark.parametrize("build", GRAPHS, ids=lambda build: build.__name__)
def test_a_graph_runs_as_on_langgraph(build, log):
    theirs, inputs = build(their_calls := [])
    theirs.checkpointer = InMemorySaver()
    app = eventpregel.adopt(build(calls := [])[0], log)
    assert run(app, inputs) == run(theirs, inputs)
    assert sorted(calls) == sorted(their_calls)
    if build.__name__ != "a_timeout":  # Its node hangs by a count that no log holds.
        assert app.replay(log, "t").ok


def test_our_graph_can_be_a_node_of_theirs_once_that_is_adopted(log):
    inner = eventpregel.adopt(line(("ask", lambda _: {"log": [interrupt("?")]})))
    app = eventpregel.adopt(line(("inner", inner), ("end", says("end"))), log)
    app.invoke({}, T)
    assert app.invoke(Command(resume="yes"), T) == {"log": ["yes", "end"]}

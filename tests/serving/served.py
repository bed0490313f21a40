"""The graphs that the tests serve."""

import os
from typing import TypedDict

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.tools import tool

from eventpregel import (
    START,
    Command,
    MessagesState,
    StateGraph,
    get_config,
    get_store,
    get_stream_writer,
)
from tests.serving.support import State, ask, begin, chain, slow


async def reply(state):
    get_stream_writer()({"thinking": True})
    model = GenericFakeChatModel(messages=iter([f"you said {state['messages'][-1].content}"]))
    return {"messages": [await model.ainvoke(state["messages"])]}


@tool
def charge():
    """It always fails."""
    raise ValueError(f"declined by postgresql://bank:hunter2-hunter2@db/x for {os.getenv('A_KEY')}")


def fail(state):
    charge.invoke({"type": "tool_call", "id": "1", "name": "charge", "args": {}})


class Context(TypedDict, total=False):
    tone: str


def echo(state, runtime):
    stored, given = get_store().get(("users",), "ada"), get_config()["configurable"]
    seen = [runtime.context, given.get("user"), given["langgraph_auth_user_id"]]
    return Command(update={"trail": [*seen, stored and stored.value]})


GRAPHS = {
    "chat": StateGraph(MessagesState)
    .add_node(reply)
    .add_edge(START, "reply")
    .compile()
    .with_config(metadata={"db_password": "hunter2"}),
    "approval": chain(begin, ask),
    "nested": StateGraph(State).add_node("in", chain(begin, ask)).add_edge(START, "in").compile(),
    "slow": slow,
    "failing": chain(fail),
    "echo": StateGraph(State, Context).add_node(echo).add_edge(START, "echo").compile(),
}

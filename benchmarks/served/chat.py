"""A LangGraph graph for both servers: one model call, whose 39 tokens take no time."""

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langgraph.graph import START, MessagesState, StateGraph


async def reply(state: MessagesState) -> MessagesState:
    model = GenericFakeChatModel(messages=iter([" ".join(["word"] * 20)]))
    return {"messages": [await model.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()

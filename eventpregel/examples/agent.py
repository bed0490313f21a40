"""A tool-calling agent. One tool waits for approval, and the other is not repeated meanwhile."""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.tools import tool

from eventpregel import (
    START,
    CompiledGraph,
    EventLog,
    MessagesState,
    StateGraph,
    ToolNode,
    idempotency_key,
    interrupt,
    tools_condition,
)
from eventpregel.examples.running import command

INPUT = {"messages": "Order 40 hinges, and tell me how many bolts we have."}

STOCK = {"bolts": 120, "hinges": 3}


@tool
def count_stock(item: str) -> str:
    """Count an item in the warehouse."""
    return f"{STOCK.get(item, 0)} {item} in stock"


@tool
def place_order(item: str, quantity: int) -> str:
    """Order more of an item from the supplier."""
    if not interrupt(f"Order {quantity} {item}?"):
        return "The order was declined"
    # A real supplier would be sent this key, and so ignore a repeat after a crash.
    return f"Ordered {quantity} {item}, reference {idempotency_key()[:8]}"


def build(model: BaseChatModel, log: EventLog) -> CompiledGraph:
    tools = [count_stock, place_order]
    assistant = model.bind_tools(tools)

    def think(state: MessagesState) -> dict[str, Any]:
        prompt = [SystemMessage("You look after a warehouse. Be brief."), *state["messages"]]
        return {"messages": [assistant.invoke(prompt)]}

    builder = StateGraph(MessagesState)
    builder.add_node("think", think)
    builder.add_node("tools", ToolNode(tools))
    builder.add_edge(START, "think")
    builder.add_conditional_edges("think", tools_condition)
    builder.add_edge("tools", "think")
    return builder.compile(checkpointer=log)


def script(messages: Sequence[BaseMessage]) -> AIMessage:
    if results := [message.text for message in messages if message.type == "tool"]:
        return AIMessage(". ".join(results) + ".")
    calls = [
        {"id": "call-1", "name": "place_order", "args": {"item": "hinges", "quantity": 40}},
        {"id": "call-2", "name": "count_stock", "args": {"item": "bolts"}},
    ]
    return AIMessage("", tool_calls=calls)


main = command(build, script, INPUT, __doc__)

if __name__ == "__main__":
    main()

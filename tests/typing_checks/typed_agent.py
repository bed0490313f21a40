"""A user's program. Each `type: ignore` marks a mistake that the checkers must catch."""

from dataclasses import dataclass
from datetime import datetime
from operator import add
from typing import Annotated, Literal, TypedDict, assert_type

from eventpregel import (
    END,
    START,
    Command,
    CompiledStateGraph,
    Event,
    EventLog,
    MessagesState,
    RemainingSteps,
    RetryPolicy,
    Runtime,
    Send,
    StateGraph,
    StateSnapshot,
    StreamWriter,
    effect,
    entrypoint,
    get_runtime,
    interrupt,
    now,
    task,
)


class State(TypedDict):
    orders: list[str]
    amounts: Annotated[list[int], add]
    left: RemainingSteps


class Chat(MessagesState):
    topic: str


@dataclass
class Shop:
    limit: int


@effect
def price(order: str) -> int:
    return len(order)


@effect(at_most_once=True)
async def refund(amount: int) -> str:
    return f"paid {amount}"


@task
def double(number: int) -> int:
    return number * 2


@task(retry_policy=RetryPolicy(max_attempts=2))
async def halve(number: int) -> float:
    return number / 2


def spread(state: State) -> list[Send]:
    return [Send("look_up", order) for order in state["orders"]]


def look_up(order: str, writer: StreamWriter) -> dict[str, list[int]]:
    writer(assert_type(now(), datetime))
    return {"amounts": [assert_type(price(order), int)]}


def decide(state: State, runtime: Runtime[Shop]) -> Command[Literal["pay", "__end__"]]:
    assert_type(state["left"], int)
    assert_type(get_runtime(Shop).context, Shop)
    if sum(state["amounts"]) < runtime.context.limit or interrupt("Pay?"):
        return Command(goto="pay")
    return Command(goto=END)


async def pay(state: State) -> None:
    assert_type(await refund(sum(state["amounts"])), str)
    assert_type(await halve(await double(1)), float)


@entrypoint()
def count(number: int) -> entrypoint.final[int, str]:
    return entrypoint.final(value=double(number).result(), save="seen")


def build(log: EventLog) -> CompiledStateGraph[State, Shop]:
    builder = StateGraph(State, context_schema=Shop)
    builder.add_node(look_up).add_node("decide", decide).add_node(pay, timeout=5)
    builder.add_conditional_edges(START, spread, ["look_up"]).add_edge("look_up", "decide")
    return builder.compile(checkpointer=log)


async def main() -> None:
    config = {"configurable": {"thread_id": "t"}}
    with EventLog() as log:
        app = build(log)
        await app.ainvoke({"orders": ["A1"]}, config, context=Shop(1), durability="sync")
        async for chunk in app.astream(
            Command(resume=True), config, context=Shop(1), stream_mode=["updates", "custom"]
        ):
            print(chunk)
        assert_type(app.get_state(config), StateSnapshot)
        assert_type(next(log.events("t")), Event)
        assert_type(log.verify().ok, bool)
    count.invoke(1)


def mistakes(app: CompiledStateGraph[State, Shop]) -> Command[Literal["pay"]]:
    price(7)  # type: ignore[arg-type]
    double("one")  # type: ignore[arg-type]
    app.invoke({}, stream_mode="update")  # type: ignore[arg-type]
    app.invoke({}, contxt=Shop(1))  # type: ignore[call-arg]
    StateGraph(State).compile(checkpointer="agent.db")  # type: ignore[arg-type]
    return Command(goto="pya")  # type: ignore[arg-type]

"""Three slow steps, of which the second pays. Each payment is a line in the file `LEDGER`."""

import asyncio
import os
from operator import add
from typing import Annotated, TypedDict

from eventpregel import START, StateGraph, effect, idempotency_key


class Order(TypedDict):
    order: str
    trail: Annotated[list[str], add]


@effect
async def charge(order: str) -> None:
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{order} {idempotency_key()}\n")


def step(name: str):
    async def node(state: Order) -> dict[str, list[str]]:
        await asyncio.sleep(0.3)
        if name == "pay":
            await charge(state["order"])
        return {"trail": [f"{name} {state['order']}"]}

    return name, node


graph = StateGraph(Order).add_sequence([step("check"), step("pay"), step("ship")])
graph.add_edge(START, "check")

"""A refund agent: it looks things up in parallel, asks a person, and only then pays.

This is the graph that `eventpregel demo` runs. The model is scripted and the shop is three tables,
so it needs no key and no network. Each stands behind an `@effect`, where a real one would.
"""

import re
import time
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from eventpregel import START, StateGraph, effect, idempotency_key, interrupt

REQUEST = "My kettle from order A-1042 arrived cracked."

ORDERS = {"A-1042": {"item": "kettle", "paid": 80}, "A-1043": {"item": "teapot", "paid": 35}}
POLICIES = {"damaged": {"percent": 100}, "unwanted": {"percent": 50}}
EARLIER_REFUNDS = {"A-1042": 0, "A-1043": 10}


class Refund(TypedDict, total=False):
    request: str
    order_id: str
    reason: str
    order: dict[str, Any]
    policy: dict[str, int]
    refunded: int
    amount: int
    approved: bool
    receipt: str
    reply: str


# The outside world


@effect(read_only=True)
def scripted_model(prompt: str) -> Any:
    """Stands in for a language model, with a fixed rule for each of this agent's prompts."""
    task, _, text = prompt.partition(": ")
    if task == "Classify":
        order = re.search(r"A-\d+", text)
        damaged = re.search("cracked|broken|damaged", text)
        return {
            "order_id": order[0] if order else "",
            "reason": "damaged" if damaged else "unwanted",
        }
    return f"Thank you for writing. {text}"


@effect(read_only=True)
def get_order(order_id: str) -> dict[str, Any]:
    time.sleep(0.03)
    if order_id not in ORDERS:
        raise LookupError(f"The shop has no order {order_id!r}. It has {', '.join(ORDERS)}.")
    return ORDERS[order_id]


@effect(read_only=True)
def get_policy(reason: str) -> dict[str, int]:
    time.sleep(0.02)
    return POLICIES[reason]


@effect(read_only=True)
def get_refunds(order_id: str) -> int:
    time.sleep(0.04)
    return EARLIER_REFUNDS.get(order_id, 0)


@effect
def send_money(order_id: str, amount: int) -> str:
    """A payment service would be given this key, so that a call repeated after a crash is free."""
    return f"re_{idempotency_key()[:8]}"


# The nodes


def classify(state: Refund) -> Refund:
    found = scripted_model(f"Classify: {state['request']}")
    return {"order_id": found["order_id"], "reason": found["reason"]}


def find_order(state: Refund) -> Refund:
    return {"order": get_order(state["order_id"])}


def find_policy(state: Refund) -> Refund:
    return {"policy": get_policy(state["reason"])}


def find_refunds(state: Refund) -> Refund:
    return {"refunded": get_refunds(state["order_id"])}


def propose(state: Refund) -> Refund:
    due = state["order"]["paid"] * state["policy"]["percent"] // 100
    return {"amount": max(due - state["refunded"], 0)}


def propose_capped(state: Refund) -> Refund:
    return {"amount": min(propose(state)["amount"], 30)}


def approve(state: Refund) -> Refund:
    answer = interrupt(f"Refund ${state['amount']} for the {state['order']['item']}?")
    return {"approved": answer in (True, "yes")}


def decision(state: Refund) -> Literal["pay", "respond"]:
    return "pay" if state["approved"] else "respond"


def pay(state: Refund) -> Refund:
    return {"receipt": send_money(state["order_id"], state["amount"])}


def respond(state: Refund) -> Refund:
    news = f"We refunded ${state['amount']}." if state["approved"] else "We cannot refund this."
    return {"reply": scripted_model(f"Reply: {news}")}


LOOKUPS = ["find_order", "find_policy", "find_refunds"]


def build(proposal: Callable[[Refund], Refund]) -> StateGraph[Refund]:
    builder = StateGraph(Refund)
    for node in classify, find_order, find_policy, find_refunds:
        builder.add_node(node)
    builder.add_node("propose", proposal)
    for node in approve, pay, respond:
        builder.add_node(node)
    builder.add_edge(START, "classify")
    for lookup in LOOKUPS:
        builder.add_edge("classify", lookup)
    builder.add_edge(LOOKUPS, "propose")
    builder.add_edge("propose", "approve")
    builder.add_conditional_edges("approve", decision)
    return builder.add_edge("pay", "respond")


builder = build(propose)
graph = builder.compile(name="refund")
"""It has no log yet: a command gives it one, or use `builder.compile(checkpointer=...)`."""

capped = build(propose_capped).compile(name="refund")
"""The agent under a new rule, to try on the threads of the old one."""

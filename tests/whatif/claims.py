"""An insurer's agent, whose rule, prompt and question a test can change."""

from typing import Any, TypedDict

from eventpregel import END, START, Command, EventLog, StateGraph, effect, interrupt

MADE = []
"""The calls that were really made, in this process."""


class Claim(TypedDict, total=False):
    amount: int
    risk: str
    decision: str
    approved: bool
    receipt: str
    note: Any


@effect(read_only=True)
def model(prompt):
    MADE.append(("model", prompt))
    return {"model": "m", "text": "low", "usage": {"input_tokens": 7, "output_tokens": 3}}


@effect
def pay(amount):
    MADE.append(("pay", amount))
    return f"paid {amount}"


def claims(log=None, *, limit=100, prompt="Assess", question="Pay {}?", fee=0, note=None):
    def assess(state):
        risk = model(f"{prompt} {state['amount']}")["text"]
        return {"risk": risk} | ({} if note is None else {"note": note(state)})

    builder = StateGraph(Claim).add_node(assess).add_edge(START, "assess")
    builder.add_node("decide", lambda s: {"decision": "pay" if s["amount"] <= limit else "review"})
    builder.add_node("review", lambda s: {"approved": interrupt(question.format(s["amount"]))})
    builder.add_node("pay", lambda s: {"receipt": pay(s["amount"] - fee)})
    builder.add_edge("assess", "decide")
    builder.add_conditional_edges("decide", lambda s: s["decision"], ["pay", "review"])
    builder.add_conditional_edges("review", lambda s: "pay" if s["approved"] else END)
    return builder.compile(checkpointer=log)


def cautious():
    return claims(limit=50, prompt="Weigh")


def on(thread):
    return {"configurable": {"thread_id": thread}}


def record(log=None, more=0):
    """`small` and `middle` are paid at once, `large` after review, and `waiting` not yet."""
    log = log or EventLog()
    app, amounts = claims(log), {"small": 10, "middle": 80, "large": 200, "waiting": 300}
    for thread, amount in (amounts | {f"more-{n:03}": 51 + n % 40 for n in range(more)}).items():
        app.invoke({"amount": amount}, on(thread))
    app.invoke(Command(resume=True), on("large"))
    MADE.clear()
    return log


def outcomes(report):
    return {each.thread: each.outcome for each in report.threads}

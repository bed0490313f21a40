import operator
from itertools import pairwise
from typing import Annotated, Any, TypedDict

from eventpregel import START, Command, StateGraph
from eventpregel.examples import refund


class State(TypedDict, total=False):
    a: Any
    b: Any
    items: Annotated[list, operator.add]


def config(thread="t", actor=None, **more):
    metadata = {"actor": actor} if actor else {}
    return {"configurable": {"thread_id": thread}, "metadata": metadata, **more}


def line(**nodes):
    """A builder whose nodes run one after the other."""
    builder = StateGraph(State)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for source, target in pairwise([START, *nodes]):
        builder.add_edge(source, target)
    return builder


def counter():
    """Counts `a` up to `b`, a step at a time."""
    builder = line(tick=lambda state: {"a": state["a"] + 1})
    return builder.add_conditional_edges("tick", lambda s: "tick" if s["a"] < s["b"] else [])


def record_refund(log, thread="t", *answers):
    app = refund.builder.compile(log, name="refund")
    app.invoke({"request": refund.REQUEST}, config(thread, "customer"))
    for answer in answers:
        app.invoke(Command(resume=answer), config(thread, "manager"))
    return app


def offset_of(log, kind, thread="t", **fields):
    return next(
        event.offset
        for event in log.events(thread)
        if event.kind == kind and all(getattr(event, k) == v for k, v in fields.items())
    )

"""A small order agent whose every part can be swapped, to see what replay makes of the change."""

from contextlib import suppress
from operator import add
from typing import Annotated, TypedDict

from eventpregel import END, START, Command, EventLog, StateGraph, effect, interrupt

THREAD = {"configurable": {"thread_id": "t"}}
FORK = {"configurable": {"thread_id": "f"}}


def state_with(reducer):
    class Order(TypedDict, total=False):
        item: str
        price: int
        notes: Annotated[list, reducer]

    return Order


def shop(calls, log=None, *, prompt="price of", reducer=add, **swapped):
    @effect(read_only=True)
    def quote(prompt):
        calls.append(prompt)
        return 40

    @effect
    def charge(amount):
        calls.append(amount)
        return f"receipt {amount}"

    parts = {
        "price": lambda s: {"price": quote(f"{prompt} {s['item']}"), "notes": ["priced"]},
        "approve": lambda s: {"notes": [interrupt({"pay": s["price"]})]},
        "route": lambda s: "pay" if s["notes"][-1] == "yes" else END,
        "pay": lambda s: {"notes": [charge(s["price"])]},
    }
    parts |= {name: make(quote, charge) for name, make in swapped.items()}
    builder = StateGraph(state_with(reducer))
    for name in ("price", "approve", "pay"):
        builder.add_node(name, parts[name])
    builder.add_edge(START, "price").add_edge("price", "approve")
    return builder.add_conditional_edges("approve", parts["route"]).compile(log)


def recorded(answer="yes"):
    log = EventLog()
    app = shop([], log)
    app.invoke({"item": "tea"}, THREAD)
    app.invoke(Command(resume=answer), THREAD)
    return log


def fork_before_it_ran(builder, given, edit=None, failing=()):
    app = builder.compile(EventLog())
    app.invoke(given, THREAD, interrupt_before="*")
    app.checkpointer.fork("t", into="f")
    with suppress(*failing):
        app.invoke(None, THREAD)
    if edit:
        app.update_state(FORK, edit)
    return app


def offset_of(log, kind, node=None, thread="t"):
    return next(e.offset for e in log.events(thread) if e.kind == kind and node in (None, e.node))


def line(schema, log=None, **nodes):
    """The nodes one after another. Each is a function, or (function, options)."""
    builder, previous = StateGraph(schema), START
    for name, node in nodes.items():
        action, options = node if isinstance(node, tuple) else (node, {})
        builder.add_node(name, action, **options).add_edge(previous, name)
        previous = name
    return builder.compile(log)

"""A graph that puts one marker text in every place where a user's text can go."""

from operator import add
from typing import Annotated, TypedDict

import eventpregel as ep

MARKER = "Zq7marker4Ada"

State = TypedDict("State", {"text": str, MARKER: Annotated[list, add]}, total=False)


@ep.effect(name=f"look_up_{MARKER}", read_only=True)
def look_up(text):
    return f"{text} " * 2000  # enough for a snapshot


def fetch(state, store):
    store.put(("users", MARKER), MARKER, {MARKER: state["text"]})
    if state["text"].startswith("fail"):
        raise ValueError(state["text"])
    return {MARKER: [look_up(state["text"])]}


def ask(state):
    return {"text": ep.interrupt(f"May {state['text']}?")}


def build(asking="ask"):
    inner = ep.StateGraph(State).add_node(f"fetch {MARKER}", fetch)
    inner.add_edge(ep.START, f"fetch {MARKER}")
    builder = (
        ep.StateGraph(State).add_node(f"inner {MARKER}", inner.compile()).add_node(asking, ask)
    )
    builder.add_edge(ep.START, f"inner {MARKER}").add_edge(f"inner {MARKER}", asking)
    return builder


graph = build().compile(store=ep.InMemoryStore(), name=MARKER)
renamed = build(f"ask {MARKER}").compile(store=ep.InMemoryStore(), name=MARKER)

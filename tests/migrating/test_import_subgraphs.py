"""After an import, each call of a subgraph keeps its own result, and a memory is not lost."""

import operator
import sqlite3
from contextlib import closing
from typing import Annotated, Any, TypedDict

import pytest

import eventpregel
from eventpregel import Command, EventLog, import_langgraph
from tests.migrating.engines import LANGGRAPH, saver, thread


class State(TypedDict, total=False):
    value: Any


def one_node(lib, node, checkpointer=None, schema=State):
    builder = lib.StateGraph(schema).add_node("node", node)
    return builder.add_edge(lib.START, "node").compile(checkpointer)


@pytest.mark.parametrize(("asks", "answered"), [("ab", 0), ("ab", 1), ("a", 0)])
@pytest.mark.parametrize("is_chained", [False, True])
def test_several_calls_of_one_subgraph_keep_their_results(asks, answered, is_chained, tmp_path):
    def build(lib, checkpointer):
        def approve(state):
            who = state["value"][0]
            return {"value": f"{who}:{lib.interrupt(who) if who in asks else 'auto'}"}

        inner = one_node(lib, approve)

        def node(state):
            results = []
            for who in "abc":
                given = [who, *results] if is_chained else [who]
                results.append(inner.invoke({"value": given})["value"])
            return {"value": results}

        return one_node(lib, node, checkpointer)

    with saver(tmp_path / "old.db") as old:
        theirs = build(LANGGRAPH, old)
        for given in {}, *(LANGGRAPH.Command(resume=who.upper()) for who in asks[:answered]):
            theirs.invoke(given, thread())
    app = build(eventpregel, EventLog())
    import_langgraph(tmp_path / "old.db", app.checkpointer)
    for who in asks[answered:]:
        assert [asked.value for asked in app.get_state(thread()).interrupts] == [who]
        done = app.invoke(Command(resume=who.upper()), thread())
    assert done == {"value": ["a:A", "b:B" if "b" in asks else "b:auto", "c:auto"]}


def prune(path, namespaces):
    newest = "SELECT max(checkpoint_id) FROM checkpoints GROUP BY checkpoint_ns"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            f"DELETE FROM checkpoints WHERE checkpoint_id NOT IN ({newest})"
            " AND checkpoint_ns LIKE ?",
            [namespaces],
        )


@pytest.mark.parametrize(
    ("durability", "pruned", "is_delta"),
    [
        ("exit", None, False),
        ("sync", "", False),
        ("sync", "%", False),
        ("exit", None, True),
        ("sync", "", True),
    ],
)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_subgraph_remembers_calls_whose_steps_were_not_saved(
    durability, pruned, is_delta, depth, tmp_path
):
    def build(lib, checkpointer):
        reducer = operator.add
        if is_delta and lib is LANGGRAPH:
            reducer = lib.DeltaChannel(lambda old, writes: old + [x for w in writes for x in w])
        schema = TypedDict("Memory", {"value": Annotated[list, reducer]})  # noqa: UP013

        def calling(inner):
            return lambda _: {"value": inner.invoke({"value": []})["value"]}

        inner = one_node(lib, lambda _: {"value": ["x"]}, True, schema)
        if depth == 2:
            inner = one_node(lib, calling(inner))
        return one_node(lib, calling(inner), checkpointer)

    path = tmp_path / "old.db"
    with saver(path) as old:
        for _ in range(3):
            build(LANGGRAPH, old).invoke({}, thread(), durability=durability)
    if pruned is not None:
        prune(path, pruned)
    app = build(eventpregel, log := EventLog())
    assert import_langgraph(path, log, graph=app).threads == ["t"]
    with saver(path) as old:
        assert app.invoke({}, thread()) == build(LANGGRAPH, old).invoke({}, thread())
    assert is_delta or log.state("t") == {"value": ["x"] * 4}
    assert app.recover() == []
    assert app.replay(log, "t").ok
    assert eventpregel.why(log, "t", "value")

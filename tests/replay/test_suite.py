from typing import Any, Literal, TypedDict

import pytest

from eventpregel import (
    END,
    START,
    Command,
    EventLog,
    LogError,
    Send,
    StateGraph,
    interrupt,
    migrate,
    replay_all,
)
from tests.replay.shop import line, shop


class State(TypedDict, total=False):
    a: Any


def log_of(graph, *inputs):
    app = graph.with_config()
    app.checkpointer = EventLog()
    for number, given in enumerate(inputs):
        app.invoke(given, {"configurable": {"thread_id": f"t{number:02}"}})
    return app.checkpointer


def covered(graph, *values):
    summary = replay_all(graph, log_of(graph, *({"a": a} for a in values)), coverage=True)
    assert summary.ok
    return summary.coverage


def test_one_cause_is_reported_once_with_all_its_names(tmp_path):
    log = log_of(shop([]), *({"item": f"item {n}"} for n in range(20)))
    for name in log.threads():
        log.export(name, tmp_path / f"{name}.jsonl")

    def price(quote, charge):
        def node(s):
            return 1 / 0 if s["item"] == "item 0" else quote(f"cost of {s['item']}")

        return node

    files = sorted(tmp_path.glob("*.jsonl"))
    summary = replay_all(shop([], price=price), iter(files))
    assert [cause.names for cause in summary.causes] == [[*map(str, files[1:])], [str(files[0])]]
    assert str(summary).count('+ "cost of') == 1
    assert str(summary).endswith("Replayed 20 threads: 20 diverged, with 2 causes.")
    assert not summary
    assert replay_all(shop([]), log).replayed == 20


def test_changes_to_different_keys_of_one_node_are_different_causes():
    class Two(State):
        b: Any

    log = log_of(line(Two, n=lambda s: {"a": 0, "b": 0}), {"a": "a"}, {"a": "b"})
    assert len(replay_all(line(Two, n=lambda s: {"a": 0, "b": 0, s["a"]: 1}), log).causes) == 2


@pytest.mark.parametrize("nothing", [[], EventLog()])
def test_replaying_nothing_is_no_pass(nothing):
    with pytest.raises(LogError, match="nothing to replay"):
        replay_all(shop([]), nothing)


def test_coverage_of_commands_sends_and_the_end():
    def triage(state) -> Command[Literal["x", "y", "__end__"]]:
        return Command(goto=Send("y", {}) if state["a"] == "y" else state["a"])

    builder = StateGraph(State).add_node(triage).add_node("x", dict).add_node("y", dict)
    graph = builder.add_edge(START, "triage").compile()
    found = covered(graph, "y")
    assert found.missing_nodes == ["x"]
    assert found.missing_routes == [("triage", "x"), ("triage", END)]
    assert found.percent == 50
    assert covered(graph, "x", "y").missing_routes == [("triage", END)]
    assert covered(graph, "x", "y", END).percent == 100


def test_each_router_of_a_node_can_choose_the_end_and_an_undeclared_one_is_named():
    builder = StateGraph(State).add_node("x", lambda s: None).add_node("y", lambda s: None)
    for name, route in ("x", lambda s: "x"), ("y", lambda s: END):
        route.__name__ = name
        builder.add_conditional_edges(START, route, [name, END])
    found = covered(builder.add_conditional_edges("x", lambda s: END).compile(), 0)
    assert (found.missing_routes, found.undeclared) == ([(START, "y")], ["x"])


def test_coverage_of_subgraphs():
    def leave(state):
        return Command(graph=Command.PARENT, goto="after")

    inner = StateGraph(State).add_node("stay", dict).add_node(leave)
    inner = inner.add_conditional_edges(START, lambda s: s["a"], ["stay", "leave"]).compile()
    unlogged = StateGraph(State).add_node("n", dict).add_edge(START, "n").compile(False)

    def after(state):
        unlogged.invoke({})
        built = StateGraph(State).add_node("p", dict).add_node("q", dict)
        return built.add_conditional_edges(START, lambda s: "p", ["p", "q"]).compile().invoke({})

    builder = StateGraph(State).add_node("sub", inner, destinations=("after",)).add_node(after)
    graph = builder.add_edge(START, "sub").compile()
    found = covered(graph, "stay")
    assert found.missing_nodes == ["after", "sub/leave"]
    assert found.missing_routes == [("sub", "after"), ("sub/__start__", "leave")]
    found = covered(graph, "stay", "leave")
    assert (found.missing_nodes, found.missing_routes) == (["after/q"], [("after/__start__", "q")])


def test_coverage_starts_at_a_migration_as_a_replay_does():
    log = log_of(line(State, first=dict, old=lambda s: {"a": interrupt("?")}), {})
    graph = line(State, log, first=dict, new=lambda s: {"a": interrupt("?")})
    migrate(graph, log, rename_nodes={"old": "new"})
    graph.invoke(Command(resume=1), {"configurable": {"thread_id": "t00"}})
    assert replay_all(graph, log, coverage=True).coverage.missing_nodes == ["first"]

"""Edges, joins, routers, `defer`, `Send` and `Command`."""

import asyncio
import enum
import threading
from typing import TypedDict

import pytest

from eventpregel import END, START, Command, InvalidUpdateError, Send, StateGraph
from tests.engine.support import graph

DEFER = {"defer": True}


def work(item):
    return {"trail": [f"work {item}"]}


def test_separate_edges_run_their_target_once_for_each_step_that_reaches_it(run, any_log):
    app = graph("START long longer z", "START short z").compile(any_log)
    assert run.invoke(app, {})["trail"] == ["long", "short", "longer", "z", "z"]


def test_a_join_waits_for_all_its_sources(run, any_log):
    builder = graph("START long longer", "START short", "z").add_edge(["longer", "short"], "z")
    assert run.invoke(builder.compile(any_log), {})["trail"] == ["long", "short", "longer", "z"]


def test_a_join_waits_again_on_each_lap(run, any_log):
    builder = graph("START go a b", "go c", "z").add_edge(["b", "c"], "z")
    builder.add_conditional_edges("z", lambda s: "go" if s["trail"].count("z") < 2 else END)
    assert run.invoke(builder.compile(any_log), {})["trail"] == ["go", "a", "c", "b", "z"] * 2


@pytest.mark.parametrize(
    ("choice", "path_map", "trail"),
    [
        ("y", None, ["a", "y"]),
        (["y", "x", "y"], None, ["a", "x", "y"]),
        (END, None, ["a"]),
        ([], None, ["a"]),
        (False, {True: "x", False: "y"}, ["a", "y"]),
        ([Send("x", {}), "other"], {"other": "y", "unused": "x"}, ["a", "y", "x"]),
    ],
)
def test_what_a_router_may_choose(run, choice, path_map, trail):
    builder = graph("START a", "x", "y").add_conditional_edges("a", lambda _: choice, path_map)
    assert run.invoke(builder.compile(), {})["trail"] == trail


@pytest.mark.parametrize(
    ("choice", "path_map", "error", "message"),
    [
        (None, None, ValueError, r"router of 'a' chose None\. Choose a node"),
        ("retri", {"retry": "a"}, KeyError, r"not in its path map\. Did you mean 'retry'"),
    ],
)
def test_a_choice_that_leads_nowhere_is_an_error(run, choice, path_map, error, message):
    builder = graph("START a").add_conditional_edges("a", lambda _: choice, path_map)
    with pytest.raises(error, match=message):
        run.invoke(builder.compile(), {})


def test_a_router_sees_its_own_nodes_writes_and_no_siblings(run, any_log):
    seen = []
    builder = graph("START first a", "first b")
    builder.add_conditional_edges("b", lambda state: seen.append(state["trail"]) or END)
    run.invoke(builder.compile(any_log), {})
    assert seen == [["first", "b"]]


def test_a_router_sees_what_its_node_wrote_outside_the_nodes_input_schema(run):
    class Narrow(TypedDict):
        trail: list

    options = {"a": {"input_schema": Narrow}}
    builder = graph("START a", "x", a=lambda state: {"count": 1}, options=options)
    builder.add_conditional_edges("a", lambda state: state["count"], {1: "x"})
    assert run.invoke(builder.compile(), {})["trail"] == ["x"]


def test_a_router_can_choose_the_entry(run):
    builder = graph("x", "y").set_conditional_entry_point(lambda s: s["count"], {1: "x", 2: "y"})
    assert run.invoke(builder.compile(), {"count": 2})["trail"] == ["y"]


def test_sends_carry_their_own_input_and_merge_in_order_after_the_other_nodes(run, any_log):
    builder = graph("START split z", "work gather", work=work)
    builder.add_conditional_edges("split", lambda _: [Send("work", n) for n in (3, 1, 3)])
    trail = run.invoke(builder.compile(any_log), {})["trail"]
    assert trail == ["split", "z", "work 3", "work 1", "work 3", "gather"]


def test_a_node_may_return_a_send(run):
    options = {"a": {"destinations": ["work"]}}
    app = graph("START a", a=lambda state: Send("work", 1), work=work, options=options).compile()
    assert run.invoke(app, {}) == {"trail": ["work 1"]}


def test_a_command_updates_and_routes_besides_the_edges(run, any_log):
    def decide(state):
        return Command(update={"count": 1}, goto=["x", Send("work", 7)])

    app = graph("START decide y", "x", decide=decide, work=work).compile(any_log)
    assert run.invoke(app, {}) == {"trail": ["x", "y", "work 7"], "count": 1}


def test_a_node_may_return_several_commands_and_updates(run, any_log):
    def several(state):
        return [Command(update={"trail": [1]}), {"trail": [2]}, Command(goto="x")]

    app = graph("START several", "x", several=several).compile(any_log)
    assert run.invoke(app, {})["trail"] == [1, 2, "x"]


def test_a_command_as_input_edits_and_redirects_a_thread(run, log):
    app = graph("START a b").compile(log)
    run.invoke(app, {})
    assert run.invoke(app, Command(update={"trail": ["again"]}, goto="b")) == {
        "trail": ["a", "b", "again", "b"]
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Command(resume="yes"), "only an input to a run"),
        (Command(graph=Command.PARENT, goto="x"), "run this graph as a subgraph"),
        (Command(graph="other"), r"Use Command\.PARENT"),
    ],
)
def test_a_command_that_cannot_be_obeyed_is_an_error(run, command, message):
    with pytest.raises(InvalidUpdateError, match=message):
        run.invoke(graph("START a", a=lambda state: command).compile(), {})


def test_a_deferred_node_runs_once_when_nothing_else_can(run, any_log):
    builder = graph("START a sum", "START b c d sum", "d e", options={"sum": DEFER})
    assert run.invoke(builder.compile(any_log), {})["trail"] == ["a", "b", "c", "d", "e", "sum"]


def test_a_deferred_join_waits_for_unrelated_work_too(run, any_log):
    builder = graph("START a", "START b c d", "sum", options={"sum": DEFER})
    app = builder.add_edge(["a", "b"], "sum").compile(any_log)
    assert run.invoke(app, {})["trail"] == ["a", "b", "c", "d", "sum"]


def test_nodes_may_be_named_by_an_enum(run, log):
    class Name(enum.StrEnum):
        FIRST = "first"
        SECOND = "second"

    builder = StateGraph(int).add_node(Name.FIRST, lambda n: Command(goto=Name.SECOND))
    builder.add_node(Name.SECOND, lambda n: n + 1).add_edge(START, Name.FIRST)
    app = builder.compile(log, interrupt_before=[Name.SECOND])
    run.invoke(app, 1)
    assert run.state(app).next == ("second",)
    assert run.invoke(app, None) == 2


def test_blocking_routers_of_async_nodes_wait_side_by_side_and_off_the_loop():
    everyone, routed_on = threading.Barrier(5, timeout=30), set()

    async def work(_):
        return None

    def router(state):
        routed_on.add(threading.get_ident())
        everyone.wait()
        return END

    builder = StateGraph(dict).add_node(work).add_edge(START, "work")
    app = builder.add_conditional_edges("work", router).compile()
    asyncio.run(app.abatch([{}] * 5))
    assert len(routed_on - {threading.get_ident()}) == 5

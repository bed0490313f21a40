"""Subgraphs that are nodes, and subgraphs that a remote function calls."""

import asyncio
import os

import pytest

from eventpregel import Command, InMemoryStore, effect, get_runtime, interrupt
from tests.remote.support import (
    AT_ONCE,
    CONFIG,
    ainvoke,
    either_way,
    events,
    fan_out,
    invoke,
    side_by_side,
)
from tests.remote.test_stopping import cancel_once


def as_node(graph):
    return graph


def called(graph):
    return lambda state: {"out": graph.invoke({"given": state["given"]})["out"]}


def awaited(graph):
    async def node(state):
        return {"out": (await graph.ainvoke({"given": state["given"]}))["out"]}

    return node


each_kind = pytest.mark.parametrize("kind", [as_node, called, awaited])


def two_steps(first, second, **options):
    builder = side_by_side(("first", first)).add_node("second", second)
    return builder.add_edge("first", "second").compile(**options)


@either_way
@each_kind
def test_a_subgraph_pauses_resumes_and_replays_locally(on_ray, log, marks, run, kind):
    driver = os.getpid()
    is_remote = effect(lambda: os.getpid() != driver, name="is_remote")

    def first(state):
        marks.add("first")
        return {"out": [is_remote(), get_runtime().context]}

    inner = two_steps(first, lambda state: {"out": [interrupt("go?")]})
    builder = side_by_side(("outer", kind(inner)))
    app = on_ray(builder)
    [asked] = run(app, {"given": 1}, context="context")["__interrupt__"]
    assert asked.value == "go?"
    assert run(app, Command(resume="go"), context="context")["out"] == [True, "context", "go"]
    assert marks.all() == ["first"]
    report = builder.compile().replay(log, "t", context="context")
    assert report.ok, report


@pytest.mark.parametrize("kind", [called, awaited])
def test_nested_subgraphs_end_on_a_full_cluster(on_ray, marks, kind):
    def caller(state):
        marks.add("holds a CPU")
        marks.wait_for("holds a CPU", times=2)
        return called(middle)(state)

    leaves = fan_out(lambda state: {"out": [state["given"]]}, 2).compile()
    middle = side_by_side(("as_node", fan_out(kind(leaves), 2).compile())).compile()
    assert invoke(on_ray(fan_out(caller, 3)), {"given": None})["out"] == [0, 1] * 6


def test_a_called_subgraph_spreads_over_the_cpus_that_are_free(on_ray, marks):
    def meet(state):
        marks.add("here")
        marks.wait_for("here", times=2)
        return {"out": [state["given"]]}

    app = on_ray(side_by_side(("outer", called(fan_out(meet, 3).compile()))))
    assert invoke(app, {"given": None})["out"] == [0, 1, 2]


def test_a_called_subgraph_streams_to_its_caller_and_to_the_driver(on_ray):
    inner = two_steps(lambda state, writer: writer("one"), lambda state, writer: writer("two"))

    def outer(state):
        return {"out": list(inner.stream(state, stream_mode="custom"))}

    app = on_ray(side_by_side(outer))
    chunks = list(app.stream({"given": 1}, CONFIG, stream_mode="custom", subgraphs=True))
    assert [(len(ns), chunk) for ns, chunk in chunks] == [(1, "one"), (1, "two")]
    assert app.get_state(CONFIG).values["out"] == ["one", "two"]


def test_leaving_a_subgraphs_stream_ends_its_run(on_ray, log, marks):
    inner = two_steps(lambda state: {"out": [1]}, lambda state: marks.add("second"))

    def outer(state):
        return next(inner.stream(state, stream_mode="updates"))["first"]

    assert invoke(on_ray(side_by_side(outer)), {"given": 1})["out"] == [1]
    assert [event.status for event in events(log, "run_ended")] == ["cancelled", "done"]
    assert marks.all() == []


@each_kind
def test_a_command_reaches_the_parent(on_ray, kind):
    leave = Command(graph=Command.PARENT, goto="after", update={"out": ["left"]})
    inner = side_by_side(("leave", lambda state: leave)).compile()
    builder = side_by_side(("outer", kind(inner)), destinations=["after"])
    builder.add_node("after", lambda state: {"out": ["after"]})
    assert invoke(on_ray(builder), {"given": 1})["out"] == ["left", "after"]


@pytest.mark.parametrize("checkpointer", [None, False])
def test_retrying_the_caller_repeats_only_the_effect_that_failed(on_ray, marks, checkpointer):
    @effect
    def step(name):
        if marks.add(name) == 1 and name == "flaky":
            raise ConnectionError
        return {"out": [name]}

    inner = two_steps(lambda _: step("sound"), lambda _: step("flaky"), checkpointer=checkpointer)
    app = on_ray(side_by_side(("outer", called(inner)), retry_policy=AT_ONCE))
    assert invoke(app, {"given": 1})["out"] == ["sound", "flaky"]
    assert marks.all() == ["sound", "flaky", "flaky"]


@each_kind
def test_the_tasks_of_a_subgraph_without_a_log_keep_their_effects_apart(on_ray, log, marks, kind):
    draw = effect(lambda: marks.add("draw"), name="draw")

    def asks(state):
        return {"out": [draw(), interrupt("go?")]}

    inner = side_by_side(("first", lambda state: {"out": [draw()]}))
    inner.add_node(asks).add_edge("first", "asks")
    app = on_ray(side_by_side(("outer", kind(inner.compile(checkpointer=False)))))
    invoke(app, {"given": 1})
    assert invoke(app, Command(resume="go"))["out"] == [1, 2, "go"]
    assert app.replay(log, "t").ok
    assert marks.all() == ["draw", "draw"]


def test_a_caller_killed_in_mid_call_goes_on_where_its_subgraph_got(on_ray, log, marks):
    def second(state):
        if marks.add("second") == 1:
            os.kill(state["given"], 9)
        return {"out": ["second"]}

    inner = two_steps(lambda state: {"out": [marks.add("first")]}, second)

    def outer(state):
        return {"out": inner.invoke({"given": effect(os.getpid)()})["out"]}

    assert invoke(on_ray(side_by_side(outer)), {"given": 1})["out"] == [1, "second"]
    assert marks.all() == ["first", "second"]
    assert log.verify().ok


def test_cancelling_reaches_a_called_subgraphs_node(on_ray, log, marks):
    async def endless(state):
        try:
            marks.add("began")
            await asyncio.Event().wait()
        finally:
            marks.add("stopped")

    app = on_ray(side_by_side(("outer", awaited(side_by_side(endless).compile()))))
    asyncio.run(cancel_once(app, marks, "began"))
    assert "stopped" in marks.all()
    assert [event.status for event in events(log, "run_ended")] == ["cancelled", "cancelled"]


def test_a_called_subgraph_cannot_bring_a_store(on_ray):
    def outer(state):
        return side_by_side(("n", lambda _: None)).compile(store=InMemoryStore()).invoke(state)

    with pytest.raises(ValueError, match="Node 'outer' runs on Ray, and calls a subgraph that has"):
        ainvoke(on_ray(side_by_side(outer)), {"given": 1})

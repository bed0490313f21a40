"""Only writes change the state, each is applied once, and the past stays as it was."""

import random
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import pytest
from pydantic import BaseModel

from eventpregel import END, START, Command, EventLog, Send, StateGraph, interrupt
from tests.faults.support import AT_ONCE, State, T, chain, failing, fan, on


@dataclass
class Basket:
    lines: list = field(default_factory=list)


class Model(BaseModel):
    lines: list


HOLDERS = {
    "list": (lambda: [1], lambda value: value),
    "dict in a tuple": (lambda: ({"lines": [1]},), lambda value: value[0]["lines"]),
    "dataclass": (lambda: Basket([1]), lambda value: value.lines),
    "pydantic": (lambda: Model(lines=[1]), lambda value: value.lines),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_in_place_reaches_nobody(way, maybe_log, holder):
    make, lines = HOLDERS[holder]

    def meddle(state):
        seen = list(lines(state["value"]))
        lines(state["value"]).append("meddled")
        state["items"].append("meddled")
        return {"items": [seen]}

    builder = StateGraph(State)
    for name in ("a", "b", "later", "sent"):
        builder.add_node(name, meddle)
    builder.add_edge(START, "a").add_edge(START, "b")
    builder.add_conditional_edges("a", lambda state: meddle(state) and "later")
    builder.add_conditional_edges("later", lambda state: [Send("sent", state)] * 2)
    app, given = way.compile(builder, maybe_log), {"value": make()}
    result = way.run(app, given, on(max_concurrency=1))
    assert result == {"value": make(), "items": [[1]] * 5}
    assert given == {"value": make()}
    if maybe_log:
        for state in given, result, maybe_log.state("t"), app.get_state(T).values:
            lines(state["value"]).append("by the caller")
        *history, _ = app.get_state_history(T)
        assert [snapshot.values["value"] for snapshot in history] == [make()] * len(history)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_long_list_is_fresh_in_every_step_and_turn(flat, maybe_log, holder):
    make, lines = HOLDERS[holder]

    def meddle(state):
        assert state["items"] == [make()] * len(state["items"])
        for item in state["items"]:
            lines(item).append("meddled")
        state["items"].pop()
        return {"items": [make()]}

    builder = StateGraph(State).add_node(meddle).add_edge(START, "meddle")
    builder.add_conditional_edges(
        "meddle", lambda s: "meddle" if len(s["items"]) % 24 and meddle(s) else END
    )
    app = builder.compile(maybe_log)
    for turn in range(1, 4):
        result = flat.run(app, {"items": [make()] * 20})
        assert len(result["items"]) == 24 * (turn if maybe_log else 1)
        meddle(result)


def test_returning_the_changed_value_is_a_normal_write(way, maybe_log):
    def grow(state):
        state["value"].append(2)
        return {"value": state["value"]}

    assert way.run(way.compile(chain(grow), maybe_log), {"value": [1]})["value"] == [1, 2]


def test_a_value_that_is_changed_after_it_was_written_stays_as_written(way, maybe_log):
    kept = [1]

    def later(state):
        kept.append(2)

    app = way.compile(chain(lambda state: {"value": kept}, later), maybe_log)
    assert way.run(app, {})["value"] == [1]


def test_a_retry_does_not_see_what_the_failed_attempt_changed(way, maybe_log):
    fail = failing(OSError())

    def node(state):
        state["value"].append("mine")
        fail()
        return {"out": state["value"]}

    app = way.compile(chain(node, retry_policy=AT_ONCE), maybe_log)
    assert way.run(app, {"value": []})["out"] == ["mine"]


def test_the_consumer_of_a_stream_cannot_change_the_state(maybe_log):
    app = chain(lambda state: {"value": [1]}).add_node("copy", lambda s: {"out": s["value"]})
    app = app.add_edge("<lambda>", "copy").compile(maybe_log)
    for mode, chunk in app.stream({}, T, stream_mode=["updates", "values"]):
        for state in chunk.values() if mode == "updates" else [chunk]:
            state.get("value", []).append("meddled")
    assert chunk["out"] == [1]


def test_an_answer_is_the_same_each_time_it_is_served(way, log):
    def node(state):
        answer = interrupt("first?")
        answer.append("mine")
        return {"out": [answer, interrupt("second?")]}

    app = way.compile(chain(node), log)
    way.run(app, {})
    way.run(app, Command(resume=[]))
    assert way.run(app, Command(resume=2))["out"] == [["mine"], 2]


def reduced(reducer):
    return TypedDict("Reduced", {"value": Annotated[list, reducer], "out": Any}, total=False)


def extend(old, new):
    old.extend(new)
    new.clear()
    return old


def test_a_reducer_that_works_in_place_is_applied_once(way, maybe_log):
    state, routed = reduced(extend), []

    def a(_):
        return {"value": ["a"]}

    builder = fan(a, lambda _: {"value": ["b"]}, state=state)
    for name in ("first", "second"):
        builder.add_conditional_edges("a", lambda s, name=name: routed.append(s["value"]) or END)
    app = way.compile(builder, maybe_log, state)
    for thread in "tu":
        assert sorted(way.run(app, {}, on(thread))["value"]) == ["a", "b"]
    assert routed == [["a"]] * 4


def test_looking_at_a_half_finished_step_applies_nothing(flat, log):
    def ask(state):
        return {"out": interrupt("go on?")}

    app = fan(lambda _: {"value": ["a"]}, ask, state=reduced(extend)).compile(log)
    flat.run(app, {})
    assert [app.get_state(T).values["value"] for _ in range(2)] == [["a"]] * 2
    assert flat.run(app, Command(resume=True))["value"] == ["a"]


def broken(old, new):
    raise AssertionError("reading must not run a reducer")


@pytest.mark.parametrize("later", [broken, lambda old, new: new])
def test_the_past_outlives_its_reducer(flat, path, later):
    def build(reducer, log):
        def second(state):
            return {"value": [2]}

        return chain(lambda _: {"value": [1]}, second, state=reduced(reducer)).compile(log)

    with EventLog(path, fsync=False) as log:
        app = build(lambda old, new: [*old, *new, random.random()], log)
        result = flat.run(app, {"value": [0]})
        history = [snapshot.values for snapshot in app.get_state_history(T)]
    with EventLog(path) as log:
        assert [snapshot.values for snapshot in build(later, log).get_state_history(T)] == history
        assert log.state("t") == result == history[0]

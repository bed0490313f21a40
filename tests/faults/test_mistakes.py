"""A mistake in a graph is named, is logged, and leaves a thread that can go on."""

import operator
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

from eventpregel import (
    END,
    START,
    Command,
    GraphWarning,
    InvalidUpdateError,
    Send,
    StateGraph,
    interrupt,
)
from tests.faults.support import AT_ONCE, State, T, chain, ending, events, failing, fan, marker


class Chat(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.mark.parametrize("output", [{"mesages": [1]}, Command(update={"mesages": [1]})])
def test_a_misspelt_key_warns_and_under_strict_raises(way, maybe_log, output):
    builder = chain(lambda state: output, state=Chat)
    with pytest.warns(GraphWarning, match="'mesages'.*Did you mean 'messages'"):
        way.run(way.compile(builder, maybe_log, Chat), {})
    with pytest.raises(InvalidUpdateError, match="Did you mean 'messages'"):
        way.run(way.compile(builder, maybe_log, Chat, strict=True), {})


def test_a_misspelt_key_in_an_input_or_edit_warns_too(log):
    app = chain(lambda state: None, state=Chat).compile(log)
    for use in (lambda update: app.invoke(update, T), lambda update: app.update_state(T, update)):
        with pytest.warns(GraphWarning, match="Did you mean 'messages'"):
            use({"mesages": [1]})


@pytest.mark.parametrize("target", ["refnud", Send("refnud", {}), ["refund", "refnud"]], ids=repr)
@pytest.mark.parametrize("by", ["command", "router"])
def test_a_route_to_an_unknown_node_suggests_the_nearest(way, maybe_log, by, target):
    ran = []
    builder = chain(lambda state: Command(goto=target) if by == "command" else None)
    builder.add_node("refund", marker("refund", ran))
    if by == "router":
        builder.add_conditional_edges("<lambda>", lambda state: target)
    with pytest.raises(InvalidUpdateError, match=r"'refnud'.*Did you mean 'refund'"):
        way.run(way.compile(builder, maybe_log), {})
    assert ran == []


def test_an_unknown_goto_from_a_subgraph_or_the_caller_suggests_the_nearest(flat, log):
    inner = chain(lambda state: Command(graph=Command.PARENT, goto="refnud")).compile()
    builder = StateGraph(State).add_node("inner", inner).add_node("refund", marker("refund"))
    app = builder.add_edge(START, "inner").add_edge("inner", "refund").compile(log)
    for given in {}, Command(goto="refnud"):
        with pytest.raises(InvalidUpdateError, match="Did you mean 'refund'"):
            flat.run(app, given)


def test_a_join_left_waiting_names_what_it_misses(way, maybe_log):
    builder = StateGraph(State)
    for name in ("a", "b", "c", "join"):
        builder.add_node(name, marker(name))
    builder.add_conditional_edges(START, lambda state: "a", ["a", "b", "c"])
    builder.add_edge(["a", "b", "c"], "join")
    with pytest.warns(GraphWarning, match=r"'join'.*\['b', 'c'\]"):
        assert way.run(way.compile(builder, maybe_log), {})["items"] == ["a"]


def positive(old, new):
    if new < 0:
        raise ValueError("below zero")
    return old + new


class Account(BaseModel):
    plain: int = 0
    total: Annotated[int, positive] = 0
    other: int = 0


BAD_WRITES = {
    "two writers": ({"plain": 2}, InvalidUpdateError),
    "reducer raises": ({"total": -1}, ValueError),
    "validation": ({"other": "many"}, ValueError),
}


def rejected(way, log, fault):
    """A graph whose run was rejected, and the list of what its second node writes."""
    write, error = BAD_WRITES[fault]
    writes = [write]

    def a(state):
        return {"plain": 1}

    def b(state):
        return writes[-1]

    app = way.compile(fan(a, b, state=Account), log, Account)
    with pytest.raises(error):
        way.run(app, {})
    [event] = events(log, "writes_rejected")
    assert "b" in event.nodes
    assert (event.keys, ending(log)) == (list(write), "failed")
    assert app.get_state(T, subgraphs=True).next
    assert list(app.get_state_history(T))
    return app, writes


@pytest.mark.parametrize("fault", BAD_WRITES)
def test_fixed_code_goes_on_after_rejected_writes(way, log, fault):
    app, writes = rejected(way, log, fault)
    writes.append({"total": 5})
    assert Account(**way.run(app)) == Account(plain=1, total=5)


@pytest.mark.parametrize("fault", BAD_WRITES)
def test_an_edit_goes_on_after_rejected_writes(flat, log, fault):
    app, _ = rejected(flat, log, fault)
    app.update_state(T, {"total": 5}, as_node="b")
    assert Account(**flat.run(app)) == Account(plain=1, total=5)


def test_a_rejected_input_or_edit_leaves_the_paused_thread_answerable(flat, log):
    app = chain(lambda state: {"plain": interrupt("how many?")}, state=Account).compile(log)
    flat.run(app, {})
    with pytest.raises(ValueError, match="below zero"):
        app.update_state(T, {"total": -1})
    with pytest.raises(ValueError, match="below zero"):
        flat.run(app, Command(resume=1, update={"total": -1}))
    assert flat.run(app, Command(resume=3))["plain"] == 3


@pytest.mark.parametrize("source", [START, "a"])
def test_a_router_that_raised_routes_once_it_is_fixed(way, log, source):
    fail = failing(KeyError("a bug"))
    builder = chain(marker("a")).add_node("b", marker("b"))
    builder.add_conditional_edges(source, lambda state: fail() or "b", ["b", END])
    app = way.compile(builder, log)
    with pytest.raises(KeyError):
        way.run(app, {})
    assert way.run(app)["items"] == ["a", "b"]


def test_a_deferred_node_runs_once_after_the_sends(way, maybe_log):
    def work(left):
        return Command(update={"items": [left]}, goto=[Send("work", left - 1)] if left else ())

    builder = chain(marker("a")).add_node(work).add_node("last", marker("last"), defer=True)
    builder.add_edge("a", "last").add_edge("work", "last")
    builder.add_conditional_edges("a", lambda state: [Send("work", 2), Send("work", 0)])
    assert way.run(way.compile(builder, maybe_log), {})["items"] == ["a", 2, 0, 1, 0, "last"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_every_failed_attempt_is_in_the_log(way, log, durability):
    fail = failing(OSError("first"), ValueError("second"))
    app = way.compile(chain(lambda state: fail(), retry_policy=AT_ONCE), log)
    way.run(app, {}, durability=durability)
    failures = [(event.attempt, repr(event.error)) for event in events(log, "task_failed")]
    assert failures == [(1, "OSError('first')"), (2, "ValueError('second')")]
    assert [e.attempt for e in events(log, "task_wrote") if e.node == "<lambda>"] == [3]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize(
    "error",
    [Unprintable(object()), StopIteration(), ExceptionGroup("many", [OSError()])],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("siblings", [0, 1])
def test_an_odd_error_fails_the_run_like_any_other(way, log, error, siblings):
    fail = failing(error)
    app = way.compile(fan(lambda state: fail(), *[marker("b")] * siblings), log)
    with pytest.raises((type(error), RuntimeError)) as caught:
        way.run(app, {"value": 1})
    assert error in (caught.value, caught.value.__cause__)
    assert ending(log) == "failed"
    assert way.run(app)["items"] == ["b"] * siblings

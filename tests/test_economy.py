"""What a run costs in bytes and commits. Time is for the benchmarks."""

import asyncio
import cProfile
import hashlib
import subprocess
import sys
from operator import add, or_
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

import eventpregel as ep
from benchmarks.workloads import sample
from eventpregel.log.eventlog import repository_of
from tests.replay.shop import THREAD, line


class Appended(TypedDict):
    messages: Annotated[list, add]


class Replaced(TypedDict):
    messages: list
    text: str


def message(number):
    return {"role": "user", "content": hashlib.shake_128(str(number).encode()).hexdigest(250)}


def whole_state(state):
    earlier = state.get("messages", [])
    return {**state, "messages": [*earlier, message(len(earlier))]}


@ep.effect
def model(messages):
    return message(len(messages))


def sends_the_state(log):
    builder = ep.StateGraph(Appended).add_node("reply", lambda s: {"messages": [message(-1)]})
    builder.add_conditional_edges(ep.START, lambda state: ep.Send("reply", state))
    return builder.compile(log)


def asks_with_the_state(state):
    ep.interrupt(state)


SHAPES = {
    "a node returns its whole state": (lambda log: line(Replaced, log, a=whole_state), "text"),
    "a turn passes through a subgraph": (
        lambda log: line(Replaced, log, sub=line(Replaced, a=whole_state)),
        "text",
    ),
    "an effect gets the conversation": (
        lambda log: line(Appended, log, a=lambda s: {"messages": [model(s["messages"])]}),
        "messages",
    ),
    "the effect also gets another prompt in between": (
        lambda log: line(
            Appended,
            log,
            a=lambda s: {"messages": [model(s["messages"][-1:]), model(s["messages"])]},
        ),
        "messages",
    ),
    "a Send carries the conversation": (sends_the_state, "messages"),
    "a question shows the conversation": (
        lambda log: line(Appended, log, a=asks_with_the_state),
        "messages",
    ),
    "add_messages merges a subgraph's whole list": (
        lambda log: line(
            ep.MessagesState, log, sub=line(ep.MessagesState, a=lambda s: {"messages": "ok"})
        ),
        "messages",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_bytes_grow_with_what_changed(shape):
    build, key = SHAPES[shape]
    log = ep.EventLog()
    app, sizes = build(log), [0]
    for turn in range(90):
        app.invoke({key: [message(turn)] if key == "messages" else "next"}, THREAD)
        if turn % 30 == 29:
            sizes += repository_of(log).database.query("SELECT sum(length(payload)) FROM events")[0]
    assert len(log.state("t")["messages"]) >= 90
    assert sizes[3] - sizes[2] < 1.1 * (sizes[1] - sizes[0])


class Turns(TypedDict, total=False):
    turn: int
    other: list
    files: Annotated[dict, or_]
    brief: Annotated[list, ep.EphemeralValue]
    replaced: Annotated[list, add]


def histories(state, count=2):
    """Conversations that have nothing in common, each a message longer every turn."""
    return [[message((who, n)) for n in range(state["turn"] + 5)] for who in range(count)]


def each_history(use, count=2):
    return lambda state: [use(history) for history in histories(state, count)] and None


def sends(state):
    return ep.Command(goto=[ep.Send("b", history) for history in histories(state)])


echo = ep.effect(lambda given: given)
PRIVATE = line(Turns, a=lambda s: {"other": histories(s)[0]})
TAKING_TURNS = {
    "subgraphs of one shape": each_history(lambda h: PRIVATE.invoke({"turn": 0, "other": h})),
    "a subgraph's own key": lambda s: PRIVATE.invoke({"turn": s["turn"]}) and None,
    "Sends": sends,
    "arguments and results": each_history(echo),
    "twelve conversations": each_history(model, 12),
    "a long result and a short one": lambda s: echo(histories(s)[0]) and echo("ok") and None,
    "a history and its last part": each_history(lambda h: model(h[-5:]) and model(h), 1),
    "a key that lasts one step": lambda s: {"brief": histories(s)[0]},
    "an Overwrite": lambda s: {"replaced": ep.Overwrite(histories(s)[0])},
    "one entry of a merged dict": lambda s: {"files": {"chat": histories(s)[0]}},
    "a question and its answer": lambda s: ep.interrupt(histories(s)[0]) and None,
}


@pytest.mark.parametrize("shape", TAKING_TURNS)
def test_bytes_stay_linear_where_values_take_turns(shape):
    log = ep.EventLog()
    app, sizes = line(Turns, log, a=TAKING_TURNS[shape], b=lambda s: None), []
    for turn in range(40):
        given = {"turn": turn, "files": dict.fromkeys("abcdef", 0)}
        if "__interrupt__" in app.invoke(given, THREAD):
            app.invoke(ep.Command(resume=histories(given)[1]), THREAD)
        if turn % 10 == 9:
            sizes += repository_of(log).database.query("SELECT sum(length(payload)) FROM events")[0]
    assert sizes[3] - sizes[2] < 1.1 * (sizes[1] - sizes[0])
    assert app.replay(log, "t").ok


def test_values_that_never_recur_do_not_pile_up_in_the_projection():
    log = ep.EventLog()
    app = line(Turns, log, a=lambda s: {"other": [message((s["turn"], n)) for n in range(9)]})
    for turn in range(20):
        app.invoke({"turn": turn}, THREAD)
    recent = repository_of(log).latest("t").projection.recent
    assert sum("write:other" in name for name in recent) == 3


def assert_snapshots_weigh_no_more_than_events(log):
    database = repository_of(log).database
    [(events,)] = database.query("SELECT sum(length(payload)) FROM events")
    assert sum(len(snapshot.body) for snapshot in database.snapshots("t")) <= events


def test_no_snapshot_spells_out_one_value_for_each_question():
    log, shared = ep.EventLog(), [message(number) for number in range(20)]

    def review(state):
        for section in range(60):
            ep.interrupt([section, shared])

    app = ep.StateGraph(Turns).add_node(review).add_edge(ep.START, "review").compile(log)
    app.invoke({"turn": 0}, THREAD)
    for number in range(50):
        app.invoke(ep.Command(resume=message(-number)), THREAD)
    assert_snapshots_weigh_no_more_than_events(log)


def test_no_snapshot_spells_out_one_value_for_each_open_task():
    log, shared = ep.EventLog(), [message(number) for number in range(50)]
    builder = ep.StateGraph(Turns).add_node("ask", lambda given: ep.interrupt("?") and None)
    builder.add_conditional_edges(ep.START, lambda state: [ep.Send("ask", shared)] * 20)
    builder.compile(log).invoke({"turn": 0}, THREAD)
    assert_snapshots_weigh_no_more_than_events(log)


def test_a_chat_of_a_thousand_turns_fits_in_seven_megabytes():
    assert sample("chat")["bytes"] < 7_000_000


@pytest.mark.parametrize(("durability", "commits"), [("sync", 6), ("exit", 1)])
def test_a_sequential_graph_commits_once_a_step(monkeypatch, durability, commits):
    log = ep.EventLog()
    database, writes = repository_of(log).database, []
    write = database.write
    monkeypatch.setattr(database, "write", lambda batches: writes.append(write(batches)))
    app = line(Appended, log, **{name: lambda s: {"messages": [1]} for name in "abcde"})
    app.invoke({}, THREAD, durability=durability)
    assert len(writes) == commits


@pytest.mark.parametrize("pauses", [False, True])
def test_a_long_list_is_returned_whole_by_every_kind_of_call(pauses):
    class Chat(TypedDict):
        chat: list

    state = Chat
    chat = [message(number) for number in range(20)]
    app = line(state, ep.EventLog(), a=lambda s: (s["chat"] and pauses and ep.interrupt(1)) or None)
    given = {"chat": chat}
    inner = line(state, a=lambda s: s["chat"] and None)
    assert app.invoke(given, THREAD)["chat"] == chat
    assert app.invoke(given, THREAD, version="v2").value["chat"] == chat
    assert asyncio.run(app.ainvoke(given, THREAD))["chat"] == chat
    assert app.batch([given], THREAD)[0]["chat"] == chat
    assert inner.invoke(given, output_keys="chat") == chat
    assert line(state, a=inner).invoke(given)["chat"] == chat


def test_resuming_and_replaying_take_work_in_step_with_the_subgraph_calls():
    inner = line(Replaced, a=lambda state: None)

    def function_calls(action):
        with cProfile.Profile() as profile:
            action()
        return sum(entry.callcount for entry in profile.getstats())

    def work(count):
        def node(state):
            for number in range(count):
                inner.invoke({"text": str(number)})
            ep.interrupt("go?")

        with ep.EventLog() as log:
            app = line(Replaced, log, a=node)
            app.invoke({}, THREAD)
            resumed = function_calls(lambda: app.invoke(ep.Command(resume=True), THREAD))
            return resumed, function_calls(lambda: app.replay(log, "t"))

    work(1)  # for the imports
    for few, many in zip(work(20), work(200), strict=True):
        assert many < 11 * few


def test_the_benchmarks_run_and_the_engines_agree():
    pytest.importorskip("langgraph.checkpoint.sqlite")
    command = [sys.executable, "-m", "benchmarks", "chat", "idle", "--shrink=100", "--rounds=1"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "| chat of 1,000 turns, a turn |" in output
    assert "| a step with 1,000 idle nodes |" in output

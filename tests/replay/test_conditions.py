"""Recordings of runs that failed, hung, nested or used what the log does not hold."""

import asyncio
import itertools
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from functools import partial
from operator import add
from typing import Annotated, TypedDict

import pytest

import eventpregel as ep
from tests.replay.shop import THREAD, line


class State(TypedDict, total=False):
    log: Annotated[list, add]
    n: int


def record(app, *inputs, **options):
    for given in inputs or ({},):
        with suppress(ConnectionError):
            app.invoke(given, THREAD, **options)
    return app.checkpointer


def test_errors_are_served_and_retries_do_not_wait(monkeypatch):
    outcomes = iter([ConnectionError("down"), ConnectionError("still down"), "up"])

    @ep.effect
    def ping():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    def build(log, **policy):
        retry = {"retry_policy": ep.RetryPolicy(jitter=False, **policy)}
        return line(State, log, a=(lambda s: {"log": [ping()]}, retry))

    log = record(build(ep.EventLog(), initial_interval=0))
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited out a retry delay"))
    report = build(None, initial_interval=100).replay(log)
    assert (report.ok, report.effects) == (True, 3)
    assert build(None, max_attempts=2).replay(log).divergence.actual == "raise"


def test_an_error_handler_replays():
    @ep.effect
    def pay():
        raise ConnectionError("declined")

    def build(log, note):
        handler = {"error_handler": lambda s, error: {"log": [f"{note} {error.error}"]}}
        return line(State, log, a=(lambda s: pay(), handler))

    log = record(build(ep.EventLog(), "got"))
    assert build(None, "got").replay(log).ok
    assert build(None, "saw").replay(log).divergence.actual == {"log": ["saw declined"]}


def test_a_recorded_timeout_and_cancellation_are_imposed():
    hangs = iter([True, True, False])

    @ep.effect
    async def fetch(what):
        if next(hangs):
            await asyncio.Event().wait()
        return what

    def build(log, what="page"):
        async def node(state):
            return {"log": [await fetch(what)]}

        return line(State, log, a=(node, {"timeout": 0.2 if log else 1000}))

    async def scenario(app):
        with pytest.raises(ep.NodeTimeoutError):
            await app.ainvoke({}, THREAD)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.ainvoke(None, THREAD), 0.1)
        assert await app.ainvoke(None, THREAD) == {"log": ["page"]}
        assert (await build(None).areplay(app.checkpointer)).ok
        assert build(None).replay(app.checkpointer).ok

    app = build(ep.EventLog())
    asyncio.run(scenario(app))
    assert build(None, "other").replay(app.checkpointer).divergence.what == "effect"


def test_tasks_that_wait_for_each_other_replay_in_any_order():
    def build(log, first):
        done = threading.Event()
        builder = ep.StateGraph(State)
        for name in "ab":
            signal = done.set if name == first else lambda: done.wait(10) or 1 / 0
            builder.add_node(name, lambda s, n=name, go=signal: (go(), {"log": [n]})[1])
            builder.add_edge(ep.START, name)
        return builder.compile(log)

    assert build(None, "b").replay(record(build(ep.EventLog(), "a"))).ok


@pytest.mark.parametrize("as_node", [True, False])
@pytest.mark.parametrize("memory", [None, True, False])
def test_subgraphs_replay_through_their_pauses(as_node, memory):
    calls = []

    @ep.effect
    def draft(topic):
        calls.append(topic)
        return f"on {topic}"

    def build(log, topic="cats"):
        inner = line(
            State,
            memory,
            write=lambda s: {"log": [draft(topic)]},
            review=lambda s: {"log": [ep.interrupt(s["log"][-1])]},
        )
        return line(State, log, sub=inner if as_node else lambda s: inner.invoke(s))

    log = ep.EventLog()
    for given in {}, ep.Command(resume="fine"):
        record(build(log), given)
        assert build(None).replay(log).ok
        found = build(None, "dogs").replay(log).divergence
        assert (found.what, found.node) == ("effect", "sub" if memory is False else "write")
    assert calls == ["cats"]


def test_a_suspended_effect_is_not_entered():
    entered = []

    @ep.effect
    def tool():
        entered.append(1)
        return ep.interrupt("may I?")

    app = line(State, ep.EventLog(), a=lambda s: {"log": [tool()]})
    assert app.replay(record(app, {}, ep.Command(resume="yes"))).ok
    assert len(entered) == 2


def test_clock_and_chance_are_recorded():
    app = line(State, ep.EventLog(), a=lambda s: {"log": [ep.now(), ep.random(), ep.uuid4()]})
    assert app.replay(record(app)).effects == 3
    assert app.replay(app.checkpointer).ok


def test_stub_takes_the_recorded_writes_and_still_checks_the_router():
    counter = itertools.count()

    def build(log, limit):
        builder = ep.StateGraph(State).add_node("raw", lambda s: {"n": next(counter)})
        builder.add_node("next", lambda s: {"log": [s["n"]]}).add_edge(ep.START, "raw")
        builder.add_conditional_edges("raw", lambda s: "next" if s["n"] < limit else ep.END)
        return builder.compile(log)

    log = record(build(ep.EventLog(), 1))
    assert build(None, 1).replay(log, stub=["raw"]).ok
    assert build(None, 0).replay(log, stub=["raw"]).divergence.what == "route"
    assert next(counter) == 1
    assert build(None, 1).replay(log).divergence.node == "raw"


def test_ignore_skips_a_key_wherever_it_is():
    counter = itertools.count()

    @ep.effect
    def post(body):
        return "sent"

    def node(state):
        answer = ep.interrupt({"n": next(counter)}, bind=False)
        return {"n": next(counter), "log": [answer, post({"n": next(counter), "text": "hi"})]}

    app = line(State, ep.EventLog(), a=node)
    log = record(app, {}, ep.Command(resume="ok"))
    assert not app.replay(log).ok
    assert app.replay(log, ignore=["n"]).ok


def test_context_and_config_supply_what_the_log_lacks():
    def node(state, config, runtime):
        known = config["configurable"]
        return {"log": [runtime.context, known.get("tier"), known["thread_id"]]}

    app = line(State, ep.EventLog(), a=node)
    app.invoke({}, {"configurable": {"thread_id": "t", "tier": "gold"}}, context="eu")
    assert not app.replay(app.checkpointer, context="eu").ok
    assert app.replay(app.checkpointer, context="eu", config={"configurable": {"tier": "gold"}}).ok


def test_a_cached_result_replays_without_the_cache():
    counter = itertools.count()

    def build(log, cache):
        builder = ep.StateGraph(State).add_edge(ep.START, "a")
        builder.add_node("a", lambda s: {"n": next(counter)}, cache_policy=ep.CachePolicy())
        return builder.compile(log, cache=cache)

    cache = ep.InMemoryCache()
    build(None, cache).invoke({})
    assert build(None, None).replay(record(build(ep.EventLog(), cache))).ok
    assert next(counter) == 1


def test_untracked_values_and_refused_writes_replay():
    class Handles(State):
        handle: Annotated[object, ep.UntrackedValue]

    app = line(
        Handles,
        ep.EventLog(),
        a=lambda s: {"handle": iter("x")},
        b=lambda s: {"log": [next(s["handle"])]},
        c=lambda s: {"log": "not a list"},
    )
    with pytest.raises(TypeError):
        app.invoke({}, THREAD)
    assert app.replay(app.checkpointer).ok


def test_an_entrypoint_replays_without_running_its_tasks():
    calls = []

    @ep.task
    def double(n):
        calls.append(n)
        return 2 * n

    @ep.entrypoint(checkpointer=ep.EventLog())
    def flow(numbers, *, previous=0):
        return previous + sum(future.result() for future in [double(n) for n in numbers])

    assert flow.replay(record(flow, [1, 2], [3])).ok
    assert sorted(calls) == [1, 2, 3]


def test_the_router_of_an_edit_makes_no_call():
    calls = []
    classify = ep.effect(lambda n: calls.append(n) or ep.END)
    builder = ep.StateGraph(State).add_node("a", lambda s: None).add_edge(ep.START, "a")
    app = builder.add_conditional_edges("a", lambda s: classify(s["n"])).compile(ep.EventLog())
    record(app, {"n": 1})
    app.update_state(THREAD, {"n": 2})
    assert app.replay(app.checkpointer).ok
    assert calls == [1, 2]


def test_an_unlogged_subgraph_inside_a_task_replays():
    model = ep.effect(lambda: 1)
    inner = line(State, False, a=lambda s: {"n": model()})
    tool = ep.task(lambda: inner.invoke({}))
    app = line(State, ep.EventLog(), a=lambda s: tool().result())
    assert app.replay(record(app)).ok


def test_a_node_that_exits_the_process_diverges():
    log = record(line(State, ep.EventLog(), a=lambda s: None))
    found = line(State, a=lambda s: sys.exit(0)).replay(log).divergence
    assert found.summary.startswith("it now raises SystemExit at test_conditions.py:")


@pytest.mark.parametrize(
    "make", [OrderedDict, Counter, partial(defaultdict, int), partial(dict, {1: 2})]
)
def test_ignore_reaches_into_every_kind_of_mapping(make):
    class Box(TypedDict):
        value: object

    ticks, log = iter(range(9)), ep.EventLog()
    app = line(Box, log, tick=lambda state: {"value": make(at=next(ticks), n=1)})
    app.invoke({}, THREAD)
    assert [app.replay(log, ignore=[key]).ok for key in ("at", "n")] == [True, False]

"""Concurrency, the order of merging, and the limit on steps."""

import asyncio
import threading

import pytest

from eventpregel import END, START, GraphRecursionError, Send
from tests.engine.support import PATIENCE, THREAD, events, graph, on


def fan_out(work, width):
    sends = [Send("work", number) for number in range(width)]
    return graph(work=work).add_conditional_edges(START, lambda state: sends)


def test_sixty_four_blocking_tasks_wait_at_once(run, any_log):
    everyone = threading.Barrier(64, timeout=PATIENCE)

    def work(number):
        everyone.wait()
        return {"trail": [number]}

    assert run.invoke(fan_out(work, 64).compile(any_log), {})["trail"] == list(range(64))


def test_async_tasks_have_no_such_bound():
    everyone = asyncio.Barrier(200)

    async def work(number):
        await asyncio.wait_for(everyone.wait(), PATIENCE)
        return {"trail": [number]}

    assert asyncio.run(fan_out(work, 200).compile().ainvoke({}))["trail"] == list(range(200))


def test_max_concurrency_is_reached_and_never_passed(run):
    trio, room = threading.Barrier(3, timeout=PATIENCE), threading.Semaphore(3)

    def work(number):
        admitted = room.acquire(blocking=False)
        trio.wait()
        room.release()
        return {"trail": [admitted]}

    result = run.invoke(fan_out(work, 12).compile(), {}, {"max_concurrency": 3})
    assert result["trail"] == [True] * 12


def test_writes_merge_by_name_whichever_task_ends_first(log):
    b_is_logged = threading.Event()

    def a(state):
        assert b_is_logged.wait(PATIENCE)
        return {"trail": ["a"]}

    app = graph("START b", "START a", a=a).compile(log)
    for _ in app.stream({}, THREAD):
        b_is_logged.set()
    assert [event.node for event in events(log, "task_wrote")] == [START, "b", "a"]
    assert log.state("t") == {"trail": ["a", "b"]}


def test_siblings_see_the_state_of_the_last_barrier(run, any_log):
    builder = graph(
        "START a", "START b", a=lambda s: {"count": 2}, b=lambda s: {"trail": [s["count"]]}
    )
    result = run.invoke(builder.compile(any_log), {"count": 1}, on("t", max_concurrency=1))
    assert result == {"trail": [1], "count": 2}


def counting_to(last):
    builder = graph("START up", up=lambda state: {"count": state["count"] + 1})
    return builder.add_conditional_edges("up", lambda s: END if s["count"] == last else "up")


def test_the_default_limit_is_25_steps_and_the_thread_can_go_on(run, log):
    app = counting_to(30).compile(log)
    with pytest.raises(GraphRecursionError, match=r"25 steps.*recursion_limit.*with None"):
        run.invoke(app, {"count": 0})
    assert log.state("t")["count"] == 25
    assert run.invoke(app, None)["count"] == 30


def test_a_run_needs_a_limit_above_its_number_of_steps(run):
    app = counting_to(3).compile()
    assert run.invoke(app, {"count": 0}, {"recursion_limit": 4})["count"] == 3
    with pytest.raises(GraphRecursionError):
        run.invoke(app, {"count": 0}, {"recursion_limit": 3})


def test_a_batch_keeps_its_order_and_can_return_errors(run, log):
    app = graph("START a", a=lambda state: {"count": 6 // state["count"]}).compile(log)
    inputs, configs = [{"count": n} for n in (2, 0, 3)], [on(name) for name in "xyz"]
    first, error, last = run.batch(app, inputs, configs, return_exceptions=True)
    assert (first["count"], type(error), last["count"]) == (3, ZeroDivisionError, 2)
    with pytest.raises(ZeroDivisionError):
        run.batch(app, inputs, configs)
    with pytest.raises(ValueError, match="3 inputs and 2 configs"):
        run.batch(app, inputs, configs[:2])


def test_without_a_log_the_state_may_hold_any_object(run):
    lock = threading.Lock()
    app = graph("START a", a=lambda state: {"trail": [lock]}).compile()
    assert run.invoke(app, {})["trail"][0] is lock


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_durability_does_not_change_which_events_are_logged(run, log, durability):
    run.invoke(graph("START a b").compile(log), {}, durability=durability)
    step = ["step_planned", "task_wrote", "versions_bumped"]
    opening = ["graph_declared", "run_started", "versions_bumped"]
    assert [event.kind for event in log.events("t")] == [*opening, *step * 3, "run_ended"]


@pytest.mark.parametrize(("durability", "seen"), [("sync", ["t"]), ("exit", [])])
def test_durability_decides_whether_a_step_waits_for_the_log(run, log, durability, seen):
    app = graph("START a b", b=lambda state: {"trail": log.threads()}).compile(log)
    assert run.invoke(app, {}, durability=durability)["trail"] == ["a", *seen]

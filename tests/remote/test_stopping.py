"""Timeouts, cancellation, and a step that fails while its other tasks are on the cluster."""

import asyncio
import os
import signal
import threading
import time

import pytest

from eventpregel import NodeTimeoutError, TimeoutPolicy, effect, task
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


async def cancel_once(app, marks, mark, times=1):
    running = asyncio.create_task(app.ainvoke({"given": 1}, CONFIG))
    await asyncio.to_thread(marks.wait_for, mark, times)
    running.cancel()
    await asyncio.sleep(0.2)
    marks.add("cancelled")
    with pytest.raises(asyncio.CancelledError):
        await running


@either_way
def test_a_timeout_stops_the_node_and_is_retried(on_ray, log, marks, run):
    async def slow(state):
        try:
            await asyncio.Event().wait()
        finally:
            marks.add("stopped")

    with pytest.raises(NodeTimeoutError) as caught:
        run(on_ray(side_by_side(slow, timeout=0.05, retry_policy=AT_ONCE)), {"given": 1})
    assert (caught.value.node, caught.value.kind) == ("slow", "run")
    assert len(marks.all()) == len(events(log, "task_failed")) == 3


def test_a_call_that_outlasts_a_timeout_is_not_made_again(on_ray, marks):
    @task
    def blocking():
        marks.add("call")
        marks.wait_for("timed out")
        return "kept"

    async def node(state):
        try:
            return {"out": [await blocking()]}
        except asyncio.CancelledError:
            marks.add("timed out")
            raise

    app = on_ray(side_by_side(node, timeout=1, retry_policy=AT_ONCE))
    assert ainvoke(app, {"given": 1})["out"] == ["kept"]
    assert marks.all().count("call") == 1


@pytest.mark.parametrize("timed", ["node", "subgraph", "caller"])
def test_signs_of_life_put_off_an_idle_timeout(on_ray, marks, timed):
    async def busy(state, runtime):
        for _ in range(15):
            runtime.heartbeat() if timed == "node" else runtime.stream_writer("alive")
            await asyncio.sleep(0.1)
        marks.add("outlived the limit")
        await asyncio.Event().wait()

    async def caller(state):
        await inner.ainvoke(state)

    inner = side_by_side(busy).compile()
    node = {"node": busy, "subgraph": inner, "caller": caller}[timed]
    # A busy machine may take over a second to find a worker, so some attempts may end early.
    patient = AT_ONCE._replace(max_attempts=20, retry_on=lambda _: not marks.all())
    limit = TimeoutPolicy(idle_timeout=1)
    app = on_ray(side_by_side(("n", node), timeout=limit, retry_policy=patient))
    with pytest.raises(NodeTimeoutError) as caught:
        ainvoke(app, {"given": 1})
    assert (caught.value.kind, marks.all()) == ("idle", ["outlived the limit"])


def test_cancelling_stops_an_async_node_and_keeps_its_effects(on_ray, log, marks):
    step = effect(marks.add, name="step")

    async def node(state):
        step("effect")
        if marks.add("began") == 1:
            try:
                await asyncio.Event().wait()
            finally:
                marks.add("stopped")
        return {"out": ["done"]}

    app = on_ray(side_by_side(node))
    asyncio.run(cancel_once(app, marks, "began"))
    assert "stopped" in marks.all()
    assert [event.status for event in events(log, "run_ended")] == ["cancelled"]
    assert invoke(app, None)["out"] == ["done"]
    assert marks.all().count("effect") == 1


def test_cancelling_keeps_blocking_nodes_results_and_withdraws_the_queued(on_ray, log, marks):
    def node(state):
        marks.add("began")
        marks.wait_for("cancelled")
        return {"out": [state["given"]]}

    app = on_ray(fan_out(node, 6))
    asyncio.run(cancel_once(app, marks, "began", times=2))
    assert marks.all().count("began") == 2
    assert [event.node for event in events(log, "task_wrote")].count("each") == 2
    assert invoke(app, None)["out"] == [0, 1, 2, 3, 4, 5]
    assert marks.all().count("began") == 6


@either_way
def test_a_failure_is_reported_without_waiting_for_queued_siblings(on_ray, run):
    builder = side_by_side(("b_fails", lambda state: 1 / 0))
    never = {"ray": {"resources": {"press": 2}}}
    builder.add_node("a_waits", lambda state: None, metadata=never).set_entry_point("a_waits")
    with pytest.raises(ZeroDivisionError):
        run(on_ray(builder), {"given": 1})


def test_closing_a_stream_cancels_the_node(on_ray, log, marks):
    async def node(state, writer):
        try:
            writer("hello")
            await asyncio.Event().wait()
        finally:
            marks.add("stopped")

    chunks = on_ray(side_by_side(node)).stream({"given": 1}, CONFIG, stream_mode="custom")
    assert next(chunks) == "hello"
    chunks.close()
    assert marks.all() == ["stopped"]
    assert [event.status for event in events(log, "run_ended")] == ["cancelled"]


def test_ctrl_c_interrupts_a_lone_blocking_node(on_ray, log, marks):
    def node(state):
        try:
            marks.add("began")
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            marks.add("interrupted")
            raise

    def press():
        marks.wait_for("began")
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            invoke(on_ray(side_by_side(node)), {"given": 1})
    finally:
        signal.signal(signal.SIGINT, before)
    marks.wait_for("interrupted")
    assert [event.status for event in events(log, "run_ended")] == ["cancelled"]

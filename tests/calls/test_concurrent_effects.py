"""Effects and `@task`s that run side by side, and that outlive the attempt which began them."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest

from eventpregel import Command, NodeTimeoutError, effect, interrupt, task
from eventpregel.runtime.drivers import aio
from tests.faults.support import (
    AT_ONCE,
    PATIENCE,
    Crash,
    T,
    chain,
    ending,
    engine_threads,
    events,
    eventually,
    failing,
    fan,
    on,
    soon,
)

LINGER = 0.1
"""How long a slow call stays in flight, to give a second call the chance to overlap it."""


def test_concurrent_calls_get_their_own_results_in_any_order(log, bank):
    delays = [0, 0.002, 0.004]

    @effect
    async def pay(amount):
        return amount, bank.pay(amount)

    async def later(amount):
        await asyncio.sleep(delays[amount])
        return await pay(amount)

    async def node(state):
        return {"out": await asyncio.gather(*map(later, range(3))), "value": interrupt("go on?")}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    delays.reverse()
    result = asyncio.run(app.ainvoke(Command(resume=True), T))
    assert result["out"] == [(n, f"receipt {bank.calls.index(n) + 1}") for n in range(3)]
    assert len(bank.calls) == 3


def test_identical_calls_from_many_threads_are_each_made_once(way, log, bank):
    pay = effect(bank.pay)

    def node(state):
        with ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(copy_context().run, pay, 10) for _ in range(24)]
        return {"out": [job.result() for job in jobs], "value": interrupt("go on?")}

    app = way.compile(chain(node), log)
    way.run(app, {})
    way.run(app, Command(resume=True))
    assert len(set(bank.keys)) == len(bank.calls) == 24


def test_two_calls_with_one_key_at_once_are_one_call(log, bank):
    @effect(key="order 7")
    async def pay():
        await asyncio.sleep(0.01)
        return bank.pay(10)

    async def node(state):
        return {"out": await asyncio.gather(pay(), pay())}

    assert asyncio.run(chain(node).compile(log).ainvoke({}, T))["out"] == ["receipt 1"] * 2


@pytest.mark.parametrize("setback", ["question", "failure"])
def test_a_call_in_flight_reaches_the_log_before_its_node_stops(log, bank, setback):
    fail = failing(OSError())

    @effect
    async def pay():
        receipt = bank.pay(10)
        await asyncio.sleep(0.01)
        return receipt

    async def stop():
        await soon(lambda: bank.calls)
        interrupt("go on?") if setback == "question" else fail()

    async def node(state):
        return {"out": (await asyncio.gather(pay(), stop()))[0]}

    app = chain(node).compile(log)
    with suppress(OSError):
        asyncio.run(app.ainvoke({}, T))
    given = Command(resume=True) if setback == "question" else None
    assert asyncio.run(app.ainvoke(given, T))["out"] == "receipt 1"


def test_a_coroutine_left_over_from_a_failed_attempt_does_not_pay_as_well(log, bank):
    """`gather` raises at the first error, and leaves its other coroutines running."""
    fail, attempts = failing(OSError()), []

    @effect
    async def pay():
        receipt = bank.pay(10)
        await asyncio.sleep(LINGER)
        return receipt

    async def check():
        fail()

    async def prepare_and_pay():
        await soon(lambda: len(attempts) == 2)
        return await pay()

    async def node(state):
        attempts.append(True)
        return {"out": (await asyncio.gather(check(), prepare_and_pay()))[1]}

    asyncio.run(chain(node, retry_policy=AT_ONCE).compile(log).ainvoke({}, T))
    assert bank.calls == [10]


@pytest.mark.parametrize("beside", ["to_thread", "task"])
def test_a_retry_after_a_timeout_does_not_overlap_a_blocking_call(log, bank, beside):
    def slow():
        receipt = bank.pay(10)
        time.sleep(3 * LINGER)
        return receipt

    async def node(state):
        call = asyncio.to_thread(effect(slow)) if beside == "to_thread" else task(slow)()
        return {"out": await call}

    retry = AT_ONCE._replace(max_attempts=50)
    app = chain(node, timeout=LINGER, retry_policy=retry).compile(log)
    assert asyncio.run(app.ainvoke({}, T))["out"] == "receipt 1"
    assert bank.calls == [10]


def test_an_effect_left_running_by_a_paused_attempt_is_refused_before_the_call(log, bank):
    pay, contexts = effect(bank.pay), []
    app = chain(lambda state: contexts.append(copy_context()) or interrupt("go on?")).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume={}), T)
    paused, finished = contexts
    with pytest.raises(RuntimeError, match="outlived"):
        paused.run(pay, 10)
    assert bank.calls == []
    finished.run(pay, 20)
    assert bank.calls == [20]


def test_a_failing_sibling_does_not_lose_a_blocking_payment(way, log, bank):
    fail, failed = failing(OSError()), threading.Event()

    @effect
    def pay():
        receipt = bank.pay(10)
        assert failed.wait(PATIENCE)
        time.sleep(0.01)
        return receipt

    def sibling(state):
        eventually(lambda: bank.calls)
        failed.set()
        fail()

    app = way.compile(fan(lambda state: {"out": pay()}, sibling), log)
    with pytest.raises(OSError):  # noqa: PT011
        way.run(app, {})
    assert way.run(app)["out"] == "receipt 1"


@pytest.mark.parametrize("setback", [Crash, OSError])
def test_tasks_that_nobody_waited_for_are_kept(way, log, bank, setback):
    fail = failing(setback())

    @task
    def pay(amount):
        time.sleep(0.01)
        return bank.pay(amount)

    def node(state):
        futures = [pay(amount) for amount in range(4)]
        fail()
        return {"out": len([future.result() for future in futures])}

    app = way.compile(chain(node), log)
    with pytest.raises(setback):
        way.run(app, {})
    assert way.run(app)["out"] == 4
    assert sorted(bank.calls) == [0, 1, 2, 3]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_nested_tasks_keep_to_max_concurrency_and_never_deadlock(way, maybe_log, limit):
    running, most = [], []

    @task
    def tree(depth):
        if depth:
            return sum(future.result() for future in [tree(depth - 1) for _ in range(2)])
        running.append(True)
        most.append(len(running))
        time.sleep(0.001)
        running.pop()
        return 1

    def left(state):
        return {"items": [tree(2).result()]}

    def right(state):
        return {"items": [tree(1).result() + tree(1).result()]}

    app = way.compile(fan(left, right), maybe_log)
    assert way.run(app, {}, on(max_concurrency=limit))["items"] == [4, 4]
    assert max(most) <= limit
    eventually(lambda: not engine_threads())


@pytest.mark.parametrize("fate", ["fails", "asks", "is cancelled"])
def test_a_task_gives_its_slot_back_however_it_ends(log, fate):
    @task
    async def doomed(n):
        await asyncio.sleep(PATIENCE if fate == "is cancelled" else 0)
        return interrupt(n) if fate == "asks" else 1 / 0

    @task
    async def double(n):
        return 2 * n

    async def node(state):
        futures = [doomed(n) for n in range(3)]
        await asyncio.sleep(0)
        for future in futures if fate == "is cancelled" else ():
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)
        interrupt(await asyncio.gather(*map(double, range(3))))

    run = chain(node).compile(log).ainvoke({}, on(max_concurrency=1))
    result = asyncio.run(asyncio.wait_for(run, PATIENCE))
    assert [0, 2, 4] in [question.value for question in result["__interrupt__"]]


def test_a_queued_task_that_is_cancelled_is_never_called(log, bank, gate):
    pay, slow = task(bank.pay), task(gate.hold)

    def node(state):
        first, second, third = slow(), pay(10), pay(20)
        cancelled = second.cancel()
        gate.open()
        return {"out": (cancelled, first.result(), third.result())}

    result = chain(node).compile(log).invoke({}, on(max_concurrency=1))
    assert result["out"] == (True, None, "receipt 1")
    assert bank.calls == [20]


def test_a_cancelled_run_starts_none_of_its_queued_tasks(log, bank, gate):
    @task
    def pay(amount):
        gate.hold()
        return bank.pay(amount)

    def node(state):
        futures = [pay(amount) for amount in range(20)]
        gate.await_arrival()
        threading.Timer(0.02, gate.open).start()
        raise KeyboardInterrupt(len(futures))

    with pytest.raises(KeyboardInterrupt):
        chain(node).compile(log).invoke({}, on(max_concurrency=1))
    assert ending(log) == "cancelled"
    assert len(events(log, "effect_finished")) == len(bank.calls) < 20


def test_a_blocking_call_that_outlasts_the_last_timeout_is_kept(log, bank):
    pay = effect(lambda: time.sleep(2 * LINGER) or bank.pay(10))

    async def node(state):
        return {"out": await asyncio.to_thread(pay)}

    with pytest.raises(NodeTimeoutError):
        asyncio.run(chain(node, timeout=LINGER).compile(log).ainvoke({}, T))
    assert asyncio.run(chain(node).compile(log).ainvoke(None, T))["out"] == "receipt 1"


def test_an_async_call_that_is_cancelled_is_repeated_with_its_key(log, bank):
    waits, fail = [0, PATIENCE], failing(OSError("down"))

    @effect
    async def pay():
        receipt = bank.pay(10)
        await asyncio.sleep(waits.pop())
        return receipt

    async def node(state):
        return {"out": await pay()}

    async def sibling(state):
        await soon(lambda: bank.calls)
        fail()

    app = fan(node, sibling).compile(log)
    with pytest.raises(OSError, match="down"):
        asyncio.run(app.ainvoke({}, T))
    assert asyncio.run(app.ainvoke(None, T))["out"] == "receipt 2"
    assert bank.keys[0] == bank.keys[1]


def test_a_node_that_waits_on_a_queue_pauses_when_a_worker_has(log, monkeypatch):
    monkeypatch.setattr(aio, "_PATIENCE", 0.01)
    paid, crashes = [], [Crash()]

    @effect(at_most_once=True)
    async def pay(payee):
        if crashes:
            raise crashes.pop()
        await asyncio.sleep(0.05)  # It outlasts the engine's patience, and is not cut short.
        paid.append(payee)

    async def work(queue):
        while True:
            await pay(await queue.get())
            queue.task_done()

    async def node(state):
        if crashes:
            await pay("ann")
        queue = asyncio.Queue()
        for payee in ("bob", "ann"):
            queue.put_nowait(payee)
        workers = [asyncio.create_task(work(queue)) for _ in range(2)]
        try:
            await queue.join()
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    def run(given):
        return asyncio.run(asyncio.wait_for(app.ainvoke(given, T), PATIENCE))

    app = chain(node).compile(log)
    with pytest.raises(Crash):
        run({})
    [asked] = run(None)["__interrupt__"]
    assert (asked.value["args"], paid) == ({"payee": "ann"}, ["bob"])
    run(Command(resume="call"))
    assert paid == ["bob", "ann"]

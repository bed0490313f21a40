"""Subgraphs that a node calls side by side, or that outlive the attempt which called them."""

import asyncio
import time

import pytest

from eventpregel import Command, effect, interrupt
from tests.faults.support import AT_ONCE, T, chain, failing, marker, soon


@pytest.fixture(params=[None, False], ids=["logged", "unlogged"])
def checkout(request, bank):
    pay = effect(bank.pay)
    builder = chain(lambda state: {"out": (state["value"], pay(state["value"]))})
    return builder.compile(request.param)


def run(app, given):
    return asyncio.run(app.ainvoke(given, T))


def in_turns(checkout, order):
    """A node that checks out 10 and 20 concurrently. They get their turns as `order` says."""

    async def node(state):
        ended = []

        async def one(amount):
            await soon(lambda: len(ended) == order.index(amount))
            try:
                return (await checkout.ainvoke({"value": amount}))["out"]
            finally:
                ended.append(amount)

        results = await asyncio.gather(*map(one, sorted(order)))
        return {"out": results, "value": interrupt("go on?")}

    return chain(node)


def test_calls_that_come_in_another_order_get_their_own_results(log, bank, checkout):
    run(in_turns(checkout, [10, 20]).compile(log), {})
    result = run(in_turns(checkout, [20, 10]).compile(log), Command(resume=True))
    assert result["out"] == [(10, "receipt 1"), (20, "receipt 2")]


def test_a_call_that_had_not_begun_does_not_take_the_result_of_one_that_had(log, bank, checkout):
    run(in_turns(checkout, [10]).compile(log), {})
    result = run(in_turns(checkout, [20, 10]).compile(log), Command(resume=True))
    assert result["out"] == [(10, "receipt 1"), (20, "receipt 2")]


def test_a_parents_retry_repeats_nothing_that_its_subgraph_finished(flat, log, bank, checkout):
    fail = failing(OSError())
    app = chain(lambda _: (checkout.invoke({"value": 10}), fail())[0], retry_policy=AT_ONCE)
    assert flat.run(app.compile(log), {})["out"] == (10, "receipt 1")


def test_a_coroutine_left_over_from_a_failed_attempt_runs_no_subgraph(log, bank, checkout):
    fail, attempts, ended = failing(OSError()), [], []

    async def check():
        fail()

    async def prepare_and_pay():
        await soon(lambda: len(attempts) == 2)
        try:
            return await checkout.ainvoke({"value": 10})
        finally:
            ended.append(True)

    async def node(state):
        attempts.append(True)
        await asyncio.gather(check(), prepare_and_pay())
        await soon(lambda: len(ended) == 2)

    run(chain(node, retry_policy=AT_ONCE).compile(log), {})
    assert bank.calls == [10]


@pytest.mark.parametrize("checkpointer", [None, False], ids=["logged", "unlogged"])
def test_a_retry_after_a_timeout_does_not_overlap_a_blocking_subgraph(log, bank, checkpointer):
    pay = effect(lambda: (bank.pay(10), time.sleep(0.3))[0])
    inner = chain(lambda state: {"out": pay()}, marker("next")).compile(checkpointer)

    async def node(state):
        return await asyncio.to_thread(inner.invoke, {})

    app = chain(node, timeout=0.1, retry_policy=AT_ONCE._replace(max_attempts=100)).compile(log)
    assert run(app, {}) == {"out": "receipt 1", "items": ["next"]}
    assert bank.calls == [10]

"""Equal calls keep their own outcomes, whether they race or come on both sides of an edit."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from eventpregel import Command, effect, interrupt, task
from tests.faults.support import PATIENCE, Crash, T, chain, failing

YES = Command(resume=True)


def outcome_of(job):
    try:
        return job()
    except (Exception, Crash) as error:  # The engine notices a pause all the same.
        return error


def in_turn(start, jobs, order):
    """Start the jobs as they are listed, and let them run one at a time in another order."""
    turns, results = {name: threading.Event() for name in jobs}, {}

    def run(name):
        turns[name].wait(PATIENCE)
        results[name] = outcome_of(jobs[name])

    joins = {name: start(run, name) for name in jobs}
    for name in order:
        turns[name].set()
        joins[name]()
    return results


def pool_jobs(jobs, order):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return in_turn(lambda *job: pool.submit(*job).result, jobs, order)


def threads(jobs, order):
    def start(run, name):
        (thread := threading.Thread(target=run, args=[name])).start()
        return thread.join

    return in_turn(start, jobs, order)


def coroutines(jobs, order):
    async def run(name):
        for _ in range(order.index(name)):
            await asyncio.sleep(0)
        return outcome_of(jobs[name])

    async def main():
        return await asyncio.gather(*map(run, jobs))

    return dict(zip(jobs, asyncio.run(main()), strict=True))


def card_payment(bank, through):
    card = effect(bank.pay, name="card")
    inner = chain(lambda _: {"out": card("card")}).compile()
    spawn = task(lambda: card("card"))
    return {
        "effect": lambda: card("card"),
        "subgraph": lambda: inner.invoke({})["out"],
        "task": lambda: spawn().result(),
    }[through]


RACES = [
    *((race, "effect") for race in (pool_jobs, threads, coroutines)),
    (pool_jobs, "subgraph"),
    (pool_jobs, "task"),
]


@pytest.mark.parametrize(("race", "through"), RACES)
@pytest.mark.parametrize("crashes", [False, True], ids=["both logged", "one logged"])
def test_a_declined_card_stays_declined_when_an_equal_call_overtakes_it(
    log, bank, race, through, crashes
):
    card, wire = card_payment(bank, through), effect(bank.pay, name="wire")
    orders, crash = iter(["ab"]), failing(Crash() if crashes else None)
    bank.fail_with(ConnectionError("declined"))

    def card_or_wire():
        with suppress(ConnectionError):
            return card()
        return wire("wire")

    def node(state):
        paid = race({"a": card_or_wire, "b": lambda: crash() or card()}, next(orders, "ba"))
        if isinstance(paid.get("b"), Crash):
            raise paid["b"]
        return {"out": paid, "value": crashes or interrupt("send the receipts?")}

    app = chain(node).compile(log)
    with suppress(Crash):
        app.invoke({}, T)
    result = app.invoke(None if crashes else YES, T)
    assert result.get("out") == {"a": "receipt 2", "b": "receipt 3"}
    assert bank.calls == ["card", "wire", "card"]
    assert app.replay(log, "t").ok


def test_a_job_that_has_paid_another_way_keeps_the_failure_that_it_was_served(log, bank):
    card, wire = effect(bank.pay, name="card"), effect(bank.pay, name="wire")
    orders, crash = iter(["a"]), failing(Crash())
    bank.fail_with(ConnectionError("declined"))

    def card_or_wire(payer):
        with suppress(ConnectionError):
            return card("card")
        return crash() or wire(payer)

    def node(state):
        order = next(orders, "ba")
        paid = pool_jobs({name: partial(card_or_wire, name) for name in sorted(order)}, order)
        if isinstance(paid["a"], Crash):
            raise paid["a"]
        return {"out": paid}

    app = chain(node).compile(log)
    with pytest.raises(Crash):
        app.invoke({}, T)
    assert app.invoke(None, T).get("out") == {"b": "receipt 2", "a": "receipt 3"}
    assert bank.calls == ["card", "b", "card"]


def test_a_failure_is_served_to_whichever_worker_takes_its_item(log, bank):
    pay, orders, runs = effect(bank.pay), iter(["ab", "ba"]), []
    bank.fail_with(ConnectionError("declined"))

    def node(state):
        queue = ["ann", "bob"]

        def work():
            payee = queue.pop(0)
            with suppress(ConnectionError):
                return pay(payee)
            return pay(f"{payee} by wire")

        runs.append(pool_jobs({"a": work, "b": work}, next(orders)))
        interrupt("send the receipts?")

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(YES, T)
    assert runs == [{"a": "receipt 2", "b": "receipt 3"}, {"b": "receipt 2", "a": "receipt 3"}]


def paying_around_an_edit(log, bank, owners, session, **options):
    """A thread that has paid once before an edit and once after it, and now waits."""

    class Account:
        def __init__(self, owner):
            self._owner, self.session = owner, session

        @effect(**options)
        def pay(self):
            return bank.pay(self._owner)

    def node(state):
        return {"out": [(Account(who).pay(), interrupt(n))[0] for n, who in enumerate(owners)]}

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume=True, update={"value": "edited"}), T)
    return app


@pytest.mark.parametrize("read_only", [False, True])
def test_a_hint_that_outlasted_an_edit_may_change_afterwards(log, bank, read_only):
    session = SimpleNamespace(number=1)
    app = paying_around_an_edit(log, bank, ["ann", "ann"], session, read_only=read_only)
    session.number = 2
    assert app.invoke(YES, T).get("out") == ["receipt 1", "receipt 2"]
    assert app.replay(log, "t").ok


@pytest.mark.parametrize("owners", [["ann", "ann"], ["ann", "bob"]], ids=["one", "two"])
def test_a_replay_with_other_hints_serves_the_calls_around_an_edit_in_order(log, bank, owners):
    session = SimpleNamespace(number=1)
    app = paying_around_an_edit(log, bank, owners, session)
    assert app.invoke(YES, T)["out"] == ["receipt 1", "receipt 2"]
    session.number = 2
    assert app.replay(log, "t").ok

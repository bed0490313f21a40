"""Equal calls keep their own outcomes, whether they race or come on both sides of an edit."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest

from eventpregel import Command, RetryPolicy, effect, interrupt, task
from tests.faults.support import PATIENCE, Crash, T, chain, events, failing, on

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


def test_a_failure_is_kept_for_its_job_though_that_had_not_yet_gone_on(log, bank):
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
    assert bank.calls == ["card", "card", "a"]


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


async def gathered(*jobs):
    return await asyncio.gather(*jobs)


async def grouped(*jobs):
    """The first job to stop cancels the others."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
    return [each.result() for each in tasks]


def overtaken_by_a_new_job(log, bank, join, through, b_falls_back):
    """Job a was declined and paid by wire. After a crash, job b comes first and has no record."""
    card, crash = card_payment(bank, through), failing(Crash())
    wire, cheque = effect(bank.pay, name="wire"), effect(bank.pay, name="cheque")
    bank.fail_with(ConnectionError("declined"))

    async def a():
        await asyncio.sleep(0.02 if bank.calls else 0)
        with suppress(ConnectionError):
            return card()
        return wire("wire")

    async def b():
        while not bank.calls:
            await asyncio.sleep(0)
        crash()
        with suppress(*[ConnectionError] * b_falls_back):
            return card()
        return cheque("cheque")

    async def node(state):
        return {"out": await join(a(), b())}

    app = chain(node, retry_policy=RetryPolicy(initial_interval=0)).compile(log)
    with pytest.raises((Crash, BaseExceptionGroup)):
        asyncio.run(app.ainvoke({}, T))
    return app, lambda given: asyncio.run(app.ainvoke(given, T))


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize("b_falls_back", [True, False], ids=["acts on it", "fails by it"])
def test_a_job_does_not_keep_the_failure_of_one_that_comes_later(log, bank, through, b_falls_back):
    _, run = overtaken_by_a_new_job(log, bank, gathered, through, b_falls_back)
    assert run(None).get("out") == ["receipt 2", "receipt 3"]
    assert bank.calls == ["card", "wire", "card"]


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize("b_falls_back", [True, False], ids=["acts on it", "fails by it"])
def test_a_person_is_asked_if_the_job_that_failed_cannot_come(log, bank, through, b_falls_back):
    _, run = overtaken_by_a_new_job(log, bank, grouped, through, b_falls_back)
    (question,) = run(None)["__interrupt__"]
    assert (question.value["effect"], bank.calls) == ("card", ["card", "wire"])
    assert run(Command(resume="call")).get("out") == ["receipt 2", "receipt 3"]
    assert bank.calls == ["card", "wire", "card"]


@pytest.mark.parametrize("crashes_at", ["ann by wire", "bob"])
def test_a_worker_goes_on_from_the_failure_of_another_without_a_question(log, bank, crashes_at):
    pay, orders, crash = effect(bank.pay), iter("a"), failing(Crash())
    bank.fail_with(ConnectionError("declined"))

    def work():
        with suppress(ConnectionError):
            pay("ann")
        return [(payee == crashes_at and crash()) or pay(payee) for payee in ("ann by wire", "bob")]

    def node(state):
        busy = next(orders, "b")
        paid = pool_jobs({"a": list, "b": list, busy: work}, "ab")[busy]
        if isinstance(paid, Crash):
            raise paid
        return {"out": paid}

    app = chain(node).compile(log)
    with pytest.raises(Crash):
        app.invoke({}, T)
    assert app.invoke(None, T).get("out") == ["receipt 2", "receipt 3"]
    assert bank.calls == ["ann", "ann by wire", "bob"]


def test_a_dispelled_doubt_is_no_longer_open_when_its_call_has_failed(log, bank):
    app, run = overtaken_by_a_new_job(log, bank, gathered, "subgraph", b_falls_back=False)
    bank.fail_with(ValueError("no such card"))
    with pytest.raises(ValueError, match="no such card"):
        run(None)
    assert not app.get_state(T).interrupts


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize(
    "faults",
    [[None, None, ConnectionError], [Crash, None, ConnectionError], [ConnectionError]],
    ids=["a result", "a call in flight", "a failure"],
)
def test_a_record_that_another_job_has_taken_stays_with_that_job(log, bank, through, faults):
    card, post = card_payment(bank, through), effect(bank.pay, name="post")
    # A job gets another's failure only if that one does not come when the attempt stops for it.
    stops = ["cb"] * (faults[0] is ConnectionError)
    orders, crash, runs = iter(["ac", *stops, "cba", "abc"]), failing(Crash()), []
    bank.fail_with(*faults)

    def card_or_wire(payer):
        with suppress(ConnectionError):
            return card()
        return (len(runs) == 0 and crash()) or effect(bank.pay, name=f"wire {payer}")(payer)

    def node(state):
        order, jobs = next(orders), {name: partial(card_or_wire, name) for name in "ab"}
        jobs = {"c": partial(post, "post"), **jobs}
        idle = {name: list for name in jobs if name not in order}
        runs.append(pool_jobs(jobs | idle, [*order, *idle]))
        if len(runs) == 1:
            raise Crash
        interrupt("send the receipts?")

    app = chain(node).compile(log)
    with pytest.raises(Crash):
        app.invoke({}, T)
    app.invoke(None, T)
    made = [*bank.calls]
    assert "__interrupt__" not in app.invoke(YES, T)
    assert (runs[-1], bank.calls) == (runs[-2], made)


def test_a_log_cut_among_equal_questions_keeps_each_answer(log):
    def node(state):
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(interrupt, "ok?") for _ in range(6)]
        return {"out": sorted(job.result() for job in jobs)}

    app = chain(node).compile(log)
    assert len(app.invoke({}, T)["__interrupt__"]) == 6
    for event in events(log, "interrupt_raised"):
        fork = on(log.fork("t", event.offset, into=f"at {event.offset}"))
        asked = app.invoke(None, fork)["__interrupt__"]
        answers = {question.id: number for number, question in enumerate(asked)}
        assert app.invoke(Command(resume=answers), fork).get("out") == [*range(6)]


def at_once(loop, coro, **options):
    """A task factory whose tasks are eager, which asyncio's can be only from Python 3.12."""
    task = asyncio.Task(asyncio.sleep(0), loop=loop, **options)
    with mock.patch("asyncio.current_task", return_value=task), suppress(StopIteration):
        coro.send(None)
    return task


def test_a_job_has_the_same_name_however_its_task_is_created(log, bank):
    pay = effect(bank.pay)

    async def job(amount):
        pay(amount)

    async def node(state):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factories[len(names)])
        await asyncio.gather(
            job(1), loop.create_task(coro=job(2), name="n", context=copy_context())
        )
        loop.set_task_factory(None)

    names, factories = [], [None, getattr(asyncio, "eager_task_factory", at_once)]
    for thread in "lazy", "eager":
        asyncio.run(chain(node).compile(log).ainvoke({}, on(thread)))
        names.append({e.args["amount"]: e.job for e in events(log, "effect_started", thread)})
    assert names[0] == names[1]
    assert len({"", *names[0].values()}) == 3


def test_a_change_by_a_third_job_does_not_free_a_failure_for_another(log, bank):
    card, post, wire = (effect(bank.pay, name=name) for name in ("card", "post", "wire"))
    orders = iter(["ac", "cba"])
    bank.fail_with(ConnectionError("declined"))

    def card_or_wire():
        with suppress(ConnectionError):
            return card("card")
        return wire("wire")

    def node(state):
        order = next(orders, "cba")
        jobs = {"a": partial(card, "card"), "c": partial(post, "post"), "b": card_or_wire}
        pool_jobs({name: jobs[name] for name in jobs if name in order}, order)
        interrupt("send the receipts?")

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(YES, T)
    assert bank.calls == ["card", "post", "card"]


def test_a_receiver_that_varies_does_not_give_its_result_to_another_job(log, bank):
    visits, orders = count(), iter(["a"] * 4)

    class Account:
        def __init__(self, owner):
            self.owner, self.visit = owner, next(visits)

        @effect
        def pay(self):
            return bank.pay(self.owner)

    def node(state):
        order = next(orders, "ba")
        runs.append(pool_jobs({name: Account(name).pay for name in sorted(order)}, order))
        interrupt("send the receipts?")

    app, runs = chain(node).compile(log), []
    app.invoke({}, T)
    app.invoke(YES, T)
    for _ in range(2):
        app.invoke(Command(resume={"result": "for a"}), T)
    assert runs[-1] == {"a": "for a"}
    app.invoke(
        None, on(log.fork("t", events(log, "effect_finished")[-1].offset, into="f", live=True))
    )
    assert runs[-1]["a"] == "for a" != runs[-1]["b"]

"""A logged call stands for one call: it is served once, and puts only its own repeat in doubt."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from eventpregel import Command, effect, interrupt, task
from tests.faults.support import Crash, T, chain, events, on


def test_an_experiment_is_not_served_a_result_both_inside_a_call_and_beside_it(log, bank):
    pay = effect(bank.pay, name="pay")
    checkout = effect(lambda: pay(10), name="checkout")
    app = chain(lambda state: {"out": [checkout(), pay(10)]}).compile(log)
    real = app.invoke({}, T)["out"]
    fork = log.fork("t", events(log, "effect_started")[0].offset - 1, into="fork")
    assert app.invoke(None, on(fork))["out"] == real == ["receipt 1", "receipt 2"]


def test_a_result_that_an_experiment_reused_is_served_to_its_fork_only_once(log, bank):
    pay = effect(bank.pay, name="pay")
    app = chain(lambda state: {"out": [pay(10), interrupt("again?"), pay(10)]}).compile(log)
    app.invoke({}, T)
    app.invoke(None, on(log.fork("t", events(log, "effect_started")[0].offset - 1, into="one")))
    app.invoke(None, on(log.fork("one", 0, into="two")))
    (question,) = asked(app.invoke(Command(resume="yes"), on("two")))
    assert question["effect"] == "pay"


class Account:
    def __init__(self, bank, owner):
        self.bank, self.owner, self.sent = bank, owner, 0

    @effect(at_most_once=True)
    def wire(self, amount):
        self.sent += 1
        return self.bank.pay((self.owner, amount))


def asked(result):
    return [question.value for question in result["__interrupt__"]]


def test_leave_for_one_account_does_not_let_another_repeat_its_payment(log, bank):
    owners = ["bob"]
    app = chain(lambda state: {"out": [Account(bank, o).wire(10) for o in owners]}).compile(log)
    app.invoke({}, T)
    owners.insert(0, "ann")
    app.invoke(None, list(app.get_state_history(T))[1].config)
    (question,) = asked(app.invoke(Command(resume="call"), T))
    assert "bob" in question["receiver"]
    assert bank.calls == [("bob", 10), ("ann", 10)]


def test_a_task_does_not_take_the_answer_about_the_task_beside_it(log, bank):
    pay = task(bank.pay, name="pay")
    app = chain(lambda state: {"out": [f.result() for f in (pay(1), pay(2))]}).compile(log)
    app.invoke({}, T, interrupt_before="*")
    fork = on(log.fork("t", into="fork"))
    ids = {q.value["args"]["amount"]: q.id for q in app.invoke(None, fork)["__interrupt__"]}
    still_open = asked(app.invoke(Command(resume={ids[2]: {"result": "for 2"}}), fork))
    assert [question["args"] for question in still_open] == [{"amount": 1}]
    assert app.invoke(Command(resume={"result": "for 1"}), fork)["out"] == ["for 1", "for 2"]


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_call_that_waits_for_a_person_casts_no_doubt_on_the_one_beside_it(log, bank, order):
    amounts = [1]

    @effect(at_most_once=True)
    async def wire(amount):
        return bank.pay(amount)

    async def node(state):
        await asyncio.gather(*map(wire, amounts))

    app = chain(node).compile(log)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        asyncio.run(app.ainvoke({}, T))
    amounts[:] = order  # as if the second had not got its turn before the crash
    assert [q["args"] for q in asked(asyncio.run(app.ainvoke(None, T)))] == [{"amount": 1}]


def test_a_replay_knows_a_counter_in_an_attempt_that_crashed_before_it_showed(log, bank):
    account = Account(bank, "ann")
    app = chain(lambda state: {"out": account.wire(10)}).compile(log)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        app.invoke({}, T)
    account.sent = 0  # in a new process
    app.invoke(None, T)
    app.invoke(Command(resume="call"), T)
    assert app.replay(log).ok


def test_a_replay_lets_a_job_overtake_the_one_that_crashed(log, bank):
    pay, amounts = effect(bank.pay, name="pay"), [1]

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            return {"out": sorted(pool.map(pay, amounts))}

    app = chain(node).compile(log)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        app.invoke({}, T)
    amounts[:] = 1, 2
    app.invoke(None, T)
    amounts.reverse()
    assert app.replay(log).ok


def test_an_experiment_is_not_served_the_result_of_another_tenant(log, bank):
    pay, keys = effect(lambda api_key: bank.pay(api_key[-3:]), name="pay"), ["key-of-one"]
    app = chain(lambda state: {"out": [pay(key) for key in keys]}).compile(log)
    app.invoke({}, T)
    keys.insert(0, "key-of-two")
    fork = on(log.fork("t", events(log, "effect_started")[0].offset - 1, into="fork"))
    app.invoke(None, fork)
    assert app.invoke(Command(resume={"result": "own"}), fork)["out"] == ["own", "receipt 1"]


def test_a_replay_awaits_no_cancelling_of_a_call_that_an_earlier_crash_cut_off(log, bank):
    amounts = [1]

    @effect
    async def pay(amount):
        return bank.pay(amount)

    async def node(state):
        await asyncio.gather(*map(pay, amounts))

    app = chain(node).compile(log)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        asyncio.run(app.ainvoke({}, T))
    amounts.clear()  # as if a job beside it had ended the next attempt first
    asyncio.run(app.ainvoke(None, T))
    amounts.append(1)
    with mock.patch("eventpregel.replay.recorder.Sleep", side_effect=Crash) as sleep:
        asyncio.run(app.areplay(log))
    sleep.assert_not_called()


@pytest.mark.parametrize("fault", [Crash, ConnectionError])
def test_a_tenant_does_not_take_over_the_open_call_of_the_one_beside_it(log, bank, fault):
    keys = ["key-of-one"]

    @effect
    async def pay(api_key):
        return bank.pay(api_key[-3:])

    async def node(state):
        await asyncio.gather(*map(pay, keys))

    app = chain(node).compile(log)
    bank.fail_with(fault())
    with pytest.raises(fault):
        asyncio.run(app.ainvoke({}, T))
    keys.insert(0, "key-of-two")  # as if it had not got its turn the first time
    assert "__interrupt__" not in asyncio.run(app.ainvoke(None, T))
    assert sorted(bank.calls) == ["one", "one", "two"]
    assert [key == bank.keys[0] for key in bank.keys] == [who == "one" for who in bank.calls]


def test_a_result_that_a_rewound_experiment_reused_is_not_served_twice(log, bank):
    pay = effect(bank.pay, name="pay")
    app = chain(lambda state: {"out": [pay(10), pay(10)]}).compile(log)
    app.invoke({}, T, interrupt_before="*")
    fork = on(log.fork("t", into="fork"))
    start = app.get_state(fork).config
    app.invoke(None, fork)
    app.invoke(Command(resume="call"), fork)
    for _ in range(2):
        (question,) = asked(app.invoke(None, start))
        assert question["effect"] == "pay"
    assert len(bank.calls) == 1


def test_an_answer_is_not_taken_for_that_of_the_call_beside_it(log, bank):
    """Something deep in the receiver changes, so no call is sure to be the one that was shown."""
    session = SimpleNamespace(number=0)

    class Till:
        def __init__(self):
            self.session = session

        @effect
        async def pay(self, amount):
            return bank.pay(amount)

    async def node(state):
        session.number += 1
        return {"out": await asyncio.gather(Till().pay(1), Till().pay(2))}

    def run(given):
        return asyncio.run(app.ainvoke(given, fork))

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T, interrupt_before="*"))
    fork = on(log.fork("t", into="fork"))
    state = run(None)
    for _ in range(4):
        last = max(state["__interrupt__"], key=lambda question: question.value["args"]["amount"])
        assert not last.value.get("varies")
        state = run(Command(resume={last.id: {"result": last.value["args"]["amount"]}}))
    assert (state["out"], bank.calls) == ([1, 2], [])


def test_a_fork_that_goes_back_past_its_cut_remembers_what_it_paid(log, bank):
    pay = effect(bank.pay, name="pay", at_most_once=True)
    app = chain(lambda state: {"out": [interrupt("pay?"), pay(10)]}).compile(log)
    app.invoke({}, T)
    fork = on(log.fork("t", into="fork", live=True))
    app.invoke(Command(resume="yes"), fork)
    *_, start = app.get_state_history(fork)
    app.invoke(None, start.config)
    (question,) = asked(app.invoke(Command(resume="yes"), fork))
    assert (question["effect"], bank.calls) == ("pay", [10])


def test_a_live_fork_does_not_use_again_the_leave_that_its_parent_used(log, bank):
    pay = effect(bank.pay, name="pay", at_most_once=True)
    app = chain(lambda state: {"out": pay(10)}).compile(log)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        app.invoke({}, T)
    app.invoke(None, T)
    app.invoke(Command(resume="call"), T)
    fork = log.fork("t", events(log, "interrupt_answered")[0].offset, into="fork", live=True)
    (question,) = asked(app.invoke(None, on(fork)))
    assert (question["effect"], bank.calls) == ("pay", [10, 10])


def test_the_failure_inside_a_failed_call_is_not_served_for_ever(log, bank):
    pay, note = effect(bank.pay, name="pay"), effect(lambda: "noted", name="note")
    checkout = effect(lambda: pay(10), name="checkout")

    def node(state):
        try:
            return {"out": checkout()}
        except OSError:
            note()
            interrupt("give up?")
            raise

    app = chain(node).compile(log)
    bank.fail_with(OSError("down"))
    app.invoke({}, T)
    with pytest.raises(OSError, match="down"):
        app.invoke(Command(resume="yes"), T)
    assert app.invoke(None, T)["out"] == "receipt 2"


@pytest.mark.parametrize("keys", [("one", "two"), ("two", "one")], ids="-".join)
def test_a_key_that_is_still_in_use_has_not_been_rotated(keys, log, bank):
    look = effect(lambda order, api_key: bank.pay(api_key), name="look", read_only=True)
    asked_with = ["key-one", "key-one"]
    app = chain(lambda _: {"out": [*(look(1, key) for key in asked_with), interrupt("?")]})
    app.compile(log).invoke({}, T)
    asked_with[:] = (f"key-{name}" for name in keys)
    out = app.compile(log).invoke(Command(resume="yes"), T)["out"]
    assert (out[keys.index("two")], bank.calls[2:]) == ("receipt 3", ["key-two"])

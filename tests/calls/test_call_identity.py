"""A result is served only to the call that it was for. Where that is in doubt, the run asks."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from eventpregel import (
    Command,
    RetryPolicy,
    UnstorableValueError,
    effect,
    idempotency_key,
    interrupt,
    uuid4,
)
from tests.faults.support import AT_ONCE, T, chain, failing, on, soon

YES, CALL = Command(resume=True), Command(resume="call")


def doubt(result):
    [question] = result["__interrupt__"]
    return question.value


def account_class(paid, attribute):
    class Account:
        def __init__(self, name):
            setattr(self, attribute, name)
            self.requests, self.lock = 0, threading.Lock()

        @effect
        def pay(self, amount):
            self.requests += 1
            paid.append(name := getattr(self, attribute))
            return name

    return Account


@pytest.mark.parametrize("attribute", ["name", "_name", "api_key"])
def test_two_receivers_keep_their_own_results_in_any_order(way, log, attribute):
    paid, orders = [], iter(["ab", "ba", "ab"])
    accounts = {name: account_class(paid, attribute)(name) for name in "ab"}

    def node(state):
        return {"out": {n: accounts[n].pay(10) for n in next(orders)}, "value": interrupt("mail?")}

    app = way.compile(chain(node), log)
    way.run(app, {})
    assert way.run(app, YES)["out"] == {"a": "a", "b": "b"}
    assert paid == ["a", "b"]


@pytest.mark.parametrize("attribute", ["name", "_name", "api_key"])
def test_a_receiver_that_comes_late_does_not_take_anothers_result(log, attribute):
    paid = []
    account = account_class(paid, attribute)

    async def settle(name):
        if name == "b":
            interrupt("pay b?")
        return account(name).pay(10)

    async def node(state):
        return {"out": await asyncio.gather(settle("b"), settle("a"))}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    assert asyncio.run(app.ainvoke(YES, T))["out"] == ["b", "a"]
    assert paid == ["a", "b"]
    assert app.replay(log, "t").ok


@pytest.mark.parametrize("attribute", ["name", "_name"])
def test_another_receiver_after_an_edit_is_asked_about(flat, log, attribute):
    paid = []
    account = account_class(paid, attribute)
    app = chain(lambda s: {"out": [account(s["value"]).pay(10), interrupt("mail?")]}).compile(log)
    flat.run(app, {"value": "a"})
    app.update_state(T, {"value": "b"})
    assert doubt(flat.run(app, YES))["effect"] == "Account.pay"
    assert (flat.run(app, CALL)["out"], paid) == (["b", True], ["a", "b"])


def test_a_rotated_key_is_no_change(flat, log):
    paid, keys = [], iter(["old-key", "new-key"])
    account = account_class(paid, "api_key")
    app = chain(lambda _: {"out": [account(next(keys)).pay(10), interrupt("mail?")]}).compile(log)
    flat.run(app, {})
    assert (flat.run(app, YES)["out"], paid) == (["old-key", True], ["old-key"])


@pytest.mark.parametrize("options", [{"ignore": ["self"]}, {"key": lambda self, amount: amount}])
def test_a_doubt_can_be_settled_in_the_code(log, bank, options):
    class Client:
        def __init__(self):
            self.session = next(sessions)

        @effect(**options)
        def pay(self, amount):
            return bank.pay(amount)

    sessions = itertools.count()
    app = chain(lambda _: {"out": [Client().pay(10), interrupt("mail?")]}).compile(log)
    app.invoke({}, T)
    assert (app.invoke(YES, T)["out"], bank.calls) == (["receipt 1", True], [10])


def test_a_default_and_its_value_are_the_same_call(log, bank):
    pay, more = effect(lambda amount, currency="EUR": bank.pay(amount)), iter([(), ("EUR",)])
    app = chain(lambda _: {"out": [pay(10, *next(more)), interrupt("mail?")]}).compile(log)
    app.invoke({}, T)
    assert (app.invoke(YES, T)["out"], bank.calls) == (["receipt 1", True], [10])


@pytest.mark.parametrize("read_only", [False, True])
def test_a_closure_is_not_served_after_an_edit(log, read_only):
    def node(state):
        quote = effect(lambda: state["value"] * 2, name="quote", read_only=read_only)()
        return {"out": [quote, interrupt("fine?")]}

    app = chain(node).compile(log)
    app.invoke({"value": 10}, T)
    app.update_state(T, {"value": 500})
    result = app.invoke(YES, T)
    assert (result if read_only else app.invoke(CALL, T))["out"] == [1000, True]
    assert app.replay(log, "t").ok


@pytest.mark.parametrize(
    ("answer", "out", "calls"),
    [("call", "receipt 2", [10, 11]), ({"result": "the first"}, "the first", [10])],
)
def test_an_argument_that_drifts_is_asked_about(way, log, bank, answer, out, calls):
    pay, amounts = effect(bank.pay), iter([10, 11, 11])
    app = way.compile(chain(lambda _: {"out": [pay(next(amounts)), interrupt("mail?")]}), log)
    way.run(app, {})
    shown = doubt(way.run(app, YES))
    assert (shown["earlier_args"], shown["args"]) == ({"amount": 10}, {"amount": 11})
    assert (way.run(app, Command(resume=answer))["out"], bank.calls) == ([out, True], calls)


@pytest.mark.parametrize("answer", ["call", {"result": "as if"}], ids=["call", "result"])
@pytest.mark.parametrize("in_a_pool", [False, True])
def test_calls_that_drift_on_every_attempt_get_through_once_that_is_accepted(
    log, bank, answer, in_a_pool
):
    pay, ticks = effect(bank.pay), itertools.count()

    def node(state):
        for payee in "ab":
            if in_a_pool:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(pay, [payee, next(ticks)]).result()
            else:
                pay([payee, next(ticks)])
        return {"out": interrupt("mail?")}

    app = chain(node).compile(log)
    app.invoke({}, T)
    result, varies = app.invoke(YES, T), []
    for _ in range(4):
        varies.append(doubt(result).get("varies"))
        result = app.invoke(Command(resume=answer), T)
    assert varies == [None, [["args", "amount", 1]]] * 2
    assert result["out"] is True
    assert [payee for payee, _ in bank.calls] == list("abab" if answer == "call" else "ab")


@pytest.mark.parametrize("answer", ["call", {"result": "paid b"}], ids=["call", "result"])
def test_an_answer_about_one_call_is_not_used_for_another(log, bank, answer):
    pay, payees = effect(bank.pay), iter("abc")
    app = chain(lambda _: {"out": [pay(next(payees)), interrupt("mail?")]}).compile(log)
    app.invoke({}, T)
    assert doubt(app.invoke(YES, T))["args"] == {"amount": "b"}
    assert doubt(app.invoke(Command(resume=answer), T))["args"] == {"amount": "c"}
    assert bank.calls == ["a"]


def test_an_unused_answer_does_not_make_the_steady_call_beside_it_vary(log, bank):
    class Client:
        def __init__(self, session):
            self.session = session

        @effect(at_most_once=True)
        def pay(self, amount):
            return bank.pay(amount)

    sessions = iter([(1, 1), (2, 2), (3, 3), (2, 4)])

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            for session, amount in zip(next(sessions), (10, 9000), strict=True):
                pool.submit(Client(session).pay, amount)
        interrupt("mail?")

    def about(result):
        return {q.value["args"]["amount"]: q for q in result["__interrupt__"]}

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(YES, T)
    answer = {about(app.invoke(None, T))[10].id: "call"}
    assert "varies" not in about(app.invoke(Command(resume=answer), T))[9000].value


def test_an_attribute_that_another_call_sets_still_counts_after_an_edit(log, bank):
    class Teller:
        @effect
        def select(self, account):
            self.account = account

        @effect
        def pay(self):
            return bank.pay(self.account)

    def node(state):
        teller = Teller()
        teller.select(state["value"])
        return {"out": [teller.pay(), interrupt("mail?")]}

    app = chain(node).compile(log)
    app.invoke({"value": "ann"}, T)
    assert (
        doubt(app.invoke(Command(resume=True, update={"value": "bob"}), T))["effect"]
        == "Teller.pay"
    )


def test_a_variable_of_a_function_defined_in_the_node_tells_calls_apart(log, bank):
    due, fail = ["a", "b"], failing(OSError())

    def node(state):
        for payee in list(due):
            effect(lambda: bank.pay(payee), name="pay")()  # noqa: B023
            due.remove(payee)
            fail()

    app = chain(node, retry_policy=AT_ONCE).compile(log)
    assert doubt(app.invoke({}, T))["effect"] == "pay"
    app.invoke(CALL, T)
    assert bank.calls == ["a", "b"]


def test_a_subgraph_built_in_the_node_is_not_served_after_an_edit(log, bank):
    pay = effect(bank.pay)

    def node(state):
        chain(lambda _: {"out": pay(state["value"])}).compile().invoke({})
        interrupt("mail?")

    app = chain(node).compile(log)
    app.invoke({"value": "ann"}, T)
    app.invoke(Command(resume=True, update={"value": "bob"}), T)
    assert bank.calls == ["ann", "bob"]


def test_a_call_that_the_node_gave_up_on_is_not_made_after_its_fallback(log, bank):
    wire, begun = effect(bank.pay), []

    @effect
    async def card():
        begun.append(True)
        await asyncio.Event().wait()

    async def node(state):
        job = asyncio.create_task(card())
        await soon(lambda: begun or job.done())
        job.cancel()
        await asyncio.wait([job])
        return {"out": [wire(10), interrupt("mail?")]}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))

    async def patient(state):
        await card()

    patient.__name__ = "node"
    assert (
        "cancelled midway"
        in doubt(asyncio.run(chain(patient).compile(log).ainvoke(YES, T)))["reason"]
    )
    assert (begun, bank.calls) == ([True], [10])


def test_a_handlers_refund_is_no_repeat_of_the_nodes_payment(log, bank):
    pay = effect(bank.pay, at_most_once=True)
    app = chain(lambda _: pay(10) and 1 / 0, error_handler=lambda _: {"out": pay(-10)}).compile(log)
    assert (app.invoke({}, T)["out"], bank.calls) == ("receipt 2", [10, -10])


def test_a_rewind_asks_about_each_receiver_though_a_reference_is_drawn_anew(log):
    paid = []

    class Account:
        def __init__(self, name):
            self.name = name

        @effect(at_most_once=True)
        def pay(self, amount, reference):
            paid.append(self.name)

    def settle(state):
        for name in state["value"]:
            Account(name).pay(10, f"ref {uuid4()}")

    app = chain(settle).compile(log)
    app.invoke({"value": ["ann"]}, T)
    app.invoke(None, app.update_state(rewind(app)[1], {"value": ["bob", "ann"]}))
    assert "'ann'" in doubt(app.invoke(CALL, T))["receiver"]
    assert paid == ["ann", "bob"]


@pytest.mark.parametrize("extra", [["ann", 1], ["ann", 10], ["bob", 1]], ids=str)
def test_a_confirmed_extra_payment_does_not_stand_for_an_edited_one(log, bank, extra):
    class Account:
        def __init__(self, name):
            self.name = name

        @effect(at_most_once=True)
        def pay(self, amount):
            return bank.pay([self.name, amount])

    def node(state):
        for name, amount in state["value"]:
            Account(name).pay(amount)
        interrupt("mail?")

    app = chain(node).compile(log)
    app.invoke({"value": [["bob", 10]]}, T)
    app.invoke(Command(resume=True, update={"value": [extra, ["bob", 20]]}), T)
    result = app.invoke(CALL, T)
    assert bank.calls == [["bob", 10], extra]
    assert doubt(result)["earlier_args"] == {"amount": 10}


def test_a_result_that_a_fork_reuses_settles_the_call_in_flight_at_its_cut(log, bank):
    class Account:
        @effect
        def pay(self):
            self.sent += 1
            return bank.pay(10)

    account = Account()
    account.sent = 0
    app = chain(lambda _: {"out": [account.pay(), account.pay()]}).compile(log)
    app.invoke({}, T)
    cut = next(event.offset for event in log.events("t") if event.kind == "effect_started")
    assert app.invoke(None, on(log.fork("t", cut, into="f")))["out"] == ["receipt 1", "receipt 2"]
    keys = [event.idempotency_key for event in log.events("f") if event.kind == "effect_started"]
    assert keys[0] == bank.keys[0] != keys[1]


def test_a_read_that_drifts_is_made(flat, log, bank):
    look, amounts = effect(bank.pay, read_only=True), itertools.count()
    app = chain(lambda _: {"out": [look(next(amounts)), interrupt("mail?")]}).compile(log)
    flat.run(app, {})
    assert flat.run(app, YES)["out"] == ["receipt 2", True]


def test_a_node_cannot_catch_a_doubt_and_fall_back(way, log, bank):
    card, wire, amounts = effect(bank.pay), effect(bank.pay, name="wire"), itertools.count()

    def node(state):
        with suppress(Exception):
            try:
                card(next(amounts))
            except Exception:
                wire("the fallback")
        if len(bank.calls) == 1 and not state.get("value"):
            fail()

    fail = failing(OSError())
    app = way.compile(chain(node, retry_policy=AT_ONCE), log)
    assert doubt(way.run(app, {}))["effect"] == "Bank.pay"
    assert bank.calls == [0]


def test_concurrent_calls_in_another_order_are_no_drift(log, bank):
    pay, passed = effect(bank.pay), []

    async def large():
        try:
            return interrupt("pay 500?") and pay(500)
        finally:
            passed.append(True)

    async def small(before):
        await soon(lambda: len(passed) > before)
        return pay(5)

    async def node(state):
        first, second = await asyncio.gather(large(), small(len(passed)), return_exceptions=True)
        if isinstance(first, Exception):
            raise first
        return {"out": [first, second]}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    assert asyncio.run(app.ainvoke(YES, T))["out"] == ["receipt 2", "receipt 1"]
    assert [e.value for e in log.events("t") if e.kind == "interrupt_raised"] == ["pay 500?"]


def test_an_error_beside_calls_in_another_order_raises_no_false_alarm(log, bank):
    pay, fail = effect(bank.pay), failing(None, OSError())

    async def stumble():
        fail()

    async def large():
        return interrupt("pay 500?") and pay(500)

    async def small():
        await asyncio.sleep(0.01)
        return pay(5)

    async def node(state):
        jobs = [asyncio.ensure_future(job()) for job in (stumble, large, small)]
        if not bank.calls:
            await asyncio.wait(jobs)
        return {"out": await asyncio.gather(*jobs)}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    assert asyncio.run(app.ainvoke(YES, T)).get("out") == [None, "receipt 2", "receipt 1"]


def test_pool_jobs_in_another_order_are_no_drift(log, bank):
    pay = effect(bank.pay)

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(lambda: interrupt("pay 500?") and pay(500)), pool.submit(pay, 5)]
        return {"out": [job.result() for job in jobs]}

    app = chain(node).compile(log)
    app.invoke({}, T)
    assert (app.invoke(YES, T)["out"], bank.calls) == (["receipt 2", "receipt 1"], [5, 500])


def trying_three_times(call):
    def node(state):
        for _ in range(3):
            with suppress(Exception):
                return {"out": call()}
        return {"out": "gave up"}

    return node


def test_a_nodes_own_next_try_keeps_the_key(way, log, bank):
    bank.fail_with(OSError(), OSError())
    app = way.compile(chain(trying_three_times(lambda: effect(bank.pay)(10))), log)
    assert way.run(app, {})["out"] == "receipt 3"
    assert len(set(bank.keys)) == 1


def test_a_nodes_own_next_try_of_an_at_most_once_call_asks(way, log, bank):
    bank.fail_with(OSError())
    pay = effect(bank.pay, at_most_once=True)
    app = way.compile(chain(trying_three_times(lambda: pay(10))), log)
    assert "raised an error" in doubt(way.run(app, {}))["reason"]
    assert (way.run(app, CALL)["out"], bank.calls) == ("receipt 2", [10, 10])


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_an_unstorable_result_is_no_failed_call(way, log, bank, in_subgraph):
    pay = effect(lambda: bank.pay(10) and threading.Lock(), name="pay")
    inner = chain(lambda _: {"out": pay()}).compile()
    node = trying_three_times((lambda: inner.invoke({})["out"]) if in_subgraph else pay)
    builder = chain(node, retry_policy=AT_ONCE, error_handler=lambda _: {"out": "handled"})
    app = way.compile(builder, log)
    with pytest.raises(UnstorableValueError, match="the result of pay"):
        way.run(app, {})
    assert "could not be stored" in doubt(way.run(app, None))["reason"]
    assert (way.run(app, Command(resume={"result": 7}))["out"], bank.calls) == (7, [10])


def rewind(app):
    return None, next(s for s in app.get_state_history(T) if s.next == ("settle",)).config


def live_fork(app):
    return None, on(app.checkpointer.fork("t", at=2, into="f", live=True))


def input_again(app):
    return {}, T


@pytest.mark.parametrize("leave", [rewind, live_fork, input_again])
def test_an_at_most_once_call_of_a_history_that_was_left_is_asked_about_once(log, bank, leave):
    pay, fail = effect(bank.pay, at_most_once=True), failing(OSError("down"))

    def settle(state):
        return {"out": pay(10)}

    app = chain(settle, lambda _: fail(), retry_policy=RetryPolicy(max_attempts=1)).compile(log)
    with pytest.raises(OSError, match="down"):
        app.invoke({}, T)
    given, config = leave(app)
    assert (doubt(app.invoke(given, config))["args"], bank.calls) == ({"amount": 10}, [10])
    thread = on(config["configurable"]["thread_id"])
    assert app.invoke(CALL, thread)["out"] == "receipt 2"
    assert app.invoke({}, thread)["out"] == "receipt 3"


def test_branches_that_answer_differently_pay_under_different_keys(log):
    keys = []

    @effect
    def refund():
        before = idempotency_key()
        interrupt("how much?")
        keys.append((before, idempotency_key()))

    app = chain(lambda _: refund()).compile(log)
    app.invoke({}, T)
    log.fork("t", into="f", live=True)
    app.invoke(Command(resume=10), T)
    app.invoke(Command(resume=20), on("f"))
    (before, after), (also_before, other) = keys
    assert before == also_before == after != other

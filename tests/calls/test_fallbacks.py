"""A node that went on from an error to another payment takes that path in every later attempt."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from eventpregel import Command, effect, interrupt
from tests.faults.support import AT_ONCE, Crash, T, chain, failing


def paying_by_card(bank, through):
    """A call whose first try is declined."""
    pay = effect(bank.pay, name="card")
    bank.fail_with(ConnectionError("declined"))
    if through == "effect":
        return lambda: pay("card")
    inner = chain(lambda state: {"out": pay("card")}).compile()
    return lambda: inner.invoke({})


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize("at_most_once", [False, True])
def test_a_fallback_whose_reply_was_lost_is_not_undone(log, bank, through, at_most_once):
    card, lose_reply = paying_by_card(bank, through), failing(TimeoutError())
    wire = effect(lambda: [bank.pay("wire"), lose_reply()], name="wire", at_most_once=at_most_once)

    def node(state):
        with suppress(ConnectionError):
            return card()
        return {"out": wire()}

    app = chain(node, retry_policy=AT_ONCE).compile(log)
    assert ("__interrupt__" in app.invoke({"value": 1}, T)) == at_most_once
    assert bank.calls == (["card", "wire"] if at_most_once else ["card", "wire", "wire"])
    assert len(set(bank.keys[1:])) == 1
    assert app.replay(log, "t").ok


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize("fallback", ["effect", "subgraph"])
@pytest.mark.parametrize("is_handling", [False, True])
def test_a_failure_short_of_a_logged_fallback_does_not_undo_it(
    log, bank, through, fallback, is_handling
):
    card, pay, connect = paying_by_card(bank, through), effect(bank.pay), failing(None, OSError())
    inner = chain(lambda state: {"out": pay("wire")}).compile(name="wire")

    def node(state):
        try:
            card()
        except ConnectionError:
            if is_handling:
                connect()
        else:
            return
        if not is_handling:
            connect()
        pay("wire") if fallback == "effect" else inner.invoke({})
        interrupt("send the receipt?")

    app = chain(node, retry_policy=AT_ONCE).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume=True), T)
    assert sum(e.kind == "task_failed" and not e.ns for e in log.events("t")) == 1
    assert (bank.calls, app.get_state(T).next) == (["card", "wire"], ())


def test_a_new_call_before_the_error_does_not_hide_a_logged_fallback(log, bank):
    card, pay, drafts = paying_by_card(bank, "subgraph"), effect(bank.pay), iter("ABC")
    model, review = effect(lambda: next(drafts), fresh_on_retry=True), effect(str, name="review")
    connect, confirm = failing(None, OSError()), failing(OSError())

    def node(state):
        review(model())
        with suppress(ConnectionError):
            return card()
        connect()
        pay("wire")
        return confirm()

    chain(node, retry_policy=AT_ONCE).compile(log).invoke({}, T)
    assert bank.calls == ["card", "wire"]


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
def test_calls_that_an_edit_left_behind_do_not_keep_an_error_served(log):
    fail, look_up = failing(ValueError("a typo"), ConnectionError()), effect(str, name="look_up")
    inner = chain(lambda state: fail() or {"out": "sent"}).compile()

    def node(state):
        try:
            return inner.invoke({"value": look_up(state["value"])})
        except ConnectionError:
            interrupt("it is down")
        raise RuntimeError

    app = chain(node).compile(log)
    with pytest.raises(ValueError, match="a typo"):
        app.invoke({"value": "bbo"}, T)
    app.invoke(Command(update={"value": "bob"}), T)
    with pytest.raises(RuntimeError):
        app.invoke(Command(resume=True), T)
    assert app.invoke(None, T)["out"] == "sent"


def test_a_group_of_caught_errors_has_each_call_made_afresh(log, bank):
    pay = effect(bank.pay)
    inner = chain(lambda state: {"out": pay(state["value"])}).compile()
    bank.fail_with(ConnectionError(), ConnectionError())

    def node(state):
        errors = []
        for payee in "ann", "bob", "cy":
            try:
                inner.invoke({"value": payee})
            except ConnectionError as error:
                errors.append(error)
        if errors:
            raise ExceptionGroup("not paid", errors)

    chain(node, retry_policy=AT_ONCE).compile(log).invoke({}, T)
    assert bank.calls == ["ann", "bob", "cy", "ann", "bob"]


class Account:
    def __init__(self, owner, act):
        self.owner, self.act = owner, act

    @effect
    async def pay(self, amount):
        return await self.act(self.owner)


def test_the_same_payment_from_another_account_is_a_fallback_and_no_next_try(log, bank):
    bank.fail_with(ConnectionError("declined"), TimeoutError("the reply was lost"))

    async def act(owner):
        return bank.pay(owner)

    async def node(state):
        with suppress(ConnectionError):
            return {"out": await Account("ann", act).pay(10)}
        return {"out": await Account("bob", act).pay(10)}

    asyncio.run(chain(node, retry_policy=AT_ONCE).compile(log).ainvoke({}, T))
    assert bank.calls == ["ann", "bob", "bob"]


def test_a_call_given_up_for_the_same_from_another_account_is_not_made_again(log, bank):
    async def act(owner):
        if bank.pay(owner) == "receipt 1":
            asyncio.current_task().cancel()  # as a timeout would
            await asyncio.Event().wait()

    async def node(state):
        try:
            await asyncio.create_task(Account("ann", act).pay(10))
        except asyncio.CancelledError:
            await Account("bob", act).pay(10)
        interrupt("send the receipt?")

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    result = asyncio.run(app.ainvoke(Command(resume=True), T))
    assert bank.calls == ["ann", "bob"]
    assert "cancelled midway" in result["__interrupt__"][0].value["reason"]


def test_an_inner_call_whose_error_came_out_of_a_served_one_is_made_afresh(log, bank):
    pay, crash = effect(bank.pay), failing(Crash())
    bank.fail_with(ConnectionError("ann's bank is down"))

    @effect
    def pay_both():
        try:
            return pay("ann")
        finally:
            pay("bob")

    def node(state):
        try:
            return {"out": pay_both()}
        finally:
            crash()

    app = chain(node).compile(log)
    with pytest.raises(Crash):
        app.invoke({}, T)
    with pytest.raises(ConnectionError):
        app.invoke(None, T)
    assert (app.invoke(None, T)["out"], bank.calls) == ("receipt 3", ["ann", "bob", "ann"])


def test_a_job_beside_a_doubt_still_goes_on_from_its_subgraphs_error(log, bank):
    card, pay, attempts = paying_by_card(bank, "subgraph"), effect(bank.pay), iter([1])

    def card_or_wire():
        with suppress(ConnectionError):
            return card()
        return pay("wire")

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            first = [] if next(attempts, None) else [pool.submit(pay, "fee")]
            jobs = [*first, pool.submit(card_or_wire)]
        return {"out": [job.result() for job in jobs], "value": interrupt("mail?")}

    app = chain(node).compile(log)
    app.invoke({}, T)
    assert app.invoke(Command(resume=True), T).get("out") == ["receipt 3", "receipt 2"]

"""`at_most_once`: when in doubt, the run asks and does not call."""

import warnings
from contextlib import suppress

import pytest

from eventpregel import Command, GraphWarning, UnstorableValueError, effect, interrupt, task
from tests.faults.support import AT_ONCE, Crash, T, chain, events, failing, on


@pytest.fixture
def pay(bank):
    return effect(bank.pay, name="pay", at_most_once=True)


def doubt(result):
    [question] = result["__interrupt__"]
    assert question.value["effect"] == "pay"
    return question.value


@pytest.fixture
def crashed(way, log, bank, pay):
    """A graph whose run died inside its one payment."""
    bank.fail_with(Crash())
    app = way.compile(chain(lambda state: {"out": pay(10)}), log)
    with pytest.raises(Crash):
        way.run(app, {})
    return app


def test_an_unknown_outcome_pauses_however_often_it_is_resumed(way, crashed, bank):
    for _ in range(3):
        assert doubt(way.run(crashed))["idempotency_key"] == bank.keys[0]
    assert bank.calls == [10]


def test_the_answer_can_be_the_result(way, crashed, log, bank):
    way.run(crashed)
    assert way.run(crashed, Command(resume={"result": ("paid", 10)}))["out"] == ("paid", 10)
    assert bank.calls == [10]
    assert [event.origin for event in events(log, "effect_finished")] == ["answered"]


def test_leave_to_call_again_is_good_for_one_call(way, crashed, bank):
    way.run(crashed)
    bank.fail_with(Crash())
    with pytest.raises(Crash):
        way.run(crashed, Command(resume="call"))
    doubt(way.run(crashed))
    assert way.run(crashed, Command(resume="call"))["out"] == "receipt 3"
    assert bank.keys == [bank.keys[0]] * 3


@pytest.mark.parametrize("answer", [True, None, "yes", {}, {"result": 1, "also": 2}])
def test_any_other_answer_asks_again(way, crashed, bank, answer):
    way.run(crashed)
    doubt(way.run(crashed, Command(resume=answer)))
    assert bank.calls == [10]
    assert way.run(crashed, Command(resume={"result": None}))["out"] is None


def test_a_fork_of_the_doubt_asks_too(way, crashed, log, bank):
    log.fork("t", into="fork")
    doubt(way.run(crashed, None, on("fork")))
    assert bank.calls == [10]


def test_a_retry_does_not_repeat_a_call_that_raised(way, log, bank, pay):
    """A timeout says nothing about whether the money moved."""
    bank.fail_with(TimeoutError())
    app = way.compile(chain(lambda state: {"out": pay(10)}, retry_policy=AT_ONCE), log)
    result = way.run(app, {})
    assert bank.calls == [10]
    doubt(result)


def test_the_retry_of_a_task_does_not_either(way, log, bank, pay):
    bank.fail_with(TimeoutError())
    checkout = task(retry_policy=AT_ONCE)(lambda: pay(10))
    result = way.run(way.compile(chain(lambda state: {"out": checkout().result()}), log), {})
    assert bank.calls == [10]
    doubt(result)


def test_a_result_that_cannot_be_stored_is_not_paid_for_again(way, log, bank):
    pay = effect(lambda: bank.pay(10) and object(), name="pay", at_most_once=True)
    app = way.compile(chain(lambda state: pay()), log)
    with pytest.raises(UnstorableValueError):
        way.run(app, {})
    doubt(way.run(app))
    assert bank.calls == [10]


@pytest.mark.parametrize("first_call", ["returned", "crashed", "timed out"])
def test_other_arguments_pause(way, log, bank, pay, first_call):
    amounts, fail = iter([10, 11, 11]), failing(Crash())
    bank.fail_with({"crashed": Crash(), "timed out": TimeoutError()}.get(first_call))
    app = way.compile(chain(lambda state: {"out": (pay(next(amounts)), fail())}), log)
    with suppress(Crash, TimeoutError):
        way.run(app, {})
    question = doubt(way.run(app))
    assert (question["earlier_args"], question["args"]) == ({"amount": 10}, {"amount": 11})
    assert bank.calls == [10]


def test_other_arguments_pause_inside_another_effect_too(way, log, bank, pay):
    amounts, checkout = iter([10, 11]), task(read_only=True)(lambda amount: pay(amount))

    def node(state):
        return {"out": (checkout(next(amounts)).result(), interrupt("go on?"))}

    app = way.compile(chain(node), log)
    way.run(app, {})
    result = way.run(app, Command(resume=True))
    assert bank.calls == [10]
    doubt(result)


def test_a_crash_in_a_call_that_was_allowed_asks_again(way, log, bank, pay):
    amounts = iter([10, 11, 11, 11, 11])
    bank.fail_with(Crash(), Crash())
    app = way.compile(chain(lambda state: {"out": pay(next(amounts))}), log)
    for given in ({}, None, Command(resume="call")):
        with suppress(Crash):
            way.run(app, given)
    assert doubt(way.run(app))["earlier_args"] == {"amount": 11}
    assert way.run(app, Command(resume={"result": "paid"}))["out"] == "paid"
    assert bank.calls == [10, 11]


def test_other_arguments_after_an_edit_are_asked_about_too(flat, log, bank, pay):
    app = chain(lambda state: {"out": (pay(state["value"]), interrupt("go on?"))}).compile(log)
    flat.run(app, {"value": 10})
    app.update_state(T, {"value": 11})
    doubt(flat.run(app, Command(resume=True)))
    assert bank.calls == [10]
    assert flat.run(app, Command(resume="call"))["out"] == ("receipt 2", True)


def test_a_series_of_payments_goes_on_without_a_question(way, log, bank, pay):
    app = way.compile(chain(lambda _: {"out": [pay(10), interrupt("more?"), pay(20)]}), log)
    way.run(app, {})
    assert way.run(app, Command(resume=True))["out"] == ["receipt 1", True, "receipt 2"]


def test_a_second_payment_in_doubt_does_not_reuse_the_answer_about_the_first(way, log, bank, pay):
    bank.fail_with(Crash(), Crash())
    app = way.compile(chain(lambda state: {"out": [pay(10), pay(10)]}), log)
    for given in ({}, None, Command(resume={"result": "first"})):
        with suppress(Crash):
            way.run(app, given)
    assert doubt(way.run(app))["idempotency_key"] == bank.keys[1]
    assert way.run(app, Command(resume={"result": "second"}))["out"] == ["first", "second"]


def test_an_edit_does_not_clear_a_doubt(flat, log, bank, pay):
    bank.fail_with(Crash())
    app = chain(lambda state: {"out": pay(10)}).compile(log)
    with pytest.raises(Crash):
        flat.run(app, {})
    app.update_state(T, {"value": "a note"})
    doubt(flat.run(app))
    assert bank.calls == [10]


def test_a_node_that_swallows_the_doubt_cannot_pay_by_trying_again(way, log, bank, pay):
    """A retry loop that catches `Exception` also catches the pause."""
    bank.fail_with(Crash())

    def node(state):
        for _ in range(3):
            with suppress(Exception):
                return {"out": pay(10)}
        return None

    app = way.compile(chain(node), log)
    with pytest.raises(Crash):
        way.run(app, {})
    with warnings.catch_warnings(action="ignore", category=GraphWarning):
        way.run(app)
    assert bank.calls == [10]

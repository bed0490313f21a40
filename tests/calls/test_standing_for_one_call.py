"""Each of an ancestor's results is served to an experiment once."""

from eventpregel import Command, effect, interrupt
from tests.faults.support import T, chain, events, on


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
    app.invoke(Command(resume="yes"), T)
    app.invoke(None, on(log.fork("t", events(log, "effect_started")[0].offset - 1, into="one")))
    app.invoke(None, on(log.fork("one", 0, into="two")))
    assert app.invoke(Command(resume="yes"), on("two"))["out"] == ["receipt 1", "yes", "receipt 2"]

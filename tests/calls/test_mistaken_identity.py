"""One call is never taken for another, nor the same call for a new one."""

from contextlib import suppress
from functools import partial

import pytest

import eventpregel as ep
from tests.faults.support import AT_ONCE, Crash, T, chain, failing, hashes, on


def test_a_tasks_retry_gets_the_arguments_as_they_were_given(log, bank):
    pay, fail = ep.effect(bank.pay), failing(OSError())

    @ep.task(retry_policy=AT_ONCE)
    def drain(queue):
        while queue:
            payee = queue.pop(0)
            fail()
            pay(payee)

    chain(lambda state: drain(["ann", "bob", "cy"]).result()).compile(log).invoke({}, T)
    assert bank.calls == ["ann", "bob", "cy"]


PASSINGS = {
    "position": lambda change: lambda order: ep.effect(lambda given: change(given))(order),
    "keyword": lambda change: lambda order: ep.effect(lambda given: change(given))(given=order),
    "*args": lambda change: lambda order: ep.effect(lambda n, *rest: change(rest[1]))(0, 1, order),
    "**kwargs": lambda change: lambda order: ep.effect(lambda **by: change(by["it"]))(it=order),
}


@pytest.mark.parametrize("passing", PASSINGS)
def test_an_effect_that_changes_its_argument_does_not_make_the_next_repeat(log, bank, passing):
    price = PASSINGS[passing](lambda order: order.setdefault("currency", "EUR"))
    pay = ep.effect(bank.pay)

    def node(state):
        price(order := {"id": 1})
        pay(order)
        ep.interrupt("send a receipt?")

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(ep.Command(resume=True), T)
    assert bank.calls == [{"id": 1}]


@pytest.mark.parametrize("mark", [ep.effect, ep.task])
def test_an_ignored_argument_is_the_callers_own_object(log, mark):
    outbox, send = [], mark(ignore=["box"])(lambda text, box: box.append(text))
    chain(lambda state: send("hi", outbox) and None).compile(log).invoke({}, T)
    assert outbox == ["hi"]


def test_two_keyed_effects_of_one_name_are_refused_before_the_second(log, bank):
    charge = ep.effect(lambda order: bank.pay("charge"), key=lambda order: order)
    pay_out = ep.effect(lambda order: bank.pay("pay out"), key=lambda order: order)
    with pytest.raises(TypeError, match="Give each a name="):
        chain(lambda state: {"out": [charge("A"), pay_out("A")]}).compile(log).invoke({}, T)
    assert bank.calls == ["charge"]


def test_a_partial_needs_a_name():
    with pytest.raises(TypeError, match="Give it a name="):
        ep.effect(partial(print, "ann"))


class Card:
    @ep.task
    def pay(self):
        return "card"


class Wire:
    @ep.task
    def pay(self):
        return "wire"


def test_tasks_of_two_classes_are_two_tasks(log):
    def node(state):
        paid = (Card() if state["value"] == "card" else Wire()).pay().result()
        return {"out": paid, "items": [ep.interrupt("ok?")]}

    app = chain(node).compile(log)
    assert {"pay": "card"} in list(app.stream({"value": "card"}, T))
    app.update_state(T, {"value": "wire"})
    assert app.invoke(ep.Command(resume=True), T)["out"] == "wire"


def test_a_key_means_the_same_to_a_node_and_its_error_handler(log, bank):
    pay = ep.effect(bank.pay, key=lambda order: order)
    app = chain(lambda state: pay("A") / 0, error_handler=lambda state: {"out": pay("A")})
    assert app.compile(log).invoke({}, T)["out"] == "receipt 1"
    assert bank.calls == ["A"]
    assert app.compile().replay(log, "t").ok


def test_a_handlers_namesake_is_not_served_the_nodes_result(log):
    charge = ep.effect(lambda order: "charged", key=lambda order: order)
    refund = ep.effect(lambda order: "refunded", key=lambda order: order)
    app = chain(lambda state: charge("A") / 0, error_handler=lambda state: {"out": refund("A")})
    with pytest.raises(TypeError, match="Give each a name="):
        app.compile(log).invoke({}, T)


def test_a_handler_is_served_the_last_try_of_its_nodes_keyed_call(log, bank):
    pay = ep.effect(bank.pay, key=lambda order: order)
    bank.fail_with(OSError())

    def node(state):
        with suppress(OSError):
            pay("A")
        pay("A")
        raise ValueError

    app = chain(node, error_handler=lambda state: {"out": pay("A")}).compile(log)
    assert app.invoke({}, T)["out"].startswith("receipt")
    assert bank.calls == ["A", "A"]
    assert app.replay(log, "t").ok


def test_an_approval_sent_twice_with_its_checkpoint_pays_once(log, bank):
    pay = ep.effect(bank.pay)
    app = chain(lambda state: {"out": ep.interrupt("pay?") and pay(10)}).compile(log)
    app.invoke({}, T)
    asked = app.get_state(T)
    app.invoke(ep.Command(resume=True), asked.config)
    before = hashes(log)
    for resume in True, {asked.interrupts[0].id: True}:
        with pytest.raises(ep.UnknownInterruptError, match="already had this very answer"):
            app.invoke(ep.Command(resume=resume), asked.config)
    assert (bank.calls, hashes(log)) == ([10], before)
    assert app.invoke(ep.Command(resume=False), asked.config)["out"] is False
    with pytest.raises(ep.UnknownInterruptError, match="already had this very answer"):
        app.invoke(ep.Command(resume=True), asked.config)


def test_a_doubt_inside_a_task_replays(log):
    pay = ep.effect(failing(Crash()), name="pay", at_most_once=True)
    settle = ep.task(lambda: pay())
    app = chain(lambda state: {"out": settle().result()}).compile(log)
    with pytest.raises(Crash):
        app.invoke({}, T)
    app.invoke(None, T)
    assert app.invoke(ep.Command(resume={"result": "seen"}), T)["out"] == "seen"
    assert app.replay(log, "t").ok


def cached(node, cache, log=None):
    return chain(node, cache_policy=ep.CachePolicy()).compile(log, cache=cache)


def test_a_cache_hands_no_thread_the_approval_of_another(log):
    app = cached(lambda state: {"out": ep.interrupt("pay?")}, ep.InMemoryCache(), log)
    app.invoke({"value": 5}, on("a"))
    app.invoke(ep.Command(resume=True), on("a"))
    assert "__interrupt__" in app.invoke({"value": 5}, on("b"))


def test_a_cache_tells_two_functions_of_one_factory_apart():
    cache, calls = ep.InMemoryCache(), []

    def rate(currency):
        return lambda state: calls.append(currency) or {"out": currency}

    wanted = ["EUR", "USD", "EUR"]
    assert [cached(rate(each), cache).invoke({})["out"] for each in wanted] == wanted
    assert calls == ["EUR", "USD"]


def test_a_cached_node_may_count_its_own_calls():
    calls = 0

    def node(state):
        nonlocal calls
        calls += 1

    app = cached(node, ep.InMemoryCache())
    for _ in range(3):
        app.invoke({})
    assert calls == 1


def test_a_cached_method_needs_a_key():
    with pytest.raises(ValueError, match="key_func"):
        ep.task(cache_policy=ep.CachePolicy())(lambda self: self.iban)


def test_an_approval_sent_twice_with_the_checkpoint_of_an_edit_pays_once(log, bank):
    pay = ep.effect(bank.pay)
    app = chain(lambda state: {"out": ep.interrupt("pay?") and pay(10)}).compile(log)
    approval = ep.Command(resume={app.invoke({}, T)["__interrupt__"][0].id: True})
    edited = app.update_state(T, {"value": "checked"})
    app.invoke(approval, edited)
    with pytest.raises(ep.UnknownInterruptError, match="already had this very answer"):
        app.invoke(approval, edited)
    assert app.invoke(ep.Command(resume=False), edited)["out"] is False
    assert bank.calls == [10]


def test_a_late_answer_to_a_step_of_two_questions_must_say_which(log, bank):
    pay = ep.effect(bank.pay)
    app = chain(lambda _: {"out": [ep.interrupt(n) and pay(n) for n in (10, 9000)]}).compile(log)
    app.invoke({}, T)
    shown = app.get_state(T).config
    second = app.invoke(ep.Command(resume=True), shown)["__interrupt__"][0].id
    app.invoke(ep.Command(resume=False), T)
    before = hashes(log)
    with pytest.raises(RuntimeError, match=f"'{second}' for 9000"):
        app.invoke(ep.Command(resume=True), shown)
    assert (hashes(log), bank.calls) == (before, [10])
    app.invoke(ep.Command(resume={second: True}), shown)
    assert bank.calls == [10, 9000]


def test_a_cache_tells_apart_the_lambdas_of_one_line():
    cache, nodes = ep.InMemoryCache(), (lambda _: {"out": 1}, lambda _: {"out": 2})
    assert [cached(node, cache).invoke({})["out"] for node in nodes] == [1, 2]


def test_a_cache_tells_apart_tasks_whose_helper_is_defined_after_them():
    cache = ep.InMemoryCache()

    def priced(rate):
        price = ep.task(cache_policy=ep.CachePolicy())(lambda amount: convert(amount))

        def convert(amount):
            return amount * rate

        return chain(lambda _: {"out": price(3).result()}).compile(cache=cache)

    assert [priced(rate).invoke({})["out"] for rate in (1, 100)] == [3, 300]


def test_an_ignored_argument_is_not_copied_even_if_a_logged_one_is_the_same_object(log):
    shared, seen = [], []

    @ep.effect(ignore=["sink"])
    def note(rows, sink):
        seen.extend([rows is shared, sink is shared])

    def node(state):
        note(shared, shared)
        note(sink=shared, rows=shared)

    chain(node).compile(log).invoke({}, T)
    assert seen == [False, True] * 2


def test_a_keyword_does_not_hide_an_argument_of_its_name(log):
    echo = ep.effect(lambda a, /, *args, **kwargs: [a, args, kwargs])
    app = chain(lambda state: {"out": echo(1, 2, a=3, args=4)}).compile(log)
    assert app.invoke({}, T)["out"] == [1, (2,), {"a": 3, "args": 4}]
    [started] = [event for event in log.events("t") if event.kind == "effect_started"]
    assert started.args == {"a": 1, "args": [2], "**a": 3, "**args": 4}


def test_a_keyword_named_self_does_not_replace_the_instance(log):
    class Page:
        @ep.effect
        def link(self, /, **links):
            return [type(self).__name__, links]

    app = chain(lambda state: {"out": Page().link(self="/a")}).compile(log)
    assert app.invoke({}, T)["out"] == ["Page", {"self": "/a"}]


def test_a_question_that_an_edit_replaced_needs_no_telling_from_the_new_one(log):
    app = chain(lambda state: {"out": [state["value"], ep.interrupt(state["value"])]}).compile(log)
    app.invoke({"value": 10}, T)
    edited = app.update_state(T, {"value": 20})
    app.invoke(None, T)
    app.invoke(ep.Command(resume="yes"), T)
    assert app.invoke(ep.Command(resume="no"), edited)["out"] == [20, "no"]

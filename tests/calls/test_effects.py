"""An effect that has returned is never made again by its task, whatever happens next."""

from contextlib import suppress

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    Send,
    StateGraph,
    UnstorableValueError,
    effect,
    interrupt,
)
from tests.faults.support import AT_ONCE, Crash, State, T, chain, events, failing, on


class Declined(Exception):
    pass


@pytest.mark.parametrize("setback", ["crash", "failure", "retry", "question"])
def test_a_finished_effect_is_served(way, log, bank, setback):
    pay = effect(bank.pay)
    fail = failing(Crash() if setback == "crash" else OSError())

    def node(state):
        receipts = [pay(10), pay(10), pay(20)]
        interrupt("go on?") if setback == "question" else fail()
        return {"out": receipts}

    app = way.compile(chain(node, retry_policy=AT_ONCE if setback == "retry" else None), log)
    with suppress(Crash, OSError):
        way.run(app, {})
    result = way.run(app, Command(resume=True) if setback == "question" else None)
    assert result["out"] == ["receipt 1", "receipt 2", "receipt 3"]
    assert bank.calls == [10, 10, 20]
    assert len(set(bank.keys)) == 3


def test_a_retry_is_served_with_no_log_too(way, bank):
    pay, fail = effect(bank.pay), failing(OSError())

    def node(state):
        return {"out": (pay(10), fail())}

    assert way.run(way.compile(chain(node, retry_policy=AT_ONCE)), {})["out"][0] == "receipt 1"
    assert bank.calls == [10]


def test_a_subgraph_that_keeps_no_log_still_pays_once(flat, log, bank):
    pay = effect(bank.pay)

    def first(state):
        return {"items": [pay(10)]}

    def second(state):
        return {"items": [pay(10), interrupt("go on?")]}

    builder = StateGraph(State).add_node("inner", chain(first, second).compile(False))
    app = builder.add_edge(START, "inner").compile(log)
    flat.run(app, {})
    assert flat.run(app, Command(resume="yes"))["items"] == ["receipt 1", "receipt 2", "yes"]
    assert bank.calls == [10, 10]


def test_results_follow_arguments_and_not_order(way, log, bank):
    pay, amounts = effect(bank.pay), [1, 1.0, True, "1", (1,), [1]]

    def node(state):
        receipts = {repr(amount): pay(amount) for amount in amounts}
        interrupt("go on?")
        return {"out": receipts}

    app = way.compile(chain(node), log)
    way.run(app, {})
    expected = {repr(amount): f"receipt {n}" for n, amount in enumerate(amounts, 1)}
    amounts.reverse()
    assert way.run(app, Command(resume=True))["out"] == expected
    assert len(bank.calls) == 6


def test_spelling_a_call_differently_does_not_repeat_it(log, bank):
    pay = effect(bank.pay)
    spellings = [lambda: pay({"a": 1, "b": {8, 0}}), lambda: pay(amount={"b": {0, 8}, "a": 1})]

    def node(state):
        return {"out": (spellings.pop()(), interrupt("go on?"))}

    app = chain(node).compile(log)
    app.invoke({}, T)
    assert app.invoke(Command(resume=True), T)["out"] == ("receipt 1", True)


def test_an_effect_that_changes_its_argument_is_still_the_same_call(log, bank):
    @effect
    def pay(basket):
        basket.append("paid")
        return bank.pay(10)

    def node(state):
        return {"out": (pay(["book"]), interrupt("go on?"))}

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume=True), T)
    assert [event.args for event in events(log, "effect_started")] == [{"basket": ["book"]}]


def test_changing_a_result_does_not_change_what_is_served(way, maybe_log):
    fetch, fail = effect(lambda: {"lines": []}, name="fetch"), failing(OSError())

    def node(state):
        order = fetch()
        order["lines"].append("one")
        fail()
        return {"out": order}

    app = way.compile(chain(node, retry_policy=AT_ONCE), maybe_log)
    assert way.run(app, {})["out"] == {"lines": ["one"]}


@pytest.mark.parametrize("how", [{"key": lambda order, sent_at: order}, {"ignore": ["sent_at"]}])
def test_a_key_or_ignore_makes_a_changing_argument_harmless(way, log, bank, how):
    pay, clock = effect(lambda order, sent_at: bank.pay(order), **how), iter(range(100))

    def node(state):
        return {"out": [pay("a", next(clock)), pay("b", next(clock)), interrupt("go on?")]}

    app = way.compile(chain(node), log)
    way.run(app, {})
    assert way.run(app, Command(resume=True))["out"] == ["receipt 1", "receipt 2", True]
    assert bank.calls == ["a", "b"]


def test_equal_calls_of_other_tasks_steps_turns_and_threads_are_their_own(way, log, bank):
    pay = effect(bank.pay, key="always the same")

    def worker(state):
        pay(10)

    builder = StateGraph(State).add_node(worker).add_node("last", worker)
    builder.add_conditional_edges(START, lambda _: [Send("worker", {}), Send("worker", {})])
    app = way.compile(builder.add_edge("worker", "last"), log)
    for thread in ("t", "t", "u"):
        way.run(app, {}, on(thread))
    log.delete_thread("t")
    way.run(app, {})
    assert len(set(bank.keys)) == len(bank.calls) == 12


def test_a_caught_error_is_served_again(way, log, bank):
    pay = effect(bank.pay)
    bank.fail_with(Declined("no funds", 51))

    def node(state):
        try:
            outcome = pay(10)
        except Declined as error:
            outcome = error.args
        return {"out": (outcome, interrupt("go on?"))}

    app = way.compile(chain(node), log)
    way.run(app, {})
    assert way.run(app, Command(resume=True))["out"] == (("no funds", 51), True)
    assert bank.calls == [10]


def test_a_caught_error_is_served_again_when_its_fallback_fails(way, log, bank):
    """The invoice may have gone out, so the card must not get a second chance."""
    by_card, by_invoice = effect(bank.pay, name="card"), effect(bank.pay, name="invoice")
    bank.fail_with(Declined(), ConnectionError())

    def node(state):
        try:
            return {"out": by_card("card")}
        except Declined:
            return {"out": by_invoice("invoice")}

    way.run(way.compile(chain(node, retry_policy=AT_ONCE), log), {})
    assert bank.calls == ["card", "invoice", "invoice"]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("retry", [None, AT_ONCE], ids=["resumed", "retried"])
def test_an_error_that_failed_the_attempt_is_called_afresh(way, log, bank, retry, wrapped):
    pay = effect(bank.pay)
    bank.fail_with(None, ConnectionError())

    def node(state):
        try:
            return {"out": [pay(10), pay(20)]}
        except ConnectionError as error:
            if wrapped:
                raise OSError("the bank is down") from error
            raise

    app = way.compile(chain(node, retry_policy=retry), log)
    with suppress(OSError):
        way.run(app, {})
    assert way.run(app)["out"] == ["receipt 1", "receipt 3"]
    assert bank.calls == [10, 20, 20]
    assert bank.keys[1] == bank.keys[2]


def test_a_keyed_call_that_raised_can_be_tried_again_by_the_node(way, log, bank):
    pay = effect(bank.pay, key="order 7")
    bank.fail_with(ConnectionError())

    def node(state):
        for _ in range(3):
            with suppress(ConnectionError):
                return {"out": (pay(10), interrupt("go on?"))}
        return {"out": "gave up"}

    app = way.compile(chain(node), log)
    assert "__interrupt__" in way.run(app, {})
    assert way.run(app, Command(resume=True))["out"] == ("receipt 2", True)
    assert bank.keys == [bank.keys[0]] * 2


def test_fresh_on_retry_asks_again_after_a_failure_only(way, log, bank):
    ask, pay = effect(bank.pay, name="ask", fresh_on_retry=True), effect(bank.pay)
    fail = failing(ValueError("a bad answer"), Crash())

    def node(state):
        return {"out": (pay(10), ask("model"), fail(), interrupt("go on?"))[1]}

    app = way.compile(chain(node, retry_policy=AT_ONCE), log)
    with pytest.raises(Crash):
        way.run(app, {})
    way.run(app)
    assert way.run(app, Command(resume=True))["out"] == "receipt 3"
    assert bank.calls == [10, "model", "model"]
    assert len(set(bank.keys)) == 3


def test_serving_an_effect_skips_all_inside_it(way, log, bank):
    pay, entered = effect(bank.pay), []
    inner = chain(lambda state: {"out": pay("in a subgraph")}).compile()

    @effect
    def checkout():
        entered.append(True)
        return [pay(10), interrupt("inside?"), inner.invoke({})["out"]]

    def node(state):
        return {"out": [*checkout(), pay(10), interrupt("outside?")]}

    app = way.compile(chain(node), log)
    way.run(app, {})
    way.run(app, Command(resume="in"))
    result = way.run(app, Command(resume="out"))
    assert result["out"] == ["receipt 1", "in", "receipt 2", "receipt 3", "out"]
    assert (len(entered), len(bank.calls)) == (2, 3)


def test_an_outer_effect_that_is_repeated_keeps_its_finished_inner_ones(way, log, bank):
    pay = effect(bank.pay)
    bank.fail_with(None, ConnectionError())

    @effect
    def checkout():
        try:
            return [pay(10), pay(20)]
        except ConnectionError:
            raise OSError("checkout failed")  # noqa: B904

    app = way.compile(chain(lambda state: {"out": checkout()}, retry_policy=AT_ONCE), log)
    assert way.run(app, {})["out"] == ["receipt 1", "receipt 3"]


def test_a_crash_inside_a_call_repeats_it_with_the_same_key(way, path, bank):
    pay = effect(bank.pay)
    bank.fail_with(Crash(), Crash())
    builder = chain(lambda state: {"out": pay(10)})
    for given in ({}, None, None):
        with EventLog(path, fsync=False) as log, suppress(Crash):
            result = way.run(way.compile(builder, log), given)
    assert result["out"] == "receipt 3"
    assert bank.keys == [bank.keys[0]] * 3


def test_a_fork_inherits_the_key_of_a_call_in_flight_and_no_other(way, log, bank):
    pay = effect(bank.pay)
    app = way.compile(chain(lambda state: {"out": [pay(10), pay(20), pay(30)]}), log)
    way.run(app, {})
    log.fork("t", at=events(log, "effect_started")[1].offset, into="fork", live=True)
    assert way.run(app, None, on("fork"))["out"] == ["receipt 1", "receipt 4", "receipt 5"]
    assert bank.keys[3] == bank.keys[1]
    assert len(set(bank.keys)) == 4


def test_redoing_a_step_makes_new_calls_with_new_keys(flat, log, bank):
    pay = effect(bank.pay)
    app = chain(lambda state: {"out": pay(10)}).compile(log)
    flat.run(app, {})
    _, before, _ = app.get_state_history(T)
    for _ in range(2):
        flat.run(app, None, before.config)
    assert len(set(bank.keys)) == 3


@pytest.mark.parametrize("edit", ["update_state", "as the node before", "command"])
def test_an_edit_does_not_make_a_paused_node_pay_again(flat, log, bank, edit):
    pay = effect(bank.pay)

    def before(state):
        return {"value": "first"}

    def node(state):
        return {"out": (pay(10), interrupt("go on?"), state["value"])}

    app = chain(before, node).compile(log)
    flat.run(app, {})
    if edit != "command":
        app.update_state(T, {"value": "edited"}, None if edit == "update_state" else "before")
    answer = Command(resume=True, update={"value": "edited"} if edit == "command" else None)
    assert flat.run(app, answer)["out"] == ("receipt 1", True, "edited")


def test_a_refused_write_keeps_the_effects_behind_it(way, log, bank):
    pay, outputs = effect(bank.pay), [{"items": ["fixed"]}, {"items": 5}, {"out": object()}]
    app = way.compile(chain(lambda state: pay(10) and outputs.pop()), log)
    with pytest.raises(UnstorableValueError):
        way.run(app, {})
    with pytest.raises(TypeError):
        way.run(app)
    assert way.run(app)["items"] == ["fixed"]
    assert bank.calls == [10]


def test_an_unstorable_argument_is_refused_before_the_call(way, log, bank):
    pay = effect(bank.pay)
    with pytest.raises(UnstorableValueError, match="ignore"):
        way.run(way.compile(chain(lambda state: pay(object())), log), {})
    assert bank.calls == []


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_call_is_committed_before_it_is_made_and_before_it_is_used(way, path, durability):
    def last_committed():
        with EventLog(path, readonly=True) as reader:
            return list(reader.events("t"))[-1].kind

    look = effect(last_committed)
    with EventLog(path, fsync=False) as log:
        app = way.compile(chain(lambda state: {"out": [look(), last_committed()]}), log)
        result = way.run(app, {}, durability=durability)
    assert result["out"] == ["effect_started", "effect_finished"]


def test_what_is_streamed_or_returned_is_already_committed(flat, path):
    def first(state):
        return {"value": 1}

    with EventLog(path, fsync=False) as log, EventLog(path, readonly=True) as reader:
        app = chain(first, lambda state: interrupt("go on?")).compile(log)
        seen = [list(reader.events("t")) for _ in app.stream({}, T)]
        assert "first" in [event.node for event in seen[0] if event.kind == "task_wrote"]
        assert seen[1][-1].status == "paused"
        for durability in ("async", "exit"):
            flat.run(app, {}, on(durability), durability=durability)
            assert len(events(reader, "interrupt_raised", durability)) == 1

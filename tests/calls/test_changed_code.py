"""A deployment between a pause and its answer repeats no payment and drops no work unannounced."""

import dataclasses
from typing import Any, TypedDict

import pydantic
import pytest

import eventpregel as ep
from tests.faults.support import AT_ONCE, State, T, chain, fan, marker

YES = ep.Command(resume=True)


def ask(state):
    return {"items": [ep.interrupt("ship?")]}


def dataclass_order(*more):
    return dataclasses.make_dataclass("Order", [("amount", int), *((n, str, "") for n in more)])


def model_order(*more):
    return pydantic.create_model("Order", amount=(int, ...), **dict.fromkeys(more, (str, "")))


def moved_order(*more):
    names = [f"shop{number}.MovedOrder" for number in range(len(more) + 1)]
    cls = dataclasses.make_dataclass("MovedOrder", [("amount", int)])
    return ep.register_type(cls, name=names[-1], aliases=names[:-1])


@pytest.mark.parametrize("through", ["effect", "subgraph"])
@pytest.mark.parametrize("define", [dataclass_order, model_order, moved_order])
def test_a_class_may_grow_or_move_under_a_finished_call(log, bank, define, through):
    pay = ep.effect(lambda order: bank.pay(order.amount), name="pay")

    def deploy(order):
        state = TypedDict("Shop", {"value": order, "out": Any}, total=False)  # noqa: UP013
        inner = chain(lambda s: {"out": pay(s["value"])}, state=state).compile()
        call = pay if through == "effect" else lambda value: inner.invoke({"value": value})["out"]

        def node(state):
            receipts = [call(state["value"]), call(state["value"])]
            ep.interrupt("ship?"), ep.interrupt("close?")
            return {"out": receipts}

        return chain(node, state=state).compile(log)

    first = define()
    deploy(first).invoke({"value": first(amount=10)}, T)
    deploy(define("note")).invoke(YES, T)
    app = deploy(define("note", "tag"))
    assert app.invoke(YES, T)["out"] == ["receipt 1", "receipt 2"]
    assert bank.calls == [10, 10]


def billing(bank, *more, **options):
    pay = ep.effect(bank.pay)

    def settle(state):
        return {"out": pay(state["value"])}

    return chain(marker("load"), settle, *more).compile(**options)


def test_a_subgraph_that_is_the_node_goes_on_under_a_new_name(log, bank):
    def deploy(name):
        builder = ep.StateGraph(State).add_node("bill", billing(bank, ask, name=name))
        return builder.add_edge(ep.START, "bill").compile(log)

    deploy(None).invoke({"value": 10}, T)
    assert deploy("billing").invoke(YES, T)["out"] == "receipt 1"
    assert bank.calls == [10]


def calling(log, *graphs, **options):
    def node(state):
        results = [graph.invoke({"value": 10}) for graph in graphs]
        return {"out": [result.get("out") for result in results], **ask(state)}

    return chain(node, **options).compile(log)


@pytest.mark.parametrize("more", [(), (ask,)], ids=["finished", "paused"])
def test_a_called_subgraph_under_a_new_name_is_refused_and_the_old_code_goes_on(log, bank, more):
    old = calling(log, billing(bank, *more))
    old.invoke({}, T)
    with pytest.raises(ep.GraphChangedError, match="finish this thread with the old code"):
        calling(log, billing(bank, *more, name="billing")).invoke(YES, T)
    old.invoke(None, T)
    assert (old.invoke(YES, T) if more else log.state("t"))["out"] == ["receipt 1"]
    assert bank.calls == [10]


def test_a_new_graph_that_shares_a_node_does_not_get_the_result_of_another(log, bank):
    bill, fraud = billing(bank), chain(marker("load"), lambda state: {"out": "risky"}).compile()
    calling(log, bill).invoke({}, T)
    app = calling(log, fraud, bill)
    with pytest.raises(ep.GraphChangedError, match=r"update_state\(config, \{\}\)"):
        app.invoke(YES, T)
    app.update_state(T, {})
    assert app.invoke(None, T)["out"] == ["risky", "receipt 1"]
    assert bank.calls == [10]


def test_a_finished_subgraph_that_has_gained_a_node_is_served(log, bank):
    calling(log, billing(bank)).invoke({}, T)
    assert calling(log, billing(bank, marker("audit"))).invoke(YES, T)["out"] == ["receipt 1"]
    assert bank.calls == [10]


def test_a_retry_may_turn_to_another_graph_of_the_same_shape(log, bank):
    graphs = iter([billing(bank, name="primary"), billing(bank, name="backup")])
    bank.fail_with(OSError())
    app = chain(lambda state: next(graphs).invoke({"value": 10}), retry_policy=AT_ONCE).compile(log)
    assert app.invoke({}, T)["out"] == "receipt 2"


@pytest.mark.parametrize("nested", [False, True], ids=["root", "subgraph"])
def test_a_key_that_holds_a_value_cannot_vanish_under_a_paused_thread(log, bank, nested):
    def deploy(key):
        state, pay = TypedDict("Order", {key: int, "out": str}, total=False), ep.effect(bank.pay)
        builder = chain(lambda s: {"out": ep.interrupt("pay?") and pay(s.get(key, 0))}, state=state)
        inner = builder.compile()
        outer = chain(lambda _: {"out": inner.invoke({"amount": 40})["out"]})
        return (outer if nested else builder).compile(log)

    deploy("amount").invoke({"amount": 40} if not nested else {}, T)
    with pytest.raises(ep.GraphChangedError, match="another input" if nested else "'amount'"):
        deploy("cents").invoke(YES, T)
    assert bank.calls == []
    deploy("amount").invoke(None if nested else YES, T)
    assert bank.calls == [40]


def test_a_finished_write_to_a_key_that_has_gone_is_not_dropped_unasked(log):
    def deploy(key):
        state = TypedDict("Shop", {key: str, "items": list}, total=False)
        return fan(lambda _: {key: "r-1"}, ask, state=state).compile(log)

    deploy("receipt").invoke({}, T)
    app = deploy("receipt_id")
    with pytest.raises(ep.GraphChangedError, match="a value for the key 'receipt'"):
        app.invoke(YES, T)
    log.fork("t", into="kept")
    assert (
        deploy("receipt").invoke(YES, {"configurable": {"thread_id": "kept"}})["receipt"] == "r-1"
    )
    app.update_state(T, {})
    assert app.invoke(YES, T) == {"items": [True]}


def test_a_join_that_is_half_filled_does_not_forget_who_has_arrived(log):
    def deploy(*sources):
        builder = chain(marker("a"), ask, marker("c")).add_node(marker("ship"))
        return builder.add_edge(list(sources), "ship").compile(log)

    deploy("a", "ask").invoke({}, T)
    with pytest.raises(ep.GraphChangedError, match=r"join of \['a', 'ask'\] into 'ship'"):
        deploy("a", "ask", "c").invoke(YES, T)
    assert deploy("ask", "a").invoke(YES, T)["items"] == ["a", True, "c", "ship"]


def test_a_resume_may_turn_from_a_graph_that_failed_to_a_like_one(log, bank):
    bank.fail_with(ConnectionError())
    with pytest.raises(ConnectionError):
        calling(log, billing(bank, name="primary")).invoke({}, T)
    with pytest.warns(ep.GraphWarning, match="counts as another graph"):
        calling(log, billing(bank, name="backup")).invoke(None, T)
    assert bank.calls == [10, 10]


def test_an_answer_holds_for_a_question_whose_class_has_grown(log):
    def deploy(order):
        state = TypedDict("Shop", {"value": order, "out": Any}, total=False)  # noqa: UP013
        return chain(lambda s: {"out": ep.interrupt(s["value"])}, state=state).compile(log)

    first = dataclass_order()
    deploy(first).invoke({"value": first(10)}, T)
    assert deploy(dataclass_order("note")).invoke(YES, T)["out"] is True

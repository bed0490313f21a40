"""A call of a subgraph gets its own result, whatever its node called in an earlier attempt."""

import asyncio
from contextlib import suppress

import pytest

from eventpregel import (
    START,
    Command,
    GraphChangedError,
    InvalidUpdateError,
    StateGraph,
    effect,
    interrupt,
    task,
)
from tests.faults.support import (
    AT_ONCE,
    State,
    T,
    chain,
    failing,
    marker,
    prefixes,
    questions,
    soon,
)


def paying(bank, *, asks=False):
    pay = effect(bank.pay, name="pay")

    def settle(state):
        payee = state["value"]
        receipt = pay(payee)
        if asks:
            interrupt(payee)
        return {"out": (payee, receipt)}

    return chain(settle).compile()


def pays_each(inner):
    def node(state):
        paid = [inner.invoke({"value": payee})["out"][0] for payee in state["value"]]
        return {"out": paid, "items": [interrupt("close?")]}

    return chain(node)


def test_an_edit_that_adds_a_payee_pays_that_one_and_no_other(log, bank):
    app = pays_each(paying(bank)).compile(log)
    app.invoke({"value": ["ann", "bob"]}, T)
    app.update_state(T, {"value": ["cy", "ann", "bob"]})
    assert app.invoke(Command(resume=True), T)["out"] == ["cy", "ann", "bob"]
    assert bank.calls == ["ann", "bob", "cy"]
    assert app.replay(log, "t").ok


def test_a_retry_that_reads_the_unpaid_rows_again(log, bank):
    inner, fail = paying(bank), failing(OSError())

    def node(state):
        for payee in [each for each in ("ann", "bob") if each not in bank.calls]:
            assert inner.invoke({"value": payee})["out"][0] == payee
            fail()

    app = chain(node, retry_policy=AT_ONCE).compile(log)
    [doubt] = app.invoke({}, T)["__interrupt__"]
    assert (doubt.value["args"], doubt.value["earlier_args"]) == (
        {"amount": "bob"},
        {"amount": "ann"},
    )
    app.invoke(Command(resume="call"), T)
    assert bank.calls == ["ann", "bob"]


def test_a_paused_subgraph_is_not_given_to_another_input(log, bank):
    app = pays_each(paying(bank, asks=True)).compile(log)
    app.invoke({"value": ["ann"]}, T)
    app.update_state(T, {"value": ["anne"]})
    assert list(questions(app.invoke(None, T))) == ["anne"]
    app.invoke(Command(resume=True), T)
    assert app.invoke(Command(resume=True), T)["out"] == ["anne"]
    assert bank.calls == ["ann", "anne"]
    assert app.replay(log, "t").ok


def test_a_subgraph_that_starts_anew_asks_before_it_repeats_a_call(log, bank):
    inner = paying(bank, asks=True)
    app = chain(lambda state: {"out": inner.invoke(state)["out"]}).compile(log)
    app.invoke({"value": "ann"}, T)
    [doubt] = app.invoke(Command(resume=True, update={"items": ["a note"]}), T)["__interrupt__"]
    assert (doubt.value["effect"], bank.calls) == ("pay", ["ann"])
    app.invoke(Command(resume={"result": "receipt 1"}), T)
    assert app.invoke(Command(resume=True), T)["out"] == ("ann", "receipt 1")
    assert bank.calls == ["ann"]


def test_a_paused_call_that_is_pushed_back_keeps_its_answer(log, bank):
    app = pays_each(paying(bank, asks=True)).compile(log)
    app.invoke({"value": ["ann"]}, T)
    app.update_state(T, {"value": ["cy", "ann"]})
    assert list(questions(app.invoke(Command(resume=True), T))) == ["cy"]
    assert list(questions(app.invoke(Command(resume=True), T))) == ["close?"]
    assert app.invoke(Command(resume=True), T)["out"] == ["cy", "ann"]
    assert bank.calls == ["ann", "cy"]


@pytest.mark.parametrize("beside", [False, True], ids=["in the node", "beside it"])
def test_an_input_that_varies_is_an_error_with_a_cure_and_repeats_nothing(log, bank, beside):
    inner, attempts = paying(bank, asks=True), iter(range(9))

    async def node(state):
        call = inner.ainvoke({"value": "ann", "items": [next(attempts)]})
        return await (asyncio.create_task(call) if beside else call)

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    with pytest.raises(GraphChangedError, match="take whatever varies from an @effect"):
        asyncio.run(app.ainvoke(Command(resume=True), T))
    assert bank.calls == ["ann"]


def test_a_finished_subgraph_whose_input_varies_does_not_pay_again(log, bank):
    inner, attempts = paying(bank), iter(range(9))

    def node(state):
        inner.invoke({"value": "ann", "items": [next(attempts)]})
        interrupt("send a receipt?")

    app = chain(node).compile(log)
    app.invoke({}, T)
    [doubt] = app.invoke(Command(resume=True), T)["__interrupt__"]
    assert (doubt.value["effect"], bank.calls) == ("pay", ["ann"])


def graph_of(node, label, checkpointer=None, **options):
    builder = StateGraph(State).add_node(label, node).add_edge(START, label)
    return builder.compile(checkpointer, **options)


def side_by_side(graphs, order):
    async def node(state):
        ended = []

        async def one(name):
            await soon(lambda: len(ended) == order.index(name))
            try:
                return (await graphs[name].ainvoke({"value": 5}))["out"]
            finally:
                ended.append(name)

        results = await asyncio.gather(*map(one, sorted(order)))
        return {"out": results, "items": [interrupt("close?")]}

    return chain(node)


@pytest.mark.parametrize("checkpointer", [None, False], ids=["logged", "unlogged"])
@pytest.mark.parametrize("first", [["charge", "refund"], ["charge"]], ids=len)
def test_two_unnamed_graphs_with_one_input_keep_their_own_results(log, bank, first, checkpointer):
    move = effect(lambda kind: bank.pay(kind) and kind, name="move")
    graphs = {
        kind: graph_of(lambda state, kind=kind: {"out": move(kind)}, kind, checkpointer)
        for kind in ("charge", "refund")
    }
    asyncio.run(side_by_side(graphs, first).compile(log).ainvoke({}, T))
    app = side_by_side(graphs, ["refund", "charge"]).compile(log)
    assert asyncio.run(app.ainvoke(Command(resume=True), T))["out"] == ["charge", "refund"]
    assert bank.calls == ["charge", "refund"]


def test_two_graphs_that_the_log_cannot_tell_apart_need_names(log):
    nodes = {"charge": lambda state: {"out": "charge"}, "refund": lambda state: {"out": "refund"}}
    alike = {kind: graph_of(node, "do") for kind, node in nodes.items()}
    with pytest.raises(InvalidUpdateError, match=r"compile\(name="):
        asyncio.run(side_by_side(alike, ["charge", "refund"]).compile(log).ainvoke({}, T))
    named = {kind: graph_of(node, "do", name=kind) for kind, node in nodes.items()}
    asyncio.run(side_by_side(named, ["charge", "refund"]).compile(log).ainvoke({}, T))
    app = side_by_side(named, ["refund", "charge"]).compile(log)
    assert asyncio.run(app.ainvoke(Command(resume=True), T))["out"] == ["charge", "refund"]


@pytest.mark.parametrize("then", ["falls back", "tries again"])
def test_a_subgraphs_error_that_the_node_caught_is_raised_again(log, bank, then):
    inner = paying(bank)
    bank.fail_with(ConnectionError("declined"))

    def node(state):
        try:
            paid = inner.invoke({"value": "card"})
        except ConnectionError:
            paid = inner.invoke({"value": "wire" if then == "falls back" else "card"})
        return {"out": paid["out"][1], "items": [interrupt("ship?")]}

    app = chain(node).compile(log)
    app.invoke({}, T)
    assert app.invoke(Command(resume=True), T)["out"] == "receipt 2"
    assert app.replay(log, "t").ok
    for cut in prefixes(log):
        if any(event.kind == "interrupt_answered" for event in cut.events("t")):
            assert chain(node).compile(cut).invoke(None, T)["out"] == "receipt 2"
    assert len(bank.calls) == 2


def test_a_failure_while_handling_a_subgraphs_error_does_not_undo_the_fallback(maybe_log, bank):
    inner, fail = paying(bank), failing(OSError())
    bank.fail_with(ConnectionError("declined"))

    def node(state):
        try:
            inner.invoke({"value": "card"})
        except ConnectionError:
            inner.invoke({"value": "wire"})
            fail()

    chain(node, retry_policy=AT_ONCE).compile(maybe_log).invoke({}, T)
    assert bank.calls == ["card", "wire"]


@pytest.mark.parametrize("retried", ["node", "task"])
def test_a_subgraph_whose_error_failed_its_caller_goes_on(maybe_log, bank, retried):
    inner = paying(bank)
    bank.fail_with(ConnectionError())

    def call(state):
        return {"out": inner.invoke({"value": "card"})["out"][1]}

    if retried == "node":
        builder = chain(call, retry_policy=AT_ONCE)
    else:
        builder = chain(lambda state: task(retry_policy=AT_ONCE)(call)(state).result())
    assert builder.compile(maybe_log).invoke({}, T)["out"] == "receipt 2"
    assert len(set(bank.keys)) == 1


def test_a_call_that_overtakes_a_paused_one_does_not_leave_the_thread_stuck(log, bank):
    inner, order = paying(bank, asks=True), ["ann"]

    async def node(state):
        begun = []

        async def one(payee):
            await soon(lambda: len(begun) == order.index(payee))
            try:
                return (await inner.ainvoke({"value": payee}))["out"][0]
            finally:
                begun.append(payee)

        outcomes = await asyncio.gather(*map(one, sorted(order)), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return {"out": outcomes}

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    order.insert(0, "bob")
    paused = asyncio.run(app.ainvoke(Command(resume=True), T))
    assert [question.value for question in paused["__interrupt__"]] == ["bob"]
    assert asyncio.run(app.ainvoke(Command(resume=True), T))["out"] == ["ann", "bob"]
    assert bank.calls == ["ann", "bob"]


@pytest.mark.parametrize("shape", ["own error", "failed fallback", "batch"])
def test_failed_subgraphs_on_which_nothing_rests_go_on_after_an_outage(log, shape):
    down = [True]

    def work(state):
        if down:
            raise ConnectionError
        return {"out": state["value"]}

    inner = chain(work).compile()

    def node(state):
        if shape == "batch":
            return {"out": inner.batch([{"value": n} for n in range(4)])[0]["out"]}
        with suppress(ConnectionError):
            return inner.invoke({"value": 0})
        if shape == "own error":
            raise ConnectionError("the subgraph failed")
        return inner.invoke({"value": 1})

    app = chain(node).compile(log)
    with pytest.raises(ConnectionError):
        app.invoke({}, T)
    down.clear()
    assert app.invoke(None, T)["out"] == 0


def test_a_fallback_that_paid_and_then_failed_is_not_undone(log, bank):
    card, pay, fail = paying(bank), effect(bank.pay), failing(OSError(), OSError())
    wire = chain(lambda state: {"out": pay("wire")}, marker("sent"), fail_in(fail)).compile()
    bank.fail_with(ConnectionError("declined"))

    def node(state):
        with suppress(ConnectionError):
            return card.invoke({"value": "card"})
        return wire.invoke({})

    assert chain(node, retry_policy=AT_ONCE).compile(log).invoke({}, T)["out"] == "receipt 2"
    assert bank.calls == ["card", "wire"]


def fail_in(fail):
    def confirm(state):
        fail()

    return confirm


def test_a_served_error_on_which_nothing_rests_does_not_stick(log):
    inner = chain(fail_in(failing(ConnectionError()))).compile()

    def node(state):
        with suppress(ConnectionError):
            return inner.invoke({"value": 1})
        interrupt("it failed")
        raise TimeoutError

    app = chain(node).compile(log)
    app.invoke({}, T)
    with pytest.raises(TimeoutError):
        app.invoke(Command(resume=True), T)
    assert app.invoke(None, T)["value"] == 1


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
def test_a_paused_call_that_is_pushed_back_gets_its_own_error(log):
    fail = failing(ConnectionError())
    inner = chain(
        lambda state: {"out": state["value"] == "cy" or (interrupt("?") and fail())}
    ).compile()

    def node(state):
        done = []
        for payee in state["value"]:
            with suppress(ConnectionError):
                done.append(inner.invoke({"value": payee})["value"])
        return {"out": done}

    app = chain(node).compile(log)
    app.invoke({"value": ["ann"]}, T)
    assert app.invoke(Command(resume=True, update={"value": ["cy", "ann"]}), T)["out"] == ["cy"]


@pytest.mark.filterwarnings("error::eventpregel.GraphWarning")
def test_a_call_that_a_question_held_up_leaves_its_siblings_call_alone(log, bank):
    inner = paying(bank, asks=True)

    async def one(payee):
        if payee == "bob":
            interrupt("accept him?")
        return (await inner.ainvoke({"value": payee}))["out"][0]

    async def node(state):
        return {"out": await asyncio.gather(one("bob"), one("ann"))}

    app = chain(node).compile(log)
    result = asyncio.run(app.ainvoke({}, T))
    for _ in range(2):
        answers = {question.id: True for question in result["__interrupt__"]}
        result = asyncio.run(app.ainvoke(Command(resume=answers), T))
    assert (result["out"], bank.calls) == (["bob", "ann"], ["ann", "bob"])
    assert asyncio.run(app.areplay(log, "t")).ok

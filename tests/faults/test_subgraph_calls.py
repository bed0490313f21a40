"""A call of a subgraph gets its own result, whatever its node called in an earlier attempt."""

import asyncio
from contextlib import suppress

import pytest

from eventpregel import (
    START,
    Command,
    GraphWarning,
    InvalidUpdateError,
    StateGraph,
    effect,
    interrupt,
    task,
)
from tests.faults.support import AT_ONCE, State, T, chain, failing, marker, prefixes, soon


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
    with pytest.warns(GraphWarning, match="runs anew"):
        assert app.invoke(Command(resume=True), T)["out"] == ["cy", "ann", "bob"]
    assert bank.calls == ["ann", "bob", "cy"]
    assert app.replay(log, "t").ok


def test_a_retry_that_reads_the_unpaid_rows_again(log, bank):
    inner, fail = paying(bank), failing(OSError())

    def node(state):
        for payee in [each for each in ("ann", "bob") if each not in bank.calls]:
            assert inner.invoke({"value": payee})["out"][0] == payee
            fail()

    with pytest.warns(GraphWarning, match="runs anew"):
        chain(node, retry_policy=AT_ONCE).compile(log).invoke({}, T)
    assert bank.calls == ["ann", "bob"]


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
def test_a_paused_subgraph_goes_on_after_an_edit_and_then_through_any_crash(log, bank):
    builder = pays_each(paying(bank, asks=True))
    app = builder.compile(log)
    app.invoke({"value": ["ann"]}, T)
    app.update_state(T, {"value": ["anne"]})
    with pytest.warns(GraphWarning, match="goes on with the input that it had"):
        app.invoke(Command(resume=True), T)
    assert app.invoke(Command(resume=True), T)["out"] == ["ann"]
    assert app.replay(log, "t").ok
    for cut in prefixes(log):
        if any(event.kind == "interrupt_answered" for event in cut.events("t")):
            builder.compile(cut).invoke(None, T)
    assert bank.calls == ["ann"]


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
@pytest.mark.parametrize("order", [["ann", "cy"], ["cy", "ann"]], ids="-".join)
def test_a_paused_call_that_is_pushed_back_is_an_error_with_a_cure(log, bank, order):
    app = pays_each(paying(bank, asks=True)).compile(log)
    app.invoke({"value": ["ann"]}, T)
    app.update_state(T, {"value": ["cy", "ann"]})
    with pytest.raises(InvalidUpdateError, match="Invoke the thread with None"):
        app.invoke(Command(resume=True), T)
    if order != ["cy", "ann"]:
        app.update_state(T, {"value": order})
    app.invoke(None, T)
    app.invoke(Command(resume=True), T)
    assert app.invoke(Command(resume=True), T)["out"] == order
    assert bank.calls == ["ann", "cy"]


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
def test_subgraphs_that_ask_get_through_though_their_input_varies(log, bank):
    inner, attempts = paying(bank, asks=True), []

    def node(state):
        attempts.append(True)
        for payee in "ann", "bob":
            inner.invoke({"value": payee, "items": [len(attempts)]})

    app = chain(node).compile(log)
    for given in {}, Command(resume=True), Command(resume=True):
        app.invoke(given, T)
    assert (app.get_state(T).next, bank.calls) == ((), ["ann", "bob"])


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
def test_a_paused_call_is_reached_past_a_finished_one_that_runs_anew(log, bank):
    pay, attempts = effect(bank.pay), []

    def settle(state):
        pay(state["value"])
        if state["value"] == "bob":
            interrupt("send a receipt?")

    inner = chain(settle).compile()

    def node(state):
        attempts.append(True)
        for payee in "ann", "bob":
            inner.invoke({"value": payee, "items": [len(attempts)]})

    app = chain(node).compile(log)
    app.invoke({}, T)
    app.invoke(Command(resume=True), T)
    assert (app.get_state(T).next, bank.calls) == ((), ["ann", "bob", "ann"])


def graph_of(node, label, checkpointer=None, **options):
    builder = StateGraph(State).add_node(label, node).add_edge(START, label)
    return builder.compile(checkpointer, **options)


def side_by_side(graphs, order):
    async def node(state):
        done = []

        async def one(name):
            await soon(lambda: len(done) == order.index(name))
            done.append((await graphs[name].ainvoke({"value": 5}))["out"])
            return done[-1]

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
    with pytest.warns(GraphWarning), pytest.raises(InvalidUpdateError, match="with None"):
        asyncio.run(app.ainvoke(Command(resume=True), T))
    paused = asyncio.run(app.ainvoke(None, T))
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


def test_a_lone_call_beside_its_node_goes_on_though_its_input_varies(log, bank):
    inner, attempts = paying(bank, asks=True), iter(range(9))

    async def node(state):
        return await asyncio.create_task(inner.ainvoke({"value": "ann", "items": [next(attempts)]}))

    app = chain(node).compile(log)
    asyncio.run(app.ainvoke({}, T))
    with pytest.warns(GraphWarning, match="goes on with the input that it had"):
        assert asyncio.run(app.ainvoke(Command(resume=True), T))["out"] == ("ann", "receipt 1")
    assert bank.calls == ["ann"]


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
def test_a_wrong_takeover_is_undone_though_the_subgraph_then_failed(log):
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
    with pytest.raises(InvalidUpdateError, match="with None"):
        app.invoke(Command(resume=True, update={"value": ["cy", "ann"]}), T)
    assert app.invoke(None, T)["out"] == ["cy", "ann"]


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

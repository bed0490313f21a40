"""A fork that is not live changes nothing in the world, unless a person says so."""

from functools import partial

import pytest

from eventpregel import (
    CachePolicy,
    Command,
    EventLog,
    InMemoryCache,
    InMemoryStore,
    LiveCallError,
    effect,
    get_store,
    interrupt,
    record_client,
)
from tests.faults.support import Bank, T, chain, events, on

F, YES, CALL = on("f"), Command(resume=True), Command(resume="call")


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def log():
    with EventLog() as log:
        yield log


def paid_and_forked(log, bank, **options):
    pay = effect(bank.pay, **options)
    app = chain(lambda s: {"out": interrupt(s["value"]) and pay(s["value"])}).compile(log)
    app.invoke({"value": 10}, T)
    log.fork("t", into="f")
    app.invoke(YES, T)
    return app


@pytest.mark.parametrize("at_most_once", [False, True])
def test_an_experiment_is_served_what_its_parent_did(log, bank, at_most_once):
    app = paid_and_forked(log, bank, at_most_once=at_most_once)
    assert (app.invoke(YES, F)["out"], bank.calls) == ("receipt 1", [10])


@pytest.mark.parametrize(
    ("answer", "out", "calls"),
    [("call", "receipt 2", [10, 7]), ({"result": "as if"}, "as if", [10])],
)
def test_an_experiment_asks_before_a_new_call(log, bank, answer, out, calls):
    app = paid_and_forked(log, bank)
    [question] = app.invoke(Command(resume=True, update={"value": 7}), F)["__interrupt__"]
    assert (question.value["args"], bank.calls) == ({"amount": 7}, [10])
    assert "out" not in app.invoke(Command(resume="yes, why not"), F)
    assert (app.invoke(Command(resume=answer), F)["out"], bank.calls) == (out, calls)
    assert app.replay(log, "f").ok


def test_a_fork_of_an_experiment_is_one_and_inherits_no_leave(log, bank):
    app = paid_and_forked(log, bank)
    app.invoke(Command(resume=True, update={"value": 7}), F)
    app.invoke(CALL, F)
    with pytest.raises(ValueError, match="is an experiment"):
        log.fork("f", into="g", live=True)
    log.fork("f", at=events(log, "interrupt_answered", "f")[-1].offset, into="g")
    log.fork("g", into="h")
    assert app.invoke(None, on("h"))["out"] == "receipt 2"  # served from "f"
    assert bank.calls == [10, 7]


def test_leave_that_the_real_thread_has_not_used_yet_is_not_inherited(log, bank):
    bank.fail_with(OSError("down"))
    pay = effect(bank.pay, at_most_once=True)
    app = chain(lambda _: {"out": pay(10)}).compile(log)
    with pytest.raises(OSError, match="down"):
        app.invoke({}, T)
    app.invoke(None, T)
    bank.fail_with(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        app.invoke(CALL, T)
    log.fork("t", at=events(log, "interrupt_answered")[0].offset, into="f")
    assert "__interrupt__" in app.invoke(None, F)
    assert bank.calls == [10, 10]


@pytest.mark.parametrize(("answer", "is_served"), [(True, True), (False, False)])
def test_a_call_is_served_only_if_it_got_the_same_answers(log, answer, is_served):
    refund = effect(lambda: "refunded" if interrupt("refund?") else "declined", name="refund")
    app = chain(lambda _: {"out": refund()}).compile(log)
    app.invoke({}, T)
    log.fork("t", into="f")
    app.invoke(YES, T)
    result = app.invoke(Command(resume=answer), F)
    assert result.get("out") == ("refunded" if is_served else None)
    assert is_served or app.invoke(CALL, F)["out"] == "declined"


def test_a_call_that_ran_a_graph_is_entered_and_the_calls_inside_are_decided(log, bank):
    pay, fee = effect(bank.pay), [0]
    inner = chain(lambda _: {"out": [pay(10), pay(fee[0])]}).compile()
    delegate = effect(lambda: inner.invoke({})["out"], name="delegate")
    app = chain(lambda _: {"out": interrupt("go?") and delegate()}).compile(log)
    app.invoke({}, T)
    log.fork("t", into="f")
    app.invoke(YES, T)
    fee[0] = 1
    [question] = app.invoke(YES, F)["__interrupt__"]
    assert question.value["args"] == {"amount": 1}
    assert app.invoke(Command(resume={"result": "as if"}), F)["out"] == ["receipt 1", "as if"]
    assert bank.calls == [10, 0]


def test_an_experiments_store_is_an_overlay_that_outlasts_its_runs(log):
    def write(state, store):
        store.put(("u",), "k", {"v": interrupt("which?")})

    def read(state, store):
        interrupt("read?")
        return {"out": [store.get(("u",), "k").value, len(store.search(("u",)))]}

    store = InMemoryStore()
    store.put(("u",), "other", {})
    app = chain(write, read).compile(log, store=store)
    app.invoke({}, T)
    log.fork("t", into="f")
    for config, value in (T, "real"), (F, "imagined"):
        app.invoke(Command(resume=value), config)
    log.fork("f", into="g")
    for config, value in (T, "real"), (on("g"), "imagined"), (F, "imagined"):
        assert app.invoke(YES, config)["out"] == [{"v": value}, 2]
    assert store.get(("u",), "k").value == {"v": "real"}


def test_an_experiment_leaves_nothing_in_the_cache(log):
    results = iter(["imagined", "real"])
    builder = chain(lambda _: {"out": next(results)}, cache_policy=CachePolicy())
    app = builder.compile(log, cache=InMemoryCache())
    app.invoke({}, T, interrupt_before="*")
    log.fork("t", into="f")
    assert [app.invoke(None, config)["out"] for config in (F, T)] == ["imagined", "real"]


@pytest.mark.parametrize("read_only", [False, True])
def test_an_edit_of_an_experiment_lets_a_router_only_read(log, bank, read_only):
    call = effect(bank.pay, read_only=read_only)

    def first(state):
        return None

    builder = chain(first).add_conditional_edges("first", lambda _: call(1) and "__end__")
    app = builder.compile(log)
    app.invoke({}, T)
    log.fork("t", into="f")
    if read_only:
        app.update_state(F, {"value": 1})
    else:
        with pytest.raises(LiveCallError, match="read_only=True"):
            app.update_state(F, {"value": 1})
    assert len(bank.calls) == 1 + read_only


def forked_at_its_question(log, node, store):
    app = chain(node).compile(log, store=store)
    app.invoke({}, T)
    log.fork("t", into="f")
    return app


def test_a_read_that_an_experiments_write_affects_is_not_served(log):
    look = effect(lambda: get_store().get(("u",), "k").value, name="look", read_only=True)

    def node(state, store):
        store.put(("u",), "k", {"v": interrupt("which?")})
        return {"out": look()}

    app = forked_at_its_question(log, node, InMemoryStore())
    app.invoke(Command(resume="real"), T)
    assert app.invoke(Command(resume="imagined"), F)["out"] == {"v": "imagined"}


def test_an_experiment_cannot_write_to_the_graphs_store_by_its_variable(log):
    store = InMemoryStore()
    app = forked_at_its_question(
        log, lambda _: store.put(("u",), "k", {"v": interrupt("?")}), store
    )
    with pytest.raises(LiveCallError, match="writes to its store"):
        app.invoke(YES, F)
    assert store.search(()) == []


@pytest.mark.parametrize(
    "body", [{"model": "roadster", "input": "red"}, {"grant_type": "research"}]
)
def test_a_post_is_no_read_though_its_body_looks_like_one(log, body):
    httpx, sent = pytest.importorskip("httpx"), []
    client = record_client(httpx.Client(transport=httpx.MockTransport(sent.append)))
    order = partial(client.post, "http://127.0.0.1/orders", json=body)
    app = forked_at_its_question(log, lambda _: interrupt("?") and order(), None)
    assert ("__interrupt__" in app.invoke(YES, F), sent) == (True, [])

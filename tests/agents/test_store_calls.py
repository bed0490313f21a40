"""A task's calls on its store, through resumes, retries and edits."""

import asyncio
from contextlib import ExitStack, suppress
from typing import TypedDict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from eventpregel import (
    END,
    BaseStore,
    Command,
    EventLog,
    InMemoryStore,
    LogStore,
    effect,
    interrupt,
    task,
)
from tests.agents.support import T, assert_replays, events, invoke, line, stored
from tests.faults.support import AT_ONCE, Crash, failing, soon

A = ("a",)


class Box(TypedDict, total=False):
    value: object


def keys(items):
    return [item.key for item in items]


@pytest.fixture(params=["ours", "durable", "langgraph"])
def make_store(request, log):
    if request.param == "langgraph":
        return pytest.importorskip("langgraph.store.memory").InMemoryStore
    return InMemoryStore if request.param == "ours" else lambda: LogStore(log)


def count(state, store):
    old = store.get(A, "visits")
    store.put(A, "visits", {"n": old.value["n"] + 1})
    interrupt("?")
    store.delete(A, "spare")
    return {
        "value": [store.get(A, "visits").dict(), keys(store.search(A)), store.list_namespaces()]
    }


async def acount(state, store):
    old = await store.aget(A, "visits")
    await store.aput(A, key="visits", value={"n": old.value["n"] + 1})
    interrupt("?")
    await store.adelete(A, "spare")
    new, found = await store.aget(A, "visits"), await store.asearch(A)
    return {"value": [new.dict(), keys(found), await store.alist_namespaces()]}


def test_a_resume_repeats_no_write_and_a_replay_touches_no_store(log, make_store, is_async):
    store = make_store()
    store.put(A, "visits", {"n": 1})
    store.put(A, "spare", {})
    app = line(Box, count=acount if is_async else count).compile(checkpointer=log, store=store)
    invoke(is_async, app, {}, T)
    item, found, namespaces = invoke(is_async, app, Command(resume=True), T)["value"]
    assert (item["value"], found, namespaces) == ({"n": 2}, ["visits"], [A])
    assert events(log, "effect_started")[1].args == {
        "namespace": A,
        "key": "visits",
        "value": {"n": 2},
    }
    empty = InMemoryStore()
    assert_replays(line(Box, count=count).compile(store=empty), log)
    assert empty.search(()) == []


def test_a_node_sees_the_kind_of_store_that_it_was_given(make_store):
    given = make_store()

    def node(state, store):
        return {"value": isinstance(store, type(given)) and isinstance(store, BaseStore)}

    assert line(Box, node=node).compile(store=given).invoke({}) == {"value": True}


def test_langgraphs_search_by_meaning_and_batches_are_recorded(log):
    memory, base = (pytest.importorskip(f"langgraph.store.{name}") for name in ("memory", "base"))
    index = {"dims": 2, "embed": lambda texts: [[t.count("tea"), t.count("ale")] for t in texts]}

    def node(state, store):
        store.batch(base.PutOp(A, drink, {"text": drink}) for drink in ("ale", "tea"))
        [item, found] = store.batch([base.GetOp(A, "ale"), base.SearchOp(A, query="tea", limit=1)])
        [best] = store.search(A, query="ale", limit=1)
        return {"value": [item.key, keys(found), best.key, best.score, store.supports_ttl]}

    builder = line(Box, node=node)
    app = builder.compile(checkpointer=log, store=memory.InMemoryStore(index=index))
    assert app.invoke({}, T)["value"] == ["ale", ["tea"], "ale", 1.0, False]
    assert_replays(builder.compile(store=memory.InMemoryStore()), log)


def test_what_is_not_a_store_is_refused():
    with pytest.raises(TypeError, match="The store must be"):
        line(Box, node=lambda s: None).compile(store={}).invoke({})


def test_a_task_reads_what_it_has_newly_written(log, make_store):
    def node(state, store):
        store.put(A, "plan", {"v": state["value"]})
        seen = [store.get(A, "plan").value["v"], store.search(A)[0].value["v"]]
        interrupt("?")
        return {"value": seen}

    store = make_store()
    app = line(Box, node=node).compile(log, store=store)
    app.invoke({"value": "old"}, T)
    app.invoke(Command(update={"value": "new"}), T)
    assert store.get(A, "plan").value == {"v": "new"}
    assert app.invoke(Command(resume=1, update={"value": "old"}), T)["value"] == ["old", "old"]
    assert store.get(A, "plan").value == {"v": "old"}
    app.invoke({"value": "old"}, T)
    assert app.invoke(Command(resume=1, update={"value": "new"}), T)["value"] == ["new", "new"]
    assert_replays(app, log)


def test_the_last_attempts_write_stands(log, make_store):
    answers, fail = iter("ABA"), failing(OSError(), OSError())
    model = effect(lambda: next(answers), fresh_on_retry=True)

    def node(state, store):
        store.put(A, "label", {"v": model()})
        fail()

    store = make_store()
    line(Box, node=(node, {"retry_policy": AT_ONCE})).compile(log, store=store).invoke({}, T)
    assert store.get(A, "label").value == {"v": "A"}


@pytest.mark.parametrize("retried", ["node", "task"])
def test_a_retry_redoes_a_write_that_it_undid_and_no_other(log, make_store, retried):
    store, fail = make_store(), effect(failing(OSError()))
    store.put(A, "visits", {"n": 0})

    def book(store):
        store.put(A, "visits", {"n": store.get(A, "visits").value["n"] + 1})
        store.put(A, "seat", {})
        try:
            fail()
        except OSError:
            store.delete(A, "seat")
            raise

    if retried == "node":
        node = (lambda state, store: book(store), {"retry_policy": AT_ONCE})
    else:
        node = (lambda state, store: task(retry_policy=AT_ONCE)(book)(store).result(), {})
    app = line(Box, node=node).compile(log, store=store)
    app.invoke({}, T)
    assert (store.get(A, "visits").value, keys(store.search(A))) == ({"n": 1}, ["visits", "seat"])
    assert [event.name for event in events(log, "effect_started")].count("store.put") == 3
    assert_replays(app, log)


def test_a_resume_that_does_the_same_leaves_a_later_write_alone(log, make_store):
    def node(state, store):
        for stage in "begun", "ready":
            store.put(A, "job", {"stage": stage})
        interrupt("?")

    store = make_store()
    app = line(Box, node=node).compile(log, store=store)
    app.invoke({}, T)
    store.put(A, "job", {"stage": "taken by another"})
    app.invoke(Command(resume=1, update={"value": 1}), T)
    assert store.get(A, "job").value == {"stage": "taken by another"}


def test_an_item_can_be_in_a_set_and_in_the_state(log, make_store, tmp_path):
    store = make_store()
    store.put(A, "k", {"n": [1]})
    app = line(Box, node=lambda state, store: {"value": {*store.search(A), store.get(A, "k")}})
    [item] = app.compile(log, store=store).invoke({}, T)["value"]
    assert log.state("t")["value"] == {item}
    assert '"eventpregel:Item"' in stored(log, tmp_path)


def test_an_edit_that_drops_a_later_write_restores_the_earlier(log, make_store, is_async):
    def node(state, store):
        store.put(A, "ticket", {"is": "plain"})
        if state["value"]:
            store.put(A, "ticket", {"is": "urgent"})
        interrupt("?")

    async def awaiting(state, store):
        node(state, store)

    store = make_store()
    app = line(Box, node=awaiting if is_async else node).compile(log, store=store)
    invoke(is_async, app, {"value": True}, T)
    invoke(is_async, app, Command(resume=1, update={"value": False}), T)
    assert store.get(A, "ticket").value == {"is": "plain"}
    assert_replays(app, log, is_async)


OPERATIONS = {
    "put": lambda store, key: store.put(A, key, {"n": 0}),
    "add": lambda store, key: store.put(
        A, key, {"n": 1 + sum(item.value["n"] for item in store.search(A))}
    ),
    "delete": lambda store, key: store.delete(A, key),
    "get": lambda store, key: (item := store.get(A, key)) and item.value,
}
SETBACKS = {"fail": OSError(), "crash": Crash(), "ask": None}


@given(
    st.lists(
        st.tuples(st.sampled_from([*OPERATIONS, *SETBACKS]), st.sampled_from("xy"), st.booleans()),
        max_size=8,
    )
)
def test_setbacks_change_nothing_that_a_task_reads_or_writes(steps):
    traps = [effect(failing(SETBACKS.get(name)), name="trap") for name, _, _ in steps]

    def node(state, store):
        seen = []
        for trap, (name, key, is_nested) in zip(traps, steps, strict=True):
            if name in OPERATIONS:
                operation = OPERATIONS[name]
                seen.append((effect(operation) if is_nested else operation)(store, key))
            else:
                interrupt(len(seen)) if name == "ask" else trap()
        return {"value": seen}

    store, plain, given, result = InMemoryStore(), InMemoryStore(), {}, {}
    with EventLog() as log:
        app = line(Box, node=node).compile(log, store=store)
        for _ in range(len(steps) + 1):
            with suppress(OSError, Crash):
                result = app.invoke(given, T)
            given = Command(resume=1) if app.get_state(T).interrupts else None
    expected = [OPERATIONS[name](plain, key) for name, key, _ in steps if name in OPERATIONS]
    assert result["value"] == expected
    held = [{item.key: item.value for item in each.search(A)} for each in (store, plain)]
    assert held[0] == held[1]


def test_a_store_call_is_the_same_on_whichever_thread_its_node_runs(log, make_store):
    def node(state, store):
        for _ in range(2):
            store.put(A, "visits", {"n": store.get(A, "visits").value["n"] + 1})
        interrupt("?")

    async def router(state):  # With it, the node runs in a worker thread under asyncio.
        return END

    store = make_store()
    store.put(A, "visits", {"n": 0})
    line(Box, node=node).compile(log, store=store).invoke({}, T)
    app = line(Box, node=node).add_conditional_edges("node", router).compile(log, store=store)
    invoke(True, app, Command(resume=1), T)
    assert store.get(A, "visits").value == {"n": 2}
    assert_replays(app, log, is_async=True)


@pytest.mark.parametrize("checkpointer", [None, False], ids=["logged", "unlogged"])
@pytest.mark.parametrize("failures", [0, 1])
def test_a_subgraphs_later_write_stands(log, make_store, checkpointer, failures):
    fail = failing(*[OSError()] * failures)
    inner = line(Box, work=lambda state, store: fail() or store.put(A, "job", {"is": "done"}))

    def node(state, store):
        store.put(A, "job", {"is": "started"})
        try:
            inner.compile(checkpointer).invoke({})
        except OSError:
            store.put(A, "job", {"is": "failed"})
            raise

    store = make_store()
    line(Box, node=(node, {"retry_policy": AT_ONCE})).compile(log, store=store).invoke({}, T)
    assert store.get(A, "job").value == {"is": "done"}


@pytest.mark.parametrize("written", ["x", "xy"])
def test_a_search_after_a_new_batch_sees_it(log, written):
    theirs = pytest.importorskip("langgraph.store.memory")
    from langgraph.store.base import PutOp

    def node(state, store):
        if state["value"]:
            store.batch([PutOp(A, key, {"n": 1}) for key in written])
        found = keys(store.search(A))
        interrupt("?")
        return {"value": found}

    app = line(Box, node=node).compile(log, store=theirs.InMemoryStore())
    app.invoke({"value": False}, T)
    assert app.invoke(Command(resume=1, update={"value": True}), T)["value"] == list(written)


@pytest.mark.parametrize("retried", ["node", "task", "unlogged subgraph"])
def test_an_undone_write_is_back_before_anything_else_happens(log, make_store, retried):
    store, ship = make_store(), effect(failing(OSError()))
    store.put(A, "balance", {"n": 100})

    def debit(state, store):
        before = store.get(A, "balance").value
        store.put(A, "balance", {"n": before["n"] - 30})
        try:
            ship()
        except OSError:
            store.put(A, "balance", before)
            raise

    inner = line(Box, debit=(debit, {"retry_policy": AT_ONCE})).compile(False)

    def node(state, store):
        if retried == "unlogged subgraph":
            inner.invoke({})
        elif retried == "task":
            task(retry_policy=AT_ONCE)(debit)(state, store).result()
        else:
            debit(state, store)
        store.put(A, "balance", {"n": store.get(A, "balance").value["n"] - 1})
        interrupt("?")

    app = line(Box, node=(node, {"retry_policy": AT_ONCE})).compile(log, store=store)
    for given_now in {}, Command(resume=1):
        app.invoke(given_now, T)
        assert store.get(A, "balance").value == {"n": 69}


@pytest.mark.parametrize("kind", ["array", "nan"])
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_restore_compares_items_that_equality_cannot(log, make_store, kind, is_taken):
    odd = pytest.importorskip("numpy").ones(2) if kind == "array" else float("nan")

    def node(state, store):
        for stage in state["value"]:
            store.put(A, "doc", {"odd": odd, "stage": stage})
        interrupt("?")

    store = make_store()
    app = line(Box, node=node).compile(log, store=store)
    app.invoke({"value": ["draft", "public"]}, T)
    if is_taken:
        store.put(A, "doc", {"odd": odd, "stage": "taken"})
    app.invoke(Command(resume=1, update={"value": ["draft"]}), T)
    assert store.get(A, "doc").value["stage"] == ("taken" if is_taken else "draft")


def test_coroutines_side_by_side_are_served_in_whatever_order_they_come(log, make_store):
    paid = []

    @effect
    async def pay(payee, amount):
        paid.append((payee, amount))
        await soon(lambda: len(paid) >= 2)

    async def node(state, store):
        async def one(payee):
            await pay(payee, 10 if await store.asearch(A) else 15)
            await store.aput(A, payee, {})

        await asyncio.gather(one("ann"), one("bob"))
        interrupt("?")

    app = line(Box, node=node).compile(log, store=make_store())
    invoke(True, app, {}, T)
    calls = len(events(log, "effect_started"))
    invoke(True, app, Command(resume=1), T)
    assert sorted(paid) == [("ann", 15), ("bob", 15)]
    assert len(events(log, "effect_started")) == calls
    assert_replays(app, log, is_async=True)


def test_a_coroutine_beside_its_node_reads_what_it_has_newly_written(log, make_store):
    async def node(state, store):
        async def plan():
            await store.aput(A, "plan", {"v": state["value"]})
            return (await store.aget(A, "plan")).value["v"]

        seen = await asyncio.create_task(plan())
        interrupt("?")
        return {"value": [seen]}

    app = line(Box, node=node).compile(log, store=make_store())
    invoke(True, app, {"value": "old"}, T)
    assert invoke(True, app, Command(resume=1, update={"value": "new"}), T)["value"] == ["new"]


def test_an_undo_of_a_tasks_write_brings_back_the_tasks_and_not_the_nodes(log, make_store):
    ship = effect(failing(OSError()))
    charge = task(lambda store: store.put(A, "order", {"is": "paid"}))

    def node(state, store):
        store.put(A, "order", {"is": "unpaid"})
        charge(store).result()
        try:
            ship()
        except OSError:
            store.put(A, "order", {"is": "failed"})
            raise

    store = make_store()
    line(Box, node=(node, {"retry_policy": AT_ONCE})).compile(log, store=store).invoke({}, T)
    assert store.get(A, "order").value == {"is": "paid"}


def test_an_error_that_the_caller_is_handling_makes_no_write_an_undo(log, make_store):
    fail = failing(TimeoutError())

    def node(state, store):
        for stage in "new", "packed":
            store.put(A, "order", {"is": stage})
        fail()

    store = make_store()
    app = line(Box, node=node).compile(log, store=store)
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(TimeoutError):
            app.invoke({}, T)
    store.put(A, "order", {"is": "cancelled"})
    app.invoke(None, T)
    assert store.get(A, "order").value == {"is": "cancelled"}


def test_a_coroutine_is_not_served_a_siblings_read_from_before_its_own_write(log, make_store):
    async def node(state, store):
        async def buy():
            await soon(lambda: shown or has_paused)
            await store.aput(A, "balance", {"n": 70})
            interrupt("tip?")
            bought.append((await store.aget(A, "balance")).value)

        async def show():
            await soon(lambda: bought or not has_paused)
            shown.append((await store.aget(A, "balance")).value)

        await asyncio.gather(buy(), show())

    store, shown, bought, has_paused = make_store(), [], [], False
    store.put(A, "balance", {"n": 100})
    app = line(Box, node=node).compile(log, store=store)
    has_paused = "__interrupt__" in invoke(True, app, {}, T)
    invoke(True, app, Command(resume=1), T)
    assert (bought, shown) == ([{"n": 70}], [{"n": 100}] * 2)


@given(st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 2)), min_size=1, max_size=4))
@example([("x", 0), ("x", 2)])
def test_nested_undos_leave_the_innermost_writes_standing(levels):
    ships = [effect(failing(*[TimeoutError()] * failures), name="ship") for _, failures in levels]

    def undo(store, key, old):
        store.put(A, key, old.value) if old else store.delete(A, key)

    def node(state, store):
        with ExitStack() as undos:
            for depth, (key, _) in enumerate(levels):
                undos.callback(undo, store, key, store.get(A, key))
                store.put(A, key, {"depth": depth})
                ships[depth]()
            undos.pop_all()

    store = InMemoryStore()
    with EventLog() as log:
        app = line(Box, node=node).compile(log, store=store)
        for attempt in range(sum(failures for _, failures in levels)):
            with pytest.raises(TimeoutError):
                app.invoke(None if attempt else {}, T)
            assert store.search(A) == []
        app.invoke(None if log.threads() else {}, T)
    held = {item.key: item.value["depth"] for item in store.search(A)}
    assert held == {key: depth for depth, (key, _) in enumerate(levels)}


def test_a_task_that_undoes_a_write_twice_then_reads_it(log, make_store):
    ship = effect(failing(OSError(), OSError()))

    @task(retry_policy=AT_ONCE)
    def book(store):
        with ExitStack() as undos:
            for stage in "held", "booked":
                store.put(A, "seat", {"is": stage})
                undos.callback(store.delete, A, "seat")
            ship()
            undos.pop_all()
        return keys(store.search(A))

    app = line(Box, node=lambda state, store: {"value": book(store).result()})
    assert app.compile(log, store=make_store()).invoke({}, T) == {"value": ["seat"]}

"""One contract for every store, then stores inside a graph."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from typing import TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventpregel import (
    END,
    BaseStore,
    Command,
    EventLog,
    InMemoryStore,
    InvalidNamespaceError,
    LogError,
    LogStore,
    UnstorableValueError,
    effect,
    interrupt,
    task,
)
from tests.agents.support import T, assert_replays, events, invoke, line, stored
from tests.faults.support import AT_ONCE, Crash, failing
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401

A = ("a",)


class Box(TypedDict, total=False):
    value: object


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "memory":
        yield InMemoryStore()
        return
    is_file = request.param == "sqlite"
    where = tmp_path / "log.db" if is_file else request.getfixturevalue("postgres_url")
    with EventLog(where, fsync=False) as log:
        yield LogStore(log)


def keys(items):
    return [item.key for item in items]


def test_an_empty_store_is_empty(store):
    assert (store.get(A, "k"), store.search(()), store.list_namespaces()) == (None, [], [])
    store.delete(A, "k")
    assert isinstance(store, BaseStore)


def test_values_come_back_exact_and_unshared(store):
    value = {"pair": (1, 2), "day": date(2030, 1, 2), "text": "a\0\udc80", "list": [2**70]}
    store.put(A, "k", value)
    value["list"].append("after put")
    store.get(A, "k").value["list"].append("after get")
    assert store.get(A, "k").value == value | {"list": [2**70]}


def test_a_put_replaces_and_keeps_its_place(store):
    for key in "zyx":
        store.put(A, key, {"old": True})
    first = store.get(A, "z")
    store.put(A, "z", {})
    second = store.get(A, "z")
    assert (second.namespace, second.key, second.value) == (A, "z", {})
    assert first.updated_at == first.created_at == second.created_at != second.updated_at
    assert second.dict()["created_at"] == first.created_at.isoformat()
    store.delete(A, "y")
    store.put(A, "x", None)
    store.put(A, "y", {})
    assert keys(store.search(A)) == ["z", "y"]


def test_a_prefix_is_whole_labels(store):
    for namespace in [("ab",), ("a", "b"), ("A",), ("a-",), ("a",), ("a/",), ("%",), ("a", "é")]:
        store.put(namespace, "k", {})
    assert [item.namespace for item in store.search(A)] == [A, ("a", "b"), ("a", "é")]
    assert [item.namespace for item in store.search(("%",))] == [("%",)]
    assert [".".join(item.namespace) for item in store.search(())] == sorted(
        ["ab", "a.b", "A", "a-", "a", "a/", "%", "a.é"]
    )


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"n": 1}, "p"),
        ({"n": {"$gt": 1}}, "q"),
        ({"n": {"$gte": 1, "$lt": 2}}, "p"),
        ({"n": {"$lte": 2}, "tags": ["x"]}, "q"),
        ({"n": {"$ne": 1}}, "qr"),
        ({"by": {"name": {"$eq": "ada"}}}, "p"),
        ({"n": None}, "r"),
    ],
)
def test_filters(store, wanted, found):
    store.put(A, "p", {"n": 1, "by": {"name": "ada", "age": 3}})
    store.put(A, "q", {"n": 2, "by": "nobody", "tags": ["x"]})
    store.put(A, "r", {})
    assert keys(store.search(A, filter=wanted)) == list(found)


def test_parallel_writers_lose_nothing_and_pages_miss_nothing(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store.put(("a", str(n % 2)), str(n), {"n": n}), range(230)))
    pages = [store.search(A, limit=100, offset=offset) for offset in (0, 100, 200, 300)]
    assert [len(page) for page in pages] == [100, 100, 30, 0]
    assert sorted(item.value["n"] for page in pages for item in page) == list(range(230))
    assert len(store.search(A, filter={"n": {"$gte": 220}}, offset=4)) == 6


def test_listing_namespaces(store):
    for dotted in ("u.ada.notes", "u.bo.notes", "u.bo", "docs", "gone"):
        store.put(tuple(dotted.split(".")), "k", {})
    store.delete(("gone",), "k")

    def listed(**options):
        return [".".join(namespace) for namespace in store.list_namespaces(**options)]

    assert listed() == ["docs", "u.ada.notes", "u.bo", "u.bo.notes"]
    assert listed(prefix=("u", "*", "notes")) == listed(suffix=("notes",)) == listed()[1::2]
    assert listed(max_depth=2, offset=1, limit=1) == ["u.ada"]


def test_the_async_methods(store):
    async def main():
        await store.aput(A, "k", {"n": 1})
        assert [await store.aget(A, "k")] == await store.asearch(A, filter={"n": 1})
        assert await store.alist_namespaces() == [A]
        await store.adelete(A, "k")

    asyncio.run(main())
    assert store.search(()) == []


def test_bad_input_is_explained_and_stores_nothing(store):
    for namespace in [(), ("",), ("a.b",), (1,), ("a\0",), "a"]:
        with pytest.raises(InvalidNamespaceError):
            store.put(namespace, "k", {})
    for call, words in [
        (lambda: store.get(("a.b",), "k"), "no dot"),
        (lambda: store.put(A, "k\0", {}), "NUL"),
        (lambda: store.put(A, "k", "text"), "holds dicts"),
        (lambda: store.put(A, "k", {}, ttl=5), "'ttl'.*LangGraph's stores"),
        (lambda: store.search(A, query="tea"), "'query'.*LangGraph's stores"),
        (lambda: store.search(A, filter={"n": {"$in": []}}), "no operator"),
        (lambda: store.search(A, filter="a"), "filter is a dict"),
        (lambda: store.list_namespaces(max_depth=-1), "max_depth"),
        (lambda: store.put(A, None, {}), "key is None"),
        (lambda: store.search(A, limit=-1), "whole numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert store.search((), query=None) == []


def test_a_log_store_lasts_and_leaves_the_log_sound(tmp_path):
    with EventLog(tmp_path / "log.db") as log:
        with EventLog(tmp_path / "log.db", readonly=True) as early:
            assert LogStore(early).search(()) == []
        store = LogStore(log)
        app = line(Box, save=lambda s, store: store.put(A, "k", s))
        app.compile(checkpointer=log, store=store).invoke({"value": 1}, T)
        with pytest.raises(UnstorableValueError):
            store.put(A, "k", {"value": object()})
    with EventLog(tmp_path / "log.db", readonly=True) as log:
        assert LogStore(log).get(A, "k").value == {"value": 1}
        assert log.verify().ok
        with pytest.raises(LogError):
            LogStore(log).delete(A, "k")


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

"""One contract for every store."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import TypedDict

import pytest

from eventpregel import (
    BaseStore,
    EventLog,
    InMemoryStore,
    InvalidNamespaceError,
    LogError,
    LogStore,
    UnstorableValueError,
)
from tests.agents.support import T, line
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

"""An overlay reads as the real store would after the same writes, and never changes it."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventpregel import START, EventLog, InMemoryStore, LogStore, MessagesState, StateGraph
from eventpregel.log.stores.overlay import OverlayStore

namespaces = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(tuple)
values = st.none() | st.fixed_dictionaries({"n": st.integers(0, 2)}) | st.just({})
writes = st.lists(st.tuples(namespaces, st.sampled_from("xyz"), values), max_size=12)
patterns = st.none() | st.lists(st.sampled_from("ab*"), max_size=2).map(tuple)
pages = st.fixed_dictionaries({"limit": st.integers(0, 5), "offset": st.integers(0, 3)})


def filled(store, writes):
    for write in writes:
        store.put(*write)
    return store


def shown(items):
    return [item and (item.namespace, item.key, item.value) for item in items]


@given(writes, writes, namespaces, st.sampled_from([None, {"n": 1}, {"n": {"$gt": 0}}]), pages)
def test_a_search_and_a_get_merge_both(before, after, namespace, filter, page):
    real, model = filled(InMemoryStore(), before), filled(InMemoryStore(), before + after)
    untouched = real.search((), limit=99)
    overlay = filled(OverlayStore(real), after)
    for prefix in (), namespace[:1], namespace:
        expected = shown(model.search(prefix, filter=filter, **page))
        assert shown(overlay.search(prefix, filter=filter, **page)) == expected
    assert shown([overlay.get(namespace, "x")]) == shown([model.get(namespace, "x")])
    assert real.search((), limit=99) == untouched


@given(writes, writes, patterns, patterns, st.none() | st.integers(1, 2), pages)
def test_a_listing_merges_both(before, after, prefix, suffix, max_depth, page):
    overlay = filled(OverlayStore(filled(InMemoryStore(), before)), after)
    options = {"prefix": prefix, "suffix": suffix, "max_depth": max_depth, **page}
    expected = filled(InMemoryStore(), before + after).list_namespaces(**options)
    assert overlay.list_namespaces(**options) == expected


@pytest.fixture(params=["memory", "log", "langgraph"])
def real(request):
    with EventLog() as log:
        if request.param == "langgraph":
            store = pytest.importorskip("langgraph.store.memory").InMemoryStore()
        else:
            store = LogStore(log) if request.param == "log" else InMemoryStore()
        yield filled(store, [(("a",), "x", {"n": 1}), (("b",), "x", {"n": 2})])


def test_the_async_forms_work_on_every_store(real):
    overlay, before = OverlayStore(real), shown(real.search(()))

    async def scenario():
        await overlay.aput(("a",), "x", {"n": 3})
        await overlay.aput(("c",), "y", {"n": 4})
        await overlay.adelete(("b",), "x")
        item = await overlay.aget(("a",), "x")
        return item, await overlay.asearch(()), await overlay.alist_namespaces()

    item, found, listed = asyncio.run(scenario())
    assert item.value == {"n": 3}
    assert shown(found) == [(("a",), "x", {"n": 3}), (("c",), "y", {"n": 4})]
    assert listed == [("a",), ("c",)]
    assert (shown(real.search(())), real.list_namespaces()) == (before, [("a",), ("b",)])
    assert isinstance(overlay, type(real))


def test_a_batch_reads_before_it_writes(real):
    ops = pytest.importorskip("langgraph.store.base")
    overlay = OverlayStore(real)
    reads = [
        ops.ListNamespacesOp((ops.MatchCondition("suffix", ("c",)),)),
        ops.SearchOp(("c",)),
        ops.GetOp(("c",), "y"),
    ]
    assert overlay.batch([ops.PutOp(("c",), "y", {"n": 4}), *reads]) == [None, [], [], None]
    listed, found, item = asyncio.run(overlay.abatch(reads))
    assert (item.value, found, listed) == ({"n": 4}, [item], [("c",)])
    assert real.get(("c",), "y") is None


def test_logged_calls_are_applied_and_told_apart():
    ops = pytest.importorskip("langgraph.store.base")
    real = pytest.importorskip("langgraph.store.memory").InMemoryStore()

    def node(state, store):
        store.put(("a", "b"), "x", {"n": 1})
        store.batch([ops.PutOp(("a",), "y", {"n": 2}), ops.PutOp(("a",), "z", {})])
        store.delete(("a",), "z")
        for namespace in ("a",), ("c",):
            store.get(namespace, "y")
            store.search(namespace)
            store.list_namespaces(prefix=namespace)
            store.batch([ops.SearchOp(namespace)])
            store.batch([ops.ListNamespacesOp((ops.MatchCondition("prefix", namespace),))])

    log = EventLog()
    app = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(log, store=real)
    app.invoke({}, {"configurable": {"thread_id": "t"}})
    calls = [(e.name, e.args) for e in log.events("t") if e.kind == "effect_started"]
    overlay = OverlayStore(InMemoryStore())
    for call in calls[:3]:
        overlay.apply(*call)
    assert shown(overlay.search(())) == [(("a",), "y", {"n": 2}), (("a", "b"), "x", {"n": 1})]
    assert [overlay.touches(*call) for call in calls[3:]] == [True] * 5 + [False] * 5


def test_a_view_shares_the_writes_and_not_the_real_store(real):
    overlay = OverlayStore(InMemoryStore())
    view = overlay.over(real)
    overlay.put(("a",), "y", value := {"n": [5]})
    value["n"].append(6)
    assert [item.value for item in view.search(("a",))] == [{"n": 1}, {"n": [5]}]
    assert [item.value for item in overlay.search(("a",))] == [{"n": [5]}]


def test_nothing_else_reaches_the_real_store():
    class Expiring:
        supports_ttl = True

        def get(self, namespace, key, refresh_ttl=True):
            return refresh_ttl

        def sweep_ttl(self):
            raise AssertionError

    overlay = OverlayStore(Expiring())
    assert overlay.get(("a",), "x", refresh_ttl=True) is False
    with pytest.raises(AttributeError, match="no 'sweep_ttl'"):
        overlay.sweep_ttl()

"""A graph with no log shares what it cannot copy. Its cache must notice when that changes."""

import dataclasses
import threading
from typing import Any, TypedDict

import pytest

from eventpregel import CachePolicy, InMemoryCache, entrypoint, task
from tests.engine.support import graph


class Table:
    def __init__(self, *rows):
        self.rows = list(rows)


class State(TypedDict):
    given: Any
    result: Any


def as_node(function, policy):
    builder = graph(
        "START a",
        schema=State,
        options={"a": {"cache_policy": policy}},
        a=lambda state: {"result": function(state["given"])},
    )
    app = builder.compile(cache=InMemoryCache())
    return lambda given: app.invoke({"given": given})["result"]


def as_task(function, policy):
    work = task(cache_policy=policy)(lambda given: function(given))
    return entrypoint(cache=InMemoryCache())(lambda given: work(given).result()).invoke


@pytest.fixture(params=[as_node, as_task])
def cached(request):
    return lambda function, **policy: request.param(function, CachePolicy(**policy))


@pytest.mark.parametrize("policy", [{}, {"key_func": lambda given: given}])
def test_an_object_is_known_by_what_it_holds(cached, policy):
    calls, table = [], Table(1, 2)
    total = cached(lambda table: calls.append(1) or sum(table.rows), **policy)
    assert (total(table), total(table), total(Table(1, 2)), len(calls)) == (3, 3, 3, 1)
    table.rows.append(100)
    assert total(table) == 103


def test_an_object_that_cannot_be_looked_into_is_never_a_hit(cached):
    table, total = Table(1), cached(lambda table: sum(table.rows))
    table.lock = threading.Lock()
    assert total(table) == 1
    table.rows.append(2)
    assert total(table) == 3


def test_sentinels_and_classes_of_one_name_are_told_apart(cached):
    lookalikes = [dataclasses.make_dataclass("Same", [])() for _ in range(2)]
    marks, same = [object(), object()], cached(lambda given: type(given))
    assert [same(each) for each in lookalikes] == [type(each) for each in lookalikes]
    assert list(map(cached(marks.index), marks)) == [0, 1]


def test_a_result_that_was_changed_in_place_is_made_again(cached):
    load = cached(Table)
    first = load(1)
    assert load(1) is first
    first.rows.append(2)
    assert load(1).rows == [1]

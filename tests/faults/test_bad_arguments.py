"""An argument that could only do harm is refused at once, with its cure."""

import uuid

import pytest

import eventpregel as ep
from tests.faults.support import T, chain, marker, on

URL = "postgresql://app:hunter2@127.0.0.1/agents"


def node(**options):
    return chain(marker("a"), **options)


@pytest.mark.parametrize(
    "given", [uuid.uuid4, object(), True, 1.0, b"a", ("a", 1), {"a"}, "", "$mine"], ids=type
)
def test_a_thread_id_that_is_not_a_name(log, given):
    with pytest.raises(ValueError, match=r"Use text|is empty|are reserved"):
        node().compile(log).invoke({}, on(given))
    assert log.threads() == []


def test_an_id_with_a_text_of_its_own_names_a_thread(log):
    class Ulid:
        def __str__(self):
            return "01J"

    for given in uuid.UUID(int=0), 7, Ulid(), "a$":
        node().compile(log).invoke({}, on(given))
    assert log.threads() == [str(uuid.UUID(int=0)), "01J", "7", "a$"]


MISTAKES = {
    "max_attempts from 1": lambda log: node(retry_policy=ep.RetryPolicy(max_attempts=0)),
    "from 0 up": lambda log: node(retry_policy=ep.RetryPolicy(initial_interval=-1)),
    "retry_on takes": lambda log: node(retry_policy=ep.RetryPolicy(retry_on="OSError")),
    "use ttl=": lambda log: ep.CachePolicy(60),
    "ttl is": lambda log: ep.CachePolicy(ttl=-1),
    "above zero": lambda log: node().compile(step_timeout=0),
    "graph's name": lambda log: node().compile(name=3),
    "must be a RayExecutor": lambda log: node().compile(executor="ray"),
    "The store must be": lambda log: node().compile(store=3),
    "must be text": lambda log: ep.effect(print, name=3),
    "key=lambda order, n: order": lambda log: ep.effect(lambda order, n: 0, key="order"),
    "`stop` is": lambda log: log.events("t", stop=-1),
    "depth is": lambda log: ep.why(log, "t", "items", depth=-1),
    "limit is": lambda log: node().compile(log).get_state_history(T, limit=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_setting_that_cannot_be_meant(log, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](log)


def test_equal_keys_are_one_call_however_they_print(log):
    paid, orders = [], iter([{"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}])
    pay = ep.effect(paid.append, name="pay", key=lambda order: order)
    app = chain(lambda state: pay(next(orders)) or (ep.interrupt("sent?") and None)).compile(log)
    app.invoke({}, T)
    app.invoke(ep.Command(resume=True), T)
    assert len(paid) == 1


def test_a_key_that_would_differ_in_the_next_process_is_refused_before_the_call(log):
    paid = []
    pay = ep.effect(lambda order: paid.append(order), key=lambda order: order, ignore=["order"])
    with pytest.raises(ep.UnstorableValueError, match="the key of"):
        chain(lambda state: pay(object())).compile(log).invoke({}, T)
    assert paid == []


URL_IN_PLACE = {
    "of a log": lambda log: ep.status(URL, "t"),
    "of an export": lambda log: log.load(URL),
    "of a target": lambda log: log.export("t", URL),
    "of a seal": lambda log: log.verify(seal=URL),
    "of a saver's file": lambda log: ep.import_langgraph(URL, log),
}


@pytest.mark.parametrize("place", URL_IN_PLACE)
def test_a_url_in_the_wrong_place_keeps_its_password(log, place):
    node().compile(log).invoke({}, T)
    with pytest.raises((TypeError, ImportError, ep.LogError)) as caught:
        URL_IN_PLACE[place](log)
    assert "hunter2" not in str(caught.value)

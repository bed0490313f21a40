"""Effects, questions and retries from a worker, and what happens when one dies."""

import asyncio
from dataclasses import dataclass

import pytest

import eventpregel
from eventpregel import (
    CachePolicy,
    Command,
    InMemoryCache,
    effect,
    idempotency_key,
    interrupt,
    register_type,
    task,
)
from tests.remote.support import (
    AT_ONCE,
    CONFIG,
    ainvoke,
    die,
    either_way,
    events,
    invoke,
    side_by_side,
)


@either_way
def test_an_effect_is_made_once_across_a_question_and_replays_locally(on_ray, log, marks, run):
    @effect
    def quote(item):
        return marks.add(f"quote {item}") * 10

    @effect
    async def pay(amount):
        marks.add("pay")
        return amount, interrupt(f"pay {amount}?")

    async def buy(state):
        return {"out": [await pay(quote("tea") + quote("tea"))]}

    builder = side_by_side(buy)
    app = on_ray(builder)
    assert [each.value for each in run(app, {"given": 1})["__interrupt__"]] == ["pay 30?"]
    assert run(app, Command(resume="yes"))["out"] == [(30, "yes")]
    for replayer in (builder.compile(), app):
        report = replayer.replay(log, "t")
        assert report.ok, report
        assert report.effects
    assert marks.all() == ["quote tea", "quote tea", "pay", "pay"]


def test_concurrent_questions_each_get_their_own_answer(on_ray):
    async def ask(question):
        return interrupt(question)

    async def both(state):
        return {"out": await asyncio.gather(ask("a?"), ask("b?"))}

    app = on_ray(side_by_side(both))
    asked = ainvoke(app, {"given": 1})["__interrupt__"]
    answers = {each.id: each.value.upper() for each in asked}
    assert ainvoke(app, Command(resume=answers))["out"] == ["A?", "B?"]


def test_an_answer_may_be_of_a_class_that_the_worker_has_not_met(on_ray):
    @dataclass
    class Verdict:
        fine: bool

    app = on_ray(side_by_side(("ask", lambda state: {"out": [interrupt("ok?").fine]})))
    invoke(app, {"given": 1})
    assert invoke(app, Command(resume=Verdict(True)))["out"] == [True]


def test_an_invalid_answer_leaves_the_question_open(on_ray):
    pydantic = pytest.importorskip("pydantic")
    app = on_ray(side_by_side(("n", lambda state: {"out": [interrupt("n?", response_schema=int)]})))
    invoke(app, {"given": 1})
    with pytest.raises(pydantic.ValidationError):
        invoke(app, Command(resume="many"))
    assert invoke(app, Command(resume="3"))["out"] == [3]


def test_types_registered_on_the_driver_can_be_logged_from_a_worker(on_ray):
    class Money:
        def __init__(self, cents):
            self.cents = cents

    register_type(Money, name="remote.Money", encode=lambda m: m.cents, decode=Money)
    price = effect(lambda: Money(5), name="price")
    app = on_ray(side_by_side(("n", lambda state: {"out": [price()]})))
    [money] = invoke(app, {"given": 1})["out"]
    assert (type(money), money.cents) == (Money, 5)


def test_a_retry_repeats_only_the_effect_that_failed_it(on_ray, log, marks):
    @effect
    def optional():
        marks.add("optional")
        raise LookupError

    @effect
    def flaky():
        if marks.add(f"flaky {idempotency_key()}") < 3:
            raise ConnectionError
        return "through"

    def node(state, runtime):
        with pytest.raises(LookupError):
            optional()
        try:
            return {"out": [flaky(), runtime.execution_info.node_attempt]}
        except ConnectionError as error:
            raise RuntimeError("wrapped") from error

    app = on_ray(side_by_side(node, retry_policy=AT_ONCE))
    assert invoke(app, {"given": 1})["out"] == ["through", 3]
    assert marks.all() == ["optional", *[marks.all()[1]] * 3]
    assert len(events(log, "task_failed")) == 2


def test_a_node_can_itself_retry_a_keyed_effect(on_ray, marks):
    @effect(key="order")
    def order():
        if marks.add("order") == 1:
            raise ConnectionError
        return "placed"

    def node(state):
        with pytest.raises(ConnectionError):
            order()
        return {"out": [order(), order()]}

    assert invoke(on_ray(side_by_side(node)), {"given": 1})["out"] == ["placed", "placed"]
    assert marks.all() == ["order", "order"]


def test_tasks_run_retry_stream_and_use_the_cache(on_ray, marks):
    @task(retry_policy=AT_ONCE, cache_policy=CachePolicy())
    def square(number):
        if marks.add(f"square {number}") == 1 and number == 2:
            raise ConnectionError
        return number * number

    def node(state):
        return {"out": [future.result() for future in [square(2), square(3)]]}

    app = on_ray(side_by_side(node), cache=InMemoryCache())
    chunks = list(app.stream({"given": 1}, CONFIG))
    assert sorted(chunk["square"] for chunk in chunks[:2]) == [4, 9]
    assert invoke(app, {"given": 2})["out"] == [4, 9, 4, 9]
    assert sorted(marks.all()) == ["square 2", "square 2", "square 3"]


@pytest.mark.parametrize("has_log", [True, False])
def test_a_killed_workers_task_runs_again_without_its_finished_effects(on_ray, log, marks, has_log):
    @dataclass
    class Card:
        number: int

    @effect
    def charge(card):
        return marks.add("charge")

    def node(state):
        receipts = [charge(Card(1)), charge(Card(1))]
        marks.die_once()
        return {"out": [*receipts, charge(Card(1))]}

    app = on_ray(side_by_side(node), checkpointer=log if has_log else None)
    assert invoke(app, {"given": 1})["out"] == [1, 2, 3]
    assert marks.all() == ["charge", "charge", "alive", "alive", "charge"]
    assert not has_log or app.replay(log, "t").ok


def test_a_death_inside_an_at_most_once_effect_asks(on_ray, marks):
    @effect(at_most_once=True)
    def wire():
        marks.add(idempotency_key())
        die()

    app = on_ray(side_by_side(("n", lambda state: {"out": [wire()]})))
    [asked] = invoke(app, {"given": 1})["__interrupt__"]
    assert invoke(app, Command(resume={"result": "sent"}))["out"] == ["sent"]
    assert marks.all() == [asked.value["idempotency_key"]]


def test_restarts_are_limited_and_the_thread_can_go_on(on_ray, marks):
    from ray.exceptions import WorkerCrashedError

    def fragile(state):
        marks.die_once()
        return {"out": ["done"]}

    app = on_ray(side_by_side(fragile), executor=eventpregel.RayExecutor(max_restarts=0))
    with pytest.raises(WorkerCrashedError) as caught:
        invoke(app, {"given": 1})
    assert "Node 'fragile' lost its worker" in caught.value.__notes__[0]
    assert invoke(app, None)["out"] == ["done"]


def test_losing_the_broker_fails_the_run_and_the_thread_can_go_on(on_ray, marks):
    import ray

    from eventpregel.integrations.ray.broker import BrokerClient

    broker, step = BrokerClient.current().actor, effect(marks.add, name="step")

    def node(state):
        step("before")
        if marks.add("began") == 1:
            ray.kill(broker)
            while True:
                eventpregel.now()
        return {"out": [step("after")]}

    app = on_ray(side_by_side(node))
    with pytest.raises(eventpregel.LogError, match="lost touch with the driver"):
        invoke(app, {"given": 1})
    assert invoke(app, None)["out"] == [1]
    assert marks.all() == ["before", "began", "began", "after"]

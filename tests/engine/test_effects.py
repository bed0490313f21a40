"""`@effect` as a graph's author uses it."""

import asyncio
import threading

import pytest

import eventpregel
from eventpregel import END, Command, UnstorableValueError, effect, idempotency_key, interrupt
from tests.engine.support import THREAD, events, graph


def pausing(call):
    """A graph whose node makes `call` and then asks, so that it runs twice."""

    def node(state):
        result = call()
        interrupt("ok?")
        return {"trail": [result]}

    return graph("START node", node=node)


def twice(run, app):
    run.invoke(app, {})
    return run.invoke(app, Command(resume=True))["trail"][0]


def test_each_call_is_made_once_and_logged_with_its_arguments(run, log):
    calls = []

    @effect
    def fetch(order, *, full=False):
        calls.append(order)
        return len(calls)

    app = pausing(lambda: [fetch("A"), fetch("A"), fetch("B", full=True)]).compile(log)
    assert twice(run, app) == [1, 2, 3]
    assert [(event.name, event.args) for event in events(log, "effect_started")] == [
        ("fetch", {"order": "A", "full": False}),
        ("fetch", {"order": "A", "full": False}),
        ("fetch", {"order": "B", "full": True}),
    ]


def test_concurrent_async_calls_keep_their_own_results(log):
    calls = []

    @effect
    async def square(number):
        calls.append(number)
        await asyncio.sleep(0)
        return number**2

    async def node(state):
        squares = await asyncio.gather(*map(square, (1, 2, 3)))
        return {"trail": [*squares, interrupt("ok?")]}

    app = graph("START node", node=node).compile(log)
    asyncio.run(app.ainvoke({}, THREAD))
    assert asyncio.run(app.ainvoke(Command(resume=True), THREAD))["trail"] == [1, 4, 9, True]
    assert sorted(calls) == [1, 2, 3]


def test_a_later_task_makes_the_same_call_anew(run, log):
    draw = effect([3, 2, 1].pop, name="draw")
    builder = graph("START a", a=lambda state: {"trail": [draw()]})
    builder.add_conditional_edges("a", lambda state: END if len(state["trail"]) == 3 else "a")
    assert run.invoke(builder.compile(log), {}) == {"trail": [1, 2, 3]}


def test_a_key_identifies_a_call_whatever_its_arguments(run, log):
    notes = iter(["first", "second"])

    @effect(key=lambda order, note: order)
    def send(order, note):
        return note

    assert twice(run, pausing(lambda: send("A", next(notes))).compile(log)) == "first"


def test_self_and_ignored_arguments_are_not_stored(run, log):
    class Bank:
        @effect(ignore=["token"])
        def balance(self, account, token):
            return 10

    assert twice(run, pausing(lambda: Bank().balance("A", object())).compile(log)) == 10
    (started,) = events(log, "effect_started")
    assert (started.name, started.args) == ("Bank.balance", {"account": "A"})


def test_an_argument_that_cannot_be_stored_names_the_cure(run, log):
    @effect
    def use(lock):
        raise AssertionError("the call must not be made")

    with pytest.raises(UnstorableValueError, match=r"ignore=\['lock'\]"):
        run.invoke(pausing(lambda: use(threading.Lock())).compile(log), {})


def test_the_clock_and_chance_repeat_when_a_task_does(run, log):
    seen = []

    def draw():
        seen.append((eventpregel.now(), eventpregel.random(), eventpregel.uuid4()))

    twice(run, pausing(draw).compile(log))
    assert seen[0] == seen[1]
    draw()
    assert seen[2][2] != seen[0][2]


def test_each_call_has_its_own_idempotency_key(run, log):
    pay = effect(lambda: idempotency_key(), name="pay")
    keys = twice(run, pausing(lambda: [pay(), pay()]).compile(log))
    assert keys == [event.idempotency_key for event in events(log, "effect_started")]
    assert keys[0] != keys[1]
    with pytest.raises(RuntimeError, match="inside an @effect"):
        run.invoke(pausing(idempotency_key).compile(), {})


def test_outside_a_run_an_effect_is_a_plain_call():
    pop = effect([1, 2].pop, name="pop")
    assert [pop(), pop()] == [2, 1]


def lines():
    yield "one"


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lines, {}, TypeError, "generator.*Return a list"),
        (lambda token: 1, {"ignore": ["tokn"]}, TypeError, "no argument 'tokn' to ignore"),
        (lambda: 1, {"fresh_on_retry": True, "at_most_once": True}, ValueError, "Choose one"),
    ],
)
def test_an_effect_that_cannot_work_is_refused(function, options, error, message):
    with pytest.raises(error, match=message):
        effect(function, **options)

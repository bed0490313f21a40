"""An answer reaches the question that it was given to, and is never lost or misused."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    InvalidUpdateError,
    QuestionChangedError,
    StateGraph,
    UnknownInterruptError,
    effect,
    interrupt,
    task,
)
from tests.faults.support import (
    AT_ONCE,
    Crash,
    State,
    T,
    chain,
    failing,
    fan,
    hashes,
    marker,
    on,
    questions,
)


def ask(state):
    return {"out": interrupt("go on?")}


def ask_twice(state):
    return {"out": [interrupt("same?"), interrupt("same?")]}


def assert_refused(way, app, log, answer):
    before = hashes(log)
    with pytest.raises(UnknownInterruptError):
        way.run(app, Command(resume=answer, update={"value": "must not be written"}))
    assert hashes(log) == before


def test_an_unknown_used_or_foreign_id_appends_nothing(way, log):
    app = way.compile(chain(ask_twice), log)
    first = questions(way.run(app, {}))["same?"]
    foreign = questions(way.run(app, {}, on("other")))["same?"]
    for answer in {"0" * 32: 1}, {foreign: 1}, {first: 1, foreign: 1}:
        assert_refused(way, app, log, answer)
    second = questions(way.run(app, Command(resume={first: 1})))["same?"]
    assert_refused(way, app, log, {first: "a double click"})
    assert way.run(app, Command(resume={second: 2}))["out"] == [1, 2]
    assert_refused(way, app, log, "after the end")


def test_an_answer_with_no_question_appends_nothing(way, log):
    app = way.compile(chain(ask), log, interrupt_before=["ask"])
    assert_refused(way, app, log, "to a thread that does not exist")
    assert log.threads() == []
    way.run(app, {})
    assert_refused(way, app, log, "to a breakpoint")


def test_an_approval_from_an_earlier_turn_matches_nothing(way, log):
    app = way.compile(chain(ask), log)
    stale = questions(way.run(app, {}))["go on?"]
    way.run(app, {})
    assert_refused(way, app, log, {stale: True})


@pytest.mark.parametrize("by_id", [False, True])
def test_a_question_stays_answerable_after_an_edit(way, log, by_id):
    app = way.compile(chain(marker("first"), ask), log)
    asked = questions(way.run(app, {}))["go on?"]
    app.update_state(T, {"value": "edited"})
    assert app.get_state(T).interrupts == ()
    assert way.run(app, Command(resume={asked: "yes"} if by_id else "yes"))["out"] == "yes"


@pytest.mark.parametrize("answer", [None, {}, {1: "x"}, False, [], {"0" * 32: 1, "note": 2}])
def test_any_value_is_an_answer(way, log, answer):
    app = way.compile(chain(ask_twice), log)
    way.run(app, {})
    second = questions(way.run(app, Command(resume=answer)))["same?"]
    assert repr(way.run(app, Command(resume={second: answer}))["out"]) == repr([answer] * 2)


@pytest.mark.parametrize("setback", ["crash", "failure", "retry", "refused write"])
def test_an_answer_outlives_what_goes_wrong_after_it(way, path, setback):
    fail = failing({"crash": Crash(), "refused write": KeyError()}.get(setback, OSError()))

    def node(state):
        answer = interrupt("go on?")
        with suppress(KeyError):
            fail()
            return {"out": answer}
        return {"items": "not a list"}

    builder = chain(node, retry_policy=AT_ONCE if setback == "retry" else None)
    for given in {}, Command(resume="yes"), None:
        with EventLog(path, fsync=False) as log, suppress(Crash, OSError, TypeError):
            result = way.run(way.compile(builder, log), given, durability="exit")
    assert result["out"] == "yes"


def pricing(prices, **options):
    return chain(lambda _: {"out": (price := prices[0], interrupt(f"pay {price}?", **options))})


def test_an_answer_is_not_used_for_a_changed_question(way, log):
    prices = [10]
    app = way.compile(pricing(prices), log)
    old = questions(way.run(app, {}))["pay 10?"]
    prices[0] = 9000
    with pytest.raises(QuestionChangedError, match=r"pay 10\?.*pay 9000\?"):
        way.run(app, Command(resume="yes"))
    assert [question.value for question in app.get_state(T).interrupts] == ["pay 9000?"]
    assert_refused(way, app, log, {old: "yes"})
    assert list(questions(way.run(app))) == ["pay 9000?"]
    assert way.run(app, Command(resume="no"))["out"] == (9000, "no")


def test_no_retry_or_handler_of_a_parent_hides_a_changed_question(flat, log):
    prices = [10]
    inner = pricing(prices).compile()
    options = {"retry_policy": AT_ONCE, "error_handler": lambda state: {"out": "handled"}}
    app = chain(lambda state: inner.invoke({}), **options).compile(log)
    flat.run(app, {})
    prices[0] = 9000
    with pytest.raises(QuestionChangedError):
        flat.run(app, Command(resume="yes"))


def test_a_changed_question_does_not_take_a_later_answer(way, log):
    prices = [10]

    def node(state):
        return {"out": [interrupt(f"pay {prices[0]}?"), interrupt("send a receipt?")]}

    app = way.compile(chain(node), log)
    way.run(app, {})
    way.run(app, Command(resume="no"))
    prices[0] = 9000
    with pytest.raises(QuestionChangedError):
        way.run(app, Command(resume="yes"))
    assert list(questions(way.run(app))) == ["pay 9000?"]


def test_an_unbound_question_takes_the_answer(way, log):
    prices = [10]
    app = way.compile(pricing(prices, bind=False), log)
    way.run(app, {})
    prices[0] = 11
    assert way.run(app, Command(resume="yes"))["out"] == (11, "yes")


def showing_the_value(log):
    return chain(lambda state: {"out": (state["value"], interrupt(state["value"]))}).compile(log)


@pytest.mark.parametrize("by_id", [False, True], ids=["without an id", "by its id"])
def test_an_answer_does_not_outlive_an_edit_of_its_question(flat, log, by_id):
    app = showing_the_value(log)
    [shown] = flat.run(app, {"value": 10})["__interrupt__"]
    app.update_state(T, {"value": 9000})
    result = flat.run(app, Command(resume={shown.id: "yes"} if by_id else "yes"))
    assert ("out" in result, list(questions(result))) == (False, [9000])
    assert flat.run(app, Command(resume="no"))["out"] == (9000, "no")
    assert app.replay(log, "t").ok


def test_an_answer_may_bring_its_own_edit(flat, log):
    app = showing_the_value(log)
    flat.run(app, {"value": 10})
    assert flat.run(app, Command(resume="yes", update={"value": 5}))["out"] == (5, "yes")
    assert app.replay(log, "t").ok


def test_an_answer_with_an_edit_does_not_cover_an_earlier_edit(flat, log):
    app = showing_the_value(log)
    flat.run(app, {"value": 10})
    app.update_state(T, {"value": 9000})
    assert list(questions(flat.run(app, Command(resume="yes", update={"items": [1]})))) == [9000]


def test_an_answer_with_an_edit_does_not_cover_a_later_edit(flat, log):
    app = chain(lambda state: {"out": [interrupt(state["value"]), interrupt("sure?")]}).compile(log)
    flat.run(app, {"value": 10})
    flat.run(app, Command(resume="yes", update={"value": 5}))
    assert list(questions(flat.run(app, Command(resume="yes", update={"value": 9000})))) == [9000]


async def on_coroutines(state):
    async def tool(name):
        await asyncio.sleep(0)
        return name, interrupt(name)

    return {"out": dict(await asyncio.gather(tool("a"), tool("b")))}


def on_threads(state):
    with ThreadPoolExecutor(2) as pool:
        jobs = {name: pool.submit(copy_context().run, interrupt, name) for name in "ab"}
    return {"out": {name: job.result() for name, job in jobs.items()}}


def on_tasks(state):
    futures = {name: task(lambda name: interrupt(name))(name) for name in "ab"}
    return {"out": {name: future.result() for name, future in futures.items()}}


@pytest.mark.parametrize("turns", [["ab"], ["a", "b"], ["b", "a"]], ids="then".join)
@pytest.mark.parametrize("node", [on_coroutines, on_threads, on_tasks])
def test_concurrent_questions_all_surface_and_get_their_own_answers(way, log, node, turns):
    way = way._replace(is_async=way.is_async or node is on_coroutines)
    app = way.compile(chain(node), log)
    asked = questions(way.run(app, {}))
    assert sorted(asked) == ["a", "b"]
    for names in turns:
        result = way.run(app, Command(resume={asked[name]: name.upper() for name in names}))
    assert result["out"] == {"a": "A", "b": "B"}


def test_an_answer_is_kept_while_a_sibling_fails(way, log):
    fail = failing(OSError())

    def sibling(state):
        return {"value": (interrupt("you too?"), fail())[0]}

    app = way.compile(fan(ask, sibling), log)
    asked = questions(way.run(app, {}))
    with pytest.raises(OSError):  # noqa: PT011
        way.run(app, Command(resume={asked["go on?"]: 1, asked["you too?"]: 2}))
    assert way.run(app) == {"out": 1, "value": 2, "items": []}


@pytest.mark.parametrize("by_id", [False, True])
def test_another_answer_to_an_old_question_makes_a_branch(way, log, by_id):
    ran = []
    app = way.compile(chain(marker("first", ran), ask), log)
    asked = questions(way.run(app, {}))["go on?"]
    paused = app.get_state(T).config
    way.run(app, Command(resume="yes"))
    approved, before = app.get_state(T).config, hashes(log)
    for answer in "no", "maybe":
        given = Command(resume={asked: answer} if by_id else answer)
        assert way.run(app, given, paused)["out"] == log.state("t")["out"] == answer
    assert app.get_state(approved).values["out"] == "yes"
    assert (hashes(log)[: len(before)], ran) == (before, ["first"])


def test_an_answers_edit_that_a_subgraph_would_not_see_is_refused(log):
    inner = chain(lambda state: {"out": (state["value"], interrupt(state["value"]))}).compile()
    app = StateGraph(State).add_node("inner", inner).add_edge(START, "inner").compile(log)
    app.invoke({"value": 10}, T)
    with pytest.raises(InvalidUpdateError, match="its own copy of 'value'"):
        app.invoke(Command(resume="yes", update={"value": 5}), T)
    app.update_state(app.get_state(T).tasks[0].state, {"value": 5})
    assert list(questions(app.invoke(None, T))) == [5]
    assert app.invoke(Command(resume="yes"), T)["out"] == (5, "yes")


def test_a_question_in_a_task_group_pauses_the_run(log):
    async def ask():
        return interrupt("go on?")

    async def node(state):
        async with asyncio.TaskGroup() as group:
            answer = group.create_task(ask())
        return {"out": answer.result()}

    app = chain(node).compile(log)
    assert list(questions(asyncio.run(app.ainvoke({}, T)))) == ["go on?"]
    assert asyncio.run(app.ainvoke(Command(resume="yes"), T))["out"] == "yes"


def test_the_question_of_a_call_that_an_edit_has_replaced_lapses(log):
    refund = effect(lambda payee: interrupt(payee), name="refund")
    app = chain(lambda state: {"out": refund(state["value"])}).compile(log)
    app.invoke({"value": "ann"}, T)
    app.update_state(T, {"value": "bob"})
    app.invoke(None, T)
    assert app.invoke(Command(resume="yes"), T)["out"] == "yes"

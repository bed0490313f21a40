"""A thread or a pool job belongs to the task that starts it, and to no other."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool

import pytest

from eventpregel import Command, LiveCallError, effect, get_config, interrupt
from eventpregel.runtime.drivers.strands import current_strand
from eventpregel.runtime.state.scope import CURRENT
from tests.faults.support import PATIENCE, T, chain, events, on, times


def joined(thread):
    thread.start()
    thread.join(PATIENCE)


def in_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def in_pool_unread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)


def in_nested_pools(work):
    in_pool(lambda: in_pool(work))


def in_executor(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, work)

    asyncio.run(main())


def in_callback(work):
    go = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait, PATIENCE).add_done_callback(lambda _: work())
        go.set()


def in_thread(work):
    joined(threading.Thread(target=work))


def in_subclass(work):
    class Worker(threading.Thread):
        def run(self):
            work()

    joined(Worker())


def in_timer(work):
    joined(threading.Timer(0, work))


def in_thread_pool_map(work):
    with ThreadPool(1) as pool:
        pool.map(lambda _: work(), [0])


def in_thread_pool_apply(work):
    with ThreadPool(1) as pool:
        pool.apply(work)


every_kind = pytest.mark.parametrize(
    "beside",
    [
        *(in_pool, in_pool_unread, in_nested_pools, in_executor, in_callback),
        *(in_thread, in_subclass, in_timer, in_thread_pool_map, in_thread_pool_apply),
    ],
)


@every_kind
def test_its_effects_are_recorded_served_and_replayed(way, log, bank, beside):
    pay = effect(bank.pay)

    def node(state):
        receipts = []
        beside(lambda: receipts.append(pay(10)))
        return {"out": [*receipts, interrupt("mail?")]}

    app = way.compile(chain(node), log)
    way.run(app, {})
    assert way.run(app, Command(resume=True))["out"] == ["receipt 1", True]
    assert app.replay(log).ok
    assert bank.calls == [10]


@every_kind
def test_its_question_pauses_the_task(log, beside):
    def node(state):
        answers = []
        beside(lambda: answers.append(interrupt("go on?")))
        return {"out": answers}

    app = chain(node).compile(log)
    assert [question.value for question in app.invoke({}, T)["__interrupt__"]] == ["go on?"]
    assert app.invoke(Command(resume="yes"), T)["out"] == ["yes"]
    assert app.replay(log).ok


@every_kind
def test_a_new_call_of_its_own_is_a_divergence(log, bank, beside):
    def node(state):
        if is_changed:
            beside(lambda: effect(bank.pay)(10))

    app, is_changed = chain(node).compile(log), False
    app.invoke({}, T)
    is_changed = True
    assert "it now calls Bank.pay()" in str(app.replay(log))
    assert bank.calls == []


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_worker_takes_each_job_s_task_and_keeps_none(log, is_warm):
    def thread_id():
        return CURRENT.get() and get_config()["configurable"]["thread_id"]

    with ThreadPoolExecutor(1) as pool:
        if is_warm:
            pool.submit(int).result()
        app = chain(lambda state: {"out": pool.submit(thread_id).result()}).compile(log)
        assert [app.invoke({}, on(name))["out"] for name in "ab"] == ["a", "b"]
        assert pool.submit(thread_id).result() is None


@pytest.mark.parametrize("caller_is_daemon", [False, True])
def test_only_a_thread_that_is_made_a_daemon_belongs_to_no_task(log, caller_is_daemon):
    seen = []

    def node(state):
        def look():
            seen.append(CURRENT.get() is not None)

        joined(threading.Thread(target=look))
        joined(threading.Thread(target=look, daemon=True))
        late = threading.Thread(target=look)
        late.daemon = True
        joined(late)

    app = chain(node).compile(log)
    joined(threading.Thread(target=app.invoke, args=({}, T), daemon=caller_is_daemon))
    assert seen == [True, False, False]


def test_no_other_context_variable_is_handed_on(log):
    variable = ContextVar("variable", default="unset")

    def node(state):
        variable.set("the node's")
        return {"out": pool.submit(variable.get).result()}

    with ThreadPoolExecutor(1, initializer=variable.set, initargs=("the worker's",)) as pool:
        assert chain(node).compile(log).invoke({}, T)["out"] == "the worker's"


def test_each_job_is_a_strand_of_its_own():
    async def coroutine():
        return current_strand() is asyncio.current_task()

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(lambda: {current_strand(), current_strand()}) for _ in "ab"]
            is_task = pool.submit(asyncio.run, coroutine()).result()
        strands = {current_strand(), *jobs[0].result(), *jobs[1].result()}
        return {"out": [len(strands), is_task]}

    assert chain(node).compile().invoke({})["out"] == [3, True]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_what_a_finished_task_leaves_running_makes_plain_calls(way, log, bank, pool):
    go, jobs, pay = threading.Event(), [], effect(bank.pay)
    inner = chain(lambda state: {"out": pay(20)}).compile()

    def later():
        go.wait(PATIENCE)
        return pay(10), inner.invoke({})["out"]

    way.run(way.compile(chain(lambda state: jobs.append(pool.submit(later))), log), {})
    go.set()
    assert jobs[0].result() == ("receipt 1", "receipt 2")
    assert events(log, "effect_started") == []


def test_a_call_that_races_the_end_of_its_task_is_made_once(log, bank, pool):
    jobs, pay, rounds = [], effect(bank.pay), times(100, 2000)
    app = chain(lambda state: jobs.append(pool.submit(pay, state["value"]))).compile(log)
    for number in range(rounds):
        app.invoke({"value": number}, on(str(number)))
        jobs[-1].result()
    assert bank.calls == list(range(rounds))


@pytest.mark.parametrize("experiment", ["fork", "replay"])
@pytest.mark.parametrize("call", ["effect", "subgraph", "graph with a log"])
def test_what_an_experiment_leaves_running_never_becomes_real(log, bank, pool, experiment, call):
    go, jobs, pay = threading.Event(), [], effect(bank.pay)
    inner = chain(lambda state: {"out": pay(10)}).compile(log if call.endswith("log") else None)

    def later():
        go.wait(PATIENCE)
        return pay(10) if call == "effect" else inner.invoke({}, on("other"))

    def node(state):
        if is_experiment:
            jobs.append(pool.submit(later))

    app, is_experiment = chain(node).compile(log), False
    app.invoke({}, T)
    is_experiment = True
    if experiment == "fork":
        app.invoke({}, on(log.fork("t", into="fork")))
    else:
        app.replay(log, "t")
    go.set()
    error = jobs[0].exception()
    assert isinstance(error, LiveCallError) if call.endswith("log") else error is not None
    assert bank.calls == []
    assert "other" not in log.threads()

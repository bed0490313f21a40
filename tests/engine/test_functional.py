"""`@entrypoint`, `@task` and caching."""

import asyncio
import threading

import pytest

from eventpregel import CachePolicy, Command, InMemoryCache, entrypoint, interrupt, task
from tests.engine.support import AT_ONCE, PATIENCE, THREAD, failing, graph, on, questions


@task
def double(number):
    return number * 2


def test_tasks_run_side_by_side(run, any_log):
    trio = threading.Barrier(3, timeout=PATIENCE)

    @task
    def meet(number):
        trio.wait()
        return number

    @entrypoint(any_log)
    def main(numbers):
        return [future.result() for future in [meet(number) for number in numbers]]

    assert run.invoke(main, [1, 2, 3]) == [1, 2, 3]


def test_a_task_that_waits_for_a_task_gives_up_its_slot(run, log):
    @task
    def quadruple(number):
        return double(double(number).result()).result()

    main = entrypoint(log)(lambda number: quadruple(number).result())
    assert run.invoke(main, 1, on("t", max_concurrency=1)) == 4


def test_async_tasks_are_awaited(log):
    @task
    async def negate(number):
        return -number

    @entrypoint(log)
    async def main(number):
        return await asyncio.gather(negate(number), double(number))

    assert asyncio.run(main.ainvoke(3, THREAD)) == [-3, 6]


def test_updates_has_each_task_and_then_the_result(run, log):
    @entrypoint(log)
    def main(number):
        return double(number).result() + 1

    assert run.stream(main, 2) == [{"double": 4}, {"main": 5}]


def test_previous_is_what_the_last_turn_saved(run, log):
    @entrypoint(log)
    def total(number, previous=100):
        return entrypoint.final(value=f"was {previous}", save=previous + number)

    assert [run.invoke(total, 1, on(name)) for name in "ttu"] == ["was 100", "was 101", "was 100"]


def test_a_finished_task_outlasts_a_question_and_a_failure(run, log):
    draw, check = task([2, 1].pop), failing("check")

    @entrypoint(log)
    def main(given):
        return draw().result(), interrupt("ok?"), check(given)["trail"]

    assert questions(run.invoke(main, 0)) == ["ok?"]
    with pytest.raises(KeyError):
        run.invoke(main, Command(resume="yes"))
    assert run.invoke(main, None) == (1, "yes", ["check"])


def test_a_task_has_retries_of_its_own(run, any_log):
    flaky, starts = task(retry_policy=AT_ONCE)(failing("done", 2, ConnectionError)), []

    @entrypoint(any_log)
    def main(given):
        starts.append(given)
        return flaky(given).result()

    assert (run.invoke(main, 0), starts) == ({"trail": ["done"]}, [0])


def test_tasks_graphs_and_entrypoints_call_each_other(run, any_log):
    inner = graph("START a", a=lambda s: {"count": double(s["count"]).result()}).compile()
    middle = entrypoint()(lambda state: {"count": inner.invoke(state)["count"] + 1})
    app = graph("START middle", middle=middle).compile(any_log)
    assert run.invoke(app, {"count": 5})["count"] == 11


def test_misuse_names_the_cure():
    with pytest.raises(RuntimeError, match="only inside a running node"):
        double(1)
    with pytest.raises(TypeError, match=r"write @entrypoint\(\), with parentheses"):
        entrypoint(lambda given: given)
    with pytest.raises(ValueError, match="Make it async"):
        task(timeout=1)(lambda: None)


def cached(log, calls, **policy):
    def price(state):
        calls.append(state["count"])
        return {"trail": [state["count"] * 10]}

    options = {"price": {"cache_policy": CachePolicy(**policy)}}
    return graph("START price", price=price, options=options).compile(log, cache=InMemoryCache())


def test_a_cached_node_runs_once_for_each_input_across_threads(run, any_log):
    app = cached(any_log, calls := [])
    trails = [run.invoke(app, {"count": n}, on(t))["trail"] for t, n in enumerate((1, 2, 1))]
    assert (trails, calls) == ([[10], [20], [10]], [1, 2])
    assert run.stream(app, {"count": 2}, on("streamed")) == [
        {"price": {"trail": [20]}, "__metadata__": {"cached": True}}
    ]
    app.clear_cache()
    run.invoke(app, {"count": 1})
    assert calls == [1, 2, 1]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [({"key_func": lambda state: state["count"] % 2}, [1, 2]), ({"ttl": 0}, [1, 3, 2, 1])],
)
def test_a_key_function_widens_and_a_ttl_ends_a_hit(run, policy, expected):
    app = cached(None, calls := [], **policy)
    for count in (1, 3, 2, 1):
        run.invoke(app, {"count": count})
    assert calls == expected


def test_a_cached_task_is_shared_by_runs(run):
    draw = task(cache_policy=CachePolicy())(lambda key, left=[3, 2, 1]: left.pop())
    main = entrypoint(cache=InMemoryCache())(lambda key: draw(key).result())
    assert [run.invoke(main, key) for key in "aba"] == [1, 2, 1]


def test_a_task_can_ignore_an_argument_that_cannot_be_stored(run, log):
    call = task(ignore=["function"])(lambda function: function())
    assert run.invoke(entrypoint(log)(lambda given: call(lambda: given).result()), 3) == 3


async def triple(number):
    return number * 3


@pytest.mark.parametrize(("work", "expected"), [(double, 4), (task(triple), 6)])
def test_a_blocking_call_works_under_a_running_event_loop_as_in_a_notebook(any_log, work, expected):
    main = entrypoint(any_log)(lambda number: work(number).result())

    async def cell():
        return main.invoke(2, THREAD)

    assert asyncio.run(cell()) == expected


def test_a_tasks_cache_can_be_cleared():
    cache, calls = InMemoryCache(), []
    one, other = (task(name=name, cache_policy=CachePolicy())(calls.append) for name in "ab")
    flow = entrypoint(cache=cache)(lambda _: [one("a").result(), other("b").result()])
    flow.invoke(0)
    one.clear_cache(cache)
    flow.invoke(0)
    asyncio.run(other.aclear_cache(cache))
    flow.invoke(0)
    assert calls == ["a", "b", "a", "b"]


@pytest.mark.parametrize("mode", ["updates", "tasks"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_tasks_chunk_comes_while_its_entrypoint_runs(is_async, mode, any_log):
    seen = threading.Event()
    first = task(name="first")(lambda: 1)
    flow = entrypoint(any_log)(lambda _: first().result() and seen.wait(PATIENCE))

    def note(chunk):
        if chunk == {"first": 1} or chunk.get("result") == {"__return__": 1}:
            seen.set()
        return chunk

    async def read():
        return [note(chunk) async for chunk in flow.astream(0, THREAD, stream_mode=mode)]

    chunks = (
        asyncio.run(read()) if is_async else map(note, flow.stream(0, THREAD, stream_mode=mode))
    )
    *_, last = chunks
    assert list(last.get("result", last).values()) == [True]

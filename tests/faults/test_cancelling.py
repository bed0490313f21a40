"""A run that is stopped says so, keeps what it finished, and leaves no thread or lock behind."""

import asyncio
import gc
import itertools
import sys
import time
from contextlib import aclosing, suppress

import pytest

import eventpregel
from eventpregel import START, EventLog, StateGraph, effect, get_stream_writer
from tests.faults.processes import in_new_interpreter
from tests.faults.shop import Shop
from tests.faults.support import (
    AT_ONCE,
    PATIENCE,
    State,
    T,
    Way,
    chain,
    ending,
    engine_threads,
    eventually,
    failing,
    fan,
    is_running,
    marker,
    on,
    soon,
    times,
)


def assert_let_go(log, status="cancelled"):
    assert (ending(log), is_running(log), engine_threads()) == (status, False, [])


def blocked(gate, ran):
    def slow(state):
        ran.append("slow")
        gate.hold()
        return {"items": ["slow"]}

    return slow


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("cancels", [1, 3])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_cancelling_keeps_finished_and_blocking_nodes(log, gate, nested, cancels, durability):
    ran, waits = [], [0, PATIENCE]

    async def waiting(state):
        await asyncio.sleep(waits.pop())
        return {"items": ["waiting"]}

    builder = fan(marker("quick", ran), blocked(gate, ran), waiting)
    builder.add_node("next", marker("next", ran)).add_edge("slow", "next")
    app = Way(True, nested).compile(builder, log)

    async def main():
        run = asyncio.create_task(app.ainvoke({}, T, durability=durability))
        await soon(lambda: len(ran) == 2 and len(waits) == 1)
        for _ in range(cancels):
            run.cancel()
            await asyncio.sleep(0.002)
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert_let_go(log)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert "next" not in ran
        return await app.ainvoke(None, T)

    assert asyncio.run(main())["items"] == ["quick", "slow", "waiting", "next"]
    assert sorted(ran) == ["next", "quick", "slow"]


class CancelAt:
    """Awaits a coroutine, and cancels it the `n`th time that it waits."""

    def __init__(self, n, coroutine):
        self._n, self._coroutine = n, coroutine

    def __await__(self):
        resume, value = self._coroutine.send, None
        for waits in itertools.count():
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            if waits == self._n:
                asyncio.current_task().cancel()
            try:
                resume, value = self._coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = self._coroutine.throw, error


@pytest.mark.parametrize("stream_mode", [None, "events"])
def test_cancelling_at_every_wait(tmp_path, stream_mode):
    async def cancel(n, app, log):
        with suppress(asyncio.CancelledError):
            await CancelAt(n, app.ainvoke({"value": 0}, T, stream_mode=stream_mode))
            assert not asyncio.current_task().cancelling(), "the cancellation was swallowed"
            return False
        assert (is_running(log), engine_threads()) == (False, [])
        assert ending(log) in ("cancelled", "paused") or not log.threads()
        return True

    for n in itertools.count():
        (folder := tmp_path / str(n)).mkdir()
        with EventLog() as log:
            shop = Shop(folder, rounds=1)
            app = shop.compile(log)
            if not asyncio.run(cancel(n, app, log)):
                break
            shop.check_stopped(log)
            shop.finish(Way(True), app)
            shop.check_done(log)
            assert len(shop.read("calls")) == 7, "a blocking call was made twice"
    assert n > 5


@pytest.mark.parametrize("mode", ["updates", "events"])
def test_closing_a_stream_after_any_chunk(flat, tmp_path, mode):
    async def take(app, n):
        async with aclosing(app.astream({"value": 0}, T, stream_mode=mode, subgraphs=True)) as s:
            return [await anext(s, None) for _ in range(n)][-1]

    for n in itertools.count(1, 1 if mode == "updates" else 3):
        (folder := tmp_path / str(n)).mkdir()
        with EventLog() as log:
            shop = Shop(folder, rounds=1)
            app = shop.compile(log)
            if flat.is_async:
                last = asyncio.run(take(app, n))
            else:
                stream = app.stream({"value": 0}, T, stream_mode=mode, subgraphs=True)
                last = [next(stream, None) for _ in range(n)][-1]
                stream.close()
            assert ending(log) in ("cancelled", "paused")
            assert not is_running(log)
            eventually(lambda: not engine_threads())
            shop.check_stopped(log)
            shop.finish(flat, app)
            shop.check_done(log)
            assert len(shop.read("calls")) == 7, "a blocking call was made twice"
        if last is None:
            break
    assert n > 5


def three_steps(log):
    return chain(marker("a"), marker("b"), marker("c")).compile(log)


def test_a_stream_that_is_dropped_frees_its_thread(log):
    app = three_steps(log)
    for _ in app.stream({}, T):
        break
    assert_let_go(log)
    assert app.invoke(None, T)["items"] == ["a", "b", "c"]


def test_a_stream_that_is_never_started_holds_nothing(log):
    app = three_steps(log)
    streams = app.stream({}, T), app.astream({}, T)
    assert app.invoke({}, T)["items"] == ["a", "b", "c"]
    del streams


@pytest.mark.parametrize("then", ["ainvoke", "aupdate_state"])
def test_a_thread_can_be_used_right_after_breaking_out_of_an_async_stream(log, then):
    app = three_steps(log)

    async def main():
        async for _ in app.astream({}, T):
            break
        if then == "aupdate_state":
            await app.aupdate_state(T, {"value": 1})
        return await app.ainvoke(None, T)

    assert asyncio.run(main())["items"] == ["a", "b", "c"]


def test_an_async_stream_left_open_ends_with_its_loop(log):
    app, kept = three_steps(log), []

    async def main():
        kept.append(app.astream({}, T))
        await anext(kept[0])

    asyncio.run(main())
    assert_let_go(log)


def test_a_stream_in_a_reference_cycle_is_ended_by_the_collector(log):
    cycle = [three_steps(log).stream({}, T)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert_let_go(log)


def exit_with_an_open_stream(path):
    global stream
    stream = fan(marker("a"), marker("b")).compile(EventLog(path)).stream({}, T)
    next(stream)


def test_a_process_can_exit_with_a_stream_open(path):
    assert in_new_interpreter(exit_with_an_open_stream, path).stderr == ""
    with EventLog(path) as log:
        assert fan(marker("a"), marker("b")).compile(log).invoke(None, T)["items"] == ["a", "b"]


def test_closing_a_stream_does_not_wait_out_a_retry_delay(way, log):
    def node(state):
        get_stream_writer()("trying")
        raise OSError

    app = way.compile(chain(node, retry_policy=AT_ONCE._replace(initial_interval=1000)), log)

    async def main():
        async with aclosing(app.astream({}, T, stream_mode="custom", subgraphs=True)) as stream:
            await anext(stream)

    if way.is_async:
        asyncio.run(main())
    else:
        next(app.stream({}, T, stream_mode="custom", subgraphs=True))
    assert_let_go(log)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_ctrl_c_in_a_node_keeps_the_steps_before_it(log, error, nested, durability):
    ran, fail = [], failing(error())
    builder = chain(marker("a", ran), lambda state: fail(), retry_policy=AT_ONCE)
    app = Way(False, nested).compile(builder, log)
    with pytest.raises(error):
        app.invoke({}, T, durability=durability)
    assert_let_go(log)
    assert (app.invoke(None, T)["items"], ran) == (["a"], ["a"])


def test_a_step_timeout_keeps_the_blocking_node_that_caused_it(way, log, bank):
    pay = effect(bank.pay)

    def slow(state):
        time.sleep(0.25)
        return {"out": pay(10)}

    with pytest.raises(TimeoutError, match="slow"):
        way.run(way.compile(fan(slow, marker("quick")), log, step_timeout=0.1), {})
    assert_let_go(log, "failed")
    result = way.run(way.compile(fan(slow, marker("quick")), log))
    assert (result, bank.calls) == ({"out": "receipt 1", "items": ["quick"]}, [10])


def test_a_step_timeout_stops_a_subgraph_at_its_next_step(flat, log):
    def tick(state):
        time.sleep(0.01)

    endless = chain(tick).add_conditional_edges("tick", lambda state: "tick").compile()
    builder = StateGraph(State).add_node("inner", endless).add_edge(START, "inner")
    with pytest.raises(TimeoutError, match="inner"):
        flat.run(builder.compile(log, step_timeout=0.05), {}, on(recursion_limit=10**6))
    assert_let_go(log, "failed")


def test_a_node_that_swallows_its_cancellation_does_not_keep_the_run_going(log):
    ran = []

    async def stubborn(state):
        ran.append("stubborn")
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)

    async def main():
        run = asyncio.create_task(chain(stubborn, marker("b", ran)).compile(log).ainvoke({}, T))
        await soon(lambda: ran)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    asyncio.run(main())
    assert_let_go(log)
    assert ran == ["stubborn"]


def test_a_subgraph_that_was_given_up_on_is_resumed_and_not_restarted(log, bank):
    pay, waits = effect(bank.pay), [0, PATIENCE]

    async def wait(state):
        await asyncio.sleep(waits.pop())

    inner = chain(lambda state: {"out": pay(10)}, wait).compile()

    async def node(state):
        call = asyncio.create_task(inner.ainvoke({}))
        await soon(lambda: len(waits) == 1 or call.done())
        if waits:
            call.cancel()
            raise OSError
        return await call

    async def patient(state):
        return await (inner.ainvoke({}) if bank.calls else node(state))

    result = asyncio.run(chain(patient, retry_policy=AT_ONCE).compile(log).ainvoke({}, T))
    assert result["out"] == "receipt 1"


class Interrupter:
    """Raises `KeyboardInterrupt` on entering the `n`th function of the engine on this thread.

    That is one of the places where Python looks for signals.
    """

    HOME = eventpregel.__path__[0]

    def __init__(self, n):
        self.left, self.where = n, None

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(self.HOME) and not self._is_finalizer(frame):
            self.left -= 1
            if self.left == -1:
                self.where = f"{frame.f_code.co_qualname} from {frame.f_back.f_code.co_qualname}"
                raise KeyboardInterrupt

    def _is_finalizer(self, frame):
        return frame.f_code.co_name == "release" and "Writer" not in frame.f_back.f_code.co_qualname


def interrupt_and_go_on(shop, log, interrupter):
    app, tracer = shop.compile(log), sys.gettrace()
    try:
        sys.settrace(interrupter)
        app.invoke({"value": 0}, T)
    except KeyboardInterrupt:
        # Still holding the traceback, as an interactive session does.
        assert not is_running(log), "the lock is held"
    finally:
        sys.settrace(tracer)
    eventually(lambda: not engine_threads())
    shop.check_stopped(log)
    shop.finish(Way(False), app)
    shop.check_done(log)


@pytest.mark.timeout(times(180, 1800))
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
def test_ctrl_c_anywhere_in_the_engine(tmp_path):
    faults = {}
    for n in itertools.count(0, times(29, 1)):
        (folder := tmp_path / str(n)).mkdir()
        interrupter = Interrupter(n)
        with EventLog() as log:
            try:
                interrupt_and_go_on(Shop(folder, rounds=1), log, interrupter)
            except Exception as error:
                faults[interrupter.where] = repr(error)
        if interrupter.where is None:
            break
    assert n > 500
    assert faults == {}

"""Many processes, threads and event loops on one log: a thread has one run at a time."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventpregel import (
    Command,
    EventLog,
    ThreadBusyError,
    UnknownInterruptError,
    effect,
    interrupt,
)
from tests.faults.processes import Child, children, needs_fork
from tests.faults.shop import Shop
from tests.faults.support import T, Way, chain, events, hashes, marker, on


def assert_busy(log, way):
    ran, before = [], hashes(log)
    app = chain(marker("intruder", ran)).compile(log)
    for use in (
        lambda: way.run(app, {}),
        lambda: way.run(app),
        lambda: way.run(app, Command(resume=True)),
        lambda: next(app.stream({}, T)),
        lambda: app.update_state(T, {"value": 1}),
        lambda: log.replace_result("t", 1),
        lambda: log.delete_thread("t"),
    ):
        with pytest.raises(ThreadBusyError, match="'t'"):
            use()
    assert (ran, hashes(log)) == ([], before)
    assert log.state("t")["items"] == []


def intrude(child, location, way):
    with EventLog(location) as log:
        assert_busy(log, way)


@needs_fork
def test_a_running_thread_refuses_every_other_writer_and_is_unharmed(flat, location, gate):
    with EventLog(location, fsync=False) as log, ThreadPoolExecutor(1) as pool:
        app = chain(lambda state: gate.hold(), marker("b")).compile(log)
        run = pool.submit(flat.run, app, {})
        try:
            gate.await_arrival()
            assert_busy(log, flat)
            intrude(None, location, flat)
            with Child(intrude, location, flat) as child:
                child.receive()
        finally:
            gate.open()
        assert run.result() == log.state("t") == {"items": ["b"]}


def test_a_node_that_edits_its_own_thread_gets_an_error_and_no_deadlock(way, log):
    app = way.compile(chain(lambda state: app.update_state(T, {"value": 1})), log)
    with pytest.raises(ThreadBusyError):
        way.run(app, {})


def test_a_deleted_thread_leaves_no_bytes_and_its_name_starts_afresh(flat, path):
    private = "born 1970-01-01 in Nowhere. "
    look_up = effect(lambda who: who * 2)
    builder = chain(lambda state: {"out": interrupt(look_up(state["value"]))})
    with EventLog(path, fsync=False) as log, EventLog(path, fsync=False) as other:
        app = builder.compile(log)
        flat.run(app, {"value": private * 1000})
        flat.run(app, {"value": "kept"}, on("kept"))
        log.fork("t", into="fork")
        flat.run(app, Command(resume=private), on("fork"))
        assert other.delete_thread("t", forks=True)
        assert not [file for file in path.parent.iterdir() if b"Nowhere" in file.read_bytes()]
        assert [event.name for event in log.deletions()] in (["t", "fork"], ["fork", "t"])
        assert app.get_state(T).values == {}
        with pytest.raises(UnknownInterruptError):
            flat.run(app, Command(resume=True))
        assert flat.run(app, {"value": "new"})["__interrupt__"][0].value == "newnew"
        assert log.verify().ok


def run_threads(number, location):
    with EventLog(location, fsync=False) as log:
        app = chain(marker("a"), marker("b")).compile(log)
        for n in range(50):
            Way(is_async=n % 10 == 0).run(app, {"value": (number, n)}, on(f"{number}-{n}"))


@needs_fork
def test_eight_processes_create_one_log_and_run_fifty_threads_each(location):
    with children(8, run_threads, location) as workers:
        for worker in workers:
            worker.receive(patience=150)
    with EventLog(location) as log:
        assert {name: log.state(name) for name in log.threads()} == {
            f"{number}-{n}": {"value": (number, n), "items": ["a", "b"]}
            for number in range(8)
            for n in range(50)
        }
        assert log.verify().ok


def counter(log):
    return chain(lambda state: {"value": state.get("value", 0) + 1}).compile(log)


def race(number, location):
    seen = []
    with EventLog(location, fsync=False) as log:
        app = counter(log)
        for _ in range(15):
            try:
                seen.append(app.invoke({}, T)["value"])
            except ThreadBusyError:
                seen.append("busy")
    return seen


@needs_fork
def test_eight_processes_race_for_one_thread_and_no_run_is_lost_or_doubled(location):
    with children(8, race, location) as workers:
        won = [value for worker in workers for value in worker.receive() if value != "busy"]
    assert sorted(won) == list(range(1, len(won) + 1))
    with EventLog(location) as log:
        assert log.state("t")["value"] == len(events(log, "run_started")) == len(won)
        assert log.verify().ok


def approval(shop, log):
    pay = effect(shop.call)
    return chain(lambda state: {"out": pay("t", interrupt("pay?"))}).compile(log)


def approve(number, shop, location, question):
    with EventLog(location, fsync=False) as log:
        try:
            return approval(shop, log).invoke(Command(resume={question: number}), T)["out"]
        except (ThreadBusyError, UnknownInterruptError):
            return None


@needs_fork
def test_of_eight_approvals_at_once_exactly_one_pays(location, tmp_path):
    shop = Shop(tmp_path)
    with EventLog(location) as log:
        [question] = approval(shop, log).invoke({}, T)["__interrupt__"]
    with children(8, approve, shop, location, question.id) as workers:
        [winner] = {worker.receive() for worker in workers} - {None}
    assert [what for _, what, _ in shop.read("calls")] == [str(winner)]


def test_threads_and_event_loops_share_one_log(location, tmp_path):
    shop = Shop(tmp_path, rounds=1)
    with EventLog(location, fsync=False) as log, ThreadPoolExecutor(6) as pool:
        app = shop.compile(log)
        list(pool.map(lambda n: shop.finish(Way(is_async=n % 2), app, f"t{n}"), range(12)))
        for n in range(12):
            shop.check_done(log, f"t{n}")
    assert len(shop.read("calls")) == 12 * 7


def test_a_reader_always_sees_a_state_that_the_thread_had(location, tmp_path):
    shop = Shop(tmp_path, rounds=3, padding=9000)
    with EventLog(location, fsync=False) as log, ThreadPoolExecutor(1) as pool:
        app, expected = shop.compile(log), shop.expected()["items"]
        app.invoke({"value": 0}, T)
        run = pool.submit(shop.finish, Way(False), app)
        for n in range(10**6):
            app.get_state(T, subgraphs=True)
            items = log.state(log.fork("t", into=f"fork{n}"))["items"]
            assert items == expected[: len(items)]
            if run.done():
                break
        assert run.result() == shop.expected()


def use_inherited(number, shop, app):
    shop.finish(Way(is_async=number % 2), app, f"child{number}")
    app.checkpointer.close()


@needs_fork
def test_forked_workers_use_the_log_that_they_inherit(location, tmp_path):
    shop = Shop(tmp_path, rounds=1)
    with EventLog(location, fsync=False) as log:
        app = shop.compile(log)
        shop.finish(Way(True), app, "before")
        with children(3, use_inherited, shop, app) as workers:
            shop.finish(Way(False), app, "during")
            for worker in workers:
                worker.receive()
        shop.finish(Way(True), app, "after")
        assert len(log.threads()) == 6
        for thread in log.threads():
            shop.check_done(log, thread)
    assert set(Counter(key for *_, key in shop.read("calls")).values()) == {1}


@needs_fork
def test_a_process_forked_inside_a_node_cannot_write_its_parents_thread(location, bank):
    pay = effect(bank.pay)

    def in_child(child):
        with pytest.raises(Exception, match=r"thread 't'|forked"):
            pay(20)
        return bank.calls

    def node(state):
        with Child(in_child) as child:
            return {"out": (child.receive(), pay(10))}

    with EventLog(location, fsync=False) as log:
        assert chain(node).compile(log).invoke({}, T)["out"] == ([], "receipt 1")
        assert log.verify().ok


def test_hundreds_of_async_runs_at_once(path):
    async def main(app):
        everyone = asyncio.Barrier(300)
        return await asyncio.gather(*(app.ainvoke({}, on(n), context=everyone) for n in range(300)))

    async def meet(state, runtime):
        await runtime.context.wait()
        return {"out": "met"}

    with EventLog(path, fsync=False) as log:
        results = asyncio.run(main(chain(meet).compile(log)))
    assert results == [{"out": "met", "items": []}] * 300

"""`app.recover()` finishes the runs whose process died, and touches nothing else."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from eventpregel import CorruptLogError, EventLog, effect, interrupt
from tests.faults.processes import Child, children, needs_fork
from tests.faults.shop import Shop
from tests.faults.support import (
    Crash,
    chain,
    events,
    eventually,
    hashes,
    is_running,
    marker,
    on,
    prefixes,
)

pytestmark = needs_fork


def work(state, runtime):
    """Does whatever the run's context says."""
    if runtime.context:
        runtime.context()
    return {"items": ["work"]}


def graph(*after):
    return chain(marker("first"), work, *after)


def die_in(location, builder, threads, config=None, name=None, **arguments):
    """Leave each of these threads as a process does that is killed inside `work`."""

    def main(child):
        app = builder.compile(EventLog(location), name=name)
        everyone = threading.Barrier(len(threads) + 1)

        def hang():
            everyone.wait()
            threading.Event().wait()

        for thread in threads:
            call = {"input": {}, "config": on(thread, **config or {}), "context": hang, **arguments}
            threading.Thread(target=app.invoke, kwargs=call).start()
        everyone.wait()
        child.send("stuck")
        child.receive()

    with Child(main) as child:
        child.receive()
    with EventLog(location) as log:
        eventually(lambda: not any(is_running(log, name) for name in threads))


def outcomes(recoveries):
    return {each.thread: each.status for each in recoveries}


def throw(error):
    raise error


def test_only_dead_runs_are_taken_up(location, gate):
    die_in(location, graph(), ["dead", "dead too"])
    with EventLog(location, fsync=False) as log, ThreadPoolExecutor(1) as pool:
        app = graph().compile(log)
        app.invoke({}, on("done"))
        app.invoke({}, on("at a breakpoint"), interrupt_before=["work"])
        app.invoke({}, on("asking"), context=lambda: interrupt("go on?"))
        app.update_state(on("only edited"), {"value": 1})
        for name, error in ("failed", OSError()), ("cancelled", Crash()):
            with suppress(OSError, Crash):
                app.invoke({}, on(name), context=lambda error=error: throw(error))
        log.fork("done", at=events(log, "step_planned", "done")[-1].offset, into="a fork")
        live = pool.submit(app.invoke, {}, on("live"), context=gate.hold)
        gate.await_arrival()
        before = {name: hashes(log, name) for name in log.threads() if "dead" not in name}
        recovered = outcomes(app.recover())
        after = {name: hashes(log, name) for name in before}
        gate.open()
        assert [name for name in recovered if recovered[name] != "skipped"] == ["dead", "dead too"]
        assert after == before
        assert log.state("dead") == live.result() == {"items": ["first", "work"]}
        assert "dead" not in outcomes(app.recover())


def test_each_outcome_is_reported_and_one_failure_stops_no_other(path):
    def last(state, config):
        match config["configurable"]["thread_id"]:
            case "fails":
                raise OSError("down")
            case "asks":
                interrupt("go on?")

    die_in(path, graph(last), ["asks", "ends", "fails"])
    with EventLog(path, fsync=False) as log:
        app = graph(last).compile(log)
        recoveries = app.recover()
        assert outcomes(recoveries) == {"asks": "paused", "ends": "done", "fails": "failed"}
        assert str(recoveries[2].error) == "down"
        assert app.recover() == []


def test_a_recovered_run_keeps_its_breakpoints(path):
    ran = []
    die_in(path, graph(marker("pay")), ["t"], interrupt_before=["pay"])
    with EventLog(path, fsync=False) as log:
        assert outcomes(graph(marker("pay", ran)).compile(log).recover()) == {"t": "paused"}
    assert ran == []


def test_a_recovered_run_keeps_its_limit(path):
    steps = [marker(f"step {n}") for n in range(30)]
    die_in(path, graph(*steps), ["t"], {"recursion_limit": 40})
    with EventLog(path, fsync=False) as log:
        assert outcomes(graph(*steps).compile(log).recover()) == {"t": "done"}


def test_the_dead_run_of_another_graph_is_left_for_that_graph(path):
    die_in(path, graph(), ["t"])
    with EventLog(path, fsync=False) as log:
        before = hashes(log)
        assert outcomes(chain(marker("other")).compile(log).recover()) == {"t": "skipped"}
        assert hashes(log) == before
        assert outcomes(graph().compile(log).recover()) == {"t": "done"}


def test_only_a_name_lets_a_larger_graph_take_up_a_run(path):
    die_in(path, graph(), ["unnamed"])
    die_in(path, graph(), ["named"], name="support")
    ran = []
    with EventLog(path, fsync=False) as log:
        larger, left = graph(marker("charge", ran)), {"named": "skipped", "unnamed": "skipped"}
        for name in None, "billing":
            assert outcomes(larger.compile(log, name=name).recover()) == left
        assert ran == []
        assert outcomes(larger.compile(log, name="support").recover()) == left | {"named": "done"}


def test_a_damaged_thread_holds_up_no_other(path):
    die_in(path, graph(), ["a", "b", "c"])
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "DROP TRIGGER events_no_update; UPDATE events SET at = 'x' WHERE thread = 'b'"
        )
    with EventLog(path, fsync=False) as log:
        recoveries = graph().compile(log).recover()
    assert outcomes(recoveries) == {"a": "done", "b": "failed", "c": "done"}
    assert isinstance(recoveries[1].error, CorruptLogError)


def test_the_ancestry_of_an_imported_fork_is_never_run_even_once_the_fork_is_gone(log, tmp_path):
    ran = []
    builder = graph(marker("pay", ran))
    builder.compile(log).invoke({}, on("order"))
    log.fork("order", at=events(log, "step_planned", "order")[-1].offset, into="what-if")
    log.export("what-if", tmp_path / "what-if.jsonl")
    with EventLog() as other:
        other.load(tmp_path / "what-if.jsonl")
        app = builder.compile(other)
        assert outcomes(app.recover()) == {"order": "skipped"}
        other.delete_thread("what-if")
        [recovery] = app.recover()
    assert (recovery.status, len(ran)) == ("skipped", 1)
    assert "Fork 'what-if' went on" in str(recovery.error)


def test_a_config_cannot_pick_a_thread(log):
    with pytest.raises(ValueError, match=r"cannot have a thread_id.*invoke"):
        graph().compile(log).recover(config=on("t"))


def test_an_async_graph_is_recovered_from_inside_an_event_loop(path):
    async def last(state):
        return {"out": "async"}

    async def main(app):
        return app.recover()

    die_in(path, graph(last), ["t"])
    with EventLog(path, fsync=False) as log:
        assert outcomes(asyncio.run(main(graph(last).compile(log)))) == {"t": "done"}


def test_recovering_any_prefix_stops_where_the_run_did(way, log, bank):
    pay = effect(bank.pay)
    builder = chain(marker("first"), lambda state: pay(10) and None)
    stops = {"interrupt_before": ["<lambda>"]}
    way.run(way.compile(builder, log, **stops), {})
    for cut in prefixes(log):
        way.compile(builder, cut, **stops).recover()
        assert bank.calls == [], f"it passed the breakpoint after {list(cut.events('t'))}"


def test_a_run_that_another_process_recovered_meanwhile_is_left_at_its_breakpoint(path, gate):
    """More runs died than one call takes up at once, so that the rest wait their turn."""
    names, paid, held = [f"t{n:02}" for n in range(70)], [], []
    builder = graph(marker("pay", paid))
    die_in(path, builder, names, interrupt_before=["pay"])
    with EventLog(path, fsync=False) as log, ThreadPoolExecutor(1) as pool:
        app = builder.compile(log)
        slow = pool.submit(app.recover, context=lambda: held.append(True) or gate.hold())
        eventually(lambda: len(held) >= 64)
        quick = app.recover()
        gate.open()
        assert sorted(each.thread for each in (*quick, *slow.result())) == names
    assert paid == []


def recover(number, location, shop):
    with EventLog(location, fsync=False) as log:
        app = graph(lambda state, config: shop.note("last", config["configurable"]["thread_id"]))
        return outcomes(app.compile(log).recover())


def test_four_processes_at_once_recover_each_run_once(location, tmp_path):
    names, shop = [f"t{n:02}" for n in range(20)], Shop(tmp_path)
    die_in(location, graph(lambda state: None), names)
    with children(4, recover, location, shop) as workers:
        claimed = [pair for worker in workers for pair in worker.receive().items()]
    assert sorted(claimed) == [(name, "done") for name in names]
    assert sorted(name for [name] in shop.read("last")) == names

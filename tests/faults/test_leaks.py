"""A process that runs for ever keeps a flat count of objects, threads and descriptors."""

import asyncio
import gc
import os
import sys
import threading
from contextlib import suppress

import attrs
import pytest

from eventpregel import Command, EventLog, effect, interrupt, task
from eventpregel.log.eventlog import repository_of
from tests.faults.processes import Child, needs_fork
from tests.faults.support import chain, eventually, fan, marker, on

pytestmark = needs_fork


def usage():
    eventually(lambda: threading.active_count() == 1)
    gc.collect()
    return sys.getallocatedblocks(), len(os.listdir("/dev/fd"))


def rounds_of_runs(log):
    """A function that makes 50 runs, each round on new threads, and ends some in every way."""
    plain = chain(marker("a")).compile(log)
    double = task(effect(lambda n: 2 * n, name="double"))
    asking = fan(lambda state: {"out": interrupt(double(1).result())}, marker("b")).compile(log)
    nested = chain(lambda state: inner.invoke({})).compile(log)
    inner = chain(lambda state: 1 / 0).compile()

    def run(number):
        asking.invoke({}, on(f"ask{number}"))
        asyncio.run(asking.ainvoke(Command(resume=1), on(f"ask{number}")))
        next(plain.stream({}, on(f"close{number}"), stream_mode="events"))
        with suppress(ZeroDivisionError):
            nested.invoke({}, on(f"fail{number}"))
        for n in range(46):
            plain.invoke({}, on(f"{number}-{n}"))

    return run


def measure(child, path):
    gc.freeze()
    with EventLog(path, fsync=False) as log:
        run, readings = rounds_of_runs(log), []
        for start, stop in (0, 40), (40, 200):  # The first 2,000 runs fill the bounded caches.
            for number in range(start, stop):
                run(number)
            readings.append(usage())
    return readings


def test_ten_thousand_runs(path):
    with Child(measure, path) as child:
        (blocks, descriptors), (blocks_after, descriptors_after) = child.receive(patience=170)
    print(f"{blocks_after - blocks} more blocks after 8,000 more runs")
    assert descriptors_after == descriptors
    assert blocks_after - blocks < 2000


@pytest.mark.parametrize("ending", ["kept", "cleared", "in a subgraph"])
def test_a_warm_thread_is_charged_for_its_last_runs_lists_and_keeps_no_others(log, ending):
    def pages(state):
        return {"value": [{"page": f"{number:10000}"} for number in range(50)]}

    def read(state):
        return {"out": len(state["value"])}

    def last(state):
        return read(state) | ({} if ending == "kept" else {"value": None})

    builder = chain(pages, read, last)
    if ending == "in a subgraph":
        inner = builder.compile()
        builder = chain(lambda state: inner.invoke({}))
    assert builder.compile(log).invoke({}, on("t"))["out"] == 50
    warm = repository_of(log).latest("t")
    assert warm.weight() - attrs.evolve(warm, lists=()).weight() > 350_000
    chain(lambda state: {"value": None}).compile(log).invoke({"value": None}, on("t"))
    assert not repository_of(log).latest("t").lists


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_logs_that_come_and_go(path, close):
    def measure(child):
        gc.freeze()
        readings = []
        for n in range(40):
            log = EventLog(path, fsync=False)
            asyncio.run(chain(marker("a")).compile(log).ainvoke({}, on(n)))
            if close:
                log.close()
            del log
            if n in (9, 39):
                readings.append(usage()[1])
        return readings

    with Child(measure) as child:
        before, after = child.receive()
    assert after == before

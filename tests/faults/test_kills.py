"""A process is killed, or gets Ctrl-C, at a random moment. The next one finishes its run."""

import gc
import os
import random
import signal
import sqlite3
import struct
import time
from collections import Counter
from contextlib import closing

import pytest

from eventpregel import EventLog, effect
from tests.faults.processes import Child, needs_fork
from tests.faults.shop import Shop
from tests.faults.support import (
    PATIENCE,
    Bank,
    Gate,
    T,
    Way,
    chain,
    ending,
    engine_threads,
    eventually,
    fan,
    is_running,
    marker,
    times,
)

pytestmark = [needs_fork, pytest.mark.timeout(times(180, 1800))]


def work(child, shop, location, way, thread, durability):
    with EventLog(location) as log:
        app = shop.compile(log)
        child.send("ready")
        shop.finish(way, app, thread, durability=durability)


def await_progress(shop, log_size, child):
    """Wait for a random amount of work and a random pause, so that any machine's speed will do."""
    target = log_size + random.randrange(8)
    eventually(lambda: len(shop.read("nodes")) >= target or child.has_spoken())
    time.sleep(random.uniform(0, 0.004))


def test_sigkill_at_random_moments_loses_and_repeats_nothing(location, tmp_path):
    kills, threads, endings = times(8, 500), 0, Counter()
    while endings[None] < kills:
        thread, threads = f"t{threads}", threads + 1
        (folder := tmp_path / thread).mkdir()
        shop, is_done = Shop(folder, padding=5000), False
        while not is_done:  # Each process but the first is killed while it recovers.
            way = Way(is_async=random.random() < 0.5)
            durability = random.choice(["sync", "sync", "async", "exit"])
            so_far = len(shop.read("nodes"))
            with Child(work, shop, location, way, thread, durability) as child:
                child.receive()
                await_progress(shop, so_far, child)
                is_done = child.has_spoken() and child.receive() is None
            with EventLog(location) as log:
                eventually(lambda: not is_running(log, thread))  # noqa: B023
                shop.check_stopped(log, thread)
                endings[ending(log, thread)] += 1
                if is_done:
                    shop.check_done(log, thread)
    print(f"{endings[None]} kills in mid-run, over {threads} threads")


def test_sigkill_while_a_log_is_created_leaves_one_that_opens(tmp_path):
    def create(child, shop, path):
        child.send("ready")
        work(child, shop, path, Way(False), "t", "sync")

    for trial in range(times(5, 100)):
        (folder := tmp_path / str(trial)).mkdir()
        shop, path = Shop(folder, rounds=1), folder / "log.db"
        with Child(create, shop, path) as child:
            child.receive()
            eventually(path.exists)
            time.sleep(random.uniform(0, 0.01))
        with EventLog(path, fsync=False) as log:
            shop.finish(Way(False), shop.compile(log))
            shop.check_done(log)


def test_a_log_opens_after_a_kill_while_it_turned_on_its_wal(tmp_path):
    path = tmp_path / "log.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    # A rollback journal that says: there were no pages before. sqlite.org/fileformat.html
    header = bytes.fromhex("d9d505f920a163d7") + struct.pack(">5I", 0, 1, 0, 512, 4096)
    (tmp_path / "log.db-journal").write_bytes(header.ljust(512, b"\0"))
    with EventLog(path, fsync=False, timeout=1) as log:
        assert log.verify().ok


def survive_ctrl_c(child, shop, path, way):
    """Takes one Ctrl-C during its run, and then goes on with the same objects."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.freeze()
    with EventLog(path, fsync=False) as log:
        app = shop.compile(log)
        try:
            child.send("ready")
            shop.finish(way, app)
            child.send("too late")
            time.sleep(60)
        except (KeyboardInterrupt, RuntimeError) as error:
            # Still holding the traceback, as an interactive session does.
            stopped = ending(log)
            if isinstance(error, RuntimeError):
                # What Python makes of a Ctrl-C that lands inside `threading.Condition.wait`.
                assert isinstance(error.__context__, KeyboardInterrupt)  # noqa: PT017
                assert "lock" in str(error)  # noqa: PT017
                stopped = "garbled"
            shop.check_stopped(log)
            shop.finish(way, app)
        shop.check_done(log)
        eventually(lambda: not engine_threads())
        return stopped


def test_ctrl_c_at_random_moments_leaves_a_process_that_can_go_on(flat, tmp_path):
    endings = Counter()
    for trial in range(times(8, 200)):
        (folder := tmp_path / str(trial)).mkdir()
        shop = Shop(folder)
        with Child(survive_ctrl_c, shop, folder / "log.db", flat) as child:
            child.receive()
            await_progress(shop, 1, child)
            child.signal(signal.SIGINT)
            while (stopped := child.receive()) == "too late":
                # Python drops a KeyboardInterrupt that lands in a finalizer or a weakref callback.
                if not child.has_spoken(within=10):
                    child.signal(signal.SIGINT)
        endings[stopped] += 1
    print(endings)
    assert endings["cancelled"]
    assert not endings["failed"]


def wait_for_ctrl_c(child, path, way):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pay = effect(lambda: child.send("paying") or child.receive())
    with EventLog(path, fsync=False) as log:
        app = way.compile(fan(lambda state: {"out": pay()}, marker("quick")), log)
        with pytest.raises(KeyboardInterrupt):
            way.run(app, {})
        assert (ending(log), is_running(log), engine_threads()) == ("cancelled", False, [])
        return way.run(app)["out"]


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_waits_for_a_blocking_call_on_another_thread(path, is_async):
    with Child(wait_for_ctrl_c, path, Way(is_async)) as child:
        assert child.receive() == "paying"
        child.signal(signal.SIGINT)
        time.sleep(0.05)
        child.send("receipt")
        assert child.receive() == "receipt"


def fork_and_hang(child, location, release):
    def node(state):
        if not os.fork():  # Such as a worker of a multiprocessing pool.
            child.send("forked")
            eventually(release.exists)
            os._exit(0)
        time.sleep(PATIENCE)

    chain(node).compile(EventLog(location)).invoke({}, T)


def test_a_lock_dies_with_its_process_although_a_child_lives_on(location, tmp_path):
    release = tmp_path / "release"
    with Child(fork_and_hang, location, release) as child, EventLog(location) as log:
        try:
            child.receive()
            child.signal(signal.SIGKILL)
            eventually(lambda: not is_running(log), patience=PATIENCE / 3)
        finally:
            release.touch()


def give_up_on_a_blocking_node(child, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gate, bank = Gate(), Bank()
    pay = effect(bank.pay)

    def slow(state):
        if not gate.reached.is_set():
            child.send("blocked")
            gate.hold()
        return {"out": pay(10)}

    with EventLog(path, fsync=False) as log:
        app = fan(slow, marker("quick")).compile(log)
        with pytest.raises(KeyboardInterrupt):
            app.invoke({}, T)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        result = app.invoke(None, T)
        gate.open()
        eventually(lambda: not engine_threads())
        return result["out"], bank.calls, ending(log), log.verify().ok


def test_a_second_ctrl_c_gives_up_and_the_node_left_behind_can_call_nothing(path):
    with Child(give_up_on_a_blocking_node, path) as child:
        assert child.receive() == "blocked"
        for _ in range(100):  # Two signals that come close together count as one.
            child.signal(signal.SIGINT)
            if child.has_spoken(within=0.2):
                break
        assert child.receive() == ("receipt 1", [10], "done", True)

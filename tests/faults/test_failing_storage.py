"""The log fails under a run: the error is clear, nothing runs unlogged, and the process goes on."""

import asyncio
import itertools
import sqlite3
from contextlib import closing, contextmanager, suppress

import pytest

from eventpregel import Command, EventLog, LogBusyError, LogError, effect, interrupt
from tests.faults.processes import Child, needs_fork
from tests.faults.shop import Shop
from tests.faults.support import (
    AT_ONCE,
    T,
    chain,
    engine_threads,
    eventually,
    hashes,
    is_running,
    marker,
    on,
    soon,
)
from tests.support import database_of


@contextmanager
def failing_commit(log, n, manner):
    """Fail the `n`th commit. Gives a list that is not empty once that has happened."""
    database, count, failed = database_of(log), itertools.count(), []
    write = database.write

    def faulty(batches):
        number = next(count)
        if number < n or (number > n and manner != "from then on"):
            return write(batches)
        if manner == "after it landed":
            write(batches)
        failed.append(number)
        raise LogError("the disk has failed")

    database.write = faulty
    try:
        yield failed
    finally:
        del database.write


@pytest.mark.parametrize(
    ("manner", "durability"),
    [("once", "sync"), ("once", "async"), ("from then on", "sync"), ("after it landed", "exit")],
)
def test_failing_the_nth_commit_for_every_n(flat, tmp_path, manner, durability):
    for n in itertools.count():
        (folder := tmp_path / str(n)).mkdir()
        with EventLog() as log:
            shop = Shop(folder, rounds=1)
            app = shop.compile(log)
            with failing_commit(log, n, manner) as failed:
                try:
                    shop.finish(flat, app, durability=durability)
                except LogError as error:
                    assert "disk has failed" in str(error) or manner == "after it landed"  # noqa: PT017
                else:
                    shop.check_done(log)  # Batches that shared the commit were written singly.
            assert not is_running(log)
            eventually(lambda: not engine_threads())
            shop.check_stopped(log)
            shop.finish(flat, app)
            shop.check_done(log)
        if not failed:
            break
    assert n > 8


def test_no_node_can_catch_retry_or_handle_its_way_past_a_failed_commit(way, bank):
    pay, handled = effect(bank.pay), []

    def node(state):
        for amount in (10, 20):
            with suppress(Exception):
                pay(amount)

    builder = chain(
        node, marker("later", handled), retry_policy=AT_ONCE, error_handler=handled.append
    )
    for n in (1, 2):
        with EventLog() as log, failing_commit(log, n, "once"), pytest.raises(LogError):
            way.run(way.compile(builder, log), {})
    assert 20 not in bank.calls
    assert handled == []


def test_a_failed_edit_fork_or_answer_changes_nothing(flat, log):
    app = chain(lambda state: {"out": interrupt("go on?")}).compile(log)
    flat.run(app, {"value": 1})
    before = hashes(log)
    for use in (
        lambda: app.update_state(T, {"value": 2}),
        lambda: log.fork("t", into="fork"),
        lambda: flat.run(app, Command(resume="lost")),
    ):
        with failing_commit(log, 0, "once"), pytest.raises(LogError, match="disk has failed"):
            use()
        assert (hashes(log), log.threads()) == (before, ["t"])
    assert flat.run(app, Command(resume="yes")) == {"value": 1, "out": "yes", "items": []}


def limit_pages(log, spare):
    with database_of(log).transaction() as execute:
        [(pages,)] = execute("PRAGMA page_count")
        execute(f"PRAGMA max_page_count = {pages + spare}")


@pytest.mark.parametrize("spare", [0, 2, 5, 9])
def test_a_full_disk_stops_the_run_until_there_is_room(flat, path, spare):
    shop = Shop(path.parent, padding=20_000)
    with EventLog(path, fsync=False) as log:
        app = shop.compile(log)
        limit_pages(log, spare)
        for _ in range(2):
            with pytest.raises(LogError, match="disk is full"):
                shop.finish(flat, app)
            shop.check_stopped(log)
        limit_pages(log, 10**6)
        shop.finish(flat, app)
        shop.check_done(log)


def run_out_of_file_space(child, way, path):
    import resource
    import signal

    shop = Shop(path.parent, padding=20_000)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with EventLog(path, fsync=False) as log:
        app = shop.compile(log)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
        with pytest.raises(LogError, match="space"):
            shop.finish(way, app)
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        shop.check_stopped(log)
        shop.finish(way, app)
        shop.check_done(log)


@needs_fork
def test_a_write_that_the_system_cuts_short_stops_the_run_until_there_is_room(flat, path):
    with Child(run_out_of_file_space, flat, path) as child:
        child.receive()


def hold_write_lock(child, path):
    while child.receive():
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            child.send("held")
            child.receive()
        child.send("free")


def tell(child, message):
    child.send(message)
    return child.receive()


@needs_fork
@pytest.mark.parametrize("when", ["before the run", "in mid-run"])
def test_a_foreign_write_lock_times_out_and_no_node_runs_unlogged(way, path, when):
    ran = []
    with Child(hold_write_lock, path) as child, EventLog(path, timeout=0.05) as log:

        def first(state):
            if not ran and when == "in mid-run":
                tell(child, "hold")
            ran.append("first")

        app = way.compile(chain(first, marker("second", ran)), log)
        if when == "before the run":
            tell(child, "hold")
        with pytest.raises(LogBusyError, match=r"0\.05 s"):
            way.run(app, {})
        assert ran == ([] if when == "before the run" else ["first"])
        tell(child, "let go")
        assert way.run(app, None if ran else {})["items"] == ["second"]


@needs_fork
def test_waiting_for_the_write_lock_does_not_block_the_event_loop(path):
    async def main(app):
        runs = [asyncio.create_task(app.ainvoke({}, on(n))) for n in range(3)]
        await soon(lambda: all(is_running(log, str(n)) for n in range(3)))
        await asyncio.sleep(0.02)
        assert not any(run.done() for run in runs)
        tell(child, "let go")
        return await asyncio.gather(*runs)

    with Child(hold_write_lock, path) as child, EventLog(path) as log:
        tell(child, "hold")
        assert asyncio.run(main(chain(marker("a")).compile(log))) == [{"items": ["a"]}] * 3


def test_closing_the_log_under_a_run_stops_it(way, path):
    ran, log = [], EventLog(path, fsync=False)
    with pytest.raises(LogError, match="closed"):
        way.run(way.compile(chain(lambda state: log.close(), marker("b", ran)), log), {})
    assert ran == []
    with EventLog(path, fsync=False) as again:
        app = way.compile(chain(lambda state: None, marker("b")), again)
        assert way.run(app)["items"] == ["b"]

"""Waiting for the database holds up neither an event loop nor Ctrl-C."""

import asyncio
import signal
import sqlite3
import traceback
from contextlib import aclosing, closing, contextmanager
from pathlib import Path

import pytest

from eventpregel import Command, EventLog, LogBusyError, LogStore, effect, interrupt
from eventpregel.log import patience
from tests.faults.processes import Child, needs_fork
from tests.faults.support import (
    PATIENCE,
    T,
    chain,
    ending,
    eventually,
    is_running,
    marker,
    on,
    soon,
)
from tests.support import database_of


@pytest.fixture
def on_the_loop(postgres_url, monkeypatch):
    """The stack of each wait for the server that was made on an event loop's thread."""
    import psycopg

    stacks, wait = [], psycopg.Connection.wait

    def watched(*arguments, **options):
        if asyncio._get_running_loop():
            stacks.append("".join(traceback.format_stack(limit=14)))
        return wait(*arguments, **options)

    monkeypatch.setattr(psycopg.Connection, "wait", watched)
    return stacks


@effect(at_most_once=True)
async def reserve(key):
    return key


async def remember(state, runtime):
    await runtime.store.aput(("notes",), "key", {"text": await reserve("a")})
    return {"value": (await runtime.store.aget(("notes",), "key")).value}


async def ask(state):
    return {"out": interrupt("Go on?")}


@pytest.mark.parametrize("way", ["async", "async subgraph"], indirect=True)
def test_no_async_method_waits_for_the_server_on_the_loop(way, postgres_url, on_the_loop):
    async def main(app, log):
        await app.ainvoke({}, T)
        await asyncio.to_thread(log.fork, "t", into="fork")
        await app.aupdate_state(on("fork"), {"value": 1})
        await app.ainvoke(Command(resume="no"), on("fork"))
        assert (await app.ainvoke(Command(resume="yes"), T))["out"] == "yes"
        for recording in (log, postgres_url):
            assert (await app.areplay(recording, "t")).ok
        history = [each async for each in app.aget_state_history(T)]
        await app.ainvoke(None, history[-2].config, durability="exit")
        await app.aget_state(T, subgraphs=True)
        async with aclosing(app.astream({}, on("left"), stream_mode="values")) as stream:
            await anext(stream)
        with pytest.raises(ZeroDivisionError):
            await way.compile(chain(lambda state: 1 / 0), log).ainvoke({}, on("failed"))
        assert on_the_loop == []
        database_of(log).head("t")
        assert len(on_the_loop) == 1  # The watch works.

    with EventLog(postgres_url) as log:
        asyncio.run(main(way.compile(chain(remember, ask), log, store=LogStore(log)), log))
        assert not any(is_running(log, thread) for thread in log.threads())


def test_a_run_cancelled_again_and_again_ends_off_the_loop(postgres_url, on_the_loop):
    reached = []

    async def hang(state):
        reached.append(True)
        await asyncio.Event().wait()

    async def main(app):
        run = asyncio.create_task(app.ainvoke({}, T))
        await soon(lambda: reached)
        async with asyncio.timeout(PATIENCE):
            while run.cancel():
                await asyncio.sleep(0)
        assert run.cancelled()

    with EventLog(postgres_url) as log:
        asyncio.run(main(chain(hang).compile(log)))
        assert (ending(log), is_running(log), on_the_loop) == ("cancelled", False, [])


@contextmanager
def locked(location):
    """As by a long `VACUUM`. Gives a function that waits until a child's write is held up."""
    if isinstance(location, Path):
        with closing(sqlite3.connect(location, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield lambda child: child.receive()
    else:
        import psycopg

        with psycopg.connect(location) as other:
            other.execute("LOCK TABLE events")
            waiting = "SELECT FROM pg_locks WHERE NOT granted"
            yield lambda _: eventually(lambda: other.execute(waiting).rowcount)


def run_until_interrupted(child, way, location, slice_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    patience.GRACE = 0.05
    has_run_out = patience.has_run_out

    def announce():
        patience.has_run_out = has_run_out
        child.send("waiting")

    if isinstance(location, Path):
        patience.has_run_out = announce
    else:
        from eventpregel.log.postgres import client

        client.LOCK_SLICE = slice_

    def first(state):
        child.send("lock it")
        child.receive()
        effect(lambda: None, name="call")()

    log = EventLog(location, timeout=10 * PATIENCE)
    with pytest.raises(KeyboardInterrupt), log:
        way.run(way.compile(chain(first, marker("second")), log), {})
    return "interrupted"


@needs_fork
def test_ctrl_c_does_not_wait_for_a_locked_log(way, location):
    with Child(run_until_interrupted, way, location, 0.05) as child:
        child.receive()
        with locked(location) as await_write:
            child.send("locked")
            await_write(child)
            child.signal(signal.SIGINT)
            assert child.receive() == "interrupted"
    with EventLog(location) as log:
        app = way.compile(chain(marker("first"), marker("second")), log)
        assert way.run(app)["items"][-1] == "second"
        assert log.verify().ok


@needs_fork
@pytest.mark.parametrize("way", ["sync"], indirect=True)
def test_ctrl_c_cancels_an_insert_that_would_never_return(way, postgres_server, postgres_url):
    waiting = "SELECT query FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with Child(run_until_interrupted, way, postgres_url, 10 * PATIENCE) as child:
        child.receive()
        with locked(postgres_url) as await_write:
            child.send("locked")
            await_write(child)
            assert "INSERT" in str(postgres_server.sql(waiting))
            child.signal(signal.SIGINT)
            eventually(lambda: "INSERT" not in str(postgres_server.sql(waiting)))
        assert child.receive() == "interrupted"
    with EventLog(postgres_url) as log:
        assert ending(log) == "cancelled"


def test_a_run_that_is_not_interrupted_waits_out_its_timeout(postgres_url, monkeypatch):
    monkeypatch.setattr("eventpregel.log.postgres.client.LOCK_SLICE", 0.001)
    monkeypatch.setattr(patience, "GRACE", 0)
    tries = "SELECT DISTINCT virtualtransaction FROM pg_locks WHERE NOT granted"

    async def main(app, other):
        other.execute("LOCK TABLE events IN EXCLUSIVE MODE")
        run, seen = asyncio.create_task(app.ainvoke({}, T)), set()
        await soon(lambda: seen.update(other.execute(tries)) or len(seen) > 8 or run.done())
        with EventLog(postgres_url, timeout=0.01) as hasty, pytest.raises(LogBusyError):
            await chain(marker("a")).compile(hasty).ainvoke({}, on("u"))
        other.rollback()
        return await run

    import psycopg

    with EventLog(postgres_url) as log, psycopg.connect(postgres_url) as other:
        assert asyncio.run(main(chain(marker("a")).compile(log), other)) == {"items": ["a"]}

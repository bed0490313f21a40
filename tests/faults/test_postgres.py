"""Runs on a PostgreSQL server that restarts, drops connections and loses replies."""

import asyncio
import contextvars
from contextlib import closing

import pytest

from eventpregel import EventLog, LogError, effect
from tests.faults.shop import Shop
from tests.faults.support import chain, events, eventually, is_running, marker, on
from tests.storage.postgres_server import PASSWORD
from tests.storage.test_postgres import Proxy


class Sabotaged(Shop):
    """Calls `sabotage` from inside one of its effects."""

    def __init__(self, folder, during, sabotage):
        super().__init__(folder, rounds=1)
        self._pending = {during: sabotage}

    def call(self, thread, what):
        result = super().call(thread, what)
        self._pending.pop(what, lambda: None)()
        return result


def cut_locks(server):
    server.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")


@pytest.mark.parametrize("fault", ["restart", "lock lost"])
def test_a_run_stops_clearly_and_the_same_process_finishes_it(
    flat, postgres_server, postgres_url, tmp_path, fault
):
    sabotage = postgres_server.restart if fault == "restart" else lambda: cut_locks(postgres_server)
    shop = Sabotaged(tmp_path, "label0", sabotage)
    with EventLog(postgres_url) as log:
        app = shop.compile(log)
        with pytest.raises(LogError, match="no longer holds thread 't'") as caught:
            shop.finish(flat, app)
        assert PASSWORD not in str(caught.value)
        shop.check_stopped(log)
        shop.finish(flat, app)
        shop.check_done(log)


@pytest.mark.parametrize("successor", ["has finished", "has only read"])
def test_a_worker_that_lost_its_lock_appends_nothing_and_calls_nothing(
    way, postgres_server, postgres_url, bank, successor
):
    pay, stalls = effect(bank.pay), [True]

    def node(state):
        if stalls and stalls.pop():
            cut_locks(postgres_server)
            eventually(lambda: not is_running(other))
            if successor == "has finished":
                contextvars.Context().run(way.compile(chain(node), other).recover)
        return {"out": pay(10)}

    with EventLog(postgres_url) as stale, EventLog(postgres_url) as other:
        with pytest.raises(LogError, match="thread"):
            way.run(way.compile(chain(node), stale), {})
        way.compile(chain(node), other).recover()
        assert (bank.calls, stale.state("t")["out"]) == ([10], "receipt 1")
        assert len(events(other, "effect_started")) == 1
        assert other.verify().ok


@pytest.mark.parametrize("deliver", [True, False], ids=["reply lost", "request lost"])
def test_a_commit_that_is_cut_off_is_neither_lost_nor_doubled(
    flat, postgres_server, postgres_url, tmp_path, deliver
):
    kinds = "graph_declared effect_started effect_finished task_wrote interrupt_answered run_ended"
    with closing(Proxy(postgres_server.port)) as proxy:
        url = postgres_server.url(postgres_url.rpartition("/")[2], proxy.port)
        with EventLog(url) as log:
            shop = Shop(tmp_path, rounds=1)
            for cuts, kind in enumerate(kinds.split(), 1):
                proxy.marker, proxy.deliver = kind.encode(), deliver
                shop.finish(flat, shop.compile(log), kind[::-1])
                assert proxy.cuts == cuts
                shop.check_done(log, kind[::-1])
                assert len(shop.read("calls")) == 7 * cuts


def test_hundreds_of_runs_at_once_share_a_few_connections(postgres_server, postgres_url):
    connections = []

    async def meet(state, runtime):
        if await runtime.context.wait() == 0:
            clients = "SELECT pid FROM pg_stat_activity WHERE datname LIKE 'log%'"
            connections.extend(postgres_server.sql(clients))

    async def main(app):
        everyone = asyncio.Barrier(300)
        return await asyncio.gather(*(app.ainvoke({}, on(n), context=everyone) for n in range(300)))

    with EventLog(postgres_url) as log:
        results = asyncio.run(main(chain(meet, marker("b")).compile(log)))
        assert results == [{"items": ["b"]}] * 300
        assert log.verify().ok
    assert 0 < len(connections) <= 6

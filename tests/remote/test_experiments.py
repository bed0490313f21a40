"""A worker follows its task into a pool, and refuses what an experiment may not do."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from eventpregel import Command, LiveCallError, effect, interrupt
from tests.remote.support import either_way, invoke, side_by_side


def test_an_effect_in_a_worker_s_pool_is_recorded(on_ray, marks):
    def node(state):
        with ThreadPoolExecutor(2) as pool:
            counts = list(pool.map(effect(marks.add, name="add"), "ab"))
        return {"out": [*counts, interrupt("go on?")]}

    app = on_ray(side_by_side(node))
    invoke(app, {"given": 1})
    assert invoke(app, Command(resume=True))["out"] == [1, 1, True]
    assert sorted(marks.all()) == ["a", "b"]


@either_way
@pytest.mark.parametrize("nested", [False, True])
def test_a_worker_refuses_an_experiment_s_connection(on_ray, log, marks, run, nested):
    def connect(state):
        with suppress(Exception):
            socket.create_connection(state["given"]).close()
            marks.add("connected")

    def caller(state):
        with suppress(Exception):
            inner.invoke(state)

    inner = side_by_side(connect).compile()
    app = on_ray(side_by_side(caller if nested else connect))
    with socket.create_server(("127.0.0.1", 0)) as server:
        given = {"given": server.getsockname()}
        app.invoke(given, {"configurable": {"thread_id": "real"}})
        log.fork("real", into="t")
        with pytest.raises(LiveCallError, match=r"connects to 127.*test_experiments\.py:\d+"):
            run(app, given)
        assert marks.all() == ["connected"]
        run(app, None, allow_hosts=["127.0.0.1"])
        assert marks.all() == ["connected"] * 2

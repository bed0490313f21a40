"""What encryption adds to a step.

The difference is smaller than this kind of machine's noise between two processes. So a plain and an
encrypted log take short turns in one, and the figure is the median of the ratios within each pair.
"""

import os
import statistics
import time
from contextlib import ExitStack
from operator import add
from typing import Annotated, TypedDict

import eventpregel as ep
from benchmarks.common import TEXT_BYTES, config
from benchmarks.engines import EventPregel
from benchmarks.workloads import counter

PAIRS, STEPS = 60, 100


class Chat(TypedDict):
    messages: Annotated[list, add]


def _loop(log):
    app = counter(EventPregel(), log, STEPS)
    return lambda thread: app.invoke({"n": 0}, config(thread))


def _chat(log):
    def message():
        return {"messages": [{"role": "user", "content": os.urandom(TEXT_BYTES // 2).hex()}]}

    builder = ep.StateGraph(Chat).add_node("reply", lambda state: message())
    app = builder.add_edge(ep.START, "reply").compile(log)
    return lambda thread: [app.invoke(message(), config(thread)) for _ in range(STEPS // 5)]


def _compare(what, workload, places, fsync, scale):
    with ExitStack() as stack:
        keys = False, ep.generate_key()
        logs = [ep.EventLog(at, fsync=fsync, key=key) for at, key in zip(places, keys, strict=True)]
        turns = [workload(stack.enter_context(log)) for log in logs]
        times = [], []
        for pair in range(max(PAIRS // scale, 1)):
            for side in (0, 1) if pair % 2 else (1, 0):
                began = time.perf_counter(), time.process_time()
                turns[side](f"{what} {pair}")
                times[side].append((time.perf_counter() - began[0], time.process_time() - began[1]))
        sizes = [
            ep.log.eventlog.repository_of(log).database.query(
                "SELECT sum(length(payload)) FROM events"
            )[0][0]
            for log in logs
        ]
    wall, cpu = (
        statistics.median(ours[clock] / plain[clock] for plain, ours in zip(*times, strict=True))
        for clock in (0, 1)
    )
    figure = f"{wall:.2f}× (CPU time {cpu:.2f}×, payload bytes {sizes[1] / sizes[0]:.2f}×)"
    return f"encrypted against plain: {what}", figure, "at most 1.15×", wall <= 1.15


def encryption(folder, scale):
    from tests.storage.postgres_server import running_server

    for name, workload in [("a step of the loop", _loop), ("a chat turn", _chat)]:
        for fsync in (True, False):
            what = name + ("" if fsync else ", `fsync=False`")
            places = [os.path.join(folder, f"{side} {what}.db") for side in (0, 1)]
            yield _compare(what, workload, places, fsync, scale)
        with running_server(fsync=True) as server:
            places = server.new_database(), server.new_database()
            yield _compare(f"{name} on PostgreSQL", workload, places, True, scale)

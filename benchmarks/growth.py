"""eventpregel against itself: what must not grow, and by how much it does.

Each function yields rows of (what, figure, target, whether the target is met).
"""

import asyncio
import itertools
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from typing import TypedDict

import orjson

import eventpregel as ep
from benchmarks.encryption import encryption
from benchmarks.engines import EventPregel
from benchmarks.retention import retention
from benchmarks.workloads import Count, config, counter, sample, timed
from eventpregel.log.eventlog import repository_of


def _at_most(what, ratio, limit, detail):
    return what, f"{ratio:.2f}× ({detail})", f"at most {limit}×", ratio <= limit


def _in_turns(*calls, rounds=9):
    """The median time of each call. They take turns, so that a slow spell falls on all alike."""
    times = [[timed(call)[0] for call in calls] for _ in range(rounds)]
    return map(statistics.median, zip(*times, strict=True))


def _long_log(path, events):
    with ep.EventLog(path, fsync=False) as log:
        counter(EventPregel(), log, events // 3).invoke({"n": 0}, config())
    return path


def _cold(path, action):
    """The time of one action on a log that has just been opened."""
    times = []
    for _ in range(9):
        with ep.EventLog(path, fsync=False) as log:
            times.append(timed(action, counter(EventPregel(), log, 0), log)[0])
    return statistics.median(times)


def _middle(log):
    return repository_of(log).locate("t").offset // 2


def long_threads(folder, scale):
    short = _long_log(os.path.join(folder, "short.db"), 3000)
    long = _long_log(os.path.join(folder, "long.db"), 300_000 // scale)
    names = map(str, itertools.count())
    actions = {
        "cold `get_state`": lambda app, log: app.get_state(config()),
        "`fork`": lambda app, log: log.fork("t", into=next(names)),
        "the state at half way": lambda app, log: log.state("t", _middle(log)),
        "`get_state_history(limit=10)`": lambda app, log: [
            *app.get_state_history(config(), limit=10)
        ],
    }
    for what, action in actions.items():
        few, many = _cold(short, action), _cold(long, action)
        detail = f"{many * 1e3:.2f} ms against {few * 1e3:.2f}"
        yield _at_most(f"{what}, 300,000 events against 3,000", many / few, 3, detail)

    with closing(sqlite3.connect(long)) as connection:
        connection.execute("DELETE FROM snapshots")
        connection.commit()

        def read_and_parse():
            for row in connection.execute(
                "SELECT * FROM events WHERE thread = 't' ORDER BY offset"
            ):
                orjson.loads(row[4])

        def fold():
            with ep.EventLog(long, readonly=True) as log:
                log.state("t")

        reading, folding = _in_turns(read_and_parse, fold)
    detail = f"{folding:.2f} s against {reading:.2f}"
    yield _at_most("a full fold against reading and parsing its rows", folding / reading, 4, detail)


_PEAK = """
import sys, eventpregel
with eventpregel.EventLog(sys.argv[1], readonly=True) as log:
    assert {call}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def memory(folder, scale):
    path = _long_log(os.path.join(folder, "million.db"), 1_000_000 // scale)
    calls = {"verify": "log.verify().ok", "export": "log.export('t', sys.argv[1] + '.jsonl')"}
    for what, call in calls.items():
        peak = int(subprocess.check_output([sys.executable, "-c", _PEAK.format(call=call), path]))
        megabytes = peak / 1000
        what = f"peak memory of `{what}`, a million events"
        yield what, f"{megabytes:.0f} MB", "under 200 MB", megabytes < 200


def _add_one(state):
    return {"n": state["n"] + 1}


def _wide_loop(log, steps, nodes=0, keys=0, value=0):
    untouched, names = {f"key{i}": value for i in range(keys)}, map(str, itertools.count())
    builder = ep.StateGraph(TypedDict("Wide", dict.fromkeys(["n", *untouched], object)))
    builder.add_node("add", _add_one).add_edge(ep.START, "add")
    builder.add_conditional_edges("add", lambda s: "add" if s["n"] < steps else ep.END)
    for i in range(nodes):
        builder.add_node(f"idle{i}", lambda state: None)
    app = builder.compile(log)
    return lambda: app.invoke({"n": 0, **untouched}, config(next(names)))


def idle_parts(folder, scale):
    steps = 2000 // scale
    for what, shape in {
        "1,000 idle nodes": {"nodes": 1000},
        "1,000 untouched keys, each a number": {"keys": 1000},
        "1,000 untouched keys, each a list": {"keys": 1000, "value": [1]},
    }.items():
        paths = [os.path.join(tempfile.mkdtemp(dir=folder), "log.db") for _ in range(2)]
        with ep.EventLog(paths[0], fsync=False) as one, ep.EventLog(paths[1], fsync=False) as other:
            plain, wide = _in_turns(_wide_loop(one, steps), _wide_loop(other, steps, **shape))
        detail = f"{wide / steps * 1e6:.0f} µs against {plain / steps * 1e6:.0f}"
        yield f"a step with {what}", f"{wide / plain:.2f}× ({detail})", "flat", wide < 1.2 * plain


def chat_bytes(folder, scale):
    small, large = (sample("chat", scale=scale, turns=turns)["bytes"] for turns in (1000, 10_000))
    detail = f"{large / 1e6:.1f} MB against {small / 1e6:.1f}"
    yield _at_most("the chat's file, 10,000 turns against 1,000", large / small, 11, detail)


def long_chats(folder, scale):
    def median(name):
        return statistics.median(sample(name, scale=scale)["seconds"] for _ in range(3))

    what = "replaying the chat of 300 turns that calls a model"
    yield what, f"{1 / median('replay'):,.0f} turns a second", "none", None
    what = "opening that chat at 1,000 turns, forking it, and a turn in the fork"
    yield what, f"{sample('fork-and-resume', scale=scale)['seconds'] * 1e3:.0f} ms", "none", None
    for turns in (30, 100):
        small, large = (
            sample("model-subgraph", scale=scale, turns=n)["bytes"] for n in (turns, 10 * turns)
        )
        what = f"the file of the chat in a subgraph, {10 * turns:,} turns against {turns}"
        yield _at_most(what, large / small, 11, f"{large / 1e6:.1f} MB against {small / 1e6:.2f}")


def _answering(questions):
    async def ask(number):
        return ep.interrupt(f"question {number}")

    async def ask_all(state):
        await asyncio.gather(*map(ask, range(questions)))

    builder = ep.StateGraph(Count).add_node(ask_all).add_edge(ep.START, "ask_all")
    app = builder.compile(ep.EventLog())

    async def run():
        asked = (await app.ainvoke({"n": 0}, config()))["__interrupt__"]
        await app.ainvoke(ep.Command(resume={each.id: True for each in asked}), config())

    asyncio.run(run())


def many_questions(folder, scale):
    few, many = _in_turns(lambda: _answering(100 // scale), lambda: _answering(1000 // scale))
    detail = f"{many * 1e3:.0f} ms against {few * 1e3:.0f}"
    yield _at_most(
        "asking and answering 1,000 questions in one node against 100", many / few, 11, detail
    )


def _burn(rounds):
    return {"total": [sum(i * i % 7 for i in range(rounds))]}


def ray(folder, scale):
    import operator
    from typing import Annotated

    from tests.remote.cluster import local_cluster

    class Totals(TypedDict):
        total: Annotated[list, operator.add]

    builder = ep.StateGraph(Totals).add_node("burn", _burn)
    builder.add_conditional_edges(ep.START, lambda s: [ep.Send("burn", 5_000_000 // scale)] * 16)
    with local_cluster(num_cpus=2):
        apps = builder.compile(), builder.compile(executor=ep.RayExecutor())
        apps[1].invoke({})  # starts the workers
        rounds = [[timed(app.invoke, {}) for app in apps] for _ in range(3)]
    assert all(threads[1] == remote[1] for threads, remote in rounds)
    threads, remote = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    figure = f"{threads / remote:.2f}× faster ({remote:.2f} s against {threads:.2f})"
    what = "16 CPU-bound tasks on Ray with 2 cores, against threads"
    yield what, figure, "1.6× faster", threads / remote >= 1.6


GROWTH = {
    "long-threads": long_threads,
    "memory": memory,
    "idle": idle_parts,
    "chat-bytes": chat_bytes,
    "long-chats": long_chats,
    "questions": many_questions,
    "ray": ray,
    "encryption": encryption,
    "retention": retention,
}

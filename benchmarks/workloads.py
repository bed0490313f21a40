"""The programs that both engines run.

Each returns the seconds per unit of work, a result on which the engines must agree, and whatever
else it measured. `python -m benchmarks.workloads NAME ENGINE SCALE` takes one sample.
"""

import asyncio
import json
import multiprocessing
import operator
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from typing import Annotated, TypedDict

from benchmarks.agents import fork_and_resume, model_chat, replay, tool_agent
from benchmarks.common import config, fingerprint, text, timed
from benchmarks.engines import ENGINES, EventPregel


class Count(TypedDict):
    n: int


def counter(engine, saver, steps, node=lambda state: {"n": state["n"] + 1}):
    api = engine.api
    builder = api.StateGraph(Count).add_node("add", node).add_edge(api.START, "add")
    builder.add_conditional_edges("add", lambda state: "add" if state["n"] < steps else api.END)
    return builder.compile(checkpointer=saver)


def loop(engine, path, scale, fsync=None):
    steps = 1000 // scale
    with nullcontext() if fsync is None else engine.saver(path, fsync) as saver:
        app = counter(engine, saver, steps)
        invoke = partial(app.invoke, durability="sync") if saver else app.invoke
        invoke({"n": steps - 5}, config("warm-up"))
        seconds, result = timed(invoke, {"n": 0}, config())
    return {"seconds": seconds / steps, "result": result}


def fan_out(engine, path, scale, tasks=2000):
    tasks, api = tasks // scale, engine.api

    class State(TypedDict):
        n: int
        done: Annotated[list, engine.reducer(operator.add)]

    builder = api.StateGraph(State).add_node("work", lambda item: {"done": [item]})
    builder.add_conditional_edges(
        api.START, lambda state: [engine.Send("work", i) for i in range(state["n"])], ["work"]
    )
    with engine.saver(path) as saver:
        invoke = partial(builder.compile(checkpointer=saver).invoke, durability="sync")
        invoke({"n": 2}, config("warm-up"))
        seconds, result = timed(invoke, {"n": tasks}, config())
    return {"seconds": seconds / tasks, "result": fingerprint(result["done"])}


def many_threads(engine, path, scale):
    threads, steps = 200 // scale, 10

    async def add(state):
        return {"n": state["n"] + 1}

    async def run():
        async with engine.async_saver(path) as saver:
            invoke = partial(counter(engine, saver, steps, add).ainvoke, durability="sync")
            await invoke({"n": 0}, config("warm-up"))
            began = time.perf_counter()
            done = await asyncio.gather(*(invoke({"n": 0}, config(str(t))) for t in range(threads)))
            return time.perf_counter() - began, done

    seconds, results = asyncio.run(run())
    return {"seconds": seconds / (threads * steps), "result": fingerprint(results)}


def chat(engine, path, scale, langchain=False, turns=1000, who="role"):
    turns, api = turns // scale, engine.api
    if langchain:
        from langchain_core.messages import AIMessage, HumanMessage

    def message(role, number):
        content = text(role, number)
        if langchain:
            return (HumanMessage if role == "user" else AIMessage)(content)
        return {who: role, "content": content}

    class State(TypedDict):
        messages: Annotated[list, engine.reducer(api.add_messages if langchain else operator.add)]

    builder = api.StateGraph(State).add_edge(api.START, "reply")
    builder.add_node(
        "reply", lambda state: {"messages": [message("assistant", len(state["messages"]))]}
    )

    def talk(app):
        for turn in range(turns):
            result = app.invoke({"messages": [message("user", turn)]}, config(), durability="sync")
        return result["messages"]

    with engine.saver(path) as saver:
        seconds, messages = timed(talk, builder.compile(checkpointer=saver))
    # DeltaChannel turns a dict with a role into a message object, so only the texts can agree.
    texts = [each["content"] if type(each) is dict else each.content for each in messages]
    return {
        "seconds": seconds / turns,
        "result": fingerprint(texts),
        "bytes": os.path.getsize(path),
    }


_FIRST_RESULT = """
from typing import TypedDict
from {module} import START, StateGraph
class Count(TypedDict):
    n: int
builder = StateGraph(Count).add_node("add", lambda s: {{"n": s["n"] + 1}}).add_edge(START, "add")
print(builder.compile().invoke({{"n": 0}}))
"""


def start_up(engine, path, scale):
    command = [sys.executable, "-c", _FIRST_RESULT.format(module=engine.api.__name__)]
    # As after `pip install`, both start from compiled bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.check_output, command, env=environment, text=True)
    run()
    seconds, output = timed(run)
    return {"seconds": seconds, "result": output}


def _postgres_worker(kind, url, steps, name, ready, results):
    engine = kind()
    with engine.postgres(url) as saver:
        invoke = partial(counter(engine, saver, steps).invoke, durability="sync")
        invoke({"n": steps - 5}, config(f"warm-up {name}"))
        ready.wait(120)
        began = time.time()
        results.put((began, invoke({"n": 0}, config(name)), time.time()))


def postgres(engine, path, scale, workers=1):
    """Seconds per step over all the workers, each a process with a thread of its own."""
    from tests.storage.postgres_server import running_server

    steps, context = 1000 // scale, multiprocessing.get_context("spawn")
    with running_server(fsync=True) as server:
        url, ready, results = server.new_database(), context.Barrier(workers), context.Queue()
        with engine.postgres(url):
            pass  # makes the tables
        for number in range(workers):
            arguments = (type(engine), url, steps, str(number), ready, results)
            context.Process(target=_postgres_worker, args=arguments).start()
        began, outputs, ended = zip(
            *(results.get(timeout=600) for _ in range(workers)), strict=True
        )
        for worker in context.active_children():
            worker.join()
    return {"seconds": (max(ended) - min(began)) / (workers * steps), "result": outputs}


def bare_commit(engine, path, scale):
    """The floor under a durable step: three rows of an event's size, in one commit."""
    commits, connection = 1000 // scale, sqlite3.connect(path, isolation_level=None)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE events (thread, offset, payload, UNIQUE (thread, offset))"
    )

    def commit_all():
        for step in range(commits):
            rows = [("t", 3 * step + i, "x" * 220) for i in range(3)]
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
            connection.execute("COMMIT")

    return {"seconds": timed(commit_all)[0] / commits, "result": None}


WORKLOADS = {
    "model": model_chat,
    "model-subgraph": partial(model_chat, shape="subgraph"),
    "model-reducer": partial(model_chat, shape="reducer"),
    "model-pydantic": partial(model_chat, shape="pydantic"),
    "create-agent": tool_agent,
    "replay": replay,
    "fork-and-resume": fork_and_resume,
    "loop": loop,
    "loop-sqlite": partial(loop, fsync=False),
    "loop-fsync": partial(loop, fsync=True),
    "bare-commit": bare_commit,
    "fan-out": fan_out,
    "fan-out-20000": partial(fan_out, tasks=20_000),
    "many-threads": many_threads,
    "chat": chat,
    "chat-no-role": partial(chat, who="speaker"),
    "chat-langchain": partial(chat, langchain=True),
    "start-up": start_up,
    "postgres-1": postgres,
    "postgres-4": partial(postgres, workers=4),
}


def sample(name, engine=EventPregel, scale=1, **options):
    with tempfile.TemporaryDirectory() as folder:
        return WORKLOADS[name](engine(), os.path.join(folder, "log.db"), scale, **options)


if __name__ == "__main__":
    print(json.dumps(sample(sys.argv[1], ENGINES[sys.argv[2]], int(sys.argv[3]))))

"""Small graphs, the ways to run them, and ways to make them fail."""

import asyncio
import json
import operator
import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict

from hypothesis import settings

from eventpregel import START, EventLog, RetryPolicy, StateGraph, idempotency_key
from tests.support import database_of

ROOT = Path(__file__).parents[2]
PATIENCE = 30
"""Seconds after which something that should happen at once is taken to hang."""

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


def times(quick, long):
    """How often to repeat a random trial, under each Hypothesis profile."""
    return quick if settings.default.derandomize else long


class State(TypedDict, total=False):
    value: Any
    out: Any
    items: Annotated[list, operator.add]


def on(thread="t", **more):
    return {"configurable": {"thread_id": thread}, **more}


T = on()


def chain(*nodes, state=State, **options):
    """A builder whose nodes run one after another. `options` apply to each."""
    builder, previous = StateGraph(state), START
    for node in nodes:
        builder.add_node(node.__name__, node, **options).add_edge(previous, node.__name__)
        previous = node.__name__
    return builder


def fan(*nodes, state=State, **options):
    """A builder whose nodes all run in the first step."""
    builder = StateGraph(state)
    for node in nodes:
        builder.add_node(node.__name__, node, **options).add_edge(START, node.__name__)
    return builder


def marker(name, ran=None):
    """A node that adds its name to `items`, and to the list `ran`."""

    def node(state):
        if ran is not None:
            ran.append(name)
        return {"items": [name]}

    node.__name__ = name
    return node


class Way(NamedTuple):
    """How a graph is run: blocking or on an event loop, by itself or as a subgraph."""

    is_async: bool
    nested: bool = False

    def compile(self, builder, log=None, state=State, **options):
        if not self.nested:
            return builder.compile(log, **options)
        outer = StateGraph(state).add_node("inner", builder.compile(**options))
        return outer.add_edge(START, "inner").compile(log)

    def run(self, app, given=None, config=T, **arguments):
        if self.is_async:
            return asyncio.run(app.ainvoke(given, config, **arguments))
        return app.invoke(given, config, **arguments)


class Crash(BaseException):
    """Stops a run where it stands: no retry or handler sees it, and no outcome is logged."""


class Bank:
    """The outside world. It notes every call, with the call's idempotency key."""

    def __init__(self):
        self.calls, self.keys, self._faults = [], [], []

    def fail_with(self, *errors):
        """The next calls go through, and then raise these in turn. None lets one succeed."""
        self._faults += errors

    def pay(self, amount):
        self.calls.append(amount)
        self.keys.append(idempotency_key())
        if self._faults and (fault := self._faults.pop(0)):
            raise fault
        return f"receipt {len(self.calls)}"


def failing(*errors):
    """A function that raises each of these in turn, and does nothing for None or after them."""
    left = list(errors)

    def fail():
        if left and (error := left.pop(0)) is not None:
            raise error

    return fail


def events(log, kind, thread="t"):
    return [event for event in log.events(thread) if event.kind == kind]


def hashes(log, thread="t"):
    return [event.hash for event in log.events(thread)]


def ending(log, thread="t"):
    """How the thread's last run ended; None if the log does not say."""
    for last in list(log.events(thread))[-1:]:
        if last.kind == "run_ended" and not last.ns:
            return last.status
    return None


def is_running(log, thread="t"):
    return database_of(log).is_locked(thread)


def questions(result):
    return {question.value: question.id for question in result["__interrupt__"]}


def prefixes(log, thread="t"):
    """For each event but the last, a log as a crash just after that event would leave it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cut.jsonl")
        log.export(thread, path)
        header, *lines, _ = path.read_text(encoding="utf-8").splitlines()
        for count in range(1, len(lines)):
            last = json.loads(lines[count - 1])["hash"]
            footer = json.dumps({"end": "eventpregel-export", "events": count, "hash": last})
            path.write_text("\n".join([header, *lines[:count], footer, ""]), encoding="utf-8")
            with EventLog() as cut:
                cut.load(path)
                yield cut


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


async def soon(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


def engine_threads():
    """The engine's live threads, but for those that runs share, which end when they are idle."""
    names = (thread.name for thread in threading.enumerate())
    ours = (name for name in names if name.startswith("eventpregel"))
    return [name for name in ours if not ("commit" in name or "shared" in name)]


class Gate:
    """Holds whoever passes through it, until it is opened."""

    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set

    def hold(self):
        self.reached.set()
        assert self._opened.wait(PATIENCE), "the gate was never opened"

    def await_arrival(self):
        assert self.reached.wait(PATIENCE), "nobody came to the gate"

import asyncio
import operator
import os
import signal
import time
from typing import Annotated, Any, TypedDict

import pytest

from eventpregel import START, RetryPolicy, Send, StateGraph

CONFIG = {"configurable": {"thread_id": "t"}}
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


class State(TypedDict, total=False):
    given: Any
    out: Annotated[list, operator.add]


class Marks:
    """What has happened, in any process of this machine."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def add(self, mark):
        """Returns how often it has now happened."""
        with open(self._path, "a") as file:
            file.write(f"{mark}\n")
        return self.all().count(mark)

    def all(self):
        return self._path.read_text().splitlines()

    def wait_for(self, mark, times=1):
        deadline = time.monotonic() + 90
        while self.all().count(mark) < times:
            assert time.monotonic() < deadline, f"{mark!r} never happened: {self.all()}"
            time.sleep(0.01)

    def die_once(self):
        if self.add("alive") == 1:
            die()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def side_by_side(*nodes, state=State, **options):
    """A graph of one step."""
    builder = StateGraph(state)
    for node in nodes:
        name, action = node if isinstance(node, tuple) else (node.__name__, node)
        builder.add_node(name, action, **options).add_edge(START, name)
    return builder


def fan_out(node, width):
    builder = StateGraph(State).add_node("each", node)
    sends = [Send("each", {"given": number}) for number in range(width)]
    return builder.add_conditional_edges(START, lambda _: sends, ["each"])


def invoke(app, given, **arguments):
    return app.invoke(given, CONFIG, **arguments)


def ainvoke(app, given, **arguments):
    return asyncio.run(app.ainvoke(given, CONFIG, **arguments))


either_way = pytest.mark.parametrize("run", [invoke, ainvoke])


def events(log, kind):
    return [event for event in log.events("t") if event.kind == kind]

"""Graphs and helpers for the tests of runs and of the server."""

import asyncio
import functools
import os
from operator import add
from typing import Annotated, TypedDict

from eventpregel import START, StateGraph, effect, get_stream_writer, interrupt


class State(TypedDict, total=False):
    trail: Annotated[list, add]
    note: object


def on(thread, **metadata):
    return {"configurable": {"thread_id": thread}, "metadata": metadata}


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def chain(*nodes):
    builder, last = StateGraph(State), START
    for node in nodes:
        builder.add_node(node.__name__, node).add_edge(last, node.__name__)
        last = node.__name__
    return builder.compile()


def ask(state):
    return {"trail": [interrupt("pay?")]}


def begin(state):
    return {"trail": ["begin"]}


async def wait(state):
    """Until the file that `note` names exists."""
    get_stream_writer()("waiting")
    for _ in range(3000):
        if os.path.exists(state["note"]):
            break
        await asyncio.sleep(0.01)
    return {"trail": ["waited"]}


@effect
def pay(ledger):
    with open(ledger, "a") as file:
        file.write("paid\n")


def payment(state):
    pay(state["note"] + ".ledger")
    return {"trail": ["paid"]}


slow = chain(payment, wait, begin)


class Gated:
    """A graph of three steps, whose second waits until the test opens the gate."""

    def __init__(self):
        self.calls, self.reached, self.gate = [], asyncio.Event(), asyncio.Event()

        async def first(state):
            self.calls.append("first")
            return {"trail": ["first"]}

        async def second(state):
            self.calls.append("second")
            get_stream_writer()("waiting")
            self.reached.set()
            await self.gate.wait()
            return {"trail": ["second"]}

        async def third(state):
            self.calls.append("third")
            return {"trail": ["third"]}

        self.graph = chain(first, second, third)


ALL = ["first", "second", "third"]


async def collect(stream):
    return [part async for part in stream]

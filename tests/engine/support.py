"""Small graphs, and two ways of calling them."""

import asyncio
import itertools
from operator import add
from typing import Annotated, TypedDict

from eventpregel import START, RetryPolicy, StateGraph, interrupt

THREAD = {"configurable": {"thread_id": "t"}}
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)
PATIENCE = 20
"""Seconds to wait for something that a correct engine brings about at once."""


class Trail(TypedDict, total=False):
    trail: Annotated[list, add]
    count: int


def on(thread, **config):
    return {"configurable": {"thread_id": thread}, **config}


def visit(name):
    """A node that adds its name to the trail."""
    return lambda state: {"trail": [name]}


def ask(question):
    """A node that adds its answer to the trail."""
    return lambda state: {"trail": [interrupt(question)]}


def failing(name, times=1, error=KeyError):
    """A node that raises `times` times, and then adds its name to the trail."""
    calls = itertools.count()

    def node(state):
        if next(calls) < times:
            raise error(name)
        return {"trail": [name]}

    return node


def graph(*paths, schema=Trail, options=None, **actions):
    """A builder with edges along each path, such as "START a b". Unnamed actions are `visit`."""
    builder = StateGraph(schema)
    for name in dict.fromkeys([*" ".join(paths).split(), *actions]):
        if name != "START":
            action = actions.get(name) or visit(name)
            builder.add_node(name, action, **(options or {}).get(name, {}))
    for path in paths:
        for source, target in itertools.pairwise(path.split()):
            builder.add_edge(START if source == "START" else source, target)
    return builder


def questions(result):
    return [each.value for each in result["__interrupt__"]]


def kinds(log, thread="t"):
    return [event.kind for event in log.events(thread)]


def events(log, kind, thread="t"):
    return [event for event in log.events(thread) if event.kind == kind]


def checkpoint_before(app, *nodes, config=THREAD):
    """The config of the newest checkpoint at which these nodes were to run."""
    return next(each for each in app.get_state_history(config) if each.next == nodes).config


class Blocking:
    def invoke(self, app, given, config=THREAD, **arguments):
        return app.invoke(given, config, **arguments)

    def stream(self, app, given, config=THREAD, into=None, **arguments):
        chunks = [] if into is None else into
        chunks.extend(app.stream(given, config, **arguments))
        return chunks

    def batch(self, app, *given, **arguments):
        return app.batch(*given, **arguments)

    def state(self, app, config=THREAD, **arguments):
        return app.get_state(config, **arguments)

    def history(self, app, config=THREAD, **arguments):
        return list(app.get_state_history(config, **arguments))

    def update(self, app, values, as_node=None, config=THREAD, **arguments):
        return app.update_state(config, values, as_node, **arguments)

    def bulk_update(self, app, supersteps):
        return app.bulk_update_state(THREAD, supersteps)


async def _collect(source, into):
    async for item in source:
        into.append(item)
    return into


class Awaiting:
    def invoke(self, app, given, config=THREAD, **arguments):
        return asyncio.run(app.ainvoke(given, config, **arguments))

    def stream(self, app, given, config=THREAD, into=None, **arguments):
        chunks = [] if into is None else into
        return asyncio.run(_collect(app.astream(given, config, **arguments), chunks))

    def batch(self, app, *given, **arguments):
        return asyncio.run(app.abatch(*given, **arguments))

    def state(self, app, config=THREAD, **arguments):
        return asyncio.run(app.aget_state(config, **arguments))

    def history(self, app, config=THREAD, **arguments):
        return asyncio.run(_collect(app.aget_state_history(config, **arguments), []))

    def update(self, app, values, as_node=None, config=THREAD, **arguments):
        return asyncio.run(app.aupdate_state(config, values, as_node, **arguments))

    def bulk_update(self, app, supersteps):
        return asyncio.run(app.abulk_update_state(THREAD, supersteps))

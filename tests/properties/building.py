"""Turning a drawn program into a real graph, whose dealings with the outside a `World` notes."""

import asyncio
import inspect
import operator
import threading
import time
from collections import Counter
from copy import copy
from functools import cache
from typing import Annotated, Any, TypedDict

import eventpregel
from tests.properties import model
from tests.properties.model import Push, Replace


class Flaky(Exception):
    """Raised the first time only."""


class Refused(Exception):
    """Raised every time."""


class World:
    """Everything outside the graph.

    Args:
        jitter: Seeds a short delay in each task, to vary the order in which they finish.
        vandal: Nodes and routers wreck, in place, every value that they can reach.
        reducers: Where the state's reducers come from.
    """

    def __init__(self, jitter=None, vandal=False, reducers=model):
        self.jitter, self.vandal, self.reducers = jitter, vandal, reducers
        self.tamper = lambda name, outcome: outcome
        self._lock = threading.Lock()
        self._failed = set()
        self._kept = {}
        self.forget()

    def forget(self):
        self.seen = {}  # by task id: the picture of what the task was given
        self.calls = []  # the idempotency key of each call that began
        self.effects = Counter()  # by name and token: the calls that returned

    def delay(self, name):
        return 0 if self.jitter is None else model.number(self.jitter, name) % 4 / 1000

    def fails(self, name):
        with self._lock:
            is_first = name not in self._failed
            self._failed.add(name)
        return is_first

    def returned(self, effect, name):
        with self._lock:
            self.effects[effect, name] += 1

    def spoil(self, value):
        if self.vandal:
            wreck(value)

    def keep(self, update, config):
        """Hold on to a node's writes, and spoil those of the steps before in the same graph."""
        graph = config["configurable"]["checkpoint_ns"].rpartition("|")[0]
        step = config["metadata"]["langgraph_step"]
        with self._lock:
            kept = self._kept.setdefault(graph, [])
            self.spoil([old for when, old in kept if when < step])
            kept.append((step, list(update.values())))


def wreck(value):
    if hasattr(value, "content"):
        value.content = "wrecked"
    if isinstance(value, model.Point):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value):
            wreck(item)
    if isinstance(value, dict | list | set):
        value.clear()


@cache
def schemas(api, keys, plain, reducers):
    """The state, and a subgraph's input and output."""

    class Mean(api.BaseChannel):
        """Saves more than it shows."""

        ValueType = UpdateType = float
        total = count = 0

        def from_checkpoint(self, saved):
            fresh = copy(self)
            fresh.total, fresh.count = saved if isinstance(saved, list) else (0, 0)
            return fresh

        def checkpoint(self):
            return [self.total, self.count]

        def update(self, values):
            self.total, self.count = self.total + sum(values), self.count + len(values)
            return bool(values)

        def get(self):
            if not self.count:
                raise api.EmptyChannelError
            return self.total / self.count

    hints = {
        "trail": Annotated[list, operator.add],
        "chain": Annotated[int, reducers.chain],
        "clock": Annotated[int, reducers.highest],
        "fuel": int,
        "prompt": list,
        "last": Any,
        "pile": Annotated[list, reducers.pile],
        "table": Annotated[dict, reducers.table],
        "text": Annotated[str, operator.add],
        "topic": Annotated[list, api.Topic(object)],
        "archive": Annotated[list, api.Topic(object, accumulate=True)],
        "flash": Annotated[Any, api.EphemeralValue(object, guard=False)],
        "any": Annotated[Any, api.AnyValue(object)],
        "mean": Annotated[float, Mean(float)],
        "messages": Annotated[list, api.add_messages],
        "scratch": Annotated[Any, api.UntrackedValue(object, guard=False)],
    }
    hints |= dict.fromkeys((*model.PADDING, *(model.CORE_KEYS if plain else ())), Any)
    groups = (*model.CORE_KEYS, *keys), model.PASSED_ON, model.HANDED_BACK
    return [TypedDict("State", {key: hints[key] for key in group}) for group in groups]


def _finish(steps):
    """Run a generator that yields the results of calls: a blocking call has already been made."""
    value = None
    try:
        while True:
            value = steps.send(value)
    except StopIteration as stop:
        return stop.value


async def _afinish(steps):
    resume, value = steps.send, None
    while True:
        try:
            value = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = steps.send, await value if inspect.isawaitable(value) else value
        except Exception as error:
            resume, value = steps.throw, error


class Builder:
    """User code is written once, as generators that yield whatever async code would await."""

    def __init__(self, program, world, is_async=False, api=eventpregel):
        self.program, self.world, self.is_async, self.api = program, world, is_async, api
        self.state, self.input, self.output = schemas(
            api, program.keys, program.plain, world.reducers
        )
        self.effects = {
            name: api.effect(self._effect(name), name=name, at_most_once=name == "once")
            for name in ("fetch", "once", "refused", "flaky", "ask_in_effect")
        }
        self.job = api.task(name="job")(self._effect("job"))

    def compile(self, checkpointer):
        return self._graph(self.program.graph, self.api.StateGraph(self.state), checkpointer)

    def _graph(self, graph, builder, checkpointer):
        api = self.api
        retry = api.RetryPolicy(initial_interval=0, jitter=False, max_attempts=50, retry_on=Flaky)
        for node in graph.nodes:
            options = {"defer": node.defer, "retry_policy": retry if node.retries else None}
            if node.doomed:
                options["error_handler"] = self._handler(node)
            builder.add_node(node.name, self._node(node), **options)
        for name in graph.entry:
            builder.add_edge(api.START, name)
        for node in graph.nodes:
            for target in node.edges:
                builder.add_edge(node.name, target)
            if node.router:
                builder.add_conditional_edges(node.name, self._router(node))
        for sources, target in graph.joins:
            builder.add_edge(list(sources), target)
        stops = {"interrupt_before": list(graph.before), "interrupt_after": list(graph.after)}
        return builder.compile(checkpointer, **stops)

    def _node(self, node):
        subgraph = None
        if node.graph:
            ends = {"input_schema": self.input, "output_schema": self.output}
            builder = self.api.StateGraph(self.state, **ends)
            subgraph = self._graph(node.graph, builder, node.graph.memory)
            if not node.wraps:
                return subgraph

        def blocking(state, config):
            return _finish(self._body(node, subgraph, state, config))

        async def awaiting(state, config):
            return await _afinish(self._body(node, subgraph, state, config))

        return awaiting if self.is_async else blocking

    def _body(self, node, subgraph, state, config):
        world, name = self.world, model.token(node, state)
        task_id = config["configurable"]["checkpoint_ns"].rpartition(":")[2]
        world.seen[task_id] = model.picture(state)
        results = []
        try:
            if delay := world.delay(name):
                yield (asyncio if self.is_async else time).sleep(delay)
            for index, act in enumerate(node.acts):
                results.append((yield from self._act(act, name, index, state["prompt"])))
            if node.doomed:
                raise Refused(name)
            if subgraph:
                call = subgraph.ainvoke if self.is_async else subgraph.invoke
                back = yield call(model.passed_on(state))
                results.append({key: back[key] for key in model.HANDED_BACK})
            outcome = model.conclude(self.program, node, state, results)
            world.keep(outcome.update, config)
            return self._result(world.tamper(name, outcome))
        finally:
            world.spoil([state, results])

    def _act(self, act, name, index, prompt):
        if act == "ask":
            return self.api.interrupt(f"{name}/{index}?")
        if act == "spawn":
            results = []
            for job in [self.job(f"{name}/{part}", prompt) for part in "ab"]:
                results.append((yield job if self.is_async else job.result()))
            return results
        try:
            return (yield self.effects[act](name, list(prompt)))
        except Refused as error:
            return f"refused {error}"

    def _effect(self, effect):
        world = self.world

        def steps(name, prompt):
            world.calls.append(self.api.idempotency_key())
            if effect == "refused":
                raise Refused(name)
            if effect == "flaky" and world.fails(name):
                raise Flaky(name)
            result = model.reply(effect, name, self.program.exotic)
            if effect == "ask_in_effect":
                fetched = yield self.effects["fetch"](name, list(prompt))
                result = [fetched, self.api.interrupt(f"{name}/inside?")]
            world.spoil(prompt)
            world.returned(effect, name)
            return result

        def blocking(name, prompt):
            return _finish(steps(name, prompt))

        async def awaiting(name, prompt):
            return await _afinish(steps(name, prompt))

        return awaiting if self.is_async else blocking

    def _handler(self, node):
        return lambda state: self._result(model.handle(node, state))

    def _router(self, node):
        def router(state):
            targets = self._targets(model.route(node, state))
            self.world.spoil(state)
            return targets

        return router

    def _targets(self, chosen):
        return [self.api.Send(*each) if isinstance(each, Push) else each for each in chosen]

    def _result(self, outcome):
        api = self.api
        update = {
            key: api.Overwrite(value.value) if isinstance(value, Replace) else value
            for key, value in outcome.update.items()
        }
        if not outcome.goto and not outcome.to_parent:
            return update
        graph = api.Command.PARENT if outcome.to_parent else None
        return api.Command(graph=graph, update=update, goto=self._targets(outcome.goto))

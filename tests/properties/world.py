"""A model of the world outside a graph, and small programs that pay, ask and remember in it.

Every receipt and answer says what it was given for, so whoever gets one can tell if it is theirs.
The world only takes notes: an assertion inside a node would be one more failure to retry.
"""

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from typing import Annotated, NamedTuple, TypedDict

from eventpregel import (
    START,
    InMemoryStore,
    RetryPolicy,
    StateGraph,
    effect,
    get_store,
    idempotency_key,
    interrupt,
    task,
)

ACCOUNTS, TENANTS = ("ann", "bob"), ("key-of-tenant-one", "key-of-tenant-two")
SOME_TENANT = "a tenant"
"""All that a person can know of one, since a question never shows a key."""

PRICE_UNIT = 100
"""A priced call's amount is the state's price times this, plus a base that no edit changes."""

PATIENCE = 30


# Programs


@dataclass(frozen=True)
class Call:
    verb: str  # "look" is read only, "pay" is ordinary, and "wire" is at most once
    who: str
    base: int = 1
    priced: bool = False

    def amount(self, price):
        return self.base + self.priced * price * PRICE_UNIT


@dataclass(frozen=True)
class Ask:
    topic: str
    priced: bool = False


@dataclass(frozen=True)
class Remember:
    key: str


@dataclass(frozen=True)
class Stumble:
    """A place where the node's own code may fail or crash."""


@dataclass(frozen=True)
class Inside:
    how: str  # "subgraph" or "task"
    body: tuple


@dataclass(frozen=True)
class Fallback:
    first: Call | Inside
    then: Call


@dataclass(frozen=True)
class Together:
    how: str  # "jobs" in a pool or a gather, "settled" to await a gather's every job, or "tasks"
    jobs: tuple


@dataclass(frozen=True)
class Program:
    nodes: tuple
    is_async: bool = False
    retries: bool = False
    keeps_clients: bool = False  # between attempts, with their counters
    drifts: bool = False  # Its clients hold something whose attributes change as it runs.


def steps_of(body):
    for step in body:
        yield step
        match step:
            case Inside():
                yield from steps_of(step.body)
            case Fallback():
                yield from steps_of((step.first, step.then))
            case Together():
                yield from steps_of(sum(step.jobs, ()))


# The world


class Declined(Exception):
    pass


class Outage(Exception):
    pass


class Crash(BaseException):
    """No retry sees it, and no outcome is logged."""


FAULTS = {"declined": Declined, "outage": Outage, "crash": Crash}


class Luck(NamedTuple):
    calls: tuple = ()  # for each in turn: None, a fault, or a "late" one that follows the payment
    stumbles: tuple = ()
    orders: int = 0  # a seed


class Request(NamedTuple):
    verb: str
    who: str
    amount: int
    key: str
    fault: str | None
    receipt: dict | None  # if it took effect


class World:
    def __init__(self, luck):
        self.store = InMemoryStore()
        self.requests = []
        self.delivered = []  # each call or question as the node put it, with what it got
        self.is_down = False  # A crash has to stop the jobs beside the one that met it.
        self.is_calm = self.has_stumbled = False
        # A job that outlives its gather cannot crash the run, as nothing awaits it any more.
        self.has_strays = False
        self.clients = {}
        self.serials = count(1)
        self._calls, self._stumbles = iter(luck.calls), iter(luck.stumbles)
        self._orders = Random(luck.orders)

    def receipt(self, verb, who, amount):
        return {"verb": verb, "who": who, "amount": amount, "serial": next(self.serials)}

    def receipts(self, key):
        return [each.receipt for each in self.requests if each.key == key and each.receipt]

    def serve(self, verb, who, amount):
        """Only "pay" honours idempotency keys, and it trusts them blindly."""
        key, fault, receipt = idempotency_key(), next(self._calls, None), None
        if verb == "pay" and (known := self.receipts(key)):
            self.requests.append(Request(verb, who, amount, key, None, None))
            return known[0]
        if fault not in FAULTS:
            receipt = self.receipt(verb, who, amount)
        self.requests.append(Request(verb, who, amount, key, fault, receipt))
        self._suffer(fault)
        return receipt

    def stumble(self):
        fault = None if self.is_calm else next(self._stumbles, None)
        self.has_stumbled |= fault is not None
        self._suffer(fault)

    def _suffer(self, fault):
        if fault and self.has_strays:
            fault = fault.replace("crash", "outage")
        if fault in ("crash", "late crash"):
            self.is_down = True
        if fault:
            raise FAULTS[fault.removeprefix("late ")]

    def shuffled(self, items):
        return self._orders.sample(items, len(items))

    def note_end(self, job):
        self.has_strays |= job.cancelled() or job.exception() is not None

    def restart(self):
        self.has_strays = False
        if self.is_down:
            self.is_down, self.clients = False, {}


class Client:
    @effect(read_only=True)
    def look(self, amount):
        return self.send("look", amount)

    @effect
    def pay(self, amount):
        return self.send("pay", amount)

    @effect(at_most_once=True)
    def wire(self, amount):
        return self.send("wire", amount)

    @effect(read_only=True)
    async def alook(self, amount):
        return self.send("look", amount)

    @effect
    async def apay(self, amount):
        return self.send("pay", amount)

    @effect(at_most_once=True)
    async def awire(self, amount):
        return self.send("wire", amount)


class Account(Client):
    def __init__(self, world, owner):
        self.serve, self.owner, self.sent = world.serve, owner, 0

    def send(self, verb, amount):
        self.sent += 1
        return self.serve(verb, self.owner, amount)


class Tenant(Client):
    def __init__(self, world, api_key):
        self.serve, self.api_key = world.serve, api_key

    def send(self, verb, amount):
        return self.serve(verb, self.api_key, amount)


# Running a program


class Turns:
    """Lets jobs take their steps in a given order. One that stops gives up the rest of its own."""

    def __init__(self, order, is_async):
        self._order, self._is_async = order, is_async
        self._over = [(asyncio if is_async else threading).Event() for _ in order]

    def _left(self, job):
        return [at for at, j in enumerate(self._order) if j == job and not self._over[at].is_set()]

    @asynccontextmanager
    async def take(self, job):
        at = self._left(job)[0]
        for earlier in self._over[:at]:
            if self._is_async:
                await earlier.wait()
            elif not earlier.wait(PATIENCE):
                raise TimeoutError("A job never got its turn.")
        yield
        self._over[at].set()

    def leave(self, job, *_):
        for at in self._left(job):
            self._over[at].set()


def run_blocking(coroutine):
    """One interpreter serves both kinds of program. In a blocking one it never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A blocking program has awaited something.")


@task(ignore=["work"])
def errand(body, price, work):
    return run_blocking(work())


@task(ignore=["work"])
async def aerrand(body, price, work):
    return await work()


class State(TypedDict):
    price: int
    trail: Annotated[list, operator.add]


class Part(TypedDict, total=False):
    body: str
    price: int
    got: list


class Interpreter:
    """Each step gives a list of pairs: what was asked for, and what came back."""

    def __init__(self, program, world):
        self.program, self.world, self.is_async = program, world, program.is_async
        inner = (step for step in steps_of(sum(program.nodes, ())) if isinstance(step, Inside))
        self._bodies = {repr(step.body): step.body for step in inner}
        builder = StateGraph(Part).add_node("part", self._as_node(self._part))
        self._subgraph = builder.add_edge(START, "part").compile()

    def compile(self, log):
        retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=(Outage, Declined))
        builder, previous = StateGraph(State), START
        for number, body in enumerate(self.program.nodes):
            name, node = f"n{number}", self._as_node(partial(self._node, body))
            builder.add_node(name, node, retry_policy=retry if self.program.retries else None)
            builder.add_edge(previous, name)
            previous = name
        return builder.compile(log, store=self.world.store)

    def _as_node(self, function):
        async def awaited(state):
            return await function(state)

        return awaited if self.is_async else lambda state: run_blocking(function(state))

    async def _node(self, body, state):
        if not self.program.keeps_clients:
            self.world.clients = {}
        return {"trail": await self._run(body, state["price"])}

    async def _part(self, state):
        return {"got": await self._run(self._bodies[state["body"]], state["price"])}

    async def _run(self, body, price):
        return [pair for step in body for pair in await self._step(step, price)]

    async def _step(self, step, price):
        if self.world.is_down:
            raise Crash
        match step:
            case Call():
                wanted = {"verb": step.verb, "who": step.who, "amount": step.amount(price)}
                return self._note(wanted, await self._call(**wanted))
            case Ask():
                question = {"topic": step.topic, "price": price if step.priced else None}
                return self._note(question, interrupt(question))
            case Remember():
                get_store().put(("notes",), step.key, {"serial": price})
            case Stumble():
                self.world.stumble()
            case Fallback():
                try:
                    return await self._step(step.first, price)
                except Declined:
                    return await self._step(step.then, price)
            case Inside(how="task"):
                return await self._result(self._spawn(step.body, price, self._run))
            case Inside():
                given = {"body": repr(step.body), "price": price}
                ended = (self._subgraph.ainvoke if self.is_async else self._subgraph.invoke)(given)
                ended = await ended if self.is_async else ended
                assert given.items() <= ended.items(), "It is the result of another input."
                return ended["got"]
            case Together():
                return [pair for got in await self._together(step, price) for pair in got]
        return []

    def _note(self, wanted, got):
        self.world.delivered.append((wanted, got))
        return [[wanted, got]]

    async def _call(self, verb, who, amount):
        kind = Account if who in ACCOUNTS else Tenant
        client = self.world.clients.setdefault(who, kind(self.world, who))
        client.world = self.world if self.program.drifts else None
        if self.is_async:
            return await getattr(client, f"a{verb}")(amount)
        return getattr(client, verb)(amount)

    def _spawn(self, body, price, run):
        return (aerrand if self.is_async else errand)(repr(body), price, partial(run, body, price))

    async def _result(self, future):
        return await future if self.is_async else future.result()

    async def _together(self, step, price):
        order = self.world.shuffled([job for job, body in enumerate(step.jobs) for _ in body])
        turns = Turns(order, self.is_async)

        async def work(job, body, price):
            got = []
            try:
                for each in body:
                    async with turns.take(job):
                        got += await self._step(each, price)
            finally:
                turns.leave(job)
            return got

        jobs = list(enumerate(step.jobs))
        if step.how == "tasks":
            futures = [self._spawn(body, price, partial(work, job)) for job, body in jobs]
            for job, future in enumerate(futures):  # One that is served takes no turn.
                future.add_done_callback(partial(turns.leave, job))
        elif self.is_async:
            futures = [asyncio.ensure_future(work(job, body, price)) for job, body in jobs]
        else:
            with ThreadPoolExecutor(len(jobs)) as pool:
                futures = [pool.submit(run_blocking, work(*job, price)) for job in jobs]
        if not self.is_async:
            wait(futures)
        elif step.how == "settled":
            await asyncio.gather(*futures, return_exceptions=True)
        else:
            for future in futures:
                future.add_done_callback(self.world.note_end)
            await asyncio.gather(*futures)
        if self.world.is_down:
            raise Crash
        return [future.result() for future in futures]

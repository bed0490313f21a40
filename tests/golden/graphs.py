"""The graphs behind the golden logs. Their paused threads are resumed, so these must not change."""

import asyncio
import itertools
import operator
import threading
from contextlib import suppress
from typing import Annotated, Any, TypedDict

from eventpregel import (
    END,
    MISSING,
    START,
    BaseChannel,
    Command,
    EphemeralValue,
    NodeBuilder,
    Pregel,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    idempotency_key,
    interrupt,
    record_client,
    task,
)
from tests.golden.values import VALUES, Declined, tangled_error

LONG = "A text that is long enough to be stored as a difference from an earlier one. " * 3


def merge(old, new):
    return {key: value for key, value in (old | new).items() if value is not None}


def last_two(old, new):
    return (old + new)[-2:]


class State(TypedDict, total=False):
    value: Any
    text: str
    items: Annotated[list, operator.add]
    files: Annotated[dict, merge]
    recent: Annotated[list, last_two]
    story: Annotated[str, operator.add]
    flash: Annotated[Any, EphemeralValue]


def sequence(**nodes):
    return StateGraph(State).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def values():
    def fail(state):
        raise tangled_error()

    return sequence(keep=lambda state: {"value": VALUES}, fail=fail)


def deltas():
    """Every delta operation and kind of reference, Sends, a join and a Command."""
    summarise = effect(lambda text: text.upper(), name="summarise")

    def first(state):
        files = {"a": LONG, "b": "short", "c": {"lines": [LONG]}}
        return {"text": LONG, "files": files, "recent": [LONG, "x"], "story": LONG, "flash": 1}

    def second(state):
        summarise(LONG)
        summarise(LONG + "!")
        files = {"b": None, "c": {"lines": [LONG, "more"]}, "d": LONG.upper()}
        update = {"text": LONG + "!", "files": files}
        update |= {"recent": ["y"], "story": LONG.lower()}
        return Command(update=update, goto=Send("sent", {"text": LONG + "1"}))

    builder = sequence(first=first, second=second)
    builder.add_node("sent", lambda given: {"text": given["text"] + " and more"})
    builder.add_node("left", lambda state: {"items": ["left"]})
    builder.add_node("join", lambda state: {"items": ["join"]})
    builder.add_conditional_edges("sent", lambda state: "left", ["left", END])
    return builder.add_edge(["second", "left"], "join")


def lanes():
    """Two heavy histories take turns in every kind of slot."""
    echo = effect(lambda text: text, name="echo")
    inner = sequence(keep=lambda state: {"value": [state["text"]]}).compile()

    def both(state):
        return [f"{text * 10}{len(state['items'])}" for text in (LONG, LONG.upper())]

    def turn(state):
        for text in both(state):
            inner.invoke({"text": echo(text)})
        return Command(goto=[Send("sent", text) for text in both(state)])

    def ask(state):
        return {"items": [interrupt(both(state)[0])[-1]]}

    builder = StateGraph(State).add_node(turn).add_node(ask).add_node("sent", lambda text: None)
    return builder.add_edge(START, "turn").add_edge("sent", "ask")


class Mean(BaseChannel):
    """Shows one thing and saves another."""

    total, count = 0, 1

    def from_checkpoint(self, checkpoint):
        channel = Mean()
        if checkpoint is not MISSING:
            channel.total, channel.count = checkpoint
        return channel

    def update(self, values):
        self.total, self.count = self.total + sum(values), self.count + len(values)
        return bool(values)

    def get(self):
        return self.total // self.count

    def checkpoint(self):
        return [self.total, self.count]


def channels(log):
    double = NodeBuilder().subscribe_only("a").do(lambda a: 2 * a).write_to("b")
    parts = {"a": EphemeralValue(int), "b": Mean()}
    return Pregel(
        nodes={"double": double},
        channels=parts,
        input_channels=["a"],
        output_channels=["b"],
        checkpointer=log,
    )


def failures():
    """A retry that forgets a call, a question on a second attempt, a handler, rejected writes."""
    answers = iter(["bad", "good", "unused"])
    model = effect(lambda: next(answers), name="model", fresh_on_retry=True)
    writes = [{"items": ["mended"]}, {"items": "not a list"}]
    prices = [11, 11, 10]

    def flaky(state):
        if state.get("value") is None and model() == "bad":
            raise ConnectionError("a bad answer")
        return {"value": interrupt(f"pay {prices.pop()}?")}

    def broken(state):
        raise Declined(51)

    builder = StateGraph(State).add_edge(START, "flaky").add_edge("flaky", "broken")
    retry = RetryPolicy(initial_interval=0, max_attempts=2)
    builder.add_node(flaky, retry_policy=retry)
    builder.add_node(
        broken,
        retry_policy=retry._replace(retry_on=Declined),
        error_handler=lambda state: Command(goto="rejected"),
    )
    return builder.add_node("rejected", lambda state: writes.pop())


def family():
    """A subgraph that remembers, and one that leaves by a Command to its parent."""
    remembers = sequence(count=lambda state: {"value": state.get("value", 0) + 1}).compile(True)
    leaves = sequence(leave=lambda state: Command(graph=Command.PARENT, goto="last")).compile()
    builder = sequence(remembers=remembers, leaves=leaves)
    return builder.add_node("last", lambda state: {"items": ["last"]})


def halves():
    """One step, of which one task finishes and two ask."""

    def twice(state):
        with suppress(Exception):
            interrupt("first?")
        interrupt("second?")

    builder = StateGraph(State).add_node("done", lambda state: {"items": ["done"]})
    builder.add_node(
        "asks", lambda state: {"value": interrupt("go on?", response_schema={"type": "string"})}
    ).add_node(twice)
    for name in ("done", "asks", "twice"):
        builder.add_edge(START, name)
    return builder.add_node("after", lambda state: {"items": ["after"]}).add_edge("done", "after")


class Died(BaseException):
    pass


def payments(calls, die=False):
    """Pauses inside a subgraph, after each kind of call. Those that are made go into `calls`."""

    def call(what, details=None):
        calls.append((what, idempotency_key()))
        if what == "declined":
            raise Declined(51)
        if die and what in ("in flight", "once"):
            raise Died
        return f"{what} {len(calls)}"

    plain, spawn = effect(call, name="call"), task(name="spawn")(call)
    keyed = effect(call, name="keyed", key="order 7")
    once = effect(call, name="once", at_most_once=True)

    @effect(name="checkout")
    def checkout():
        return [plain("nested"), interrupt({"confirm": {"b", "a"}, "total": 9.5})]

    def pay(state):
        details = {key: VALUES[key] for key in ("json", "set", "dict", "decimal", "object")}
        results = [plain("a", details), plain("twin"), plain("twin"), keyed("keyed")]
        try:
            plain("declined")
        except Declined as error:
            results.append(error.code)
        results += [spawn("task").result(), interrupt("first?"), *checkout()]
        last = once if state["value"] == "once" else plain
        return {"items": [*results, last(state["value"])]}

    return sequence(inner=sequence(pay=pay).compile(name="payments"))


def outside(calls):
    """Its first attempt fails with its subgraph. The second catches that, and then pauses."""
    import httpx

    def serve(request):
        calls.append(request.url.host)
        return httpx.Response(200, json={"n": len(calls)})

    def decline(state):
        calls.append("card")
        raise ConnectionError("declined")

    client = record_client(httpx.Client(transport=httpx.MockTransport(serve)))
    card = StateGraph(State).add_node(decline).add_edge(START, "decline").compile(name="card")

    @effect(fresh_on_retry=True)
    def is_first():
        return "card" not in calls

    def node(state, store):
        for n in 1, 2:
            store.put(("golden",), "k", {"n": n})
        items = [store.search(("golden",))[0].value["n"]]
        items.append(client.post("http://127.0.0.1/orders?key=a", json={"sum": 5}).json()["n"])
        gives_up = is_first()
        try:
            card.invoke({})
        except ConnectionError as error:
            if gives_up:
                raise
            items.append(str(error))
        return {"items": [*items, interrupt("go on?")]}

    retry = RetryPolicy(initial_interval=0, jitter=False)
    return StateGraph(State).add_node(node, retry_policy=retry).add_edge(START, "node")


def payees():
    inner = sequence(ask=lambda state: {"text": interrupt(state["value"])}).compile()
    return sequence(
        each=lambda s: {"items": [inner.invoke({"value": v})["text"] for v in s["value"]]}
    )


def side_by_side():
    inner = sequence(echo=lambda state: {"text": state["value"]}).compile()

    async def node(state):
        ended = await asyncio.gather(*(inner.ainvoke({"value": name}) for name in ("ann", "bob")))
        return {"items": [each["text"] for each in ended]}

    return StateGraph(State).add_node(node).add_edge(START, "node")


def doubts():
    """A receiver that counts, a failed request, an unstorable result and a drifting argument."""
    import httpx

    attempts = itertools.count()
    client = record_client(
        httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(503)))
    )

    class Safe:
        def __init__(self):
            self.name, self.uses = "front", 0

        @effect
        def lock(self, api_key):
            self.uses += 1
            return threading.Lock()

    note = effect(lambda attempt: attempt, name="note")

    def node(state):
        client.post("http://127.0.0.1/orders")
        note(next(attempts) > 1)
        return {"items": [Safe().lock("made-up-key")]}

    return StateGraph(State).add_node(node).add_edge(START, "node")


def second_thoughts():
    """A call that is cancelled for another, whose argument differs on every attempt."""
    attempts, begun = itertools.count(), []
    stamp = effect(lambda attempt: "stamped", name="stamp")

    @effect
    async def hang():
        begun[-1].set()
        await asyncio.Event().wait()

    async def node(state):
        if not (attempt := next(attempts)):
            begun.append(asyncio.Event())
            job = asyncio.create_task(hang())
            await begun[-1].wait()
            job.cancel()
            await asyncio.wait([job])
        return {"items": [stamp(attempt), interrupt("done?")]}

    return StateGraph(State).add_node(node).add_edge(START, "node")


def renamed(prefix):
    """A subgraph waits beside a task that has finished, and a join waits for both."""
    value, quick, inner, ask = (f"{prefix}_{name}" for name in ("value", "quick", "inner", "ask"))
    state = TypedDict("Renamed", {value: int, "out": Any}, total=False)
    pay = effect(lambda: "paid", name=f"{prefix}_pay")
    asking = StateGraph(state).add_node(ask, lambda _: {"out": [pay(), interrupt("ship?")]})
    subgraph = asking.add_edge(START, ask).compile()
    builder = (
        StateGraph(state).add_node(quick, lambda _: {value: 2}).add_node("end", lambda _: None)
    )
    builder.add_node(inner, lambda given: {"out": subgraph.invoke(given)["out"]})
    return builder.add_edge(START, quick).add_edge(START, inner).add_edge([quick, inner], "end")

"""Programs as plain data, and what their nodes, routers and reducers compute.

This is the "user code" that both the oracle and a real graph run. It knows nothing of supersteps.
Each task hashes all that it sees into a *token* and derives its output from that, so one wrong
value, type or order anywhere changes the final state.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import blake2b
from typing import NamedTuple

CORE_KEYS = ("trail", "chain", "clock", "fuel", "prompt")
EXTRA_KEYS = (
    "last",
    "pile",
    "table",
    "text",
    "topic",
    "archive",
    "flash",
    "any",
    "mean",
    "scratch",
    "messages",
)
PADDING = tuple(f"pad{number}" for number in range(16))
"""Plain keys that make a state wide."""
PASSED_ON = ("chain", "clock", "fuel", "prompt")
"""What a Send carries and a subgraph takes in."""
HANDED_BACK = ("trail", "chain")
"""What a subgraph returns."""

MESSAGE_IDS = ("m0", "m1", None)
ACTS = ("fetch", "once", "spawn", "refused", "flaky", "ask", "ask_in_effect")


class Jump(NamedTuple):
    """A way to choose what runs next. `back` closes cycles, and only while there is fuel."""

    ahead: tuple = ()
    back: tuple = ()
    sends: tuple = ()
    alone: bool = False  # one target at most


class Node(NamedTuple):
    name: str
    writes: tuple = ()
    overwrites: tuple = ()
    acts: tuple = ()
    edges: tuple = ()
    router: Jump | None = None
    goto: Jump | None = None
    escape: tuple | None = None  # returns a Command for the parent graph, going to these nodes
    graph: "Graph | None" = None
    wraps: bool = False  # calls `graph` from its code, instead of being it
    defer: bool = False
    retries: bool = False
    doomed: bool = False  # always raises, so that its error handler runs


class Graph(NamedTuple):
    nodes: tuple
    entry: tuple
    joins: tuple = ()
    before: tuple = ()
    after: tuple = ()
    memory: bool | None = None  # a subgraph's `checkpointer`

    def walk(self):
        for node in self.nodes:
            yield node
            if node.graph:
                yield from node.graph.walk()


class Program(NamedTuple):
    graph: Graph
    keys: tuple
    turns: tuple
    limit: int = 100
    exotic: bool = True  # writes values that JSON lacks
    plain: bool = False  # no key has a reducer, and one task runs at a time


class Push(NamedTuple):
    node: str
    arg: dict


class Replace(NamedTuple):
    value: object


class Outcome(NamedTuple):
    update: dict
    goto: tuple = ()
    to_parent: bool = False


@dataclass
class Point:
    x: object
    tags: list


def exact(value):
    """Text that tells apart what `==` does not: 1 from True, and one key order from another."""
    if isinstance(value, dict):
        inside = ", ".join(f"{exact(key)}: {exact(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        inside = ", ".join(map(exact, value))
    elif isinstance(value, set | frozenset):
        inside = ", ".join(sorted(map(exact, value)))
    else:
        return repr(value)
    return f"{type(value).__name__}({inside})"


def picture(state):
    """A state, for comparing. The untracked key stands outside every promise."""
    state = {key: state[key] for key in sorted(state) if key in _COMPARED}
    if "messages" in state:
        state["messages"] = list(map(_message, state["messages"]))
    return {key: exact(value) for key, value in state.items()}


def _message(message):
    """A dict or a LangChain object alike. An id that the engine made up differs by branch."""
    fields = message if isinstance(message, dict) else vars(message)
    return fields["content"], fields.get("id") if fields.get("id") in MESSAGE_IDS else None


_COMPARED = {*CORE_KEYS, *EXTRA_KEYS, *PADDING} - {"scratch"}


def number(*parts):
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=4).digest())


def token(node, state):
    return f"{node.name}:{number(picture(state)):08x}"


def sample(n, exotic):
    """A new value, often one that equals another of a different type or key order."""
    values = [1, True, 1.0, None, {"a": 1, "b": [2]}, {"b": [2], "a": 1}, [1, [2]], "é" * 200]
    if exotic:
        values += [(1, [2]), {1, (2,)}, b"\0", float("nan"), 2**70, Decimal("1.0"), {1: "x"}]
        values += [Point(1, ["t"]), datetime(2020, 1, 1, tzinfo=UTC), "a\udc80"]
    return values[n % len(values)]


# Reducers


def chain(old, new):
    return (old * 31 + new) % 1_000_003


def pile(old, new):
    old.insert(len(old) // 2, new)
    return old


def table(old, new):
    """In place. A key that is written moves to the end, and None removes it."""
    for key, value in new.items():
        old.pop(key, None)
        if value is not None:
            old[key] = value
    return old


def highest(old, new):
    return max(old, new)


# Nodes and routers


def conclude(program, node, state, results):
    """What a node returns, given what its acts and its subgraph gave it."""
    name = token(node, state)
    n = number(name, exact(results))
    update = {"trail": [name], "chain": n, "clock": state.get("clock", 0) + 1}
    update |= {key: _write(key, state, number(n, key), program.exotic) for key in node.writes}
    update |= {key: Replace([n]) for key in node.overwrites}
    if node.escape is not None and n % 3:
        return Outcome(update, node.escape, to_parent=True)
    return Outcome(update, choose(node.goto, state, n) if node.goto else ())


def _write(key, state, n, exotic):
    match key:
        case "prompt":
            return [*state["prompt"], f"line {n} " * 8]
        case "table":
            return {f"k{n % 3}": sample(n // 3, exotic)}
        case "text":
            return f"word {n} " * 5
        case "topic" | "archive":
            return [n, [n]] if n % 2 else n
        case "messages":
            return [{"role": "user", "content": f"hello {n}", "id": MESSAGE_IDS[n % 3]}]
        case "mean":
            return n % 100
        case "scratch":
            return object()
    return sample(n, exotic)


def handle(node, state):
    """What a doomed node's error handler returns."""
    return Outcome({"trail": [f"handled {token(node, state)}"]})


def route(node, state):
    return choose(node.router, state, number(picture(state)))


def choose(jump, state, n):
    chosen = [name for bit, name in enumerate(jump.ahead) if n >> 2 * bit & 3]
    if state["clock"] < state["fuel"]:
        chosen += jump.back
    for index, name in enumerate(jump.sends):
        # Now and then two Sends are identical.
        arg = passed_on(state) | {"chain": n % 7 * index, "clock": state["clock"] + 1}
        chosen.append(Push(name, arg))
    return tuple(chosen[-1:] if jump.alone else chosen)


def passed_on(state):
    return {key: list(state[key]) if key == "prompt" else state[key] for key in PASSED_ON}


# The outside world


def reply(effect, name, exotic):
    return [effect, sample(number(effect, name), exotic)]


def answer(question):
    return {"to": question, "is": [number(question) % 5]}

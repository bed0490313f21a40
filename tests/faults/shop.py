"""One graph with every moving part, and the checks that any run of it must pass, however it fared.

The outside world is a file, so that it outlives the process which called it.
"""

import os
from collections import defaultdict

from eventpregel import (
    END,
    START,
    Command,
    EmptyInputError,
    Send,
    StateGraph,
    effect,
    idempotency_key,
    interrupt,
    task,
)
from tests.faults.support import State, on


class Shop:
    """Each round reserves, fans out to pay, ships in a subgraph and asks for approval."""

    def __init__(self, folder, rounds=2, padding=0):
        self.folder, self.rounds, self._padding = folder, rounds, "x" * padding
        self._closed, self._prefixes = {}, defaultdict(list)

    def note(self, book, *words):
        fd = os.open(self.folder / book, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(fd, f"{' '.join(map(str, words))}\n".encode())
        finally:
            os.close(fd)

    def read(self, book):
        path = self.folder / book
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def call(self, thread, what):
        self.note("calls", thread, what, idempotency_key())
        return what

    def compile(self, log):
        call, spawn = effect(self.call), task(self.call)

        def name(config, step, state):
            thread, what = config["configurable"]["thread_id"], f"{step}{state['value']}"
            self.note("nodes", thread, what)
            return thread, what

        def reserve(state, config):
            return {"items": [call(*name(config, "reserve", state))], "out": self._padding}

        def pay(state, config):
            return {"items": [call(*name(config, "pay", state))]}

        def pack(state, config):
            thread, what = name(config, "pack", state)
            return {"out": [f.result() for f in [spawn(thread, what + part) for part in "ab"]]}

        def label(state, config):
            return {"out": [*state["out"], call(*name(config, "label", state))]}

        shipping = StateGraph(State).add_sequence([pack, label]).add_edge(START, "pack").compile()

        def ship(state):
            return {"items": shipping.invoke({"value": state["value"]})["out"]}

        def approve(state):
            return {"items": [interrupt(state["value"])], "value": state["value"] + 1, "out": None}

        def parts(state):
            return [Send("pay", {"value": f"{state['value']}{part}"}) for part in "abc"]

        builder = StateGraph(State).add_node(reserve).add_sequence([pay, ship, approve])
        builder.add_edge(START, "reserve").add_conditional_edges("reserve", parts, ["pay"])
        builder.add_conditional_edges(
            "approve", lambda state: "reserve" if state["value"] < self.rounds else END
        )
        return builder.compile(log)

    def finish(self, way, app, thread="t", **arguments):
        """Take the thread from wherever it stands to its end."""
        config = on(thread, recursion_limit=100)
        try:
            result = way.run(app, None, config, **arguments)
        except EmptyInputError:
            result = way.run(app, {"value": 0}, config, **arguments)
        while asked := result.get("__interrupt__"):
            self.note("returned", thread, len(result["items"]))
            result = way.run(app, Command(resume=f"yes{asked[0].value}"), config, **arguments)
        self.note("returned", thread, len(result["items"]))
        return result

    def expected(self):
        steps = [
            "reserve{}",
            "pay{}a",
            "pay{}b",
            "pay{}c",
            "pack{}a",
            "pack{}b",
            "label{}",
            "yes{}",
        ]
        items = [step.format(n) for n in range(self.rounds) for step in steps]
        return {"value": self.rounds, "out": None, "items": items}

    def check_stopped(self, log, thread="t"):
        """Check a thread whose run was cut short, and note what must now never happen again."""
        events, calls, nodes = list(log.events(thread)), self.read("calls"), self.read("nodes")
        if returned := [int(count) for name, count in self.read("returned") if name == thread]:
            assert len(log.state(thread)["items"]) >= max(returned), "a returned result was lost"
        keys = {event.idempotency_key for event in events if event.kind == "effect_started"}
        assert {key for name, _, key in calls if name == thread} <= keys, "an unlogged call"
        for event in events:
            if event.kind == "effect_finished" and event.outcome == "returned":
                self._closed.setdefault((thread, "calls", event.result), len(calls))
            elif event.kind == "task_wrote" and event.node in ("reserve", "pay"):
                [what] = dict(event.writes)["items"]
                self._closed.setdefault((thread, "nodes", what), len(nodes))
        self._prefixes[thread].append([event.hash for event in events])

    def check_done(self, log, thread="t"):
        """The result is right, nothing logged was lost or repeated, and each call had one key."""
        assert log.state(thread) == self.expected()
        hashes = [event.hash for event in log.events(thread)]
        assert all(hashes[: len(prefix)] == prefix for prefix in self._prefixes[thread])
        assert log.verify(thread).ok
        keys = defaultdict(set)
        for book in ("calls", "nodes"):
            for line, (name, what, *key) in enumerate(self.read(book)):
                if name == thread:
                    assert line < self._closed.get((name, book, what), line + 1), f"{what} again"
                    keys[what].update(key)
        calls = [item for item in self.expected()["items"] if not item.startswith("yes")]
        assert [len(keys[what]) for what in calls] == [1] * len(calls)

import asyncio
import inspect
import os
from typing import Any, TypedDict

import pytest

from eventpregel import START, EventLog, StateGraph
from tests.migrating.server import Server

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    out: Any


class Rig:
    """A graph of one node on a log file, run in whichever way the node needs."""

    def __init__(self, folder):
        self.folder, self.log = folder, EventLog(folder / "log.db", fsync=False)

    def build(self, body, **options):
        async def awaiting(state):
            return {"out": await body()}

        self.is_async = inspect.iscoroutinefunction(body)
        node = awaiting if self.is_async else lambda state: {"out": body()}
        builder = StateGraph(State).add_node("node", node, **options).add_edge(START, "node")
        self.app = builder.compile(self.log)
        return self

    def invoke(self, given, config=CONFIG, **options):
        if self.is_async:
            return asyncio.run(self.app.ainvoke(given, config, **options)).get("out")
        return self.app.invoke(given, config, **options).get("out")

    def run(self, body, **options):
        return self.build(body, **options).invoke({"out": None})

    def replay(self):
        if self.is_async:
            return asyncio.run(self.app.areplay(self.log, "t"))
        return self.app.replay(self.log, "t")

    def replays_without(self, server):
        server.stop()
        report = self.replay()
        assert report.ok, str(report)

    def events(self, kind):
        return [event for event in self.log.events("t") if event.kind == kind]

    def results(self):
        return [event.result for event in self.events("effect_finished")]

    def stored(self):
        return b"".join(path.read_bytes() for path in self.folder.glob("log.db*") if path.is_file())


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.log.close()


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    server = Server()
    yield server
    server.stop()

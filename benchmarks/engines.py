"""The two engines behind one face, so that each workload is written once."""

import importlib
import sqlite3
from contextlib import asynccontextmanager, contextmanager


class EventPregel:
    def __init__(self):
        self.api = importlib.import_module("eventpregel")
        self.Send = self.api.Send

    def reducer(self, function):
        return function

    @contextmanager
    def saver(self, path, fsync=True):
        with self.api.EventLog(path, fsync=fsync) as log:
            yield log

    @asynccontextmanager
    async def async_saver(self, path):
        with self.saver(path) as log:
            yield log

    def postgres(self, url):
        return self.saver(url)

    def run_on(self, saver, agent):
        return self.api.adopt(agent, saver)


class LangGraph:
    """With the same `PRAGMA synchronous` as eventpregel uses, and WAL as both do."""

    def __init__(self):
        self.api = importlib.import_module("langgraph.graph")
        self.Send = importlib.import_module("langgraph.types").Send

    def reducer(self, function):
        return function

    @contextmanager
    def saver(self, path, fsync=True):
        from langgraph.checkpoint.sqlite import SqliteSaver

        connection = sqlite3.connect(path, check_same_thread=False)
        saver = SqliteSaver(connection)
        saver.setup()
        connection.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        yield saver
        connection.close()

    @asynccontextmanager
    async def async_saver(self, path):
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            await saver.setup()
            await saver.conn.execute("PRAGMA synchronous = FULL")
            yield saver

    @contextmanager
    def postgres(self, url):
        from langgraph.checkpoint.postgres import PostgresSaver

        with PostgresSaver.from_conn_string(url) as saver:
            saver.setup()
            yield saver

    def run_on(self, saver, agent):
        return agent.copy({"checkpointer": saver})


class LangGraphDelta(LangGraph):
    """LangGraph with its lists in a `DeltaChannel`."""

    def reducer(self, function):
        from langgraph.channels import DeltaChannel

        return DeltaChannel(lambda old, writes: function(old, [x for w in writes for x in w]))


ENGINES = {"eventpregel": EventPregel, "langgraph": LangGraph, "langgraph-delta": LangGraphDelta}

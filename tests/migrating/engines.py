"""The same names from either library, so that one piece of graph code runs on both."""

import sqlite3
from contextlib import closing, contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest

import eventpregel

pytest.importorskip("langgraph.checkpoint.sqlite")
pytest.importorskip("ormsgpack")

_MODULES = ("graph", "types", "channels", "func", "errors", "pregel")

LANGGRAPH = SimpleNamespace(
    **{
        name: getattr(module, name)
        for module in (import_module(f"langgraph.{part}") for part in _MODULES)
        for name in module.__all__
    }
)


@contextmanager
def saver(path, **options):
    from langgraph.checkpoint.sqlite import SqliteSaver

    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        yield SqliteSaver(connection, **options)


def on_both(scenario):
    """What `scenario(lib, checkpointer)` gives here, having checked that LangGraph agrees."""
    from langgraph.checkpoint.memory import InMemorySaver

    with eventpregel.EventLog() as log:
        ours = scenario(eventpregel, log)
    theirs = scenario(LANGGRAPH, InMemorySaver())
    assert ours == theirs, f"\nours:   {ours}\ntheirs: {theirs}"
    return ours


def thread(name="t", **more):
    return {"configurable": {"thread_id": name}, **more}

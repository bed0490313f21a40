"""The same names from either library, so that one piece of graph code runs on both."""

import sqlite3
from contextlib import closing, contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest

pytest.importorskip("langgraph.checkpoint.sqlite")
pytest.importorskip("ormsgpack")

_MODULES = ("graph", "types", "channels", "func", "errors")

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


def thread(name="t", **more):
    return {"configurable": {"thread_id": name}, **more}

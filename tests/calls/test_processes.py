"""Effects in a process that a task has forked."""

import multiprocessing
import os

import pytest

from eventpregel import Command, LogError, effect, interrupt
from tests.engine.support import PATIENCE, THREAD, events, graph

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@effect
def note(path):
    with open(path, "a") as file:
        return file.write("x")


def in_pool(path):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(note, [path, path]).get(PATIENCE)


def test_an_effect_in_a_forked_worker_is_refused_with_its_cause(log, tmp_path):
    app = graph("START a", a=lambda state: {"trail": in_pool(tmp_path / "notes")}).compile(log)
    with pytest.raises(LogError, match=r"forked.*multiprocessing.*pool of threads.*@effect"):
        app.invoke({}, THREAD)
    assert not (tmp_path / "notes").exists()


def test_an_effect_around_the_pool_records_its_work_as_one_call(log, tmp_path):
    def node(state):
        written = effect(in_pool)(tmp_path / "notes")
        return {"trail": [*written, interrupt("Go on?")]}

    app = graph("START a", a=node).compile(log)
    app.invoke({}, THREAD)
    assert app.invoke(Command(resume="yes"), THREAD) == {"trail": [1, 1, "yes"]}
    assert (tmp_path / "notes").read_text() == "xx"
    assert len(events(log, "effect_started")) == 1

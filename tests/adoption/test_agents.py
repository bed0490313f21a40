"""Every agent gives what LangGraph gives, and then resumes, replays and forks."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import eventpregel
from eventpregel import EventLog
from eventpregel.whatif.worker import Worker
from tests.adoption.agents import AGENTS, World
from tests.adoption.support import CONTEXT, invoke, on, plain, replay

pytestmark = [
    pytest.mark.filterwarnings("error::eventpregel.GraphWarning"),
    pytest.mark.filterwarnings("ignore:.*(create_react_agent|in beta)"),
]


def on_langgraph(name, folder, is_async=False):
    from langgraph.checkpoint.memory import InMemorySaver

    world = World(folder)
    graph, inputs = AGENTS[name](world)
    graph.checkpointer = InMemorySaver()
    results = [plain(invoke(graph, given, is_async=is_async)) for given in inputs]
    return results, plain(graph.get_state(on("t")).values), Counter(world.calls)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_runs_as_on_langgraph_and_replays_and_forks(name, log, is_async, tmp_path):
    results, state, calls = on_langgraph(name, tmp_path, is_async)
    world = World(tmp_path)
    graph, inputs = AGENTS[name](world)
    app = eventpregel.adopt(graph, log)
    assert [plain(invoke(app, given, is_async=is_async)) for given in inputs] == results
    assert plain(app.get_state(on("t")).values) == state
    assert Counter(world.calls) <= calls
    assert log.verify().ok

    made = list(world.calls)
    report = replay(app, log, is_async=is_async)
    assert report.ok, str(report)

    first_step = next(event for event in log.events("t") if event.kind == "step_planned")
    fork = log.fork("t", first_step.offset, into="fork")
    again = [invoke(app, given, fork, is_async=is_async) for given in [None, *inputs[1:]]]
    assert plain(again[-1]) == results[-1]
    assert [call for call in world.calls[len(made) :] if " " in call] == []  # no tool

    made = list(world.calls)
    # As if the first step had changed, so that all of the thread is run again.
    changed = eventpregel.Divergence("t", first_step.offset, "", 0, None, "write", "pretended")
    with mock.patch.object(Worker, "divergence", return_value=changed):
        [found] = eventpregel.what_if(graph, log, "t", context=CONTEXT, use_async=is_async).threads
    assert (str(found), world.calls) == ("t same", made)


CASES = [(name, is_async, f"{name} {is_async}") for name in AGENTS for is_async in (False, True)]


def finish(folder):
    """What the second process does."""
    finished = {}
    with EventLog(folder / "log.db", fsync=False) as log:
        for name, is_async, thread in CASES:
            world = World(folder)
            world.calls += json.loads((folder / f"{thread}.json").read_text())
            graph, inputs = AGENTS[name](world)
            app = eventpregel.adopt(graph, log)
            results = [invoke(app, given, thread, is_async=is_async) for given in inputs[1:]]
            finished[thread] = plain(results), world.calls
    (folder / "finished.json").write_text(json.dumps(finished))


def test_every_agent_resumes_in_a_new_process(tmp_path):
    with EventLog(tmp_path / "log.db", fsync=False) as log:
        for name, is_async, thread in CASES:
            world = World(tmp_path)
            graph, inputs = AGENTS[name](world)
            app = eventpregel.adopt(graph, log)
            invoke(app, inputs[0], thread, is_async=is_async)
            assert app.get_state(on(thread)).next, thread
            (tmp_path / f"{thread}.json").write_text(json.dumps(world.calls))
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True, timeout=150)
    finished = json.loads((tmp_path / "finished.json").read_text())
    on_theirs = {name: on_langgraph(name, tmp_path) for name in AGENTS}
    for name, _, thread in CASES:
        (results, calls), (expected, _, their_calls) = finished[thread], on_theirs[name]
        assert results == expected[1:], thread
        assert Counter(calls) <= their_calls, thread


if __name__ == "__main__":
    finish(Path(sys.argv[1]))

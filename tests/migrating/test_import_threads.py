"""Each scenario runs in LangGraph, is imported, and must then read and go on alike in both."""

import sqlite3
from contextlib import closing
from datetime import datetime
from functools import partial

import pytest

import eventpregel
from eventpregel import EventLog, import_langgraph
from tests.migrating.engines import LANGGRAPH, saver, thread
from tests.migrating.scenarios import SCENARIOS

CONFIG = thread(metadata={"actor": "ops"})


def history(app):
    snapshots = list(app.get_state_history(thread()))
    ids = [past.config["configurable"]["checkpoint_id"] for past in snapshots]
    return [
        {
            "values": past.values,
            "next": past.next,
            "metadata": past.metadata,
            "at": datetime.fromisoformat(past.created_at),
            "parent": past.parent_config
            and ids.index(past.parent_config["configurable"]["checkpoint_id"]),
        }
        for past in snapshots
    ]


def present(app):
    state = app.get_state(thread())
    # On a failed task LangGraph shows a question that was answered, and hides its handler's.
    return state.values, [
        (task.name, "failed" if task.error else [asked.value for asked in task.interrupts])
        for task in state.tasks
        if task.result is None
    ]


def comparable(result):
    if isinstance(result, dict) and "__interrupt__" in result:
        return result | {"__interrupt__": [asked.value for asked in result["__interrupt__"]]}
    return result


def forget_task_paths(path):
    """As in files written before the saver kept them."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("ALTER TABLE writes DROP COLUMN task_path")


# Saving on exit leaves no earlier checkpoint to go back to, and leaves out finished subgraphs.
NEED_EVERY_STEP = (
    "questions-asked_again",
    "line-rewound",
    "line-edited_in",
    "sends-done",
    "calls-inner",
    "escapes",
)
CASES = [
    (name, variant)
    for name in SCENARIOS
    for variant in ("plain", "with graph", "no task paths", "saved on exit")
    if variant != "saved on exit" or not name.startswith(NEED_EVERY_STEP)
]


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_a_thread_reads_and_goes_on_as_in_langgraph(name, variant, tmp_path):
    build, before, after = SCENARIOS[name]
    path, log, ran = tmp_path / "old.db", EventLog(), []
    with saver(path) as old:
        theirs = build(LANGGRAPH, ran, old)
        if variant == "saved on exit":
            theirs.invoke = partial(theirs.invoke, durability="exit")
        before(LANGGRAPH, theirs, CONFIG)
        expected = history(theirs), present(theirs)
    ran_here = ran.copy()
    ours = build(eventpregel, ran_here, log)
    if variant == "no task paths":
        forget_task_paths(path)

    needs_graph = variant == "with graph" or (name, variant) == ("function-paused", "no task paths")
    report = import_langgraph(path, log, graph=ours if needs_graph else None)

    assert (report.threads, report.skipped) == (["t"], [])
    assert (history(ours), present(ours)) == expected
    with saver(path) as old:
        theirs = build(LANGGRAPH, ran, old)
        result = comparable(after(LANGGRAPH, theirs, CONFIG)), present(theirs)
    assert (comparable(after(eventpregel, ours, CONFIG)), present(ours)) == result
    assert sorted(ran_here) == sorted(ran)
    assert log.verify().ok
    assert ours.replay(log, "t").divergence is None


@pytest.mark.parametrize(
    ("name", "threads", "what"),
    [("calls-inner", [], "not all of them were saved"), ("escapes-paused", ["t"], "no saved step")],
)
def test_subgraphs_that_saving_on_exit_left_incomplete_are_listed(name, threads, what, tmp_path):
    with saver(tmp_path / "old.db") as old:
        theirs = SCENARIOS[name].build(LANGGRAPH, [], old)
        theirs.invoke = partial(theirs.invoke, durability="exit")
        SCENARIOS[name].before(LANGGRAPH, theirs, CONFIG)
    report = import_langgraph(tmp_path / "old.db", EventLog())
    assert report.threads == threads
    assert what in str(report)

"""Files that old releases of LangGraph wrote, against what those releases showed and did next."""

import json
import lzma
import sqlite3
from contextlib import closing
from functools import cache

import pytest

pytest.importorskip("ormsgpack")

import eventpregel
from eventpregel import EventLog, import_langgraph
from tests.migrating.old_formats.make import HERE, config, history, present
from tests.migrating.scenarios import SCENARIOS

RELEASES = ("0.2.39", "0.2.76", "0.3.21", "0.4.8")


@cache
def made_by(release):
    return json.loads(lzma.decompress((HERE / f"{release}.json.xz").read_bytes()))


@cache
def file_of(release):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(made_by(release)["sql"])
        return connection.serialize()


def restore(release, folder, *names):
    path = folder / "old.db"
    path.write_bytes(file_of(release))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        marks = ", ".join("?" * len(names))
        connection.execute(f"DELETE FROM checkpoints WHERE thread_id NOT IN ({marks})", names)
    return path


NEED_NO_GRAPH = (
    "line-two_turns",
    "questions-second",
    "sends-pending",
    "routed-joined",
    "tool_agent-paused",
)
CASES = [
    (release, name, with_graph)
    for release in RELEASES
    for name in made_by(release)["expected"]
    for with_graph in (True, False)
    if with_graph or name in NEED_NO_GRAPH
]


@pytest.mark.parametrize(("release", "name", "with_graph"), CASES)
def test_an_old_thread_reads_and_goes_on(release, name, with_graph, tmp_path):
    expected, (build, _, after) = made_by(release)["expected"][name], SCENARIOS[name]
    log, ran = EventLog(), expected["ran"].copy()
    app = build(eventpregel, ran, log)

    report = import_langgraph(
        restore(release, tmp_path, name), log, graph=app if with_graph else None
    )

    assert report.threads == [name], str(report)
    assert not with_graph or report.skipped == []
    assert (present(app, name), history(app, name)) == (expected["now"], expected["history"])
    after(eventpregel, app, config(name))
    assert present(app, name) == expected["then"]
    before, ran_there = len(expected["ran"]), expected["ran_then"]
    # Those releases run a subgraph's finished node again with each answer.
    again = {"n"} if name.startswith("nested") and name != "nested-done" else set()
    assert sorted(ran[before:]) == sorted(each for each in ran_there[before:] if each not in again)
    assert log.verify().ok


def test_without_the_graph_threads_that_stopped_midway_are_refused_in_one_line(tmp_path):
    stopped = ["inner_stop-paused", "nested-first", "sends-half", "stops-after", "stops-before"]
    old, log = restore("0.2.76", tmp_path, "line-done", *stopped), EventLog()
    report = import_langgraph(old, log)
    assert (report.threads, report.left_whole) == (["line-done"], stopped)
    [refusal] = [line for line in str(report).splitlines() if "the whole thread" in line]
    assert refusal.startswith("  inner_stop-paused, nested-first, sends-half and 2 more threads: ")
    assert "Import it with graph=" in refusal
    assert "counts as finished" in dict(report.skipped)["line-done"]


def test_a_thread_that_a_newer_langgraph_went_on_with_has_both_formats(tmp_path):
    from tests.migrating.engines import LANGGRAPH, saver

    name, build = "line-done", SCENARIOS["line-done"].build
    old = restore("0.2.76", tmp_path, name)
    with saver(old) as checkpointer:
        theirs = build(LANGGRAPH, [], checkpointer)
        theirs.invoke({"x": 2}, config(name), interrupt_before=["c"])
        expected = present(theirs, name), history(theirs, name)
    ours = build(eventpregel, [], EventLog())
    assert import_langgraph(old, ours.checkpointer).skipped == []
    assert (present(ours, name), history(ours, name)) == expected
    assert ours.invoke(None, config(name))["log"] == list("abcabc")

"""A file that is wrong or damaged is named as such, runs no node, and is left alone."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from eventpregel import Command, CorruptLogError, EventLog, LogError, interrupt
from tests.faults.support import T, chain, marker


def graph(ran=None):
    return chain(marker("a", ran), lambda state: {"out": interrupt("go on?")}, marker("b", ran))


@pytest.fixture
def paused(path):
    with EventLog(path, fsync=False) as log:
        graph().compile(log).invoke({"value": "an order " * 500}, T)
    return path


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE events (name)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("name,amount\n" * 100), "not an eventpregel log"),
        (foreign, "not an eventpregel log"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size - 1000), "truncated"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "[Uu]pgrade"),
    ],
    ids=["text", "another database", "cut in half", "cut short", "newer"],
)
def test_a_wrong_file_runs_no_node_and_is_left_alone(paused, spoil, cause):
    spoil(paused)
    before, ran = contents(paused.parent), []
    with pytest.raises(LogError, match=cause), EventLog(paused) as log:
        graph(ran).compile(log).invoke(Command(resume=True), T)
    assert (ran, contents(paused.parent)) == ([], before)


def test_a_missing_folder_is_named_and_not_made(tmp_path):
    with pytest.raises(LogError, match="nowhere"):
        EventLog(tmp_path / "nowhere" / "log.db")
    with pytest.raises(LogError, match=r"log\.db"):
        EventLog(tmp_path / "log.db", readonly=True)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET payload = replace(payload, 'an order', 'no order')",
        'DELETE FROM events WHERE "offset" = 4',
        "UPDATE events SET payload = '{' WHERE kind = 'interrupt_raised'",
    ],
    ids=["edited", "missing", "not JSON"],
)
def test_a_damaged_thread_is_not_run_or_read(flat, paused, damage):
    sql(paused, f"DROP TRIGGER events_no_update; DROP TRIGGER events_no_delete; {damage}")
    ran = []
    with EventLog(paused) as log:
        app = graph(ran).compile(log)
        for use in (
            lambda: flat.run(app, Command(resume=True)),
            lambda: flat.run(app, {}),
            lambda: app.get_state(T),
            lambda: log.state("t"),
        ):
            with pytest.raises(CorruptLogError, match="'t'"):
                use()
        assert (ran, log.verify().ok) == ([], False)


@pytest.mark.parametrize(
    "damage",
    ["DROP TABLE snapshots", "UPDATE snapshots SET body = replace(body, 'large', 'small')"],
)
def test_a_lost_or_damaged_snapshot_changes_nothing(path, damage):
    with EventLog(path, fsync=False) as log:
        graph().compile(log).invoke({"value": "large " * 9000}, T)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT * FROM snapshots").fetchall()
    sql(path, damage)
    with EventLog(path, fsync=False) as log:
        result = graph().compile(log).invoke(Command(resume="yes"), T)
    assert result == {"value": "large " * 9000, "items": ["a", "b"], "out": "yes"}


def read_but_do_not_run(log, folder):
    ran = []
    app = graph(ran).compile(log)
    assert app.get_state(T).values["items"] == log.state("t")["items"] == ["a"]
    assert list(app.get_state_history(T))
    assert log.verify().ok
    assert log.export("t", folder / "t.jsonl") == len(list(log.events("t")))
    for write in (
        lambda: app.invoke(Command(resume=True), T),
        lambda: app.update_state(T, {"value": 1}),
        lambda: log.fork("t", into="fork"),
        lambda: log.delete_thread("t"),
    ):
        with pytest.raises(LogError, match=r"read-?only"):
            write()
    assert ran == []


def test_a_log_opened_for_reading_leaves_no_trace(paused, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy") / "log.db"
    shutil.copy(paused, copy)
    with EventLog(copy, readonly=True) as log:
        read_but_do_not_run(log, paused.parent)
    assert contents(copy.parent) == {"log.db": paused.read_bytes()}


def test_a_log_that_is_removed_while_it_is_open_runs_no_node(paused):
    ran = []
    with EventLog(paused) as log:
        paused.unlink()
        with pytest.raises(LogError, match="deleted"):
            graph(ran).compile(log).invoke(Command(resume=True), T)
    assert ran == []

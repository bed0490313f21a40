"""The import as a whole: what it touches, what it refuses, and what it reports."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import eventpregel
from eventpregel import Command, EventLog, LogError, import_langgraph
from tests.cli.support import cli
from tests.migrating import scenarios
from tests.migrating.engines import LANGGRAPH, saver, thread


@pytest.fixture
def old(tmp_path):
    """Threads "a" and "b", each waiting for the first of three answers."""
    (tmp_path / "old").mkdir()
    path = tmp_path / "old" / "old ?#%.db"
    with saver(path) as checkpointer:
        for name in "ab":
            scenarios.questions(LANGGRAPH, [], checkpointer).invoke({"x": 1}, thread(name))
    return path


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def change(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def test_a_file_left_by_a_crash_is_read_with_its_wal_and_not_changed(old, tmp_path):
    with saver(old) as checkpointer:
        scenarios.line(LANGGRAPH, [], checkpointer).invoke({"x": 1}, thread("in the wal"))
        crashed = shutil.copytree(old.parent, tmp_path / "crashed")
    before = contents(crashed)
    assert before[f"{old.name}-wal"][0]
    assert import_langgraph(crashed / old.name, EventLog()).threads == ["a", "b", "in the wal"]
    assert contents(crashed) == before


def test_importing_twice_is_harmless_even_after_the_thread_has_moved_on_here(old):
    log, before, counts = EventLog(), contents(old.parent), []
    import_langgraph(old, log, progress=counts.append)
    assert counts == [len(list(log.events(name))) for name in "ab"]
    scenarios.questions(eventpregel, [], log).invoke(Command(resume="y"), thread("a"))
    hashes = [event.hash for name in "ab" for event in log.events(name)]
    assert str(import_langgraph(old, log)) == "Imported 2 threads."
    assert [event.hash for name in "ab" for event in log.events(name)] == hashes
    assert contents(old.parent) == before


def test_a_thread_that_has_moved_on_there_or_whose_name_is_taken_is_listed(old):
    log = EventLog()
    scenarios.line(eventpregel, [], log).invoke({"x": 1}, thread("a"))
    import_langgraph(old, log)
    with saver(old) as checkpointer:
        app = scenarios.questions(LANGGRAPH, [], checkpointer)
        app.invoke(LANGGRAPH.Command(resume="y"), thread("b"))
    report = import_langgraph(old, log)
    assert report.threads == []
    assert "a: the whole thread, as the log has another thread of that name." in str(report)
    assert "b: the whole thread, as it has changed in the source" in str(report)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("UPDATE writes SET value = x'c1' WHERE thread_id = 'a' AND idx < 0", "damaged"),
        ("UPDATE checkpoints SET metadata = '{' WHERE thread_id = 'a'", "cannot be read"),
        ("UPDATE checkpoints SET checkpoint = x'80' WHERE thread_id = 'a'", "cannot be read"),
        ("UPDATE checkpoints SET type = 'msgpack+aes' WHERE thread_id = 'a'", "encrypted"),
    ],
)
def test_a_damaged_thread_is_left_out_whole_and_the_others_come(statement, reason, old):
    change(old, statement)
    log = EventLog()
    report = import_langgraph(old, log)
    assert report.threads == log.threads() == ["b"]
    assert [(name, reason in what) for name, what in report.skipped] == [("a", True)]


def test_a_thread_whose_old_checkpoints_were_pruned_goes_on(old):
    newest = "SELECT max(checkpoint_id) FROM checkpoints GROUP BY thread_id"
    change(old, f"DELETE FROM checkpoints WHERE checkpoint_id NOT IN ({newest})")
    app = scenarios.questions(eventpregel, [], EventLog())
    import_langgraph(old, app.checkpointer)
    done = scenarios.answer(1, 2, 3)(eventpregel, app, thread("a"))
    assert done == {"log": ["a", 1, 2, 3, "c"], "x": 1}


def test_what_is_not_a_savers_file_is_refused(old, tmp_path):
    (tmp_path / "text").write_text("not a database, but long enough to be looked at")
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(old.read_bytes()[:5000])
    EventLog(tmp_path / "log").close()
    for name in ("text", "empty", "cut", "log"):
        with pytest.raises(LogError, match="not a database of LangGraph's SqliteSaver"):
            import_langgraph(tmp_path / name, EventLog())
    with pytest.raises(LogError, match="There is no file"):
        import_langgraph(tmp_path / "absent", EventLog())
    with pytest.raises(TypeError, match="graph= takes a LangGraph graph"):
        import_langgraph(old, EventLog(), graph="agent:graph")


def test_a_thread_with_an_empty_id_is_told_from_the_file(old):
    for table in ("checkpoints", "writes"):
        change(old, f"UPDATE {table} SET thread_id = '' WHERE thread_id = 'a'")
    change(old, "CREATE TABLE store AS SELECT 1")
    report = import_langgraph(old, EventLog())
    assert ([name for name, _ in report.skipped], report.left_whole) == (["", None], [""])
    assert '"": the whole thread' in str(report)
    assert "(the file): its store" in str(report)
    cli("import-langgraph", old, old.parent / "new.db", code=1)


def test_a_key_in_the_metadata_is_left_behind(tmp_path):
    config = {"configurable": {"thread_id": "t", "user": "ada", "openai_api_key": "sk-private"}}
    with saver(tmp_path / "old.db") as checkpointer:
        scenarios.line(LANGGRAPH, [], checkpointer).invoke({"x": 1}, config)
    assert b"sk-private" in (tmp_path / "old.db").read_bytes()
    with EventLog(tmp_path / "new.db") as log:
        report = import_langgraph(tmp_path / "old.db", log)
        assert scenarios.line(eventpregel, [], log).get_state(config).metadata["user"] == "ada"
    assert report.skipped == [("t", "the metadata 'openai_api_key', which looks like a secret")]
    assert b"sk-private" not in (tmp_path / "new.db").read_bytes()


def test_task_results_that_will_be_made_again_are_listed(tmp_path):
    with saver(tmp_path / "old.db") as checkpointer:
        pay = LANGGRAPH.task(name="pay")(lambda: "paid")
        flow = LANGGRAPH.entrypoint(checkpointer)(lambda _: LANGGRAPH.interrupt(pay().result()))
        flow.invoke(1, thread())
    report = import_langgraph(tmp_path / "old.db", EventLog())
    assert report.threads == ["t"]
    assert "@task calls in its open step, which will run again: 1" in str(report)


def test_an_update_that_came_with_an_answer_is_applied_once(old):
    with saver(old) as checkpointer:
        app = scenarios.questions(LANGGRAPH, [], checkpointer)
        scenarios.answer_and_update(LANGGRAPH, app, thread("a"))
    app = scenarios.questions(eventpregel, [], EventLog())
    assert "graph=" in str(import_langgraph(old, app.checkpointer))
    import_langgraph(old, app.checkpointer, graph=app)
    assert [asked.value for asked in app.get_state(thread("a")).interrupts] == [{"sure": [1.5]}]
    done = scenarios.answer(2, 3)(eventpregel, app, thread("a"))
    assert done["log"] == ["a", "u", "one", 2, 3, "c"]


def test_a_question_in_a_subgraph_that_was_then_edited_takes_its_answer(tmp_path):
    with saver(tmp_path / "old.db") as checkpointer:
        app = scenarios.nested(LANGGRAPH, [], checkpointer)
        scenarios.steps(scenarios.begin, scenarios.edit_inside)(LANGGRAPH, app, thread())
    app = scenarios.nested(eventpregel, [], EventLog())
    import_langgraph(tmp_path / "old.db", app.checkpointer)
    done = scenarios.answer("y", "n")(eventpregel, app, thread())
    assert done["log"][-7:] == ["i", "edit", "y", "n", "j", "n", "z"]


def test_a_bare_pregel_graph_needs_the_graph(tmp_path):
    from langgraph import pregel

    def build(lib, module, checkpointer):
        def node(reads, writes):
            return module.NodeBuilder().subscribe_only(reads).do(lambda v: v * 2).write_to(writes)

        return module.Pregel(
            nodes={"one": node("a", "b"), "two": node("b", "c")},
            channels={key: lib.LastValue(int) for key in "abc"},
            input_channels=["a"],
            output_channels=["c"],
            checkpointer=checkpointer,
        )

    with saver(tmp_path / "old.db") as checkpointer:
        build(LANGGRAPH, pregel, checkpointer).invoke({"a": 1}, thread(), interrupt_before=["two"])
    app = build(eventpregel, eventpregel, EventLog())
    assert "graph=" in str(import_langgraph(tmp_path / "old.db", app.checkpointer))
    import_langgraph(tmp_path / "old.db", app.checkpointer, graph=app)
    assert app.invoke(None, thread()) == {"c": 4}


def test_replay_runs_no_imported_step_and_checks_the_later_ones(old):
    log, ran = EventLog(), []
    import_langgraph(old, log)
    app = scenarios.questions(eventpregel, ran, log)
    assert app.replay(log, "a").tasks == 0
    scenarios.answer(1, 2, 3)(eventpregel, app, thread("a"))
    assert app.replay(log, "a").ok
    assert ran == ["c", "c"]
    assert not scenarios.line(eventpregel, [], log).replay(log, "a").ok


def test_recovery_leaves_imported_threads_alone(old):
    app = scenarios.questions(eventpregel, [], EventLog())
    import_langgraph(old, app.checkpointer)
    assert app.recover() == []

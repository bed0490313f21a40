"""Reading a thread, editing it, and going back in it."""

import itertools

import pytest

from eventpregel import END, START, Command, InvalidUpdateError, Overwrite, Send, StateUpdate
from tests.engine.support import THREAD, ask, checkpoint_before, events, graph, kinds, on, questions


def outline(history):
    return [(s.metadata["step"], s.metadata["source"], s.next, s.values["trail"]) for s in history]


def test_history_has_a_checkpoint_for_each_barrier_newest_first(run, log):
    app = graph("START a b").compile(log)
    run.invoke(app, {"trail": ["in"]})
    history = run.history(app)
    assert outline(history) == [
        (2, "loop", (), ["in", "a", "b"]),
        (1, "loop", ("b",), ["in", "a"]),
        (0, "loop", ("a",), ["in"]),
        (-1, "input", (START,), []),
    ]
    assert [s.parent_config for s in history] == [*(s.config for s in history[1:]), None]
    assert history[1].tasks[0].result == {"trail": ["b"]}
    assert [run.state(app, s.config) for s in history] == history


def test_history_can_be_narrowed(run, log):
    app = graph("START a").compile(log)
    run.invoke(app, {}, on("t", metadata={"actor": "first"}))
    run.invoke(app, {})

    def steps(**query):
        return [snapshot.metadata["step"] for snapshot in run.history(app, **query)]

    assert steps(limit=2) == [4, 3]
    assert steps(before=checkpoint_before(app, "a"), limit=2) == [2, 1]
    assert steps(filter={"source": "input"}) == [2, -1]
    assert steps(filter={"actor": "first"}, limit=2) == [1, 0]


def test_an_unknown_thread_is_empty(run, log):
    app = graph("START a").compile(log)
    assert (run.state(app).values, run.state(app).next, run.history(app)) == ({}, (), [])


def test_reading_needs_a_log(run):
    with pytest.raises(ValueError, match=r"get_state needs a log.*checkpointer=EventLog"):
        run.state(graph("START a").compile())


def test_going_back_runs_the_later_steps_again_and_keeps_the_old_branch(run, log):
    draws = itertools.count(1)
    app = graph("START a draw", draw=lambda state: {"trail": [next(draws)]}).compile(log)
    run.invoke(app, {})
    old_head, before = run.state(app).config, list(log.events("t"))
    assert run.invoke(app, None, checkpoint_before(app, "draw")) == {"trail": ["a", 2]}
    assert run.state(app, old_head).values == {"trail": ["a", 1]}
    assert outline(run.history(app, limit=2)) == [
        (3, "loop", (), ["a", 2]),
        (2, "fork", ("draw",), ["a"]),
    ]
    assert list(log.events("t"))[: len(before)] == before


def test_going_back_to_a_question_asks_it_again(run, log):
    app = graph("START a z", a=ask("ok?")).compile(log)
    run.invoke(app, {})
    run.invoke(app, Command(resume="yes"))
    assert questions(run.invoke(app, None, checkpoint_before(app, "a"))) == ["ok?"]
    assert run.invoke(app, Command(resume="no")) == {"trail": ["no", "z"]}


def test_the_newest_checkpoints_config_continues_without_a_branch(run, log):
    app = graph("START a b").compile(log, interrupt_before=["b"])
    run.invoke(app, {})
    assert run.invoke(app, None, run.state(app).config) == {"trail": ["a", "b"]}
    assert "branched" not in kinds(log)


def test_a_fork_goes_its_own_way(run, log):
    app = graph("START a b", b=ask("ok?")).compile(log)
    run.invoke(app, {})
    log.fork("t", into="other")
    assert run.invoke(app, Command(resume="no"), on("other")) == {"trail": ["a", "no"]}
    assert run.invoke(app, Command(resume="yes")) == {"trail": ["a", "yes"]}


@pytest.fixture
def routed(run, log):
    """Paused after `check`, whose router has chosen `small`."""
    builder = graph("START check", "small", "large")
    builder.add_conditional_edges("check", lambda s: "large" if s["count"] > 9 else "small")
    app = builder.compile(log, interrupt_after=["check"])
    run.invoke(app, {"count": 1})
    return app


def test_an_edit_passes_through_reducers_and_the_last_nodes_router(run, log, routed):
    config = run.update(routed, {"count": 10, "trail": ["edit"]})
    assert run.state(routed).config == config
    assert outline([run.state(routed)]) == [(2, "update", ("large",), ["check", "edit"])]
    assert run.invoke(routed, None)["trail"] == ["check", "edit", "large"]


def test_an_edit_can_overwrite_and_is_logged_with_its_actor(run, log, routed):
    run.update(routed, {"trail": Overwrite([])}, config=on("t", metadata={"actor": "ops"}))
    assert run.invoke(routed, None)["trail"] == ["small"]
    assert [event.actor for event in events(log, "state_edited")] == ["ops"]


def test_an_edit_as_end_drops_the_pending_work(run, routed):
    run.update(routed, None, END)
    assert run.state(routed).next == ()
    assert run.invoke(routed, None)["trail"] == ["check"]


def test_an_edit_as_an_unknown_node_logs_nothing(run, log, routed):
    before = kinds(log)
    with pytest.raises(InvalidUpdateError, match=r"no node 'chek'\. Did you mean 'check'"):
        run.update(routed, {}, "chek")
    assert kinds(log) == before


def test_editing_an_older_checkpoint_starts_a_branch(run, routed):
    run.invoke(routed, None)
    config = run.update(routed, {"count": 10}, config=checkpoint_before(routed, "small"))
    assert run.invoke(routed, None, config)["trail"] == ["check", "large"]


def test_an_edit_of_the_first_checkpoint_is_not_undone_by_the_input(run, routed):
    config = run.update(routed, {"count": 10}, config=checkpoint_before(routed, START))
    assert run.invoke(routed, None, config)["count"] == 10


def test_an_edit_as_a_pending_node_stands_in_for_it(run, log):
    app = graph("START a b z", b=ask("ok?")).compile(log)
    run.invoke(app, {})
    run.update(app, {"trail": ["by hand"]}, "b")
    assert run.invoke(app, None) == {"trail": ["a", "by hand", "z"]}


def test_an_edit_can_stand_in_for_one_send(run, log):
    builder = graph(work=lambda number: {"trail": [number]})
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(3)])
    app = builder.compile(log, interrupt_before=["work"])
    run.invoke(app, {})
    run.update(app, {"trail": ["by hand"]}, task_id=run.state(app).tasks[1].id)
    assert run.invoke(app, None) == {"trail": ["by hand", 0, 2]}


def test_after_parallel_nodes_an_edit_must_name_its_author(run, log):
    app = graph("START a", "START b").compile(log)
    run.invoke(app, {})
    with pytest.raises(InvalidUpdateError, match=r"ran \['a', 'b'\].*Name one with as_node"):
        run.update(app, {"count": 1})


def test_edits_can_build_a_history_and_fill_a_join(run, log):
    app = graph("START a", "START b", "z").add_edge(["a", "b"], "z").compile(log)
    both = [StateUpdate({"trail": ["A"]}, "a"), StateUpdate({"trail": ["B"]}, "b")]
    run.bulk_update(app, [[StateUpdate({"count": 1}, START)], both])
    assert outline(run.history(app)) == [
        (1, "update", ("z",), ["A", "B"]),
        (0, "update", ("a", "b"), []),
    ]
    assert run.invoke(app, None) == {"trail": ["A", "B", "z"], "count": 1}


def test_a_bulk_edit_is_all_or_nothing(run, log):
    app = graph("START a", "START b").compile(log)
    app.invoke({}, THREAD)
    before = kinds(log)
    clash = [StateUpdate({"count": 1}, "a"), StateUpdate({"count": 2}, "b")]
    with pytest.raises(InvalidUpdateError, match="one write a step"):
        run.bulk_update(app, [[StateUpdate({"count": 0}, "a")], clash])
    assert kinds(log) == before


def test_a_new_turn_drops_the_writes_of_an_unfinished_step(run, log):
    builder = graph(
        "START a", "START b", b=lambda state: ask("ok?")(state) if state["count"] else None
    )
    app = builder.compile(log)
    assert run.invoke(app, {"count": 1})["trail"] == ["a"]
    assert run.invoke(app, {"count": 0})["trail"] == ["a"]

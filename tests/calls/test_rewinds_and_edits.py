"""Going back, editing and changing the graph lose no finished or pending work."""

import pytest

from eventpregel import (
    START,
    Command,
    GraphChangedError,
    Send,
    StateGraph,
    UnknownOffsetError,
    interrupt,
)
from tests.faults.support import State, T, chain, events, failing, fan, hashes, marker, on


def ask(state):
    return {"out": interrupt("go on?")}


def around(builder, depth):
    for _ in range(depth):
        builder = StateGraph(State).add_node("inner", builder.compile()).add_edge(START, "inner")
    return builder


def innermost(app):
    snapshot = app.get_state(T, subgraphs=True)
    while snapshot.tasks and snapshot.tasks[0].state:
        snapshot = snapshot.tasks[0].state
    return snapshot


@pytest.mark.parametrize("depth", [1, 2])
def test_a_rewind_into_a_subgraph_repeats_none_of_its_earlier_steps(flat, log, depth):
    ran = []
    app = around(chain(marker("a", ran), marker("b", ran), ask), depth).compile(log)
    flat.run(app, {})
    inside = innermost(app).parent_config
    flat.run(app, Command(resume="yes"))
    flat.run(app, None, inside)
    assert flat.run(app, Command(resume="no")) == {"items": ["a", "b"], "out": "no"}
    assert ran == ["a", "b", "b"]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("where", ["parent", "subgraph"])
def test_an_edit_repeats_no_step_of_a_paused_subgraph(flat, log, depth, where):
    ran = []
    app = around(chain(marker("a", ran), marker("b", ran), ask), depth).compile(log)
    flat.run(app, {})
    app.update_state(T if where == "parent" else innermost(app).config, {"value": "edited"})
    result = flat.run(app, Command(resume="yes"))
    assert result == {"items": ["a", "b"], "out": "yes", "value": "edited"}
    assert ran == ["a", "b"]


@pytest.mark.parametrize(
    ("goto", "expected"), [("b", ["b"]), ([Send("b", 1), Send("b", 2), "c"], ["b", "b", "c"])]
)
@pytest.mark.parametrize("edits", [1, 2])
def test_an_edit_keeps_what_a_command_scheduled(flat, log, goto, expected, edits):
    builder = chain(lambda state: Command(goto=goto))
    builder.add_node("b", marker("b")).add_node("c", marker("c"))
    app = builder.compile(log, interrupt_after=["<lambda>"])
    flat.run(app, {})
    for _ in range(edits):
        app.update_state(T, {"value": "edited"})
    assert sorted(flat.run(app)["items"]) == expected


@pytest.mark.parametrize("stop", ["question", "failure"])
@pytest.mark.parametrize("edits", [1, 2])
def test_an_edit_keeps_the_finished_half_of_a_step(flat, log, stop, edits):
    ran, fail = [], failing(OSError())

    def b(state):
        interrupt("go on?") if stop == "question" else fail()
        return {"out": state["value"]}

    builder = fan(marker("a", ran), b).add_node("next", marker("next", ran)).add_edge("a", "next")
    app = builder.compile(log)
    if stop == "question":
        flat.run(app, {})
    else:
        with pytest.raises(OSError):  # noqa: PT011
            flat.run(app, {}, on(max_concurrency=1))
    for _ in range(edits):
        app.update_state(T, {"value": "edited"})
    result = flat.run(app, Command(resume=True) if stop == "question" else None)
    assert result == {"items": ["a", "next"], "out": "edited", "value": "edited"}
    assert ran == ["a", "next"]


@pytest.mark.parametrize("wrong", ["unknown", "too late", "not a checkpoint", 7.5])
def test_a_checkpoint_that_does_not_exist_gives_the_range(flat, log, wrong):
    app = chain(marker("a"), ask).compile(log)
    flat.run(app, {})
    before = hashes(log)
    newest, *_, oldest = (
        s.config["configurable"]["checkpoint_id"] for s in app.get_state_history(T)
    )
    wrong = {"too late": "9" * len(newest), "not a checkpoint": "0" * len(newest)}.get(wrong, wrong)
    config = {"configurable": {"thread_id": "t", "checkpoint_id": wrong}}
    for use in (
        lambda: flat.run(app, None, config),
        lambda: flat.run(app, {}, config),
        lambda: flat.run(app, Command(resume=True), config),
        lambda: app.update_state(config, {"value": 1}),
        lambda: app.get_state(config),
    ):
        with pytest.raises(UnknownOffsetError, match=f"{oldest}.*{newest}"):
            use()
    assert hashes(log) == before


@pytest.mark.parametrize("at", [-1, 10**6, 2**70, "3", 1.0, True])
def test_an_offset_that_does_not_exist_gives_the_range(log, at):
    chain(marker("a")).compile(log).invoke({}, T)
    last = len(hashes(log)) - 1
    for use in (lambda: log.state("t", at), lambda: log.fork("t", at, into="fork")):
        with pytest.raises(UnknownOffsetError, match=f"0 to {last}"):
            use()
    assert log.threads() == ["t"]


def renamed(state):
    return ask(state)


@pytest.mark.parametrize("pause", ["question", "breakpoint"])
def test_resuming_at_a_renamed_node_names_it_and_loses_nothing(way, log, pause):
    before = ["ask"] if pause == "breakpoint" else None
    old = way.compile(chain(marker("a"), ask), log, interrupt_before=before)
    way.run(old, {})
    new = way.compile(chain(marker("a"), renamed), log)
    with pytest.raises(GraphChangedError, match="'ask'"):
        way.run(new, Command(resume="yes") if pause == "question" else None)
    assert new.get_state(T).values is not None
    result = way.run(old)
    if "__interrupt__" in result:
        result = way.run(old, Command(resume="yes"))
    assert result == {"items": ["a"], "out": "yes"}


def test_a_harmless_change_goes_on_and_is_logged(way, log):
    way.run(way.compile(chain(marker("a"), ask), log), {})
    declared = len(events(log, "graph_declared"))
    new = way.compile(chain(marker("renamed"), ask, marker("added")), log)
    assert way.run(new, Command(resume="yes")) == {"items": ["a", "added"], "out": "yes"}
    assert any("added" in e.outline["nodes"] for e in events(log, "graph_declared")[declared:])

"""What a migration keeps, what it refuses, and that it can be run again."""

import operator
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    Send,
    StateGraph,
    effect,
    entrypoint,
    generate_key,
    interrupt,
    migrate,
    status,
    task,
    why,
)
from eventpregel.log.eventlog import repository_of
from eventpregel.log.writer import LogWriter
from tests.faults.support import Crash, T, events, on
from tests.golden import graphs
from tests.golden.test_golden import SERVED
from tests.properties.driving import restore, rows
from tests.upgrades.support import YES, alone, claims, found, migrated, schema

ALL = {
    "rename_nodes": {"review": "approve"},
    "rename_keys": {"amount": "cents"},
    "rename_effects": {"charge": "pay"},
}


def ask(state):
    return {"out": interrupt("Close?")}


def in_cents(state):
    return {"amount": state["amount"] * 100}


@pytest.mark.parametrize("options", [{}, {"key": "claim"}, {"at_most_once": True}])
def test_a_finished_call_and_an_open_question_outlive_renames_and_their_undoing(
    log, bank, way, options
):
    old = way.compile(claims(bank, **options), log, schema("amount"))
    new = way.compile(claims(bank, "approve", "cents", "pay", **options), log, schema("cents"))
    [question] = way.run(old, {"amount": 5})["__interrupt__"]
    back = {what: {b: a for a, b in names.items()} for what, names in ALL.items()}
    for graph, renames in (new, ALL), (old, back), (new, ALL):
        assert migrated(graph, **renames) == ["t"]
        assert migrated(graph, **renames) == []
    assert way.run(new, Command(resume={question.id: True}))["out"] == ["receipt 1", True]
    assert bank.calls == [5]
    assert new.replay(log).ok


@pytest.mark.parametrize("key", [False, generate_key()], ids=["plain", "encrypted"])
def test_a_killed_migration_is_finished_by_the_next(location, bank, key):
    pytest.importorskip("cryptography")

    def die(amount):
        raise Crash

    with EventLog(location, fsync=False, key=key) as log:
        for name in "abc":
            alone(ask).compile(log).invoke({"amount": 5}, on(name))
        new, how = alone(ask).compile(log), {"transform": in_cents, "name": "cents"}
        assert migrated(new, dry_run=True, **how) == ["a", "b", "c"]
        with pytest.raises(Crash):
            migrate(new, progress=die, **how)
        new.invoke({"amount": 700}, on("new"))
        assert migrated(new, **how) == ["b", "c"]
        assert [log.state(name)["amount"] for name in log.threads()] == [500, 500, 500, 700]
        assert migrate(new, **how).verdict == (
            "Migrated 0 of 4 threads. 3 had it already. 1 began under the new code."
        )


KILLED = """
import os, signal, sys
from eventpregel import migrate
from eventpregel.log.writer import LogWriter
from tests.upgrades.support import alone

def commit(writer, real=LogWriter.commit):
    if writer.projection.thread == "b":
        os.kill(os.getpid(), signal.SIGKILL)
    real(writer)

LogWriter.commit = commit
in_cents = lambda state: {"amount": state["amount"] * 100}
migrate(alone(lambda _: None).compile(), sys.argv[1], transform=in_cents, name="cents")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_a_process_that_is_killed_with_a_thread_locked_leaves_it_to_the_next(path):
    with EventLog(path, fsync=False) as log:
        app = alone(lambda _: None).compile(log)
        for name in "abc":
            app.invoke({"amount": 5}, on(name))
        child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
        assert child.returncode == -9
        assert migrated(app, transform=in_cents, name="cents") == ["b", "c"]
        assert [log.state(name)["amount"] for name in "abc"] == [500] * 3


def test_a_branch_from_before_a_migration_is_converted_by_the_next(log):
    app, how = alone(ask).compile(log), {"transform": in_cents, "name": "cents"}
    app.invoke({"amount": 5}, T)
    paused = events(log, "run_ended")[-1].offset
    migrated(app, **how)
    log.fork("t", paused, into="before", live=True)
    log.fork("t", into="after", live=True)
    app.invoke(None, list(app.get_state_history(T))[-1].config)
    assert migrated(app, **how) == ["before", "t"]
    assert [log.state(name)["amount"] for name in log.threads()] == [500] * 3


def test_a_thread_that_new_code_began_keeps_its_values(log):
    alone(ask).compile(log).invoke({"amount": 5}, on("old"))
    new = alone(ask, "approve").compile(log)
    new.invoke({"amount": 700}, on("new"))
    assert migrated(new, rename_nodes=ALL["rename_nodes"], values={"amount": 1}) == ["old"]


def test_values_follow_a_rollback_and_a_second_deploy(log):
    def deploy(old, new, factor, name):
        graph = alone(ask, state=schema(new)).compile(log)
        how = {"transform": lambda state: {new: state[new] * factor}, "name": name}
        return migrate(graph, rename_keys={old: new}, **how).ok, log.state("t")

    alone(ask).compile(log).invoke({"amount": 5}, T)
    assert deploy("amount", "cents", 100, "up") == (True, {"cents": 500})
    assert deploy("cents", "amount", 0.01, "down") == (True, {"amount": 5})
    assert deploy("amount", "cents", 100, "up") == (False, {"amount": 5})
    assert deploy("amount", "cents", 100, "up again") == (True, {"cents": 500})


def test_an_entrypoint_and_its_task_are_renamed(log, bank):
    def version(name, call):
        def main(amount):
            return [task(name=call)(bank.pay)(amount).result(), interrupt("Close?")]

        main.__name__ = name
        return entrypoint(log)(main)

    version("review", "charge").invoke(5, T)
    new = version("approve", "pay")
    assert migrated(new, **ALL | {"rename_keys": {}}) == ["t"]
    assert new.invoke(YES, T) == ["receipt 1", True]


def test_the_tables_show_new_names_and_no_sign_of_life(log):
    alone(ask).compile(log).invoke({"amount": 5}, T)
    [age] = log.query("SELECT last_at FROM threads")
    migrated(
        alone(ask, "approve").compile(log), rename_nodes=ALL["rename_nodes"], values={"amount": 6}
    )
    assert list(log.query("SELECT last_at FROM threads")) == [age]
    assert [row["node"] for row in log.query("SELECT node FROM waiting")] == ["approve"]


def test_a_thread_that_could_still_not_go_on_is_left_as_it_was(log, bank):
    claims(bank).compile(log).invoke({"amount": 5}, T)
    new, nodes = claims(bank, "approve", "cents", "pay").compile(log), ALL["rename_nodes"]
    assert not migrate(new, rename_nodes=nodes, force=True).ok
    [cause] = migrate(new, rename_nodes=nodes, rename_keys=ALL["rename_keys"]).causes
    assert "call pay() where it called charge()" in cause.summary
    assert not migrate(new, transform=lambda _: 1 / 0, name="bad", force=True, **ALL).ok
    with closing(LogWriter(repository_of(log), "t")):
        assert [cause.kind for cause in migrate(new, **ALL).causes] == ["busy"]
    assert events(log, "graph_migrated") == []

    reworded = claims(bank, "approve", "cents", "pay", "Ship?").compile(log)
    assert migrated(reworded, force=True, **ALL) == ["t"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "changes nothing"),
        ({"rename_nodes": {"old": "reviw"}}, "Did you mean 'review'"),
        ({"rename_keys": {"amount": "out"}}, "which the graph still has"),
        ({"rename_effects": {"a": "b", "b": "a"}}, "both an old name and a new one"),
        ({"rename_keys": {"a": "out", "b": "out"}}, "Two keys"),
        ({"values": {"amont": 1}}, "Did you mean 'amount'"),
        ({"transform": in_cents}, "needs a name"),
    ],
)
def test_a_migration_that_makes_no_sense_is_refused(log, options, message):
    with pytest.raises(ValueError, match=message):
        migrate(alone(ask).compile(log), **options)


@pytest.mark.parametrize("once", [False, True])
def test_a_call_in_flight_keeps_its_key_and_the_question_about_it_its_id(log, bank, once):
    old, new = (
        claims(bank, call=name, at_most_once=once).compile(log) for name in ("charge", "pay")
    )
    bank.fail_with(Crash())
    with suppress(Crash):
        old.invoke({"amount": 5}, T)
    asked = old.invoke(None, T)["__interrupt__"] if once else []
    migrated(new, rename_effects={"charge": "pay"})
    if once:
        assert [each.id for each in new.invoke(None, T)["__interrupt__"]] == [asked[0].id]
    new.invoke(Command(resume="call") if once else None, T)
    assert bank.keys == [bank.keys[0]] * 2


def test_a_method_is_served_after_its_class_is_renamed(log, bank):
    def version(name):
        pay = effect(lambda self, amount: bank.pay(amount), name=f"{name}.pay")
        client = type(name, (), {"pay": pay})()
        client.account = "ann"
        return alone(lambda _: {"out": [client.pay(5), interrupt("Close?")]}).compile(log)

    version("Bank").invoke({}, T)
    migrated(version("Gateway"), rename_effects={"Bank.pay": "Gateway.pay"})
    assert version("Gateway").invoke(YES, T)["out"] == ["receipt 1", True]


def test_going_back_past_a_migration_repeats_no_renamed_call(log, bank):
    old, new = (
        claims(bank, call=name, at_most_once=True).compile(log) for name in ("charge", "pay")
    )
    old.invoke({"amount": 5}, T)
    paused = old.get_state(T).config
    old.invoke(YES, T)
    log.fork("t", events(log, "effect_started")[0].offset - 1, into="live", live=True)
    migrated(new, rename_effects={"charge": "pay"})
    assert new.invoke(Command(resume=False), paused)["out"] == ["receipt 1", False]
    [question] = new.invoke(None, on("live"))["__interrupt__"]
    assert "before a rewind, a fork" in question.value["reason"]
    assert bank.calls == [5]


def test_recover_keeps_a_renamed_breakpoint_and_leaves_a_forked_thread(log):
    def version(name, action):
        return alone(action).add_node(name, ask).add_edge("review", name).compile(log)

    for thread in "t", "forked":
        version("charge", lambda _: None).invoke({}, on(thread), interrupt_before=["charge"])
    with EventLog() as crashed:
        for thread in "t", "forked":
            restore(crashed, rows(log, thread)[:-2])
        crashed.fork("forked", into="fork")
        new = version("pay", lambda _: None).copy({"checkpointer": crashed})
        migrated(new, rename_nodes={"charge": "pay"})
        assert {r.thread: r.status for r in new.recover()} == {"t": "paused", "forked": "skipped"}
        assert (status(crashed, "t").next, status(crashed, "t").waiting) == (["pay"], [])


def test_a_subgraph_that_is_built_inside_its_node_is_covered(log, bank):
    def version(*names):
        return alone(
            lambda _: claims(bank, *names).compile().invoke({names[1]: 5}), "outer"
        ).compile(log)

    version("review", "total", "charge").invoke({}, T)
    new = version("approve", "cents", "pay")
    assert found(new) != []
    migrated(new, **ALL | {"rename_keys": {"total": "cents"}})
    with pytest.warns(UserWarning, match="cents"):
        assert new.invoke(YES, T)["out"] == ["receipt 1", True]


def test_a_subgraph_that_has_moved_can_be_read_and_edited(log):
    def version(name):
        return alone(alone(ask).compile(), name).compile(log)

    version("old").invoke({"amount": 5}, T)
    migrated(new := version("new"), rename_nodes={"old": "new"})
    inner = new.get_state(T, subgraphs=True).tasks[0].state
    assert new.get_state(inner.config).values == {"amount": 5}
    new.update_state(inner.config, {"amount": 6})
    assert new.invoke(YES, T) == {"amount": 6, "out": True}


def test_every_copy_of_a_value_is_converted(log):
    state = TypedDict("State", {"amount": int, "seen": Annotated[list, operator.add]})  # noqa: UP013

    def see(given):
        return {"seen": [interrupt("Go on?") and given["amount"]]}

    builder = alone(lambda _: {"amount": 7}, "quick", state).add_node("sent", see)
    inner = alone(see, state=state).compile()
    builder.add_node("inner", lambda given: {"seen": inner.invoke(given)["seen"]})
    builder.add_conditional_edges(START, lambda _: ["inner", Send("sent", {"amount": 3})])
    app = builder.compile(log)
    asked = app.invoke({"amount": 5}, T)["__interrupt__"]
    migrated(app, transform=in_cents, name="cents")
    answers = Command(resume={question.id: True for question in asked})
    assert app.invoke(answers, T) == {"amount": 700, "seen": [500, 300]}


def test_a_write_that_a_reducer_has_yet_to_merge_is_not_guessed_at(log):
    state = TypedDict("State", {"fees": Annotated[list, operator.add], "out": Any})  # noqa: UP013
    builder = alone(lambda _: {"fees": [1]}, "quick", state).add_node(ask).add_edge(START, "ask")
    app = builder.compile(log)
    app.invoke({}, T)
    how = {"transform": lambda state: {"fees": [100 * fee for fee in state["fees"]]}, "name": "c"}
    assert "reducer has yet to merge" in migrate(app, **how).causes[0].summary
    app.update_state(T, {})
    migrated(app, **how)
    assert app.invoke(YES, T)["fees"] == [100]


def test_a_finished_thread_takes_its_next_turn_with_its_keys_renamed_or_dropped(log):
    def version(key, *more):
        state = TypedDict("Chat", {key: Annotated[list, operator.add], **dict.fromkeys(more, int)})
        return StateGraph(state).add_node("say", lambda _: {key: ["hi"]}).add_edge(START, "say")

    version("lines", "mood", "draft").compile(log).invoke({"mood": 1, "draft": 2}, T)
    before, new = log.state("t"), version("chat").compile(log)
    migrated(new, rename_keys={"lines": "chat"}, drop_keys=["draft"], actor="ops")
    [event] = events(log, "graph_migrated")
    assert (log.state("t"), event.actor) == ({"chat": ["hi"], "mood": 1}, "ops")
    assert log.state("t", at=event.offset - 2) == before
    assert new.invoke({}, T) == {"chat": ["hi", "hi"]}
    writers = [(cause.kind, cause.wrote) for cause in why(log, "t", "chat").causes]
    assert [each for each in writers if each[0] != "run_started"] == [
        ("task_wrote", True),
        ("graph_migrated", False),
        ("task_wrote", True),
    ]
    migrated(new, drop_keys=["chat"])
    assert log.state("t") == {"chat": []}


@pytest.mark.parametrize("thread", ["paused", "in flight"])
def test_a_thread_of_format_1(tmp_path, monkeypatch, thread):
    shutil.copyfile(Path(graphs.__file__).parent / "v1" / "log.sqlite", tmp_path / "log.db")
    sequence, calls = graphs.sequence, []
    for name, mark in ("effect", graphs.effect), ("task", graphs.task):
        renaming = lambda *f, name, mark=mark, **more: mark(*f, name=f"{name}2", **more)  # noqa: E731
        monkeypatch.setattr(graphs, name, renaming)
    monkeypatch.setattr(graphs, "sequence", lambda **n: sequence(**{f"{k}2": n[k] for k in n}))
    with EventLog(tmp_path / "log.db", fsync=False) as log:
        app, asked = graphs.payments(calls).compile(log), status(log, thread).waiting
        keys = [event.idempotency_key for event in events(log, "effect_started", thread)]
        nodes, effects = ("inner", "pay"), ("call", "spawn", "keyed", "once", "checkout")
        nodes, effects = ({name: f"{name}2" for name in names} for names in (nodes, effects))
        renames = {"rename_nodes": nodes, "rename_effects": effects}
        migrated(app, threads=[thread], allow_unchecked=thread == "paused", **renames)
        result = app.invoke(Command(resume={asked[0].id: "two"}) if asked else None, on(thread))
        assert result["items"] == [*SERVED, f"{thread} 1"]
        assert [key == keys[-1] for _, key in calls] == [not asked]
        assert log.verify().ok

import pytest

from eventpregel import Command, EventLog, UnknownThreadError, interrupt
from eventpregel.audit import diff, status
from tests.audit.support import config, line, offset_of, record_refund
from tests.properties.driving import restore, rows
from tests.support import database_of


def fail(_):
    raise ValueError("boom")


def test_a_paused_thread_lists_its_question_and_a_done_one_nothing(log):
    app = record_refund(log)
    paused = status(log, "t")
    [question] = paused.waiting
    assert (paused.status, paused.next) == ("paused", ["approve"])
    assert (question.node, question.value) == ("approve", "Refund $80 for the kettle?")
    assert question.id in str(paused)
    app.invoke(Command(resume={question.id: True}), config())
    done = status(log, "t")
    assert (done.status, done.next, done.waiting) == ("done", [], [])
    assert done.offset == len(list(log.events("t"))) - 1


def test_a_question_in_a_subgraph_and_a_breakpoint(log):
    line(sub=line(ask=lambda _: interrupt(1)).compile()).compile(log).invoke({}, config())
    assert [str(question) for question in status(log, "t").waiting] == ["sub/ask asks 1"]
    line(one=fail).compile(log, interrupt_before=["one"]).invoke({}, config("u"))
    assert (status(log, "u").status, status(log, "u").next) == ("paused", ["one"])


def test_a_second_call_of_a_subgraph_is_named_like_the_first(log):
    inner = line(ask=lambda state: {"b": state["a"] and interrupt(2)}).compile()
    line(twice=lambda _: inner.invoke({"a": 0}) | inner.invoke({"a": 1})).compile(log).invoke(
        {}, config()
    )
    assert [str(question) for question in status(log, "t").waiting] == ["twice/ask asks 2"]


def test_a_failed_thread_and_its_fork_give_the_error(log):
    with pytest.raises(ValueError, match="boom"):
        line(one=fail).compile(log).invoke({}, config())
    log.fork("t", into="u")
    for thread in "tu":
        assert (status(log, thread).status, status(log, thread).error) == (
            "failed",
            "ValueError: boom",
        )
    assert status(log, "u").forked_from == ("t", status(log, "t").offset)


def test_running_and_cancelled(log):
    app = line(one=lambda _: {"a": status(log, "t").status}, two=lambda _: None).compile(log)
    stream = app.stream({}, config())
    assert next(stream) == {"one": {"a": "running"}}
    stream.close()
    assert status(log, "t").status == "cancelled"


def test_a_run_with_no_ending_has_crashed_but_a_fork_of_one_has_not(log):
    record_refund(log)
    middle = offset_of(log, "effect_started")
    with EventLog() as cut:
        restore(cut, rows(log, "t")[: middle + 1])
        assert (status(cut, "t").status, status(cut, "t").next) == ("crashed", ["classify"])
    log.fork("t", middle, into="u")
    assert status(log, "u").status == "paused"


def test_a_run_that_ends_while_it_is_looked_at_has_not_crashed(log, monkeypatch):
    stream = line(one=lambda _: None, two=lambda _: None).compile(log).stream({}, config())
    next(stream)
    monkeypatch.setattr(database_of(log), "is_locked", lambda _: list(stream) and False)
    assert status(log, "t").status == "done"


def test_an_edit_that_schedules_work_leaves_the_thread_paused(log):
    app = line(one=lambda _: None, two=lambda _: None).compile(log)
    app.invoke({}, config())
    app.update_state(config(), {"a": 1}, "one")
    assert (status(log, "t").status, status(log, "t").next) == ("paused", ["two"])


def test_an_unknown_thread_is_an_error(log):
    with pytest.raises(UnknownThreadError):
        status(log, "t")


def test_diff_of_two_offsets_and_of_two_threads(log):
    record_refund(log, "yes", True)
    record_refund(log, "no", False)
    since = diff(log, "yes", offset_of(log, "run_ended", "yes"))
    assert {(c.key, c.kind) for c in since.changes} == {
        ("approved", "added"),
        ("receipt", "added"),
        ("reply", "added"),
    }
    across = diff(log, "yes", None, "no")
    assert [(c.key, c.kind, c.new) for c in across.changes][:2] == [
        ("approved", "changed", False),
        ("receipt", "removed", None),
    ]
    assert "~ approved\n    - True\n    + False" in str(across)
    assert not diff(log, "yes", 9, "no", 9)
    assert "are the same" in str(diff(log, "yes"))


@pytest.mark.parametrize(("old", "new"), [(1, True), ([1], (1,)), ({1: 1, 2: 2}, {2: 2, 1: 1})])
def test_diff_sees_what_equality_misses(log, old, new):
    app = line(one=lambda _: None).compile(log)
    app.invoke({"a": old}, config("t"))
    app.invoke({"a": new}, config("u"))
    [change] = diff(log, "t", None, "u").changes
    assert change.details

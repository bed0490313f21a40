"""Breakpoints and questions."""

import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from eventpregel import END, START, Command, EmptyInputError, EventLog, Send, interrupt
from tests.engine.support import AT_ONCE, ask, events, failing, graph, on, questions


@pytest.mark.parametrize("where", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
def test_a_breakpoint_stops_once(run, log, where):
    app = graph("START a b c").compile(log, **where)
    assert run.invoke(app, {}) == {"trail": ["a"]}
    assert run.state(app).next == ("b",)
    assert run.invoke(app, None) == {"trail": ["a", "b", "c"]}


def test_a_breakpoint_holds_the_whole_step_on_every_lap(run, log):
    builder = graph("START a b", "a c")
    builder.add_conditional_edges("b", lambda state: END if len(state["trail"]) > 3 else "a")
    app = builder.compile(log, interrupt_before=["c"])
    trails = ["".join(run.invoke(app, given)["trail"]) for given in ({}, None, None)]
    assert trails == ["a", "abca", "abcabc"]


def test_a_call_can_set_its_own_breakpoints(run, log):
    app = graph("START a b c").compile(log)
    assert run.invoke(app, {}, interrupt_after="*") == {"trail": ["a"]}
    assert run.invoke(app, None) == {"trail": ["a", "b", "c"]}


def test_a_resumed_run_returns_the_state_though_it_wrote_nothing(run, log):
    app = graph("START a", a=lambda state: None).compile(log, interrupt_before=["a"])
    run.invoke(app, {})
    assert run.invoke(app, None) == {"trail": []}


def test_a_question_pauses_and_its_node_runs_again_with_the_answer(run, log):
    starts = []

    def approve(state):
        starts.append(state["count"])
        return {"trail": [interrupt({"pay": state["count"]})]}

    app = graph("START a approve z", approve=approve).compile(log)
    paused = run.invoke(app, {"count": 5})
    assert (paused["trail"], questions(paused)) == (["a"], [{"pay": 5}])
    assert run.state(app).interrupts == tuple(paused["__interrupt__"])
    assert run.invoke(app, Command(resume=False))["trail"] == ["a", False, "z"]
    assert starts == [5, 5]


def test_another_process_can_answer(tmp_path):
    answer = """
import sys
from eventpregel import Command, EventLog
from tests.engine.support import THREAD, ask, graph
graph("START a b z", b=ask("ok?")).compile(EventLog(sys.argv[1])).invoke(Command(resume=1), THREAD)
"""
    with EventLog(path := tmp_path / "log.db") as log:
        graph("START a b z", b=ask("ok?")).compile(log).invoke({}, on("t"))
        subprocess.run(
            [sys.executable, "-c", answer, path], cwd=Path(__file__).parents[2], check=True
        )
        assert log.state("t") == {"trail": ["a", 1, "z"]}


def test_the_questions_of_one_node_come_one_at_a_time_even_if_equal(run, log):
    app = graph("START a", a=lambda s: {"trail": [interrupt(q) for q in "xxy"]}).compile(log)
    asked = [run.invoke(app, given) for given in ({}, Command(resume=1), None, Command(resume=2))]
    assert list(map(questions, asked)) == [["x"], ["x"], ["x"], ["y"]]
    assert run.invoke(app, Command(resume=3)) == {"trail": [1, 2, 3]}


def test_a_node_can_ask_until_the_answer_is_valid(run, log):
    def age(state):
        prompt = "age?"
        while not isinstance(answer := interrupt(prompt), int):
            prompt = f"{answer!r} is not a number"
        return {"count": answer}

    app = graph("START age", age=age).compile(log)
    run.invoke(app, {})
    assert questions(run.invoke(app, Command(resume="old"))) == ["'old' is not a number"]
    assert run.invoke(app, Command(resume=70))["count"] == 70


def test_parallel_questions_are_answered_by_id_in_any_order(run, log):
    builder = graph("review z", review=lambda item: {"trail": [interrupt(item)]})
    builder.add_conditional_edges(START, lambda state: [Send("review", item) for item in "abc"])
    app = builder.compile(log)
    ids = {each.value: each.id for each in run.invoke(app, {})["__interrupt__"]}
    with pytest.raises(RuntimeError, match=r"3 open questions.*resume=\{id: answer\}"):
        run.invoke(app, Command(resume="yes"))
    (left,) = run.invoke(app, Command(resume={ids["c"]: 3, ids["a"]: 1}))["__interrupt__"]
    assert left.id == ids["b"]
    assert run.invoke(app, Command(resume=2)) == {"trail": [1, 2, 3, "z"]}


def test_a_finished_sibling_shows_during_the_pause_and_does_not_run_again(run, log):
    app = graph("START a", "START b", a=ask("ok?")).compile(log)
    assert run.invoke(app, {})["trail"] == ["b"]
    assert (run.state(app).values, run.state(app).next) == ({"trail": ["b"]}, ("a",))
    assert log.state("t") == {"trail": []}
    assert run.invoke(app, Command(resume="yes")) == {"trail": ["yes", "b"]}
    assert [event.node for event in events(log, "task_wrote")] == [START, "b", "a"]


def test_an_answer_can_come_with_an_update(run, log):
    app = graph("START a", a=lambda s: {"trail": [interrupt("ok?"), s["count"]]}).compile(log)
    run.invoke(app, {"count": 1})
    assert run.invoke(app, Command(resume="yes", update={"count": 2}))["trail"] == ["yes", 2]


def test_an_answer_outlasts_a_failure_and_is_logged_with_its_actor(run, log):
    pay = failing("paid")
    app = graph("START a", a=lambda state: interrupt("ok?") and pay(state)).compile(log)
    run.invoke(app, {})
    with pytest.raises(KeyError):
        run.invoke(app, Command(resume=True), on("t", metadata={"actor": "ops"}))
    assert run.invoke(app, None) == {"trail": ["paid"]}
    assert [(e.answer, e.actor) for e in events(log, "interrupt_answered")] == [(True, "ops")]


def test_a_question_is_no_failure(run, log):
    options = {"retry_policy": AT_ONCE._replace(retry_on=Exception), "error_handler": ask("no")}
    app = graph("START a", a=ask("ok?"), options={"a": options}).compile(log)
    assert questions(run.invoke(app, {})) == ["ok?"]
    assert events(log, "task_failed") == []


def test_a_new_input_drops_the_open_question(run, log):
    app = graph("START a b", b=ask("ok?")).compile(log)
    (first,) = run.invoke(app, {})["__interrupt__"]
    (second,) = run.invoke(app, {})["__interrupt__"]
    assert first.id != second.id
    assert run.invoke(app, Command(resume="yes")) == {"trail": ["a", "a", "yes"]}


def test_without_a_log_a_question_is_returned_but_cannot_be_answered(run):
    app = graph("START a", a=ask("ok?")).compile()
    assert questions(run.invoke(app, {})) == ["ok?"]
    with pytest.raises(RuntimeError, match=r"needs a log.*checkpointer=EventLog"):
        run.invoke(app, Command(resume="yes"))


def test_none_needs_something_to_continue(run, any_log):
    with pytest.raises(EmptyInputError, match="Pass an input"):
        run.invoke(graph("START a").compile(any_log), None)


def test_a_question_outside_a_node_is_an_error():
    with pytest.raises(RuntimeError, match="only inside a running node"):
        interrupt("ok?")


def test_breakpoints_can_be_set_on_the_compiled_graph(run, log):
    app = graph("START a b").compile(log)
    app.interrupt_before_nodes = ["b"]
    assert run.invoke(app, {}) == {"trail": ["a"]}


class Verdict(pydantic.BaseModel):
    amount: int


def test_an_answer_that_breaks_its_schema_leaves_the_question_open(run, log):
    app = graph("START a", a=lambda _: {"trail": [interrupt("?", response_schema=Verdict)]})
    app = app.compile(log)
    (asked,) = run.invoke(app, {})["__interrupt__"]
    assert asked.response_schema == Verdict.model_json_schema()
    with pytest.raises(pydantic.ValidationError, match="amount"):
        run.invoke(app, Command(resume={"amount": "all"}))
    assert run.state(app).interrupts == (asked,)
    assert run.invoke(app, Command(resume={"amount": "5"})) == {"trail": [Verdict(amount=5)]}

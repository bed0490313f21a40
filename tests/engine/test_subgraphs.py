"""Graphs inside graphs."""

from operator import add
from typing import Annotated, TypedDict

import pytest

from eventpregel import START, Command, InvalidUpdateError, Send, interrupt
from tests.engine.support import (
    AT_ONCE,
    ask,
    checkpoint_before,
    events,
    failing,
    graph,
    on,
    questions,
)


class Counting(TypedDict, total=False):
    count: int
    notes: Annotated[list, add]


def runs_of(log, node):
    return sum(event.node == node for event in events(log, "task_wrote"))


def test_a_subgraph_shares_only_the_keys_that_both_have(run, any_log):
    def double(state):
        return {"count": state["count"] * 2, "notes": list(state)}

    inner = graph("START double", schema=Counting, double=double).compile()
    app = graph("START a sub", sub=inner).compile(any_log)
    assert run.invoke(app, {"count": 4}) == {"trail": ["a"], "count": 8}


def test_a_subgraphs_events_go_into_its_parents_thread(run, log):
    run.invoke(graph("START sub", sub=graph("START inner").compile()).compile(log), {})
    *_, inner, outer = events(log, "task_wrote")
    assert (inner.node, inner.ns, outer.ns) == ("inner", f"sub:{outer.task}", "")
    assert log.threads() == ["t"]


def test_a_question_two_levels_down_resumes_where_it_was(run, log):
    leaf = graph("START prepare ask", ask=ask("ok?")).compile()
    app = graph("START mid z", mid=graph("START leaf", leaf=leaf).compile()).compile(log)
    assert questions(run.invoke(app, {})) == ["ok?"]
    bottom = run.state(app, subgraphs=True).tasks[0].state.tasks[0].state
    assert (bottom.values, bottom.next) == ({"trail": ["prepare"]}, ("ask",))
    assert run.invoke(app, Command(resume="yes")) == {"trail": ["prepare", "yes", "z"]}
    assert runs_of(log, "prepare") == 1
    assert [name for name, _ in app.get_subgraphs(recurse=True)] == ["mid", "mid|leaf"]


def test_history_keeps_the_question_that_a_subgraph_asked(run, log):
    app = graph("START sub z", sub=graph("START ask", ask=ask("ok?")).compile()).compile(log)
    run.invoke(app, {})
    run.invoke(app, Command(resume="yes"))
    asked = [(s.next, each.value) for s in run.history(app) for each in s.interrupts]
    assert asked == [(("sub",), "ok?")]


def test_parallel_subgraphs_each_get_their_own_answer(run, log):
    def review(state):
        return {"notes": [(state["count"], interrupt(state["count"]))]}

    inner = graph("START review", schema=Counting, review=review).compile()
    builder = graph(sub=lambda given: {"trail": inner.invoke(given)["notes"]})
    builder.add_conditional_edges(START, lambda _: [Send("sub", {"count": n}) for n in (1, 2)])
    app = builder.compile(log)
    one, two = run.invoke(app, {})["__interrupt__"]
    result = run.invoke(app, Command(resume={two.id: "b", one.id: "a"}))
    assert result == {"trail": [(1, "a"), (2, "b")]}


def test_a_finished_call_is_not_made_again_when_a_later_one_asks(run, log):
    inner = graph("START prepare ask", ask=ask("ok?")).compile()
    app = graph("START a", a=lambda _: {"trail": [inner.invoke({}) for _ in "12"]}).compile(log)
    for given in ({}, Command(resume=1)):
        assert questions(run.invoke(app, given)) == ["ok?"]
    results = run.invoke(app, Command(resume=2))["trail"]
    assert results == [{"trail": ["prepare", 1]}, {"trail": ["prepare", 2]}]
    assert runs_of(log, "prepare") == 2


def test_a_retried_subgraph_goes_on_from_its_failed_step(run, log):
    inner = graph("START fetch parse", parse=failing("parse", 1, ConnectionError)).compile()
    app = graph("START sub", sub=inner, options={"sub": {"retry_policy": AT_ONCE}}).compile(log)
    assert run.invoke(app, {}) == {"trail": ["fetch", "parse"]}
    assert runs_of(log, "fetch") == 1


def test_a_paused_subgraph_can_be_edited(run, log):
    inner = graph("START a b").compile(interrupt_before=["b"])
    app = graph("START sub z", sub=inner).compile(log)
    run.invoke(app, {})
    run.update(app, {"trail": ["edit"]}, config=run.state(app).tasks[0].state)
    assert run.invoke(app, None) == {"trail": ["a", "edit", "b", "z"]}


def test_going_back_to_before_a_subgraph_runs_all_of_it_again(run, log):
    app = graph("START sub z", sub=graph("START a").compile()).compile(log)
    run.invoke(app, {})
    assert run.invoke(app, None, checkpoint_before(app, "sub")) == {"trail": ["a", "z"]}
    assert runs_of(log, "a") == 2


def test_a_command_to_the_parent_leaves_the_subgraph(run, any_log):
    def leave(state):
        goto = ["x", Send("work", 1)]
        return Command(graph=Command.PARENT, update={"trail": ["left"]}, goto=goto)

    inner = graph("START a leave never", leave=leave).compile()
    builder = graph("START sub", "x", sub=inner, work=lambda number: {"trail": [number]})
    assert run.invoke(builder.compile(any_log), {}) == {"trail": ["left", "x", 1]}


def counter(checkpointer):
    def note(state):
        return {"notes": ["seen"], "count": len(state["notes"]) + 1}

    return graph("START note", schema=Counting, note=note).compile(checkpointer)


@pytest.mark.parametrize(
    ("checkpointer", "counts", "logged"),
    [(None, [1, 1, 1], 2), (True, [1, 2, 1], 2), (False, [1, 1, 1], 0)],
)
def test_what_a_subgraph_remembers_between_turns(run, log, checkpointer, counts, logged):
    app = graph("START sub", sub=counter(checkpointer)).compile(log)
    assert [run.invoke(app, {}, on(thread))["count"] for thread in "ttu"] == counts
    assert runs_of(log, "note") == logged


def test_each_call_in_a_node_has_a_memory_of_its_own(run, log):
    inner = counter(True)
    app = graph("START a", a=lambda _: {"trail": [inner.invoke({})["count"] for _ in "12"]})
    app = app.compile(log)
    run.invoke(app, {})
    assert run.invoke(app, {})["trail"] == [1, 1, 2, 2]


def test_sends_cannot_share_one_memory_even_if_they_take_turns(run, log):
    builder = graph(sub=counter(True), schema=Counting)
    builder.add_conditional_edges(START, lambda state: [Send("sub", {})] * 2)
    with pytest.raises(InvalidUpdateError, match="checkpointer=True"):
        run.invoke(builder.compile(log), {}, on("t", max_concurrency=1))


def test_a_subgraph_that_keeps_no_log_can_still_ask(run, log):
    inner = graph("START a ask", ask=ask("ok?")).compile(checkpointer=False)
    app = graph("START sub", sub=inner).compile(log)
    assert questions(run.invoke(app, {})) == ["ok?"]
    assert run.invoke(app, Command(resume="yes")) == {"trail": ["a", "yes"]}


def test_a_graph_given_a_thread_of_its_own_is_no_subgraph(run, log):
    other = graph("START a").compile(log)
    run.invoke(graph("START call", call=lambda _: other.invoke({}, on("own"))).compile(log), {})
    assert (log.state("own"), runs_of(log, "a")) == ({"trail": ["a"]}, 0)


def test_a_subgraph_has_a_step_limit_of_its_own(run):
    app = graph("START x y sub", sub=graph("START a b c", a=lambda _: {"count": 1}).compile())
    assert run.invoke(app.compile(), {}, {"recursion_limit": 4})["count"] == 1


def test_checkpointer_true_is_not_for_a_root(run):
    with pytest.raises(RuntimeError, match=r"is for a subgraph\. Give an EventLog"):
        run.invoke(counter(True), {})

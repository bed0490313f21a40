import itertools
import threading
from operator import add

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    LiveCallError,
    LogError,
    MessagesState,
    StateGraph,
    WhatIf,
    diff,
    effect,
)
from tests.replay.shop import (
    FORK,
    THREAD,
    fork_before_it_ran,
    offset_of,
    recorded,
    shop,
    state_with,
)

CALL = Command(resume="call")


def forked(kind="versions_bumped", node=None):
    log = recorded()
    log.fork("t", offset_of(log, kind, node), into="f")
    return log


def test_identical_calls_are_reused_across_a_pause():
    calls, what_if = [], WhatIf(allow_live=False)
    app = shop(calls, forked())
    app.invoke(None, FORK, what_if=what_if)
    assert app.invoke(Command(resume="yes"), FORK, what_if=what_if)["notes"][-1] == "receipt 40"
    assert (what_if.reused, what_if.live, calls) == (2, 0, [])
    assert app.replay(app.checkpointer, "f").ok


def test_only_the_changed_call_is_live():
    calls, what_if = [], WhatIf()
    app = shop(calls, forked(), prompt="cost of")
    app.invoke(None, FORK, what_if=what_if)
    app.invoke(Command(resume="yes"), FORK, what_if=what_if)
    assert (what_if.reused, what_if.live, calls) == (1, 1, ["cost of tea"])


def test_a_refused_call_is_not_made_and_the_fork_can_go_on():
    calls = []
    app = shop(calls, forked("interrupt_raised"))
    app.update_state(FORK, {"price": 9})
    app.invoke(None, FORK)
    with pytest.raises(LiveCallError, match=r"charge\(\{amount: 9\}\)"):
        app.invoke(Command(resume="yes"), FORK, what_if=WhatIf(allow_live=False))
    assert calls == []
    assert app.invoke(None, FORK)["__interrupt__"][0].value["args"] == {"amount": 9}
    assert app.invoke(CALL, FORK)["notes"][-1] == "receipt 9"


def test_each_result_is_reused_once():
    calls, what_if = [], WhatIf()
    app = shop(calls, forked())
    app.invoke(None, FORK, what_if=what_if)
    app.invoke({"item": "tea"}, FORK, what_if=what_if)
    assert (what_if.reused, what_if.live, calls) == (1, 1, ["price of tea"])


def test_a_fork_of_a_fork_reuses_from_further_back():
    log, calls = forked("effect_started"), []
    log.fork("f", into="g")
    shop(calls, log).invoke(None, {"configurable": {"thread_id": "g"}}, what_if=WhatIf())
    assert calls == []


def test_a_rewind_of_a_real_thread_is_no_what_if():
    calls = []
    app = shop(calls, recorded())
    before, history = before_paying(app, THREAD), list(app.checkpointer.events("t"))
    with pytest.raises(ValueError, match="what_if is for a fork"):
        app.invoke(None, before, what_if=WhatIf(allow_live=False))
    assert (calls, len(list(app.checkpointer.events("t")))) == ([], len(history))
    app.invoke(None, before)
    assert calls == [40]


def before_paying(app, config):
    return next(s for s in app.get_state_history(config) if s.next == ("pay",)).config


def test_an_experiment_that_is_rewound_past_its_cut_is_still_one():
    calls, log = [], recorded()
    log.fork("t", into="f")
    app = shop(calls, log)
    assert app.invoke(None, before_paying(app, FORK))["notes"][-1] == "receipt 40"
    app.invoke(Command(update={"price": 1}), before_paying(app, FORK))
    assert calls == []


@pytest.mark.parametrize("kind", ["effect_started", "effect_finished"])
def test_an_effects_result_can_be_replaced(kind):
    log, calls = forked(kind), []
    log.replace_result("f", 75, effect="quote", metadata={"actor": "ops"})
    assert shop(calls, log).invoke(None, FORK)["__interrupt__"][0].value == {"pay": 75}
    assert calls == []
    assert log.state("t")["price"] == 40
    assert shop([]).replay(log, "f").ok


def test_replacing_needs_an_open_effect():
    with pytest.raises(LogError, match="fork at the effect's own event"):
        recorded().replace_result("t", 1)


def test_a_fork_needs_a_new_name():
    with pytest.raises(LogError, match="already exists"):
        forked().fork("t", into="f")
    with pytest.raises(LogError, match="no thread"):
        EventLog().fork("t", into="f")


def nodes(*edges, **functions):
    builder = StateGraph(state_with(add))
    for name, function in functions.items():
        builder.add_node(name, function)
    for edge in edges:
        builder.add_edge(*edge)
    return builder


def test_a_call_with_another_key_is_not_reused():
    charge = effect(lambda item: f"paid {item}", key=lambda item: item, ignore=["item"])
    builder = nodes((START, "a"), a=lambda s: {"notes": [charge(s["item"])]})
    app = fork_before_it_ran(builder, {"item": "tea"}, {"item": "jam"})
    assert app.invoke(None, FORK, what_if=WhatIf())["notes"] == []
    assert app.invoke(CALL, FORK)["notes"] == ["paid jam"]


def test_a_result_that_a_fork_has_used_is_not_served_to_its_own_fork():
    numbers = itertools.count(1)
    invoice = effect(lambda: next(numbers))
    both = dict.fromkeys("ab", lambda s: {"notes": [invoice()]})
    app = fork_before_it_ran(nodes((START, "a"), ("a", "b"), **both), {})
    app.invoke(None, FORK, what_if=WhatIf(), interrupt_before=["b"])
    second = {"configurable": {"thread_id": app.checkpointer.fork("f", into="g")}}
    assert app.invoke(None, second, what_if=WhatIf())["notes"] == [1, 2]


def test_parallel_nodes_get_their_own_results_whichever_asks_first():
    numbers, first, asked = itertools.count(1), ["a"], threading.Semaphore(0)
    sample = effect(lambda: next(numbers))

    def node(name):
        def run(state):
            assert name in first or asked.acquire(timeout=10)
            result = sample()
            if name in first:
                asked.release()
            return {"notes": [(name, result)]}

        return run

    app = fork_before_it_ran(nodes((START, "a"), (START, "b"), a=node("a"), b=node("b")), {})
    first[0] = "b"
    assert app.invoke(None, FORK, what_if=WhatIf())["notes"] == [("a", 1), ("b", 2)]


def test_a_node_cannot_swallow_a_refusal():
    charge = effect(lambda item: f"paid {item}")

    def pay(state):
        try:
            return {"notes": [charge(state["item"])]}
        except Exception:
            return {"notes": ["payment failed"]}

    app = fork_before_it_ran(nodes((START, "a"), a=pay), {"item": "tea"}, {"item": "jam"})
    with pytest.raises(LiveCallError):
        app.invoke(None, FORK, what_if=WhatIf(allow_live=False))
    assert app.invoke(None, FORK)["notes"] == []  # Nor the question that takes its place.
    assert app.invoke(CALL, FORK)["notes"] == ["paid jam"]
    assert app.replay(app.checkpointer, "f").ok


@pytest.mark.parametrize("live", [False, True])
def test_an_unchanged_experiment_equals_its_parent_and_a_live_fork_has_its_own_ids(live):
    log, builder = EventLog(), StateGraph(MessagesState)
    builder.add_node("reply", lambda state: {"messages": [("ai", "Hello.")]})
    app = builder.add_edge(START, "reply").compile(checkpointer=log)

    def converse(config):
        app.invoke({"messages": "Hi."}, config)
        app.update_state(config, {"messages": [("ai", "An edit.")]})
        app.invoke(Command(update={"messages": "A command."}), config)

    converse(THREAD)
    log.fork("t", 0, into="f", live=live)
    converse(FORK)
    assert len({m["id"] if type(m) is dict else m.id for m in log.state("f")["messages"]}) == 4
    assert bool(diff(log, "t", None, "f")) == live

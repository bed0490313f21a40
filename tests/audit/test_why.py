import gc
import json

import attrs
import pytest
from hypothesis import given

from eventpregel import (
    START,
    Command,
    EventLog,
    LastValue,
    NodeBuilder,
    Overwrite,
    Pregel,
    RetryPolicy,
    Send,
    StateGraph,
    UnknownOffsetError,
    effect,
    interrupt,
)
from eventpregel.audit import why
from eventpregel.audit.causes import explain
from eventpregel.audit.provenance import Link
from eventpregel.log.eventlog import repository_of
from tests.audit.support import State, config, counter, line, offset_of, record_refund
from tests.properties.driving import Driver, share
from tests.properties.strategies import programs


def chain(explanation):
    return [cause.node or cause.kind for cause in explanation.causes]


def test_a_value_goes_back_through_effects_answers_and_a_join_to_the_input(log):
    record_refund(log, "t", True)
    found = why(log, "t", "receipt")
    pay, approve, propose, *lookups, classify, start = found.causes

    assert found.value == log.state("t")["receipt"]
    assert (pay.offset, pay.wrote) == (offset_of(log, "task_wrote", node="pay"), True)
    assert pay.at == next(log.events("t", start=pay.offset)).at
    assert [used.summary for used in pay.used] == [
        'calls send_money(order_id="A-1042", amount=80)',
        f'send_money returned "{found.value}"',
    ]
    assert pay.triggers == ["the router of approve"]
    assert [(u.kind, u.actor) for u in approve.used] == [
        ("interrupt_raised", None),
        ("interrupt_answered", "manager"),
    ]
    assert not approve.wrote
    assert propose.triggers == ["the join of find_order, find_policy, find_refunds"]
    assert {cause.node for cause in lookups} == {"find_order", "find_policy", "find_refunds"}
    assert classify.triggers == ["the input"]
    assert (start.kind, start.actor) == ("run_started", "customer")
    assert "answered True by manager" in str(found)


def test_a_sibling_and_what_came_later_are_no_cause(log):
    record_refund(log, "t", True)
    assert chain(why(log, "t", "policy")) == ["find_policy", "classify", "run_started"]
    assert chain(why(log, "t", "request")) == ["run_started"]


def test_at_chooses_the_write_and_the_turn(log):
    app = line(one=lambda s: {"b": s["a"]}).compile(log)
    app.invoke({"a": 1}, config(actor="first"))
    between = offset_of(log, "run_ended")
    app.invoke({"a": 2}, config(actor="second"))
    for at, value, actor in (between, 1, "first"), (None, 2, "second"):
        found = why(log, "t", "b", at)
        assert (found.value, [cause.actor for cause in found.causes]) == (value, [None, actor])


def test_a_sent_task_goes_back_to_the_very_task_that_sent_it(log):
    builder = StateGraph(State)
    builder.add_node("split", lambda n: Command(goto=Send("leaf", n)), destinations=["leaf"])
    builder.add_node("leaf", lambda n: {"a": n} if n == 1 else None)
    builder.add_conditional_edges(START, lambda _: [Send("split", n) for n in range(3)], ["split"])
    builder.compile(log).invoke({}, config())
    leaf, split, _ = why(log, "t", "a").causes
    assert leaf.triggers == ["a Send from split"]
    assert next(log.events("t", start=split.offset)).routes == [("command", "leaf", 1)]


def test_a_reduced_value_has_every_writer_since_it_was_overwritten(log):
    builder = StateGraph(State)
    for name in "left", "right", "later":
        builder.add_node(name, lambda _, name=name: {"items": [name]})
    builder.add_edge(START, "left").add_edge(START, "right").add_edge("left", "later")
    app = builder.compile(log)
    app.invoke({}, config())

    def writers():
        return sorted(c.node or c.kind for c in why(log, "t", "items").causes if c.wrote)

    assert writers() == ["later", "left", "right"]
    app.update_state(config(), {"items": Overwrite(["new"])}, "later")
    assert writers() == ["state_edited"]


def test_an_edit_and_whoever_went_on_from_a_breakpoint_are_causes(log):
    builder = line(one=lambda _: {"a": 1}, two=lambda s: {"b": s["a"]})
    app = builder.compile(log, interrupt_before=["two"])
    app.invoke({}, config(actor="customer"))
    app.update_state(config(actor="editor"), {"a": 9000})
    app.invoke(None, config(actor="approver"))
    found = why(log, "t", "b")
    assert chain(found) == ["two", "run_started", "state_edited", "one", "run_started"]
    assert [c.actor for c in found.causes if c.actor] == ["approver", "editor", "customer"]
    assert chain(why(log, "t", "a")) == ["state_edited"]


def test_a_fork_goes_back_into_its_parent_and_not_down_the_other_branch(log):
    app = record_refund(log, "t", True)
    log.fork("t", offset_of(log, "run_ended"), into="no", metadata={"actor": "auditor"})
    app.invoke(Command(resume=False), config("no", "auditor"))
    found = why(log, "no", "reply")
    assert chain(found)[:4] == ["respond", "approve", "branched", "propose"]
    assert [cause.thread for cause in found.causes[:4]] == ["no", "no", "no", "t"]
    assert "manager" not in str(found)


def test_time_travel_leaves_the_abandoned_branch_out(log):
    app = line(one=lambda _: {"a": 1}, two=lambda _: {"b": interrupt("?")}).compile(log)
    app.invoke({}, config())
    asked = app.get_state(config()).config
    app.invoke(Command(resume="old"), config())
    app.invoke(Command(resume="new"), asked)
    assert '"old"' not in str(why(log, "t", "b"))
    assert 'answered "new"' in str(why(log, "t", "b"))


def test_a_subgraph_is_followed_inside(log):
    inner = line(deep=lambda _: {"b": 2}, ask=lambda _: {"a": interrupt("?")}).compile()
    app = line(before=lambda _: None, sub=inner).compile(log)
    app.invoke({}, config())
    ns = next(event.ns for event in log.events("t") if event.ns)
    assert chain(why(log, "t", "b", ns=ns)) == ["deep", "run_started", "before", "run_started"]
    app.invoke(Command(resume=1), config())
    found = why(log, "t", "b")
    assert chain(found) == ["sub", "ask", "deep", "run_started", "before", "run_started"]
    assert "sub/deep wrote b = 2" in str(found)


def test_failed_attempts_and_a_replaced_result_are_shown(log):
    failures = [ConnectionError("down")]

    @effect
    def fetch():
        if failures:
            raise failures.pop()
        return 1

    builder = StateGraph(State).add_edge(START, "one")
    retry = RetryPolicy(initial_interval=0, jitter=False)
    app = builder.add_node("one", lambda _: {"a": fetch()}, retry_policy=retry).compile(log)
    app.invoke({}, config())
    assert "attempt 1 raised ConnectionError: down; will retry" in str(why(log, "t", "a"))
    log.fork("t", offset_of(log, "effect_finished", outcome="returned"), into="u")
    log.replace_result("u", 7, metadata={"actor": "ann"})
    app.invoke(None, config("u"))
    assert "fetch (replaced) returned 7 by ann" in str(why(log, "u", "a"))


def test_channels_trigger_in_a_low_level_graph(log):
    nodes = {
        "one": NodeBuilder().subscribe_only("x").do(lambda x: x + 1).write_to("y"),
        "two": NodeBuilder().subscribe_only("y").do(lambda y: y * 2).write_to("z"),
    }
    channels = {key: LastValue(int) for key in "xyz"}
    app = Pregel(
        nodes=nodes, channels=channels, input_channels="x", output_channels="z", checkpointer=log
    )
    app.invoke(1, config())
    found = why(log, "t", "z")
    assert [c.triggers for c in found.causes] == [["a write to y"], ["a write to x"], []]


def test_a_long_loop_is_cut_short_but_still_names_its_input(log):
    counter().compile(log).invoke({"a": 0, "b": 1500}, config(actor="ann", recursion_limit=2000))
    found = why(log, "t", "a", depth=5)
    assert chain(found) == ["tick"] * 5 + ["run_started"]
    assert [cause.cut for cause in found.causes] == [False] * 4 + [True, False]
    assert "earlier steps are left out" in str(found)
    assert len(why(log, "t", "a", depth=None).causes) == 1501


def test_tracing_keeps_only_the_steps_within_its_depth(log):
    counter().compile(log).invoke({"a": 0, "b": 400}, config(recursion_limit=500))
    events, alive = iter(range(10**6)), []

    def watch(_):
        if next(events) == 1100:
            alive.append(sum(type(each) is Link for each in gc.get_objects()))

    gc.collect()
    explain(repository_of(log), "t", "a", None, depth=10, progress=watch)
    assert 10 <= alive[0] < 20


def test_what_cannot_be_traced_says_why(log):
    line(one=lambda _: {"a": {"$": "odd"}}).compile(log).invoke({}, config())
    assert '{$: "odd"}' in str(why(log, "t", "a"))
    assert "the value that the graph declared" in str(why(log, "t", "items"))
    with pytest.raises(LookupError, match="Did you mean 'items'"):
        why(log, "t", "itmes")
    with pytest.raises(LookupError, match="no value for 'b'"):
        why(log, "t", "b")
    with pytest.raises(UnknownOffsetError):
        why(log, "t", "a", 999)


@pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning")
@share(30)
@given(programs())
def test_on_drawn_programs_every_chain_is_whole(program):
    with EventLog() as log:
        Driver(program, log).play("t")
        events = list(log.events("t"))
        for key in log.state("t"):
            found = why(log, "t", key, depth=None)
            json.dumps(attrs.asdict(found))
            causes = [events[cause.offset] for cause in found.causes]
            assert not causes or (causes[-1].kind, causes[-1].ns) == ("run_started", "")
            for cause, event in zip(found.causes, causes, strict=True):
                if cause.wrote and event.kind == "task_wrote":
                    assert key in dict(event.writes)
                for trigger in cause.triggers:
                    if trigger.startswith(("the edge", "the router", "the command", "a Send")):
                        assert any(sends_to(e, event, trigger.split()[-1]) for e in causes)


def sends_to(earlier, event, source):
    return (
        (earlier.kind, earlier.ns, earlier.node) == ("task_wrote", event.ns, source)
        and earlier.offset < event.offset
        and event.node in [route[1] for route in earlier.routes]
    )

"""Which calls and threads count as the same, where a replay or a fork would judge otherwise."""

import time
from typing import TypedDict

import pytest

from eventpregel import (
    START,
    Command,
    EventLog,
    GraphWarning,
    InMemoryStore,
    Send,
    StateGraph,
    effect,
    get_store,
    interrupt,
    now,
    uuid4,
)
from tests.whatif.claims import MADE, model, pay
from tests.whatif.test_histories import State, T, one


def graph(*nodes, prompt="old", input_schema=None, **options):
    """The nodes `n0`, `n1` and so on, after one whose changed prompt has them run again."""
    builder = StateGraph(State, input_schema=input_schema)
    named = [(f"n{number}", node) for number, node in enumerate(nodes)]
    builder.add_sequence([("think", lambda s: model(prompt) and None), *named])
    return builder.add_edge(START, "think").compile(**options)


def tried(old, new, *answers, **options):
    old.checkpointer = log = EventLog()
    for given in {"given": 1}, *(Command(resume=answer) for answer in answers):
        old.invoke(given, T)
    return one(new, log, **options)


def idle(state):
    return None


def paying(state):
    return {"out": [pay(state.get("given"))]}


def test_an_approval_that_is_added_or_dropped_is_a_change():
    def approved(state):
        return interrupt("OK?") and paying(state)

    assert tried(graph(approved), graph(paying), True).summary == "(questions): n0 asks less"
    assert tried(graph(paying), graph(approved), answer=True).summary == "(questions): n0 asks more"
    assert tried(graph(approved), graph(paying), True, compare="out").outcome == "same"


@pytest.mark.parametrize("where", [{"interrupt_before": ["n0"]}, {"interrupt_after": ["think"]}])
def test_so_is_a_new_breakpoint(where):
    new = graph(paying, **where)
    assert "a breakpoint before n0" in tried(graph(paying), new).reason
    assert tried(graph(paying), new, answer=True).summary == "(questions): n0 asks more"
    assert tried(graph(paying, **where), new).outcome == "same"


def test_so_is_a_new_or_changed_write_to_the_store():
    def putting(value):
        return graph(lambda s: value and get_store().put(("a",), "k", value), store=store)

    store = InMemoryStore()
    for old in None, {"n": 1}:
        found = tried(putting(old), putting({"n": 2}))
        assert found.summary == "(calls): new or changed store.put()"
    assert store.get(("a",), "k").value == {"n": 1}


def test_so_is_another_send_that_waits():
    def sending(amount):
        builder = StateGraph(State).add_node(pay)
        builder.add_conditional_edges(START, lambda s: [Send("pay", amount)])
        return builder.compile(interrupt_before=["pay"])

    assert tried(sending(1), sending(2)).summary.endswith("before pay, with other Sends")


def test_so_is_an_input_that_is_no_longer_taken():
    class Narrow(TypedDict):
        out: list

    with pytest.warns(GraphWarning, match="given"):
        assert tried(graph(idle), graph(idle, input_schema=Narrow)).summary == "given: 1 → (none)"


def test_so_is_a_setting_that_an_effect_closes_over():
    def asking(name):
        ask = effect(lambda: name, name="ask", read_only=True)
        return graph(lambda s: {"given": ask()})

    assert tried(asking("large"), asking("small")).summary == "given: large → small"
    assert tried(asking("large"), asking("large")).calls.live == 0


class Bank:
    def __init__(self, key="a", session=0, fee=0):
        self.api_key, self._session, self.terms = key * 30, session, {"fee": fee}

    @effect
    def charge(self):
        MADE.append(("charge", None))
        return len(MADE)


def charging(*banks):
    return lambda state: {"out": [bank.charge() for bank in banks]}


def inner_payment(state):
    return {"out": [effect(lambda: pay(state["given"]), name="inner")()]}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (charging(Bank()), charging(Bank(key="b"))),
        (charging(Bank()), charging(Bank(session=1))),
        (inner_payment, inner_payment),
    ],
    ids=["a rotated key", "a private attribute", "defined in its node"],
)
def test_a_doubtful_call_is_served_only_if_its_node_is_given_the_same(old, new):
    assert tried(graph(idle, old), graph(idle, new, prompt="new")).outcome == "same"
    assert tried(graph(idle, old), graph(lambda s: {"given": 2}, new)).outcome == "stopped"


def test_a_live_result_a_new_answer_and_a_subgraph_s_result_are_given_too():
    def using(source):
        def node(state):
            found = [source()]
            return {"out": [effect(lambda: pay(found), name="inner")()]}

        return graph(node)

    def through(value):
        inner = graph(lambda s: {"given": value})
        return using(lambda: inner.invoke({}))

    assert tried(using(lambda: model("a")), using(lambda: model("b"))).outcome == "stopped"
    old, new = using(lambda: interrupt("A?")), using(lambda: interrupt("B?"))
    assert "inner({})" in tried(old, new, 1, answer=2).reason
    assert tried(through(1), through(2)).outcome == "stopped"


def test_another_tenant_or_other_terms_are_no_rotated_key():
    old = graph(charging(Bank()))
    assert "Bank.terms of a call" in tried(old, graph(charging(Bank(fee=1)))).reason
    assert tried(old, graph(charging(Bank(fee=1)))).outcome == "stopped"
    both = graph(charging(Bank(key="b"), Bank()))
    assert "other credentials" in tried(old, both, fake={"Bank.charge": 0}).reason


@pytest.mark.parametrize("read", [uuid4, now, effect(time.time_ns, name="ns", read_only=True)])
def test_a_new_read_leaves_a_later_node_its_result(read):
    def node(state):
        return {"out": [pay(str(read()))]}

    assert tried(graph(idle, node), graph(lambda s: read() and None, node)).outcome == "same"


def test_a_new_look_at_the_clock_sees_the_time_of_the_recording():
    graph(idle, checkpointer=(log := EventLog())).invoke({}, T)
    time.sleep(0.2)
    [lag] = one(graph(lambda s: {"given": now().timestamp() - time.time()}), log).changes
    assert lag.new < -0.19


def test_the_ids_and_accounting_of_a_model_s_reply_do_not_count():
    messages = pytest.importorskip("langchain_core.messages")

    def replying(number, order=1):
        call = {"name": "look", "args": {"order": order}, "id": f"call_{number}"}
        reply = messages.AIMessage("", tool_calls=[call], response_metadata={"id": number})
        return graph(lambda s: {"out": [reply]})

    assert tried(replying(1), replying(2)).outcome == "same"
    assert tried(replying(1), replying(1, order=2)).outcome == "changed"


def test_a_mistake_in_a_stand_in_fails_the_thread_whatever_the_node_catches():
    def catching(state):
        try:
            pay(5)
        except Exception:
            return None
        return {"given": interrupt("OK?")}

    async def later(amount):
        return amount

    for fake, answer, text in [
        (later, True, "it is async"),
        (lambda amount: object(), True, "Cannot store"),
        ("ok", lambda question: 1 / 0, "ZeroDivisionError in the function for answers"),
    ]:
        found = tried(graph(paying), graph(catching), fake={"pay": fake}, answer=answer)
        assert (found.outcome, text in found.reason) == ("failed", True)

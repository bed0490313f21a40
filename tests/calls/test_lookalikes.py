"""Things that look the same to the log, and must not be taken for each other."""

import asyncio
import dataclasses
from contextlib import suppress
from operator import add
from typing import Annotated, Any, TypedDict

import pytest

import eventpregel as ep
from eventpregel.core.packing import unpack
from tests.replay.shop import THREAD, line

RETRY = {"retry_policy": ep.RetryPolicy(initial_interval=0, retry_on=ValueError)}


class State(TypedDict, total=False):
    plan: Any
    outcome: Any


def planner(inner):
    """A node that hands a model's plan to a subgraph, and is retried because the first is bad."""
    plans = iter([9000, 10])
    model = ep.effect(lambda: next(plans), fresh_on_retry=True)

    def node(state):
        done = inner.invoke({"plan": model()})
        if done["plan"] == 9000:
            raise ValueError("bad plan")
        return done

    return line(State, ep.EventLog(), a=(node, RETRY))


def test_a_retry_with_a_new_plan_runs_its_subgraph_again():
    app = planner(line(State, prepare=lambda s: {"outcome": f"prepared {s['plan']}"}))
    assert app.invoke({}, THREAD) == {"plan": 10, "outcome": "prepared 10"}


def test_that_retry_asks_before_a_second_payment_in_the_subgraph():
    paid = []
    charge = ep.effect(lambda amount: paid.append(amount), at_most_once=True)
    app = planner(line(State, pay=lambda s: charge(s["plan"])))
    [question] = app.invoke({}, THREAD)["__interrupt__"]
    assert (paid, question.value["earlier_args"]) == ([9000], {"amount": 9000})


def test_a_payment_that_the_node_cancelled_is_not_simply_made_again():
    keys = []

    @ep.effect(at_most_once=True)
    async def charge():
        keys.append(ep.idempotency_key())
        asyncio.current_task().cancel()  # as a timeout would, once the call is under way
        await asyncio.Event().wait()

    async def node(state):
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                return {"outcome": await asyncio.create_task(charge())}
        return None

    app = line(State, ep.EventLog(), a=node)
    [question] = asyncio.run(app.ainvoke({}, THREAD))["__interrupt__"]
    assert keys == [question.value["idempotency_key"]]


def test_sends_that_differ_only_in_an_untracked_value():
    class Job(TypedDict):
        client: Annotated[str, ep.UntrackedValue]
        used: Annotated[list, add]

    builder = ep.StateGraph(Job).add_node("work", lambda s: {"used": [s["client"]]})
    sends = [ep.Send("work", {"text": "x" * 300, "client": client}) for client in "ABC"]
    builder.add_conditional_edges(ep.START, lambda s: sends)
    assert builder.compile(ep.EventLog()).invoke({}, THREAD)["used"] == ["A", "B", "C"]


def test_subgraphs_of_one_shape_start_from_their_own_initial_values():
    def adder(kind, amount):
        return line(TypedDict("Sum", {"sum": Annotated[kind, add]}), a=lambda s: {"sum": amount})

    graphs = adder(float, 0.5), adder(list, [1])
    app = line(State, ep.EventLog(), a=lambda s: {"outcome": [g.invoke({}) for g in graphs]})
    assert app.invoke({}, THREAD)["outcome"] == [{"sum": 0.5}, {"sum": [1]}]


@pytest.mark.parametrize("by_command", [True, False])
def test_a_write_does_not_lean_on_an_initial_value_that_new_code_changes(by_command):
    log = ep.EventLog()

    def build(default, **more):
        @dataclasses.dataclass
        class Policy:
            terms: str = "terms " * 60
            cap: int = default

        schema = TypedDict("Account", {"policy": Annotated[Policy, lambda _, new: new], **more})
        return Policy, line(schema, log, a=lambda s: None)

    build(10)[1].invoke({}, THREAD, interrupt_before="*")
    policy, app = build(9000, added=int)
    if by_command:
        app.invoke(ep.Command(update={"policy": policy(cap=10)}), THREAD)
    else:
        app.update_state(THREAD, {"policy": policy(cap=10)})
    assert app.get_state(THREAD).values["policy"].cap == 10


def test_threads_mint_different_ids_under_a_reducer_that_wraps_add_messages():
    class Chat(TypedDict):
        messages: Annotated[list, lambda old, new: ep.add_messages(old, new)[-50:]]

    app = line(Chat, ep.EventLog(), a=lambda s: None)
    first, second = (app.invoke({"messages": "hi"}, {"thread_id": t})["messages"] for t in "ab")
    assert len(ep.add_messages(first, second)) == 2


def test_an_unknown_kind_of_reference_is_refused():
    with pytest.raises(ep.LogError, match="Upgrade"):
        unpack({"$": "ref", "of": "elsewhere", "ops": []}, {"slot": ("a base", False)}, "slot")


def test_a_config_is_not_a_threads_name():
    with pytest.raises(TypeError, match="thread_id"):
        ep.EventLog().delete_thread(THREAD)


def test_going_on_with_a_finished_thread_logs_nothing():
    app = line(State, ep.EventLog(), a=lambda s: {"outcome": 1})
    app.invoke({}, THREAD)
    events = list(app.checkpointer.events("t"))
    assert app.invoke(None, THREAD) == {"outcome": 1}
    assert list(app.checkpointer.events("t")) == events

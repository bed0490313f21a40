"""`check` names each thread that could not go on, raises no false alarm, and changes nothing."""

import asyncio
import dataclasses
import gc
import socket
from typing import Any, NotRequired, TypedDict

import pydantic
import pytest

from eventpregel import EventLog, check, effect, interrupt, migrate, task
from tests.faults.support import Crash, T, on
from tests.upgrades.support import YES, alone, claims, found, migrated, schema


def test_threads_are_grouped_by_cause_and_nothing_changes(location, bank):
    with EventLog(location, fsync=False) as log:
        old = claims(bank).compile(log)
        for name in "abc":
            old.invoke({"amount": 5}, on(name))
        old.invoke(YES, on("c"))
        log.fork("a", into="experiment")
        heads = [len(list(log.events(name))) for name in log.threads()]
        assert check(old).ok

        report = check(claims(bank, "approve", "cents").compile(), location, "a")
        assert [(each.kind, list(each.threads)) for each in report.causes] == [
            ("node", ["a"]),
            ("key", ["a"]),
        ]
        report = check(claims(bank, "approve").compile(log))
        assert (report.ok, report.unfinished, report.blocked) == (False, 2, 2)
        assert report.skipped == {"experiments": 1}
        assert [list(cause.threads) for cause in report.causes] == [["a", "b"]]
        assert [len(list(log.events(name))) for name in log.threads()] == heads
    assert bank.calls == [5, 5, 5]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"call": "pay"}, "call: would have node 'review' call pay() where it called charge()"),
        ({"question": "Ship?"}, "question: has a question that node 'review' would now ask"),
    ],
)
def test_a_changed_call_or_question_is_found_in_a_subgraph_too(log, bank, way, change, expected):
    way.run(way.compile(claims(bank), log, schema("amount")), {"amount": 5})
    [cause] = found(way.compile(claims(bank, **change), log, schema("amount")))
    assert cause.startswith(expected)
    assert bank.calls == [5]


def test_what_else_a_node_may_do_otherwise(log, bank):
    claims(bank).compile(log).invoke({"amount": 5}, T)
    pay, audit = effect(bank.pay, name="charge"), effect(bank.pay, name="audit")
    for node, expected in [
        (lambda _: [pay(6), interrupt("Close?")], "call charge() otherwise than it did"),
        (lambda _: [pay(5), audit(1), interrupt("Close?")], "call audit() before it gets back"),
        (lambda _: {"out": pay(5)}, "would no longer ask"),
        (lambda state: pay(state["currency"]), "raise KeyError"),
    ]:
        [cause] = found(alone(node).compile(log))
        assert expected in cause
    assert found(alone(lambda _: [pay(5), interrupt("Close?"), audit(1)]).compile(log)) == []
    assert bank.calls == [5]


def test_a_renamed_call_is_found_after_an_edit_and_among_concurrent_ones(log, bank):
    def version(name):
        async def pay(amount):
            return bank.pay(amount)

        async def ask():
            return interrupt("Close?")

        async def node(state):
            await asyncio.gather(effect(pay, name=name)(1), effect(pay, name="fee")(2), ask())

        return alone(node).compile(log)

    asyncio.run(version("charge").ainvoke({}, T))
    version("charge").update_state(T, {"amount": 1})
    assert found(version("charge")) == []
    assert found(version("pay")) == [
        "call: would have node 'review' call pay() where it called charge()"
    ]


def test_no_code_runs_beyond_the_place_where_the_thread_was(log, bank):
    pay, ran = effect(bank.pay), []

    def node(state):
        pay(1)
        ran.append("after the call")
        raise ConnectionError

    app = alone(node).compile(log)
    with pytest.raises(ConnectionError):
        app.invoke({}, T)
    assert (found(app), ran) == ([], ["after the call"])


@pytest.mark.parametrize("inside", ["effect", "subgraph"])
def test_a_question_inside_a_call_that_is_no_longer_made(log, inside):
    asking = effect(ask) if inside == "effect" else alone(ask).compile().invoke
    alone(lambda _: asking({})).compile(log).invoke({}, T)
    assert found(alone(lambda _: None).compile(log)) == [
        "question: waits on a question that node 'review' would no longer ask"
    ]


def test_a_call_inside_a_paused_call_passes_only_with_leave(log, bank):
    entered = []

    def version(name):
        pay = effect(bank.pay, name=name)
        checkout = task(name="checkout")(lambda: [entered.append(1), pay(1), interrupt("Close?")])
        return alone(lambda _: {"out": checkout().result()}).compile(log)

    version("charge").invoke({}, T)
    new, renames = version("pay"), {"rename_effects": {"charge": "pay"}}
    assert found(new)[0].startswith("unchecked: has a call of charge() inside checkout()")
    assert not check(new).ok
    assert not migrate(new, **renames).ok
    assert check(new, allow_unchecked=True).ok
    assert migrated(new, allow_unchecked=True, **renames) == ["t"]
    assert entered == [1]
    new.invoke(YES, T)
    assert bank.calls == [1]


def test_a_renamed_call_that_the_check_cannot_get_to_does_not_pass(log, bank):
    claims(bank).compile(log).invoke({"amount": 5}, T)
    pay = task(name="pay")(lambda cents: bank.pay(cents))

    def kinds(node):
        report = check(alone(node).compile(log))
        assert not report.ok
        return [cause.kind for cause in report.causes]

    assert kinds(lambda _: [interrupt("Close?"), pay(500)]) == ["unchecked"]
    assert kinds(lambda _: [pay(500), interrupt("Close?")]) == ["unchecked"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert kinds(lambda _: socket.create_connection(server.getsockname())) == ["unchecked"]

    claims(bank).compile(log).update_state(T, {"amount": 6})
    assert found(claims(bank).compile(log)) == []
    assert kinds(lambda _: pay(600).result()) == ["unchecked"]


def test_a_subgraph_inside_a_paused_call_is_checked(log, bank):
    def version(*names):
        delegate = effect(lambda: claims(bank, *names).compile().invoke({"amount": 5}), name="ask")
        return alone(lambda _: delegate(), "outer").compile(log)

    version("review", "amount", "charge").invoke({}, T)
    assert found(version("review", "amount", "charge")) == []
    assert "pay() where it called charge()" in found(version("review", "amount", "pay"))[0]
    new = version("approve", "amount", "pay")
    assert "would be refused" in found(new)[0]
    migrated(new, rename_nodes={"review": "approve"}, rename_effects={"charge": "pay"})
    assert new.invoke(YES, T)["out"] == ["receipt 1", True]


def test_a_call_beside_one_that_was_cut_off_raises_no_false_alarm(log, bank, caplog):
    @task
    async def pay():
        bank.pay(1)

    @effect(ignore=["payment"])
    async def mail(payment):
        await payment
        raise Crash

    async def node(state):
        await mail(pay())

    app = alone(node).compile(log)
    with pytest.raises(Crash):
        asyncio.run(app.ainvoke({}, T))
    assert found(app) == []
    gc.collect(1)
    assert caplog.text == ""  # of a future that was left behind


class Required(TypedDict):
    amount: int
    currency: str
    note: NotRequired[str]
    out: Any


class Model(pydantic.BaseModel):
    amount: int
    currency: str
    out: Any = None


@dataclasses.dataclass
class Record:
    amount: int
    currency: str
    out: Any = None


def ask(state):
    return {"out": interrupt("Close?")}


@pytest.mark.parametrize("state", [Required, Model, Record])
def test_a_required_key_is_missed_until_it_is_set(log, state):
    alone(ask).compile(log).invoke({"amount": 5}, T)
    new = alone(ask, state=state).compile(log)
    assert found(new) == ["required: has no value for the required key 'currency'"]
    assert migrated(new, values={"currency": "EUR"}) == ["t"]
    assert new.invoke(YES, T) == {"amount": 5, "currency": "EUR", "out": True}


def test_a_state_that_the_schema_now_refuses(log):
    alone(ask).compile(log).invoke({"amount": "five"}, T)
    report = migrate(alone(ask, state=Model).compile(log), values={"currency": "EUR"})
    assert [cause.summary for cause in report.causes] == ["has a state that its schema now refuses"]


def test_a_class_that_no_longer_fits_is_found_and_can_be_converted(log):
    def version(*fields):
        order = dataclasses.make_dataclass("Order", fields)
        state = TypedDict("Shop", {"order": order, "out": Any})  # noqa: UP013
        return order, alone(ask, state=state).compile(log)

    order, old = version("euros")
    old.invoke({"order": order(5)}, T)
    order, new = version("cents")
    assert found(new) == ["class: holds a value for 'order' whose class no longer fits"]
    migrated(
        new, transform=lambda state: {"order": order(state["order"].euros * 100)}, name="cents"
    )
    assert new.invoke(YES, T)["order"] == order(500)


def test_the_threads_of_another_graph_are_skipped(log, bank):
    claims(bank).compile(log, name="claims").invoke({"amount": 5}, T)
    for name, skipped in ("orders", {"of the graph 'claims'": 1}), ("claims", {}), (None, {}):
        assert check(claims(bank, "approve").compile(log, name=name)).skipped == skipped


def test_subagents_in_tools_are_all_checked_one_at_a_time_or_async(log, bank):
    tools = pytest.importorskip("langchain_core.tools")
    from langchain_core.messages import AIMessage

    from eventpregel import MessagesState, ToolNode

    inner = claims(bank).compile()

    @tools.tool
    async def delegate(amount: int) -> str:
        """Settle a claim."""
        return str(await inner.ainvoke({"amount": amount}))

    app = alone(ToolNode([delegate]), state=MessagesState).compile(log)
    calls = [{"name": "delegate", "args": {"amount": n}, "id": str(n)} for n in range(3)]
    asyncio.run(app.ainvoke({"messages": [AIMessage("", tool_calls=calls)]}, T))
    assert found(app, config={"max_concurrency": 1}) == []
    assert sorted(bank.calls) == [0, 1, 2]

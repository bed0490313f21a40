"""Long lists pass between graphs as trees, and are cached. A program must not be able to tell."""

import gc
import operator
import weakref
from enum import StrEnum
from typing import Annotated, TypedDict
from unittest import mock

import pytest

from eventpregel import LastValue, NodeBuilder, Pregel
from eventpregel.codec import copy_plans
from eventpregel.log import snapshots
from eventpregel.log.eventlog import repository_of
from tests.engine.support import ask, graph, on

ROWS = [{"n": n} for n in range(20)]


class Rows(TypedDict, total=False):
    rows: list


def reading():
    return graph("START a b c d", schema=Rows, **dict.fromkeys("abcd", lambda state: None))


def test_a_pregel_nodes_writer_is_given_its_subgraphs_real_result():
    node = NodeBuilder().subscribe_to("rows").do(reading().compile()).write_to(out=repr)
    channels = {"rows": LastValue(list), "out": LastValue(str)}
    app = Pregel(nodes={"n": node}, channels=channels, input_channels="rows", output_channels="out")
    assert app.invoke(ROWS) == repr({"rows": ROWS})


@pytest.mark.parametrize("on_class", [False, True])
def test_an_invoke_that_was_replaced_sees_real_values(on_class):
    inner, seen = reading().compile(), []
    invoke = type(inner).invoke

    def spy(app, given, config=None):
        seen.extend([given, invoke(app, given, config)])
        return seen[-1]

    owner, method = (type(inner), spy) if on_class else (inner, spy.__get__(inner))
    with mock.patch.object(owner, "invoke", method):
        invoke(graph("START sub", schema=Rows, sub=inner).compile(), {"rows": ROWS})
    assert seen == [{"rows": ROWS}] * 2


def test_a_graph_for_each_turn_reuses_the_copy_plan_and_is_not_kept(log):
    programs = []
    for turn in range(3):
        app = graph("START sub", schema=Rows, sub=reading().compile()).compile(log)
        with mock.patch.object(copy_plans, "shape_of", wraps=copy_plans.shape_of) as spy:
            app.invoke({} if turn else {"rows": ROWS}, on("t"))
        assert spy.call_count == (0 if turn else len(ROWS))
        programs.append(weakref.ref(app._program))
    del app
    gc.collect()
    assert [program() for program in programs] == [None] * 3


def test_a_snapshot_holds_a_list_once_and_shares_it_again(log):
    inner = graph("START a", schema=Rows, a=ask("Go on?")).compile()
    graph("START sub", schema=Rows, sub=inner).compile(log).invoke({"rows": ROWS}, on("t"))
    projection = repository_of(log).latest("t").projection
    snapshot = snapshots.take(projection)
    assert snapshots.agrees(snapshot, projection)
    assert snapshot.body.count('{"n":7}') == 1
    outer, nested = (frame.values["rows"] for frame in snapshots.restore(snapshot).frames.values())
    assert outer == ROWS
    assert all(map(operator.is_, outer, nested))


def test_a_list_grows_in_place_only_while_nobody_else_holds_it(log):
    class Notes(TypedDict):
        notes: Annotated[list, operator.add]

    nodes = dict.fromkeys("abcdef", lambda state: {"notes": [len(state["notes"])]})
    graph("START a b c d e f", schema=Notes, **nodes).compile(log).invoke({"notes": []}, on("t"))
    lists, projections = {}, {}
    for _, body, after in repository_of(log).scan("t"):
        if body.kind == "step_planned" and body.step in (2, 4):
            lists[body.step] = after.root.values["notes"]
        elif body.kind == "step_planned" and body.step == 6:
            projections[body.step] = after.copy()
    assert lists == {2: [0], 4: [0, 1, 2]}
    assert projections[6].root.values["notes"] == [0, 1, 2, 3, 4]
    assert after.root.values["notes"] == [0, 1, 2, 3, 4, 5]


def test_a_snapshot_takes_names_that_are_enums(log):
    name = StrEnum("Name", ["a", "t"])
    reading().compile(log, interrupt_before=[name.a]).invoke({}, on(name.t))
    projection = repository_of(log).latest("t").projection
    assert snapshots.agrees(snapshots.take(projection), projection)

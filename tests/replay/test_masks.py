import re
from datetime import date
from decimal import Decimal
from typing import Any, TypedDict

import pytest

from eventpregel import START, Command, EventLog, StateGraph, diff, effect, interrupt
from eventpregel.replay.diffing import alike
from eventpregel.replay.tolerance import Tolerance
from tests.replay.shop import THREAD, line

DAY = r"\d{4}-\d\d-\d\d"


class State(TypedDict, total=False):
    a: Any


@effect
def sales(day):
    return int(day[-1]) * 100


def recording(node, *answers):
    app = line(State, EventLog(), n=node)
    for given in {}, *(Command(resume=answer) for answer in answers):
        app.invoke(given, THREAD)
    return app.checkpointer


def report(*days, then=""):
    return lambda state: {"a": [sales(f"{then}2026-03-0{day}") for day in days]}


@pytest.mark.parametrize("days", [(1, 2), (2, 3), (0, 1), (7, 8)])
def test_masked_calls_are_served_in_turn_even_when_one_equals_another(days):
    log, app = recording(report(1, 2)), line(State, n=report(*days))
    assert app.replay(log).ok == (days == (1, 2))
    assert app.replay(log, mask=DAY).ok


def test_a_mask_hides_only_what_it_matches():
    found = line(State, n=report(2, then="on ")).replay(recording(report(1)), mask=DAY).divergence
    assert (found.expected, found.actual) == ({"day": "<masked>"}, {"day": "on <masked>"})
    assert not line(State, n=report(2, 3)).replay(recording(report(1)), mask=DAY)


def test_a_mask_reaches_keys_of_calls_questions_writes_and_errors():
    def on(day):
        book = effect(name="book", key=lambda day: f"book {day}")(lambda day: "booked")
        return lambda state: {"a": (book(str(day)), interrupt(f"On {day}?"), day)}

    log = recording(on(date(2026, 3, 1)), "yes")
    assert line(State, n=on(date(2026, 3, 2))).replay(log, mask=re.compile(DAY)).ok

    failing = line(State, EventLog(), n=lambda state: int("2026-03-01"))
    with pytest.raises(ValueError, match="2026"):
        failing.invoke({}, THREAD)
    later = line(State, n=lambda state: int("2026-03-02"))
    assert later.replay(failing.checkpointer, mask=DAY)
    assert not later.replay(failing.checkpointer)


@pytest.mark.parametrize("kind", [int, Decimal, lambda n: n * 2**70, lambda n: {str(n): 0}])
def test_a_mask_hides_no_number_and_no_key(kind):
    log = recording(lambda state: {"a": kind(1)})
    assert not line(State, n=lambda state: {"a": kind(2)}).replay(log, mask=r"\d+")


def test_a_mask_hides_no_change_of_route():
    def graph(target):
        builder = StateGraph(State).add_node("tier1", dict).add_node("tier2", dict)
        return builder.add_conditional_edges(START, lambda state: target).compile(EventLog())

    old = graph("tier1")
    old.invoke({}, THREAD)
    assert graph("tier2").replay(old.checkpointer, mask=r"\d").divergence.what == "route"


def test_a_mask_does_not_make_random_message_ids_count():
    def message(digits):
        return {"$": "object", "given": [], "v": {"id": f"lc_{digits * 18}"}}

    masked = Tolerance.of(mask=r"\d").apply
    assert alike(masked(message("1a")), masked(message("2b")))


def test_a_live_run_takes_no_mask_and_a_masked_replay_leaves_it_none():
    log = recording(report(1))
    app = line(State, log, n=report(2))
    assert app.replay(log, mask=DAY)
    assert app.invoke({}, THREAD) == {"a": [200]}
    with pytest.raises(TypeError, match="mask"):
        app.invoke({}, THREAD, mask=DAY)


@pytest.mark.parametrize(
    ("mask", "error"), [("(", ValueError), ([1], TypeError), (b"a", TypeError)]
)
def test_a_bad_mask_is_named(mask, error):
    with pytest.raises(error, match="regular expression"):
        line(State, n=report(1)).replay(recording(report(1)), mask=mask)


def test_diff_overlooks_ignored_keys_and_masked_text():
    app = line(State, EventLog(), n=lambda state: None)
    for n in "12":
        given = {"a": [{"id": n, "text": f"On 2026-03-0{n}"}]}
        app.invoke(given, {"configurable": {"thread_id": n}})

    def differs(**overlooked):
        return bool(diff(app.checkpointer, "1", other_thread="2", **overlooked))

    assert [differs(), differs(ignore="id"), differs(mask=DAY)] == [True] * 3
    assert not differs(ignore=["id"], mask=DAY)
    assert not differs(ignore="a")

"""The shortcuts that rest on a function's bytecode must never be taken wrongly."""

import time
from typing import TypedDict

import pytest

from eventpregel import START, StateGraph
from eventpregel.graph.bytecode import glimpse, is_instant
from eventpregel.runtime.program import Reads

KEY = "a"


def rebinds(state):
    state = dict(a=1, b=2)  # noqa: C408
    return state["a"]


def writes(state):
    state["b"] = 1


async def awaits(state):
    return state["a"]


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        (lambda s: None, []),
        (lambda s: s["a"] + s["c"][0]["b"], ["a", "c"]),
        (lambda s: s.get("b") or s.get("c", []) or s.get("a", 0), ["a", "b", "c"]),
        (awaits, ["a"]),
        (lambda s: s, None),
        (lambda s: {**s}, None),
        (lambda s: "a" in s, None),
        (lambda s: s[KEY], None),
        (lambda s: s["a" if KEY else "b"], None),
        (lambda s: [(s if KEY else {})["a"], KEY, KEY, KEY, KEY], None),
        (lambda s: s.get("a" + KEY), None),
        (lambda s: s.get("a".replace("a", "b")), None),
        (lambda s: s.get("a", s), None),
        (lambda s: s.get(KEY, "a"), None),
        (lambda s: print(s, "a"), None),
        (lambda s: lambda: s["a"], None),
        (lambda s: locals(), None),
        (lambda *args: args[0]["a"], None),
        (rebinds, None),
        (writes, None),
    ],
)
def test_a_glimpse_has_every_key_that_can_be_read(function, keys):
    found = glimpse(function, Reads(["a", "b", "c", "d"]))
    assert (found and list(found.reads.keys)) == keys


def test_a_function_reloaded_in_place_sees_the_whole_state():
    class State(TypedDict):
        a: int
        b: int

    def node(state):
        return {"a": state["a"]}

    app = StateGraph(State).add_node(node).add_edge(START, "node").compile()
    node.__code__ = (lambda state: {"a": state.get("b")}).__code__
    assert app.invoke({"a": 1, "b": 2}) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("function", "instant"),
    [
        (lambda s: "a" if len(s["items"]) < s.get("limit", 3) else "b", True),
        (lambda s: time.sleep(1), False),
        (lambda s: len(s) and time.sleep(1), False),
        (lambda s: KEY.get("url"), False),
        (lambda s: [each for each in s["items"]], False),  # noqa: C416
        (lambda s: (http := s["http"], http.get("url")), False),
        (lambda s: sorted(s, key=len), False),
        (print, False),
    ],
)
def test_only_code_that_cannot_block_is_called_on_the_event_loop(function, instant):
    assert is_instant(function) is instant

import asyncio
import operator
import threading
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventpregel import (
    START,
    Command,
    EventLog,
    MessagesState,
    StateGraph,
    diff_recordings,
    effect,
    now,
    transcript,
)
from eventpregel.recordings.differences import _Matcher
from tests.replay.shop import THREAD, line, shop


class State(TypedDict, total=False):
    a: Any
    b: Any


def ran(app, *inputs):
    for each in inputs or [{}]:
        app.invoke(each, THREAD)
    return app.checkpointer


def bought(answer="yes", **changes):
    return ran(shop([], EventLog(), **changes), {"item": "tea"}, Command(resume=answer))


def changed(old, new, **options):
    found = diff_recordings(old, new, **options)
    return [each for lines in found.changes for each in lines if each[0] != " "]


def test_a_transcript_tells_what_happened():
    assert transcript(bought()).splitlines() == [
        'the graph is given: {item: "tea"}',
        "__start__ goes to price",
        'price calls quote: {prompt: "price of tea"}',
        "price gets from quote: 40",
        'price writes notes: ["priced"]',
        "price writes price: 40",
        "price goes to approve",
        "approve asks: {pay: 40}",
        "the run is paused",
        'approve is answered: "yes"',
        'approve writes notes: ["yes"]',
        "approve goes to pay",
        "pay calls charge: {amount: 40}",
        'pay gets from charge: "receipt 40"',
        'pay writes notes: ["receipt 40"]',
        "the run is done",
    ]


def test_only_what_differs_in_meaning_is_shown():
    assert not diff_recordings(bought(), bought())
    assert changed(bought(), bought(prompt="cost of")) == [
        '- price calls quote: {prompt: "price of tea"}',
        '+ price calls quote: {prompt: "cost of tea"}',
    ]
    assert not changed(bought(), bought(prompt="cost of"), mask="price|cost")
    assert not changed(bought(), bought(prompt="cost of"), ignore="prompt")


def test_a_changed_reducer_shows_though_the_writes_are_the_same():
    lines = changed(bought("no"), bought("no", reducer=lambda old, new: new + old + new))
    assert '+ the graph merges notes to: ["no", "priced", "priced", "no"]' in lines


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (1, True),
        (Decimal(1), "1"),
        ((1,), [1]),
        ("x" * 999 + "a", "x" * 999 + "b"),
        ("a\nb", "a\nb\n"),
        ({"id": 1, "type": "doc", "content": ""}, {"id": 2, "type": "doc", "content": ""}),
        (dict.fromkeys((1, 2), "x" * 50), dict.fromkeys((1, 3), "x" * 50)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_change_of_a_value_is_lost(old, new):
    logs = [ran(line(State, EventLog(), n=lambda state, v=v: {"a": v})) for v in (old, new)]
    assert changed(*logs)


def test_which_task_finished_first_makes_no_difference():
    def raced(first):
        done = threading.Event()

        def node(key):
            def run(state):
                if key != first:
                    assert done.wait(30)
                result = effect(name="call")(str.upper)(key)
                done.set()
                return {key: result}

            return run

        builder = StateGraph(State)
        for key in "ab":
            builder.add_node(f"n{key}", line(State, inner=node(key)).with_config())
            builder.add_edge(START, f"n{key}")
        return ran(builder.compile(EventLog()))

    assert "na/inner calls call" in transcript(raced("a"))
    assert transcript(raced("a")) == transcript(raced("b"))


def test_nor_does_the_order_of_racing_calls_but_that_of_others_does():
    @effect
    async def call(name):
        return name

    def recorded(names, together):
        async def node(state):
            if together:
                await asyncio.gather(*map(call, names))
            for name in () if together else names:
                await call(name)

        app = line(State, EventLog(), n=node)
        asyncio.run(app.ainvoke({}, THREAD))
        return app.checkpointer

    assert not changed(recorded("xy", True), recorded("yx", True))
    assert changed(recorded("xy", False), recorded("yx", False))


def chat(system, turns):
    @effect
    def model(messages):
        call = {"type": "tool_call", "id": str(uuid.uuid4()), "name": "f", "args": {}}
        return {"role": "assistant", "content": "Quite so. " * 5, "tool_calls": [call]}

    def reply(state):
        now()
        return {"messages": model([system, *state["messages"]])}

    app = line(MessagesState, EventLog(), reply=reply)
    return ran(app, *({"messages": [f"Question {turn}"]} for turn in range(turns)))


def test_a_conversation_is_shown_once_and_without_its_ids():
    assert not changed(chat("Be kind.", 3), chat("Be kind.", 3))
    short, long = (len(transcript(chat("Be kind.", turns))) for turns in (5, 50))
    assert long < short * 12
    assert len(changed(chat("Be kind.", 3), chat("Be brief.", 3))) == len(
        changed(chat("Be kind.", 9), chat("Be brief.", 9))
    )


def test_a_change_deep_in_a_long_text_comes_under_its_heading():
    def recorded(word):
        text = "\n".join(word if n == 9 else f"rule {n}" for n in range(20))
        return ran(line(State, EventLog(), n=lambda state: {"a": text}))

    (lines,) = diff_recordings(recorded("kind"), recorded("brief")).changes
    assert lines[0] == "  n writes a:"
    assert lines[4:6] == ["-   | kind", "+   | brief"]


def test_a_fork_is_shown_with_its_history_and_its_edit():
    class Counted(TypedDict):
        a: Annotated[int, operator.add]

    app = line(Counted, EventLog(), n=lambda state: {"a": 2})
    ran(app, {"a": 1}).fork("t", into="f")
    app.update_state({"configurable": {"thread_id": "f"}, "metadata": {"actor": "qa"}}, {"a": 4})
    text = transcript(app.checkpointer, "f")
    assert text.startswith(transcript(app.checkpointer, "t"))
    assert text.endswith("by qa, writes a: 4\nthe graph merges a to: 7\n")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_kind_of_recorded_thread_has_a_transcript(version):
    exports = list((Path(__file__).parents[1] / "golden" / version).rglob("*.jsonl"))
    exports = [path for path in exports if "eventpregel-export" in path.read_text("utf-8")[:50]]
    assert exports
    for path in exports:
        assert "the graph is given" in transcript(path)


@given(*[st.lists(st.sampled_from("aaabcdefgh"), max_size=12)] * 2)
def test_the_changes_lead_from_the_old_lines_to_the_new(old, new):
    codes = _Matcher(old, new).get_opcodes()
    assert [line for _, start, stop, _, _ in codes for line in old[start:stop]] == old
    assert [
        line for how, a, b, c, d in codes for line in (old[a:b] if how == "equal" else new[c:d])
    ] == new
    assert all(code[0] == "equal" for code in codes) == (old == new)

"""What the page works out for itself equals what Python does."""

import random
from collections import Counter, deque
from datetime import UTC, datetime
from decimal import Decimal
from typing import get_args

import pytest

from eventpregel import StateGraph, UnknownOffsetError
from eventpregel.audit.causes import why
from eventpregel.core.events import KINDS, QueueEvent
from eventpregel.viewer import render
from tests.viewer import scenes
from tests.viewer.browser import offsets_of


def assert_states_match(page, log, thread, kind=None):
    offsets = offsets_of(log, thread, kind)
    random.Random(0).shuffle(offsets)  # Jumps use the page's caches in ways that steps do not.
    for offset, state in zip(offsets, page.states(thread, offsets), strict=True):
        # The spelling tells 1 from 1.0 and True, and one key order from another.
        assert repr(state) == repr(log.state(thread, at=offset)), (thread, offset)


def test_the_scenes_hold_every_kind_of_event_that_a_thread_can(full_log):
    kinds = {event.kind for thread in full_log.threads() for event in full_log.events(thread)}
    assert kinds == set(KINDS) - {"thread_deleted", *(cls.kind for cls in get_args(QueueEvent))}


def test_the_state_at_every_offset_equals_log_state(viewer, full_log, full_page):
    page = viewer(full_page, "thread=chat")
    for thread in full_log.threads():
        assert_states_match(page, full_log, thread)


@pytest.mark.parametrize("thread", ["nested", "steering"])
def test_the_state_of_a_subgraph_equals_log_state(viewer, full_log, full_page, thread):
    inside = [event for event in full_log.events(thread) if event.ns]
    shown = viewer(full_page, "thread=chat").states(
        thread, [event.offset for event in inside], "inner"
    )
    assert len(inside) > 20
    for event, state in zip(inside, shown, strict=True):
        try:
            expected = full_log.state(thread, at=event.offset, ns=event.ns)
        except UnknownOffsetError:  # The event that ends a subgraph shows its last state.
            expected = full_log.state(thread, at=event.offset - 1, ns=event.ns)
        assert state == expected, event


def test_values_that_javascript_would_change_are_exact(viewer, log):
    filler = {"filler": "x" * 400}
    awkward = [
        *(2**53 + 1, -(2**63), 2**70, 1.0, -0.0, 1e22, 5e-324, float("inf"), True, None, ""),
        *("a\udc80", '"\\', "\u2028\0", b"\xff", (1, 2), Counter("aa"), deque([1], maxlen=2)),
        *(Decimal("9.90"), datetime(2024, 1, 1, tzinfo=UTC), {1: "x", "$": "y"}, [[], {}]),
        {"b": 1, "10": 2, "2": 3},
        {"2": 3, "b": 1, "10": 2},
        {"__proto__": {"a": 1}, "constructor": 2},
        {"__proto__": {"a": 2}, "constructor": 2},
    ]
    scenes.series(log, [*awkward, *({**filler, "value": value} for value in awkward)])
    page, ends = viewer(render(log)), offsets_of(log, "series", "run_ended")
    page.sweep("series", ends, "() => 0")  # Each can be drawn, too.
    assert_states_match(page, log, "series", "run_ended")


def edited(value, draw):
    """The value with one random change somewhere in it."""
    if isinstance(value, str):
        at = draw.randint(0, len(value))
        added = "".join(draw.choices("ab 😀𝄞é", k=draw.randint(0, 9)))
        return value[:at] + added + value[at + draw.randint(0, 5) :]
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    at, move = draw.randrange(len(items)), draw.random()
    if move < 0.6:
        items[at] = items[at][0], edited(items[at][1], draw)
    elif move < 0.7 and len(items) > 3:
        del items[at]
    elif move < 0.8:
        items.insert(draw.randrange(len(items)), items.pop(at))
    else:
        items.insert(at, (str(draw.randrange(1000)), "😀 new"))
    return dict(items) if isinstance(value, dict) else [item for _, item in items]


def test_long_chains_of_random_deltas(viewer, log):
    draw = random.Random(1)
    text = "".join(draw.choices("abcdefgh 😀𝄞", k=300))
    start = {"text": text, "list": [text[n:] for n in range(5)], "7": {"9": text, "1": text[9:]}}
    builder = StateGraph(scenes.Notes).add_edge("__start__", "edit")
    builder.add_conditional_edges("edit", lambda state: "edit")
    builder.add_node("edit", lambda state: {"verdict": edited(state["verdict"], draw)})
    with pytest.raises(RecursionError):
        builder.compile(checkpointer=log).invoke(
            {"verdict": start}, {**scenes.config("edits"), "recursion_limit": 120}
        )
    assert_states_match(viewer(render(log)), log, "edits", "versions_bumped")


def test_a_fork_at_every_offset(viewer, log):
    scenes.nested(log)
    for offset in offsets_of(log, "nested"):
        log.fork("nested", at=offset, into=f"cut {offset}")
    page = viewer(render(log, "nested"))
    for thread in log.threads()[:-1:3]:
        assert_states_match(page, log, thread)


READ_CHAINS = """() => [...document.querySelectorAll("#state .key")].map((key) => {
  key.click();
  for (let more; (more = document.querySelector("#why .more")); ) more.click();
  const place = ({dataset}) => [dataset.thread, Number(dataset.offset)];
  const links = [...document.querySelectorAll("#why li")].map((link) => [
    place(link.firstChild),
    link.matches(".writer"),
    [...link.querySelectorAll(".used .line")].map(place),
    link.querySelector(".triggers")?.textContent ?? "",
  ]);
  return [Boolean(key.closest(".inner")), key.textContent, links];
})"""


def test_the_why_chain_of_every_key_at_every_barrier_equals_audits(viewer, full_log, full_page):
    page, compared = viewer(full_page, "thread=chat"), 0
    for thread in full_log.threads():
        barriers = [e for e in full_log.events(thread) if e.kind == "versions_bumped"]
        shown = page.sweep(thread, [event.offset for event in barriers], READ_CHAINS)
        for event, chains in zip(barriers, shown, strict=True):
            for is_inner, key, links in chains:
                ns = event.ns if is_inner else ""
                causes = why(full_log, thread, key, event.offset, ns=ns, depth=None).causes
                assert links == [
                    [
                        [cause.thread, cause.offset],
                        cause.wrote,
                        [[used.thread, used.offset] for used in cause.used],
                        " and ".join(cause.triggers),
                    ]
                    for cause in causes
                ], (event, key)
                compared += len(links)
    assert compared > 300


def test_an_event_shows_whole_values_where_the_log_has_deltas(viewer, log):
    scenes.chat(log, turns=2)
    last = [event for event in log.events("chat") if event.kind == "effect_started"][-1]
    page = viewer(render(log), f"at={last.offset}")
    page.page.click("#event .chat > .more")
    assert page.texts("#event .said") == [message["content"] for message in last.args["messages"]]

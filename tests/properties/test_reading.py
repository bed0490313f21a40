"""The log is the only truth, needs no code to read, and grows with what changed (I1, I3, I10)."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from eventpregel import EventLog
from tests.properties.building import Builder, World
from tests.properties.driving import (
    Driver,
    cold_copy,
    rows,
    saved_snapshots,
    share,
    snapshots_at_every_commit,
)
from tests.properties.model import PASSED_ON, exact, picture
from tests.properties.strategies import expect, programs


class Listener(Driver):
    """Keeps what the running graph itself says, before any reader is involved."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.live = {"events": [], "values": []}

    def invoke(self, given, config):
        for mode, chunk in self.app.stream(given, config, stream_mode=list(self.live)):
            self.live[mode].append(chunk)


def spelled_out(event):
    fields = {name: value for name, value in event.fields.items() if name != "error"}
    return event.offset, event.kind, event.hash, {k: exact(v) for k, v in fields.items()}


def states_by_offset(events, expected):
    """The oracle's state of the root graph as of each event. Before any step: None."""
    barriers, state = iter(expected.barriers), None
    for each in events:
        if each.kind == "versions_bumped" and not each.ns:
            if each.source == "loop":
                state = next(barriers)
            elif each.source == "input" and state is not None:
                state = {k: v for k, v in state.items() if k not in ("topic", "flash", "any")}
        yield state
    assert next(barriers, None) is None


@share(30)
@given(programs(), st.builds(World, vandal=st.booleans()), st.booleans())
def test_the_fold_equals_the_live_state_at_every_offset(program, world, snapshots):
    expected = expect(program)
    with EventLog() as log, snapshots_at_every_commit(snapshots):
        driver = Listener(program, log, world)
        assert driver.play("t") == expected.ending
        with cold_copy(log, "t") as cold:
            events = list(cold.events("t"))
            assert list(map(spelled_out, driver.live["events"])) == list(map(spelled_out, events))
            for each, state in zip(events, states_by_offset(events, expected), strict=True):
                folded = picture(cold.state("t", each.offset))
                assert folded == picture(log.state("t", each.offset))
                assert state is None or folded == state
                if each.kind == "step_planned":
                    check_tasks_saw_the_fold(cold, each, world)
    streamed = [picture(v) for v in driver.live["values"] if "__interrupt__" not in v]
    assert all(state in streamed for state in expected.barriers)


def check_tasks_saw_the_fold(log, planned, world):
    """In every namespace. A task that a Send started sees its argument instead."""
    folded = picture(log.state("t", planned.offset, ns=planned.ns))
    for task in planned.tasks:
        seen = world.seen.get(task["id"], {})
        assert seen == folded or seen.keys() <= set(PASSED_ON)


class BrokenReducers:
    @staticmethod
    def chain(old, new):
        raise AssertionError("A reducer ran.")

    highest = pile = table = chain


@share(15)
@given(programs())
def test_the_past_reads_the_same_under_other_reducers(program):
    def history(app):
        found = app.get_state_history({"configurable": {"thread_id": "t"}})
        return [(each.metadata["source"], picture(each.values), each.next) for each in found]

    expected = expect(program)
    with EventLog() as log:
        driver = Driver(program, log)
        driver.play("t")
        with cold_copy(log, "t") as cold:
            past = history(Builder(program, World(reducers=BrokenReducers)).compile(cold))
        assert past == history(driver.app)
    assert [state for source, state, _ in past[::-1] if source == "loop"] == expected.barriers


def with_ballast(program, turns):
    """The program, run for several turns on a state that starts with a large value in each key."""
    heavy = {key: f"<{key}>" * 400 for key in ("trail", "prompt", "text", "table", "pile")}
    ballast = {
        "trail": [heavy["trail"]],
        "prompt": [heavy["prompt"]],
        "text": heavy["text"],
        "table": {"ballast": heavy["table"]},
        "pile": heavy["pile"],
    }
    first = {k: v for k, v in ballast.items() if k in ("trail", "prompt", *program.keys)}
    return program._replace(turns=(program.turns[0] | first, *[{"chain": 1}] * (turns - 1)))


@share(20)
@given(programs(conflicts=False, plain=False, max_tasks=12))
def test_what_does_not_change_is_not_stored_again(program):
    with EventLog() as log:
        Driver(with_ballast(program, turns=4), log).play("t")
        stored = [row[4] for row in rows(log, "t")]
        events = list(log.events("t"))
        assert sum(len(s.body) for s in saved_snapshots(log, "t")) <= 2 * sum(map(len, stored))

    copies = Counter()
    for key in ("trail", "prompt", "text", "table", "pile"):
        copies[key] = sum(text.count(f"<{key}>") for text in stored) // 400
    # The prompt is also handed on. Each place that it goes may spell it out once, however often
    # it goes there: an effect of a node, the target of a Send, the input of a subgraph.
    places = {(e.node, e.name) for e in events if e.kind == "effect_started"}
    places |= {r[1] for e in events if e.kind == "task_wrote" for r in e.routes if len(r) == 3}
    places |= {e.graph for e in events if e.kind == "run_started"}
    assert 1 <= copies.pop("prompt") <= len(places)
    assert copies.pop("pile") <= 2  # as a write, and in the delta that inserts it
    assert max(copies.values()) == 1, copies

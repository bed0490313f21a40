"""A run computes what the oracle does, however it is scheduled and stored (I4, I7, I8)."""

from collections import Counter
from contextlib import nullcontext

from hypothesis import event, given
from hypothesis import strategies as st

from eventpregel import START, EventLog
from eventpregel.log.eventlog import repository_of
from tests.properties import model
from tests.properties.building import World
from tests.properties.driving import Driver, count_breakpoints, share, snapshots_at_every_commit
from tests.properties.strategies import expect, programs


def check_work(driver, expected, events):
    """Each task, effect, question and breakpoint happened exactly as often as it should."""
    if expected.conflict is None:  # Otherwise, how far the siblings got is a race.
        wrote = Counter(e.node for e in events if e.kind == "task_wrote" and e.node != START)
        assert wrote == expected.tasks
        assert driver.world.effects == expected.effects
        assert driver.answered == expected.questions
        assert count_breakpoints(events) == expected.breakpoints


def note_finishing_order(events):
    planned = [t["id"] for e in events if e.kind == "step_planned" and not e.ns for t in e.tasks]
    if [e.task for e in events if e.kind == "task_wrote" and not e.ns] != planned:
        event("tasks finish out of order")


@share(80)
@given(programs())
def test_a_run_computes_what_the_oracle_does(program):
    expected = expect(program)
    with EventLog() as log:
        driver = Driver(program, log)
        assert driver.play("t") == expected.ending
        check_work(driver, expected, list(log.events("t")))


@share(70)
@given(
    programs(),
    st.builds(World, jitter=st.integers(0, 99), vandal=st.booleans()),
    st.fixed_dictionaries(
        {
            "is_async": st.booleans(),
            "durability": st.sampled_from(["sync", "async", "exit"]),
            "config": st.sampled_from([{}, {}, {"max_concurrency": 1}, {"max_concurrency": 2}]),
        }
    ),
    st.sets(st.sampled_from(["snapshots", "cold", "one answer at a time"])),
)
def test_schedule_storage_and_vandalism_change_nothing(program, world, options, ways):
    expected = expect(program)
    with EventLog() as log, snapshots_at_every_commit() if "snapshots" in ways else nullcontext():
        driver = Driver(program, log, world, **options)
        if "cold" in ways:
            driver.before_call = repository_of(log).drop_cache
        if "one answer at a time" in ways:
            driver.answers_at_once = 1
        assert driver.play("t") == expected.ending
        events = list(log.events("t"))
        check_work(driver, expected, events)
        note_finishing_order(events)
        assert log.verify().ok


@share(50)
@given(
    programs(pauses=False, conflicts=False),
    st.builds(World, jitter=st.none() | st.integers(0, 99), vandal=st.booleans()),
    st.booleans(),
)
def test_a_run_without_a_log_computes_the_same(program, world, is_async):
    expected = expect(program)
    driver = Driver(program, None, world, is_async=is_async)
    [given] = program.turns
    before = model.exact(given)
    assert model.picture(driver.invoke(given, {"recursion_limit": 100})) == expected.barriers[-1]
    assert world.effects == expected.effects
    assert model.exact(given) == before

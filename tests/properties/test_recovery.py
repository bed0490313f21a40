"""Any prefix of a thread is a state: it resumes and forks, and nothing is done twice (I2, I5)."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, event, example, given, settings
from hypothesis import strategies as st

from eventpregel import START, EventLog
from tests.properties.driving import (
    Driver,
    assert_each_call_is_made_once,
    count_breakpoints,
    is_turn,
    restore,
    rows,
    share,
    snapshot_of_every_offset,
    snapshots_at_every_commit,
)
from tests.properties.model import Graph, Node, Program, number, picture
from tests.properties.strategies import expect, programs


class Recording:
    """A program's whole run on thread "t", from which others go on."""

    def __init__(self, program, log, is_async=False, snapshots=False, **options):
        self.expected = expect(program)
        self.driver = Driver(program, log, is_async=is_async, **options)
        with snapshots_at_every_commit(snapshots):
            assert self.driver.play("t") == self.expected.ending
        self.log, self.rows, self.events = log, rows(log, "t"), list(log.events("t"))
        self.snapshots = snapshot_of_every_offset(log, "t") if snapshots else {}

    def cut(self, offset, empty_log):
        """Lose all that came after `offset`, and finish the run."""
        log = restore(empty_log, self.rows[: offset + 1], self.snapshots.get(offset))
        self._finish(log, "t", offset)
        assert rows(log, "t")[: offset + 1] == self.rows[: offset + 1]

    def fork(self, offset):
        name = self.log.fork("t", offset, into=f"fork-{offset}", live=True)
        assert picture(self.log.state(name)) == picture(self.log.state("t", offset))
        self._finish(self.log, name, offset)
        assert rows(self.log, "t") == self.rows
        return name

    def _finish(self, log, thread, offset):
        driver, past = self.driver, self.events[: offset + 1]
        driver.app.checkpointer = log
        driver.world.forget()
        start = len(rows(log, thread))
        ending = driver.play(thread, begun=sum(map(is_turn, past)))
        assert ending == self.expected.ending, f"after offset {offset}"
        assert log.verify(thread).ok
        if self.expected.conflict is None:  # A conflict rightly reopens the tasks at fault.
            self._check_nothing_repeated(past, list(log.events(thread, start=start)))

    def _check_nothing_repeated(self, past, since):
        world, expected = self.driver.world, self.expected
        wrote = [e for e in past + since if e.kind == "task_wrote" and e.node != START]
        assert Counter(e.node for e in wrote) == expected.tasks
        assert world.seen.keys().isdisjoint(e.task for e in past if e.kind == "task_wrote")

        assert_each_call_is_made_once(past, world, expected)

        assert count_breakpoints(past + since) == expected.breakpoints


@share(8)
@given(programs(max_tasks=10), st.booleans())
def test_a_thread_cut_at_every_offset_resumes_to_the_same_end(program, snapshots):
    with EventLog() as log:
        recording = Recording(program, log, snapshots=snapshots)
    for offset in range(len(recording.rows)):
        with EventLog() as empty:
            recording.cut(offset, empty)


@share(6)
@given(programs(max_tasks=10), st.booleans())
def test_a_fork_at_every_offset_reaches_the_same_end_and_spares_its_parent(program, snapshots):
    with EventLog() as log:
        recording = Recording(program, log, snapshots=snapshots)
        for offset in range(len(recording.rows)):
            recording.fork(offset)


@share(40)
@given(programs(), st.booleans(), st.booleans(), st.integers())
def test_larger_programs_survive_a_cut_and_a_fork(program, is_async, snapshots, seed):
    with EventLog() as log, EventLog() as empty:
        recording = Recording(program, log, is_async, snapshots)
        # By kind first, or the rare kinds would hardly ever be the last event.
        kinds = sorted({e.kind for e in recording.events})
        kind = kinds[number(seed, program) % len(kinds)]
        offsets = [e.offset for e in recording.events if e.kind == kind]
        offset = offsets[number(program, seed) % len(offsets)]
        event(f"cut after {kind}")
        recording.driver.check_replay(recording.fork(offset))
        recording.cut(offset, empty)
        recording.driver.check_replay("t")


SIDE_BY_SIDE = Program(
    Graph((Node("a"), Node("b", acts=("fetch", "ask"))), entry=("a", "b")),
    keys=(),
    turns=({"fuel": 0, "prompt": []},),
)


@share(6)
@example(SIDE_BY_SIDE, 0)
@given(programs(conflicts=False, plain=False, max_tasks=8), st.integers(0, 9))
def test_an_edit_in_mid_step_goes_on_top_of_the_finished_tasks(program, which):
    as_node = program.graph.nodes[which % len(program.graph.nodes)].name
    with EventLog() as log:
        recording = Recording(program, log, config={"max_concurrency": 1})
    driver, config = recording.driver, recording.driver.config("t")
    for each in recording.events:
        if each.kind in ("task_wrote", "effect_finished") and each.node != START:
            with restore(EventLog(), recording.rows[: each.offset + 1]) as log:
                driver.app.checkpointer = log
                shown = driver.app.get_state(config).values["trail"]
                driver.app.update_state(config, {"trail": ["edit"]}, as_node)
                assert log.state("t")["trail"] == [*shown, "edit"]
                driver.finish("t")
                driver.check_replay("t")


@share(5)
@example(SIDE_BY_SIDE)
@given(programs(conflicts=False, plain=False, max_tasks=8))
def test_an_edit_cut_off_from_its_barrier_is_not_lost(program):
    with EventLog() as log:
        driver = Recording(program, log).driver
        driver.app.update_state(driver.config("t"), {"trail": ["edit"]}, program.graph.entry[0])
        torn = rows(log, "t")[:-1]
        ending = driver.finish("t"), driver.state("t")
    with restore(EventLog(), torn) as log:
        driver.app.checkpointer = log
        assert (driver.finish("t"), driver.state("t")) == ending


@pytest.mark.filterwarnings("ignore:Thread .t. is deleted, but")
@settings(share(3), suppress_health_check=list(HealthCheck))
@given(programs(max_tasks=6))
def test_cuts_and_forks_on_postgres(postgres_url, program):
    with EventLog(postgres_url, fsync=False) as log:
        log.delete_thread("t", forks=True)
        recording = Recording(program, log, snapshots=True)
        for offset in range(len(recording.rows)):
            recording.fork(offset)
        for offset in range(len(recording.rows)):
            log.delete_thread("t", forks=True)
            recording.cut(offset, log)

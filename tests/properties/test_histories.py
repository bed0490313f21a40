"""Any mix of run, crash, resume, edit, rewind, fork, reopen and delete keeps every promise.

The model gives each offset a *fate*: where the thread ends if it is resumed from there and left
alone. Only an input or an edit makes a new fate, and a branch takes that of its source. A fate
comes from the oracle or, once an edit is involved, from an undisturbed run on a copy of the log.
"""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from eventpregel import Command, EventLog, InvalidUpdateError, LogError
from eventpregel.log.checkpoints import checkpoint_id
from eventpregel.log.eventlog import repository_of
from tests.properties.driving import (
    Driver,
    is_turn,
    restore,
    rows,
    share,
    snapshots_at_every_commit,
)
from tests.properties.model import picture
from tests.properties.oracle import interpret
from tests.properties.strategies import programs

NAMES = ("t", "u", "v")
picks = st.integers(0, 999)
crashes = st.none() | st.integers(0, 4) | st.integers(0, 25)


class Moment(NamedTuple):
    """What the model knows of a thread as of one event."""

    state: dict | None = None
    fate: tuple | None = None  # None before the first input
    turns: tuple | None = ()  # the inputs, as long as the oracle can follow
    is_done: bool = False
    is_settled: bool = True  # no input or edit awaits its barrier
    checkpoints: tuple = ()  # namespace, thread and offset of each, abandoned branches included
    newest: tuple = ()  # the last of those in each namespace, on this branch


class Thread(NamedTuple):
    rows: list
    moments: list
    parent: str | None = None

    @property
    def now(self):
        return self.moments[-1] if self.moments else Moment()


@contextmanager
def dying_after(log, events):
    """Only so many more events reach the log, even if that tears a commit in two."""
    database = repository_of(log).database
    write = database.write

    def torn(batches):
        nonlocal events
        for batch in batches:
            room, events = max(events, 0), events - len(batch.rows)
            if room:
                write([batch if events >= 0 else type(batch)(batch.lease, batch.rows[:room])])
            if events < 0:
                raise LogError("The process is dead.")

    with mock.patch.object(database, "write", torn):
        yield


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.path = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "log.db")
        self.threads = {}  # each after its parent
        self.logs = []  # two, as in two processes, each with a cache that the other outdates

    @initialize(
        program=programs(conflicts=False, plain=False, max_tasks=10),
        is_async=st.booleans(),
        snapshots=st.booleans(),
        crash=st.none() | st.integers(6, 40),
    )
    def begin(self, program, is_async, snapshots, crash):
        self.stack.enter_context(snapshots_at_every_commit(snapshots))
        self.logs = [self.open(), self.open()]
        self.program = program
        self.driver = Driver(program, self.logs[0], is_async=is_async)
        self.understudy = Driver(program, None)
        self.run(0, 0, crash)

    def open(self):
        return self.stack.enter_context(EventLog(self.path, fsync=False))

    @property
    def log(self):
        return self.driver.log

    def pick(self, n, wanted=lambda now: True):
        names = [name for name, thread in self.threads.items() if wanted(thread.now)]
        return names[n % len(names)] if names else None

    @contextmanager
    def changing(self, name, crash=None):
        """Let the block append to one thread, perhaps die in it, and bring the model up to date."""
        try:
            with ExitStack() as stack:
                if crash is not None:
                    stack.enter_context(dying_after(self.log, crash))
                yield
        except LogError as error:
            if "The process is dead" not in str(error):
                raise
            event("a crash")
            self.reopen()
        self.catch_up(name)

    # The model

    def catch_up(self, name):
        thread = self.threads.get(name) or Thread([], [])
        start = len(thread.rows)
        thread.rows.extend(rows(self.log, name)[start:])
        if thread.rows:
            self.threads[name] = thread
        for each in self.log.events(name, start=start):
            state = picture(self.log.state(name, each.offset))
            thread.moments.append(self.after(thread.now, each)._replace(state=state))

    def after(self, now, each):
        if each.kind == "branched":
            source = self.threads[each.source].moments[each.source_offset]
            assert picture(self.log.state(each.thread, each.offset)) == source.state
            return source._replace(checkpoints=now.checkpoints) if each.offset else source
        if is_turn(each) and now.turns is not None and (now.is_done or now.fate is None):
            turns = (*now.turns, each.input)
            fate = interpret(self.program._replace(turns=turns), max_tasks=10_000).ending
            return now._replace(fate=fate, turns=turns, is_done=False, is_settled=False)
        steers = each.kind == "run_started" and (is_turn(each) or each.writes)
        if steers or each.kind == "state_edited":
            return now._replace(fate=self.rehearse(each), turns=None, is_settled=False)
        if each.kind == "versions_bumped":
            if each.source == "partial":
                return now._replace(fate=self.rehearse(each), turns=None)
            if each.source != "command":
                new = each.ns, each.thread, each.offset
                newest = (*(place for place in now.newest if place[0] != each.ns), new)
                now = now._replace(checkpoints=(*now.checkpoints, new), newest=newest)
            return now._replace(is_settled=True)
        if each.kind == "run_ended" and not each.ns:
            return now._replace(is_done=each.status == "done")
        return now

    def rehearse(self, last):
        with EventLog() as copy:
            for name, thread in self.threads.items():
                if name == last.thread:
                    restore(copy, thread.rows[: last.offset + 1])
                    break
                restore(copy, thread.rows)
            self.understudy.app.checkpointer = copy
            conflict = self.understudy.finish(last.thread)
            return self.understudy.state(last.thread), conflict

    # What can happen

    @rule(which=st.integers(0, 2), chain=st.integers(0, 3), crash=crashes)
    def run(self, which, chain, crash):
        with self.changing(NAMES[which], crash):
            self.driver.call(NAMES[which], self.program.turns[0] | {"chain": chain})

    @rule(which=picks, crash=crashes)
    def resume(self, which, crash):
        if name := self.pick(which, lambda now: now.fate):
            with self.changing(name, crash):
                self.driver.call(name, self.driver.reply(name))

    @rule(which=picks)
    def finish(self, which):
        if name := self.pick(which, lambda now: now.fate):
            with self.changing(name):
                conflict = self.driver.finish(name)
            assert (self.driver.state(name), conflict) == self.threads[name].now.fate

    @rule(which=picks, node=st.none() | picks, crash=crashes)
    def edit(self, which, node, crash):
        if not (name := self.pick(which, lambda now: "fuel" in now.state)):
            return
        now, config, nodes = (
            self.threads[name].now,
            self.driver.config(name),
            self.program.graph.nodes,
        )
        as_node = None if node is None else nodes[node % len(nodes)].name
        shown = self.driver.app.get_state(config).values["trail"]
        with self.changing(name, crash):
            try:
                self.driver.app.update_state(config, {"trail": ["edit"]}, as_node)
            except InvalidUpdateError as error:
                if as_node or "Name one with as_node" not in str(error):
                    raise
                assert rows(self.log, name) == self.threads[name].rows
                return
            event("an edit between turns" if now.is_done else "an edit of an unfinished run")
            if now.is_settled and not now.fate[1]:  # It goes on top of all finished work.
                assert self.log.state(name)["trail"] == [*shown, "edit"]

    @rule(which=picks, crash=crashes)
    def resume_with_an_update(self, which, crash):
        if name := self.pick(which, lambda now: "fuel" in now.state):
            with self.changing(name, crash):
                self.driver.call(name, Command(update={"chain": 7}))

    @rule(which=picks, to=picks, crash=crashes)
    def rewind(self, which, to, crash):
        if not (name := self.pick(which, lambda now: now.checkpoints)):
            return
        start, now = len(self.threads[name].rows), self.threads[name].now
        ns, *place = chosen = now.checkpoints[to % len(now.checkpoints)]
        where = {"checkpoint_ns": ns, "checkpoint_id": checkpoint_id(name, *place)}
        with self.changing(name, crash):
            self.driver.call(name, None, **where)
        for first in self.log.events(name, start=start, stop=start):
            if first.kind == "branched":
                event("a rewind into a subgraph" if ns else "a rewind")
                assert [first.source, first.source_offset] == place
                assert ns or chosen not in now.newest  # A subgraph may have finished since.
            else:
                assert chosen in now.newest

    @rule(which=picks, at=picks)
    def fork(self, which, at):
        source, free = self.pick(which), [name for name in NAMES if name not in self.threads]
        if source and free:
            event("a fork of a fork" if self.threads[source].parent else "a fork")
            self.threads[free[0]] = Thread([], [], source)
            with self.changing(free[0]):
                self.log.fork(source, at % len(self.threads[source].rows), into=free[0])

    @rule()
    def reopen(self):
        self.log.close()
        self.driver.app.checkpointer = self.logs[0] = self.open()

    @rule()
    def change_process(self):
        self.logs.reverse()
        self.driver.app.checkpointer = self.logs[0]

    @rule(which=picks)
    def delete(self, which):
        if not (name := self.pick(which)):
            return
        family, length, bystander = [name], len(self.threads[name].rows), self.logs[1]
        assert picture(bystander.state(name)) == self.threads[name].now.state
        for other, thread in self.threads.items():
            family += [other] * (thread.parent in family)
        if len(family) > 1:
            with pytest.raises(LogError, match="forks depend on it"):
                self.log.delete_thread(name)
        assert sorted(self.log.delete_thread(name, forks=True)) == sorted(family)
        event("a deletion")
        for gone in family:
            del self.threads[gone]
        # The other process still has the old thread cached, and must not take a new one for it.
        while name not in self.threads or len(self.threads[name].rows) < length:
            self.run(NAMES.index(name), which % 4, None)
        assert picture(bystander.state(name)) == self.threads[name].now.state

    # What must hold

    @invariant()
    def the_past_stays_as_it_was(self):
        assert self.log.threads() == sorted(self.threads)
        for name, thread in self.threads.items():
            assert rows(self.log, name) == thread.rows
            middle = len(thread.rows) // 2
            for log in self.logs:
                assert picture(log.state(name, middle)) == thread.moments[middle].state
            assert picture(self.log.state(name)) == thread.now.state

    def teardown(self):
        with self.stack:
            if self.logs and sys.exception() is None:
                self.every_thread_meets_its_fate_and_replays()

    def every_thread_meets_its_fate_and_replays(self):
        for which in range(len(self.threads)):
            self.finish(which)
        assert self.log.verify().ok
        for name in self.threads:
            self.driver.check_replay(name)
        self.the_past_stays_as_it_was()


TestHistories = Histories.TestCase
TestHistories.settings = settings(share(20), stateful_step_count=12)

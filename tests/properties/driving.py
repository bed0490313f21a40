"""Running a drawn program as an application would: answer, resume and retry until it is done."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from unittest import mock

from hypothesis import settings

import eventpregel
from eventpregel import EventLog
from eventpregel.log import snapshots
from eventpregel.log.database import Batch, Row
from eventpregel.log.eventlog import repository_of
from tests.properties import model
from tests.properties.building import Builder, Flaky, World

MAX_CALLS = 200


def share(examples):
    """Settings for this many examples in the quick profile, and in proportion in any other."""
    return settings(max_examples=max(1, examples * settings().max_examples // 100))


class Driver:
    """One program, compiled once. `arguments` go to each `invoke`."""

    def __init__(
        self, program, log, world=None, *, is_async=False, api=eventpregel, config=(), **arguments
    ):
        self.program, self.world, self.api = program, world or World(), api
        self.is_async, self.arguments = is_async, arguments
        self.extra_config = {"recursion_limit": program.limit, **dict(config)}
        self.app = Builder(program, self.world, is_async, api).compile(log)
        self.answers_at_once = None  # None for all that are open
        self.before_call = lambda: None
        self.answered = Counter()

    @property
    def log(self):
        return self.app.checkpointer

    def config(self, thread, **more):
        return {"configurable": {"thread_id": thread, **more}, **self.extra_config}

    def invoke(self, given, config):
        self.before_call()
        if self.is_async:
            return asyncio.run(self.app.ainvoke(given, config, **self.arguments))
        return self.app.invoke(given, config, **self.arguments)

    def call(self, thread, given, **where):
        """One run. Says whether it "returned", "failed" for now, or met a "conflict"."""
        given = deepcopy(given)
        try:
            self.world.spoil(self.invoke(given, self.config(thread, **where)))
        except (Flaky, self.api.GraphRecursionError):
            return "failed"
        except self.api.InvalidUpdateError as error:
            if "takes one" not in str(error) and "one value per" not in str(error):
                raise
            return "conflict"
        finally:
            self.world.spoil(given)
        return "returned"

    def reply(self, thread):
        """The input that moves the thread on: answers, or None."""
        asked = self.app.get_state(self.config(thread)).interrupts[: self.answers_at_once]
        self.answered.update(each.value for each in asked if isinstance(each.value, str))
        # A question that is not text is the engine's own, about an at-most-once call.
        answers = {
            each.id: model.answer(each.value) if isinstance(each.value, str) else "call"
            for each in asked
        }
        return self.api.Command(resume=answers) if answers else None

    def finish(self, thread, given=None):
        """Run the thread to the end of its turn. True if that end is a conflict."""
        for _ in range(MAX_CALLS):
            how = self.call(thread, given or self.reply(thread))
            if how == "conflict":
                return True
            if how == "returned" and not self.app.get_state(self.config(thread)).tasks:
                return False
            given = None
        raise AssertionError(f"Thread {thread!r} gets nowhere.")

    def play(self, thread, begun=0):
        """Finish the turn under way and those left. Returns what `Expected.ending` should be."""
        conflict = self.finish(thread) if begun else False
        for given in self.program.turns[begun:]:
            conflict = conflict or self.finish(thread, given)
        return self.state(thread), conflict

    def replay(self, recording, thread=None):
        if self.is_async:
            return asyncio.run(self.app.areplay(recording, thread))
        return self.app.replay(recording, thread)

    def check_replay(self, thread):
        """The thread replays clean, and no effect is called for it."""
        self.world.forget()
        report = self.replay(self.log, thread)
        if not report.ok:
            raise AssertionError(f"{report}\n{timeline(self.log, report.divergence.thread)}")
        assert self.world.calls == []

    def state(self, thread):
        return model.picture(self.log.state(thread))


def is_turn(event):
    return event.kind == "run_started" and event.ns == "" and event.mode == "input"


def count_breakpoints(events):
    """One that a crash or a failure kept from the caller fires again, and counts once."""
    stops = (e for e in events if e.kind == "interrupt_raised" and e.breakpoint)
    return len({(stop.ns, stop.step, stop.breakpoint) for stop in stops})


def timeline(log, thread):
    """For reading a failure."""
    shown = ("ns", "node", "name", "mode", "source", "source_offset", "outcome", "status", "then")
    return "\n".join(
        " ".join(map(str, [e.offset, e.kind, *filter(None, map(e.fields.get, shown))]))
        for e in log.events(thread)
    )


def rows(log, thread):
    """The thread's events exactly as they are stored."""
    return list(repository_of(log).database.read(thread))


def saved_snapshots(log, thread):
    return list(repository_of(log).database.snapshots(thread))


def snapshot_of_every_offset(log, thread):
    """Any event may be the last of a commit, since the tasks of a run share their commits."""
    return {after.offset: snapshots.take(after) for _, _, after in repository_of(log).scan(thread)}


def restore(log, stored, snapshot=None):
    """Put stored events into a log, as if they were all that a crash had left of their thread."""
    database = repository_of(log).database
    lease = database.lock(stored[0][0])
    try:
        database.write([Batch(lease, [*map(Row._make, stored)], snapshot)])
    finally:
        lease.release()
    return log


def cold_copy(log, thread):
    """A log with the thread's events and nothing else: no snapshot, and nothing cached."""
    return restore(EventLog(), rows(log, thread))


@contextmanager
def snapshots_at_every_commit(wanted=True):
    with mock.patch.object(snapshots, "is_due", return_value=wanted):
        yield


def assert_each_call_is_made_once(past, world, expected):
    """`past` is the events before a cut, and `world` has seen only what came after it."""
    calls, returned = {}, Counter()
    for each in past:
        if each.kind == "effect_started":
            calls[each.task, each.call] = each
        elif each.kind == "effect_finished" and each.outcome == "returned":
            started = calls.pop((each.task, each.call))
            returned[started.name, started.args["name"]] += 1
            assert started.idempotency_key not in world.calls
    assert returned + world.effects == expected.effects
    for started in calls.values():  # A call whose outcome was lost is made with the same key.
        assert started.name == "refused" or started.idempotency_key in world.calls

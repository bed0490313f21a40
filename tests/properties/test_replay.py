"""A recording replays clean, and any one change to the code or to the log is found."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import assume, event, given
from hypothesis import strategies as st

from eventpregel import CorruptLogError, EventLog
from tests.properties.building import World
from tests.properties.driving import Driver, restore, rows, share
from tests.properties.model import Push
from tests.properties.strategies import expect, programs

picks = st.integers(0, 9999)


@share(40)
@given(programs(), st.none() | st.integers(0, 99), st.booleans(), st.booleans())
def test_a_recording_replays_clean_and_calls_no_effect(program, jitter, recorded_async, is_async):
    expect(program)
    with EventLog() as log, tempfile.TemporaryDirectory() as folder:
        Driver(program, log, World(jitter), is_async=recorded_async).play("t")
        log.export("t", path := Path(folder, "run.jsonl"))
        recording = path.read_bytes()
        today = Driver(program, None, World(vandal=True), is_async=is_async)
        report = today.replay(path)
        assert report.ok, report
        assert path.read_bytes() == recording
        assert today.world.calls == []
        wrote = {e.task for e in log.events("t") if e.kind == "task_wrote"}
        assert report.tasks >= len(wrote)


def updated(outcome, **changes):
    return outcome._replace(update=outcome.update | changes)


CHANGES = {
    "a value": lambda o, _: updated(o, chain=o.update["chain"] + 1),
    "only a type": lambda o, _: updated(o, chain=float(o.update["chain"])),
    "an item more": lambda o, _: updated(o, trail=[*o.update["trail"], None]),
    "a key more": lambda o, _: updated(o, fuel=0),
    "a key less": lambda o, _: o._replace(update={k: o.update[k] for k in ("trail", "clock")}),
    "a Send more": lambda o, node: o._replace(goto=(*o.goto, Push(node, {}))),
    "another graph": lambda o, _: o._replace(to_parent=not o.to_parent, goto=()),
}


@share(50)
@given(programs(conflicts=False), picks, st.sampled_from(sorted(CHANGES)))
def test_any_one_change_to_a_nodes_output_is_reported_at_that_task(program, which, change):
    expect(program)
    with EventLog() as log:
        Driver(program, log).play("t")
        outputs = {}  # The first task with each token: identical tasks are changed alike.
        for each in log.events("t"):
            trail = dict(each.writes).get("trail") if each.kind == "task_wrote" else None
            if isinstance(trail, list) and trail and str(trail[0]).startswith(f"{each.node}:"):
                outputs.setdefault(trail[0], each)
        assume(outputs)
        target, task = list(outputs.items())[which % len(outputs)]
        event(f"changed {change}" + (", in a subgraph" if task.ns else ""))

        today = Driver(program, None)
        today.world.tamper = lambda name, outcome: (
            CHANGES[change](outcome, task.node) if name == target else outcome
        )
        found = today.replay(log, "t").divergence
    assert found is not None
    assert (found.offset, found.ns, found.step, found.node) == (
        task.offset,
        task.ns,
        task.step,
        task.node,
    )
    assert today.world.calls == []


def altered(text, at):
    at %= len(text)
    return text[:at] + ("1" if text[at] == "0" else "0") + text[at + 1 :]


def damage(stored, how, offset, at):
    """The rows, with one change at `offset`."""
    stored = [list(row) for row in stored]
    columns = {"thread": 0, "kind": 2, "at": 3, "payload": 4, "hash": 5}
    if how in columns:
        stored[offset][columns[how]] = altered(stored[offset][columns[how]], at)
    elif how == "removed":
        del stored[offset]
    elif how == "swapped":
        stored[offset][1], stored[offset + 1][1] = offset + 1, offset
    else:
        stored.insert(offset, list(stored[at % offset] if offset else stored[1]))
        for position, row in enumerate(stored):
            row[1] = position
    return stored


DAMAGES = ("payload", "kind", "at", "hash", "thread", "removed", "swapped", "inserted")


@share(5)
@given(programs(max_tasks=8), picks)
def test_any_one_change_to_a_stored_event_fails_verify(program, at):
    with tempfile.TemporaryDirectory() as folder:
        path, seal = Path(folder, "log.db"), Path(folder, "seal")
        with EventLog(path, fsync=False) as log, closing(sqlite3.connect(path)) as editor:
            Driver(program, log).play("t")
            stored = rows(log, "t")
            log.seal(seal)
            editor.execute("PRAGMA synchronous = OFF")
            triggers = editor.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'")
            for [name] in triggers.fetchall():
                editor.execute(f"DROP TRIGGER {name}")

            def store(changed):
                with editor:
                    editor.execute("DELETE FROM events")
                    editor.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", changed)

            last = len(stored) - 1
            for offset in range(last + 1):
                for how in DAMAGES:
                    if (how, offset) == ("swapped", last):
                        continue
                    store(damage(stored, how, offset, at + offset))
                    # Only a seal can tell that the last event is gone.
                    found = log.verify(seal=seal if (how, offset) == ("removed", last) else None)
                    places = [(p.thread, p.offset) for p in found.problems]
                    assert found.problems, (how, offset)
                    assert how == "thread" or places[0] == ("t", offset), (how, offset)
            store(stored)
            assert log.verify(seal=seal).ok


@share(10)
@given(programs(max_tasks=8), picks, picks)
def test_a_changed_event_is_never_folded(program, offset, at):
    with EventLog() as log:
        Driver(program, log).play("t")
        stored = rows(log, "t")
    offset %= len(stored)
    log = restore(EventLog(), damage(stored, "payload", offset, at))
    with log, pytest.raises(CorruptLogError, match=f"offset {offset} "):
        log.state("t")

"""A rotation is all or nothing, wherever it fails and whatever runs beside it."""

import os
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

import eventpregel as ep
from eventpregel import EncryptionKeyError
from tests.audit.support import config, line
from tests.cli.support import data, error
from tests.encryption.support import (
    KEY,
    OTHER,
    Service,
    database_of,
    on_postgres_bytes_remain,
    opened,
    rows_of,
    run,
)
from tests.storage.support import child, needs_fork

pytestmark = on_postgres_bytes_remain


def fill(location, key=KEY):
    with opened(location, key) as log:
        run(log)
        log.fork("t", into="fork")
        ep.LogStore(log).put(("users",), "ann", {"n": 1})
        return rows_of(log)


def which_open(location, *keys):
    """Those of these keys that open the log. Each that does must read all of it."""
    found = []
    for key in keys:
        try:
            log = opened(location, key, readonly=True)
        except EncryptionKeyError:
            continue
        with log:
            assert log.verify().ok
            assert log.state("fork")["items"] == ["x"]
            assert ep.LogStore(log).get(("users",), "ann").value == {"n": 1}
        found.append(key)
    return found


def test_rotating_rewrites_no_event_and_leaves_nothing_for_the_old_key(location, monkeypatch):
    rows = fill(location)
    with opened(location) as log:
        old = database_of(log).query("SELECT wrapped FROM eventpregel_keys")
        log.export("t", "t.jsonl")
    monkeypatch.setenv("EVENTPREGEL_KEY", OTHER)
    assert "a comma and the old key" in error("rotate-key", location)
    monkeypatch.setenv("EVENTPREGEL_KEY", f"{OTHER},{KEY}")
    assert data("rotate-key", location) == data("rotate-key", location) == {"threads": 2}
    assert which_open(location, KEY, OTHER) == [OTHER]
    with opened(location, OTHER) as log:
        assert rows_of(log) == rows
    files = b"".join(path.read_bytes() for path in Path().glob("log.db*"))
    assert not any(wrapped.encode() in files for (wrapped,) in old)
    assert data("state", "t.jsonl", "t")["items"] == ["x"]


def test_a_failure_of_any_call_to_a_key_service_changes_nothing(location):
    old, new = Service(), Service()
    fill(location, old)
    for failing, source, target in [(new, old, new), (new, new, old)]:
        for step in count(1):
            with opened(location, source) as log, suppress(EncryptionKeyError):
                failing.fails_at = failing.calls + step
                log.rotate_key(target)
                break
            assert which_open(location, old, new) == [source]
        failing.fails_at = None
        assert step > 3
        assert which_open(location, old, new) == [target]


def test_a_key_service_that_cannot_unwrap_is_not_rotated_to():
    class Forgetful(Service):
        def unwrap(self, wrapped, context):
            return bytes(32)

    fill("log.db")
    with opened() as log, pytest.raises(EncryptionKeyError, match="does not return what"):
        log.rotate_key(Forgetful())
    assert which_open("log.db", KEY) == [KEY]


def rotate_until(location, step, fault):
    """Rotate, and call `fault` at this step: around each statement, the commit and the scrub."""
    steps = count(1)

    def pass_a_step():
        if next(steps) == step:
            fault()

    @contextmanager
    def transaction():
        def faulty(*statement):
            pass_a_step()
            return execute(*statement)

        pass_a_step()
        with begin() as execute:
            yield faulty
            pass_a_step()
        pass_a_step()

    with pytest.MonkeyPatch.context() as patch, opened(location, [KEY, OTHER]) as log:
        begin = database_of(log).transaction
        patch.setattr(database_of(log), "transaction", transaction)
        patch.setattr(database_of(log), "scrub", pass_a_step)
        patch.setattr("eventpregel.log.encryption.keyring._ROWS_A_STATEMENT", 1)
        log.rotate_key(OTHER)


@needs_fork
def test_a_kill_at_any_step_leaves_one_key_that_opens_everything(location):
    fill(location)
    outcomes = []
    for step in range(1, 9):
        with child(lambda _, at: rotate_until(location, at, lambda: os._exit(9)), step) as (
            _,
            killed,
        ):
            killed.join()
            assert killed.exitcode == 9
        outcomes += which_open(location, KEY, OTHER)
    assert outcomes == [KEY] * 6 + [OTHER] * 2


def test_a_thread_that_starts_during_a_rotation_is_rotated_too(location):
    fill(location)
    with opened(location) as other:
        rotate_until(location, 1, lambda: run(other, "late"))
    with opened(location, OTHER) as log:
        assert log.state("late")["items"] == ["x"]


def test_a_process_with_both_keys_works_through_a_rotation_and_one_with_the_old_stops(location):
    fill(location)
    with opened(location, [OTHER, KEY]) as both, opened(location) as stale:
        run(stale, "fork")
        app = line(rotate=lambda state: rotate_until(location, None, None)).compile(both)
        app.invoke({"a": 1}, config("under way"), durability="exit")
        for thread in ("t", "new"):
            with pytest.raises(EncryptionKeyError, match="key is wrong"):
                run(stale, thread)
            run(both, thread)
        run(stale, "fork")
    with opened(location, OTHER) as log:
        assert log.verify().ok
        assert log.threads() == ["fork", "new", "t", "under way"]

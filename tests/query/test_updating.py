"""Keeping the tables true to the log, wherever they are and whatever happens to it."""

import os
import shutil
import sqlite3
import stat
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventpregel import EventLog, EventPregelError, generate_key, status
from eventpregel.graph import recovery
from eventpregel.log.derived import tables_file
from eventpregel.log.sql import SqlDatabase
from eventpregel.query import encrypted, schema, updating
from eventpregel.query.listing import ThreadFilter, statuses
from eventpregel.query.reading import reading
from eventpregel.query.rows import ThreadRows
from tests.audit.support import config, line
from tests.query.support import answer, built_at_once, everything, on_disk, rows, say, shop, store
from tests.support import database_of

GOLDEN = Path(__file__).parent.parent / "golden"
NAMES = "SELECT thread FROM threads ORDER BY thread"


class Crash(BaseException):
    pass


def dying(owner, method, after):
    """The method fails for good from its call number `after`, as if its process had died."""
    real, calls = getattr(owner, method), iter(range(after))

    def call(*args):
        if next(calls, None) is None:
            raise Crash
        return real(*args)

    return mock.patch.object(owner, method, call)


def act(log, app, folder, action, thread, other, number):
    head = database_of(log).head(thread)
    at = number % (head.offset + 1) if head else 0
    match action:
        case "say":
            say(app, thread, "hello " * 200, amount=number % 3)
        case "answer":
            answer(app, thread, "call" if number % 2 else True)
        case "resume":
            app.invoke(None, config(thread))
        case "crash":  # The log is cut where its process died.
            database = database_of(log)
            kept = list(database.read(thread, 0, at))
            log.delete_thread(thread)
            with database.transaction() as execute:
                database.append(execute, kept)
        case "fork":
            log.fork(thread, at, into=other, live=bool(number % 2))
        case "rewind":
            if history := list(app.get_state_history(config(thread))):
                app.invoke(None, history[number % len(history)].config)
        case "edit":
            app.update_state(config(thread), {"amount": number})
        case "delete":
            log.delete_thread(thread, forks=True)
        case "archive":
            log.archive(folder, before=timedelta(0))
        case "import":
            if thread in log.archived():
                log.load(folder, threads=[thread])


ACTIONS = ["say", "say", "answer", "answer", "resume", "crash", "fork", "rewind", "edit", "delete"]
ACTIONS += ["archive", "import"]
THREADS = st.sampled_from("abc")
READINGS = st.sampled_from([None, 0, 1, 2, 5, 10**6])


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), THREADS, THREADS, st.integers(0, 99), READINGS),
        min_size=6,
        max_size=14,
    ),
    st.integers(1, 9),
)
def test_tables_built_piecemeal_equal_those_built_at_once(steps, at_once):
    with EventLog() as log, TemporaryDirectory() as folder:
        app = shop(log)
        say(app, "a", amount=1)
        with mock.patch.object(updating, "EVENTS_AT_ONCE", at_once):
            for *step, saves in steps:
                with suppress(EventPregelError, ValueError, KeyError):
                    act(log, app, folder, *step)
                if saves is not None:
                    with (
                        suppress(Crash),
                        dying(ThreadRows, "save", saves),
                        mock.patch.object(updating, "TURN_SECONDS", 0 if saves < 9 else 1),
                        mock.patch.object(updating, "_GIVE_WAY", 0),
                    ):
                        log.query(NAMES)
            piecemeal = everything(database_of(log))
        assert piecemeal == built_at_once(log)
        assert listed(log) == [status(log, name) for name in log.threads()]


def listed(log):
    with reading(database_of(log)) as reader:
        return [found for found, _ in statuses(reader, ThreadFilter())]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_kind_of_event_gives_the_same_rows_a_few_at_a_time(version, monkeypatch):
    shutil.copyfile(GOLDEN / version / "log.sqlite", "golden.db")
    with EventLog("golden.db", readonly=True) as log:
        whole = built_at_once(log)
        monkeypatch.setattr(updating, "EVENTS_AT_ONCE", 2)
        assert everything(database_of(log)) == whole
        assert all(whole[table] for table in schema.TABLES)
        assert listed(log) == [status(log, name) for name in log.threads()]


def test_catching_up_reads_only_the_threads_that_changed(log):
    store(log, **dict.fromkeys("abcdefgh", 1))
    log.query(NAMES)
    store(log, c=2, z=3)
    with mock.patch.object(
        SqlDatabase, "head", autospec=True, side_effect=SqlDatabase.head
    ) as head:
        assert len(log.query(NAMES)) == 9
    assert {call.args[1] for call in head.call_args_list} == {"c", "z", "$deleted"}


def test_a_deletion_leaves_nothing_in_the_tables_or_their_index(log):
    filler = {f"t{n}": f"other {n} " * 40 for n in range(30)}
    store(log, gone="Zebediah 山田花子", **filler)
    log.fork("gone", into="fork")
    assert len(log.search("zebediah")) == 1
    assert b"zebediah" in on_disk()
    with EventLog("agent.db") as elsewhere:
        elsewhere.delete_thread("gone", forks=True)
    assert [word for word in ("ebediah", "花", "gone") if word.encode() in on_disk()] == []
    assert log.search("zebediah") == []
    assert len(log.search("other")) == 30


@pytest.mark.filterwarnings("ignore:.*may remain on disk")
def test_on_postgres_the_tables_are_in_the_cache_and_are_erased_too(postgres_url):
    with (
        EventLog(postgres_url, fsync=False) as log,
        EventLog(postgres_url, readonly=True) as reader,
    ):
        app = shop(log)
        say(app, "a", "Zebediah")
        say(app, "b", amount=3)
        assert rows(reader, "SELECT thread FROM waiting") == [("b",)]
        answer(app, "b")
        assert everything(database_of(reader)) == built_at_once(log)
        path = Path(tables_file(database_of(log)))
        assert path.is_relative_to(os.environ["EVENTPREGEL_CACHE_DIR"])
        assert b"zebediah" in on_disk(path.parent)
        log.delete_thread("a")
        assert b"ebediah" not in on_disk(path.parent)


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_the_tables_are_private_and_the_log_is_unchanged(db):
    before = Path(db).read_bytes()
    with EventLog(db, readonly=True) as log, reading(database_of(log)):
        modes = {stat.S_IMODE(path.stat().st_mode) for path in Path().glob("*-tables*")}
    assert modes == {0o600}
    assert Path(db).read_bytes() == before


def test_a_log_in_a_read_only_folder_gets_no_file(db, monkeypatch):
    before = os.listdir()
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))
    with EventLog(db) as log:
        assert rows(log, NAMES) == [("paid",), ("waiting",)]
        assert os.listdir() == before


def test_an_encrypted_log_keeps_its_tables_in_memory():
    pytest.importorskip("cryptography")
    from tests.encryption.support import opened

    with opened() as log:
        store(log, t="Zebediah")
        assert [found["thread"] for found in log.search("zebediah")] == ["t"]
        assert list(Path().glob("*-tables*")) == []
        log.delete_thread("t")
        assert log.search("zebediah") == []


def test_an_encrypted_log_saves_its_tables_until_a_deletion_or_a_rotation(monkeypatch):
    pytest.importorskip("cryptography")
    from tests.encryption.support import opened

    def found(**key):
        """The threads that a new process finds, and those that it had to read."""
        spy = mock.patch.object(ThreadRows, "save", autospec=True, side_effect=ThreadRows.save)
        with opened(readonly=True, **key) as reader, spy as save:
            names = [row["thread"] for row in reader.search("zebediah")]
        return "".join(names), "".join(c.args[0].thread["thread"] for c in save.call_args_list)

    monkeypatch.setattr(encrypted, "SLOW", 0)
    monkeypatch.setattr(encrypted, "_BYTES_A_LINE", 10_000)
    saved = Path("log.db-tables.encrypted")
    with opened() as log:
        store(log, a="Zebediah", b="Zebediah")
        assert found() == ("ab", "ab")
        store(log, c="Zebediah")
        assert found() == ("abc", "c")
        assert b"ebediah" not in on_disk() + b64decode(saved.read_bytes().splitlines()[-1])
        saved.write_bytes(b"\n".join(saved.read_bytes().splitlines()[:-1]))
        assert found() == ("abc", "abc")
        log.delete_thread("a")
        assert on_disk() == b""

        write = encrypted._write
        with mock.patch.object(
            encrypted, "_write", lambda *args: (log.delete_thread("b"), write(*args))
        ):
            found()
        assert on_disk() == b""
        assert found() == ("c", "c")
        log.rotate_key(key := generate_key())
        assert on_disk() == b""
        assert [found(key=key), found(key=key)] == [("c", "c"), ("c", "")]


def test_a_deletion_wipes_what_sqlite_left_between_rows(log):
    store(log, gone="Zebediah", other=1)
    log.query(NAMES)
    path = Path("agent.db-tables")
    pages = bytearray(path.read_bytes())
    for start in range(4096, len(pages), 4096):  # as when it has moved a row to another page
        if pages[start] in (10, 13) and int.from_bytes(pages[start + 5 : start + 7]) > 1100:
            pages[start + 1000 : start + 1008] = b"Zebediah"
    assert pages.count(b"Zebediah") > 15
    path.write_bytes(pages)
    log.delete_thread("gone")
    assert b"ebediah" not in on_disk()
    assert everything(database_of(log)) == built_at_once(log)


def test_a_deletion_during_a_slow_query_is_wiped_when_that_ends(log):
    store(log, gone="Zebediah", other=1)
    with reading(database_of(log)), pytest.warns(UserWarning, match="a query still reads"):
        log.delete_thread("gone")
    assert b"ebediah" not in on_disk()


@pytest.mark.parametrize("change", ["import", "delete", "new tables", "no cursor"])
def test_the_rows_of_archived_threads_follow_the_log(log, change):
    app = line(grow=lambda state: {"a": state["a"] + "more"}).compile(log)
    app.invoke({"a": "Zebediah " * 2000}, config("old"))
    log.fork("old", into="fork", live=True)
    app.invoke({"a": "Zebediah " * 2001}, config("fork"))
    say(shop(log), "waits", amount=1)
    before = everything(database_of(log))
    assert log.archive("cold", before=timedelta(0)).archived == ["fork", "old"]
    assert everything(database_of(log)) == before
    if change == "import":
        log.load("cold", threads=["old"])
    elif change == "delete":
        log.delete_thread("old", forks=True)
        assert b"ebediah" not in on_disk()
        before = built_at_once(log)
    elif change == "new tables":
        os.remove("agent.db-tables")
    else:
        with closing(sqlite3.connect("agent.db-tables")) as raw:
            raw.executescript("UPDATE progress SET cursor = NULL")
        shutil.rmtree("cold")  # They are not read again.
        assert len(log.query(NAMES)) == 3
        return
    assert everything(database_of(log)) == before
    assert [row["thread"] for row in log.query(NAMES, archived=False)] == log.threads()


def test_a_thread_that_is_archived_as_a_query_starts_still_counts(log):
    store(log, t=1)

    def then_archive(*args, **options):
        updating.catch_up(*args, **options)
        log.archive("cold", before=timedelta(0))

    with mock.patch("eventpregel.query.reading.catch_up", then_archive):
        assert rows(log, NAMES) == [("t",)]


def test_recover_looks_only_at_the_threads_that_the_tables_cannot_rule_out(log):
    def crash(thread):
        store(log, **{thread: 1})
        act(log, None, None, "crash", thread, None, 4)

    app = line(node=lambda state: {}).compile(log)
    crash("before")
    store(log, **dict.fromkeys("abc", 1))
    log.query(NAMES)
    crash("since")
    with mock.patch.object(recovery, "heads", side_effect=AssertionError):
        assert [(r.thread, r.status) for r in app.recover()] == [
            ("before", "done"),
            ("since", "done"),
        ]
    crash("late")
    Path("agent.db-tables").write_bytes(b"garbage" * 1000)
    assert [r.thread for r in app.recover()] == ["late"]


def test_a_log_that_takes_the_place_of_another_shows_none_of_it(db):
    with EventLog(db) as log:
        assert log.search("kettle")
    os.remove(db)
    with EventLog(db) as log:
        store(log, paid="teapot", new=1)
        assert everything(database_of(log)) == built_at_once(log)
    assert b"kettle" not in on_disk()


@pytest.mark.parametrize("harm", ["removed", "garbage", "page", "outdated"])
def test_tables_that_cannot_be_used_are_built_again(log, harm, monkeypatch):
    store(log, t=1)
    log.query(NAMES)
    path = Path("agent.db-tables")
    if harm == "removed":
        path.unlink()
    elif harm == "outdated":
        with closing(sqlite3.connect(path)) as raw:
            raw.executescript("DELETE FROM threads; PRAGMA user_version = 999")
    else:
        start = 0 if harm == "garbage" else 4096
        path.write_bytes(path.read_bytes()[:start].ljust(path.stat().st_size, b"\xff"))
    assert rows(log, NAMES) == [("t",)]


def test_another_database_in_their_place_is_left_alone(log):
    with EventLog("agent.db-tables") as other:
        store(other, t=1)
        with pytest.raises(EventPregelError, match="is taken"):
            log.query(NAMES)
        assert other.verify().ok


def test_readers_share_the_work_while_runs_go_on(log, monkeypatch):
    monkeypatch.setattr(updating, "TURN_SECONDS", 0)
    monkeypatch.setattr(updating, "_GIVE_WAY", 0.001)
    app = shop(log)

    def work(number):
        with EventLog("agent.db", readonly=True) as reader:
            for turn in range(1, 5):
                say(app, f"t{number}")
                own = "SELECT count(*) FROM runs WHERE thread = ? AND outcome = 'done'"
                assert rows(reader, own, f"t{number}") == [(turn,)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert everything(database_of(log)) == built_at_once(log)


def test_a_damaged_thread_is_reported_each_time_and_hides_no_other(db):
    with closing(sqlite3.connect(db)) as raw:
        raw.executescript(
            "DROP TRIGGER events_no_update;"
            """UPDATE events SET payload = '{}' WHERE thread = 'paid' AND "offset" = 9"""
        )
    with EventLog(db, readonly=True) as log:
        for _ in range(2):
            with pytest.warns(UserWarning, match="damaged in 'paid'"):
                assert rows(log, "SELECT status FROM threads ORDER BY thread") == [
                    ("damaged",),
                    ("paused",),
                ]

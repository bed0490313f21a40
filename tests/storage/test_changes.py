"""Finding the threads that have changed since a cursor."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from eventpregel import EventLog
from eventpregel.log import sql
from eventpregel.log.changes import changes
from tests.audit.support import config, line
from tests.support import database_of

pytestmark = pytest.mark.filterwarnings("ignore:.*may remain on disk")


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, path):
    where = path if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    with EventLog(where, fsync=False) as log:
        yield log


def run(log, *threads):
    app = line(node=lambda state: {"b": 1}).compile(log)
    for thread in threads:
        app.invoke({"a": 1}, config(thread))


class Follower:
    def __init__(self, log):
        self.database = database_of(log)
        self.cursor = changes(self.database).cursor

    def look(self):
        threads, self.cursor = changes(self.database, self.cursor)
        return threads


def test_only_what_is_new_is_reported(log):
    assert changes(database_of(log)).threads is None
    run(log, "a", "b", "c")
    follower = Follower(log)
    assert follower.look() == []
    run(log, "d", "b")
    log.fork("a", into="fork")
    assert follower.look() == ["b", "d", "fork"]
    assert follower.look() == []


def test_an_erased_thread_is_reported_and_hides_no_later_one(log):
    run(log, "a", "b", "c", "d", "e", "f", "g", "h")
    follower = Follower(log)
    run(log, "last")
    log.delete_thread("last")
    log.delete_thread("a")
    run(log, "new")
    assert follower.look() == ["a", "last", "new"]


def test_a_cursor_is_void_once_its_last_thread_was_erased_and_imported_again(log, tmp_path):
    run(log, "a", "b")
    follower = Follower(log)
    log.export("b", tmp_path / "b.jsonl")
    run(log, "between")
    log.delete_thread("b")
    log.load(tmp_path / "b.jsonl", force=True)
    assert follower.look() is None
    run(log, "a")
    assert follower.look() == ["a"]


def test_heads_come_many_to_a_query(log, monkeypatch):
    monkeypatch.setattr(sql, "_LARGEST_PAGE", 2)
    run(log, "b", "a", "!", "c", "b", "gone")
    log.delete_thread("gone")
    database = database_of(log)
    assert list(sql.heads(database)) == [database.head(name) for name in "!abc"]


def test_a_cursor_is_void_after_rows_are_renumbered_or_the_log_is_replaced(path, tmp_path):
    with EventLog(path, fsync=False) as log:
        run(log, "a", "b")
    shutil.copy(path, tmp_path / "older.db")
    with EventLog(path, fsync=False) as log:
        run(log, "c")
        cursor = changes(database_of(log)).cursor
    with EventLog(tmp_path / "older.db", fsync=False) as log:
        run(log, "d", "e")
        assert changes(database_of(log), cursor).threads is None
    with closing(sqlite3.connect(path, isolation_level=None)) as raw:  # as VACUUM is free to do
        raw.executescript("DROP TRIGGER events_no_update; UPDATE events SET rowid = rowid - 1")
    with EventLog(path, readonly=True) as log:
        assert changes(database_of(log), cursor).threads is None


def test_a_transaction_that_commits_after_a_later_one_is_not_missed(postgres_url):
    import psycopg

    with EventLog(postgres_url, fsync=False) as log, psycopg.connect(postgres_url) as slow:
        run(log, "a")
        follower = Follower(log)
        slow.execute(f"INSERT INTO events ({sql.COLUMNS}) VALUES ('slow', 0, '', '', '', '')")
        run(log, "quick")
        assert follower.look() == ["quick"]
        assert follower.look() == []
        slow.commit()
        assert follower.look() == ["slow"]
        slow.autocommit = True
        slow.execute("VACUUM FULL events")
        run(log, "a")
        assert follower.look() == ["a"]


def test_a_log_of_format_1_gets_the_column_from_the_first_writer_that_can_add_it(postgres_url):
    import psycopg

    def is_followed(log):
        run(log, "a")
        follower = Follower(log)
        run(log, "b")
        return follower.look() == ["b"]

    with EventLog(postgres_url) as old, psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("ALTER TABLE events DROP xact; UPDATE eventpregel SET format_version = 1")
        EventLog(postgres_url, readonly=True).close()
        assert not is_followed(old)

        role = f"writer_{admin.info.dbname}"
        admin.execute(f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
        separator = "&" if "?" in postgres_url else "?"
        with EventLog(f"{postgres_url}{separator}options=-crole%3D{role}") as no_owner:
            assert not is_followed(no_owner)

        with admin.transaction():  # It keeps the column from being added.
            admin.execute("SELECT FROM events")
            with EventLog(postgres_url) as log:
                assert not is_followed(log)
        with admin.transaction():  # It keeps the index from being finished.
            admin.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            with EventLog(postgres_url) as log:
                assert not is_followed(log)

        EventLog(postgres_url).close()
        assert is_followed(old)
        assert old.verify().ok
        assert admin.execute("SELECT FROM pg_index WHERE NOT indisvalid").fetchall() == []

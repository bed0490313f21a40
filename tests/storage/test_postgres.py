"""What only a server can do wrong."""

import select
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest

from eventpregel.core.errors import LogError
from eventpregel.log.admin.retention.erase import delete_threads
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from eventpregel.log.database import DELETIONS, Batch
from tests.storage.postgres_server import PASSWORD
from tests.storage.support import chained, erase, eventually, grow


class Proxy:
    """Relays to the test's server, and cuts the connection that next sends `marker`."""

    def __init__(self, port):
        self._upstream, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.marker, self.deliver, self.cuts = None, True, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._upstream)) as server,
        ):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client and self.marker and self.marker in data:
                    self.marker, self.cuts = None, self.cuts + 1
                    if self.deliver:
                        server.sendall(data)
                        server.recv(1)
                    return
                (server if source is client else client).sendall(data)


@pytest.fixture
def proxied(postgres_server, postgres_url):
    with closing(Proxy(postgres_server.port)) as proxy:
        url = postgres_server.url(postgres_url.rpartition("/")[2], proxy.port)
        with closing(connect(url)) as db:
            yield db, proxy


@pytest.mark.parametrize("deliver", [True, False], ids=["reply lost", "request lost"])
@pytest.mark.parametrize(("events", "marker"), [(3, b"task_wrote"), (40, b"COMMIT")])
def test_a_lost_commit_is_neither_lost_nor_doubled(proxied, events, marker, deliver):
    db, proxy = proxied
    proxy.marker, proxy.deliver = marker, deliver
    rows = grow(db, "t", events)
    assert proxy.cuts == 1
    assert rows + grow(db, "t", 1) == list(db.read("t"))


def test_a_transaction_whose_commit_is_cut_reports_the_truth(proxied):
    db, proxy = proxied
    rows = grow(db, "t", 1)
    proxy.marker, proxy.deliver = b"COMMIT", False
    with pytest.raises(LogError, match="Cannot reach"):
        erase(db, "t")
    assert list(db.read("t")) == rows
    proxy.marker, proxy.deliver = b"COMMIT", True
    assert erase(db, "t") == ["t"]
    assert (proxy.cuts, len(list(db.read(DELETIONS)))) == (2, 1)


@pytest.mark.parametrize("events", [1, 40])
def test_a_writer_that_lost_its_lock_cannot_append(postgres_server, postgres_url, events):
    with closing(connect(postgres_url)) as stale, closing(connect(postgres_url)) as other:
        lease = stale.lock("t")
        postgres_server.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'"
        )
        eventually(lambda: not other.is_locked("t"))
        successor = other.lock("t")
        with pytest.raises(LogError, match="no longer holds thread 't'"):
            stale.write([Batch(lease, chained("t", events))])
        assert other.head("t") is None
        successor.release()
        grow(stale, "t", 1)
        lease.release()


def test_a_restart_stops_the_run_and_loses_nothing(postgres_server, postgres_url):
    with closing(connect(postgres_url)) as db, closing(connect(postgres_url, timeout=0)) as hasty:
        rows, lease = grow(db, "t", 3), db.lock("t")
        grow(db, "u", 1)
        erase(db, "u")
        postgres_server.stop()
        with ThreadPoolExecutor(1) as pool:
            patient = pool.submit(db.head, "t")
            try:
                for use in (hasty.head, hasty.lock, lambda _: connect(postgres_url)):
                    with pytest.raises(LogError, match="Cannot reach") as caught:
                        use("t")
                    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
            finally:
                postgres_server.start()
            assert patient.result() == rows[-1]
        with pytest.raises(LogError, match="no longer holds"):
            db.write([Batch(lease, chained("t", 1, rows[-1]))])
        assert rows + grow(db, "t", 1) == list(db.read("t"))
        assert erase(db, "t") == ["t"]
        assert verify(db)


def test_steps_in_a_row_put_nothing_in_the_programs_own_log(postgres_url, caplog):
    with closing(connect(postgres_url)) as db:
        grow(db, "t", 1)
        with caplog.at_level("INFO"):
            for _ in range(5):
                grow(db, "t", 3)
        assert caplog.messages == []


def test_threads_share_the_one_connection_that_a_full_server_allows(postgres_server, postgres_url):
    with closing(connect(postgres_url)) as db:
        rows = grow(db, "t", 1)
    postgres_server.sql(f"CREATE ROLE few LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 1")
    postgres_server.sql("GRANT pg_read_all_data TO few")
    everyone = threading.Barrier(3)
    served = set()

    def read_until_all_are_served(name):
        everyone.wait(30)
        while len(served) < 3 and not failed:
            try:
                assert db.head("t") == rows[0]
            except LogError as error:
                failed.append(error)
            served.add(name)

    failed = []
    with closing(connect(postgres_url.replace("tester", "few"), readonly=True, timeout=10)) as db:
        db.head("t")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(read_until_all_are_served, "abc"))
    assert not failed


def test_a_thousand_runs_need_few_connections(postgres_server, postgres_url):
    with closing(connect(postgres_url)) as db:
        batches = [Batch(db.lock(str(n)), chained(str(n), 1)) for n in range(1000)]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda batch: db.write([batch]), batches))
        [(connections,)] = postgres_server.sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'eventpregel'"
        )
        assert 2 <= connections <= 5


@pytest.mark.parametrize(
    "password", ["sEcReT", "sEc@ReT", "sEc/ReT", "sEc%ReT", "sEc?ReT", "sEc ReT"]
)
def test_no_message_shows_a_password(postgres_server, password):
    url = postgres_server.url().replace(PASSWORD, password)
    with pytest.raises(LogError, match=r"malformed|authentication failed") as caught:
        connect(url)
    shown = "".join(traceback.format_exception(caught.value))
    assert "sEc" not in shown
    assert "ReT" not in shown


def test_the_name_holds_no_password(postgres_url):
    bare = postgres_url.replace(f":{PASSWORD}", "")
    for url in (postgres_url, f"{bare}?password={PASSWORD}"):
        with closing(connect(url)) as db:
            assert db.name == bare


def test_wrong_databases_are_refused_untouched(postgres_url):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as other:
        with pytest.raises(LogError, match="There is no log"):
            connect(postgres_url, readonly=True)
        other.execute("CREATE TABLE events (x int)")
        with pytest.raises(LogError, match="not part of an eventpregel log"):
            connect(postgres_url)
        tables = other.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        assert tables.fetchall() == [("events",)]
        other.execute("DROP TABLE events")
        connect(postgres_url).close()
        with pytest.raises(psycopg.Error, match="append-only"):
            other.execute("TRUNCATE events")
        other.execute("UPDATE eventpregel SET format_version = 3")
        with pytest.raises(LogError, match="format version 3"):
            connect(postgres_url)


def test_a_database_that_cannot_hold_all_text_is_only_read(postgres_server):
    import psycopg

    url = postgres_server.new_database("ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(LogError, match=r"encoding LATIN1.*--encoding=UTF8"):
        connect(url)
    with pytest.raises(LogError, match="There is no log"):
        connect(url, readonly=True)
    from eventpregel.log.postgres import schema
    from eventpregel.log.postgres.client import execute

    with psycopg.connect(url, autocommit=True) as earlier:
        schema.prepare(partial(execute, earlier), "earlier", readonly=False)
    with closing(connect(url, readonly=True)) as db:
        assert list(db.threads()) == []


def test_a_database_with_no_encoding_holds_all_text(postgres_server):
    url = postgres_server.new_database("ENCODING SQL_ASCII TEMPLATE template0")
    with closing(connect(url)) as db:
        assert grow(db, "注文—1", 2) == list(db.read("注文—1"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_the_server_gives_up_on_a_host_that_acknowledges_nothing(postgres_url):
    with closing(connect(postgres_url)) as db:
        locking = db.lock("t").session._connection
        assert locking.execute("SHOW tcp_user_timeout").fetchall() == [("30000",)]


def test_two_schemas_are_two_logs(postgres_url):
    with closing(connect(postgres_url)) as one:
        with one.transaction() as execute:
            execute("CREATE SCHEMA second")
        lease = one.lock("t")
        with closing(connect(postgres_url + "?options=-csearch_path%3Dsecond")) as two:
            grow(two, "t", 1)
        assert one.head("t") is None
        lease.release()


def test_a_deletion_says_that_the_server_keeps_the_bytes(postgres_url):
    with closing(connect(postgres_url)) as db:
        grow(db, "t", 1)
        with pytest.warns(UserWarning, match="VACUUM FULL"):
            delete_threads(db, ["t"])

"""The log behind a real PgBouncer."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from eventpregel.core.errors import LogError, ThreadBusyError
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from tests.storage.postgres_server import PASSWORD, free_port, unavailable
from tests.storage.support import erase, eventually, grow

SESSIONS = 3
SHARING = {
    "transaction": "pool_mode = transaction",
    "round robin": "pool_mode = transaction\nserver_round_robin = 1",
    "statement": "pool_mode = statement",
}
LEFT_BEHIND = """SELECT name FROM pg_settings WHERE source = 'session'
    AND name NOT IN ('application_name', 'client_encoding')  -- PgBouncer sets these for each client
UNION ALL SELECT statement FROM pg_prepared_statements
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""


@contextmanager
def pgbouncer(server, url, settings):
    """Gives the URL that leads to the same database through the pooler."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        unavailable("pgbouncer is not installed")
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None  # It refuses to be root.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users").write_text(f'"tester" "{PASSWORD}"\n')
        Path(folder, "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = plain\nauth_file = users\n{settings}\n"
        )
        if user:
            for path in (folder, *Path(folder).iterdir()):
                shutil.chown(path, user)
        with subprocess.Popen([program, "-q", "pooler.ini"], cwd=folder, user=user) as process:
            try:
                eventually(lambda: _is_listening(port))
                yield server.url(url.rpartition("/")[2], port)
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def left_behind(url, mode):
    """What other programs find in the pool's sessions. A transaction on each visits them all."""
    import psycopg

    autocommit = mode == "statement"  # which allows none, and has reused one session throughout
    with ExitStack() as stack:
        others = [psycopg.connect(url, autocommit=autocommit) for _ in range(SESSIONS)]
        return [row for other in others for row in stack.enter_context(other).execute(LEFT_BEHIND)]


@pytest.mark.parametrize("mode", SHARING)
def test_shared_sessions_are_read_through_and_left_as_they_were(
    postgres_server, postgres_url, mode
):
    settings = f"{SHARING[mode]}\ndefault_pool_size = {SESSIONS}"
    with (
        closing(connect(postgres_url)) as direct,
        pgbouncer(postgres_server, postgres_url, settings) as url,
    ):
        rows, lease = grow(direct, "t", 40), direct.lock("t")
        assert left_behind(url, mode) == []
        with closing(connect(url, readonly=True)) as db:
            for _ in range(8):  # often enough for psycopg to prepare a statement
                assert list(db.read("t")) == rows
            assert (db.is_locked("t"), db.is_locked("u")) == (True, False)
            assert verify(db)
        with pytest.raises(LogError, match=r"PgBouncer in transaction mode.*readonly=True"):
            connect(url)
        assert left_behind(url, mode) == []
        lease.release()


def test_session_mode_is_written_through(postgres_server, postgres_url):
    with (
        pgbouncer(postgres_server, postgres_url, "pool_mode = session") as url,
        closing(connect(url, fsync=False)) as db,
        closing(connect(url)) as other,
    ):
        assert grow(db, "t", 3) + grow(other, "t", 40) == list(db.read("t"))
        assert db.query("SHOW synchronous_commit") == [("off",)]
        lease = db.lock("t")
        with pytest.raises(ThreadBusyError):
            other.lock("t")
        lease.release()
        assert erase(other, "t") == ["t"]

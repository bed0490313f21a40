"""Fixtures for a throwaway PostgreSQL on loopback. Import both into a conftest to use them."""

import glob
import importlib.util
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "correct-horse-battery"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._numbers = itertools.count()
        self._user = {}
        self.port = free_port()
        (folder / "password").write_text(PASSWORD)
        if os.name == "posix" and os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._user = {"user": "nobody"}
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        self._run(
            "initdb",
            *("--username=tester", "--pwfile=password", "--auth=password"),
            *("--encoding=UTF8", "--no-locale", "--no-sync"),
        )
        with open(folder / "data" / "postgresql.conf", "a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\n")
            settings.write("unix_socket_directories = ''\nshared_buffers = 32MB\n")

    def url(self, database="postgres", port=None):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def sql(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def new_database(self, options=""):
        name = f"log{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self, fsync=False):
        options = f"-c fsync={'on' if fsync else 'off'}"
        self._run("pg_ctl", "start", "--wait", "--log=server.log", "-o", options)

    def stop(self):
        """As in a crash: connections are cut, and the next start recovers from the WAL."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def restart(self):
        self.stop()
        self.start()

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "-D", "data"]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._user
        )
        assert done.returncode == 0, done.stdout + done.stderr


def unavailable(reason):
    (pytest.fail if os.environ.get("EVENTPREGEL_REQUIRE_ALL") else pytest.skip)(reason)


@contextmanager
def running_server(fsync=False):
    if not all(map(importlib.util.find_spec, ["psycopg", "psycopg_pool"])):
        unavailable('psycopg is not installed: pip install "eventpregel[postgres]"')
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb") or [""])
    if not initdb:
        unavailable("no PostgreSQL server is installed: initdb was not found")
    with tempfile.TemporaryDirectory(prefix="eventpregel-postgres-") as folder:
        server = PostgresServer(Path(initdb).resolve().parent, Path(folder))
        server.start(fsync)
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    with running_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database."""
    url = postgres_server.new_database()
    yield url
    postgres_server.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

from contextlib import closing

import pytest

from eventpregel.log.connect import connect
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return None if request.param == "memory" else tmp_path / "log.db"


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def db(request, tmp_path):
    """An empty database of each kind."""
    with closing(connect(_location(request, tmp_path), fsync=False)) as database:
        yield database


@pytest.fixture(params=["sqlite", "sqlite without OFD locks", "postgres"])
def location(request, tmp_path, monkeypatch):
    """A place where several connections and processes can meet."""
    if "OFD" in request.param:
        monkeypatch.setattr("eventpregel.log.sqlite.byte_locks.SURVIVE_CLOSE", False)
    return _location(request, tmp_path)


@pytest.fixture
def memory():
    with closing(connect(None)) as database:
        yield database


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"

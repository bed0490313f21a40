from contextlib import closing

import pytest

from eventpregel.log.connect import connect
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return {"memory": None, "sqlite": tmp_path / "log.db"}[request.param]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def db(request, tmp_path):
    """An empty database of each kind."""
    with closing(connect(_location(request, tmp_path), fsync=False)) as database:
        yield database


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """A place where several connections and processes can meet."""
    return _location(request, tmp_path)


@pytest.fixture
def memory():
    with closing(connect(None)) as database:
        yield database


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"

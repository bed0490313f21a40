import pytest

from eventpregel import EventLog
from tests.faults.support import Bank, Gate, Way
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401

WAYS = {
    "sync": Way(False),
    "async": Way(True),
    "sync subgraph": Way(False, nested=True),
    "async subgraph": Way(True, nested=True),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(params=["sync", "async"])
def flat(request):
    """The ways that add no subgraph."""
    return WAYS[request.param]


@pytest.fixture
def log():
    with EventLog() as log:
        yield log
        assert log.verify().ok


@pytest.fixture(params=["log", "no log"])
def maybe_log(request):
    return request.getfixturevalue("log") if request.param == "log" else None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """A place where several processes can meet."""
    return request.getfixturevalue("path" if request.param == "sqlite" else "postgres_url")


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()

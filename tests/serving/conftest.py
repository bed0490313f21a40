import pytest

from eventpregel import EventLog
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


@pytest.fixture
def log(tmp_path):
    with EventLog(tmp_path / "log.db", fsync=False) as log:
        yield log


@pytest.fixture(params=["sqlite", "postgres"])
def two_logs(request, tmp_path):
    """One log, opened twice, as two servers would."""
    is_file = request.param == "sqlite"
    where = tmp_path / "log.db" if is_file else request.getfixturevalue("postgres_url")
    with EventLog(where, fsync=False) as one, EventLog(where, fsync=False) as other:
        yield one, other

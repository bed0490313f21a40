import pytest

from eventpregel import EventLog
from tests.cli.conftest import db, folder  # noqa: F401
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


@pytest.fixture
def log():
    with EventLog("agent.db", fsync=False) as log:
        yield log


@pytest.fixture
def memory():
    with EventLog() as log:
        yield log

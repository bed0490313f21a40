import sys

import pytest

from eventpregel import EventLog
from tests.audit.support import record_refund
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working directory. Whatever a command imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def db(folder):
    """A log with the threads `paid` and `waiting`."""
    with EventLog("agent.db", fsync=False) as log:
        record_refund(log, "paid", True)
        record_refund(log, "waiting")
    return "agent.db"

import pytest

from eventpregel import EventLog, generate_key
from eventpregel.log.eventlog import repository_of
from tests.audit.support import config, line

KEY, OTHER = "epk1_" + "0123456789abcdef" * 4, "epk1_" + "fedcba9876543210" * 4

on_postgres_bytes_remain = pytest.mark.filterwarnings("ignore:.*PostgreSQL keeps")


def opened(location="log.db", key=KEY, **options):
    return EventLog(location, key=key, fsync=False, **options)


def database_of(log):
    return repository_of(log).database


def rows_of(log, thread="t"):
    return list(database_of(log).read(thread))


def run(log, thread="t", value="x"):
    """One turn, which adds `value` to the thread's items."""
    app = line(add=lambda state: {"items": [state["a"]]}).compile(log)
    return app.invoke({"a": value}, config(thread))["items"]


class Service:
    """A key service that keeps what it wraps, and can be told to fail its Nth call."""

    def __init__(self):
        self.kept, self.calls, self.fails_at = {}, 0, None

    def _called(self):
        self.calls += 1
        if self.calls == self.fails_at:
            raise ConnectionError("down")

    def wrap(self, data_key, context):
        self._called()
        self.kept[ticket := generate_key().encode(), context] = data_key
        return ticket

    def unwrap(self, wrapped, context):
        self._called()
        return self.kept[wrapped, context]

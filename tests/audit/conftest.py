import pytest

from eventpregel import EventLog


@pytest.fixture
def log():
    with EventLog() as opened:
        yield opened

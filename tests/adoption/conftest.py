import pytest

from eventpregel import EventLog


@pytest.fixture
def log():
    with EventLog() as log:
        yield log


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param

import pytest

from eventpregel import EventLog
from tests.engine.support import Awaiting, Blocking


@pytest.fixture(params=[Blocking, Awaiting], ids=["sync", "async"])
def run(request):
    """Calls a graph through its blocking methods, or through their async forms."""
    return request.param()


@pytest.fixture
def log():
    with EventLog() as log:
        yield log


@pytest.fixture(params=["logged", "unlogged"])
def any_log(request):
    """A log or none, for what must not depend on there being one."""
    return request.getfixturevalue("log") if request.param == "logged" else None

import pytest

from tests.cli.conftest import folder  # noqa: F401
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(autouse=True)
def _needs_cryptography():
    pytest.importorskip("cryptography")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """Where a log can be made, of each kind."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else "log.db"

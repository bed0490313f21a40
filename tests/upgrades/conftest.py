from tests.faults.conftest import bank, location, log, path, way  # noqa: F401
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401

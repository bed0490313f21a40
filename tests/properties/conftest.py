import pytest
from hypothesis import settings

from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


def pytest_collection_modifyitems(items):
    for item in items:
        if item.module.__name__.startswith(__package__):
            # Drawn programs are full of joins that never open, and of unreachable nodes.
            item.add_marker(pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning"))
            item.add_marker(pytest.mark.timeout(2 * settings().max_examples))

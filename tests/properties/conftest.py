import pytest

from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


def pytest_collection_modifyitems(items):
    # Drawn programs are full of what these warn about: joins that never open, unreachable nodes.
    for item in items:
        if item.module.__name__.startswith(__package__):
            item.add_marker(pytest.mark.filterwarnings("ignore::eventpregel.GraphWarning"))

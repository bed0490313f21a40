import importlib.util
import os

import pytest

from eventpregel import EventLog
from tests.remote.cluster import local_cluster
from tests.remote.support import Marks


@pytest.fixture(scope="package")
def cluster():
    """Two CPUs, a GPU that exists only in Ray's books, and one of a resource called `press`."""
    if importlib.util.find_spec("ray") is None:
        unavailable = pytest.fail if os.environ.get("EVENTPREGEL_REQUIRE_ALL") else pytest.skip
        unavailable('Ray is not installed: pip install "eventpregel[ray]"')
    with local_cluster(num_cpus=2, resources={"press": 1}, num_gpus=1):
        yield


@pytest.fixture
def log():
    log = EventLog()
    yield log
    log.close()


@pytest.fixture
def on_ray(cluster, log):
    """Compiles a graph for the cluster, with a log."""
    from eventpregel import RayExecutor

    return lambda builder, **given: builder.compile(
        **{"checkpointer": log, "executor": RayExecutor(), **given}
    )


@pytest.fixture
def marks(tmp_path):
    return Marks(tmp_path / "marks")

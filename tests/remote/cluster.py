"""A throwaway Ray cluster that talks to nothing but loopback."""

import os
import runpy
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_STARTUP = Path(__file__).with_name("startup")
_CHECKOUT = Path(__file__).parents[2]

_SETTINGS = {
    # On any system, this makes the node's address loopback. Otherwise Ray finds it by opening a
    # socket toward a public DNS server, even when told to use 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Without this, a stray call after shutdown would start a cluster with Ray's defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",  # Starting one again takes a second.
    # A busy machine must not make Ray kill a test's workers.
    "RAY_memory_monitor_refresh_ms": "0",
}


def import_ray():
    """Ray, set up for this process. It reads some settings on import, so they stay for good."""
    os.environ.update(_SETTINGS)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one in ~/.ray
    runpy.run_path(str(_STARTUP / "sitecustomize.py"))
    import ray

    return ray


@contextmanager
def local_cluster(num_cpus=2, resources=None, num_gpus=0):
    """Start Ray and connect this process to it. Its workers can import from this checkout."""
    path = filter(None, [str(_STARTUP), str(_CHECKOUT), os.environ.get("PYTHONPATH")])
    ray = import_ray()
    with (
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)),
        # In case Ray was imported earlier:
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, this server still starts, and asks the
        # clouds' metadata addresses where it is. Tasks do not need it.
        mock.patch("ray._private.node.Node.start_api_server"),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
    ):
        try:
            ray.init(
                address="local",
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                resources=resources,
                object_store_memory=200 << 20,
                include_dashboard=False,
                log_to_driver=False,
                logging_level="error",
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            yield
        finally:
            ray.shutdown()

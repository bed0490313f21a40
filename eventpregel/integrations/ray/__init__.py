"""Runs nodes on a Ray cluster. A worker runs user code; only the driver touches the log.

On the driver, `executor` decides which nodes go to Ray, `job_payload` packs what an attempt needs,
and `dispatch` follows its Ray task from the queue to its end. In a worker, `worker` runs the node
with the engine's own `Attempt`, and `proxies` stand in for the rest of the run.

A proxy sends each request through the `broker` actor to a `driver_service`, which acts on the
real run. `serialization` says how values and errors make that trip.

`what_if` stands apart: it spreads whole recorded threads over the cluster.
"""

try:
    import ray  # noqa: F401
except ImportError as error:
    raise ImportError('RayExecutor needs Ray. Run: pip install "eventpregel[ray]"') from error

from eventpregel.integrations.ray.executor import RayExecutor

__all__ = ["RayExecutor"]

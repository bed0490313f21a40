"""Runs nodes on a Ray cluster, while the driver alone appends to the log.

- `executor` decides what runs where; `shipping` packs what a task needs; `dispatch` sees one task
  through, from Ray's queue to its end.
- `worker` runs the node with the engine's own `Attempt`, on the stand-ins in `proxies`.
- What a node asks of its run goes through the `relay` to a `service` on the driver, in the forms
  that `wire` defines.
"""

try:
    import ray  # noqa: F401
except ImportError as error:
    raise ImportError('RayExecutor needs Ray. Run: pip install "eventpregel[ray]"') from error

from eventpregel.integrations.ray.executor import RayExecutor

__all__ = ["RayExecutor"]

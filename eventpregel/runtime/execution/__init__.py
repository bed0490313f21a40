"""What a run does: `lifecycle`, then `supersteps`, `task` and `node`, each calling the next.

Nothing else in the runtime imports this package. Its functions are flows (see `drivers.flows`), so
each serves `invoke` and `ainvoke` alike.
"""

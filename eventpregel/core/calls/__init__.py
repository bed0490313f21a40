"""The rules for calls to the outside world, with no I/O.

A call takes three steps: `matcher` finds its own record, `evidence` collects the other records that
bear on it, and `decision` says whether it is served, made or asked about. `invalidation` says what
a failed attempt forgets. The other modules each hold one rule or index that these use.

Nothing here runs user code. The caller holds the thread's lock.
"""

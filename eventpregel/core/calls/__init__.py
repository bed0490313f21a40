"""The rules for calls to the outside world, with no I/O.

`identity` says whether two calls are the same, `matcher` finds a call's records, `decision` says
whether it is served, made or asked about, and `invalidation` what a failed attempt forgets.
"""

"""What is held while a graph runs: a `Run`, its tasks' `Attempt`s, and the `Scope`s in those.

None of it is stored. What must outlive the process is an event, and so is in the projection.
"""

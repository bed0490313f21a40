"""Runs that outlive their caller: accepted into the log, and finished by any process that works.

`manager` has the public classes. `accepting` decides whether a run may join its thread's queue, and
`withholding` what of it stays out of the log. `worker` takes runs from the queues, and `following`
streams one. A stream is read from the log (`logged_chunks`), so that any process can serve it from
any offset; only what is never logged, such as a model's tokens, comes from memory (`live`).
"""

from eventpregel.runs.following import Part
from eventpregel.runs.manager import RunHandle, RunResult, Runs

__all__ = ["Part", "RunHandle", "RunResult", "Runs"]

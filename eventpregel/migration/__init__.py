"""Upgrading a graph while threads are in flight.

`plan` works out, with no I/O, the events that bring one thread up to today's graph and the problems
that would remain. `check` is the plan of a migration that changes nothing. `rehearsal` then runs
the interrupted nodes as far as they had got, which shows a question or a call that has changed.
"""

from eventpregel.migration.report import MigrationReport
from eventpregel.migration.threads import check, migrate

__all__ = ["MigrationReport", "check", "migrate"]

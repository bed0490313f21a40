"""How long to wait for a database that is locked or away.

Usually that is the log's `timeout`. But a run that was interrupted still has its ending to write,
and whoever pressed Ctrl-C should not sit that timeout out. So such a run marks its lease as
hurried, and work that only hurried runs need is given up soon. The thread is then left as after a
crash, which is safe: any prefix of it is a state.
"""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Final, TypeVar

from eventpregel.log.database import Lease

T = TypeVar("T")

GRACE: Final = 2.0
"""Seconds that a hurried run still waits, so that ordinary contention does not cost its ending."""

_work: Final[ContextVar[tuple[Sequence[Lease], float]]] = ContextVar("eventpregel_work")


def on_behalf_of(leases: Sequence[Lease], work: Callable[..., T], *args: object) -> T:
    """Do work that only the holders of these leases wait for."""
    context = copy_context()  # Unlike a reset, this cannot be cut short by Ctrl-C.
    context.run(_work.set, (leases, time.monotonic()))
    return context.run(work, *args)


def has_run_out() -> bool:
    leases, began = _work.get(((), 0.0))
    is_hurried = bool(leases) and all(lease.is_hurried for lease in leases)
    return is_hurried and time.monotonic() > began + GRACE

"""Says what happened, what changed and why. It only reads the log, and needs no graph."""

from eventpregel.audit.causes import Cause, Explanation, why
from eventpregel.audit.comparing import Change, StateDiff, diff
from eventpregel.audit.threads import OpenQuestion, ThreadStatus, status

__all__ = [
    "Cause",
    "Change",
    "Explanation",
    "OpenQuestion",
    "StateDiff",
    "ThreadStatus",
    "diff",
    "status",
    "why",
]

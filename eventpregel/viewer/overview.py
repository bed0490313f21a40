"""What the overview says about a thread. It takes no scan of the thread's events."""

from typing import Any

from eventpregel.audit.threads import status
from eventpregel.log.eventlog import EventLog


def standing(log: EventLog, thread: str) -> dict[str, Any]:
    found = status(log, thread)
    return {
        "status": found.status,
        "at": found.at,
        "error": found.error,
        "waiting": [
            {"id": asked.id, "node": asked.node, "summary": asked.summary}
            for asked in found.waiting
        ],
        "parent": found.forked_from and found.forked_from[0],
        "experiment": found.experiment,
    }

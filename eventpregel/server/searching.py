"""Finding threads by metadata and status, in the log's query tables."""

import json
from collections.abc import Mapping
from typing import Any, Final

from eventpregel.log.eventlog import EventLog
from eventpregel.query.values import as_json
from eventpregel.server.bodies import ThreadFilter, ThreadSearch, ThreadStatus

STATUSES: Final[Mapping[Any, ThreadStatus]] = {
    **dict.fromkeys((None, "done", "cancelled"), "idle"),
    **dict.fromkeys(("failed", "crashed", "damaged"), "error"),
    "running": "busy",
    "paused": "interrupted",
}

_CASES: Final = " ".join(f"WHEN '{ours}' THEN '{to}'" for ours, to in STATUSES.items() if ours)

# A thread may have only a queue so far, or have been run with no server.
_THREADS: Final = f"""(
SELECT q.thread AS thread_id, q.metadata, q.first_at AS created_at,
    max(q.last_at, coalesce(t.last_at, '')) AS updated_at,
    iif(q.unfinished, 'busy', CASE t.status {_CASES} ELSE 'idle' END) AS status
FROM queues q LEFT JOIN threads t USING (thread)
UNION ALL
SELECT thread, '{{}}', first_at, last_at, CASE status {_CASES} END
FROM threads WHERE thread NOT IN (SELECT thread FROM queues))"""

_HAS: Final = """EXISTS (SELECT 1 FROM json_each(metadata) mine, json_each(?) theirs
WHERE mine.key = theirs.key AND mine.type = theirs.type AND mine.value IS theirs.value)"""

_MOST_KEYS: Final = 100


def _matching(asked: ThreadFilter, scope: Mapping[str, str]) -> tuple[str, list[Any]]:
    if len(asked.metadata) > _MOST_KEYS:
        raise ValueError(f"A search can ask for at most {_MOST_KEYS} keys of metadata.")
    pairs = (*asked.metadata.items(), *scope.items())
    tests: list[tuple[str, Any]] = [(_HAS, {key: value}) for key, value in pairs]
    # Looking for the text first spares parsing the metadata of most threads.
    tests[:0] = [("instr(metadata, ?)", as_json(v)) for _, v in pairs if isinstance(v, str)]
    if asked.status is not None:
        tests.append(("status = ?", asked.status))
    if asked.ids is not None:
        tests.append(("thread_id IN (SELECT value FROM json_each(?))", json.dumps(asked.ids)))
    where = " AND ".join(test for test, _ in tests) or "1"
    return f"FROM {_THREADS} WHERE {where}", [value for _, value in tests]


def find(log: EventLog, asked: ThreadSearch, scope: Mapping[str, str]) -> list[str]:
    matching, values = _matching(asked, scope)
    order = f"ORDER BY {asked.sort_by} {asked.sort_order}, thread_id LIMIT ? OFFSET ?"
    # With the sort key among the columns, SQLite reads an index in order and stops early.
    rows = log.query(
        f"SELECT thread_id, {asked.sort_by} {matching} {order}",
        [*values, asked.limit, asked.offset],
    )
    return [row["thread_id"] for row in rows]


def count(log: EventLog, asked: ThreadFilter, scope: Mapping[str, str]) -> int:
    matching, values = _matching(asked, scope)
    return int(log.query(f"SELECT count(*) AS found {matching}", values)[0]["found"])

"""Finding threads by metadata and status, in the log's query tables."""

from collections.abc import Mapping
from typing import Any, Final

from eventpregel.core.values.plain import plain
from eventpregel.log.eventlog import EventLog
from eventpregel.query.reading import Test, all_of, among
from eventpregel.query.values import as_json
from eventpregel.server.bodies import ThreadFilter, ThreadSearch, ThreadStatus
from eventpregel.server.shapes import CODEC

STATUSES: Final[Mapping[Any, ThreadStatus]] = {
    **dict.fromkeys((None, "done", "cancelled"), "idle"),
    **dict.fromkeys(("failed", "crashed", "damaged"), "error"),
    "running": "busy",
    "paused": "interrupted",
}

_CASES: Final = " ".join(f"WHEN '{ours}' THEN '{to}'" for ours, to in STATUSES.items() if ours)

_SERVED: Final = f"""SELECT q.thread AS thread_id, q.metadata, q.first_at AS created_at,
    max(q.last_at, coalesce(t.last_at, '')) AS updated_at,
    iif(q.unfinished, 'busy', CASE t.status {_CASES} ELSE 'idle' END) AS status
FROM queues q LEFT JOIN threads t USING (thread)"""

_NEVER_SERVED: Final = f"""SELECT thread AS thread_id, '{{}}' AS metadata, first_at AS created_at,
    last_at AS updated_at, CASE status {_CASES} END AS status
FROM threads WHERE thread NOT IN (SELECT thread FROM queues)"""

_HAS: Final = """EXISTS (SELECT 1 FROM json_each(metadata) mine, json_each(?) theirs
WHERE mine.key = theirs.key AND mine.type = theirs.type AND mine.value IS theirs.value)"""

_MOST_KEYS: Final = 100


def having(metadata: Mapping[str, Any]) -> Test:
    """The test that a row's `metadata` has these keys and values."""
    # Looking for the text first spares parsing the metadata of most threads.
    quick = [("instr(metadata, ?)", [as_json(v)]) for v in metadata.values() if isinstance(v, str)]
    return all_of(*quick, *((_HAS, [{key: value}]) for key, value in metadata.items()))


def _matching(asked: ThreadFilter, scope: Mapping[str, str]) -> tuple[list[str], list[Any]]:
    if len(asked.metadata) > _MOST_KEYS:
        raise ValueError(f"A search can ask for at most {_MOST_KEYS} keys of metadata.")
    tests = [having(plain(CODEC.encode(asked.metadata))), having(scope)]  # as the tables spell it
    if asked.status is not None:
        tests.append(("status = ?", [asked.status]))
    if asked.ids is not None:
        tests.append(among("thread_id", asked.ids))
    where, values = all_of(*tests)
    sources = [_SERVED] if asked.metadata or scope else [_SERVED, _NEVER_SERVED]
    return [f"SELECT * FROM ({each}) WHERE {where}" for each in sources], [*values] * len(sources)


def find(log: EventLog, asked: ThreadSearch, scope: Mapping[str, str]) -> list[str]:
    queries, values = _matching(asked, scope)
    # Each has a limit of its own, so that SQLite reads an index in order and stops early.
    end = asked.offset + asked.limit
    order = f"ORDER BY {asked.sort_by} {asked.sort_order}, thread_id"
    both = " UNION ALL ".join(f"SELECT * FROM ({query} {order} LIMIT {end})" for query in queries)
    page = f"{both} {order} LIMIT {asked.limit} OFFSET {asked.offset}"
    return [row["thread_id"] for row in log.query(page, values, archived=False)]


def count(log: EventLog, asked: ThreadFilter, scope: Mapping[str, str]) -> int:
    queries, values = _matching(asked, scope)
    both = " UNION ALL ".join(queries)
    [row] = log.query(f"SELECT count(*) AS found FROM ({both})", values, archived=False)
    return int(row["found"])

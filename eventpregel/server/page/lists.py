"""The overview and the inbox, a page at a time, from the query tables.

Every query, whether for rows or for a count, starts from the threads that the caller may see.
"""

from collections.abc import Callable
from typing import Annotated, Any, Final

from pydantic import Field

from eventpregel.query.reading import Reader, Test, all_of, among
from eventpregel.query.rows import iso_time
from eventpregel.query.searching import phrase_of
from eventpregel.runs.live import lengthy
from eventpregel.server import bodies, searching
from eventpregel.server.endpoints import Call
from eventpregel.server.page.state import state_of

ROWS: Final = 200
_RELATIVES: Final = 50

_URGENCY: Final = "damaged crashed failed paused running cancelled done"
_TOKENS: Final = """(SELECT coalesce(sum(tokens), 0) FROM main.calls
WHERE calls.thread = t.thread AND origin != 'reused')"""
_ORDERS: Final = {  # What to sort by, and whether the greatest comes first.
    "name": ("thread", False),
    "status": (f"instr('{_URGENCY}', status)", False),
    "age": ("last_at", True),
    "events": ("offset", True),
    "tokens": (_TOKENS, True),
}
_NAMED: Final = "instr(lower(thread), lower(?))"
_FOUND: Final = """SELECT thread, count(*) AS matches, min(offset) AS first FROM texts
WHERE id IN (SELECT rowid FROM words WHERE words MATCH ?) GROUP BY thread"""

# The summary of what LangChain's middleware asks would be used up before it named a tool.
_CALL: Final = "json_extract({0}.value, '$.name') || ' ' || json_extract({0}.value, '$.args')"
_TOOL_CALLS: Final = f"""substr(iif(json_extract(value, '$.type') = 'tool_approval',
    {_CALL.format("waiting")},
    (SELECT group_concat({_CALL.format("call")}, ', ')
        FROM json_each(waiting.value, '$.action_requests') call WHERE call.type = 'object')
), 1, 400)"""

Text = Annotated[str, Field(max_length=1000)]


class Listing(bodies.Body):
    q: Text = ""
    start: bodies.Offset = 0


class Overview(Listing):
    status: Text = ""
    experiments: str = ""
    sort: str = "age"


class _Rows:
    """The rows of a table that belong to the caller's threads and pass some tests."""

    def __init__(self, call: Call, table: str, *tests: Test) -> None:
        if call.caller.scope:
            where, values = searching.having(call.caller.scope)
            tests = (f"thread IN (SELECT thread FROM queues WHERE {where})", values), *tests
        self.table, (self.where, self.values) = table, all_of(*tests)

    def select(self, reader: Reader, columns: str, rest: str = "") -> list[dict[str, Any]]:
        query = f"SELECT {columns} FROM {self.table} WHERE {self.where} {rest}"
        return list(reader.select(query, self.values).dicts())

    def count(self, reader: Reader) -> int:
        return int(self.select(reader, "count(*) AS found")[0]["found"])


async def _listed(call: Call, use: Callable[[Reader], dict[str, Any]]) -> dict[str, Any]:
    def with_badge(reader: Reader) -> dict[str, Any]:
        return use(reader) | {"questions": _Rows(call, "waiting").count(reader), "step": ROWS}

    tables = state_of(call).tables
    found = await lengthy(tables.read, with_badge)
    return found or {"building": True, "read": None if call.caller.scope else tables.progress}


async def overview(call: Call) -> Any:
    asked = await call.body(Overview)
    return await _listed(call, lambda reader: _overview(call, reader, asked))


def _overview(call: Call, reader: Reader, asked: Overview) -> dict[str, Any]:
    tests: list[Test] = []
    if text := asked.q.strip():
        found = f"thread IN (SELECT thread FROM ({_FOUND}))"
        phrase = phrase_of(text)
        tests.append((f"({_NAMED} OR {found})", [text, phrase]) if phrase else (_NAMED, [text]))
    if asked.experiments == "hide":
        tests.append(("NOT experiment", []))
    groups = _Rows(call, "threads", *tests).select(reader, "status, count(*) n", "GROUP BY status")
    counts = {group["status"]: group["n"] for group in groups}
    if asked.status:
        tests.append(("status = ?", [asked.status]))
    key, descends = _ORDERS.get(asked.sort.removeprefix("-"), _ORDERS["age"])
    way = "DESC" if descends != asked.sort.startswith("-") else "ASC"
    order = f"ORDER BY {key} {way}, thread LIMIT {ROWS} OFFSET {asked.start}"
    page = _Rows(call, "threads t", *tests).select(reader, "thread", order)
    experiments = _Rows(call, "threads", ("experiment", [])).select(reader, "1", "LIMIT 1")
    return {
        "rows": _described(call, reader, [row["thread"] for row in page], text),
        "total": counts.get(asked.status, 0) if asked.status else sum(counts.values()),
        "counts": list(counts.items()),
        "experiments": bool(experiments),
    }


def _described(call: Call, reader: Reader, names: list[str], text: str) -> list[dict[str, Any]]:
    test, values = among("thread", names)
    columns = f"""thread AS id, status, last_at AS at, offset + 1 AS count, error, parent,
        experiment, {_TOKENS} AS tokens"""
    found = reader.select(f"SELECT {columns} FROM threads t WHERE {test}", values).dicts()
    rows: dict[str, dict[str, Any]] = {row["id"]: row | {"waiting": []} for row in found}
    asking = f"SELECT thread, node, summary FROM main.waiting WHERE {test} ORDER BY position"
    for name, node, summary in reader.select(asking, values).rows:
        rows[name]["waiting"].append({"node": node, "summary": summary})
    if phrase := phrase_of(text):
        hits = reader.select(f"SELECT * FROM ({_FOUND}) WHERE {test}", [phrase, *values])
        for name, matches, first in hits.rows:
            rows[name] |= {"matches": matches, "first": first}
    parents = _Rows(call, "threads", among("thread", (row["parent"] for row in rows.values())))
    seen = {row["thread"] for row in parents.select(reader, "thread")}
    for row in rows.values():
        row["at"], row["experiment"] = row["at"] and iso_time(row["at"]), bool(row["experiment"])
        row["parent"] = row["parent"] if row["parent"] in seen else None
        row["error"] = state_of(call).error_of(row["status"], row["error"])
    return [rows[name] for name in names]


async def inbox(call: Call) -> Any:
    asked = await call.body(Listing)
    text = asked.q.strip()
    holds = "instr(lower(thread || ' ' || node || ' ' || value), lower(?))"
    waiting = _Rows(call, "waiting", *([(holds, [text])] if text else []))

    def page(reader: Reader) -> dict[str, Any]:
        order = f"ORDER BY asked_at, thread, position LIMIT {ROWS} OFFSET {asked.start}"
        columns = f"thread, id, node, summary, asked_at AS at, {_TOOL_CALLS} AS calls"
        rows = waiting.select(reader, columns, order)
        rows = [row | {"at": row["at"] and iso_time(row["at"])} for row in rows]
        return {"rows": rows, "total": waiting.count(reader)}

    return await _listed(call, page)


def forks_of(call: Call, reader: Reader, names: list[str]) -> list[tuple[str, int]]:
    """The nearest threads that descend from these, each after its parent, with its events."""
    found: dict[str, int] = {}
    parents = names
    while parents and len(found) < _RELATIVES:
        forks = _Rows(call, "threads", among("parent", parents))
        rest = f"ORDER BY first_at DESC LIMIT {_RELATIVES - len(found)}"
        rows = forks.select(reader, "thread, offset", rest)
        parents = [row["thread"] for row in rows if row["thread"] not in (*names, *found)]
        found |= {row["thread"]: row["offset"] + 1 for row in rows if row["thread"] in parents}
    return list(found.items())

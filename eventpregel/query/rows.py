"""What each event adds to the tables.

A row belongs to the thread that holds its event, so what a fork inherits is counted once. Rows that
a later event will finish are read back from the tables, which makes it all the same where a thread
was left off.
"""

import json
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import datetime
from typing import Any, Final, TypeAlias

from eventpregel.audit import summaries
from eventpregel.audit.threads import last_error, logged_standing, next_nodes
from eventpregel.audit.usage import spent
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.projection import Frame, Projection
from eventpregel.core.values.plain import brief, plain
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.log.database import Row
from eventpregel.log.event import resolve
from eventpregel.log.repository import ThreadRepository
from eventpregel.query import words
from eventpregel.query.schema import INSERTS, TABLES
from eventpregel.query.values import Value, as_json, cell, shortened, values_of

Record: TypeAlias = dict[str, Any]

_BLANK: Final[dict[str, Record]] = {
    table: dict.fromkeys(columns) for table, columns in TABLES.items()
}


def sql_time(at: str) -> str:
    """As SQLite's `datetime` writes a time, since SQL compares the two as text."""
    return f"{at[:10]} {at[11:26]}"


def iso_time(at: str) -> str:
    """The inverse of `sql_time`."""
    return f"{at[:10]}T{at[11:]}+00:00"


class ThreadRows:
    """One thread's rows. `add` takes the events that follow them, and `save` writes the outcome."""

    def __init__(
        self, connection: sqlite3.Connection, repository: ThreadRepository, name: str
    ) -> None:
        self._connection, self._repository, self._name = connection, repository, name
        self._changed: dict[str, dict[Any, Record]] = {table: {} for table in TABLES}
        self._texts: list[tuple[Any, ...]] = []
        self._run: Record | None = None
        self._calls: dict[str, Record] = {}  # those with no outcome yet, by idempotency key
        self._questions: dict[str, Record] = {}  # those with no answer yet
        self._inherited: dict[str, str] = {}  # when questions with no such row were asked
        known = next(self._load("threads"), None)
        self.thread = known or _BLANK["threads"] | {"thread": name, "offset": -1, "experiment": 0}
        self._metadata = json.loads(self.thread["metadata"] or "{}")
        if known:
            self._run = next(self._load("runs", "ORDER BY offset DESC LIMIT 1"), None)
            unended = self._load("calls", "AND (outcome IS NULL OR outcome = 'suspended')")
            self._calls = {call["idempotency_key"]: call for call in unended}
            unanswered = self._load("questions", "AND status != 'answered'")
            self._questions = {question["id"]: question for question in unanswered}

    def _load(self, table: str, more: str = "") -> Iterator[Record]:
        query = f"SELECT * FROM {table} WHERE thread = ? {more}"
        rows = self._connection.execute(query, (self._name,)).fetchall()
        return (dict(zip(TABLES[table], row, strict=True)) for row in rows)

    def _new(self, table: str, body: ev.Body, position: int = 0, /, **cells: Any) -> Record:
        """A row for the event in hand, which fills in where and when it was."""
        row, thread = _BLANK[table].copy(), self.thread
        row |= {"thread": self._name, "offset": thread["offset"]}
        row["experiment"] = thread["experiment"]
        if "at" in row:
            row["at"] = thread["last_at"]
        if "run" in row:
            is_running = self._run and self._run["outcome"] is None
            row["run"] = self._run["offset"] if self._run and is_running else None
            row |= {
                name: getattr(body, name, None) for name in ("ns", "task", "node") if name in row
            }
        if "position" in row:
            row["position"] = position
        return self._change(table, row, **cells)

    def _change(self, table: str, row: Record, **cells: Any) -> Record:
        row |= cells
        self._changed[table][row["offset"], row.get("position")] = row
        return row

    def add(self, row: Row, body: ev.Body, after: Projection) -> None:
        thread = self.thread
        thread["offset"], thread["hash"] = row.offset, row.hash
        # A migration is no sign of life, or each deploy would put off the deletion of old threads.
        if not (row.offset and isinstance(body, ev.GraphDeclared | ev.GraphMigrated)):
            thread["last_at"] = sql_time(row.at)
        if not row.offset:
            thread["first_at"] = thread["last_at"]
            self._add_text(body, [self._name])
        if type(body) is ev.VersionsBumped:
            changes = {key: change for key, (_, change) in body.channels.items()}
            self._add_text(body, _changed_state(changes, after.frames[body.ns]))
        elif type(body) is ev.GraphMigrated:
            self._add_text(body, [*_migrated_state(body, after), *_said(body, [])])
        elif type(body) is not ev.StepPlanned:
            thread["experiment"] = after.is_experiment
            values = values_of(body, resolve(body, after))
            self._add_rows(body, values, after)
            if getattr(body, "node", None) != START:  # That only writes the input again.
                self._add_text(body, _said(body, values))

    def _add_rows(self, body: ev.Body, values: list[Value], after: Projection) -> None:
        offset = after.offset
        match body:
            case ev.RunStarted(ns=""):
                self._run_started(body, values, after)
            case ev.RunEnded(ns=""):
                self._run_ended(body.status, body.error)
            case ev.EffectStarted():
                self._call_started(body, values[0])
            case ev.EffectFinished():
                self._call_finished(body, values, after)
            case ev.InterruptRaised(id=str(asked)) if asked not in self._questions:
                self._inherited.pop(asked, None)
                about = {"id": asked, "asked_at": self.thread["last_at"]}
                value = values[0].cell(offset)
                self._questions[asked] = self._new("questions", body, value=value, **about)
            case ev.InterruptAnswered():
                self._answered(body, values[0], after)
            case ev.WritesRejected():
                self._rejected(body)
            case ev.Branched():
                self._branched(body, after)
            case ev.StateEdited():
                self._run_ended("crashed")
        for position, write in enumerate(values):
            if write.key is not None:
                about = {"node": write.node, "key": write.key, "rejected": False}
                self._new("writes", body, position, value=write.cell(offset, position), **about)

    def _run_started(self, body: ev.RunStarted, values: list[Value], after: Projection) -> None:
        self._run_ended("crashed")
        self._metadata |= (metadata := plain(dict(body.metadata)))
        self._run = self._new(
            "runs",
            body,
            graph=after.graphs[body.graph].outline["name"],
            mode=body.mode,
            actor=summaries.actor_of(body),
            metadata=as_json(metadata),
            input=values[0].cell(after.offset) if body.mode == "input" else None,
        )

    def _run_ended(self, outcome: str, error: Tree = None) -> None:
        if self._run is not None and self._run["outcome"] is None:
            self._change("runs", self._run, outcome=outcome, error=_error(error))
            if outcome != "crashed":
                start, end = map(datetime.fromisoformat, (self._run["at"], self.thread["last_at"]))
                self._run["duration_ms"] = round((end - start).total_seconds() * 1000, 3)

    def _call_started(self, body: ev.EffectStarted, args: Value) -> None:
        """A call that is taken up again after a crash or a pause is the same call."""
        if earlier := self._calls.get(body.idempotency_key):
            self._change("calls", earlier, outcome=None, starts=earlier["starts"] + 1)
            return
        self._calls[body.idempotency_key] = self._new(
            "calls",
            body,
            name=body.name,
            call=body.call,
            idempotency_key=body.idempotency_key,
            read_only=body.read_only,
            starts=1,
            origin="live",
            supplied=False,
            args=args.cell(self.thread["offset"], is_args=True),
        )

    def _call_finished(
        self, body: ev.EffectFinished, values: list[Value], after: Projection
    ) -> None:
        record = after.frames[body.ns].tasks[body.task].effects[body.call]
        call = self._calls.pop(record.idempotency_key, None)
        if call is None:  # It started before a fork or a rewind, or its result is being replaced.
            about = {"idempotency_key": record.idempotency_key, "read_only": record.read_only}
            about |= {"name": body.name, "call": body.call, "starts": 0}
            call = self._new("calls", body, args=cell(plain(record.args)), **about)
        is_supplied = body.origin in ("answered", "replaced")
        by = self._run["actor"] if self._run and body.origin == "answered" else None
        self._change(
            "calls",
            call,
            outcome=body.outcome,
            duration_ms=float(body.ms),
            result=values[0].cell(after.offset) if values else None,
            error=_error(body.error),
            origin=body.origin,
            supplied=is_supplied,
            supplied_by=(summaries.actor_of(body) or by) if is_supplied else None,
        )
        if body.outcome == "suspended":
            self._calls[record.idempotency_key] = call
        elif usage := spent(body, after):
            call |= usage._asdict()
            call["tokens"] = None if usage.input_tokens is None else usage.tokens

    def _answered(self, body: ev.InterruptAnswered, answer: Value, after: Projection) -> None:
        question = self._questions.pop(body.id, None)
        if question is None:  # It was asked before a fork or a rewind.
            value = after.frames[body.ns].tasks[body.task].questions[body.id].value
            about = {"id": body.id, "asked_at": self._asked_at(body.id, after)}
            question = self._new("questions", body, value=cell(plain(value)), **about)
        self._change(
            "questions",
            question,
            status="answered",
            answer=answer.cell(after.offset),
            actor=summaries.actor_of(body),
            answered_at=self.thread["last_at"],
            answered_offset=after.offset,
        )

    def _asked_at(self, question: str, now: Projection) -> Any:
        if question in self._questions:
            return self._questions[question]["asked_at"]
        if question not in self._inherited:  # Look once for all that are open, however many.
            wanted = {question, *(each.question.id for each in now.waiting(now.root))}
            self._inherited |= _times_asked(self._repository, now, wanted - {*self._questions})
        return self._inherited.get(question)

    def _rejected(self, body: ev.WritesRejected) -> None:
        self._flush()
        # Each task's last writes. With no task, they are those of the command that began the run.
        self._connection.execute(
            """UPDATE writes SET rejected = 1 WHERE thread = :thread AND offset IN (
                SELECT max(offset) FROM writes WHERE thread = :thread AND CASE :tasks
                    WHEN '[]' THEN offset = :run ELSE task IN (SELECT value FROM json_each(:tasks))
                END GROUP BY task
            )""",
            {
                "thread": self._name,
                "tasks": as_json(body.tasks),
                "run": self._run and self._run["offset"],
            },
        )

    def _branched(self, body: ev.Branched, after: Projection) -> None:
        self._run_ended("crashed")
        self._inherited.clear()
        while self._calls:
            self._change("calls", self._calls.popitem()[1], outcome="unknown")
        if not after.offset:
            self.thread |= {"parent": body.source, "parent_offset": body.source_offset}
            self._metadata = plain({**after.root.metadata, **body.metadata})

    def _add_text(self, body: ev.Body, lines: list[str]) -> None:
        if text := "\n".join(filter(None, lines)):
            place = self._name, self.thread["offset"], body.kind, getattr(body, "node", None)
            self._texts.append((*place, text))

    def note_standing(self, now: Projection) -> None:
        """Say where the thread stands after the last event that was added."""
        thread, waiting = self.thread, self._changed["waiting"]
        for position, (frame, task, question) in enumerate(now.waiting(now.root)):
            schema = question.response_schema
            waiting[question.id] = {
                "thread": self._name,
                "position": position,
                "id": question.id,
                "ns": frame.ns,
                "node": task.node,
                "asked_at": self._asked_at(question.id, now),
                "confirmation": question.is_confirmation,
                "experiment": now.is_experiment,
                "summary": brief(question.value, 400),
                "response_schema": None if schema is None else as_json(plain(schema)),
                "value": cell(plain(question.value)),
            }
        for asked, row in self._questions.items():
            if row["status"] != (status := "open" if asked in waiting else "dropped"):
                self._change("questions", row, status=status)
        thread["status"] = standing = logged_standing(now)
        since = thread["last_at"] if standing == "paused" else None
        since = min(filter(None, (row["asked_at"] for row in waiting.values())), default=since)
        thread["waiting_since"] = since and max(since, thread["first_at"])  # A fork waits anew.
        thread["graph"] = now.graphs[now.root.graph].outline["name"] if now.root.graph else None
        thread["next"] = as_json(next_nodes(now.root))
        thread["error"] = last_error(self._repository, now) if standing == "failed" else None

    def note_damage(self, fault: str) -> None:
        self.thread |= {"status": "damaged", "error": fault, "waiting_since": None}
        self._changed["waiting"].clear()
        for row in self._questions.values():
            self._change("questions", row, status=row["status"] or "open")

    def save(self) -> None:
        self.thread["metadata"] = as_json(self._metadata)
        self._changed["threads"][None] = self.thread
        self._connection.execute("DELETE FROM waiting WHERE thread = ?", (self._name,))
        self._flush()

    def _flush(self) -> None:
        with closing(self._connection.cursor()) as cursor:
            for table, rows in self._changed.items():
                if rows:
                    cursor.executemany(INSERTS[table], [[*row.values()] for row in rows.values()])
                    rows.clear()
            for text in self._texts:
                cursor.execute("INSERT INTO texts VALUES (NULL, ?, ?, ?, ?, ?)", text)
                entry = cursor.lastrowid, words.indexed(text[-1])
                cursor.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", entry)
            self._texts.clear()


def _times_asked(repository: ThreadRepository, now: Projection, ids: set[str]) -> dict[str, str]:
    """When each question was last shown, in the history that led to `now`."""
    found: dict[str, str] = {}
    for segment in repository.lineage(now.thread, now.offset):
        for row in repository.database.read(*segment, kind=ev.InterruptRaised.kind, reverse=True):
            if (asked := getattr(repository.body(row), "id", "")) in ids:
                found.setdefault(asked, sql_time(row.at))
            if len(found) == len(ids):
                return found
    return found


def _error(tree: Tree) -> str | None:
    return summaries.error(tree, sys.maxsize) if tree else None


def _said(body: ev.Body, values: list[Value]) -> list[str]:
    """What a search can find in an event."""
    lines: list[str] = []
    for value in values:
        words.add_lines(lines, value.news(), f"{value.key}: " if value.key else "")
    if metadata := getattr(body, "metadata", None):
        words.add_lines(lines, plain(dict(metadata)))
    return [*lines, _error(getattr(body, "error", None)) or ""]


def _changed_state(changes: Mapping[str, Any], frame: Frame) -> list[str]:
    """What a reducer or a migration has put in the state, and no write holds."""
    lines: list[str] = []
    for key, change in changes.items():
        if type(change) is list and not all(map(_is_from_a_write, change)):
            words.add_lines(lines, shortened(frame.values.get(key), change), f"{key}: ")
    return lines


def _migrated_state(body: ev.GraphMigrated, after: Projection) -> Iterator[str]:
    for entry in body.frames:
        if frame := after.frames.get(entry.get("to", entry["ns"])):
            yield from _changed_state(entry.get("values", ev.EMPTY), frame)


def _is_from_a_write(op: list[Any]) -> bool:
    return op[0] == "remove" or (type(op[-1]) is dict and op[-1].get(TAG) == "write")

"""A thread's events, filtered and read as they go, and as they come."""

from collections.abc import Collection, Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, cast

import attrs

from eventpregel.audit.summaries import actor_of, summary
from eventpregel.audit.text import path
from eventpregel.core import events as ev
from eventpregel.core.values.plain import brief, plain
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.database import Progress, Row
from eventpregel.log.event import Event, resolve
from eventpregel.log.repository import CachedProjection, ThreadRepository

_ENVELOPE: Final = ("thread", "offset", "kind", "at", "hash", "actor")
_PLAIN: Final = cast(Codec, SimpleNamespace(decode=plain, decode_error=plain))


class Entry(NamedTuple):
    """An event, with its fields as whole trees."""

    row: Row
    body: ev.Body
    fields: dict[str, Tree]

    @property
    def where(self) -> str:
        return path(self.fields.get("ns"), self.fields.get("node"))

    def summary(self, width: int) -> str:
        said = summary(self.body, self.fields, width)
        if "question" in self.fields:
            return f"{said} to {brief(self.fields['question'], width)}"
        return said

    def to_json(self, *, full: bool) -> dict[str, Any]:
        """Unless `full`, a barrier comes without its new values: each may be a whole chat."""
        fields = self.fields
        if not full and type(self.body) is ev.VersionsBumped:
            fields = {name: v for name, v in fields.items() if name not in ("values", "saved")}
        asked = {"question": plain(fields["question"])} if "question" in fields else {}
        row = self.row
        event = Event(row.thread, row.offset, row.kind, row.at, row.hash, fields, _PLAIN)
        return {name: getattr(event, name) for name in _ENVELOPE} | event.fields | asked


@attrs.frozen
class Filter:
    """An event must pass every test that is given, by matching any of that test's values."""

    kinds: Collection[str] = ()
    nodes: Collection[str] = ()
    actors: Collection[str] = ()
    effects: Collection[str] = ()
    since: datetime | None = None
    until: datetime | None = None

    def accepts(self, row: Row, body: ev.Body) -> bool:
        return (
            (not self.kinds or body.kind in self.kinds)
            and (not self.nodes or any(name in self.nodes for name in _nodes(body)))
            and (not self.actors or actor_of(body) in self.actors)
            and (not self.effects or _effect(body) in self.effects)
            and (self.since is None or datetime.fromisoformat(row.at) >= self.since)
            and (self.until is None or datetime.fromisoformat(row.at) <= self.until)
        )


def _effect(body: ev.Body) -> str | None:
    return body.name if isinstance(body, ev.EffectStarted | ev.EffectFinished) else None


def _nodes(body: ev.Body) -> list[str | None]:
    """The nodes that an event is about: its own, those it names, and those it is inside."""
    ns, node = getattr(body, "ns", ""), getattr(body, "node", None)
    return [node, path(ns, node), *path(ns).split("/"), *getattr(body, "nodes", ())]


@attrs.define
class Timeline:
    """A place in a thread. Each `read` goes on from where the last one ended."""

    repository: ThreadRepository
    thread: str
    next: int = 0
    stop: int | None = None
    filter: Filter = Filter()

    @property
    def is_finished(self) -> bool:
        return self.stop is not None and self.next > self.stop

    def read(self, progress: Progress | None = None) -> Iterator[Entry]:
        head = self.repository.database.head(self.thread)
        if head is None or self.next > head.offset or self.is_finished:
            return
        last = head.offset if self.stop is None else min(self.stop, head.offset)
        for row, body, after in self.repository.scan(self.thread, self.next, last):
            self.next = row.offset + 1
            if self.filter.accepts(row, body):
                fields = resolve(body, after)
                if self.filter.actors and type(body) is ev.InterruptAnswered:
                    # The question is no event of the actor's, so it would not be shown.
                    task = after.frames[body.ns].tasks[body.task]
                    fields["question"] = task.questions[body.id].value
                yield Entry(row, body, fields)
            if progress:
                progress(1)
            if row.offset == last:  # Cache it, so that the next read folds only what is new.
                self.repository.remember(CachedProjection(after))

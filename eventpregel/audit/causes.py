"""`why`: from a value back to the input that led to it."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

import attrs

from eventpregel.audit import summaries
from eventpregel.audit.provenance import Link, Seen, Tracer
from eventpregel.audit.text import Paint, Role, Span, fitted, moment, path, unpainted
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.errors import EventPregelError, did_you_mean
from eventpregel.core.joins import is_join, parse_join
from eventpregel.core.projection import Projection, Trigger
from eventpregel.core.values.plain import brief, plain
from eventpregel.log.checkpoints import migrations_behind
from eventpregel.log.database import Progress
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import thread_name
from eventpregel.log.repository import ThreadRepository, project, shown

DEPTH: Final = 100
WIDTH: Final = 200

_VIA: Final = {"edge": "edge from", "router": "router of", "command": "command from"}
_ROLES: Final[dict[str, Role]] = {
    ev.EffectStarted.kind: "outside",
    ev.EffectFinished.kind: "outside",
    ev.InterruptRaised.kind: "notice",
    ev.InterruptAnswered.kind: "notice",
    ev.TaskFailed.kind: "bad",
}


class UnknownKeyError(EventPregelError, LookupError):
    """The state has no such key, or no value for it at that offset."""


@attrs.frozen
class Cause:
    """One event that a value goes back to."""

    thread: str
    offset: int
    at: str
    kind: str
    ns: str
    node: str | None
    actor: str | None
    summary: str
    wrote: bool = False
    """Whether it wrote to the key."""
    triggers: list[str] = attrs.Factory(list)
    """For a task: why it ran."""
    used: list["Cause"] = attrs.Factory(list)
    """For a task: its effects, questions, answers and failed attempts, oldest first."""
    cut: bool = False
    """Whether the steps between this one and its input are left out."""


@attrs.frozen
class Explanation:
    """Why `key` had `value`, in its JSON form, at `offset`. The newest cause comes first."""

    thread: str
    offset: int
    key: str
    value: Any
    summary: str
    causes: list[Cause]

    def __str__(self) -> str:
        return "\n".join(explanation_lines(self, unpainted))


def why(
    log: EventLog,
    thread: object,
    key: str,
    at: int | None = None,
    *,
    ns: str = "",
    depth: int | None = DEPTH,
) -> Explanation:
    """Trace the value that `key` has at offset `at` (default: the head) back to the input.

    Follows the last `depth` steps before the write, or all with None, and then names the input.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth is a number of steps, 0 or more, or None for all, not {depth!r}.")
    return explain(repository_of(log), thread_name(thread), key, at, ns=ns, depth=depth)


def explain(
    repository: ThreadRepository,
    thread: str,
    key: str,
    at: int | None,
    *,
    ns: str = "",
    depth: int | None = DEPTH,
    width: int = WIDTH,
    progress: Progress | None = None,
) -> Explanation:
    now = project(repository, thread, at)
    state = shown(now, ns)
    if key not in state:
        raise _no_value(now, ns, key)
    version, links = now.frames[ns].versions.get(key), []
    if version is not None:
        tracer = Tracer(ns, key, depth, migrations_behind(repository, now))
        for _, body, after in repository.retrace(now.thread, now.offset):
            tracer.feed(body, after)
            if progress:
                progress(1)
            may_write = type(body) in (ev.VersionsBumped, ev.GraphMigrated)
            if may_write and tracer.has_found(version, after):
                break
        links = _ancestors(tracer.writers())
    causes = [_cause(link, key, width) for link in links]
    return Explanation(thread, now.offset, key, plain(state[key]), brief(state[key], width), causes)


def _no_value(now: Projection, ns: str, key: str) -> UnknownKeyError:
    keys = now.graphs[now.frames[ns].graph].outline["keys"]
    where = f"At offset {now.offset}, thread {now.thread!r}"
    if key in keys:
        return UnknownKeyError(f"{where} has no value for {key!r}. Try another offset.")
    return UnknownKeyError(f"{where} has no key {key!r}. {did_you_mean(key, keys)}")


def _ancestors(links: Sequence[Link]) -> list[Link]:
    found, stack = set(links), list(links)
    while stack:
        new = set(stack.pop().causes) - found
        found |= new
        stack += new
    return sorted(found, key=lambda link: link.event.order, reverse=True)


def _cause(link: Link, key: str, width: int) -> Cause:
    event = link.event
    if isinstance(event.body, ev.TaskWrote):  # The key first, so that a short line still shows it.
        writes = sorted(event.fields["writes"], key=lambda write: write[0] != key)
        event = event._replace(fields={**event.fields, "writes": writes})
    return attrs.evolve(
        _event(event, width),
        wrote=link.contributes,
        triggers=list(dict.fromkeys(map(_trigger, link.triggers))),
        used=[_event(seen, width) for seen in link.used],
        cut=link.cut,
    )


def _event(seen: Seen, width: int) -> Cause:
    body = seen.body
    where = getattr(body, "ns", ""), getattr(body, "node", None)
    said = summaries.actor_of(body), summaries.summary(body, seen.fields, width)
    return Cause(seen.thread, seen.offset, seen.at, body.kind, *where, *said)


def _trigger(due: Trigger) -> str:
    if due.via == "channel" and is_join(due.source):
        return "the join of " + ", ".join(parse_join(due.source).sources)
    if due.via == "channel":
        return f"a write to {due.source}"
    if due.via == "input" or due.source == START:
        return "the input"
    if not due.source:
        return "the caller's command"
    return f"a Send from {due.source}" if due.sent else f"the {_VIA[due.via]} {due.source}"


def explanation_lines(
    found: Explanation, paint: Paint, columns: int | None = None
) -> Iterator[str]:
    yield paint(found.key, "strong") + f" = {found.summary}"
    yield paint(f"in {found.thread} at offset {found.offset}; newest cause first, UTC", "faint")
    if not found.causes:
        yield ""
        yield "Nothing has written to it: this is the value that the graph declared."
    digits = max((len(str(e.offset)) for c in found.causes for e in (c, *c.used)), default=0)
    indent, thread = " " * (digits + 23), found.thread

    def line(event: Cause, subject: Span, role: Role) -> str:
        stamp = f"{event.offset:>{digits}}  {moment(event.at)}  "
        by = "" if event.actor is None else f" by {event.actor}"
        where = "" if event.thread == thread else f" (in {event.thread})"
        before: list[Span] = [(stamp, "faint"), subject]
        return fitted(
            before, (event.summary, role), [(by, "person"), (where, "faint")], paint, columns
        )

    for cause in found.causes:
        yield ""
        if cause.thread != thread:
            thread = cause.thread
            yield paint(f"Before the fork, in {thread}:", "strong")
        node = path(cause.ns, cause.node)
        yield line(cause, (node and f"{node} ", "good" if cause.wrote else "strong"), "plain")
        yield from (line(used, ("│ ", "faint"), _ROLES[used.kind]) for used in reversed(cause.used))
        if cause.triggers:
            yield indent + paint(f"└ triggered by {' and '.join(cause.triggers)}", "faint")
        if cause.cut:
            yield indent + paint("… earlier steps are left out: raise the depth", "notice")

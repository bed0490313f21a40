"""`WhatIf`: a branch that pays only for the calls that its parent did not make."""

import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import Final, NamedTuple

from eventpregel.core.digest import digest
from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, TaskFailed
from eventpregel.core.projection import Projection, Task
from eventpregel.log.ledger import Ledger, Segment
from eventpregel.log.plain import brief
from eventpregel.runtime.calls import EffectCall, Served

_FREE: Final = frozenset({"now", "random", "uuid4", "cache.get"})
"""Effects that reach nothing outside the process, and so are never refused."""

What = tuple[str, str, str | None]
"""A call's name, digest and key."""

_Place = tuple[str, str, str]
"""A branch's seed, a task, and one of its effects or subgraph calls; or "" for the whole task."""


class _Made(NamedTuple):
    what: What
    who: tuple[str, str]
    served: Served
    was_reused: bool
    stands: bool = True


Pool = dict[What, list[_Made]]


class WhatIf:
    """Pass one as `what_if=` to a run on a fork or a branch, and read its counts afterwards.

    Args:
        reuse: Serve a call from the parent's later events, if name, arguments and key are the same.
        allow_live: If false, any other call raises `LiveCallError` instead of being made.
    """

    def __init__(self, *, reuse: bool = True, allow_live: bool = True) -> None:
        self.reuse, self.allow_live = reuse, allow_live
        self.reused = 0
        self.live = 0
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<WhatIf: {self.reused} reused, {self.live} live>"


class WhatIfTap:
    """Applies a `WhatIf` to one run."""

    def __init__(self, what_if: WhatIf) -> None:
        if not isinstance(what_if, WhatIf):
            raise TypeError(f"what_if takes a WhatIf(...), not {what_if!r}.")
        self._what_if = what_if
        self._pool: Pool = {}

    def prepare(self, ledger: Ledger, lineage: list[Segment]) -> None:
        if not self._what_if.reuse:
            return
        used: list[_Made] = []
        for branch, parent in pairwise(lineage):
            if branch.start <= branch.stop:
                used += (made for made in _finished(ledger, *branch) if made.was_reused)
            # A rewind's parent is the stretch of the same thread that it left behind.
            stop = branch.start - 1 if branch.thread == parent.thread else None
            found: Pool = {}
            for made in _finished(ledger, parent.thread, parent.stop + 1, stop):
                if made.stands:
                    found.setdefault(made.what, []).append(made)
            for made in used:  # Each result stands for one call, on all the way to this branch.
                _take(found, made.what, made.who)
            self._pool = found | self._pool  # The nearest ancestor that made a call speaks for it.

    def serve(self, call: EffectCall, task: Task) -> Served | None:
        with self._what_if._lock:
            served = _take(self._pool, (call.name, call.digest, call.key), _who(task))
            self._what_if.reused += served is not None
            return served

    def admit(self, call: EffectCall) -> None:
        if call.name in _FREE:
            return
        if not self._what_if.allow_live:
            raise LiveCallError(
                f"{call.name}({brief(call.args)}) has no result to reuse, and live calls are"
                " refused. Run again with them allowed to make the call."
            )
        with self._what_if._lock:
            self._what_if.live += 1


def _who(task: Task) -> tuple[str, str]:
    return task.node, digest(task.arg)


def _take(pool: Pool, what: What, who: tuple[str, str]) -> Served | None:
    """The same task's result if there is one, so that it does not matter who asks first."""
    left = pool.get(what)
    if not left:
        return None
    return left.pop(next((at for at, made in enumerate(left) if made.who == who), 0)).served


def _finished(ledger: Ledger, thread: str, start: int, stop: int | None) -> Iterator[_Made]:
    """Every outcome, in order. One that a failed attempt threw away does not stand.

    But under a failure that a handler or a subgraph's caller went on from, all do: a branch must
    spend its attempts on the same errors to come the same way.
    """
    found: list[tuple[_Made, list[_Place]]] = []
    latest: dict[_Place, _Made] = {}
    accepted: set[_Place] = set()
    for _, body, after in ledger.scan(thread, start, stop):
        if type(body) is EffectFinished and body.outcome != "suspended":
            task = after.frames[body.ns].tasks[body.task]
            record = task.effects[body.call]
            what, served = (record.name, record.digest, record.key), record.value
            made = _Made(what, _who(task), Served(body.outcome, served), body.origin == "reused")
            found.append((made, list(_outwards(after, body.ns, body.task, body.call))))
            latest[after.seed, body.task, body.call] = made
        elif type(body) is TaskFailed:
            for call in "", *body.forget:
                latest.pop((after.seed, body.task, call), None)
                accepted.discard((after.seed, body.task, call))
            caller = after.frames[body.ns].caller
            if body.then == "handler":
                accepted.add((after.seed, body.task, ""))
            elif body.then == "raise" and caller:  # until it fails the caller too
                accepted.add((after.seed, caller[1], caller[2]))
    for made, places in found:
        stands = latest.get(places[0]) is made or not accepted.isdisjoint(places)
        yield made._replace(stands=stands)


def _outwards(thread: Projection, ns: str, task: str, call: str) -> Iterator[_Place]:
    """A call, its task, and the subgraph calls and tasks around them."""
    yield from ((thread.seed, task, call), (thread.seed, task, ""))
    if caller := thread.frames[ns].caller:
        yield from _outwards(thread, *caller[:3])

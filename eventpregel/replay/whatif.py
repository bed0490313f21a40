"""`WhatIf`: a branch that pays only for the calls that its parent did not make."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from eventpregel.core.errors import LiveCallError
from eventpregel.core.events import EffectFinished, TaskFailed
from eventpregel.core.projection import EffectRecord
from eventpregel.log.ledger import Ledger, Segment
from eventpregel.log.plain import brief
from eventpregel.runtime.journal import EffectCall, Served

_FREE: Final = frozenset({"now", "random", "uuid4", "cache.get"})
"""Effects that reach nothing outside the process, and so are never refused."""

Pool = dict[tuple[str, str], deque[Served]]


class WhatIf:
    """Pass one as `what_if=` to a run on a fork or a branch, and read its counts afterwards.

    Args:
        reuse: Serve a call from the parent's later events, if name and arguments are identical.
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
        if not self._what_if.reuse or len(lineage) < 2:
            return
        for branch, parent in pairwise(lineage):
            # A rewind's parent is the stretch of the same thread that it left behind.
            stop = branch.start - 1 if branch.thread == parent.thread else None
            found: Pool = {}
            for record, _ in _finished(ledger, parent.thread, parent.stop + 1, stop):
                outcome = Served(record.status, record.value)  # type: ignore[arg-type]
                found.setdefault((record.name, record.digest), deque()).append(outcome)
            self._pool = found | self._pool  # The nearest ancestor that made a call speaks for it.
        # Each result stands for one call, over all the runs of the branch.
        own = _finished(ledger, *lineage[0]) if lineage[0].start <= lineage[0].stop else ()
        used = Counter((r.name, r.digest) for r, event in own if event.origin == "reused")
        for key, count in used.items():
            self._pool[key] = deque(list(self._pool.get(key, ()))[count:])

    def serve(self, call: EffectCall) -> Served | None:
        with self._what_if._lock:
            results = self._pool.get((call.name, call.digest))
            if not results:
                return None
            self._what_if.reused += 1
            return results.popleft()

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


def _finished(
    ledger: Ledger, thread: str, start: int, stop: int | None
) -> Iterator[tuple[EffectRecord, EffectFinished]]:
    """The outcomes that stood: not those that a failed attempt threw away."""
    kept: dict[tuple[str, str, str], tuple[EffectRecord, EffectFinished]] = {}
    for _, body, after in ledger.scan(thread, start, stop):
        if type(body) is EffectFinished and body.outcome != "suspended":
            record = after.frames[body.ns].tasks[body.task].effects[body.call]
            kept[after.seed, body.task, body.call] = record, body
        elif type(body) is TaskFailed:
            for call in body.forget:
                kept.pop((after.seed, body.task, call), None)
    yield from kept.values()

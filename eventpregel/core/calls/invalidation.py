"""Which outcomes a failed attempt drops, so that the next one makes those calls afresh.

A call that failed is made again, unless the node went on from it: once a card has been declined and
a transfer sent instead, a retry must see the card declined again, or both would be paid.
"""

from collections.abc import Collection, Iterator

from eventpregel.core.calls.scopes import is_inside
from eventpregel.core.projection import EffectRecord, Task


def to_forget(task: Task, causes: Collection[str], scope: str = "") -> list[str]:
    """The calls within `scope` to make afresh. The errors of `causes` have failed the attempt."""
    effects, children = task.effects, task.children
    progress = _Progress(task)
    dropped = [
        (call, record.scope)
        for call, record in effects.items()
        if (record.status == "returned" and record.fresh_on_retry)
        or (record.settled and record.failed and not progress.went_on_from(record))
    ]
    dropped += [
        (call, child.scope)
        for call, child in children.items()
        if child.error is not None and progress.last < child.ended
    ]
    calls = [call for call, where in dropped if not scope or is_inside(task, where, [scope])]
    calls += (c for c in causes if c in effects or (c in children and children[c].error))
    failed = [call for call in calls if call in effects and effects[call].failed]
    return list(dict.fromkeys([*calls, *_last_failures_within(task, failed)]))


def keeps_key(task: Task, earlier: EffectRecord) -> bool:
    """Whether a call's next try has the idempotency key of this one.

    It has not if the result was dropped in order to get another. Nor has it if an equal call, taken
    for the next try of this failed one, has got through under the key.
    """
    if earlier.fresh_on_retry and earlier.status == "forgotten":
        return False
    return not earlier.failed or not any(
        other.idempotency_key == earlier.idempotency_key and other.status == "returned"
        for other in task.effects.values()
        if other is not earlier
    )


def _last_failures_within(task: Task, failed: list[str]) -> Iterator[str]:
    """Those after which a failed call changed nothing more, or else those whose error it let pass.

    Served, they would fail it for ever.
    """
    inside: dict[str, list[tuple[str, EffectRecord]]] = {}
    for call, record in task.effects.items():
        inside.setdefault(record.scope, []).append((call, record))
    pending = list(failed)
    for outer in pending:
        inner = inside.pop(outer, [])
        last = max((record.began for _, record in inner if not record.read_only), default=0)
        failures = [(call, record) for call, record in inner if record.settled and record.failed]
        found = [call for call, record in failures if record.ended > last]
        found = found or [call for call, r in failures if r.value == task.effects[outer].value]
        pending += found
        yield from found


class _Progress:
    """When the task last did what a retry cannot take back: a change, or a whole subgraph."""

    def __init__(self, task: Task) -> None:
        self._succeeded: dict[str, int] = {}
        moments: dict[str | None, int] = {}
        for record in sorted(task.effects.values(), key=lambda record: record.began):
            if not record.read_only:
                moments[_what(record)] = record.began
            if not (record.failed or record.status == "forgotten"):
                self._succeeded[_what(record)] = record.began
        moments[None] = max((child.acted for child in task.children.values()), default=0)
        # Two are enough, since at most one of them is a try of any given call.
        self._latest = sorted(moments.items(), key=lambda item: item[1])[-2:]
        self.last = self._latest[-1][1]

    def went_on_from(self, failed: EffectRecord) -> bool:
        """To another try that got through, or to something else. More failed tries do not count."""
        what = _what(failed)
        later = [moment for other, moment in self._latest if other != what]
        return max([self._succeeded.get(what, 0), *later]) > failed.ended


def _what(record: EffectRecord) -> str:
    """The same for all tries of a call. Those of a change are known by their idempotency key."""
    if record.read_only:
        return f"{record.name}/{record.key or record.digest}"
    return record.idempotency_key

"""At-most-once calls: asking a person, where one may already have been made."""

from collections.abc import Collection
from itertools import filterfalse
from typing import TYPE_CHECKING

from eventpregel.core.projection import EffectRecord, Task
from eventpregel.runtime.calls import EffectCall, Served
from eventpregel.runtime.questions import Questions
from eventpregel.runtime.signals import Paused

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


class Doubts(Questions):
    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self._doubts: dict[str, Paused] = {}
        self._served: set[str] = set()

    def tries(self, call: EffectCall) -> int:
        """How often the call has been started, in all attempts."""
        record = self.task.effects.get(call.id)
        return record.starts if record else 0

    def is_inside(self, scope: str, calls: Collection[str]) -> bool:
        """Whether `scope` lies within one of these effects."""
        while scope not in calls and ("/" in scope or scope in self.task.effects):
            scope = scope.partition("/")[0] if "/" in scope else self.task.effects[scope].scope
        return scope in calls

    def _confirm(self, call: EffectCall, record: EffectRecord | None) -> Served | None:
        """Ask before an at-most-once call that may already have been made."""
        if record is None and call.name in self._doubts:
            # The node caught it and tries again, as a retry loop of its own would.
            raise self._doubts[call.name]
        reason, earlier = "its outcome is unknown", record
        if record is None:
            reason, earlier = "it was made with other arguments", self._rival(call)
        elif record.status == "suspended":
            earlier = None
        elif record.status != "started":
            reason = "it raised an error, and may have taken effect all the same"
        if earlier is None:
            return None
        question = {
            "effect": call.name,
            "args": call.args,
            "reason": reason,
            "earlier_args": earlier.args,
            "idempotency_key": earlier.idempotency_key,
            "answer_with": "'call' to make the call, or {'result': value} to go on without it",
        }
        while True:
            try:
                answer = self.ask(f"{call.id}:{self.tries(call)}", question, bind=True)
            except Paused as doubt:
                if not self._is_aside():
                    self._doubts[call.name] = doubt
                raise
            if answer == "call":
                return None
            if type(answer) is dict and list(answer) == ["result"]:
                return Served("returned", answer["result"])

    def _rival(self, call: EffectCall) -> EffectRecord | None:
        """An earlier attempt's call of the same effect that this attempt has not come to."""
        effects = self.task.effects
        # Most are this attempt's own, and a task may make thousands.
        for other in filterfalse(self._claims(call.scope).__contains__, list(effects)):
            record = effects[other]
            if (
                record.name == call.name
                and record.status in ("started", "returned", "forgotten")
                and record.edits == self.writer.thread.edits
                and other not in self._claims(record.scope)
                and not self.is_inside(record.scope, self._served)
            ):
                return record
        return self._rival_in_subgraph(call)

    def _rival_in_subgraph(self, call: EffectCall) -> EffectRecord | None:
        """The same, in a subgraph that an earlier attempt of this task or of its callers ran."""
        for other, child in list(self.task.children.items()):
            if child.once and call.name in child.once and other not in self._claims(child.scope):
                record = EffectRecord(*child.once[call.name])
                is_served = self.is_inside(child.scope, self._served)
                if record.edits == self.writer.thread.edits and not is_served:
                    return record
        return self.run.parent.journal._rival_in_subgraph(call) if self.run.parent else None

"""Asking a person about a call that the engine may neither serve nor make.

The answer is for the call that was shown. A call whose arguments differ on every attempt never
comes again, so its answer goes unused. The next question then says what `varies`, and its answer
covers any value there.
"""

from typing import Any, Final

import attrs

from eventpregel.core.calls.decision import Ask, Call
from eventpregel.core.calls.identity import differs_only_at, logged_args, varying
from eventpregel.core.projection import Question
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.control_flow import Paused
from eventpregel.runtime.recording.interrupt_matcher import InterruptMatcher
from eventpregel.runtime.recording.protocol import CallOutcome, Position

_CHOICES: Final = "'call' to make the call, or {'result': value} to go on without it"
_VARIES: Final = (
    "it differs on every attempt, so the last answer could not be used. This one covers any value"
    " where it varies. To avoid this, take the time and chance from now() and uuid4()"
)


class Confirmations:
    """A confirmation is a question whose scope is `call:tries:scope`, so it covers one try."""

    def __init__(self, questions: InterruptMatcher) -> None:
        self._questions, self._task = questions, questions.task
        self._asked: dict[str, tuple[Call, dict[str, Any], bool]] = {}  # by the question's scope

    def confirm(self, call: Call, ask: Ask, position: Position) -> tuple[Call, CallOutcome | None]:
        """The call to make, or its pretended outcome. Pauses the task until there is an answer."""
        projection = self._questions.projection
        for question in self._unused(call):
            shown, varies = question.scope.partition(":")[0], question.value.get("varies", [])
            is_recent = question.edits == projection.edits
            if shown == call.id:  # Only a counter of its receiver can have changed.
                is_covered = is_recent or not call.is_closure
                is_covered &= differs_only_at(*_compared(question, call), [*varies, ["receiver"]])
            else:
                is_covered = is_recent and (position.in_order or "varies" in question.value)
                is_covered &= differs_only_at(*_compared(question, call), varies)
                is_covered &= self._may_be_about(question, call)
            confirmed = attrs.evolve(call, id=shown, varies=varies)
            if is_covered and question.answer != "call":
                return confirmed, CallOutcome("returned", question.answer["result"])
            # A branch takes no leave from its ancestors, which may have used it after the cut.
            if is_covered and question.answer_seed == projection.seed:
                return confirmed, None
        raise self._ask(call, ask, aside=not position.in_order)

    def _ask(self, call: Call, ask: Ask, *, aside: bool) -> Paused:
        value: dict[str, Any] = {"effect": call.name, "args": call.args, "reason": ask.reason}
        if call.receiver is not None:
            value["receiver"] = call.receiver
        if ask.earlier is not None:
            value["earlier_args"] = logged_args(ask.earlier)
            value["idempotency_key"] = ask.earlier.idempotency_key
        value["answer_with"] = _CHOICES
        scope = f"{call.id}:{self._tries(call.id)}:{call.scope}"
        self._asked[scope] = call, value, aside
        return self._questions.ask_anew(scope, value, aside)

    @property
    def has_unused_answers(self) -> bool:
        return any(self._unused(call) for call, _, _ in self._asked.values())

    def revise(self) -> list[Question]:
        """The attempt has paused. Ask again for each answer whose call never came.

        Returns the questions of those answers, which are now void.
        """
        pairs = [
            (_changes(question, call), scope, question)
            for scope, (call, _, aside) in self._asked.items()
            for question in self._unused(call)
            if question.edits == self._questions.projection.edits and question.scope != scope
            if question.alone != aside and self._may_be_about(question, call)
        ]
        # The closest pairs first, so that an answer is not taken for that of the call beside it.
        pairs.sort(key=lambda pair: (sum(path[0] == "args" for path in pair[0]), len(pair[0])))
        void: dict[str, Question] = {}
        for changes, scope, question in pairs:
            if scope not in void and question not in void.values():
                void[scope], (_, value, aside) = question, self._asked[scope]
                varies = changes + question.value.get("varies", [])
                self._questions.withdraw(scope)
                self._questions.ask_anew(
                    scope, value | {"reason": _VARIES, "varies": varies}, aside
                )
        return list(void.values())

    def _may_be_about(self, question: Question, call: Call) -> bool:
        """What has come twice does not vary: arguments, or a whole call that a question showed."""
        shown = [
            other
            for other in self._task.questions.values()
            if other.is_confirmation and other.value["effect"] == call.name
        ]
        if _has_args(question, call):
            return not _changes(question, call) or all(_changes(other, call) for other in shown)
        pairs = [(other, call) for other in shown]
        pairs += ((question, each) for each, _, _ in self._asked.values() if each.name == call.name)
        return not any(_has_args(*pair) for pair in pairs)

    def _tries(self, call: str) -> int:
        record = self._task.effects.get(call)
        return record.starts if record else 0

    def _unused(self, call: Call) -> list[Question]:
        """The valid answers about this effect in this scope, whose try has not started."""
        found = []
        for question in self._task.questions.values():
            if question.is_confirmation and question.status == "answered":
                (shown, tries, *scope), answer = question.scope.split(":"), question.answer
                is_valid = answer == "call" or (type(answer) is dict and [*answer] == ["result"])
                is_akin = question.value["effect"] == call.name and scope in ([], [call.scope])
                if is_valid and is_akin and int(tries) == self._tries(shown):
                    found.append(question)
        return sorted(found, key=lambda question: not question.scope.startswith(call.id))


def _changes(question: Question, call: Call) -> list[list[str | int]]:
    return [list(path) for path, _, _ in varying(*_compared(question, call))]


def _has_args(question: Question, call: Call) -> bool:
    return differs_only_at(*_compared(question, call), [["receiver"]])


def _compared(question: Question, call: Call) -> tuple[Tree, Tree]:
    """The call as it was shown, and as it is. Format 1 showed credentials, and no defaults."""
    shown, receiver = question.value["args"], question.value.get("receiver", call.receiver)
    if question.scope.count(":") == 1 and type(shown) is dict:
        shown = {name: call.args[name] for name in call.implied} | hide_credentials(shown)[0]
    return {"args": shown, "receiver": receiver}, {"args": call.args, "receiver": call.receiver}

"""Asking a person about a call that the engine may neither serve nor make."""

from typing import Any, Final

import attrs

from eventpregel.core.calls.decision import Ask, Call
from eventpregel.core.projection import Question
from eventpregel.core.values.digest import digest
from eventpregel.runtime.recording.interrupt_matcher import InterruptMatcher
from eventpregel.runtime.recording.protocol import CallOutcome, Position

_CHOICES: Final = "'call' to make the call, or {'result': value} to go on without it"


class Confirmations:
    """A confirmation is a question whose scope is `call:tries:scope`, so it covers one try."""

    def __init__(self, questions: InterruptMatcher) -> None:
        self._questions, self._task = questions, questions.task

    def confirm(self, call: Call, ask: Ask, position: Position) -> tuple[Call, CallOutcome | None]:
        """The call to make, or its pretended outcome. Pauses the task until there is an answer."""
        for question in self._task.questions.values():
            confirmed = self._is_unused(question) and self._shown(call, question, position)
            if confirmed and question.answer != "call":
                return confirmed, CallOutcome("returned", question.answer["result"])
            if confirmed and self._may_be_made(call, confirmed, question):
                return confirmed, None
        value: dict[str, Any] = {"effect": call.name, "args": call.args, "reason": ask.reason}
        if call.receiver is not None:
            value["receiver"] = call.receiver
        if ask.earlier is not None:
            value["earlier_args"] = ask.earlier.args
            value["idempotency_key"] = ask.earlier.idempotency_key
        scope = f"{call.id}:{self._tries(call.id)}:{call.scope}"
        value["answer_with"] = _CHOICES
        raise self._questions.ask_anew(scope, value, not position.in_order)

    def _tries(self, call: str) -> int:
        record = self._task.effects.get(call)
        return record.starts if record else 0

    def _is_unused(self, question: Question) -> bool:
        """Whether it is a confirmation with a valid answer, whose try has not started."""
        if not question.is_confirmation or question.status != "answered":
            return False
        (call, tries, *_), answer = question.scope.split(":"), question.answer
        is_valid = answer == "call" or (type(answer) is dict and list(answer) == ["result"])
        return is_valid and int(tries) == self._tries(call)

    def _shown(self, call: Call, question: Question, position: Position) -> Call | None:
        """The call as that question showed it, if the question was about this call."""
        (shown, _, *scope), args = question.scope.split(":"), question.value["args"]
        is_edited = question.edits != self._questions.projection.edits
        if shown == call.id and digest(args) == call.digest:
            return None if is_edited and call.is_closure else call
        # Arguments that differ on every attempt would never repeat their question. But where calls
        # come one by one, the first that has to ask is the one that asked before.
        is_in_place = position.in_order and question.alone and scope in ([], [call.scope])
        if is_in_place and not is_edited and question.value["effect"] == call.name:
            return attrs.evolve(call, id=shown, args=args, digest=digest(args))
        return None

    def _may_be_made(self, call: Call, shown: Call, question: Question) -> bool:
        """Only as the person saw it; and an experiment takes no leave from its ancestors."""
        projection = self._questions.projection
        is_inherited = projection.is_experiment and question.answer_seed != projection.seed
        receiver = question.value.get("receiver")
        has_receiver = shown.id == call.id or receiver in (None, call.receiver)
        has_args = shown.digest == call.digest or call.runs_on_logged_args
        return has_receiver and has_args and not is_inherited

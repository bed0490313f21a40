"""Which calls a failed attempt leaves to be made afresh, and which errors it is served again."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Final, NamedTuple

from eventpregel.core.projection import Child, EffectRecord, Task
from eventpregel.runtime import items
from eventpregel.runtime.calls import EffectCall
from eventpregel.runtime.children import Children
from eventpregel.runtime.doubts import Doubts
from eventpregel.runtime.signals import NOT_THE_NODES_FAULT

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run


_FROM_THE_LOG: Final = (
    "This is the logged error of an earlier attempt, from which the node had gone on. To call the"
    " subgraph again, fork the thread before the error."
)


class _Raised(NamedTuple):
    call: str
    error: BaseException
    calls_before: int
    is_cause: bool = True


class Blame(NamedTuple):
    """The calls behind an error. Only the process that raised it can tell, by identity."""

    causes: Sequence[str] = ()
    handled: Sequence[str] = ()  # their errors were only being handled, and no call has followed


class Setbacks(Doubts, Children):
    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self.setbacks: dict[str, EffectCall] = {}
        """By id: calls whose result reports a failure, such as an HTTP 500."""
        self._unanswered: dict[str, str] = {}  # the digests of the setbacks that got no reply
        self._calls = 0
        self._last_acted = 0  # the number of the last call that may have done something
        self._failed_children: dict[str, int] = {}  # each with the number of calls until then
        self._raised: list[_Raised] = []
        self._afresh: set[str] = set()

    def is_current(self, call: str, record: EffectRecord | Child) -> bool:
        """Whether this attempt came to the call, or to a served one that had made it."""
        return call in self._claims(record.scope) or self.is_inside(record.scope, self._served)

    def note_call(self, digest: str = "") -> int:
        """An effect or a subgraph is being called. Returns its number."""
        number = self._calls = self._calls + 1
        for call, sent in self._unanswered.copy().items():
            if sent != digest:
                self._drop(call)
        return number

    def set_back(self, call: EffectCall, unanswered: bool = False) -> None:
        """Have the call made afresh if the attempt fails.

        One that is `unanswered` may have taken effect, so that holds only until another call.
        """
        if unanswered:
            self._unanswered[call.id] = call.digest
        else:
            self._unanswered.pop(call.id, None)
        self.setbacks[call.id] = call

    def got_through(self, call: str) -> None:
        """A later try of this setback has succeeded."""
        self._drop(call)

    def _drop(self, call: str) -> None:
        self.setbacks.pop(call, None)
        self._unanswered.pop(call, None)

    def stood_until(self, call: EffectCall, undone: list[str]) -> bool:
        return items.stood_until(call, undone, dict(self.task.effects))

    def note_action(self, number: int) -> None:
        """That call is an effect, or a subgraph that has finished or has called one."""
        self._last_acted = max(self._last_acted, number)
        if self.run.parent is not None:
            self.run.parent.attempt.journal.note_action(self.run.call_number)

    def note_error(self, call: str, error: BaseException) -> BaseException:
        self._raised.append(_Raised(call, error, self._calls))
        return error

    def note_failed_child(self, call: str, error: BaseException) -> None:
        self._failed_children[call] = self._calls
        self.note_error(call, error)

    def caught_error(self, call: str) -> BaseException | None:
        """What a subgraph call failed with, if the node went on from that and so must again."""
        is_afresh = call in self._afresh
        self._afresh.discard(call)
        child = self.task.children.get(call)
        if child is None or child.error is None or is_afresh or not self.could_catch(child):
            return None
        error = self.codec.decode_error(child.error)
        if isinstance(error, NOT_THE_NODES_FAULT):
            return None
        self._served.add(call)
        with suppress(AttributeError):  # a frozen exception
            error.add_note(_FROM_THE_LOG)
        return error

    def blame(self, error: BaseException) -> Blame:
        explicit, implicit = _behind(error, implicit=False), _behind(error, implicit=True)
        causes, handled = [], []
        for call, raised, before, is_cause in self._raised:
            if is_cause and id(raised) in explicit:
                causes.append(call)
            elif id(raised) in implicit and before == self._calls:
                handled.append(call)
        return Blame(causes, handled)

    def take_blame(self, error: BaseException, blame: Blame) -> BaseException:
        """Note the calls behind an error that has come from another process."""
        self._raised += [_Raised(call, error, self._calls) for call in blame.causes]
        self._raised += [_Raised(call, error, self._calls, False) for call in blame.handled]
        return error

    def spoiled_by(self, error: BaseException, scope: str = "") -> list[str]:
        """The calls to make afresh now that `error` has failed an attempt of `scope`."""
        causes, handled = self.blame(error)
        calls = [*causes, *(call for call in handled if not self._ahead_of(call))]
        effects, children = dict(self.task.effects), self.task.children
        doubted = [
            (call.id, call.scope)
            for call in list(self.setbacks.values())
            if not self._is_overtaken(call)
        ]
        doubted += [
            (call, record.scope)
            for call, record in effects.items()
            if record.fresh_on_retry and record.status == "returned"
        ]
        doubted += [  # Nothing rests on these errors, so the subgraphs may as well go on.
            (call, children[call].scope)
            for call, before in self._failed_children.copy().items()
            if before >= self._last_acted and not self._ahead_of(call)
        ]
        calls += [call for call, where in doubted if not scope or self.is_inside(where, [scope])]
        failed = {call for call, child in list(children.items()) if child.error is not None}
        return [call for call in dict.fromkeys(calls) if call in effects or call in failed]

    def _is_overtaken(self, setback: EffectCall) -> bool:
        """Whether the log holds a later try; or any later call, if the setback was unanswered."""
        ahead = self._ahead_of(setback.id)
        return bool(ahead) if setback.id in self._unanswered else setback.digest in ahead

    def _ahead_of(self, call: str) -> list[str]:
        """What an earlier attempt went on to from a served failure, and this one has not reached.

        Effects are given by their digests, and subgraph calls by their namespaces.
        """
        if call not in self._served:
            return []
        effects, children = dict(self.task.effects), dict(self.task.children)
        if call in children:
            position = children[call].effects_before
            later = list(children)[list(children).index(call) + 1 :]
        else:
            position = list(effects).index(call) + 1
            later = [c for c, child in children.items() if child.effects_before >= position]
        ahead = [children[c].ns for c in later if not self.is_current(c, children[c])]
        logged = list(effects.items())[position:]
        return ahead + [record.digest for c, record in logged if not self.is_current(c, record)]

    def retry(self, error: BaseException, scope: str) -> None:
        """Part of this attempt failed and is about to run again."""
        self._afresh.update(self.spoiled_by(error, scope))


def _behind(error: BaseException, *, implicit: bool) -> set[int]:
    """The identities of an error and of those behind it."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        cause = stack.pop()
        if cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            stack += [cause.__cause__, cause.__context__ if implicit else None]
            if isinstance(cause, BaseExceptionGroup):
                stack += cause.exceptions
    return seen

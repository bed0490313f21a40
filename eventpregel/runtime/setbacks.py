"""Which calls a failed attempt leaves to be made afresh, and which errors it is served again."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from eventpregel.core.projection import Child, EffectRecord, Task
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


class Setbacks(Doubts, Children):
    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self.setbacks: dict[str, EffectCall] = {}
        """By id: calls whose result reports a failure, such as an HTTP 500."""
        self.unanswered: dict[str, EffectCall] = {}
        """The same for requests that got no reply, until the node goes on to another call."""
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
        for call in list(self.unanswered.values()):
            if call.digest != digest:
                self.unanswered.pop(call.id, None)
        return number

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

    def spoiled_by(self, error: BaseException, scope: str = "") -> list[str]:
        """The calls to make afresh now that `error` has failed an attempt of `scope`."""
        causes, contexts = causes_of(error, implicit=False), causes_of(error, implicit=True)
        # Calls that this attempt did not reach may rest on the failures that it was served.
        kept = self._served.copy() if self._fell_short(scope) else set()
        # An error that was only being handled counts as caught, once another call has followed.
        calls = [
            call
            for call, raised, before in self._raised
            if id(raised) in (contexts if before == self._calls and call not in kept else causes)
        ]
        effects, children = dict(self.task.effects), self.task.children
        doubted = [(call.id, call.scope) for call in (self.setbacks | self.unanswered).values()]
        doubted += [  # Nothing rests on these errors, so the subgraphs may as well go on.
            (call, children[call].scope)
            for call, before in self._failed_children.copy().items()
            if before >= self._last_acted
        ]
        doubted = [(call, where) for call, where in doubted if call not in kept]
        doubted += [
            (call, record.scope)
            for call, record in effects.items()
            if record.fresh_on_retry and record.status == "returned"
        ]
        calls += [call for call, where in doubted if not scope or self.is_inside(where, [scope])]
        failed = {call for call, child in list(children.items()) if child.error is not None}
        return [call for call in dict.fromkeys(calls) if call in effects or call in failed]

    def _fell_short(self, scope: str) -> bool:
        """Whether an earlier attempt of `scope` went further than this one."""

        def within(calls: Mapping[str, EffectRecord | Child]) -> list[tuple[str, Any]]:
            every = dict(calls).items()
            return [each for each in every if not scope or self.is_inside(each[1].scope, [scope])]

        furthest = within(self.task.effects)[-1:] + within(self.task.children)
        return not all(self.is_current(*each) for each in furthest)

    def retry(self, error: BaseException, scope: str) -> None:
        """Part of this attempt failed and is about to run again."""
        self._afresh.update(self.spoiled_by(error, scope))


def causes_of(error: BaseException, *, implicit: bool) -> set[int]:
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
